//! Validating indices, and gathering and scattering by them.

use super::elementwise::{copy, map};
use super::gpu::Gpu;
use super::kernel::{Array, Kernel, MAX_TURNS};
use super::lang::{I32, I64, Operand, U32, Value, given, iterate, split, when};
use super::reduce::first_where;
use super::sort::order;
use super::storage::{working, working_type};
use super::view::View;
use crate::devices::Deferred;
use crate::ops::ValueCheck;
use crate::{DType, Result};

pub(super) fn validate(gpu: &Gpu, x: &View, check: ValueCheck) -> Result<Deferred<()>> {
    if check.allows_all(x.buffer.extremes.get()) {
        return Ok(Deferred::Now(()));
    }
    let (ty, fits) = (working_type(x.dtype), |value: &i64| x.dtype == DType::I64 || i32::try_from(*value).is_ok());
    let (bound, spared) = match check {
        ValueCheck::Index { bound } => (Some(bound), None),
        ValueCheck::Label { classes, ignore } => (Some(classes), Some(ignore).filter(fits)),
        ValueCheck::Divisor | ValueCheck::Condition(_) => (None, None),
    };
    let first = gpu.scratch(DType::I32, &[])?;
    let mut kernel = gpu.kernel("validate").depending_on((bound.is_some(), spared.is_some()));
    let values = kernel.input(x);
    let (bound, spared) = (bound.map(|bound| kernel.size(bound)), spared.map(|spared| kernel.long(spared)));
    first_where(kernel, x.elements(), false, &first, move |_, i| {
        let value = values.get(i);
        let bad = bound.map_or_else(|| value.eq(0), |bound| value.unsigned().ge(bound.cast(value.unsigned().ty())));
        spared.map_or(bad, |spared| bad & !value.eq(spared.get(ty)))
    })?;

    // Whether there is an offender, and its low and high words.
    let (report, mut kernel) = (gpu.scratch(DType::I32, &[3])?, gpu.kernel("screen_report"));
    let values = kernel.input(x);
    map(kernel, [&first], [&report], move |word, [first]| {
        let found = first.lt(i32::MAX);
        let value = given(found, 0.typed(ty), || values.get(first.cast(U32)));
        let high = value >> if ty == I64 { 32 } else { 31 };
        [found.cast(I32).unless(word.eq(1), value.cast(I32)).unless(word.eq(2), high.cast(I32))]
    })?;
    let report = gpu.driver.download(&report.buffer)?;
    report.and_then(move |data| match bytemuck::pod_read_unaligned::<[u32; 3]>(data.bytes()) {
        [0, ..] => Ok(()),
        [_, low, high] => Err(check.refusal(i64::from(high) << 32 | i64::from(low))),
    })
}

pub(super) fn gather(gpu: &Gpu, dim: usize, source: &View, indices: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("gather");
    // Where each element would come from if its index were 0.
    let origins = kernel.input(&source.narrow(dim, 0, 1).expand(out.shape()));
    let (step, last) = (kernel.word(source.layout.strides[dim] as u32), kernel.size(out.elements() - 1));
    map(kernel, [indices], [out], move |element, [index]| {
        // A lane past the end may hold anything.
        let position = origins.axis.position(element.min(last)) + index.cast(U32).unless(element.gt(last), 0) * step;
        [origins.cells.load(position)]
    })
}

pub(super) fn scatter_rows(gpu: &Gpu, indices: &View, rows: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("scatter_rows");
    let sizes = kernel.sizes::<2>(rows.shape().array());
    let places = kernel.input(indices);
    let values = kernel.input(rows);
    let out = kernel.output(out);
    kernel.for_each(rows.elements(), move |element| {
        let [row, column] = split(element, sizes);
        out.set(places.get(row).cast(U32) * sizes[1] + column, values.get(element));
    })
}

pub(super) fn resample(gpu: &Gpu, inputs: &[View], out: &View) -> Result<()> {
    let taps = inputs[1].shape()[1];
    let mut kernel = gpu.kernel("resample").depending_on(taps);
    let sizes = kernel.sizes::<3>(out.shape().array());
    let size = kernel.size(inputs[0].shape()[1]);
    let [x, indices, weights] = [0, 1, 2].map(|number| kernel.input(&inputs[number]));
    let results = kernel.output(out);
    kernel.for_each(out.elements(), move |element| {
        let [slab, place, column] = split(element, sizes);
        let term = |tap: usize| {
            let entry = place * taps + tap;
            x.get((slab * size + indices.get(entry).cast(U32)) * sizes[2] + column) * weights.get(entry)
        };
        results.set(element, (1..taps).fold(term(0), |total, tap| total + term(tap)));
    })
}

/// Sorts the indices, so that one thread can add up all that goes to a place, in order and with no atomics.
pub(super) fn scatter_add(gpu: &Gpu, dim: usize, indices: &View, source: &View, out: &View) -> Result<()> {
    let count = source.shape()[dim];
    if count > MAX_TURNS && out.dtype.is_float() && out.dtype != DType::F32 {
        let totals = gpu.scratch(working(out.dtype), &out.shape())?;
        copy(gpu, out, &totals)?;
        scatter_add(gpu, dim, indices, source, &totals)?;
        return copy(gpu, &totals, out);
    }
    (0..if source.elements() == 0 { 0 } else { count }).step_by(MAX_TURNS).try_for_each(|start| {
        let [indices, source] = [indices, source].map(|view| view.narrow(dim, start, MAX_TURNS.min(count - start)));
        scatter_stretch(gpu, dim, &indices, &source, out)
    })
}

/// A thread adds up no more than this many elements one by one.
const BLOCK: usize = 128;

/// The indices and values of a scatter, as a kernel reads them: along each line in the order of the indices.
#[derive(Clone, Copy)]
struct Sorted {
    order: Array,
    indices: Array,
    values: Array,
    /// The length of a line, and the step between its elements.
    count: Value,
    inner: Value,
}

/// One line's row and column.
type Line = [Value; 2];

impl Sorted {
    fn bind(kernel: &mut Kernel, views: [&View; 3], [_, count, inner]: [usize; 3]) -> Self {
        let [order, indices, values] = views.map(|view| kernel.input(view));
        Self { order, indices, values, count: kernel.size(count), inner: kernel.size(inner) }
    }

    fn element(self, [row, column]: Line, place: Value) -> Value {
        let unsorted = |i: Value| (row * self.count + i) * self.inner + column;
        unsorted(self.order.get(unsorted(place)).cast(U32))
    }

    fn index(self, line: Line, place: Value) -> Value {
        self.indices.get(self.element(line, place)).cast(U32)
    }

    fn has_index(self, line: Line, place: Value, index: Value) -> Value {
        place.lt(self.count) & self.index(line, place.min(self.count - 1)).eq(index)
    }

    /// Adds to `total` the values from `start` on that have its index, as far as the end of its block.
    fn add_within_block(self, line: Line, start: Value, total: Value) -> Value {
        let index = self.index(line, start);
        let end = (start / BLOCK + 1) * BLOCK;
        let [_, total] = iterate(
            [start, total],
            |[place, _]| place.lt(end) & self.has_index(line, place, index),
            |[place, total]| [place + 1, total + self.values.get(self.element(line, place))],
        );
        total
    }
}

/// An index may repeat thousands of times, as that of padding does. So each block's first run of equal indices is
/// added up beforehand, and the thread that owns an index steps through the later blocks, not through their elements.
fn scatter_stretch(gpu: &Gpu, dim: usize, indices: &View, source: &View, out: &View) -> Result<()> {
    let (shape @ [_, count, _], last) = (source.shape().around(dim), source.shape().len() - 1);
    let mut distinct = indices.layout.without_repeats();
    distinct.shape[dim] = count;
    let order = order(gpu, &indices.with(distinct).along(dim), false, count)?;
    let order = order.permute(&(0..dim).chain([last]).chain(dim..last).collect::<Vec<_>>()).expand(source.shape());
    let views = [&order, indices, source];

    let block_shape = [shape[0], count.div_ceil(BLOCK), shape[2]];
    let block_sums = (count > BLOCK).then(|| gpu.scratch(working(out.dtype), &block_shape)).transpose()?;
    if let Some(block_sums) = &block_sums {
        let mut kernel = gpu.kernel("scatter_blocks");
        let sorted = Sorted::bind(&mut kernel, views, shape);
        let sizes = kernel.sizes(block_shape);
        let sums = kernel.output(block_sums);
        let ty = working_type(out.dtype);
        kernel.for_each(block_sums.elements(), move |thread| {
            let [row, block, column] = split(thread, sizes);
            sums.set(thread, sorted.add_within_block([row, column], block * BLOCK, 0.typed(ty)));
        })?;
    }

    let mut kernel = gpu.kernel("scatter_add");
    let sorted = Sorted::bind(&mut kernel, views, shape);
    let block_sums = kernel.optional(block_sums.as_ref(), Kernel::input);
    let sizes = kernel.sizes(shape);
    let [bound, blocks] = kernel.sizes([out.shape()[dim], block_shape[1]]);
    let out = kernel.output(out);
    kernel.for_each(source.elements(), move |thread| {
        let [row, own, column] = split(thread, sizes);
        let line = [row, column];
        let index = sorted.index(line, own);
        when(own.eq(0) | !sorted.index(line, own.max(1) - 1).eq(index), || {
            let target = (row * bound + index) * sorted.inner + column;
            let mut total = sorted.add_within_block(line, own, out.get(target));
            if let Some(sums) = block_sums {
                [_, total] = iterate(
                    [own / BLOCK + 1, total],
                    |[block, _]| sorted.has_index(line, block * BLOCK, index),
                    |[block, total]| [block + 1, total + sums.get((row * blocks + block) * sorted.inner + column)],
                );
            }
            out.set(target, total);
        });
    })
}
