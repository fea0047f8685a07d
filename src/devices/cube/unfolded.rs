//! Convolution for a library that only multiplies: the patches are written out, some samples at a time.

use super::conv::{Pass, by_group, fold_windows, unfold};
use super::elementwise::copy;
use super::gpu::Gpu;
use super::kernel::MAX_TURNS;
use super::matmul::{Matrices, THIN, contract};
use super::reduce::Sink;
use super::view::View;
use crate::ops::Conv;
use crate::{DType, Result};

/// As [`conv::run`](super::conv::run), for operands that are not empty. Returns false, having done nothing, unless the
/// library is worth the patches.
pub(super) fn run(gpu: &Gpu, conv: &Conv, pass: Pass, operands: [&View; 3], bias: Option<&View>) -> Result<bool> {
    let [image, weight, out] = operands;
    let [samples, channels, _, _] = image.shape().array();
    let [_, filters, rows, columns] = out.shape().array();
    let (taps, places) = (conv.window.kernel[0] * conv.window.kernel[1], rows * columns);
    let at_once = (gpu.scratch_limit() / (channels * taps).saturating_mul(places)).min(samples);
    // Depthwise filters use each patch only a few times.
    let is_worth_it = filters / conv.groups > THIN && at_once > 0 && taps <= MAX_TURNS;
    if !is_worth_it || gpu.product_libraries(image.dtype)?.is_none() {
        return Ok(false);
    }
    let sums_in_parts = pass == Pass::BackwardWeight && at_once < samples && weight.dtype != DType::F32;
    let total = if sums_in_parts { gpu.scratch(DType::F32, &weight.shape())? } else { weight.clone() };
    let filters = Matrices::new(&weight.cut(0, conv.groups), &[0], &[1], &[2, 3, 4]);

    for first in (0..samples).step_by(at_once) {
        let count = at_once.min(samples - first);
        let (image, whole_out) = (image.narrow(0, first, count), out.narrow(0, first, count));
        let out = by_group(conv, &whole_out);
        let by_filter = Matrices::new(&out, &[0], &[1], &[2, 3, 4]);
        // A row for each channel and tap, and a column for each sample and place. Gradients are yet to be added up.
        let dtype = if pass == Pass::BackwardInput { DType::F32 } else { image.dtype };
        let patches = gpu.scratch(dtype, &[channels, taps, count, places])?;
        let by_sample = patches.permute(&[2, 0, 1, 3]);
        let by_tap = Matrices::new(&patches.cut(0, conv.groups), &[0], &[1, 2], &[3, 4]);
        match pass {
            Pass::Forward => {
                unfold(gpu, &conv.window, &image, &by_sample)?;
                let bias = bias.map(|bias| by_group(conv, &bias.spread(1, whole_out.shape())));
                contract(gpu, &[filters.clone(), by_tap.transposed()], &Sink::new(&out).plus(bias.as_ref()))?;
            }
            Pass::BackwardWeight => {
                unfold(gpu, &conv.window, &image, &by_sample)?;
                contract(gpu, &[by_filter, by_tap], &Sink::new(&total).plus((first > 0).then_some(&total)))?;
            }
            Pass::BackwardInput => {
                contract(gpu, &[filters.transposed(), by_filter.transposed()], &Sink::new(&patches))?;
                fold_windows(gpu, &conv.window, &by_sample, &image)?;
            }
        }
    }
    if sums_in_parts {
        copy(gpu, &total, weight)?;
    }
    Ok(true)
}
