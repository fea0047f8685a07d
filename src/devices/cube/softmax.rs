//! Softmax and cross-entropy, with a team on each row.

use super::gpu::Gpu;
use super::kernel::Kernel;
use super::lang::{F32, Operand, U32, Value, given};
use super::math::{self, exp};
use super::rows::Rows;
use super::view::View;
use crate::{DType, Result};

pub(super) fn softmax(gpu: &Gpu, log: bool, x: &View, out: &View) -> Result<()> {
    let mut rows = Rows::new(gpu.kernel("softmax").depending_on(log), [x, out]);
    let (scores, out) = (rows.input(x), rows.output(out));
    rows.launch(move |row| {
        let (peak, total) = row.exponentials(scores);
        let total = if log { math::log(total) } else { total };
        row.map(out, [scores], |_, [score]| if log { score - peak - total } else { exp(score - peak) / total });
    })
}

pub(super) fn softmax_backward(gpu: &Gpu, log: bool, inputs: &[View], out: &View) -> Result<()> {
    let mut rows = Rows::new(gpu.kernel("softmax_grad").depending_on(log), inputs.iter().chain([out]));
    let ([grad, y], out) = ([0, 1].map(|number| rows.input(&inputs[number])), rows.output(out));
    rows.launch(move |row| {
        let total = if log { row.sum([grad], |[grad]| grad) } else { row.sum([grad, y], |[grad, y]| grad * y) };
        row.map(out, [grad, y], |_, [grad, y]| if log { grad - exp(y) * total } else { y * (grad - total) });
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
    let mut rows = Rows::new(gpu.kernel("cross_entropy"), [logits]);
    let scores = rows.input(logits);
    let (label, out) = (bind_labels(&mut rows.kernel, labels, ignore), rows.kernel.output(out));
    rows.launch(move |row| {
        let ((peak, total), (label, counts)) = (row.exponentials(scores), label(row.number));
        let loss = || math::log(total) - (row.at(scores, label) - peak);
        row.team.once(|| out.set(row.number, given(counts, 0.typed(F32), loss)));
    })
}

pub(super) fn cross_entropy_backward(gpu: &Gpu, ignore: i64, inputs: &[View], out: &View) -> Result<()> {
    let mut rows = Rows::new(gpu.kernel("cross_entropy_grad"), [&inputs[1], out]);
    let (scores, out) = (rows.input(&inputs[1]), rows.output(out));
    let (grad, label) = (rows.kernel.input(&inputs[0]), bind_labels(&mut rows.kernel, &inputs[2], ignore));
    rows.launch(move |row| {
        let ((peak, total), (label, counts)) = (row.exponentials(scores), label(row.number));
        let (grad, share) = (grad.get(row.number), 1.0 / total);
        row.map(out, [scores], |column, [score]| {
            ((exp(score - peak) * share - column.eq(label).cast(F32)) * grad).unless(!counts, 0.0)
        });
    })
}
