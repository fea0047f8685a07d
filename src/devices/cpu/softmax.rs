//! Softmax and cross-entropy: a row at a time, or in [tiles](super::columns) along a dimension that is short or is not
//! the last.

use std::f32::consts::{LN_2, LOG2_E};

use super::columns::{Tile, map_tiles};
use super::lanes::{edit, map, peak, sum};
use super::math;
use super::pieces::{Reader, map_rows};
use super::simd::{prefetch, vectorized};
use super::view::{Out, View};
use crate::Result;

/// Cheap operations for each element of a row.
const COST: usize = 8;
/// Shorter rows fill too few vectors, so they are transposed into tiles.
const SHORTEST_ROW: usize = 32;
/// Exponentials are taken this many at a time, with prefetches in between.
const STRETCH: usize = 128;

/// The exponential of a number that is at most 0, or is NaN. That range takes far fewer steps than [`math::exp`].
#[inline(always)]
fn exp(x: f32) -> f32 {
    // The power of two is made 2^64 too large, and the series that much too small, so that subnormals are reached.
    const SHRINK: f32 = 1.0 / (1u128 << 64) as f32;
    const BIAS: f32 = 127.0 + 64.0;
    // Adding this rounds to a whole number, and leaves that number and the bias in the low bits.
    const SHIFT: f32 = (3 << 22) as f32 + BIAS;
    // Here the power of two is an exact zero, which spares masked scores a slow underflow.
    const LEAST: f32 = -BIAS * LN_2;
    // A minimax fit, from the second power on.
    const SERIES: [f32; 5] = [0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_717, 0.001_381_459_8];

    let x = if x < LEAST { LEAST } else { x };
    let shifted = x * LOG2_E + SHIFT;
    let n = shifted - SHIFT;
    let r = x - n * math::LN_2[0] - n * math::LN_2[1];
    let square = r * r;
    let pair = |first: usize| SHRINK * SERIES[first] + SHRINK * SERIES[first + 1] * r;
    let series = SHRINK * r + square * (pair(0) + square * (pair(2) + square * (SHRINK * SERIES[4])));
    (SHRINK + series) * f32::from_bits(shifted.to_bits() << 23)
}

/// Turns the gradient of probabilities into that of their scores.
#[inline(always)]
pub(super) fn pull_back(grad: &mut [f32], probabilities: &[f32]) {
    let mean = sum([grad, probabilities], |[grad, p]| grad * p);
    edit(grad, [probabilities], |grad, [p]| p * (grad - mean));
}

/// Sets `out` to the exponentials of a row less its peak, and returns their sum. It fetches the next row meanwhile.
#[inline(always)]
fn exponentials(row: &[f32], peak: f32, out: &mut [f32]) -> f32 {
    let next = row.len()..row.len() + STRETCH;
    for (out, x) in out.chunks_mut(STRETCH).zip(row.chunks(STRETCH)) {
        prefetch(x.as_ptr(), next.clone());
        prefetch(out.as_ptr(), next.clone());
        #[rustfmt::skip]
        map(out, [x], #[inline(always)] |[x]| exp(x - peak));
    }
    sum([out], |[x]| x)
}

/// Subtracts each column's peak from it.
#[inline(always)]
fn shift(tile: &mut Tile, values: &mut [f32]) {
    tile.find_peaks(values);
    tile.edit(values, |x, peak| x - peak);
}

/// Turns each column of scores into probabilities.
#[inline(always)]
fn normalize_columns(tile: &mut Tile, values: &mut [f32]) {
    shift(tile, values);
    for x in values.iter_mut() {
        *x = exp(*x);
    }
    tile.find_sums([values], |[x]| x);
    tile.edit_numbers(|total| 1.0 / total);
    tile.edit(values, |x, scale| x * scale);
}

/// Subtracts each column's peak from it, and sets its number to the logarithm of the sum of its exponentials.
#[inline(always)]
fn find_log_sums(tile: &mut Tile, values: &mut [f32]) {
    shift(tile, values);
    #[rustfmt::skip]
    tile.find_sums([values], #[inline(always)] |[x]| exp(x));
    tile.edit_numbers(math::log);
}

fn has_rows([_, len, inner]: [usize; 3]) -> bool {
    inner == 1 && len >= SHORTEST_ROW
}

pub(super) fn softmax(log: bool, dim: usize, x: View, out: &mut Out) -> Result<()> {
    let shape @ [_, len, _] = x.shape().around(dim);
    let x = Reader::new(x)?;
    if !has_rows(shape) {
        return map_tiles([&x], shape, out, COST, &|tile, [values]| {
            vectorized!(if log {
                find_log_sums(tile, values);
                tile.edit(values, |x, log_sum| x - log_sum);
            } else {
                normalize_columns(tile, values);
            })
        });
    }
    map_rows([&x], out, [len; 2], COST, |_, [x], out| {
        vectorized!(for (x, out) in x.chunks(len).zip(out.chunks_mut(len)) {
            let peak = peak(x);
            let total = exponentials(x, peak, out);
            if log {
                let log_sum = total.ln();
                map(out, [x], |[x]| x - peak - log_sum);
            } else {
                let scale = 1.0 / total;
                edit(out, [], |x, []| x * scale);
            }
        })
    })
}

pub(super) fn softmax_backward(log: bool, dim: usize, grad: View, y: View, out: &mut Out) -> Result<()> {
    let shape @ [_, len, _] = y.shape().around(dim);
    let inputs = [&Reader::new(grad)?, &Reader::new(y)?];
    if !has_rows(shape) {
        return map_tiles(inputs, shape, out, COST, &|tile, [grad, y]| {
            vectorized!(if log {
                for y in y.iter_mut() {
                    *y = exp(*y);
                }
                tile.find_sums([grad], |[grad]| grad);
                tile.edit_with(grad, y, |grad, [p, total]| grad - p * total);
            } else {
                tile.find_sums([grad, y], |[grad, p]| grad * p);
                tile.edit_with(grad, y, |grad, [p, mean]| p * (grad - mean));
            })
        });
    }
    map_rows(inputs, out, [len; 2], COST, |_, [grad, y], out| {
        vectorized!(for ((grad, y), out) in grad.chunks(len).zip(y.chunks(len)).zip(out.chunks_mut(len)) {
            if log {
                let total = sum([grad], |[grad]| grad);
                #[rustfmt::skip]
                map(out, [grad, y], #[inline(always)] |[grad, y]| grad - exp(y) * total);
            } else {
                let mean = sum([grad, y], |[grad, p]| grad * p);
                map(out, [grad, y], |[grad, p]| p * (grad - mean));
            }
        })
    })
}

pub(super) fn cross_entropy(ignore: i64, logits: View, labels: View, out: &mut Out) -> Result<()> {
    let shape @ [_, classes, _] = logits.shape().around(1);
    if classes == 0 {
        // No label is a class, so all are ignored.
        out.bytes.fill(0);
        return Ok(());
    }
    let logits = Reader::new(logits)?;
    let labels = &*labels.dense::<i64>()?;
    if !has_rows(shape) {
        return map_tiles([&logits], shape, out, COST, &|tile, [values]| {
            let width = tile.width;
            vectorized!(find_log_sums(tile, values));
            tile.for_each_line(|column, line, log_sum| {
                values[column] = match labels[line] {
                    label if label == ignore => 0.0,
                    label => *log_sum - values[label as usize * width + column],
                };
            });
        });
    }
    map_rows([&logits], out, [classes, 1], COST, |first, [logits], losses| {
        vectorized!(for ((logits, loss), &label) in logits.chunks(classes).zip(losses).zip(&labels[first..]) {
            *loss = 0.0;
            if label != ignore {
                let peak = peak(logits);
                #[rustfmt::skip]
                let total = sum([logits], #[inline(always)] |[x]| exp(x - peak));
                *loss = total.ln() - (logits[label as usize] - peak);
            }
        })
    })
}

pub(super) fn cross_entropy_backward(ignore: i64, inputs: &[View], out: &mut Out) -> Result<()> {
    let shape @ [_, classes, _] = out.shape.around(1);
    let grads = &*inputs[0].dense::<f32>()?;
    let logits = Reader::new(inputs[1])?;
    let labels = &*inputs[2].dense::<i64>()?;
    if !has_rows(shape) {
        return map_tiles([&logits], shape, out, COST, &|tile, [values]| {
            let width = tile.width;
            vectorized!(normalize_columns(tile, values));
            tile.for_each_line(|column, line, factor| {
                if labels[line] == ignore {
                    values[column..].iter_mut().step_by(width).for_each(|p| *p = 0.0);
                    *factor = 0.0;
                } else {
                    values[labels[line] as usize * width + column] -= 1.0;
                    *factor = grads[line];
                }
            });
            vectorized!(tile.edit(values, |x, grad| x * grad));
        });
    }
    map_rows([&logits], out, [classes; 2], COST, |first, [logits], out| {
        vectorized!(for (row, (logits, out)) in (first..).zip(logits.chunks(classes).zip(out.chunks_mut(classes))) {
            if labels[row] == ignore {
                out.fill(0.0);
                continue;
            }
            let label = labels[row] as usize;
            let grad = grads[row];
            let scale = 1.0 / exponentials(logits, peak(logits), out);
            let at_label = (out[label] * scale - 1.0) * grad;
            edit(out, [], |x, []| x * scale * grad);
            out[label] = at_label;
        })
    })
}
