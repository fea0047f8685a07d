//! Decoding quantized rows, and multiplying by them.

use super::elementwise::{binary, copy, map};
use super::generate::fill;
use super::gpu::Gpu;
use super::kernel::{Code, Kernel};
use super::lang::{F32, U32, Value, split};
use super::matmul::matmul;
use super::reduce::Sink;
use super::row_threads::team_size;
use super::view::View;
use crate::ops::{BinaryOp, PackedProduct};
use crate::quant::formula::{self, Word};
use crate::{DType, Result, Scheme};

/// Up to this many rows of input each decode the weights for themselves.
const FEW_ROWS: usize = 4;
/// For more, about this many weights are decoded at a time, and shared.
const SLAB: usize = 1 << 21;

impl Word for Value {
    type Float = Self;

    fn to_float(self) -> Self {
        self.cast(F32)
    }

    fn as_float_bits(self) -> Self {
        self.bits_as(F32)
    }
}

/// Binds packed rows, as a function of row and column. The kernel must depend on the scheme.
fn elements(
    kernel: &mut Kernel,
    scheme: Scheme,
    width: usize,
    rows: &View,
) -> impl Fn(Value, Value) -> Value + Code + use<> {
    let (bytes, code_bytes) = (kernel.grid::<2>(rows), kernel.size(formula::code_bytes(scheme, width)));
    move |row, column| formula::element(scheme, column, code_bytes, |at| bytes.get([row, at]).cast(U32))
}

pub(super) fn dequantize(gpu: &Gpu, scheme: Scheme, rows: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("dequantize").depending_on(scheme);
    let element = elements(&mut kernel, scheme, out.shape()[1], rows);
    let (sizes, last) = (kernel.sizes(out.rows()), kernel.size(out.elements() - 1));
    map(kernel, [], [out], move |index, []| {
        let [row, column] = split(index.min(last), sizes);
        [element(row, column)]
    })
}

pub(super) fn product(gpu: &Gpu, settings: PackedProduct, x: &View, rows: &View, out: &View) -> Result<()> {
    let (PackedProduct { scheme, width, along_rows }, [m, k], count) = (settings, x.rows(), rows.shape()[0]);
    if k == 0 {
        return fill(gpu, 0, out);
    }
    if m <= FEW_ROWS && along_rows && k <= SLAB {
        let mut kernel = gpu.kernel("packed_product").depending_on(scheme);
        let element = elements(&mut kernel, scheme, width, rows);
        let (sizes, end, x, out) = (kernel.sizes([m, count]), kernel.size(k), kernel.grid::<2>(x), kernel.output(out));
        return kernel.in_teams(m * count, team_size(m * count, k), move |number, team| {
            let [input, row] = split(number, sizes);
            let total = team.sum(end, |column| x.get([input, column]) * element(row, column));
            team.once(|| out.set(number, total));
        });
    }
    let height = (SLAB / width).max(1);
    for (first, len) in (0..count).step_by(height).map(|first| (first, height.min(count - first))) {
        let slab = gpu.scratch(DType::F32, &[len, width])?;
        dequantize(gpu, scheme, &rows.narrow(0, first, len), &slab)?;
        let (x, slab) = if along_rows { (x.clone(), slab.permute(&[1, 0])) } else { (x.narrow(1, first, len), slab) };
        let part = gpu.scratch(DType::F32, &[m, slab.shape()[1]])?;
        matmul(gpu, &x, &slab, Sink::new(&part))?;
        match first {
            _ if along_rows => copy(gpu, &part, &out.narrow(1, first, len))?,
            0 => copy(gpu, &part, out)?,
            _ => binary(gpu, BinaryOp::Add, [out, &part], out)?,
        }
    }
    Ok(())
}
