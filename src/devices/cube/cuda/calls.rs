//! Products and convolutions on views, as calls of cuBLASLt and cuDNN.

use super::super::conv::Pass;
use super::super::elementwise::packed;
use super::super::gpu::Gpu;
use super::super::libraries::{Addend, Product};
use super::super::view::View;
use super::span;
use crate::Result;
use crate::devices::GpuSettings;
use crate::devices::cuda::{self, Convolution, CublasLt, Cudnn, Gemm, Matrices, Operand, Outcome};
use crate::ops::{Conv, Layout};

pub(super) fn is_queued(outcome: Outcome) -> bool {
    if let Outcome::Declined(reason) = &outcome {
        tracing::debug!(reason, "a library has declined an operation");
    }
    outcome == Outcome::Queued
}

/// Where a view's first element is.
pub(super) fn address(view: &View) -> u64 {
    span(&view.with(view.layout.leading(0))).address()
}

pub(super) fn operand(view: &View) -> Operand {
    Operand { address: address(view), sizes: view.shape().array(), strides: view.layout.strides.array() }
}

pub(super) fn multiply(library: &CublasLt, settings: GpuSettings, product: &Product) -> Result<Outcome> {
    let Product { left, right, out, addend } = product;
    let matrices = |view: &View| Matrices { address: address(view), strides: view.layout.strides.array() };
    let [batch, rows, columns] = out.shape().array();
    let gemm = Gemm {
        batch,
        rows,
        columns,
        depth: left.shape()[2],
        dtype: left.dtype,
        output_dtype: out.dtype,
        left: matrices(left),
        right: matrices(right),
        output: matrices(out),
        bias: if let Addend::Bias(bias) = addend { Some(address(bias)) } else { None },
        alpha: 1.0,
        accumulate: matches!(addend, Addend::Output),
        tf32: settings.tf32,
        fastest: !settings.deterministic,
    };
    // SAFETY: views lie within their buffers, and an operation's output overlaps none of its factors.
    unsafe { library.multiply(&gemm) }
}

pub(super) fn convolve(
    gpu: &Gpu,
    cudnn: &Cudnn,
    settings: GpuSettings,
    conv: &Conv,
    pass: Pass,
    operands: [&View; 3],
) -> Result<Outcome> {
    // The one that is written is dense already.
    let dense = |x: &View| {
        if x.layout.is_contiguous() {
            Ok(x.with(Layout { offset: x.layout.offset, ..Layout::dense(x.shape()) }))
        } else {
            packed(gpu, x)
        }
    };
    let [image, weight, output] = [dense(operands[0])?, dense(operands[1])?, dense(operands[2])?];
    let convolution = Convolution {
        pass: match pass {
            Pass::Forward => cuda::Pass::Forward,
            Pass::BackwardInput => cuda::Pass::BackwardInput,
            Pass::BackwardWeight => cuda::Pass::BackwardWeight,
        },
        dtype: image.dtype,
        image: operand(&image),
        weight: operand(&weight),
        output: operand(&output),
        stride: conv.window.stride,
        padding: conv.window.padding,
        dilation: conv.window.dilation,
        tf32: settings.tf32,
        fastest: !settings.deterministic,
    };
    // SAFETY: as above.
    unsafe { cudnn.convolve(&convolution) }
}
