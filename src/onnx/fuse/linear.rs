//! What follows a product or a convolution, and can be part of it.

use super::pattern::{Match, Matcher};
use crate::DType;
use crate::onnx::call::{Call, Kernel, along, beside, outputs};
use crate::onnx::errors::require;
use crate::onnx::graph::{Action, Id, Node};

/// `x W + b`.
pub(super) fn with_bias(matcher: &Matcher, node: &Node) -> Option<Match> {
    let [x, weight, bias] = matcher.either(node.outputs[0], "Add", |product, bias| {
        let [x, weight] = matcher.inputs(product, "MatMul").filter(|_| matcher.readers(product) == 1)?;
        [weight, bias].iter().all(|&id| matcher.facts(id).is_invariant).then_some([x, weight, bias])
    })?;
    let found = Match::new("Linear", [x, weight, bias], |call| {
        let (x, weight, bias) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
        let is_suited = weight.rank() == 2 && x.rank() > 0 && bias.shape() == &weight.shape()[1..];
        Ok(is_suited.then(|| {
            let x = beside(&x, &weight);
            x.linear(&weight.transpose(0, 1), Some(&bias.cast(x.dtype())))
        }))
    });
    Some(found.named_after("MatMul"))
}

/// A convolution and then a batch norm by running statistics, which is a convolution with other weights. Those are
/// computed from the file's, so gradients reach all of them.
pub(super) fn with_batch_norm(matcher: &Matcher, node: &Node) -> Option<Match> {
    let [image, scale, shift, mean, variance] = matcher.inputs(node.outputs[0], "BatchNormalization")?;
    let conv = matcher.maker(image, "Conv").filter(|_| node.is_pure() && matcher.readers(image) == 1)?;
    let Action::Kernel(kernel) = &conv.action else { return None };
    let weights: Vec<Option<Id>> =
        vec![conv.input(1), conv.input(2), Some(scale), Some(shift), Some(mean), Some(variance)];
    weights.iter().flatten().all(|&id| matcher.facts(id).is_invariant).then_some(())?;
    let eps = node.attribute("epsilon").map_or(1e-5, |eps| eps.f.unwrap_or(0.0));
    let fold = Kernel::with_outputs(2, move |call: &Call| {
        let weight = call.tensor(0)?;
        let [scale, shift, mean, variance] = [2, 3, 4, 5].map(|input| call.tensor(input).map(|x| x.cast(DType::F32)));
        let (scale, shift, mean, variance) = (scale?, shift?, mean?, variance?);
        let fits =
            weight.rank() > 2 && [&scale, &shift, &mean, &variance].iter().all(|x| x.shape() == &weight.shape()[..1]);
        require!(fits, Shape, "the batch norm after it does not fit a weight of {:?}", weight.shape());
        let factor = scale / (variance + eps).sqrt();
        let offset = call.optional_tensor(1)?.into_iter().fold(-mean, |offset, bias| offset + bias);
        outputs([&weight * along(&factor, 0, weight.rank()), offset * factor + shift].map(|x| x.cast(weight.dtype())))
    });
    Some(Match {
        op_type: "Conv",
        inputs: vec![conv.input(0)],
        kernel: kernel.clone(),
        preparation: Some((weights, fold)),
        named_after: "Conv",
    })
}
