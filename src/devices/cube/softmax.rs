//! Softmax and cross-entropy, with a team on each row.

use super::gpu::Gpu;
use super::kernel::{Code, GROUP, Kernel, MAX_TURNS};
use super::lang::{F32, Operand, U32, Value, given};
use super::math::{self, exp};
use super::row_threads::{Team, team_size};
use super::view::View;
use crate::{DType, Result};

/// The widest row that a team can pass over as often as a fused kernel does.
pub(super) const MAX_WIDTH: usize = MAX_TURNS / 4 * GROUP;

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub team: Team,
    pub number: Value,
    /// The index of its first element.
    pub first: Value,
    pub width: Value,
}

impl Row {
    /// The greatest score, and the sum of the exponentials once that is subtracted.
    pub(super) fn exponentials(self, score: impl Fn(Value) -> Value) -> (Value, Value) {
        let peak = self.team.peak(self.width, &score);
        (peak, self.team.sum(self.width, |i| exp(score(i) - peak)))
    }
}

/// Launches a team for each row along the last dimension of `x`.
pub(super) fn for_each_row(mut kernel: Kernel, x: &View, code: impl Fn(Row) + Code) -> Result<()> {
    let [rows, len] = x.rows();
    let width = kernel.size(len);
    kernel.in_teams(rows, team_size(rows, len), move |number, team| {
        code(Row { team, number, first: number * width, width })
    })
}

pub(super) fn softmax(gpu: &Gpu, log: bool, x: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("softmax").depending_on(log);
    let (scores, out) = (kernel.input(x), kernel.output(out));
    for_each_row(kernel, x, move |row @ Row { team, first, width, .. }| {
        let (peak, total) = row.exponentials(|i| scores.get(first + i));
        let total = if log { math::log(total) } else { total };
        team.for_each(width, |i| {
            let shifted = scores.get(first + i) - peak;
            out.set(first + i, if log { shifted - total } else { exp(shifted) / total });
        });
    })
}

pub(super) fn softmax_backward(gpu: &Gpu, log: bool, inputs: &[View], out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("softmax_grad").depending_on(log);
    let ([grad, y], result) = ([0, 1].map(|number| kernel.input(&inputs[number])), kernel.output(out));
    for_each_row(kernel, out, move |Row { team, first, width, .. }| {
        let total = team.sum(width, |i| if log { grad.get(first + i) } else { grad.get(first + i) * y.get(first + i) });
        team.for_each(width, |i| {
            let (grad, y) = (grad.get(first + i), y.get(first + i));
            result.set(first + i, if log { grad - exp(y) * total } else { y * (grad - total) });
        });
    })
}

/// A row's label, and whether it counts.
fn bind_labels(kernel: &mut Kernel, labels: &View, ignore: i64) -> impl Fn(Value) -> (Value, Value) + use<> {
    // If a narrow label cannot be the ignored one, it has been validated to be a class, and so is not -1.
    let ignore = if labels.dtype == DType::I64 || i32::try_from(ignore).is_ok() { ignore } else { -1 };
    let (labels, ignore) = (kernel.input(labels), kernel.long(ignore));
    move |row| {
        let label = labels.get(row);
        (label.cast(U32), !label.eq(ignore.get(label.ty())))
    }
}

pub(super) fn cross_entropy(gpu: &Gpu, ignore: i64, logits: &View, labels: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("cross_entropy");
    let (scores, label, out) = (kernel.input(logits), bind_labels(&mut kernel, labels, ignore), kernel.output(out));
    for_each_row(kernel, logits, move |row @ Row { team, number, first, .. }| {
        let ((peak, total), (label, counts)) = (row.exponentials(|i| scores.get(first + i)), label(number));
        let loss = || math::log(total) - (scores.get(first + label) - peak);
        team.once(|| out.set(number, given(counts, 0.typed(F32), loss)));
    })
}

pub(super) fn cross_entropy_backward(gpu: &Gpu, ignore: i64, inputs: &[View], out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("cross_entropy_grad");
    let [grad, scores] = [0, 1].map(|number| kernel.input(&inputs[number]));
    let (label, result) = (bind_labels(&mut kernel, &inputs[2], ignore), kernel.output(out));
    for_each_row(kernel, out, move |row @ Row { team, number, first, width }| {
        let ((peak, total), (label, counts)) = (row.exponentials(|i| scores.get(first + i)), label(number));
        team.for_each(width, |i| {
            let error = exp(scores.get(first + i) - peak) / total - i.eq(label).cast(F32);
            result.set(first + i, (error * grad.get(number)).unless(!counts, 0.0));
        });
    })
}
