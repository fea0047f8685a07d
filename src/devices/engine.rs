//! What an actor needs from a device.

use std::any::Any;
use std::sync::Arc;

use super::{Clock, Device, HostBuffer, StreamWork, Timing};
use crate::Result;
use crate::error::error;
use crate::ops::{BufferMeta, DType, Layout, Op, Spec, ValueCheck};

/// What an actor must know of an engine to drive it.
#[derive(Clone, Copy)]
pub(crate) struct Capabilities {
    /// It calls into a driver or a library that the process tears down when it exits.
    pub needs_exit_hook: bool,
    /// Its calls may return before the hardware has done their work.
    pub is_asynchronous: bool,
    /// It has a kernel for an [`Op::Chain`].
    pub runs_chains: bool,
    /// It compiles a kernel for each form of an operation, and its bits may depend on what is fused. So what it is
    /// asked to run must not depend on timing.
    pub compiles_kernels: bool,
}

impl Capabilities {
    pub(super) const NONE: Self =
        Self { needs_exit_hook: false, is_asynchronous: false, runs_chains: false, compiles_kernels: false };
}

/// Buffers and kernels. An engine is built on its actor's thread and never leaves it.
///
/// Its methods take `&self` because they may be called again from inside [`execute`](Self::execute), wherever a kernel
/// [gives way](super::interrupt).
pub(crate) trait Engine {
    /// A cheap handle to device memory, which is freed with the last clone.
    type Buffer: Clone;

    const CAPABILITIES: Capabilities;

    fn supports_dtype(&self, dtype: DType) -> bool;

    /// Whether it has a kernel for a fused operation on these inputs, whose first output is `output`.
    fn has_kernel(&self, op: &Op, inputs: &[Input<Self::Buffer>], output: &Spec) -> bool;

    /// A buffer with any contents.
    fn allocate(&self, spec: &Spec) -> Result<Self::Buffer>;

    /// Whether this is the only handle, so that writing to the buffer changes nobody else's value.
    fn is_exclusive(&self, buffer: &Self::Buffer) -> bool;

    fn upload(&self, data: HostBuffer, spec: &Spec) -> Result<Self::Buffer>;

    /// The elements of a view, in row-major order. Even if there are none, it comes once they have been computed.
    fn download(&self, input: &Input<Self::Buffer>) -> Result<Deferred<HostBuffer>>;

    /// A view's elements for another device: by way of the host, unless the engine can put them there itself.
    fn export(&self, input: &Input<Self::Buffer>, _to: Device) -> Result<Deferred<Payload>> {
        Ok(self.download(input)?.map(Payload::Host))
    }

    /// Makes a view that has elements this device's part of a collective, for a [`Communicator`](super::Communicator) to
    /// start. For a sum, the part also has the memory of the result.
    fn contribute(&self, _input: &Input<Self::Buffer>, _is_sum: bool) -> Result<OnDevice> {
        Err(error!(Engine, "this engine has no library for all-reduces"))
    }

    /// Takes what an engine of the same type, or its communicator, has put on this device.
    fn import(&self, _placed: OnDevice, _spec: &Spec) -> Result<Self::Buffer> {
        Err(error!(Engine, "this engine takes values only from the host"))
    }

    /// Fails with the check's refusal of the first element that it does not allow. The view is not empty.
    /// An engine may leave the check to its kernel, if that gives the same error.
    fn validate(&self, input: &Input<Self::Buffer>, check: ValueCheck) -> Result<Deferred<()>>;

    /// Runs an operation whose inputs passed its shape rule and its [`ValueCheck`]. Unless it is a user's, at least one
    /// output has elements.
    /// An [`Op::Update`] may return an error only before it has changed anything.
    fn execute(&self, op: &Op, inputs: &[Input<Self::Buffer>], outputs: &mut [Output<Self::Buffer>]) -> Result<()>;

    /// Told `true` when the actor takes up work, and `false` when its mailbox has run dry.
    fn set_busy(&self, busy: bool);

    /// Comes when the hardware has finished everything so far.
    fn finish(&self) -> Result<Deferred<()>>;

    /// Has `then` called at that moment, with no thread waiting for it; or gives `then` back, if it cannot. If the device
    /// is lost, `then` may never be called.
    fn notify(&self, then: Notice) -> Option<Notice> {
        Some(then)
    }

    /// Starts to measure the work that follows. An engine whose work is done when its calls return has nothing to do.
    fn start_timing(&self) -> Result<()> {
        Ok(())
    }

    /// A timing that comes later is not asked for until the next [`collect_timings`](Self::collect_timings) has come.
    fn stop_timing(&self) -> Result<Deferred<Timing>> {
        Ok(Timing::by(Clock::Host).into())
    }

    /// Comes when the timings so far can be asked for, with the work that has ended on other streams than the kernels'.
    fn collect_timings(&self) -> Result<Deferred<Vec<StreamWork>>> {
        Ok(Deferred::no_stream_work())
    }

    /// Names the calls that follow for the hardware's own profiler, if one is attached, until the result is dropped.
    #[inline(always)]
    fn annotate(&self, _name: impl FnOnce() -> String) -> impl Sized {}

    /// How many kernels it has compiled.
    fn compiled_kernels(&self) -> usize {
        0
    }

    /// Memory that is kept for reuse.
    fn cached_bytes(&self) -> usize;

    /// Gives back such memory, until no more than `keep` bytes are left if it can.
    fn trim(&self, _keep: usize) {}

    /// Whether a [`trim`](Self::trim) holds up other devices, or takes their memory. Then being idle is no reason for
    /// one.
    fn trims_other_devices(&self) -> bool {
        false
    }

    /// Gives back all that it can, at a user's request: also memory that it shares with other devices.
    fn trim_all(&self) {
        self.trim(0);
    }

    /// Notes that these buffers will be read again and again, as a model's weights are.
    fn note_long_lived(&self, _buffers: &[&Self::Buffer]) {}
}

/// It may be called on a thread of the driver's, so it must be quick, and must not use the device.
pub(crate) type Notice = Box<dyn FnOnce() + Send>;

/// Something on a device, which only its own kind of engine can use.
pub(crate) type OnDevice = Box<dyn Any + Send>;

/// Values between two actors.
pub(crate) enum Payload {
    Host(HostBuffer),
    /// Already on the device that is to have them.
    OnDevice(OnDevice),
}

/// An answer that the hardware may still be working on.
pub(crate) enum Deferred<T> {
    Now(T),
    /// Blocks until the answer is there. It is called on another thread, while the engine goes on.
    Later(Box<dyn FnOnce() -> Result<T> + Send>),
}

impl<T: 'static> Deferred<T> {
    pub(crate) fn map<U: 'static>(self, convert: fn(T) -> U) -> Deferred<U> {
        match self {
            Self::Now(answer) => Deferred::Now(convert(answer)),
            Self::Later(wait) => Deferred::Later(Box::new(move || wait().map(convert))),
        }
    }

    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
    pub(super) fn and_then<U>(self, next: impl FnOnce(T) -> Result<U> + Send + 'static) -> Result<Deferred<U>> {
        match self {
            Self::Now(answer) => next(answer).map(Deferred::Now),
            Self::Later(wait) => Ok(Deferred::Later(Box::new(move || wait().and_then(next)))),
        }
    }

    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
    pub(super) fn wait(self) -> Result<T> {
        match self {
            Self::Now(answer) => Ok(answer),
            Self::Later(wait) => wait(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Input<B> {
    /// `None` if the values are in an output, to be overwritten: the first output of an elementwise operation, or
    /// else the output with this input's number.
    pub buffer: Option<B>,
    pub meta: BufferMeta,
    /// `None` for the whole buffer as it was made.
    pub view: Option<Arc<Layout>>,
}

impl<B> Input<B> {
    /// The buffer that holds the values of the operation's input with this number.
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
    pub(super) fn home<'a>(&'a self, op: &Op, number: usize, outputs: &'a [Output<B>]) -> &'a B {
        self.buffer.as_ref().unwrap_or_else(|| &outputs[if op.is_elementwise() { 0 } else { number }].buffer)
    }

    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.meta.spec.dtype
    }

    #[inline]
    pub(crate) fn layout(&self) -> &Layout {
        self.view.as_deref().unwrap_or(&self.meta.layout)
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec { dtype: self.dtype(), shape: self.layout().shape }
    }
}

pub(crate) struct Output<B> {
    /// Nothing else reads it. The engine may write into it, or put another buffer in its place.
    pub buffer: B,
    pub meta: BufferMeta,
}
