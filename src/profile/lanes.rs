//! Which lane of a timeline each record lies on. The slices of one lane never overlap, unless they are spans that nest.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use super::record::{Kind, Record, Time};

/// In the order in which viewers show them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LaneKind {
    Device,
    Passes,
    Stream,
    Thread,
    Jobs,
    Batches,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct LaneKey<'a> {
    pub rank: u32,
    pub kind: LaneKind,
    /// A device or a thread.
    pub owner: &'a str,
    pub stream: &'a str,
    /// Records that overlap go in further rows.
    pub row: usize,
}

impl<'a> LaneKey<'a> {
    pub(super) fn of_thread(record: &'a Record) -> Self {
        Self { rank: record.rank, kind: LaneKind::Thread, owner: &record.thread, stream: "", row: 0 }
    }

    pub(super) fn name(&self) -> String {
        match self.kind {
            LaneKind::Device | LaneKind::Thread => self.owner.into(),
            LaneKind::Passes => format!("{} passes", self.owner),
            LaneKind::Stream => format!("{} {}", self.owner, self.stream),
            LaneKind::Jobs => "jobs".into(),
            LaneKind::Batches => "batches".into(),
        }
    }
}

/// The rows of one lane: those that are taken, by when they come free, and those that are free.
#[derive(Default)]
struct Rows {
    taken: BinaryHeap<Reverse<(Time, usize)>>,
    free: BinaryHeap<Reverse<usize>>,
}

#[derive(Default)]
pub(super) struct Lanes<'a>(HashMap<LaneKey<'a>, Rows>);

impl<'a> Lanes<'a> {
    /// Records must come in the order of their starts.
    pub(super) fn place(&mut self, record: &'a Record) -> LaneKey<'a> {
        let key = |kind, owner| LaneKey { rank: record.rank, kind, owner, stream: &record.stream, row: 0 };
        let is_in_batch = record.totals.as_ref().is_some_and(|totals| totals.in_batch);
        let first_row = match record.kind {
            Kind::Span => return LaneKey::of_thread(record),
            Kind::Pass => key(LaneKind::Passes, &record.device),
            Kind::Stream => key(LaneKind::Stream, &record.device),
            Kind::Job => key(if is_in_batch { LaneKind::Batches } else { LaneKind::Jobs }, ""),
            _ => return key(LaneKind::Device, &record.device),
        };
        let Rows { taken, free } = self.0.entry(first_row).or_default();
        while let Some(&Reverse((_, row))) = taken.peek().filter(|Reverse((end, _))| *end <= record.start) {
            taken.pop();
            free.push(Reverse(row));
        }
        let row = free.pop().map_or(taken.len(), |Reverse(row)| row);
        taken.push(Reverse((record.end(), row)));
        LaneKey { row, ..first_row }
    }
}
