//! What the relay can be asked for.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::coordinator::Key;
use crate::actors::{Pending, Promise};
use crate::devices::{Collectives, HostBuffer, Payload};
use crate::{Client, Error};

pub(in crate::train) struct Request {
    pub work: Work,
    pub route: Route,
    /// Moments on the devices that it must not start before.
    pub gates: Vec<Pending<Instant>>,
    /// The values that this rank brings: one from each device if a library carries them, and otherwise one in all. An offer
    /// has an entry for each parameter and device, which is `None` for an empty piece.
    pub parts: Vec<Option<Pending<Payload>>>,
    /// One for each device, if it wants the result.
    pub replies: Vec<Option<Promise<Payload>>>,
}

impl Request {
    pub(in crate::train) fn new(work: Work) -> Self {
        Self { work, route: Route::default(), gates: Vec::new(), parts: Vec::new(), replies: Vec::new() }
    }
}

/// A *place* is a device's number among those of all ranks.
pub(in crate::train) enum Work {
    /// Gives every rank's bytes, joined, and their lengths. A rank that has failed says so.
    Meet {
        own: HostBuffer,
        failure: Option<Error>,
        reply: Promise<(HostBuffer, Vec<usize>)>,
    },
    /// A sum of this many `f32` elements.
    Sum(usize),
    /// A sum of `f32`, of which each place gets the next so many elements.
    Scatter(Arc<[usize]>),
    /// So many bytes, from one rank.
    Broadcast {
        rank: usize,
        bytes: usize,
    },
    /// Lends the pieces of some parameters to the gathers that follow. Each has so many bytes at each place.
    Offer {
        bytes: Vec<Vec<usize>>,
        steps: u64,
    },
    /// Joins the pieces of one of an offer's parameters, which is named by its request's number.
    Gather {
        offer: u64,
        index: usize,
        replica: usize,
    },
    /// Ends an offer.
    Retire(u64),
    Leave,
}

impl Request {
    pub(super) fn key(&self, position: u64) -> Key {
        let what = match self.work {
            Work::Meet { .. } => return Key::Meeting,
            Work::Leave => return Key::Leaving,
            Work::Gather { offer, index, replica } => return Key::Gather { offer, index, replica },
            Work::Sum(elements) => format!("a sum of {elements} elements"),
            Work::Scatter(ref lengths) => format!("a partitioned sum of {} elements", lengths.iter().sum::<usize>()),
            Work::Broadcast { rank, bytes } => format!("a broadcast of {bytes} bytes from rank {rank}"),
            Work::Offer { ref bytes, steps } => {
                format!("a use of {} bytes of the weights after step {steps}", bytes.iter().flatten().sum::<usize>())
            }
            Work::Retire(_) => "the end of a use of the weights".into(),
        };
        Key::Collective(position, if self.route.library.is_some() { what + " through NCCL" } else { what })
    }
}

impl Work {
    /// Whether all of the rank's earlier requests must have been launched before it.
    pub(super) fn is_barrier(&self) -> bool {
        matches!(self, Self::Meet { .. } | Self::Retire(_) | Self::Leave)
    }
}

/// The devices of a collective, and what carries it.
#[derive(Clone, Default)]
pub(in crate::train) struct Route {
    /// The number of devices of each rank.
    pub counts: Arc<[usize]>,
    /// Without one, the data goes through host memory.
    pub library: Option<Arc<Library>>,
}

impl Route {
    /// Cuts a list with an entry for each place into those of each rank.
    pub(super) fn by_rank<'a>(&self, mut of_places: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
        self.counts.iter().map(move |&count| of_places.split_off(..count).expect("there is one for each place"))
    }
}

/// NCCL's communicator over the devices of all ranks.
pub(in crate::train) struct Library {
    /// The same on every rank.
    pub id: u64,
    /// This rank's devices.
    pub clients: Vec<Client>,
    /// `None` once it has been aborted.
    pub collectives: Mutex<Option<Box<dyn Collectives>>>,
}
