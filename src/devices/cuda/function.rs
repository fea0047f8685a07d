//! A kernel that is loaded on a GPU, and its launches.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction, CUmodule, CUresult};
use smallvec::SmallVec;

use super::compiler::Compiler;
use super::context::{describe, is_sticky};
use super::gpu::{Allocation, Gpu};
use crate::error::error;
use crate::{ErrorKind, Result};

pub(in crate::devices) struct Function {
    gpu: Arc<Gpu>,
    module: CUmodule,
    raw: CUfunction,
}

impl Function {
    /// The kernel with this name in `source`: from the cache if `identity` is known there, and otherwise compiled.
    pub(in crate::devices) fn build(
        gpu: &Arc<Gpu>,
        compiler: &Compiler,
        name: &str,
        source: &str,
        identity: u128,
    ) -> Result<Self> {
        let entry = compiler.cache_entry(name, identity);
        match entry.read().map(|code| gpu.with_room(|| Self::load(gpu, name, &code))) {
            Some(Err(error)) if error.kind() == ErrorKind::Engine => tracing::debug!(%error, "the cache is stale"),
            Some(outcome) => return outcome,
            None => {}
        }
        let code =
            compiler.compile(source).map_err(|log| error!(Engine, "the kernel `{name}` did not compile: {log}"))?;
        entry.write(&code);
        gpu.with_room(|| Self::load(gpu, name, &code))
    }

    /// Code that the driver refuses leaves the GPU as it was.
    fn load(gpu: &Arc<Gpu>, name: &str, code: &[u8]) -> Result<Self> {
        let judge = |result| match result {
            CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_OUT_OF_MEMORY => gpu.context.judge("load a kernel", result),
            _ if is_sticky(result) => gpu.context.judge("load a kernel", result),
            _ => Err(error!(Engine, "the driver refuses the kernel `{name}`: {}", describe(result))),
        };
        let symbol = CString::new(name).expect("a kernel's name has no zero");
        let mut function = Self { gpu: gpu.clone(), module: null_mut(), raw: null_mut() };
        let Self { module, raw, .. } = &mut function;
        let gate = gpu.context.between_collectives();
        // SAFETY: the code is all that NVRTC wrote. Each call writes one handle.
        let loaded = gpu.context.attempt(|| unsafe {
            match sys::cuModuleLoadData(module, code.as_ptr().cast()) {
                CUresult::CUDA_SUCCESS => sys::cuModuleGetFunction(raw, *module, symbol.as_ptr()),
                failure => failure,
            }
        });
        drop(gate);
        judge(loaded).map(|()| function)
    }

    /// Queues the kernel on the compute stream, with the buffers' addresses and then `words` as one structure.
    ///
    /// # Safety
    ///
    /// Those are its parameters, it stays within the buffers and its shared memory, and it ends.
    pub(in crate::devices) unsafe fn launch<'a>(
        &self,
        [columns, rows]: [u32; 2],
        threads: u32,
        shared_bytes: u32,
        buffers: impl Iterator<Item = &'a Allocation>,
        words: &[u64],
    ) -> Result<()> {
        let mut parameters: SmallVec<[*const c_void; 12]> =
            buffers.map(|buffer| (&raw const buffer.address).cast()).collect();
        parameters.push(words.as_ptr().cast());
        let stream = self.gpu.compute.raw();
        let parameters = parameters.as_mut_ptr().cast();
        // SAFETY: the caller's promise is the one that this asks for. The driver only reads the parameters.
        self.gpu.context.call("launch a kernel", || unsafe {
            sys::cuLaunchKernel(self.raw, columns, rows, 1, threads, 1, 1, shared_bytes, stream, parameters, null_mut())
        })
    }
}

impl Drop for Function {
    /// Its launches must have ended.
    fn drop(&mut self) {
        if !self.module.is_null() {
            let _gate = self.gpu.context.between_collectives();
            // SAFETY: the handles are not used again.
            self.gpu.context.attempt(|| unsafe { sys::cuModuleUnload(self.module) });
        }
    }
}
