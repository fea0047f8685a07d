//! The product for several rows of input. A panel of weights is unpacked once, into the nearest cache, for all of them.
//!
//! The next panel is prefetched during the multiplication. Unpacking is too quick to hide the time that memory takes.

use bytemuck::{Zeroable, cast_slice_mut};

use super::instructions::{Instructions, PARTS, Step, enabled};
use super::rounded::{BAND, Summary, add_group};
use super::strips::Sink;
use super::{Tile, write};
use crate::Result;
use crate::devices::cpu::simd::prefetch;
use crate::devices::cpu::view::Scratch;

/// So many strips lie side by side in a panel.
pub(super) const STRIPS: usize = 2;
/// The steps in a panel. They are whole blocks of any of GGUF's formats.
const DEPTH: usize = 64;
/// The prefetching of the next panel is spread over at most this many bands.
const PREFETCHING_BANDS: usize = 4;

/// The weights of each strip for one step.
type Weights<I> = [[<I as Instructions>::Words; PARTS]; STRIPS];
/// The scale and the minimum of each strip for one group.
type Factors<I> = [[<I as Instructions>::Floats; 2]; STRIPS];
/// The results of each strip for one row of input.
type Totals<I> = [<I as Instructions>::Floats; STRIPS];

pub(super) fn multiply<I: Instructions>(cpu: I, Tile { x, weights, mut out, inputs, rows }: Tile) -> Result<()> {
    let mut memory = Scratch::<I::Words>::new(STRIPS * (DEPTH * (PARTS + 2) + inputs.len()))?;
    let (steps, rest) = memory.split_at_mut(STRIPS * DEPTH * PARTS);
    let (factors, totals) = rest.split_at_mut(STRIPS * DEPTH * 2);
    let steps: &mut [Weights<I>] = cast_slice_mut(steps);
    let factors: &mut [Factors<I>] = cast_slice_mut(factors);
    let totals: &mut [Totals<I>] = cast_slice_mut(totals);
    let grouping = weights.grouping;
    let depth = DEPTH / grouping.steps();
    let prefetching_bands = inputs.len().div_ceil(BAND).min(PREFETCHING_BANDS);
    let panel_bytes = STRIPS * I::LANES * weights.rows.stride;
    let share = panel_bytes.div_ceil(grouping.count * prefetching_bands);
    for first_row in rows.clone().step_by(STRIPS * I::LANES) {
        totals.fill(Zeroable::zeroed());
        let mut ahead = weights.rows.bytes.as_ptr().wrapping_add(first_row * weights.rows.stride + panel_bytes);
        for first_group in (0..grouping.count).step_by(depth) {
            let groups = first_group..grouping.count.min(first_group + depth);
            for strip in 0..STRIPS {
                let filling = Filling { cpu, strip, steps: &mut *steps, factors: &mut *factors };
                weights.read(cpu, first_row + strip * I::LANES, groups.clone(), filling);
            }
            for (band, (row, totals)) in inputs.clone().step_by(BAND).zip(totals.chunks_mut(BAND)).enumerate() {
                let panel = Panel {
                    cpu,
                    steps,
                    factors: &factors[..groups.len()],
                    steps_in_group: grouping.steps(),
                    has_minimums: weights.rows.scheme.has_minimums(),
                    ahead,
                    share: if band < prefetching_bands { share } else { 0 },
                };
                ahead = ahead.wrapping_add(groups.len() * panel.share);
                match totals.len() {
                    1 => panel.multiply::<1>(x.band(row, first_group), totals),
                    2 => panel.multiply::<2>(x.band(row, first_group), totals),
                    3 => panel.multiply::<3>(x.band(row, first_group), totals),
                    4 => panel.multiply::<4>(x.band(row, first_group), totals),
                    _ => panel.multiply::<BAND>(x.band(row, first_group), totals),
                }
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            write(totals, &mut out.row(row)[first_row - rows.start..]);
        }
    }
    Ok(())
}

/// What is left to fill of one strip of a panel.
struct Filling<'a, I: Instructions> {
    cpu: I,
    strip: usize,
    steps: &'a mut [Weights<I>],
    factors: &'a mut [Factors<I>],
}

impl<I: Instructions> Sink<I> for Filling<'_, I> {
    const PREFETCHES: bool = false;

    #[inline(always)]
    fn group<const QUADS: usize>(&mut self, quads: [I::Words; QUADS], scale: I::Floats, minimum: Option<I::Floats>) {
        let steps = self.steps.split_off_mut(..QUADS / 2).expect("the panel has room");
        for (number, quad) in quads.into_iter().enumerate() {
            steps[number / 2][self.strip].as_chunks_mut().0[number % 2] = self.cpu.split(quad);
        }
        let factors = &mut self.factors.split_off_first_mut().expect("the panel has room")[self.strip];
        factors[0] = scale;
        if let Some(minimum) = minimum {
            factors[1] = minimum;
        }
    }
}

#[derive(Clone, Copy)]
struct Panel<'a, I: Instructions> {
    cpu: I,
    steps: &'a [Weights<I>],
    factors: &'a [Factors<I>],
    steps_in_group: usize,
    has_minimums: bool,
    /// What to prefetch, and how many bytes of it with each group.
    ahead: *const u8,
    share: usize,
}

impl<I: Instructions> Panel<'_, I> {
    /// Adds the panel's products with a band to the totals of its rows.
    #[inline(always)]
    fn multiply<const ROWS: usize>(self, band: (&[[Step; ROWS]], &[[Summary; ROWS]]), totals: &mut [Totals<I>]) {
        let Self { cpu, steps_in_group, .. } = self;
        let totals: &mut [Totals<I>; ROWS] = totals.try_into().expect("each row has its totals");
        enabled!(cpu, {
            let mut steps = self.steps.iter().zip(band.0);
            let mut ahead = self.ahead;
            for (factors, summaries) in self.factors.iter().zip(band.1) {
                prefetch(ahead, 0..self.share);
                ahead = ahead.wrapping_add(self.share);
                let mut sums = [[cpu.start(0); STRIPS]; ROWS];
                for row in 0..ROWS {
                    sums[row] = [cpu.start(summaries[row][0]); STRIPS];
                }
                for (weights, inputs) in steps.by_ref().take(steps_in_group) {
                    accumulate(cpu, &mut sums, 0, weights, inputs);
                    accumulate(cpu, &mut sums, 1, weights, inputs);
                    accumulate(cpu, &mut sums, 2, weights, inputs);
                    accumulate(cpu, &mut sums, 3, weights, inputs);
                }
                if self.has_minimums {
                    add_groups::<I, ROWS, true>(cpu, totals, &sums, summaries, factors);
                } else {
                    add_groups::<I, ROWS, false>(cpu, totals, &sums, summaries, factors);
                }
            }
        });
    }
}

#[inline(always)]
fn accumulate<I: Instructions, const ROWS: usize>(
    cpu: I,
    sums: &mut [[I::Sums; STRIPS]; ROWS],
    part: usize,
    weights: &Weights<I>,
    inputs: &[Step; ROWS],
) {
    for (sums, inputs) in sums.iter_mut().zip(inputs) {
        for (sums, weights) in sums.iter_mut().zip(weights) {
            *sums = cpu.accumulate(*sums, part, weights[part], inputs);
        }
    }
}

#[inline(always)]
fn add_groups<I: Instructions, const ROWS: usize, const HAS_MINIMUMS: bool>(
    cpu: I,
    totals: &mut [Totals<I>; ROWS],
    sums: &[[I::Sums; STRIPS]; ROWS],
    summaries: &[Summary; ROWS],
    factors: &Factors<I>,
) {
    for row in 0..ROWS {
        for (strip, &[scale, minimum]) in factors.iter().enumerate() {
            let total = &mut totals[row][strip];
            let sums = cpu.finish(sums[row][strip]);
            *total = add_group(cpu, *total, sums, &summaries[row], scale, HAS_MINIMUMS.then_some(minimum));
        }
    }
}
