//! Whose work has had a device, and what each job has taken of it.
//!
//! A *stint* is a run of tasks of one owner. The actor reads the clock only where one begins or ends, so a task costs it
//! a comparison. When a job's stint begins, the stints since its work was queued are what blocked it. A job reads the
//! ledger by itself, so its totals are right even while the actor is stuck.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::mailbox::SeqNo;
use super::priority::Priority;
use super::totals::JobTotals;
use super::unreported::OwnerId;

/// How many stints are remembered. A wait that began before them counts as blocked by nobody in particular.
const KEPT_STINTS: usize = 256;

/// The bytes in the tensors that a job has made on one device. Each of them refers to it, and only the actor writes it.
#[derive(Default)]
pub(super) struct JobMemory {
    pub name: Option<Arc<str>>,
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl JobMemory {
    #[inline]
    pub(super) fn add(&self, bytes: usize) {
        self.note_temporary(bytes);
        self.live.store(self.live.load(Relaxed) + bytes, Relaxed);
    }

    #[inline]
    pub(super) fn note_temporary(&self, bytes: usize) {
        self.peak.store(self.peak.load(Relaxed).max(self.live.load(Relaxed) + bytes), Relaxed);
    }

    #[inline]
    pub(super) fn remove(&self, bytes: usize) {
        self.live.store(self.live.load(Relaxed) - bytes, Relaxed);
    }
}

#[derive(Clone)]
struct Stint {
    owner: OwnerId,
    name: Option<Arc<str>>,
    priority: Priority,
    began: u64,
    /// `u64::MAX` until it has.
    ended: u64,
}

/// One job's part of the ledger.
#[derive(Clone, Default)]
struct Account {
    totals: JobTotals,
    memory: Arc<JobMemory>,
    /// The time before this has been counted.
    counted_until: u64,
    /// Since when the job has waited for an answer that the actor has yet to come to.
    asked_at: Option<u64>,
}

impl Account {
    fn count_run(&mut self, from: u64, now: u64) {
        self.totals.run += Duration::from_nanos(now.saturating_sub(from.max(self.counted_until)));
        self.counted_until = self.counted_until.max(now);
    }

    fn count_wait(&mut self, from: u64, now: u64, stints: &VecDeque<Stint>) {
        let from = from.max(self.counted_until).min(now);
        let is_forgotten = stints.len() >= KEPT_STINTS && stints[0].began > from;
        let mut blocked = if is_forgotten { stints[0].began.min(now) - from } else { 0 };
        for stint in stints.iter().rev().take_while(|stint| stint.ended > from) {
            let time = stint.ended.min(now).saturating_sub(stint.began.max(from));
            self.totals.blame(&stint.name, stint.priority, Duration::from_nanos(time));
            blocked += time;
        }
        self.totals.blocked += Duration::from_nanos(blocked);
        self.totals.queued += Duration::from_nanos((now - from).saturating_sub(blocked));
        self.counted_until = self.counted_until.max(now);
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    accounts: BTreeMap<OwnerId, Account>,
    /// The oldest first. The last may be under way.
    stints: VecDeque<Stint>,
    /// Jobs that have ended, each with the number of messages that had been sent by then. Their work may still be queued.
    closing: VecDeque<(OwnerId, SeqNo)>,
}

impl Ledger {
    pub(super) fn open_account(&mut self, owner: OwnerId, name: Option<Arc<str>>) {
        let memory = Arc::new(JobMemory { name, ..JobMemory::default() });
        self.accounts.insert(owner, Account { memory, ..Account::default() });
    }

    /// `sent` is `None` if the actor will run nothing more.
    pub(super) fn close_account(&mut self, owner: OwnerId, sent: Option<SeqNo>) {
        match sent {
            Some(sent) => self.closing.push_back((owner, sent)),
            None => _ = self.accounts.remove(&owner),
        }
    }

    /// Removes the closed accounts that no task needs any more.
    pub(super) fn sweep(&mut self, mut is_done: impl FnMut(OwnerId, SeqNo) -> bool) {
        // One that is still needed goes to the back, so that it holds up no other.
        for _ in 0..2 {
            while let Some((owner, _)) = self.closing.pop_front_if(|(owner, sent)| is_done(*owner, *sent)) {
                self.accounts.remove(&owner);
            }
            self.closing.rotate_left(self.closing.len().min(1));
        }
    }

    /// Begins a stint with a task that was queued at this time. Gives the owner's memory, if it is a job.
    pub(super) fn begin(
        &mut self,
        owner: OwnerId,
        priority: Priority,
        queued: u64,
        now: u64,
    ) -> Option<Arc<JobMemory>> {
        let memory = self.accounts.get_mut(&owner).map(|account| {
            account.count_wait(queued, now, &self.stints);
            account.memory.clone()
        });
        if self.stints.len() == KEPT_STINTS {
            self.stints.pop_front();
        }
        let name = memory.as_ref().and_then(|memory| memory.name.clone());
        self.stints.push_back(Stint { owner, name, priority, began: now, ended: u64::MAX });
        memory
    }

    /// Ends the stint that is under way, which has had so many operations.
    pub(super) fn end(&mut self, operations: u64, now: u64) {
        let Some(stint) = self.stints.back_mut().filter(|stint| stint.ended == u64::MAX) else { return };
        stint.ended = now;
        if let Some(account) = self.accounts.get_mut(&stint.owner) {
            account.count_run(stint.began, now);
            account.totals.operations += operations;
        }
    }

    /// A job has begun to wait for a read or a barrier.
    pub(super) fn note_asked(&mut self, owner: OwnerId, now: u64) {
        if let Some(account) = self.accounts.get_mut(&owner) {
            account.asked_at.get_or_insert(now);
        }
    }

    /// The actor has come to that read or barrier, after so many more operations.
    pub(super) fn note_reached(&mut self, owner: OwnerId, operations: u64) {
        if let Some(account) = self.accounts.get_mut(&owner) {
            account.asked_at = None;
            account.totals.operations += operations;
        }
    }

    /// The hardware has given an answer that the actor came to at `reached`.
    pub(super) fn note_answered(&mut self, owner: OwnerId, reached: u64, now: u64) {
        let began = self.own_stint(owner).map_or(reached, |stint| stint.began.min(reached));
        if let Some(account) = self.accounts.get_mut(&owner) {
            account.count_run(began, now);
        }
    }

    fn own_stint(&self, owner: OwnerId) -> Option<&Stint> {
        self.stints.back().filter(|stint| stint.owner == owner && stint.ended == u64::MAX)
    }

    /// A job's totals, with the stint or the wait that is under way.
    pub(super) fn totals(&self, owner: OwnerId, now: u64) -> JobTotals {
        let Some(mut account) = self.accounts.get(&owner).cloned() else { return JobTotals::default() };
        match (self.own_stint(owner), account.asked_at) {
            (Some(stint), _) => account.count_run(stint.began, now),
            (None, Some(asked_at)) => account.count_wait(asked_at, now, &self.stints),
            (None, None) => {}
        }
        JobTotals { peak_bytes: account.memory.peak.load(Relaxed), ..account.totals }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn job(ledger: &mut Ledger, name: &str) -> OwnerId {
        let owner = OwnerId::open(true, None);
        ledger.open_account(owner, Some(name.into()));
        owner
    }

    fn times(totals: &JobTotals) -> [u128; 3] {
        [totals.queued, totals.blocked, totals.run].map(|time| time.as_nanos())
    }

    #[test]
    fn a_wait_is_blocked_while_others_run_and_queued_while_nobody_does() {
        let mut ledger = Ledger::default();
        let [slow, urgent] = ["slow", "urgent"].map(|name| job(&mut ledger, name));
        ledger.begin(slow, Priority::Low, 0, 0);
        ledger.note_asked(urgent, 40);
        assert_eq!(times(&ledger.totals(urgent, 50)), [0, 10, 0]);
        ledger.end(1, 100);
        ledger.begin(urgent, Priority::High, 30, 105);
        ledger.note_reached(urgent, 3);
        ledger.end(0, 125);
        let totals = ledger.totals(urgent, 999);
        assert_eq!((times(&totals), totals.operations), ([5, 70, 20], 3));
        assert_eq!(totals.blockers_text(), "\"slow\" (low) for 70.0ns");
        assert_eq!(times(&ledger.totals(slow, 999)), [0, 0, 100]);
    }

    #[test]
    fn a_wait_behind_more_stints_than_are_kept_is_still_whole() {
        let mut ledger = Ledger::default();
        let last = job(&mut ledger, "last");
        for number in 0..1000 {
            let other = job(&mut ledger, &number.to_string());
            ledger.begin(other, Priority::Normal, 0, number * 10);
            ledger.end(1, number * 10 + 10);
            ledger.close_account(other, Some(0));
            ledger.sweep(|_, _| true);
        }
        ledger.begin(last, Priority::Normal, 0, 10_000);
        let totals = ledger.totals(last, 10_000);
        assert_eq!((times(&totals), totals.blocked_by.len(), ledger.accounts.len()), ([0, 10_000, 0], 16, 1));
    }
}
