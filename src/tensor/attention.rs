//! Attention and rotary position embedding.

use super::backward::by_formula;
use super::launch::{apply, apply_all, apply_on};
use super::random::{Purpose, drop_out, reserve_dropout};
use super::{Tensor, operation};
use crate::error::ensure;
use crate::ops::{AttentionOp, Op};
use crate::{DType, GpuSettings, Result, RopeLayout};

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

    /// Drops attention weights with this probability.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

impl Tensor {
    /// Scaled dot-product attention of these queries, all as `[batch, heads, length, width]`.
    ///
    /// Keys and values may have fewer heads, each shared by neighbouring query heads. A batch of 1 broadcasts. A query
    /// that sees no key gives zeros. The result's heads lie side by side in memory, so `.transpose(1, 2).flatten(2, 3)`
    /// copies nothing.
    #[track_caller]
    pub fn attention(&self, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, key, value].into_iter().chain(&options.mask).collect();
        operation("attention", &operands, || {
            let scale = options.scale.unwrap_or(1.0 / (self.dimension(-1)?.1.max(1) as f64).sqrt());
            let mut settings = Box::new(AttentionOp { causal: options.causal, scale: scale as f32, dropout: None });
            let [query, key, value] = &with_one_batch([self, key, value]);
            let inputs: Vec<&Tensor> = [query, key, value].into_iter().chain(&options.mask).collect();
            if options.dropout != 0.0 {
                Op::Attention(settings.clone())
                    .outputs(&inputs.iter().map(|input| input.spec()).collect::<Vec<_>>())?;
                let weights = query.spec().shape.with(3, key.shape()[2]);
                settings.dropout =
                    Some(reserve_dropout(None, options.dropout, weights, Purpose::Activations, self.device())?);
            }
            let [y, log_sums] = apply_all(Op::Attention(settings.clone()), &inputs)?;
            let count = inputs.len();
            let saved = [&y, &log_sums, query, key, value, inputs[count - 1]];
            let y = y.record_jointly(&inputs, saved, move |grad, saved, wanted| {
                if saved[0].is_tracked() {
                    let has_own_mask = settings.dropout.is_none() || !GpuSettings::allow_foreign_masks(grad.device());
                    ensure!(has_own_mask, Autograd, "with dropout, a tracked gradient needs `deterministic` to be on");
                    return by_formula(grad, &saved[2..2 + count], |inputs| attention_formula(&settings, inputs));
                }
                let gives_scores = wanted.get(3) == Some(&true);
                let op = Op::AttentionBackward { settings: settings.clone(), gives_scores };
                let inputs: Vec<&Tensor> = [grad].into_iter().chain(&saved[..2 + count]).collect();
                let mut grads = apply_on(grad.device(), op, &inputs, &[])?;
                grads[..3].iter_mut().for_each(|grad| *grad = grad.transpose(1, 2));
                Ok(grads.into_iter().map(Some).collect())
            });
            Ok(y.transpose(1, 2))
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
            let saved = [self.saved_if(cos.is_tracked() || sin.is_tracked()), cos.saved_for(self), sin.saved_for(self)];
            Ok(y.record(&[self, cos, sin], saved, move |input, grad, [x, cos, sin]| {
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

/// What [`Op::Attention`] gives, in ordinary operations. It holds all the scores.
fn attention_formula(settings: &AttentionOp, inputs: &[Tensor]) -> Result<Tensor> {
    let [batch, heads, queries, _] = inputs[0].sizes()?;
    let for_each_head = |x: &Tensor| -> Result<Tensor> {
        let [_, shared, length, width] = x.sizes()?;
        let repeated = x.cast(DType::F32).unsqueeze(2).expand([batch, shared, heads / shared.max(1), length, width]);
        Ok(repeated.reshape([batch, heads, length, width]))
    };
    let [_, _, keys, _] = inputs[1].sizes()?;
    let mut scores = for_each_head(&inputs[0])?.matmul(&for_each_head(&inputs[1])?.transpose(2, 3)) * settings.scale;
    if let Some(mask) = inputs.get(3) {
        scores = if mask.dtype() == DType::Bool { mask.where_cond(scores, f32::NEG_INFINITY) } else { scores + mask };
    }
    if settings.causal {
        let seen = Tensor::ones([queries, keys], DType::Bool, scores.device()).tril(keys as i64 - queries as i64);
        scores = seen.where_cond(scores, f32::NEG_INFINITY);
    }
    let is_blind = scores.eq(f32::NEG_INFINITY).all_keepdim(3);
    let weights = scores.masked_fill(&is_blind, 0).softmax(3).masked_fill(&is_blind, 0);
    let weights = settings.dropout.map_or(Ok(weights.clone()), |dropout| drop_out(&weights, dropout))?;
    Ok(weights.matmul(&for_each_head(&inputs[2])?).transpose(1, 2))
}

/// Expands each batch of 1 to the size of the others. Whatever else is amiss is left to the shape rule.
fn with_one_batch(operands: [&Tensor; 3]) -> [Tensor; 3] {
    let batch = operands.iter().filter_map(|x| x.shape().first()).find(|&&batch| batch != 1);
    operands.map(|x| match (x.shape(), batch) {
        (&[1, heads, length, width], Some(&batch)) => x.expand([batch, heads, length, width]),
        _ => x.clone(),
    })
}
