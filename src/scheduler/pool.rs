//! Who is in the pool, and which device gets the next job.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_lock::{OnceCell, Semaphore, SemaphoreGuard};
use event_listener::Event;
use futures_lite::future::or;
use futures_timer::Delay;
use parking_lot::Mutex;

use super::{Replica, ReplicaStatus, SchedulerOptions, WhenFull};
use crate::actors::FOREVER;
use crate::error::{ensure, error};
use crate::{Client, Device, Job, JobHandle, Priority, Result};

const SHUTTING_DOWN: &str = "the scheduler is shutting down";

/// A job goes to the device that it prefers, unless that has over this many more jobs than another.
const AFFINITY: usize = 4;

/// Which device a job should go to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Placement {
    LeastLoaded,
    Near(Device),
    /// The one with the fewest sessions, and then the least loaded.
    NewSession,
}

struct Member<S> {
    /// Its replica, or why it has none.
    replica: Result<(Client, Arc<S>), String>,
    /// The jobs that it has, of each priority.
    jobs: [usize; Priority::LEVELS.len()],
    sessions: usize,
    builds: u64,
    /// When it was last chosen, so that equals take turns.
    chosen: u64,
}

impl<S> Member<S> {
    fn working(&self) -> Result<&(Client, Arc<S>), &str> {
        let replica = self.replica.as_ref().map_err(String::as_str)?;
        replica.0.loss().map_or(Ok(replica), |cause| Err(cause.message()))
    }
}

struct Roll<S> {
    members: Vec<Member<S>>,
    /// Every job that has been let in, even if it still waits for a seat.
    jobs: HashMap<u64, JobHandle>,
    /// Counts entries and placements.
    clock: u64,
    closed: bool,
}

pub(super) struct Pool<S> {
    pub options: SchedulerOptions,
    roll: Mutex<Roll<S>>,
    seats: [Semaphore; Priority::LEVELS.len()],
    /// A replica has come or gone, or the last job has left.
    changed: Event,
    stopped: OnceCell<()>,
}

/// A job's line in the roll.
pub(super) struct Entry<'a, S>(&'a Pool<S>, u64);

/// A job's share of a device's load.
pub(super) struct Lease<'a, S> {
    pool: &'a Pool<S>,
    index: usize,
    priority: Priority,
    /// It also counts as a session, which is about to be opened.
    has_session: bool,
}

impl<S> Lease<'_, S> {
    /// Leaves the session counted until [`Pool::close_session`].
    pub(super) fn keep_session(&mut self) {
        self.has_session = false;
    }
}

fn current_job() -> JobHandle {
    Job::current().expect("the pool is entered only by jobs")
}

impl<S> Pool<S> {
    pub(super) fn new(options: SchedulerOptions) -> Self {
        let member = |_| Member {
            replica: Err("it is being built".into()),
            jobs: Default::default(),
            sessions: 0,
            builds: 0,
            chosen: 0,
        };
        let roll = Roll {
            members: options.devices.iter().map(member).collect(),
            jobs: HashMap::new(),
            clock: 0,
            closed: false,
        };
        let seats = Priority::LEVELS.map(|_| Semaphore::new(options.capacity));
        Self { options, roll: roll.into(), seats, changed: Event::new(), stopped: OnceCell::new() }
    }

    /// Lets the current job in, and gives it one of the seats of its priority.
    pub(super) async fn admit(&self) -> Result<(Entry<'_, S>, SemaphoreGuard<'_>)> {
        let job = current_job();
        job.begin_wait();
        let (priority, capacity, entry) = (job.priority(), self.options.capacity, self.enter(job)?);
        let seats = &self.seats[priority as usize];
        let seat = match self.options.when_full {
            WhenFull::Wait => seats.acquire().await,
            WhenFull::Refuse => seats.try_acquire().ok_or_else(|| {
                error!(Overloaded, "the scheduler is overloaded: it has {capacity} jobs of {priority} priority already")
            })?,
        };
        Ok((entry, seat))
    }

    fn enter(&self, job: JobHandle) -> Result<Entry<'_, S>> {
        let Roll { jobs, clock, closed, .. } = &mut *self.roll.lock();
        ensure!(!*closed, Cancelled, "{SHUTTING_DOWN}");
        *clock += 1;
        jobs.insert(*clock, job);
        Ok(Entry(self, *clock))
    }

    /// Gives the current job a device that has room for it.
    pub(super) async fn place(&self, placement: Placement) -> Result<(Replica<S>, Lease<'_, S>)> {
        let job = current_job();
        job.begin_wait();
        loop {
            let change = self.changed.listen();
            ensure!(!self.is_stopped(), Cancelled, "{SHUTTING_DOWN}");
            match self.choose(job.priority(), placement) {
                Ok((replica, lease)) => {
                    replica.client.room(job.priority()).await;
                    if replica.client.loss().is_none() {
                        job.end_wait();
                        return Ok((replica, lease));
                    }
                }
                Err(refusal) if self.options.when_full == WhenFull::Refuse => return Err(refusal),
                Err(_) => change.await,
            }
        }
    }

    /// Counts the current job on this replica's device, and waits for room there.
    pub(super) async fn place_on(&self, replica: &Replica<S>) -> Lease<'_, S> {
        let priority = current_job().priority();
        self.roll.lock().members[replica.index].jobs[priority as usize] += 1;
        let lease = Lease { pool: self, index: replica.index, priority, has_session: false };
        replica.client.room(priority).await;
        current_job().end_wait();
        lease
    }

    pub(super) fn close_session(&self, replica: &Replica<S>) {
        self.roll.lock().members[replica.index].sessions -= 1;
    }

    /// The least loaded device has the fewest jobs that this one would wait for, and then the shortest queue.
    fn choose(&self, priority: Priority, placement: Placement) -> Result<(Replica<S>, Lease<'_, S>)> {
        let has_session = placement == Placement::NewSession;
        let Roll { members, clock, .. } = &mut *self.roll.lock();
        let load = |(index, member): (usize, &Member<S>)| {
            let ((client, state), ahead) =
                (member.working().ok()?, member.jobs[priority as usize..].iter().sum::<usize>());
            let sessions = if has_session { member.sessions } else { 0 };
            let handicap = if placement == Placement::Near(client.device()) { 0 } else { AFFINITY };
            Some((
                (sessions, ahead + handicap, handicap, client.backlog(), member.chosen),
                index,
                client.clone(),
                state.clone(),
            ))
        };
        let Some((_, index, client, state)) = members.iter().enumerate().filter_map(load).min_by_key(|found| found.0)
        else {
            let problems = members
                .iter()
                .zip(&self.options.devices)
                .filter_map(|(member, device)| Some(format!("{device}: {}", member.working().err()?)));
            return Err(error!(
                DeviceLost,
                "no device of the scheduler works ({})",
                problems.collect::<Vec<_>>().join("; ")
            ));
        };
        *clock += 1;
        members[index].chosen = *clock;
        members[index].jobs[priority as usize] += 1;
        members[index].sessions += usize::from(has_session);
        Ok((
            Replica { state, device: client.device(), client, index },
            Lease { pool: self, index, priority, has_session },
        ))
    }

    /// Gives a device its replica, or takes it away.
    pub(super) fn install(&self, index: usize, replica: Result<(Client, Arc<S>), String>) {
        let mut roll = self.roll.lock();
        roll.members[index].builds += u64::from(replica.is_ok());
        let _old = std::mem::replace(&mut roll.members[index].replica, replica);
        drop(roll);
        self.changed.notify(usize::MAX);
    }

    pub(super) fn status(&self) -> Vec<ReplicaStatus> {
        let status = |(member, &device): (&Member<S>, _)| ReplicaStatus {
            device,
            problem: member.working().err().map(Into::into),
            jobs: member.jobs.iter().sum(),
            sessions: member.sessions,
            rebuilds: member.builds.saturating_sub(1),
        };
        self.roll.lock().members.iter().zip(&self.options.devices).map(status).collect()
    }

    pub(super) async fn drain(&self, within: Duration) -> Result<()> {
        self.roll.lock().closed = true;
        let emptied = async {
            loop {
                let change = self.changed.listen();
                if self.roll.lock().jobs.is_empty() {
                    break;
                }
                change.await;
            }
        };
        or(emptied, Delay::new(within.min(FOREVER))).await;
        let late: Vec<JobHandle> = self.roll.lock().jobs.values().cloned().collect();
        late.iter().for_each(|job| job.stop(SHUTTING_DOWN));
        self.stop();
        ensure!(late.is_empty(), Timeout, "{} jobs had not finished after {within:?}, and were cancelled", late.len());
        Ok(())
    }

    /// Drops the replicas, and ends the supervisors.
    pub(super) fn stop(&self) {
        let _ = self.stopped.set_blocking(());
        (0..self.options.devices.len()).for_each(|index| self.install(index, Err(SHUTTING_DOWN.into())));
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped.is_initialized()
    }

    pub(super) async fn until_stopped(&self) {
        self.stopped.wait().await;
    }
}

impl<S> Drop for Entry<'_, S> {
    fn drop(&mut self) {
        let mut roll = self.0.roll.lock();
        let (_job, drained) = (roll.jobs.remove(&self.1), roll.closed && roll.jobs.is_empty());
        drop(roll);
        if drained {
            self.0.changed.notify(usize::MAX);
        }
    }
}

impl<S> Drop for Lease<'_, S> {
    fn drop(&mut self) {
        let member = &mut self.pool.roll.lock().members[self.index];
        member.jobs[self.priority as usize] -= 1;
        member.sessions -= usize::from(self.has_session);
    }
}
