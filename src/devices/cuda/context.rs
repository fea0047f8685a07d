//! A GPU's primary context, and what the driver's results mean for it.
//!
//! The application may use the same context, so it is never reset, and is current only during a call.

use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdevice_attribute, CUresult};
use parking_lot::{Mutex, MutexGuard};

use crate::error::error;
use crate::{Device, Error, Result};

/// The results after which, as `cuda.h` says, only a new process can use the GPU; and those of failing hardware.
/// They are numbers because older bindings lack some of the names.
const STICKY: [u32; 16] = [214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911, 999];

pub(super) struct Context {
    /// Whose it is: `cuda:N` or `tch-cuda:N`.
    pub device: Device,
    pub index: u32,
    raw: CUcontext,
    lost: OnceLock<String>,
    /// Some calls wait for the whole GPU while they keep other threads from launching. If the GPU is in a collective
    /// that another has yet to launch, that never ends. So those calls, and the launch of a collective, hold this.
    pub gate: Mutex<()>,
}

// SAFETY: the driver's handles may be used on any thread, and on several at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub(super) fn retain(device: Device) -> Result<Arc<Self>> {
        let index = device.id().index;
        let mut raw = null_mut();
        // SAFETY: the call checks the device, and writes one handle.
        match unsafe { sys::cuDevicePrimaryCtxRetain(&raw mut raw, index as CUdevice) } {
            CUresult::CUDA_SUCCESS => {
                Ok(Arc::new(Self { device, index, raw, lost: OnceLock::new(), gate: Mutex::new(()) }))
            }
            result => Err(error!(Device, "cannot open its context: {}", describe(result))),
        }
    }

    pub(super) fn raw(&self) -> CUcontext {
        self.raw
    }

    /// Runs `work` with this context current.
    pub(super) fn within<T>(&self, work: impl FnOnce() -> T) -> Result<T, CUresult> {
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw) }.result().map_err(|DriverError(result)| result)?;
        let outcome = work();
        // SAFETY: the call writes one handle.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
        Ok(outcome)
    }

    /// Makes a call whose failure may not be this GPU's, or does not matter.
    pub(super) fn attempt(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        self.within(call).unwrap_or_else(|result| result)
    }

    /// Makes a call in order to `purpose`, such as "launch a kernel".
    pub(super) fn call(&self, purpose: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        self.judge(purpose, self.attempt(call))
    }

    /// As [`call`](Self::call), for a library, whose results are its own.
    pub(super) fn call_library<T>(&self, purpose: &str, work: impl FnOnce() -> T) -> Result<T> {
        self.within(work).map_err(|result| self.judge(purpose, result).expect_err("it is not a success"))
    }

    /// To be held during a call that may wait for the whole GPU.
    pub(super) fn between_collectives(&self) -> MutexGuard<'_, ()> {
        self.gate.lock()
    }

    /// A lack of memory fails one call. After any other failure nobody can tell which values are right, so it loses
    /// the device.
    pub(super) fn judge(&self, purpose: &str, result: CUresult) -> Result<()> {
        match result {
            CUresult::CUDA_SUCCESS => Ok(()),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                self.healthy()?;
                Err(error!(OutOfMemory, "out of memory: cannot {purpose}"))
            }
            _ => Err(self.loss(self.lost.get_or_init(|| format!("cannot {purpose}: {}", describe(result))))),
        }
    }

    pub(super) fn healthy(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(self.loss(cause)))
    }

    fn loss(&self, cause: &str) -> Error {
        error!(DeviceLost, "{} is lost: {cause}", self.device)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this ends the hold that `retain` took, and all that was made in the context has kept it alive.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.index as CUdevice) };
    }
}

pub(super) fn is_sticky(result: CUresult) -> bool {
    STICKY.contains(&(result as u32))
}

/// A result's name and meaning, and its remedy if it is sticky.
pub(super) fn describe(result: CUresult) -> String {
    let error = DriverError(result);
    let name =
        error.error_name().map_or_else(|_| format!("error {}", result as u32).into(), |name| name.to_string_lossy());
    let meaning = error.error_string().unwrap_or(c"unknown").to_string_lossy();
    let remedy = if is_sticky(result) { "; only a new process can use this GPU again" } else { "" };
    format!("{name} ({meaning}){remedy}")
}

/// A GPU's compute capability, major and minor. The GPU is not opened for it.
pub(super) fn capability(index: u32) -> Result<[i32; 2], String> {
    Ok([
        attribute(index, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(index, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
    ])
}

/// A property of a GPU, which is not opened for it.
pub(super) fn attribute(index: u32, which: CUdevice_attribute) -> Result<i32, String> {
    let mut value = 0;
    // SAFETY: the call checks the device, and writes one integer.
    match unsafe { sys::cuDeviceGetAttribute(&raw mut value, which, index as CUdevice) } {
        CUresult::CUDA_SUCCESS => Ok(value),
        result => Err(format!("the NVIDIA driver (libcuda) answers {}", describe(result))),
    }
}
