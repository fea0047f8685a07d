//! How long a device took over an operation, and by which clock.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::Deferred;

/// How many recordings are running in the process.
pub(crate) static RECORDINGS: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(crate) fn is_recording() -> bool {
    RECORDINGS.load(Ordering::Relaxed) > 0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(dead_code, reason = "which are used depends on the engines in the build")]
pub(crate) enum Clock {
    /// The host's, around work that the host does.
    Host,
    /// The host's, between two waits for the device. It includes the time to launch.
    Synchronized,
    /// The device's own timestamps.
    Device,
}

impl Clock {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Synchronized => "synchronized host",
            Self::Device => "device",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub clock: Clock,
    /// Spent on the host, before the kernels ran.
    pub compiling: Duration,
    /// When the hardware began, if it can tell.
    pub began: Option<Instant>,
    /// `None` for all the rest of the time until this is handed over.
    pub running: Option<Duration>,
}

impl Timing {
    pub(crate) fn by(clock: Clock) -> Self {
        Self { clock, compiling: Duration::ZERO, began: None, running: None }
    }
}

impl From<Timing> for Deferred<Timing> {
    fn from(timing: Timing) -> Self {
        Self::Now(timing)
    }
}

/// A copy or a collective that a GPU has run beside its kernels.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamWork {
    pub stream: &'static str,
    pub name: &'static str,
    pub bytes: usize,
    pub began: Instant,
    pub running: Duration,
}

impl Deferred<Vec<StreamWork>> {
    /// It comes later all the same, because reading the timings may wait, and that must be on another thread.
    pub(super) fn no_stream_work() -> Self {
        Self::Later(Box::new(|| Ok(Vec::new())))
    }
}
