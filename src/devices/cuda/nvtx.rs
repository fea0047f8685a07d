//! Ranges that name each operation in NVIDIA's Nsight tools.
//!
//! A tool attaches itself through `NVTX_INJECTION64_PATH`. Without that, the library is not even loaded.

use std::ffi::{CString, c_char, c_int};
use std::marker::PhantomData;
use std::sync::LazyLock;

use libloading::Library;

use super::locate;
use crate::devices::FALLBACK;

/// CUDA 12.9 and later have the first of each pair, and earlier versions the second.
const NAMES: &[&str] = if cfg!(windows) {
    &["nvtx3interop.dll", "nvToolsExt64_1.dll"]
} else {
    &["libnvtx3interop.so.1", "libnvToolsExt.so.1"]
};

struct Nvtx {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
    _library: Library,
}

static NVTX: LazyLock<Option<Nvtx>> = LazyLock::new(|| {
    std::env::var_os("NVTX_INJECTION64_PATH")?;
    let nvtx = locate::load(NAMES).and_then(|(library, _)| {
        // SAFETY: these are the types in `nvToolsExt.h`, and the library is kept with them.
        unsafe {
            let push = *library.get(b"nvtxRangePushA").ok()?;
            let pop = *library.get(b"nvtxRangePop").ok()?;
            Some(Nvtx { push, pop, _library: library })
        }
    });
    if nvtx.is_none() {
        let places = locate::PLACES;
        tracing::warn!(target: FALLBACK, "Nsight will show no names of operations; install {} (nvidia-nvtx) {places}", NAMES[0]);
    }
    nvtx
});

/// Ends its range when it is dropped, on the thread that began it.
pub(in crate::devices) struct Range(&'static Nvtx, PhantomData<*const ()>);

impl Range {
    /// `None` unless a tool is attached.
    #[inline]
    pub(in crate::devices) fn begin(name: impl FnOnce() -> String) -> Option<Self> {
        let nvtx = NVTX.as_ref()?;
        let name = CString::new(name()).ok()?;
        // SAFETY: the call copies the text.
        unsafe { (nvtx.push)(name.as_ptr()) };
        Some(Self(nvtx, PhantomData))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: it takes nothing, and this thread has begun a range.
        unsafe { (self.0.pop)() };
    }
}
