//! The order of the ready tasks within one priority: the oldest first, or by turns among their owners.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};
use std::time::{Duration, Instant};

use crate::actors::unreported::OwnerId;

/// How long an owner keeps the device while others of its priority wait.
pub(super) const TIME_SLICE: Duration = Duration::from_millis(2);

/// Tasks, the oldest first.
#[derive(Default)]
pub(super) struct Fifo<T> {
    /// Tasks that were ready when they came, and so are in order.
    arrivals: VecDeque<T>,
    woken: BinaryHeap<Reverse<T>>,
}

impl<T: Copy + Ord> Fifo<T> {
    /// Adds a task that is newer than all the others.
    #[inline]
    pub(super) fn push(&mut self, task: T) {
        self.arrivals.push_back(task);
    }

    /// Adds a task of any age.
    pub(super) fn insert(&mut self, task: T) {
        self.woken.push(Reverse(task));
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<T> {
        match self.woken.peek() {
            Some(Reverse(woken)) if self.arrivals.front().is_none_or(|arrival| woken < arrival) => {
                self.woken.pop().map(|Reverse(task)| task)
            }
            _ => self.arrivals.pop_front(),
        }
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.arrivals.clear();
        self.woken.clear();
    }
}

/// Each owner's tasks, and whose turn it is.
#[derive(Default)]
pub(super) struct RoundRobin<T> {
    queues: BTreeMap<OwnerId, Fifo<T>>,
    /// The owners of the queues. The first has the turn.
    order: VecDeque<OwnerId>,
    turn_began: Option<Instant>,
}

impl<T: Copy + Ord + Default> RoundRobin<T> {
    pub(super) fn queue_of(&mut self, owner: OwnerId) -> &mut Fifo<T> {
        self.queues.entry(owner).or_insert_with(|| {
            self.order.push_back(owner);
            Fifo::default()
        })
    }

    /// The oldest task of the owner whose turn it is. A turn ends after a time slice, or when its owner has no task.
    pub(super) fn pop(&mut self) -> Option<T> {
        if self.order.len() > 1 && self.turn_began.is_none_or(|began| began.elapsed() >= TIME_SLICE) {
            self.order.rotate_left(1);
            self.turn_began = Some(Instant::now());
        }
        loop {
            let owner = *self.order.front()?;
            if let Some(task) = self.queue_of(owner).pop() {
                return Some(task);
            }
            self.queues.remove(&owner);
            self.order.pop_front();
            self.turn_began = Some(Instant::now());
        }
    }

    /// The oldest task that `is_ready` of some other owner than this one, if that task `is_short`. No turn ends.
    pub(super) fn pop_short(
        &mut self,
        except: OwnerId,
        is_ready: impl Fn(T) -> bool,
        is_short: impl Fn(T) -> bool,
    ) -> Option<T> {
        for (_, queue) in self.queues.iter_mut().filter(|(owner, _)| **owner != except) {
            match std::iter::from_fn(|| queue.pop()).find(|&task| is_ready(task)) {
                Some(task) if is_short(task) => return Some(task),
                Some(task) => queue.insert(task),
                None => {}
            }
        }
        None
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        if !self.order.is_empty() {
            self.queues.clear();
            self.order.clear();
        }
    }
}
