//! Convolution as matrix products of the weights, as they lie, with [`Windows`] that stay in the cache.
//!
//! A task takes a band of an image, or several small images side by side, and a block of the channels at a time.
//! [`depthwise`] has kernels for the convolutions whose products would have only one row, and [`winograd`] for those of
//! 3 × 3 with many channels.

mod backward;
mod depthwise;
mod forward;
mod patches;
mod transforms;
mod unfold;
mod windows;
mod winograd;

use std::ops::Range;

pub(super) use self::backward::{backward_input, backward_weight};
pub(super) use self::forward::forward;
use self::patches::Patches;
pub(super) use self::unfold::{fold, unfold};
use super::matrix::{self, Matrix, MatrixMut, ranges};
use super::view::Scratch;
use crate::Result;
use crate::ops::{Conv, DType, Dims};

/// The elements of the windows to aim for in one band, and the fewest places that keep a product efficient.
const BAND_ELEMENTS: usize = 1 << 15;
const BAND_PLACES: usize = 192;
/// A block of channels has up to so many rows of windows.
const BLOCK_ROWS: usize = 384;
/// Work is cut further, at some cost, until there are this many tasks.
const TASKS: usize = 8;

/// A convolution's sizes. A *unit* is one group of one sample, and units are numbered in the order in which they lie.
struct Plan {
    patches: Patches,
    samples: usize,
    groups: usize,
    /// Input channels and filters in each group.
    channels: usize,
    filters: usize,
    /// What the operands were widened from.
    dtype: DType,
}

impl Plan {
    fn new(conv: &Conv, image: &Dims, weight: &Dims, dtype: DType) -> Result<Self> {
        let patches = Patches::new(&conv.window, [image[2], image[3]])?;
        let groups = conv.groups;
        Ok(Self { patches, samples: image[0], groups, channels: weight[1], filters: weight[0] / groups, dtype })
    }

    /// The elements in one filter.
    fn depth(&self) -> usize {
        self.channels * self.patches.taps()
    }

    fn unit_work(&self) -> usize {
        matrix::work(self.filters, self.patches.places(), self.depth())
    }

    fn work(&self) -> usize {
        self.unit_work().saturating_mul(self.samples * self.groups)
    }

    /// The channels in a block.
    fn block(&self) -> usize {
        let most = (BLOCK_ROWS / self.patches.taps()).max(1);
        self.channels.div_ceil(self.channels.div_ceil(most).max(1)).max(1)
    }

    /// How many samples are taken side by side. A small image alone would not fill the vectors, or repay reading the
    /// weights.
    fn side_by_side(&self) -> usize {
        let is_worth_copying = self.groups == 1 && self.filters >= 16;
        let wanted = if is_worth_copying { (BAND_PLACES + BAND_PLACES / 8) / self.patches.places() } else { 1 };
        wanted.min(self.samples).max(1)
    }

    /// The rows of places in a band, when each place takes this many elements.
    fn band_height(&self, elements: usize) -> usize {
        let places = (BAND_ELEMENTS / elements.max(self.filters.min(64))).max(BAND_PLACES);
        let bands = (self.patches.places() / places).max(1);
        // Few tasks are shared out evenly only if their number is a power of two.
        let bands = if self.samples * self.groups < TASKS && bands < 16 { bands.next_power_of_two() } else { bands };
        self.patches.down.places.div_ceil(bands)
    }

    /// The rows of places in a band of a block's [`Windows`](windows::Windows).
    fn window_band_height(&self) -> usize {
        let [down, across] = [&self.patches.down, &self.patches.across];
        self.band_height(self.block() * across.firsts.len() * down.firsts.len().min(down.step))
    }

    /// Each band's rows of places, and the places themselves.
    fn bands(&self, height: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let width = self.patches.across.places;
        ranges(self.patches.down.places, height).map(move |rows| (rows.clone(), rows.start * width..rows.end * width))
    }

    /// The planes of some channels of a unit.
    fn planes<'a>(&self, image: &'a [f32], unit: usize, channels: &Range<usize>) -> &'a [f32] {
        let pixels = self.patches.pixels();
        &image[(unit * self.channels + channels.start) * pixels..][..channels.len() * pixels]
    }

    /// One group's filters, or one unit's output: a matrix with a row for each filter.
    fn by_filter<'a>(&self, data: &'a [f32], number: usize, width: usize) -> Matrix<'a> {
        Matrix::dense(&data[number * self.filters * width..], self.filters, width).widened_from(self.dtype)
    }

    /// The outputs of these samples, side by side in one matrix. Those of several are copied into `memory`.
    fn joined<'a>(&self, outputs: &'a [f32], samples: Range<usize>, group: usize, memory: &'a mut [f32]) -> Matrix<'a> {
        let places = self.patches.places();
        if samples.len() == 1 {
            return self.by_filter(outputs, samples.start * self.groups + group, places);
        }
        let width = samples.len() * places;
        for (slot, planes) in outputs.chunks(self.filters * places).skip(samples.start).take(samples.len()).enumerate()
        {
            let mut joined = MatrixMut::dense(memory, self.filters, width);
            joined
                .part(0..self.filters, slot * places..(slot + 1) * places)
                .copy_from(self.by_filter(planes, 0, places));
        }
        self.by_filter(memory, 0, width)
    }

    /// Memory for [`joined`](Self::joined).
    fn memory_to_join(&self, samples: usize) -> Result<Scratch<f32>> {
        Scratch::new(if samples > 1 { self.filters * samples * self.patches.places() } else { 0 })
    }

    /// The elements of a filter that belong to some channels.
    fn terms(&self, channels: &Range<usize>) -> Range<usize> {
        channels.start * self.patches.taps()..channels.end * self.patches.taps()
    }
}
