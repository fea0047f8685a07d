//! The processes that train together.
//!
//! The ranks meet in *exchanges*, to which each brings a value, or else its failure, whatever the others came to say. Those
//! and every collective go through the `relay`.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launcher;
use super::relay::{Relay, Request, Seat, Work};
use crate::actors::Pending;
use crate::devices::{Block, HostBuffer};
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};

/// The processes that `mpirun` or `srun` started, or else this one alone.
///
/// Each runs the same program, and makes the same calls on it and on its
/// [`DataParallel`](super::DataParallel::across) in the same order. When one fails, or drops its last handle, the
/// others get an error that says so. So they do when one dies or hangs; see
/// [`stall_limit`](super::DataParallel::stall_limit).
#[derive(Clone, Default)]
pub struct Cluster(pub(super) Option<Arc<Relay>>);

/// A failure in a series of exchanges.
pub(super) enum Failure {
    /// The other ranks have yet to be told.
    Own(Error),
    Shared(Error),
}

impl Failure {
    /// For a failure in which no exchange had a part.
    pub(super) fn into_error(self) -> Error {
        let (Self::Own(error) | Self::Shared(error)) = self;
        error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Own(error)
    }
}

#[derive(Serialize, Deserialize)]
struct Message {
    topic: String,
    body: Result<serde_json::Value, (ErrorKind, String)>,
}

impl Cluster {
    /// Joins the other processes, if a launcher started any.
    ///
    /// # Errors
    ///
    /// If it did, but they cannot be joined: the build lacks the cargo feature `mpi`, or the launcher is not MPI's.
    /// Each would then train alone, unaware of the rest.
    pub fn current() -> Result<Self> {
        #[cfg(target_os = "linux")]
        launcher::warn_if_bound();
        match launcher::size()? {
            0 | 1 => Ok(Self::default()),
            #[cfg(feature = "mpi")]
            size => super::relay::mpi::join(size).map(|relay| Self(Some(relay))),
            #[cfg(not(feature = "mpi"))]
            size => {
                Err(error!(Invalid, "this is one of {size} MPI processes, but the build lacks the cargo feature `mpi`"))
            }
        }
    }

    fn seat(&self) -> Seat {
        self.0.as_ref().map_or(Seat::ALONE, |relay| relay.seat)
    }

    /// This process's number, from 0. Rank 0 should be the one to print and save.
    pub fn rank(&self) -> usize {
        self.seat().rank
    }

    /// Its number among the processes on its own machine, for choosing a GPU.
    pub fn local_rank(&self) -> usize {
        self.seat().local_rank
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.seat().size
    }

    /// Whether it is true on any rank. It waits for all of them, so to stop at one step, prefer
    /// [`request_stop`](super::DataParallel::request_stop).
    pub fn any(&self, condition: bool) -> Result<bool> {
        self.settle(self.exchange("a vote", condition)).map(|votes| votes.contains(&true))
    }

    /// Checks that every rank has the same `value` of something.
    ///
    /// # Errors
    ///
    /// On every rank, naming `what` and the first line that differs.
    pub fn require_same(&self, what: &str, value: impl fmt::Display) -> Result<()> {
        self.settle(self.compare(what, value.to_string()))
    }

    pub(super) fn compare(&self, what: &str, value: String) -> Result<(), Failure> {
        let values = self.exchange(what, value)?;
        let Some(rank) = values.iter().position(|value| *value != values[0]) else { return Ok(()) };
        let mut pairs = values[0].lines().chain(["nothing more"]).zip(values[rank].lines().chain(["nothing more"]));
        let (first, other) = pairs.find(|(first, other)| first != other).unwrap_or((&values[0], &values[rank]));
        Err(Failure::Shared(error!(
            Invalid,
            "the ranks disagree on {what}: rank 0 has {first}, and rank {rank} has {other}"
        )))
    }

    /// Ends a series of exchanges, telling the others of a failure that they do not know of.
    pub(super) fn settle<T>(&self, outcome: Result<T, Failure>) -> Result<T> {
        outcome.map_err(|failure| match failure {
            Failure::Shared(error) => error,
            Failure::Own(error) => {
                if self.0.is_some() {
                    let message = Message { topic: String::new(), body: Err((error.kind(), error.to_string())) };
                    let _ = self.meet(buffer(serde_json::to_vec(&message).unwrap_or_default()), Some(error.clone()));
                }
                error
            }
        })
    }

    /// Every rank's value.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(&self, topic: &str, own: T) -> Result<Vec<T>, Failure> {
        if self.0.is_none() {
            return Ok(vec![own]);
        }
        let garbled = |cause| error!(Invalid, "the ranks cannot exchange {topic}: {cause}; are they one program?");
        let message = Message { topic: topic.into(), body: Ok(serde_json::to_value(own).map_err(garbled)?) };
        let message = serde_json::to_vec(&message).map_err(garbled)?;
        let read = || {
            let all = self.all_gather(message)?;
            let all = all.iter().map(|bytes| serde_json::from_slice(bytes)).collect::<Result<Vec<Message>, _>>();
            let (mut topics, mut bodies) = (Vec::new(), Vec::new());
            for (rank, Message { topic, body }) in all.map_err(garbled)?.into_iter().enumerate() {
                bodies.push(body.map_err(|(kind, cause)| Error::new(kind, format!("on rank {rank}: {cause}")))?);
                topics.push(topic);
            }
            ensure!(topics.iter().all(|other| other == topic), Invalid, "the ranks are out of step, at {topics:?}");
            bodies.into_iter().map(|body| serde_json::from_value(body).map_err(garbled)).collect()
        };
        read().map_err(Failure::Shared)
    }

    /// Every rank's bytes, up to 1 GiB in all.
    pub(crate) fn gather(&self, what: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let total: usize = self.settle(self.exchange(what, own.len()))?.iter().sum();
        ensure!(total <= 1 << 30, Invalid, "{what} have {total} bytes, which is past the limit of 1 GiB");
        self.all_gather(own.into())
    }

    /// Rank 0's bytes, of which the other ranks need not have any.
    pub(super) fn broadcast(&self, first_ranks: Option<HostBuffer>) -> Result<HostBuffer, Failure> {
        // A rank that has failed would otherwise bring its message to the broadcast.
        self.exchange("a broadcast", ())?;
        let own = first_ranks.filter(|_| self.rank() == 0).unwrap_or_else(|| buffer(Vec::new()));
        Ok(self.meet(own, None).map_err(Failure::Shared)?.0)
    }

    fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (all, lengths) = self.meet(buffer(own), None)?;
        let mut rest = all.bytes();
        Ok(lengths.into_iter().map(|length| rest.split_off(..length).expect("the lengths add up").to_vec()).collect())
    }

    /// Every rank's bytes, joined, and their lengths. The wait outlasts the caller's job, since the other ranks go on.
    fn meet(&self, own: HostBuffer, failure: Option<Error>) -> Result<(HostBuffer, Vec<usize>)> {
        let Some(relay) = &self.0 else { return Ok((own.clone(), vec![own.bytes().len()])) };
        let _span = tracing::debug_span!("exchange").entered();
        let (reply, mut all) = Pending::promised();
        relay.submit(Request::new(Work::Meet { own, failure, reply }));
        pollster::block_on(all.get_regardless())
    }

    /// Tells the ranks that wait for this one that it does not hang, which restarts the
    /// [stall limit](super::DataParallel::stall_limit). Call it now and then in long work that uses no device.
    pub fn note_progress(&self) {
        self.0.iter().for_each(|relay| relay.note_progress());
    }
}

fn buffer(bytes: Vec<u8>) -> HostBuffer {
    Arc::new(Block::from_vec(bytes))
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster(rank {} of {})", self.rank(), self.size())
    }
}
