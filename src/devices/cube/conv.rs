//! Convolution, as matrix products whose factors look pixels up. The patches are never written out.

use super::gpu::Gpu;
use super::kernel::{Kernel, MAX_TURNS};
use super::lang::{Operand, Value, fold, given, split};
use super::matmul::{Factor, Matrices, multiply};
use super::reduce::Sink;
use super::storage::working_type;
use super::view::View;
use crate::Result;
use crate::error::ensure;
use crate::ops::{Conv, Window};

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
        given(y.lt(self.image[0]) & x.lt(self.image[1]), zero, || load([y, x]))
    }

    /// What `load` gives for the place at which one tap is over one pixel, or zero if there is none.
    fn place(self, pixel: [Value; 2], tap: [Value; 2], zero: Value, load: impl FnOnce([Value; 2]) -> Value) -> Value {
        let [(y, row_exists), (x, column_exists)] = [0, 1].map(|a| {
            let (padded, reach) = (pixel[a] + self.padding[a], tap[a] * self.dilation[a]);
            let place = (padded - reach) / self.stride[a];
            (place, padded.ge(reach) & (place * self.stride[a] + reach).eq(padded) & place.lt(self.places[a]))
        });
        given(row_exists & column_exists, zero, || load([y, x]))
    }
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
fn by_group(conv: &Conv, x: &View) -> View {
    x.cut(1, conv.groups).permute(&[1, 2, 0, 3, 4])
}

pub(super) fn forward(gpu: &Gpu, conv: &Conv, inputs: &[View], mut sink: Sink) -> Result<()> {
    let filters = Matrices::new(&inputs[1].cut(0, conv.groups), &[0], &[1], &[2, 3, 4]);
    let [groups, m, k] = filters.sizes();
    let n = sink.out.elements() / (groups * m);
    let bias = inputs.get(2).map(|bias| by_group(conv, &bias.spread(1, sink.out.shape())));
    sink.out = by_group(conv, &sink.out);
    let mut kernel = gpu.kernel("conv");
    let left = filters.bind(&mut kernel);
    let right = Factor { element: patches(&mut kernel, conv, &inputs[0])?, along_sum: false };
    multiply(kernel, [groups, m, n, k], left, right, &sink.plus(bias.as_ref()))
}

pub(super) fn backward_weight(gpu: &Gpu, conv: &Conv, grad: &View, image: &View, out: &View) -> Result<()> {
    let (grad, mut kernel) =
        (Matrices::new(&by_group(conv, grad), &[0], &[1], &[2, 3, 4]), gpu.kernel("conv_weight_grad"));
    let ([groups, m, k], left, patches) = (grad.sizes(), grad.bind(&mut kernel), patches(&mut kernel, conv, image)?);
    let right =
        Factor { element: move |[group, tap, place]: [Value; 3]| patches([group, place, tap]), along_sum: true };
    multiply(kernel, [groups, m, out.elements() / (groups * m), k], left, right, &Sink::new(out))
}

pub(super) fn backward_input(gpu: &Gpu, conv: &Conv, grad: &View, weight: &View, out: &View) -> Result<()> {
    let (filters, ty) = (Matrices::new(&weight.cut(0, conv.groups), &[0], &[2], &[1, 3, 4]), working_type(grad.dtype));
    let ([groups, m, k], mut kernel) = (filters.sizes(), gpu.kernel("conv_input_grad"));
    let (left, geometry) = (filters.bind(&mut kernel), Geometry::bind(&mut kernel, &conv.window, out)?);
    let (count, grad) = (kernel.size(weight.shape()[0] / groups), kernel.grid(grad));
    let element = move |[group, pixel, tap]: [Value; 3]| {
        let [sample, row, column] = split(pixel, [count, geometry.image[0], geometry.image[1]]);
        let [filter, i, j] = split(tap, [count, geometry.kernel[0], geometry.kernel[1]]);
        geometry.place([row, column], [i, j], 0.typed(ty), |[y, x]| grad.get([sample, group * count + filter, y, x]))
    };
    let (right, sink) = (Factor { element, along_sum: false }, Sink::new(&by_group(conv, out)));
    multiply(kernel, [groups, m, out.elements() / (groups * m), k], left, right, &sink)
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
