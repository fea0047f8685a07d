//! Convolution as matrix products, over bands of an image whose unfolded windows stay in cache.

use std::ops::Range;

use super::chain::Epilogue;
use super::lanes::edit;
use super::matrix::{self, Matrix, MatrixMut};
use super::pool;
use super::unfold::Patches;
use super::view::{Out, Scratch, View};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::{Conv, Dims};

/// The unfolded elements to aim for in one band, and the fewest places that keep the product efficient.
const BAND_ELEMENTS: usize = 1 << 16;
const BAND_PLACES: usize = 192;
/// The gradients take input channels in blocks of about this many unfolded rows.
const BLOCK_ROWS: usize = 576;
/// The weight's gradient is summed in parts until there are this many tasks.
const TASKS: usize = 16;

struct Plan {
    patches: Patches,
    samples: usize,
    groups: usize,
    /// Input channels and filters in each group.
    channels: usize,
    filters: usize,
}

impl Plan {
    fn new(conv: &Conv, image: &Dims, weight: &Dims) -> Result<Self> {
        let (patches, groups) = (Patches::new(&conv.window, [image[2], image[3]])?, conv.groups);
        Ok(Self { patches, samples: image[0], groups, channels: weight[1], filters: weight[0] / groups })
    }

    /// The elements in one filter.
    fn depth(&self) -> usize {
        self.channels * self.patches.taps()
    }

    fn work(&self) -> usize {
        matrix::work(self.filters, self.patches.count(), self.depth()).saturating_mul(self.samples * self.groups)
    }

    fn block(&self) -> usize {
        (BLOCK_ROWS / self.patches.taps()).clamp(1, self.channels)
    }

    /// The rows of places in a band, when this many channels are unfolded.
    fn band_height(&self, channels: usize) -> usize {
        let [rows, width] = self.patches.places;
        let places = (BAND_ELEMENTS / (channels * self.patches.taps())).max(BAND_PLACES);
        rows.div_ceil((rows * width / places).max(1))
    }

    /// Each band's rows of places, and the places themselves.
    fn bands(&self, channels: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let ([rows, width], height) = (self.patches.places, self.band_height(channels));
        (0..rows).step_by(height).map(move |first| {
            let end = rows.min(first + height);
            (first..end, first * width..end * width)
        })
    }

    /// One group's filters, or its part of one sample's output.
    fn group<'a>(&self, data: &'a [f32], number: usize, width: usize) -> Matrix<'a> {
        Matrix::dense(&data[number * self.filters * width..], self.filters, width)
    }

    /// Calls `then` with the windows of `planes` at a range of places, which are whole rows of them.
    fn unfolded(&self, planes: &[f32], places: Range<usize>, then: impl FnOnce(Matrix)) -> Result<()> {
        let (rows, width) = (planes.len() / self.patches.pixels() * self.patches.taps(), self.patches.places[1]);
        if self.patches.is_identity() {
            then(Matrix::dense(planes, rows, self.patches.pixels()).columns(places));
        } else {
            let mut windows = Scratch::new(rows.saturating_mul(places.len()))?;
            self.patches.unfold(planes, places.start / width..places.end / width, &mut windows);
            then(Matrix::dense(&windows, rows, places.len()));
        }
        Ok(())
    }
}

/// An epilogue runs on each tile as it is finished, and needs an output of `f32`.
pub(super) fn forward(conv: &Conv, inputs: &[View], out: &mut Out, epilogue: Option<&Epilogue>) -> Result<()> {
    let plan = Plan::new(conv, inputs[0].shape(), inputs[1].shape())?;
    let (image, weight) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?);
    let bias = inputs.get(2).map(View::dense::<f32>).transpose()?;
    let (places, planes) = (plan.patches.count(), plan.channels * plan.patches.pixels());
    // A lone small image has few bands, so its filters are shared out as well.
    let filters = if plan.samples * plan.groups == 1 { plan.filters.min(128) } else { plan.filters };
    let size = [filters, plan.band_height(plan.channels) * plan.patches.places[1]];
    let mut out = out.staged::<f32>()?;
    let tiles = out.chunks_mut(plan.filters * places).enumerate().flat_map(|(number, out)| {
        MatrixMut::dense(out, plan.filters, places).tiles(size).map(move |tile| (number, tile))
    });
    pool::try_for_each(plan.work(), tiles, |(number, (mut tile, filters, places))| {
        let group = number % plan.groups;
        if let Some(bias) = &bias {
            filters
                .clone()
                .enumerate()
                .for_each(|(row, filter)| tile.row(row).fill(bias[group * plan.filters + filter]));
        }
        let weight = plan.group(&weight, group, plan.depth()).rows(filters);
        plan.unfolded(&image[number * planes..][..planes], places, |windows| {
            tile.product(weight, windows, 1.0, bias.is_some())
        })?;
        if let Some(epilogue) = epilogue {
            epilogue.finish_tile(&mut tile);
        }
        Ok(())
    })
}

pub(super) fn backward_input(conv: &Conv, grad: View, weight: View, out: &mut Out) -> Result<()> {
    let plan = Plan::new(conv, out.shape, weight.shape())?;
    let (grad, weight, mut out) = (grad.dense::<f32>()?, weight.dense::<f32>()?, out.staged::<f32>()?);
    let (pixels, taps, block) = (plan.patches.pixels(), plan.patches.taps(), plan.block());
    let blocks = out.chunks_mut(plan.channels * pixels).enumerate().flat_map(|(number, out)| {
        out.chunks_mut(block * pixels).enumerate().map(move |(i, planes)| (number, i * block, planes))
    });
    pool::try_for_each(plan.work(), blocks, |(number, channel, planes)| {
        let (rows, grad) = (planes.len() / pixels * taps, plan.group(&grad, number, plan.patches.count()));
        let weight =
            plan.group(&weight, number % plan.groups, plan.depth()).t().rows(channel * taps..channel * taps + rows);
        if plan.patches.is_identity() {
            MatrixMut::dense(planes, rows, pixels).product(weight, grad, 1.0, false);
            return Ok(());
        }
        planes.fill(0.0);
        for (band, places) in plan.bands(block) {
            interrupt::give_way()?;
            let mut windows = Scratch::new(rows.saturating_mul(places.len()))?;
            MatrixMut::dense(&mut windows, rows, places.len()).product(weight, grad.columns(places), 1.0, false);
            plan.patches.fold(&mut windows, band, planes);
        }
        Ok(())
    })
}

pub(super) fn backward_weight(conv: &Conv, grad: View, image: View, out: &mut Out) -> Result<()> {
    let plan = Plan::new(conv, image.shape(), out.shape)?;
    let (grad, image, mut out) = (grad.dense::<f32>()?, image.dense::<f32>()?, out.staged::<f32>()?);
    let (pixels, taps, block) = (plan.patches.pixels(), plan.patches.taps(), plan.block());
    let share = plan.samples.div_ceil(TASKS.div_ceil(plan.groups * plan.channels.div_ceil(block))).max(1);
    let mut partials = Scratch::<f32>::new(plan.samples.div_ceil(share) * out.len())?;
    let tiles = partials.chunks_mut(plan.filters * plan.depth()).enumerate().flat_map(|(number, partial)| {
        MatrixMut::dense(partial, plan.filters, plan.depth())
            .tiles([plan.filters, block * taps])
            .map(move |tile| (number, tile))
    });
    pool::try_for_each(plan.work(), tiles, |(number, (mut tile, _, columns))| {
        let (first, group, mut started) = (number / plan.groups * share, number % plan.groups, false);
        for number in (first..plan.samples.min(first + share)).map(|sample| sample * plan.groups + group) {
            let planes =
                &image[(number * plan.channels + columns.start / taps) * pixels..][..columns.len() / taps * pixels];
            for (_, places) in plan.bands(block) {
                interrupt::give_way()?;
                let grad = plan.group(&grad, number, plan.patches.count()).columns(places.clone());
                plan.unfolded(planes, places, |windows| tile.product(grad, windows.t(), 1.0, started))?;
                started = true;
            }
        }
        Ok(())
    })?;
    out.fill(0.0);
    partials.chunks(out.len()).for_each(|partial| edit(&mut out, [partial], |total, [x]| total + x));
    Ok(())
}
