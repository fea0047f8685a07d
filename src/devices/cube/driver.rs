//! What the engine needs from the API under it: memory, copies and launches.

use std::any::Any;
use std::time::Duration;

use cubecl::server::MetadataBindingInfo;

use super::kernel::Program;
use super::libraries::Libraries;
use super::view::{Buffer, Memory, View};
use crate::devices::{Deferred, HostBuffer, Notice, OnDevice};
use crate::error::error;
use crate::ops::custom::{self, GpuSource};
use crate::{Device, Result};

/// A driver's own kind of memory, which is freed when this is dropped.
pub(super) type Handle = Box<dyn Any>;

/// Blocks until a kernel has run, and tells how long it took.
pub(super) type Lap = Box<dyn FnOnce() -> Duration + Send>;

pub(super) struct Launch<'a> {
    pub program: Program,
    pub groups: [u32; 2],
    pub buffers: &'a [Buffer],
    /// The numbers that it is given, as cubecl lays them out.
    pub numbers: MetadataBindingInfo,
    /// The program has never run here, so it may have to be compiled.
    #[cfg_attr(not(feature = "wgpu"), allow(dead_code, reason = "CUDA's driver knows its own kernels"))]
    pub is_new: bool,
    /// A [`Lap`] is wanted.
    #[cfg_attr(not(feature = "wgpu"), allow(dead_code, reason = "only wgpu has timestamps"))]
    pub is_timed: bool,
}

/// Work runs in the order of the calls. A failure that leaves nobody able to tell which values are right loses the
/// device: it is then the answer of every call.
pub(super) trait Driver {
    fn healthy(&self) -> Result<()>;

    fn allocate(&self, capacity: usize) -> Result<Handle>;

    /// Memory of `capacity` bytes that starts with `data`.
    fn upload(&self, data: &[u8], capacity: usize) -> Result<Handle>;

    /// The memory's bytes, of which there is at least one, without its padding.
    fn download(&self, memory: &Memory) -> Result<Deferred<HostBuffer>>;

    /// Whether a copy that is under way still reads the memory.
    fn is_being_read(&self, _memory: &Memory) -> bool {
        false
    }

    /// # Safety
    ///
    /// The kernel must stay within its buffers, and end.
    unsafe fn launch(&self, launch: Launch) -> Result<Option<Lap>>;

    /// Compiles a user's kernel on this many inputs and outputs, unless it has been compiled. Returns whether it was new.
    fn compile_custom(&self, source: &GpuSource, counts: [usize; 2]) -> Result<bool>;

    /// Launches such a kernel. A launch that the device cannot take is an error, and leaves the device as it was.
    ///
    /// # Safety
    ///
    /// Unless the driver checks it, the kernel must take these arguments, stay within its buffers, and end.
    unsafe fn launch_custom(&self, source: &GpuSource, launch: &custom::Launch, buffers: &[Buffer]) -> Result<()>;

    /// Makes sure that all work is on its way to the hardware.
    fn dispatch(&self) -> Result<()>;

    /// Comes when all work so far has finished.
    fn finish(&self) -> Result<Deferred<()>>;

    /// As [`Engine::notify`](crate::devices::Engine::notify).
    fn notify(&self, then: Notice) -> Option<Notice> {
        Some(then)
    }

    /// The GPU, if it is NVIDIA's own driver that runs it. That times all of an operation's work, the libraries' too.
    #[cfg(feature = "cuda")]
    fn cuda(&self) -> Option<&std::sync::Arc<crate::devices::cuda::Gpu>> {
        None
    }

    /// What may run products, convolutions and attention in place of our kernels.
    fn libraries(&self) -> Option<&dyn Libraries> {
        None
    }

    /// Whether a device is of a kind that it can [`send`](Self::send) to.
    fn reaches(&self, _device: Device) -> bool {
        false
    }

    /// Copies a contiguous view to the start of `capacity` new bytes on such a device. Gives `None` if the values must
    /// go by way of the host after all.
    fn send(&self, _view: &View, _to: Device, _capacity: usize) -> Result<Option<Deferred<OnDevice>>> {
        Ok(None)
    }

    /// Makes a contiguous view of `f32` a part of an all-reduce, whose result gets `capacity` bytes.
    fn contribute(&self, _view: &View, _capacity: Option<usize>) -> Result<OnDevice> {
        Err(error!(Engine, "this engine has no library for all-reduces"))
    }

    /// Takes the memory that a copy or an all-reduce has filled.
    fn receive(&self, _placed: OnDevice) -> Result<Handle> {
        Err(error!(Engine, "this engine takes values only from the host"))
    }

    fn cached_bytes(&self) -> usize;

    /// Gives back unused memory, until no more than `keep` bytes are left if it can.
    fn trim(&self, keep: usize);
}
