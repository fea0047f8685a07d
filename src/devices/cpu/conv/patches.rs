//! Where a sliding window meets an image: copying the pixels under one kernel position, and adding them back.

use std::ops::Range;

use super::super::lanes::edit;
use super::super::number::Number;
use crate::Result;
use crate::ops::Window;

/// A crop of up to so many places is small.
const SMALL_CROP: usize = 64;
/// The limit is lower for a shift, which is quicker to copy.
const SMALL_SHIFT: usize = 16;

/// A window's travel along one axis.
pub(super) struct Axis {
    pub pixels: usize,
    pub places: usize,
    /// The pixels from one place to the next.
    pub step: usize,
    /// The pixel under each kernel position at the first place. One outside the image is padding.
    pub firsts: Vec<isize>,
}

impl Axis {
    /// Which of `count` places, from the pixel `first` on, are inside the image, and the pixel under the first of those.
    fn inside(&self, first: isize, count: usize) -> (Range<usize>, usize) {
        let places_before = |pixel: isize| ((pixel - first).max(0) as usize).div_ceil(self.step).min(count);
        let places = places_before(0)..places_before(self.pixels as isize);
        let pixel = first + (places.start * self.step) as isize;
        (places, pixel.max(0) as usize)
    }
}

/// A window on images of one size.
pub(super) struct Patches {
    pub down: Axis,
    pub across: Axis,
}

/// The pixels under one kernel position, at some whole rows of places.
pub(super) struct Crop {
    /// The rows and columns that are inside the image.
    rows: Range<usize>,
    columns: Range<usize>,
    first_pixel: usize,
    /// In a small crop, the pixel under each place, which is quicker to look up than rows are to copy. Padding is past
    /// the image's end.
    listed: Vec<usize>,
}

impl Patches {
    pub(super) fn new(window: &Window, image: [usize; 2]) -> Result<Self> {
        let places = window.places(image)?;
        let [down, across] = [0, 1].map(|axis| {
            let first = |tap: usize| (tap * window.dilation[axis]) as isize - window.padding[axis] as isize;
            let firsts = (0..window.kernel[axis]).map(first).collect();
            let step = if places[axis] == 1 { 1 } else { window.stride[axis] };
            Axis { pixels: image[axis], places: places[axis], step, firsts }
        });
        // An image of one row is taken as one column, which lies the same in memory and can be cut into bands.
        let is_lone_row = down.pixels == 1 && down.places == 1 && down.firsts == [0];
        Ok(if is_lone_row { Self { down: across, across: down } } else { Self { down, across } })
    }

    /// The window that finds, for each pixel, the places that read it. Each axis must have a step of 1, or one place.
    pub(super) fn reversed(&self) -> Option<Self> {
        let reverse = |axis: &Axis| {
            let firsts = axis.firsts.iter().map(|first| -first).collect();
            (axis.step == 1).then_some(Axis { pixels: axis.places, places: axis.pixels, step: 1, firsts })
        };
        Some(Self { down: reverse(&self.down)?, across: reverse(&self.across)? })
    }

    pub(super) fn taps(&self) -> usize {
        self.down.firsts.len() * self.across.firsts.len()
    }

    pub(super) fn pixels(&self) -> usize {
        self.down.pixels * self.across.pixels
    }

    pub(super) fn places(&self) -> usize {
        self.down.places * self.across.places
    }

    /// Whether the only crop is the image itself.
    pub(super) fn is_identity(&self) -> bool {
        [&self.down, &self.across].iter().all(|axis| axis.firsts == [0] && axis.step == 1 && axis.places == axis.pixels)
    }

    /// Whether a crop is the image shifted, so that it can be moved in one piece.
    #[inline(always)]
    pub(super) fn is_shift(&self) -> bool {
        self.down.step == 1 && self.across.step == 1 && self.across.places == self.across.pixels
    }

    /// The crop of so many rows whose first place is on the pixel `[top, left]`.
    pub(super) fn crop(&self, [top, left]: [isize; 2], height: usize) -> Crop {
        let width = self.across.places;
        let (rows, top) = self.down.inside(top, height);
        let (columns, left) = self.across.inside(left, width);
        let first_pixel = top.saturating_mul(self.across.pixels).saturating_add(left);
        let mut listed = Vec::new();
        if height * width <= if self.is_shift() { SMALL_SHIFT } else { SMALL_CROP } {
            listed.resize(height * width, usize::MAX);
            for (down, row) in rows.clone().enumerate() {
                for (across, column) in columns.clone().enumerate() {
                    let distance = down * self.down.step * self.across.pixels + across * self.across.step;
                    listed[row * width + column] = first_pixel + distance;
                }
            }
        }
        Crop { rows: if columns.is_empty() { 0..0 } else { rows }, columns, first_pixel, listed }
    }

    /// The crop of each kernel position, for a band of rows of places.
    pub(super) fn crops(&self, band: Range<usize>) -> Vec<Crop> {
        let shift = (band.start * self.down.step) as isize;
        let firsts =
            self.down.firsts.iter().flat_map(|top| self.across.firsts.iter().map(move |left| [top + shift, *left]));
        firsts.map(|first| self.crop(first, band.len())).collect()
    }

    /// A crop's places from the first that is inside the image to the last. There must be one.
    #[inline(always)]
    fn span(&self, crop: &Crop) -> Range<usize> {
        let width = self.across.places;
        crop.rows.start * width + crop.columns.start..(crop.rows.end - 1) * width + crop.columns.end
    }

    /// Clears the padding that lies between the image's rows in a span.
    #[inline(always)]
    fn clear_seams<C: Number>(&self, crop: &Crop, span: &mut [C]) {
        for column in crop.columns.len()..self.across.places {
            let mut place = column;
            while let Some(value) = span.get_mut(place) {
                *value = C::default();
                place += self.across.places;
            }
        }
    }

    /// Calls `visit` with each stretch of a span whose pixels are evenly spaced, its first pixel and their spacing.
    #[inline(always)]
    fn for_each_run<C>(&self, crop: &Crop, span: &mut [C], mut visit: impl FnMut(&mut [C], usize, usize)) {
        let row_step = self.down.step * self.across.pixels;
        if self.is_shift() {
            return visit(span, crop.first_pixel, 1);
        } else if self.across.places == 1 {
            return visit(span, crop.first_pixel, row_step);
        }
        for row in 0..crop.rows.len() {
            let run = &mut span[row * self.across.places..][..crop.columns.len()];
            visit(run, crop.first_pixel + row * row_step, self.across.step);
        }
    }

    /// Fills `out`, which has the crop's size, from a plane of the image.
    #[inline(always)]
    pub(super) fn copy<C: Number>(&self, crop: &Crop, plane: &[C], out: &mut [C]) {
        if !crop.listed.is_empty() {
            for (out, &pixel) in out.iter_mut().zip(&crop.listed) {
                *out = plane.get(pixel).copied().unwrap_or_default();
            }
            return;
        } else if crop.rows.is_empty() {
            return out.fill(C::default());
        }
        let span = self.span(crop);
        for padding in [0..span.start, span.end..out.len()] {
            // An empty fill would still be a call.
            if !padding.is_empty() {
                out[padding].fill(C::default());
            }
        }
        let out = &mut out[span];
        self.for_each_run(
            crop,
            out,
            #[inline(always)]
            |run, first, step| read_spaced(&plane[first..], step, run),
        );
        self.clear_seams(crop, out);
    }

    /// Adds each of `values`, which are spoiled, to the pixel that [`copy`](Self::copy) would have taken it from.
    #[inline(always)]
    pub(super) fn add_back(&self, crop: &Crop, values: &mut [f32], plane: &mut [f32]) {
        if !crop.listed.is_empty() {
            for (value, &pixel) in values.iter().zip(&crop.listed) {
                plane.get_mut(pixel).into_iter().for_each(|total| *total += value);
            }
            return;
        } else if crop.rows.is_empty() {
            return;
        }
        let values = &mut values[self.span(crop)];
        self.clear_seams(crop, values);
        self.for_each_run(
            crop,
            values,
            #[inline(always)]
            |run, first, step| add_spaced(run, step, &mut plane[first..]),
        );
    }
}

/// Fills `out` with every `step`th pixel.
#[inline(always)]
fn read_spaced<C: Number>(pixels: &[C], step: usize, out: &mut [C]) {
    const GROUP: usize = 8;
    match step {
        1 => out.copy_from_slice(&pixels[..out.len()]),
        2 if out.len() >= GROUP && pixels.len() >= 2 * out.len() => {
            // The last group overlaps the one before it.
            let last = out.len() - GROUP;
            for group in 0..out.len().div_ceil(GROUP) {
                let first = last.min(group * GROUP);
                let pixels: [C; 2 * GROUP] = pixels[2 * first..].as_chunks().0[0];
                out[first..].as_chunks_mut::<GROUP>().0[0] = std::array::from_fn(|i| pixels[2 * i]);
            }
        }
        _ => out.iter_mut().enumerate().for_each(|(i, out)| *out = pixels[i * step]),
    }
}

/// Adds `values` to every `step`th pixel.
#[inline(always)]
fn add_spaced(values: &[f32], step: usize, pixels: &mut [f32]) {
    match step {
        1 => edit(&mut pixels[..values.len()], [values], |total, [x]| total + x),
        2 if pixels.len() >= 2 * values.len() => {
            pixels.as_chunks_mut::<2>().0.iter_mut().zip(values).for_each(|([total, _], x)| *total += x);
        }
        _ => values.iter().enumerate().for_each(|(i, x)| pixels[i * step] += x),
    }
}
