//! Convolution, as matrix products whose factors look pixels up, so that the patches are never written out. A library
//! for convolutions comes first, and then [`unfolded`] ones for a library of products.

use super::elementwise::binary;
use super::gpu::Gpu;
use super::kernel::{Kernel, MAX_TURNS};
use super::lang::{Operand, Value, fold, split};
use super::matmul::{Matrices, computed, multiply};
use super::reduce::Sink;
use super::storage::working_type;
use super::unfolded;
use super::view::View;
use crate::Result;
use crate::error::ensure;
use crate::ops::{BinaryOp, Conv, Window};

/// Which of the image, the weight and the output is computed from the other two. For the first two, the output stands
/// for its gradient.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    BackwardInput,
    BackwardWeight,
    Forward,
}

/// A window on an image, in a kernel. Pairs are height, then width.
#[derive(Clone, Copy)]
struct Geometry {
    kernel: [Value; 2],
    stride: [Value; 2],
    padding: [Value; 2],
    dilation: [Value; 2],
    image: [Value; 2],
    places: [Value; 2],
}

impl Geometry {
    fn bind(arguments: &mut Kernel, window: &Window, image: &View) -> Result<Self> {
        let image = [image.shape()[2], image.shape()[3]];
        let pairs = [window.kernel, window.stride, window.padding, window.dilation, image, window.places(image)?];
        let [kernel, stride, padding, dilation, image, places] = pairs.map(|pair| arguments.sizes(pair));
        Ok(Self { kernel, stride, padding, dilation, image, places })
    }

    /// What `load` gives for the pixel under one tap at one place, or zero in the padding.
    fn pixel(self, place: [Value; 2], tap: [Value; 2], zero: Value, load: impl FnOnce([Value; 2]) -> Value) -> Value {
        // Before the first pixel, a coordinate wraps round to beyond the last.
        let [y, x] = [0, 1].map(|a| place[a] * self.stride[a] + tap[a] * self.dilation[a] - self.padding[a]);
        clamped([y, x], self.image, load).unless(!(y.lt(self.image[0]) & x.lt(self.image[1])), zero)
    }

    /// What `load` gives for the place at which one tap is over one pixel, or zero if there is none.
    fn place(self, pixel: [Value; 2], tap: [Value; 2], zero: Value, load: impl FnOnce([Value; 2]) -> Value) -> Value {
        let [(y, row_exists), (x, column_exists)] = [0, 1].map(|a| {
            let (padded, reach) = (pixel[a] + self.padding[a], tap[a] * self.dilation[a]);
            let place = (padded - reach) / self.stride[a];
            (place, padded.ge(reach) & (place * self.stride[a] + reach).eq(padded) & place.lt(self.places[a]))
        });
        clamped([y, x], self.places, load).unless(!(row_exists & column_exists), zero)
    }
}

/// Loads from within these sizes, whatever the coordinates. With no branch around them, a thread's loads overlap.
fn clamped(at: [Value; 2], sizes: [Value; 2], load: impl FnOnce([Value; 2]) -> Value) -> Value {
    load([0, 1].map(|axis| at[axis].min(sizes[axis] - 1)))
}

/// The image's patches, by group, by sample and place, and by channel and tap.
fn patches(kernel: &mut Kernel, conv: &Conv, image: &View) -> Result<impl Fn([Value; 3]) -> Value + use<>> {
    let (geometry, ty) = (Geometry::bind(kernel, &conv.window, image)?, working_type(image.dtype));
    let (depth, image) = (kernel.size(image.shape()[1] / conv.groups), kernel.grid(image));
    Ok(move |[group, place, tap]: [Value; 3]| {
        let [sample, row, column] = split(place, [depth, geometry.places[0], geometry.places[1]]);
        let [channel, i, j] = split(tap, [depth, geometry.kernel[0], geometry.kernel[1]]);
        geometry.pixel([row, column], [i, j], 0.typed(ty), |[y, x]| image.get([sample, group * depth + channel, y, x]))
    })
}

/// `[n, channels, h, w]` as `[groups, channels in each, n, h, w]`.
pub(super) fn by_group(conv: &Conv, x: &View) -> View {
    x.cut(1, conv.groups).permute(&[1, 2, 0, 3, 4])
}

/// The operands are the image, the weight and the output. Only the forward pass can have a bias.
pub(super) fn run(gpu: &Gpu, conv: &Conv, pass: Pass, operands: [&View; 3], bias: Option<&View>) -> Result<()> {
    if let Some(libraries) = gpu.driver.libraries().filter(|_| operands.iter().all(|x| x.elements() > 0)) {
        let out = operands[2];
        if libraries.convolve(gpu, conv, pass, operands)? {
            return bias.map_or(Ok(()), |bias| binary(gpu, BinaryOp::Add, [out, &bias.spread(1, out.shape())], out));
        }
        if unfolded::run(gpu, conv, pass, operands, bias)? {
            return Ok(());
        }
    }
    own(gpu, conv, pass, operands, bias)
}

/// As [`run`], with our own kernel.
pub(super) fn own(
    gpu: &Gpu,
    conv: &Conv,
    pass: Pass,
    [image, weight, out]: [&View; 3],
    bias: Option<&View>,
) -> Result<()> {
    match pass {
        Pass::Forward => forward(gpu, conv, [image, weight], bias, Sink::new(out)),
        Pass::BackwardInput => backward_input(gpu, conv, out, weight, image),
        Pass::BackwardWeight => backward_weight(gpu, conv, out, image, weight),
    }
}

pub(super) fn forward(gpu: &Gpu, conv: &Conv, inputs: [&View; 2], bias: Option<&View>, mut sink: Sink) -> Result<()> {
    let filters = Matrices::new(&inputs[1].cut(0, conv.groups), &[0], &[1], &[2, 3, 4]);
    let [groups, m, k] = filters.sizes();
    let n = sink.out.elements() / (groups * m);
    let bias = bias.map(|bias| by_group(conv, &bias.spread(1, sink.out.shape())));
    sink.out = by_group(conv, &sink.out);
    let mut kernel = gpu.kernel("conv");
    let left = filters.bind(&mut kernel, [groups, m, n, k]);
    let right = computed(false, patches(&mut kernel, conv, inputs[0])?);
    multiply(kernel, [groups, m, n, k], left, right, &sink.plus(bias.as_ref()))
}

fn backward_weight(gpu: &Gpu, conv: &Conv, grad: &View, image: &View, out: &View) -> Result<()> {
    let grad = Matrices::new(&by_group(conv, grad), &[0], &[1], &[2, 3, 4]);
    let [groups, m, k] = grad.sizes();
    let shape = [groups, m, out.elements() / (groups * m), k];
    let mut kernel = gpu.kernel("conv_weight_grad");
    let (left, patches) = (grad.bind(&mut kernel, shape), patches(&mut kernel, conv, image)?);
    let right = computed(true, move |[group, tap, place]| patches([group, place, tap]));
    multiply(kernel, shape, left, right, &Sink::new(out))
}

fn backward_input(gpu: &Gpu, conv: &Conv, grad: &View, weight: &View, out: &View) -> Result<()> {
    let (filters, ty) = (Matrices::new(&weight.cut(0, conv.groups), &[0], &[2], &[1, 3, 4]), working_type(grad.dtype));
    let ([groups, m, k], mut kernel) = (filters.sizes(), gpu.kernel("conv_input_grad"));
    let shape = [groups, m, out.elements() / (groups * m), k];
    let (left, geometry) = (filters.bind(&mut kernel, shape), Geometry::bind(&mut kernel, &conv.window, out)?);
    let (count, grad) = (kernel.size(weight.shape()[0] / groups), kernel.grid(grad));
    let element = move |[group, pixel, tap]: [Value; 3]| {
        let [sample, row, column] = split(pixel, [count, geometry.image[0], geometry.image[1]]);
        let [filter, i, j] = split(tap, [count, geometry.kernel[0], geometry.kernel[1]]);
        geometry.place([row, column], [i, j], 0.typed(ty), |[y, x]| grad.get([sample, group * count + filter, y, x]))
    };
    multiply(kernel, shape, left, computed(false, element), &Sink::new(&by_group(conv, out)))
}

pub(super) fn unfold(gpu: &Gpu, window: &Window, image: &View, out: &View) -> Result<()> {
    let (count, ty, mut kernel) = (out.elements(), working_type(image.dtype), gpu.kernel("unfold"));
    let geometry @ Geometry { kernel: taps, places, .. } = Geometry::bind(&mut kernel, window, image)?;
    let (channels, image, out) = (kernel.size(image.shape()[1]), kernel.grid(image), kernel.output(out));
    kernel.for_each(count, move |index| {
        let [sample, channel, i, j, row, column] =
            split(index, [channels, channels, taps[0], taps[1], places[0], places[1]]);
        out.set(index, geometry.pixel([row, column], [i, j], 0.typed(ty), |[y, x]| image.get([sample, channel, y, x])));
    })
}

pub(super) fn fold_windows(gpu: &Gpu, window: &Window, patches: &View, out: &View) -> Result<()> {
    ensure!(patches.shape()[2] <= MAX_TURNS, Shape, "a window is past this engine's limit of {MAX_TURNS} pixels");
    let (count, ty, mut kernel) = (out.elements(), working_type(out.dtype), gpu.kernel("fold"));
    let geometry @ Geometry { kernel: taps, image, places, .. } = Geometry::bind(&mut kernel, window, out)?;
    let (channels, patches, out) = (kernel.size(out.shape()[1]), kernel.grid(patches), kernel.output(out));
    kernel.for_each(count, move |index| {
        let [sample, channel, row, column] = split(index, [channels, channels, image[0], image[1]]);
        let [total] = fold((0, taps[0] * taps[1], 1), [0.typed(ty)], |tap, [total]| {
            let load = |[y, x]: [Value; 2]| patches.get([sample, channel, tap, y * places[1] + x]);
            [total + geometry.place([row, column], split(tap, taps), 0.typed(ty), load)]
        });
        out.set(index, total);
    })
}
