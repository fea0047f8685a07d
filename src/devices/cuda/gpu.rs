//! An open GPU, and the memory on it.
//!
//! Kernels run on the compute stream, and memory is freed there. Work on any other stream starts behind an event of
//! the compute stream's, and holds the memory that it uses until the host has seen it end. So the compute stream waits
//! for nothing but uploads, and never for another GPU.
//!
//! On `tch-cuda` the compute stream is the one that libtorch launches on, and spans may be of libtorch's memory.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};
use parking_lot::Mutex;

use super::context::Context;
use super::pool::Pool;
use super::staging::Staging;
use super::stream::{Event, Stream};
use super::timeline::Timeline;
use crate::devices::{Block, Deferred, HostBuffer, Notice};
use crate::{Device, ErrorKind, Result};

/// The GPU that each device's latest actor opened.
static OPEN: Mutex<BTreeMap<Device, Weak<Gpu>>> = Mutex::new(BTreeMap::new());

pub(in crate::devices) struct Gpu {
    pub(super) context: Arc<Context>,
    pub(super) compute: Stream,
    pub(super) uploads: Stream,
    downloads: Stream,
    /// For copies to other GPUs.
    pub(super) communication: Stream,
    /// For callbacks, which would hold up the work behind them in any other stream.
    notices: Stream,
    pub(super) pool: Pool,
    pub(super) staging: Staging,
    pub(super) timeline: Timeline,
    /// The GPUs whose copies into the pool have been tested.
    pub(super) senders: Mutex<Vec<u32>>,
    /// How many of its communicators are being aborted.
    pub(super) aborts: AtomicUsize,
}

impl Gpu {
    pub(in crate::devices) fn open(index: u32) -> Result<Arc<Self>> {
        Self::with_compute_stream(Stream::new(&Context::retain(Device::Cuda(index))?)?)
    }

    /// The GPU of `tch-cuda`. A thread that has chosen no other stream runs libtorch's kernels on the default one.
    #[cfg(feature = "tch")]
    pub(in crate::devices) fn beside_libtorch(index: u32) -> Result<Arc<Self>> {
        Self::with_compute_stream(Stream::default_of(&Context::retain(Device::TchCuda(index))?))
    }

    fn with_compute_stream(compute: Stream) -> Result<Arc<Self>> {
        let context = compute.context.clone();
        let gpu = Arc::new(Self {
            compute,
            uploads: Stream::new(&context)?,
            downloads: Stream::new(&context)?,
            communication: Stream::urgent(&context)?,
            notices: Stream::new(&context)?,
            pool: Pool::new(&context)?,
            staging: Staging::default(),
            timeline: Timeline::default(),
            senders: Mutex::default(),
            aborts: AtomicUsize::new(0),
            context,
        });
        OPEN.lock().insert(gpu.device(), Arc::downgrade(&gpu));
        Ok(gpu)
    }

    /// Another actor's GPU, if it is open and works. This opens nothing.
    pub(super) fn find(device: Device) -> Option<Arc<Self>> {
        let gpu = OPEN.lock().get(&device)?.upgrade()?;
        gpu.healthy().is_ok().then_some(gpu)
    }

    pub(super) fn device(&self) -> Device {
        self.context.device
    }

    pub(super) fn index(&self) -> u32 {
        self.context.index
    }

    pub(in crate::devices) fn healthy(&self) -> Result<()> {
        self.context.healthy()
    }

    /// Runs calls of a library that may wait for the whole GPU, as one does to allocate or to load a kernel. `work`
    /// must not use this `Gpu`, except to launch.
    #[cfg(feature = "tch")]
    pub(in crate::devices) fn between_collectives<T>(&self, work: impl FnOnce() -> T) -> T {
        let gate = self.context.between_collectives();
        let outcome = work();
        // A busy actor would otherwise take the gate again before a waiting collective could.
        parking_lot::MutexGuard::unlock_fair(gate);
        outcome
    }

    /// Memory for the kernels that are launched from now on.
    pub(in crate::devices) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        self.allocate_for(&self.compute, bytes)
    }

    pub(super) fn allocate_for(self: &Arc<Self>, stream: &Stream, bytes: usize) -> Result<Allocation> {
        self.with_room(|| {
            Allocation::new(self, bytes, stream).map_err(|result| {
                self.context.judge(&format!("allocate {bytes} bytes"), result).expect_err("it is not a success")
            })
        })
    }

    /// If `work` finds no memory, gives back all that is idle and tries once more.
    pub(super) fn with_room<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        work().or_else(|error| {
            if error.kind() != ErrorKind::OutOfMemory {
                return Err(error);
            }
            self.compute.mark()?.wait()?;
            self.pool.trim(0);
            work()
        })
    }

    /// New memory of `capacity` bytes that starts with `data`. The copy runs beside the kernels that are queued.
    pub(in crate::devices) fn upload(self: &Arc<Self>, data: &[u8], capacity: usize) -> Result<Allocation> {
        let uploaded = Event::new(&self.context)?;
        let allocation = self.allocate_for(&self.uploads, capacity)?;
        let copied = self.staging.upload(data, &allocation, &self.uploads);
        // Even if the copy failed, the free must come after the allocation.
        self.uploads.record(&uploaded)?;
        self.compute.follow(&uploaded)?;
        copied.map(|()| allocation)
    }

    /// The bytes as they are after the kernels that have been launched so far.
    pub(in crate::devices) fn download(&self, source: Span) -> Result<Deferred<HostBuffer>> {
        let computed = self.compute.mark()?;
        Ok(Deferred::Later(Box::new(move || {
            let gpu = &source.allocation.gpu;
            let mut block = Block::new(source.bytes)?;
            gpu.downloads.follow(&computed)?;
            gpu.staging.download(&source, block.bytes_mut(), &gpu.downloads)?;
            Ok(Arc::new(block))
        })))
    }

    /// Comes when the kernels that have been launched so far are done.
    pub(in crate::devices) fn finish(&self) -> Result<Deferred<()>> {
        let computed = self.compute.mark()?;
        Ok(Deferred::Later(Box::new(move || computed.wait())))
    }

    /// Has `then` called when the kernels that have been launched so far are done, or have failed. Nothing waits.
    pub(in crate::devices) fn notify(&self, then: Notice) {
        // A failure loses the device, which its next call reports.
        let _ = self.compute.mark().and_then(|computed| {
            self.notices.follow(&computed)?;
            self.notices.when_done(|_| then())
        });
    }

    pub(in crate::devices) fn idle_bytes(&self) -> usize {
        self.pool.idle_bytes()
    }

    /// Gives back idle device memory past `keep` bytes and, if that is 0, the pinned host memory too.
    pub(in crate::devices) fn trim(&self, keep: usize) {
        if self.finish().and_then(Deferred::wait).is_ok() {
            self.pool.trim(keep);
        }
        if keep == 0 {
            self.staging.release();
        }
    }
}

/// Device memory. Drop it only when no stream but the compute stream can still use it.
pub(in crate::devices) struct Allocation {
    pub(super) gpu: Arc<Gpu>,
    pub(in crate::devices) address: CUdeviceptr,
    pub(super) bytes: usize,
    /// What keeps it alive, if it is not from the pool.
    lender: Option<Box<dyn Send + Sync>>,
}

impl Allocation {
    pub(super) fn new(gpu: &Arc<Gpu>, bytes: usize, stream: &Stream) -> Result<Self, CUresult> {
        Ok(Self { address: gpu.pool.allocate(bytes, stream)?, gpu: gpu.clone(), bytes, lender: None })
    }

    pub(in crate::devices) fn is_on(&self, gpu: &Arc<Gpu>) -> bool {
        Arc::ptr_eq(&self.gpu, gpu)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.lender.is_none() {
            // SAFETY: the address is not used again, and the kernels that use it are ahead of the free in its stream.
            self.gpu.context.attempt(|| unsafe { sys::cuMemFreeAsync(self.address, self.gpu.compute.raw()) });
        }
    }
}

/// Some of an allocation's bytes, which this keeps alive.
#[derive(Clone)]
pub(in crate::devices) struct Span {
    pub(super) allocation: Arc<Allocation>,
    pub(super) address: CUdeviceptr,
    pub(super) bytes: usize,
}

impl Span {
    pub(in crate::devices) fn new(allocation: Arc<Allocation>, offset: usize, bytes: usize) -> Self {
        assert!(offset + bytes <= allocation.bytes, "a span lies within its allocation");
        Self { address: allocation.address + offset as CUdeviceptr, allocation, bytes }
    }

    pub(in crate::devices) fn address(&self) -> CUdeviceptr {
        self.address
    }

    pub(super) fn whole(allocation: Allocation) -> Self {
        let bytes = allocation.bytes;
        Self::new(Arc::new(allocation), 0, bytes)
    }

    /// Memory that is another allocator's. `lender` is dropped, on any thread, once no stream reads the bytes any more.
    ///
    /// # Safety
    ///
    /// The bytes are on this GPU, and stay allocated and unchanged for as long as `lender` lives.
    #[cfg(feature = "tch")]
    pub(in crate::devices) unsafe fn borrowed(
        gpu: &Arc<Gpu>,
        address: CUdeviceptr,
        bytes: usize,
        lender: impl Send + Sync + 'static,
    ) -> Self {
        Self::whole(Allocation { gpu: gpu.clone(), address, bytes, lender: Some(Box::new(lender)) })
    }

    /// Reads bytes that are known to be there, on a stream that has nothing else to wait for.
    pub(super) fn read_now(&self) -> Result<Vec<u8>> {
        let gpu = &self.allocation.gpu;
        let mut data = vec![0; self.bytes];
        gpu.staging.download(self, &mut data, &Stream::new(&gpu.context)?)?;
        Ok(data)
    }
}
