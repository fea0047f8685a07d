//! Which devices this build can use on this machine, why not the others, and what each device name means here.

use std::str::FromStr;

use super::device::KINDS;
use super::{Device, DeviceId, cpu};
use crate::error::error;
use crate::{Error, Result};

/// What [`devices`] found out about one type of device.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The first device of the type.
    pub device: Device,
    /// The engine that serves it.
    pub engine: &'static str,
    /// How many there are to use. The CPU counts once, however many actors share it.
    pub count: usize,
    /// The hardware, if it is usable.
    pub description: Option<String>,
    /// The cause and the remedy, if it is not.
    pub problem: Option<String>,
}

impl DeviceInfo {
    /// Whether an actor can be started on it.
    pub fn is_usable(&self) -> bool {
        self.count > 0
    }
}

/// Every type of device: what is usable, and why the rest is not. Starts no actor.
pub fn devices() -> Vec<DeviceInfo> {
    (0..KINDS.len() as u16).filter_map(|kind| Device::from_id(DeviceId { kind, index: 0 }).ok()).map(probe).collect()
}

fn probe(device: Device) -> DeviceInfo {
    let absent = |feature: &str| {
        Err(if matches!(device, Device::Metal(_) | Device::Mps) && !cfg!(target_vendor = "apple") {
            format!("it needs macOS and the cargo feature `{feature}`")
        } else {
            format!("its engine is not compiled in; it needs a build with the cargo feature `{feature}`")
        })
    };
    let (engine, found) = match device {
        Device::Cpu(_) => ("cpu", cpu::describe().map_err(|error| error.to_string())),
        Device::Vulkan(_) | Device::Metal(_) => ("cubecl-wgpu", absent("wgpu")),
        Device::Cuda(_) => ("cubecl-cuda", absent("cuda")),
        Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan => ("libtorch", absent("tch")),
    };
    DeviceInfo { device, engine, count: found.is_ok().into(), problem: found.clone().err(), description: found.ok() }
}

/// The error for a device that has no engine to start.
pub(crate) fn unavailable(device: Device) -> Error {
    error!(Device, "{device} is not available: {}. {}", probe(device).problem.unwrap_or_default(), usable())
}

fn usable() -> String {
    let names: Vec<String> = devices().iter().filter(|info| info.is_usable()).map(|info| info.device.into()).collect();
    format!("Usable devices: {}", if names.is_empty() { "none".into() } else { names.join(", ") })
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (name, index) = lower.split_once(':').unwrap_or((&lower, "0"));
        let name = match name {
            "ndarray" | "auto" => "cpu",
            "wgpu" if cfg!(target_vendor = "apple") => "metal",
            "wgpu" => "vulkan",
            "tch" => "tch-cpu",
            name => name,
        };
        let refuse = |cause: &str| error!(Device, "unknown device {:?}: {cause}. {}", text.trim(), usable());
        let Some(kind) = KINDS.iter().position(|&kind| kind == name) else {
            return Err(refuse(&format!("write NAME or NAME:INDEX, with auto or one of {}", KINDS.join(", "))));
        };
        let index = index.parse().map_err(|_| refuse(&format!("the index must be a number from 0 to {}", u32::MAX)))?;
        Device::from_id(DeviceId { kind: kind as u16, index }).map_err(|_| refuse(&format!("there is only one {name}")))
    }
}

impl TryFrom<String> for Device {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
