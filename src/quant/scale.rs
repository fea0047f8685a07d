//! The types that scales are stored in.

use std::sync::LazyLock;

use half::{bf16, f16};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ScaleType {
    F32,
    F16,
    BF16,
    /// E4M3, without its sign.
    Fp8,
}

/// Every `f16` by its bits. Between two blocks, a load is quicker than any conversion.
#[derive(Clone, Copy)]
pub(crate) struct Halves(&'static [f32; 1 << 16]);

impl Halves {
    pub(crate) fn table() -> Self {
        static TABLE: LazyLock<Vec<f32>> =
            LazyLock::new(|| (0..=u16::MAX).map(|x| f16::from_bits(x).to_f32()).collect());
        Self(TABLE.first_chunk().expect("there is one for each"))
    }

    /// The `f16` in the two bytes from `at`.
    #[inline(always)]
    pub(crate) fn read(self, block: &[u8], at: usize) -> f32 {
        self.0[usize::from(u16::from_le(bytemuck::pod_read_unaligned(&block[at..at + 2])))]
    }
}

static FP8: [f32; 128] = {
    let (mut table, mut bits) = ([f32::NAN; 128], 0);
    while bits < 127 {
        let steps = if bits < 8 { bits } else { (8 + bits % 8) << (bits / 8 - 1) };
        table[bits] = steps as f32 / 512.0;
        bits += 1;
    }
    table
};

impl ScaleType {
    #[inline]
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Fp8 => 1,
        }
    }

    pub(super) fn largest(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::F16 => f16::MAX.to_f32(),
            Self::BF16 => bf16::MAX.to_f32(),
            Self::Fp8 => FP8[126],
        }
    }

    #[inline(always)]
    pub(crate) fn value(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => Halves::table().0[bits as u16 as usize],
            Self::BF16 => f32::from_bits(bits << 16),
            Self::Fp8 => FP8[bits as usize % 128],
        }
    }

    /// The bits of the least value that is no less than `scale`, if there is one. Rounding up clips nothing.
    pub(super) fn at_least(self, scale: f32) -> Option<u32> {
        let near = match self {
            Self::F32 => scale.to_bits(),
            Self::F16 => f16::from_f32(scale).to_bits().into(),
            Self::BF16 => bf16::from_f32(scale).to_bits().into(),
            Self::Fp8 => FP8.partition_point(|&value| value < scale) as u32,
        };
        (0.0..=self.largest()).contains(&scale).then(|| near + u32::from(self.value(near) < scale))
    }
}
