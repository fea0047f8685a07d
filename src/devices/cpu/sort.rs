//! Stable sorting, and selection of the first few.
//!
//! Each value becomes an unsigned *key* that orders as it should. An *entry* is a key's leading bits with the value's
//! index below them. No two entries are equal, so any sort of them is stable.

use std::ops::{Not, Range};

use bytemuck::{Pod, cast_slice_mut};

use super::lanes::{fold, map};
use super::pieces::{Reader, Spare};
use super::simd::vectorized;
use super::view::{Out, Scratch, View};
use super::{copy, pool};
use crate::ops::{Dims, Layout};
use crate::{DType, Result};

/// Cheap operations for each element that is sorted.
const COST: usize = 16;
/// In a row up to this long, each value's place is found by counting the values that come before it.
const LONGEST_COUNTED: usize = 12;
/// Shorter rows are quicker to sort by comparisons than by digits.
const SHORTEST_RADIX: usize = 512;
const DIGIT_BITS: u32 = 11;
const BASE: usize = 1 << DIGIT_BITS;
/// In a row up to this long, two digits leave few ties. Longer ones are sorted by three.
const LONGEST_TWO_DIGITS: usize = 8192;
/// The first few are selected, not sorted, if the row is this many times as long.
const SELECTIVE: usize = 16;
/// Selection looks at this many keys at a time for one that might be kept.
const STRETCH: usize = 16;

pub(super) fn sort(dim: usize, descending: bool, x: View, outputs: &mut [Out]) -> Result<()> {
    let [sorted, indices] = outputs else { unreachable!("sort has two outputs") };
    let rank = x.shape().len();
    let order: Dims = (0..rank).filter(|&other| other != dim).chain([dim]).collect();
    let rows = x.layout.permute(&order);
    let order_of_rows = Order { len: x.shape()[dim], keep: sorted.shape[dim], descending };
    // The results' layout, if they are written with `dim` last.
    let inverse: Dims = (0..dim).chain([rank - 1]).chain(dim..rank - 1).collect();
    let layout = Layout::dense(rows.shape.with(rank - 1, order_of_rows.keep)).permute(&inverse);
    if layout.is_contiguous() {
        return order_of_rows.apply(x.with_layout(&rows), sorted.bytes, cast_slice_mut(indices.bytes));
    }
    let mut sorted_rows = Scratch::new(sorted.bytes.len())?;
    let mut index_rows = Scratch::<u8>::new(indices.bytes.len())?;
    order_of_rows.apply(x.with_layout(&rows), &mut sorted_rows, cast_slice_mut(&mut index_rows))?;
    copy::pack(View { bytes: &sorted_rows, dtype: x.dtype, layout: &layout }, sorted.bytes);
    copy::pack(View { bytes: &index_rows, dtype: DType::I64, layout: &layout }, indices.bytes);
    Ok(())
}

/// The key of a float with this many bits and these bits for infinity. The two zeros are equal, and NaN is greatest.
#[inline(always)]
fn float_key(bits: u32, width: u32, infinity: u32) -> u32 {
    let sign = 1 << (width - 1);
    let magnitude = bits & (sign - 1);
    let key = if bits & sign == 0 { sign + magnitude } else { sign - magnitude };
    if magnitude > infinity { sign + infinity + 1 } else { key }
}

trait Key: Pod + Ord + Into<u64> + Not<Output = Self> {}

impl Key for u32 {}
impl Key for u64 {}

#[derive(Clone, Copy)]
struct Order {
    len: usize,
    keep: usize,
    descending: bool,
}

impl Order {
    /// Sorts each row of `x`.
    fn apply(self, x: View, sorted: &mut [u8], indices: &mut [i64]) -> Result<()> {
        match x.dtype {
            DType::F32 => self.rows(x, |x: u32| float_key(x, 32, f32::INFINITY.to_bits()), sorted, indices),
            DType::F16 | DType::BF16 => {
                let infinity = match x.dtype {
                    DType::F16 => half::f16::INFINITY.to_bits(),
                    _ => half::bf16::INFINITY.to_bits(),
                };
                self.rows(x, |x: u16| float_key(x.into(), 16, infinity.into()), sorted, indices)
            }
            DType::I64 => self.rows(x, |x: u64| x ^ 1 << 63, sorted, indices),
            DType::I32 => self.rows(x, |x: u32| x ^ 1 << 31, sorted, indices),
            DType::I8 | DType::U8 | DType::Bool => {
                let sign = if x.dtype == DType::I8 { 1 << 7 } else { 0 };
                self.rows(x, |x: u8| u32::from(x ^ sign), sorted, indices)
            }
        }
    }

    fn rows<T: Pod + Send + Sync, K: Key>(
        self,
        x: View,
        key: impl Fn(T) -> K + Sync,
        sorted: &mut [u8],
        indices: &mut [i64],
    ) -> Result<()> {
        let Self { len, keep, descending } = self;
        let key = &|x| if descending { !key(x) } else { key(x) };
        let work = COST * x.layout.elements();
        let x = Reader::<T>::stored(x)?;
        let piece_rows = pool::per_piece(COST * len);
        let pieces =
            cast_slice_mut::<_, T>(sorted).chunks_mut(piece_rows * keep).zip(indices.chunks_mut(piece_rows * keep));
        pool::try_for_each(work, pieces.enumerate(), |(piece, (sorted, indices))| {
            let mut spare = Spare::new();
            let mut entries = Spare::new();
            let values = x.get(piece * piece_rows * len, sorted.len() / keep * len, &mut spare)?;
            if keep * SELECTIVE <= len {
                for (values, indices) in values.chunks(len).zip(indices.chunks_mut(keep)) {
                    select(values, key, &mut entries, indices)?;
                }
            } else {
                let mut keys = Scratch::<K>::new(values.len())?;
                vectorized!(map(&mut keys, [values], |[x]| key(x)));
                for (keys, indices) in keys.chunks(len).zip(indices.chunks_mut(keep)) {
                    match len {
                        ..=LONGEST_COUNTED => count_places(keys, indices),
                        _ => arrange(keys, &mut entries, indices)?,
                    }
                }
            }
            let results = sorted.chunks_mut(keep).zip(indices.chunks(keep));
            for (values, (sorted, indices)) in values.chunks(len).zip(results) {
                sorted.iter_mut().zip(indices).for_each(|(sorted, index)| *sorted = values[*index as usize]);
            }
            Ok(())
        })
    }
}

/// Fills `indices` with those of the least keys, in order, by comparing every pair.
fn count_places<K: Key>(keys: &[K], indices: &mut [i64]) {
    let mut order = [0; LONGEST_COUNTED];
    for (index, key) in keys.iter().enumerate() {
        let before = |(other_index, other): (usize, &K)| (other < key) | (other == key) & (other_index < index);
        order[keys.iter().enumerate().filter(|&other| before(other)).count()] = index as u8;
    }
    map(indices, [&order], |[index]| index.into());
}

/// Fills `indices` with those of the least keys, in order, by looking at each key once.
fn select<T: Pod, K: Key>(
    values: &[T],
    key: impl Fn(T) -> K,
    spare: &mut Spare<u64>,
    indices: &mut [i64],
) -> Result<()> {
    let keep = indices.len();
    let room = 2 * keep + STRETCH;
    let (candidates, _) = spare.take(2 * (room + STRETCH))?.as_chunks_mut::<2>();
    let order = |&[key, index]: &[u64; 2]| u128::from(key) << 64 | u128::from(index);
    let mut count = 0;
    // Whenever the candidates fill their room, the first `keep` stay, and set a bar for the rest.
    let mut bar = None;
    vectorized!(for (number, stretch) in values.chunks(STRETCH).enumerate() {
        if bar.is_some_and(|bar| !stretch.iter().fold(false, |found, &x| found | (key(x) < bar))) {
            continue;
        }
        for (index, key) in (number * STRETCH..).zip(stretch.iter().map(|&x| key(x))) {
            candidates[count] = [key.into(), index as u64];
            count += usize::from(bar.is_none_or(|bar| key < bar));
        }
        if count >= room {
            let (_, &mut [_, last], _) = candidates[..count].select_nth_unstable_by_key(keep - 1, order);
            bar = Some(key(values[last as usize]));
            count = keep;
        }
    });
    candidates[..count].select_nth_unstable_by_key(keep - 1, order);
    candidates[..keep].sort_unstable_by_key(order);
    indices.iter_mut().zip(candidates).for_each(|(index, candidate)| *index = candidate[1] as i64);
    Ok(())
}

/// Fills `indices` with those of the least keys, in order, by sorting them all.
fn arrange<K: Key>(keys: &[K], spare: &mut Spare<u64>, indices: &mut [i64]) -> Result<()> {
    let len = keys.len();
    let (entries, other) = spare.take(2 * len)?.split_at_mut(len);
    let index_bits = bits(len as u64 - 1).max(32);
    let [least, greatest] = match len {
        ..SHORTEST_RADIX if size_of::<K>() == 4 => [0, u32::MAX.into()],
        _ => vectorized!([fold([keys], keys[0], |[key]| key, K::min), fold([keys], keys[0], |[key]| key, K::max)])
            .map(K::into),
    };
    let key_bits = bits(greatest - least).min(64 - index_bits);
    let dropped_bits = bits(greatest - least) - key_bits;
    vectorized!(for (index, (entry, &key)) in entries.iter_mut().zip(keys).enumerate() {
        *entry = (key.into() - least) >> dropped_bits << index_bits | index as u64;
    });

    let digits = if len <= LONGEST_TWO_DIGITS { 2 } else { 3 };
    let unsorted_bits = if len < SHORTEST_RADIX { 0 } else { key_bits.saturating_sub(digits * DIGIT_BITS) };
    let lowest = index_bits + unsorted_bits;
    let entries = if len < SHORTEST_RADIX {
        entries.sort_unstable();
        entries
    } else {
        radix_sort(entries, other, lowest..index_bits + key_bits)
    };
    let index = |entry: u64| (entry & ((1 << index_bits) - 1)) as usize;
    let ties = entries.chunk_by_mut(|a, b| a >> lowest == b >> lowest).filter(|tied| tied.len() > 1);
    if dropped_bits > 0 {
        ties.for_each(|tied| tied.sort_unstable_by_key(|&entry| (keys[index(entry)], entry)));
    } else if unsorted_bits > 0 {
        ties.for_each(<[u64]>::sort_unstable);
    }
    vectorized!(map(indices, [entries], |[entry]| index(entry) as i64));
    Ok(())
}

fn bits(number: u64) -> u32 {
    u64::BITS - number.leading_zeros()
}

/// Sorts stably by some of the entries' bits, the least significant digit first. Returns whichever of the two slices
/// then holds them.
fn radix_sort<'a>(mut entries: &'a mut [u64], mut other: &'a mut [u64], bits: Range<u32>) -> &'a mut [u64] {
    for shift in bits.step_by(DIGIT_BITS as usize) {
        let digit = |entry: u64| (entry >> shift) as usize % BASE;
        let mut places = [0; BASE];
        entries.iter().for_each(|&entry| places[digit(entry)] += 1);
        let mut total = 0;
        for place in &mut places {
            total += std::mem::replace(place, total);
        }
        let mut claim = |entry: u64| {
            let place = &mut places[digit(entry)];
            *place += 1;
            *place - 1
        };
        // Finding several places before storing to any lets the processor overlap the loads.
        let (batches, rest) = entries.as_chunks::<8>();
        for &batch in batches {
            batch.map(&mut claim).into_iter().zip(batch).for_each(|(place, entry)| other[place] = entry);
        }
        rest.iter().for_each(|&entry| other[claim(entry)] = entry);
        std::mem::swap(&mut entries, &mut other);
    }
    entries
}
