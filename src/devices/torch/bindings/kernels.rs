//! Gradients whose kernels take a mask of outputs, kernels on lists of tensors, and ranges. No list may be empty.

use std::ptr::null;

use tch::Tensor;

use super::{Handle, Outcome, Place, Thrown, checked, results};
use crate::devices::torch::convert::longs;
use crate::ops::{AdamWStep, Conv, SgdStep};

unsafe extern "C" {
    fn consort_conv_backward(
        result: &[Place; 1],
        x: &[Handle; 3],
        window: &[i64; 6],
        groups: i64,
        of_weight: bool,
    ) -> Thrown;
    fn consort_norm_backward(grads: &[Place; 2], x: &[Handle; 5], centered: bool) -> Thrown;
    fn consort_batch_norm_backward(grads: &[Place; 3], x: &[Handle; 5], eps: f64) -> Thrown;
    fn consort_count_up(vector: Place) -> Thrown;
    fn consort_copy_all(rows: *const Handle, count: usize) -> Thrown;
    fn consort_scale_all(results: *const Place, tensors: *const Handle, count: usize, factor: Handle) -> Thrown;
    fn consort_norms(result: &[Place; 1], tensors: *const Handle, count: usize) -> Thrown;
    fn consort_adamw(rows: *const Handle, count: usize, step: Handle, numbers: &[f64; 5], skip: Handle) -> Thrown;
    fn consort_sgd(rows: *const Handle, count: usize, numbers: &[f64; 3], nesterov: bool, skip: Handle) -> Thrown;
}

fn handles(tensors: &[Tensor]) -> Vec<Handle> {
    tensors.iter().map(Tensor::as_ptr).collect()
}

/// From the gradient, the image and the weight: the gradient of the weight or of the image. Of that one, only the shape
/// is read.
pub(crate) fn conv_backward(conv: &Conv, x: [&Tensor; 3], of_weight: bool) -> Outcome {
    let window = longs(&[conv.window.stride, conv.window.padding, conv.window.dilation].concat());
    let window = std::array::from_fn(|i| window[i]);
    let x = x.map(Tensor::as_ptr);
    // SAFETY: the tensors are alive for the call.
    let [grad] =
        unsafe { results(|result| consort_conv_backward(result, &x, &window, conv.groups as i64, of_weight))? };
    Ok(grad)
}

/// From the gradient, rows, weight, means and scales, all dense: the gradients of rows and weight.
pub(crate) fn norm_backward(centered: bool, x: [&Tensor; 5]) -> Outcome<[Tensor; 2]> {
    // SAFETY: the tensors are alive for the call.
    unsafe { results(|grads| consort_norm_backward(grads, &x.map(Tensor::as_ptr), centered)) }
}

/// From the gradient, input, weight, means and scales: the gradients of input, weight and bias.
pub(crate) fn batch_norm_backward(eps: f32, x: [&Tensor; 5]) -> Outcome<[Tensor; 3]> {
    // SAFETY: the tensors are alive for the call.
    unsafe { results(|grads| consort_batch_norm_backward(grads, &x.map(Tensor::as_ptr), eps.into())) }
}

/// Gives each element of a vector its index. tch's `arange` panics if there is no memory.
pub(crate) fn count_up(mut vector: Tensor) -> Outcome {
    // SAFETY: the tensor is alive for the call.
    unsafe { checked(consort_count_up(vector.as_mut_ptr())) }.map(|()| vector)
}

/// Copies each pair's second tensor to its first.
pub(crate) fn copy_all(pairs: &[&[Tensor; 2]]) -> Outcome<()> {
    let rows: Vec<Handle> = pairs.iter().copied().flatten().map(Tensor::as_ptr).collect();
    // SAFETY: it reads two handles for each pair, and their tensors are alive for the call.
    unsafe { checked(consort_copy_all(rows.as_ptr(), pairs.len())) }
}

/// New tensors. `factor` has rank 0.
pub(crate) fn scale_all(tensors: &[Tensor], factor: &Tensor) -> Outcome<Vec<Tensor>> {
    let mut scaled: Vec<Tensor> = tensors.iter().map(|_| Tensor::new()).collect();
    let places: Vec<Place> = scaled.iter_mut().map(Tensor::as_mut_ptr).collect();
    // SAFETY: both lists have the length that is given, and all the tensors are alive for the call.
    unsafe { checked(consort_scale_all(places.as_ptr(), handles(tensors).as_ptr(), tensors.len(), factor.as_ptr()))? };
    Ok(scaled)
}

/// A vector of each tensor's Euclidean norm, which is summed in `f64`.
pub(crate) fn norms(tensors: &[Tensor]) -> Outcome {
    // SAFETY: the list has the length that is given, and its tensors are alive for the call.
    let [norms] = unsafe { results(|result| consort_norms(result, handles(tensors).as_ptr(), tensors.len()))? };
    Ok(norms)
}

/// Updates rows of a gradient, a weight and two moments, in place, unless `skip` holds 1. `endless` holds a very large
/// number.
pub(crate) fn adamw(step: AdamWStep, rows: &[Tensor], endless: &Tensor, skip: Option<&Tensor>) -> Outcome<()> {
    // After endless steps libtorch corrects no bias, so our corrections go into the rate and epsilon.
    let [rate, eps] = [step.step_size, step.eps].map(|number| f64::from(number) / f64::from(step.correction));
    let decay = if rate == 0.0 { 0.0 } else { (1.0 - f64::from(step.shrink)) / rate };
    let [first, second] = step.blend.map(|blend| 1.0 - f64::from(blend));
    let numbers = [rate, first, second, decay, eps];
    let skip = skip.map_or(null(), Tensor::as_ptr);
    // SAFETY: it reads four handles for each row, and all the tensors are alive for the call.
    unsafe { checked(consort_adamw(handles(rows).as_ptr(), rows.len() / 4, endless.as_ptr(), &numbers, skip)) }
}

/// Updates rows of a gradient, a weight and, with momentum, a velocity, in place, unless `skip` holds 1.
pub(crate) fn sgd(step: SgdStep, rows: &[Tensor], skip: Option<&Tensor>) -> Outcome<()> {
    let numbers = [step.weight_decay, step.momentum, step.rate].map(f64::from);
    let width = 2 + usize::from(step.momentum != 0.0);
    let skip = skip.map_or(null(), Tensor::as_ptr);
    // SAFETY: it reads `width` handles for each row, and all the tensors are alive for the call.
    unsafe { checked(consort_sgd(handles(rows).as_ptr(), rows.len() / width, &numbers, step.nesterov, skip)) }
}
