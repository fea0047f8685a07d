//! Names, ids and discovery.

use consort::{DType, Device, DeviceId, Tensor, get_client};

use crate::harness::*;

#[test]
fn devices_round_trip_through_text_ids_and_serde() {
    let names = ["cpu:7", "vulkan:1", "metal:0", "cuda:4294967295", "tch-cpu", "tch-cuda:2", "mps", "tch-vulkan"];
    for (kind, name) in (0..).zip(names) {
        let device: Device = name.parse().unwrap();
        assert_eq!((device.to_string().as_str(), device.id().kind), (name, kind));
        assert_eq!(Device::from_id(device.id()).unwrap(), device);
        assert_eq!(serde_json::to_value(device).unwrap(), name);
        assert_eq!(serde_json::from_value::<Device>(name.into()).unwrap(), device);
    }
    assert_mentions(Device::from_id(DeviceId { kind: 8, index: 0 }).unwrap_err(), &["type 8"]);
    assert_mentions(Device::from_id(DeviceId { kind: 6, index: 1 }).unwrap_err(), &["index 1"]);
}

#[test]
fn aliases_case_and_spaces_resolve_when_parsed() {
    let wgpu = if cfg!(target_vendor = "apple") { Device::Metal(0) } else { Device::Vulkan(0) };
    let cpu = Device::default();
    for (text, device) in [
        ("cpu", cpu),
        ("NdArray", cpu),
        ("auto", cpu),
        (" CUDA:1\n", Device::Cuda(1)),
        ("wgpu", wgpu),
        ("tch", Device::TchCpu),
    ] {
        assert_eq!(text.parse::<Device>().unwrap(), device);
    }
    for text in ["gpu0", "", "cpu:", "cpu:-1", "cpu:1:2", "cpu:4294967296", "mps:1"] {
        assert_mentions(text.parse::<Device>().unwrap_err(), &[&format!("{text:?}"), "Usable devices: cpu:0"]);
    }
}

#[test]
fn an_absent_device_is_an_error_each_time_and_never_the_cpu() {
    for (name, feature) in [("vulkan:0", "`wgpu`"), ("mps", "`tch`"), ("cuda:99", "`cuda`")].repeat(2) {
        let device = name.parse().unwrap();
        let moved = vector(&[1.0], Device::Cpu(0)).to(device);
        assert_eq!(moved.device(), device);
        for error in [get_client(device).map(drop), moved.wait(), Tensor::zeros([1], DType::F32, device).wait()] {
            assert_mentions(error.unwrap_err(), &[name, feature, "Usable devices: cpu:0"]);
        }
    }
}

#[test]
fn discovery_counts_what_is_there_and_explains_the_rest() {
    let found = consort::devices();
    assert_eq!(found.iter().map(|info| info.count).collect::<Vec<_>>(), [1, 0, 0, 0, 0, 0, 0, 0]);
    assert!(found.iter().all(|info| info.is_usable() != info.problem.is_some()));
}

#[test]
fn a_mistyped_setting_is_named() {
    alone(&[("CONSORT_THREADS", "many")], || {
        assert_mentions(get_client(Device::Cpu(0)).unwrap_err(), &["CONSORT_THREADS", "many"])
    });
}
