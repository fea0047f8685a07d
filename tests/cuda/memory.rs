//! What the engine holds, on the GPU and on the host, and how it waits.

use std::time::Duration;

use consort::{DType, Device, ErrorKind, Tensor, get_client};

use crate::emulation::*;
use crate::harness::{assert_mentions, floats, vector, wait_until};

const GPU: Device = Device::Cuda(0);
const MIB: usize = 1 << 20;

#[test]
fn copies_of_any_size_pin_a_bounded_amount_and_give_it_back() {
    on_each(&[""], |_| {
        let client = get_client(GPU).unwrap();
        let values: Vec<i32> = (0..25 * MIB as i32 + 3).collect();
        assert!(Tensor::from_slice(&values, [values.len()], GPU).to_vec::<i32>().unwrap() == values);
        for _ in 0..100 {
            let _upload = Tensor::from_slice(&values[..MIB / 3], [MIB / 3], GPU);
            client.sync().unwrap();
        }
        assert_eq!(held(0, "pin", "unpin").1, 40 * MIB as i64);
        assert_eq!(count("upload-pageable") + count("download-pageable"), 0);
        assert!(calls().iter().all(|call| call.name != "wait" || call.detail == "sleeping"));

        assert!(client.memory().unwrap().reserved_bytes > 100 * MIB);
        client.trim();
        wait_until(|| held(0, "pin", "unpin").0 == 0);
        assert_eq!(client.memory().unwrap().reserved_bytes, 0);
    });
}

#[test]
fn a_read_gets_the_values_from_before_an_update_in_place() {
    on_each(&["--gpus 2"], |_| {
        for target in [Device::Cpu(0), Device::Cuda(1)] {
            let x = Tensor::zeros([MIB], DType::F32, GPU);
            let before = x.to(target);
            let after = x + 1;
            assert!(floats(&after) == [1.0; MIB] && floats(&before) == [0.0; MIB], "{target}");
        }
    });
}

#[test]
fn most_of_the_memory_can_be_one_tensor_and_a_lack_of_it_fails_one_operation() {
    on_each(&["--memory 67108864", "--memory 67108864 --inject oom:0:2"], |_| {
        let large = Tensor::zeros([15 * MIB], DType::F32, GPU);
        large.wait().unwrap();
        for more in [Tensor::zeros([2 * MIB], DType::F32, GPU), Tensor::from_vec(vec![0f32; 2 * MIB], [2 * MIB], GPU)] {
            let error = more.wait().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfMemory);
            assert_mentions(error, &["8388608 bytes"]);
        }
        drop(large);
        assert_eq!(Tensor::ones([15 * MIB], DType::F32, GPU).amax(0).item::<f32>().unwrap(), 1.0);
    });
}

/// Waits until a GPU has nothing of Consort's left.
pub(crate) fn assert_all_is_given_back(gpu: usize) {
    for [take, give] in [["allocate", "free"], ["pin", "unpin"], ["load", "unload"], ["retain", "release"]] {
        assert!(held(gpu, take, give).1 > 0, "there was no {take}");
        wait_until(|| held(gpu, take, give).0 == 0);
    }
}

#[test]
fn a_device_that_is_shut_down_frees_all_that_it_held_and_can_be_reopened() {
    on_each(&["--gpus 2"], |_| {
        let sum = || {
            let group = consort::train::Group::new(&gpus::<2>()).unwrap().nccl().unwrap();
            group.all_reduce(&group.broadcast(&(vector(&[1.0, 2.0], GPU) * 2))).unwrap()
        };
        let kept = sum();
        consort::shutdown(Duration::from_secs(60)).unwrap();
        (0..2).for_each(assert_all_is_given_back);
        for gpu in gpus::<2>() {
            consort::reopen(gpu).unwrap();
        }
        assert_eq!(kept[0].wait().unwrap_err().kind(), ErrorKind::DeviceLost);
        assert_eq!(floats(&sum()[1]), [4.0, 8.0]);
    });
}
