//! Attention, a block of queries at a time: a product, a kernel over the rows of scores, and another product.
//!
//! Only one block's scores exist at once, and the gradient computes them again. Under a causal mask a block leaves out
//! the keys that none of its queries sees. Scores are `f32`. Where a library multiplies, the weights are rounded to the
//! operands' dtype, as in flash attention, so that tensor cores can take them.

use super::attention_weights::{self, Scores};
use super::elementwise::copy_all;
use super::generate::fill;
use super::gpu::Gpu;
use super::matmul::{Matrices, THIN, contract};
use super::reduce::Sink;
use super::view::View;
use crate::ops::AttentionOp;
use crate::{DType, Result};

/// Blocks hold a multiple of this many queries where they can, to fill the tiles of a product.
const QUERY_STEP: usize = 64;
/// Under a causal mask, this many blocks leave out three eighths of the scores.
const CAUSAL_BLOCKS: usize = 4;
/// The fewest scores in a block that is cut only to leave out hidden ones. Each block takes about ten launches.
const MIN_SCORES: usize = 1 << 24;
/// Rows of scores are a multiple of this many elements apart, which aligns them for vectors and for tensor cores.
const PITCH_STEP: usize = 8;

/// Some queries of every head, and the keys that they can see.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub start: usize,
    pub queries: usize,
    pub keys: usize,
    key_heads: usize,
    /// How many keys the first query sees, if it matters. It may be negative.
    pub first_sees: Option<i64>,
}

impl Block {
    /// The last queries come first. They see every key.
    fn all(gpu: &Gpu, settings: &AttentionOp, query: &View, key: &View) -> Vec<Self> {
        let ([batch, heads, total, _], [_, key_heads, keys, _]) = (query.shape().array(), key.shape().array());
        let queries_in = |scores: usize| (scores / (batch * heads * keys.next_multiple_of(PITCH_STEP)).max(1)).max(1);
        let mut most = queries_in(gpu.scratch_limit());
        if settings.causal {
            most = most.min(queries_in(MIN_SCORES).max(total.div_ceil(CAUSAL_BLOCKS).next_multiple_of(QUERY_STEP)));
        }
        let size = if most > QUERY_STEP && most < total { most / QUERY_STEP * QUERY_STEP } else { most };
        let block = |start| {
            let queries = size.min(total - start);
            let first_sees = settings.causal.then_some((keys + start + 1) as i64 - total as i64);
            let keys = first_sees.map_or(keys, |seen| (seen + queries as i64 - 1).max(0) as usize);
            Self { start, queries, keys, key_heads, first_sees }
        };
        (0..total).step_by(size).rev().map(block).collect()
    }

    fn of_queries(self, x: &View) -> View {
        x.narrow(2, self.start, self.queries)
    }

    fn of_keys(self, x: &View) -> View {
        x.narrow(2, 0, self.keys)
    }

    pub(super) fn of_scores(self, x: &View) -> View {
        self.of_queries(x).narrow(3, 0, self.keys)
    }

    /// The queries of all heads that share a key head, as the rows of one matrix, to be summed along.
    fn rows(self, x: &View) -> Matrices {
        Matrices::new(&x.cut(1, self.key_heads), &[0, 1], &[2, 3], &[4])
    }

    /// The same matrices, to be summed down.
    fn columns(self, x: &View) -> Matrices {
        self.rows(x).transposed()
    }

    /// Room for a value for each score of the heads of `x`.
    fn scores(self, gpu: &Gpu, dtype: DType, x: &View) -> Result<View> {
        let shape = [x.shape()[0], x.shape()[1], self.queries, self.keys.next_multiple_of(PITCH_STEP)];
        Ok(gpu.scratch(dtype, &shape)?.narrow(3, 0, self.keys))
    }

    /// The dot product of each row of a query-shaped `x` with each row of a key-shaped `y`, and room for what is made of
    /// them in `dtype`.
    fn dots(self, gpu: &Gpu, x: &View, y: &View, dtype: DType) -> Result<Scores> {
        let dots = self.scores(gpu, DType::F32, x)?;
        contract(gpu, &[self.rows(&self.of_queries(x)), self.rows(&self.of_keys(y))], &Sink::new(&dots))?;
        Ok(Scores { results: if dtype == DType::F32 { dots.clone() } else { self.scores(gpu, dtype, x)? }, dots })
    }

    /// Sets these queries' part of `out` to weighted sums of the rows of a key-shaped `y`.
    fn blend(self, gpu: &Gpu, weights: &View, y: &View, out: &View) -> Result<()> {
        contract(gpu, &[self.rows(weights), self.columns(&self.of_keys(y))], &Sink::new(&self.of_queries(out)))
    }

    /// Sets a key-shaped total to weighted sums of the rows of a query-shaped `x`, or adds them to it.
    fn credit(self, gpu: &Gpu, weights: &View, x: &View, total: &View, adds: bool) -> Result<()> {
        let (x, total) = (self.of_queries(x), self.of_keys(total));
        contract(gpu, &[self.columns(weights), self.columns(&x)], &Sink::new(&total).plus(adds.then_some(&total)))
    }
}

/// How the products of one call take their operands.
struct Plan<'a> {
    gpu: &'a Gpu,
    /// Of the weights and their gradients.
    dtype: DType,
    /// A library multiplies, and needs one stride from each head to the next, across samples too.
    wants_dense_heads: bool,
}

impl<'a> Plan<'a> {
    fn new(gpu: &'a Gpu, query: &View) -> Result<Self> {
        let has_library = gpu.product_libraries(query.dtype)?.is_some();
        let dtype = if has_library { query.dtype } else { DType::F32 };
        Ok(Self { gpu, dtype, wants_dense_heads: has_library && query.shape()[2] > THIN })
    }

    /// `x` itself if products can use it as `dtype`, or else room for a dense copy.
    fn staged(&self, x: &View, dtype: DType) -> Result<View> {
        let has_one_stride = x.layout.leading(2).coalesce().shape.len() <= 1;
        let suits = x.dtype == dtype && (has_one_stride || !self.wants_dense_heads);
        if suits { Ok(x.clone()) } else { self.gpu.scratch(dtype, &x.shape()) }
    }

    /// Copies each source to its target, unless that is the same.
    fn copy(&self, sources: &[View], targets: &[View]) -> Result<()> {
        copy_all(self.gpu, sources.iter().zip(targets).filter(|(source, target)| !source.shares_buffer(target)))
    }

    fn operands(&self, views: &[View]) -> Result<Vec<View>> {
        let staged = views.iter().map(|x| self.staged(x, x.dtype)).collect::<Result<Vec<_>>>()?;
        self.copy(views, &staged).map(|()| staged)
    }
}

/// Swaps the tokens and the heads.
pub(super) fn by_head(x: &View) -> View {
    x.permute(&[0, 2, 1, 3])
}

pub(super) fn forward(gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<()> {
    let plan = Plan::new(gpu, &inputs[0])?;
    let [query, key, value] = &plan.operands(&inputs[..3])?[..] else { unreachable!("there were three") };
    let out = by_head(&outputs[0]);
    let staged = plan.staged(&out, out.dtype)?;
    for block in Block::all(gpu, settings, query, key) {
        let scores = block.dots(gpu, query, key, plan.dtype)?;
        attention_weights::forward(gpu, settings, block, inputs, &scores, &outputs[1])?;
        block.blend(gpu, &scores.results, value, &staged)?;
    }
    plan.copy(&[staged], &[out])
}

/// The weights are computed from the scores alone. A log-sum-exp would lose them where a mask adds a huge number to all.
pub(super) fn backward(gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<()> {
    let (grad, inputs, mask_grad) = (by_head(&inputs[0]), &inputs[3..], outputs.get(3));
    let plan = Plan::new(gpu, &inputs[0])?;
    let operands = plan.operands(&[&[grad], &inputs[..3]].concat())?;
    let [grad, query, key, value] = &operands[..] else { unreachable!("there were four") };
    let blocks = Block::all(gpu, settings, query, key);

    let results = [0, 1, 2].map(|number| by_head(&outputs[number]));
    let totals_dtype = if blocks.len() > 1 { DType::F32 } else { key.dtype };
    let staged = results.iter().zip([query.dtype, totals_dtype, totals_dtype]);
    let staged = staged.map(|(result, dtype)| plan.staged(result, dtype)).collect::<Result<Vec<_>>>()?;
    let mut unwritten = staged[1..].iter().filter(|_| blocks.is_empty()).chain(mask_grad.filter(|_| settings.causal));
    unwritten.try_for_each(|total| fill(gpu, 0, total))?;
    for (number, block) in blocks.into_iter().enumerate() {
        let scores = block.dots(gpu, query, key, plan.dtype)?;
        let slopes = block.dots(gpu, grad, value, plan.dtype)?;
        attention_weights::backward(gpu, settings, block, inputs, [&scores, &slopes], mask_grad)?;
        block.blend(gpu, &slopes.results, key, &staged[0])?;
        block.credit(gpu, &slopes.results, query, &staged[1], number > 0)?;
        block.credit(gpu, &scores.results, grad, &staged[2], number > 0)?;
    }
    plan.copy(&staged, &results)
}
