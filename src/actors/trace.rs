//! What a sender adds to a message so that its work can be reported: who listens, and where it was queued.
//!
//! A profiler listens to the threads whose subscriber has its layer. A thread finds those listeners with one event, and
//! keeps them, with its spans and its job, until any of those changes. So a message costs it one reference count.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use smallvec::SmallVec;
use tracing::dispatcher;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::Registry;

use super::log::{self, TARGET};
use super::report::{Report, SpanLabel, TaskReport};
use super::span::ForeignSpan;
use super::unreported::OwnerId;
use crate::devices::is_recording;

/// The name of the event that asks a subscriber for its listeners.
pub(crate) const PROBE: &str = "probe";

/// Changes whenever the listeners of some thread may have.
static EPOCH: AtomicU64 = AtomicU64::new(1);

/// Nanoseconds on the one clock that all reports share.
#[inline]
pub(crate) fn nanoseconds(time: Instant) -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    time.saturating_duration_since(*ORIGIN).as_nanos() as u64
}

#[inline]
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

/// A recording. It is called on actors' threads, so it must be quick.
pub(crate) trait Listener: Send + Sync {
    fn hear_tasks(&self, tasks: &mut dyn Iterator<Item = (&TraceContext, &TaskReport)>);

    fn hear(&self, context: &TraceContext, report: Report);

    /// Whether it still records.
    fn is_open(&self) -> bool;

    /// A number that no other listener has had. Each actor reports its live tensors once for each.
    fn census_round(&self) -> u64;
}

type Listeners = SmallVec<[Arc<dyn Listener>; 1]>;

#[derive(Default)]
struct ThreadState {
    /// The epoch, and the address of the subscriber, for which the listeners were found.
    found_for: (u64, usize),
    listeners: Listeners,
    spans: Option<Arc<SpanLabel>>,
    /// The context of the last message, and whose that was.
    context: Option<(OwnerId, Arc<TraceContext>)>,
}

thread_local!(static STATE: RefCell<ThreadState> = RefCell::default());

fn with_state<T>(visit: impl FnOnce(&mut ThreadState) -> T) -> Option<T> {
    STATE.try_with(|state| visit(&mut state.borrow_mut())).ok()
}

/// Has every thread look for its listeners again.
pub(crate) fn note_listeners_changed() {
    EPOCH.fetch_add(1, Ordering::SeqCst);
}

/// A layer's answer to the [`PROBE`] event.
pub(crate) fn answer_probe(listener: Arc<dyn Listener>) {
    with_state(|state| state.listeners.push(listener));
}

/// Says which span the thread is now in.
pub(crate) fn set_spans(spans: Option<Arc<SpanLabel>>) {
    with_state(|state| {
        state.spans = spans;
        state.context = None;
    });
}

/// Brings the thread's listeners up to date.
#[inline]
pub(crate) fn find_listeners() {
    let address = |registry: &Registry| std::ptr::from_ref(registry).addr();
    let subscriber = dispatcher::get_default(|subscriber| subscriber.downcast_ref().map_or(0, address));
    let wanted = (EPOCH.load(Ordering::SeqCst), subscriber);
    let forget = |state: &mut ThreadState| {
        let is_stale = std::mem::replace(&mut state.found_for, wanted) != wanted;
        if is_stale {
            state.listeners.clear();
            state.context = None;
        }
        is_stale
    };
    if with_state(forget) == Some(true) {
        tracing::trace!(name: PROBE, target: TARGET, "a thread joins a recording");
    }
}

/// Where messages were queued, and who is told about them.
pub(crate) struct TraceContext {
    pub spans: Option<Arc<SpanLabel>>,
    pub thread: Arc<str>,
    pub job: Option<Arc<str>>,
    pub(super) listeners: Listeners,
    /// There if the sender's subscriber wants an event for each message. The context is then that one message's.
    pub(super) log: Option<Box<Log>>,
}

/// The events lie in a span that the sender opened as it queued the message. So they reach the sender's subscriber,
/// under the sender's own spans, whichever threads come between.
pub(super) struct Log {
    pub span: ForeignSpan,
    /// The span that the sender was in.
    parent: Option<tracing::Id>,
}

impl Log {
    fn open() -> Option<Box<Self>> {
        let span = Some(tracing::trace_span!(target: TARGET, "queued")).filter(|span| !span.is_disabled())?;
        let parent = dispatcher::get_default(|subscriber| subscriber.current_span().id().cloned());
        Some(Box::new(Self { span: span.into(), parent }))
    }
}

impl TraceContext {
    /// `None` if nobody listens. `job` gives the name of the owner, if that is a job.
    #[inline(always)]
    pub(super) fn capture(owner: OwnerId, job: impl Fn() -> Option<Arc<str>>) -> Option<Arc<Self>> {
        if LevelFilter::current() == LevelFilter::TRACE { Self::open(owner, &job) } else { None }
    }

    /// For a report that is made on the calling thread, outside any job.
    pub(crate) fn here() -> Option<Arc<Self>> {
        Self::capture(OwnerId::NONE, || None)
    }

    #[inline(never)]
    fn open(owner: OwnerId, job: &dyn Fn() -> Option<Arc<str>>) -> Option<Arc<Self>> {
        let shared = Self::recorded(owner, job);
        let Some(log) = Log::open() else { return shared };
        let (spans, listeners) =
            shared.map(|shared| (shared.spans.clone(), shared.listeners.clone())).unwrap_or_default();
        Some(Arc::new(Self { spans, thread: thread_name(), job: job(), listeners, log: Some(log) }))
    }

    /// As [`capture`](Self::capture), for the recordings alone.
    pub(super) fn recorded(owner: OwnerId, job: &dyn Fn() -> Option<Arc<str>>) -> Option<Arc<Self>> {
        if !is_recording() {
            return None;
        }
        find_listeners();
        with_state(|ThreadState { listeners, spans, context, .. }| {
            if listeners.is_empty() {
                return None;
            }
            context.take_if(|(last, _)| *last != owner);
            let new = || {
                let listeners = listeners.clone();
                (
                    owner,
                    Arc::new(Self { spans: spans.clone(), thread: thread_name(), job: job(), listeners, log: None }),
                )
            };
            Some(context.get_or_insert_with(new).1.clone())
        })?
    }

    pub(super) fn has_same_listeners(&self, other: &Self) -> bool {
        let address = |listener: &Arc<dyn Listener>| Arc::as_ptr(listener).addr();
        std::ptr::eq(self, other) || self.listeners.iter().map(address).eq(other.listeners.iter().map(address))
    }

    /// Whether any of its recordings still runs.
    pub(super) fn is_current(&self) -> bool {
        self.listeners.iter().any(|listener| listener.is_open())
    }

    /// Whether both were captured in the same span.
    pub(super) fn is_beside(&self, other: &Self) -> bool {
        let place = |context: &Self| {
            (context.spans.as_ref().map(|spans| spans.number), context.log.as_ref().map(|log| log.parent.clone()))
        };
        std::ptr::eq(self, other) || place(self) == place(other)
    }

    /// Gives a report to the log, and to the listeners.
    pub(crate) fn report(&self, report: Report) {
        self.log.iter().for_each(|log| log.span.within_subscriber(|span| log::emit(span, &self.thread, &report)));
        self.listeners.iter().for_each(|listener| listener.hear(self, report.clone()));
    }

    pub(super) fn report_task(&self, task: &TaskReport) {
        let emit = |span: &_| log::emit_task(span, &self.thread, self.job.as_deref(), task);
        self.log.iter().for_each(|log| log.span.within_subscriber(emit));
        self.listeners.iter().for_each(|listener| listener.hear_tasks(&mut [(self, task)].into_iter()));
    }
}
