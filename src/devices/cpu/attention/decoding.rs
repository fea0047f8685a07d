//! Attention for one token in a few heads, which is what decoding asks for.
//!
//! Reading the cache takes longer than the arithmetic. So the pass over the keys prefetches later keys, and the values.

use super::super::simd::prefetch;
use super::super::vectors::{Float, Vectors};
use super::scores::exponentiate;

/// The most heads that are taken together. AVX2 has no registers for more sums.
pub(super) const HEADS: usize = 3;
/// So many keys, or vectors of a value, are taken together.
const GROUP: usize = 4;
const KEYS_AHEAD: usize = 2 * GROUP;

/// The keys and the values that a token sees, in one head.
pub(super) struct Past<'a, T> {
    pub keys: &'a [T],
    pub values: &'a [T],
    /// Where each token's key starts among the keys, and its value among the values.
    pub starts: &'a [usize],
    /// A multiple of the lanes.
    pub width: usize,
}

impl<T: Float> Past<'_, T> {
    /// `queries` and `out` have up to [`HEADS`] heads, and `scores` has room for each one's.
    pub(super) fn attend<V: Vectors>(&self, cpu: V, queries: &[f32], scale: f32, scores: &mut [f32], out: &mut [f32]) {
        assert!(self.width.is_multiple_of(V::LANES));
        match queries.len() / self.width {
            1 => self.attend_in::<V, 1>(cpu, queries, scale, scores, out),
            2 => self.attend_in::<V, 2>(cpu, queries, scale, scores, out),
            _ => self.attend_in::<V, HEADS>(cpu, queries, scale, scores, out),
        }
    }

    fn attend_in<V: Vectors, const M: usize>(
        &self,
        cpu: V,
        queries: &[f32],
        scale: f32,
        scores: &mut [f32],
        out: &mut [f32],
    ) {
        let count = self.starts.len();
        cpu.enter(
            #[inline(always)]
            || self.score::<V, M>(cpu, queries, scale, scores),
        );
        let totals: [_; M] = std::array::from_fn(|head| exponentiate(&mut scores[head * count..][..count]));
        cpu.enter(
            #[inline(always)]
            || {
                let whole = self.width / (GROUP * V::LANES) * (GROUP * V::LANES);
                for first in (0..whole).step_by(GROUP * V::LANES) {
                    self.blend::<V, M, GROUP>(cpu, scores, first, out);
                }
                for first in (whole..self.width).step_by(V::LANES) {
                    self.blend::<V, M, 1>(cpu, scores, first, out);
                }
            },
        );
        totals.into_iter().zip(out.chunks_mut(self.width)).for_each(|(total, out)| total.divide(out));
    }

    #[inline(always)]
    fn score<V: Vectors, const M: usize>(&self, cpu: V, queries: &[f32], scale: f32, scores: &mut [f32]) {
        let Self { starts, width, .. } = *self;
        let last = starts.len() - 1;
        assert!(queries.len() == M * width);
        for first in (0..starts.len()).step_by(GROUP) {
            // Places past the last key repeat it, and are not stored.
            let mut keys = [&[][..]; GROUP];
            for (key, number) in keys.iter_mut().zip(first..) {
                *key = &self.keys[starts[number.min(last)]..][..width];
                prefetch(self.keys.as_ptr().wrapping_add(starts[(number + KEYS_AHEAD).min(last)]), 0..width);
                prefetch(self.values.as_ptr().wrapping_add(starts[number.min(last)]), 0..width);
            }
            let mut sums = [[cpu.splat(0.0); GROUP]; M];
            let mut features = [cpu.splat(0.0); M];
            for term in (0..width / V::LANES).map(|step| step * V::LANES) {
                for (head, feature) in features.iter_mut().enumerate() {
                    // SAFETY: each query has `width` elements, and a whole vector of them from `term` on.
                    *feature = unsafe { f32::load(cpu, queries.as_ptr().add(head * width + term)) };
                }
                for (column, key) in keys.iter().enumerate() {
                    // SAFETY: so has each key.
                    let vector = unsafe { T::load(cpu, key.as_ptr().add(term)) };
                    for (sums, feature) in sums.iter_mut().zip(features) {
                        sums[column] = cpu.mul_add(feature, vector, sums[column]);
                    }
                }
            }
            for (head, sums) in sums.into_iter().enumerate() {
                let own = &mut scores[head * starts.len()..][first..starts.len()];
                own.iter_mut().zip(cpu.totals(sums)).for_each(|(score, total)| *score = scale * total);
            }
        }
    }

    /// The weighted sums of `W` vectors of the values, from the feature `first` on.
    #[inline(always)]
    fn blend<V: Vectors, const M: usize, const W: usize>(
        &self,
        cpu: V,
        weights: &[f32],
        first: usize,
        out: &mut [f32],
    ) {
        let count = self.starts.len();
        let mut sums = [[cpu.splat(0.0); W]; M];
        let mut factors = [cpu.splat(0.0); M];
        for (key, start) in self.starts.iter().enumerate() {
            let value = &self.values[start + first..][..W * V::LANES];
            for (head, factor) in factors.iter_mut().enumerate() {
                *factor = cpu.splat(weights[head * count + key]);
            }
            for column in 0..W {
                let vector = cpu.load(&value[column * V::LANES..]);
                for (sums, factor) in sums.iter_mut().zip(factors) {
                    sums[column] = cpu.mul_add(factor, vector, sums[column]);
                }
            }
        }
        for (head, sums) in sums.into_iter().enumerate() {
            for (column, sum) in sums.into_iter().enumerate() {
                cpu.store(&mut out[head * self.width + first + column * V::LANES..], sum);
            }
        }
    }
}
