//! Failures that nobody has seen yet, kept for the `sync` of the thread that caused them.
//!
//! An error that leaves the ledger unseen, because its thread ended or has too many, is logged when the last tensor
//! that carries it is dropped. Since that runs a subscriber, errors are never dropped under the lock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::{Device, Error};

/// How many failures are kept for each thread and device.
const LIMIT: usize = 64;

/// A thread, and a place in the order of its calls.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    thread: u64,
    call: u64,
}

struct Failure {
    call: u64,
    device: Device,
    error: Error,
}

static ACCOUNTS: Mutex<BTreeMap<u64, Vec<Failure>>> = Mutex::new(BTreeMap::new());

/// A thread's entry in the ledger, which lasts as long as the thread.
struct Account(Cell<Caller>);

impl Account {
    fn open() -> Self {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        let thread = THREADS.fetch_add(1, Ordering::Relaxed);
        ACCOUNTS.lock().insert(thread, Vec::new());
        Self(Cell::new(Caller { thread, call: 0 }))
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        let failures = ACCOUNTS.lock().remove(&self.0.get().thread).unwrap_or_default();
        // Subscribers' own thread-locals may be gone by now, and a panic here would abort the process.
        if failures.iter().any(|failure| failure.error.is_unreported()) {
            let _ = std::thread::Builder::new().spawn(|| drop(failures)).map(std::thread::JoinHandle::join);
        }
    }
}

impl Caller {
    #[inline]
    pub(crate) fn current() -> Self {
        thread_local!(static ACCOUNT: Account = Account::open());
        let next = |account: &Account| account.0.replace(Self { call: account.0.get().call + 1, ..account.0.get() });
        ACCOUNT.try_with(next).unwrap_or(Self { thread: 0, call: 0 })
    }
}

/// Notes a `new` failure, or that one of the thread's own has spread to `device`. Another thread's stays that thread's.
pub(crate) fn record(caller: Caller, device: Device, error: &Error, new: bool) {
    let mut accounts = ACCOUNTS.lock();
    let Some(failures) = accounts.get_mut(&caller.thread) else { return };
    failures.retain(|failure| failure.error.is_unreported());
    let kept = || failures.iter().filter(|failure| failure.device == device);
    let own = new || failures.iter().any(|failure| failure.error.is(error));
    if own && error.is_unreported() && kept().count() < LIMIT && !kept().any(|failure| failure.error.is(error)) {
        let place = failures.partition_point(|failure| failure.call < caller.call);
        failures.insert(place, Failure { call: caller.call, device, error: error.clone() });
    }
}

/// Reports the thread's first unseen failure from before this call, on one device or on any.
pub(super) fn collect(caller: Caller, device: Option<Device>) -> Option<Error> {
    let accounts = ACCOUNTS.lock();
    let mut failures = accounts.get(&caller.thread)?.iter().take_while(|failure| failure.call < caller.call);
    let first =
        failures.find(|failure| failure.error.is_unreported() && device.is_none_or(|device| device == failure.device));
    first.map(|failure| failure.error.clone().report())
}

/// Treats the calling thread's failures since `start` as seen, when one error is returned for all of them.
pub(crate) fn settle(start: Caller) {
    for failure in ACCOUNTS.lock().get(&start.thread).into_iter().flatten().filter(|failure| failure.call > start.call)
    {
        failure.error.clone().report();
    }
}
