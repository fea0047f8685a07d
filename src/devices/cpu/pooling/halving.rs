//! The commonest max pooling, 2 by 2 with no overlap, on x86-64. It needs no transposing.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::devices::cpu::simd::{self, Level};
use crate::ops::Window;

/// The neighbouring windows in each half of a vector. The two halves take two rows.
const GROUP: usize = 4;

/// Pools images of one size. It exists only if the CPU has AVX2.
#[derive(Clone, Copy)]
pub(super) struct Halving {
    image: [usize; 2],
}

impl Halving {
    pub(super) fn new(window: &Window, image: [usize; 2]) -> Option<Self> {
        let halves = (window.kernel, window.stride, window.padding) == ([2, 2], [2, 2], [0, 0]);
        (halves && image[1] >= 2 * GROUP && simd::level() != Level::Portable).then_some(Self { image })
    }

    pub(super) fn pool(self, planes: &[f32], maxima: &mut [f32], winners: &mut [i32]) {
        let [height, width] = self.image;
        let places = (height / 2) * (width / 2);
        let results = maxima.chunks_exact_mut(places).zip(winners.chunks_exact_mut(places));
        for (plane, (maxima, winners)) in planes.chunks_exact(height * width).zip(results) {
            // SAFETY: each level above the portable one has AVX2.
            unsafe { pool_plane(plane, self.image, maxima, winners) };
        }
    }
}

#[target_feature(enable = "avx2")]
fn pool_plane(plane: &[f32], [height, width]: [usize; 2], maxima: &mut [f32], winners: &mut [i32]) {
    let [rows, columns] = [height / 2, width / 2];
    assert!(columns >= GROUP && plane.len() == height * width);
    assert!(maxima.len() == rows * columns && winners.len() == rows * columns);
    let steps = [1, width, width + 1].map(|step| cast::<_, __m256>([step as i32; 8]));
    for first in (0..rows.div_ceil(2)).map(|pair| 2 * pair) {
        // An odd last row is done twice, and the last group of a row overlaps the one before it.
        let second = (first + 1).min(rows - 1);
        let [low, high] = [2 * first * width, 2 * second * width];
        let row_corners = _mm256_add_epi32(
            _mm256_set_m128i(_mm_set1_epi32(high as i32), _mm_set1_epi32(low as i32)),
            _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6),
        );
        for column in (0..columns.div_ceil(GROUP)).map(|group| (GROUP * group).min(columns - GROUP)) {
            let split = |line: usize| {
                // SAFETY: these pixels are under the group's windows, which lie within the plane.
                let [left, right] = unsafe {
                    let start = plane.as_ptr().add(line + 2 * column);
                    [
                        _mm256_loadu2_m128(start.add(high), start.add(low)),
                        _mm256_loadu2_m128(start.add(high + GROUP), start.add(low + GROUP)),
                    ]
                };
                [_mm256_shuffle_ps::<0x88>(left, right), _mm256_shuffle_ps::<0xdd>(left, right)]
            };
            let [mut best, top_right] = split(0);
            let [bottom_left, bottom_right] = split(width);
            let mut best_step = _mm256_setzero_ps();
            for (values, step) in [top_right, bottom_left, bottom_right].into_iter().zip(steps) {
                let is_nan = _mm256_cmp_ps::<_CMP_UNORD_Q>(values, values);
                let wins = _mm256_or_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(values, best), is_nan);
                best = _mm256_blendv_ps(best, values, wins);
                best_step = _mm256_blendv_ps(best_step, step, wins);
            }
            let corners = _mm256_add_epi32(row_corners, _mm256_set1_epi32(2 * column as i32));
            let pixels = _mm256_add_epi32(corners, _mm256_castps_si256(best_step));
            let [low, high] = [first * columns + column, second * columns + column];
            // SAFETY: these are the group's places, which lie within both outputs.
            unsafe {
                let (maxima, winners) = (maxima.as_mut_ptr(), winners.as_mut_ptr());
                _mm256_storeu2_m128(maxima.add(high), maxima.add(low), best);
                _mm256_storeu2_m128i(winners.add(high).cast(), winners.add(low).cast(), pixels);
            }
        }
    }
}
