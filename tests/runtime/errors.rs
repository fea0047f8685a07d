//! How failures travel, and who is told.

use std::thread;

use consort::faults::Fault;
use consort::{DType, Device, ErrorKind, Tensor, get_client, sync_all};

use crate::harness::*;

fn bad_index(device: Device) -> Tensor {
    vector(&[1.0, 2.0], device).index_select(0, &Tensor::from_vec(vec![5i64], [1], device))
}

#[test]
fn an_engine_panic_fails_its_own_operation_and_the_actor_goes_on() {
    watched(|| {
        let [device] = fresh();
        let _fault = Fault::panic("the wheels came off").on("mul").after(2).times(1).inject(device);
        let x = Tensor::ones([2, 3], DType::F32, device);
        let (double, line) = (|x: &Tensor| Some(x * 2), line!());
        let results: Vec<_> = std::iter::successors(Some(x), double).take(11).collect();
        let error = results[10].to_vec::<f32>().unwrap_err();
        let place = format!("{}:{}", file!(), line);
        assert_mentions(&error, &["the wheels came off", "mul", "[2, 3]", &device.to_string(), &place]);
        assert_eq!((error.kind(), results[10].shape()), (ErrorKind::Engine, &[2, 3][..]));
        assert_eq!(floats(&(&results[2] * 2)), [8.0; 6]);
        get_client(device).unwrap().sync().unwrap();
    });
}

#[test]
fn each_thread_syncs_to_its_own_failures() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        drop(bad_index(device));
        thread::scope(|threads| {
            threads.spawn(|| {
                let good = vector(&[1.0], device) + 1;
                client.sync().unwrap();
                assert_eq!(floats(&good), [2.0]);
            });
        });
        assert_mentions(client.sync().unwrap_err(), &["index_select", "index 5", "size 2"]);
        client.sync().unwrap();
    });
}

#[test]
fn moving_another_threads_failed_tensor_does_not_take_its_error() {
    let [device, other] = fresh();
    let failed = [bad_index(device), vector(&[1.0], device).reshape([2])];
    thread::spawn(move || {
        let _moved = failed.map(|tensor| tensor.to(other));
        get_client(other).unwrap().sync().unwrap();
    })
    .join()
    .unwrap();
    let next = || get_client(device).unwrap().sync().unwrap_err().kind();
    assert_eq!([next(), next()], [ErrorKind::Index, ErrorKind::Shape]);
}

#[test]
fn sync_gives_unread_failures_once_and_in_order() {
    let [device] = fresh();
    let (client, stall) = (get_client(device).unwrap(), Fault::stall().inject(device));
    let failed = [bad_index(device), vector(&[1.0], device).reshape([2]), vector(&[1.0], device).sum(3)];
    drop(stall);
    assert!(failed[1].exp().to_vec::<f32>().is_err());
    assert_eq!(client.sync().unwrap_err().operation(), Some("index_select"));
    assert_eq!(pollster::block_on(client.sync_async()).unwrap_err().operation(), Some("sum"));
    client.sync().unwrap();
    assert!(failed.iter().all(|tensor| tensor.check().is_err()));
}

#[test]
fn the_first_error_crosses_devices_and_reaches_their_barriers() {
    let [first, second] = fresh();
    let moved = (bad_index(first).to(second) + 1).to(first).to(second);
    let error = get_client(second).unwrap().sync().unwrap_err();
    assert_eq!((error.kind(), error.device()), (ErrorKind::Index, Some(first)));
    assert_eq!(moved.wait().unwrap_err().to_string(), error.to_string());
    get_client(first).unwrap().sync().unwrap();
}

#[test]
fn a_failed_tensor_keeps_its_shape_where_that_is_known() {
    let [here, there] = fresh();
    let mixed = Tensor::ones([2, 3], DType::F32, here) + Tensor::ones([3], DType::F32, there);
    assert_eq!(mixed.sum(0).shape(), [3]);
    assert_mentions(mixed.dims::<2>().unwrap_err(), &["add", &here.to_string(), &there.to_string()]);
    let short = Tensor::from_vec(vec![1i64, 2, 3], [2, 2], here);
    assert_eq!((short.shape(), short.dtype(), short.check().is_err()), (&[2, 2][..], DType::I64, true));
    let misshapen = vector(&[1.0, 2.0], here).reshape([3]) + vector(&[1.0], here);
    assert_eq!((misshapen.shape(), misshapen.check().unwrap_err().operation()), (&[][..], Some("reshape")));
}

#[test]
fn a_read_of_the_wrong_type_or_size_is_refused_and_forgotten() {
    let [device] = fresh();
    let x = vector(&[1.0, 2.0], device);
    assert_mentions(x.to_vec::<i64>().unwrap_err(), &["f32", "i64", file!()]);
    assert_mentions(x.item::<f32>().unwrap_err(), &["2 elements"]);
    assert_mentions(x.dims::<2>().unwrap_err(), &["[2]"]);
    get_client(device).unwrap().sync().unwrap();
}

#[test]
fn a_lost_device_fails_what_it_holds_and_what_waits_for_it() {
    watched(|| {
        let [doomed, other] = fresh();
        let old = vector(&[1.0], doomed);
        let _fault = Fault::lose_device().on("exp").times(1).inject(doomed);
        let sent = old.exp().to(other);
        for tensor in [&sent, &old, &vector(&[2.0], doomed)] {
            assert_eq!(tensor.wait().unwrap_err().kind(), ErrorKind::DeviceLost);
        }
        assert_eq!(get_client(doomed).unwrap().sync().unwrap_err().kind(), ErrorKind::DeviceLost);
        assert_eq!(floats(&(vector(&[1.0], other) + 1)), [2.0]);
    });
}

#[test]
fn sync_all_reports_failures_on_any_device_with_the_callers_backtrace() {
    alone(&[("RUST_BACKTRACE", "1")], || {
        drop((bad_index(Device::Cpu(3)), Tensor::zeros([1], DType::F32, Device::Cuda(99))));
        let error = sync_all().unwrap_err();
        assert_mentions(format!("{error:?}"), &["index 5", "sync_all_reports_failures"]);
        assert_eq!(error.to_string().lines().count(), 1);
        assert_eq!(sync_all().unwrap_err().device(), Some(Device::Cuda(99)));
        sync_all().unwrap();
    });
}
