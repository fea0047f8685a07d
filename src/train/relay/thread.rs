//! The relay's loop: post the requests that are ready, hear the coordinator, and do as it says.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Parker;

use super::Shared;
use super::coordinator::{Cause, Coordinator, Decision, Key, Limits, Post, Report, silence};
use super::link::{Link, Seat};
use super::request::{Request, Work};
use super::transfers::{Lent, Receivers, Replies, Transfers, fail};
use crate::devices::{FALLBACK, Payload};
use crate::error::{Site, error};
use crate::{Error, ErrorKind, Result};

/// How often the ranks tell each other that they are alive, and the relay looks for devices that have been given up.
const TICK: Duration = Duration::from_millis(100);
/// A longer time between two ticks means that the process was suspended.
const SUSPENSION: Duration = Duration::from_secs(1);
/// MPI wakes nobody, so it is polled while an answer is due: for this long without sleeping, since a sleep takes longer than a
/// small message.
const EAGER: Duration = Duration::from_micros(500);
/// After that, the sleeps grow to this.
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// The limits while no trainer has set any.
const NO_TRAINER: Limits = Limits { silence: Duration::from_secs(600), lateness: Duration::MAX };
/// The limit on silence once MPI has reported an error, which is then most likely a rank's death.
const AFTER_ERROR: Duration = Duration::from_secs(3);

/// A request that has had no decision.
struct Waiting {
    key: Key,
    request: Request,
    /// Its parts, once it has been posted.
    parts: Option<Result<Vec<Option<Payload>>>>,
}

struct State {
    shared: Arc<Shared>,
    rank: usize,
    /// By their ids, which count up.
    waiting: BTreeMap<u64, Waiting>,
    next_id: u64,
    /// Those that may have become ready.
    candidates: Vec<u64>,
    /// How many have been posted.
    posted: usize,
    offers: HashMap<u64, Result<Lent>>,
    transfers: Transfers,
    /// Only rank 0 has one.
    coordinator: Option<Coordinator>,
    /// What the coordinator has yet to be told.
    report: Report,
    /// The earliest request, as the coordinator knows it.
    reported_earliest: Option<u64>,
    /// When the coordinator was last heard.
    heard: Instant,
    /// How many operations this process's devices had run at the last tick.
    operations: u64,
    link_error: Option<String>,
    /// Why the ranks cannot go on together.
    stop: Option<Cause>,
    has_left: bool,
}

/// Returns the link if all ranks have left in good order.
pub(super) fn run(shared: Arc<Shared>, link: Option<Box<dyn Link>>, parker: &Parker) -> Option<Box<dyn Link>> {
    let mut state = State::new(shared, link);
    let waker = state.waker(None);
    let (mut last_tick, mut last_event) = (Instant::now(), Instant::now());
    loop {
        let now = Instant::now();
        let is_tick = now - last_tick >= TICK;
        if is_tick {
            state.tick(now, now - last_tick > SUSPENSION);
            last_tick = now;
        }
        state.post_what_is_ready();
        let has_moved = state.confer(is_tick, now, &waker) | state.poll(&waker);
        if state.has_left && state.transfers.is_idle() {
            break;
        } else if has_moved {
            last_event = now;
        } else if state.transfers.uses_link() {
            // MPI moves data only while it is polled.
            pause(parker, now - last_event, 64);
        } else if state.transfers.link.is_some() && state.posted > 0 {
            pause(parker, now - last_event, 8);
        } else if state.transfers.link.is_some() || !state.waiting.is_empty() || !state.transfers.is_idle() {
            parker.park_timeout(TICK);
        } else {
            parker.park();
        }
    }
    state.flush();
    state.transfers.link.take()
}

/// Pauses between two polls, for one part in `parts` of the time that has been `waited` so far.
fn pause(parker: &Parker, waited: Duration, parts: u32) {
    if waited < EAGER {
        std::thread::yield_now();
    } else {
        parker.park_timeout((waited / parts).min(LONGEST_SLEEP));
    }
}

impl State {
    fn new(shared: Arc<Shared>, link: Option<Box<dyn Link>>) -> Self {
        let Seat { rank, size, .. } = link.as_ref().map_or(Seat::ALONE, |link| link.seat());
        Self {
            shared,
            rank,
            waiting: BTreeMap::new(),
            next_id: 0,
            candidates: Vec::new(),
            posted: 0,
            offers: HashMap::new(),
            transfers: Transfers::new(link),
            coordinator: (rank == 0).then(|| Coordinator::new(size, Instant::now())),
            report: Report::default(),
            reported_earliest: None,
            heard: Instant::now(),
            operations: 0,
            link_error: None,
            stop: None,
            has_left: false,
        }
    }

    /// Wakes the thread, and has it look at a request.
    fn waker(&self, id: Option<u64>) -> Waker {
        struct Arrival(Arc<Shared>, Option<u64>);

        impl Wake for Arrival {
            fn wake(self: Arc<Self>) {
                self.0.woken.lock().extend(self.1);
                self.0.unparker.unpark();
            }
        }

        Arc::new(Arrival(self.shared.clone(), id)).into()
    }

    fn tick(&mut self, now: Instant, was_suspended: bool) {
        self.candidates.extend(self.waiting.keys());
        if self.transfers.link.is_none() {
            return;
        }
        let operations = crate::statuses().iter().map(|status| status.operations).sum();
        let has_computed = std::mem::replace(&mut self.operations, operations) != operations;
        self.report.has_worked = self.shared.has_worked.swap(false, Ordering::Relaxed) || has_computed;
        self.report.is_leaving = self.waiting.values().next_back().is_some_and(|last| last.key == Key::Leaving);
        if was_suspended {
            self.heard = now;
            self.transfers.busy_since = self.transfers.busy_since.map(|_| now);
            self.coordinator.iter_mut().for_each(|coordinator| coordinator.restart_clocks(now));
        }
        let mut limits =
            self.shared.limits.lock().iter().rev().find_map(Weak::upgrade).map_or(NO_TRAINER, |limits| *limits);
        limits.silence = limits.silence.max(SUSPENSION);
        if self.link_error.is_some() {
            limits.silence = limits.silence.min(AFTER_ERROR);
        }
        // A transfer gets twice as long as a rank, so that the coordinator can name the rank that holds it up.
        let patience = if self.link_error.is_some() { limits.silence } else { limits.lateness.max(limits.silence) };
        let is_stuck = self.transfers.busy_since.is_some_and(|since| now - since > patience.saturating_mul(2));
        match &mut self.coordinator {
            _ if is_stuck => {
                let cause = self.link_error.clone().unwrap_or_else(|| "it has stalled".into());
                let rank = self.rank;
                self.halt(Cause(ErrorKind::Timeout, format!("a transfer of rank {rank} cannot finish: {cause}")));
            }
            Some(coordinator) => coordinator.watch(limits, now),
            None if now - self.heard > limits.silence => self.halt(silence(0, limits)),
            None => {}
        }
    }

    fn post_what_is_ready(&mut self) {
        let new = self.shared.inbox.lock().requests.as_mut().map(std::mem::take).unwrap_or_default();
        for (key, request) in new {
            self.waiting.insert(self.next_id, Waiting { key, request, parts: None });
            self.candidates.push(self.next_id);
            self.next_id += 1;
        }
        if let Some(cause) = self.stop.clone() {
            self.has_left |= self.waiting.values().any(|waiting| waiting.key == Key::Leaving);
            self.waiting.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.fail(id, cause.clone()));
        }
        self.candidates.append(&mut self.shared.woken.lock());
        self.candidates.extend(self.waiting.keys().next());
        self.candidates.sort_unstable();
        for id in std::mem::take(&mut self.candidates) {
            self.post_if_ready(id);
        }
        let earliest = self.waiting.first_key_value().filter(|(_, first)| first.parts.is_some()).map(|(&id, _)| id);
        if earliest.is_some() && earliest != self.reported_earliest {
            (self.report.earliest, self.reported_earliest) = (earliest, earliest);
        }
    }

    fn post_if_ready(&mut self, id: u64) {
        let Some(Waiting { request, parts: None, .. }) = self.waiting.get(&id) else { return };
        let is_earliest = self.waiting.keys().next() == Some(&id);
        let refusal = match request.work {
            Work::Gather { offer, .. } => match self.offers.get(&offer) {
                Some(offer) => offer.as_ref().err().cloned(),
                None if is_earliest => Some(error!(Invalid, "the weights are no longer on offer")),
                None => return,
            },
            Work::Meet { ref failure, .. } if is_earliest => failure.clone(),
            ref work if work.is_barrier() && !is_earliest => return,
            _ => None,
        };
        let waker = self.waker(Some(id));
        let has_parts = request.parts.iter().flatten().all(|part| part.is_ready(&waker));
        if !has_parts || !request.gates.iter().all(|gate| gate.is_ready(&waker)) {
            return;
        }
        let Waiting { key, request, parts } = self.waiting.get_mut(&id).expect("it was found above");
        let taken =
            request.parts.drain(..).map(|part| part.map(|part| part.take(Site::here("collective"))).transpose());
        let taken = taken.collect::<Result<Vec<_>>>().and_then(|parts| refusal.map_or(Ok(parts), Err));
        let failure = taken.as_ref().err().map(|error| Cause::on_rank(self.rank, error));
        let bytes = if let Work::Meet { own, .. } = &request.work { own.bytes().len() } else { 0 };
        self.report.posts.push(Post { id, key: key.clone(), failure, bytes });
        *parts = Some(taken);
        self.posted += 1;
    }

    /// Trades messages with the coordinator, or is the coordinator. Returns whether any request has moved on.
    fn confer(&mut self, is_tick: bool, now: Instant, waker: &Waker) -> bool {
        if self.stop.is_some() || self.has_left {
            return false;
        }
        let Report { posts, earliest, breakdowns, .. } = &self.report;
        let mut has_news = !posts.is_empty() || earliest.is_some() || !breakdowns.is_empty();
        // MPI must have no message left at its end, so a rank that only waits to leave sends no heartbeats.
        let waits_to_leave = self.waiting.values().next().is_some_and(|first| first.key == Key::Leaving);
        let report = (has_news || (is_tick && !waits_to_leave)).then(|| std::mem::take(&mut self.report));
        let link = &mut self.transfers.link;
        let mut decisions = Vec::new();
        let mut is_garbled = false;
        if let Some(coordinator) = &mut self.coordinator {
            report.into_iter().for_each(|report| coordinator.hear(0, report, now));
            while let Some((rank, message)) = link.as_mut().and_then(|link| link.receive()) {
                is_garbled |=
                    serde_json::from_slice(&message).map(|report| coordinator.hear(rank, report, now)).is_err();
            }
            coordinator.break_deadlock();
            has_news |= coordinator.decisions.iter().any(|decisions| !decisions.is_empty());
            decisions = std::mem::take(&mut coordinator.decisions[0]);
            send_decisions(coordinator, link, is_tick);
        } else if let Some(link) = link {
            report.into_iter().for_each(|report| link.send(0, encoded(&report)));
            while let Some((_, message)) = link.receive() {
                self.heard = now;
                is_garbled |=
                    serde_json::from_slice::<Vec<Decision>>(&message).map(|own| decisions.extend(own)).is_err();
            }
            has_news |= !decisions.is_empty();
        }
        if is_garbled {
            self.halt(Cause(
                ErrorKind::Invalid,
                "the ranks do not understand each other; are they one program?".into(),
            ));
        }
        for decision in decisions {
            if self.stop.is_none()
                && let Err(error) = self.obey(decision)
            {
                self.halt(Cause::on_rank(self.rank, &error));
            }
            // This launches the collective, so that those of several communicators keep the coordinator's order.
            self.poll_libraries(waker);
        }
        has_news
    }

    /// An error means that this rank has not started a transfer that the others have.
    fn obey(&mut self, decision: Decision) -> Result<()> {
        match decision {
            Decision::Launch(id) => return self.launch(id),
            Decision::Meet { id, bytes, has_failure } => {
                let Work::Meet { own, reply, .. } = self.take(id).request.work else { unreachable!("it is a meeting") };
                if has_failure {
                    self.offers.clear();
                }
                return self.transfers.join(own, bytes.clone(), Receivers::Meeting(reply, bytes));
            }
            Decision::Serve { offer, index } => return self.gather(offer, index, Vec::new()),
            Decision::Fail(id, cause) => self.fail(id, cause),
            Decision::Abort(library, cause) => self.abort(library, cause),
            Decision::Stop(cause) => self.halt(cause),
        }
        Ok(())
    }

    fn take(&mut self, id: u64) -> Waiting {
        let waiting = self.waiting.remove(&id).expect("a request has one decision");
        self.posted -= usize::from(waiting.parts.is_some());
        waiting
    }

    fn launch(&mut self, id: u64) -> Result<()> {
        let Waiting { key, request: Request { work, route, replies, .. }, parts } = self.take(id);
        let mut parts = parts.expect("it was posted")?;
        match work {
            Work::Sum(_) => return self.transfers.sum(&route, parts, replies),
            Work::Scatter(lengths) => return self.transfers.scatter(&route, &lengths, parts, replies),
            Work::Broadcast { rank, bytes } => {
                return self.transfers.broadcast(&route, [rank, bytes], parts.pop().flatten(), replies);
            }
            Work::Gather { offer, index, .. } => return self.gather(offer, index, replies),
            Work::Offer { bytes, .. } => self.open(&key, Ok(Lent::new(route, bytes, parts))),
            Work::Retire(offer) => _ = self.offers.remove(&offer),
            Work::Leave => self.has_left = true,
            Work::Meet { .. } => unreachable!("a meeting has a decision of its own"),
        }
        Ok(())
    }

    fn open(&mut self, key: &Key, offer: Result<Lent>) {
        let Key::Collective(position, _) = key else { unreachable!("an offer is a collective") };
        self.offers.insert(*position, offer);
        self.candidates.extend(self.waiting.keys());
    }

    fn gather(&mut self, offer: u64, index: usize, replies: Replies) -> Result<()> {
        let offer = self.offers.get(&offer).ok_or_else(|| error!(Invalid, "the weights are no longer on offer"))?;
        self.transfers.gather(offer.as_ref().map_err(Error::clone)?, index, replies)
    }

    /// A rank whose own part has failed keeps that error.
    fn fail(&mut self, id: u64, cause: Cause) {
        let Waiting { key, request, parts } = self.take(id);
        // A device would take a loss that is tied to no other device for its own.
        let is_safe = |own: &Error| own.kind() != ErrorKind::DeviceLost || own.operation().is_some();
        let error = parts.and_then(Result::err).filter(is_safe).unwrap_or_else(|| cause.into_error());
        match request.work {
            Work::Meet { reply, .. } => reply.keep(Err(error)),
            Work::Offer { .. } => self.open(&key, Err(error)),
            _ => fail(request.replies, &error),
        }
    }

    /// Returns whether a transfer through the link has finished.
    fn poll(&mut self, waker: &Waker) -> bool {
        self.poll_libraries(waker);
        self.transfers.poll_link().unwrap_or_else(|cause| {
            self.link_error = Some(cause);
            false
        })
    }

    fn poll_libraries(&mut self, waker: &Waker) {
        for (library, error) in self.transfers.poll_libraries(waker) {
            let cause = match self.transfers.link {
                Some(_) => Cause::on_rank(self.rank, &error),
                None => Cause(error.kind(), error.to_string()),
            };
            self.report.breakdowns.push((library, cause.clone()));
            self.abort(library, cause);
            waker.wake_by_ref();
        }
    }

    fn abort(&mut self, library: u64, cause: Cause) {
        if self.shared.broken.lock().insert(library) && cause.0 != ErrorKind::DeviceLost {
            tracing::warn!(target: FALLBACK, "{}; from now on these GPUs do without NCCL", cause.1);
        }
        self.transfers.abort(library, &cause.into_error());
    }

    /// Fails all that is under way, and all that comes. The link is given up, since closing it would wait for every rank.
    fn halt(&mut self, cause: Cause) {
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.tell_all(&Decision::Stop(cause.clone()));
            send_decisions(coordinator, &mut self.transfers.link, false);
        } else if let Some(link) = &mut self.transfers.link {
            link.send(0, encoded(&Report { stop: Some(cause.clone()), ..Report::default() }));
        }
        self.flush();
        self.transfers.link = None;
        self.transfers.abort_all(&cause.clone().into_error());
        self.stop = Some(cause);
        self.shared.unparker.unpark();
    }

    /// Gives the last messages a moment to leave.
    fn flush(&mut self) {
        let start = Instant::now();
        while self.transfers.link.as_mut().is_some_and(|link| !link.is_flushed()) && start.elapsed() < 5 * TICK {
            std::thread::sleep(LONGEST_SLEEP);
        }
    }
}

impl Drop for State {
    /// Even after a panic, nobody waits for ever.
    fn drop(&mut self) {
        let unanswered = self.shared.inbox.lock().requests.take();
        drop(unanswered);
    }
}

/// Tells the other ranks their decisions. At a tick, an empty list is a heartbeat.
fn send_decisions(coordinator: &mut Coordinator, link: &mut Option<Box<dyn Link>>, is_tick: bool) {
    for (rank, decisions) in coordinator.decisions.iter_mut().enumerate().skip(1) {
        if let Some(link) = link.as_mut().filter(|_| is_tick || !decisions.is_empty()) {
            link.send(rank, encoded(&std::mem::take(decisions)));
        }
    }
}

fn encoded(message: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("it has only numbers, texts and lists")
}
