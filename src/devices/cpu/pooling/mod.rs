//! Max and average pooling.

#[cfg(target_arch = "x86_64")]
mod halving;
mod rectangles;

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use self::rectangles::{Band, PLANES, Pixel, Rectangles};
use super::lanes::sum;
use super::number::{Number, with_number};
use super::pieces::{Reader, Spare, map_rows};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;
use crate::ops::{Dims, Regions, Window};

/// The height and width of a batch of images.
fn size(shape: &Dims) -> [usize; 2] {
    [shape[2], shape[3]]
}

/// The pixels that each region covers.
fn covered(regions: &Regions, image: [usize; 2], grid: [usize; 2]) -> Rectangles {
    let [down, across] =
        [0, 1].map(|axis| (0..grid[axis]).map(|place| regions.covered(axis, place, image[axis]).0).collect());
    Rectangles { image, down, across }
}

/// The regions that cover each pixel.
fn covering(regions: &Regions, image: [usize; 2], grid: [usize; 2]) -> Rectangles {
    let invert = |extents: &[Range<usize>], size: usize| {
        let ended = |pixel| extents.partition_point(|extent| extent.end <= pixel);
        let started = |pixel| extents.partition_point(|extent| extent.start <= pixel);
        (0..size).map(|pixel| ended(pixel)..started(pixel)).collect()
    };
    let Rectangles { down, across, .. } = covered(regions, image, grid);
    Rectangles { image: grid, down: invert(&down, image[0]), across: invert(&across, image[1]) }
}

pub(super) fn max_pool(window: &Window, x: View, outputs: &mut [Out]) -> Result<()> {
    let [maxima, winners] = outputs else { unreachable!("max pooling has two outputs") };
    with_number!(x.dtype, C => max_pool_as::<C>(window, x, maxima, cast_slice_mut(winners.bytes)))
}

fn max_pool_as<C: Number>(window: &Window, x: View, maxima: &mut Out, winners: &mut [i32]) -> Result<()> {
    let windows = &covered(&Regions::Sliding(*window), size(x.shape()), size(maxima.shape));
    #[cfg(target_arch = "x86_64")]
    let halving = halving::Halving::new(window, windows.image).filter(|_| x.dtype.is_float());
    let x = Reader::<C>::new(x)?;
    let [pixels, places] = [windows.pixels(), windows.places()];
    let dtype = maxima.dtype;
    let piece = windows.piece_planes() * places;
    let work = windows.work().saturating_mul(winners.len() / places);
    let pieces = maxima.bytes.chunks_mut(piece * dtype.size()).zip(winners.chunks_mut(piece)).enumerate();
    pool::try_for_each(work, pieces, |(number, (bytes, winners))| {
        let [mut input, mut output, mut bands, mut band_maxima] = from_fn(|_| Spare::new());
        let mut band_winners = Spare::new();
        let groups = bytes.chunks_mut(PLANES * places * dtype.size()).zip(winners.chunks_mut(PLANES * places));
        for (first, (bytes, winners)) in (number * piece / places..).step_by(PLANES).zip(groups) {
            let planes = x.get(first * pixels, winners.len() / places * pixels, &mut input)?;
            output.write(bytes, dtype, |maxima| {
                #[cfg(target_arch = "x86_64")]
                if let Some(halving) = halving {
                    halving.pool(bytemuck::cast_slice(planes), cast_slice_mut(maxima), winners);
                    return Ok(());
                }
                windows.for_each_band(planes, &mut bands, |band| {
                    let places = windows.places_of(&band);
                    let band_maxima = band_maxima.take(places.len() * PLANES)?;
                    let band_winners = band_winners.take(places.len() * PLANES)?;
                    search(windows, &band, band_maxima.as_chunks_mut().0, band_winners.as_chunks_mut().0);
                    windows.store(band_maxima, places.clone(), maxima);
                    windows.store(band_winners, places, winners);
                    Ok(())
                })
            })??;
        }
        Ok(())
    })
}

/// As in PyTorch, the first of equal maxima wins, but the last NaN.
fn search<C: Number>(windows: &Rectangles, band: &Band<C>, maxima: &mut [Pixel<C>], winners: &mut [Pixel<i32>]) {
    vectorized!(windows.fold(
        band,
        #[inline(always)]
        |corner| ([C::LEAST; PLANES], [corner as i32; PLANES]),
        #[inline(always)]
        |(mut best, mut winners), values, pixel| {
            for lane in 0..PLANES {
                let wins = (values[lane] > best[lane]) | values[lane].is_nan();
                best[lane] = std::hint::select_unpredictable(wins, values[lane], best[lane]);
                winners[lane] = std::hint::select_unpredictable(wins, pixel as i32, winners[lane]);
            }
            (best, winners)
        },
        #[inline(always)]
        |number, results| (maxima[number], winners[number]) = results,
    ));
}

pub(super) fn max_pool_backward(grad: View, winners: View, out: &mut Out) -> Result<()> {
    let [places, pixels] = [grad.shape(), out.shape].map(|shape| shape[2] * shape[3]);
    let winners = winners.contiguous::<i32>().expect("max pooling made them");
    map_rows([&Reader::new(grad)?], out, [places, pixels], 1, |first, [grad], out| {
        out.fill(0.0);
        let sources = grad.chunks_exact(places).zip(winners[first * places..].chunks_exact(places));
        for (out, (grad, winners)) in out.chunks_exact_mut(pixels).zip(sources) {
            grad.iter().zip(winners).for_each(|(grad, &winner)| out[winner as usize] += grad);
        }
    })
}

/// How many pixels each region counts as, along each axis.
struct Counts([Vec<f32>; 2]);

impl Counts {
    fn new(regions: &Regions, image: [usize; 2], grid: [usize; 2]) -> Self {
        Self(
            [0, 1]
                .map(|axis| (0..grid[axis]).map(|place| regions.covered(axis, place, image[axis]).1 as f32).collect()),
        )
    }

    /// Divides each of these rows of the grid by its regions' counts.
    fn divide(&self, rows: Range<usize>, values: &mut [Pixel<f32>]) {
        let [heights, widths] = &self.0;
        vectorized!(for (row, height) in values.chunks_exact_mut(widths.len()).zip(&heights[rows]) {
            for (pixel, width) in row.iter_mut().zip(widths) {
                // Hiding the result stops the compiler from vectorizing across pixels, which takes shuffles.
                *pixel = std::hint::black_box(pixel.map(|x| x / (height * width)));
            }
        });
    }
}

/// How many pixels the only region counts as, if there is one and it covers the whole image.
fn whole(regions: &Regions, image: [usize; 2], grid: [usize; 2]) -> Option<f32> {
    let [(rows, height), (columns, width)] = [0, 1].map(|axis| regions.covered(axis, 0, image[axis]));
    (grid == [1, 1] && [rows.len(), columns.len()] == image).then_some((height * width) as f32)
}

/// Sums each rectangle. `before` may edit a band's pixels first, and `after` its sums, each given their rows.
fn sum_rectangles(
    rectangles: &Rectangles,
    x: &Reader<f32>,
    out: &mut Out,
    before: impl Fn(Range<usize>, &mut [Pixel<f32>]) + Sync,
    after: impl Fn(Range<usize>, &mut [Pixel<f32>]) + Sync,
) -> Result<()> {
    let [pixels, places] = [rectangles.pixels(), rectangles.places()];
    let dtype = out.dtype;
    let plane_bytes = places * dtype.size();
    let piece_planes = rectangles.piece_planes();
    let work = rectangles.work().saturating_mul(out.bytes.len() / plane_bytes);
    pool::try_for_each(work, out.bytes.chunks_mut(piece_planes * plane_bytes).enumerate(), |(piece, bytes)| {
        let [mut input, mut output, mut bands, mut sums] = from_fn(|_| Spare::new());
        for (first, bytes) in (piece * piece_planes..).step_by(PLANES).zip(bytes.chunks_mut(PLANES * plane_bytes)) {
            let planes = x.get(first * pixels, bytes.len() / plane_bytes * pixels, &mut input)?;
            output.write(bytes, dtype, |out| {
                rectangles.for_each_band(planes, &mut bands, |band| {
                    let places = rectangles.places_of(&band);
                    let sums = sums.take(places.len() * PLANES)?;
                    before(band.input_rows.clone(), band.pixels);
                    add_up(rectangles, &band, sums.as_chunks_mut().0);
                    after(band.output_rows, sums.as_chunks_mut().0);
                    rectangles.store(sums, places, out);
                    Ok(())
                })
            })??;
        }
        Ok(())
    })
}

fn add_up(rectangles: &Rectangles, band: &Band<f32>, sums: &mut [Pixel<f32>]) {
    vectorized!(rectangles.fold(
        band,
        |_| [0.0; PLANES],
        #[inline(always)]
        |totals, values, _| from_fn(|lane| totals[lane] + values[lane]),
        |number, totals| sums[number] = totals,
    ));
}

pub(super) fn avg_pool(regions: &Regions, x: View, out: &mut Out) -> Result<()> {
    let [image, grid] = [x.shape(), out.shape].map(size);
    let pixels = image[0] * image[1];
    let x = Reader::new(x)?;
    if let Some(count) = whole(regions, image, grid) {
        return map_rows([&x], out, [pixels, 1], 1, |_, [x], out| {
            vectorized!(for (x, out) in x.chunks(pixels).zip(out) {
                *out = sum([x], |[x]| x) / count;
            })
        });
    }
    let counts = Counts::new(regions, image, grid);
    sum_rectangles(&covered(regions, image, grid), &x, out, |_, _| (), |rows, sums| counts.divide(rows, sums))
}

pub(super) fn avg_pool_backward(regions: &Regions, grad: View, out: &mut Out) -> Result<()> {
    let [image, grid] = [out.shape, grad.shape()].map(size);
    let pixels = image[0] * image[1];
    if grid.contains(&0) {
        out.bytes.fill(0);
        return Ok(());
    }
    let grad = Reader::new(grad)?;
    if let Some(count) = whole(regions, image, grid) {
        return map_rows([&grad], out, [1, pixels], 1, |_, [grad], out| {
            vectorized!(out.chunks_mut(pixels).zip(grad).for_each(|(out, grad)| out.fill(grad / count)))
        });
    }
    let counts = Counts::new(regions, image, grid);
    sum_rectangles(&covering(regions, image, grid), &grad, out, |rows, grads| counts.divide(rows, grads), |_, _| ())
}
