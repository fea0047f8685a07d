//! What is known of a job beyond its devices' ledgers, and what is said of it when it ends: one `INFO` span, and one
//! report for any recording.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tracing::Span;
use tracing::field::Empty;

use super::priority::Priority;
use super::report::{JobReport, Report};
use super::span::ForeignSpan;
use super::totals::JobTotals;
use super::trace::{TraceContext, now};
use super::unreported::OwnerId;
use crate::ErrorKind;

/// The target of jobs' spans.
pub(crate) const JOB_TARGET: &str = "consort::job";

pub(super) struct JobRecord {
    pub began: u64,
    /// When its first wait for a place or a batch ended.
    pub admitted: Option<u64>,
    pub ended: Option<u64>,
    /// The waits for a place or a batch, and the batches, of this job and of those inside it. Several of those may share
    /// one, so each is counted here directly, and once.
    pub shared: JobTotals,
    /// Those waits have been counted up to this time.
    counted_until: u64,
    /// What the jobs inside it have taken of devices themselves.
    pub inner: JobTotals,
    /// Since when it has been waiting for a place or a batch, if it is.
    pub waiting_since: Option<u64>,
    pub failure: Option<(ErrorKind, String)>,
    /// Its work is done, so that a cancellation is no failure.
    pub has_succeeded: bool,
    /// It is never entered, so `Span::current` in a job is still the user's.
    span: ForeignSpan,
    /// The span that the job was started in.
    outer_span: Option<tracing::Id>,
    trace: Option<Arc<TraceContext>>,
}

impl JobRecord {
    pub(super) fn open(owner: OwnerId, name: &Option<Arc<str>>, priority: Priority) -> Self {
        let span = tracing::info_span!(
            target: JOB_TARGET, "job",
            job = name.as_deref(), %priority, outcome = Empty, queued_ms = Empty, run_ms = Empty, blocked_ms = Empty,
            blocked_by = Empty, operations = Empty, peak_bytes = Empty, batches = Empty, error = Empty,
            otel.status_code = Empty,
        );
        let outer_span = span.with_subscriber(|(_, subscriber)| subscriber.current_span().id().cloned()).flatten();
        let trace = TraceContext::recorded(owner, &|| name.clone());
        let began = now();
        Self {
            began,
            admitted: None,
            ended: None,
            shared: JobTotals::default(),
            counted_until: began,
            inner: JobTotals::default(),
            waiting_since: None,
            failure: None,
            has_succeeded: false,
            span: span.into(),
            outer_span,
            trace,
        }
    }

    pub(super) fn count_wait(&mut self, time: &Range<u64>) {
        self.shared.queued += self.uncounted(time);
        self.counted_until = self.counted_until.max(time.end);
    }

    fn uncounted(&self, time: &Range<u64>) -> Duration {
        Duration::from_nanos(time.end.saturating_sub(time.start.max(self.counted_until)))
    }

    /// The shared totals, with a wait that is under way.
    pub(super) fn shared_until(&self, now: u64) -> JobTotals {
        let open = self.waiting_since.map_or(Duration::ZERO, |since| self.uncounted(&(since..now)));
        JobTotals { queued: self.shared.queued + open, ..self.shared.clone() }
    }

    /// Its span, which keeps the other open, and the one that it was started in.
    pub(super) fn spans(&self) -> (ForeignSpan, Option<tracing::Id>) {
        (Span::clone(&self.span).into(), self.outer_span.clone())
    }

    /// Ends it. The result runs subscribers, so it is to be called with no lock held.
    pub(super) fn close(
        &mut self,
        owner: OwnerId,
        name: Option<Arc<str>>,
    ) -> impl FnOnce(&dyn Fn() -> JobReport) + use<> {
        self.ended = Some(now());
        self.outer_span = None;
        let span = std::mem::replace(&mut self.span, Span::none().into());
        let trace = self.trace.take();
        move |report| {
            // A recording may have started since the job did.
            let trace =
                trace.filter(|trace| trace.is_current()).or_else(|| TraceContext::recorded(owner, &|| name.clone()));
            span.within_subscriber(|span| fill(span, &report()));
            trace.inspect(|trace| trace.report(Report::Job(Box::new(report()))));
        }
    }
}

fn fill(span: &Span, JobReport { totals, failure, .. }: &JobReport) {
    let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
    let outcome = match failure {
        None => "ok",
        Some((ErrorKind::Cancelled, _)) => "cancelled",
        Some((ErrorKind::Timeout, _)) => "timed out",
        Some(_) => "failed",
    };
    // OpenTelemetry has no unsigned integers, and would get them as text.
    tracing::record_all!(
        span,
        outcome = outcome,
        queued_ms = milliseconds(totals.queued),
        run_ms = milliseconds(totals.run),
        blocked_ms = milliseconds(totals.blocked),
        operations = totals.operations as i64,
        peak_bytes = totals.peak_bytes as i64,
        batches = totals.batches as i64
    );
    if !totals.blocked_by.is_empty() {
        span.record("blocked_by", totals.blockers_text());
    }
    if let Some((_, message)) = failure.as_ref().filter(|(kind, _)| *kind != ErrorKind::Cancelled) {
        span.record("error", message.as_str()).record("otel.status_code", "ERROR");
    }
}
