//! Which devices this build can use on this machine, why not the others, and what each device name means here.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::backends::{engine_name, survey};
use super::device::KINDS;
use super::{Device, DeviceId};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// One device, as its engine sees it before opening it.
#[derive(Clone)]
pub(super) struct Hardware {
    pub name: String,
    pub memory_bytes: Option<u64>,
    /// A GPU that is emulated on the CPU.
    pub software: bool,
}

/// The devices of one type, the best first; or, if there are none, the cause and the remedy.
pub(super) type Survey = Result<Vec<Hardware>, String>;

/// What [`devices`] found out about a device, or about a type of which there is none.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The device; for an absent type, its index 0.
    pub device: Device,
    /// The engine that serves it.
    pub engine: &'static str,
    /// How many of its type there are. The CPU counts once, however many actors share it.
    pub count: usize,
    /// The hardware's name, if it is present.
    pub description: Option<String>,
    /// The size of its memory, if the driver tells.
    pub memory_bytes: Option<u64>,
    /// Whether it is a GPU that is emulated on the CPU, which is good for tests alone.
    pub software: bool,
    /// The cause and the remedy, if it is absent.
    pub problem: Option<String>,
}

impl DeviceInfo {
    /// Whether an actor can be started on it.
    pub fn is_usable(&self) -> bool {
        self.count > 0
    }

    /// The libraries of a usable `cuda` device, which this loads. For any other device the report is empty.
    ///
    /// # Errors
    ///
    /// If a variable of the [`GpuSettings`](crate::GpuSettings) is mistyped.
    pub fn cuda_libraries(&self) -> Result<CudaLibraries> {
        match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(_) if self.is_usable() => super::cube::cuda::report(),
            _ => Ok(CudaLibraries::default()),
        }
    }
}

/// Which of NVIDIA's libraries were found, and what they are used for. A library is checked when it is first used, so
/// a later report may have more problems.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct CudaLibraries {
    /// The version and the file of each library that was found, by its name.
    pub found: BTreeMap<&'static str, String>,
    /// Why a library is not used, or not for everything.
    pub problems: BTreeMap<&'static str, String>,
    /// Whose kernels are tried first for `products`, `convolution` and `attention`: a library's, or `Consort`'s own.
    pub paths: BTreeMap<&'static str, &'static str>,
}

/// Every device that is present, and for each other type of device, why it is not. Starts no actor.
pub fn devices() -> Vec<DeviceInfo> {
    (0..KINDS.len() as u16)
        .filter_map(|kind| Device::from_id(DeviceId { kind, index: 0 }).ok())
        .flat_map(list)
        .collect()
}

fn list(first: Device) -> Vec<DeviceInfo> {
    let blank = DeviceInfo {
        device: first,
        engine: engine_name(first),
        count: 0,
        description: None,
        memory_bytes: None,
        software: false,
        problem: None,
    };
    let found = match survey(first) {
        Ok(found) => found,
        Err(problem) => return vec![DeviceInfo { problem: Some(problem), ..blank }],
    };
    let count = found.len();
    let describe = |(index, Hardware { name, memory_bytes, software })| {
        let device = Device::from_id(DeviceId { index, ..first.id() }).ok()?;
        Some(DeviceInfo { device, count, description: Some(name), memory_bytes, software, ..blank.clone() })
    };
    (0..).zip(found).filter_map(describe).collect()
}

/// Refuses a device that is not there to be opened.
pub(crate) fn require(device: Device) -> Result<()> {
    let problem = match device {
        Device::Cpu(_) => return Ok(()),
        _ => match survey(device) {
            Ok(found) if (device.id().index as usize) < found.len() => return Ok(()),
            Ok(found) => format!("this machine has {} of that type, numbered from 0", found.len()),
            Err(problem) => problem,
        },
    };
    Err(error!(Device, "{device} is not available: {problem}. {}", usable()))
}

fn usable() -> String {
    let names: Vec<String> = devices().iter().filter(|info| info.is_usable()).map(|info| info.device.into()).collect();
    format!("Usable devices: {}", if names.is_empty() { "none".into() } else { names.join(", ") })
}

/// The name of the first of these types of GPU that is really there.
fn first_present(gpus: &[Device]) -> Option<&'static str> {
    let real = |gpu: &&Device| survey(**gpu).is_ok_and(|found| found.first().is_some_and(|best| !best.software));
    gpus.iter().find(real).map(|gpu| KINDS[usize::from(gpu.id().kind)])
}

/// The processor and the main memory.
pub(super) fn host_hardware() -> Hardware {
    static HOST: LazyLock<Hardware> = LazyLock::new(|| {
        let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::nothing().with_ram()));
        let name = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
        let memory_bytes = Some(system.total_memory()).filter(|&bytes| bytes > 0);
        Hardware {
            name: if name.is_empty() { std::env::consts::ARCH } else { name }.into(),
            memory_bytes,
            software: false,
        }
    });
    HOST.clone()
}

const MAX_TEXT: usize = 256;

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        use Device::*;
        ensure!(text.len() <= MAX_TEXT, Device, "a device's text is longer than the limit of {MAX_TEXT} bytes");
        let lower = text.trim().to_ascii_lowercase();
        let (name, index) = lower.split_once(':').unwrap_or((&lower, "0"));
        let name = match name {
            "auto" => first_present(&[Cuda(0), TchCuda(0), Mps, Metal(0), Vulkan(0)]).unwrap_or("cpu"),
            "ndarray" => "cpu",
            "wgpu" if cfg!(target_vendor = "apple") => "metal",
            "wgpu" => "vulkan",
            "tch" => first_present(&[TchCuda(0), Mps]).unwrap_or("tch-cpu"),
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
