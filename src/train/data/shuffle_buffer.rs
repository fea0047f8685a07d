//! Shuffling a stream through a buffer, in a way that can be taken up again from two counts.
//!
//! Each example that is taken leaves a random slot, and the next one that is read fills it. Which slot that is depends on
//! the number of the draw alone. So the counts tell which examples the buffer held, and only those need be read again.

use serde::{Deserialize, Serialize};

use crate::error::{ensure, error};
use crate::{Generator, Result};

pub(super) type Examples<T> = Box<dyn Iterator<Item = Result<T>>>;

/// How many examples of a pass have been read from the stream, and how many taken from the buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cursor {
    read: u64,
    pub taken: u64,
}

pub(super) struct ShuffleBuffer<T> {
    /// Absent once it has ended.
    stream: Option<Examples<T>>,
    slots: Vec<Result<T>>,
    key: u64,
    pub cursor: Cursor,
}

impl<T> ShuffleBuffer<T> {
    /// The buffer as it was at `cursor`, from a stream that is at its start.
    pub(super) fn new(mut stream: Examples<T>, capacity: usize, key: u64, cursor: Cursor) -> Result<Self> {
        if cursor.taken == 0 {
            let slots: Vec<_> = stream.by_ref().take(capacity).collect();
            let cursor = Cursor { read: slots.len() as u64, taken: 0 };
            return Ok(Self { stream: (slots.len() == capacity).then_some(stream), slots, key, cursor });
        }
        let (held, has_ended) = held_at(cursor, capacity, key)?;
        let mut order: Vec<usize> = (0..held.len()).collect();
        order.sort_unstable_by_key(|&slot| held[slot]);
        let mut slots: Vec<Option<Result<T>>> = held.iter().map(|_| None).collect();
        let mut read = 0;
        for slot in order {
            let short = || error!(Invalid, "the position is after {} examples, but the stream has fewer", cursor.read);
            slots[slot] = Some(stream.nth((held[slot] - read) as usize).ok_or_else(short)?);
            read = held[slot] + 1;
        }
        Ok(Self { stream: (!has_ended).then_some(stream), slots: slots.into_iter().flatten().collect(), key, cursor })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }
}

impl<T> Iterator for ShuffleBuffer<T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        if self.slots.is_empty() {
            return None;
        }
        let slot = slot(self.key, self.cursor.taken, self.slots.len());
        self.cursor.taken += 1;
        let Some(new) = self.stream.as_mut().and_then(Iterator::next) else {
            self.stream = None;
            return Some(self.slots.swap_remove(slot));
        };
        self.cursor.read += 1;
        Some(std::mem::replace(&mut self.slots[slot], new))
    }
}

fn slot(key: u64, draw: u64, slots: usize) -> usize {
    ((u128::from(Generator::mix(key, draw)) * slots as u128) >> 64) as usize
}

/// The place in the stream of each slot's example, and whether the stream had ended.
fn held_at(Cursor { read, taken }: Cursor, capacity: usize, key: u64) -> Result<(Vec<u64>, bool)> {
    let filled = read.min(capacity as u64);
    let refills = read - filled;
    ensure!((refills..=read).contains(&taken), Invalid, "the position is not one that a stream can have");
    let mut held: Vec<u64> = (0..filled).collect();
    // A slot holds its last refill, so the draws are followed back only until every slot has had one.
    let mut unknown = filled;
    for draw in (0..refills).rev() {
        let slot = slot(key, draw, held.len());
        if held[slot] < filled {
            held[slot] = filled + draw;
            unknown -= 1;
        }
        if unknown == 0 {
            break;
        }
    }
    for draw in refills..taken {
        held.swap_remove(slot(key, draw, held.len()));
    }
    Ok((held, taken > refills))
}
