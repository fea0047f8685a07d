//! The report as one HTML page. Its script gets the trace as columns of numbers, with what repeats stored once.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::io::{Result, Write};

use serde::Serialize;

use super::lanes::{LaneKey, LaneKind, Lanes};
use super::record::{Kind, Record, Time};
use super::survey::Survey;
use super::{Comparison, Summary, Trace, queue_depth};

/// Slices that do not overlap, in order. A start is counted from the one before it.
#[derive(Serialize)]
struct Lane {
    kind: LaneKind,
    rank: u32,
    name: String,
    /// Counts the lanes of one name: the depth of a thread's spans, or the rows of jobs that overlap.
    row: usize,
    starts: Vec<Time>,
    durations: Vec<Time>,
    details: Vec<usize>,
    /// On a device's lane alone: for each slice, its time in the queue and the bytes that were live.
    waits: Vec<Time>,
    memory: Vec<u64>,
    /// On a device's lane alone: each time at which the queue's depth changes, with the new depth.
    queue: Vec<(Time, u64)>,
    #[serde(skip)]
    last: Time,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
struct Details {
    kind: Kind,
    backward: bool,
    flops: u64,
    bytes: u64,
    /// Places in the list of texts, in the order of `FIELDS` in the script.
    texts: [usize; 15],
}

#[derive(Serialize)]
struct Data<'a> {
    summary: Summary,
    comparison: Option<Comparison>,
    lanes: Vec<Lane>,
    details: Vec<Details>,
    texts: Vec<&'a str>,
}

/// A list that has each value once.
struct Distinct<T> {
    all: Vec<T>,
    places: HashMap<T, usize>,
}

impl<T: Copy + Eq + Hash> Distinct<T> {
    fn new() -> Self {
        Self { all: Vec::new(), places: HashMap::new() }
    }

    fn place(&mut self, value: T) -> usize {
        *self.places.entry(value).or_insert_with(|| {
            self.all.push(value);
            self.all.len() - 1
        })
    }
}

fn details<'a>(record: &'a Record, known: &mut Distinct<&'a str>) -> Details {
    let Record { kind, backward, flops, bytes, .. } = *record;
    let Record { name, kernel, shapes, output, dtype, clock, line, span, span_fields, .. } = record;
    let Record { job, priority, module, source, members, error, .. } = record;
    let texts = [
        name,
        kernel,
        shapes,
        output,
        dtype,
        clock,
        line,
        span,
        span_fields,
        job,
        priority,
        module,
        source,
        members,
        error,
    ];
    Details { kind, backward, flops, bytes, texts: texts.map(|text| known.place(text)) }
}

impl Lane {
    fn new(survey: &Survey, key: &LaneKey) -> Self {
        let device = survey.devices.get(&(key.rank, key.owner)).filter(|_| key.kind == LaneKind::Device);
        Self {
            kind: key.kind,
            rank: key.rank,
            name: survey.label((key.rank, &key.name())),
            row: key.row,
            starts: Vec::new(),
            durations: Vec::new(),
            details: Vec::new(),
            waits: Vec::new(),
            memory: Vec::new(),
            queue: device.map(|device| queue_depth::plotted(device)).unwrap_or_default(),
            last: 0,
        }
    }

    fn push(&mut self, record: &Record, details: usize) {
        self.starts.push(record.start - std::mem::replace(&mut self.last, record.start));
        self.durations.push(record.duration);
        self.details.push(details);
        if record.kind.occupies_device() {
            self.waits.push(record.queue_wait_ns);
            let held = if record.kind.is_message() { Some(&record.live_bytes) } else { self.memory.last() };
            self.memory.push(held.copied().unwrap_or(0));
        }
    }
}

fn data(trace: &Trace, comparison: Option<Comparison>) -> Data<'_> {
    let survey = Survey::of(trace);
    let mut rows = Lanes::default();
    let mut lanes = BTreeMap::new();
    let mut texts = Distinct::new();
    let mut distinct = Distinct::new();
    // For each thread, the ends of the spans that it is in.
    let mut open = HashMap::<_, Vec<Time>>::new();
    for record in &trace.records {
        let mut key = rows.place(record);
        if record.kind == Kind::Span {
            let ends = open.entry(key).or_default();
            while ends.pop_if(|end| *end <= record.start).is_some() {}
            key.row = ends.len();
            ends.push(record.end());
        }
        let number = distinct.place(details(record, &mut texts));
        // A device's passes and streams follow it, and the host's lanes come first.
        let is_on_device = !record.device.is_empty();
        let lane = lanes.entry((key.rank, is_on_device, key.owner, key)).or_insert_with(|| Lane::new(&survey, &key));
        lane.push(record, number);
    }
    Data {
        summary: Summary::surveyed(&survey),
        comparison,
        lanes: lanes.into_values().collect(),
        details: distinct.all,
        texts: texts.all,
    }
}

pub(super) fn write(trace: &Trace, comparison: Option<Comparison>, sink: &mut impl Write) -> Result<()> {
    // In JSON a `<` can only be part of a string, and with none left, no text can end the element.
    let data = serde_json::to_string(&data(trace, comparison))?.replace('<', "\\u003c");
    let style = include_str!("page.css");
    let script = concat!(
        include_str!("text.js"),
        include_str!("trace.js"),
        include_str!("search.js"),
        include_str!("tracks.js"),
        include_str!("timeline.js"),
        include_str!("controls.js"),
        include_str!("tables.js"),
        include_str!("page.js"),
    );
    write!(sink, include_str!("page.html"), style = style, data = data, script = script)?;
    sink.flush()
}
