//! What a driver's libraries may do in place of our kernels, and how products are put in the form that they take.

use super::conv::Pass;
use super::elementwise::{copy, packed};
use super::gpu::Gpu;
use super::matmul::{Matrices, THIN, own_product};
use super::reduce::Sink;
use super::view::View;
use crate::devices::interrupt;
use crate::ops::{AttentionOp, Conv, Dims};
use crate::{DType, Result};

/// About the most arithmetic in one call, for `f32` and for the half types: a millisecond or two on a large GPU. Urgent
/// work can come between calls.
const CALL_FLOPS: [usize; 2] = [1 << 36, 1 << 39];
/// A matrix is cut at multiples of this many rows or columns.
const CUT: usize = 1024;
/// The most matrices in one call.
const MAX_BATCH: usize = 65_535;
/// In bytes.
const BIAS_ALIGNMENT: usize = 16;

/// A product whose views are `[batch, rows, columns]`. The rows or the columns of each lie side by side.
pub(super) struct Product {
    pub left: View,
    pub right: View,
    pub out: View,
    pub addend: Addend,
}

#[derive(Clone)]
pub(super) enum Addend {
    None,
    /// A dense vector in the output's dtype, with an element for each column.
    Bias(View),
    /// What the output holds.
    Output,
}

/// Each method that does work returns whether it has. If not, it has changed nothing. The same operands always get the
/// same answer.
pub(super) trait Libraries {
    /// Whether products of this float dtype go to a library.
    fn multiplies(&self, gpu: &Gpu, dtype: DType) -> Result<bool>;

    /// Has `run` compute a product: as it is, or in copies that lie as the library's fastest kernels need.
    fn with_alignment(&self, gpu: &Gpu, product: &Product, run: &dyn Fn(&Product) -> Result<()>) -> Result<()>;

    fn multiply(&self, product: &Product) -> Result<bool>;

    /// The operands are the image, the weight and the output, of which `pass` writes one.
    fn convolve(&self, gpu: &Gpu, conv: &Conv, pass: Pass, operands: [&View; 3]) -> Result<bool>;

    /// Runs an [`Op::Attention`](crate::ops::Op::Attention).
    fn attend(&self, gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<bool>;

    /// Runs an [`Op::AttentionBackward`](crate::ops::Op::AttentionBackward).
    fn attend_backward(&self, gpu: &Gpu, settings: &AttentionOp, inputs: &[View], outputs: &[View]) -> Result<bool>;
}

impl Gpu {
    /// The libraries, if products of this dtype go to them.
    pub(super) fn product_libraries(&self, dtype: DType) -> Result<Option<&dyn Libraries>> {
        match self.driver.libraries() {
            Some(libraries) if dtype.is_float() && libraries.multiplies(self, dtype)? => Ok(Some(libraries)),
            _ => Ok(None),
        }
    }
}

impl Product {
    /// Where our own kernel would put the results.
    pub(super) fn sink(&self) -> Sink {
        Sink::new(&self.out).plus(match &self.addend {
            Addend::None => None,
            Addend::Bias(bias) => Some(bias),
            Addend::Output => Some(&self.out),
        })
    }

    pub(super) fn factors(&self) -> [Matrices; 2] {
        [Matrices::new(&self.left, &[0], &[1], &[2]), Matrices::new(&self.right, &[0], &[2], &[1])]
    }

    pub(super) fn flops(&self) -> usize {
        self.out.elements().saturating_mul(2 * self.left.shape()[2])
    }

    /// The part that gives some of the output's batches, rows or columns.
    fn narrow(&self, dim: usize, start: usize, len: usize) -> Self {
        let part = |x: &View, has_it: bool| if has_it { x.narrow(dim, start, len) } else { x.clone() };
        let addend = match &self.addend {
            Addend::Bias(bias) if dim == 2 => Addend::Bias(bias.narrow(0, start, len)),
            other => other.clone(),
        };
        Self {
            left: part(&self.left, dim != 2),
            right: part(&self.right, dim != 1),
            out: part(&self.out, true),
            addend,
        }
    }

    /// Cuts the work by its shape alone, because a library's bits depend on the shape of each call.
    fn run(&self, gpu: &Gpu, libraries: &dyn Libraries) -> Result<()> {
        let shape @ [batch, rows, columns] = self.out.shape().array();
        let flops = self.flops();
        let pieces =
            flops.div_ceil(CALL_FLOPS[usize::from(self.left.dtype != DType::F32)]).max(batch.div_ceil(MAX_BATCH));
        let (dim, step) = if batch > 1 { (0, 1) } else { (if rows >= columns { 1 } else { 2 }, CUT) };
        let len = shape[dim].div_ceil(pieces).next_multiple_of(step);
        if len < shape[dim] {
            return (0..shape[dim])
                .step_by(len)
                .try_for_each(|start| self.narrow(dim, start, len.min(shape[dim] - start)).run(gpu, libraries));
        }
        if !libraries.multiply(self)? {
            return own_product(gpu, &self.factors(), &self.sink());
        }
        interrupt::with(|interrupter| interrupter.launched(flops as u64));
        interrupt::give_way()
    }
}

/// Gives a product to a library, if there is one for it. Returns whether it has. The sink has no epilogue.
pub(super) fn multiply(gpu: &Gpu, [left, right]: &[Matrices; 2], sink: &Sink) -> Result<bool> {
    let ([batch, m, k], [_, n, _], dtype) = (left.sizes(), right.sizes(), left.view.dtype);
    let is_plain = right.view.dtype == dtype && [dtype, DType::F32].contains(&sink.out.dtype);
    if !is_plain || batch * m * n == 0 || k == 0 {
        return Ok(false);
    }
    let Some(libraries) = gpu.product_libraries(dtype)? else { return Ok(false) };
    // A thin product reads each element about once, so a copy would cost more than it does.
    if m.min(n) <= THIN && [left, right].iter().any(|factor| strided(&factor.view, factor.sizes()).is_none()) {
        return Ok(false);
    }
    let product = prepare(gpu, [left, right], sink)?;
    libraries.with_alignment(gpu, &product, &|product| product.run(gpu, libraries))?;
    if !product.out.shares_buffer(&sink.out) {
        copy(gpu, &product.out, &sink.out)?;
    }
    Ok(true)
}

/// Copies whichever operands a library cannot take where they lie.
fn prepare(gpu: &Gpu, [left, right]: [&Matrices; 2], sink: &Sink) -> Result<Product> {
    let shape = [left.sizes()[0], left.sizes()[1], right.sizes()[1]];
    let out = strided(&sink.out, shape).map_or_else(|| gpu.scratch(sink.out.dtype, &shape), Ok)?;
    let addend = match &sink.addend {
        None => Addend::None,
        Some(addend) if addend.shares_buffer(&out) => Addend::Output,
        Some(addend) => match as_bias(addend, &out) {
            Some(bias) => Addend::Bias(bias),
            None => copy(gpu, addend, &out).map(|()| Addend::Output)?,
        },
    };
    Ok(Product { left: operand(gpu, left)?, right: operand(gpu, right)?.permute(&[0, 2, 1]), out, addend })
}

/// A view in this shape, if it has strides there, and its rows or its columns lie side by side without overlapping.
fn strided(view: &View, shape: [usize; 3]) -> Option<View> {
    let layout = view.layout.reshape(Dims::of(&shape))?;
    let runs_along = |dim: usize, other: usize| {
        (shape[dim] == 1 || layout.strides[dim] == 1) && (shape[other] == 1 || layout.strides[other] >= shape[dim])
    };
    (runs_along(2, 1) || runs_along(1, 2)).then(|| view.with(layout))
}

/// A factor as `[batch, outer, sum]`. A copy keeps the dimension along which its elements lie side by side.
fn operand(gpu: &Gpu, factor: &Matrices) -> Result<View> {
    let sizes @ [batch, outer, sum] = factor.sizes();
    if let Some(view) = strided(&factor.view, sizes) {
        return Ok(view);
    }
    let dense = |view: &View, shape| Ok(strided(&packed(gpu, view)?, shape).expect("a dense view takes any shape"));
    match factor.is_along_outer() {
        true => dense(&factor.transposed().view, [batch, sum, outer]).map(|view| view.permute(&[0, 2, 1])),
        false => dense(&factor.view, sizes),
    }
}

/// The vector that an addend repeats in every row of `out`, if a library can take it as a bias.
fn as_bias(addend: &View, out: &View) -> Option<View> {
    let layout = addend.layout.reshape(out.shape())?;
    let bias = layout.permute(&[2]);
    let is_repeated = layout.without_repeats().shape[..2] == [1, 1];
    let fits = addend.dtype == out.dtype && bias.is_contiguous() && out.layout.permute(&[2]).is_contiguous();
    let is_aligned = (bias.offset * addend.dtype.size()).is_multiple_of(BIAS_ALIGNMENT);
    (is_repeated && fits && is_aligned).then(|| addend.with(bias))
}
