//! Matrix products through cuBLASLt, which is loaded at run time.
//!
//! `problem` restates a [`Gemm`] in the library's terms, `plan` describes that to the library, and `api` binds it.
//! This file owns the handle, keeps the plans, and decides which failures leave the caller another path.

mod api;
mod plan;
mod problem;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::null_mut;
use std::sync::Arc;

use self::api::{Api, Raw, Status};
use self::plan::{Arguments, Plan};
use self::problem::Problem;
use super::Outcome;
use super::context::capability;
use super::gpu::Gpu;
use crate::error::error;
use crate::{DType, Result};

/// The major compute capability from which NVIDIA recommends the larger workspace.
const HOPPER: i32 = 9;
const LARGE_WORKSPACE: usize = 32 << 20;
const SMALL_WORKSPACE: usize = 4 << 20;
/// A training step has far fewer problems. Shapes that keep changing fill the cache, which then starts afresh.
const MAX_PLANS: usize = 4096;

/// A batch of matrices in device memory.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Matrices {
    pub address: u64,
    /// Between matrices, rows and columns, in elements. An operand's first may be 0. One of the other two is 1, and
    /// that of a dimension of size 1 means nothing.
    pub strides: [usize; 3],
}

/// `output = alpha * left x right (+ output) (+ bias)`, for each matrix of a batch. Sums are in `f32`.
#[derive(Clone, Copy, Debug)]
pub(in crate::devices) struct Gemm {
    pub batch: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Of `left` and `right`.
    pub dtype: DType,
    /// `dtype` or `F32`.
    pub output_dtype: DType,
    pub left: Matrices,
    pub right: Matrices,
    pub output: Matrices,
    /// The address of a dense value of `output_dtype` for each column. It is declined unless it is a multiple of 16
    /// and the output is row-major.
    pub bias: Option<u64>,
    pub alpha: f32,
    /// Adds to what the output holds. Otherwise the output is not read.
    pub accumulate: bool,
    /// `F32` operands may be rounded to TF32.
    pub tf32: bool,
    /// Allows any algorithm, even one that rounds the parts of a sum to the output's type.
    pub fastest: bool,
}

/// The library on one GPU. Its handle, which is small, is never destroyed: that would wait for the whole GPU, with the
/// application's own streams and any collective that is stuck.
pub(in crate::devices) struct CublasLt {
    api: &'static Api,
    gpu: Arc<Gpu>,
    handle: Raw,
    workspace_limit: usize,
    /// Each problem's plan, or why the library has refused it.
    plans: RefCell<HashMap<Problem, Result<Plan, String>>>,
}

impl CublasLt {
    /// An error has the cause and the remedy.
    pub(in crate::devices) fn open(gpu: &Arc<Gpu>) -> Result<Self, String> {
        let api = Api::get()?;
        let [major, _] = capability(gpu.index())?;
        let workspace_limit = if major >= HOPPER { LARGE_WORKSPACE } else { SMALL_WORKSPACE };
        let mut handle = null_mut();
        let gate = gpu.context.between_collectives();
        // SAFETY: the call writes one handle.
        let created = call(gpu, || api::check(unsafe { (api.create)(&raw mut handle) }));
        drop(gate);
        created.map_err(|error| error.to_string())?.map_err(|status| {
            let file = api.file.display();
            format!("cuBLASLt ({file}) cannot start: {}; CUBLASLT_LOG_LEVEL=1 makes it say more", api.name(status))
        })?;
        Ok(Self { api, gpu: gpu.clone(), handle, workspace_limit, plans: RefCell::default() })
    }

    /// The version and the file of the library that `open` would use. The driver must have been found.
    pub(in crate::devices) fn describe() -> Result<String, String> {
        let Api { version: [major, minor, patch], file, .. } = Api::get()?;
        Ok(format!("{major}.{minor}.{patch} ({})", file.display()))
    }

    /// Queues the product on the compute stream. An error is a lack of memory, or a product that failed to run.
    ///
    /// # Safety
    ///
    /// The matrices and the bias lie in this GPU's memory, which is freed only on the compute stream, and the output
    /// overlaps none of the others.
    pub(in crate::devices) unsafe fn multiply(&self, gemm: &Gemm) -> Result<Outcome> {
        let (problem, matrices) = match problem::restate(gemm) {
            Ok(restated) => restated,
            Err(reason) => return Ok(Outcome::Declined(reason)),
        };
        let mut plans = self.plans.borrow_mut();
        if !plans.contains_key(&problem) {
            if plans.len() == MAX_PLANS {
                plans.clear();
            }
            plans.insert(problem, self.gpu.with_room(|| self.plan(&problem))?);
        }
        let plan = match plans.get_mut(&problem).expect("the problem has been planned") {
            Ok(plan) => plan,
            Err(reason) => return Ok(Outcome::Declined(reason.clone())),
        };

        // The workspace is freed in the stream's order, after the product. The pool aligns it to 256 bytes, as it must.
        let bytes = plan.workspace_bytes();
        let workspace = (bytes > 0).then(|| self.gpu.allocate(bytes)).transpose()?;
        let arguments = Arguments {
            matrices,
            bias: gemm.bias,
            workspace: workspace.as_ref().map_or(0, |workspace| workspace.address),
            alpha: gemm.alpha,
            beta: if gemm.accumulate { 1.0 } else { 0.0 },
        };
        // The first launch of a kernel loads it, which may wait for the whole GPU.
        let gate = (!plan.has_run).then(|| self.gpu.context.between_collectives());
        // SAFETY: the plan is this handle's, and is for this product. The rest is the caller's promise.
        let ran = call(&self.gpu, || unsafe { plan.run(self.handle, &arguments, self.gpu.compute.raw()) })?;
        drop(gate);
        let Err(status) = ran else { return Ok(Outcome::Queued) };
        let reason = self.refusal(status)?;
        plans.insert(problem, Err(reason.clone()));
        Ok(Outcome::Declined(reason))
    }

    /// The problem's plan, or why the library has none.
    fn plan(&self, problem: &Problem) -> Result<Result<Plan, String>> {
        // The heuristic may load kernels.
        let gate = self.gpu.context.between_collectives();
        // SAFETY: the handle is alive, and `call` makes its context current.
        let planned = call(&self.gpu, || unsafe { Plan::new(self.api, self.handle, problem, self.workspace_limit) })?;
        drop(gate);
        match planned {
            Ok(plan) => Ok(Ok(plan)),
            Err(api::CUBLAS_STATUS_ALLOC_FAILED) => Err(error!(OutOfMemory, "out of memory: cannot plan a product")),
            Err(status) => Ok(Err(format!("cuBLASLt has no algorithm for the product: {}", self.api.name(status)))),
        }
    }

    /// The reason, if a product's status says that the library refused it before queuing anything.
    fn refusal(&self, status: Status) -> Result<String> {
        let name = self.api.name(status);
        match status {
            api::CUBLAS_STATUS_NOT_SUPPORTED | api::CUBLAS_STATUS_ARCH_MISMATCH | api::CUBLAS_STATUS_INVALID_VALUE => {
                Ok(format!("cuBLASLt refuses the product: {name}"))
            }
            api::CUBLAS_STATUS_ALLOC_FAILED => Err(error!(OutOfMemory, "out of memory: cuBLASLt cannot run a product")),
            _ => {
                // The library hides the driver's result. If that was sticky, this call finds it and loses the GPU.
                self.gpu.compute.mark()?;
                Err(error!(Engine, "cuBLASLt failed to run a product: {name}; CUBLASLT_LOG_LEVEL=1 makes it say more"))
            }
        }
    }
}

/// Calls the library with the GPU's context current, which is how the library knows its GPU.
fn call<T>(gpu: &Gpu, work: impl FnOnce() -> T) -> Result<T> {
    gpu.context.call_library("call cuBLASLt", work)
}
