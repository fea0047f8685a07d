//! Moves libtorch's tensors with the streams, pinned memory and NCCL of [`devices::cuda`](crate::devices::cuda).
//!
//! Both share the GPU's primary context and its default stream. A tensor that leaves is lent as a `Span`, and memory
//! that arrives is adopted as a tensor, so neither is copied on the GPU. Between two GPUs, that has never run on hardware.

use std::sync::{Arc, Once};

use parking_lot::Mutex;
use tch::Tensor;

use super::bindings::runtime;
use super::buffer::Loan;
use super::convert::{explain, kind};
use crate::Result;
use crate::devices::FALLBACK;
use crate::devices::cuda::{Allocation, Gpu, Span};
use crate::error::ensure;
use crate::ops::Spec;

/// The GPU, unless its driver lacks what the bridge needs. libtorch's own copies then do, which block.
pub(super) fn open(index: u32) -> Option<Arc<Gpu>> {
    static WARNING: Once = Once::new();
    let opened = Gpu::beside_libtorch(index).inspect_err(|cause| {
        WARNING.call_once(|| {
            tracing::warn!(
                target: FALLBACK,
                "tch-cuda:{index} waits for each copy and draws random numbers on the host, which is slow: {cause}"
            );
        });
    });
    opened.ok()
}

/// The elements of a view on this GPU, in order. `loan` is that of its buffer, unless nothing else has the tensor.
pub(super) fn lend(gpu: &Arc<Gpu>, x: &Tensor, loan: Option<Loan>) -> Result<Span> {
    let loan = loan.filter(|_| x.is_contiguous());
    let x = gpu.between_collectives(|| x.f_contiguous()).map_err(explain)?;
    let bytes = x.numel() * x.kind().elt_size_in_bytes();
    // SAFETY: the tensor keeps libtorch from reusing its bytes, and the loan keeps the actor from editing them.
    Ok(unsafe { Span::borrowed(gpu, x.data_ptr() as u64, bytes, Mutex::new((x, loan))) })
}

/// A tensor that owns memory which has arrived for it, of at least the spec's bytes.
pub(super) fn adopt(gpu: &Arc<Gpu>, device: tch::Device, memory: Allocation, spec: &Spec) -> Result<Tensor> {
    ensure!(memory.is_on(gpu), Device, "the values were sent before the device was reopened");
    // SAFETY: the allocation is on this device, and nothing else has it. Its free goes behind libtorch's kernels.
    let bytes = unsafe { runtime::adopt(memory.address as *mut u8, spec.bytes(), device, memory) };
    bytes.and_then(|bytes| bytes.f_view_dtype(kind(spec.dtype))).map_err(explain)
}
