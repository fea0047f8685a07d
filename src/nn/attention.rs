//! Multi-head attention.

use super::layers::{constant, uniform};
use super::{Dropout, KvCache, Linear, Param};
use crate::error::ensure;
use crate::tensor::layer_operation;
use crate::{AttentionOptions, Device, Result, Tensor, module};

/// Attention with learned projections, on inputs of `[batch, length, width]`. Its parameters are those of PyTorch's
/// `MultiheadAttention`; its masks are those of [`Tensor::attention`], where `true` means *seen*.
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    /// `[3 * width, width]`: the projections of query, key and value.
    pub in_proj_weight: Param,
    /// `[3 * width]`.
    pub in_proj_bias: Option<Param>,
    /// The projection of the joined heads.
    pub out_proj: Linear,
    heads: usize,
    dropout: Dropout,
}

module!(MultiHeadAttention { in_proj_weight, in_proj_bias, out_proj, dropout });

impl MultiHeadAttention {
    /// A layer with random weights, whose `width` is split among `heads`.
    #[track_caller]
    pub fn new(width: usize, heads: usize, device: Device) -> Self {
        const NAME: &str = "MultiHeadAttention::new";
        let (stacked, fan_in) = (width.saturating_mul(3), width.max(1) as f64);
        Self {
            in_proj_weight: uniform(NAME, &[stacked, width], (1.5 / fan_in).sqrt(), device),
            in_proj_bias: Some(Param::new(constant(NAME, stacked, 0, device))),
            out_proj: Linear::from_weights(
                uniform(NAME, &[width, width], fan_in.sqrt().recip(), device),
                Some(Param::new(constant(NAME, width, 0, device))),
            ),
            heads,
            dropout: Dropout::new(0.0),
        }
    }

    /// The layer without its biases.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Drops attention weights with this probability in training.
    #[must_use]
    pub fn dropout(self, p: f64) -> Self {
        Self { dropout: Dropout::new(p), ..self }
    }

    /// Attention of `query` to `key` and `value`, which for self-attention are all the same tensor.
    #[track_caller]
    pub fn forward(&self, query: &Tensor, key: &Tensor, value: &Tensor, options: AttentionOptions) -> Tensor {
        layer_operation("multi_head_attention", &self.in_proj_weight, &[query, key, value], || {
            let [query, key, value] = self.project([query, key, value])?;
            Ok(self.attend(&query, &key, &value, options))
        })
    }

    /// Self-attention of new tokens, which are added to `cache`, to all the tokens in it. A call that is refused,
    /// as for a mask of the wrong shape, adds none.
    #[track_caller]
    pub fn forward_cached(&self, x: &Tensor, cache: &mut KvCache, options: AttentionOptions) -> Tensor {
        layer_operation("multi_head_attention", &self.in_proj_weight, &[x], || {
            let [query, key, value] = self.project([x; 3])?;
            let (before, (keys, values)) = (cache.len(), cache.append(&key, &value));
            let y = self.attend(&query, &keys, &values, options);
            if y.queued().is_err() {
                cache.truncate(before);
            }
            Ok(y)
        })
    }

    /// Each as `[batch, heads, length, width / heads]`.
    fn project(&self, inputs: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        let ([_, width], heads) = (self.in_proj_weight.sizes()?, self.heads);
        ensure!(
            heads > 0 && width.is_multiple_of(heads),
            Shape,
            "a width of {width} cannot be split among {heads} heads"
        );
        let one = |number: usize| {
            let [batch, length, _] = inputs[number].sizes()?;
            let part = |stacked: &Tensor| stacked.narrow(0, number * width, width);
            let projected =
                inputs[number].linear(&part(&self.in_proj_weight), self.in_proj_bias.as_deref().map(part).as_ref());
            Ok::<_, crate::Error>(projected.reshape([batch, length, heads, width / heads]).transpose(1, 2))
        };
        Ok([one(0)?, one(1)?, one(2)?])
    }

    fn attend(&self, query: &Tensor, key: &Tensor, value: &Tensor, mut options: AttentionOptions) -> Tensor {
        if options.dropout == 0.0 {
            options.dropout = self.dropout.p();
        }
        self.out_proj.forward(&query.attention(key, value, options).transpose(1, 2).flatten(2, 3))
    }
}
