//! How long a device took over an operation, and by which clock.

use std::time::Duration;

use super::Deferred;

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
    /// `None` for all the rest of the time until this is handed over.
    pub running: Option<Duration>,
}

impl Timing {
    pub(crate) fn by(clock: Clock) -> Self {
        Self { clock, compiling: Duration::ZERO, running: None }
    }
}

impl From<Timing> for Deferred<Timing> {
    fn from(timing: Timing) -> Self {
        Self::Now(timing)
    }
}
