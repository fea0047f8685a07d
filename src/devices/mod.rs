//! Devices, how they are found, and the engines that compute on them.
//!
//! An engine supplies buffers and kernels. It knows nothing of mailboxes, liveness or autograd.

mod backends;
mod communicator;
mod cpu;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod cube;
#[cfg(any(feature = "cuda", feature = "tch"))]
#[cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports, reason = "libtorch's engine uses only a part"))]
mod cuda;
mod device;
mod discovery;
mod engine;
#[cfg(feature = "fault-injection")]
pub mod faults;
mod host;
pub(crate) mod interrupt;
#[cfg(any(feature = "cuda", feature = "tch"))]
mod nvidia;
mod scratch;
mod series;
mod settings;
#[cfg(feature = "fault-injection")]
mod simulated;
mod spin;
mod timing;
#[cfg(feature = "tch")]
mod torch;

pub(crate) use backends::{
    EngineOwner, actor_name, are_linked_gpus, are_nvidia_gpus, collectives, communicator, communicator_id,
    crosses_host, open, stays_on_gpus,
};
pub(crate) use communicator::{Breakdown, Collectives, Communicator, Membership};
pub use cpu::set_threads;
#[cfg(feature = "wgpu")]
pub use cube::wgpu::adopt_wgpu;
pub use device::{Device, DeviceId};
pub(crate) use discovery::require;
pub use discovery::{CudaLibraries, DeviceInfo, devices};
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
use engine::Notice;
pub(crate) use engine::{Capabilities, Deferred, Engine, Input, OnDevice, Output, Payload};
#[cfg(target_os = "linux")]
pub(crate) use host::huge_pages;
pub(crate) use host::{Block, HostBuffer};
pub(crate) use scratch::ScratchBudget;
pub use settings::GpuSettings;
#[cfg(feature = "fault-injection")]
pub(crate) use simulated::{SimulatedGpu, Simulation};
pub(crate) use spin::spin;
pub(crate) use timing::{Clock, RECORDINGS, StreamWork, Timing, is_recording};

/// The target of the warnings that a fast path is missing or wrong, and a slower one is used in its place.
pub(crate) const FALLBACK: &str = "consort::fallback";

/// Without the feature, there is nothing to inject.
#[cfg(not(feature = "fault-injection"))]
pub(crate) mod faults {
    pub(crate) use super::open;
    use crate::{Device, Result};

    pub(crate) fn any() -> bool {
        false
    }

    pub(crate) fn at_start(_: Device) -> Result<()> {
        Ok(())
    }

    pub(crate) fn at_operation(_: Device, _: &str) -> Result<()> {
        Ok(())
    }

    pub(crate) fn aims_at(_: Device, _: &str) -> bool {
        false
    }

    pub(crate) fn hides_fused_kernels(_: Device) -> bool {
        false
    }
}
