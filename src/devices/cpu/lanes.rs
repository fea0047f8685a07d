//! Loops over slices that the compiler vectorizes. Reductions keep a fixed number of running values, so their order
//! of operations is the same at every vector width.

use std::array::from_fn;
use std::hint::black_box;

use super::simd::prefetch;

/// The running values of a fold.
pub(super) const LANES: usize = 32;
/// The running values for a short slice, and for what is left of a long one.
const FEW_LANES: usize = 8;
/// A fold fetches its first two inputs this many bytes ahead, since a processor's own prefetching stops at each page.
const AHEAD: usize = 2048;
/// Sums carry on in `f64` after this many terms, which keeps the error of long ones flat.
const BLOCK: usize = 2048;

/// Calls `visit` with each element of `out`, and the inputs' elements at the same index.
#[inline(always)]
fn zip<T: Copy, U, const N: usize>(out: &mut [U], inputs: [&[T]; N], visit: impl Fn(&mut U, [T; N])) {
    assert!(inputs.iter().all(|input| input.len() >= out.len()));
    for (i, out) in out.iter_mut().enumerate() {
        // SAFETY: the lengths were checked above. A check here would keep the loop's last stretch from vectorizing.
        visit(out, from_fn(|input| unsafe { *inputs[input].get_unchecked(i) }));
    }
}

/// Sets each element of `out` from the inputs' elements at the same index.
#[inline(always)]
pub(super) fn map<T: Copy, U, const N: usize>(out: &mut [U], inputs: [&[T]; N], f: impl Fn([T; N]) -> U) {
    zip(
        out,
        inputs,
        #[inline(always)]
        |out, values| *out = f(values),
    );
}

/// As [`map`], with the element's old value too.
#[inline(always)]
pub(super) fn edit<T: Copy, const N: usize>(out: &mut [T], inputs: [&[T]; N], f: impl Fn(T, [T; N]) -> T) {
    zip(
        out,
        inputs,
        #[inline(always)]
        |out, values| *out = f(*out, values),
    );
}

/// As [`edit`], for running totals that may have another type than their terms.
#[inline(always)]
pub(super) fn accumulate<T: Copy, A: Copy, const N: usize>(
    totals: &mut [A],
    inputs: [&[T]; N],
    term: impl Fn([T; N]) -> A,
    combine: impl Fn(A, A) -> A,
) {
    zip(
        totals,
        inputs,
        #[inline(always)]
        |total, values| *total = combine(*total, term(values)),
    );
}

/// The same part of each input.
#[inline(always)]
pub(super) fn parts<T, const N: usize>(inputs: [&[T]; N], start: usize, len: usize) -> [&[T]; N] {
    let mut parts = inputs;
    for part in &mut parts {
        *part = &part[start..][..len];
    }
    parts
}

/// Combines one term for each index. `start` must not change the result however often it is combined.
#[inline(always)]
pub(super) fn fold<T: Copy, A: Copy, const N: usize>(
    inputs: [&[T]; N],
    start: A,
    term: impl Fn([T; N]) -> A + Copy,
    combine: impl Fn(A, A) -> A + Copy,
) -> A {
    let len = inputs[0].len();
    let mut total = start;
    if len >= FEW_LANES {
        let mut few = [start; FEW_LANES];
        if len >= LANES {
            let mut lanes = [start; LANES];
            for group in 0..len / LANES {
                let group = parts(inputs, group * LANES, LANES);
                let ahead = AHEAD / size_of::<T>();
                group.iter().take(2).for_each(|input| prefetch(input.as_ptr(), ahead..ahead + LANES));
                accumulate(&mut lanes, group, term, combine);
            }
            // Hiding where the lanes go stops the compiler from shuffling them about inside the loop above.
            let lanes = black_box(lanes);
            for (lane, few) in few.iter_mut().enumerate() {
                *few = combine(combine(lanes[lane], lanes[lane + 16]), combine(lanes[lane + 8], lanes[lane + 24]));
            }
        }
        for group in len / LANES * (LANES / FEW_LANES)..len / FEW_LANES {
            accumulate(&mut few, parts(inputs, group * FEW_LANES, FEW_LANES), term, combine);
        }
        let mut few = black_box(few);
        for width in [4, 2, 1] {
            for lane in 0..width {
                few[lane] = combine(few[lane], few[lane + width]);
            }
        }
        total = few[0];
    }
    #[allow(clippy::needless_range_loop, reason = "the index is into each input, not into the list of them")]
    for i in len - len % FEW_LANES..len {
        total = combine(total, term(from_fn(|input| inputs[input][i])));
    }
    total
}

#[inline(always)]
pub(super) fn sum<const N: usize>(inputs: [&[f32]; N], term: impl Fn([f32; N]) -> f32 + Copy) -> f32 {
    let len = inputs[0].len();
    let mut total = 0.0;
    let mut start = 0;
    while start < len {
        total += f64::from(fold(parts(inputs, start, BLOCK.min(len - start)), 0.0, term, |a, b| a + b));
        start += BLOCK;
    }
    total as f32
}

/// The greatest value that is not NaN, or minus infinity.
#[inline(always)]
pub(super) fn peak(values: &[f32]) -> f32 {
    fold([values], f32::NEG_INFINITY, |[x]| x, |a, b| if b > a { b } else { a })
}
