//! A report as a `tracing` event, for a subscriber that logs every message. docs/profiling.md lists the fields.

use tracing::Span;

use super::line::{Line, is_ours};
use super::report::{Report, TaskFacts, TaskReport};

/// The target of the events and spans that describe devices' work.
pub(crate) const TARGET: &str = "consort::device";

pub(super) fn emit(span: &Span, thread: &str, report: &Report) {
    match report {
        Report::Start { device, time } => tracing::trace!(
            target: TARGET, parent: span,
            kind = "start", %device, thread, queued = time.start, began = time.start, ended = time.end,
            "ran"
        ),
        Report::Pass { device, site, step, queued, time } => tracing::trace!(
            target: TARGET, parent: span,
            kind = "pass", %device, at = %Line(site), id = step, queued, began = time.start, ended = time.end, clock = "host",
            "ran"
        ),
        Report::Census { .. } | Report::Parameters { .. } | Report::Job(_) | Report::Stream { .. } => {}
    }
}

pub(super) fn emit_task(span: &Span, thread: &str, job: Option<&str>, task: &TaskReport) {
    let facts @ TaskFacts { site, device, cost, .. } = &task.facts;
    let extra = task.extra.clone().unwrap_or_default();
    let some = |count: usize| Some(count).filter(|&count| count > 0);
    tracing::trace!(
        target: TARGET, parent: span,
        kind = facts.kind.name(), %device, operation = site.operation, backward = site.backward,
        kernel = facts.kernel.map(|kernel| kernel.to_string()), shapes = %task.inputs_text(),
        dtype = facts.dtype.map(display), output = task.output_text().map(display),
        at = %Line(site), internal = is_ours(site), job, priority = %facts.priority,
        thread, caller = facts.caller, id = facts.id,
        queued = facts.queued, began = facts.began, compiling = extra.compiling, ended = facts.ended, clock = facts.clock.name(),
        flops = cost.flops, bytes = cost.bytes, queue = extra.queue, live = facts.live,
        made = some(facts.made), temporary = some(extra.temporary),
        freed = some(task.freed.len()).map(|_| debug(&task.freed)), copied = some(extra.copied),
        members = some(extra.members.len()).map(|_| extra.members_text()),
        source = extra.source.map(|(device, _)| display(device)), source_id = extra.source.map(|(_, id)| id),
        through_host = extra.through_host.then_some(true), interrupted = extra.is_interrupted.then_some(true),
        joined_to = extra.joined_to, error = extra.error.as_deref().map(display),
        "ran"
    );
}
