//! What an actor holds, and the few things that every kind of task does with it.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::executor::Executor;
use super::inbox::Inbox;
use super::meter::Meter;
use super::run_queue::TaskId;
use super::tracer::Tracer;
use crate::actors::exit;
use crate::actors::gauges::{Current, Readings};
use crate::actors::handle::ActorHandle;
use crate::actors::primitives::catch_engine_panic;
use crate::devices::{Engine, faults};
use crate::{Error, ErrorKind, Result};

pub(super) struct Actor<'e, E: Engine> {
    pub handle: &'static ActorHandle,
    /// It has the run queue.
    pub inbox: Inbox,
    pub executor: Executor<'e, E>,
    pub tracer: Tracer,
    pub meter: Meter,
    /// What the gauges show it to be busy with.
    pub current: Option<Current>,
    /// Whether other jobs' short tasks are running inside a long operation. No further job can interrupt those.
    pub is_in_short_turn: bool,
    /// Runs any task. An operation calls it for the urgent ones that interrupt it.
    pub run_task: fn(&mut Self, TaskId),
}

impl<E: Engine> Actor<'_, E> {
    /// The engine's panics are caught further in. This catches our own.
    pub(super) fn lose_on_panic(&mut self, work: impl FnOnce(&mut Self)) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| work(self))) {
            self.handle.lose(Error::from_panic(ErrorKind::DeviceLost, "the device is lost: its actor", &*panic));
        }
    }

    pub(super) fn collect_mail(&mut self) {
        self.tracer.last_end = None;
        self.inbox.collect(&mut self.executor);
    }

    /// Lets the injected faults strike a task, unless it has met them already.
    #[inline(always)]
    pub(super) fn meet_faults(&mut self, id: TaskId, operation: &str) -> Result<()> {
        if !faults::any() && self.inbox.queue[id].fault.is_none() {
            return Ok(());
        }
        let strike = || catch_engine_panic(|| faults::at_operation(self.handle.device(), operation));
        self.inbox.queue[id].fault.get_or_insert_with(strike).clone()
    }

    /// If the error is this device's refusal to pass its budget, frees what can be freed. Nothing has been changed
    /// by then, so the work can be tried again.
    #[cold]
    pub(super) fn make_room(&mut self, error: Error) -> Result<()> {
        if error.shortage().is_none() || error.operation().is_some() {
            return Err(error);
        }
        self.collect_mail();
        self.executor.engine.trim(0);
        Ok(())
    }

    /// Shows where the actor stands, and the task that it is about to spend time on.
    #[inline(always)]
    pub(super) fn publish(&mut self, current: Option<Current>) {
        let slots = &self.executor.slots;
        let gauges = &self.handle.gauges;
        gauges.publish(Readings {
            live_bytes: slots.live_bytes,
            peak_bytes: slots.peak_bytes,
            ..self.inbox.readings()
        });
        if self.current.is_some() || current.is_some() {
            self.current = current;
            gauges.set_current(current);
        }
    }

    /// Stops for good if the process is exiting, and would pull the engine's libraries from under it.
    #[inline(always)]
    pub(super) fn stop_if_exiting(&mut self) {
        if E::CAPABILITIES.needs_exit_hook && exit::has_begun() {
            let life = &self.handle.life;
            self.executor.fence(|_| life.note_stopped());
            loop {
                std::thread::park();
            }
        }
    }
}
