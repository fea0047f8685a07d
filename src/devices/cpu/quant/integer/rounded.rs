//! The input of a product, rounded to 16-bit integers with a scale for each group.

use bytemuck::{bytes_of, cast, cast_slice_mut, pod_read_unaligned};

use super::Grouping;
use super::instructions::{Instructions, Step, enabled};
use crate::Result;
use crate::devices::cpu::pool;
use crate::devices::cpu::view::Scratch;
use crate::quant::encode::peak;

/// So many rows of the input are interleaved, and multiplied together. AVX2 has no registers for more sums.
pub(super) const BAND: usize = 5;

/// What goes with a group of one row: the integer that its sums start from, its scale, and the sum of its values.
pub(super) type Summary = [u32; 3];

/// Adds a group's products to `total`, from the sums of their integers.
#[inline(always)]
pub(super) fn add_group<I: Instructions>(
    cpu: I,
    total: I::Floats,
    sums: I::Words,
    [_, input_scale, input_sum]: &Summary,
    scale: I::Floats,
    minimum: Option<I::Floats>,
) -> I::Floats {
    let scale = cpu.multiply(scale, cast(cpu.splat(*input_scale)));
    let scaled = cpu.multiply(cpu.to_floats(sums), scale);
    match minimum {
        Some(minimum) => cpu.add(total, cpu.subtract(scaled, cpu.multiply(minimum, cast(cpu.splat(*input_sum))))),
        None => cpu.add(total, scaled),
    }
}

/// The rows lie in bands, of which the last may have fewer. In a band, each step or summary is there for every row
/// before the next one is.
pub(super) struct Rounded {
    steps: Scratch<Step>,
    summaries: Scratch<Summary>,
    grouping: Grouping,
}

impl Rounded {
    pub(super) fn new<I: Instructions>(cpu: I, x: &[f32], width: usize, grouping: Grouping) -> Result<Self> {
        let groups = x.len() / width * grouping.count;
        let mut steps = Scratch::new(groups * grouping.steps())?;
        let mut summaries = Scratch::new(groups)?;
        let in_band = BAND * grouping.count;
        let bands = steps.chunks_mut(in_band * grouping.steps()).zip(summaries.chunks_mut(in_band));
        pool::for_each(2 * x.len(), x.chunks(BAND * width).zip(bands), |(x, (steps, summaries))| match grouping.size {
            8 => enabled!(cpu, round_band::<I, 8>(cpu, x, width, grouping, steps, summaries)),
            16 => enabled!(cpu, round_band::<I, 16>(cpu, x, width, grouping, steps, summaries)),
            _ => enabled!(cpu, round_band::<I, 32>(cpu, x, width, grouping, steps, summaries)),
        });
        Ok(Self { steps, summaries, grouping })
    }

    /// The band that starts at this row and has so many, from one of its groups on.
    #[inline(always)]
    pub(super) fn band<const ROWS: usize>(&self, row: usize, group: usize) -> (&[[Step; ROWS]], &[[Summary; ROWS]]) {
        let first = row * self.grouping.count + group * ROWS;
        (self.steps[first * self.grouping.steps()..].as_chunks().0, self.summaries[first..].as_chunks().0)
    }
}

#[inline(always)]
fn round_band<I: Instructions, const SIZE: usize>(
    cpu: I,
    x: &[f32],
    width: usize,
    grouping: Grouping,
    steps: &mut [Step],
    summaries: &mut [Summary],
) {
    let rows = x.len() / width;
    let mut padded = [0.0; SIZE];
    let mut codes = [0; SIZE];
    for (row, values) in x.chunks(width).enumerate() {
        // In one pass, each group would wait for its divisions. Until the second, a summary holds their results.
        for (group, range) in grouping.ranges(width).enumerate() {
            let [scale, inverse] = scale_of(whole(&values[range], &mut padded));
            summaries[group * rows + row] = [0, scale.to_bits(), inverse.to_bits()];
        }
        for (group, range) in grouping.ranges(width).enumerate() {
            let summary = &mut summaries[group * rows + row];
            let [_, scale, inverse]: [f32; 3] = cast(*summary);
            let (mut sum, mut shortfall) = (0, 0);
            for (code, value) in codes.iter_mut().zip(whole(&values[range], &mut padded)) {
                *code = nearest(value * inverse);
                sum += i32::from(*code);
                shortfall += I::shortfall(*code);
            }
            for (step, codes) in codes.as_chunks::<8>().0.iter().enumerate() {
                steps[(group * SIZE / 8 + step) * rows + row] = cast(*codes);
            }
            let start = shortfall - grouping.zero * sum;
            *summary = [start as u32, (scale * grouping.unit).to_bits(), (sum as f32 * scale).to_bits()];
        }
    }
    // The weights' codes and the instructions each have an order of their own.
    let order = cpu.repeat(I::INPUT_ORDER.map(|byte| 2 * grouping.order[usize::from(byte / 2)] + byte % 2));
    let mut vectors = cast_slice_mut::<_, u8>(steps).chunks_exact_mut(4 * I::LANES);
    for vector in &mut vectors {
        vector.copy_from_slice(bytes_of(&cpu.shuffle(pod_read_unaligned(vector), order)));
    }
    for step in vectors.into_remainder().as_chunks_mut().0 {
        *step = pod_read_unaligned(&bytes_of(&cpu.shuffle(cpu.repeat(*step), order))[..16]);
    }
}

/// A group's values, with zeros after them if they are too few.
#[inline(always)]
fn whole<'a, const SIZE: usize>(values: &'a [f32], padded: &'a mut [f32; SIZE]) -> &'a [f32; SIZE] {
    if let Some(whole) = values.first_chunk() {
        return whole;
    }
    *padded = [0.0; SIZE];
    padded[..values.len()].copy_from_slice(values);
    padded
}

/// A group's scale, and what its values are multiplied by to round them. The scale is not finite if any value is not.
#[inline(always)]
fn scale_of<const SIZE: usize>(values: &[f32; SIZE]) -> [f32; 2] {
    let peak = peak(values);
    let scale = if peak < 1e-33 { 1e-33 } else { peak } / 32767.0;
    // With zeros, the least scale would make subnormal products, which are slow.
    [if peak == 0.0 { 0.0 } else { scale }, scale.recip()]
}

#[inline(always)]
fn nearest(value: f32) -> i16 {
    /// Adding this leaves the nearest integer in the lowest bits.
    const SHIFT: f32 = 12_582_912.0;
    (value + SHIFT).to_bits() as i16
}
