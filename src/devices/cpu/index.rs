//! Gathering and scattering by index, and the check that comes before them.
//!
//! Both walk two layouts together: the indices', and the *origins*, where each element would lie if its index were 0.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::copy::{Strides, copy_rows, for_each_block, untransposed};
use super::number::{Number, with_bits, with_number};
use super::simd::{prefetch, vectorized};
use super::source::{Source, TileRoom, tile_len};
use super::view::{Out, Scratch, Values, View, load, store};
use super::{lanes, pool};
use crate::Result;
use crate::ops::{Layout, ValueCheck};

/// A list of indices that is longer than this would have left the cache between a check and its use.
const LONG_LIST: usize = 1 << 16;

/// Copying runs of neighbouring elements is quicker than picking each if they are this long on average.
const SHORTEST_RUN: usize = 6;

/// The check before an operation runs. It skips a long list of indices, which [`gather`] and [`scatter_add`] check
/// themselves, with the same error.
pub(super) fn validate(values: View, check: ValueCheck) -> Result<()> {
    match check {
        ValueCheck::Index { bound: 1.. } if values.layout.elements() > LONG_LIST => Ok(()),
        _ => check_values(values, check),
    }
}

fn check_values(values: View, check: ValueCheck) -> Result<()> {
    const TILE: usize = tile_len::<i64>();
    let len = values.layout.elements();
    let source = Source::<i64>::new(values, values.shape())?;
    let piece = pool::per_piece(1);
    let first_refused = |start: usize| {
        let mut spare = TileRoom::new();
        let end = len.min(start + piece);
        (start..end).step_by(TILE).find_map(|first| {
            let tile = source.tile(first, TILE.min(end - first), &[], values.dtype, &mut spare);
            if allows_all(check, tile) { None } else { tile.iter().copied().find(|&value| !check.allows(value)) }
        })
    };
    let mut starts = (0..len).step_by(piece);
    let has_refused = AtomicBool::new(false);
    pool::for_each(len, starts.clone(), |start| _ = has_refused.fetch_or(first_refused(start).is_some(), Relaxed));
    // The error names the first bad value, whichever thread met one first.
    let refused = has_refused.into_inner().then(|| starts.find_map(first_refused)).flatten();
    refused.map_or(Ok(()), |value| Err(check.refusal(value)))
}

fn allows_all(check: ValueCheck, values: &[i64]) -> bool {
    // Each kind of check gets a loop of its own, with no early exit, so that it vectorizes.
    macro_rules! all {
        ($check:expr) => {
            vectorized!(values.iter().fold(0, |refused, &value| refused | i64::from(!$check.allows(value))) == 0)
        };
    }
    match check {
        ValueCheck::Index { bound } => all!(ValueCheck::Index { bound }),
        ValueCheck::Label { classes, ignore } => all!(ValueCheck::Label { classes, ignore }),
        ValueCheck::Divisor | ValueCheck::Condition(_) => all!(ValueCheck::Divisor),
    }
}

/// The places in a tensor that indices pick along one of its dimensions.
struct Picks<'a> {
    indices: Values<'a, i64>,
    /// The origins' and the indices', coalesced together.
    layouts: [Layout; 2],
    /// The size and the stride of the dimension.
    size: usize,
    step: usize,
    /// Whether a kernel has met an index that is out of range.
    has_missed: AtomicBool,
}

impl<'a> Picks<'a> {
    /// Calls `kernel` with the picks, and fails if an index is out of range.
    fn with(tensor: &Layout, dim: usize, view: View<'a, '_>, kernel: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let (indices, layout) = view.strided::<i64>()?;
        let origins = tensor.narrow(dim, 0, 1).expand(layout.shape);
        let layouts = Layout::coalesce_all([&origins, &layout]);
        let size = tensor.shape[dim];
        let picks = Self { indices, layouts, size, step: tensor.strides[dim], has_missed: AtomicBool::new(false) };
        let distinct = view.layout.without_repeats();
        let check = || check_values(view.with_layout(&distinct), ValueCheck::Index { bound: size });
        // The loops within rows check each index as they use it.
        if distinct.elements() > LONG_LIST && !picks.are_within_rows() {
            check()?;
        }
        kernel(&picks)?;
        if picks.has_missed.into_inner() { check() } else { Ok(()) }
    }

    /// The origins' and the indices' strides along a row.
    fn row_strides(&self) -> [usize; 2] {
        self.layouts.each_ref().map(|layout| layout.strides.last().copied().unwrap_or(0))
    }

    /// Whether each row has one index, and picks elements that lie side by side, as `index_select` does.
    fn are_whole_rows(&self) -> bool {
        self.row_strides() == [1, 0]
    }

    /// Whether each row has a list of indices into one contiguous row of the tensor.
    fn are_within_rows(&self) -> bool {
        self.row_strides() == [0, 1] && self.step == 1
    }

    /// The list of indices, if every row picks within itself by the same one.
    fn shared_list(&self) -> Option<&[i64]> {
        let layout = &self.layouts[1];
        let [others @ .., 1] = &*layout.strides else { return None };
        let is_shared = self.are_within_rows() && others.iter().all(|&stride| stride == 0);
        is_shared.then(|| &self.indices[layout.offset..][..layout.shape[others.len()]])
    }

    /// Whether every row picks the same neighbouring elements in reverse, all within range, as `flip` does.
    fn reverse_rows(&self) -> bool {
        self.shared_list().is_some_and(|indices| {
            (indices.len() as i64 - 1..self.size as i64).contains(&indices[0])
                && indices.iter().zip((0..=indices[0]).rev()).all(|(&index, expected)| index == expected)
        })
    }

    /// The runs of neighbouring elements that every row picks, if they are long and within range, as padding's are.
    fn runs(&self) -> Option<Vec<Range<usize>>> {
        let indices = self.shared_list()?;
        let most = indices.len() / SHORTEST_RUN;
        let mut runs = Vec::new();
        for run in indices.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
            let start = usize::try_from(run[0]).ok().filter(|start| start.saturating_add(run.len()) <= self.size)?;
            if runs.len() == most {
                return None;
            }
            runs.push(start..start + run.len());
        }
        Some(runs)
    }

    /// The position of what an element of a block picks.
    #[inline(always)]
    fn position(&self, [origins, places]: [Strides; 2], row: usize, column: usize) -> usize {
        origins.at(row, column) + self.indices[places.at(row, column)] as usize * self.step
    }

    /// Notes that an index is out of range.
    #[cold]
    fn miss(&self) {
        self.has_missed.store(true, Relaxed);
    }

    /// Starts to fetch the row that starts at `origin`, unless few of its cache lines will be picked. The hardware
    /// cannot foresee the order in which they are.
    #[inline(always)]
    fn prefetch_row<T>(&self, tensor: &[T], origin: usize, picks: usize) {
        if (64..=8 * picks).contains(&self.size) {
            prefetch(tensor.as_ptr(), origin..origin + self.size);
        }
    }
}

pub(super) fn scatter_rows(indices: View, rows: View, out: &mut Out) -> Result<()> {
    let row_bytes = out.shape[1] * out.dtype.size();
    let mut packed = Scratch::<u64>::new((rows.shape()[0] * row_bytes).div_ceil(8))?;
    let packed = &mut cast_slice_mut(&mut packed)[..rows.shape()[0] * row_bytes];
    super::copy::pack(rows, packed);
    for (&index, row) in indices.dense::<i64>()?.iter().zip(packed.chunks(row_bytes)) {
        out.bytes[index as usize * row_bytes..][..row_bytes].copy_from_slice(row);
    }
    Ok(())
}

pub(super) fn gather(dim: usize, source: View, indices: View, out: &mut Out) -> Result<()> {
    let reads_most = 4 * out.shape.elements() >= source.layout.elements();
    let (bytes, layout) =
        if reads_most { untransposed(source) } else { (Values::Borrowed(source.bytes), *source.layout) };
    Picks::with(&layout, dim, indices, |picks| {
        with_bits!(out.dtype, T => gather_as::<T>(cast_slice(&bytes), picks, cast_slice_mut(out.bytes)));
        Ok(())
    })
}

fn gather_as<T: Pod + Send + Sync>(data: &[T], picks: &Picks, out: &mut [T]) {
    let reverses = picks.reverse_rows();
    let mut piece = pool::per_piece(1);
    let row_len = picks.shared_list().map_or(0, <[i64]>::len);
    // Runs are found once for many rows, and copied for whole ones.
    let runs = (row_len <= out.len() / 4).then(|| picks.runs()).flatten();
    if runs.is_some() {
        piece = piece.next_multiple_of(row_len);
    }
    pool::for_each(2 * out.len(), out.chunks_mut(piece).enumerate(), |(number, out)| {
        for_each_block(picks.layouts.each_ref(), number * piece, out.len(), |block, [rows, columns], done| {
            let out = &mut out[done..done + rows * columns];
            if picks.are_whole_rows() {
                copy_rows(data, out, [rows, columns], |row| [picks.position(block, row, 0), row * columns]);
            } else if let Some(runs) = runs.as_ref().filter(|_| columns == row_len) {
                for (row, out) in out.chunks_mut(columns).enumerate() {
                    copy_runs(&data[block[0].at(row, 0)..], runs, out);
                }
            } else if reverses && columns >= 16 {
                vectorized!(for (row, out) in out.chunks_mut(columns).enumerate() {
                    let values = &data[picks.position(block, row, columns - 1)..][..columns];
                    out.iter_mut().zip(values.iter().rev()).for_each(|(out, value)| *out = *value);
                });
            } else {
                gather_singly(data, picks, block, columns, out);
            }
        });
    });
}

fn copy_runs<T: Pod>(row: &[T], runs: &[Range<usize>], mut out: &mut [T]) {
    for run in runs {
        match out.split_off_mut(..run.len()).expect("the runs make up a row") {
            [single] => *single = row[run.start],
            part => part.copy_from_slice(&row[run.clone()]),
        }
    }
}

fn gather_singly<T: Pod>(data: &[T], picks: &Picks, block: [Strides; 2], columns: usize, out: &mut [T]) {
    let [origins, places] = block;
    let rows = out.chunks_mut(columns).enumerate();
    if !picks.are_within_rows() {
        return rows.for_each(|(row, out)| {
            out.iter_mut().enumerate().for_each(|(column, out)| *out = data[picks.position(block, row, column)]);
        });
    }
    let indices = &*picks.indices;
    for (row, out) in rows {
        picks.prefetch_row(data, origins.at(row + 1, 0), columns);
        let values = &data[origins.at(row, 0)..][..picks.size];
        let indices = &indices[places.at(row, 0)..][..columns];
        in_fours(out, indices, |out, index| match values.get(index) {
            Some(value) => *out = *value,
            None => picks.miss(),
        });
    }
}

/// Calls `visit` with each item and its index. The compiler does not unroll a loop that checks bounds.
#[inline(always)]
fn in_fours<T>(items: &mut [T], indices: &[i64], mut visit: impl FnMut(&mut T, usize)) {
    let (items, last_items) = items.as_chunks_mut::<4>();
    let (indices, last_indices) = indices.as_chunks::<4>();
    for (items, indices) in items.iter_mut().zip(indices) {
        (0..4).for_each(|i| visit(&mut items[i], indices[i] as usize));
    }
    last_items.iter_mut().zip(last_indices).for_each(|(item, &index)| visit(item, index as usize));
}

/// Each sum takes its terms in the order of the indices.
pub(super) fn scatter_add(dim: usize, indices: View, source: View, out: &mut Out) -> Result<()> {
    if indices.layout.elements() == 0 {
        return Ok(());
    }
    Picks::with(
        &Layout::dense(*out.shape),
        dim,
        indices,
        |picks| with_number!(out.dtype, C => scatter_add_as::<C>(dim, picks, &source.dense()?, out)),
    )
}

fn scatter_add_as<C: Number>(dim: usize, picks: &Picks, source: &[C], out: &mut Out) -> Result<()> {
    let [outer, size, inner] = out.shape.around(dim);
    let layout = &picks.layouts[1];
    let picks_rows = outer == 1 && (layout.shape.last(), layout.strides.last()) == (Some(&inner), Some(&0));
    if out.dtype != C::DTYPE && picks_rows && inner >= 16 {
        return add_to_stored_rows(picks, source, inner, out);
    }
    let terms = source.len() / outer;
    let band = pool::per_piece(2 * terms);
    let mut totals = out.loaded::<C>()?;
    let pieces = totals.chunks_mut(band * size * inner).zip(source.chunks(band * terms)).enumerate();
    pool::for_each(2 * source.len(), pieces, |(number, (totals, source))| {
        let first = number * band;
        for_each_block(picks.layouts.each_ref(), first * terms, source.len(), |mut block, [rows, columns], done| {
            block[0].start -= first * size * inner;
            scatter_block(&source[done..done + rows * columns], picks, block, columns, totals);
        });
    });
    Ok(())
}

fn scatter_block<C: Number>(source: &[C], picks: &Picks, block: [Strides; 2], columns: usize, totals: &mut [C]) {
    let [origins, places] = block;
    let rows = source.chunks(columns).enumerate();
    if picks.are_whole_rows() {
        vectorized!(for (row, values) in rows {
            add(&mut totals[picks.position(block, row, 0)..][..columns], values);
        });
    } else if picks.are_within_rows() {
        for (row, values) in rows {
            picks.prefetch_row(totals, origins.at(row + 1, 0), columns);
            let totals = &mut totals[origins.at(row, 0)..][..picks.size];
            for (&index, &value) in picks.indices[places.at(row, 0)..].iter().zip(values) {
                match totals.get_mut(index as usize) {
                    Some(total) => *total = total.plus(value),
                    None => picks.miss(),
                }
            }
        }
    } else {
        for (row, values) in rows {
            for (column, &value) in values.iter().enumerate() {
                let total = &mut totals[picks.position(block, row, column)];
                *total = total.plus(value);
            }
        }
    }
}

/// Adds rows to a table that is not stored as `C`, such as an embedding's gradient in a half type. Only the rows that
/// are picked are converted, and each is rounded once.
fn add_to_stored_rows<C: Number>(picks: &Picks, source: &[C], width: usize, out: &mut Out) -> Result<()> {
    let layout = &picks.layouts[1];
    let mut order = Scratch::<[usize; 2]>::new(source.len() / width)?;
    for (row, entry) in order.iter_mut().enumerate() {
        *entry = [picks.indices[layout.position(row * width)] as usize, row];
    }
    order.sort_unstable();
    let row_bytes = width * out.dtype.size();
    let mut totals = Scratch::<C>::new(width)?;
    for group in order.chunk_by(|a, b| a[0] == b[0]) {
        let bytes = &mut out.bytes[group[0][0] * row_bytes..][..row_bytes];
        load(bytes, out.dtype, &mut totals);
        vectorized!(group.iter().for_each(|&[_, row]| add(&mut totals, &source[row * width..])));
        store(&totals, out.dtype, bytes);
    }
    Ok(())
}

#[inline(always)]
fn add<C: Number>(totals: &mut [C], values: &[C]) {
    lanes::edit(totals, [values], |total, [value]| total.plus(value));
}
