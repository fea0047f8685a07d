//! Restates a [`Gemm`] in cuBLASLt's terms, `D = op(A) op(B)` over column-major matrices, or says why it cannot be.
//!
//! A row-major matrix is the column-major matrix of its transpose. So a row-major output is computed as its
//! transpose, the product of the operands' transposes in the other order. Its columns are then the rows of `D`, which
//! is the only way that a bias can run.

use std::ffi::c_int;

use super::api::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use super::{Gemm, Matrices};
use crate::DType;

/// The most that any algorithm asks of an address, in bytes.
const FULL_ALIGNMENT: u64 = 256;
/// No preference covers the bias, and on some GPUs the chosen kernel faults unless the bias has this alignment.
const BIAS_ALIGNMENT: u32 = 16;
/// The limit on a grid's third axis. Many of the library's kernels have it, and some versions do not check it.
const MAX_BATCH: usize = 65_535;

/// All that the descriptors and the choice of an algorithm depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub batch: i32,
    pub a: Operand,
    pub b: Operand,
    /// It is also `C`, and is never transposed.
    pub d: Operand,
    pub bias_alignment: Option<u32>,
    pub tf32: bool,
    pub fastest: bool,
}

/// A batch of column-major matrices, as they lie in memory. Sizes and strides are in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub data_type: c_int,
    pub rows: u64,
    pub columns: u64,
    /// The stride between columns.
    pub leading: i64,
    pub batch_stride: i64,
    /// The product takes the transpose of what lies there.
    pub transposed: bool,
    /// Of the start of every column, in bytes.
    pub alignment: u32,
}

/// The problem, and the addresses of its `A`, `B` and `D`.
pub(super) fn restate(gemm: &Gemm) -> Result<(Problem, [u64; 3]), String> {
    let Gemm { batch, rows, columns, depth, dtype, output_dtype, .. } = *gemm;
    if output_dtype != dtype && output_dtype != DType::F32 {
        return Err(format!("cuBLASLt has no product of {dtype} that gives {output_dtype}"));
    }
    if !(1..=MAX_BATCH).contains(&batch) {
        return Err(format!("cuBLASLt takes from 1 to {MAX_BATCH} matrices at once, not {batch}"));
    }
    let left = View { matrices: gemm.left, sizes: [batch, rows, depth], dtype };
    let right = View { matrices: gemm.right, sizes: [batch, depth, columns], dtype };
    let output = View { matrices: gemm.output, sizes: [batch, rows, columns], dtype: output_dtype };
    let is_row_major = output.transpose().leading().is_some();
    let views = match is_row_major {
        true => [right.transpose(), left.transpose(), output.transpose()],
        false => [left, right, output],
    };
    let [a, b, d] = [views[0].operand()?, views[1].operand()?, views[2].operand()?];
    if batch > 1 && may_overlap(&d, batch as u64) {
        return Err("the matrices of the output may overlap".into());
    }

    let bias_alignment = gemm.bias.map(alignment);
    if bias_alignment.is_some() && !is_row_major {
        return Err("cuBLASLt adds a bias only to a row-major output".into());
    }
    if bias_alignment.is_some_and(|bytes| bytes < BIAS_ALIGNMENT) {
        return Err(format!("cuBLASLt needs a bias that is aligned to {BIAS_ALIGNMENT} bytes"));
    }
    let tf32 = gemm.tf32 && dtype == DType::F32;
    let problem = Problem { batch: batch as i32, a, b, d, bias_alignment, tf32, fastest: gemm.fastest };
    Ok((problem, views.map(|view| view.matrices.address)))
}

#[derive(Clone, Copy)]
struct View {
    matrices: Matrices,
    /// Batch, rows and columns.
    sizes: [usize; 3],
    dtype: DType,
}

impl View {
    fn transpose(mut self) -> Self {
        self.sizes.swap(1, 2);
        self.matrices.strides.swap(1, 2);
        self
    }

    /// The stride between columns, if the matrices are column-major.
    fn leading(&self) -> Option<usize> {
        let [_, rows, columns] = self.sizes;
        let [_, row_stride, column_stride] = self.matrices.strides;
        let leading = if columns == 1 { rows } else { column_stride };
        ((rows == 1 || row_stride == 1) && leading >= rows).then_some(leading)
    }

    fn operand(self) -> Result<Operand, String> {
        let data_type = match self.dtype {
            DType::F32 => CUDA_R_32F,
            DType::F16 => CUDA_R_16F,
            DType::BF16 => CUDA_R_16BF,
            other => return Err(format!("cuBLASLt is not used for products of {other}")),
        };
        let transposed = self.leading().is_none();
        let stored = if transposed { self.transpose() } else { self };
        let [batch, rows, columns] = stored.sizes;
        let leading = stored.leading().ok_or("a matrix is neither row-major nor column-major")?;
        if let Some(size) = [rows, columns, leading].into_iter().find(|size| !(1..=i32::MAX as usize).contains(size)) {
            return Err(format!("cuBLASLt takes sizes and strides from 1 to {}, not {size}", i32::MAX));
        }
        let batch_stride = if batch == 1 { 0 } else { self.matrices.strides[0] };
        let steps = (leading | batch_stride).wrapping_mul(self.dtype.size());
        Ok(Operand {
            data_type,
            rows: rows as u64,
            columns: columns as u64,
            leading: leading as i64,
            batch_stride: batch_stride.try_into().map_err(|_| "a batch's stride is past 63 bits")?,
            transposed,
            alignment: alignment(self.matrices.address | steps as u64),
        })
    }
}

/// Matrices are known to be apart if each follows the last, or if all fit between two columns, as attention's heads do.
fn may_overlap(operand: &Operand, batch: u64) -> bool {
    let leading = operand.leading as u64;
    let stride = operand.batch_stride as u64;
    let follow = stride >= (operand.columns - 1) * leading + operand.rows;
    !(follow || (stride >= operand.rows && stride <= (leading - operand.rows) / (batch - 1)))
}

fn alignment(address: u64) -> u32 {
    1 << (address | FULL_ALIGNMENT).trailing_zeros()
}
