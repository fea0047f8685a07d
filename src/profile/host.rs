//! What the host's threads were doing at any time: which span they were in, or whether they waited for a device.

use std::collections::HashMap;
use std::ops::Range;

use super::Trace;
use super::record::{Kind, Record, Time};

/// Stretches of time that do not overlap, in order, each with a record.
#[derive(Default)]
struct Track<'a>(Vec<(Range<Time>, &'a Record)>);

impl<'a> Track<'a> {
    /// Adds what is not covered yet. They must come in the order of their starts.
    fn push(&mut self, time: Range<Time>, record: &'a Record) {
        let start = self.0.last().map_or(time.start, |(last, _)| last.end.max(time.start));
        self.0.extend((start < time.end).then_some((start..time.end, record)));
    }

    fn of_overlapping(mut all: Vec<(Range<Time>, &'a Record)>) -> Self {
        all.sort_by_key(|(time, _)| time.start);
        let mut track = Self::default();
        all.into_iter().for_each(|(time, record)| track.push(time, record));
        track
    }

    /// The innermost at each time, of stays that nest.
    fn of_nested(stays: &[&'a Record]) -> Self {
        let mut track = Self::default();
        let mut open: Vec<&Record> = Vec::new();
        for next in stays.iter().map(Some).chain([None]) {
            let time = next.map_or(Time::MAX, |next| next.start);
            while let Some(stay) = open.pop_if(|stay| stay.end() <= time) {
                track.push(stay.start..stay.end(), stay);
            }
            open.last().inspect(|outer| track.push(outer.start..time, outer));
            open.extend(next);
        }
        track
    }
}

/// Cuts a stretch of time into pieces, each with the record that covers it, if any does.
fn cut<'a>(track: Option<&Track<'a>>, time: Range<Time>, mut visit: impl FnMut(Range<Time>, Option<&'a Record>)) {
    let all = track.map_or(&[][..], |track| &track.0);
    let mut at = time.start;
    let later = &all[all.partition_point(|(covered, _)| covered.end <= time.start)..];
    for (covered, record) in later.iter().take_while(|(covered, _)| covered.start < time.end) {
        if at < covered.start {
            visit(at..covered.start, None);
        }
        let end = covered.end.min(time.end);
        visit(at.max(covered.start)..end, Some(record));
        at = end;
    }
    if at < time.end {
        visit(at..time.end, None);
    }
}

/// A rank, and one of its threads or else all of them.
type Threads<'a> = (u32, Option<&'a str>);

pub(super) struct Host<'a> {
    spans: HashMap<Threads<'a>, Track<'a>>,
    waits: HashMap<Threads<'a>, Track<'a>>,
}

impl<'a> Host<'a> {
    pub(super) fn of(trace: &'a Trace) -> Self {
        let mut stays = HashMap::<Threads, Vec<&Record>>::new();
        let mut waits = HashMap::<Threads, Vec<_>>::new();
        for record in &trace.records {
            let thread = (record.rank, Some(&*record.thread));
            if record.kind == Kind::Span {
                stays.entry(thread).or_default().push(record);
            } else if record.kind.is_question() {
                for threads in [thread, (record.rank, None)] {
                    waits.entry(threads).or_default().push((record.queued_ns..record.end(), record));
                }
            }
        }
        let mut spans: HashMap<_, _> =
            stays.into_iter().map(|(thread, stays)| (thread, Track::of_nested(&stays))).collect();
        let mut ranks = HashMap::<Threads, Vec<_>>::new();
        let mut threads: Vec<_> = spans.iter().collect();
        threads.sort_by_key(|(thread, _)| **thread);
        for ((rank, _), track) in threads {
            ranks.entry((*rank, None)).or_default().extend(track.0.iter().cloned());
        }
        spans.extend(ranks.into_iter().map(|(rank, all)| (rank, Track::of_overlapping(all))));
        Self { spans, waits: waits.into_iter().map(|(threads, all)| (threads, Track::of_overlapping(all))).collect() }
    }

    /// Cuts a stretch of time by the innermost span of the thread that queued `message`. Where that thread was in none,
    /// another thread's counts, if that was entered after `since`.
    pub(super) fn spans(
        &self,
        message: &'a Record,
        time: Range<Time>,
        since: Time,
        mut visit: impl FnMut(Range<Time>, Option<&'a Record>),
    ) {
        cut(self.spans.get(&(message.rank, Some(&*message.thread))), time, |time, stay| match stay {
            Some(_) => visit(time, stay),
            None => cut(self.spans.get(&(message.rank, None)), time, |time, stay| {
                visit(time, stay.filter(|stay| stay.start >= since));
            }),
        });
    }

    /// The parts of a stretch of time in which the thread that queued `message` waited for no device. A thread that never
    /// waits is taken to work for those that do.
    pub(super) fn not_waiting(&self, message: &'a Record, time: Range<Time>, mut visit: impl FnMut(Range<Time>)) {
        let own = self.waits.get(&(message.rank, Some(&*message.thread)));
        cut(own.or(self.waits.get(&(message.rank, None))), time, |time, wait| {
            if wait.is_none() {
                visit(time);
            }
        });
    }
}
