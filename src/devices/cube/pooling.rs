//! Max and average pooling. A thread makes one pixel of the result, so a gradient gathers from the regions over it.

use super::divisor::Divisor;
use super::gpu::{Gpu, MAX_ELEMENTS};
use super::kernel::{Array, Code, Kernel, MAX_TURNS};
use super::lang::{F32, I32, Operand, State, Value, fold};
use super::math;
use super::view::View;
use crate::Result;
use crate::ops::{Dims, Regions};

/// Whether one thread can visit a whole region, and all the regions over a pixel.
pub(super) fn fits(regions: &Regions, image: Dims, grid: Dims) -> bool {
    let reach = |axis: usize| {
        let (size, cells) = (image[axis + 2], grid[axis + 2]);
        match regions {
            Regions::Sliding(window) => window.kernel[axis],
            _ if size.saturating_mul(cells + 1) >= MAX_ELEMENTS => MAX_ELEMENTS,
            _ => size.div_ceil(cells.max(1)).max(cells.div_ceil(size.max(1))) + 1,
        }
    };
    reach(0).saturating_mul(reach(1)) <= MAX_TURNS
}

/// [`Regions`] in a kernel.
#[derive(Clone, Copy)]
struct Pooling {
    /// The kernel, stride and padding of sliding regions, and the stride again, to divide by.
    window: Option<([[Value; 2]; 3], [Divisor; 2])>,
    image: [Value; 2],
    grid: [Value; 2],
}

/// A range along each axis.
type Area = [(Value, Value); 2];

impl Pooling {
    /// The pixels of a region, and how many they count as.
    fn pixels(self, place: [Value; 2]) -> (Area, Value) {
        let area = [0, 1].map(|a| match self.window {
            Some(([kernel, stride, padding], _)) => {
                let start = place[a] * stride[a];
                (start.max(padding[a]) - padding[a], (start + kernel[a] - padding[a]).min(self.image[a]))
            }
            None => proportional(place[a], self.grid[a], self.image[a]),
        });
        let [height, width] =
            self.window.map_or_else(|| area.map(|(start, end)| end - start), |([kernel, ..], _)| kernel);
        (area, (height * width).cast(F32))
    }

    /// The regions that hold a pixel.
    fn places(self, pixel: [Value; 2]) -> Area {
        [0, 1].map(|a| match self.window {
            Some(([kernel, _, padding], stride)) => {
                let padded = pixel[a] + padding[a];
                let first = (stride[a].quotient(padded - kernel[a]) + 1).unless(padded.lt(kernel[a]), 0);
                (first, (stride[a].quotient(padded) + 1).min(self.grid[a]))
            }
            None => proportional(pixel[a], self.image[a], self.grid[a]),
        })
    }
}

/// The cells, of `to` along an axis, that overlap one of `from` along the same axis.
fn proportional(cell: Value, from: Value, to: Value) -> (Value, Value) {
    (cell * to / from, (cell * to + to + from - 1) / from)
}

fn visit<S: State>([rows, columns]: Area, initial: S, body: impl FnOnce([Value; 2], S) -> S) -> S {
    fold((rows.0, rows.1, 1), initial, |y, state| {
        fold((columns.0, columns.1, 1), state, |x, state| body([y, x], state))
    })
}

/// An input plane, for one thread.
#[derive(Clone, Copy)]
struct Plane {
    first: Value,
    width: Value,
}

impl Plane {
    fn get(self, input: Array, [y, x]: [Value; 2]) -> Value {
        input.get(self.first + y * self.width + x)
    }
}

/// Launches a thread for each element of `out`. The code gets its index, its place in its plane, and the plane of the
/// input, which is the image if going `forward`.
fn for_each_pixel(
    kernel: Kernel,
    regions: &Regions,
    forward: bool,
    [input, out]: [&View; 2],
    code: impl Fn(Pooling, Value, [Value; 2], Plane) + Code,
) -> Result<()> {
    let mut kernel = kernel.depending_on(std::mem::discriminant(regions));
    let [from, to] = [input, out].map(|view| kernel.sizes([view.shape()[2], view.shape()[3]]));
    let window = match regions {
        Regions::Sliding(window) => {
            let sizes = [window.kernel, window.stride, window.padding].map(|pair| kernel.sizes(pair));
            Some((sizes, window.stride.map(|stride| kernel.divisor(stride))))
        }
        Regions::Adaptive(_) => None,
    };
    let (image, grid) = if forward { (from, to) } else { (to, from) };
    let [samples, channels, height, width] = out.shape().array();
    let coordinates = kernel.coordinates([samples * channels, height, width]);
    kernel.for_each(out.elements(), move |index| {
        let [plane, y, x] = coordinates(index);
        code(
            Pooling { window, image, grid },
            index,
            [y, x],
            Plane { first: plane * from[0] * from[1], width: from[1] },
        );
    })
}

pub(super) fn max_pool(gpu: &Gpu, regions: &Regions, x: &View, outputs: &[View]) -> Result<()> {
    let mut kernel = gpu.kernel("max_pool");
    let (image, [maxima, winners]) = (kernel.input(x), [0, 1].map(|number| kernel.output(&outputs[number])));
    for_each_pixel(kernel, regions, true, [x, &outputs[0]], move |pooling, index, place, plane| {
        let (area @ [(top, _), (left, _)], _) = pooling.pixels(place);
        let initial = [plane.get(image, [top, left]), top * plane.width + left];
        let [maximum, winner] = visit(area, initial, |pixel @ [y, x], [maximum, winner]| {
            // As in PyTorch, the first of equal maxima wins, but the last NaN.
            let value = plane.get(image, pixel);
            let wins = math::ordered(value.gt(maximum), value, maximum);
            let wins = if value.ty() == F32 { wins | math::is_nan(value) } else { wins };
            [maximum.unless(wins, value), winner.unless(wins, y * plane.width + x)]
        });
        maxima.set(index, maximum);
        winners.set(index, winner);
    })
}

pub(super) fn max_pool_backward(gpu: &Gpu, regions: &Regions, inputs: &[View], out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("max_pool_grad");
    let ([grad, winners], result) = ([0, 1].map(|number| kernel.input(&inputs[number])), kernel.output(out));
    for_each_pixel(kernel, regions, false, [&inputs[0], out], move |pooling, index, pixel @ [y, x], plane| {
        let own = (y * pooling.image[1] + x).cast(I32);
        let [total] = visit(pooling.places(pixel), [0.typed(F32)], |place, [total]| {
            [total.unless(plane.get(winners, place).eq(own), total + plane.get(grad, place))]
        });
        result.set(index, total);
    })
}

pub(super) fn avg_pool(gpu: &Gpu, regions: &Regions, x: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("avg_pool");
    let (image, result) = (kernel.input(x), kernel.output(out));
    for_each_pixel(kernel, regions, true, [x, out], move |pooling, index, place, plane| {
        let (area, count) = pooling.pixels(place);
        let [total] = visit(area, [0.typed(F32)], |pixel, [total]| [total + plane.get(image, pixel)]);
        result.set(index, total / count);
    })
}

pub(super) fn avg_pool_backward(gpu: &Gpu, regions: &Regions, grad: &View, out: &View) -> Result<()> {
    let mut kernel = gpu.kernel("avg_pool_grad");
    let (shares, result) = (kernel.input(grad), kernel.output(out));
    for_each_pixel(kernel, regions, false, [grad, out], move |pooling, index, pixel, plane| {
        let [total] = visit(pooling.places(pixel), [0.typed(F32)], |place, [total]| {
            [total + plane.get(shares, place) / pooling.pixels(place).1]
        });
        result.set(index, total);
    })
}
