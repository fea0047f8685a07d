//! GPUs that fault, and links that lie.

use consort::{DType, Device, ErrorKind, Tensor, get_client};

use crate::emulation::*;
use crate::harness::{assert_mentions, floats, vector};
use crate::memory::assert_all_is_given_back;

#[test]
fn a_fault_loses_its_gpu_alone_and_says_that_only_a_new_process_helps() {
    // A device runs two kernels as it opens. The options differ only in what the test does first after the fault.
    let meetings = ["--order late", "--order eager", "--order 1", "--order 2"];
    let machines = meetings.map(|order| format!("--gpus 2 --inject fault:0:3 {order}"));
    on_each(&machines.each_ref().map(String::as_str), |options| {
        let [faulty, sound] = gpus();
        let kept = vector(&[1.0], sound);
        let spoiled = Tensor::ones([4], DType::F32, faulty);
        let outcome = match meetings.iter().position(|order| options.ends_with(order)).unwrap() {
            0 => spoiled.to_vec::<f32>().map(drop),
            1 => get_client(faulty).unwrap().sync(),
            2 => spoiled.to(sound).wait(),
            _ => (spoiled.narrow(0, 0, 1) + kept.to(faulty)).wait(),
        };
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
        assert_mentions(&error, &["cuda:0", "CUDA_ERROR_ILLEGAL_ADDRESS", "new process"]);

        assert_all_is_given_back(0);
        assert_mentions(consort::reopen(faulty).unwrap_err(), &["CUDA_ERROR_ILLEGAL_ADDRESS", "new process"]);
        assert!(kept.to(faulty).wait().is_err());
        assert_eq!(floats(&(kept + 1)), [2.0]);
    });
}

#[test]
fn copies_between_gpus_stay_off_the_host_whatever_the_view_or_dtype() {
    on_each(&["--gpus 3"], |_| {
        let numbers = Tensor::arange(0, 6000, 1, Device::Cpu(0)).reshape([60, 100]);
        let views = |x: Tensor| [x.narrow(0, 7, 3), x.transpose(0, 1), x.narrow(1, 1, 5), x.narrow(0, 0, 0), x];
        let around = |x: &Tensor| x.to(Device::Cuda(1)).to(Device::Cuda(2)).to(Device::Cuda(0));
        around(&vector(&[0.0], Device::Cuda(0))).wait().unwrap();
        for dtype in [DType::I64, DType::F16, DType::U8] {
            let want = views(numbers.remainder(199).cast(dtype));
            let sent = views(want[4].to(Device::Cuda(0)));
            let before = totals("bytes_to_host");
            let got = sent.each_ref().map(around);
            assert_eq!(totals("bytes_to_host"), before);
            for (got, want) in got.iter().zip(want) {
                assert_eq!(floats(&got.cast(DType::F32)), floats(&want.cast(DType::F32)));
            }
        }
    });
}

#[test]
fn a_brief_lack_of_memory_in_the_test_of_a_link_does_not_condemn_it() {
    // A device allocates once as it opens.
    on_each(&["--gpus 2 --inject oom:1:2"], |_| {
        let [sender, receiver] = gpus();
        let x = vector(&[1.0, 2.0], sender);
        for copies in [0, 2] {
            assert_eq!(floats(&x.to(receiver)), [1.0, 2.0]);
            assert_eq!(count("copy-to"), copies);
        }
    });
}

#[test]
fn a_receiver_that_is_full_fails_the_copy_and_not_the_link() {
    on_each(&["--gpus 2 --memory 1048576"], |_| {
        let [sender, receiver] = gpus();
        let x = Tensor::ones([100_000], DType::F32, sender);
        for _ in 0..2 {
            let filler = Tensor::zeros([1 << 18], DType::F32, receiver);
            filler.wait().unwrap();
            let error = x.to(receiver).wait().unwrap_err();
            assert_eq!((error.kind(), error.device()), (ErrorKind::OutOfMemory, Some(receiver)));
            drop(filler);
            let before = totals("bytes_to_peers")[0];
            assert!(floats(&x.to(receiver)) == [1.0; 100_000]);
            assert!(totals("bytes_to_peers")[0] >= before + 400_000);
        }
    });
}
