//! Looks through a trace for time or memory that a change to the program would win back.

mod blocking;
mod calls;
mod communication;
mod compiling;
mod growth;
mod starvation;
mod stragglers;

use std::ops::Range;

use serde::Serialize;

use super::record::Time;
use super::survey::{Survey, seconds};

/// Most findings cost at least this share of the trace's time, and at least this long.
const SHARE: f64 = 0.05;
const LEAST_SECONDS: f64 = 1e-3;

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A loop waits for a value or a barrier, and the device then has nothing to do.
    StallingRead,
    /// A call copies a tensor, though that is not its purpose.
    HiddenCopy,
    /// The engine has no kernel for an operation, and runs it in parts.
    Decomposed,
    /// Tensors cross between devices by way of host memory.
    HostTransfer,
    /// The other replicas wait for one.
    Straggler,
    /// Urgent work waits behind less urgent work.
    BlockedUrgentWork,
    /// A device has nothing to do, because the host is busy.
    StarvedDevice,
    /// A device exchanges gradients or weights, and computes nothing meanwhile.
    ExposedCommunication,
    /// More memory is live after every step.
    GrowingMemory,
    /// A device ran out of memory.
    OutOfMemory,
    /// One call has new kernels compiled again and again.
    Recompilation,
}

/// Something that looks worth changing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What it is about.
    pub kind: FindingKind,
    /// The device where it happens, named as in the summary's list of devices.
    pub device: String,
    /// What happens, and what to do, in plain words.
    pub message: String,
    /// The device's time that it takes.
    pub seconds: f64,
    /// The file and line of the call.
    pub line: String,
    /// The memory that it takes, if it is about memory.
    pub bytes: u64,
    /// When its worst occasion began, since the trace did.
    pub start_seconds: f64,
    /// When that ended.
    pub end_seconds: f64,
}

impl Finding {
    fn new(kind: FindingKind, device: String, message: String, line: &str, worst: &Range<Time>) -> Self {
        let [start_seconds, end_seconds] = [worst.start, worst.end].map(seconds);
        Self { kind, device, message, seconds: 0.0, line: line.into(), bytes: 0, start_seconds, end_seconds }
    }
}

/// The occasions of one fault: their number, their time together, and the longest.
struct Occasions<T> {
    count: u64,
    time: Time,
    worst: Option<(Range<Time>, T)>,
}

impl<T> Default for Occasions<T> {
    fn default() -> Self {
        Self { count: 0, time: 0, worst: None }
    }
}

impl<T> Occasions<T> {
    fn add(&mut self, time: Range<Time>, cause: T) {
        let length = |time: &Range<Time>| time.end.saturating_sub(time.start);
        self.count += 1;
        self.time = self.time.saturating_add(length(&time));
        if self.worst.as_ref().is_none_or(|(worst, _)| length(worst) < length(&time)) {
            self.worst = Some((time, cause));
        }
    }
}

fn times(count: u64) -> String {
    if count == 1 { "once".into() } else { format!("{count} times") }
}

pub(super) fn of(survey: &Survey) -> Vec<Finding> {
    let mut findings = calls::find(survey);
    findings.extend(stragglers::find(survey));
    findings.extend(compiling::find(survey));
    findings.retain(|finding| finding.seconds >= LEAST_SECONDS.max(SHARE * survey.seconds()));
    findings.extend(starvation::find(survey, &findings));
    findings.extend(blocking::find(survey));
    findings.extend(communication::find(survey));
    findings.extend(growth::find(survey));
    findings.sort_by(|a, b| b.bytes.cmp(&a.bytes).then(b.seconds.total_cmp(&a.seconds)));
    findings
}
