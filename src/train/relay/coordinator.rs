//! Rank 0's decisions: what every rank launches next, and which rank the others have waited for too long.
//!
//! A request is launched when all ranks have posted it. If their *earliest* requests are all posted and yet differ, no rank
//! can go on by itself. A gather among them is then launched for those that want it, since the others only lend their pieces.
//! Anything else has no partner and fails. So ranks may use their weights in different ways, and none waits for ever.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind};

const ADVICE: &str = "every rank must make the same calls; if only some use partitioned weights, they must do so inside \
                      `with_whole_model`";

/// Requests of different ranks belong together if they have the same key.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Key {
    /// An exchange that the caller waits for.
    Meeting,
    /// Its position among the ranks' common requests, and what it does.
    Collective(u64, String),
    /// A parameter of an offer, for the rank's replica with this number.
    Gather {
        offer: u64,
        index: usize,
        replica: usize,
    },
    Leaving,
}

/// An error, as it travels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::train) struct Cause(pub ErrorKind, pub String);

impl Cause {
    pub(super) fn on_rank(rank: usize, error: &Error) -> Self {
        Self(error.kind(), format!("on rank {rank}: {error}"))
    }

    /// A device that received `DeviceLost` would take it for its own loss.
    pub(super) fn into_error(self) -> Error {
        Error::new(if self.0 == ErrorKind::DeviceLost { ErrorKind::Device } else { self.0 }, self.1)
    }
}

/// A request whose parts have come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Post {
    /// The rank numbers its requests in order.
    pub id: u64,
    pub key: Key,
    pub failure: Option<Cause>,
    /// The size of what it brings to a meeting.
    pub bytes: usize,
}

/// What a rank tells rank 0. An empty one is a heartbeat.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Report {
    pub posts: Vec<Post>,
    /// Its earliest request that has had no decision, if that has changed and is posted.
    pub earliest: Option<u64>,
    pub has_worked: bool,
    /// It has made its last request, and waits for the others without a limit.
    pub is_leaving: bool,
    /// Why it cannot go on.
    pub stop: Option<Cause>,
    pub breakdowns: Vec<(u64, Cause)>,
}

/// What rank 0 tells a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Decision {
    Launch(u64),
    /// Launch a meeting, to which the ranks bring so many bytes. If one has failed, every offer ends.
    Meet {
        id: u64,
        bytes: Vec<usize>,
        has_failure: bool,
    },
    /// Lend pieces to a gather that others want.
    Serve {
        offer: u64,
        index: usize,
    },
    Fail(u64, Cause),
    /// Give up a library.
    Abort(u64, Cause),
    /// The ranks cannot go on together.
    Stop(Cause),
}

/// How long the ranks wait for each other.
#[derive(Clone, Copy, Debug)]
pub(in crate::train) struct Limits {
    /// For a process to answer at all.
    pub silence: Duration,
    /// For a rank that answers to come to a request that the others have made.
    pub lateness: Duration,
}

struct Rank {
    /// The keys of its posts that have had no decision, by their ids.
    posted: HashMap<u64, Key>,
    earliest: Option<u64>,
    is_leaving: bool,
    heard: Instant,
    worked: Instant,
}

impl Rank {
    /// Its earliest request, if that is posted.
    fn head(&self) -> Option<(u64, &Key)> {
        self.earliest.and_then(|id| Some((id, self.posted.get(&id)?)))
    }
}

pub(super) struct Coordinator {
    ranks: Vec<Rank>,
    /// For each key, the posts of each rank that has any, oldest first.
    posts: HashMap<Key, BTreeMap<usize, VecDeque<Post>>>,
    /// Since when some rank has been unable to go on without the others.
    waiting_since: Option<Instant>,
    /// What each rank has yet to be told.
    pub decisions: Vec<Vec<Decision>>,
}

impl Coordinator {
    pub(super) fn new(size: usize, now: Instant) -> Self {
        let rank = |_| Rank { posted: HashMap::new(), earliest: None, is_leaving: false, heard: now, worked: now };
        let ranks = (0..size).map(rank).collect();
        Self { ranks, posts: HashMap::new(), waiting_since: None, decisions: vec![Vec::new(); size] }
    }

    pub(super) fn hear(&mut self, rank: usize, report: Report, now: Instant) {
        let Report { posts, earliest, has_worked, is_leaving, stop, breakdowns } = report;
        stop.into_iter().for_each(|cause| self.tell_all(&Decision::Stop(cause)));
        let own = &mut self.ranks[rank];
        own.heard = now;
        own.is_leaving |= is_leaving || posts.iter().any(|post| post.key == Key::Leaving);
        own.earliest = earliest.or(own.earliest);
        if has_worked || !posts.is_empty() {
            own.worked = now;
        }
        for (library, cause) in breakdowns {
            self.tell_all(&Decision::Abort(library, cause));
        }
        for post in posts {
            let key = post.key.clone();
            self.ranks[rank].posted.insert(post.id, key.clone());
            let posters = self.posts.entry(key.clone()).or_default();
            posters.entry(rank).or_default().push_back(post);
            if posters.len() == self.ranks.len() {
                self.launch(&key);
            }
        }
    }

    /// Ends a wait that no further post can end.
    pub(super) fn break_deadlock(&mut self) {
        let heads = self.ranks.iter().map(|rank| rank.head().map(|(id, key)| (id, key.clone())));
        let Some(heads) = heads.collect::<Option<Vec<_>>>() else { return };
        if let Some((_, gather)) = heads.iter().find(|(_, key)| matches!(key, Key::Gather { .. })) {
            return self.launch(gather);
        }
        let first = |wanted: Key| heads.iter().position(|(_, key)| *key == wanted);
        let leaver = first(Key::Leaving);
        let failure = self.posts.get(&Key::Meeting).into_iter().flat_map(BTreeMap::values).flatten();
        let cause = match (failure.filter_map(|post| post.failure.clone()).next(), leaver) {
            (Some(cause), _) => cause,
            (None, Some(rank)) => Cause(ErrorKind::Device, format!("rank {rank} has stopped")),
            (None, None) => {
                let other = heads.iter().position(|(_, key)| *key != heads[0].1).unwrap_or(0);
                let [first, second] = [0, other].map(|rank| describe(&heads[rank].1));
                let places = format!("rank 0 is at {first}, and rank {other} at {second}");
                Cause(ErrorKind::Invalid, format!("the ranks are out of step: {places}; {ADVICE}"))
            }
        };
        // A meeting stays, for the other ranks to come to once their collectives have failed.
        let has_collectives = heads.iter().any(|(_, key)| matches!(key, Key::Collective(..)));
        for (rank, (_, key)) in heads.iter().enumerate() {
            if matches!(key, Key::Collective(..)) || (*key == Key::Meeting && !has_collectives) {
                let post = self.take(key, rank).expect("it is posted");
                self.decisions[rank].push(Decision::Fail(post.id, cause.clone()));
            }
        }
    }

    fn launch(&mut self, key: &Key) {
        let posts: Vec<Option<Post>> = (0..self.ranks.len()).map(|rank| self.take(key, rank)).collect();
        let failure = posts.iter().flatten().find_map(|post| post.failure.as_ref());
        let bytes = || posts.iter().flatten().map(|post| post.bytes).collect();
        for (decisions, post) in self.decisions.iter_mut().zip(&posts) {
            decisions.extend(match (key, post, failure) {
                (Key::Meeting, Some(post), _) => {
                    Some(Decision::Meet { id: post.id, bytes: bytes(), has_failure: failure.is_some() })
                }
                (_, Some(post), Some(cause)) => Some(Decision::Fail(post.id, cause.clone())),
                (_, Some(post), None) => Some(Decision::Launch(post.id)),
                (&Key::Gather { offer, index, .. }, None, None) => Some(Decision::Serve { offer, index }),
                _ => None,
            });
        }
    }

    /// A rank's oldest post with this key, which is about to have its decision.
    fn take(&mut self, key: &Key, rank: usize) -> Option<Post> {
        let posters = self.posts.get_mut(key)?;
        let own = posters.get_mut(&rank)?;
        let post = own.pop_front()?;
        if own.is_empty() {
            posters.remove(&rank);
        }
        if posters.is_empty() {
            self.posts.remove(key);
        }
        self.ranks[rank].posted.remove(&post.id);
        self.waiting_since = None;
        Some(post)
    }

    /// Stops the ranks if one has been silent or late for too long.
    pub(super) fn watch(&mut self, limits: Limits, now: Instant) {
        let waits = |rank: &Rank| rank.head().is_some() && !rank.is_leaving;
        self.waiting_since = self.ranks.iter().any(waits).then(|| self.waiting_since.unwrap_or(now));
        let silent_for = |limit: Duration| {
            let has_left = |rank: &Rank| rank.head().is_some_and(|(_, key)| *key == Key::Leaving);
            self.ranks.iter().position(|rank| now - rank.heard > limit && !has_left(rank))
        };
        let is_late = |rank: &Rank| {
            let since = self.waiting_since.map(|since| since.max(rank.worked));
            rank.head().is_none() && since.is_some_and(|since| now - since > limits.lateness)
        };
        let late = self.ranks.iter().position(is_late);
        // A silent rank holds up the transfers of others, which then look late too.
        let silent = silent_for(if late.is_some() { limits.silence / 2 } else { limits.silence });
        let cause = match (silent, late) {
            (Some(rank), _) => silence(rank, limits),
            (None, Some(rank)) => Cause(
                ErrorKind::Timeout,
                format!(
                    "rank {rank} hangs: it has kept the others waiting past the stall limit, for {:?}",
                    limits.lateness
                ),
            ),
            (None, None) => return,
        };
        self.tell_all(&Decision::Stop(cause));
    }

    /// Time in which this process did not run is nobody's fault.
    pub(super) fn restart_clocks(&mut self, now: Instant) {
        self.ranks.iter_mut().for_each(|rank| (rank.heard, rank.worked) = (now, now));
    }

    pub(super) fn tell_all(&mut self, decision: &Decision) {
        self.decisions.iter_mut().for_each(|decisions| decisions.push(decision.clone()));
    }
}

pub(super) fn silence(rank: usize, limits: Limits) -> Cause {
    let limit = limits.silence;
    Cause(ErrorKind::Timeout, format!("rank {rank} has died or hangs: it has not answered within {limit:?}"))
}

fn describe(key: &Key) -> &str {
    if let Key::Collective(_, what) = key { what } else { "an exchange" }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: Limits = Limits { silence: Duration::from_secs(10), lateness: Duration::from_secs(10) };

    /// Posts a rank's earliest request, and returns what all ranks are then told.
    fn post(
        coordinator: &mut Coordinator,
        rank: usize,
        id: u64,
        key: Key,
        failure: Option<&str>,
    ) -> Vec<Vec<Decision>> {
        let failure = failure.map(|text| Cause(ErrorKind::Index, text.into()));
        let report =
            Report { posts: vec![Post { id, key, failure, bytes: rank }], earliest: Some(id), ..Report::default() };
        coordinator.hear(rank, report, coordinator.ranks[rank].heard);
        coordinator.break_deadlock();
        coordinator.decisions.iter_mut().map(std::mem::take).collect()
    }

    fn sum() -> Key {
        Key::Collective(0, "a sum".into())
    }

    #[test]
    fn a_rank_that_needs_no_weights_lends_its_pieces() {
        let mut coordinator = Coordinator::new(2, Instant::now());
        let gather = Key::Gather { offer: 7, index: 3, replica: 0 };
        assert_eq!(post(&mut coordinator, 0, 0, gather, None), [[], []]);
        let served = [[Decision::Launch(0)], [Decision::Serve { offer: 7, index: 3 }]];
        assert_eq!(post(&mut coordinator, 1, 0, sum(), None), served);
        assert_eq!(post(&mut coordinator, 0, 1, sum(), None), [[Decision::Launch(1)], [Decision::Launch(0)]]);
    }

    #[test]
    fn a_rank_that_gives_up_fails_the_others_collectives_and_then_meets_them() {
        let mut coordinator = Coordinator::new(2, Instant::now());
        post(&mut coordinator, 0, 0, sum(), None);
        let failed = Decision::Fail(0, Cause(ErrorKind::Index, "bad label".into()));
        assert_eq!(post(&mut coordinator, 1, 0, Key::Meeting, Some("bad label")), [vec![failed], vec![]]);
        let meet = |id| [Decision::Meet { id, bytes: vec![0, 1], has_failure: true }];
        assert_eq!(post(&mut coordinator, 0, 1, Key::Meeting, None), [meet(1), meet(0)]);
    }

    #[test]
    fn the_rank_that_is_named_is_the_silent_one_or_else_the_late_one() {
        for (answering, working, culprit) in
            [(3, 0, Some("rank 1 hangs")), (2, 0, Some("rank 2 has died")), (3, 3, None)]
        {
            let start = Instant::now();
            let mut coordinator = Coordinator::new(3, start);
            post(&mut coordinator, 0, 0, sum(), None);
            coordinator.watch(LIMITS, start);
            let later = start + Duration::from_secs(11);
            for rank in 0..answering {
                coordinator.hear(rank, Report { has_worked: rank < working, ..Report::default() }, later);
            }
            coordinator.watch(LIMITS, later);
            match (&coordinator.decisions[0][..], culprit) {
                ([Decision::Stop(Cause(_, text))], Some(culprit)) => assert!(text.starts_with(culprit), "{text}"),
                (decisions, culprit) => assert!(decisions.is_empty() && culprit.is_none(), "{decisions:?}"),
            }
        }
    }
}
