//! Convolution, and its transpose. Images are `[batch, channels, height, width]`, or one image without the batch.
//!
//! A convolution, the gradient of its input and that of its weight are each linear in two of three tensors, so the gradients
//! of each are the other two.

use super::launch::apply;
use super::{Pair, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Conv, Op, Spec, Window};
use crate::{DType, Result};

/// The settings of a convolution. The defaults are PyTorch's: stride 1, no padding, no dilation, one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    output_padding: [usize; 2],
    pub(crate) groups: usize,
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self { stride: [1; 2], padding: [0; 2], dilation: [1; 2], output_padding: [0; 2], groups: 1 }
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

    /// How much a transposed convolution's output is extended at its end, since with a stride several sizes convolve to
    /// one. It must be less than the stride or the dilation. Other convolutions refuse it.
    pub fn output_padding(self, output_padding: impl Pair) -> Self {
        Self { output_padding: output_padding.pair(), ..self }
    }

    fn for_weight(self, weight: &Tensor) -> Result<Conv> {
        let Self { stride, padding, dilation, groups, .. } = self;
        let [_, _, height, width] = weight.sizes()?;
        Ok(Conv { window: Window { kernel: [height, width], stride, padding, dilation }, groups })
    }
}

impl Tensor {
    /// Convolves images with a weight `[filters, channels / groups, height, width]`, and adds a bias `[filters]`.
    #[track_caller]
    pub fn conv2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv2d", &operands, || {
            ensure!(options.output_padding == [0; 2], Invalid, "only a transposed convolution takes `output_padding`");
            self.batched(|x| convolve(options.for_weight(weight)?, x, weight, bias))
        })
    }

    /// Convolves `[batch, channels, length]` with a weight `[filters, channels / groups, width]`, and adds a bias.
    #[track_caller]
    pub fn conv1d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv1d", &operands, || self.as_one_row(weight, options, |x, w, options| x.conv2d(w, bias, options)))
    }

    /// The transpose of [`conv2d`](Self::conv2d), which enlarges images by the stride. The weight is
    /// `[channels, filters / groups, height, width]`, and the bias `[filters]`.
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv_transpose2d", &operands, || self.batched(|x| convolve_transposed(x, weight, bias, options)))
    }

    /// The transpose of [`conv1d`](Self::conv1d). The weight is `[channels, filters / groups, width]`.
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("conv_transpose1d", &operands, || {
            self.as_one_row(weight, options, |x, weight, options| x.conv_transpose2d(weight, bias, options))
        })
    }

    /// Runs a convolution of images on sequences, as images of one row.
    fn as_one_row(
        &self,
        weight: &Tensor,
        options: ConvOptions,
        run: impl FnOnce(&Tensor, &Tensor, ConvOptions) -> Tensor,
    ) -> Result<Tensor> {
        let ConvOptions { stride, padding, dilation, output_padding, groups } = options;
        let are_single = [stride, padding, dilation, output_padding].iter().all(|[a, b]| a == b);
        ensure!(are_single, Invalid, "takes single sizes, not pairs");
        ensure!(
            matches!(self.rank(), 2 | 3),
            Shape,
            "the input must be [batch, channels, length] or [channels, length]"
        );
        let [filters, channels, width] = weight.sizes()?;
        let options = ConvOptions {
            stride: [1, stride[1]],
            padding: [0, padding[1]],
            dilation: [1, dilation[1]],
            output_padding: [0, output_padding[1]],
            groups,
        };
        Ok(run(&self.unsqueeze(-2), &weight.reshape([filters, channels, 1, width]), options).squeeze(-2))
    }

    /// Runs an operation on batches of images, for a batch or for one image.
    pub(super) fn batched(&self, run: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.rank() {
            4 => run(self),
            3 => Ok(run(&self.unsqueeze(0))?.squeeze(0)),
            _ => Err(error!(Shape, "the input must be [batch, channels, height, width] or [channels, height, width]")),
        }
    }

    /// The height and width of a batch of images.
    pub(super) fn image_size(&self) -> Result<[usize; 2]> {
        self.sizes().map(|[_, _, height, width]| [height, width])
    }
}

fn convolve(conv: Conv, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let inputs: Vec<&Tensor> = [x, weight].into_iter().chain(bias).collect();
    if x.dtype().is_integer() && inputs.iter().all(|input| input.dtype() == x.dtype()) {
        return convolve_integers(conv, &inputs);
    }
    let y = apply(Op::Conv(Box::new(conv)), &inputs)?;
    let image = x.image_size()?;
    Ok(y.record(&inputs, [x.saved_for(weight), weight.saved_for(x)], move |input, grad, [x, weight]| match input {
        0 => input_gradient(conv, image, grad, weight),
        1 => weight_gradient(conv, grad, x),
        _ => Ok(grad.sum([0, 2, 3])),
    }))
}

/// The gradient of an image of this size, from `y`, that of the convolution's output.
fn input_gradient(conv: Conv, image: [usize; 2], y: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let x = apply(Op::ConvBackwardInput(Box::new(conv), image), &[y, weight])?;
    Ok(x.record(
        &[y, weight],
        [y.saved_for(weight), weight.saved_for(y)],
        move |input, grad, [y, weight]| match input {
            0 => convolve(conv, grad, weight, None),
            _ => weight_gradient(conv, y, grad),
        },
    ))
}

/// The gradient of the weight, from `y`, that of the convolution's output.
fn weight_gradient(conv: Conv, y: &Tensor, x: &Tensor) -> Result<Tensor> {
    let weight = apply(Op::ConvBackwardWeight(Box::new(conv)), &[y, x])?;
    let image = x.image_size()?;
    Ok(weight.record(&[y, x], [y.saved_for(x), x.saved_for(y)], move |input, grad, [y, x]| match input {
        0 => convolve(conv, x, grad, None),
        _ => input_gradient(conv, image, y, grad),
    }))
}

fn convolve_transposed(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Result<Tensor> {
    let conv = options.for_weight(weight)?;
    let Window { kernel, stride, padding, dilation } = conv.window;
    conv.window.check()?;
    let [_, channels, height, width] = x.float()?.sizes()?;
    let wanted = weight.shape()[0];
    ensure!(channels == wanted, Shape, "the input has {channels} channels, but the weight wants {wanted}");
    ensure!(height > 0 && width > 0, Shape, "the image is empty");
    let extra = options.output_padding;
    let mut image = [height, width];
    for (axis, size) in image.iter_mut().enumerate() {
        let is_valid = extra[axis] < stride[axis].max(dilation[axis]);
        ensure!(is_valid, Invalid, "output_padding {extra:?} must be less than the stride or the dilation");
        let span = dilation[axis] * (kernel[axis] - 1) + 1 + extra[axis];
        *size = (*size - 1).saturating_mul(stride[axis]).saturating_add(span).saturating_sub(2 * padding[axis]);
        ensure!(*size > 0, Shape, "padding {padding:?} leaves no output");
    }
    // An output that is extended by a whole stride is that of a larger input, whose last places are zeros.
    let [rows, columns] = [0, 1].map(|axis| extra[axis] / stride[axis]);
    let x = if rows + columns > 0 { x.pad(&[[0, 0], [0, 0], [0, rows], [0, columns]], 0) } else { x.clone() };
    let y = input_gradient(conv, image, &x, weight)?;
    let Some(bias) = bias else { return Ok(y) };
    let filters = y.shape()[1];
    ensure!(bias.shape() == [filters], Shape, "the bias must be [{filters}], not {:?}", bias.shape());
    ensure!(bias.dtype() == y.dtype(), DType, "the operands are {} and {}; cast one of them", y.dtype(), bias.dtype());
    Ok(y + bias.reshape([filters, 1, 1]))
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
