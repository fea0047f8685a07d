//! Broadcast, all-reduce, reduce-scatter and all-gather.

use std::time::Duration;

use consort::faults::Fault;
use consort::train::Group;
use consort::{DType, Device, ErrorKind, Generator, Tensor};

use crate::harness::*;

#[test]
fn every_device_gets_the_same_sum_at_any_size_and_count() {
    for (devices, len) in
        [1, 2, 3, 7].into_iter().flat_map(|count| [0, 5, 70_001].map(|len| (fresh::<7>()[..count].to_vec(), len)))
    {
        let (group, generator) = (Group::new(&devices).unwrap(), Generator::new(1));
        let parts: Vec<Tensor> =
            devices.iter().map(|&device| generator.randn([2, len], device).transpose(0, 1)).collect();
        let values: Vec<Vec<f32>> = parts.iter().map(floats).collect();
        let sums = group.all_reduce(&parts).unwrap();
        assert!(sums.iter().zip(&devices).all(|(sum, &device)| sum.device() == device && sum.shape() == [len, 2]));
        let sum = floats(&sums[0]);
        assert!(sums.iter().all(|other| floats(other) == sum));
        assert!(
            sum.iter().enumerate().all(|(i, sum)| (sum - values.iter().map(|part| part[i]).sum::<f32>()).abs() < 1e-5)
        );

        let pieces = group.reduce_scatter(&parts).unwrap();
        assert!(pieces.iter().all(|piece| piece.shape()[0].abs_diff(len / devices.len()) <= 1));
        assert!(group.all_gather(&pieces).unwrap().iter().all(|whole| floats(whole) == sum));
    }
}

#[test]
fn sums_keep_their_dtype_and_halves_are_added_in_f32() {
    let group = Group::new(&fresh::<5>()).unwrap();
    for (dtype, first, want) in [(DType::BF16, 256, 260.0), (DType::U8, 254, 2.0)] {
        let mut parts = group.broadcast(&Tensor::ones([], dtype, Device::Cpu(0)));
        parts[0] = &parts[0] * first;
        let sum = group.all_reduce(&parts).unwrap().remove(3);
        assert_eq!((sum.dtype(), floats(&sum.cast(DType::F32))), (dtype, vec![want]));
    }
}

#[test]
fn a_mistake_is_named_and_a_failure_reaches_every_result() {
    let devices = fresh::<3>();
    let (group, good) = (Group::new(&devices).unwrap(), devices.map(|device| vector(&[1.0], device)));
    let with = |last: Tensor| group.all_reduce(&[good[0].clone(), good[1].clone(), last]);
    assert_mentions(group.all_reduce(&good[..2]).unwrap_err(), &["must be on"]);
    assert_mentions(with(good[0].clone()).unwrap_err(), &["in that order"]);
    assert_mentions(with(vector(&[1.0, 2.0], devices[2])).unwrap_err(), &["[1] and [2]"]);
    assert_mentions(with(good[2].cast(DType::F16)).unwrap_err(), &["f32 and f16"]);
    for sum in with(good[2].index_select(0, &Tensor::ones([1], DType::I64, devices[2]))).unwrap() {
        assert_mentions(sum.wait().unwrap_err(), &["index 1"]);
    }
    assert_mentions(group.nccl().unwrap_err(), &["NCCL", &devices[0].to_string()]);
}

#[test]
fn values_move_directly_between_simulated_devices_and_by_the_host_to_others() {
    let devices = fresh::<3>();
    let _simulated = devices.map(|device| Fault::simulate(Duration::ZERO, u64::MAX).inject(device));
    let group = Group::new(&devices).unwrap();
    let sums = group.all_reduce(&group.broadcast(&Tensor::ones([70_000], DType::F32, Device::Cpu(0)))).unwrap();
    assert!(sums.iter().all(|sum| floats(&sum.to(Device::Cpu(0))) == [0.0; 70_000]));
}

#[test]
fn sums_that_are_under_way_between_gpus_hold_up_no_other_work_and_fail_with_a_lost_device() {
    watched(|| {
        let devices = fresh::<2>();
        // At a byte a second, no sum ever finishes.
        let _gpus =
            devices.map(|device| Fault::simulate(Duration::ZERO, 1).like_cuda(1 << 50, 1 << 50, true).inject(device));
        let group = Group::new(&devices).unwrap();
        let parts = devices.map(|device| Tensor::zeros([10 << 20], DType::F32, device));
        let sums = [(); 3].map(|()| group.all_reduce(&parts).unwrap());
        (&parts[0] + 1).wait().unwrap();

        let _lost = Fault::lose_device().inject(devices[1]);
        assert!((&parts[1] + 1).wait().is_err());
        for sum in sums.iter().flatten() {
            assert_eq!(sum.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
        }
        (&parts[0] + 1).wait().unwrap();
    });
}
