//! One request or step from its start to its end: what it had to wait for, in order, across devices.
//!
//! The critical path is found backward. Each message began after the last of three things: it was queued, the message
//! before it on its device ended, and the values that it receives were sent. The path goes on from that one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use serde::Serialize;

use super::host::Host;
use super::record::{Kind, Record, Time};
use super::rows::{self, NO_SPAN};
use super::summary::{self, Period};
use super::survey::{Survey, seconds};
use super::{Row, Trace};
use crate::Result;
use crate::error::error;

/// A device's pause that is shorter than this is the actor's own overhead, and counts as running.
const OVERHEAD: Time = 100_000;
/// How many names an error lists.
const LISTED: usize = 8;

/// Why one job or step took as long as it did, from [`Trace::story`]. `Display` gives tables, whose length is the precision.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Story {
    /// The job or the step.
    pub period: Period,
    /// How many have its name. This is the slowest of them.
    pub namesakes: usize,
    /// The spans that it was started in, and their fields.
    pub spans: String,
    /// How many operations ran for it, those of its batches included.
    pub operation_count: u64,
    /// The most bytes in the tensors that it made, if the trace has its totals.
    pub peak_bytes: Option<u64>,
    /// For each of its batches or shared steps in the trace, how many requests that had.
    pub batch_sizes: Vec<usize>,
    /// The jobs whose work kept it waiting, according to its own totals.
    pub blocked_by: Vec<BlockingJob>,
    /// The chain of waits and work that decided when it ended, in order. Their times add up to the part that the trace has.
    pub critical_path: Vec<Segment>,
    /// The same time by its causes, with each operation apart; the longest first.
    pub causes: Vec<Segment>,
    /// All its work, on or off that path, by operation.
    pub operations: Vec<Row>,
}

/// A job that had the device while the subject of a [`Story`] waited for it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BlockingJob {
    /// Its name, which is empty for work outside any named job.
    pub job: String,
    /// The priority of its work.
    pub priority: String,
    /// How long the subject waited for it.
    pub seconds: f64,
}

/// What a request was waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SegmentKind {
    /// A place in a scheduler, or its batch.
    Queued,
    /// The host, which had yet to queue its next work.
    Host,
    /// Other work on its device.
    Blocked,
    /// A device that was starting, or compiling kernels.
    Setup,
    /// Values from another device, or a thread that had to be woken.
    Waiting,
    /// Its own work.
    Run,
}

/// A part of a critical path.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// What it was waiting for.
    pub kind: SegmentKind,
    /// The device, unless it waited for none.
    pub device: String,
    /// The span, the other job and its operation, or its own costliest operation.
    pub what: String,
    /// The file and line of that operation.
    pub line: String,
    /// When it began, or first did, since the trace began.
    pub start_seconds: f64,
    /// How long it took.
    pub seconds: f64,
}

/// A part of the path, with the record that explains it.
struct Piece<'a> {
    kind: SegmentKind,
    time: Range<Time>,
    cause: Option<&'a Record>,
}

/// What a story is about.
struct Subject<'a> {
    period: Period,
    record: Record,
    time: Range<Time>,
    messages: Vec<&'a Record>,
    /// Its batches, in order.
    batches: Vec<&'a Record>,
    namesakes: usize,
}

impl Trace {
    /// The story of the job with this name, or of a step such as `step 43`. Of several, it is the slowest's. A job also
    /// goes by `#` and its number, as in the [summary](super::Summary::jobs).
    ///
    /// # Errors
    ///
    /// If there is none. The error lists the slowest that there are.
    pub fn story(&self, name: &str) -> Result<Story> {
        let survey = Survey::of(self);
        let subject = job_named(&survey, name).or_else(|| step_named(&survey, name));
        let subject = subject.ok_or_else(|| unknown(&survey, name))?;
        let mut pieces = PathFinder::new(&survey, &subject).find(0);
        // Work that is dropped with its job leaves no record, so only the job's totals know what held that up.
        let blocked = pieces
            .iter()
            .filter(|piece| piece.kind == SegmentKind::Blocked)
            .map(|piece| piece.time.end - piece.time.start);
        let failed = subject.record.totals.as_ref().filter(|_| !subject.record.error.is_empty());
        let unexplained = failed.map_or(0, |totals| totals.blocked_ns.saturating_sub(blocked.sum()));
        if unexplained >= OVERHEAD {
            pieces = PathFinder::new(&survey, &subject).find(unexplained);
        }
        let Subject { period, record, messages, batches, namesakes, .. } = subject;
        let totals = record.totals.as_deref();
        let blockers = totals.iter().flat_map(|totals| &totals.blocked_by).map(|by| BlockingJob {
            job: by.job.to_string(),
            priority: by.priority.to_string(),
            seconds: seconds(by.ns),
        });
        let ran = messages.iter().filter(|message| message.kind == Kind::Operation && !message.interrupted);
        Ok(Story {
            period,
            namesakes,
            spans: format!("{} {}", &*record.span, &*record.span_fields).trim().into(),
            operation_count: totals
                .map_or_else(|| ran.map(|message| message.messages()).sum(), |totals| totals.operations),
            peak_bytes: totals.map(|totals| totals.peak_bytes),
            batch_sizes: batches.iter().flat_map(|batch| &batch.totals).map(|totals| totals.requests.len()).collect(),
            blocked_by: blockers.collect(),
            critical_path: path(&survey, &pieces),
            causes: causes(&survey, &pieces),
            operations: rows::by_operation(self, messages.into_iter().filter(|message| message.kind.is_work())),
        })
    }
}

fn job_named<'a>(survey: &'a Survey<'a>, name: &str) -> Option<Subject<'a>> {
    let jobs = &survey.jobs;
    let is_named = |&job: &usize| {
        let Record { rank, caller, .. } = jobs.all[job];
        [jobs.name(job), format!("#{caller}")].iter().any(|own| own == name || survey.label((rank, own)) == name)
    };
    let named: Vec<usize> = (0..jobs.all.len()).filter(is_named).collect();
    let job = *named.iter().max_by_key(|&&job| jobs.all[job].elapsed())?;
    let helpers = jobs.helpers_of(job);
    let is_own =
        |record: &&Record| record.kind.is_message() && jobs.of_record(record).is_some_and(|job| helpers.contains(&job));
    let batches = helpers.iter().filter(|&&helper| helper != job && jobs.is_batch(helper));
    let record = jobs.all[job].clone();
    Some(Subject {
        period: summary::job_periods(survey).swap_remove(job),
        time: record.start..record.end(),
        record,
        messages: survey.trace.records.iter().filter(is_own).collect(),
        batches: batches.map(|&batch| &jobs.all[batch]).collect(),
        namesakes: named.len(),
    })
}

fn step_named<'a>(survey: &'a Survey<'a>, name: &str) -> Option<Subject<'a>> {
    let steps = &survey.steps;
    let mut periods = summary::step_periods(survey);
    let named: Vec<usize> =
        (0..periods.len()).filter(|&step| steps.names[step] == name || periods[step].name == name).collect();
    let step = *named.iter().max_by_key(|&&step| steps.times[step].end - steps.times[step].start)?;
    let is_own = |record: &&Record| record.kind.is_message() && steps.of_record(record) == Some(step);
    let messages: Vec<&Record> = survey.trace.records.iter().filter(is_own).collect();
    Some(Subject {
        period: periods.swap_remove(step),
        record: steps.all[step].stay.clone(),
        time: steps.times[step].clone(),
        messages,
        batches: Vec::new(),
        namesakes: named.len(),
    })
}

fn unknown(survey: &Survey, name: &str) -> crate::Error {
    let mut all = summary::requests(survey);
    all.extend(summary::step_periods(survey));
    all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let mut listed = HashSet::new();
    let distinct = all.iter().filter(|period| listed.insert(&period.name));
    let names: Vec<String> = distinct.take(LISTED).map(|period| format!("{:?}", period.name)).collect();
    match names.is_empty() {
        true => error!(Invalid, "the trace has no job {name:?}, nor any other job or step"),
        false => error!(Invalid, "the trace has no job or step {name:?}; its slowest are {}", names.join(", ")),
    }
}

struct PathFinder<'a, 's> {
    survey: &'a Survey<'a>,
    subject: &'s Subject<'a>,
    host: Host<'a>,
    /// The path from here on is known.
    cursor: Time,
    /// The latest first.
    pieces: Vec<Piece<'a>>,
}

impl<'a, 's> PathFinder<'a, 's> {
    fn new(survey: &'a Survey<'a>, subject: &'s Subject<'a>) -> Self {
        Self { survey, subject, host: Host::of(survey.trace), cursor: subject.time.end, pieces: Vec::new() }
    }

    /// `blocked` is how long the subject was held up at its end, beyond what its records show.
    fn find(mut self, blocked: Time) -> Vec<Piece<'a>> {
        let messages = &self.subject.messages;
        // For each message, the one before it on its device or the send that it receives, whichever ended last.
        let mut latest = HashMap::new();
        let mut sends = HashMap::new();
        let mut last_send = None;
        let mut causes = Vec::new();
        for (number, message) in messages.iter().enumerate() {
            let send = sends.get(&((message.rank, &*message.source), message.source_id)).copied();
            // A collective needs every device's part, and those come in order.
            let send = if message.is_in_collective() && message.is_arrival() { send.max(last_send) } else { send };
            let earlier = [latest.insert(message.place(), number), send].into_iter().flatten();
            causes.push(earlier.max_by_key(|&earlier| messages[earlier].end()));
            if message.kind == Kind::Send {
                sends.insert((message.place(), message.id), number);
                last_send = Some(number);
            }
        }
        let mut answers: Vec<usize> =
            (0..messages.len()).filter(|&number| messages[number].kind.is_question()).collect();
        answers.sort_by_key(|&number| messages[number].end());

        // A job that timed out may have been waiting for work that ran later.
        let end = self.cursor;
        let is_pending = |&number: &usize| messages[number].queued_ns < end && messages[number].end() > end;
        let has_failed = !self.subject.record.error.is_empty();
        let ended = (0..messages.len()).filter(|&number| messages[number].end() <= end);
        let mut next = (0..messages.len()).find(is_pending).filter(|_| has_failed);
        next = next.or(ended.max_by_key(|&number| messages[number].end()));
        let last_end = next.map_or(0, |number| messages[number].end());
        let last_wait = self.subject.record.totals.as_ref().map_or(0, |totals| totals.last_wait_ns);
        self.push(SegmentKind::Queued, end.saturating_sub(last_wait).max(last_end), None);
        self.push(SegmentKind::Blocked, self.cursor.saturating_sub(blocked).max(last_end), None);
        let mut queuer = next.map(|number| messages[number]);
        while let Some(number) = next {
            let message = messages[number];
            self.on_host(message.end(), queuer);
            self.push(SegmentKind::Run, message.start, Some(message));
            // The rest of an interrupted operation counts as queued only when it resumes, but the host had no part in that.
            let has_held_it_up = |cause: &Record| cause.interrupted || cause.end() >= message.queued_ns;
            next = causes[number].filter(|&cause| has_held_it_up(messages[cause]));
            self.in_queue(next.map_or(message.queued_ns, |cause| messages[cause].end()), message);
            // Otherwise the host had yet to queue it, having last waited for an answer.
            let answered = &answers[..answers.partition_point(|&answer| messages[answer].end() <= message.queued_ns)];
            next = next.or(answered.last().copied().filter(|&answer| answer < number));
            queuer = Some(message);
        }
        self.on_host(self.subject.time.start, queuer);
        self.pieces.reverse();
        self.pieces
    }

    /// Adds the time from `start` up to what is known.
    fn push(&mut self, kind: SegmentKind, start: Time, cause: Option<&'a Record>) {
        let start = start.max(self.subject.time.start);
        if start < self.cursor {
            self.pieces.push(Piece { kind, time: start..self.cursor, cause });
            self.cursor = start;
        }
    }

    /// Since `from`, the message could have run, had its device been free.
    fn in_queue(&mut self, from: Time, message: &'a Record) {
        let device = &self.survey.devices[&message.place()];
        let begun = &device[..device.partition_point(|other| other.start < self.cursor)];
        let others =
            begun.iter().rev().take_while(|other| other.end() > from).filter(|other| other.kind != Kind::Barrier);
        for other in others.map(Some).chain([None]) {
            let idle_since = other.map_or(from, |other| other.end());
            let is_overhead = self.cursor.saturating_sub(idle_since) < OVERHEAD;
            self.push(if is_overhead { SegmentKind::Run } else { SegmentKind::Waiting }, idle_since, Some(message));
            let Some(other) = other else { break };
            let kind = if other.kind.is_work() { SegmentKind::Blocked } else { SegmentKind::Setup };
            self.push(kind, other.start.max(from), Some(other));
        }
    }

    /// Since `from`, nothing was queued that it waited for.
    fn on_host(&mut self, from: Time, queuer: Option<&'a Record>) {
        let Subject { record, batches, .. } = self.subject;
        let admitted = record.totals.as_ref().map_or(0, |totals| record.start.saturating_add(totals.admitted_after_ns));
        let from = from.max(self.subject.time.start);
        while self.cursor > from {
            let begun = batches.partition_point(|batch| batch.start < self.cursor);
            let (is_queued, since) = match batches[..begun].last() {
                Some(batch) if batch.end() >= self.cursor => (false, batch.start),
                Some(batch) => (begun < batches.len(), batch.end()),
                None if batches.is_empty() && self.cursor > admitted => (false, admitted),
                None => (true, from),
            };
            let since = since.max(from);
            let mut stays = vec![(since, None)];
            if let Some(queuer) = queuer.filter(|_| !is_queued) {
                self.host.spans(queuer, since..self.cursor, Time::MAX, |time, stay| stays.push((time.start, stay)));
            }
            let kind = if is_queued { SegmentKind::Queued } else { SegmentKind::Host };
            stays.into_iter().rev().for_each(|(start, stay)| self.push(kind, start, stay));
        }
    }
}

fn segment(survey: &Survey, piece: &Piece) -> Segment {
    let Piece { kind, time, cause } = piece;
    let what = match (kind, cause) {
        (SegmentKind::Queued, _) => "for a place or a batch".into(),
        (SegmentKind::Blocked, None) => "by other work, until it gave up".into(),
        (_, None) => NO_SPAN.into(),
        (SegmentKind::Host, Some(stay)) => stay.span.to_string(),
        (SegmentKind::Blocked, Some(other)) => {
            let step = survey.steps.of_record(other).filter(|_| !other.is_of_job());
            format!(
                "by `{}` of {}",
                other.title(),
                step.map_or_else(|| other.owner(), |step| survey.steps.names[step].clone())
            )
        }
        (SegmentKind::Waiting, Some(message)) => format!("to begin `{}`", message.title()),
        (_, Some(record)) => record.title(),
    };
    let on_device = cause.filter(|cause| !cause.device.is_empty());
    Segment {
        kind: *kind,
        device: on_device.map(|record| survey.label(record.place())).unwrap_or_default(),
        what,
        line: on_device.map(|record| record.line.to_string()).unwrap_or_default(),
        start_seconds: seconds(time.start),
        seconds: seconds(time.end - time.start),
    }
}

/// Joins neighbours of one kind on one device, under the name of their longest cause.
fn path(survey: &Survey, pieces: &[Piece]) -> Vec<Segment> {
    let device = |piece: &Piece<'_>| piece.cause.map(|cause| cause.device.clone()).unwrap_or_default();
    let join = |alike: &[Piece]| {
        let mut causes = causes(survey, alike);
        let more = if causes.len() > 1 { format!(", and {} more", causes.len() - 1) } else { String::new() };
        let longest = causes.swap_remove(0);
        let time = alike[0].time.start..alike[alike.len() - 1].time.end;
        Segment {
            what: longest.what + &more,
            start_seconds: seconds(time.start),
            seconds: seconds(time.end - time.start),
            ..longest
        }
    };
    pieces.chunk_by(|a, b| a.kind == b.kind && device(a) == device(b)).map(join).collect()
}

fn causes(survey: &Survey, pieces: &[Piece]) -> Vec<Segment> {
    let mut all = BTreeMap::<_, Segment>::new();
    for segment in pieces.iter().map(|piece| segment(survey, piece)) {
        let key = (segment.kind, segment.device.clone(), segment.what.clone(), segment.line.clone());
        all.entry(key).and_modify(|known| known.seconds += segment.seconds).or_insert(segment);
    }
    let mut all: Vec<Segment> = all.into_values().collect();
    all.sort_by_key(|segment| Reverse(segment.seconds.to_bits()));
    all
}
