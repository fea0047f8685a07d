//! What the GPU engines may give up for speed.

use std::sync::OnceLock;

use crate::error::{ensure, error};
use crate::{Device, Result};

static IN_FORCE: OnceLock<GpuSettings> = OnceLock::new();

/// What the `cuda` and `tch-cuda` engines may give up for speed. The settings hold for the whole process, and are fixed
/// when the first such device is opened or described.
///
/// ```no_run
/// consort::GpuSettings::from_environment()?.tf32(true).apply()?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct GpuSettings {
    pub(super) tf32: bool,
    pub(super) deterministic: bool,
    pub(super) libraries: bool,
}

impl Default for GpuSettings {
    fn default() -> Self {
        Self { tf32: false, deterministic: true, libraries: true }
    }
}

impl GpuSettings {
    /// The settings that hold unless others are applied: the defaults, changed by `CONSORT_TF32`,
    /// `CONSORT_DETERMINISTIC` and `CONSORT_CUDA_LIBRARIES`, each of which may be `on` or `off`.
    pub fn from_environment() -> Result<Self> {
        let default = Self::default();
        Ok(Self {
            tf32: switch("CONSORT_TF32")?.unwrap_or(default.tf32),
            deterministic: switch("CONSORT_DETERMINISTIC")?.unwrap_or(default.deterministic),
            libraries: switch("CONSORT_CUDA_LIBRARIES")?.unwrap_or(default.libraries),
        })
    }

    /// Whether products and convolutions of `f32` may round their operands to TF32, which has 10 bits of mantissa and
    /// runs on tensor cores. Off, unless set.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Whether a device repeats its bits from run to run, and attention's dropout draws the same mask on every engine
    /// and any number of devices. On, unless set. Turning it off gives up both, for the libraries' fastest kernels.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Whether the `cuda` engine uses cuBLASLt and cuDNN. On, unless set.
    pub fn cuda_libraries(self, libraries: bool) -> Self {
        Self { libraries, ..self }
    }

    /// Puts these settings in force.
    ///
    /// # Errors
    ///
    /// If others are in force already.
    pub fn apply(self) -> Result<()> {
        let in_force = *IN_FORCE.get_or_init(|| self);
        ensure!(in_force == self, Invalid, "{in_force:?} is in force already; apply settings before using a GPU");
        Ok(())
    }

    /// Whether attention on this device may drop weights by a library's mask, which Consort cannot draw again.
    pub(crate) fn allow_foreign_masks(device: Device) -> bool {
        matches!(device, Device::Cuda(_) | Device::TchCuda(_))
            && IN_FORCE.get().is_some_and(|settings| !settings.deterministic)
    }

    /// The settings in force, which this fixes.
    #[cfg(any(feature = "cuda", feature = "tch"))]
    pub(super) fn get() -> Result<Self> {
        match IN_FORCE.get() {
            Some(settings) => Ok(*settings),
            None => Self::from_environment().map(|settings| *IN_FORCE.get_or_init(|| settings)),
        }
    }
}

fn switch(name: &str) -> Result<Option<bool>> {
    let text = std::env::var_os(name).unwrap_or_default();
    match text.to_string_lossy().trim().to_lowercase().as_str() {
        "" => Ok(None),
        "on" | "1" => Ok(Some(true)),
        "off" | "0" => Ok(Some(false)),
        _ => Err(error!(Invalid, "{name} is {text:?}, but needs on or off")),
    }
}
