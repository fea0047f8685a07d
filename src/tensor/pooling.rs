//! Pooling. Images are `[batch, channels, height, width]`, or one image without the batch.

use super::launch::{apply, apply_all};
use super::{Pair, Slice, Tensor, operation};
use crate::error::ensure;
use crate::ops::{Op, Regions, Window};
use crate::{DType, Result, Scalar};

/// A pooling window. A bare size, such as `2`, is one that moves by its own size and has no padding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct PoolOptions {
    window: Window,
    ceil_mode: bool,
}

impl PoolOptions {
    /// A window of this size.
    pub fn new(kernel: impl Pair) -> Self {
        let kernel = kernel.pair();
        Self { window: Window { kernel, stride: kernel, padding: [0; 2], dilation: [1; 2] }, ceil_mode: false }
    }

    /// How far the window moves at each step.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { window: Window { stride: stride.pair(), ..self.window }, ..self }
    }

    /// How far the window may reach past each edge: at most half its size.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { window: Window { padding: padding.pair(), ..self.window }, ..self }
    }

    /// How far apart the window's elements are. Only max pooling takes it.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { window: Window { dilation: dilation.pair(), ..self.window }, ..self }
    }

    /// Whether a last window that starts in the image counts, though it reaches past the padding.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        Self { ceil_mode, ..self }
    }

    /// How many places the window has on an image, and how far past the padding the last one reaches.
    fn places(&self, image: [usize; 2]) -> Result<([usize; 2], [usize; 2])> {
        let Window { stride, padding, .. } = self.window;
        self.window.check_for_pooling()?;
        let slack = [0, 1].map(|axis| if self.ceil_mode && image[axis] > 0 { stride[axis] - 1 } else { 0 });
        let most = self.window.places([0, 1].map(|axis| image[axis] + slack[axis]))?;
        let starting_within = |axis: usize| (image[axis] + padding[axis]).div_ceil(stride[axis]);
        let places = [0, 1].map(|axis| most[axis] - usize::from(self.ceil_mode && most[axis] > starting_within(axis)));
        let end = |axis: usize| (places[axis] - 1) * stride[axis] + self.window.span(axis);
        Ok((places, [0, 1].map(|axis| end(axis).saturating_sub(image[axis] + 2 * padding[axis]))))
    }
}

impl<T: Pair> From<T> for PoolOptions {
    fn from(kernel: T) -> Self {
        Self::new(kernel)
    }
}

impl Tensor {
    /// The greatest value in each window, or NaN if there is one.
    #[track_caller]
    pub fn max_pool2d(&self, window: impl Into<PoolOptions>) -> Tensor {
        let options = window.into();
        operation("max_pool2d", &[self], || {
            self.batched(|x| match options.places(x.image_size()?)? {
                (places, _) if options.window.dilation != [1; 2] => dilated_maximum(x, options.window, places),
                (_, [0, 0]) => maximum(x, options.window),
                (places, overhang) => Ok(cropped(&maximum(&extended(x, overhang, lowest(x)), options.window)?, places)),
            })
        })
    }

    /// The mean of each window, with padding counted as zeros.
    #[track_caller]
    pub fn avg_pool2d(&self, window: impl Into<PoolOptions>) -> Tensor {
        let options @ PoolOptions { window, .. } = window.into();
        operation("avg_pool2d", &[self], || {
            ensure!(window.dilation == [1; 2], Invalid, "only max pooling takes a dilation");
            self.batched(|x| {
                let (places, overhang) = options.places(x.image_size()?)?;
                if overhang == [0, 0] {
                    return average(x, Regions::Sliding(window));
                }
                let means = cropped(&average(&extended(x, overhang, 0.into()), Regions::Sliding(window))?, places);
                // What lies past the padding does not count.
                let correction = |axis: usize| {
                    let last = window.kernel[axis] as f64 / (window.kernel[axis] - overhang[axis]) as f64;
                    let last = Tensor::full([], last, DType::F32, x.device());
                    Tensor::ones([places[axis]], DType::F32, x.device()).slice_assign(-1, &last)
                };
                Ok((means * (correction(0).unsqueeze(1) * correction(1))).cast(x.dtype()))
            })
        })
    }

    /// The mean of each cell of a grid of this size, laid over each image.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Pair) -> Tensor {
        operation("adaptive_avg_pool2d", &[self], || self.batched(|x| average(x, Regions::Adaptive(size.pair()))))
    }
}

/// The value that loses to any other of this tensor's.
fn lowest(x: &Tensor) -> Scalar {
    if x.dtype().is_float() { f32::NEG_INFINITY.into() } else { x.dtype().integer_range().0.into() }
}

fn extended(x: &Tensor, [rows, columns]: [usize; 2], value: Scalar) -> Tensor {
    x.pad(&[[0, 0], [0, 0], [0, rows], [0, columns]], value)
}

fn cropped(x: &Tensor, [rows, columns]: [usize; 2]) -> Tensor {
    x.narrow(2, 0, rows).narrow(3, 0, columns)
}

fn maximum(x: &Tensor, window: Window) -> Result<Tensor> {
    let [y, winners] = apply_all(Op::MaxPool(Box::new(window)), &[x])?;
    let image = x.image_size()?;
    Ok(y.record(&[x], [&winners], move |_, grad, [winners]| {
        let spread = apply(Op::MaxPoolBackward(Box::new(window), image), &[grad, winners])?;
        Ok(spread.record(&[grad], [winners], |_, grad, [winners]| {
            Ok(grad.flatten(2, 3).gather(2, &winners.flatten(2, 3)).reshape(winners.shape()))
        }))
    }))
}

/// Some places read the same grid of pixels, on which their window has no gaps. So each such *phase* of the places is an
/// ordinary pooling, and the phases are then interleaved.
fn dilated_maximum(x: &Tensor, window: Window, places: [usize; 2]) -> Result<Tensor> {
    let Window { kernel, stride, padding, dilation } = window;
    let image = x.image_size()?;
    // A phase's places are the fewest strides apart that make a whole number of dilations.
    let phases = [0, 1].map(|axis| {
        (1..places[axis])
            .find(|strides| (strides * stride[axis]).is_multiple_of(dilation[axis]))
            .unwrap_or(places[axis])
    });
    let grid_stride = [0, 1].map(|axis| (phases[axis] * stride[axis] / dilation[axis]).max(1));
    let each = [0, 1].map(|axis| places[axis].div_ceil(phases[axis]));
    let [rows, columns] = [0, 1].map(|axis| {
        let end = (phases[axis] * each[axis] - 1) * stride[axis] + window.span(axis);
        [padding[axis], end.saturating_sub(padding[axis] + image[axis])]
    });
    let padded = x.pad(&[[0, 0], [0, 0], rows, columns], lowest(x));
    let grid = |axis: usize, phase: usize| {
        let start = phase * stride[axis];
        let pixels = (each[axis] - 1) * grid_stride[axis] + kernel[axis];
        Slice::stepped(start..=start + (pixels - 1) * dilation[axis], dilation[axis])
    };
    let plain = Window { kernel, stride: grid_stride, padding: [0; 2], dilation: [1; 2] };
    let pooled =
        |phase| maximum(&padded.slice((.., .., grid(0, phase / phases[1]), grid(1, phase % phases[1]))), plain);
    let pooled = (0..phases[0] * phases[1]).map(pooled).collect::<Result<Vec<_>>>()?;
    let [samples, channels, _, _] = x.sizes()?;
    let by_phase = Tensor::stack(&pooled, 0).reshape([phases[0], phases[1], samples, channels, each[0], each[1]]);
    let shape = [samples, channels, each[0] * phases[0], each[1] * phases[1]];
    Ok(cropped(&by_phase.permute([2, 3, 4, 0, 5, 1]).reshape(shape), places))
}

fn average(x: &Tensor, regions: Regions) -> Result<Tensor> {
    let y = apply(Op::AvgPool(Box::new(regions)), &[x])?;
    let image = x.image_size()?;
    Ok(y.record(&[x], [], move |_, grad, []| {
        let spread = apply(Op::AvgPoolBackward(Box::new(regions), image), &[grad])?;
        Ok(spread.record(&[grad], [], move |_, grad, []| average(grad, regions)))
    }))
}
