//! NVIDIA's driver and libraries, behind safe types. They are loaded at run time, so a program starts without them.
//!
//! A [`Gpu`] is an open device: its `context`, its `stream`s and a `pool` of memory. `staging` copies to and from the
//! host, `peers` between GPUs, and `collectives` joins them through `nccl`. `compiler` turns source into a
//! `function`, through `nvrtc`, and `cublaslt` multiplies matrices. `locate` finds the libraries. `timeline` and `nvtx`
//! serve profilers. Nothing here knows of tensors: `cube::cuda` puts the engine's kernels on top.

mod cache;
mod collectives;
mod compiler;
mod context;
mod cublaslt;
mod cudnn;
mod function;
mod gpu;
mod locate;
mod nccl;
mod nvrtc;
mod nvtx;
mod peers;
mod pool;
mod staging;
mod stream;
mod timeline;

use std::sync::LazyLock;

pub(super) use collectives::{Part, collectives, communicator, communicator_id};
pub(super) use compiler::Compiler;
pub(super) use cublaslt::{CublasLt, Gemm, Matrices};
pub(super) use cudnn::{Attention, Convolution, Cudnn, Dropout, Gradients, Operand, Pass, describe as describe_cudnn};
pub(super) use function::{Function, Grid};
pub(super) use gpu::{Allocation, Gpu, Span};
pub(super) use nvtx::Range as NvtxRange;
pub(super) use peers::is_direct;

use super::discovery::Survey;
use super::nvidia;

/// What came of asking one of NVIDIA's libraries for an operation.
#[derive(Debug, PartialEq)]
pub(in crate::devices) enum Outcome {
    Queued,
    /// Nothing was queued, for this reason. The caller takes another path.
    Declined(String),
}

/// The GPUs, if NVRTC can compile for any of them.
pub(super) fn survey() -> Survey {
    static FOUND: LazyLock<Survey> = LazyLock::new(|| {
        let gpus = nvidia::survey()?;
        let compilers: Vec<_> = (0..gpus.len() as u32).map(Compiler::for_gpu).collect();
        match &compilers[0] {
            Err(problem) if compilers.iter().all(Result::is_err) => Err(problem.clone()),
            _ => Ok(gpus),
        }
    });
    FOUND.clone()
}
