//! Matrix products, of operands that are functions of their coordinates.
//!
//! So one kernel serves any view, a convolution's patches, and attention's blocks, with no copy. It multiplies in
//! true `f32`.

use super::gpu::Gpu;
use super::kernel::{Code, GROUP, Kernel, MAX_TURNS};
use super::lang::{F32, Operand, Value, fold, given, shared, split, synchronize, when};
use super::reduce::{Combine, PLENTY, Reduction, Sink, gather_parts};
use super::storage::working;
use super::view::View;
use crate::ops::{Dims, Layout};
use crate::{DType, Result};

/// A group's threads form a square with this side.
const SIDE: usize = 16;
/// How much of the inner dimension a group holds at a time.
const DEPTH: usize = 8;
/// The inner dimension is not cut into parts shorter than this.
const SHORTEST_PART: usize = 256;

/// One side of a product. Its elements are found by batch, by place in the result, and by place in the sum.
pub(super) struct Factor<F> {
    pub element: F,
    /// Neighbours in the sum are neighbours in memory.
    pub along_sum: bool,
}

pub(super) trait Elements: Fn([Value; 3]) -> Value + Code {}

impl<F: Fn([Value; 3]) -> Value + Code> Elements for F {}

/// A view whose dimensions are shared out among a factor's three coordinates.
pub(super) struct Matrices {
    view: View,
    axes: [Layout; 3],
}

impl Matrices {
    pub(super) fn new(view: &View, batch: &[usize], outer: &[usize], sum: &[usize]) -> Self {
        let part = |dims| view.layout.permute(dims);
        Self { view: view.clone(), axes: [part(batch), part(outer).rebased(), part(sum).rebased()] }
    }

    pub(super) fn sizes(&self) -> [usize; 3] {
        self.axes.each_ref().map(Layout::elements)
    }

    pub(super) fn bind(&self, kernel: &mut Kernel) -> Factor<impl Elements + use<>> {
        let (cells, axes) =
            (kernel.cells(&self.view, false, false), self.axes.each_ref().map(|axis| kernel.axis(axis)));
        Factor {
            element: move |[b, i, k]: [Value; 3]| {
                cells.load(axes[0].position(b) + axes[1].position(i) + axes[2].position(k))
            },
            along_sum: self.axes[2].coalesce().strides.last() == Some(&1),
        }
    }
}

pub(super) fn matmul(gpu: &Gpu, a: &View, b: &View, sink: Sink) -> Result<()> {
    let shape = sink.out.shape();
    let rows = shape.len() - 2;
    let columns = shape.len() - 1;
    let batch: Dims = (0..rows).collect();
    let depth = a.rows()[1];
    let left = Matrices::new(&a.expand(shape.with(columns, depth)), &batch, &[rows], &[columns]);
    let right = Matrices::new(&b.expand(shape.with(rows, depth)), &batch, &[columns], &[rows]);
    contract(gpu, &left, &right, &sink)
}

/// The inputs are rows, a weight and a bias.
pub(super) fn linear(gpu: &Gpu, inputs: &[View], sink: Sink) -> Result<()> {
    matmul(gpu, &inputs[0], &inputs[1].permute(&[1, 0]), sink.plus(Some(&inputs[2])))
}

pub(super) fn contract(gpu: &Gpu, left: &Matrices, right: &Matrices, sink: &Sink) -> Result<()> {
    let ([batch, m, k], [_, n, _], mut kernel) = (left.sizes(), right.sizes(), gpu.kernel("matmul"));
    let (left, right) = (left.bind(&mut kernel), right.bind(&mut kernel));
    multiply(kernel, [batch, m, n, k], left, right, sink)
}

/// The sink gets `[batch, m, n]` results, each a sum of `k` products.
pub(super) fn multiply(
    kernel: Kernel,
    shape @ [batch, m, n, k]: [usize; 4],
    left: Factor<impl Elements>,
    right: Factor<impl Elements>,
    sink: &Sink,
) -> Result<()> {
    if sink.out.dtype.is_float() && m.min(n) > 4 && k > 4 && batch > 0 {
        return tiled(kernel, shape, left, right, sink);
    }
    // Thin matrices have nothing to reuse, so each result is a plain reduction.
    let mut kernel = kernel.depending_on("dot products");
    let (sizes, across) = (kernel.sizes([batch, m, n]), !if n >= m { right.along_sum } else { left.along_sum });
    let reduction = Reduction { combine: Combine::Sum, dtype: working(sink.out.dtype), len: k, across };
    reduction.run(kernel, sink, move |result, k| {
        let [b, i, j] = split(result, sizes);
        (left.element)([b, i, k]) * (right.element)([b, j, k])
    })
}

/// Each group makes a tile of the result, and each thread up to 8 by 8 of its elements, in registers. If that leaves
/// most of a GPU idle, the sum is cut into parts too.
fn tiled(
    kernel: Kernel,
    [batch, m, n, k]: [usize; 4],
    left: Factor<impl Elements>,
    right: Factor<impl Elements>,
    sink: &Sink,
) -> Result<()> {
    let (gpu, results) = (kernel.gpu, batch * m * n);
    let most = if results >= 16 * PLENTY { 8 } else { 4 };
    let reach = [m, n].map(|size| size.div_ceil(SIDE).next_power_of_two().min(most));
    let tiles = [batch, m.div_ceil(SIDE * reach[0]), n.div_ceil(SIDE * reach[1])];
    let wanted = (PLENTY / GROUP / tiles.iter().product::<usize>()).max(1);
    let span = k.div_ceil(wanted).next_multiple_of(DEPTH).clamp(SHORTEST_PART, MAX_TURNS * DEPTH / 2);
    let parts = k.div_ceil(span);
    let partials = (parts > 1).then(|| gpu.scratch(DType::F32, &[parts, results])).transpose()?;

    let mut kernel = kernel.depending_on((reach, left.along_sum, right.along_sum));
    let store = partials.as_ref().map_or_else(|| sink.clone(), Sink::new).bind(&mut kernel);
    let group_flops = (2 * GROUP * reach[0] * reach[1] * span.min(k)) as u64;
    let grid = kernel.sizes([parts, tiles[0], tiles[1], tiles[2]]);
    let [m, n, k, span] = kernel.sizes([m, n, k, span]);
    kernel.in_slices(parts * tiles.iter().product::<usize>(), group_flops, move |group, thread| {
        let ([part, b, down, along], [y, x]) = (split(group, grid), [thread / SIDE, thread % SIDE]);
        let (above, beside) = (Panel::new(down, reach[0], m), Panel::new(along, reach[1], n));
        let end = (part * span + span).min(k);
        let totals = fold((part * span, end, DEPTH), vec![0.typed(F32); reach[0] * reach[1]], |start, mut totals| {
            above.fill(&left, thread, b, start, end);
            beside.fill(&right, thread, b, start, end);
            synchronize();
            for level in 0..DEPTH {
                let (column, row) = (above.read(level, y), beside.read(level, x));
                for (number, total) in totals.iter_mut().enumerate() {
                    *total = column[number / reach[1]].mul_add(row[number % reach[1]], *total);
                }
            }
            synchronize();
            totals
        });
        for (number, total) in totals.into_iter().enumerate() {
            let (i, j) = (above.first + y + number / reach[1] * SIDE, beside.first + x + number % reach[1] * SIDE);
            when(i.lt(m) & j.lt(n), || store(((part * grid[1] + b) * m + i) * n + j, total));
        }
    })?;
    partials.map_or(Ok(()), |partials| gather_parts(gpu, Combine::Sum, &partials, sink))
}

/// The piece of one factor that a group holds in shared memory.
struct Panel {
    values: Value,
    reach: usize,
    /// The first row or column of the result that it serves, and how many the result has.
    first: Value,
    size: Value,
}

impl Panel {
    fn new(tile: Value, reach: usize, size: Value) -> Self {
        Self { values: shared(F32, DEPTH * Self::pitch(reach)), reach, first: tile * (SIDE * reach), size }
    }

    /// Padded, so that threads which write down a column use different banks.
    fn pitch(reach: usize) -> usize {
        SIDE * reach + 4
    }

    fn fill(&self, factor: &Factor<impl Elements>, thread: Value, batch: Value, start: Value, end: Value) {
        let width = SIDE * self.reach;
        for done in (0..width * DEPTH).step_by(GROUP) {
            let cell = thread + done;
            let (level, place) =
                if factor.along_sum { (cell % DEPTH, cell / DEPTH) } else { (cell / width, cell % width) };
            when(cell.lt(width * DEPTH), || {
                let (i, k) = (self.first + place, start + level);
                let value = given(i.lt(self.size) & k.lt(end), 0.typed(F32), || (factor.element)([batch, i, k]));
                self.values.put(level * Self::pitch(self.reach) + place, value);
            });
        }
    }

    fn read(&self, level: usize, own: Value) -> Vec<Value> {
        (0..self.reach).map(|step| self.values.at(own + (level * Self::pitch(self.reach) + step * SIDE))).collect()
    }
}
