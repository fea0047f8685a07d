//! The transforms of [Winograd's method](super::winograd). Each is along one axis, and is applied along both.

#![allow(clippy::needless_range_loop, reason = "these loops must unroll into plain vector instructions")]

pub(super) const LANES: usize = 8;

/// The values of neighbouring channels at one position.
pub(super) type Lanes = [f32; LANES];

#[inline(always)]
fn combine(mut a: Lanes, b: Lanes, f: impl Fn(f32, f32) -> f32) -> Lanes {
    for lane in 0..LANES {
        a[lane] = f(a[lane], b[lane]);
    }
    a
}

#[inline(always)]
fn add(a: Lanes, b: Lanes) -> Lanes {
    combine(a, b, |a, b| a + b)
}

#[inline(always)]
fn sub(a: Lanes, b: Lanes) -> Lanes {
    combine(a, b, |a, b| a - b)
}

#[inline(always)]
fn half(a: Lanes) -> Lanes {
    combine(a, a, |a, _| 0.5 * a)
}

#[inline(always)]
pub(super) fn from_pixels([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [sub(a, c), add(b, c), sub(c, b), sub(b, d)]
}

#[inline(always)]
pub(super) fn from_kernel([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    let ends = add(a, c);
    [a, half(add(ends, b)), half(sub(ends, b)), c]
}

#[inline(always)]
pub(super) fn to_places([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [add(a, add(b, c)), sub(sub(b, c), d)]
}

/// The transpose of [`to_places`].
#[inline(always)]
pub(super) fn from_gradient([a, b]: [Lanes; 2]) -> [Lanes; 4] {
    [a, add(a, b), sub(a, b), sub([0.0; LANES], b)]
}

/// The transpose of [`from_kernel`].
#[inline(always)]
pub(super) fn to_kernel_gradient([a, b, c, d]: [Lanes; 4]) -> [Lanes; 3] {
    let middle = half(add(b, c));
    [add(a, middle), half(sub(b, c)), add(middle, d)]
}

/// Transforms a square of positions, which each have the same channels, along both axes. In `out` the positions' channels lie
/// end to end, and a row starts `row_stride` positions after the one before.
#[inline(always)]
pub(super) fn transform<const FROM: usize, const TO: usize>(
    mut square: [[&[Lanes]; FROM]; FROM],
    out: &mut [Lanes],
    row_stride: usize,
    along: impl Fn([Lanes; FROM]) -> [Lanes; TO],
) {
    // Slices of one known length spare the loop its bounds checks.
    let len = square[0][0].len();
    for position in square.as_flattened_mut() {
        *position = &position[..len];
    }
    for vector in 0..len {
        let mut halfway = [[[0.0; LANES]; FROM]; TO];
        for x in 0..FROM {
            let mut column = [[0.0; LANES]; FROM];
            for y in 0..FROM {
                column[y] = square[y][x][vector];
            }
            let column = along(column);
            for y in 0..TO {
                halfway[y][x] = column[y];
            }
        }
        for y in 0..TO {
            let row = along(halfway[y]);
            for x in 0..TO {
                out[(y * row_stride + x) * len + vector] = row[x];
            }
        }
    }
}
