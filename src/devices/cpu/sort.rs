//! Stable sorting, and selection of the first few.

use bytemuck::cast_slice_mut;

use super::number::{Stored, with_stored};
use super::view::{Out, Scratch, View};
use super::{copy, pool};
use crate::Result;

pub(super) fn sort(dim: usize, descending: bool, x: View, outputs: &mut [Out]) -> Result<()> {
    let [sorted, indices] = outputs else { unreachable!("sort has two outputs") };
    let ([_, len, inner], keep) = (x.shape().around(dim), sorted.shape[dim]);
    let is_float = x.dtype.is_float();
    with_stored!(x.dtype, T => {
        let values = copy::in_order::<T>(x)?;
        let sorted: &mut [T] = cast_slice_mut(sorted.bytes);
        let indices: &mut [i64] = cast_slice_mut(indices.bytes);
        let results = sorted.chunks_mut(keep * inner).zip(indices.chunks_mut(keep * inner));
        let slices = values.chunks(len * inner).zip(results);
        pool::try_for_each(32 * values.len(), slices, |(values, (sorted, indices))| {
            // With its index as a tie-breaker, no two entries are equal, so an unstable sort is stable.
            let mut entries = Scratch::<[i64; 2]>::new(len.min(2 * keep + 32))?;
            let (entries, order) = (&mut *entries, |a: &[i64; 2], b: &[i64; 2]| (a[0], a[1]).cmp(&(b[0], b[1])));
            for column in 0..inner {
                // Whenever the candidates fill their room, the first `keep` stay, and set a bar for the rest.
                let (mut count, mut bar) = (0, None);
                for i in 0..len {
                    let key = rank(values[i * inner + column], is_float);
                    let key = if descending { !key } else { key };
                    if bar.is_some_and(|bar| key >= bar) {
                        continue;
                    }
                    if count == entries.len() {
                        (count, bar) = (keep, Some(entries.select_nth_unstable_by(keep - 1, order).1[0]));
                    }
                    entries[count] = [key, i as i64];
                    count += 1;
                }
                if keep < count {
                    entries[..count].select_nth_unstable_by(keep, order);
                }
                entries[..keep].sort_unstable_by(order);
                for (i, &[_, index]) in entries[..keep].iter().enumerate() {
                    sorted[i * inner + column] = values[index as usize * inner + column];
                    indices[i * inner + column] = index;
                }
            }
            Ok(())
        })
    })
}

/// An integer that orders as the value does, with the two zeros equal and NaN greatest.
#[inline(always)]
fn rank<T: Stored>(value: T, is_float: bool) -> i64 {
    if !is_float {
        return value.to_i64();
    }
    let (value, magnitude) = (value.to_f32(), i64::from(value.to_f32().abs().to_bits()));
    let signed = std::hint::select_unpredictable(value < 0.0, -magnitude, magnitude);
    if value.is_nan() { i64::MAX } else { signed }
}
