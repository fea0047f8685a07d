//! Starts and stops recordings.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Subscriber};
use tracing_subscriber::layer::Layer;
use tracing_subscriber::registry::LookupSpan;

use super::buffer::{Buffer, Contents};
use super::convert;
use super::layer::{self, Slot};
use super::trace::{MAX_RECORDS, Trace};
use crate::Result;
use crate::actors::log::TARGET;
use crate::actors::trace::{find_listeners, note_listeners_changed};
use crate::devices::RECORDINGS;
use crate::error::{ensure, error};

/// Records what devices do. Cheap to clone.
///
/// Add its [`layer`](Self::layer) to your subscriber, at any time before or after devices have started. Until
/// [`start`](Self::start) is called, operations cost no more than without it.
///
/// ```
/// use consort::profile::Profiler;
/// use consort::{Device, Tensor};
/// use tracing_subscriber::prelude::*;
///
/// let profiler = Profiler::new();
/// tracing_subscriber::registry().with(profiler.layer()).init();
///
/// profiler.start()?;
/// let x = Tensor::rand([64, 64], Device::default());
/// tracing::info_span!("request").in_scope(|| x.matmul(&x)).wait()?;
/// let summary = profiler.stop()?.summary();
/// assert!(summary.spans.iter().any(|row| row.name == "request" && row.calls == 1));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct Profiler {
    shared: Arc<Shared>,
    capacity: usize,
}

/// Ends the recording when the last handle goes, since nobody could read it.
#[derive(Default)]
struct Shared(Arc<Slot>);

impl Shared {
    fn end(&self) -> Option<Contents> {
        let buffer = self.0.lock().take()?;
        RECORDINGS.fetch_sub(1, SeqCst);
        announce_change();
        buffer.close()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.end();
    }
}

/// The filters come first, so that a thread which looks for its listeners again gets through them.
fn announce_change() {
    // While `tracing` knows of only one subscriber, it decides whether a span is ever wanted by asking the subscriber of
    // whichever thread reaches the span first. A thread with none would then hide that span from a scoped subscriber.
    // Registering a second one, even briefly, makes it ask all that exist.
    drop(Dispatch::new(NoSubscriber::new()));
    tracing::callsite::rebuild_interest_cache();
    note_listeners_changed();
}

impl Profiler {
    /// A profiler that keeps the first million records of a recording, and only counts the rest. Those records take about
    /// 250 MB, and twice that as a trace. To keep the latest records instead, start it as a
    /// [`flight_recorder`](Self::flight_recorder).
    pub fn new() -> Self {
        Self { shared: Arc::default(), capacity: 1_000_000 }
    }

    /// Keeps this many records instead, up to ten million. Each operation is one, and so is each stay in a span.
    #[must_use]
    pub fn capacity(self, records: usize) -> Self {
        Self { capacity: records.min(MAX_RECORDS), ..self }
    }

    /// The layer for a `tracing_subscriber::Registry`. It has a filter of its own, and other layers need theirs: write
    /// `fmt::layer().with_filter(filter)`, not `.with(filter)`. It enables spans at `INFO` and above, and while it
    /// records, at every level.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + Send + Sync + use<S> {
        layer::new(self.shared.0.clone())
    }

    /// Records the work that is queued from now on.
    ///
    /// # Errors
    ///
    /// If it is recording already, or if the calling thread's subscriber would pass nothing on to it.
    pub fn start(&self) -> Result<()> {
        self.start_with(Arc::new(Buffer::new(self.capacity, None)))
    }

    pub(super) fn start_with(&self, buffer: Arc<Buffer>) -> Result<()> {
        let mut slot = self.shared.0.lock();
        ensure!(slot.is_none(), Invalid, "the profiler is recording already");
        *slot = Some(buffer.clone());
        RECORDINGS.fetch_add(1, SeqCst);
        drop(slot);
        announce_change();
        find_listeners();
        ensure!(
            buffer.is_reached.load(Relaxed) || self.shared.end().is_none(),
            Invalid,
            "the profiler would see nothing: add its layer to the subscriber, and give other layers filters of their \
             own, or let `{TARGET}=trace` through the filter that they share"
        );
        Ok(())
    }

    /// Ends the recording. Work that has not finished is left out, so end with a read or a `sync`.
    ///
    /// # Errors
    ///
    /// If it was not recording.
    pub fn stop(&self) -> Result<Trace> {
        self.shared.end().map(convert::trace).ok_or_else(|| error!(Invalid, "the profiler is not recording"))
    }

    /// Ends the recording, if it is the one in this buffer, and keeps nothing.
    pub(super) fn abandon(&self, buffer: &Arc<Buffer>) {
        if self.shared.0.lock().as_ref().is_some_and(|running| Arc::ptr_eq(running, buffer)) {
            self.shared.end();
        }
    }

    /// Whether it has been started and not stopped.
    pub fn is_recording(&self) -> bool {
        self.shared.0.lock().is_some()
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").field("recording", &self.is_recording()).finish_non_exhaustive()
    }
}
