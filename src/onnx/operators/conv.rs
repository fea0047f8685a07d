//! Convolutions over one, two or three dimensions, and adding patches back into an image.

use super::layout::padded;
use super::window::{Axis, Window};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along, beside, sizes};
use crate::onnx::errors::{invalid, require};
use crate::{ConvOptions, DType, Result, Slice, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Conv" => {
            let conv = Conv::new(node);
            Kernel::new(move |call| {
                let weight = call.tensor(1)?;
                conv.forward(&beside(&call.tensor(0)?, &weight), &weight, call.optional_tensor(2)?.as_ref())
            })
        }
        "ConvTranspose" => {
            let conv = Conv::new(node);
            let (extra, wanted) = (node.sizes("output_padding", 0), node.sizes("output_shape", 1));
            Kernel::new(move |call| {
                let weight = call.tensor(1)?;
                let y = conv.transposed(&beside(&call.tensor(0)?, &weight), &weight, &extra, &wanted)?;
                let rank = weight.rank();
                Ok(call.optional_tensor(2)?.into_iter().fold(y, |y, bias| y + along(&bias, 1, rank)))
            })
        }
        "Col2Im" => {
            let window = Window::new(node);
            Kernel::new(move |call| fold(call, &window))
        }
        _ => return None,
    })
}

/// From `[batch, channels * kernel, places]`, where each column is a patch, to the image that is their sum.
fn fold(call: &Call, window: &Window) -> Result<Tensor> {
    let patches = call.tensor(0)?;
    let [batch, rows, columns] = patches.dims()?;
    let image = sizes(&call.integers(1)?)?;
    let kernel = sizes(&call.integers(2)?)?;
    let axes = window.axes(&[&[batch, rows], &image[..]].concat(), &kernel)?;
    let places: Vec<usize> = axes.iter().map(|axis| axis.places(false)).collect::<Result<_>>()?;
    let [area, count] = [&kernel[..], &places].map(|sizes| sizes.iter().copied().fold(1, usize::saturating_mul));
    let fits = rows % area == 0 && columns == count;
    require!(fits, Shape, "{:?} is not patches of {kernel:?} at {places:?} places", patches.shape());

    // Where each element of each patch lies in the padded image, as `[kernel, places]`.
    let steps = |count: usize, step: usize| Tensor::arange(0, count, 1, patches.device()) * step;
    let mut targets = Tensor::zeros([1, 1], DType::I64, patches.device());
    let mut shape = vec![batch, rows / area];
    let mut cuts = vec![[0; 2]; 2];
    for (axis, &count) in axes.iter().zip(&places) {
        let size = axis.size + axis.pads[0] + axis.pads[1];
        let offsets = along(&steps(axis.kernel, axis.dilation), 1, 4) + steps(count, axis.stride);
        targets = (targets.unsqueeze(1).unsqueeze(3) * size + offsets).flatten(2, 3).flatten(0, 1);
        shape.push(size);
        cuts.push(axis.pads.map(|width| -(width as i64)));
    }
    let zeros = Tensor::zeros(&shape[..], patches.dtype(), patches.device()).flatten(2, -1);
    let sums = zeros.index_add(2, &targets.flatten(0, 1), &patches.reshape([batch, rows / area, area * columns]));
    Ok(padded(sums.reshape(shape), &cuts, 0.into()))
}

#[derive(Clone)]
pub(super) struct Conv {
    window: Window,
    pub groups: usize,
}

impl Conv {
    pub(super) fn new(node: &Attributes) -> Self {
        let window = Window::new(node);
        if window.kernel.as_ref().is_some_and(|kernel| kernel.len() > 3) {
            node.refuse("more than 3 spatial dimensions");
        }
        Self { window, groups: node.size("group").unwrap_or(1) }
    }

    fn axes(&self, x: &Tensor, weight: &Tensor) -> Result<Vec<Axis>> {
        x.check().and(weight.check())?;
        require!(weight.numel() > 0, Shape, "its weight of {:?} is empty", weight.shape());
        self.window.axes(x.shape(), weight.shape().get(2..).unwrap_or_default())
    }

    fn options(&self, [down, across]: [Axis; 2]) -> ConvOptions {
        let options = ConvOptions::default().groups(self.groups);
        options.stride([down.stride, across.stride]).dilation([down.dilation, across.dilation])
    }

    pub(super) fn forward(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let bias = bias.map(|bias| bias.cast(x.dtype()));
        match self.axes(x, weight)?[..] {
            [along] => {
                Ok(self.images(&x.unsqueeze(2), &weight.unsqueeze(2), bias.as_ref(), [Axis::UNIT, along]).squeeze(2))
            }
            [down, across] => Ok(self.images(x, weight, bias.as_ref(), [down, across])),
            [deep, down, across] => {
                // A volume's layers are a batch of images, and each layer of the kernel adds a convolution of those.
                let places = deep.places(false)?;
                let x = x.pad(&[[0; 2], [0; 2], deep.pads, [0; 2], [0; 2]], 0).transpose(1, 2);
                let term = |layer: usize| {
                    let first = layer * deep.dilation;
                    let images = x.slice((.., Slice::stepped(first.., deep.stride))).narrow(1, 0, places).flatten(0, 1);
                    let bias = bias.as_ref().filter(|_| layer == 0);
                    self.images(&images, &weight.slice((.., .., layer)), bias, [down, across])
                };
                let y = (1..deep.kernel).fold(term(0), |y, layer| y + term(layer));
                let [_, filters, height, width] = y.dims()?;
                Ok(y.reshape([x.shape()[0], places, filters, height, width]).transpose(1, 2))
            }
            _ => Err(invalid("it takes at most 3 spatial dimensions")),
        }
    }

    fn images(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>, axes: [Axis; 2]) -> Tensor {
        let even = axes.map(|axis| axis.pads[0].min(axis.pads[1]));
        let [down, across] = [0, 1].map(|dim| axes[dim].pads.map(|width| (width - even[dim]) as i64));
        let x = padded(x.clone(), &[[0; 2], [0; 2], down, across], 0.into());
        x.conv2d(weight, bias, self.options(axes).padding(even))
    }

    /// Computes all that the kernel reaches, and then cuts that to size.
    fn transposed(
        &self,
        x: &Tensor,
        weight: &Tensor,
        extra: &Option<Vec<usize>>,
        wanted: &Option<Vec<usize>>,
    ) -> Result<Tensor> {
        let axes = self.axes(x, weight)?;
        let spread = |x: &Tensor, weight: &Tensor, axes| x.conv_transpose2d(weight, None, self.options(axes));
        let whole = match axes[..] {
            [along] => spread(&x.unsqueeze(2), &weight.unsqueeze(2), [Axis::UNIT, along]).squeeze(2),
            [down, across] => spread(x, weight, [down, across]),
            [deep, down, across] => {
                let images = x.transpose(1, 2).flatten(0, 1);
                let terms: Vec<_> =
                    (0..deep.kernel).map(|n| spread(&images, &weight.slice((.., .., n)), [down, across])).collect();
                let [_, filters, height, width] = terms[0].dims()?;
                let depth = deep.size.saturating_sub(1).saturating_mul(deep.stride).saturating_add(deep.span());
                let mut y = Tensor::zeros([x.shape()[0], depth, filters, height, width], x.dtype(), x.device());
                for (layer, term) in terms.iter().enumerate() {
                    let places = Tensor::arange(0, deep.size, 1, x.device()) * deep.stride + layer * deep.dilation;
                    y = y.index_add(1, &places, &term.reshape([x.shape()[0], deep.size, filters, height, width]));
                }
                y.transpose(1, 2)
            }
            _ => return Err(invalid("it takes at most 3 spatial dimensions")),
        };
        whole.check()?;
        // Some exporters list the batch and the channels in `output_shape` too.
        let wanted = wanted.as_deref().map(|sizes| &sizes[sizes.len().saturating_sub(axes.len())..]);
        let are_whole = [extra.as_deref(), wanted].iter().flatten().all(|list| list.len() == axes.len());
        require!(are_whole, Shape, "its output_padding and output_shape are not for {} dimensions", axes.len());
        let mut widths = vec![[0i64; 2]; 2];
        for (dim, axis) in axes.iter().enumerate() {
            let extra = extra.as_ref().map_or(0, |extra| extra[dim] as i64);
            let wanted = wanted.map(|sizes| sizes[dim]).or(self.window.is_same().then(|| axis.size * axis.stride));
            let cut = match wanted.map(|size| whole.shape()[dim + 2] as i64 + extra - size as i64) {
                Some(total) if total < 0 => [0, total],
                Some(total) => self.window.halves(total),
                None => axis.pads.map(|width| width as i64),
            };
            widths.push([-cut[0], extra - cut[1]]);
        }
        Ok(padded(whole, &widths, 0.into()))
    }
}
