//! Moving the data of the requests that have been launched, and handing out their results.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use super::link::{Link, MAX_COUNT, Transfer, unit};
use super::request::{Library, Route};
use crate::actors::Promise;
use crate::devices::{Block, Collectives, HostBuffer, OnDevice, Payload};
use crate::error::{ensure, error};
use crate::{Error, Result};

pub(super) type Replies = Vec<Option<Promise<Payload>>>;

/// Who gets the result of a transfer through the host.
pub(super) enum Receivers {
    /// The caller of a meeting, with the length of each rank's part.
    Meeting(Promise<(HostBuffer, Vec<usize>)>, Vec<usize>),
    /// Each of these devices gets all of it.
    Alike(Replies),
    /// Each device gets the next so many bytes.
    Apart(Replies, Vec<usize>),
}

impl Receivers {
    pub(super) fn deliver(self, result: Result<HostBuffer>) {
        match self {
            Self::Meeting(reply, lengths) => reply.keep(result.map(|bytes| (bytes, lengths))),
            Self::Alike(replies) => {
                replies.into_iter().flatten().for_each(|x| x.keep(result.clone().map(Payload::Host)))
            }
            Self::Apart(replies, lengths) => {
                let mut start = 0;
                for (reply, length) in replies.into_iter().zip(lengths) {
                    let piece = result.clone().and_then(|all| match all.bytes().len() == length {
                        true => Ok(all),
                        false => joined([&all.bytes()[start..][..length]].into_iter()),
                    });
                    reply.into_iter().for_each(|reply| reply.keep(piece.clone().map(Payload::Host)));
                    start += length;
                }
            }
        }
    }
}

/// The pieces that a rank has lent, for each parameter and then each device.
pub(super) struct Lent {
    route: Route,
    /// For each parameter, the size of its piece at each place.
    bytes: Vec<Vec<usize>>,
    pieces: Pieces,
}

enum Pieces {
    OnHost(Vec<Option<HostBuffer>>),
    OnDevices(Vec<Option<OnDevice>>),
}

impl Lent {
    pub(super) fn new(route: Route, bytes: Vec<Vec<usize>>, parts: Vec<Option<Payload>>) -> Self {
        let pieces = match route.library {
            Some(_) => Pieces::OnDevices(parts.into_iter().map(|part| part.map(on_device)).collect()),
            None => Pieces::OnHost(parts.into_iter().map(|part| part.map(on_host)).collect()),
        };
        Self { route, bytes, pieces }
    }
}

fn on_host(part: Payload) -> HostBuffer {
    if let Payload::Host(bytes) = part { bytes } else { unreachable!("it was sent to the host") }
}

fn on_device(part: Payload) -> OnDevice {
    if let Payload::OnDevice(placed) = part { placed } else { unreachable!("it was lent to a library") }
}

fn joined<'a>(pieces: impl Iterator<Item = &'a [u8]> + Clone) -> Result<HostBuffer> {
    let mut all = Block::new(pieces.clone().map(<[u8]>::len).sum())?;
    let mut rest = all.bytes_mut();
    for piece in pieces {
        rest.split_off_mut(..piece.len()).expect("there is room for all").copy_from_slice(piece);
    }
    Ok(Arc::new(all))
}

/// A library's collectives that have not finished, oldest first.
struct Running {
    library: Arc<Library>,
    replies: VecDeque<Replies>,
}

/// An error from a method that starts a transfer means that this rank could not take part, while the others do.
pub(super) struct Transfers {
    rank: usize,
    pub link: Option<Box<dyn Link>>,
    /// Those of the link, oldest first.
    through_link: VecDeque<Receivers>,
    through_libraries: HashMap<u64, Running>,
    /// The libraries that have been given up.
    aborted: HashSet<u64>,
    /// Since when some transfer has been under way, and none has finished.
    pub busy_since: Option<Instant>,
}

impl Transfers {
    pub(super) fn new(link: Option<Box<dyn Link>>) -> Self {
        let rank = link.as_ref().map_or(0, |link| link.seat().rank);
        Self {
            rank,
            link,
            through_link: VecDeque::new(),
            through_libraries: HashMap::new(),
            aborted: HashSet::new(),
            busy_since: None,
        }
    }

    pub(super) fn uses_link(&self) -> bool {
        !self.through_link.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.through_link.is_empty() && self.through_libraries.is_empty()
    }

    pub(super) fn sum(&mut self, route: &Route, parts: Vec<Option<Payload>>, replies: Replies) -> Result<()> {
        let mut parts = parts.into_iter().flatten();
        if let Some(library) = &route.library {
            self.launch(library, replies, |collectives| collectives.sum(parts.map(on_device).collect()));
            return Ok(());
        }
        let own = on_host(parts.next().expect("a rank has a part"));
        self.start(Transfer::Sum { result: Block::new(own.bytes().len())?, own }, Receivers::Alike(replies));
        Ok(())
    }

    pub(super) fn scatter(
        &mut self,
        route: &Route,
        lengths: &[usize],
        parts: Vec<Option<Payload>>,
        replies: Replies,
    ) -> Result<()> {
        let mut parts = parts.into_iter().flatten();
        if let Some(library) = &route.library {
            self.launch(library, replies, |collectives| collectives.scatter(parts.map(on_device).collect(), lengths));
            return Ok(());
        }
        require_countable(lengths.iter().sum())?;
        let own_lengths = route.by_rank(lengths).nth(self.rank).expect("it is one of the ranks");
        let bytes: Vec<usize> = own_lengths.iter().map(|length| length * size_of::<f32>()).collect();
        let transfer = Transfer::Scatter {
            own: on_host(parts.next().expect("a rank has a part")),
            result: Block::new(bytes.iter().sum())?,
            lengths: route.by_rank(lengths).map(|lengths| lengths.iter().sum()).collect(),
        };
        self.start(transfer, Receivers::Apart(replies, bytes));
        Ok(())
    }

    pub(super) fn broadcast(
        &mut self,
        route: &Route,
        [root, bytes]: [usize; 2],
        part: Option<Payload>,
        replies: Replies,
    ) -> Result<()> {
        let own = part.map_or_else(|| Block::new(0).map(Arc::new), |part| Ok(on_host(part)))?;
        let lengths = (0..route.counts.len()).map(|rank| if rank == root { bytes } else { 0 }).collect();
        self.join(own, lengths, Receivers::Alike(replies))
    }

    /// With no replies, this rank only lends its pieces.
    pub(super) fn gather(&mut self, offer: &Lent, index: usize, mut replies: Replies) -> Result<()> {
        let Lent { route, bytes, pieces } = offer;
        let devices = route.counts[self.rank];
        replies.resize_with(devices, || None);
        match pieces {
            Pieces::OnDevices(pieces) => {
                let wanted: Vec<bool> = replies.iter().map(Option::is_some).collect();
                let library = route.library.as_ref().expect("they were lent to it");
                let pieces = &pieces[index * devices..][..devices];
                self.launch(library, replies, |collectives| collectives.gather(pieces, &bytes[index], &wanted));
                Ok(())
            }
            Pieces::OnHost(pieces) => {
                let own = match &pieces[index * devices..][..devices].iter().flatten().collect::<Vec<_>>()[..] {
                    [only] => Arc::clone(only),
                    pieces => joined(pieces.iter().map(|piece| piece.bytes()))?,
                };
                let lengths = route.by_rank(&bytes[index]).map(|bytes| bytes.iter().sum()).collect();
                self.join(own, lengths, Receivers::Alike(replies))
            }
        }
    }

    /// Every rank's bytes, which have these lengths.
    pub(super) fn join(&mut self, own: HostBuffer, lengths: Vec<usize>, receivers: Receivers) -> Result<()> {
        let total: usize = lengths.iter().sum();
        if lengths.len() == 1 || total == 0 {
            receivers.deliver(Ok(own));
            return Ok(());
        }
        require_countable(total / unit(&lengths))?;
        self.start(Transfer::Join { own, result: Block::new(total)?, lengths }, receivers);
        Ok(())
    }

    fn start(&mut self, transfer: Transfer, receivers: Receivers) {
        self.link.as_mut().expect("there are other ranks").start(transfer);
        self.through_link.push_back(receivers);
        self.busy_since.get_or_insert_with(Instant::now);
    }

    fn launch(&mut self, library: &Arc<Library>, replies: Replies, start: impl FnOnce(&mut dyn Collectives)) {
        let mut collectives = library.collectives.lock();
        let Some(collectives) = collectives.as_deref_mut().filter(|_| !self.aborted.contains(&library.id)) else {
            return fail(replies, &error!(Engine, "NCCL has been given up after a failure"));
        };
        start(collectives);
        let running = || Running { library: library.clone(), replies: VecDeque::new() };
        self.through_libraries.entry(library.id).or_insert_with(running).replies.push_back(replies);
        self.busy_since.get_or_insert_with(Instant::now);
    }

    /// Hands out what the link has finished, and returns whether there was anything.
    pub(super) fn poll_link(&mut self) -> Result<bool, String> {
        let Some(result) = self.link.as_mut().map(|link| link.poll()).transpose()?.flatten() else { return Ok(false) };
        self.through_link.pop_front().expect("it was started").deliver(Ok(Arc::new(result)));
        self.note_finish();
        Ok(true)
    }

    /// The same for the libraries. Returns those that have broken down.
    pub(super) fn poll_libraries(&mut self, waker: &Waker) -> Vec<(u64, Error)> {
        let mut breakdowns = Vec::new();
        let mut has_finished = false;
        for (&id, Running { library, replies }) in &mut self.through_libraries {
            let mut collectives = library.collectives.lock();
            let collectives = collectives.as_deref_mut().expect("an abort ends all that runs");
            let failure = loop {
                match collectives.poll(waker) {
                    Ok(Some(results)) => deliver(replies.pop_front().expect("it was started"), results),
                    Ok(None) => break library.clients.iter().find_map(|client| client.loss().cloned()),
                    Err(breakdown) => break Some(breakdown.error),
                }
                has_finished = true;
            };
            breakdowns.extend(failure.map(|error| (id, error)));
        }
        self.through_libraries.retain(|_, running| !running.replies.is_empty());
        if has_finished {
            self.note_finish();
        }
        breakdowns
    }

    fn note_finish(&mut self) {
        self.busy_since = (!self.is_idle()).then(Instant::now);
    }

    /// Fails all that a library is running. It is not used again.
    pub(super) fn abort(&mut self, library: u64, error: &Error) {
        self.aborted.insert(library);
        if let Some(Running { library, replies }) = self.through_libraries.remove(&library) {
            *library.collectives.lock() = None;
            replies.into_iter().for_each(|replies| fail(replies, error));
            self.note_finish();
        }
    }

    pub(super) fn abort_all(&mut self, error: &Error) {
        self.through_link.drain(..).for_each(|receivers| receivers.deliver(Err(error.clone())));
        for library in self.through_libraries.keys().copied().collect::<Vec<_>>() {
            self.abort(library, error);
        }
    }
}

fn deliver(replies: Replies, results: Vec<Option<OnDevice>>) {
    for (reply, result) in replies.into_iter().zip(results) {
        let empty = || Ok(Payload::Host(Arc::new(Block::new(0)?)));
        if let Some(reply) = reply {
            reply.keep(result.map_or_else(empty, |placed| Ok(Payload::OnDevice(placed))));
        }
    }
}

pub(super) fn fail(replies: Replies, error: &Error) {
    Receivers::Alike(replies).deliver(Err(error.clone()));
}

fn require_countable(elements: usize) -> Result<()> {
    ensure!(elements <= MAX_COUNT, Invalid, "a tensor of {elements} elements is past MPI's limit of {MAX_COUNT}");
    Ok(())
}
