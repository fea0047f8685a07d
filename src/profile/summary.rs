//! Adds a trace up: by operation, span, line and device.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use serde::Serialize;

use super::record::{Kind, NESTED, Record, Time};
use super::trace::Place;
use super::{Finding, Trace, findings};

/// Spans that lie deeper than this count as one.
const MAX_DEPTH: usize = 32;

/// Where a [`Trace`]'s time and memory went. `Display` gives tables, whose length is the precision, as in `{:.20}`.
///
/// The self times of each table add up to the devices' busy time.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// From the first thing that was queued or started to the last that ended.
    pub seconds: f64,
    /// How many records the trace has.
    pub records: usize,
    /// How many more did not fit in the profiler's buffer.
    pub dropped: u64,
    /// Each device that did anything.
    pub devices: Vec<DeviceSummary>,
    /// By the name of the call, with its gradient apart; the costliest first.
    pub operations: Vec<Row>,
    /// By the spans around the call, as in `step > forward`; each comes before those inside it.
    pub spans: Vec<Row>,
    /// By the file and line of the call; the costliest first.
    pub lines: Vec<Row>,
    /// What looks worth changing; the costliest first.
    pub findings: Vec<Finding>,
}

/// The work that has something in common.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// What it has in common.
    pub name: String,
    /// How many messages that is. One call can make several.
    pub calls: u64,
    /// The time that devices spent on them.
    pub self_seconds: f64,
    /// For a span, that and the time of the spans inside it.
    pub total_seconds: f64,
    /// The time that they spent in queues, added up.
    pub queue_wait_seconds: f64,
    /// Their arithmetic over their self time.
    pub gflops: f64,
    /// The size of their operands and results over their self time.
    pub gigabytes_per_second: f64,
    /// What measured the self time: `host`, `synchronized host` or `device`.
    pub clocks: Vec<String>,
}

/// How one device spent the trace's time. The five times add up to it.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// The device, after its rank if the trace has several.
    pub device: String,
    /// Running operations, transfers and reads.
    pub busy_seconds: f64,
    /// With nothing in its queue.
    pub starved_seconds: f64,
    /// With work in its queue, waiting for another device or to be woken.
    pub waiting_seconds: f64,
    /// Opening its engine.
    pub start_seconds: f64,
    /// Compiling kernels.
    pub compile_seconds: f64,
    /// The most bytes that were in its tensors.
    pub peak_bytes: u64,
    /// What those tensors were; the largest first.
    pub at_peak: Vec<Holding>,
}

/// Tensors of one shape that one line made.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Holding {
    /// The call that made them.
    pub operation: String,
    /// Their dtype and shape; of the first, if the call makes several at once.
    pub tensor: String,
    /// The file and line of the call.
    pub line: String,
    /// How many times it made them.
    pub count: u64,
    /// Their size together.
    pub bytes: u64,
}

pub(super) fn seconds(time: Time) -> f64 {
    time as f64 / 1e9
}

/// What the parts of a summary all look at.
pub(super) struct Survey<'a> {
    pub trace: &'a Trace,
    pub devices: BTreeMap<Place<'a>, Vec<&'a Record>>,
    pub window: std::ops::Range<Time>,
    has_ranks: bool,
}

impl<'a> Survey<'a> {
    pub(super) fn of(trace: &'a Trace) -> Self {
        let devices = trace.devices();
        let all = || devices.values().flatten();
        let window = all().map(|record| record.queued_ns).min().unwrap_or(0)
            ..all().map(|record| record.end()).max().unwrap_or(0);
        Self { trace, has_ranks: devices.keys().any(|(rank, _)| *rank > 0), devices, window }
    }

    pub(super) fn seconds(&self) -> f64 {
        seconds(self.window.end - self.window.start)
    }

    pub(super) fn label(&self, (rank, name): Place) -> String {
        if self.has_ranks { format!("rank {rank} {name}") } else { name.into() }
    }

    pub(super) fn work(&self) -> impl Iterator<Item = &'a Record> + use<'a> {
        self.trace.records.iter().filter(|record| record.kind.is_work())
    }

    fn rows<K: Eq + Hash>(&self, key: impl Fn(&'a Record) -> K, name: impl Fn(&Record) -> String) -> Vec<Row> {
        let mut groups = HashMap::<K, (Row, BTreeSet<&str>)>::new();
        for record in self.work() {
            let (row, clocks) = groups
                .entry(key(record))
                .or_insert_with(|| (Row { name: name(record), ..Row::default() }, BTreeSet::new()));
            row.calls += u64::from(!record.interrupted);
            row.self_seconds += seconds(record.duration);
            row.queue_wait_seconds += seconds(record.queue_wait_ns);
            row.gflops += record.flops as f64 / 1e9;
            row.gigabytes_per_second += record.bytes as f64 / 1e9;
            clocks.insert(&record.clock);
        }
        let finish = |(row, clocks): (Row, BTreeSet<&str>)| {
            let rate = |amount: f64| if row.self_seconds > 0.0 { amount / row.self_seconds } else { 0.0 };
            let (gflops, gigabytes_per_second) = (rate(row.gflops), rate(row.gigabytes_per_second));
            Row {
                total_seconds: row.self_seconds,
                gflops,
                gigabytes_per_second,
                clocks: clocks.into_iter().map(Into::into).collect(),
                ..row
            }
        };
        let mut rows: Vec<Row> = groups.into_values().map(finish).collect();
        rows.sort_by(|a, b| b.self_seconds.total_cmp(&a.self_seconds).then_with(|| a.name.cmp(&b.name)));
        rows
    }

    fn spans(&self) -> Vec<Row> {
        let name = |record: &Record| if record.span.is_empty() { "(no span)" } else { &record.span }.to_owned();
        let (own, mut tree) = (self.rows(|record| &*record.span, name), BTreeMap::<Vec<&str>, Row>::new());
        tree.extend(own.iter().map(|row| (row.name.splitn(MAX_DEPTH, NESTED).collect(), row.clone())));
        for row in &own {
            let path: Vec<&str> = row.name.splitn(MAX_DEPTH, NESTED).collect();
            for outer in (1..path.len()).map(|depth| &path[..depth]) {
                let outer =
                    tree.entry(outer.into()).or_insert_with(|| Row { name: outer.join(NESTED), ..Row::default() });
                outer.total_seconds += row.self_seconds;
            }
        }
        tree.into_values().collect()
    }

    fn device(&self, place: Place, records: &[&Record]) -> DeviceSummary {
        let mut summary = DeviceSummary { device: self.label(place), ..DeviceSummary::default() };
        // Going backward, `wanted` is when the earliest of all that is still to run was queued.
        let (mut next, mut wanted) = (self.window.end, self.window.end);
        for record in records.iter().rev().map(Some).chain([None]) {
            let free = record.map_or(self.window.start, |record| record.end()).min(next);
            let waiting = next - wanted.clamp(free, next);
            summary.waiting_seconds += seconds(waiting);
            summary.starved_seconds += seconds(next - free - waiting);
            let Some(record) = record else { break };
            *match record.kind {
                Kind::Start => &mut summary.start_seconds,
                Kind::Compile => &mut summary.compile_seconds,
                Kind::Barrier => &mut summary.waiting_seconds,
                _ => &mut summary.busy_seconds,
            } += seconds(record.duration);
            (next, wanted) = (record.start, wanted.min(record.queued_ns));
        }
        let peak = (0..records.len()).rev().max_by_key(|&index| records[index].live_bytes).unwrap_or(0);
        DeviceSummary { peak_bytes: records[peak].live_bytes, at_peak: holdings(&records[..=peak]), ..summary }
    }
}

/// The tensors that are alive after the last of these.
fn holdings(records: &[&Record]) -> Vec<Holding> {
    let (mut alive, mut groups) = (HashMap::<u64, (&Record, u64)>::new(), BTreeMap::<_, Holding>::new());
    for &record in records {
        for [id, freed] in &record.freed {
            let left = alive.remove(id).map(|(maker, bytes)| (*id, (maker, bytes.saturating_sub(*freed))));
            alive.extend(left.filter(|(_, (_, bytes))| *bytes > 0));
        }
        alive.extend((record.made_bytes > 0).then_some((record.id, (record, record.made_bytes))));
    }
    let mut unknown = records.last().map_or(0, |record| record.live_bytes.saturating_sub(record.temporary_bytes));
    for last in records.last().into_iter().filter(|last| last.temporary_bytes > 0) {
        let temporaries = Holding { bytes: last.temporary_bytes, ..Holding::default() };
        groups.insert((last.title(), "(between its parts)".into(), &*last.line), temporaries);
    }
    for (maker, bytes) in alive.into_values() {
        let group =
            groups.entry((maker.title(), format!("{} {}", &*maker.dtype, &*maker.output), &*maker.line)).or_default();
        (group.count, group.bytes, unknown) =
            (group.count + 1, group.bytes.saturating_add(bytes), unknown.saturating_sub(bytes));
    }
    let named = |((operation, tensor, line), group): ((_, _, &str), Holding)| Holding {
        operation,
        tensor,
        line: line.into(),
        ..group
    };
    let earlier = Holding { operation: "(made before the recording)".into(), bytes: unknown, ..Holding::default() };
    let mut all: Vec<Holding> = groups.into_iter().map(named).chain((unknown > 0).then_some(earlier)).collect();
    all.sort_by_key(|holding| std::cmp::Reverse(holding.bytes));
    all
}

impl Summary {
    pub(super) fn of(trace: &Trace) -> Self {
        let survey = Survey::of(trace);
        Self {
            seconds: survey.seconds(),
            records: trace.len(),
            dropped: trace.dropped,
            devices: survey.devices.iter().map(|(&place, records)| survey.device(place, records)).collect(),
            operations: survey.rows(|record| (&*record.name, record.backward), Record::title),
            spans: survey.spans(),
            lines: survey.rows(|record| &*record.line, |record| record.line.to_string()),
            findings: findings::of(&survey),
        }
    }
}
