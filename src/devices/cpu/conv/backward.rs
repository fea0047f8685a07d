//! The gradients of the image and of the weight.

use std::ops::Range;

use bytemuck::cast_slice;

use super::super::lanes::{edit, fold};
use super::super::matrix::{Matrix, MatrixMut, ranges};
use super::super::pool;
use super::super::simd::vectorized;
use super::super::view::{Out, Scratch, View};
use super::forward::Forward;
use super::windows::Windows;
use super::{Plan, TASKS};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::{Conv, DType, Dims, Layout};

/// With steps of 1, the image's gradient is itself a convolution: of the output's gradient, with the window reversed.
pub(in super::super) fn backward_input(conv: &Conv, grad: View, weight: View, out: &mut Out) -> Result<()> {
    let plan = Plan::new(conv, out.shape, weight.shape(), out.dtype)?;
    let grad = grad.dense::<f32>()?;
    let weight = weight.dense::<f32>()?;
    let mut out = out.staged::<f32>()?;
    // That convolution multiplies weights by its padding, which would give NaN for one that is not finite.
    let is_finite = || vectorized!(fold([&weight], 0.0, |[x]| x * 0.0, |a, b| a + b)) == 0.0;
    let Some(patches) = plan.patches.reversed().filter(|_| is_finite()) else {
        return by_folding(&plan, &grad, &weight, &mut out);
    };
    let shape = Dims::of(&[plan.groups, plan.filters, plan.channels, patches.taps()]);
    let by_channel = Layout::dense(shape).transpose(1, 2);
    let weight = View { bytes: cast_slice(&weight), dtype: DType::F32, layout: &by_channel }.dense::<f32>()?;
    let plan = Plan { patches, channels: plan.filters, filters: plan.channels, ..plan };
    Forward { plan, image: &grad, weight: &weight, bias: None, epilogue: None }.run(&mut out)
}

/// Computes the gradient of each window, and adds it to the pixels under it.
fn by_folding(plan: &Plan, grad: &[f32], weight: &[f32], out: &mut [f32]) -> Result<()> {
    let patches = &plan.patches;
    let pixels = patches.pixels();
    let block = plan.block();
    let bands = plan.bands(plan.band_height(block * patches.taps()));
    let bands: Vec<_> = bands.map(|(rows, places)| (patches.crops(rows), places)).collect();
    let blocks = out.chunks_mut(plan.channels * pixels).enumerate().flat_map(|(unit, out)| {
        out.chunks_mut(block * pixels).enumerate().map(move |(number, planes)| (unit, number * block, planes))
    });
    pool::try_for_each(plan.work(), blocks, |(unit, first, planes)| {
        let terms = plan.terms(&(first..first + planes.len() / pixels));
        let weight = plan.by_filter(weight, unit % plan.groups, plan.depth()).t().rows(terms.clone());
        let grad = plan.by_filter(grad, unit, patches.places());
        let mut windows = Scratch::new(terms.len().saturating_mul(bands[0].1.len()))?;
        planes.fill(0.0);
        for (crops, places) in &bands {
            interrupt::give_way()?;
            MatrixMut::dense(&mut windows, terms.len(), places.len()).product(
                weight,
                grad.columns(places.clone()),
                1.0,
                false,
            );
            let mut rows = windows.chunks_mut(places.len());
            vectorized!(for plane in planes.chunks_mut(pixels) {
                for (crop, values) in crops.iter().zip(&mut rows) {
                    patches.add_back(crop, values, plane);
                }
            });
        }
        Ok(())
    })
}

/// Each task sums over a share of the samples, for a block of the channels of one group.
pub(in super::super) fn backward_weight(conv: &Conv, grad: View, image: View, out: &mut Out) -> Result<()> {
    let plan = Plan::new(conv, image.shape(), out.shape, out.dtype)?;
    let grad = grad.dense::<f32>()?;
    let image = image.dense::<f32>()?;
    let mut out = out.staged::<f32>()?;
    if plan.samples == 0 {
        out.fill(0.0);
        return Ok(());
    }
    let shares = TASKS.div_ceil(plan.groups * plan.channels.div_ceil(plan.block()));
    let share = plan.samples.div_ceil(shares).next_multiple_of(plan.side_by_side());
    // The first share is summed in the output itself.
    let mut others = Scratch::<f32>::new((plan.samples.div_ceil(share) - 1) * out.len())?;
    let group_len = plan.filters * plan.depth();
    let totals: Vec<_> = out.chunks_mut(group_len).chain(others.chunks_mut(group_len)).collect();
    let taps = plan.patches.taps();
    let tiles = totals.into_iter().enumerate().flat_map(|(number, total)| {
        let tiles = MatrixMut::dense(total, plan.filters, plan.depth()).tiles([plan.filters, plan.block() * taps]);
        tiles.map(move |tile| (number, tile))
    });
    pool::try_for_each(plan.work(), tiles, |(number, (mut tile, _, terms))| {
        let first = number / plan.groups * share;
        let part = Share {
            samples: first..plan.samples.min(first + share),
            group: number % plan.groups,
            channels: terms.start / taps..terms.end / taps,
        };
        part.sum(&plan, &grad, &image, &mut tile)
    })?;
    vectorized!(for other in others.chunks(out.len()) {
        edit(&mut out, [other], |total, [x]| total + x);
    });
    Ok(())
}

/// A part of the weight's gradient.
struct Share {
    samples: Range<usize>,
    group: usize,
    channels: Range<usize>,
}

impl Share {
    fn sum(&self, plan: &Plan, grad: &[f32], image: &[f32], out: &mut MatrixMut) -> Result<()> {
        let together = plan.side_by_side();
        let height = if together > 1 { plan.patches.down.places } else { plan.window_band_height() };
        let unit = |sample: usize| sample * plan.groups + self.group;
        let mut joined = Scratch::new(if together > 1 { plan.filters * together * plan.patches.places() } else { 0 })?;
        for (rows, places) in plan.bands(height) {
            let mut windows = Windows::new(&plan.patches, rows, self.channels.len(), together)?;
            for samples in ranges(self.samples.len(), together) {
                interrupt::give_way()?;
                let has_started = places.start > 0 || samples.start > 0;
                let samples = self.samples.start + samples.start..self.samples.start + samples.end;
                let grad = match together {
                    1 => plan.by_filter(grad, unit(samples.start), plan.patches.places()).columns(places.clone()),
                    _ => side_by_side(plan, grad, samples.clone(), &mut joined),
                };
                let windows = windows.of(samples, |sample| plan.planes(image, unit(sample), &self.channels));
                out.product(grad, windows.widened_from(plan.dtype).t(), 1.0, has_started);
            }
        }
        Ok(())
    }
}

/// Copies the gradients of some samples into one matrix, with a row for each filter.
fn side_by_side<'a>(plan: &Plan, grad: &[f32], samples: Range<usize>, memory: &'a mut [f32]) -> Matrix<'a> {
    let places = plan.patches.places();
    let width = samples.len() * places;
    for (filter, row) in memory.chunks_mut(width).take(plan.filters).enumerate() {
        for (sample, out) in samples.clone().zip(row.chunks_mut(places)) {
            out.copy_from_slice(&grad[(sample * plan.filters + filter) * places..][..places]);
        }
    }
    plan.by_filter(memory, 0, width)
}
