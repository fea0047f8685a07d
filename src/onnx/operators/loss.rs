//! Losses over class labels.

use super::reduce::log_softmax;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, outputs};
use crate::{DType, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let takes_logits = match op_type {
        "NegativeLogLikelihoodLoss" => false,
        "SoftmaxCrossEntropyLoss" => true,
        _ => return None,
    };
    let (ignored, reduction) = (node.integer("ignore_index"), node.choice("reduction", &["mean", "sum", "none"]));
    Some(Kernel::with_outputs(1 + usize::from(takes_logits), move |call| {
        let input = call.tensor(0)?;
        let logs = if takes_logits { log_softmax(&input, call.axis(1)?) } else { input.clone() };
        outputs([likelihood_loss(call, &logs.cast(DType::F32), ignored, reduction)?.cast(input.dtype()), logs])
    }))
}

fn likelihood_loss(call: &Call, logs: &Tensor, ignored: Option<i64>, reduction: &str) -> Result<Tensor> {
    let labels = call.tensor(1)?.cast(DType::I64);
    let counts = ignored.map_or_else(|| labels.eq(&labels), |ignored| labels.ne(ignored));
    let labels = counts.where_cond(&labels, 0);
    let weights = match call.optional_tensor(2)? {
        Some(weights) => counts.where_cond(weights.cast(DType::F32).unsqueeze(1).embedding(&labels).squeeze(-1), 0),
        None => counts.cast(DType::F32),
    };
    let losses = counts.where_cond(-logs.gather(1, &labels.unsqueeze(1)).squeeze(1) * &weights, 0);
    Ok(match reduction {
        "mean" => losses.sum_all() / weights.sum_all(),
        "sum" => losses.sum_all(),
        _ => losses,
    })
}
