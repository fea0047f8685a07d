//! Resizing 8-bit images with antialiasing. The arithmetic is in fixed point, and gives the bytes that PyTorch gives.

use std::ops::Range;

use super::Pixels;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Filter {
    Bilinear,
    Bicubic,
}

impl Filter {
    fn radius(self) -> f64 {
        if self == Self::Bilinear { 1.0 } else { 2.0 }
    }

    fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Bilinear, x) => (1.0 - x).max(0.0),
            (Self::Bicubic, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x @ ..2.0) => -0.5 * (((x - 5.0) * x + 8.0) * x - 4.0),
            (Self::Bicubic, _) => 0.0,
        }
    }
}

/// Along one dimension: the pixels of the source that are resized, their number afterwards, and those that are then kept.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub source: Range<usize>,
    pub resized: usize,
    pub kept: Range<usize>,
}

/// For each kept pixel, the first source pixel that it is made of and the weights from there on.
struct Taps {
    pixels: Vec<(usize, Vec<i32>)>,
    /// The weights' bits after the binary point.
    precision: u32,
}

impl Taps {
    fn new(cut: &Cut, filter: Filter) -> Self {
        let step = cut.source.len() as f64 / cut.resized as f64;
        let spread = step.max(1.0);
        let weights_of = |pixel: usize| {
            let center = step * (pixel as f64 + 0.5);
            let first = (center - filter.radius() * spread + 0.5) as usize;
            let end = ((center + filter.radius() * spread + 0.5) as usize).min(cut.source.len());
            let weights = (first..end).map(move |source| filter.weight((source as f64 - center + 0.5) / spread));
            let total: f64 = weights.clone().sum();
            (cut.source.start + first, weights.map(move |weight| weight / total))
        };
        // The most bits that let every weight fit an `i16`. The largest weights are among these pixels'.
        let edges = (0..cut.resized.min(4)).chain(cut.resized.saturating_sub(4)..cut.resized);
        let largest = edges.chain(cut.kept.clone()).flat_map(|pixel| weights_of(pixel).1).fold(0.0, f64::max);
        let precision = (1..22).find(|bits| largest * f64::from(2 << bits) + 0.5 >= 32_768.0).unwrap_or(22);
        let fixed = |pixel| {
            let (first, weights) = weights_of(pixel);
            (first, weights.map(|weight| (weight * f64::from(1 << precision)).round() as i32).collect())
        };
        Self { pixels: cut.kept.clone().map(fixed).collect(), precision }
    }

    fn rounded(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.precision - 1))) >> self.precision).clamp(0, 255) as u8
    }

    /// The source pixels that any kept one is made of.
    fn reach(&self) -> Range<usize> {
        let start = self.pixels.first().map_or(0, |(first, _)| *first);
        start..self.pixels.last().map_or(0, |(first, weights)| first + weights.len())
    }
}

/// Resizes along the rows and then along the columns. The cuts are for the height and the width.
pub(super) fn resample(image: &Pixels, [vertical, horizontal]: &[Cut; 2], filter: Filter) -> Pixels {
    let channels = image.channels;
    let across = Taps::new(horizontal, filter);
    let down = Taps::new(vertical, filter);
    let width = horizontal.kept.len();
    let reach = down.reach();
    let mut narrowed = Vec::with_capacity(reach.len() * width * channels);
    for row in image.bytes.chunks_exact(image.size[1] * channels).take(reach.end).skip(reach.start) {
        for (first, weights) in &across.pixels {
            let mut sums = [0; 3];
            for (pixel, weight) in row[first * channels..].chunks_exact(channels).zip(weights) {
                sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += weight * i32::from(value));
            }
            narrowed.extend(sums[..channels].iter().map(|&sum| across.rounded(sum)));
        }
    }
    let mut bytes = Vec::with_capacity(vertical.kept.len() * width * channels);
    let mut sums = vec![0; width * channels];
    for (first, weights) in &down.pixels {
        sums.fill(0);
        for (row, weight) in narrowed.chunks_exact(width * channels).skip(first - reach.start).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * i32::from(value));
        }
        bytes.extend(sums.iter().map(|&sum| down.rounded(sum)));
    }
    Pixels { bytes, size: [vertical.kept.len(), width], channels }
}
