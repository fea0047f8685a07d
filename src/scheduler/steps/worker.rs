//! The thread that takes the steps of one device's requests.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use event_listener::Listener;

use super::{ActiveRequest, Shared, Stepper};
use crate::error::{catch_panic, error};
use crate::scheduler::Replica;
use crate::{Error, Job, Priority, Result};

/// Less urgent requests join one step in this many.
const SHARED_STEP: usize = 10;
/// How often a thread with nothing to do tells its stepper so.
const TICK: Duration = Duration::from_secs(1);

pub(super) type Build<S, T> = Arc<dyn Fn(Replica<S>) -> Result<T> + Send + Sync>;
type Active<T> = ActiveRequest<<T as Stepper>::Request, <T as Stepper>::Item>;

pub(super) struct Worker<S, T: Stepper> {
    shared: Arc<Shared<S, T::Request, T::Item>>,
    /// The device's number in the pool.
    index: usize,
    build: Build<S, T>,
    /// The replica that the requests were placed on.
    replica: Option<Replica<S>>,
    stepper: Option<T>,
    requests: Vec<Active<T>>,
    arrivals: u64,
    steps: usize,
}

impl<S, T: Stepper> Worker<S, T> {
    pub(super) fn new(shared: Arc<Shared<S, T::Request, T::Item>>, index: usize, build: Build<S, T>) -> Self {
        Self { shared, index, build, replica: None, stepper: None, requests: Vec::new(), arrivals: 0, steps: 0 }
    }

    pub(super) fn run(mut self) {
        let mut last_step = Instant::now();
        let mut next_tick = last_step + TICK;
        loop {
            let change = self.shared.changed.listen();
            if self.shared.is_closed.load(SeqCst) {
                break;
            }
            self.update_members();
            let size = self.choose_batch();
            if size > 0 {
                drop(change);
                self.step(size);
                last_step = Instant::now();
                next_tick = last_step + TICK;
            } else if next_tick <= Instant::now() {
                self.idle(last_step.elapsed());
                next_tick = Instant::now() + TICK;
            } else {
                change.wait_deadline(next_tick);
            }
        }
    }

    /// Lets the requests go that have ended or whose device is lost, and takes the new ones in.
    fn update_members(&mut self) {
        let arrivals = std::mem::take(&mut *self.shared.arrivals[self.index].lock());
        let has_ended = |request: &mut Active<T>| request.outcome.is_some() || request.job.check().is_err();
        self.requests.extract_if(.., has_ended).for_each(|request| guarded(|| request.end()));
        if let Some(loss) = self.replica.as_ref().and_then(|replica| replica.client.loss()) {
            self.requests.drain(..).for_each(|request| guarded(|| Self::evacuate(request, loss)));
            self.retire();
        }
        for (mut request, replica) in arrivals {
            match replica.client.loss() {
                Some(loss) => guarded(|| Self::evacuate(request, loss)),
                None if request.job.check().is_err() => guarded(|| request.end()),
                None => {
                    self.arrivals += 1;
                    request.number = self.arrivals;
                    self.requests.push(request);
                    self.replica.get_or_insert(replica);
                }
            }
        }
        if self.requests.is_empty() && self.shared.pool.is_stopped() {
            self.retire();
        }
    }

    fn evacuate(mut request: Active<T>, loss: &Error) {
        let loss = error!(DeviceLost, "the request's state was lost with its device ({})", loss.message());
        if !request.has_begun || T::prepare_to_move(&mut request) {
            return request.move_away(loss);
        }
        request.fail(loss);
        request.end();
    }

    fn retire(&mut self) {
        guarded(|| self.stepper = None);
        self.replica = None;
    }

    /// Puts the requests of the next step first, the most urgent at the front, and returns their number.
    fn choose_batch(&mut self) -> usize {
        self.requests.iter_mut().for_each(|request| request.is_paused = request.outbox.is_full());
        let is_ready = |priority: &Priority| {
            self.requests.iter().any(|request| !request.is_paused && request.priority() == *priority)
        };
        let mut priorities: Vec<Priority> = Priority::LEVELS.into_iter().filter(is_ready).collect();
        let Some(top) = priorities.pop() else { return 0 };
        // The less urgent priorities take the shared steps in turn.
        let is_shared = (self.steps + 1).is_multiple_of(SHARED_STEP) && !priorities.is_empty();
        let guest = is_shared.then(|| priorities[self.steps / SHARED_STEP % priorities.len()]);
        let sits_out =
            |request: &Active<T>| request.is_paused || ![Some(top), guest].contains(&Some(request.priority()));
        self.requests.sort_by_key(|request| (sits_out(request), Reverse(request.priority()), request.number));

        let size = self.shared.batching.size;
        let chosen = self.requests.partition_point(|request| !sits_out(request));
        let urgent = self.requests[..chosen].partition_point(|request| request.priority() == top);
        if (size..chosen).contains(&urgent) {
            self.requests.swap(size - 1, urgent);
        }
        chosen.min(size)
    }

    fn step(&mut self, size: usize) {
        self.steps += 1;
        let replica = self.replica.as_ref().expect("the requests brought it");
        let batch = &mut self.requests[..size];
        let span = tracing::info_span!("step", requests = size);
        for request in batch.iter() {
            span.follows_from(request.span());
        }
        let _entered = span.enter();
        let outcome = Job::new().name("step").priority(batch[0].priority()).run_blocking(|| {
            let step = Job::current().expect("this is a job");
            batch.iter().for_each(|request| step.answer(&request.job));
            catch_panic("a step", || {
                let stepper = match &mut self.stepper {
                    Some(stepper) => stepper,
                    none => none.insert((self.build)(replica.clone())?),
                };
                batch.iter_mut().for_each(|request| request.has_begun = true);
                stepper.step(batch)
            })
        });
        batch.iter_mut().for_each(|request| request.open_totals = None);
        if let Err(error) = outcome
            && replica.client.loss().is_none()
        {
            batch.iter_mut().for_each(|request| request.fail(error.clone()));
        }
    }

    fn idle(&mut self, since: Duration) {
        let Some(stepper) = &mut self.stepper else { return };
        let job = Job::new().name("idle");
        if let Err(error) = job.run_blocking(|| catch_panic("an idle stepper", || stepper.idle(since))) {
            tracing::warn!(%error, "a stepper failed while it was idle");
        }
    }
}

/// Runs a user's destructor or waker, whose panic must not end the thread.
fn guarded(work: impl FnOnce()) {
    let outcome = catch_panic("a request or a stepper", || {
        work();
        Ok(())
    });
    if let Err(error) = outcome {
        tracing::error!(%error, "a step batcher goes on");
    }
}
