//! Where a job's time has gone.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::priority::Priority;

/// How many blockers a job names.
const MAX_BLOCKERS: usize = 16;

/// What a job has taken, from [`JobHandle::totals`](crate::JobHandle::totals). They are always counted.
///
/// They include the jobs that it has started, and the whole of each batch or step that has answered it. The times of
/// several devices are added up, so they can pass the elapsed time. What they leave of it was spent on the host.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct JobTotals {
    /// From its start to its end, or until now.
    pub elapsed: Duration,
    /// Waiting for a place in a scheduler or for a batch; or on a device that was idle, for an input from another.
    pub queued: Duration,
    /// While a device ran its work. On a GPU, this is the time to launch that, and to wait for its reads and barriers.
    pub run: Duration,
    /// While it had work on a device that ran other work.
    pub blocked: Duration,
    /// Whose work that was, the longest first: up to 16 names, among the last 256 that had the device before each turn.
    pub blocked_by: Vec<Blocker>,
    /// How many operations devices have begun for it.
    pub operations: u64,
    /// The most bytes that were live at once in tensors that it made or edited, added up over its devices.
    pub peak_bytes: usize,
    /// How many batches or steps it has been in.
    pub batches: u64,
}

/// The work of one name and priority that has kept a job waiting.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Blocker {
    /// The name of its job. Work outside any job has none.
    pub job: Option<Arc<str>>,
    /// Its priority.
    pub priority: Priority,
    /// How long it kept the job waiting.
    pub time: Duration,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.job {
            Some(name) => write!(f, "{name:?}")?,
            None => f.write_str("unnamed work")?,
        }
        write!(f, " ({}) for {:.1?}", self.priority, self.time)
    }
}

impl JobTotals {
    /// Adds to a blocker's time. If there are too many, the least is forgotten.
    pub(super) fn blame(&mut self, job: &Option<Arc<str>>, priority: Priority, time: Duration) {
        let blockers = &mut self.blocked_by;
        match blockers.iter().position(|known| known.priority == priority && known.job == *job) {
            Some(known) => blockers[known].time += time,
            None if blockers.get(MAX_BLOCKERS - 1).is_some_and(|least| least.time >= time) => return,
            None => blockers.push(Blocker { job: job.clone(), priority, time }),
        }
        blockers.sort_by_key(|blocker| Reverse(blocker.time));
        blockers.truncate(MAX_BLOCKERS);
    }

    /// Adds the totals of work that was done for this job. Their memory is not added, since they may not have overlapped.
    pub(super) fn absorb(&mut self, other: &Self) {
        self.queued += other.queued;
        self.run += other.run;
        self.blocked += other.blocked;
        self.operations += other.operations;
        self.batches += other.batches;
        self.peak_bytes = self.peak_bytes.max(other.peak_bytes);
        other.blocked_by.iter().for_each(|blocker| self.blame(&blocker.job, blocker.priority, blocker.time));
    }

    pub(crate) fn blockers_text(&self) -> String {
        self.blocked_by.iter().map(Blocker::to_string).collect::<Vec<_>>().join(", ")
    }
}

impl fmt::Display for JobTotals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { elapsed, queued, run, blocked, operations, .. } = self;
        let peak = bytesize::ByteSize(self.peak_bytes as u64);
        write!(
            f,
            "{elapsed:.1?}: {operations} operations in {peak}, queued {queued:.1?}, run {run:.1?}, blocked {blocked:.1?}"
        )?;
        if self.blocked_by.is_empty() { Ok(()) } else { write!(f, " by {}", self.blockers_text()) }
    }
}
