//! What an actor needs from a device.

use std::any::Any;

use super::{Clock, Device, HostBuffer, Timing};
use crate::Result;
use crate::error::error;
use crate::ops::{DType, Demand, Layout, MapOp, Op, Spec};

/// Buffers and kernels. An engine is built on its actor's thread and never leaves it.
pub(crate) trait Engine {
    /// A cheap handle to device memory, which is freed with the last clone.
    type Buffer: Clone;

    /// Whether it calls into a driver or a library that the process tears down when it exits.
    const FOREIGN: bool;

    /// Whether it runs an [`Op::Chain`].
    const FUSES: bool = false;

    fn supports_dtype(&self, dtype: DType) -> bool;

    /// Whether it has a kernel for a fused operation on these inputs, whose first output is `output`.
    fn has_kernel(&self, op: &Op, inputs: &[Input<Self::Buffer>], output: &Spec) -> bool;

    /// A buffer with any contents.
    fn allocate(&mut self, spec: &Spec) -> Result<Self::Buffer>;

    /// Whether this is the only handle, so that writing to the buffer changes nobody else's value.
    fn is_exclusive(&self, buffer: &Self::Buffer) -> bool;

    fn upload(&mut self, data: HostBuffer, spec: &Spec) -> Result<Self::Buffer>;

    /// The elements of a view, in row-major order. Even if there are none, it comes once they have been computed.
    fn download(&mut self, input: &Input<Self::Buffer>) -> Result<Eventually<HostBuffer>>;

    /// A view's elements for another device: by way of the host, unless the engine can put them there itself.
    fn export(&mut self, input: &Input<Self::Buffer>, _to: Device) -> Result<Eventually<Parcel>> {
        Ok(self.download(input)?.map(Parcel::Host))
    }

    /// Makes a view of `f32` that has elements this device's part of an all-reduce, for a
    /// [`Communicator`](super::Communicator) to start.
    fn contribute(&mut self, _input: &Input<Self::Buffer>) -> Result<Placed> {
        Err(error!(Engine, "this engine has no library for all-reduces"))
    }

    /// Takes what an engine of the same type, or its communicator, has put on this device.
    fn import(&mut self, _placed: Placed, _spec: &Spec) -> Result<Self::Buffer> {
        Err(error!(Engine, "this engine takes values only from the host"))
    }

    /// Fails with the demand's refusal of the first element that it does not allow. The view is not empty.
    fn screen(&mut self, input: &Input<Self::Buffer>, demand: Demand) -> Result<Eventually<()>>;

    /// Runs an operation whose inputs passed its shape rule and its [`Demand`]. At least one output has elements.
    /// An [`Op::Update`] may return an error only before it has changed anything.
    fn execute(&mut self, op: &Op, inputs: &[Input<Self::Buffer>], outputs: &mut [Output<Self::Buffer>]) -> Result<()>;

    /// Runs an elementwise operation on whole buffers, which all have the output's `spec` and may be empty. An input
    /// that is `None` is in the output.
    fn map(
        &mut self,
        op: MapOp,
        inputs: [Option<&Self::Buffer>; 2],
        output: &mut Self::Buffer,
        spec: &Spec,
    ) -> Result<()> {
        if spec.bytes() == 0 {
            return Ok(());
        }
        let layout = Layout::dense(spec.shape);
        let inputs = inputs.map(|buffer| Input { buffer, dtype: spec.dtype, layout: &layout });
        let mut outputs = [Output { buffer: output.clone(), spec }];
        self.execute(&op.into(), &inputs[..op.inputs()], &mut outputs)?;
        *output = outputs[0].buffer.clone();
        Ok(())
    }

    /// Told `true` when the actor takes up work, and `false` when its mailbox has run dry.
    fn set_busy(&mut self, busy: bool);

    /// Comes when the hardware has finished everything so far.
    fn finish(&mut self) -> Result<Eventually<()>>;

    /// Starts to measure the work that follows. An engine whose work is done when its calls return has nothing to do.
    fn start_timing(&mut self) -> Result<()> {
        Ok(())
    }

    fn stop_timing(&mut self) -> Result<Eventually<Timing>> {
        Ok(Timing::by(Clock::Host).into())
    }

    /// Memory that is kept for reuse.
    fn cached_bytes(&self) -> usize;

    /// Gives back such memory, until no more than `keep` bytes are left if it can.
    fn trim(&mut self, _keep: usize) {}
}

/// Something on a device, which only its own kind of engine can use.
pub(crate) type Placed = Box<dyn Any + Send>;

/// Values between two actors.
pub(crate) enum Parcel {
    Host(HostBuffer),
    /// Already on the device that is to have them.
    Placed(Placed),
}

/// An answer that the hardware may still be working on.
pub(crate) enum Eventually<T> {
    Now(T),
    /// Blocks until the answer is there. It is called on another thread, while the engine goes on.
    #[cfg_attr(
        not(any(feature = "wgpu", feature = "cuda", feature = "fault-injection")),
        allow(dead_code, reason = "only GPU engines answer later")
    )]
    Later(Box<dyn FnOnce() -> Result<T> + Send>),
}

impl<T: 'static> Eventually<T> {
    pub(super) fn map<U: 'static>(self, convert: fn(T) -> U) -> Eventually<U> {
        match self {
            Self::Now(answer) => Eventually::Now(convert(answer)),
            Self::Later(wait) => Eventually::Later(Box::new(move || wait().map(convert))),
        }
    }

    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    pub(super) fn and_then<U>(self, next: impl FnOnce(T) -> Result<U> + Send + 'static) -> Result<Eventually<U>> {
        match self {
            Self::Now(answer) => next(answer).map(Eventually::Now),
            Self::Later(wait) => Ok(Eventually::Later(Box::new(move || wait().and_then(next)))),
        }
    }

    #[cfg(any(feature = "wgpu", feature = "cuda"))]
    pub(super) fn wait(self) -> Result<T> {
        match self {
            Self::Now(answer) => Ok(answer),
            Self::Later(wait) => wait(),
        }
    }
}

pub(crate) struct Input<'a, B> {
    /// `None` if the values are in an output, to be overwritten: the first output of an elementwise operation, or
    /// else the output with this input's number.
    pub buffer: Option<&'a B>,
    pub dtype: DType,
    pub layout: &'a Layout,
}

impl<B> Input<'_, B> {
    /// The buffer that holds the values of the operation's input with this number.
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
    pub(super) fn home<'a>(&'a self, op: &Op, number: usize, outputs: &'a [Output<B>]) -> &'a B {
        self.buffer.unwrap_or_else(|| &outputs[if op.is_elementwise() { 0 } else { number }].buffer)
    }

    pub(crate) fn spec(&self) -> Spec {
        Spec { dtype: self.dtype, shape: self.layout.shape }
    }
}

pub(crate) struct Output<'a, B> {
    /// Nothing else reads it. The engine may write into it, or put another buffer in its place.
    pub buffer: B,
    pub spec: &'a Spec,
}
