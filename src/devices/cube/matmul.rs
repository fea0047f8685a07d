//! Matrix products. A library takes those that it can. Ours multiplies functions of coordinates, so one kernel serves
//! any view, a convolution's patches, and attention's blocks, with no copy.

use super::elementwise::Spacing;
use super::gpu::Gpu;
use super::kernel::{Code, Kernel};
use super::lang::{Value, split};
use super::reduce::{Combine, Reduction, Sink};
use super::storage::{LANES, working};
use super::view::View;
use super::{libraries, tiles};
use crate::Result;
use crate::ops::{Dims, Layout};

/// A product with no more rows, columns or terms than this has too little to reuse for tiles.
pub(super) const THIN: usize = 4;

/// One side of a product. Its elements are found by batch, by place in the result, and by place in the sum.
pub(super) struct Factor<F> {
    pub load: F,
    /// Neighbours in the sum are neighbours in memory.
    pub along_sum: bool,
    /// How many neighbours a load gives: along the sum if that is so, and otherwise along the result. It divides the
    /// size of that dimension.
    pub run: usize,
}

pub(super) trait Elements: Fn([Value; 3]) -> Vec<Value> + Code {}

impl<F: Fn([Value; 3]) -> Vec<Value> + Code> Elements for F {}

/// A factor that computes its elements one by one.
pub(super) fn computed(along_sum: bool, element: impl Fn([Value; 3]) -> Value + Code) -> Factor<impl Elements> {
    Factor { load: move |coordinates| vec![element(coordinates)], along_sum, run: 1 }
}

/// A view whose dimensions are shared out among a factor's three coordinates.
#[derive(Clone)]
pub(super) struct Matrices {
    /// With the dimensions of the batch first, and those of the sum last.
    pub view: View,
    /// Where the dimensions of the result start, and those of the sum.
    cuts: [usize; 2],
}

impl Matrices {
    pub(super) fn new(view: &View, batch: &[usize], outer: &[usize], sum: &[usize]) -> Self {
        let order: Dims = batch.iter().chain(outer).chain(sum).copied().collect();
        Self { view: view.permute(&order), cuts: [batch.len(), batch.len() + outer.len()] }
    }

    fn dims(&self) -> [Dims; 3] {
        let [outer, sum] = self.cuts;
        [0..outer, outer..sum, sum..self.view.shape().len()].map(Iterator::collect)
    }

    fn axes(&self) -> [Layout; 3] {
        let [batch, outer, sum] = self.dims().map(|dims| self.view.layout.permute(&dims));
        [batch, outer.rebased(), sum.rebased()]
    }

    pub(super) fn transposed(&self) -> Self {
        let [batch, outer, sum] = self.dims();
        Self::new(&self.view, &batch, &sum, &outer)
    }

    pub(super) fn sizes(&self) -> [usize; 3] {
        self.axes().map(|axis| axis.elements())
    }

    fn is_along_sum(&self) -> bool {
        self.axes()[2].coalesce().strides.last() == Some(&1)
    }

    pub(super) fn is_along_outer(&self) -> bool {
        self.transposed().is_along_sum()
    }

    /// Whether every run of [`LANES`] along its closest dimension is an aligned vector.
    fn has_vectors(&self) -> bool {
        let lying = if self.is_along_sum() { self.clone() } else { self.transposed() };
        lying.sizes()[2].is_multiple_of(LANES) && Spacing::of(&lying.view.layout) == Spacing::Vector
    }

    /// For a product of this shape.
    pub(super) fn bind(&self, kernel: &mut Kernel, shape: [usize; 4]) -> Factor<impl Elements + use<>> {
        let run = if is_tiled(shape, self.view.dtype.is_float()) && self.has_vectors() { LANES } else { 1 };
        let cells = kernel.cells(&self.view, run > 1, false);
        let axes = self.axes().map(|axis| kernel.axis(&axis));
        let position = move |[b, i, k]: [Value; 3]| axes[0].position(b) + axes[1].position(i) + axes[2].position(k);
        Factor { load: move |at| cells.load_run(position(at), run), along_sum: self.is_along_sum(), run }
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
    contract(gpu, &[left, right], &sink)
}

/// The inputs are rows, a weight and a bias.
pub(super) fn linear(gpu: &Gpu, inputs: &[View], sink: Sink) -> Result<()> {
    matmul(gpu, &inputs[0], &inputs[1].permute(&[1, 0]), sink.plus(Some(&inputs[2])))
}

pub(super) fn contract(gpu: &Gpu, factors: &[Matrices; 2], sink: &Sink) -> Result<()> {
    if libraries::multiply(gpu, factors, sink)? { Ok(()) } else { own_product(gpu, factors, sink) }
}

pub(super) fn own_product(gpu: &Gpu, [left, right]: &[Matrices; 2], sink: &Sink) -> Result<()> {
    let ([batch, m, k], [_, n, _], mut kernel) = (left.sizes(), right.sizes(), gpu.kernel("matmul"));
    let shape = [batch, m, n, k];
    let (left, right) = (left.bind(&mut kernel, shape), right.bind(&mut kernel, shape));
    multiply(kernel, shape, left, right, sink)
}

fn is_tiled([batch, m, n, k]: [usize; 4], is_float: bool) -> bool {
    is_float && batch > 0 && m.min(n).min(k) > THIN
}

/// The sink gets `[batch, m, n]` results, each a sum of `k` products.
pub(super) fn multiply(
    kernel: Kernel,
    shape @ [batch, m, n, k]: [usize; 4],
    left: Factor<impl Elements>,
    right: Factor<impl Elements>,
    sink: &Sink,
) -> Result<()> {
    if is_tiled(shape, sink.out.dtype.is_float()) {
        return tiles::multiply(kernel, shape, left, right, sink);
    }
    // Otherwise each result is a plain reduction.
    let mut kernel = kernel.depending_on("dot products");
    let (sizes, across) = (kernel.sizes([batch, m, n]), !if n >= m { right.along_sum } else { left.along_sum });
    let reduction = Reduction { combine: Combine::Sum, dtype: working(sink.out.dtype), len: k, across };
    reduction.run_sliced(kernel, sink, move |result, k| {
        let [b, i, j] = split(result, sizes);
        (left.load)([b, i, k])[0] * (right.load)([b, j, k])[0]
    })
}
