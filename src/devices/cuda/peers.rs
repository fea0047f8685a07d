//! Copies from one GPU to another that do not pass through Consort's host memory.
//!
//! The sender does all of it, on its communication stream, and the receiver gets the memory only once the host has
//! seen the copy end. So no stream waits for another GPU, and one that fails cannot leave garbage in another's tensor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{self, CUresult};

use super::context::describe;
use super::gpu::{Allocation, Gpu, Span};
use super::stream::Event;
use crate::Result;
use crate::devices::{Eventually, FALLBACK};

/// How many words the test of a link sends.
const TEST_WORDS: u32 = 64;

/// A copy has failed its test. The known causes, the driver and the IOMMU, are those of the whole machine.
static BROKEN: AtomicBool = AtomicBool::new(false);

/// Whether a copy stays off the host. Between GPUs that cannot reach each other, the driver stages it there.
pub(in crate::devices) fn is_direct(from: u32, to: u32) -> bool {
    !BROKEN.load(Ordering::Relaxed) && can_reach(from, to)
}

fn can_reach(from: u32, to: u32) -> bool {
    let mut can = 0;
    // SAFETY: the call checks the devices, and writes one integer.
    unsafe { sys::cuDeviceCanAccessPeer(&raw mut can, from as i32, to as i32) };
    can == 1
}

impl Gpu {
    /// Copies bytes, as they are after the kernels that have been launched so far, to the start of `capacity` new ones
    /// on another GPU. Gives `None` if they must go by way of the host: the receiver then meets its own problem, if it
    /// has one.
    pub(in crate::devices) fn send(
        self: &Arc<Self>,
        source: Span,
        to: u32,
        capacity: usize,
    ) -> Result<Option<Eventually<Allocation>>> {
        let Some(receiver) = Gpu::find(to) else { return Ok(None) };
        if !self.has_link_to(&receiver)? {
            return Ok(None);
        }
        let copy = PeerCopy::start(source, &self.compute.mark()?, &receiver, capacity)?;
        Ok(copy.ok().map(|copy| Eventually::Later(Box::new(|| copy.finish()))))
    }

    /// Lets `peer` reach this GPU's memory, if the hardware can.
    pub(super) fn admit(&self, peer: &Gpu) -> CUresult {
        if can_reach(peer.index(), self.index()) { self.pool.share_with(peer.index()) } else { CUresult::CUDA_SUCCESS }
    }

    /// Some machines drop copies between GPUs with no error, so each link first carries known data.
    fn has_link_to(self: &Arc<Self>, receiver: &Arc<Gpu>) -> Result<bool> {
        if BROKEN.load(Ordering::Relaxed) {
            return Ok(false);
        }
        if receiver.senders.lock().contains(&self.index()) {
            return Ok(true);
        }
        let Err(cause) = self.test_link(receiver)? else {
            receiver.senders.lock().push(self.index());
            return Ok(true);
        };
        // A receiver that is full, or has failed, says nothing of the link.
        if receiver.allocate(TEST_WORDS as usize * 4).is_ok() && !BROKEN.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                target: FALLBACK,
                "a direct copy from cuda:{} to cuda:{} {cause}, so copies between GPUs go through the host, which is \
                 slow; check the driver's version, and the IOMMU and PCIe ACS settings",
                self.index(),
                receiver.index()
            );
        }
        Ok(false)
    }

    /// The outer error is this GPU's own. The inner one says what the copy did.
    fn test_link(self: &Arc<Self>, receiver: &Arc<Gpu>) -> Result<Result<(), String>> {
        // They differ for each sender, since the receiver's pool may give out the memory of an earlier test.
        let words: Vec<u32> = (1..=TEST_WORDS).map(|number| number << 16 | self.index()).collect();
        let known: &[u8] = bytemuck::cast_slice(&words);
        let source = Span::whole(self.upload(known, known.len())?);
        let admitted = receiver.admit(self);
        if admitted != CUresult::CUDA_SUCCESS {
            return Ok(Err(format!("is not allowed: {}", describe(admitted))));
        }
        let arrived = match PeerCopy::start(source, &self.uploads.mark()?, receiver, known.len())? {
            Ok(copy) => Span::whole(copy.finish()?).read_now(),
            Err(result) => return Ok(Err(format!("fails with {}", describe(result)))),
        };
        Ok(match arrived {
            Ok(data) if data == known => Ok(()),
            Ok(_) => Err("gives wrong data".into()),
            Err(error) => Err(format!("cannot be read: {error}")),
        })
    }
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
        let contexts = [receiver.context.raw(), sender.context.raw()];
        // SAFETY: both ranges lie within allocations, which are held until `copied` is reached.
        let result = sender.context.attempt(|| unsafe {
            sys::cuMemcpyPeerAsync(target.address, contexts[0], source.address, contexts[1], source.bytes, stream.raw())
        });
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
