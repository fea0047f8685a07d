//! Adds work up by what it has in common: its operation, line or spans, or a span's field.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::hash::Hash;

use serde::Serialize;

use super::record::{ATTRIBUTES, Kind, NESTED, Record};
use super::steps::{SpanRun, outer_paths};
use super::survey::{Survey, seconds};
use super::{Trace, fields};
use crate::Result;
use crate::error::ensure;

pub(super) const NO_SPAN: &str = "(no span)";
/// How many fields an error lists.
const LISTED_FIELDS: usize = 40;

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
    /// For a span or a field, how many such spans there were.
    pub span_count: u64,
    /// Their own durations on the host, each from its first entry to its last exit, added up.
    pub span_seconds: f64,
    /// Its rate as a share of the device's [peak](super::Peak), in arithmetic or in bytes, whichever is nearer. It passes 1
    /// for data that stays in a cache, and for integer arithmetic.
    pub of_peak: Option<f64>,
    /// Which is nearer: `FLOPs` or `bytes`.
    pub bound: Option<&'static str>,
}

/// A trace's work by the values of one field, from [`Trace::group_by`]. `Display` gives a table, whose length is the precision.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Grouping {
    /// The field.
    pub field: String,
    /// One for each value, named `FIELD=VALUE`, and one for the work that has none; the costliest first.
    pub rows: Vec<Row>,
}

#[derive(Default)]
struct Tally<'a> {
    row: Row,
    clocks: BTreeSet<&'a str>,
    /// Of the operations whose device has a peak: their time, and what their arithmetic and their bytes would take at it.
    rated_seconds: f64,
    ideal_seconds: [f64; 2],
}

impl<'a> Tally<'a> {
    fn add(&mut self, record: &'a Record, trace: &Trace) {
        let row = &mut self.row;
        let amounts = [record.flops, record.bytes].map(|amount| amount as f64 / 1e9);
        row.calls += u64::from(!record.interrupted);
        row.self_seconds += seconds(record.duration);
        row.queue_wait_seconds += seconds(record.queue_wait_ns);
        row.gflops += amounts[0];
        row.gigabytes_per_second += amounts[1];
        self.clocks.insert(&record.clock);
        if let Some(peak) = trace.peak_for(record).filter(|_| record.kind == Kind::Operation) {
            self.rated_seconds += seconds(record.duration);
            self.ideal_seconds[0] += amounts[0] / peak.gflops;
            self.ideal_seconds[1] += amounts[1] / peak.gigabytes_per_second;
        }
    }

    fn finish(self) -> Row {
        let Self { row, clocks, rated_seconds, ideal_seconds: [arithmetic, traffic] } = self;
        let rate = |amount: f64| if row.self_seconds > 0.0 { amount / row.self_seconds } else { 0.0 };
        let of_peak = Some(arithmetic.max(traffic) / rated_seconds).filter(|share| share.is_normal());
        Row {
            total_seconds: row.self_seconds,
            gflops: rate(row.gflops),
            gigabytes_per_second: rate(row.gigabytes_per_second),
            clocks: clocks.into_iter().map(Into::into).collect(),
            of_peak,
            bound: of_peak.map(|_| if arithmetic > traffic { "FLOPs" } else { "bytes" }),
            ..row
        }
    }
}

fn sort(rows: &mut [Row]) {
    let costs = |row: &Row| [row.self_seconds, row.span_seconds].map(f64::to_bits);
    rows.sort_by(|a, b| costs(b).cmp(&costs(a)).then_with(|| a.name.cmp(&b.name)));
}

/// The costliest first.
pub(super) fn group<'a, K: Eq + Hash>(
    trace: &Trace,
    work: impl Iterator<Item = &'a Record>,
    mut key: impl FnMut(&'a Record) -> K,
    name: impl Fn(&K, &Record) -> String,
) -> Vec<Row> {
    let mut tallies = HashMap::<K, Tally>::new();
    for record in work {
        let new = |key: &K| Tally { row: Row { name: name(key, record), ..Row::default() }, ..Tally::default() };
        tallies.entry(key(record)).or_insert_with_key(new).add(record, trace);
    }
    let mut rows: Vec<Row> = tallies.into_values().map(Tally::finish).collect();
    sort(&mut rows);
    rows
}

pub(super) fn by_operation<'a>(trace: &Trace, work: impl Iterator<Item = &'a Record>) -> Vec<Row> {
    group(trace, work, |record| (&*record.name, record.backward), |_, record| record.title())
}

fn add_run(row: &mut Row, run: &SpanRun) {
    row.span_count += 1;
    row.span_seconds += seconds(run.end - run.start);
}

/// Each comes before those inside it.
pub(super) fn by_span(survey: &Survey) -> Vec<Row> {
    fn row_of<'t, 'a>(tree: &'t mut BTreeMap<Vec<&'a str>, Row>, path: &'a str) -> &'t mut Row {
        tree.entry(path.split(NESTED).collect()).or_insert_with(|| Row { name: path.into(), ..Row::default() })
    }
    let name = |path: &&str, _: &Record| if path.is_empty() { NO_SPAN } else { path }.to_owned();
    let own = group(survey.trace, survey.work(), |record| &*record.span, name);
    let mut tree: BTreeMap<Vec<&str>, Row> =
        own.iter().map(|row| (row.name.split(NESTED).collect(), row.clone())).collect();
    for row in &own {
        for outer in outer_paths(&row.name).filter(|outer| *outer != row.name) {
            row_of(&mut tree, outer).total_seconds += row.self_seconds;
        }
    }
    let mut runs = BTreeMap::<&str, Row>::new();
    survey.span_runs.iter().for_each(|run| add_run(runs.entry(&run.stay.span).or_default(), run));
    for (path, runs) in runs {
        outer_paths(path).for_each(|outer| _ = row_of(&mut tree, outer));
        let row = row_of(&mut tree, path);
        row.span_count = runs.span_count;
        row.span_seconds = runs.span_seconds;
    }
    tree.into_values().collect()
}

impl Trace {
    /// The work by the values of a span's field, such as `index` for the layers of Consort's models. If spans
    /// inside each other have the field, the innermost counts.
    ///
    /// Unless a span has a field of that name, `job`, `priority`, `device`, `thread`, `kernel`, `dtype`, `shapes` and
    /// `module` group by those. A module is the layer whose parameter an operation took, with its gradient.
    ///
    /// # Errors
    ///
    /// If there is no such field. The error lists those that there are.
    pub fn group_by<'a>(&'a self, field: &str) -> Result<Grouping> {
        let survey = Survey::of(self);
        let mut values = HashMap::<&str, Option<Cow<str>>>::new();
        for record in &self.records {
            values.entry(&record.span_fields).or_insert_with_key(|text| fields::value(text, field));
        }
        let is_of_span = values.values().any(Option::is_some);
        if !is_of_span {
            let mut known: BTreeSet<&str> =
                values.keys().flat_map(|text| fields::parse(text)).map(|(name, _)| name).collect();
            known = known.into_iter().take(LISTED_FIELDS).chain(ATTRIBUTES).collect();
            let known = Vec::from_iter(known).join(", ");
            ensure!(
                ATTRIBUTES.contains(&field),
                Invalid,
                "no span has a field {field:?}; the trace can be grouped by {known}"
            );
        }
        let name =
            |value: Option<&str>| value.map_or_else(|| format!("(no {field})"), |value| format!("{field}={value}"));
        let value = |record: &'a Record| match is_of_span {
            true => values[&*record.span_fields].as_deref(),
            false => record.attribute(field),
        };
        let rows = group(self, survey.work(), value, |value, _| name(*value));
        let mut rows: HashMap<String, Row> = rows.into_iter().map(|row| (row.name.clone(), row)).collect();

        // Spans inside the one with the field inherit it, so only the outermost with each value are counted.
        let value = |run: &SpanRun| values[&*run.stay.span_fields].as_deref();
        let having: BTreeSet<(&str, &str)> =
            survey.span_runs.iter().filter_map(|run| Some((value(run)?, &*run.stay.span))).collect();
        for run in &survey.span_runs {
            let Some(value) = value(run) else { continue };
            if outer_paths(&run.stay.span).find(|outer| having.contains(&(value, outer))) == Some(&run.stay.span) {
                let new = |name: &String| Row { name: name.clone(), ..Row::default() };
                add_run(rows.entry(name(Some(value))).or_insert_with_key(new), run);
            }
        }
        let mut rows: Vec<Row> = rows.into_values().collect();
        sort(&mut rows);
        Ok(Grouping { field: field.into(), rows })
    }
}
