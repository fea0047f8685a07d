//! Softmax and cross-entropy, a row at a time.

use super::lanes::{edit, map, peak, sum};
use super::math::exp;
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;

/// Cheap operations for each element of a row.
const COST: usize = 8;

/// Turns scores into probabilities, given their greatest. Returns the sum of the exponentials.
#[inline(always)]
pub(super) fn normalize(row: &mut [f32], peak: f32) -> f32 {
    for x in row.iter_mut() {
        *x = exp(*x - peak);
    }
    let total = sum([row], |[x]| x);
    let scale = 1.0 / total;
    edit(row, [], |x, []| x * scale);
    total
}

/// Turns the gradient of probabilities into that of their scores.
#[inline(always)]
pub(super) fn pull_back(grad: &mut [f32], probabilities: &[f32]) {
    let mean = sum([grad, probabilities], |[grad, p]| grad * p);
    edit(grad, [probabilities], |grad, [p]| p * (grad - mean));
}

/// A row's greatest value, and the logarithm of the sum of exponentials once that is subtracted.
#[inline(always)]
fn log_sum(row: &[f32]) -> (f32, f32) {
    let peak = peak(row);
    #[rustfmt::skip]
    let total = sum([row], #[inline(always)] |[x]| exp(x - peak));
    (peak, total.ln())
}

pub(super) fn softmax(log: bool, x: View, out: &mut Out) -> Result<()> {
    let (width, x) = (x.shape()[x.shape().len() - 1], x.dense::<f32>()?);
    pool::for_each_row(&mut out.staged()?, width, COST * width, |row, out| {
        let x = &x[row * width..][..width];
        vectorized!(if log {
            let (peak, log_sum) = log_sum(x);
            map(out, [x], |[x]| x - peak - log_sum);
        } else {
            out.copy_from_slice(x);
            normalize(out, peak(x));
        });
    });
    Ok(())
}

pub(super) fn softmax_backward(log: bool, grad: View, y: View, out: &mut Out) -> Result<()> {
    let (width, grad, y) = (y.shape()[y.shape().len() - 1], grad.dense::<f32>()?, y.dense::<f32>()?);
    pool::for_each_row(&mut out.staged()?, width, COST * width, |row, out| {
        let (grad, y) = (&grad[row * width..][..width], &y[row * width..][..width]);
        out.copy_from_slice(grad);
        vectorized!(if log {
            let total = sum([grad], |[grad]| grad);
            for (out, &y) in out.iter_mut().zip(y) {
                *out -= exp(y) * total;
            }
        } else {
            pull_back(out, y);
        });
    });
    Ok(())
}

pub(super) fn cross_entropy(ignore: i64, logits: View, labels: View, out: &mut Out) -> Result<()> {
    let (classes, logits, labels) = (logits.shape()[1], logits.dense::<f32>()?, labels.dense::<i64>()?);
    pool::for_each_row(&mut out.staged()?, 1, COST * classes, |row, out| {
        out[0] = 0.0;
        if labels[row] != ignore {
            let logits = &logits[row * classes..][..classes];
            let (peak, log_sum) = vectorized!(log_sum(logits));
            out[0] = log_sum - (logits[labels[row] as usize] - peak);
        }
    });
    Ok(())
}

pub(super) fn cross_entropy_backward(ignore: i64, inputs: &[View], out: &mut Out) -> Result<()> {
    let (grad, logits, labels) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?, inputs[2].dense::<i64>()?);
    let classes = out.shape[1];
    pool::for_each_row(&mut out.staged()?, classes, COST * classes, |row, out| {
        if labels[row] == ignore {
            return out.fill(0.0);
        }
        out.copy_from_slice(&logits[row * classes..][..classes]);
        let grad = grad[row];
        vectorized! {
            normalize(out, peak(out));
            out[labels[row] as usize] -= 1.0;
            edit(out, [], |x, []| x * grad);
        }
    });
    Ok(())
}
