//! Convolution and pooling. Images are `[batch, channels, height, width]`, or one image without the batch.

use super::launch::{apply, apply_all};
use super::{Pair, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Conv, Op, Regions, Spec, Window};
use crate::{DType, Result};

/// The settings of a convolution. The defaults are PyTorch's: stride 1, no padding, no dilation, one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1 }
    }
}

impl ConvOptions {
    /// How far the kernel moves at each step.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { stride: stride.pair(), ..self }
    }

    /// How many zeros are added on each side.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { padding: padding.pair(), ..self }
    }

    /// How far apart the kernel's elements are.
    pub fn dilation(self, dilation: impl Pair) -> Self {
        Self { dilation: dilation.pair(), ..self }
    }

    /// Into how many separate convolutions the channels are split.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }
}

/// A pooling window. A bare size, such as `2`, is one that moves by its own size and has no padding.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct PoolOptions(Window);

impl PoolOptions {
    /// A window of this size.
    pub fn new(kernel: impl Pair) -> Self {
        let kernel = kernel.pair();
        Self(Window { kernel, stride: kernel, padding: [0; 2], dilation: [1; 2] })
    }

    /// How far the window moves at each step.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self(Window { stride: stride.pair(), ..self.0 })
    }

    /// How far the window may reach past each edge: at most half its size.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self(Window { padding: padding.pair(), ..self.0 })
    }
}

impl<T: Pair> From<T> for PoolOptions {
    fn from(kernel: T) -> Self {
        Self::new(kernel)
    }
}

impl Tensor {
    /// Convolves images with a weight `[filters, channels / groups, height, width]`, and adds a bias `[filters]`.
    #[track_caller]
    pub fn conv2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv2d", &operands, || self.batched(|x| convolve(x, weight, bias, options)))
    }

    /// Convolves `[batch, channels, length]` with a weight `[filters, channels / groups, width]`, and adds a bias.
    #[track_caller]
    pub fn conv1d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv1d", &operands, || {
            let ConvOptions { stride, padding, dilation, groups } = options;
            ensure!([stride, padding, dilation].iter().all(|[a, b]| a == b), Invalid, "takes single sizes, not pairs");
            ensure!(
                matches!(self.rank(), 2 | 3),
                Shape,
                "the input must be [batch, channels, length] or [channels, length]"
            );
            let [filters, channels, width] = weight.sizes()?;
            let options =
                ConvOptions { stride: [1, stride[1]], padding: [0, padding[1]], dilation: [1, dilation[1]], groups };
            Ok(self.unsqueeze(-2).conv2d(&weight.reshape([filters, channels, 1, width]), bias, options).squeeze(-2))
        })
    }

    /// The greatest value in each window, or NaN if there is one.
    #[track_caller]
    pub fn max_pool2d(&self, window: impl Into<PoolOptions>) -> Tensor {
        operation("max_pool2d", &[self], || {
            self.batched(|x| {
                let (window, spec) = (window.into().0, x.spec());
                let [y, winners] = apply_all(Op::MaxPool(Box::new(window)), &[x])?;
                Ok(y.record(&[x], [&winners], move |_, grad, [winners]| {
                    apply(Op::MaxPoolBackward(Box::new(window), image_size(&spec)), &[grad, winners])
                }))
            })
        })
    }

    /// The mean of each window, with padding counted as zeros.
    #[track_caller]
    pub fn avg_pool2d(&self, window: impl Into<PoolOptions>) -> Tensor {
        operation("avg_pool2d", &[self], || self.batched(|x| average(x, Regions::Sliding(window.into().0))))
    }

    /// The mean of each cell of a grid of this size, laid over each image.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Pair) -> Tensor {
        operation("adaptive_avg_pool2d", &[self], || self.batched(|x| average(x, Regions::Adaptive(size.pair()))))
    }

    fn batched(&self, run: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.rank() {
            4 => run(self),
            3 => Ok(run(&self.unsqueeze(0))?.squeeze(0)),
            _ => Err(error!(Shape, "the input must be [batch, channels, height, width] or [channels, height, width]")),
        }
    }
}

fn convolve(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Result<Tensor> {
    let (ConvOptions { stride, padding, dilation, groups }, [_, _, height, width]) = (options, weight.sizes()?);
    let conv = Conv { window: Window { kernel: [height, width], stride, padding, dilation }, groups };
    let inputs: Vec<&Tensor> = [x, weight].into_iter().chain(bias).collect();
    if x.dtype().is_integer() && inputs.iter().all(|input| input.dtype() == x.dtype()) {
        return convolve_integers(conv, &inputs);
    }
    let y = apply(Op::Conv(Box::new(conv)), &inputs)?;
    let image = image_size(&x.spec());
    Ok(y.record(&inputs, [x.saved_for(weight), weight.saved_for(x)], move |input, grad, [x, weight]| match input {
        0 => apply(Op::ConvBackwardInput(Box::new(conv), image), &[grad, weight]),
        1 => apply(Op::ConvBackwardWeight(Box::new(conv)), &[grad, x]),
        _ => Ok(grad.sum([0, 2, 3])),
    }))
}

/// Convolution kernels take floats alone, so this is a product with the unfolded windows.
fn convolve_integers(conv: Conv, inputs: &[&Tensor]) -> Result<Tensor> {
    let floats: Vec<Spec> = inputs.iter().map(|input| Spec { dtype: DType::F32, ..input.spec() }).collect();
    let shape = Op::Conv(Box::new(conv)).outputs(&floats)?[0].shape;
    let ([batch, filters, places], [_, _, size]) = (shape.around(1), floats[1].shape.around(0));
    let patches = apply(Op::Unfold(Box::new(conv.window)), &inputs[..1])?.reshape([batch, conv.groups, size, places]);
    let y = inputs[1].reshape([conv.groups, filters / conv.groups, size]).matmul(&patches).reshape(&*shape);
    Ok(inputs.get(2).into_iter().fold(y, |y, bias| y + bias.reshape([filters, 1, 1])))
}

fn average(x: &Tensor, regions: Regions) -> Result<Tensor> {
    let y = apply(Op::AvgPool(Box::new(regions)), &[x])?;
    let image = image_size(&x.spec());
    Ok(y.record(&[x], [], move |_, grad, []| apply(Op::AvgPoolBackward(Box::new(regions), image), &[grad])))
}

fn image_size(images: &Spec) -> [usize; 2] {
    [images.shape[2], images.shape[3]]
}
