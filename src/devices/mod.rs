//! Devices, how they are found, and the engines that compute on them.
//!
//! An engine supplies buffers and kernels. It knows nothing of mailboxes, liveness or autograd.

pub(crate) mod cpu;
mod device;
mod discovery;
mod engine;
mod host;
mod spin;

pub use device::{Device, DeviceId};
pub(crate) use discovery::unavailable;
pub use discovery::{DeviceInfo, devices};
pub(crate) use engine::{Engine, Input, Output};
pub(crate) use host::{Block, HostBuffer};
pub(crate) use spin::spin;
