//! The processes that train together.
//!
//! MPI cannot cancel a collective, so a rank that simply stopped would hang the rest. Instead, every collective begins
//! with an exchange in which a rank may report a failure, or that it is leaving, whatever the others came to say.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::launcher;
use crate::devices::{Block, HostBuffer};
use crate::error::{ensure, error};
use crate::{Error, ErrorKind, Result};

/// How the ranks reach each other. All of them make the same calls in the same order.
pub(super) trait Link: Send + Sync {
    /// This process's rank, its rank on its machine, and the number of ranks.
    fn place(&self) -> [usize; 3];

    /// Every rank's message; or the rank that has left, if one has.
    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>, usize>;

    fn sum(&self, own: &[f32], total: &mut [f32]);

    /// From rank 0.
    fn broadcast(&self, bytes: &mut [u8]);
}

/// The processes that `mpirun` or `srun` started, or else this one alone.
///
/// Each runs the same program, and makes the same calls on it and on its
/// [`DataParallel`](super::DataParallel::across) in the same order. When one fails, or drops its last handle, the
/// others get an error that says so.
#[derive(Clone, Default)]
pub struct Cluster(Option<Arc<dyn Link>>);

/// A failure in a series of exchanges.
pub(super) enum Failure {
    /// The other ranks have yet to be told.
    Own(Error),
    Shared(Error),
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
            size => super::mpi::join(size).map(|link| Self(Some(link))),
            #[cfg(not(feature = "mpi"))]
            size => {
                Err(error!(Invalid, "this is one of {size} MPI processes, but the build lacks the cargo feature `mpi`"))
            }
        }
    }

    fn place(&self) -> [usize; 3] {
        self.0.as_ref().map_or([0, 0, 1], |link| link.place())
    }

    /// This process's number, from 0. Rank 0 should be the one to print and save.
    pub fn rank(&self) -> usize {
        self.place()[0]
    }

    /// Its number among the processes on its own machine, for choosing a GPU.
    pub fn local_rank(&self) -> usize {
        self.place()[1]
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.place()[2]
    }

    /// Whether it is true on any rank. With this all can stop at the same step.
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
                if let Some(link) = &self.0 {
                    let message = Message { topic: String::new(), body: Err((error.kind(), error.to_string())) };
                    let _ = link.all_gather(&serde_json::to_vec(&message).unwrap_or_default());
                }
                error
            }
        })
    }

    /// Every rank's value.
    pub(super) fn exchange<T: Serialize + DeserializeOwned>(&self, topic: &str, own: T) -> Result<Vec<T>, Failure> {
        let Some(link) = &self.0 else { return Ok(vec![own]) };
        let garbled = |cause| error!(Invalid, "the ranks cannot exchange {topic}: {cause}; are they one program?");
        let message = Message { topic: topic.into(), body: Ok(serde_json::to_value(own).map_err(garbled)?) };
        let message = serde_json::to_vec(&message).map_err(garbled)?;
        let read = || {
            let all = link.all_gather(&message).map_err(|rank| error!(Device, "rank {rank} has stopped"))?;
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
        let Some(link) = &self.0 else { return Ok(vec![own.into()]) };
        let total: usize = self.settle(self.exchange(what, own.len()))?.iter().sum();
        ensure!(total <= 1 << 30, Invalid, "{what} have {total} bytes, which is past the limit of 1 GiB");
        link.all_gather(own).map_err(|rank| error!(Device, "rank {rank} has stopped"))
    }

    /// The sum of every rank's `f32` values.
    pub(super) fn sum(&self, own: HostBuffer) -> Result<HostBuffer, Failure> {
        let _span = tracing::debug_span!("sum across ranks").entered();
        self.combine("the size of a sum", own, |link, own, total| {
            link.sum(bytemuck::cast_slice(own), bytemuck::cast_slice_mut(total));
        })
    }

    /// Rank 0's bytes.
    pub(super) fn broadcast(&self, own: HostBuffer) -> Result<HostBuffer, Failure> {
        self.combine("the size of a broadcast", own, |link, own, result| {
            result.copy_from_slice(own);
            link.broadcast(result);
        })
    }

    fn combine(
        &self,
        what: &str,
        own: HostBuffer,
        run: impl Fn(&dyn Link, &[u8], &mut [u8]),
    ) -> Result<HostBuffer, Failure> {
        let Some(link) = &self.0 else { return Ok(own) };
        let mut result = Block::new(own.bytes().len())?;
        self.compare(what, own.bytes().len().to_string())?;
        if !own.bytes().is_empty() {
            run(&**link, own.bytes(), result.bytes_mut());
        }
        Ok(Arc::new(result))
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cluster(rank {} of {})", self.rank(), self.size())
    }
}
