//! Attention over a paged cache, for sequences with one query each. Keys and values are read in their pages.
//!
//! More queries than one repay copying the keys, so the decomposition gives those to the products of plain attention.

use super::gpu::Gpu;
use super::kernel::{Grid, Kernel};
use super::lang::{F32, Operand, U32, Value, fold, given, split};
use super::reduce::{Reduction, Sink};
use super::softmax::softmax;
use super::view::View;
use crate::ops::{PAGE_TOKENS, PagedOp};
use crate::{DType, Result};

/// The cache and its table, as a kernel reads them.
#[derive(Clone, Copy)]
struct Pages {
    values: Grid<5>,
    table: Grid<2>,
    /// Query heads for each key head.
    sharing: Value,
    window: Value,
}

impl Pages {
    fn bind(kernel: &mut Kernel, settings: &PagedOp, inputs: &[View]) -> Self {
        let keys = settings.most_keys();
        let sharing = inputs[0].shape()[1] / inputs[1].shape()[2];
        let [sharing, window] = kernel.sizes([sharing, settings.window.map_or(keys, |window| window.min(keys))]);
        Self { values: kernel.grid(&inputs[1]), table: kernel.grid(&inputs[2]), sharing, window }
    }

    fn is_seen(self, sequence: Value, key: Value) -> Value {
        let keys = self.table.get([sequence, 0.typed(U32)]).cast(U32);
        key.lt(keys) & (key + self.window).ge(keys)
    }

    fn page(self, sequence: Value, key: Value) -> Value {
        self.table.get([sequence, key / PAGE_TOKENS + 1]).cast(U32)
    }

    /// `part` is 0 for the key, and 1 for the value.
    fn get(self, part: usize, [page, head, key, feature]: [Value; 4]) -> Value {
        self.values.get([page, part.typed(U32), head / self.sharing, key % PAGE_TOKENS, feature])
    }
}

pub(super) fn attention(gpu: &Gpu, settings: &PagedOp, inputs: &[View], out: &View) -> Result<()> {
    let [batch, heads, width] = inputs[0].shape().array();
    let keys = settings.most_keys();
    let scores = gpu.scratch(DType::F32, &[batch, heads, keys])?;
    let weights = gpu.scratch(DType::F32, &[batch, heads, keys])?;

    let mut kernel = gpu.kernel("paged_scores");
    let pages = Pages::bind(&mut kernel, settings, inputs);
    let sizes = kernel.sizes([batch, heads, keys]);
    let features = kernel.size(width);
    let scale = kernel.float(settings.scale);
    let hidden = kernel.float(f32::NEG_INFINITY);
    let query = kernel.grid::<3>(&inputs[0]);
    let results = kernel.output(&scores);
    kernel.for_each(scores.elements(), move |score| {
        let [sequence, head, key] = split(score, sizes);
        let dot = || {
            let page = pages.page(sequence, key);
            let [total] = fold((0, features, 1), [0.0.typed(F32)], |feature, [total]| {
                [query.get([sequence, head, feature]).mul_add(pages.get(0, [page, head, key, feature]), total)]
            });
            total * scale
        };
        results.set(score, given(pages.is_seen(sequence, key), hidden, dot));
    })?;
    softmax(gpu, false, &scores, &weights)?;

    let mut kernel = gpu.kernel("paged_values");
    let pages = Pages::bind(&mut kernel, settings, inputs);
    let sizes = kernel.sizes([batch, heads, width]);
    let weights = kernel.grid::<3>(&weights);
    Reduction::sum(keys, true).run(kernel, &Sink::new(out), move |result, key| {
        let [sequence, head, feature] = split(result, sizes);
        given(pages.is_seen(sequence, key), 0.0.typed(F32), || {
            weights.get([sequence, head, key]) * pages.get(1, [pages.page(sequence, key), head, key, feature])
        })
    })
}
