//! Compiles CUDA source for one GPU. No header of the toolkit's is needed: the two that kernels include are given here.

use std::ffi::CStr;

use super::cache;
use super::context::capability;
use super::nvrtc::{Nvrtc, Target};

/// The first architecture with `__grid_constant__`. It is only a hint, so for older ones it is left out.
const VOLTA: i32 = 70;

const HALF: &CStr = cr#"struct __half {
    unsigned short bits;
    __half() = default;
    explicit __device__ __half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
    explicit __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
};
struct __half2 { __half x, y; };"#;
const HEADERS: [[&CStr; 2]; 2] = [[c"cuda_runtime.h", c""], [c"cuda_fp16.h", HALF]];

pub(in crate::devices) struct Compiler {
    nvrtc: &'static Nvrtc,
    target: Target,
}

impl Compiler {
    /// Opens nothing. An error has the cause and the remedy.
    pub(in crate::devices) fn for_gpu(index: u32) -> Result<Self, String> {
        let nvrtc = Nvrtc::get()?;
        let [major, minor] = capability(index)?;
        let own = 10 * major + minor;
        match nvrtc.architectures().into_iter().filter(|&known| known <= own).max() {
            Some(known) if known == own => Ok(Self { nvrtc, target: Target::Cubin(own) }),
            // The GPU is newer than NVRTC.
            Some(older) => Ok(Self { nvrtc, target: Target::Ptx(older) }),
            None => Err(format!(
                "NVRTC {} no longer compiles for compute capability {major}.{minor}; let the loader find only an older \
                 libnvrtc",
                nvrtc.version
            )),
        }
    }

    /// Where this compiler's code for a kernel is kept. `identity` must differ whenever the source's meaning does.
    pub(super) fn cache_entry(&self, name: &str, identity: u128) -> cache::Entry {
        cache::Entry::new(name, &(self.nvrtc.version, self.target, HEADERS, identity))
    }

    /// Code that the driver can load, or NVRTC's complaints.
    pub(super) fn compile(&self, source: &str) -> Result<Vec<u8>, String> {
        let (Target::Cubin(architecture) | Target::Ptx(architecture)) = self.target;
        let source = if architecture < VOLTA { &source.replace("__grid_constant__", "") } else { source };
        self.nvrtc.compile(source, &HEADERS, self.target)
    }
}
