//! The gradients of the image and of the weight.

use std::ops::Range;

use bytemuck::cast_slice;

use super::super::lanes::{edit, fold};
use super::super::matrix::{MatrixMut, Tile, ranges};
use super::super::pool;
use super::super::simd::vectorized;
use super::super::view::{Out, Scratch, View};
use super::depthwise::Depthwise;
use super::forward::Forward;
use super::windows::Windows;
use super::winograd::Winograd;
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
    // And with far more pixels than places, most of its work would be on padding.
    let is_worth_reversing = plan.patches.pixels() <= 2 * plan.patches.places();
    let Some(patches) = plan.patches.reversed().filter(|_| is_worth_reversing && is_finite()) else {
        return match Depthwise::new(&plan) {
            Some(depthwise) => depthwise.backward_input(&grad, &weight, &mut out),
            None => by_folding(&plan, &grad, &weight, &mut out),
        };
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
    let together = plan.side_by_side();
    let height = if together > 1 { patches.down.places } else { plan.band_height(block * patches.taps()) };
    // A small image has one band, whose crops serve every task.
    let first_crops = patches.crops(0..height);
    // Only samples of one group are taken together, so a unit is then a sample.
    let units = MatrixMut::dense(out, plan.samples * plan.groups, plan.channels * pixels);
    pool::try_for_each(plan.work(), units.tiles([together, block * pixels]), |(mut tile, units, columns)| {
        let terms = plan.terms(&(columns.start / pixels..columns.end / pixels));
        let group = units.start % plan.groups;
        let first = units.start / plan.groups;
        let weight = plan.by_filter(weight, group, plan.depth()).t().rows(terms.clone());
        let mut memory = plan.memory_to_join(units.len())?;
        let grad = plan.joined(grad, first..first + units.len(), group, &mut memory);
        let mut windows = Scratch::new(terms.len().saturating_mul(units.len() * height * patches.across.places))?;
        tile.for_each_run(|planes| planes.fill(0.0));
        for (rows, places) in plan.bands(height) {
            interrupt::give_way()?;
            let crops = if rows.start == 0 { &first_crops } else { &patches.crops(rows) };
            let width = units.len() * places.len();
            let grad = grad.columns(places.start..places.start + width);
            MatrixMut::dense(&mut windows, terms.len(), width).product(weight, grad, 1.0, false);
            vectorized!(for slot in 0..units.len() {
                let mut first = slot * places.len();
                for plane in tile.row(slot).chunks_mut(pixels) {
                    for crop in crops {
                        patches.add_back(crop, &mut windows[first..][..places.len()], plane);
                        first += width;
                    }
                }
            });
        }
        Ok(())
    })
}

pub(in super::super) fn backward_weight(conv: &Conv, grad: View, image: View, out: &mut Out) -> Result<()> {
    let plan = Plan::new(conv, image.shape(), out.shape, out.dtype)?;
    let grad = grad.dense::<f32>()?;
    let image = image.dense::<f32>()?;
    let mut out = out.staged::<f32>()?;
    if let Some(winograd) = Winograd::new(&plan, [&grad, &image]) {
        return winograd.backward_weight(&grad, &image, &mut out);
    }
    let taps = plan.patches.taps();
    match Depthwise::new(&plan) {
        Some(depthwise) => {
            // All the filters are one row, so that those of a block are too.
            let shape = [1, out.len()];
            sum_in_shares(&plan, &mut out, shape, [1, depthwise.block() * taps], |(mut tile, _, terms), samples| {
                depthwise.backward_weight([&grad, &image], samples, terms.start / taps..terms.end / taps, tile.row(0))
            })
        }
        None => sum_in_shares(
            &plan,
            &mut out,
            [plan.groups * plan.filters, plan.depth()],
            [plan.filters, plan.block() * taps],
            |(mut tile, filters, terms), samples| {
                let share = Share {
                    samples,
                    group: filters.start / plan.filters,
                    channels: terms.start / taps..terms.end / taps,
                };
                share.sum(&plan, &grad, &image, &mut tile)
            },
        ),
    }
}

/// Has `task` set each tile of the weight's gradient for each share of the samples, and adds up the shares.
/// The gradient is taken as a matrix of these rows and columns.
fn sum_in_shares(
    plan: &Plan,
    out: &mut [f32],
    [rows, columns]: [usize; 2],
    size: [usize; 2],
    task: impl Fn(Tile, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    if plan.samples == 0 {
        out.fill(0.0);
        return Ok(());
    }
    let shares = TASKS.div_ceil(rows.div_ceil(size[0]) * columns.div_ceil(size[1]));
    let share = plan.samples.div_ceil(shares).next_multiple_of(plan.side_by_side());
    // The first share is summed in the output itself.
    let len = out.len();
    let mut others = Scratch::<f32>::new((plan.samples.div_ceil(share) - 1) * len)?;
    let totals: Vec<_> =
        [&mut *out].into_iter().chain(others.chunks_mut(len)).zip(ranges(plan.samples, share)).collect();
    let tiles = totals.into_iter().flat_map(|(total, samples)| {
        MatrixMut::dense(total, rows, columns).tiles(size).map(move |tile| (tile, samples.clone()))
    });
    pool::try_for_each(plan.work(), tiles, |(tile, samples)| task(tile, samples))?;
    vectorized!(for other in others.chunks(len) {
        edit(out, [other], |total, [x]| total + x);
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
        let mut memory = plan.memory_to_join(together)?;
        for (rows, places) in plan.bands(height) {
            let mut windows = Windows::new(&plan.patches, rows, self.channels.len(), together)?;
            for samples in ranges(self.samples.len(), together) {
                interrupt::give_way()?;
                let has_started = places.start > 0 || samples.start > 0;
                let samples = self.samples.start + samples.start..self.samples.start + samples.end;
                let columns = places.start..places.start + samples.len() * places.len();
                let grad = plan.joined(grad, samples.clone(), self.group, &mut memory).columns(columns);
                let planes = |sample| plan.planes(image, sample * plan.groups + self.group, &self.channels);
                out.product(grad, windows.of(samples, planes).widened_from(plan.dtype).t(), 1.0, has_started);
            }
        }
        Ok(())
    }
}
