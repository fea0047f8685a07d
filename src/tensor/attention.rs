//! Attention and rotary position embedding.

use super::launch::{apply, apply_on};
use super::{Tensor, operation};
use crate::ops::{AttentionOp, Op};
use crate::{DType, Result, RopeLayout};

/// The settings of [`Tensor::attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    mask: Option<Tensor>,
    scale: Option<f64>,
    pub(crate) dropout: f64,
}

impl AttentionOptions {
    /// Hides from each query the keys after its own. Unlike PyTorch, the last query is aligned with the *last* key,
    /// so that new tokens see all of a KV cache.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A mask that broadcasts to `[batch, heads, queries, keys]`: floats to add to the scores, or booleans that are
    /// true where a key may be seen. It can be combined with `causal`.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// What the scores are multiplied by; one over the root of the width, unless set.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Drops attention weights with this probability. That needs all the scores in memory at once.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, all as `[batch, heads, length, width]`.
    ///
    /// Keys and values may have fewer heads, each shared by neighbouring query heads. A batch of 1 broadcasts. A query
    /// that sees no key gives zeros.
    #[track_caller]
    pub fn attention(&self, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, key, value].into_iter().chain(&options.mask).collect();
        operation("attention", &operands, || {
            let scale = options.scale.unwrap_or(1.0 / (self.dimension(-1)?.1.max(1) as f64).sqrt());
            let settings = AttentionOp { causal: options.causal, scale: scale as f32 };
            let additive = |mask: &Tensor| {
                if mask.dtype() == DType::Bool { mask.where_cond(0.0, f32::NEG_INFINITY) } else { mask.clone() }
            };
            let mask = options.mask.as_ref().map(additive);
            let [query, key, value] = &with_one_batch([self, key, value]);
            let inputs: Vec<&Tensor> = [query, key, value].into_iter().chain(&mask).collect();
            if options.dropout != 0.0 {
                Op::Attention(settings).outputs(&inputs.iter().map(|input| input.spec()).collect::<Vec<_>>())?;
                return with_dropout(settings, &inputs, options.dropout);
            }
            let y = apply(Op::Attention(settings), &inputs)?;
            let count = inputs.len();
            Ok(y.record_jointly(&inputs, [query, key, value, inputs[count - 1]], move |grad, saved, wanted| {
                let op = Op::AttentionBackward { settings, gives_scores: wanted.get(3) == Some(&true) };
                let inputs: Vec<&Tensor> = [grad].into_iter().chain(&saved[..count]).collect();
                Ok(apply_on(grad.device(), op, &inputs, &[])?.into_iter().map(Some).collect())
            }))
        })
    }

    /// Rotates pairs of features in the last dimension. `cos` and `sin` hold one angle for each pair: they have the
    /// same shape, such as `[length, width / 2]`, and broadcast over the other dimensions.
    #[track_caller]
    pub fn rope(&self, cos: &Tensor, sin: &Tensor, layout: RopeLayout) -> Tensor {
        operation("rope", &[self, cos, sin], || {
            let (last, width) = self.dimension(-1)?;
            let y = apply(Op::Rope(layout), &[self, cos, sin])?;
            let pairs = self.spec().shape.with(last, width / 2);
            // The input is saved only if a table wants a gradient.
            let x = if cos.is_tracked() || sin.is_tracked() { self } else { cos };
            Ok(y.record(&[self, cos, sin], [x, cos, sin], move |input, grad, [x, cos, sin]| {
                let members = |x: &Tensor| match layout {
                    RopeLayout::Halves => x.cast(DType::F32).split_sizes(&[width / 2; 2], last),
                    RopeLayout::Interleaved => x
                        .cast(DType::F32)
                        .reshape([x.numel() / 2, 2])
                        .chunk(2, 1)
                        .iter()
                        .map(|part| part.reshape(&*pairs))
                        .collect(),
                };
                if input == 0 {
                    return Ok(grad.rope(cos, &-sin, layout));
                }
                let (grad, x) = (members(grad), members(x));
                Ok(if input == 1 { &grad[0] * &x[0] + &grad[1] * &x[1] } else { &grad[1] * &x[0] - &grad[0] * &x[1] })
            }))
        })
    }
}

/// Expands each batch of 1 to the size of the others. Whatever else is amiss is left to the shape rule.
fn with_one_batch(operands: [&Tensor; 3]) -> [Tensor; 3] {
    let batch = operands.iter().filter_map(|x| x.shape().first()).find(|&&batch| batch != 1);
    operands.map(|x| match (x.shape(), batch) {
        (&[1, heads, length, width], Some(&batch)) => x.expand([batch, heads, length, width]),
        _ => x.clone(),
    })
}

fn with_dropout(settings: AttentionOp, inputs: &[&Tensor], p: f64) -> Result<Tensor> {
    let ([batch, heads, queries, _], [_, shared, keys, width]) = (inputs[0].sizes()?, inputs[2].sizes()?);
    let [query, key, value] = [0, 1, 2].map(|input| inputs[input].cast(DType::F32));
    let grouped = |x: &Tensor, width| x.reshape([batch, shared, heads / shared.max(1) * queries, width]);
    let scores =
        grouped(&query, inputs[0].shape()[3]).matmul(&key.transpose(2, 3)).reshape([batch, heads, queries, keys]);
    let mut scores = scores * settings.scale;
    if let Some(&mask) = inputs.get(3) {
        scores += mask;
    }
    if settings.causal {
        let hidden = Tensor::ones([queries, keys], DType::Bool, query.device()).triu(keys as i64 - queries as i64 + 1);
        scores = scores.masked_fill(&hidden, f32::NEG_INFINITY);
    }
    let blind = scores.eq(f32::NEG_INFINITY).all_keepdim(3);
    let weights = scores.masked_fill(&blind, 0).softmax(3).masked_fill(&blind, 0).dropout(p);
    Ok(grouped(&weights, keys).matmul(&value).reshape([batch, heads, queries, width]).cast(inputs[0].dtype()))
}
