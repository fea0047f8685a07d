//! Sums over several GPUs, through NCCL, each on a communication stream of its own.
//!
//! NCCL's kernels wait for ever for a GPU that never comes. So one thread launches a sum on all GPUs or on none, and
//! hands out the results only when all have finished. If one fails, the others are aborted, and nothing else on them
//! has been held up.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUresult;

use super::context::describe;
use super::gpu::{Allocation, Gpu, Span};
use super::nccl::{Comm, Nccl, Share};
use super::stream::{Event, Stream};
use crate::devices::{Breakdown, Communicator, OnDevice};
use crate::error::error;
use crate::{Device, Error, Result};

/// A sum is given up once all of its parts have been ready for between one and two of these.
const STALL_PERIOD: Duration = Duration::from_secs(30);
/// How long a launch waits for a GPU's gate before it looks for failures again.
const GATE_PATIENCE: Duration = Duration::from_millis(20);
/// How long a new communicator waits for old ones on its GPUs to be aborted.
const ABORT_PATIENCE: Duration = Duration::from_secs(30);
/// How often a new communicator looks whether they have been, and then for the result of its test.
const TICK: Duration = Duration::from_millis(1);
/// How many numbers that test sums.
const TEST_COUNT: usize = 64;

/// One GPU's `f32` addend, and the memory for its copy of the sum.
pub(in crate::devices) struct Part {
    addend: Span,
    sum: Allocation,
    ready: Event,
}

impl Part {
    /// The addend is taken as it is after the kernels that have been launched so far.
    pub(in crate::devices) fn new(addend: Span, capacity: usize) -> Result<Self> {
        assert!(addend.bytes <= capacity, "a sum lies within its allocation");
        let gpu = &addend.allocation.gpu;
        Ok(Self { sum: gpu.allocate(capacity)?, ready: gpu.compute.mark()?, addend })
    }
}

struct Member {
    gpu: Arc<Gpu>,
    stream: Stream,
    comm: Comm,
}

struct Sum {
    parts: Vec<Part>,
    /// How each GPU's share has ended.
    ends: Arc<[OnceLock<CUresult>]>,
}

struct NcclCommunicator {
    nccl: &'static Nccl,
    /// In the order of their indices, which is also the order in which their gates are taken.
    members: Vec<Member>,
    /// Oldest first.
    sums: VecDeque<Sum>,
    /// How many of those have been launched.
    launched: usize,
    /// When the oldest sum was last looked at for a stall, and whether all of its parts were ready then.
    last_look: (Instant, bool),
}

/// A communicator over open GPUs, in ascending order, that has summed known numbers rightly; or why there is none.
pub(in crate::devices) fn communicator(devices: &[Device]) -> Result<Box<dyn Communicator>, String> {
    let nccl = Nccl::get()?;
    let find = |&device| Gpu::find(device).ok_or_else(|| format!("{device} is lost, or has no memory pools"));
    let gpus = devices.iter().map(find).collect::<Result<Vec<_>, _>>()?;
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
    let gates: Vec<_> = gpus.iter().map(|gpu| gpu.context.between_collectives()).collect();
    let comms = nccl.connect(&gpus.iter().map(|gpu| &*gpu.context).collect::<Vec<_>>())?;
    drop(gates);
    let members = gpus.into_iter().zip(streams).zip(comms).map(|((gpu, stream), comm)| Member { gpu, stream, comm });
    let mut communicator = NcclCommunicator {
        nccl,
        members: members.collect(),
        sums: VecDeque::new(),
        launched: 0,
        last_look: (Instant::now(), false),
    };
    communicator.test().map_err(|error| format!("a test of NCCL failed: {error}"))?;
    Ok(Box::new(communicator))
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
        let numbers = |factor: usize| (1..=TEST_COUNT).map(|number| (number * factor) as f32).collect::<Vec<_>>();
        let part = |(factor, Member { gpu, .. }): (usize, &Member)| {
            let upload = || gpu.upload(bytemuck::cast_slice(&numbers(factor)), 4 * TEST_COUNT);
            Ok(Part { addend: Span::whole(upload()?), sum: upload()?, ready: gpu.uploads.mark()? })
        };
        let parts = (1..).zip(&self.members).map(part).collect::<Result<_>>()?;
        self.queue(parts);
        let sums = loop {
            match self.advance(Waker::noop())? {
                Some(sums) => break sums,
                None => std::thread::sleep(TICK),
            }
        };
        let right = numbers((1..=self.members.len()).sum());
        for sum in sums {
            if Span::whole(sum).read_now()? != bytemuck::cast_slice::<f32, u8>(&right) {
                return Err(error!(Device, "it gives a wrong sum"));
            }
        }
        Ok(())
    }

    fn queue(&mut self, parts: Vec<Part>) {
        let is_own = |(part, member): (&Part, &Member)| part.sum.is_on(&member.gpu);
        assert!(
            parts.len() == self.members.len() && parts.iter().zip(&self.members).all(is_own),
            "a part for each GPU"
        );
        assert!(parts.iter().all(|part| part.addend.bytes == parts[0].addend.bytes), "the parts have one size");
        if self.sums.is_empty() {
            self.last_look = (Instant::now(), false);
        }
        self.sums.push_back(Sum { ends: parts.iter().map(|_| OnceLock::new()).collect(), parts });
    }

    fn advance(&mut self, waker: &Waker) -> Result<Option<Vec<Allocation>>> {
        if !self.oldest_has_ended()? {
            while self.launched < self.sums.len() && self.launch(&self.sums[self.launched], waker)? {
                self.launched += 1;
            }
            return self.look_for_trouble().map(|()| None);
        }
        self.launched -= 1;
        self.last_look = (Instant::now(), false);
        Ok(self.sums.pop_front().map(|sum| sum.parts.into_iter().map(|part| part.sum).collect()))
    }

    fn oldest_has_ended(&self) -> Result<bool> {
        let Some(Sum { ends, .. }) = self.sums.front() else { return Ok(false) };
        let ended = ends.iter().all(|end| end.get().is_some());
        for (member, end) in self.members.iter().zip(ends.iter()) {
            let result = end.get().copied().unwrap_or(CUresult::CUDA_SUCCESS);
            member.gpu.context.judge("finish an all-reduce", result)?;
        }
        Ok(ended)
    }

    /// Returns false, having done nothing, if some GPU is in a call that may wait for all of its work.
    fn launch(&self, sum: &Sum, waker: &Waker) -> Result<bool> {
        let gates = self.members.iter().map(|member| member.gpu.context.gate.try_lock_for(GATE_PATIENCE));
        let Some(_gates) = gates.collect::<Option<Vec<_>>>() else {
            waker.wake_by_ref();
            return Ok(false);
        };
        let mut shares = Vec::new();
        for (member, part) in self.members.iter().zip(&sum.parts) {
            member.stream.follow(&part.ready)?;
            let stream = member.stream.raw();
            shares.push(Share { comm: member.comm, addend: part.addend.address, sum: part.sum.address, stream });
        }
        let count = sum.parts[0].addend.bytes / size_of::<f32>();
        // SAFETY: each part is on its member's GPU, and is held until its sum has ended or been aborted.
        let launched = unsafe { self.nccl.all_reduce(&self.members[0].gpu.context, &shares, count) };
        launched.map_err(failure)?;
        for (rank, member) in self.members.iter().enumerate() {
            let ends = sum.ends.clone();
            let waker = waker.clone();
            let note_end = move |result| {
                ends[rank].get_or_init(|| result);
                waker.wake();
            };
            member.stream.when_done(note_end)?;
        }
        Ok(true)
    }

    fn look_for_trouble(&mut self) -> Result<()> {
        let Some(oldest) = self.sums.front() else { return Ok(()) };
        for Member { gpu, comm, .. } in &self.members {
            // SAFETY: communicators leave `members` as they are aborted.
            unsafe { self.nccl.check(&gpu.context, *comm) }.map_err(failure)?;
        }
        let (when, was_ready) = self.last_look;
        if when.elapsed() >= STALL_PERIOD {
            if was_ready {
                return Err(failure(format!("it has not finished {STALL_PERIOD:?} after all GPUs were ready")));
            }
            self.last_look = (Instant::now(), oldest.parts.iter().all(|part| part.ready.is_reached()));
        }
        Ok(())
    }

    /// An abort may wait for the others, or for ever on a GPU that hangs, so each gets a thread. Until all have
    /// returned, any GPU's kernel may still write to any part, so each thread holds them all.
    fn abort(&mut self) {
        let nccl = self.nccl;
        let sums = Arc::new(std::mem::take(&mut self.sums));
        for member in self.members.drain(..) {
            let held = sums.clone();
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
                std::mem::forget(sums.clone());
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
    error!(Engine, "an all-reduce failed: {cause}")
}

impl Communicator for NcclCommunicator {
    fn start(&mut self, parts: Vec<OnDevice>) {
        self.queue(parts.into_iter().map(|part| *part.downcast().expect("a CUDA engine has made it")).collect());
    }

    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<OnDevice>>, Breakdown> {
        let sums = self.advance(waker).map_err(|error| self.break_down(error))?;
        Ok(sums.map(|sums| sums.into_iter().map(|sum| Box::new(sum) as OnDevice).collect()))
    }
}

impl Drop for NcclCommunicator {
    fn drop(&mut self) {
        self.abort();
    }
}
