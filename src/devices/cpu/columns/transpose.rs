//! Transposing matrices that are small enough to stay in the cache.

use bytemuck::Pod;

use crate::devices::cpu::lanes::map;
use crate::devices::cpu::simd;

/// Transposes a dense matrix of this width.
pub(in crate::devices::cpu) fn transpose<T: Pod>(matrix: &[T], width: usize, out: &mut [T]) {
    match (matrix.len() / width, width) {
        (1, _) | (_, 1) => out.copy_from_slice(matrix),
        (_, 2) => split::<T, 2>(matrix, out),
        (_, 3) => split::<T, 3>(matrix, out),
        (2, _) => interleave::<T, 2>(matrix, out),
        (3, _) => interleave::<T, 3>(matrix, out),
        (4, _) => interleave::<T, 4>(matrix, out),
        (height, _) => transpose_part([height, width], matrix, width, out, height),
    }
}

fn split<T: Copy, const WIDTH: usize>(matrix: &[T], out: &mut [T]) {
    let (rows, _) = matrix.as_chunks::<WIDTH>();
    simd::vectorized!(for (column, out) in (0..WIDTH).zip(out.chunks_exact_mut(rows.len())) {
        map(out, [rows], |[row]| row[column]);
    });
}

fn interleave<T: Copy, const HEIGHT: usize>(matrix: &[T], out: &mut [T]) {
    let (out, _) = out.as_chunks_mut::<HEIGHT>();
    let rows = std::array::from_fn(|row| &matrix[row * out.len()..]);
    simd::vectorized!(map(out, rows, |column| column));
}

/// Transposes a matrix whose rows are `pitch` apart, into one whose rows are `out_pitch` apart.
pub(in crate::devices::cpu) fn transpose_part<T: Pod>(
    [height, width]: [usize; 2],
    matrix: &[T],
    pitch: usize,
    out: &mut [T],
    out_pitch: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == 4 && height >= 8 && width >= 4 && simd::level() != simd::Level::Portable {
        let (matrix, out) = (bytemuck::cast_slice(matrix), bytemuck::cast_slice_mut(out));
        // SAFETY: each level above the portable one has AVX.
        return unsafe { avx::transpose([height, width], matrix, pitch, out, out_pitch) };
    }
    if height > width {
        for (column, out) in out.chunks_mut(out_pitch).take(width).enumerate() {
            out[..height].iter_mut().enumerate().for_each(|(row, out)| *out = matrix[row * pitch + column]);
        }
    } else {
        for (row, values) in matrix.chunks(pitch).take(height).enumerate() {
            values[..width].iter().enumerate().for_each(|(column, &value)| out[column * out_pitch + row] = value);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    /// Works in blocks of 8 rows by 4 columns. The last block each way overlaps the one before it.
    #[target_feature(enable = "avx")]
    pub(super) fn transpose(
        [height, width]: [usize; 2],
        matrix: &[f32],
        pitch: usize,
        out: &mut [f32],
        out_pitch: usize,
    ) {
        assert!(height >= 8 && width >= 4);
        assert!((height - 1) * pitch + width <= matrix.len() && (width - 1) * out_pitch + height <= out.len());
        for top in (0..height.div_ceil(8)).map(|block| (8 * block).min(height - 8)) {
            for left in (0..width.div_ceil(4)).map(|block| (4 * block).min(width - 4)) {
                // SAFETY: the block lies within the matrix, which was checked to lie within both slices.
                unsafe {
                    let corner = matrix.as_ptr().add(top * pitch + left);
                    let pair = |row: usize| _mm256_loadu2_m128(corner.add((row + 4) * pitch), corner.add(row * pitch));
                    let [a, b, c, d] = [pair(0), pair(1), pair(2), pair(3)];
                    let low = [_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d)];
                    let high = [_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d)];
                    let corner = out.as_mut_ptr().add(left * out_pitch + top);
                    _mm256_storeu_ps(corner, _mm256_shuffle_ps::<0x44>(low[0], low[1]));
                    _mm256_storeu_ps(corner.add(out_pitch), _mm256_shuffle_ps::<0xee>(low[0], low[1]));
                    _mm256_storeu_ps(corner.add(2 * out_pitch), _mm256_shuffle_ps::<0x44>(high[0], high[1]));
                    _mm256_storeu_ps(corner.add(3 * out_pitch), _mm256_shuffle_ps::<0xee>(high[0], high[1]));
                }
            }
        }
    }
}
