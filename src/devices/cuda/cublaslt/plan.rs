//! The descriptors of one [`Problem`], and the algorithm that the library's heuristic has chosen for it.

use cudarc::driver::sys::CUstream;

use super::api::*;
use super::problem::{Operand, Problem};

pub(super) struct Plan {
    api: &'static Api,
    operation: Descriptor<Operation>,
    /// Of `A`, `B` and `D`.
    layouts: [Descriptor<Layout>; 3],
    choice: Choice,
    /// Its kernels have been launched, so they are loaded.
    pub has_run: bool,
}

/// What may differ between the runs of a plan.
pub(super) struct Arguments {
    /// The addresses of `A`, `B` and `D`.
    pub matrices: [u64; 3],
    pub bias: Option<u64>,
    pub workspace: u64,
    pub alpha: f32,
    pub beta: f32,
}

impl Plan {
    /// Asks for the best algorithm that needs no more workspace than `workspace_limit`.
    ///
    /// # Safety
    ///
    /// `handle` is null, or is alive and its context is current.
    pub(super) unsafe fn new(
        api: &'static Api,
        handle: Raw,
        problem: &Problem,
        workspace_limit: usize,
    ) -> Result<Self, Status> {
        let operation = operation(api, problem)?;
        let layout = |operand| layout(api, operand, problem.batch);
        let layouts = [layout(&problem.a)?, layout(&problem.b)?, layout(&problem.d)?];
        let preference = preference(api, problem, workspace_limit)?;
        let [a, b, d] = layouts.each_ref().map(Descriptor::raw);
        let mut choice = Choice::default();
        let mut found = 0;
        // SAFETY: the descriptors are alive, and the call writes at most one choice and a count. The rest is the
        // caller's promise.
        check(unsafe {
            (api.get_heuristic)(handle, operation.raw(), a, b, d, d, preference.raw(), 1, &mut choice, &mut found)
        })?;
        check(if found == 0 { CUBLAS_STATUS_NOT_SUPPORTED } else { choice.state })?;
        Ok(Self { api, operation, layouts, choice, has_run: false })
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        self.choice.workspace_bytes
    }

    /// Queues `D = alpha op(A) op(B) + beta D + bias`.
    ///
    /// # Safety
    ///
    /// `handle` is the one that made the plan, and its context is current. The arguments are those of the plan's
    /// problem, and their memory is there when `stream` runs the product.
    pub(super) unsafe fn run(&mut self, handle: Raw, arguments: &Arguments, stream: CUstream) -> Result<(), Status> {
        if let Some(bias) = arguments.bias {
            self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias as Address)?;
        }
        let [a, b, d] = arguments.matrices.map(|address| address as Address);
        let [a_layout, b_layout, d_layout] = self.layouts.each_ref().map(Descriptor::raw);
        // SAFETY: the descriptors are alive, and the rest is the caller's promise. The call copies alpha and beta.
        check(unsafe {
            (self.api.matmul)(
                handle,
                self.operation.raw(),
                &arguments.alpha,
                a,
                a_layout,
                b,
                b_layout,
                &arguments.beta,
                d,
                d_layout,
                d,
                d_layout,
                &self.choice.algorithm,
                arguments.workspace as Address,
                self.choice.workspace_bytes,
                stream,
            )
        })?;
        self.has_run = true;
        Ok(())
    }
}

fn operation(api: &'static Api, problem: &Problem) -> Result<Descriptor<Operation>, Status> {
    let mut operation = api.operation(if problem.tf32 { CUBLAS_COMPUTE_32F_FAST_TF32 } else { CUBLAS_COMPUTE_32F })?;
    let transform = |operand: &Operand| if operand.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
    operation.set(CUBLASLT_MATMUL_DESC_TRANSA, transform(&problem.a))?;
    operation.set(CUBLASLT_MATMUL_DESC_TRANSB, transform(&problem.b))?;
    if let Some(alignment) = problem.bias_alignment {
        operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS)?;
        // The heuristic takes only the alignment from this pointer. Each run sets the real one.
        operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, alignment as usize as Address)?;
    }
    Ok(operation)
}

fn layout(api: &'static Api, operand: &Operand, batch: i32) -> Result<Descriptor<Layout>, Status> {
    let mut layout = api.layout(operand.data_type, [operand.rows, operand.columns], operand.leading)?;
    layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)?;
    layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride)?;
    Ok(layout)
}

fn preference(api: &'static Api, problem: &Problem, workspace_limit: usize) -> Result<Descriptor<Preference>, Status> {
    let mut preference = api.preference()?;
    preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_limit as u64)?;
    preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.a.alignment)?;
    preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.b.alignment)?;
    preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.d.alignment)?;
    preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.d.alignment)?;
    if !problem.fastest {
        // A sum that is split then keeps its parts in `f32`, and a second kernel adds them. The other schemes round
        // each part to the output's type. Algorithms that split nothing are always allowed.
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)?;
    }
    Ok(preference)
}
