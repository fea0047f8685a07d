//! Which example comes at each place of a pass. A checkpoint's position relies on none of this ever changing.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::ensure;
use crate::ops::philox;
use crate::{Generator, Result};

const SHUFFLE_ROUNDS: u64 = 8;
/// This many batches are sorted by length together.
pub(super) const POOL_BATCHES: usize = 50;

#[derive(Clone, Default)]
pub(super) struct Order {
    /// The running sums of the examples' weights.
    totals: Option<Arc<[f64]>>,
    /// The examples' lengths, and the batch size.
    lengths: Option<(Arc<[usize]>, usize)>,
    /// The last pool that was sorted.
    pool: Arc<Mutex<Pool>>,
}

#[derive(Default)]
struct Pool {
    /// The pass's key, whether that is shuffled, and the first place.
    origin: Option<(u64, bool, usize)>,
    indices: Vec<usize>,
}

impl Order {
    pub(super) fn set_weights(&mut self, weights: &[f64], examples: usize) -> Result<()> {
        ensure!(weights.len() == examples, Invalid, "there are {} weights for {examples} examples", weights.len());
        let mut total = 0.0;
        let mut totals = Vec::with_capacity(examples);
        for (number, &weight) in weights.iter().enumerate() {
            total += weight;
            ensure!(weight >= 0.0 && total.is_finite(), Invalid, "the weight of example {number} is {weight}");
            totals.push(total);
        }
        ensure!(total > 0.0, Invalid, "every weight is 0");
        *self = Self { totals: Some(totals.into()), lengths: self.lengths.take(), pool: Arc::default() };
        Ok(())
    }

    pub(super) fn set_lengths(&mut self, lengths: Vec<usize>, batch_size: usize) {
        *self = Self { totals: self.totals.take(), lengths: Some((lengths.into(), batch_size)), pool: Arc::default() };
    }

    /// Tells its weights and lengths from others, if it has any.
    pub(super) fn checksum(&self) -> Option<u32> {
        let mut crc = flate2::Crc::new();
        self.totals.iter().flat_map(|totals| &**totals).for_each(|total| crc.update(&total.to_le_bytes()));
        if let Some((lengths, batch_size)) = &self.lengths {
            lengths.iter().chain([batch_size]).for_each(|&size| crc.update(&(size as u64).to_le_bytes()));
        }
        (self.totals.is_some() || self.lengths.is_some()).then(|| crc.sum())
    }

    /// The examples at some places of the pass with this key.
    pub(super) fn indices(&self, places: Range<usize>, examples: usize, key: u64, shuffles: bool) -> Vec<usize> {
        let drawn = |place: usize| match &self.totals {
            Some(totals) => weighted(totals, Generator::mix(key, place as u64)),
            None if shuffles => shuffled(place, examples, key),
            None => place,
        };
        let Some((lengths, batch_size)) = &self.lengths else { return places.map(drawn).collect() };
        let pool_size = batch_size.saturating_mul(POOL_BATCHES);
        let mut pool = self.pool.lock();
        let grouped = |place: usize| {
            let start = place - place % pool_size;
            if pool.origin != Some((key, shuffles, start)) {
                let members: Vec<usize> = (start..examples.min(start.saturating_add(pool_size))).map(drawn).collect();
                let lengths: Vec<usize> = members.iter().map(|&index| lengths[index]).collect();
                let order = by_length(&lengths, *batch_size, shuffles.then(|| Generator::mix(!key, start as u64)));
                let indices = order.into_iter().map(|member| members[member]).collect();
                *pool = Pool { origin: Some((key, shuffles, start)), indices };
            }
            pool.indices[place - start]
        };
        places.map(grouped).collect()
    }
}

/// The order of a pool's members in which each whole batch has like lengths: longest first, or with the batches shuffled by
/// a key. Members that fill no batch stay at the end, so that leaving them out favours no length.
pub(super) fn by_length(lengths: &[usize], batch_size: usize, key: Option<u64>) -> Vec<usize> {
    let batches = lengths.len() / batch_size;
    let mut sorted: Vec<usize> = (0..batches * batch_size).collect();
    sorted.sort_by_key(|&member| Reverse(lengths[member]));
    let batch =
        |number: usize| &sorted[key.map_or(number, |key| shuffled(number, batches, key)) * batch_size..][..batch_size];
    (0..batches).flat_map(batch).copied().chain(sorted.len()..lengths.len()).collect()
}

/// The example in whose share of the total some random bits fall.
fn weighted(totals: &[f64], bits: u64) -> usize {
    let total = totals[totals.len() - 1];
    let point = (bits >> 11) as f64 / (1u64 << 53) as f64 * total;
    totals.partition_point(|&sum| sum <= point && sum < total)
}

/// Where a permutation of `0..len` takes `place`: a Feistel network, applied until it lands in range. It needs no
/// memory.
fn shuffled(place: usize, len: usize, key: u64) -> usize {
    let half = (usize::BITS - (len - 1).leading_zeros()).div_ceil(2).max(4);
    let (mask, mut value) = ((1u64 << half) - 1, place as u64);
    loop {
        for round in 0..SHUFFLE_ROUNDS {
            let [[noise], ..] = philox::blocks(key, round, value & mask);
            value = (value & mask) << half | (value >> half ^ u64::from(noise)) & mask;
        }
        if value < len as u64 {
            return value as usize;
        }
    }
}
