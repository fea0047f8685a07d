//! Laying out an image's windows as the rows of a matrix, and adding them back.

use std::ops::Range;

use super::copy::read_run;
use super::lanes::edit;
use super::number::{Number, with_number};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;
use crate::ops::Window;

/// A window on images of one size.
pub(super) struct Patches {
    window: Window,
    pub image: [usize; 2],
    pub places: [usize; 2],
    /// For each axis and kernel position, what [`Window::inside`] gives.
    inside: [Vec<(Range<usize>, usize)>; 2],
}

/// Where one kernel position meets the image, within a band of places.
struct Overlap {
    /// Counted from the band's first row.
    rows: Range<usize>,
    columns: Range<usize>,
    first_pixel: usize,
}

impl Patches {
    pub(super) fn new(window: &Window, image: [usize; 2]) -> Result<Self> {
        let places = window.places(image)?;
        let inside = |axis: usize| {
            (0..window.kernel[axis]).map(|tap| window.inside(axis, tap, image[axis], places[axis])).collect()
        };
        Ok(Self { window: *window, image, places, inside: [inside(0), inside(1)] })
    }

    pub(super) fn taps(&self) -> usize {
        self.window.kernel[0] * self.window.kernel[1]
    }

    pub(super) fn pixels(&self) -> usize {
        self.image[0] * self.image[1]
    }

    pub(super) fn count(&self) -> usize {
        self.places[0] * self.places[1]
    }

    /// Whether unfolding would change nothing.
    pub(super) fn is_identity(&self) -> bool {
        self.taps() == 1 && self.window.stride == [1, 1] && self.window.padding == [0, 0]
    }

    /// Whether a row of the matrix is the image shifted, so that it can be moved in one piece.
    fn is_shift(&self) -> bool {
        self.window.stride == [1, 1] && self.places[1] == self.image[1]
    }

    #[inline(always)]
    fn overlaps(&self, band: Range<usize>) -> impl Iterator<Item = Option<Overlap>> {
        self.inside[0].iter().flat_map(move |(rows, top)| {
            let (start, end) = (rows.start.max(band.start), rows.end.min(band.end));
            let (row, first) = (top + (start - rows.start) * self.window.stride[0], band.start);
            self.inside[1].iter().map(move |(columns, left)| {
                (start < end && !columns.is_empty()).then(|| Overlap {
                    rows: start - first..end - first,
                    columns: columns.clone(),
                    first_pixel: row * self.image[1] + left,
                })
            })
        })
    }

    /// The part of a matrix row from an overlap's first element to its last, with the padding between cleared.
    #[inline(always)]
    fn span(&self, overlap: &Overlap) -> Range<usize> {
        let width = self.places[1];
        overlap.rows.start * width + overlap.columns.start..(overlap.rows.end - 1) * width + overlap.columns.end
    }

    /// Clears the padding that lies between the image rows of a span.
    #[inline(always)]
    fn clear_seams<C: Number>(&self, overlap: &Overlap, span: &mut [C]) {
        for column in overlap.columns.len()..self.places[1] {
            (column..span.len()).step_by(self.places[1]).for_each(|place| span[place] = C::default());
        }
    }

    /// Fills `matrix` with a row for each kernel position of each plane, and a column for each place in the band.
    pub(super) fn unfold<C: Number>(&self, planes: &[C], band: Range<usize>, matrix: &mut [C]) {
        let (width, [down, across], len) = (self.places[1], self.window.stride, band.len() * self.places[1]);
        for (tap, overlap) in self.overlaps(band).enumerate() {
            for (plane, rows) in planes.chunks(self.pixels()).zip(matrix.chunks_mut(self.taps() * len)) {
                let out = &mut rows[tap * len..][..len];
                match &overlap {
                    None => out.fill(C::default()),
                    Some(overlap) if self.is_shift() => {
                        let span = self.span(overlap);
                        out[..span.start].fill(C::default());
                        out[span.end..].fill(C::default());
                        let out = &mut out[span];
                        out.copy_from_slice(&plane[overlap.first_pixel..][..out.len()]);
                        self.clear_seams(overlap, out);
                    }
                    Some(overlap) => {
                        out.fill(C::default());
                        for (i, row) in overlap.rows.clone().enumerate() {
                            let pixels = &plane[overlap.first_pixel + i * down * self.image[1]..];
                            read_run(pixels, across, &mut out[row * width..][overlap.columns.clone()]);
                        }
                    }
                }
            }
        }
    }

    /// Adds each element of `matrix`, which is spoiled, to the pixel that `unfold` would have taken it from.
    pub(super) fn fold(&self, matrix: &mut [f32], band: Range<usize>, planes: &mut [f32]) {
        let (width, [down, across], len) = (self.places[1], self.window.stride, band.len() * self.places[1]);
        for (tap, overlap) in self.overlaps(band).enumerate() {
            let Some(overlap) = overlap else { continue };
            vectorized!(
                for (plane, rows) in planes.chunks_mut(self.pixels()).zip(matrix.chunks_mut(self.taps() * len)) {
                    let values = &mut rows[tap * len..][..len];
                    if self.is_shift() {
                        let values = &mut values[self.span(&overlap)];
                        self.clear_seams(&overlap, values);
                        edit(&mut plane[overlap.first_pixel..][..values.len()], [values], |total, [x]| total + x);
                        continue;
                    }
                    for (i, row) in overlap.rows.clone().enumerate() {
                        let pixels = plane[overlap.first_pixel + i * down * self.image[1]..].iter_mut().step_by(across);
                        pixels.zip(&values[row * width..][overlap.columns.clone()]).for_each(|(total, x)| *total += x);
                    }
                }
            );
        }
    }
}

pub(super) fn unfold(window: &Window, x: View, out: &mut Out) -> Result<()> {
    let patches = Patches::new(window, [x.shape()[2], x.shape()[3]])?;
    let (pixels, len) = (patches.pixels(), patches.taps() * patches.count());
    with_number!(x.dtype, C => {
        let planes = x.dense::<C>()?;
        pool::for_each_row(&mut out.staged::<C>()?, len, len, |plane, out| {
            patches.unfold(&planes[plane * pixels..][..pixels], 0..patches.places[0], out);
        });
    });
    Ok(())
}

pub(super) fn fold(window: &Window, x: View, out: &mut Out) -> Result<()> {
    let patches = Patches::new(window, [out.shape[2], out.shape[3]])?;
    let (len, mut out) = (patches.taps() * patches.count(), out.staged::<f32>()?);
    pool::try_for_each(x.layout.elements(), out.chunks_mut(patches.pixels()).enumerate(), |(number, plane)| {
        let mut matrix = super::view::Scratch::new(len)?;
        x.read(number * len, &mut matrix);
        plane.fill(0.0);
        patches.fold(&mut matrix, 0..patches.places[0], plane);
        Ok(())
    })
}
