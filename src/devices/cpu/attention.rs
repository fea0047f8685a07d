//! Attention, a block of queries at a time, so that the whole matrix of scores never exists.
//!
//! Operands are read where they lie: heads split from a projection, or a KV cache, are not copied first.

use std::ops::Range;

use super::matrix::{self, Matrix, MatrixMut};
use super::simd::vectorized;
use super::view::{Out, Scratch, Values, View};
use super::{lanes, pool, softmax};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::{AttentionOp, Layout};

const BLOCK: usize = 64;

/// A matrix for each head of each sample.
struct Heads<'a>(Values<'a, f32>, Layout);

impl<'a> Heads<'a> {
    fn new(view: View<'a, 'a>) -> Result<Self> {
        view.strided().map(|(values, layout)| Self(values, layout))
    }

    fn head(&self, number: usize) -> Matrix<'_> {
        Matrix::of(&self.0, &self.1, number)
    }
}

struct Problem<'a> {
    settings: AttentionOp,
    query: Heads<'a>,
    key: Heads<'a>,
    value: Heads<'a>,
    mask: Option<(View<'a, 'a>, Layout)>,
    queries: usize,
    keys: usize,
    /// Query heads for each key head.
    sharing: usize,
    work: usize,
}

impl<'a> Problem<'a> {
    fn new(settings: AttentionOp, inputs: &[View<'a, 'a>]) -> Result<Self> {
        let ([batch, heads, queries, width], [_, shared, keys, _]) =
            (inputs[0].shape().array(), inputs[1].shape().array());
        Ok(Self {
            settings,
            query: Heads::new(inputs[0])?,
            key: Heads::new(inputs[1])?,
            value: Heads::new(inputs[2])?,
            mask: inputs.get(3).map(|&mask| (mask, mask.layout.expand(inputs[0].shape().with(3, keys)).coalesce())),
            queries,
            keys,
            sharing: heads / shared,
            work: matrix::work(queries, keys, 2 * width + 64).saturating_mul(batch * heads),
        })
    }

    fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.queries).step_by(BLOCK).map(|first| first..self.queries.min(first + BLOCK))
    }

    /// How many of the first keys a query may see.
    fn visible(&self, query: usize) -> usize {
        if self.settings.causal { (self.keys + query + 1).saturating_sub(self.queries) } else { self.keys }
    }

    /// How much each of these queries attends to each key that the last of them sees.
    fn weights(&self, head: usize, queries: Range<usize>) -> Result<(Scratch<f32>, usize)> {
        let seen = self.visible(queries.end - 1);
        let (mut weights, mut added) =
            (Scratch::new(queries.len() * seen)?, Scratch::new(self.mask.map_or(0, |_| seen))?);
        let (query, key) =
            (self.query.head(head).rows(queries.clone()), self.key.head(head / self.sharing).rows(0..seen));
        MatrixMut::dense(&mut weights, queries.len(), seen).product(query, key.t(), self.settings.scale, false);
        for (query, row) in queries.zip(weights.chunks_mut(seen.max(1))) {
            let (row, hidden) = row.split_at_mut(self.visible(query));
            hidden.fill(0.0);
            if let Some((mask, layout)) = &self.mask {
                mask.with_layout(layout).read((head * self.queries + query) * self.keys, &mut added);
                vectorized!(lanes::edit(row, [&added], |score, [added]| score + added));
            }
            vectorized! {
                let peak = lanes::peak(row);
                if peak == f32::NEG_INFINITY && !row.iter().any(|score| score.is_nan()) {
                    row.fill(0.0);
                } else {
                    softmax::normalize(row, peak);
                }
            }
        }
        Ok((weights, seen))
    }
}

pub(super) fn forward(settings: AttentionOp, inputs: &[View], out: &mut Out) -> Result<()> {
    let (problem, width) = (Problem::new(settings, inputs)?, out.shape[3]);
    let mut out = out.staged::<f32>()?;
    let blocks = out.chunks_mut(problem.queries * width).enumerate().flat_map(|(head, out)| {
        MatrixMut::dense(out, problem.queries, width).tiles([BLOCK, width]).map(move |tile| (head, tile))
    });
    pool::try_for_each(problem.work, blocks, |(head, (mut out, queries, _))| {
        let (weights, seen) = problem.weights(head, queries.clone())?;
        let value = problem.value.head(head / problem.sharing).rows(0..seen);
        out.product(Matrix::dense(&weights, queries.len(), seen), value, 1.0, false);
        Ok(())
    })
}

pub(super) fn backward(settings: AttentionOp, grad: View, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let (problem, grad) = (Problem::new(settings, inputs)?, Heads::new(grad)?);
    let ([batch, shared, keys, width], value_width) = (inputs[1].shape().array(), inputs[2].shape()[3]);
    let mut staged = outputs.iter_mut().map(Out::staged::<f32>).collect::<Result<Vec<_>>>()?;
    // A task is one key head, so that it alone adds to that head's gradients.
    let mut tasks: Vec<[&mut [f32]; 4]> = (0..batch * shared).map(|_| Default::default()).collect();
    for (output, values) in staged.iter_mut().enumerate().filter(|(_, values)| !values.is_empty()) {
        let len = values.len() / (batch * shared);
        tasks.iter_mut().zip(values.chunks_mut(len)).for_each(|(task, part)| task[output] = part);
    }
    pool::try_for_each(problem.work.saturating_mul(3), tasks.into_iter().enumerate(), |(number, parts)| {
        let [query_grad, key_grad, value_grad, score_grad] = parts;
        [&mut *key_grad, &mut *value_grad, &mut *score_grad].into_iter().for_each(|part| part.fill(0.0));
        for member in 0..problem.sharing {
            let head = number * problem.sharing + member;
            for queries in problem.blocks() {
                interrupt::give_way()?;
                let (weights, seen) = problem.weights(head, queries.clone())?;
                let (rows, first) = (queries.len(), member * problem.queries + queries.start);
                let (grad, query) = (grad.head(head).rows(queries.clone()), problem.query.head(head).rows(queries));
                let (key, value) = (problem.key.head(number).rows(0..seen), problem.value.head(number).rows(0..seen));
                let mut scores = Scratch::new(rows * seen)?;
                MatrixMut::dense(&mut scores, rows, seen).product(grad, value.t(), 1.0, false);
                for (row, (scores, weights)) in
                    (first..).zip(scores.chunks_mut(seen.max(1)).zip(weights.chunks(seen.max(1))))
                {
                    vectorized!(softmax::pull_back(scores, weights));
                    if !score_grad.is_empty() {
                        score_grad[row * keys..][..seen].copy_from_slice(scores);
                    }
                }
                let (weights, scores) = (Matrix::dense(&weights, rows, seen), Matrix::dense(&scores, rows, seen));
                MatrixMut::dense(&mut query_grad[first * width..], rows, width).product(
                    scores,
                    key,
                    settings.scale,
                    false,
                );
                MatrixMut::dense(key_grad, seen, width).product(scores.t(), query, settings.scale, true);
                MatrixMut::dense(value_grad, seen, value_width).product(weights.t(), grad, 1.0, true);
            }
        }
        Ok(())
    })
}
