//! The kernel of a large product. Each group makes a tile of the result, and each thread up to 8 by 8 of its elements,
//! in registers, in true `f32`.
//!
//! The factors pass through shared memory a few levels of the sum at a time. A thread loads its share of the next
//! levels, all at once and with no branch, before it multiplies the present ones, so the arithmetic hides the wait.

use super::kernel::{GROUP, Kernel, MAX_TURNS};
use super::lang::{F32, Operand, Value, fold, shared, split, synchronize, when};
use super::matmul::{Elements, Factor};
use super::reduce::{Combine, PLENTY, Sink, gather_parts};
use super::storage::LANES;
use crate::{DType, Result};

/// A group's threads form a square with this side.
const SIDE: usize = 16;
/// How much of the inner dimension a group holds at a time.
const DEPTH: usize = 8;
/// The inner dimension is not cut into parts shorter than this.
const SHORTEST_PART: usize = 256;

/// If whole sums would leave most of a GPU idle, they are cut into parts too.
pub(super) fn multiply(
    kernel: Kernel,
    [batch, m, n, k]: [usize; 4],
    left: Factor<impl Elements>,
    right: Factor<impl Elements>,
    sink: &Sink,
) -> Result<()> {
    let (gpu, results) = (kernel.gpu, batch * m * n);
    let most = if results >= 16 * PLENTY { 8 } else { 4 };
    let reach = [m, n].map(|size| size.div_ceil(SIDE).next_power_of_two().min(most));
    let tiles = [batch, m.div_ceil(SIDE * reach[0]), n.div_ceil(SIDE * reach[1])];
    let wanted = (PLENTY / GROUP / tiles.iter().product::<usize>()).max(1);
    let span = k.div_ceil(wanted).next_multiple_of(DEPTH).clamp(SHORTEST_PART, MAX_TURNS * DEPTH / 2);
    let parts = k.div_ceil(span);
    let partials = (parts > 1).then(|| gpu.scratch(DType::F32, &[parts, results])).transpose()?;

    let mut kernel = kernel.depending_on((reach, left.along_sum, left.run, right.along_sum, right.run));
    let store = partials.as_ref().map_or_else(|| sink.clone(), Sink::new).bind(&mut kernel);
    let group_flops = (2 * GROUP * reach[0] * reach[1] * span.min(k)) as u64;
    let grid = kernel.sizes([parts, tiles[0], tiles[1], tiles[2]]);
    let [m, n, k, span] = kernel.sizes([m, n, k, span]);
    kernel.sliced(group_flops).in_groups(parts * tiles.iter().product::<usize>(), move |group, thread| {
        let ([part, b, down, along], [y, x]) = (split(group, grid), [thread / SIDE, thread % SIDE]);
        let (start, end) = (part * span, (part * span + span).min(k));
        let above = Panel::new(&left, reach[0], [b, down, m, end, thread]);
        let beside = Panel::new(&right, reach[1], [b, along, n, end, thread]);

        // The loop carries the totals, and then what each panel is to be filled with next.
        let sums = reach[0] * reach[1];
        let fetch = |start| [above.fetch(start), beside.fetch(start)].concat();
        let initial = [vec![0.typed(F32); sums], fetch(start)].concat();
        let state = fold((start, end, DEPTH), initial, |start, mut totals| {
            let mut fetched = totals.split_off(sums).into_iter();
            above.fill(start, &mut fetched);
            beside.fill(start, &mut fetched);
            synchronize();
            let next = fetch(start + DEPTH);
            for level in 0..DEPTH {
                let (column, row) = (above.read(level, y), beside.read(level, x));
                for (number, total) in totals.iter_mut().enumerate() {
                    *total = column[number / reach[1]].mul_add(row[number % reach[1]], *total);
                }
            }
            synchronize();
            [totals, next].concat()
        });
        for (number, &total) in state[..sums].iter().enumerate() {
            let i = above.first + above.place(y, number / reach[1]);
            let j = beside.first + beside.place(x, number % reach[1]);
            when(i.lt(m) & j.lt(n), || store(((part * grid[1] + b) * m + i) * n + j, total));
        }
    })?;
    partials.map_or(Ok(()), |partials| gather_parts(gpu, Combine::Sum, &partials, sink))
}

/// The piece of one factor that a group holds in shared memory, as one thread sees it.
struct Panel<'a, F> {
    factor: &'a Factor<F>,
    values: Value,
    /// How many of its rows or columns of the result a thread has.
    reach: usize,
    batch: Value,
    /// The first row or column of the result that it serves, and how many the result has.
    first: Value,
    size: Value,
    /// The end of the group's part of the sum.
    end: Value,
    thread: Value,
}

impl<'a, F: Elements> Panel<'a, F> {
    fn new(factor: &'a Factor<F>, reach: usize, [batch, tile, size, end, thread]: [Value; 5]) -> Self {
        let values = shared(F32, DEPTH * Self::pitch(reach));
        Self { factor, values, reach, batch, first: tile * (SIDE * reach), size, end, thread }
    }

    /// Padded, so that threads which write down a column use different banks.
    fn pitch(reach: usize) -> usize {
        SIDE * reach + LANES
    }

    /// How many of the factor's runs it holds.
    fn runs(&self) -> usize {
        SIDE * self.reach * DEPTH / self.factor.run
    }

    /// The level and the place at which each of this thread's runs starts. Spare threads repeat those of others.
    fn share(&self) -> impl Iterator<Item = [Value; 2]> {
        let Factor { run, along_sum, .. } = *self.factor;
        let across = if along_sum { DEPTH / run } else { SIDE * self.reach / run };
        (0..self.runs()).step_by(GROUP).map(move |done| {
            let number = (self.thread + done) % self.runs();
            let (line, within) = (number / across, number % across * run);
            if along_sum { [within, line] } else { [line, within] }
        })
    }

    /// This thread's share of the levels from `start` on. What lies past an end is taken from before it.
    fn fetch(&self, start: Value) -> Vec<Value> {
        let Factor { run, along_sum, .. } = *self.factor;
        let (last_level, last_place) =
            if along_sum { (self.end - run, self.size - 1) } else { (self.end - 1, self.size - run) };
        let load = |[level, place]: [Value; 2]| {
            (self.factor.load)([self.batch, (self.first + place).min(last_place), (start + level).min(last_level)])
        };
        self.share().flat_map(load).collect()
    }

    /// Stores what was fetched for the levels from `start` on, with zeros past the end of the sum.
    fn fill(&self, start: Value, fetched: &mut impl Iterator<Item = Value>) {
        let pitch = Self::pitch(self.reach);
        let step = if self.factor.along_sum { pitch } else { 1 };
        for [level, place] in self.share() {
            let run: Vec<Value> = fetched.take(self.factor.run).collect();
            let store = || {
                for (lane, value) in run.into_iter().enumerate() {
                    self.values
                        .put(level * pitch + place + lane * step, value.unless((start + level).ge(self.end), 0.0));
                }
            };
            if self.runs() < GROUP { when(self.thread.lt(self.runs()), store) } else { store() }
        }
    }

    /// Where in the panel one of a thread's rows or columns is. They come in vectors, which shared memory gives at once.
    fn place(&self, own: Value, number: usize) -> Value {
        let run = self.reach.min(LANES);
        own * run + (number / run * SIDE * run + number % run)
    }

    fn read(&self, level: usize, own: Value) -> Vec<Value> {
        (0..self.reach)
            .map(|number| self.values.at(self.place(own, number) + level * Self::pitch(self.reach)))
            .collect()
    }
}
