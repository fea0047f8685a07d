//! The spans of a trace from first entry to last exit, and those of them that are its steps.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use std::ops::Range;

use super::record::{Kind, NESTED, Record, Time};
use super::{Trace, fields};

/// How many steps can be under way at once, for their work to be told apart.
const MAX_OVERLAP: usize = 64;

/// One span, however often it was entered.
#[derive(Clone, Copy)]
pub(super) struct SpanRun<'a> {
    /// Its last stay, which has all its fields.
    pub stay: &'a Record,
    pub start: Time,
    pub end: Time,
}

/// In the order of their starts.
pub(super) fn span_runs(trace: &Trace) -> Vec<SpanRun<'_>> {
    let mut runs: Vec<SpanRun> = Vec::new();
    let mut places = HashMap::new();
    for stay in trace.records.iter().filter(|record| record.kind == Kind::Span) {
        // Format 1 did not number its spans, so each stay counts there.
        let place = if stay.id == 0 { runs.len() } else { *places.entry((stay.rank, stay.id)).or_insert(runs.len()) };
        match runs.get_mut(place) {
            Some(run) => *run = SpanRun { stay, end: run.end.max(stay.end()), ..*run },
            None => runs.push(SpanRun { stay, start: stay.start, end: stay.end() }),
        }
    }
    runs
}

/// Whether a record's spans are `path`, or lie within it.
fn is_within(record: &Record, path: &str) -> bool {
    record.span.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with(NESTED))
}

/// The outermost spans named `step`; or else the repeated span with the most work, and the outermost of such.
#[derive(Default)]
pub(super) struct Steps<'a> {
    /// By rank and start.
    pub all: Vec<SpanRun<'a>>,
    pub names: Vec<String>,
    /// Each one's own time: until its work is done, and from when that of its thread's last step was. A thread may queue
    /// a step while the one before still runs, and then its span covers the wait for the wrong step.
    pub times: Vec<Range<Time>>,
}

impl<'a> Steps<'a> {
    pub(super) fn of(trace: &'a Trace, runs: &[SpanRun<'a>]) -> Self {
        let Some(path) = Self::choose(trace, runs) else { return Self::default() };
        let mut all: Vec<SpanRun> = runs.iter().filter(|run| *run.stay.span == *path).copied().collect();
        all.sort_by_key(|step| (step.stay.rank, step.start));

        // They go by their last field if that numbers them, and otherwise by their order.
        let number = |step: &SpanRun| fields::parse(&step.stay.span_fields).last()?.1.parse::<u64>().ok();
        let numbers: HashSet<_> = all.iter().filter_map(|step| Some((step.stay.rank, number(step)?))).collect();
        let name = |(ordinal, step): (u64, &SpanRun)| {
            format!("{} {}", &*step.stay.name, number(step).filter(|_| numbers.len() == all.len()).unwrap_or(ordinal))
        };
        let ranks = all.chunk_by(|a, b| a.stay.rank == b.stay.rank);
        let names = ranks.flat_map(|steps| (1..).zip(steps).map(name)).collect();
        let steps = Self { names, all, times: Vec::new() };
        Self { times: steps.own_times(trace), ..steps }
    }

    fn own_times(&self, trace: &Trace) -> Vec<Range<Time>> {
        let mut times: Vec<_> = self.all.iter().map(|step| step.start..step.end).collect();
        for record in trace.records.iter().filter(|record| record.kind.is_work()) {
            self.of_record(record).inspect(|&step| times[step].end = times[step].end.max(record.end()));
        }
        // For each thread, when its last step's span ended, and when that step's work did.
        let mut last_ends = HashMap::new();
        for (step, time) in self.all.iter().zip(&mut times) {
            let last = last_ends.insert((step.stay.rank, &step.stay.thread), (step.end, time.end));
            if let Some((_, done)) = last.filter(|(left, _)| *left <= step.start) {
                time.start = done.clamp(time.start, time.end);
            }
        }
        times
    }

    fn choose(trace: &'a Trace, runs: &[SpanRun<'a>]) -> Option<&'a str> {
        let mut counts = BTreeMap::<(&str, &str), usize>::new();
        runs.iter().for_each(|run| *counts.entry((&run.stay.span, &run.stay.name)).or_default() += 1);
        let mut own_times = HashMap::<&str, Time>::new();
        for record in trace.records.iter().filter(|record| record.kind.is_work()) {
            let time = own_times.entry(&record.span).or_default();
            *time = time.saturating_add(record.duration);
        }
        let mut times = HashMap::<&str, Time>::new();
        for (path, own) in own_times {
            for time in outer_paths(path) {
                let time = times.entry(time).or_default();
                *time = time.saturating_add(own);
            }
        }
        // A model's layers repeat too, but they are not steps.
        let repeats = |(path, name): (&str, &str), count| {
            count > 1 && !path.split(NESTED).any(|name| name == "layer") && name != "step"
        };
        let candidates = counts.into_iter().filter(|&(key, count)| key.1 == "step" || repeats(key, count));
        let merit =
            |(path, name): (&'a str, &str)| Some(((name == "step", *times.get(path)?, Reverse(path.len())), path));
        candidates.filter_map(|(key, _)| merit(key)).max().map(|(_, path)| path)
    }

    /// The step in which a message was queued.
    pub(super) fn of_record(&self, record: &Record) -> Option<usize> {
        let begun = self.all.partition_point(|step| (step.stay.rank, step.start) <= (record.rank, record.queued_ns));
        self.all.first().filter(|step| is_within(record, &step.stay.span))?;
        let is_open = |&step: &usize| self.all[step].stay.rank == record.rank && record.queued_ns <= self.all[step].end;
        let likeness = |&step: &usize| {
            let stay = self.all[step].stay;
            (record.span_fields.starts_with(&*stay.span_fields), record.thread == stay.thread)
        };
        (begun.saturating_sub(MAX_OVERLAP)..begun).filter(is_open).max_by_key(likeness)
    }
}

/// A path of spans, and those of the spans around it, the outermost first. Past 32, the rest count as one.
pub(super) fn outer_paths(path: &str) -> impl Iterator<Item = &str> {
    const MAX_DEPTH: usize = 32;
    path.match_indices(NESTED).take(MAX_DEPTH - 1).map(|(end, _)| &path[..end]).chain([path])
}
