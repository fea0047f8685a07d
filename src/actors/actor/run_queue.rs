//! The tasks that an actor has taken from its mailbox, and which of them is next.
//!
//! Each priority has a lane of ready tasks, the oldest first. A task that cannot run yet waits outside the lanes, which
//! is what keeps an actor from ever blocking on another. Every task is also in two lists, of all tasks and of its
//! owner's, so that a barrier, a cancellation or a chain costs only as much as the tasks that it concerns.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use super::time_slices::{Fifo, RoundRobin};
use super::turns::Turns;
use crate::Result;
use crate::actors::mailbox::{LANES, Load, SeqNo};
use crate::actors::message::{Message, Task};
use crate::actors::priority::Priority;
use crate::actors::unreported::OwnerId;

/// After a burst of more tasks than this, an empty queue gives its memory back, once no other has come for a while.
const KEPT_ENTRIES: usize = 1 << 13;

/// Names one task, even after its entry has been reused. Older tasks compare less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TaskId {
    pub seq: SeqNo,
    index: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum State {
    /// Its window is open, and it may not run until that closes; see `look_ahead.rs`.
    Held,
    /// It is in a lane. Its inputs may yet turn out to be missing.
    Ready,
    /// It waits for another task, or for something outside the actor.
    Waiting,
    /// It has been chosen. An operation stays so while more urgent work interrupts it.
    Running,
    #[default]
    Finished,
}

/// Consecutive tasks of one owner that may form a chain.
#[derive(Clone, Copy)]
pub(super) struct Window {
    /// The first one's number, which names the window.
    pub first: SeqNo,
    /// How many there are, up to and including the task that holds this.
    pub len: usize,
    pub elements: usize,
}

/// The two lists that every task is in.
#[derive(Clone, Copy)]
pub(super) enum List {
    All,
    Owner,
}

/// Which of an owner's tasks a cancellation is for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Sweep {
    CannotFailOnValues,
    All,
}

#[derive(Clone, Copy, Default)]
struct Links {
    previous: Option<u32>,
    next: Option<u32>,
}

#[derive(Default)]
pub(super) struct Entry {
    /// `None` once the actor has taken it out to run it.
    task: Option<Task>,
    seq: SeqNo,
    owner: OwnerId,
    priority: Priority,
    bytes: usize,
    state: State,
    urgency: Priority,
    is_cancelled: bool,
    /// The furthest-reaching cancellation that has looked at it, and so at all of its owner's earlier tasks.
    swept: Option<Sweep>,
    /// It is an operation that can fail on its values.
    checks_values: bool,
    links: [Links; 2],
    waiters: Vec<TaskId>,
    pub window: Option<Window>,
    /// Something outside its window could read its result when the window closed.
    pub keeps_result: bool,
    /// What came of the injected faults, once it has met them.
    pub fault: Option<Result<()>>,
}

impl Entry {
    #[inline]
    pub(super) fn task(&self) -> &Task {
        self.task.as_ref().expect("it has not been taken")
    }

    #[inline]
    pub(super) fn task_mut(&mut self) -> &mut Task {
        self.task.as_mut().expect("it has not been taken")
    }

    #[inline]
    pub(super) fn take(&mut self) -> Task {
        self.task.take().expect("it has not been taken")
    }

    pub(super) fn owner(&self) -> OwnerId {
        self.owner
    }

    pub(super) fn priority(&self) -> Priority {
        self.priority
    }

    pub(super) fn state(&self) -> State {
        self.state
    }

    /// The highest priority of anything that is known to wait for it, itself included.
    pub(super) fn urgency(&self) -> Priority {
        self.urgency
    }

    /// Its job no longer wants it, so it runs only if something else does.
    pub(super) fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }
}

/// A task that stops being ready is not looked for here. It is skipped when its turn comes.
#[derive(Default)]
struct Lane {
    in_order: Fifo<TaskId>,
    /// The tasks that became ready while jobs take turns.
    round_robin: RoundRobin<TaskId>,
    ready: usize,
}

impl Lane {
    #[inline(always)]
    fn queue_of(&mut self, owner: OwnerId, takes_turns: bool) -> &mut Fifo<TaskId> {
        if takes_turns { self.round_robin.queue_of(owner) } else { &mut self.in_order }
    }

    #[inline]
    fn pop(&mut self) -> Option<TaskId> {
        self.in_order.pop().or_else(|| self.round_robin.pop())
    }
}

/// The newest task of each owner that has any. One owner usually sends many in a row, so its entry is kept at hand.
#[derive(Default)]
struct OwnerTails {
    owner: OwnerId,
    tail: Option<u32>,
    others: BTreeMap<OwnerId, u32>,
}

impl OwnerTails {
    #[inline]
    fn of(&mut self, owner: OwnerId) -> &mut Option<u32> {
        if owner != self.owner {
            self.others.extend(self.tail.map(|tail| (self.owner, tail)));
            self.owner = owner;
            self.tail = self.others.remove(&owner);
        }
        &mut self.tail
    }
}

#[derive(Default)]
pub(super) struct RunQueue {
    entries: Vec<Entry>,
    vacant: Vec<u32>,
    lanes: [Lane; LANES],
    turns: Turns,
    /// Whether the owners of one priority take turns.
    pub takes_turns: bool,
    newest: Option<u32>,
    owner_tails: OwnerTails,
    /// The tasks that a control may name by their numbers.
    named: BTreeMap<SeqNo, TaskId>,
    /// What counts against each priority's bounds. Held tasks do not: their sender must be able to send more.
    load: [Load; LANES],
    cancelled: usize,
    last_burst: Option<Instant>,
}

impl Index<TaskId> for RunQueue {
    type Output = Entry;

    #[inline]
    fn index(&self, id: TaskId) -> &Entry {
        &self.entries[id.index as usize]
    }
}

impl IndexMut<TaskId> for RunQueue {
    #[inline]
    fn index_mut(&mut self, id: TaskId) -> &mut Entry {
        &mut self.entries[id.index as usize]
    }
}

impl RunQueue {
    pub(super) fn load(&self) -> [Load; LANES] {
        self.load
    }

    /// How many tasks are ready or waiting.
    #[inline]
    pub(super) fn queued(&self) -> usize {
        self.load.iter().map(|load| load.messages).sum()
    }

    pub(super) fn has_cancelled(&self) -> bool {
        self.cancelled > 0
    }

    /// The task's entry, unless it has finished.
    #[inline]
    pub(super) fn get(&self, id: TaskId) -> Option<&Entry> {
        self.entries.get(id.index as usize).filter(|entry| entry.seq == id.seq && entry.state != State::Finished)
    }

    /// The question, or the task that waits for something outside, with this number.
    pub(super) fn named(&self, seq: SeqNo) -> Option<TaskId> {
        self.named.get(&seq).copied()
    }

    #[inline]
    fn id_at(&self, index: u32) -> TaskId {
        TaskId { seq: self.entries[index as usize].seq, index }
    }

    #[inline]
    pub(super) fn previous(&self, id: TaskId, list: List) -> Option<TaskId> {
        self[id].links[list as usize].previous.map(|index| self.id_at(index))
    }

    pub(super) fn following(&self, id: TaskId, list: List) -> Option<TaskId> {
        self[id].links[list as usize].next.map(|index| self.id_at(index))
    }

    #[inline]
    pub(super) fn newest_of(&mut self, owner: OwnerId) -> Option<TaskId> {
        (*self.owner_tails.of(owner)).map(|index| self.id_at(index))
    }

    pub(super) fn has_tasks_of(&self, owner: OwnerId) -> bool {
        let tails = &self.owner_tails;
        if owner == tails.owner { tails.tail.is_some() } else { tails.others.contains_key(&owner) }
    }

    /// Makes room for a batch at once. Entries are large, so growing by steps would copy a burst several times.
    pub(super) fn reserve(&mut self, tasks: usize) {
        self.entries.reserve(tasks.saturating_sub(self.vacant.len()));
        if self.entries.len() - self.vacant.len() + tasks > KEPT_ENTRIES {
            self.last_burst = Some(Instant::now());
        }
    }

    /// Adds a task, as `Ready` or `Held`.
    #[inline(always)]
    pub(super) fn push(&mut self, task: Task, state: State) -> TaskId {
        let index = self.vacant.pop().unwrap_or(self.entries.len() as u32);
        let id = TaskId { seq: task.seq, index };
        let owner = task.origin.caller.owner;
        let previous = [self.newest.replace(index), self.owner_tails.of(owner).replace(index)];
        for (list, previous) in previous.into_iter().enumerate() {
            if let Some(previous) = previous {
                self.entries[previous as usize].links[list].next = Some(index);
            }
        }
        if task.message.is_question() {
            self.named.insert(id.seq, id);
        }
        if state == State::Ready {
            self.lanes[task.priority as usize].queue_of(owner, self.takes_turns).push(id);
        }
        if index as usize == self.entries.len() {
            self.entries.push(Entry::default());
        }
        // An entry is large, so it is filled where it lies. `finish` has left the other fields empty.
        let entry = &mut self[id];
        entry.seq = task.seq;
        entry.owner = owner;
        entry.priority = task.priority;
        entry.urgency = task.priority;
        entry.bytes = task.message.bytes();
        entry.state = state;
        entry.is_cancelled = false;
        entry.swept = None;
        entry.checks_values = matches!(task.message, Message::Run(_, Some(_)));
        entry.links = previous.map(|previous| Links { previous, next: None });
        entry.window = None;
        entry.keeps_result = false;
        entry.task.get_or_insert(task);
        self.count(id, 1);
        id
    }

    /// Adds a task to the counts that its state belongs to, or takes it from them.
    #[inline(always)]
    fn count(&mut self, id: TaskId, sign: isize) {
        let Entry { state, urgency, priority, bytes, .. } = self.entries[id.index as usize];
        if !matches!(state, State::Ready | State::Waiting) {
            return;
        }
        let load = &mut self.load[priority as usize];
        load.messages = load.messages.wrapping_add_signed(sign);
        load.bytes = load.bytes.wrapping_add(bytes.wrapping_mul(sign as usize));
        if state == State::Ready {
            let lane = &mut self.lanes[urgency as usize];
            lane.ready = lane.ready.wrapping_add_signed(sign);
            if lane.ready == 0 {
                lane.in_order.clear();
                lane.round_robin.clear();
            }
        }
    }

    #[inline(always)]
    fn set_state(&mut self, id: TaskId, state: State) {
        self.count(id, -1);
        self[id].state = state;
        self.count(id, 1);
    }

    /// The highest priority that has a ready task.
    #[inline]
    pub(super) fn top(&self) -> Option<Priority> {
        self.lanes.iter().rposition(|lane| lane.ready > 0).map(|lane| Priority::LEVELS[lane])
    }

    /// Starts the oldest task of the top priority or, now and then, of a lower one.
    ///
    /// If an operation of some priority has been `interrupted`, only more urgent tasks can start, and `None` also means
    /// that it is that operation's turn.
    #[inline(always)]
    pub(super) fn start_next(&mut self, interrupted: Option<Priority>) -> Option<TaskId> {
        let top = self.top().filter(|&top| Some(top) > interrupted)? as usize;
        let interrupted = interrupted.map(|priority| priority as usize);
        let has_work = |lane: usize| self.lanes[lane].ready > 0 || Some(lane) == interrupted;
        let is_contended = self.turns.is_contended() || (0..top).any(has_work);
        let lane = match is_contended {
            true => self.turns.choose(std::array::from_fn(has_work), interrupted.unwrap_or(0), top),
            false => top,
        };
        if Some(lane) == interrupted {
            return None;
        }
        loop {
            let id = self.lanes[lane].pop().expect("a ready task is in its lane");
            if self.get(id).is_some_and(|entry| entry.state == State::Ready && entry.urgency as usize == lane) {
                self.start(id);
                return Some(id);
            }
        }
    }

    /// Starts a short task of another owner's, at the priority of an operation that it is to interrupt.
    pub(super) fn start_short(&mut self, running: TaskId, is_short: impl Fn(&Task) -> bool) -> Option<TaskId> {
        let Entry { urgency, owner, .. } = self[running];
        let mut round_robin = std::mem::take(&mut self.lanes[urgency as usize].round_robin);
        let is_ready = |id| self.get(id).is_some_and(|entry| entry.state == State::Ready && entry.urgency == urgency);
        let found = round_robin.pop_short(owner, is_ready, |id| is_short(self[id].task()));
        self.lanes[urgency as usize].round_robin = round_robin;
        found.inspect(|&id| self.start(id))
    }

    /// Starts a task out of its turn.
    #[inline]
    pub(super) fn start(&mut self, id: TaskId) {
        self.set_state(id, State::Running);
    }

    /// Sets a task aside until `awaited` has finished or, without one, until it is woken by its number.
    pub(super) fn wait(&mut self, id: TaskId, awaited: Option<TaskId>) {
        match awaited {
            Some(awaited) => self[awaited].waiters.push(id),
            None => _ = self.named.insert(id.seq, id),
        }
        self.set_state(id, State::Waiting);
    }

    /// Puts a task that is held or waits into its lane.
    pub(super) fn wake(&mut self, id: TaskId) {
        if self.get(id).is_some_and(|entry| matches!(entry.state, State::Held | State::Waiting)) {
            self.set_state(id, State::Ready);
            let Entry { urgency, owner, .. } = self[id];
            self.lanes[urgency as usize].queue_of(owner, self.takes_turns).insert(id);
        }
    }

    /// Wakes every task that may be waiting for something outside.
    pub(super) fn wake_named(&mut self) {
        self.named.clone().into_values().for_each(|id| self.wake(id));
    }

    /// Makes a task at least this urgent. If it waits, it is woken, so that it passes the urgency on.
    pub(super) fn inherit_priority(&mut self, id: TaskId, urgency: Priority) {
        match self.get(id).filter(|entry| entry.urgency < urgency).map(Entry::state) {
            Some(State::Ready | State::Waiting) => {
                self.set_state(id, State::Waiting);
                self[id].urgency = urgency;
                self.wake(id);
            }
            Some(_) => self[id].urgency = urgency,
            None => {}
        }
    }

    /// Marks the owner's tasks as cancelled, and returns those that no such call has before, the newest last. If the
    /// owner `wants_errors`, the operations that can fail on their values are left out.
    pub(super) fn cancel(&mut self, owner: OwnerId, wants_errors: bool) -> Vec<TaskId> {
        let sweep = Some(if wants_errors { Sweep::CannotFailOnValues } else { Sweep::All });
        let own = std::iter::successors(self.newest_of(owner), |&id| self.previous(id, List::Owner));
        let mut cancelled: Vec<TaskId> = own.take_while(|&id| self[id].swept < sweep).collect();
        cancelled.iter().for_each(|&id| self[id].swept = sweep);
        cancelled.retain(|&id| !(wants_errors && self[id].checks_values));
        cancelled.reverse();
        for &id in &cancelled {
            self.cancelled += usize::from(!std::mem::replace(&mut self[id].is_cancelled, true));
        }
        cancelled
    }

    /// Removes a task that has run, or never will, and wakes those that wait for it. It must have been taken.
    #[inline]
    pub(super) fn finish(&mut self, id: TaskId) {
        self.set_state(id, State::Finished);
        let entry = &mut self[id];
        let Entry { links, owner, is_cancelled, .. } = *entry;
        entry.fault = None;
        self.cancelled -= usize::from(is_cancelled);
        for (list, Links { previous, next }) in links.into_iter().enumerate() {
            if let Some(previous) = previous {
                self.entries[previous as usize].links[list].next = next;
            }
            match next {
                Some(next) => self.entries[next as usize].links[list].previous = previous,
                None if list == List::All as usize => self.newest = previous,
                None => *self.owner_tails.of(owner) = previous,
            }
        }
        if !self.named.is_empty() {
            self.named.remove(&id.seq);
        }
        self.vacant.push(id.index);
        while let Some(waiter) = self[id].waiters.pop() {
            self.wake(waiter);
        }
    }

    /// Gives back the memory that a burst has left, if no task remains and the burst is at least this old.
    pub(super) fn shrink(&mut self, age: Duration) {
        if self.newest.is_none() && self.last_burst.is_some_and(|burst| burst.elapsed() >= age) {
            *self = Self::default();
        }
    }

    /// Every task that has not been taken, in no order.
    pub(super) fn into_tasks(self) -> impl Iterator<Item = Task> {
        self.entries.into_iter().filter_map(|entry| entry.task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actors::message::{BarrierScope, Origin};
    use crate::actors::reply;
    use crate::actors::unreported::Caller;
    use crate::error::Site;

    fn push(queue: &mut RunQueue, seq: SeqNo, owner: OwnerId, priority: Priority) -> TaskId {
        let origin =
            Origin { site: Site::here("test"), caller: Caller { owner, call: seq }, queued_at: 0, trace: None };
        let message = Message::Barrier(BarrierScope::Ready, reply::channel().0);
        queue.push(Task { message, origin, seq, priority }, State::Ready)
    }

    fn finish(queue: &mut RunQueue, id: TaskId) {
        queue[id].take();
        queue.finish(id);
    }

    fn drain(queue: &mut RunQueue) -> Vec<SeqNo> {
        std::iter::from_fn(|| queue.start_next(None).inspect(|&id| finish(queue, id))).map(|id| id.seq).collect()
    }

    #[test]
    fn a_waiting_task_lends_its_priority_and_follows_the_one_that_it_waits_for() {
        let mut queue = RunQueue::default();
        let priorities = [Priority::Low, Priority::Low, Priority::Normal, Priority::High, Priority::High];
        let ids: Vec<TaskId> = (0..).zip(priorities).map(|(seq, p)| push(&mut queue, seq, OwnerId::NONE, p)).collect();
        assert_eq!(queue.start_next(None), Some(ids[3]));
        queue.inherit_priority(ids[1], Priority::High);
        queue.wait(ids[3], Some(ids[1]));
        assert_eq!(drain(&mut queue), [1, 3, 4, 2, 0]);
        assert_eq!((queue.queued(), queue.load()), (0, Default::default()));
    }

    #[test]
    fn only_a_more_urgent_task_interrupts_an_operation() {
        let mut queue = RunQueue::default();
        let ids = [0, 1].map(|lane| push(&mut queue, lane, OwnerId::NONE, Priority::LEVELS[lane as usize]));
        assert_eq!(queue.start_next(Some(Priority::Normal)), None);
        assert_eq!(queue.start_next(Some(Priority::Low)), Some(ids[1]));
        assert_eq!(queue.start_next(Some(Priority::Low)), None);
    }

    #[test]
    fn the_memory_of_a_burst_is_kept_for_a_while() {
        let mut queue = RunQueue::default();
        queue.reserve(2 * KEPT_ENTRIES);
        queue.shrink(Duration::from_secs(3600));
        assert!(queue.entries.capacity() > KEPT_ENTRIES);
        queue.shrink(Duration::ZERO);
        assert_eq!(queue.entries.capacity(), 0);
    }

    #[test]
    fn cancelling_again_costs_only_the_tasks_that_have_come_since() {
        let mut queue = RunQueue::default();
        let owner = OwnerId::open(true, None);
        for seq in 0..100 {
            let id = push(&mut queue, seq, owner, Priority::Low);
            assert_eq!(queue.cancel(owner, true), [id]);
        }
        assert_eq!([queue.cancel(owner, false).len(), queue.cancel(owner, false).len()], [100, 0]);
    }

    #[test]
    fn an_owners_list_has_its_own_tasks_that_remain() {
        let mut queue = RunQueue::default();
        let owners = [true, true].map(|is_job| OwnerId::open(is_job, None));
        let ids: Vec<TaskId> =
            (0..1000).map(|seq| push(&mut queue, seq, owners[usize::from(seq % 300 == 7)], Priority::Low)).collect();
        finish(&mut queue, ids[307]);
        assert_eq!(queue.cancel(owners[1], false), [ids[7], ids[607], ids[907]]);
        assert_eq!(drain(&mut queue).len(), 999);
        assert!(!queue.has_cancelled() && queue.newest_of(owners[1]).is_none());
    }
}
