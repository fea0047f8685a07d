//! Convolution in two dimensions, as a graph of one operation.

use super::constants::TENSOR_CORE;
use super::graph::{Call, Operation, data_type, dense};
use super::{Operand, require};
use crate::DType;

/// Which of a convolution's three tensors is computed from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::devices) enum Pass {
    /// Writes `output`.
    Forward,
    /// Writes the image's gradient to `image`. `output` holds the output's gradient.
    BackwardInput,
    /// Writes the weight's gradient to `weight`. `output` holds the output's gradient.
    BackwardWeight,
}

/// One pass of a convolution with no bias. Its operands are all dense, and all have their channels first or all last.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Convolution {
    pub pass: Pass,
    pub dtype: DType,
    /// `[batch, channels, height, width]`.
    pub image: Operand,
    /// `[output channels, channels / groups, height, width]`, which gives the number of groups.
    pub weight: Operand,
    /// `[batch, output channels, height, width]`.
    pub output: Operand,
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    /// Lets `f32` be rounded to TF32.
    pub tf32: bool,
    /// Allows engines whose results differ from run to run.
    pub fastest: bool,
}

impl Convolution {
    pub(super) fn call(&self) -> Result<Call, &'static str> {
        let Self { pass, stride, padding, dilation, .. } = *self;
        let data_type = data_type(self.dtype).ok_or("it convolves only floats")?;
        let operands = [self.image, self.weight, self.output];
        require(operands.iter().all(Operand::is_indexable), "an operand is empty or has 2^31 elements")?;

        // cuDNN tells the layout from the strides, even from those of dimensions of size 1, so it gets the usual ones.
        let fits = |layout: &fn([usize; 4]) -> [usize; 4]| {
            operands.iter().all(|&Operand { sizes, strides, .. }| {
                (0..4).all(|dim| sizes[dim] == 1 || strides[dim] == layout(sizes)[dim])
            })
        };
        let layout = [dense, channels_last].into_iter().find(fits).ok_or("the operands are not dense in one layout")?;

        let mut call = Call::new(self.fastest);
        if self.dtype == DType::F32 && !self.tf32 {
            call.graph.forbidden.push(TENSOR_CORE);
        }
        let tensors =
            operands.map(|operand| call.operand(data_type, Operand { strides: layout(operand.sizes), ..operand }));
        call.graph.operations.push(Operation::Convolve { pass, tensors, stride, padding, dilation });
        Ok(call)
    }
}

pub(super) fn channels_last([_, channels, height, width]: [usize; 4]) -> [usize; 4] {
    [height * width * channels, 1, width * channels, channels]
}
