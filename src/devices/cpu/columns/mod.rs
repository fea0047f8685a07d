//! Work along a dimension that is short or is not the last, with a vector lane for each line.
//!
//! A tensor is seen as `[outer, len, inner]`: `outer` *slabs*, each a matrix whose columns are the *lines* that an
//! operation runs along. Several lines are gathered as the columns of a *tile*, so that loops run across them.

mod transpose;

pub(super) use self::transpose::{transpose, transpose_part};
use super::lanes::{accumulate, edit, parts};
use super::pieces::{BLOCK, Reader, Spare};
use super::pool;
use super::view::{Out, store};
use crate::Result;

/// A strip of a slab has about this many values, which stay in the L2 cache.
const STRIP_VALUES: usize = 1 << 15;
/// It is widened up to this many columns, so that each row of it is many cache lines.
const WIDE_STRIP: usize = 256;
/// But the strips of all inputs together stay within this many values, while they are at least a cache line wide.
const MOST_VALUES: usize = 3 << 16;
/// Narrow rows are taken several at a time, up to this many values.
pub(super) const SPAN: usize = 128;
/// Sums carry on in `f64` after this many rows.
const SUMMED_ROWS: usize = 128;

/// How many of `len` rows of this width to take as one long row. It is a power of two.
pub(super) fn rows_per_span(len: usize, width: usize) -> usize {
    1 << (SPAN / width).min(len / 4).max(1).ilog2()
}

/// Combines the rows of a span, and leaves the result in the first.
#[inline(always)]
pub(super) fn merge<A: Copy>(mut span: &mut [A], width: usize, combine: impl Fn(A, A) -> A + Copy) {
    while span.len() > width {
        let (first, second) = span.split_at_mut(span.len() / 2);
        accumulate(first, [second], |[x]| x, combine);
        span = first;
    }
}

/// The arrangement of a tile's values, and a number for each of its columns.
pub(super) struct Tile<'a> {
    pub width: usize,
    /// The columns' numbers, repeated for each row of a *span*: the one or more rows that a loop takes at a time.
    numbers: &'a mut [f32],
    first_line: usize,
    /// The columns fall into this many equal runs. With three, the first has lines 0, 3, 6…, and the second 1, 4, 7….
    runs: usize,
}

impl Tile<'_> {
    /// Calls `visit` with each column, the index of its line in the tensor, and its number to edit.
    #[inline(always)]
    pub(super) fn for_each_line(&mut self, mut visit: impl FnMut(usize, usize, &mut f32)) {
        let len = self.width / self.runs;
        for (run, numbers) in self.numbers[..self.width].chunks_exact_mut(len).enumerate() {
            for (step, number) in numbers.iter_mut().enumerate() {
                visit(run * len + step, self.first_line + step * self.runs + run, number);
            }
        }
    }

    /// Sets each number to its column's greatest value that is not NaN, or to minus infinity.
    #[inline(always)]
    pub(super) fn find_peaks(&mut self, values: &[f32]) {
        let greater = |a, b| if b > a { b } else { a };
        self.numbers.fill(f32::NEG_INFINITY);
        for span in values.chunks(self.numbers.len()) {
            accumulate(&mut self.numbers[..span.len()], [span], |[x]| x, greater);
        }
        merge(self.numbers, self.width, greater);
    }

    /// Sets each number to the sum of its column's terms.
    #[inline(always)]
    pub(super) fn find_sums<const N: usize>(&mut self, inputs: [&[f32]; N], term: impl Fn([f32; N]) -> f32 + Copy) {
        let len = inputs[0].len();
        let sums = &mut *self.numbers;
        let mut carried = Vec::new();
        sums.fill(0.0);
        for (row, start) in (0..len).step_by(sums.len()).enumerate() {
            if row > 0 && row % SUMMED_ROWS == 0 {
                carried.resize(sums.len(), 0.0);
                accumulate(&mut carried, [sums], |[sum]| f64::from(sum), |a, b| a + b);
                sums.fill(0.0);
            }
            let span = sums.len().min(len - start);
            accumulate(&mut sums[..span], parts(inputs, start, span), term, |a, b| a + b);
        }
        accumulate(&mut sums[..carried.len()], [&carried], |[sum]| sum as f32, |a, b| a + b);
        merge(sums, self.width, |a, b| a + b);
    }

    #[inline(always)]
    pub(super) fn edit_numbers(&mut self, f: impl Fn(f32) -> f32) {
        for number in &mut self.numbers[..self.width] {
            *number = f(*number);
        }
    }

    /// Sets each value from itself and its column's number.
    #[inline(always)]
    pub(super) fn edit(&mut self, values: &mut [f32], f: impl Fn(f32, f32) -> f32) {
        self.repeat_numbers();
        for span in values.chunks_mut(self.numbers.len()) {
            edit(span, [self.numbers], |value, [number]| f(value, number));
        }
    }

    /// Sets each value from itself, the same value of another tile, and its column's number.
    #[inline(always)]
    pub(super) fn edit_with(&mut self, values: &mut [f32], others: &[f32], f: impl Fn(f32, [f32; 2]) -> f32 + Copy) {
        self.repeat_numbers();
        for (span, others) in values.chunks_mut(self.numbers.len()).zip(others.chunks(self.numbers.len())) {
            edit(span, [others, self.numbers], f);
        }
    }

    /// Copies the numbers for the first row of a span to its other rows.
    fn repeat_numbers(&mut self) {
        let mut done = self.width;
        while done < self.numbers.len() {
            self.numbers.copy_within(..done, done);
            done *= 2;
        }
    }
}

/// Edits the tiles of the inputs, and leaves its result in the first rows of the first.
pub(super) type Kernel<'a, const N: usize> = dyn Fn(&mut Tile, [&mut [f32]; N]) + Sync + 'a;

/// Computes `out`, of `[outer, rows, inner]`, from inputs of `shape`, a tile at a time. `cost` is the work for each
/// element of an input.
pub(super) fn map_tiles<const N: usize>(
    inputs: [&Reader<f32>; N],
    shape: [usize; 3],
    out: &mut Out,
    cost: usize,
    kernel: &Kernel<N>,
) -> Result<()> {
    let [outer, len, inner] = shape;
    if out.bytes.is_empty() {
        return Ok(());
    }
    let rows = out.shape.elements() / (outer * inner);
    let tiling = Tiling { inputs, len, inner, rows, work: cost.saturating_mul(outer * len * inner), kernel };
    let least = (MOST_VALUES / (N * len) / 16 * 16).clamp(16, WIDE_STRIP);
    let widest_strip = (STRIP_VALUES / len).clamp(least, BLOCK / 2);
    if inner > widest_strip {
        tiling.by_strips(inner.div_ceil(inner.div_ceil(widest_strip)).next_multiple_of(16), out)
    } else {
        tiling.by_slabs(out)
    }
}

struct Tiling<'a, const N: usize> {
    inputs: [&'a Reader<'a, f32>; N],
    len: usize,
    inner: usize,
    /// The rows in each slab of the output.
    rows: usize,
    work: usize,
    kernel: &'a Kernel<'a, N>,
}

impl<const N: usize> Tiling<'_, N> {
    /// Runs the kernel on tiles that `gather` fills, and returns the result.
    fn run<'s>(
        &self,
        [width, span]: [usize; 2],
        [first_line, runs]: [usize; 2],
        spare: &'s mut Spare<f32>,
        mut gather: impl FnMut(&Reader<f32>, &mut [f32]) -> Result<()>,
    ) -> Result<&'s [f32]> {
        let size = self.len * width;
        let (memory, numbers) = spare.take(N * size + span)?.split_at_mut(N * size);
        self.inputs.iter().zip(memory.chunks_mut(size)).try_for_each(|(input, values)| gather(input, values))?;
        let mut tiles = memory.chunks_mut(size);
        (self.kernel)(
            &mut Tile { width, numbers, first_line, runs },
            std::array::from_fn(|_| tiles.next().expect("each input has a tile")),
        );
        Ok(&memory[..self.rows * width])
    }

    /// A tile is one slab, or the transpose of several small ones.
    fn by_slabs(&self, out: &mut Out) -> Result<()> {
        let Self { len, inner, rows, .. } = *self;
        let slab = len * inner;
        let is_transposed = inner < 32 && slab <= BLOCK / 8;
        let tile_slabs = if is_transposed { BLOCK / slab / 8 * 8 } else { 1 };
        let piece_slabs = (2 * BLOCK / slab).max(1).next_multiple_of(tile_slabs);
        let dtype = out.dtype;
        let slab_bytes = rows * inner * dtype.size();
        pool::try_for_each(self.work, out.bytes.chunks_mut(piece_slabs * slab_bytes).enumerate(), |(piece, bytes)| {
            let mut tiles = Spare::new();
            let mut spare = Spare::new();
            for (number, bytes) in bytes.chunks_mut(tile_slabs * slab_bytes).enumerate() {
                let first = piece * piece_slabs + number * tile_slabs;
                let slabs = bytes.len() / slab_bytes;
                let width = slabs * inner;
                let span = if is_transposed { width } else { width * rows_per_span(len, width) };
                let runs = if slabs == 1 { 1 } else { inner };
                let result = self.run([width, span], [first * inner, runs], &mut tiles, |input, values| {
                    match slabs {
                        1 => input.read(first * slab, values),
                        _ => transpose(input.get(first * slab, slabs * slab, &mut spare)?, slab, values),
                    }
                    Ok(())
                })?;
                match slabs {
                    1 => store(result, dtype, bytes),
                    _ => spare.write(bytes, dtype, |out| transpose(result, slabs, out))?,
                }
            }
            Ok(())
        })
    }

    /// A tile is `width` columns of a slab.
    fn by_strips(&self, width: usize, out: &mut Out) -> Result<()> {
        let Self { len, inner, rows, .. } = *self;
        let dtype = out.dtype;
        let size = dtype.size();
        let strips = out.bytes.chunks_mut(rows * inner * size).enumerate().flat_map(|(slab, bytes)| {
            let mut strips: Vec<_> =
                (0..inner).step_by(width).map(|column| (slab, column, Vec::with_capacity(rows))).collect();
            for row in bytes.chunks_mut(inner * size) {
                strips.iter_mut().zip(row.chunks_mut(width * size)).for_each(|((.., rows), part)| rows.push(part));
            }
            strips
        });
        pool::try_for_each(self.work, strips, |(slab, column, out_rows)| {
            let width = width.min(inner - column);
            let mut tiles = Spare::new();
            let result = self.run([width; 2], [slab * inner + column, 1], &mut tiles, |input, values| {
                for (row, values) in values.chunks_mut(width).enumerate() {
                    input.read((slab * len + row) * inner + column, values);
                }
                Ok(())
            })?;
            result.chunks(width).zip(out_rows).for_each(|(values, bytes)| store(values, dtype, bytes));
            Ok(())
        })
    }
}
