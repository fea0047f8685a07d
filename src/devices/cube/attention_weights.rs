//! From a block of attention's scores to its weights, with the masks and dropout, and back to the scores' gradient.
//!
//! A team takes each row, and each of its threads a vector at a time. A row's padding gets zeros.

use std::array::from_fn;

use super::attention::Block;
use super::gpu::Gpu;
use super::kernel::{Array, Code, Kernel};
use super::lang::{F32, I32, Operand, U32, Value, when};
use super::math::{self, exp};
use super::random::Mask;
use super::row_threads::{Team, team_size};
use super::storage::{Cells, LANES};
use super::view::View;
use crate::ops::AttentionOp;
use crate::{DType, Result};

/// Dot products in `f32`, and where what is made of them goes, which may be the same place. Both are
/// `[batch, heads, queries, keys]`, with rows that are padded to whole vectors.
pub(super) struct Scores {
    pub dots: View,
    pub results: View,
}

impl Scores {
    fn bind(&self, kernel: &mut Kernel) -> [Cells; 2] {
        [kernel.cells(&self.dots, true, false), kernel.cells(&self.results, true, true)]
    }
}

/// What both kernels need in order to compute weights.
#[derive(Clone, Copy)]
struct Softmax {
    dots: Cells,
    /// With whether it holds booleans.
    mask: Option<(Array, bool)>,
    dropout: Option<Mask>,
    scale: Value,
    keys: Value,
    first_sees: Value,
}

/// One query's scores.
#[derive(Clone, Copy)]
struct Row {
    softmax: Softmax,
    team: Team,
    /// Its number in the block, and among all queries of all heads.
    number: Value,
    query: Value,
    /// Where its first score lies, and how many vectors it has.
    start: Value,
    vectors: Value,
    /// How many of the first keys it may see.
    seen: Value,
}

/// Launches `code` for each row of a block. `inputs` are those of the attention.
fn for_each_row(
    mut kernel: Kernel,
    settings: &AttentionOp,
    block: Block,
    inputs: &[View],
    dots: &View,
    code: impl Fn(Row) + Code,
) -> Result<()> {
    let all = inputs[0].shape().with(3, inputs[1].shape()[2]);
    let [batch, heads, all_queries, all_keys] = all.array();
    let mask = inputs.get(3).map(|mask| block.of_scores(&mask.expand(all)));
    let is_boolean = mask.as_ref().is_some_and(|mask| mask.dtype == DType::Bool);
    kernel.depend_on(settings.dropout.is_some());
    let softmax = Softmax {
        dots: kernel.cells(dots, true, false),
        mask: kernel.optional(mask.as_ref(), Kernel::input).map(|mask| (mask, is_boolean)),
        dropout: settings.dropout.map(|dropout| Mask::bind(&mut kernel, &dropout, all_keys)),
        scale: kernel.float(settings.scale),
        keys: kernel.size(block.keys),
        first_sees: kernel.word(block.first_sees.unwrap_or(block.keys as i64) as u32),
    };
    let (rows, row_vectors) = (batch * heads * block.queries, block.keys.div_ceil(LANES));
    let [queries, all_queries, first_query, pitch, vectors] =
        kernel.sizes([block.queries, all_queries, block.start, dots.layout.strides[2], row_vectors]);
    kernel.in_teams(rows, team_size(rows, block.keys), move |number, team| {
        let (head, own) = (number / queries, number % queries);
        let seen = (softmax.first_sees + own).cast(I32).max(0).cast(U32).min(softmax.keys);
        let query = head * all_queries + first_query + own;
        code(Row { softmax, team, number, query, start: number * pitch, vectors, seen });
    })
}

impl Row {
    fn load(self, cells: Cells, vector: Value) -> [Value; LANES] {
        cells.load_vector(self.start + vector * LANES)
    }

    fn store(self, cells: Cells, vector: Value, values: [Value; LANES]) {
        cells.store_vector(self.start + vector * LANES, values);
    }

    fn scores(self, vector: Value) -> [Value; LANES] {
        let Softmax { dots, mask, scale, keys, .. } = self.softmax;
        let dots = self.load(dots, vector);
        from_fn(|lane| {
            let key = vector * LANES + lane;
            let added = mask.map(|(mask, is_boolean)| {
                let value = mask.get(self.number * keys + key.min(keys - 1));
                if is_boolean { 0.typed(F32).unless(value.eq(0), f32::NEG_INFINITY) } else { value }
            });
            added
                .map_or(dots[lane] * scale, |added| dots[lane] * scale + added)
                .unless(key.ge(self.seen), f32::NEG_INFINITY)
        })
    }

    /// The vectors that hold a key that it may see.
    fn visible(self) -> Value {
        (self.seen + (LANES - 1)) / LANES
    }

    fn sum(self, terms: impl Fn(Value) -> [Value; LANES]) -> Value {
        self.team.sum(self.visible(), |vector| {
            let [a, b, c, d] = terms(vector);
            (a + b) + (c + d)
        })
    }

    /// The log-sum-exp of its scores, and a function that gives a vector of its weights before dropout.
    fn softmax(self) -> (Value, impl Fn(Value) -> [Value; LANES]) {
        let greatest = |vector| self.scores(vector).into_iter().reduce(math::greater).expect("a vector has lanes");
        let peak = self.team.peak(self.visible(), greatest);
        let blind = peak.bits_as(U32).eq(f32::NEG_INFINITY.to_bits());
        let peak = peak.unless(blind, 0.0);
        let total = self.sum(|vector| self.scores(vector).map(|score| exp(score - peak))).unless(blind, 1.0);
        let share = 1.0 / total;
        (peak + math::log(total), move |vector| self.scores(vector).map(|score| exp(score - peak) * share))
    }

    fn factors(self, vector: Value) -> [Value; LANES] {
        self.softmax.dropout.map_or([1.typed(F32); LANES], |mask| mask.factors(self.query, vector * LANES))
    }

    /// Zeroes the lanes whose keys it does not see.
    fn only_seen(self, vector: Value, values: [Value; LANES]) -> [Value; LANES] {
        from_fn(|lane| values[lane].unless((vector * LANES + lane).ge(self.seen), 0.0))
    }

    /// Has the team call `write` for each vector that holds a key that it may see, and `clear` for the others.
    fn for_each(self, write: impl FnOnce(Value), clear: impl FnOnce(Value)) {
        self.team.for_each(self.vectors, |vector| {
            when(vector.lt(self.visible()), || write(vector));
            when(vector.ge(self.visible()), || clear(vector));
        });
    }
}

fn times(a: [Value; LANES], b: [Value; LANES]) -> [Value; LANES] {
    from_fn(|lane| a[lane] * b[lane])
}

/// Makes the weights, after dropout, and writes the block's part of the log-sum-exps.
pub(super) fn forward(
    gpu: &Gpu,
    settings: &AttentionOp,
    block: Block,
    inputs: &[View],
    scores: &Scores,
    log_sums: &View,
) -> Result<()> {
    let mut kernel = gpu.kernel("attention_weights");
    let ([_, results], log_sums) = (scores.bind(&mut kernel), kernel.output(log_sums));
    for_each_row(kernel, settings, block, inputs, &scores.dots, move |row| {
        let (log_sum, weights) = row.softmax();
        row.team.once(|| log_sums.set(row.query, log_sum));
        row.for_each(
            |vector| row.store(results, vector, row.only_seen(vector, times(weights(vector), row.factors(vector)))),
            |vector| row.store(results, vector, [0.typed(F32); LANES]),
        );
    })
}

/// Makes the weights of `scores` again. `slopes` go from the gradient of the weights to that of the dot products.
pub(super) fn backward(
    gpu: &Gpu,
    settings: &AttentionOp,
    block: Block,
    inputs: &[View],
    [scores, slopes]: [&Scores; 2],
    mask_grad: Option<&View>,
) -> Result<()> {
    let mut kernel = gpu.kernel("attention_scores_grad");
    let ([_, dropped], [slope_dots, results]) = (scores.bind(&mut kernel), slopes.bind(&mut kernel));
    let mask_grad = kernel.optional(mask_grad.map(|all| block.of_scores(all)).as_ref(), Kernel::output);
    for_each_row(kernel, settings, block, inputs, &scores.dots, move |row| {
        let Softmax { scale, keys, .. } = row.softmax;
        let (_, weights) = row.softmax();
        let slopes = |vector, factors| row.only_seen(vector, times(row.load(slope_dots, vector), factors));
        let mean = row.sum(|vector| times(weights(vector), slopes(vector, row.factors(vector))));
        let write = |vector: Value| {
            let (weights, factors) = (row.only_seen(vector, weights(vector)), row.factors(vector));
            let grads = times(weights, slopes(vector, factors).map(|slope| slope - mean));
            row.store(dropped, vector, times(weights, factors));
            row.store(results, vector, grads.map(|grad| grad * scale));
            for (mask_grad, lane) in mask_grad.into_iter().flat_map(|all| (0..LANES).map(move |lane| (all, lane))) {
                let key = vector * LANES + lane;
                when(key.lt(keys), || mask_grad.set(row.number * keys + key, grads[lane]));
            }
        };
        let clear =
            |vector| [dropped, results].into_iter().for_each(|out| row.store(out, vector, [0.typed(F32); LANES]));
        row.for_each(write, clear);
    })
}
