//! The product for one row of input. The weights go from memory straight to registers.

use bytemuck::Zeroable;

use super::instructions::{Instructions, PARTS, Step};
use super::rounded::{Summary, add_group};
use super::strips::Sink;
use super::{Tile, write};

pub(super) fn multiply<I: Instructions>(cpu: I, Tile { x, weights, mut out, rows, .. }: Tile) {
    let (steps, summaries) = x.band::<1>(0, 0);
    for (first, out) in rows.step_by(I::LANES).zip(out.row(0).chunks_mut(I::LANES)) {
        let dots = Dots { cpu, steps, summaries, totals: Zeroable::zeroed() };
        let dots = weights.read(cpu, first, 0..summaries.len(), dots);
        write(&dots.totals, out);
    }
}

/// The products of a strip so far, and the input that is left.
struct Dots<'a, I: Instructions> {
    cpu: I,
    steps: &'a [[Step; 1]],
    summaries: &'a [[Summary; 1]],
    totals: I::Floats,
}

impl<I: Instructions> Sink<I> for Dots<'_, I> {
    const PREFETCHES: bool = true;

    #[inline(always)]
    fn group<const QUADS: usize>(&mut self, quads: [I::Words; QUADS], scale: I::Floats, minimum: Option<I::Floats>) {
        let cpu = self.cpu;
        let steps = self.steps.split_off(..QUADS / 2).expect("there is input for each weight");
        let [summary] = self.summaries.split_off_first().expect("there is input for each group");
        let mut chains = [cpu.start(0); PARTS];
        chains[0] = cpu.start(summary[0]);
        for (number, quad) in quads.into_iter().enumerate() {
            for (half, weights) in cpu.split(quad).into_iter().enumerate() {
                let part = number % 2 * 2 + half;
                let sums = &mut chains[part % I::CHAINS];
                *sums = cpu.accumulate(*sums, part, weights, &steps[number / 2][0]);
            }
        }
        let mut sums = cpu.finish(chains[0]);
        for &chain in &chains[1..I::CHAINS] {
            sums = cpu.add_words(sums, cpu.finish(chain));
        }
        self.totals = add_group(cpu, self.totals, sums, summary, scale, minimum);
    }
}
