//! Convolutions of 3 × 3 with many channels, by Winograd's F(2 × 2, 3 × 3), which takes 16 multiplications for 36.
//!
//! The output is cut into *cells* of 2 × 2 places. Each cell's 4 × 4 pixels, and each 3 × 3 kernel, are transformed into 16
//! *components*. There is then one matrix product for each component, and its results are transformed back. Channels lie
//! last throughout, so every transform works on whole vectors however small the image is.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::super::lanes::{edit, fold};
use super::super::matrix::{self, Matrix, MatrixMut, ranges};
use super::super::pool;
use super::super::simd::vectorized;
use super::super::view::Scratch;
use super::Plan;
use super::forward::Forward;
use super::patches::Axis;
use super::transforms::{self, LANES, Lanes, transform};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::DType;

const COMPONENTS: usize = 16;
/// With fewer channels, cells or places than these, the transforms cost more than they save.
const FEWEST_CHANNELS: usize = 64;
const FEWEST_CELLS: usize = 96;
const FEWEST_PLACES: usize = 6;
/// The transformed weights are 16/9 the size of the weights, so those must not be huge.
const MOST_KERNELS: usize = 1 << 20;
/// The cells to aim for in a band, which is what one task transforms.
const BAND_CELLS: usize = 48;
/// Bands are multiplied together until they have this many elements, which should stay in the last cache, and cells.
const ROUND_ELEMENTS: usize = 1 << 20;
const ROUND_CELLS: usize = 384;
/// The channels whose kernels one task transforms.
const KERNEL_BLOCK: usize = 8;

pub(super) struct Winograd<'a> {
    plan: &'a Plan,
    /// The cells down and across an image.
    cells: [usize; 2],
    /// The rows of cells in a band.
    band_height: usize,
}

/// Some rows of one sample's cells.
struct Band {
    sample: usize,
    rows: Range<usize>,
}

/// The elements from one cell's or one channel's components to the next's. A spare cache line keeps the rows of a product
/// from competing for the same places in the cache.
fn stride(width: usize) -> usize {
    COMPONENTS * width + 2 * LANES
}

/// One component of `rows` cells or channels, with `width` values each.
fn component(data: &[f32], number: usize, [rows, width]: [usize; 2]) -> Matrix<'_> {
    Matrix::dense(data, rows, stride(width)).columns(number * width..(number + 1) * width)
}

/// Sets each component of `out`, which has `rows` by `width`, to the product of its operands, or adds that to it.
fn multiply<'a>(
    out: &mut [f32],
    [rows, width, depth]: [usize; 3],
    add: bool,
    operands: impl Fn(usize) -> [Matrix<'a>; 2] + Sync,
) {
    let components = MatrixMut::dense(out, rows, stride(width)).tiles([rows, width]).take(COMPONENTS).enumerate();
    pool::for_each(COMPONENTS * matrix::work(rows, width, depth), components, |(number, (mut out, ..))| {
        let [a, b] = operands(number);
        out.product(a, b, 1.0, add);
    });
}

/// The 4 × 4 components of one cell or channel.
#[inline(always)]
fn components(data: &[f32], width: usize) -> [[&[Lanes]; 4]; 4] {
    std::array::from_fn(|row| std::array::from_fn(|column| cast_slice(&data[(4 * row + column) * width..][..width])))
}

/// Whether the kernel's positions are three neighbours, in either order.
fn has_three_neighbors(axis: &Axis) -> bool {
    axis.step == 1 && matches!(axis.firsts[..], [a, b, c] if (b - a).abs() == 1 && c - b == b - a)
}

/// The pixel at the start of the first place's window.
fn first_pixel(axis: &Axis) -> isize {
    axis.firsts[1] - 1
}

/// The kernel's position that lies on a window's pixel with this number.
fn tap(axis: &Axis, pixel: usize) -> usize {
    if axis.firsts[0] < axis.firsts[1] { pixel } else { 2 - pixel }
}

impl<'a> Winograd<'a> {
    /// Nothing if the convolution does not suit this method. The transforms would also spread a value that is not finite to
    /// its neighbours' results, so the `operands` must have none, nor any so large that a sum could overflow.
    pub(super) fn new(plan: &'a Plan, operands: [&[f32]; 2]) -> Option<Self> {
        let axes = [&plan.patches.down, &plan.patches.across];
        let cells = axes.map(|axis| axis.places.div_ceil(2));
        let is_suited = plan.groups == 1
            && plan.dtype == DType::F32
            && axes.iter().all(|axis| has_three_neighbors(axis) && axis.places >= FEWEST_PLACES)
            && [plan.channels, plan.filters]
                .iter()
                .all(|&count| count >= FEWEST_CHANNELS && count.is_multiple_of(LANES))
            && plan.channels * plan.filters <= MOST_KERNELS
            && plan.samples * cells[0] * cells[1] >= FEWEST_CELLS;
        let is_moderate = |values: &[f32]| vectorized!(fold([values], 0.0, |[x]| x.abs(), |a, b| a + b)) < 1e16;
        let band_height = cells[0].div_ceil((cells[0] * cells[1] / BAND_CELLS).max(1));
        (is_suited && operands.into_iter().all(is_moderate)).then_some(Self { plan, cells, band_height })
    }

    pub(super) fn forward(&self, forward: &Forward, out: &mut [f32]) -> Result<()> {
        let Plan { channels, filters, samples, .. } = *self.plan;
        let kernels = self.transformed_kernels(forward.weight)?;
        let band_places = 2 * self.band_height * self.plan.patches.across.places;
        let mut tiles =
            MatrixMut::dense(out, samples * filters, self.plan.patches.places()).tiles([filters, band_places]);
        for round in self.bands().chunks(self.bands_in_round()) {
            interrupt::give_way()?;
            let cells = self.cells_in(round);
            let pixels = self.transformed_pixels(forward.image, round)?;
            let mut sums = Scratch::new(cells * stride(filters))?;
            multiply(&mut sums, [cells, filters, channels], false, |number| {
                [component(&pixels, number, [cells, channels]), component(&kernels, number, [channels, filters])]
            });
            let pieces: Vec<_> = self.cut(&mut sums, round, filters).into_iter().zip(tiles.by_ref()).collect();
            pool::try_for_each(
                cells * stride(filters),
                pieces.into_iter(),
                |((band, sums), (mut tile, _, places))| {
                    self.write_places(band, sums, forward.bias, &mut tile, places.len())?;
                    forward.epilogue.iter().for_each(|epilogue| epilogue.finish_tile(&mut tile));
                    Ok(())
                },
            )?;
        }
        Ok(())
    }

    /// The weight's gradient is summed as components, and transformed back once.
    pub(super) fn backward_weight(&self, grad: &[f32], image: &[f32], out: &mut [f32]) -> Result<()> {
        let Plan { channels, filters, .. } = *self.plan;
        let mut sums = Scratch::new(channels * stride(filters))?;
        for (number, round) in self.bands().chunks(self.bands_in_round()).enumerate() {
            interrupt::give_way()?;
            let cells = self.cells_in(round);
            let pixels = self.transformed_pixels(image, round)?;
            let grads = self.transformed_grads(grad, round)?;
            multiply(&mut sums, [channels, filters, cells], number > 0, |number| {
                [component(&pixels, number, [cells, channels]).t(), component(&grads, number, [cells, filters])]
            });
        }
        let tiles = MatrixMut::dense(out, filters, 9 * channels).tiles([filters, 9 * KERNEL_BLOCK]);
        pool::try_for_each(
            sums.len(),
            tiles.zip(sums.chunks(KERNEL_BLOCK * stride(filters))),
            |((mut tile, ..), sums)| {
                let mut kernels = Scratch::<f32>::new(9 * KERNEL_BLOCK * filters)?;
                vectorized!(for (kernel, sums) in kernels.chunks_mut(9 * filters).zip(sums.chunks(stride(filters))) {
                    transform(components(sums, filters), cast_slice_mut(kernel), 3, transforms::to_kernel_gradient);
                });
                tile.copy_from(Matrix::dense(&kernels, 9 * KERNEL_BLOCK, filters).t());
                Ok(())
            },
        )
    }

    fn bands(&self) -> Vec<Band> {
        let of_sample = |sample| ranges(self.cells[0], self.band_height).map(move |rows| Band { sample, rows });
        (0..self.plan.samples).flat_map(of_sample).collect()
    }

    fn bands_in_round(&self) -> usize {
        let cells = (ROUND_ELEMENTS / stride(self.plan.channels + self.plan.filters)).max(ROUND_CELLS);
        let bands = self.plan.samples * self.cells[0].div_ceil(self.band_height);
        let rounds = (self.plan.samples * self.cells[0] * self.cells[1]).div_ceil(cells);
        bands.div_ceil(rounds)
    }

    fn cells_in(&self, bands: &[Band]) -> usize {
        bands.iter().map(|band| band.rows.len() * self.cells[1]).sum()
    }

    /// Each band, with its part of the components of them all.
    fn cut<'b>(&self, mut data: &'b mut [f32], bands: &'b [Band], width: usize) -> Vec<(&'b Band, &'b mut [f32])> {
        let mut part = |band: &Band| data.split_off_mut(..band.rows.len() * self.cells[1] * stride(width));
        bands.iter().map(|band| (band, part(band).expect("there is room for every band"))).collect()
    }

    /// For each channel, the components of its kernel in every filter.
    fn transformed_kernels(&self, weight: &[f32]) -> Result<Scratch<f32>> {
        let Plan { channels, filters, ref patches, .. } = *self.plan;
        let mut all = Scratch::new(channels * stride(filters))?;
        pool::try_for_each(all.len(), all.chunks_mut(KERNEL_BLOCK * stride(filters)).enumerate(), |(block, out)| {
            let terms = 9 * KERNEL_BLOCK * block..9 * KERNEL_BLOCK * (block + 1);
            let mut kernels = Scratch::new(terms.len() * filters)?;
            MatrixMut::dense(&mut kernels, terms.len(), filters)
                .copy_from(Matrix::dense(weight, filters, 9 * channels).columns(terms).t());
            vectorized!(for (out, kernel) in out.chunks_mut(stride(filters)).zip(kernels.chunks(9 * filters)) {
                let at = |y, x| {
                    cast_slice(&kernel[(3 * tap(&patches.down, y) + tap(&patches.across, x)) * filters..][..filters])
                };
                let taps = std::array::from_fn(|y| std::array::from_fn(|x| at(y, x)));
                transform(taps, cast_slice_mut(out), 4, transforms::from_kernel);
            });
            Ok(())
        })?;
        Ok(all)
    }

    fn transformed_pixels(&self, image: &[f32], bands: &[Band]) -> Result<Scratch<f32>> {
        let [down, across] = [&self.plan.patches.down, &self.plan.patches.across];
        let shape = [self.plan.channels, down.pixels, across.pixels];
        self.transformed_cells(image, shape, [first_pixel(down), first_pixel(across)], bands, transforms::from_pixels)
    }

    fn transformed_grads(&self, grad: &[f32], bands: &[Band]) -> Result<Scratch<f32>> {
        let shape = [self.plan.filters, self.plan.patches.down.places, self.plan.patches.across.places];
        self.transformed_cells(grad, shape, [0, 0], bands, transforms::from_gradient)
    }

    /// The components of each cell of some bands. A cell has `SIDE` × `SIDE` values, and the first starts at `[top, left]`.
    fn transformed_cells<const SIDE: usize>(
        &self,
        samples: &[f32],
        [planes, height, width]: [usize; 3],
        [top, left]: [isize; 2],
        bands: &[Band],
        along: impl Fn([Lanes; SIDE]) -> [Lanes; 4] + Copy + Sync,
    ) -> Result<Scratch<f32>> {
        let mut all = Scratch::new(self.cells_in(bands) * stride(planes))?;
        pool::try_for_each(all.len(), self.cut(&mut all, bands, planes).into_iter(), |(band, out)| {
            let inside = |y: usize| (y as isize + top).clamp(0, height as isize) as usize;
            let rows = inside(2 * band.rows.start)..inside(2 * (band.rows.end - 1) + SIDE);
            // One more pixel, of zeros, stands for the padding.
            let count = rows.len() * width;
            let mut pixels = Scratch::new((count + 1) * planes)?;
            pixels[count * planes..].fill(0.0);
            let sample = Matrix::dense(&samples[band.sample * planes * height * width..], planes, height * width);
            MatrixMut::dense(&mut pixels, count, planes)
                .copy_from(sample.columns(rows.start * width..rows.end * width).t());
            let pixels: &[f32] = &pixels;
            vectorized!(for (cell, out) in out.chunks_mut(stride(planes)).enumerate() {
                let first_y = 2 * (band.rows.start + cell / self.cells[1]);
                let first_x = 2 * (cell % self.cells[1]);
                let at = |y: usize, x: usize| {
                    let y = (first_y + y).wrapping_add_signed(top);
                    let x = (first_x + x).wrapping_add_signed(left);
                    let pixel = if y < height && x < width { (y - rows.start) * width + x } else { count };
                    cast_slice(&pixels[pixel * planes..][..planes])
                };
                transform(std::array::from_fn(|y| std::array::from_fn(|x| at(y, x))), cast_slice_mut(out), 4, along);
            });
            Ok(())
        })?;
        Ok(all)
    }

    /// Transforms a band's sums back into its `count` places of every filter.
    fn write_places(
        &self,
        band: &Band,
        sums: &[f32],
        bias: Option<&[f32]>,
        out: &mut MatrixMut,
        count: usize,
    ) -> Result<()> {
        let filters = self.plan.filters;
        let width = self.plan.patches.across.places;
        let mut places = Scratch::<f32>::new((2 * band.rows.len() * width + 1) * filters)?;
        vectorized!(for (row, sums) in sums.chunks(self.cells[1] * stride(filters)).enumerate() {
            // In an odd width the last cell spills into the start of the next rows, so it goes first, and is overwritten.
            for (column, sums) in sums.chunks(stride(filters)).enumerate().rev() {
                let out = cast_slice_mut(&mut places[2 * (row * width + column) * filters..]);
                transform(components(sums, filters), out, width, transforms::to_places);
            }
        });
        if let Some(bias) = bias {
            vectorized!(for place in places.chunks_mut(filters).take(count) {
                edit(place, [bias], |value, [bias]| value + bias);
            });
        }
        out.copy_from(Matrix::dense(&places, count, filters).t());
        Ok(())
    }
}
