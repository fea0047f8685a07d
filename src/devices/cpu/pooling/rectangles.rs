//! Walking the rectangles of input pixels that pooling combines, in several planes at once.
//!
//! A band of rows is transposed so that each pixel is a vector, with a lane for each plane. Then the window, stride and
//! padding make no difference to how well the loops vectorize.

use std::ops::Range;

use bytemuck::Pod;

use crate::Result;
use crate::devices::cpu::columns::transpose_part;
use crate::devices::cpu::pieces::Spare;
use crate::devices::cpu::pool;

/// The planes that are pooled together, unless there are [too few](Rectangles::takes_planes_singly).
pub(super) const PLANES: usize = 8;
/// A band of more pixels than this is not given lanes for planes that do not exist.
const LARGE_BAND: usize = 1 << 14;
/// A band of this many pixels stays in the L1 cache.
const BAND_PIXELS: usize = 512;
/// Bands overlap where windows do, so each has at least this many rows of results.
const FEWEST_ROWS: usize = 4;

/// For each place in the output, the rectangle of the input that it is made from.
pub(super) struct Rectangles {
    /// The input's height and width.
    pub image: [usize; 2],
    /// The input rows for each output row. Neither their starts nor their ends ever decrease.
    pub down: Vec<Range<usize>>,
    /// The same for columns.
    pub across: Vec<Range<usize>>,
}

/// The input for some rows of the output, in `L` planes.
pub(super) struct Band<'a, T, const L: usize> {
    pub pixels: &'a mut [[T; L]],
    /// Which rows of the input it has.
    pub input_rows: Range<usize>,
    pub output_rows: Range<usize>,
}

impl Rectangles {
    pub(super) fn pixels(&self) -> usize {
        self.image[0] * self.image[1]
    }

    pub(super) fn places(&self) -> usize {
        self.down.len() * self.across.len()
    }

    /// Cheap operations for one plane.
    pub(super) fn work(&self) -> usize {
        let [rows, columns] = [&self.down, &self.across].map(|axis| axis.iter().map(Range::len).sum::<usize>());
        rows.saturating_mul(columns).max(self.pixels()).max(self.places())
    }

    /// The planes in one piece of a loop, which takes `lanes` of them at a time.
    pub(super) fn piece_planes(&self, lanes: usize) -> usize {
        pool::per_piece(self.work()).next_multiple_of(lanes)
    }

    /// The rows of results in a band.
    fn band_rows(&self) -> usize {
        (BAND_PIXELS * self.down.len() / self.pixels().max(self.places())).max(FEWEST_ROWS)
    }

    /// Whether there are so few planes, and such large bands, that the empty lanes would take much memory.
    pub(super) fn takes_planes_singly(&self, planes: usize) -> bool {
        let bands = self.down.len().div_ceil(self.band_rows());
        planes < PLANES && self.pixels().max(self.places()) > LARGE_BAND * bands
    }

    /// Visits the bands of up to `L` planes.
    pub(super) fn for_each_band<T: Pod, const L: usize>(
        &self,
        planes: &[T],
        spare: &mut Spare<T>,
        mut visit: impl FnMut(Band<T, L>) -> Result<()>,
    ) -> Result<()> {
        let count = planes.len() / self.pixels();
        let width = self.image[1];
        let band_rows = self.band_rows();
        for (number, down) in self.down.chunks(band_rows).enumerate() {
            let input_rows = down[0].start..down[down.len() - 1].end;
            let len = input_rows.len() * width;
            let pixels = spare.take(len * L)?;
            if count < L {
                // Whatever the memory held might be slow to compute with.
                pixels.fill(T::zeroed());
            }
            transpose_part([count, len], &planes[input_rows.start * width..], self.pixels(), pixels, L);
            let output_rows = number * band_rows..number * band_rows + down.len();
            visit(Band { pixels: pixels.as_chunks_mut().0, input_rows, output_rows })?;
        }
        Ok(())
    }

    /// The places that a band has results for.
    pub(super) fn places_of<T, const L: usize>(&self, band: &Band<T, L>) -> Range<usize> {
        band.output_rows.start * self.across.len()..band.output_rows.end * self.across.len()
    }

    /// Folds each of a band's rectangles in row-major order. `start` is given the number in the plane of the first
    /// pixel, and `step` that of each. `finish` is given the number of the rectangle in the band.
    #[inline(always)]
    pub(super) fn fold<T, A, const L: usize>(
        &self,
        band: &Band<T, L>,
        start: impl Fn(usize) -> A,
        step: impl Fn(A, &[T; L], usize) -> A,
        mut finish: impl FnMut(usize, A),
    ) {
        let width = self.image[1];
        let skipped = band.input_rows.start * width;
        let mut number = 0;
        for rows in &self.down[band.output_rows.clone()] {
            for columns in &self.across {
                let corner = rows.start * width + columns.start;
                let mut total = start(corner);
                macro_rules! walk {
                    ($height:expr, $len:expr) => {
                        for line in 0..$height {
                            let first = corner + line * width;
                            for (i, pixel) in band.pixels[first - skipped..][..$len].iter().enumerate() {
                                total = step(total, pixel, first + i);
                            }
                        }
                    };
                }
                // The commonest sizes have their loops unrolled.
                match [rows.end - rows.start, columns.end - columns.start] {
                    [1, 1] => walk!(1, 1),
                    [2, 2] => walk!(2, 2),
                    [3, 3] => walk!(3, 3),
                    [height, len] => walk!(height, len),
                }
                finish(number, total);
                number += 1;
            }
        }
    }

    /// Writes the results for some places into the output's planes.
    pub(super) fn store<T: Pod, const L: usize>(&self, results: &[[T; L]], places: Range<usize>, planes: &mut [T]) {
        let count = planes.len() / self.places();
        transpose_part([places.len(), count], results.as_flattened(), L, &mut planes[places.start..], self.places());
    }
}
