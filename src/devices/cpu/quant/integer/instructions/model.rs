//! Stand-ins for AVX-VNNI's one instruction, for tests on processors that lack it.

use std::arch::x86_64::__m256i;

use bytemuck::cast;

use super::portable;
use super::x86::{Avx2, AvxVnni, Pairs, pairs};

// The same instruction, as AVX-512 encodes it.
pairs!(EvexVnni: __m256i, ymm_reg, ["avx2", "f16c", "avx512vl", "avx512vnni"], 4, "vpdpwssd {sums}, {a}, {b}");

/// The instruction in software.
#[derive(Clone, Copy)]
pub(in super::super) struct ModelVnni(Avx2);

impl Pairs<__m256i> for ModelVnni {
    const CHAINS: usize = AvxVnni::CHAINS;

    fn detect() -> Option<Self> {
        Avx2::detect().map(Self)
    }

    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enable(kernel)
    }

    #[inline(never)]
    fn add_pairs(self, sums: __m256i, a: __m256i, b: __m256i) -> __m256i {
        let [sums, a, b]: [[[u32; 4]; 2]; 3] = cast([sums, a, b]);
        cast([0, 1].map(|half| portable::add_pairs(sums[half], a[half], b[half])))
    }
}
