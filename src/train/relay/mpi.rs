//! The ranks' link, over MPI's non-blocking calls.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::{Arc, Weak};

use mpi::Threading;
use mpi::environment::Universe;
use mpi::ffi::{self, MPI_Comm, MPI_Request};
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;
use parking_lot::Mutex;

use super::Relay;
use super::link::{Link, Seat, Transfer, unit};
use crate::Result;
use crate::devices::Block;
use crate::error::{ensure, error};

/// The elements of a sum in one call.
const CHUNK: usize = 1 << 28;
/// `MPI_SUCCESS`.
const SUCCESS: c_int = 0;

/// Nothing in it is freed unless the link is closed: that would wait for ranks that may never answer, and MPI may still write
/// to the buffers.
struct Mpi(ManuallyDrop<State>);

struct State {
    seat: Seat,
    /// Oldest first.
    transfers: VecDeque<Underway<Transfer>>,
    messages: Vec<Underway<Vec<u8>>>,
    /// Messages that have begun to arrive, with their senders, oldest first.
    arriving: Vec<(usize, Underway<Vec<u8>>)>,
    /// A copy of the world, so that the program's own use of MPI meets none of ours.
    communicator: SimpleCommunicator,
    _universe: Universe,
}

// SAFETY: MPI has been started for calls from any thread.
unsafe impl Send for Mpi {}

/// Calls that have not finished, and the memory that they use.
struct Underway<T> {
    requests: Vec<MPI_Request>,
    /// The first error.
    status: c_int,
    /// The counts and the offsets that a call was given.
    lists: [Vec<c_int>; 2],
    data: T,
}

impl<T> Underway<T> {
    fn new(data: T) -> Self {
        Self { requests: Vec::new(), status: SUCCESS, lists: Default::default(), data }
    }

    /// `call` writes a request if it succeeds.
    fn begin(&mut self, call: impl FnOnce(*mut MPI_Request) -> c_int) {
        let mut request = MaybeUninit::uninit();
        match call(request.as_mut_ptr()) {
            // SAFETY: the call has written it.
            SUCCESS => self.requests.push(unsafe { request.assume_init() }),
            status => self.status = status,
        }
    }

    fn has_finished(&mut self) -> Result<bool, c_int> {
        let mut is_done = 0;
        if self.status == SUCCESS {
            let (count, requests) = (self.requests.len() as c_int, self.requests.as_mut_ptr());
            // SAFETY: the requests are alive, or null once they have finished.
            self.status = unsafe { ffi::MPI_Testall(count, requests, &raw mut is_done, ffi::RSMPI_STATUSES_IGNORE) };
        }
        if self.status == SUCCESS { Ok(is_done != 0) } else { Err(self.status) }
    }
}

pub(in crate::train) fn join(launched: usize) -> Result<Arc<Relay>> {
    static JOINED: Mutex<Weak<Relay>> = Mutex::new(Weak::new());
    let mut joined = JOINED.lock();
    if let Some(relay) = joined.upgrade() {
        return Ok(relay);
    }
    let (universe, threading) = mpi::initialize_with_threading(Threading::Multiple).ok_or_else(|| {
        error!(Invalid, "MPI has been started before, and starts only once; keep the first `Cluster`")
    })?;
    ensure!(threading >= Threading::Serialized, Invalid, "this MPI library does not support threads");
    let world = universe.world();
    let [rank, local_rank, size] =
        [world.rank(), world.split_shared(world.rank()).rank(), world.size()].map(|n| n as usize);
    ensure!(size == launched, Invalid, "{launched} processes were launched, but MPI sees {size}; use its own launcher");
    let communicator = world.duplicate();
    // By default MPI ends the process at an error, before the relay could say which rank is missing.
    // SAFETY: both handles are alive.
    unsafe { ffi::MPI_Comm_set_errhandler(communicator.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
    tracing::info!(rank, size, path = "mpi", "cluster joined");
    let state = State {
        seat: Seat { rank, local_rank, size },
        transfers: VecDeque::new(),
        messages: Vec::new(),
        arriving: Vec::new(),
        communicator,
        _universe: universe,
    };
    let relay = Relay::start(Some(Box::new(Mpi(ManuallyDrop::new(state)))))?;
    *joined = Arc::downgrade(&relay);
    Ok(relay)
}

impl Link for Mpi {
    fn seat(&self) -> Seat {
        self.0.seat
    }

    fn send(&mut self, rank: usize, message: Vec<u8>) {
        let (data, length, world) = (message.as_ptr().cast(), message.len() as c_int, self.0.communicator.as_raw());
        let mut underway = Underway::new(message);
        // SAFETY: the bytes stay where they are until the call has finished.
        underway.begin(|request| unsafe {
            ffi::MPI_Isend(data, length, ffi::RSMPI_UINT8_T, rank as c_int, 0, world, request)
        });
        self.0.messages.push(underway);
    }

    /// A long message arrives only while its sender runs, so it holds up no other rank's.
    fn receive(&mut self) -> Option<(usize, Vec<u8>)> {
        self.is_flushed();
        let world = self.0.communicator.as_raw();
        self.0.arriving.extend(std::iter::from_fn(|| begin_receiving(world)));
        let mut behind = Vec::new();
        let place = self.0.arriving.iter_mut().position(|(rank, message)| {
            let has_come = !behind.contains(rank) && message.has_finished() == Ok(true);
            behind.extend((!has_come).then_some(*rank));
            has_come
        })?;
        let (rank, message) = self.0.arriving.remove(place);
        Some((rank, message.data))
    }

    /// A message that cannot be sent is dropped. Its rank is then found to be silent.
    fn is_flushed(&mut self) -> bool {
        self.0.messages.retain_mut(|message| message.has_finished() == Ok(false));
        self.0.messages.is_empty()
    }

    fn start(&mut self, transfer: Transfer) {
        let mut underway = Underway::new(transfer);
        // SAFETY: it is kept until it has finished, and moving it moves none of its buffers.
        unsafe { begin(&mut underway, self.0.communicator.as_raw()) };
        self.0.transfers.push_back(underway);
    }

    fn poll(&mut self) -> Result<Option<Block>, String> {
        let Some(oldest) = self.0.transfers.front_mut() else { return Ok(None) };
        let has_finished = oldest.has_finished().map_err(|status| format!("MPI reports error {status}"))?;
        Ok(self.0.transfers.pop_front_if(|_| has_finished).map(|oldest| {
            let (Transfer::Sum { result, .. } | Transfer::Scatter { result, .. } | Transfer::Join { result, .. }) =
                oldest.data;
            result
        }))
    }

    fn close(self: Box<Self>) {
        let State { transfers, messages, arriving, communicator, _universe: universe, .. } =
            ManuallyDrop::into_inner(self.0);
        // MPI may use the buffers until it has ended.
        drop((communicator, universe));
        drop((transfers, messages, arriving));
    }
}

/// Starts to receive a message that has been announced, and gives its sender.
fn begin_receiving(world: MPI_Comm) -> Option<(usize, Underway<Vec<u8>>)> {
    let (mut is_found, mut length) = (0, 0);
    let (mut handle, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the probe fills the handle and the status if it finds a message. The buffer has that message's length, and
    // stays where it is until the call has finished.
    unsafe {
        let any = ffi::RSMPI_ANY_SOURCE;
        if ffi::MPI_Improbe(any, 0, world, &raw mut is_found, handle.as_mut_ptr(), status.as_mut_ptr()) != SUCCESS
            || is_found == 0
        {
            return None;
        }
        ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &raw mut length);
        let mut message = Underway::new(vec![0u8; length.max(0) as usize]);
        let buffer = message.data.as_mut_ptr().cast();
        message.begin(|request| ffi::MPI_Imrecv(buffer, length, ffi::RSMPI_UINT8_T, handle.as_mut_ptr(), request));
        Some(((&raw const (*status.as_ptr()).MPI_SOURCE).read() as usize, message))
    }
}

/// # Safety
///
/// The transfer's buffers have the sizes that its lengths give, and are neither used nor freed until it has finished.
unsafe fn begin(underway: &mut Underway<Transfer>, world: MPI_Comm) {
    // SAFETY: the caller's promise is the one that these ask for.
    unsafe {
        let (float, sum) = (ffi::RSMPI_FLOAT, ffi::RSMPI_SUM);
        match &mut underway.data {
            Transfer::Sum { own, result } => {
                let count = own.bytes().len() / size_of::<f32>();
                let (from, to) = (own.bytes().as_ptr().cast::<f32>(), result.bytes_mut().as_mut_ptr().cast::<f32>());
                for start in (0..count).step_by(CHUNK) {
                    let (from, to, count) = (from.add(start).cast(), to.add(start).cast(), CHUNK.min(count - start));
                    underway.begin(|request| ffi::MPI_Iallreduce(from, to, count as c_int, float, sum, world, request));
                }
            }
            Transfer::Scatter { own, result, lengths } => {
                let (from, to) = (own.bytes().as_ptr().cast(), result.bytes_mut().as_mut_ptr().cast());
                underway.lists[0] = lengths.iter().map(|&length| length as c_int).collect();
                let counts = underway.lists[0].as_ptr();
                underway.begin(|request| ffi::MPI_Ireduce_scatter(from, to, counts, float, sum, world, request));
            }
            Transfer::Join { own, result, lengths } => {
                let unit = unit(lengths);
                let kind = [ffi::RSMPI_UINT8_T, ffi::RSMPI_UINT16_T, ffi::RSMPI_UINT32_T][unit.ilog2() as usize];
                let [count, total] = [own.bytes(), result.bytes()].map(|bytes| (bytes.len() / unit) as c_int);
                let counts: Vec<c_int> = lengths.iter().map(|length| (length / unit) as c_int).collect();
                if let Some(root) = counts.iter().position(|&count| count == total) {
                    result.bytes_mut()[..own.bytes().len()].copy_from_slice(own.bytes());
                    let all = result.bytes_mut().as_mut_ptr().cast();
                    return underway.begin(|request| ffi::MPI_Ibcast(all, total, kind, root as c_int, world, request));
                }
                let (from, to) = (own.bytes().as_ptr().cast(), result.bytes_mut().as_mut_ptr().cast());
                let starts = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
                underway.lists = [counts, starts];
                let [counts, starts] = underway.lists.each_ref().map(|list| list.as_ptr());
                underway
                    .begin(|request| ffi::MPI_Iallgatherv(from, count, kind, to, counts, starts, kind, world, request));
            }
        }
    }
}
