//! The instruction set, chosen at run time.
//!
//! Kernels are plain, branch-free loops, which [`vectorized!`] compiles once for each level. They fuse no
//! multiplication with an addition and fix their own order of summation, so all levels give the same bits.

use std::sync::LazyLock;

use crate::Result;
use crate::error::error;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Level {
    /// What the target always has: SSE2 on x86-64, NEON on AArch64.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Level {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Portable if cfg!(target_arch = "aarch64") => "neon",
            Self::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "avx512",
        }
    }
}

/// The levels that this CPU has, best first.
fn present() -> Vec<Level> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        if has!("avx2") && has!("fma") && has!("f16c") {
            let wide = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            return [Level::Avx512, Level::Avx2, Level::Portable][usize::from(!wide)..].to_vec();
        }
    }
    vec![Level::Portable]
}

static CHOSEN: LazyLock<Result<Level>> = LazyLock::new(|| {
    let levels = present();
    let Some(wanted) = std::env::var_os("CONSORT_SIMD").filter(|text| !text.is_empty()) else {
        return Ok(levels[0]);
    };
    let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
    let found = levels.iter().copied().find(|level| wanted == level.name());
    found.ok_or_else(|| error!(Invalid, "CONSORT_SIMD is {wanted:?}, but this CPU has {}", names.join(", ")))
});

pub(super) fn chosen() -> Result<Level> {
    CHOSEN.clone()
}

/// The level that kernels run at. The engine does not start if `CONSORT_SIMD` is invalid.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn level() -> Level {
    *CHOSEN.as_ref().unwrap_or(&Level::Portable)
}

/// The best level that the CPU has, whichever is chosen.
#[cfg(target_arch = "x86_64")]
pub(super) fn best() -> Level {
    static BEST: LazyLock<Level> = LazyLock::new(|| present()[0]);
    *BEST
}

#[inline(always)]
pub(super) fn dispatch<R>(kernel: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2")]
        fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }

        match level() {
            // SAFETY: a level is chosen only if `present` detected its features.
            Level::Avx2 => return unsafe { avx2(kernel) },
            // SAFETY: as above.
            Level::Avx512 => return unsafe { avx512(kernel) },
            Level::Portable => {}
        }
    }
    kernel()
}

/// Starts to fetch these elements into the cache. They need not exist.
#[inline(always)]
pub(super) fn prefetch<T>(_start: *const T, _elements: std::ops::Range<usize>) {
    #[cfg(target_arch = "x86_64")]
    for element in _elements.step_by(64 / size_of::<T>()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(_start.wrapping_add(element).cast()) };
    }
}

/// Runs a block at the chosen level. Whatever it calls must be inlined to benefit.
macro_rules! vectorized {
    ($($body:tt)*) => {
        $crate::devices::cpu::simd::dispatch(#[inline(always)] || { $($body)* })
    };
}

pub(super) use vectorized;
