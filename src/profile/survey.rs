//! A trace, indexed for the questions that are asked of it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::Trace;
use super::jobs::Jobs;
use super::record::{Kind, Place, Record, Time};
use super::steps::{SpanRun, Steps, span_runs};

pub(super) fn seconds(time: Time) -> f64 {
    time as f64 / 1e9
}

pub(super) struct Survey<'a> {
    pub trace: &'a Trace,
    pub devices: BTreeMap<Place<'a>, Vec<&'a Record>>,
    /// From the first thing that was queued or started on a device to the last that ended.
    pub window: Range<Time>,
    pub span_runs: Vec<SpanRun<'a>>,
    pub steps: Steps<'a>,
    pub jobs: Jobs,
    sends: HashMap<(Place<'a>, u64), &'a Record>,
    has_ranks: bool,
}

impl<'a> Survey<'a> {
    pub(super) fn of(trace: &'a Trace) -> Self {
        let devices = trace.devices();
        let all = || devices.values().flatten();
        let first = all().map(|record| record.queued_ns).min().unwrap_or(0);
        let last = all().map(|record| record.end()).max().unwrap_or(0);
        let sends = all().filter(|record| record.kind == Kind::Send).map(|&send| ((send.place(), send.id), send));
        let span_runs = span_runs(trace);
        Self {
            trace,
            window: first..last,
            steps: Steps::of(trace, &span_runs),
            span_runs,
            jobs: Jobs::of(trace),
            sends: sends.collect(),
            has_ranks: devices.keys().any(|(rank, _)| *rank > 0),
            devices,
        }
    }

    pub(super) fn seconds(&self) -> f64 {
        seconds(self.window.end - self.window.start)
    }

    /// The name of a device, a thread, a step or a job, after its rank if the trace has several.
    pub(super) fn label(&self, (rank, name): Place) -> String {
        if self.has_ranks { format!("rank {rank} {name}") } else { name.into() }
    }

    pub(super) fn work(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        self.trace.records.iter().filter(|record| record.kind.is_work())
    }

    /// The first half of the transfer that this record ends.
    pub(super) fn send_of(&self, receive: &'a Record) -> Option<&'a Record> {
        let key = ((receive.rank, &*receive.source), receive.source_id);
        (receive.kind == Kind::Receive).then(|| self.sends.get(&key).copied())?
    }
}
