//! Loops over slices that the compiler vectorizes. Reductions keep a fixed number of running values, so their order
//! of operations is the same at every vector width.

use std::array::from_fn;

const LANES: usize = 32;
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

/// Combines one term for each index. `start` must not change the result however often it is combined.
#[inline(always)]
pub(super) fn fold<T: Copy, const N: usize>(
    inputs: [&[T]; N],
    start: T,
    term: impl Fn([T; N]) -> T,
    combine: impl Fn(T, T) -> T,
) -> T {
    let len = inputs[0].len();
    let mut total = start;
    if len >= LANES {
        let mut lanes = [start; LANES];
        for first in (0..len / LANES).map(|group| group * LANES) {
            edit(
                &mut lanes,
                from_fn::<_, N, _>(|input| &inputs[input][first..first + LANES]),
                #[inline(always)]
                |running, values| combine(running, term(values)),
            );
        }
        // Hiding where the lanes go stops the compiler from shuffling them about inside the loop above.
        let mut lanes = std::hint::black_box(lanes);
        for width in [16, 8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] = combine(lanes[lane], lanes[lane + width]);
            }
        }
        total = lanes[0];
    }
    #[allow(clippy::needless_range_loop, reason = "the index is into each input, not into the list of them")]
    for i in len - len % LANES..len {
        total = combine(total, term(from_fn(|input| inputs[input][i])));
    }
    total
}

#[inline(always)]
pub(super) fn sum<const N: usize>(inputs: [&[f32]; N], term: impl Fn([f32; N]) -> f32 + Copy) -> f32 {
    let (len, mut total) = (inputs[0].len(), 0.0);
    for start in (0..len).step_by(BLOCK) {
        let block = from_fn(|input| &inputs[input][start..len.min(start + BLOCK)]);
        total += f64::from(fold(block, 0.0, term, |a, b| a + b));
    }
    total as f32
}

/// The greatest value that is not NaN, or minus infinity.
#[inline(always)]
pub(super) fn peak(values: &[f32]) -> f32 {
    fold([values], f32::NEG_INFINITY, |[x]| x, |a, b| if b > a { b } else { a })
}
