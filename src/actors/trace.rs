//! What a sender adds to a message so that its actor can report it to `tracing`.
//!
//! The report lies in a span that the sender opened as it queued the message. So it reaches the sender's subscriber,
//! under the sender's own spans, whichever threads come between.

use std::fmt;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use tracing::level_filters::LevelFilter;
use tracing::{Span, dispatcher};

use super::primitives::ignore_panic;
use crate::Device;
use crate::error::Site;

/// The target of the events and spans that describe devices' work.
pub(crate) const TARGET: &str = "consort::device";

/// Nanoseconds on the one clock that all events share.
pub(crate) fn nanoseconds(time: Instant) -> u64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    time.saturating_duration_since(*EPOCH).as_nanos() as u64
}

pub(crate) fn now() -> u64 {
    nanoseconds(Instant::now())
}

/// A name for the calling thread that no other has.
pub(crate) fn thread_name() -> Arc<str> {
    fn name() -> Arc<str> {
        let thread = std::thread::current();
        let number: String = format!("{:?}", thread.id()).matches(char::is_numeric).collect();
        format!("{} #{number}", thread.name().unwrap_or("thread")).into()
    }
    thread_local!(static NAME: Arc<str> = name());
    NAME.try_with(Arc::clone).unwrap_or_else(|_| name())
}

/// Sends an event the way that every report goes, so that a subscriber can find out whether they reach it.
pub(crate) fn emit_probe() {
    TraceContext::capture(|| None).inspect(|context| {
        context.within_subscriber(|span| tracing::trace!(target: TARGET, parent: span, "a recording starts"))
    });
}

/// What a sender adds to a task if its subscriber is listening.
pub(super) struct TraceContext {
    /// `None` only while it is being dropped.
    span: Option<Span>,
    /// The span that the sender was in.
    pub parent: Option<tracing::Id>,
    pub queued_at: u64,
    pub thread: Arc<str>,
    pub job: Option<Arc<str>>,
}

impl TraceContext {
    /// `job` gives the name of the sender's job.
    #[inline(always)]
    pub(super) fn capture(job: fn() -> Option<Arc<str>>) -> Option<Arc<Self>> {
        if LevelFilter::current() == LevelFilter::TRACE { Self::open(job) } else { None }
    }

    #[inline(never)]
    fn open(job: fn() -> Option<Arc<str>>) -> Option<Arc<Self>> {
        let span = Some(tracing::trace_span!(target: TARGET, "queued")).filter(|span| !span.is_disabled())?;
        let parent = dispatcher::get_default(|subscriber| subscriber.current_span().id().cloned());
        Some(Arc::new(Self { span: Some(span), parent, queued_at: now(), thread: thread_name(), job: job() }))
    }

    pub(super) fn within_subscriber(&self, emit: impl FnOnce(&Span)) {
        let Some(span) = &self.span else { return };
        ignore_panic(|| {
            _ = span.with_subscriber(|(_, subscriber)| dispatcher::with_default(subscriber, || emit(span)))
        });
    }

    /// Reports a device's start, which this sender asked for.
    pub(super) fn emit_start(&self, device: Device) {
        let queued = self.queued_at;
        let thread = &*self.thread;
        let ended = now();
        self.within_subscriber(|span| tracing::trace!(target: TARGET, parent: span, kind = "start", %device, thread, queued, began = queued, ended, "ran"));
    }
}

impl Drop for TraceContext {
    /// Closing the span closes those above it that were waiting for it. The registry finds them through the default
    /// subscriber, which an actor's thread may not share with the sender.
    fn drop(&mut self) {
        let Some(span) = self.span.take() else { return };
        if let Some(subscriber) = span.with_subscriber(|(_, subscriber)| subscriber.clone()) {
            ignore_panic(|| dispatcher::with_default(&subscriber, || drop(span)));
        }
    }
}

/// A call's file and line.
pub(crate) struct Line<'a>(pub &'a Site);

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.0.location.file(), self.0.location.line())
    }
}

/// Whether a call was made by this library, so that its user cannot change it.
pub(super) fn is_ours(site: &Site) -> bool {
    let root = &file!()[..file!().len() - "actors/trace.rs".len()];
    site.location.file().strip_prefix(root).is_some_and(|rest| !rest.starts_with("bin"))
}
