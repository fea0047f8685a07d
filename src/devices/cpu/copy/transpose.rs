//! Transposing a matrix: in tiles that fit the L1 cache, and each tile in squares that fit the vector registers.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::Pod;

use super::block::{Strides, copy_rows};
use crate::devices::cpu::simd::{prefetch, vectorized};

/// The side of a tile, in elements.
pub(super) const TILE: usize = 64;
/// Rows that are a multiple of this many bytes apart compete for a few sets of the L1 cache.
const CONFLICT_STRIDE: usize = 512;

/// The side of a square: how many elements a vector holds.
pub(super) const fn side<T>() -> usize {
    size_of::<Vector>() / size_of::<T>()
}

/// Copies a matrix whose columns are contiguous to one whose rows are. Neither size is below [`side`].
pub(super) fn transpose<T: Pod>(data: &[T], from: Strides, out: &mut [T], to: Strides, [rows, columns]: [usize; 2]) {
    if rows * columns <= TILE * TILE {
        return transpose_tile(data, from, out, to, [rows, columns], |_| {});
    }
    // The source of a tile whose lines would evict each other is first copied to where they do not.
    let mut staging =
        (from.column * size_of::<T>()).is_multiple_of(CONFLICT_STRIDE).then(|| vec![T::zeroed(); TILE * TILE]);
    for rows in cut::<T>(rows) {
        for columns in cut::<T>(columns) {
            let shape = [rows.len(), columns.len()];
            let from = Strides { start: from.at(rows.start, columns.start), ..from };
            let to = Strides { start: to.at(rows.start, columns.start), ..to };
            let next_out = out.as_ptr().wrapping_add(to.at(0, TILE));
            let next_data = data.as_ptr().wrapping_add(from.at(0, TILE));
            let prefetch_next = |line: usize| {
                prefetch(next_out.wrapping_add(line * to.row), 0..shape[1]);
                prefetch(next_data.wrapping_add(line * from.column), 0..shape[0]);
            };
            match &mut staging {
                Some(staging) => {
                    copy_rows(data, staging, [shape[1], shape[0]], |column| [from.at(0, column), column * TILE]);
                    transpose_tile(staging, Strides { start: 0, row: 1, column: TILE }, out, to, shape, prefetch_next);
                }
                None => transpose_tile(data, from, out, to, shape, prefetch_next),
            }
        }
    }
}

/// The ranges of the tiles along one side. The last one overlaps its neighbour if it would be narrower than a square.
fn cut<T>(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(TILE).map(move |first| first.min(len - side::<T>())..len.min(first + TILE))
}

/// Calls `before_row` with each row's number shortly before it is written.
fn transpose_tile<T: Pod>(
    data: &[T],
    from: Strides,
    out: &mut [T],
    to: Strides,
    shape: [usize; 2],
    before_row: impl Fn(usize),
) {
    vectorized!(match const { size_of::<T>() } {
        1 => in_squares::<T, 16>(data, from, out, to, shape, before_row),
        2 => in_squares::<T, 8>(data, from, out, to, shape, before_row),
        4 => in_squares::<T, 4>(data, from, out, to, shape, before_row),
        _ => in_squares::<T, 2>(data, from, out, to, shape, before_row),
    });
}

#[inline(always)]
fn in_squares<T: Pod, const SIDE: usize>(
    data: &[T],
    from: Strides,
    out: &mut [T],
    to: Strides,
    [rows, columns]: [usize; 2],
    before_row: impl Fn(usize),
) {
    assert!(size_of::<[T; SIDE]>() == size_of::<Vector>() && rows.min(columns) >= SIDE);
    assert!(from.row == 1 && from.at(rows - 1, columns - 1) < data.len());
    assert!(to.column == 1 && to.at(rows - 1, columns - 1) < out.len());
    let starts = |len: usize| (0..len.div_ceil(SIDE)).map(move |number| (number * SIDE).min(len - SIDE));
    for row in starts(rows) {
        (row..row + SIDE).for_each(&before_row);
        for column in starts(columns) {
            // SAFETY: the square lies within the matrix, whose last element is in `data`, as was checked above.
            let load =
                |line| unsafe { data.as_ptr().add(from.at(row, column + line)).cast::<Vector>().read_unaligned() };
            let mut square: [Vector; SIDE] = from_fn(load);
            // Each round of interleaving moves one bit of an element's index from its line to its lane, and one back.
            for _ in 0..SIDE.ilog2() {
                let before = square;
                for line in 0..SIDE / 2 {
                    [square[2 * line], square[2 * line + 1]] = interleave::<T>(before[line], before[line + SIDE / 2]);
                }
            }
            for (line, vector) in square.into_iter().enumerate() {
                // SAFETY: as above, for `out`.
                unsafe { out.as_mut_ptr().add(to.at(row + line, column)).cast::<Vector>().write_unaligned(vector) };
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint8x16_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
type Vector = [u8; 16];

/// Takes elements of `T` from two vectors in turn.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn interleave<T>(a: Vector, b: Vector) -> [Vector; 2] {
    use std::arch::x86_64::*;
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        match const { size_of::<T>() } {
            1 => [_mm_unpacklo_epi8(a, b), _mm_unpackhi_epi8(a, b)],
            2 => [_mm_unpacklo_epi16(a, b), _mm_unpackhi_epi16(a, b)],
            4 => [_mm_unpacklo_epi32(a, b), _mm_unpackhi_epi32(a, b)],
            _ => [_mm_unpacklo_epi64(a, b), _mm_unpackhi_epi64(a, b)],
        }
    }
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn interleave<T>(a: Vector, b: Vector) -> [Vector; 2] {
    use std::arch::aarch64::*;
    macro_rules! zip {
        ($from_bytes:ident, $low:ident, $high:ident, $to_bytes:ident) => {
            [$to_bytes($low($from_bytes(a), $from_bytes(b))), $to_bytes($high($from_bytes(a), $from_bytes(b)))]
        };
    }
    // SAFETY: every AArch64 processor has NEON.
    unsafe {
        match const { size_of::<T>() } {
            1 => [vzip1q_u8(a, b), vzip2q_u8(a, b)],
            2 => zip!(vreinterpretq_u16_u8, vzip1q_u16, vzip2q_u16, vreinterpretq_u8_u16),
            4 => zip!(vreinterpretq_u32_u8, vzip1q_u32, vzip2q_u32, vreinterpretq_u8_u32),
            _ => zip!(vreinterpretq_u64_u8, vzip1q_u64, vzip2q_u64, vreinterpretq_u8_u64),
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
#[inline(always)]
fn interleave<T>(a: Vector, b: Vector) -> [Vector; 2] {
    let size = size_of::<T>();
    [0, 8].map(|half| from_fn(|byte| [a, b][byte / size % 2][half + byte / size / 2 * size + byte % size]))
}
