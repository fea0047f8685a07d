//! The bounded queue in front of an actor.
//!
//! Senders append to a batch under one lock, and the actor swaps the batch for an empty one. Messages keep the order
//! in which they took the lock, whatever their lane; each lane has its own bounds. Slot numbers are handed out under
//! the same lock, and only come round again once the actor has given them back.

use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::primitives::{AtomicU8, Condvar, Mutex, MutexGuard, Ordering, spin, wait, wait_for};
use super::reply::{self, Receiver, Sender};

/// One for each priority, the lowest first.
pub(super) const LANES: usize = 3;
/// A batch of this many messages is worth taking at once.
const FULL_BATCH: usize = 256;
/// How long the actor lets a small batch grow. Taking each message alone would bounce the lock between cores.
const LINGER: Duration = Duration::from_micros(10);
/// How long the actor looks for more before it parks.
const PATIENCE: Duration = Duration::from_micros(200);
/// How many messages ahead a sender claims the memory that it will write.
const PREFETCH: usize = 8;

// The signal has a bit for each lane that has mail, and these.
const FREES: u8 = 1 << LANES;
const CONTROLS: u8 = FREES << 1;
const PRESSING: u8 = CONTROLS << 1;

/// A message's place in its actor's order.
pub(super) type SeqNo = u64;

/// Starts moving a place into this core's cache, from that of the core that used it last. A sender's unlocking would
/// otherwise wait for each line to cross over.
#[inline(always)]
fn claim<T>(_place: &T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    for offset in (0..size_of::<T>()).step_by(64) {
        let line = std::ptr::from_ref(_place).cast::<u8>().wrapping_add(offset);
        // SAFETY: a prefetch changes no memory or register, and never faults.
        unsafe { std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags)) };
    }
}

/// An amount of queued work.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Load {
    pub messages: usize,
    /// Of data on its way to the device.
    pub bytes: usize,
}

/// The last handle to a slot is gone. Every message that uses the slot came before this.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Free {
    pub slot: u32,
    /// How many of its batch's messages came before it.
    pub position: u32,
}

/// How many of its batch's messages and frees came before a control.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub messages: usize,
    pub frees: usize,
}

pub(super) struct Batch<M, N> {
    pub messages: Vec<M>,
    pub frees: Vec<Free>,
    /// News about messages of this batch or earlier ones.
    pub controls: Vec<(Place, N)>,
}

impl<M, N> Default for Batch<M, N> {
    fn default() -> Self {
        Self { messages: Vec::new(), frees: Vec::new(), controls: Vec::new() }
    }
}

#[derive(Default)]
struct Lane {
    queued: Load,
    /// What the actor had taken but not run, when it last said.
    held: Load,
}

struct Queue<M, N> {
    batch: Batch<M, N>,
    lanes: [Lane; LANES],
    limit: Load,
    posted: SeqNo,
    spare_slots: Vec<u32>,
    slots: u32,
    /// A copy of the signal, so that senders touch the line that the actor polls only to change it.
    signalled: u8,
    closed: bool,
    /// For each lane, cells that are closed when it has room. Seldom used, so kept off the lines that cross cores.
    waiting: Option<Box<[Vec<Sender<()>>; LANES]>>,
}

impl<M, N> Queue<M, N> {
    /// Any room is enough, so that a message larger than the limit can pass.
    #[inline(always)]
    fn has_room(&self, lane: usize, times: usize) -> bool {
        let Lane { queued, held, .. } = &self.lanes[lane];
        queued.messages + held.messages < self.limit.messages.saturating_mul(times)
            && queued.bytes.saturating_add(held.bytes) < self.limit.bytes.saturating_mul(times)
    }

    /// The senders that need wait no longer. Dropping them runs their wakers, so it must follow the unlock.
    #[inline]
    fn relieved(&mut self) -> Vec<Sender<()>> {
        let Some(mut waiting) = self.waiting.take() else { return Vec::new() };
        let open = (0..LANES).filter(|&lane| self.closed || self.has_room(lane, 1));
        let relieved = open.flat_map(|lane| std::mem::take(&mut waiting[lane])).collect();
        self.waiting = Some(waiting).filter(|waiting| waiting.iter().any(|lane| !lane.is_empty()));
        relieved
    }
}

/// A sender's hold on the lock. It must not drop a tensor meanwhile.
pub(super) struct MailboxGuard<'a, M, N> {
    mailbox: &'a Mailbox<M, N>,
    queue: MutexGuard<'a, Queue<M, N>>,
}

impl<M, N> MailboxGuard<'_, M, N> {
    #[inline(always)]
    pub(super) fn new_slot(&mut self) -> u32 {
        let queue = &mut *self.queue;
        queue.spare_slots.pop().unwrap_or_else(|| {
            queue.slots += 1;
            queue.slots - 1
        })
    }

    /// The actor takes a `pressing` message at once.
    #[inline(always)]
    pub(super) fn post(mut self, lane: usize, bytes: usize, pressing: bool, message: impl FnOnce(SeqNo) -> M) -> SeqNo {
        let queue = &mut *self.queue;
        let seq = queue.posted;
        let queued = &mut queue.lanes[lane].queued;
        *queued = Load { messages: queued.messages + 1, bytes: queued.bytes.saturating_add(bytes) };
        queue.posted += 1;
        if queue.batch.messages.is_empty() {
            // A free and a read often follow, and their memory can cross over together with this message's.
            queue.batch.messages.spare_capacity_mut().iter().take(2).for_each(claim);
            queue.batch.frees.spare_capacity_mut().first().inspect(|place| claim(*place));
        }
        queue.batch.messages.push(message(seq));
        if let Some(ahead) = queue.batch.messages.spare_capacity_mut().get(PREFETCH) {
            claim(ahead);
        }
        let pressing = pressing || queue.batch.messages.len() >= FULL_BATCH;
        self.signal(1 << lane | if pressing { PRESSING } else { 0 });
        seq
    }

    #[inline(always)]
    fn signal(self, news: u8) {
        let Self { mailbox, mut queue } = self;
        if news & !queue.signalled != 0 {
            queue.signalled |= news;
            mailbox.signal.store(queue.signalled, Ordering::Relaxed);
            drop(queue);
            mailbox.work.notify_one();
        }
    }
}

pub(super) struct Mailbox<M, N> {
    queue: CachePadded<Mutex<Queue<M, N>>>,
    signal: CachePadded<AtomicU8>,
    work: Condvar,
}

impl<M, N> Mailbox<M, N> {
    /// With the batch that the actor took last, at most twice `limit` is outstanding in a lane whose senders wait.
    pub(super) fn new(limit: Load) -> Self {
        let queue = Queue {
            batch: Batch::default(),
            lanes: Default::default(),
            limit,
            posted: 0,
            spare_slots: Vec::new(),
            slots: 0,
            signalled: 0,
            closed: false,
            waiting: None,
        };
        Self { queue: Mutex::new(queue).into(), signal: AtomicU8::new(0).into(), work: Condvar::new() }
    }

    #[inline(always)]
    fn lock(&self) -> MailboxGuard<'_, M, N> {
        MailboxGuard { mailbox: self, queue: self.queue.lock() }
    }

    /// Takes the lock, unless the mailbox is closed or the lane holds this many `times` its limit.
    #[inline(always)]
    pub(super) fn enter(&self, lane: usize, times: usize) -> Option<MailboxGuard<'_, M, N>> {
        let guard = self.lock();
        if !guard.queue.closed && guard.queue.has_room(lane, times) { Some(guard) } else { None }
    }

    /// If the lane holds this many `times` its limit, a cell that closes when it is next within the limit, or when the
    /// mailbox closes.
    pub(super) fn room(&self, lane: usize, times: usize) -> Option<Receiver<()>> {
        let mut queue = self.queue.lock();
        if queue.closed || queue.has_room(lane, times) {
            return None;
        }
        let (sender, room) = reply::channel();
        let waiting = &mut queue.waiting.get_or_insert_default()[lane];
        // Senders that have stopped waiting are removed whenever the list would have to grow.
        let sweep = if waiting.len() == waiting.capacity() { waiting.len() } else { 0 };
        let gone: Vec<_> = waiting.extract_if(..sweep, |sender| sender.is_unheard()).collect();
        waiting.reserve(sweep - gone.len());
        waiting.push(sender);
        drop(queue);
        Some(room)
    }

    #[inline]
    pub(super) fn free(&self, slot: u32) {
        let mut guard = self.lock();
        if !guard.queue.closed {
            let batch = &mut guard.queue.batch;
            batch.frees.push(Free { slot, position: batch.messages.len() as u32 });
            // Each change of the signal costs a cache miss, and the actor takes frees with any other mail.
            if guard.queue.signalled == 0 {
                guard.signal(FREES);
            }
        }
    }

    pub(super) fn notify(&self, control: N) {
        let mut guard = self.lock();
        if !guard.queue.closed {
            let batch = &mut guard.queue.batch;
            batch.controls.push((Place { messages: batch.messages.len(), frees: batch.frees.len() }, control));
            guard.signal(CONTROLS | PRESSING);
        }
    }

    /// Refuses everything from now on, and wakes the actor and every sender that waits.
    pub(super) fn close(&self) {
        let mut guard = self.lock();
        guard.queue.closed = true;
        let _relieved = guard.queue.relieved();
        guard.signal(CONTROLS | PRESSING);
    }

    /// How many messages there have ever been.
    pub(super) fn posted(&self) -> SeqNo {
        self.queue.lock().posted
    }

    pub(super) fn limit(&self) -> Load {
        self.queue.lock().limit
    }

    pub(super) fn set_limit(&self, limit: Load) {
        self.revise(|queue| queue.limit = limit);
    }

    fn revise(&self, change: impl FnOnce(&mut Queue<M, N>)) {
        let mut queue = self.queue.lock();
        change(&mut queue);
        let _relieved = queue.relieved();
        drop(queue);
    }

    /// Whether there is mail that should not wait until the actor has worked through `lane`. With `any_mail`, all
    /// of it counts.
    #[inline(always)]
    pub(super) fn interrupts(&self, lane: usize, any_mail: bool) -> bool {
        let ignored = if any_mail { 0 } else { 1 << lane | PRESSING | FREES };
        self.signal.load(Ordering::Relaxed) & !ignored != 0
    }

    /// Gives a sender who is in the middle of urgent work a moment to go on, before the actor turns to `lane`.
    pub(super) fn linger_above(&self, lane: usize) {
        spin(LINGER, || (self.signal.load(Ordering::Relaxed) & (FREES - 1)) >> lane > 1);
    }

    /// Gives a sender a moment to send more than frees.
    pub(super) fn linger(&self) {
        spin(LINGER, || self.signal.load(Ordering::Relaxed) & !FREES != 0);
    }

    /// Parks until there is mail. If there is none yet, it first calls `dry`.
    pub(super) fn wait(&self, dry: impl FnOnce()) {
        self.wait_at_most(None, dry);
    }

    /// As [`wait`](Self::wait), for no longer than the limit. Returns whether there is mail.
    pub(super) fn wait_at_most(&self, limit: Option<Duration>, dry: impl FnOnce()) -> bool {
        let signal = || self.signal.load(Ordering::Relaxed);
        if signal() == 0 {
            dry();
            spin(PATIENCE, || signal() != 0);
        }
        if signal() == 0 {
            let mut queue = self.queue.lock();
            while queue.signalled == 0 {
                match limit {
                    Some(limit) => return wait_for(&self.work, queue, limit).signalled != 0,
                    None => queue = wait(&self.work, queue),
                }
            }
        } else if signal() & PRESSING == 0 {
            spin(LINGER, || signal() & PRESSING != 0);
        }
        true
    }

    /// Notes what the actor has taken but not run, which still counts against the limits.
    pub(super) fn hold(&self, held: [Load; LANES]) {
        self.revise(|queue| queue.lanes.iter_mut().zip(held).for_each(|(lane, held)| lane.held = held));
    }

    /// Swaps the actor's empty `batch` for the next, takes back the `released` slots, and notes what was `held`.
    pub(super) fn take(&self, batch: &mut Batch<M, N>, released: &mut Vec<u32>, held: [Load; LANES]) {
        self.revise(|queue| {
            std::mem::swap(&mut queue.batch, batch);
            // Fetching these all at once is quicker than missing the cache on each in turn.
            batch.messages.iter().take(2).for_each(claim);
            batch.frees.first().inspect(|free| claim(*free));
            queue.spare_slots.append(released);
            queue
                .lanes
                .iter_mut()
                .zip(held)
                .for_each(|(lane, held)| (lane.queued, lane.held) = (Load::default(), held));
            queue.signalled = 0;
            self.signal.store(0, Ordering::Relaxed);
        });
    }

    /// What a closed mailbox still holds. It keeps no memory afterwards.
    pub(super) fn remains(&self) -> Vec<M> {
        let mut queue = self.queue.lock();
        queue.spare_slots = Vec::new();
        std::mem::take(&mut queue.batch).messages
    }
}
