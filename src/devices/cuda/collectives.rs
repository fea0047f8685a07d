//! Collectives over several GPUs, through NCCL, each on a communication stream of its own.
//!
//! NCCL's kernels wait for ever for a GPU that never comes. So one thread launches a collective on all of the process's GPUs
//! or on none, and hands out the results only when all have finished. If one fails, the others are aborted, and nothing else
//! on them has been held up.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult;

use super::context::describe;
use super::gpu::{Allocation, Gpu, Span};
use super::nccl::{Comm, Nccl, Pattern, Share, UniqueId};
use super::peers;
use super::stream::{Event, Stream};
use super::timeline::Label;
use crate::devices::{Breakdown, Collectives, Communicator, Membership, OnDevice};
use crate::error::error;
use crate::{Device, Error, Result};

/// Within one process, a collective is given up once all of its parts have been ready for between one and two of these.
const STALL_PERIOD: Duration = Duration::from_secs(30);
/// How long a launch waits for a GPU's gate before it looks for failures again.
const GATE_PATIENCE: Duration = Duration::from_millis(20);
/// How long a new communicator waits for old ones on its GPUs to be aborted.
const ABORT_PATIENCE: Duration = Duration::from_secs(30);
/// How often a new communicator looks whether they have been, and then for the result of its test.
const TICK: Duration = Duration::from_millis(1);
/// How many numbers that test sums.
const TEST_COUNT: usize = 64;

/// The size of a result is a multiple of this, since engines pad their buffers.
const PADDING: usize = 256;

/// One GPU's values and, for a sum, the memory of its copy of the result.
pub(in crate::devices) struct Part {
    values: Span,
    sum: Option<Allocation>,
    ready: Event,
}

impl Part {
    /// The values are taken as they are after the kernels that have been launched so far.
    pub(in crate::devices) fn new(values: Span, sum_capacity: Option<usize>) -> Result<Self> {
        assert!(sum_capacity.is_none_or(|capacity| values.bytes <= capacity), "a sum lies within its allocation");
        let gpu = &values.allocation.gpu;
        let sum = sum_capacity.map(|capacity| gpu.allocate(capacity)).transpose()?;
        Ok(Self { sum, ready: gpu.compute.mark()?, values })
    }

    fn all(parts: Vec<OnDevice>) -> Vec<Self> {
        parts.into_iter().map(|part| *part.downcast().expect("a CUDA engine has made it")).collect()
    }
}

struct Member {
    gpu: Arc<Gpu>,
    stream: Stream,
    comm: Comm,
}

/// Its lists have an entry for each of the process's GPUs.
struct Collective {
    pattern: Pattern,
    inputs: Vec<Option<Span>>,
    /// When each input has been computed. It is empty if all have been.
    ready: Vec<Event>,
    outputs: Vec<Option<Allocation>>,
    /// Whether an output is handed out. NCCL's gather fills one on every GPU.
    wanted: Vec<bool>,
    /// How each GPU's share has ended.
    ends: Arc<[OnceLock<CUresult>]>,
}

struct NcclCommunicator {
    nccl: &'static Nccl,
    /// In the order of their places.
    members: Vec<Member>,
    /// The first member's place, and how many there are in all processes.
    first: usize,
    places: usize,
    /// A gather for one GPU can be made of copies, which spares the others from receiving it.
    gathers_by_copies: bool,
    /// Oldest first.
    queue: VecDeque<Collective>,
    /// How many of those have been launched.
    launched: usize,
    /// When the oldest was last looked at for a stall, and whether all of its parts were ready then.
    last_look: (Instant, bool),
    /// Why a collective could not be queued.
    failure: Option<Error>,
    /// What other GPUs had allocated for that collective. It may be freed only once their streams have got that far.
    unused: Vec<Allocation>,
}

/// A communicator over open GPUs that has summed known numbers rightly; or why there is none.
pub(in crate::devices) fn communicator(devices: &[Device]) -> Result<Box<dyn Communicator>, String> {
    Ok(Box::new(connect(devices, None)?))
}

/// The same, for all the collectives, and perhaps with other processes.
pub(in crate::devices) fn collectives(
    devices: &[Device],
    membership: Option<Membership>,
) -> Result<Box<dyn Collectives>, String> {
    let mut communicator = connect(devices, membership)?;
    let gpus = || communicator.members.iter().map(|member| &member.gpu);
    let mut pairs = gpus().flat_map(|from| gpus().map(move |to| (from, to)));
    let has_links = communicator.places == devices.len()
        && pairs.all(|(from, to)| Arc::ptr_eq(from, to) || from.has_link_to(to).unwrap_or(false));
    drop(pairs);
    communicator.gathers_by_copies = has_links;
    Ok(Box::new(communicator))
}

pub(in crate::devices) fn communicator_id(devices: &[Device], is_first: bool) -> Result<Vec<u8>, String> {
    let nccl = Nccl::get()?;
    let gpus = devices.iter().copied().map(find).collect::<Result<Vec<_>, _>>()?;
    Ok(if is_first { nccl.unique_id(&gpus[0].context)?.0.into() } else { Vec::new() })
}

fn find(device: Device) -> Result<Arc<Gpu>, String> {
    Gpu::find(device).ok_or_else(|| format!("{device} is lost, or has no memory pools"))
}

fn connect(devices: &[Device], membership: Option<Membership>) -> Result<NcclCommunicator, String> {
    let nccl = Nccl::get()?;
    let gpus = devices.iter().copied().map(find).collect::<Result<Vec<_>, _>>()?;
    wait_for_aborts(&gpus)?;
    // Within one process, NCCL's kernels read and write their peers' buffers themselves.
    for gpu in &gpus {
        for peer in gpus.iter().filter(|peer| peer.index() != gpu.index()) {
            let admitted = gpu.admit(peer);
            if admitted != CUresult::CUDA_SUCCESS {
                return Err(format!("the GPUs cannot share memory: {}", describe(admitted)));
            }
        }
    }
    let streams = gpus.iter().map(|gpu| Stream::urgent(&gpu.context)).collect::<Result<Vec<_>>>();
    let streams = streams.map_err(|error| error.to_string())?;
    let contexts: Vec<_> = gpus.iter().map(|gpu| &*gpu.context).collect();
    // Another process may never come, and the GPUs must stay usable meanwhile.
    let gates: Vec<_> =
        by_index(gpus.iter().filter(|_| membership.is_none())).map(|gpu| gpu.context.between_collectives()).collect();
    let (comms, first, places) = match membership {
        None => (nccl.connect(&contexts)?, 0, gpus.len()),
        Some(Membership { id, first, places }) => {
            let id = UniqueId(id.try_into().map_err(|_| "the communicator's id has the wrong length")?);
            (nccl.join(&contexts, id, first, places)?, first, places)
        }
    };
    drop(gates);
    let members = gpus.into_iter().zip(streams).zip(comms).map(|((gpu, stream), comm)| Member { gpu, stream, comm });
    let mut communicator = NcclCommunicator {
        nccl,
        members: members.collect(),
        first,
        places,
        gathers_by_copies: false,
        queue: VecDeque::new(),
        launched: 0,
        last_look: (Instant::now(), false),
        failure: None,
        unused: Vec::new(),
    };
    communicator.test().map_err(|error| format!("a test of NCCL failed: {error}"))?;
    Ok(communicator)
}

/// The order in which the gates of several GPUs are taken.
fn by_index<'a>(gpus: impl Iterator<Item = &'a Arc<Gpu>>) -> impl Iterator<Item = &'a Arc<Gpu>> {
    let mut gpus: Vec<_> = gpus.collect();
    gpus.sort_by_key(|gpu| gpu.index());
    gpus.into_iter()
}

/// An abort frees memory, so it may wait for the whole GPU. It cannot take the gate, whose holder may wait for it.
fn wait_for_aborts(gpus: &[Arc<Gpu>]) -> Result<(), String> {
    let start = Instant::now();
    while let Some(gpu) = gpus.iter().find(|gpu| gpu.aborts.load(Ordering::Acquire) > 0) {
        if start.elapsed() > ABORT_PATIENCE {
            return Err(format!("NCCL has not finished aborting its work on {}", gpu.device()));
        }
        std::thread::sleep(TICK);
    }
    Ok(())
}

impl NcclCommunicator {
    /// Uses no compute stream, so it does not wait for work that is queued.
    fn test(&mut self) -> Result<()> {
        // The factors are small, so that the sums are exact on any number of GPUs.
        let factor = |place: usize| place % TEST_COUNT + 1;
        let numbers = |factor: usize| (1..=TEST_COUNT).map(|number| (number * factor) as f32).collect::<Vec<_>>();
        let part = |(place, Member { gpu, .. }): (usize, &Member)| {
            let upload = || gpu.upload(bytemuck::cast_slice(&numbers(factor(place))), 4 * TEST_COUNT);
            Ok(Part { values: Span::whole(upload()?), sum: Some(upload()?), ready: gpu.uploads.mark()? })
        };
        let parts = (self.first..).zip(&self.members).map(part).collect::<Result<_>>()?;
        self.queue_sum(parts);
        let start = Instant::now();
        let sums = loop {
            match self.advance(Waker::noop())? {
                Some(sums) => break sums,
                None if start.elapsed() > 2 * STALL_PERIOD => return Err(error!(Device, "its sum does not finish")),
                None => std::thread::sleep(TICK),
            }
        };
        let right = numbers((0..self.places).map(factor).sum());
        for sum in sums.into_iter().flatten() {
            if Span::whole(sum).read_now()? != bytemuck::cast_slice::<f32, u8>(&right) {
                return Err(error!(Device, "it gives a wrong sum"));
            }
        }
        Ok(())
    }

    fn queue_sum(&mut self, mut parts: Vec<Part>) {
        let outputs = parts.iter_mut().map(|part| Some(part.sum.take().expect("it is part of a sum"))).collect();
        self.queue_parts(Pattern::Sum(parts[0].values.bytes / size_of::<f32>()), parts, outputs);
    }

    fn queue_parts(&mut self, pattern: Pattern, parts: Vec<Part>, outputs: Vec<Option<Allocation>>) {
        assert!(parts.iter().all(|part| part.values.bytes == parts[0].values.bytes), "the parts have one size");
        let (inputs, ready) = parts.into_iter().map(|part| (Some(part.values), part.ready)).unzip();
        self.push(pattern, inputs, ready, outputs, vec![true; self.members.len()]);
    }

    fn push(
        &mut self,
        pattern: Pattern,
        inputs: Vec<Option<Span>>,
        ready: Vec<Event>,
        outputs: Vec<Option<Allocation>>,
        wanted: Vec<bool>,
    ) {
        let is_own = |(input, member): (&Option<Span>, &Member)| input.iter().all(|x| x.allocation.is_on(&member.gpu));
        assert!(
            inputs.len() == self.members.len() && inputs.iter().zip(&self.members).all(is_own),
            "an input for each GPU"
        );
        if self.queue.is_empty() {
            self.last_look = (Instant::now(), false);
        }
        let ends = inputs.iter().map(|_| OnceLock::new()).collect();
        self.queue.push_back(Collective { pattern, inputs, ready, outputs, wanted, ends });
    }

    /// Memory of so many bytes on each GPU, for its communication stream. Without it, the communicator breaks down: the other
    /// processes are about to launch their shares.
    fn allocate(&mut self, bytes: impl Fn(usize) -> usize) -> Option<Vec<Option<Allocation>>> {
        let mut outputs = Vec::new();
        for (number, Member { gpu, stream, .. }) in self.members.iter().enumerate() {
            let bytes = bytes(number).next_multiple_of(PADDING);
            match (bytes > 0).then(|| gpu.allocate_for(stream, bytes)).transpose() {
                Ok(output) => outputs.push(output),
                Err(error) => {
                    self.failure = Some(error);
                    self.unused.extend(outputs.into_iter().flatten());
                    return None;
                }
            }
        }
        Some(outputs)
    }

    fn advance(&mut self, waker: &Waker) -> Result<Option<Vec<Option<Allocation>>>> {
        self.failure.take().map_or(Ok(()), Err)?;
        if !self.oldest_has_ended()? {
            while self.launched < self.queue.len() && self.launch(&self.queue[self.launched], waker)? {
                self.launched += 1;
            }
            return self.look_for_trouble().map(|()| None);
        }
        self.launched -= 1;
        self.last_look = (Instant::now(), false);
        let Collective { outputs, wanted, .. } = self.queue.pop_front().expect("it has ended");
        Ok(Some(outputs.into_iter().zip(wanted).map(|(output, is_wanted)| output.filter(|_| is_wanted)).collect()))
    }

    fn oldest_has_ended(&self) -> Result<bool> {
        let Some(Collective { ends, .. }) = self.queue.front() else { return Ok(false) };
        let ended = ends.iter().all(|end| end.get().is_some());
        for (member, end) in self.members.iter().zip(ends.iter()) {
            let result = end.get().copied().unwrap_or(CUresult::CUDA_SUCCESS);
            member.gpu.context.judge("finish a collective", result)?;
        }
        Ok(ended)
    }

    /// Returns false, having done nothing, if some GPU is in a call that may wait for all of its work.
    fn launch(&self, collective: &Collective, waker: &Waker) -> Result<bool> {
        let gpus = by_index(self.members.iter().map(|member| &member.gpu));
        let Some(_gates) = gpus.map(|gpu| gpu.context.gate.try_lock_for(GATE_PATIENCE)).collect::<Option<Vec<_>>>()
        else {
            waker.wake_by_ref();
            return Ok(false);
        };
        let Collective { pattern, inputs, ready, outputs, ends, .. } = collective;
        self.members.iter().zip(ready).try_for_each(|(member, ready)| member.stream.follow(ready))?;
        let laps: Vec<_> = self.members.iter().map(|member| member.gpu.begin_stream_work(&member.stream)).collect();
        if matches!(pattern, Pattern::Gather(_)) && outputs.iter().any(Option::is_none) {
            self.copy_pieces(inputs, outputs)?;
        } else {
            let share = |((member, input), output): ((&Member, &Option<Span>), &Option<Allocation>)| Share {
                comm: member.comm,
                input: input.as_ref().map_or(0, Span::address),
                output: output.as_ref().map_or(0, |output| output.address),
                stream: member.stream.raw(),
            };
            let shares: Vec<Share> = self.members.iter().zip(inputs).zip(outputs).map(share).collect();
            // SAFETY: each share's memory is on its member's GPU, and is held until the collective has ended or been aborted.
            unsafe { self.nccl.launch(&self.members[0].gpu.context, &shares, pattern) }.map_err(failure)?;
        }
        let name = match pattern {
            Pattern::Sum(_) => "all_reduce",
            Pattern::Scatter(_) => "reduce_scatter",
            Pattern::Gather(_) => "all_gather",
        };
        for ((number, member), lap) in self.members.iter().enumerate().zip(laps) {
            let bytes = inputs[number].as_ref().map_or(0, |input| input.bytes);
            member.gpu.end_stream_work(lap, &member.stream, Label { stream: "collectives", name, bytes });
            let ends = ends.clone();
            let waker = waker.clone();
            let note_end = move |result| {
                ends[number].get_or_init(|| result);
                waker.wake();
            };
            member.stream.when_done(note_end)?;
        }
        Ok(true)
    }

    /// Has each GPU with an output fetch all the pieces.
    fn copy_pieces(&self, pieces: &[Option<Span>], outputs: &[Option<Allocation>]) -> Result<()> {
        for (Member { gpu, stream, .. }, output) in self.members.iter().zip(outputs) {
            let Some(output) = output else { continue };
            let mut address = output.address;
            for piece in pieces.iter().flatten() {
                // SAFETY: the output has room for all the pieces, and both are held until the copies have ended.
                gpu.context.judge("gather weights", unsafe { peers::copy(piece, gpu, address, stream) })?;
                address += piece.bytes as u64;
            }
        }
        Ok(())
    }

    fn look_for_trouble(&mut self) -> Result<()> {
        let Some(oldest) = self.queue.front() else { return Ok(()) };
        for Member { gpu, comm, .. } in &self.members {
            // SAFETY: communicators leave `members` as they are aborted.
            unsafe { self.nccl.check(&gpu.context, *comm) }.map_err(failure)?;
        }
        let (when, was_ready) = self.last_look;
        // Whether another process's GPUs are ready is not known here.
        if when.elapsed() >= STALL_PERIOD && self.places == self.members.len() {
            if was_ready {
                return Err(failure(format!("it has not finished {STALL_PERIOD:?} after all GPUs were ready")));
            }
            self.last_look = (Instant::now(), oldest.ready.iter().all(Event::is_reached));
        }
        Ok(())
    }

    /// An abort may wait for the others, or for ever on a GPU that hangs, so each gets a thread. Until all have
    /// returned, any GPU's kernel may still write to any part, so each thread holds them all.
    fn abort(&mut self) {
        let nccl = self.nccl;
        let unfinished = Arc::new((std::mem::take(&mut self.queue), std::mem::take(&mut self.unused)));
        for member in self.members.drain(..) {
            let held = unfinished.clone();
            let name = format!("abort<{}>", member.gpu.device());
            member.gpu.aborts.fetch_add(1, Ordering::Relaxed);
            let abort = move || {
                let Member { gpu, stream, comm } = member;
                // SAFETY: this is the last use of the communicator.
                let _ = unsafe { nccl.abort(&gpu.context, comm) };
                let _ = stream.mark().and_then(|end| end.wait());
                gpu.aborts.fetch_sub(1, Ordering::Release);
                drop(held);
            };
            if std::thread::Builder::new().name(name).spawn(abort).is_err() {
                std::mem::forget(unfinished.clone());
            }
        }
    }

    /// NCCL does not say which GPU has failed, so each is asked: after the abort, since until then a call may block.
    fn break_down(&mut self, error: Error) -> Breakdown {
        let gpus: Vec<Arc<Gpu>> = self.members.iter().map(|member| member.gpu.clone()).collect();
        self.abort();
        let loss = |gpu: &Arc<Gpu>| {
            let _ = Event::new(&gpu.context);
            Some(Breakdown { device: gpu.device(), error: gpu.healthy().err()? })
        };
        gpus.iter().find_map(loss).unwrap_or(Breakdown { device: gpus[0].device(), error })
    }
}

fn failure(cause: String) -> Error {
    error!(Engine, "a collective failed: {cause}")
}

impl Communicator for NcclCommunicator {
    fn start(&mut self, parts: Vec<OnDevice>) {
        self.sum(parts);
    }

    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<OnDevice>>, Breakdown> {
        Ok(Collectives::poll(self, waker)?.map(|sums| sums.into_iter().flatten().collect()))
    }
}

impl Collectives for NcclCommunicator {
    fn sum(&mut self, parts: Vec<OnDevice>) {
        self.queue_sum(Part::all(parts));
    }

    fn scatter(&mut self, parts: Vec<OnDevice>, lengths: &[usize]) {
        let (parts, first) = (Part::all(parts), self.first);
        assert!(parts[0].values.bytes == size_of::<f32>() * lengths.iter().sum::<usize>(), "the pieces fill a part");
        if let Some(outputs) = self.allocate(|number| size_of::<f32>() * lengths[first + number]) {
            self.queue_parts(Pattern::Scatter(lengths.into()), parts, outputs);
        }
    }

    fn gather(&mut self, pieces: &[Option<OnDevice>], bytes: &[usize], wanted: &[bool]) {
        let span = |piece: &OnDevice| piece.downcast_ref::<Part>().expect("a CUDA engine has made it").values.clone();
        let inputs: Vec<Option<Span>> = pieces.iter().map(|piece| piece.as_ref().map(span)).collect();
        let sizes = inputs.iter().map(|input| input.as_ref().map_or(0, |input| input.bytes));
        assert!(sizes.eq(bytes[self.first..][..self.members.len()].iter().copied()), "the pieces have their sizes");
        let (total, by_copies) = (bytes.iter().sum(), self.gathers_by_copies);
        if let Some(outputs) = self.allocate(|number| if wanted[number] || !by_copies { total } else { 0 }) {
            self.push(Pattern::Gather(bytes.into()), inputs, Vec::new(), outputs, wanted.into());
        }
    }

    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<Option<OnDevice>>>, Breakdown> {
        let outputs = self.advance(waker).map_err(|error| self.break_down(error))?;
        let placed = |output: Option<Allocation>| output.map(|output| Box::new(output) as OnDevice);
        Ok(outputs.map(|outputs| outputs.into_iter().map(placed).collect()))
    }
}

impl Drop for NcclCommunicator {
    fn drop(&mut self) {
        self.abort();
    }
}
