//! An image's windows as a matrix, with a row for each kernel position of each channel and a column for each place.
//!
//! The rows overlap in memory: kernel positions that lie above each other read one crop, from different rows on. So a
//! 3 × 3 kernel copies each pixel three times, not nine, and one that slides along a signal copies each once.

use std::ops::Range;

use super::super::matrix::Matrix;
use super::super::simd::vectorized;
use super::super::view::Scratch;
use super::patches::{Axis, Crop, Patches};
use crate::Result;

/// The rows of pixels that some kernel positions share.
struct SharedRows {
    top: isize,
    rows: usize,
}

/// For each kernel position down the window, which shared rows it reads and how many of them it skips.
fn share_rows(down: &Axis, band: &Range<usize>, may_share: bool) -> (Vec<SharedRows>, Vec<[usize; 2]>) {
    let mut shared: Vec<SharedRows> = Vec::new();
    let mut readers = vec![[0, 0]; down.firsts.len()];
    let mut taps: Vec<usize> = (0..down.firsts.len()).collect();
    taps.sort_by_key(|&tap| (down.firsts[tap].rem_euclid(down.step as isize), down.firsts[tap]));
    for tap in taps {
        let top = down.firsts[tap] + (band.start * down.step) as isize;
        let skipped = shared.last().filter(|_| may_share).and_then(|last| {
            let distance = usize::try_from(top - last.top).ok()?;
            (distance.is_multiple_of(down.step) && distance / down.step < last.rows).then_some(distance / down.step)
        });
        if skipped.is_none() {
            shared.push(SharedRows { top, rows: 0 });
        }
        let last = shared.len() - 1;
        shared[last].rows = skipped.unwrap_or(0) + band.len();
        readers[tap] = [last, skipped.unwrap_or(0)];
    }
    (shared, readers)
}

/// Memory for the windows at a band of places, in one sample or in several side by side.
pub(super) struct Windows<'a> {
    patches: &'a Patches,
    /// Each crop, and where the first sample's lies among a channel's values.
    crops: Vec<(Crop, Range<usize>)>,
    channel_stride: usize,
    /// Where each row of the matrix starts.
    starts: Vec<usize>,
    /// The band's places, counted within a sample.
    places: Range<usize>,
    values: Scratch<f32>,
}

impl<'a> Windows<'a> {
    /// Room for up to so many channels and samples, at these rows of places.
    pub(super) fn new(patches: &'a Patches, band: Range<usize>, channels: usize, samples: usize) -> Result<Self> {
        let width = patches.across.places;
        let lefts = &patches.across.firsts;
        let (shared, readers) = share_rows(&patches.down, &band, samples == 1);
        let mut crops = Vec::with_capacity(shared.len() * lefts.len());
        let mut end = 0;
        for SharedRows { top, rows } in shared {
            for &left in lefts {
                crops.push((patches.crop([top, left], rows), end..end + rows * width));
                end += (samples * rows * width).next_multiple_of(8);
            }
        }
        // An odd number of cache lines, so that the channels do not compete for the same places in the cache.
        let channel_stride = end.next_multiple_of(16) | 16;
        let mut starts = Vec::with_capacity(channels * patches.taps());
        for channel in 0..channels {
            for &[shared, skipped] in &readers {
                let crops = &crops[shared * lefts.len()..][..lefts.len()];
                starts.extend(crops.iter().map(|(_, place)| channel * channel_stride + place.start + skipped * width));
            }
        }
        let is_needless = patches.is_identity() && samples == 1;
        let len = channels.saturating_mul(channel_stride).saturating_add(Matrix::PADDING);
        let values = Scratch::new(if is_needless { 0 } else { len })?;
        Ok(Self { patches, crops, channel_stride, starts, places: band.start * width..band.end * width, values })
    }

    /// The windows of some channels of each sample. `planes` gives those channels' planes, by a sample's number.
    pub(super) fn of<'b>(&'b mut self, samples: Range<usize>, planes: impl Fn(usize) -> &'b [f32]) -> Matrix<'b> {
        let Self { patches, crops, channel_stride, values, .. } = self;
        let pixels = patches.pixels();
        let channels = planes(samples.start).len() / pixels;
        if values.is_empty() {
            return Matrix::dense(planes(samples.start), channels, pixels).columns(self.places.clone());
        }
        let values: &mut [f32] = values;
        vectorized!(for (slot, sample) in samples.clone().enumerate() {
            let planes = planes(sample);
            for channel in 0..channels {
                let plane = &planes[channel * pixels..][..pixels];
                for (crop, place) in crops.iter() {
                    let first = channel * *channel_stride + place.start + slot * place.len();
                    patches.copy(crop, plane, &mut values[first..][..place.len()]);
                }
            }
        });
        Matrix::listed(values, &self.starts[..channels * patches.taps()], samples.len() * self.places.len())
    }
}
