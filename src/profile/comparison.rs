//! Whether a change has helped: two traces side by side, for each step or request.
//!
//! A difference is within noise unless it passes both three standard errors, taken from the spread between steps, and a
//! tenth of the larger time. Two runs of one program can differ by that much with no spread inside either.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;

use super::Trace;
use super::record::Record;
use super::rows::NO_SPAN;
use super::steps::outer_paths;
use super::survey::{Survey, seconds};

const STANDARD_ERRORS: f64 = 3.0;
const DRIFT: f64 = 0.1;

/// A trace beside a baseline, from [`Trace::against`]. `Display` gives tables, whose length is the precision.
///
/// Times are means for one unit. Each list has the changes that stand out first, and the largest first.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// `request` if both traces are mostly jobs, `step` if both have steps, and otherwise `trace`.
    pub unit: &'static str,
    /// How many of them the trace has.
    pub count: usize,
    /// How many the baseline has.
    pub baseline_count: usize,
    /// From the start of one to its end.
    pub duration: Change,
    /// The devices' time, by the name of the call.
    pub operations: Vec<Change>,
    /// The devices' time, by file and line.
    pub lines: Vec<Change>,
    /// The devices' time in each span, and in those inside it.
    pub spans: Vec<Change>,
    /// Each span's own duration on the host.
    pub span_durations: Vec<Change>,
}

/// One time, in a trace and in its baseline.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What was timed.
    pub name: String,
    /// In the trace.
    pub seconds: f64,
    /// In the baseline.
    pub baseline_seconds: f64,
    /// The largest difference that could be chance.
    pub noise_seconds: f64,
    /// Whether the difference is no larger than that.
    pub within_noise: bool,
}

/// A mean for one unit, and the square of its standard error.
#[derive(Clone, Copy, Default)]
struct Estimate {
    mean: f64,
    variance: f64,
}

#[derive(Default)]
struct Samples {
    count: usize,
    sum: f64,
    squares: f64,
}

impl Samples {
    fn add(&mut self, value: f64) {
        self.count += 1;
        self.sum += value;
        self.squares += value * value;
    }

    /// Their sum over `units`, where there are `count` samples and the missing ones are zero.
    fn estimate(&self, count: usize, units: usize) -> Estimate {
        let [count, units] = [count, units].map(|count| count.max(1) as f64);
        let spread = (self.squares - self.sum * self.sum / count).max(0.0) / (count - 1.0).max(1.0);
        Estimate { mean: self.sum / units, variance: spread * count / (units * units) }
    }
}

type Estimates = BTreeMap<String, Estimate>;

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Request,
    Step,
    Trace,
}

/// A trace, cut into units.
struct Side<'a> {
    survey: Survey<'a>,
    unit: Unit,
    durations: Samples,
}

fn is_mostly_requests(survey: &Survey) -> bool {
    let jobs = &survey.jobs;
    let is_of_request = |record: &&Record| jobs.of_record(record).is_some_and(|job| !jobs.requests_of(job).is_empty());
    let time = |record: &Record| seconds(record.duration);
    let requests = (0..jobs.all.len()).filter(|&job| jobs.is_request(job)).count();
    (requests > 1 || survey.steps.all.is_empty())
        && 2.0 * survey.work().filter(is_of_request).map(time).sum::<f64>() > survey.work().map(time).sum()
}

impl<'a> Side<'a> {
    fn new(survey: Survey<'a>, unit: Unit) -> Self {
        let mut durations = Samples::default();
        let jobs = &survey.jobs;
        match unit {
            Unit::Request => {
                let working = survey.work().filter_map(|record| jobs.of_record(record)).collect::<BTreeSet<_>>();
                let requests: BTreeSet<_> = working.into_iter().flat_map(|job| jobs.requests_of(job)).collect();
                requests.into_iter().for_each(|&job| durations.add(seconds(jobs.all[job].elapsed())));
            }
            Unit::Step => survey.steps.times.iter().for_each(|time| durations.add(seconds(time.end - time.start))),
            Unit::Trace => durations.add(survey.seconds()),
        }
        Self { survey, unit, durations }
    }

    /// The devices' time, under each of the names that `names` gives for a record's key.
    fn device_times(
        &self,
        key: impl Fn(&'a Record) -> (&'a str, bool),
        names: impl Fn((&str, bool)) -> Vec<String>,
    ) -> Estimates {
        let Survey { jobs, steps, .. } = &self.survey;
        // By key, and by job or step. Without units, each record is a sample.
        let mut groups = HashMap::<_, HashMap<usize, f64>>::new();
        for (number, record) in self.survey.work().enumerate() {
            let owner = match self.unit {
                Unit::Request => jobs.of_record(record),
                Unit::Step => steps.of_record(record),
                Unit::Trace => Some(number),
            };
            if let Some(owner) = owner {
                *groups.entry(key(record)).or_default().entry(owner).or_default() += seconds(record.duration);
            }
        }
        let mut named = BTreeMap::<String, Vec<_>>::new();
        for (key, times) in groups.iter().collect::<BTreeMap<_, _>>() {
            names(*key).into_iter().for_each(|name| named.entry(name).or_default().push(times));
        }
        let estimate = |(name, groups): (String, Vec<&HashMap<usize, f64>>)| {
            let mut units = BTreeMap::<usize, f64>::new();
            for (owner, time) in groups.into_iter().flat_map(|times| times.iter().collect::<BTreeMap<_, _>>()) {
                let sharers =
                    if self.unit == Unit::Request { jobs.requests_of(*owner) } else { std::slice::from_ref(owner) };
                sharers.iter().for_each(|&unit| *units.entry(unit).or_default() += time / sharers.len() as f64);
            }
            let mut samples = Samples::default();
            units.into_values().for_each(|time| samples.add(time));
            let count = if self.unit == Unit::Trace { samples.count } else { self.durations.count };
            (name, samples.estimate(count, self.durations.count))
        };
        named.into_iter().map(estimate).collect()
    }

    fn span_durations(&self) -> Estimates {
        let mut all = BTreeMap::<&str, Samples>::new();
        for run in &self.survey.span_runs {
            all.entry(&run.stay.span).or_default().add(seconds(run.end - run.start));
        }
        all.into_iter()
            .map(|(path, samples)| (path.into(), samples.estimate(samples.count, self.durations.count)))
            .collect()
    }

    /// By operation, line and span, and the spans' durations.
    fn tables(&self) -> [Estimates; 4] {
        let title = |(name, backward): (&str, bool)| vec![format!("{name}{}", if backward { " backward" } else { "" })];
        let paths = |(path, _): (&str, bool)| {
            outer_paths(if path.is_empty() { NO_SPAN } else { path }).map(Into::into).collect()
        };
        [
            self.device_times(|record| (&record.name, record.backward), title),
            self.device_times(|record| (&record.line, false), title),
            self.device_times(|record| (&record.span, false), paths),
            self.span_durations(),
        ]
    }
}

fn change(name: &str, new: Estimate, old: Estimate) -> Change {
    let noise_seconds = (STANDARD_ERRORS * (new.variance + old.variance).sqrt()).max(DRIFT * new.mean.max(old.mean));
    let within_noise = (new.mean - old.mean).abs() <= noise_seconds;
    Change { name: name.into(), seconds: new.mean, baseline_seconds: old.mean, noise_seconds, within_noise }
}

fn changes(new: &Estimates, old: &Estimates) -> Vec<Change> {
    let names: BTreeSet<&String> = new.keys().chain(old.keys()).collect();
    let of = |all: &Estimates, name: &str| all.get(name).copied().unwrap_or_default();
    let mut changes: Vec<Change> = names.into_iter().map(|name| change(name, of(new, name), of(old, name))).collect();
    let size = |change: &Change| (change.seconds - change.baseline_seconds).abs();
    changes.sort_by(|a, b| a.within_noise.cmp(&b.within_noise).then(size(b).total_cmp(&size(a))));
    changes
}

impl Trace {
    /// Compares it with an earlier trace, for each step or request, so that runs of different lengths compare. A batch's
    /// time is shared equally among its requests, and the devices' work outside any step or request is left out.
    pub fn against(&self, baseline: &Self) -> Comparison {
        let surveys = [self, baseline].map(Survey::of);
        let (unit, unit_name) = match &surveys {
            both if both.iter().all(is_mostly_requests) => (Unit::Request, "request"),
            both if both.iter().all(|survey| !survey.steps.all.is_empty()) => (Unit::Step, "step"),
            _ => (Unit::Trace, "trace"),
        };
        let [new, old] = surveys.map(|survey| Side::new(survey, unit));
        let duration = |side: &Side| side.durations.estimate(side.durations.count, side.durations.count);
        let [new_tables, old_tables] = [new.tables(), old.tables()];
        let [operations, lines, spans, span_durations] =
            std::array::from_fn(|table| changes(&new_tables[table], &old_tables[table]));
        Comparison {
            unit: unit_name,
            count: new.durations.count,
            baseline_count: old.durations.count,
            duration: change(unit_name, duration(&new), duration(&old)),
            operations,
            lines,
            spans,
            span_durations,
        }
    }
}
