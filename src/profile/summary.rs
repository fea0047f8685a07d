//! Adds a trace up: by operation, span, line, device, step and job.

use serde::Serialize;

use super::record::{Kind, Place, Record};
use super::steps::SpanRun;
use super::survey::{Survey, seconds};
use super::{Finding, Holding, Peak, Row, Trace, findings, memory, rows};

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
    /// How many earlier ones a flight recorder had forgotten.
    pub overwritten: u64,
    /// Why a flight recorder saved it, if it did so by itself.
    pub reason: String,
    /// What looks worth changing: those about memory first, and then the costliest.
    pub findings: Vec<Finding>,
    /// Each device that did anything.
    pub devices: Vec<DeviceSummary>,
    /// By the name of the call, with its gradient apart; the costliest first.
    pub operations: Vec<Row>,
    /// By the spans around the call, as in `step > forward`; each comes before those inside it.
    pub spans: Vec<Row>,
    /// By the file and line of the call; the costliest first.
    pub lines: Vec<Row>,
    /// The spans named `step`, or else the repeated span with the most work; in order.
    pub steps: Vec<Period>,
    /// The jobs in order, without batches and the nameless jobs inside others.
    pub jobs: Vec<Period>,
    /// What the rows' shares of the peak refer to.
    pub peaks: Vec<Peak>,
}

/// A step or a job.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Period {
    /// What [`Trace::story`] finds it by, such as `step 43`. A job with no name has `#` and its number.
    pub name: String,
    /// The rank of its process.
    pub rank: u32,
    /// When it began, since the trace did.
    pub start_seconds: f64,
    /// When it ended, or the last work that it queued did.
    pub end_seconds: f64,
    /// Its own duration. A step's lasts until its work is done, and leaves out the time until the step before it was.
    pub seconds: f64,
    /// The time that devices spent on its work, with the whole of its batches.
    pub device_seconds: f64,
    /// A job's priority.
    pub priority: String,
    /// A job's time [queued](crate::JobTotals::queued).
    pub queued_seconds: f64,
    /// A job's time [blocked](crate::JobTotals::blocked).
    pub blocked_seconds: f64,
    /// Why a job failed.
    pub error: String,
}

impl Period {
    fn add(&mut self, work: &Self) {
        self.device_seconds += work.device_seconds;
        self.end_seconds = self.end_seconds.max(work.end_seconds);
    }

    fn add_record(&mut self, record: &Record) {
        self.add(&Self {
            device_seconds: seconds(record.duration),
            end_seconds: seconds(record.end()),
            ..Self::default()
        });
    }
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
    /// When that was, since the trace began.
    pub peak_seconds: f64,
    /// What those tensors were; the largest first.
    pub at_peak: Vec<Holding>,
}

pub(super) fn step_periods(survey: &Survey) -> Vec<Period> {
    let steps = &survey.steps;
    let period = |(number, step): (usize, &SpanRun)| Period {
        name: survey.label((step.stay.rank, &steps.names[number])),
        rank: step.stay.rank,
        start_seconds: seconds(step.start),
        end_seconds: seconds(step.end),
        seconds: seconds(steps.times[number].end - steps.times[number].start),
        ..Period::default()
    };
    let mut periods: Vec<Period> = steps.all.iter().enumerate().map(period).collect();
    for record in survey.work() {
        steps.of_record(record).inspect(|&step| periods[step].add_record(record));
    }
    periods
}

/// One for each of the survey's jobs.
pub(super) fn job_periods(survey: &Survey) -> Vec<Period> {
    let jobs = &survey.jobs;
    let period = |(number, job): (usize, &Record)| Period {
        name: survey.label((job.rank, &jobs.name(number))),
        rank: job.rank,
        start_seconds: seconds(job.start),
        end_seconds: seconds(job.end()),
        seconds: seconds(job.elapsed()),
        device_seconds: 0.0,
        priority: job.priority.to_string(),
        queued_seconds: job.totals.as_ref().map_or(0.0, |totals| seconds(totals.queued_ns)),
        blocked_seconds: job.totals.as_ref().map_or(0.0, |totals| seconds(totals.blocked_ns)),
        error: job.error.to_string(),
    };
    let mut own = vec![Period::default(); jobs.all.len()];
    for record in survey.work() {
        jobs.of_record(record).inspect(|&job| own[job].add_record(record));
    }
    let mut periods: Vec<Period> = jobs.all.iter().enumerate().map(period).collect();
    for (job, work) in own.iter().enumerate() {
        jobs.helped_by(job).into_iter().for_each(|helped| periods[helped].add(work));
    }
    periods
}

pub(super) fn requests(survey: &Survey) -> Vec<Period> {
    let all = job_periods(survey).into_iter().enumerate();
    let mut requests: Vec<Period> =
        all.filter(|(job, _)| survey.jobs.is_request(*job)).map(|(_, period)| period).collect();
    requests.sort_by(|a, b| a.start_seconds.total_cmp(&b.start_seconds));
    requests
}

fn device(survey: &Survey, place: Place, records: &[&Record]) -> DeviceSummary {
    let mut summary = DeviceSummary { device: survey.label(place), ..DeviceSummary::default() };
    // Going backward, `wanted` is when the earliest of all that is still to run was queued.
    let (mut next, mut wanted) = (survey.window.end, survey.window.end);
    for record in records.iter().rev().map(Some).chain([None]) {
        let free = record.map_or(survey.window.start, |record| record.end()).min(next);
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
    DeviceSummary {
        peak_bytes: records[peak].live_bytes,
        peak_seconds: seconds(records[peak].start),
        at_peak: memory::holdings(survey.trace, records, peak + 1),
        ..summary
    }
}

impl Summary {
    pub(super) fn of(trace: &Trace) -> Self {
        Self::surveyed(&Survey::of(trace))
    }

    pub(super) fn surveyed(survey: &Survey) -> Self {
        let trace = survey.trace;
        Self {
            seconds: survey.seconds(),
            records: trace.len(),
            dropped: trace.dropped,
            overwritten: trace.overwritten,
            reason: trace.reason.clone(),
            findings: findings::of(survey),
            devices: survey.devices.iter().map(|(&place, records)| device(survey, place, records)).collect(),
            operations: rows::by_operation(trace, survey.work()),
            spans: rows::by_span(survey),
            lines: rows::group(trace, survey.work(), |record| &*record.line, |line, _| (*line).into()),
            steps: step_periods(survey),
            jobs: requests(survey),
            peaks: trace.peaks.clone(),
        }
    }
}
