//! Copies from one GPU to another that do not pass through Consort's host memory.
//!
//! The sender does all of it, on its communication stream, and the receiver gets the memory only once the host has
//! seen the copy end. So no stream waits for another GPU, and one that fails cannot leave garbage in another's tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};

use super::context::{describe, is_sticky};
use super::gpu::{Allocation, Gpu, Span};
use super::stream::{Event, Stream};
use super::timeline::Label;
use crate::devices::{Deferred, FALLBACK};
use crate::{Device, Result};

/// How many words the test of a link sends.
const TEST_WORDS: u32 = 64;

/// A copy has failed its test. The known causes, the driver and the IOMMU, are those of the whole machine.
static BROKEN: AtomicBool = AtomicBool::new(false);

/// Whether a copy stays off the host. Between GPUs that cannot reach each other, the driver stages it there.
pub(in crate::devices) fn is_direct(from: Device, to: Device) -> bool {
    // Until a GPU is open, there may be no driver to ask.
    !BROKEN.load(Ordering::Relaxed) && Gpu::find(from).is_some() && can_reach(from.id().index, to.id().index)
}

fn can_reach(from: u32, to: u32) -> bool {
    let mut can = 0;
    // SAFETY: the call checks the devices, and writes one integer.
    unsafe { sys::cuDeviceCanAccessPeer(&raw mut can, from as i32, to as i32) };
    can == 1
}

impl Gpu {
    /// Copies bytes, as they are after the kernels that have been launched so far, to the start of `capacity` new ones
    /// on another GPU of the same engine. Gives `None` if they must go by way of the host: the receiver then meets its
    /// own problem, if it has one.
    pub(in crate::devices) fn send(
        self: &Arc<Self>,
        source: Span,
        to: u32,
        capacity: usize,
    ) -> Result<Option<Deferred<Allocation>>> {
        let to = if matches!(self.device(), Device::Cuda(_)) { Device::Cuda(to) } else { Device::TchCuda(to) };
        let Some(receiver) = Gpu::find(to) else { return Ok(None) };
        if !self.has_link_to(&receiver)? {
            return Ok(None);
        }
        let copy = PeerCopy::start(source, &self.compute.mark()?, &receiver, capacity)?;
        Ok(copy.ok().map(|copy| Deferred::Later(Box::new(|| copy.finish()))))
    }

    /// Lets `peer` reach this GPU's memory, if the hardware can.
    pub(super) fn admit(&self, peer: &Gpu) -> CUresult {
        if can_reach(peer.index(), self.index()) { self.pool.share_with(peer.index()) } else { CUresult::CUDA_SUCCESS }
    }

    /// Some machines drop copies between GPUs with no error, so each link first carries known data.
    pub(super) fn has_link_to(self: &Arc<Self>, receiver: &Arc<Gpu>) -> Result<bool> {
        if BROKEN.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if receiver.senders.lock().contains(&self.index()) {
            return Ok(true);
        }
        let cause = match self.test_link(receiver)? {
            Verdict::Works => {
                receiver.senders.lock().push(self.index());
                return Ok(true);
            }
            Verdict::Unknown => return Ok(false),
            Verdict::Broken(cause) => cause,
        };
        if !BROKEN.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                target: FALLBACK,
                "a direct copy from {} to {} {cause}, so copies between GPUs go through the host, which is \
                 slow; check the driver's version, and the IOMMU and PCIe ACS settings",
                self.device(),
                receiver.device()
            );
        }
        Ok(false)
    }

    /// An error is this GPU's own.
    fn test_link(self: &Arc<Self>, receiver: &Arc<Gpu>) -> Result<Verdict> {
        // They differ for each sender, since the receiver's pool may give out the memory of an earlier test.
        let words: Vec<u32> = (1..=TEST_WORDS).map(|number| number << 16 | self.index()).collect();
        let known: &[u8] = bytemuck::cast_slice(&words);
        let source = Span::whole(self.upload(known, known.len())?);
        let started = match receiver.admit(self) {
            CUresult::CUDA_SUCCESS => PeerCopy::start(source, &self.uploads.mark()?, receiver, known.len())?,
            refusal => Err(refusal),
        };
        Ok(match started {
            Ok(copy) => match Span::whole(copy.finish()?).read_now() {
                Ok(data) if data == known => Verdict::Works,
                Ok(_) => Verdict::Broken("gives wrong data".into()),
                Err(_) => Verdict::Unknown,
            },
            Err(result) if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY || is_sticky(result) => Verdict::Unknown,
            Err(result) => Verdict::Broken(format!("fails with {}", describe(result))),
        })
    }
}

/// Queues a copy to an address on `receiver`, on a stream of either GPU.
///
/// # Safety
///
/// There is room at `to`, and the memory at both ends stays allocated until the copy has ended.
pub(super) unsafe fn copy(source: &Span, receiver: &Gpu, to: CUdeviceptr, stream: &Stream) -> CUresult {
    let Span { address: from, bytes, .. } = *source;
    let sender = &source.allocation.gpu;
    // SAFETY: the caller's promise is the one that these ask for.
    stream.context.attempt(|| unsafe {
        // With the pool shared, a plain copy is direct. The driver may stage the other kind even then.
        if sender.index() == receiver.index() || can_reach(sender.index(), receiver.index()) {
            sys::cuMemcpyDtoDAsync_v2(to, from, bytes, stream.raw())
        } else {
            sys::cuMemcpyPeerAsync(to, receiver.context.raw(), from, sender.context.raw(), bytes, stream.raw())
        }
    })
}

/// What the test of a link has found.
enum Verdict {
    Works,
    /// With what the copy did.
    Broken(String),
    /// The receiver is full or has failed, which says nothing of the link.
    Unknown,
}

/// A copy that is under way. It holds the memory at both ends.
struct PeerCopy {
    source: Span,
    /// `None` once the copy has finished.
    target: Option<Allocation>,
    copied: Event,
}

impl PeerCopy {
    /// The outer error is the sender's own. The inner one may be the receiver's.
    fn start(source: Span, ready: &Event, receiver: &Arc<Gpu>, capacity: usize) -> Result<Result<Self, CUresult>> {
        assert!(source.bytes <= capacity, "a copy lies within its allocation");
        let sender = source.allocation.gpu.clone();
        let stream = &sender.communication;
        let copied = Event::new(&sender.context)?;
        stream.follow(ready)?;
        let target = match Allocation::new(receiver, capacity, stream) {
            Ok(target) => target,
            Err(result) => return Ok(Err(result)),
        };
        let lap = sender.begin_stream_work(stream);
        // SAFETY: both ranges lie within allocations, which are held until `copied` is reached.
        let result = unsafe { copy(&source, receiver, target.address, stream) };
        sender.end_stream_work(lap, stream, Label { stream: "copies to peers", name: "copy", bytes: source.bytes });
        let copy = Self { source, target: Some(target), copied };
        stream.record(&copy.copied)?;
        Ok(if result == CUresult::CUDA_SUCCESS { Ok(copy) } else { Err(result) })
    }

    fn finish(mut self) -> Result<Allocation> {
        self.copied.wait()?;
        Ok(self.target.take().expect("a copy finishes once"))
    }
}

impl Drop for PeerCopy {
    fn drop(&mut self) {
        // A GPU that is lost has stopped copying.
        if self.target.is_some() && self.source.allocation.gpu.healthy().is_ok() {
            let _ = self.copied.wait();
        }
    }
}
