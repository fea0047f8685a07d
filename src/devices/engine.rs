//! What an actor needs from a device.

use super::HostBuffer;
use crate::Result;
use crate::ops::{DType, Layout, MapOp, Op, Spec};

/// Buffers and kernels. An engine is built on its actor's thread and never leaves it.
pub(crate) trait Engine {
    /// A cheap handle to device memory, which is freed with the last clone.
    type Buffer: Clone;

    fn supports_dtype(&self, dtype: DType) -> bool;

    /// Whether it has a kernel for a fused operation.
    fn has_kernel(&self, op: &Op) -> bool;

    /// A buffer with any contents.
    fn allocate(&mut self, spec: &Spec) -> Result<Self::Buffer>;

    /// Whether this is the only handle, so that writing to the buffer changes nobody else's value.
    fn is_exclusive(&self, buffer: &Self::Buffer) -> bool;

    fn upload(&mut self, data: HostBuffer) -> Result<Self::Buffer>;

    /// The elements of a view, in row-major order.
    fn download(&mut self, buffer: &Self::Buffer, dtype: DType, layout: &Layout) -> Result<HostBuffer>;

    /// Runs an operation whose inputs passed its shape rule. At least one output has elements.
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
    ) -> Result<()>;

    /// Told `true` when the actor takes up work, and `false` when its mailbox has run dry.
    fn set_busy(&mut self, busy: bool);

    /// Waits until the hardware has finished everything so far.
    fn finish(&mut self) -> Result<()>;

    /// Memory that is kept for reuse.
    fn cached_bytes(&self) -> usize;
}

pub(crate) struct Input<'a, B> {
    /// `None` if the values are in an output, to be overwritten: the first output of an elementwise operation, or
    /// else the output with this input's number.
    pub buffer: Option<&'a B>,
    pub dtype: DType,
    pub layout: &'a Layout,
}

pub(crate) struct Output<'a, B> {
    /// Always exclusive.
    pub buffer: B,
    pub spec: &'a Spec,
}
