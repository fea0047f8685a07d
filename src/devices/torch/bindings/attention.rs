//! libtorch's fused attention kernels, and their gradients.

use std::ffi::c_void;
use std::ptr::NonNull;

use tch::Tensor;

use super::{Handle, Outcome, Place, Thrown, results};

unsafe extern "C" {
    fn consort_attention(results: &[Place; 2], call: &RawCall, saved: &mut Option<NonNull<c_void>>) -> Thrown;
    fn consort_attention_backward(grads: &[Place; 3], call: &RawCall, saved: NonNull<c_void>, grad: Handle) -> Thrown;
    fn consort_attention_forget(saved: NonNull<c_void>);
}

/// Attention as libtorch's kernels take it.
pub(crate) struct Call {
    /// Query, key, value, and a bias of the scores' shape that may be undefined.
    pub operands: [Tensor; 4],
    pub scale: f64,
    /// The probability of the kernel's own dropout, which `seed` decides.
    pub dropout: f64,
    pub seed: u64,
    /// Aligned with the first key.
    pub causal: bool,
}

#[repr(C)]
struct RawCall {
    operands: [Handle; 4],
    scale: f64,
    dropout: f64,
    seed: u64,
    causal: bool,
}

/// What a forward kernel leaves for its gradient: which one it was, its results, and the state of its dropout.
pub(crate) struct Saved(NonNull<c_void>);

impl Drop for Saved {
    fn drop(&mut self) {
        // SAFETY: `consort_attention` has made it, and it is not used again.
        unsafe { consort_attention_forget(self.0) }
    }
}

impl Call {
    fn raw(&self) -> RawCall {
        let Self { scale, dropout, seed, causal, .. } = *self;
        RawCall { operands: self.operands.each_ref().map(Tensor::as_ptr), scale, dropout, seed, causal }
    }

    /// The output and the log-sum-exp, if a kernel takes the call. The log-sum-exp may be padded, or have a fourth
    /// dimension. The device is the CPU or a CUDA one.
    pub(crate) fn forward(&self) -> Outcome<Option<([Tensor; 2], Saved)>> {
        let mut saved = None;
        // SAFETY: the tensors are alive for the call, which writes one pointer.
        let outputs = unsafe { results(|outputs| consort_attention(outputs, &self.raw(), &mut saved))? };
        Ok(saved.map(|saved| (outputs, Saved(saved))))
    }

    /// The gradients of query, key and value. The call is equal to the one that gave `saved`.
    pub(crate) fn backward(&self, saved: &Saved, grad: &Tensor) -> Outcome<[Tensor; 3]> {
        // SAFETY: the tensors and what was saved are alive for the call.
        unsafe { results(|grads| consort_attention_backward(grads, &self.raw(), saved.0, grad.as_ptr())) }
    }
}
