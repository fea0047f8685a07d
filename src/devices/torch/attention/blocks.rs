//! Attention from products, a block of queries at a time, so that the whole matrix of scores never exists.
//!
//! It takes any mask, and our own dropout. Products take the operands' dtype, and scores and sums are `f32`.

use tch::{Device, Kind, Tensor};

use super::{Attention, bias};
use crate::devices::torch::Outcome;
use crate::devices::torch::convert::{beside, full, widened};
use crate::devices::torch::random::{Places, Random};

/// The most scores in a block, unless one query for each head has more: on the CPU, and on a GPU.
const SCORES: [i64; 2] = [1 << 20, 1 << 25];

#[derive(Clone, Copy)]
struct Block {
    /// The number of its first query.
    first: i64,
    rows: i64,
    /// How many of the first keys it takes. That leaves out what a causal mask hides from all of its queries.
    seen: i64,
}

/// A product's batch has a matrix for each key head, which holds the rows of all the query heads that share it.
struct Problem<'a> {
    attention: &'a Attention<'a>,
    random: &'a Random,
    /// `[key heads of all samples, keys, width]`, as `value` is.
    key: Tensor,
    value: Tensor,
    /// What is added to the scores, in their shape.
    added: Option<Tensor>,
}

impl<'a> Problem<'a> {
    fn new(attention: &'a Attention, random: &'a Random) -> Outcome<Self> {
        let added = |mask: &Tensor| match mask.kind() {
            Kind::Bool => bias(mask, attention.query.kind())?.f_expand(attention.scores, false),
            _ => mask.f_expand(attention.scores, false),
        };
        Ok(Self {
            attention,
            random,
            key: attention.key.f_flatten(0, 1)?,
            value: attention.value.f_flatten(0, 1)?,
            added: attention.mask.as_ref().map(added).transpose()?,
        })
    }

    fn blocks(&self) -> impl Iterator<Item = Block> {
        let [batch, heads, queries, keys] = self.attention.scores;
        let most = SCORES[usize::from(self.key.device() != Device::Cpu)];
        let height = 1i64 << (most / (batch * heads * keys)).max(1).ilog2();
        (0..queries).step_by(height as usize).map(move |first| {
            let rows = height.min(queries - first);
            let seen = if self.attention.settings.causal { first + rows + keys - queries } else { keys };
            Block { first, rows, seen: seen.max(1) }
        })
    }

    /// A block's rows of `[batch, heads, queries, width]`, as a product's operand.
    fn rows(&self, x: &Tensor, block: Block) -> Outcome {
        self.by_key_head(&x.f_narrow(2, block.first, block.rows)?)
    }

    fn by_key_head(&self, x: &Tensor) -> Outcome {
        x.f_reshape([self.key.size()[0], -1, x.size()[x.dim() - 1]])
    }

    /// A product's result as `[batch, heads, rows, columns]`.
    fn by_head(&self, x: &Tensor, block: Block) -> Outcome {
        x.f_view([self.attention.scores[0], self.attention.scores[1], block.rows, -1])
    }

    /// How much each query attends to each key, by key head; and the log-sum-exp of its scores, by head.
    fn weights(&self, query: &Tensor, block @ Block { first, rows, seen }: Block) -> Outcome<(Tensor, Tensor)> {
        let Attention { settings, scores: [_, _, queries, keys], .. } = self.attention;
        let products = product(query, &self.key.f_narrow(1, 0, seen)?.f_transpose(1, 2)?)?;
        let mut scores = self.by_head(&products, block)?.f_mul_scalar_(f64::from(settings.scale))?;
        if let Some(added) = &self.added {
            scores = scores.f_add_(&added.f_narrow(2, first, rows)?.f_narrow(3, 0, seen)?)?;
        }
        let first_hidden = first + keys - queries + 1;
        if settings.causal && first_hidden < seen {
            let start = first_hidden.max(0);
            let later = full(&[rows, seen - start], 1, (Kind::Bool, scores.device()))?.f_triu(first_hidden - start)?;
            let _ = scores.f_narrow(3, start, seen - start)?.f_masked_fill_(&later, f64::NEG_INFINITY)?;
        }
        let mut peak = scores.f_amax(3, true)?;
        let blind = peak.f_eq_tensor(&beside(&peak, f64::NEG_INFINITY)?)?;
        let peak = peak.f_masked_fill_(&blind, 0)?;
        let mut powers = scores.f_sub_(&peak)?.f_exp_()?;
        let total = powers.f_sum_dim_intlist(3, true, None)?.f_masked_fill_(&blind, 1)?;
        Ok((self.by_key_head(&powers.f_div_(&total)?)?, total.f_log()?.f_add_(&peak)?.f_squeeze_dim(3)?))
    }

    /// Dense values for each of a block's scores, after dropout, as `kind`.
    fn dropped(&self, x: &Tensor, block: Block, kind: Kind) -> Outcome {
        let Some(dropout) = &self.attention.settings.dropout else { return x.f_to_kind(kind) };
        let [_, _, queries, keys] = self.attention.scores.map(|size| size as u64);
        let places = Places { first: block.first as u64 * keys, group_step: queries * keys, row_step: keys };
        self.random.drop_out(dropout, &x.f_view([-1, block.rows, block.seen])?, places, kind)?.f_view_as(x)
    }
}

/// Batches of matrices of one dtype, multiplied to `f32`.
fn product(a: &Tensor, b: &Tensor) -> Outcome {
    match a.kind() {
        Kind::Half | Kind::BFloat16 if a.device().is_cuda() => a.f_bmm_dtype(b, Kind::Float),
        _ => widened(a)?.f_bmm(&widened(b)?),
    }
}

/// Writes a block's `[batch, heads, rows, width]` to a result of `[batch, queries, heads, width]`.
fn store(result: &Tensor, block: Block, values: &Tensor) -> Outcome<()> {
    result.f_narrow(1, block.first, block.rows)?.f_copy_(&values.f_transpose(1, 2)?)
}

pub(super) fn forward(attention: &Attention, random: &Random) -> Outcome<Vec<Tensor>> {
    let problem = Problem::new(attention, random)?;
    let [batch, heads, queries, _] = attention.scores;
    let (kind, device) = (attention.query.kind(), attention.query.device());
    let output = Tensor::f_empty([batch, queries, heads, attention.value.size()[3]], (kind, device))?;
    let log_sums = Tensor::f_empty([batch, heads, queries], (Kind::Float, device))?;
    for block in problem.blocks() {
        let (weights, sums) = problem.weights(&problem.rows(&attention.query, block)?, block)?;
        let values = product(&problem.dropped(&weights, block, kind)?, &problem.value.f_narrow(1, 0, block.seen)?)?;
        store(&output, block, &problem.by_head(&values, block)?)?;
        log_sums.f_narrow(2, block.first, block.rows)?.f_copy_(&sums)?;
    }
    Ok(vec![output, log_sums])
}

/// The weights are computed from the scores alone. A log-sum-exp would lose a row's under a huge mask.
pub(super) fn backward(
    attention: &Attention,
    grad: &Tensor,
    random: &Random,
    gives_scores: bool,
) -> Outcome<Vec<Tensor>> {
    let problem = Problem::new(attention, random)?;
    let [batch, heads, queries, _] = attention.scores;
    let (kind, device) = (attention.query.kind(), attention.query.device());
    let scale = f64::from(attention.settings.scale);
    let zeros = |shape: &[i64]| Tensor::f_zeros(shape, (Kind::Float, device));
    let query_grad = Tensor::f_empty([batch, queries, heads, attention.query.size()[3]], (kind, device))?;
    let mut key_grad = zeros(&problem.key.size())?;
    let value_grad = zeros(&problem.value.size())?;
    let score_grad = gives_scores.then(|| zeros(&attention.scores)).transpose()?;
    for block in problem.blocks() {
        let seen = |x: &Tensor| x.f_narrow(1, 0, block.seen);
        let query = problem.rows(&attention.query, block)?;
        let grad = problem.rows(&grad.f_transpose(1, 2)?, block)?;
        let (weights, _) = problem.weights(&query, block)?;
        let kept = problem.dropped(&weights, block, kind)?;
        let _ = seen(&value_grad)?.f_add_(&product(&kept.f_transpose(1, 2)?, &grad)?)?;
        drop(kept);

        let pulled = product(&grad, &seen(&problem.value)?.f_transpose(1, 2)?)?;
        let pulled = problem.dropped(&pulled, block, Kind::Float)?;
        let scores = Tensor::f_internal_softmax_backward_data(&pulled, &weights, -1, Kind::Float)?;
        if let Some(all) = &score_grad {
            let mut part = all.f_narrow(2, block.first, block.rows)?.f_narrow(3, 0, block.seen)?;
            part.f_copy_(&problem.by_head(&scores, block)?)?;
        }
        let scores = scores.f_to_kind(kind)?;
        let own = product(&scores, &seen(&problem.key)?)?.f_mul_scalar_(scale)?;
        store(&query_grad, block, &problem.by_head(&own, block)?)?;
        let _ = seen(&key_grad)?.f_add_(&product(&scores.f_transpose(1, 2)?, &query)?)?;
    }
    let key_grad = key_grad.f_mul_scalar_(scale)?.f_view_as(&attention.key)?.f_transpose(1, 2)?;
    let value_grad = value_grad.f_view_as(&attention.value)?.f_transpose(1, 2)?;
    Ok([query_grad, key_grad, value_grad].into_iter().chain(score_grad).collect())
}
