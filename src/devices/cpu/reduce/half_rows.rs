//! Sums of half-type rows on x86-64, which widen each vector in a register and so never store it.

use std::arch::x86_64::*;

use bytemuck::cast_slice;

use crate::DType;
use crate::devices::cpu::lanes::{LANES, fold};
use crate::devices::cpu::simd::{self, Level, prefetch};
use crate::devices::cpu::view::load;

/// Shorter rows are quicker to widen many at a time.
const SHORTEST: usize = 4 * LANES;
/// How many elements ahead to fetch.
const AHEAD: usize = 1024;

/// Sums rows of one half type. It exists only if the CPU has AVX2 and F16C.
#[derive(Clone, Copy)]
pub(super) struct HalfRows(DType);

impl HalfRows {
    pub(super) fn new(dtype: DType, len: usize) -> Option<Self> {
        let is_half = matches!(dtype, DType::F16 | DType::BF16);
        (is_half && len >= SHORTEST && simd::level() != Level::Portable).then_some(Self(dtype))
    }

    /// The same bits as [`fold`] gives for the widened row.
    pub(super) fn sum(self, row: &[u16]) -> f32 {
        // SAFETY: each level above the portable one has these features.
        unsafe { sum(self.0, row) }
    }
}

#[target_feature(enable = "avx2,f16c")]
fn sum(dtype: DType, row: &[u16]) -> f32 {
    let (groups, rest) = row.as_chunks::<LANES>();
    let mut lanes = [_mm256_setzero_ps(); LANES / 8];
    for group in groups {
        prefetch(group.as_ptr(), AHEAD..AHEAD + LANES);
        for (lanes, halves) in lanes.iter_mut().zip(group.as_chunks::<8>().0) {
            let halves = bytemuck::cast(*halves);
            let values = match dtype {
                DType::F16 => _mm256_cvtph_ps(halves),
                _ => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))),
            };
            *lanes = _mm256_add_ps(*lanes, values);
        }
    }
    // A fold of the lanes and then the rest carries on just as a fold of the whole row would have.
    let mut terms = [0.0; 2 * LANES];
    terms[..LANES].copy_from_slice(cast_slice(&lanes));
    if !rest.is_empty() {
        load(cast_slice(rest), dtype, &mut terms[LANES..][..rest.len()]);
    }
    fold([&terms[..LANES + rest.len()]], 0.0, |[x]| x, |a, b| a + b)
}
