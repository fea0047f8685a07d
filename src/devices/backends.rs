//! Which engine serves each type of device, and what to say if it is not compiled in.

use super::discovery::Survey;
use super::{Collectives, Communicator, Device, Engine, Membership, cpu};
use crate::Result;

/// The owner of an engine until its device is lost: an actor.
pub(crate) trait EngineOwner: Send {
    fn serve<E: Engine>(self, engine: E);
}

pub(super) fn engine_name(device: Device) -> &'static str {
    match device {
        Device::Cpu(_) => "cpu",
        Device::Vulkan(_) | Device::Metal(_) => "cubecl-wgpu",
        Device::Cuda(_) => "cubecl-cuda",
        Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan => "libtorch",
    }
}

pub(crate) fn actor_name(device: Device) -> String {
    match engine_name(device) {
        "libtorch" => format!("actor<libtorch<{}>>", device.to_string().trim_start_matches("tch-")),
        _ => format!("actor<{device}>"),
    }
}

/// Looks for the hardware of this device's type, without opening any.
pub(super) fn survey(device: Device) -> Survey {
    let feature = match device {
        Device::Cpu(_) => return cpu::survey(),
        Device::Vulkan(_) | Device::Metal(_) => "wgpu",
        Device::Cuda(_) => "cuda",
        Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan => "tch",
    };
    if matches!(device, Device::Metal(_) | Device::Mps) && !cfg!(target_vendor = "apple") {
        return Err(format!("it needs macOS and the cargo feature `{feature}`"));
    }
    match feature {
        #[cfg(feature = "wgpu")]
        "wgpu" => super::cube::wgpu::survey(device),
        #[cfg(feature = "cuda")]
        "cuda" => super::cuda::survey(),
        #[cfg(feature = "tch")]
        "tch" => super::torch::survey(device),
        _ => Err(format!("its engine is not compiled in; it needs a build with the cargo feature `{feature}`")),
    }
}

/// Whether a transfer is a copy by way of host memory. CPU actors share a buffer, and NVIDIA's GPUs copy directly.
pub(crate) fn crosses_host(from: Device, to: Device) -> bool {
    match (from, to) {
        (Device::Cpu(_), Device::Cpu(_)) => false,
        #[cfg(any(feature = "cuda", feature = "tch"))]
        _ if are_nvidia_gpus(&[from, to]) => !super::cuda::is_direct(from, to),
        _ => true,
    }
}

/// Whether values that go from one device to another, or come back to it as a sum, take no host memory on the way.
pub(crate) fn stays_on_gpus(from: Device, to: Device) -> bool {
    are_linked_gpus(&[from, to]) && (from == to || !crosses_host(from, to))
}

/// Whether these are GPUs that copy to each other beside their kernels, and may have a [`communicator`].
pub(crate) fn are_linked_gpus(devices: &[Device]) -> bool {
    #[cfg(feature = "fault-injection")]
    if super::simulated::are_gpus(devices) {
        return true;
    }
    are_nvidia_gpus(devices)
}

/// Whether these are all `cuda` devices, or all `tch-cuda` ones.
pub(crate) fn are_nvidia_gpus(devices: &[Device]) -> bool {
    devices.iter().all(|device| matches!(device, Device::Cuda(_)))
        || devices.iter().all(|device| matches!(device, Device::TchCuda(_)))
}

/// A communicator over linked GPUs that are open, in ascending order; or why there is none. It may take seconds.
pub(crate) fn communicator(devices: &[Device]) -> Result<Box<dyn Communicator>, String> {
    match devices[0] {
        #[cfg(any(feature = "cuda", feature = "tch"))]
        Device::Cuda(_) | Device::TchCuda(_) => super::cuda::communicator(devices),
        #[cfg(feature = "fault-injection")]
        Device::Cpu(_) => super::simulated::communicator(devices),
        other => Err(format!("{other} has no library for all-reduces")),
    }
}

/// Why these devices cannot join [`collectives`] over several processes. If they can, the first process gets a new id for
/// all of them, and the others an empty one.
#[cfg_attr(not(any(feature = "cuda", feature = "tch")), expect(unused_variables, reason = "only NCCL reads it"))]
pub(crate) fn communicator_id(devices: &[Device], is_first: bool) -> Result<Vec<u8>, String> {
    #[cfg(any(feature = "cuda", feature = "tch"))]
    if are_nvidia_gpus(devices) {
        return super::cuda::communicator_id(devices, is_first);
    }
    Err(format!("{} has no library for collectives", devices[0]))
}

/// The collectives of these open GPUs and, with a membership, those of other processes, which it waits for.
#[cfg_attr(not(any(feature = "cuda", feature = "tch")), expect(unused_variables, reason = "only NCCL reads it"))]
pub(crate) fn collectives(devices: &[Device], membership: Option<Membership>) -> Result<Box<dyn Collectives>, String> {
    #[cfg(any(feature = "cuda", feature = "tch"))]
    if are_nvidia_gpus(devices) {
        return super::cuda::collectives(devices, membership);
    }
    Err(format!("{} has no library for collectives", devices[0]))
}

/// Builds the engine of a device that the survey found, and gives it to `owner` on the thread that owns its context.
/// Fails only if the engine does not open.
pub(crate) fn open(device: Device, owner: impl EngineOwner) -> Result<()> {
    match device {
        Device::Cpu(_) => cpu::CpuEngine::open().map(|engine| owner.serve(engine)),
        #[cfg(feature = "wgpu")]
        Device::Vulkan(_) | Device::Metal(_) => super::cube::wgpu::open(device, owner),
        #[cfg(feature = "cuda")]
        Device::Cuda(index) => super::cube::cuda::open(index, owner),
        #[cfg(feature = "tch")]
        Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan => {
            super::torch::TorchEngine::open(device).map(|engine| owner.serve(engine))
        }
        #[cfg(not(all(feature = "wgpu", feature = "cuda", feature = "tch")))]
        _ => unreachable!("no survey finds {device}"),
    }
}
