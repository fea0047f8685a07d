//! Attention, a block of queries at a time, so that the whole matrix of scores never exists.
//!
//! Operands are read where they lie: heads split from a projection, or a KV cache of any float dtype, are not
//! copied first.

mod decoding;
pub(super) mod paged;
mod scores;

use std::ops::Range;

use self::scores::{Total, add_mask, exponentiate};
use super::generate::dropout_factors;
use super::matrix::{self, Matrix, MatrixMut};
use super::simd::vectorized;
use super::view::{Out, Scratch, View};
use super::{lanes, pool, softmax};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::{AttentionOp, Layout};

/// The queries in a block.
const BLOCK: usize = 64;

/// The matrix of one head of one sample.
fn head_of<'a>(heads: &View<'a, '_>, number: usize) -> Matrix<'a> {
    Matrix::of(heads.bytes, heads.dtype, heads.layout, number)
}

struct Problem<'a> {
    settings: AttentionOp,
    query: View<'a, 'a>,
    key: View<'a, 'a>,
    value: View<'a, 'a>,
    mask: Option<(View<'a, 'a>, Layout)>,
    queries: usize,
    keys: usize,
    /// Query heads for each key head.
    sharing: usize,
    work: usize,
}

impl<'a> Problem<'a> {
    fn new(settings: AttentionOp, inputs: &[View<'a, 'a>]) -> Self {
        let ([batch, heads, queries, width], [_, shared, keys, _]) =
            (inputs[0].shape().array(), inputs[1].shape().array());
        Self {
            settings,
            query: inputs[0],
            key: inputs[1],
            value: inputs[2],
            mask: inputs.get(3).map(|&mask| (mask, mask.layout.expand(inputs[0].shape().with(3, keys)).coalesce())),
            queries,
            keys,
            sharing: heads / shared,
            work: matrix::work(queries, keys, 2 * width + 64).saturating_mul(batch * heads),
        }
    }

    /// How many of the first keys a query may see.
    fn visible(&self, query: usize) -> usize {
        if self.settings.causal { (self.keys + query + 1).saturating_sub(self.queries) } else { self.keys }
    }

    /// The index among all the scores of a query's first.
    fn first_score(&self, head: usize, query: usize) -> usize {
        (head * self.queries + query) * self.keys
    }

    /// How much each of these queries attends to each key that the last of them sees, before that is divided by the
    /// query's total. It also writes each one's [`Total`].
    fn weights(&self, head: usize, queries: Range<usize>, totals: &mut [Total]) -> Result<(Scratch<f32>, usize)> {
        let seen = self.visible(queries.end - 1);
        let mut weights = Scratch::new(queries.len() * seen)?;
        let query = head_of(&self.query, head).rows(queries.clone());
        let key = head_of(&self.key, head / self.sharing).rows(0..seen);
        MatrixMut::dense(&mut weights, queries.len(), seen).product(query, key.t(), self.settings.scale, false);
        for ((query, row), total) in queries.zip(weights.chunks_mut(seen.max(1))).zip(totals) {
            let (row, hidden) = row.split_at_mut(self.visible(query));
            hidden.fill(0.0);
            if let Some((mask, layout)) = &self.mask {
                add_mask(mask.with_layout(layout), self.first_score(head, query), row);
            }
            *total = exponentiate(row);
        }
        Ok((weights, seen))
    }

    /// What dropout multiplies those weights by, if there is any.
    fn factors(&self, head: usize, queries: Range<usize>, seen: usize) -> Result<Option<Scratch<f32>>> {
        let Some(dropout) = &self.settings.dropout else { return Ok(None) };
        let mut factors = Scratch::new(queries.len() * seen)?;
        for (query, row) in queries.zip(factors.chunks_mut(seen.max(1))) {
            dropout_factors(dropout, self.first_score(head, query), row);
        }
        Ok(Some(factors))
    }
}

fn drop_out(values: &mut [f32], factors: Option<&[f32]>) {
    if let Some(factors) = factors {
        vectorized!(lanes::edit(values, [factors], |value, [factor]| value * factor));
    }
}

/// The matrix of each head of each sample, in values that lie as `[batch, length, heads, width]`.
fn heads(values: &mut [f32], [batch, length, heads, width]: [usize; 4]) -> Vec<MatrixMut<'_>> {
    if values.is_empty() {
        return (0..batch * heads).map(|_| MatrixMut::dense(&mut [], length, width)).collect();
    }
    MatrixMut::dense(values, batch * length, heads * width).tiles([length, width]).map(|(head, ..)| head).collect()
}

pub(super) fn forward(settings: AttentionOp, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [out, log_sums] = outputs else { unreachable!("attention has two outputs") };
    let (problem, shape @ [_, _, _, width]) = (Problem::new(settings, inputs), out.shape.array());
    let (mut out, mut log_sums) = (out.staged::<f32>()?, log_sums.staged::<f32>()?);
    let heads = heads(&mut out, shape).into_iter().zip(log_sums.chunks_mut(problem.queries)).enumerate();
    let blocks = heads.flat_map(|(head, (out, log_sums))| {
        out.tiles([BLOCK, width]).zip(log_sums.chunks_mut(BLOCK)).map(move |block| (head, block))
    });
    pool::try_for_each(problem.work, blocks, |(head, ((mut out, queries, _), log_sums))| {
        let mut totals = [Total::NOTHING; BLOCK];
        let (mut weights, seen) = problem.weights(head, queries.clone(), &mut totals)?;
        drop_out(&mut weights, problem.factors(head, queries.clone(), seen)?.as_deref());
        let value = head_of(&problem.value, head / problem.sharing).rows(0..seen);
        out.product(Matrix::dense(&weights, queries.len(), seen), value, 1.0, false);
        for (row, (log_sum, total)) in log_sums.iter_mut().zip(totals).enumerate() {
            *log_sum = total.log_sum();
            total.divide(out.row(row));
        }
        Ok(())
    })
}

/// The weights are computed from the scores alone. A log-sum-exp would lose them where a mask adds a huge number to all.
pub(super) fn backward(settings: AttentionOp, grad: View, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let by_head = grad.layout.transpose(1, 2);
    let (problem, grad) = (Problem::new(settings, inputs), grad.with_layout(&by_head));
    let ([batch, shared, keys, width], value_width) = (inputs[1].shape().array(), inputs[2].shape()[3]);
    let mut staged = outputs.iter_mut().map(Out::staged::<f32>).collect::<Result<Vec<_>>>()?;
    staged[1..].iter_mut().for_each(|total| total.fill(0.0));
    let [query_grad, key_grad, value_grad, rest @ ..] = &mut staged[..] else { unreachable!("it has three gradients") };
    // A task is one key head, so that it alone adds to that head's gradients.
    let query_grads = heads(query_grad, [batch, problem.queries, shared, problem.sharing * width]);
    let key_grads = heads(key_grad, [batch, keys, shared, width]);
    let value_grads = heads(value_grad, [batch, keys, shared, value_width]);
    let score_grads = rest.iter_mut().flat_map(|all| all.chunks_mut(problem.first_score(problem.sharing, 0).max(1)));
    let score_grads = score_grads.chain(std::iter::repeat_with(Default::default));
    let tasks = query_grads.into_iter().zip(key_grads).zip(value_grads).zip(score_grads).collect::<Vec<_>>();
    pool::try_for_each(problem.work.saturating_mul(3), tasks.into_iter().enumerate(), |(number, grads)| {
        let (((mut query_grad, mut key_grad), mut value_grad), score_grad) = grads;
        for member in 0..problem.sharing {
            let head = number * problem.sharing + member;
            for queries in matrix::ranges(problem.queries, BLOCK) {
                interrupt::give_way()?;
                let rows = queries.len();
                let mut totals = [Total::NOTHING; BLOCK];
                let (mut weights, seen) = problem.weights(head, queries.clone(), &mut totals)?;
                for ((query, row), total) in queries.clone().zip(weights.chunks_mut(seen.max(1))).zip(totals) {
                    total.divide(&mut row[..problem.visible(query)]);
                }
                let factors = problem.factors(head, queries.clone(), seen)?;
                let [grad, query] = [&grad, &problem.query].map(|x| head_of(x, head).rows(queries.clone()));
                let [key, value] = [&problem.key, &problem.value].map(|x| head_of(x, number).rows(0..seen));

                let mut scores = Scratch::new(rows * seen)?;
                MatrixMut::dense(&mut scores, rows, seen).product(grad, value.t(), 1.0, false);
                drop_out(&mut scores, factors.as_deref());
                let pairs = scores.chunks_mut(seen.max(1)).zip(weights.chunks(seen.max(1)));
                for (query, (scores, weights)) in queries.clone().zip(pairs) {
                    vectorized!(softmax::pull_back(scores, weights));
                    if !score_grad.is_empty() {
                        score_grad[problem.first_score(member, query)..][..seen].copy_from_slice(scores);
                    }
                }
                drop_out(&mut weights, factors.as_deref());

                let (weights, scores) = (Matrix::dense(&weights, rows, seen), Matrix::dense(&scores, rows, seen));
                let columns = member * width..(member + 1) * width;
                query_grad.part(queries, columns).product(scores, key, settings.scale, false);
                key_grad.part(0..seen, 0..width).product(scores.t(), query, settings.scale, true);
                value_grad.part(0..seen, 0..value_width).product(weights.t(), grad, 1.0, true);
            }
        }
        Ok(())
    })
}
