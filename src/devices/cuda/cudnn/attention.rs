//! Scaled dot-product attention, as the graphs that cuDNN's flash kernels match.
//!
//! cuDNN recognizes these graphs by their shape, so a step that changes no value may still be needed. It also accepts
//! some that it computes wrongly: [`Attention::check`] holds the limits that cudnn-frontend, Transformer Engine
//! and PyTorch keep to.

use std::ffi::c_int;

use super::api::Version;
use super::constants::*;
use super::graph::{ALIGNMENT, Call, Id, data_type, dense, transposed};
use super::{Operand, Platform, require};
use crate::DType;

/// One pass of attention. The address of each operand is a multiple of 16 bytes and its last stride is 1. Except for
/// the mask, its other strides are multiples of 16 bytes too.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Attention {
    pub dtype: DType,
    /// `[batch, heads, queries, width]`.
    pub query: Operand,
    /// `[batch, key heads, keys, width]`, where the key heads divide the heads.
    pub key: Operand,
    /// `[batch, key heads, keys, value width]`.
    pub value: Operand,
    /// `[batch, heads, queries, value width]`. The forward pass writes it, and the backward pass reads it.
    pub output: Operand,
    /// The address of the scores' log-sum-exp: dense `f32` of `[batch, heads, queries]`, written and read as `output`.
    pub log_sum_exp: u64,
    pub scale: f32,
    /// Query `i` sees the keys up to `i + keys - queries`.
    pub causal: bool,
    /// Added to the scaled scores: `[batch or 1, heads or 1, queries or 1, keys]`. Hide a key with negative infinity,
    /// since the difference of two huge finite scores can overflow.
    ///
    /// cuDNN promises nothing for a query that sees no key. After the forward pass, set its row of `output` to zeros
    /// and its `log_sum_exp` to 0. The backward pass then finds weights of exactly 0 for it, where a log-sum-exp of
    /// negative infinity would give NaN.
    pub mask: Option<Operand>,
    pub dropout: Option<Dropout>,
    /// Makes this the backward pass.
    pub gradients: Option<Gradients>,
    /// Allows engines whose results differ from run to run.
    pub fastest: bool,
}

/// Dropout of the attention weights, by cuDNN's own Philox generator. Both passes must be given the same values.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Dropout {
    /// The chance that a weight is dropped. The kernels for compute capability 8 and 9 keep 16 bits of it. Others may
    /// round it to sixteenths, so they get only those.
    pub probability: f32,
    /// The address of an `i64` on the device.
    pub seed: u64,
    /// The address of an `i64` on the device.
    pub offset: u64,
}

/// Each has the sizes of the operand of the same name. The backward pass reads `output`, and writes the others.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Gradients {
    pub output: Operand,
    pub query: Operand,
    pub key: Operand,
    pub value: Operand,
}

impl Attention {
    pub(super) fn call(&self, platform: Platform) -> Result<Call, &'static str> {
        let half = data_type(self.dtype).filter(|&half| half != DATA_FLOAT).ok_or("it attends only in f16 and bf16")?;
        let attention = self.simplified();
        attention.check(platform)?;
        let mut call = Call::new(self.fastest);
        match attention.gradients {
            None => attention.forward(&mut call, half),
            Some(gradients) => {
                attention.check_backward(platform)?;
                attention.backward(&mut call, half, gradients);
                call.graph.preferred = if self.fastest { None } else { deterministic_engine(platform) };
            }
        }
        Ok(call)
    }

    /// The same computation, without options that do nothing and with strides that cuDNN takes.
    fn simplified(&self) -> Self {
        Self {
            query: tidy(self.query),
            key: tidy(self.key),
            value: tidy(self.value),
            output: tidy(self.output),
            causal: self.causal && self.query.sizes[2] > 1,
            mask: self.mask.map(|mask| {
                let sizes = [0, 1, 2, 3].map(|dim| if mask.strides[dim] == 0 { 1 } else { mask.sizes[dim] });
                let mut mask = tidy(Operand { sizes, ..mask });
                // Given a single row, the backward kernels step through its keys by the stride of the queries.
                if mask.sizes[2] == 1 && self.query.sizes[2] > 1 {
                    (mask.sizes[2], mask.strides[2]) = (self.query.sizes[2], 0);
                }
                mask
            }),
            dropout: self.dropout.filter(|dropout| dropout.probability != 0.0),
            gradients: self.gradients.map(|Gradients { output, query, key, value }| Gradients {
                output: tidy(output),
                query: tidy(query),
                key: tidy(key),
                value: tidy(value),
            }),
            ..*self
        }
    }

    fn check(&self, Platform { version, capability }: Platform) -> Result<(), &'static str> {
        let [batch, heads, queries, width] = self.query.sizes;
        let [_, key_heads, keys, value_width] = self.value.sizes;
        require(version >= Version(91002), "its attention has known faults before version 9.10.2")?;
        require((80..130).contains(&capability), "its attention needs compute capability 8 to 12")?;
        require(capability < 120 || version >= Version(91801), "its attention needs version 9.18.1 on this GPU")?;

        let gradients = self.gradients.iter().flat_map(|of| [of.output, of.query, of.key, of.value]);
        for operand in [self.query, self.key, self.value, self.output].into_iter().chain(gradients) {
            require(operand.is_indexable(), "an operand is empty or has 2^31 elements")?;
            // cuDNN does not check this, and its wide loads would read the wrong elements.
            let rows_are_aligned = operand.strides[..3].iter().all(|&stride| stride != 0 && stride.is_multiple_of(8));
            require(starts_well(operand) && rows_are_aligned, "an operand's rows are not aligned to 16 bytes")?;
        }
        require(self.log_sum_exp.is_multiple_of(ALIGNMENT), "the log-sum-exp is not aligned to 16 bytes")?;
        require(heads.is_multiple_of(key_heads), "the key heads do not divide the heads")?;
        require(batch.max(heads) <= 65535, "the batch or the number of heads is above 65,535")?;
        let is_supported = |width: usize| width.is_multiple_of(8) && width <= 256;
        require(is_supported(width) && is_supported(value_width), "a head's width is not a multiple of 8 up to 256")?;
        require(keys > 1, "there is only one key")?;

        if self.causal && queries != keys {
            require(queries < keys, "causal attention has more queries than keys")?;
            let is_plain = self.mask.is_none() && self.dropout.is_none();
            require(is_plain, "causal attention with fewer queries than keys has a mask or dropout")?;
        }
        if let Some(mask) = self.mask {
            require(version >= Version(91400), "its masks of negative infinity are not trusted before version 9.14")?;
            let is_usable = mask.is_indexable() && starts_well(mask) && mask.sizes[3] == keys;
            require(is_usable, "the mask is not aligned to 16 bytes, or not dense along the keys")?;
        }
        if let Some(Dropout { probability, .. }) = self.dropout {
            require(!(Version(91100)..Version(91400)).contains(&version), "its dropout is faulty in 9.11 to 9.13")?;
            require((0.0..1.0).contains(&probability), "the probability of dropout is not below 1")?;
            let is_exact = capability < 100 || (probability * 16.0).fract() == 0.0;
            require(is_exact, "the probability of dropout is not a multiple of 1/16, which this GPU needs")?;
            require(queries > 1, "dropout has only one query")?;
        }
        Ok(())
    }

    fn check_backward(&self, Platform { version, capability }: Platform) -> Result<(), &'static str> {
        let [_, _, queries, width] = self.query.sizes;
        let [_, _, keys, value_width] = self.value.sizes;
        let widths_fit = match (capability / 10, width, value_width) {
            (_, ..=128, ..=128) | (9, 256, 256) => true,
            (9 | 10, 192, 128) => version >= Version(91100),
            _ => false,
        };
        require(widths_fit, "the heads are too wide for its backward pass")?;

        // In these three cases the kernels count a tile's padding as scores of 0, which overflow to NaN when the real
        // scores are all far below 0.
        require(queries > 1, "its backward pass is faulty for one query")?;
        let pads_well = version > Version(91500) || keys.is_multiple_of(128);
        require(pads_well, "its backward pass needs a multiple of 128 keys before version 9.15.1")?;
        let is_half_tile = capability == 90 && self.mask.is_some() && keys % 128 == 64;
        require(!is_half_tile, "its backward pass is faulty on this GPU for a mask and an odd multiple of 64 keys")?;

        let is_deterministic = match capability / 10 {
            8 | 9 => true,
            10 => version >= Version(91800) && self.dropout.is_none(),
            _ => false,
        };
        require(self.fastest || is_deterministic, "its backward pass is not deterministic on this GPU")
    }

    fn forward(&self, call: &mut Call, half: c_int) {
        let query = call.operand(half, self.query);
        let key = call.operand(half, transpose(self.key));
        let scale = call.float(self.scale);
        let scores = self.scores(call, half, query, key, scale);
        let scores = self.hide_later_keys(call, scores);

        let rows = self.log_sum_exp();
        let greatest = call.reduce(REDUCE_TENSOR_MAX, scores, rows.sizes);
        let shifted = call.pointwise(POINTWISE_SUB, &[scores, greatest]);
        let exponentials = call.pointwise(POINTWISE_EXP, &[shifted]);
        let sum = call.reduce(REDUCE_TENSOR_ADD, exponentials, rows.sizes);
        let log_sum = call.pointwise(POINTWISE_LOG, &[sum]);
        let log_sum_exp = call.pointwise(POINTWISE_ADD, &[greatest, log_sum]);
        call.store(log_sum_exp, DATA_FLOAT, rows);

        let mut weights = call.pointwise(POINTWISE_DIV, &[exponentials, sum]);
        if let Some([kept, boost]) = self.draw(call) {
            weights = call.pointwise(POINTWISE_MUL, &[weights, kept]);
            weights = call.pointwise(POINTWISE_MUL, &[weights, boost]);
        }
        let weights = call.round(weights, half);
        let value = call.operand(half, self.value);
        let output = call.matmul(weights, value);
        call.store(output, half, self.output);
    }

    fn backward(&self, call: &mut Call, half: c_int, gradients: Gradients) {
        let query = call.operand(half, self.query);
        let key = call.operand(half, transpose(self.key));
        let value = call.operand(half, transpose(self.value));
        let output = call.operand(half, self.output);
        let output_grad = call.operand(half, gradients.output);
        let log_sum_exp = call.operand(DATA_FLOAT, self.log_sum_exp());
        let scale = call.float(self.scale);
        let dropout = self.draw(call);

        // The term that the gradient of a softmax subtracts from a whole row. Dropout's boost is taken out of it here,
        // and applied to the difference below.
        let products = call.pointwise(POINTWISE_MUL, &[output_grad, output]);
        let row_sums = call.reduce(REDUCE_TENSOR_ADD, products, call.sizes(log_sum_exp));
        let share_kept = call.float(self.dropout.map_or(1.0, |dropout| 1.0 - dropout.probability));
        let row_sums = call.pointwise(POINTWISE_MUL, &[row_sums, share_kept]);
        call.spill(row_sums);

        let scores = self.scores(call, half, query, key, scale);
        let shifted = call.pointwise(POINTWISE_SUB, &[scores, log_sum_exp]);
        let shifted = self.hide_later_keys(call, shifted);
        let softmax = call.pointwise(POINTWISE_EXP, &[shifted]);
        let mut weights = softmax;
        if let Some([kept, boost]) = dropout {
            weights = call.pointwise(POINTWISE_MUL, &[weights, kept]);
            weights = call.pointwise(POINTWISE_MUL, &[weights, boost]);
        }
        sum_over_queries(call, half, weights, output_grad, gradients.value);

        let mut grad = call.matmul(output_grad, value);
        if let Some([kept, _]) = dropout {
            grad = call.pointwise(POINTWISE_MUL, &[grad, kept]);
        }
        grad = call.pointwise(POINTWISE_SUB, &[grad, row_sums]);
        grad = call.pointwise(POINTWISE_MUL, &[grad, softmax]);
        if let Some([_, boost]) = dropout {
            grad = call.pointwise(POINTWISE_MUL, &[grad, boost]);
        }
        let scores_grad = call.pointwise(POINTWISE_MUL, &[grad, scale]);
        sum_over_queries(call, half, scores_grad, query, gradients.key);

        // Given a buffer of `f32`, the kernel adds to the query's gradient atomically, in no fixed order. Without one,
        // it writes the gradient of all the scores to its workspace, and a second kernel multiplies. The
        // engine's numerical notes are the same for both.
        let key = call.transpose(key);
        let mut query_grad = call.matmul(scores_grad, key);
        if self.fastest {
            call.spill(query_grad);
            query_grad = call.pointwise(POINTWISE_IDENTITY, &[query_grad]);
        }
        call.store(query_grad, half, gradients.query);
    }

    fn scores(&self, call: &mut Call, half: c_int, query: Id, transposed_key: Id, scale: Id) -> Id {
        let products = call.matmul(query, transposed_key);
        let scores = call.pointwise(POINTWISE_MUL, &[products, scale]);
        let Some(mask) = self.mask else { return scores };
        let mask = call.operand(half, mask);
        call.pointwise(POINTWISE_ADD, &[scores, mask])
    }

    fn hide_later_keys(&self, call: &mut Call, scores: Id) -> Id {
        if !self.causal {
            return scores;
        }
        let [_, _, queries, keys] = call.sizes(scores);
        let mut last_seen = call.index(scores, 2);
        let column = call.index(scores, 3);
        if queries != keys {
            for (mode, length) in [(POINTWISE_ADD, keys), (POINTWISE_SUB, queries)] {
                let length = call.number(DATA_INT32, length as u32);
                last_seen = call.pointwise_in(DATA_INT32, mode, &[last_seen, length]);
            }
        }
        let is_seen = call.pointwise_in(DATA_BOOLEAN, POINTWISE_CMP_GE, &[last_seen, column]);
        let hidden = call.float(f32::NEG_INFINITY);
        call.pointwise(POINTWISE_BINARY_SELECT, &[scores, hidden, is_seen])
    }

    /// For dropout: ones for the weights that are kept, and the factor that makes up for the others.
    fn draw(&self, call: &mut Call) -> Option<[Id; 2]> {
        let Dropout { probability, seed, offset } = self.dropout?;
        let [batch, heads, queries, _] = self.query.sizes;
        let kept = call.bernoulli([batch, heads, queries, self.key.sizes[2]], (1.0 - probability).into(), seed, offset);
        Some([kept, call.float(1.0 / (1.0 - probability))])
    }

    fn log_sum_exp(&self) -> Operand {
        let [batch, heads, queries, _] = self.query.sizes;
        let sizes = [batch, heads, queries, 1];
        Operand { address: self.log_sum_exp, sizes, strides: dense(sizes) }
    }
}

/// Writes the transpose of `weights` times `rows` to `target`, summed over the heads that share a key head.
fn sum_over_queries(call: &mut Call, half: c_int, weights: Id, rows: Id, target: Operand) {
    let weights = call.transpose(weights);
    let weights = call.round(weights, half);
    let mut sums = call.matmul(weights, rows);
    if call.sizes(sums) != target.sizes {
        let each_head = call.round(sums, half);
        sums = call.reduce(REDUCE_TENSOR_ADD, each_head, target.sizes);
    }
    call.store(sums, half, target);
}

/// On compute capability 10, the heuristics offer only a slow, older engine for the deterministic backward pass.
/// This is the one that cudnn-frontend asks for in its place.
fn deterministic_engine(Platform { version, capability }: Platform) -> Option<(i64, &'static [(c_int, i64)])> {
    const OLD_KNOBS: &[(c_int, i64)] = &[(KNOB_TYPE_KERNEL_CFG, 31), (KNOB_TYPE_STAGES, 2)];
    const KNOBS: &[(c_int, i64)] = &[
        (KNOB_TYPE_TILE_M, 3),
        (KNOB_TYPE_TILE_N, 2),
        (KNOB_TYPE_KERNEL_CFG, 2),
        (KNOB_TYPE_STREAM_K, 0),
        (KNOB_TYPE_TILE_CGA_M, 0),
        (KNOB_TYPE_STAGES, 2),
    ];
    (100..=103).contains(&capability).then_some((5, if version < Version(92300) { OLD_KNOBS } else { KNOBS }))
}

/// The stride of a dimension of size 1 is never used, but it is checked. This replaces one that would be refused.
fn tidy(mut operand: Operand) -> Operand {
    let past_the_end = operand.span().next_multiple_of(8);
    for (stride, size) in operand.strides[..3].iter_mut().zip(operand.sizes) {
        if size == 1 && (*stride == 0 || !stride.is_multiple_of(8)) {
            *stride = past_the_end;
        }
    }
    operand
}

fn starts_well(operand: Operand) -> bool {
    operand.address.is_multiple_of(ALIGNMENT) && operand.strides[3] == 1
}

fn transpose(operand: Operand) -> Operand {
    Operand { sizes: transposed(operand.sizes), strides: transposed(operand.strides), ..operand }
}
