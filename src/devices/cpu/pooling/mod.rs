//! Max and average pooling.

#[cfg(target_arch = "x86_64")]
mod halving;
mod rectangles;

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use self::rectangles::{Band, PLANES, Rectangles};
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

fn planes(shape: &Dims) -> usize {
    shape[0] * shape[1]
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
    let windows = covered(&Regions::Sliding(*window), size(x.shape()), size(maxima.shape));
    let winners = cast_slice_mut(winners.bytes);
    with_number!(x.dtype, C => match windows.takes_planes_singly(planes(x.shape())) {
        true => max_pool_as::<C, 1>(window, &windows, x, maxima, winners),
        false => max_pool_as::<C, PLANES>(window, &windows, x, maxima, winners),
    })
}

fn max_pool_as<C: Number, const L: usize>(
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))] window: &Window,
    windows: &Rectangles,
    x: View,
    maxima: &mut Out,
    winners: &mut [i32],
) -> Result<()> {
    #[cfg(target_arch = "x86_64")]
    let halving = halving::Halving::new(window, windows.image).filter(|_| x.dtype.is_float());
    let x = Reader::<C>::new(x)?;
    let [pixels, places] = [windows.pixels(), windows.places()];
    let dtype = maxima.dtype;
    let piece = windows.piece_planes(L) * places;
    let work = windows.work().saturating_mul(winners.len() / places);
    let pieces = maxima.bytes.chunks_mut(piece * dtype.size()).zip(winners.chunks_mut(piece)).enumerate();
    pool::try_for_each(work, pieces, |(number, (bytes, winners))| {
        let [mut input, mut output, mut bands, mut band_maxima] = from_fn(|_| Spare::new());
        let mut band_winners = Spare::new();
        let groups = bytes.chunks_mut(L * places * dtype.size()).zip(winners.chunks_mut(L * places));
        for (first, (bytes, winners)) in (number * piece / places..).step_by(L).zip(groups) {
            let planes = x.get(first * pixels, winners.len() / places * pixels, &mut input)?;
            output.write(bytes, dtype, |maxima| {
                #[cfg(target_arch = "x86_64")]
                if let Some(halving) = halving {
                    halving.pool(bytemuck::cast_slice(planes), cast_slice_mut(maxima), winners);
                    return Ok(());
                }
                windows.for_each_band(planes, &mut bands, |band| {
                    let places = windows.places_of(&band);
                    let band_maxima = band_maxima.take(places.len() * L)?.as_chunks_mut::<L>().0;
                    let band_winners = band_winners.take(places.len() * L)?.as_chunks_mut::<L>().0;
                    search(windows, &band, band_maxima, band_winners);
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
fn search<C: Number, const L: usize>(
    windows: &Rectangles,
    band: &Band<C, L>,
    maxima: &mut [[C; L]],
    winners: &mut [[i32; L]],
) {
    vectorized!(windows.fold(
        band,
        #[inline(always)]
        |corner| ([C::LEAST; L], [corner as i32; L]),
        #[inline(always)]
        |(mut best, mut winners), values, pixel| {
            for lane in 0..L {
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
    fn divide<const L: usize>(&self, rows: Range<usize>, values: &mut [[f32; L]]) {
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

/// What is divided by the regions' counts.
enum Divided {
    Terms(Counts),
    Sums(Counts),
}

/// Sums each rectangle.
fn sum_rectangles(rectangles: &Rectangles, x: &Reader<f32>, out: &mut Out, divided: &Divided) -> Result<()> {
    match rectangles.takes_planes_singly(planes(out.shape)) {
        true => sum_in_lanes::<1>(rectangles, x, out, divided),
        false => sum_in_lanes::<PLANES>(rectangles, x, out, divided),
    }
}

fn sum_in_lanes<const L: usize>(
    rectangles: &Rectangles,
    x: &Reader<f32>,
    out: &mut Out,
    divided: &Divided,
) -> Result<()> {
    let [pixels, places] = [rectangles.pixels(), rectangles.places()];
    let dtype = out.dtype;
    let plane_bytes = places * dtype.size();
    let piece_planes = rectangles.piece_planes(L);
    let work = rectangles.work().saturating_mul(out.bytes.len() / plane_bytes);
    pool::try_for_each(work, out.bytes.chunks_mut(piece_planes * plane_bytes).enumerate(), |(piece, bytes)| {
        let [mut input, mut output, mut bands, mut sums] = from_fn(|_| Spare::new());
        for (first, bytes) in (piece * piece_planes..).step_by(L).zip(bytes.chunks_mut(L * plane_bytes)) {
            let planes = x.get(first * pixels, bytes.len() / plane_bytes * pixels, &mut input)?;
            output.write(bytes, dtype, |out| {
                rectangles.for_each_band(planes, &mut bands, |band| {
                    let places = rectangles.places_of(&band);
                    let sums = sums.take(places.len() * L)?.as_chunks_mut::<L>().0;
                    if let Divided::Terms(counts) = divided {
                        counts.divide(band.input_rows.clone(), band.pixels);
                    }
                    add_up(rectangles, &band, sums);
                    if let Divided::Sums(counts) = divided {
                        counts.divide(band.output_rows, sums);
                    }
                    rectangles.store(sums, places, out);
                    Ok(())
                })
            })??;
        }
        Ok(())
    })
}

fn add_up<const L: usize>(rectangles: &Rectangles, band: &Band<f32, L>, sums: &mut [[f32; L]]) {
    vectorized!(rectangles.fold(
        band,
        |_| [0.0; L],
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
    sum_rectangles(&covered(regions, image, grid), &x, out, &Divided::Sums(counts))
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
    sum_rectangles(&covering(regions, image, grid), &grad, out, &Divided::Terms(counts))
}
