//! Failures that nobody has seen yet, kept for the `sync` of the job or thread that caused them.
//!
//! An error that is no longer kept while still unseen, because its owner has ended or has too many, is logged when the
//! last tensor that carries it is dropped. Since that runs a subscriber, errors are never dropped under the lock.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::{Device, Error, ErrorKind};

/// How many failures are kept for each owner and device.
const LIMIT: usize = 64;

/// A thread or a job. The numbers of jobs are odd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct OwnerId(u64);

/// A thread or a job, and a place in the order of its calls.
#[derive(Clone, Copy, Default)]
pub(crate) struct Caller {
    pub(super) owner: OwnerId,
    pub(super) call: u64,
}

struct Failure {
    call: u64,
    device: Device,
    error: Error,
}

struct Record {
    name: Option<Arc<str>>,
    failures: Vec<Failure>,
}

static OWNERS: Mutex<BTreeMap<OwnerId, Record>> = Mutex::new(BTreeMap::new());

impl OwnerId {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn open(is_job: bool, name: Option<Arc<str>>) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(1);
        let owner = Self(OPENED.fetch_add(1, Ordering::Relaxed) << 1 | u64::from(is_job));
        OWNERS.lock().insert(owner, Record { name, failures: Vec::new() });
        owner
    }

    /// Returns the failures that are still unseen.
    pub(super) fn close(self) -> Vec<Error> {
        let record = OWNERS.lock().remove(&self);
        record
            .into_iter()
            .flat_map(|record| record.failures)
            .map(|failure| failure.error)
            .filter(Error::is_unreported)
            .collect()
    }

    #[inline(always)]
    pub(super) fn is_job(self) -> bool {
        self.0 & 1 == 1
    }

    pub(super) fn number(self) -> u64 {
        self.0
    }

    pub(super) fn name(self) -> Option<Arc<str>> {
        OWNERS.lock().get(&self)?.name.clone()
    }
}

/// Notes a `new` failure, or that one of the owner's own has spread to `device`. Another owner's stays its own.
pub(crate) fn record(caller: Caller, device: Device, error: &Error, new: bool) {
    let mut owners = OWNERS.lock();
    let Some(Record { failures, .. }) = owners.get_mut(&caller.owner) else { return };
    failures.retain(|failure| failure.error.is_unreported());
    let kept = || failures.iter().filter(|failure| failure.device == device);
    let own = new || failures.iter().any(|failure| failure.error.is(error));
    if own && error.is_unreported() && kept().count() < LIMIT && !kept().any(|failure| failure.error.is(error)) {
        let place = failures.partition_point(|failure| failure.call < caller.call);
        failures.insert(place, Failure { call: caller.call, device, error: error.clone() });
    }
}

fn find(owner: OwnerId, test: impl Fn(&Failure) -> bool) -> Option<Error> {
    let owners = OWNERS.lock();
    let first = owners.get(&owner)?.failures.iter().find(|failure| failure.error.is_unreported() && test(failure));
    first.map(|failure| failure.error.clone())
}

/// Reports the owner's first unseen failure from before this call, on one device or on any.
pub(super) fn collect(caller: Caller, device: Option<Device>) -> Option<Error> {
    let counts = |failure: &Failure| failure.call < caller.call && device.is_none_or(|device| device == failure.device);
    find(caller.owner, counts).map(Error::report)
}

/// The owner's first unseen failure of a kind that arose on a device.
pub(super) fn unseen(owner: OwnerId, device: Device, kind: ErrorKind) -> Option<Error> {
    find(owner, |failure| failure.error.device() == Some(device) && failure.error.kind() == kind)
}

/// Treats an owner's failures between two of its calls as seen, when one error is returned for all of them.
pub(crate) fn settle(Range { start, end }: &Range<Caller>) {
    let owners = OWNERS.lock();
    let failures = owners.get(&start.owner).into_iter().flat_map(|record| &record.failures);
    for failure in failures.filter(|failure| (start.call..end.call).contains(&failure.call)) {
        failure.error.clone().report();
    }
}
