//! Compiles CUDA source for one GPU, with NVRTC.
//!
//! It makes machine code, which an older driver of the same major version can load, where it could not load PTX. No
//! header of the toolkit's is needed: the two that kernels include are given here.

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};

use super::cache;
use super::context::attribute;

/// The first version with `__grid_constant__`. Memory pools are older.
const OLDEST: Version = Version(11, 7);
/// The first architecture with `__grid_constant__`. It is only a hint, so for older ones it is left out.
const VOLTA: i32 = 70;

const HEADER_NAMES: [&CStr; 2] = [c"cuda_runtime.h", c"cuda_fp16.h"];
const HEADERS: [&CStr; 2] = [
    c"",
    cr#"struct __half {
    unsigned short bits;
    __half() = default;
    explicit __device__ __half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    explicit __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct __half2 { __half x, y; };"#,
];

/// Of CUDA: major and minor.
#[derive(Clone, Copy, Hash, PartialEq, PartialOrd)]
struct Version(i32, i32);

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Hash)]
pub(in crate::devices) struct Compiler {
    version: Version,
    /// A compute capability, such as 90 for 9.0.
    architecture: i32,
    /// The GPU is newer than NVRTC, so the driver has to finish the job.
    stops_at_ptx: bool,
}

impl Compiler {
    /// Opens nothing. An error has the cause and the remedy.
    pub(in crate::devices) fn for_gpu(index: u32) -> Result<Self, String> {
        // SAFETY: this loads NVIDIA's library, which anything that uses CUDA has to trust.
        if !unsafe { sys::is_culib_present() } {
            return Err("there is no NVRTC (libnvrtc was not found); install the CUDA toolkit or PyPI's \
                        nvidia-cuda-nvrtc, and put its libraries where the loader looks"
                .into());
        }
        let version = nvrtc_version();
        let driver = driver_version();
        if version < OLDEST || driver < OLDEST {
            return Err(format!(
                "NVRTC is of CUDA {version} and the driver of {driver}; both must be {OLDEST} or later"
            ));
        }
        if version.0 > driver.0 {
            return Err(format!(
                "the driver is of CUDA {driver}, and cannot run the code of NVRTC {version}; update the driver, or put \
                 libnvrtc.so.{} ahead of it where the loader looks",
                driver.0
            ));
        }
        let major = attribute(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let own = 10 * major + minor;
        match architectures().into_iter().filter(|&known| known <= own).max() {
            Some(architecture) => Ok(Self { version, architecture, stops_at_ptx: architecture != own }),
            None => Err(format!(
                "NVRTC {version} no longer compiles for compute capability {major}.{minor}; put an older libnvrtc \
                 ahead of it where the loader looks"
            )),
        }
    }

    /// Where this compiler's code for a kernel is kept. `identity` must differ whenever the source's meaning does.
    pub(super) fn cache_entry(&self, name: &str, identity: u128) -> cache::Entry {
        cache::Entry::new(name, &(self, HEADERS, identity))
    }

    /// Code that the driver can load, or NVRTC's complaints.
    pub(super) fn compile(&self, source: &str) -> Result<Vec<u8>, String> {
        let source = if self.architecture < VOLTA { &source.replace("__grid_constant__", "") } else { source };
        let program = Program::new(source)?;
        let prefix = if self.stops_at_ptx { "compute" } else { "sm" };
        let target = format!("--gpu-architecture={prefix}_{}\0", self.architecture);
        // SAFETY: the program is alive, and the one option ends with a zero.
        if let Err(cause) = check(unsafe { sys::nvrtcCompileProgram(program.0, 1, [target.as_ptr().cast()].as_ptr()) })
        {
            let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
            return Err(format!("{cause}: {}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n'])));
        }
        if self.stops_at_ptx {
            program.output(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)
        } else {
            program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
        }
    }
}

fn nvrtc_version() -> Version {
    let mut version = Version(0, 0);
    // SAFETY: the call writes two integers.
    unsafe { sys::nvrtcVersion(&raw mut version.0, &raw mut version.1) };
    version
}

fn driver_version() -> Version {
    let mut number = 0;
    // SAFETY: the call writes one integer.
    unsafe { cudarc::driver::sys::cuDriverGetVersion(&raw mut number) };
    Version(number / 1000, number % 1000 / 10)
}

fn architectures() -> Vec<i32> {
    let mut count = 0;
    // SAFETY: the first call writes one integer, and the second that many.
    unsafe {
        sys::nvrtcGetNumSupportedArchs(&raw mut count);
        let mut known = vec![0; count as usize];
        sys::nvrtcGetSupportedArchs(known.as_mut_ptr());
        known
    }
}

fn check(result: nvrtcResult) -> Result<(), String> {
    result.result().map_err(|error| format!("{:?}", error.0))
}

struct Program(nvrtcProgram);

impl Program {
    fn new(source: &str) -> Result<Self, String> {
        let source = CString::new(source).map_err(|cause| cause.to_string())?;
        let headers = HEADERS.map(CStr::as_ptr);
        let names = HEADER_NAMES.map(CStr::as_ptr);
        let count = headers.len() as i32;
        let mut raw = null_mut();
        // SAFETY: all the strings end with a zero, and there are `count` of each kind.
        check(unsafe {
            sys::nvrtcCreateProgram(&raw mut raw, source.as_ptr(), null(), count, headers.as_ptr(), names.as_ptr())
        })?;
        Ok(Self(raw))
    }

    /// One of its outputs, by the pair of functions that give its size and its bytes.
    fn output(
        &self,
        size_of: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        bytes_of: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is alive, and the call writes one size.
        check(unsafe { size_of(self.0, &raw mut size) })?;
        let mut bytes = vec![0u8; size];
        // SAFETY: the call writes that many bytes.
        check(unsafe { bytes_of(self.0, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again.
        unsafe { sys::nvrtcDestroyProgram(&raw mut self.0) };
    }
}
