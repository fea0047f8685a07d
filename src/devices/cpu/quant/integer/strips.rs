//! Reading several rows of packed weights side by side, one in each lane of a vector.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, cast, pod_read_unaligned};

use super::instructions::Instructions;
use crate::devices::cpu::simd::prefetch;
use crate::quant::codebook::Codebook;

/// Weights are prefetched this many bytes past the current rows, since the hardware's prefetching stops at each page.
pub(super) const AHEAD: usize = 2048;

/// What takes a strip's weights, a group at a time.
pub(super) trait Sink<I: Instructions> {
    /// Whether the next strip is prefetched as this one is read.
    const PREFETCHES: bool;

    /// A weight is `(code - zero) * scale - minimum`, with the zero of its scheme's [`Grouping`](super::Grouping).
    fn group<const QUADS: usize>(&mut self, quads: [I::Words; QUADS], scale: I::Floats, minimum: Option<I::Floats>);
}

/// A row for each lane.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a, I> {
    pub cpu: I,
    first: *const u8,
    stride: usize,
    /// How many bytes can be read from the start of each row.
    reach: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a, I: Instructions> Strip<'a, I> {
    #[inline(always)]
    pub(super) fn new(cpu: I, bytes: &'a [u8], stride: usize) -> Self {
        let reach = bytes[stride.saturating_mul(I::LANES - 1)..].len();
        Self { cpu, first: bytes.as_ptr(), stride, reach, borrow: PhantomData }
    }

    /// These bytes of each row. Reads at fixed places in them need no further check.
    #[inline(always)]
    pub(super) fn part(self, at: usize, len: usize) -> Self {
        assert!(len <= self.reach && at <= self.reach - len);
        Self { first: self.first.wrapping_add(at), reach: len, ..self }
    }

    /// Prefetches a share of the next rows, in memory order. The share is that of `len` bytes from `at` in the current rows.
    #[inline(always)]
    pub(super) fn prefetch<S: Sink<I>>(self, at: usize, len: usize) {
        if S::PREFETCHES {
            let next = self.first.wrapping_add(I::LANES * self.stride + AHEAD);
            prefetch(next.wrapping_add(I::LANES * at), 0..I::LANES * len);
        }
    }

    #[inline(always)]
    fn bytes<const N: usize>(self, lane: usize, at: usize) -> &'a [u8; N] {
        assert!(lane < I::LANES);
        // SAFETY: `new` and `part` keep `reach` bytes of each lane's row within the borrowed ones.
        unsafe { &*self.part(at, N).first.add(lane * self.stride).cast() }
    }

    #[inline(always)]
    fn value<T: Pod, const N: usize>(self, lane: usize, at: usize) -> T {
        pod_read_unaligned(self.bytes::<N>(lane, at))
    }

    /// The words from `at` on, of which there must be a multiple of four.
    #[inline(always)]
    pub(super) fn words<const N: usize>(self, at: usize) -> [I::Words; N] {
        let mut words = [Zeroable::zeroed(); N];
        for (number, words) in words.as_chunks_mut().0.iter_mut().enumerate() {
            *words = self.cpu.transpose(
                #[inline(always)]
                |lane| self.bytes(lane, at + 16 * number),
            );
        }
        words
    }

    #[inline(always)]
    pub(super) fn word(self, at: usize) -> I::Words {
        self.cpu.gather(
            #[inline(always)]
            |lane| self.value::<u32, 4>(lane, at),
        )
    }

    #[inline(always)]
    pub(super) fn f16(self, at: usize) -> I::Floats {
        self.cpu.gather_halves(
            #[inline(always)]
            |lane| self.value::<u16, 2>(lane, at),
        )
    }

    #[inline(always)]
    pub(super) fn bf16(self, at: usize) -> I::Floats {
        cast(self.cpu.shift_left(
            self.cpu.gather(
                #[inline(always)]
                |lane| self.value::<u16, 2>(lane, at).into(),
            ),
            16,
        ))
    }

    /// What `value` makes of a byte.
    #[inline(always)]
    pub(super) fn byte(self, at: usize, value: impl Fn(u8) -> f32) -> I::Floats {
        cast(self.cpu.gather(
            #[inline(always)]
            |lane| value(self.value::<u8, 1>(lane, at)).to_bits(),
        ))
    }
}

/// The values of four-bit codes, with 128 added to make them unsigned.
#[inline(always)]
pub(super) fn look_up<I: Instructions>(cpu: I, codes: I::Words, codebook: &Codebook) -> I::Words {
    cpu.shuffle(unsigned(cpu, cpu.repeat(cast(*codebook))), codes)
}

/// Adds 128 to signed bytes.
#[inline(always)]
pub(super) fn unsigned<I: Instructions>(cpu: I, bytes: I::Words) -> I::Words {
    cpu.xor(bytes, cpu.splat(0x8080_8080))
}
