//! The forward pass.

use std::ops::Range;

use super::super::chain::Epilogue;
use super::super::matrix::{Matrix, MatrixMut, ranges};
use super::super::pool;
use super::super::view::{Out, Scratch, View};
use super::depthwise::Depthwise;
use super::windows::Windows;
use super::winograd::Winograd;
use super::{Plan, TASKS};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::Conv;

/// A task that shares an image with others keeps at least this many filters, since each copies the windows again.
/// It keeps twice as many if the windows are slow to copy.
const FEWEST_FILTERS: usize = 64;
/// No task has more than this, so that its result stays in the cache from one block of channels to the next.
const MOST_FILTERS: usize = 384;

/// An epilogue runs on each tile as it is finished, and needs an output of `f32`.
pub(in super::super) fn forward(
    conv: &Conv,
    inputs: &[View],
    out: &mut Out,
    epilogue: Option<&Epilogue>,
) -> Result<()> {
    let plan = Plan::new(conv, inputs[0].shape(), inputs[1].shape(), out.dtype)?;
    let image = inputs[0].dense::<f32>()?;
    let weight = inputs[1].dense::<f32>()?;
    let bias = inputs.get(2).map(View::dense::<f32>).transpose()?;
    Forward { plan, image: &image, weight: &weight, bias: bias.as_deref(), epilogue }.run(&mut out.staged()?)
}

pub(super) struct Forward<'a> {
    pub plan: Plan,
    pub image: &'a [f32],
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Forward<'_> {
    pub(super) fn run(&self, out: &mut [f32]) -> Result<()> {
        if let Some(winograd) = Winograd::new(&self.plan, [self.image, self.weight]) {
            return winograd.forward(self, out);
        }
        match Depthwise::new(&self.plan) {
            Some(depthwise) => depthwise.forward(self.image, self.weight, self.bias, out, self.epilogue),
            None if self.plan.side_by_side() > 1 => self.side_by_side(out),
            None => self.by_bands(out),
        }
    }

    /// The filters in a task, when the images make this many tasks.
    fn filters_in_task(&self, tasks: usize) -> usize {
        let filters = self.plan.filters;
        let is_slow_to_copy = !self.plan.patches.is_shift() || self.plan.side_by_side() > 1;
        let fewest = if is_slow_to_copy { 2 * FEWEST_FILTERS } else { FEWEST_FILTERS };
        let mut parts = filters.div_ceil(MOST_FILTERS);
        while parts * tasks < TASKS && filters / (2 * parts) >= fewest {
            parts *= 2;
        }
        filters.div_ceil(parts)
    }

    /// The output is one matrix, with a row for each filter of each unit. A tile has part of a unit, or several.
    fn by_bands(&self, out: &mut [f32]) -> Result<()> {
        let plan = &self.plan;
        let units = plan.samples * plan.groups;
        let height = plan.window_band_height();
        let width = plan.patches.across.places;
        let bands = plan.patches.down.places.div_ceil(height);
        let rows = match self.filters_in_task(units * bands) {
            filters if filters < plan.filters => filters,
            filters => filters * pool::per_piece(plan.unit_work() / bands / 8).min(units.div_ceil(TASKS)),
        };
        let tiles = MatrixMut::dense(out, units * plan.filters, plan.patches.places()).tiles([rows, height * width]);
        pool::try_for_each(plan.work(), tiles, |(mut tile, rows, places)| {
            let mut windows = Windows::new(&plan.patches, places.start / width..places.end / width, plan.block(), 1)?;
            for unit in rows.start / plan.filters..rows.end.div_ceil(plan.filters) {
                let first = unit * plan.filters;
                let own = rows.start.max(first)..rows.end.min(first + plan.filters);
                let mut part = tile.part(own.start - rows.start..own.end - rows.start, 0..places.len());
                self.multiply(&mut part, &mut windows, unit..unit + 1, own.start - first..own.end - first)?;
            }
            self.epilogue.iter().for_each(|epilogue| epilogue.finish_tile(&mut tile));
            Ok(())
        })
    }

    /// The output is one matrix, with a row for each sample. There is one group.
    fn side_by_side(&self, out: &mut [f32]) -> Result<()> {
        let plan = &self.plan;
        let places = plan.patches.places();
        let together = plan.side_by_side();
        let filters = self.filters_in_task(plan.samples.div_ceil(together));
        let tiles = MatrixMut::dense(out, plan.samples, plan.filters * places).tiles([together, filters * places]);
        pool::try_for_each(plan.work(), tiles, |(mut tile, samples, columns)| {
            let filters = columns.start / places..columns.end / places;
            let count = filters.len();
            let width = samples.len() * places;
            let mut windows = Windows::new(&plan.patches, 0..plan.patches.down.places, plan.block(), samples.len())?;
            let mut sums = Scratch::new(count * width)?;
            self.multiply(&mut MatrixMut::dense(&mut sums, count, width), &mut windows, samples.clone(), filters)?;
            for slot in 0..samples.len() {
                let own = Matrix::dense(&sums, count, width).columns(slot * places..(slot + 1) * places);
                MatrixMut::dense(tile.row(slot), count, places).copy_from(own);
            }
            self.epilogue.iter().for_each(|epilogue| epilogue.finish_tile(&mut tile));
            Ok(())
        })
    }

    /// Sets `out` to the results of some filters, on units of one group.
    fn multiply(
        &self,
        out: &mut MatrixMut,
        windows: &mut Windows,
        units: Range<usize>,
        filters: Range<usize>,
    ) -> Result<()> {
        let plan = &self.plan;
        let group = units.start % plan.groups;
        if let Some(bias) = self.bias {
            let bias = &bias[group * plan.filters..][filters.clone()];
            bias.iter().enumerate().for_each(|(row, &bias)| out.row(row).fill(bias));
        }
        let weight = plan.by_filter(self.weight, group, plan.depth()).rows(filters);
        for channels in ranges(plan.channels, plan.block()) {
            if channels.start > 0 {
                interrupt::give_way()?;
            }
            let windows = windows.of(units.clone(), |unit| plan.planes(self.image, unit, &channels));
            let weight = weight.columns(plan.terms(&channels));
            out.product(weight, windows.widened_from(plan.dtype), 1.0, self.bias.is_some() || channels.start > 0);
        }
        Ok(())
    }
}
