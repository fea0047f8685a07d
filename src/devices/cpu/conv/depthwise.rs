//! Convolution in which each channel has one filter of its own, and its gradients.
//!
//! A vector holds the same pixel of several channels, so the vectors are full however small the image is, and whatever
//! the window's steps are. Planes are transposed into that form and back.

use std::ops::Range;

use super::super::chain::Epilogue;
use super::super::matrix::{Matrix, MatrixMut, ranges};
use super::super::pool;
use super::super::vectors::{Float, Vectors, with_vectors};
use super::super::view::Scratch;
use super::patches::Axis;
use super::{Plan, TASKS};
use crate::Result;
use crate::devices::interrupt;

/// With fewer channels the vectors would be mostly empty, and a larger image would not stay in the cache.
const FEWEST_CHANNELS: usize = 8;
const MOST_PIXELS: usize = 120 * 120;
/// The limit is lower where crops are shifts, since those make a product quicker.
const MOST_SHIFTED_PIXELS: usize = 64 * 64;
/// The sums that are kept in registers.
const SUMS: usize = 10;

pub(super) struct Depthwise<'a> {
    plan: &'a Plan,
    /// The size of the image with its padding, and where the image starts in it.
    padded: [usize; 2],
    first_pixel: usize,
    /// A kernel position at a place lies on the padded pixel that is the sum of their entries here.
    places: Vec<usize>,
    taps: Vec<usize>,
    lanes: usize,
}

/// One task's memory. Each holds a vector for each of its pixels, places or kernel positions.
struct Buffers {
    padded: Scratch<f32>,
    pixels: Scratch<f32>,
    places: Scratch<f32>,
    taps: Scratch<f32>,
}

impl<'a> Depthwise<'a> {
    /// Gives nothing for a convolution that is better done as a product.
    pub(super) fn new(plan: &'a Plan) -> Option<Self> {
        let [down, across] = [&plan.patches.down, &plan.patches.across];
        let padded = [down, across].map(padded_size);
        let is_depthwise = plan.channels == 1 && plan.filters == 1 && plan.groups >= FEWEST_CHANNELS;
        let most_pixels = if plan.patches.is_shift() { MOST_SHIFTED_PIXELS } else { MOST_PIXELS };
        if !is_depthwise || padded[0].saturating_mul(padded[1]) > most_pixels {
            return None;
        }
        let grid = |along: &dyn Fn(&Axis) -> Vec<usize>| {
            let columns = along(across);
            along(down).iter().flat_map(|row| columns.iter().map(move |column| row * padded[1] + column)).collect()
        };
        Some(Self {
            plan,
            padded,
            first_pixel: padding_before(down) * padded[1] + padding_before(across),
            places: grid(&|axis| (0..axis.places).map(|place| place * axis.step).collect()),
            taps: grid(&|axis| {
                axis.firsts.iter().map(|first| padding_before(axis).wrapping_add_signed(*first)).collect()
            }),
            lanes: with_vectors!(cpu => lanes(cpu)),
        })
    }

    pub(super) fn forward(
        &self,
        image: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        out: &mut [f32],
        epilogue: Option<&Epilogue>,
    ) -> Result<()> {
        self.for_each_block(out, self.places.len(), weight, epilogue, |buffers, sample, channels, out| {
            self.pad(self.planes(image, sample, &channels), buffers);
            let Buffers { padded, places, taps, .. } = buffers;
            let bias = bias.map_or(&[0.0][..], |bias| &bias[channels]);
            with_vectors!(cpu => correlate(cpu, padded, [&self.places, &self.taps], taps, Start::Each(bias), places));
            self.deinterleave(places, out);
        })
    }

    pub(super) fn backward_input(&self, grad: &[f32], weight: &[f32], out: &mut [f32]) -> Result<()> {
        self.for_each_block(out, self.plan.patches.pixels(), weight, None, |buffers, sample, channels, out| {
            let Buffers { padded, pixels, places, taps } = buffers;
            self.interleave(self.planes(grad, sample, &channels), places);
            padded.fill(0.0);
            with_vectors!(cpu => spread(cpu, padded, [&self.places, &self.taps], taps, places));
            self.for_each_row(padded, pixels, |padded, row| row.copy_from_slice(padded));
            self.deinterleave(pixels, out);
        })
    }

    /// Sets the gradient of some channels' filters, summed over some samples.
    pub(super) fn backward_weight(
        &self,
        [grad, image]: [&[f32]; 2],
        samples: Range<usize>,
        channels: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let mut buffers = self.buffers()?;
        for sample in samples {
            interrupt::give_way()?;
            self.pad(self.planes(image, sample, &channels), &mut buffers);
            let Buffers { padded, places, taps, .. } = &mut buffers;
            self.interleave(self.planes(grad, sample, &channels), places);
            with_vectors!(cpu => correlate(cpu, padded, [&self.taps, &self.places], places, Start::Own, taps));
        }
        self.deinterleave(&buffers.taps, out);
        Ok(())
    }

    /// The channels in a block.
    pub(super) fn block(&self) -> usize {
        self.lanes
    }

    /// Calls `task` with each block of each sample, and its planes in `out`. The buffers hold the block's filters.
    fn for_each_block(
        &self,
        out: &mut [f32],
        plane: usize,
        weight: &[f32],
        epilogue: Option<&Epilogue>,
        task: impl Fn(&mut Buffers, usize, Range<usize>, &mut [f32]) + Sync,
    ) -> Result<()> {
        let Plan { samples, groups, .. } = *self.plan;
        let blocks = groups.div_ceil(self.lanes);
        let block_work = self.places.len() * self.taps.len() + self.lanes * plane;
        let together = pool::per_piece(block_work / 8).min((samples * blocks).div_ceil(TASKS));
        let size = [together.min(samples), together.div_ceil(samples) * self.lanes * plane];
        let tiles = MatrixMut::dense(out, samples, groups * plane).tiles(size);
        pool::try_for_each(block_work.saturating_mul(samples * blocks), tiles, |(mut tile, samples, columns)| {
            let mut buffers = self.buffers()?;
            let first = columns.start / plane;
            for block in ranges(columns.len() / plane, self.lanes) {
                let channels = first + block.start..first + block.end;
                self.interleave(self.rows(weight, self.taps.len(), 0, &channels), &mut buffers.taps);
                for (row, sample) in samples.clone().enumerate() {
                    task(
                        &mut buffers,
                        sample,
                        channels.clone(),
                        &mut tile.row(row)[block.start * plane..block.end * plane],
                    );
                }
            }
            epilogue.iter().for_each(|epilogue| epilogue.finish_tile(&mut tile));
            Ok(())
        })
    }

    /// The padding and the kernel positions start as zeros. Lanes without a channel hold anything, and are not stored.
    fn buffers(&self) -> Result<Buffers> {
        let zeros = |vectors: usize| {
            let mut values = Scratch::new(vectors * self.lanes)?;
            values.fill(0.0);
            Ok(values)
        };
        Ok(Buffers {
            padded: zeros(self.padded[0] * self.padded[1])?,
            pixels: Scratch::new(self.plan.patches.pixels() * self.lanes)?,
            places: Scratch::new(self.places.len() * self.lanes)?,
            taps: zeros(self.taps.len())?,
        })
    }

    /// Some channels of a sample, as rows of this length.
    fn rows<'b>(&self, values: &'b [f32], len: usize, sample: usize, channels: &Range<usize>) -> Matrix<'b> {
        Matrix::dense(&values[(sample * self.plan.groups + channels.start) * len..], channels.len(), len)
    }

    /// One sample's planes of some channels, in a batch of images or of outputs.
    fn planes<'b>(&self, values: &'b [f32], sample: usize, channels: &Range<usize>) -> Matrix<'b> {
        self.rows(values, values.len() / (self.plan.samples * self.plan.groups), sample, channels)
    }

    /// Gives each row a lane of the vectors.
    fn interleave(&self, rows: Matrix, vectors: &mut [f32]) {
        let len = vectors.len() / self.lanes;
        MatrixMut::dense(vectors, len, self.lanes).part(0..len, 0..rows.height()).copy_from(rows.t());
    }

    /// Fills `rows` from the first lanes of the vectors.
    fn deinterleave(&self, vectors: &[f32], rows: &mut [f32]) {
        let len = vectors.len() / self.lanes;
        let count = rows.len() / len;
        MatrixMut::dense(rows, count, len).copy_from(Matrix::dense(vectors, len, self.lanes).columns(0..count).t());
    }

    fn pad(&self, planes: Matrix, buffers: &mut Buffers) {
        self.interleave(planes, &mut buffers.pixels);
        self.for_each_row(&mut buffers.padded, &mut buffers.pixels, |padded, row| padded.copy_from_slice(row));
    }

    /// Calls `visit` with each row of the image, in the padded pixels and in the plain ones.
    fn for_each_row(&self, padded: &mut [f32], pixels: &mut [f32], visit: impl Fn(&mut [f32], &mut [f32])) {
        let rows = if self.padded[1] == self.plan.patches.across.pixels { self.plan.patches.down.pixels } else { 1 };
        let len = rows * self.plan.patches.across.pixels * self.lanes;
        let padded_rows = padded[self.first_pixel * self.lanes..].chunks_mut(rows * self.padded[1] * self.lanes);
        padded_rows.zip(pixels.chunks_mut(len)).for_each(|(padded, row)| visit(&mut padded[..len], row));
    }
}

fn padding_before(axis: &Axis) -> usize {
    axis.firsts.iter().fold(0, |least, &first| first.min(least)).unsigned_abs()
}

/// The pixels along an axis, with the padding that the window reaches.
fn padded_size(axis: &Axis) -> usize {
    let last = axis.firsts.iter().fold(isize::MIN, |most, &first| first.max(most));
    let end = last + ((axis.places - 1) * axis.step + 1) as isize;
    padding_before(axis) + end.max(axis.pixels as isize) as usize
}

fn lanes<V: Vectors>(_: V) -> usize {
    V::LANES
}

/// What a sum starts from.
#[derive(Clone, Copy)]
enum Start<'a> {
    /// A value for each lane; the others are zero.
    Each(&'a [f32]),
    /// What the output holds.
    Own,
}

/// Checks that `padded` has a vector at each sum of two offsets.
fn check_reach<V: Vectors>(padded: &[f32], offsets: [&[usize]; 2]) {
    let greatest = offsets.map(|offsets| offsets.iter().fold(0, |most, &offset| most.max(offset)));
    assert!((greatest[0] + greatest[1] + 1) * V::LANES <= padded.len());
}

/// Computes `out[i] = start + Σ factors[j] * padded[outer[i] + inner[j]]`, where each element is a vector.
fn correlate<V: Vectors>(
    cpu: V,
    padded: &[f32],
    [outer, inner]: [&[usize]; 2],
    factors: &[f32],
    start: Start,
    out: &mut [f32],
) {
    check_reach::<V>(padded, [outer, inner]);
    cpu.enter(
        #[inline(always)]
        || {
            for (outer, out) in outer.chunks(SUMS).zip(out.chunks_mut(SUMS * V::LANES)) {
                // Sums past the last repeat it, and are not stored.
                let mut bases = [padded.as_ptr(); SUMS];
                for (number, base) in bases.iter_mut().enumerate() {
                    *base = base.wrapping_add(outer[number.min(outer.len() - 1)] * V::LANES);
                }
                let mut sums = [if let Start::Each(values) = start { cpu.load(values) } else { cpu.splat(0.0) }; SUMS];
                for (offset, factor) in inner.iter().zip(factors.chunks_exact(V::LANES)) {
                    let factor = cpu.load(factor);
                    for (sum, base) in sums.iter_mut().zip(bases) {
                        // SAFETY: `check_reach` found a vector here.
                        *sum = cpu.mul_add(factor, unsafe { f32::load(cpu, base.add(offset * V::LANES)) }, *sum);
                    }
                }
                for (number, sum) in sums.into_iter().enumerate() {
                    let Some(out) = out.get_mut(number * V::LANES..(number + 1) * V::LANES) else { break };
                    cpu.store(out, if let Start::Own = start { cpu.add(cpu.load(out), sum) } else { sum });
                }
            }
        },
    );
}

/// Computes `padded[outer[i] + inner[j]] += factors[j] * values[i]`, where each element is a vector.
fn spread<V: Vectors>(cpu: V, padded: &mut [f32], [outer, inner]: [&[usize]; 2], factors: &[f32], values: &[f32]) {
    /// The places that take each kernel position in turn, while their pixels stay in the L1 cache.
    const STRETCH: usize = 64;
    check_reach::<V>(padded, [outer, inner]);
    cpu.enter(
        #[inline(always)]
        || {
            for (outer, values) in outer.chunks(STRETCH).zip(values.chunks(STRETCH * V::LANES)) {
                for (offset, factor) in inner.iter().zip(factors.chunks_exact(V::LANES)) {
                    let factor = cpu.load(factor);
                    for (base, value) in outer.iter().zip(values.chunks_exact(V::LANES)) {
                        let first = (base + offset) * V::LANES;
                        // SAFETY: `check_reach` found a vector here.
                        let pixel = unsafe { padded.get_unchecked_mut(first..first + V::LANES) };
                        cpu.store(pixel, cpu.mul_add(factor, cpu.load(value), cpu.load(pixel)));
                    }
                }
            }
        },
    );
}
