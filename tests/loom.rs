//! Loom explores the interleavings of the real mailbox and reply, compiled against a model of their primitives.
//! A lost wake-up shows as a deadlock.

#[allow(dead_code, reason = "the models use only part of it")]
#[path = "../src/actors/mailbox.rs"]
mod mailbox;
#[allow(dead_code, reason = "the models use only part of it")]
#[path = "../src/actors/reply.rs"]
mod reply;

mod primitives {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8, Ordering};
    pub(crate) use loom::sync::{Arc, Condvar, MutexGuard};

    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    pub(crate) fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }

    /// No model runs for long enough to reach the limit.
    pub(crate) fn wait_for<'a, T>(
        condvar: &Condvar,
        guard: MutexGuard<'a, T>,
        _: std::time::Duration,
    ) -> MutexGuard<'a, T> {
        wait(condvar, guard)
    }

    pub(crate) fn ignore_panic(foreign: impl FnOnce()) {
        foreign();
    }

    /// Spinning may give up at any time, so nothing may depend on it.
    pub(crate) fn spin(_: std::time::Duration, _: impl Fn() -> bool) {}
}

use std::task::{Wake, Waker};

use loom::future::block_on;
use loom::thread::spawn;
use mailbox::{Batch, LANES, Load};
use primitives::Arc;

type Mailbox<M> = Arc<mailbox::Mailbox<M, &'static str>>;

/// Beyond this many preemptions in one run, the search takes minutes.
fn model(run: impl Fn() + Send + Sync + 'static) {
    let mut search = loom::model::Builder::new();
    search.preemption_bound = Some(3);
    search.check(run);
}

fn mailbox<M>(messages: usize) -> Mailbox<M> {
    Arc::new(mailbox::Mailbox::new(Load { messages, bytes: 100 }))
}

/// Waits for room, as a client does.
fn post<M>(mailbox: &Mailbox<M>, lane: usize, bytes: usize, message: M) {
    loop {
        if let Some(guard) = mailbox.enter(lane, 1) {
            guard.post(lane, bytes, false, |_| message);
            return;
        }
        mailbox.room(lane, 1).map(block_on);
    }
}

/// The actor holds this many messages of the lowest lane.
fn take<M>(mailbox: &Mailbox<M>, held: usize) -> Batch<M, &'static str> {
    let (mut batch, mut loads) = (Batch::default(), [Load::default(); LANES]);
    loads[0].messages = held;
    mailbox.wait(|| mailbox.hold(loads));
    mailbox.take(&mut batch, &mut Vec::new(), loads);
    batch
}

#[test]
fn a_parked_actor_wakes_for_every_message_and_free() {
    model(|| {
        let mailbox = mailbox(8);
        let (first, second) = (mailbox.clone(), mailbox.clone());
        spawn(move || [1, 2].map(|lane| post(&first, lane, 0, lane)));
        spawn(move || second.free(7));
        let (mut messages, mut frees) = (Vec::new(), Vec::new());
        while messages.len() + frees.len() < 3 {
            let batch = take(&mailbox, 0);
            messages.extend(batch.messages);
            frees.extend(batch.frees.iter().map(|free| free.slot));
        }
        assert_eq!((messages, frees), (vec![1, 2], vec![7]));
    });
}

#[test]
fn senders_wait_for_room_and_all_get_it() {
    for (limit, bytes) in [(1, 0), (8, 100)] {
        model(move || {
            let mailbox = mailbox(limit);
            for sender in [mailbox.clone(), mailbox.clone()] {
                spawn(move || post(&sender, 0, bytes, ()));
            }
            assert_eq!([(); 2].map(|()| take(&mailbox, 0).messages.len()), [1, 1]);
        });
    }
}

#[test]
fn work_that_is_held_keeps_back_the_senders_of_its_own_lane_alone() {
    model(|| {
        let mailbox = mailbox(1);
        post(&mailbox, 0, 0, "first");
        take(&mailbox, 1);
        let (low, high) = (mailbox.clone(), mailbox.clone());
        spawn(move || post(&low, 0, 0, "bulk"));
        spawn(move || post(&high, 2, 0, "urgent"));
        assert_eq!(take(&mailbox, 1).messages, ["urgent"]);
        assert_eq!(take(&mailbox, 0).messages, ["bulk"]);
    });
}

#[test]
fn closing_wakes_the_actor_and_a_sender_that_waits_and_loses_no_message() {
    model(|| {
        let mailbox = mailbox(1);
        let (sender, closer) = (mailbox.clone(), mailbox.clone());
        let sent = spawn(move || {
            let accepted = sender.enter(0, 1).map(|guard| guard.post(0, 0, false, |_| ())).is_some();
            sender.room(0, 1).map(block_on);
            usize::from(accepted)
        });
        let closed = spawn(move || closer.close());
        mailbox.wait(|| ());
        closed.join().unwrap();
        assert_eq!(mailbox.remains().len(), sent.join().unwrap());
    });
}

#[test]
fn a_reply_or_its_absence_reaches_a_task() {
    for answer in [Some(5), None] {
        model(move || {
            let (sender, receiver) = reply::channel();
            spawn(move || answer.map(|value| sender.send(value)));
            assert_eq!(block_on(receiver), answer);
        });
    }
}

#[test]
fn a_transfer_is_either_there_or_wakes_its_actor() {
    struct Arrival(Mailbox<()>);

    impl Wake for Arrival {
        fn wake(self: std::sync::Arc<Self>) {
            self.0.notify("arrived");
        }
    }

    model(|| {
        let (mailbox, (sender, receiver)) = (mailbox(1), reply::channel());
        spawn(move || sender.send(5));
        if !receiver.is_ready(&Waker::from(std::sync::Arc::new(Arrival(mailbox.clone())))) {
            assert!(matches!(take(&mailbox, 0).controls[..], [(_, "arrived")]));
        }
        assert_eq!(receiver.take(), Some(5));
    });
}
