//! Sums over GPUs, through NCCL and by copies.

use std::thread;

use consort::faults::Fault;
use consort::train::Group;
use consort::{DType, Device, ErrorKind, Tensor};

use crate::emulation::*;
use crate::harness::{assert_mentions, floats, vector, wait_until};

fn parts(group: &Group, scale: f32) -> Vec<Tensor> {
    group.devices().iter().map(|&gpu| vector(&[1.0, 2.0], gpu) * (scale * (gpu.id().index + 1) as f32)).collect()
}

#[test]
fn every_kind_of_part_is_summed() {
    on_each(&BOTH_WAYS, |options| {
        let [a, b, c] = gpus();
        let group = Group::new(&[c, a, b]).unwrap();
        let before = count("all-reduce");
        let numbers = (Tensor::arange(0, 60_000, 1, Device::Cpu(0)).remainder(50)).reshape([200, 300]);
        for dtype in [DType::F32, DType::BF16, DType::I32] {
            let views = |x: &Tensor| [x.clone(), x.transpose(0, 1), x.narrow(0, 3, 1), x.narrow(0, 0, 0), x.amax_all()];
            let copies: Vec<_> = group.broadcast(&numbers.cast(dtype)).iter().map(views).collect();
            for (number, one) in views(&numbers).iter().enumerate() {
                let parts: Vec<Tensor> = copies.iter().map(|views| views[number].clone()).collect();
                for (sum, part) in group.all_reduce(&parts).unwrap().iter().zip(&parts) {
                    assert_eq!((sum.device(), sum.dtype(), sum.shape()), (part.device(), dtype, one.shape()));
                    assert_eq!(floats(&sum.cast(DType::F32)), floats(&(one * 3).cast(DType::F32)));
                }
            }
        }
        assert_eq!(count("all-reduce") - before, if options.contains("nccl") { 0 } else { 3 * 2 * 4 });

        let leaves: Vec<Tensor> = parts(&group, 1.0).iter().map(Tensor::requires_grad).collect();
        let grads = group.all_reduce(&leaves).unwrap()[0].sum_all().backward().unwrap();
        assert_eq!(floats(grads.get(&leaves[2]).unwrap()), [1.0, 1.0]);
    });
}

#[test]
fn threads_may_sum_over_groups_that_overlap_and_drop_what_they_like() {
    on_each(&["--gpus 3"], |_| {
        let [a, b, c] = gpus();
        thread::scope(|scope| {
            for (devices, total) in [(vec![a, b], 3.0), (vec![c, b], 5.0), (vec![a, b, c], 6.0), (vec![c, b, a], 6.0)] {
                scope.spawn(move || {
                    let group = Group::new(&devices).unwrap();
                    let sum = |scale: u8| group.all_reduce(&parts(&group, scale.into())).unwrap().swap_remove(1);
                    for (scale, sum) in (0..30).map(|scale| (f32::from(scale), sum(scale))).collect::<Vec<_>>() {
                        assert_eq!(floats(&sum), [scale * total, 2.0 * scale * total]);
                    }
                });
            }
        });
        assert_eq!(count("communicator"), 2 + 2 + 3);
    });
}

#[test]
fn a_part_that_fails_starts_no_collective_and_spoils_only_its_own_sum() {
    on_each(&["--gpus 3"], |_| {
        let group = Group::new(&gpus::<3>()).unwrap();
        let before = count("all-reduce");
        let fault = Fault::fail("a bad day").on("mul").times(1).inject(Device::Cuda(1));
        let [spoiled, sound] = [1.0, 2.0].map(|scale| group.all_reduce(&parts(&group, scale)).unwrap());
        spoiled.iter().for_each(|sum| assert_mentions(sum.wait().unwrap_err(), &["a bad day", "cuda:1"]));
        sound.iter().for_each(|sum| assert_eq!(floats(sum), [12.0, 24.0]));
        assert_eq!((fault.strikes(), count("all-reduce") - before), (1, 3));
    });
}

#[test]
fn when_a_gpu_dies_inside_a_sum_the_others_abort_it_and_go_on() {
    // The first collective is the communicator's test.
    on_each(&["--gpus 3 --inject death:1:2"], |_| {
        let [a, dying, c] = gpus();
        let group = Group::new(&[a, dying, c]).unwrap();
        let addends = parts(&group, 1.0);
        for sums in [(); 3].map(|()| group.all_reduce(&addends).unwrap()) {
            for error in sums.iter().map(|sum| sum.wait().unwrap_err()) {
                assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
                assert_mentions(error, &["cuda:1", "CUDA_ERROR_UNKNOWN"]);
            }
        }
        wait_until(|| count("abort") == 3);
        crate::memory::assert_all_is_given_back(1);
        let survivors = Group::new(&[a, c]).unwrap().nccl().unwrap();
        assert_eq!(floats(&survivors.all_reduce(&[addends[0].clone(), addends[2].clone()]).unwrap()[0]), [4.0, 8.0]);
    });
}

#[test]
fn nccl_can_be_insisted_on_even_for_one_gpu() {
    on_each(&["", "--without nccl", "--inject nccl-zeros"], |options| {
        let group = Group::new(&gpus::<1>()).unwrap().nccl();
        match options {
            "" => {
                let group = group.unwrap();
                assert_eq!(floats(&group.all_reduce(&parts(&group, 1.0)).unwrap()[0]), [1.0, 2.0]);
                assert_eq!(count("all-reduce"), 2);
            }
            "--without nccl" => assert_mentions(group.unwrap_err(), &["libnccl.so.2", "install"]),
            _ => assert_mentions(group.unwrap_err(), &["NCCL", "wrong sum"]),
        }
    });
}
