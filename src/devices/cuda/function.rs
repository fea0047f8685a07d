//! A kernel that is loaded on a GPU, and its launches.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction, CUmodule, CUresult};
use smallvec::SmallVec;

use super::compiler::Compiler;
use super::context::{describe, is_sticky};
use super::gpu::{Allocation, Gpu};
use crate::error::{ensure, error};
use crate::{ErrorKind, Result};

/// The limits of every GPU that CUDA still supports: on groups along each axis, on threads along each, and in all.
const MAX_GROUPS: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
const MAX_THREADS: [usize; 3] = [1024, 1024, 64];
const MAX_GROUP_SIZE: usize = 1024;

/// The threads of a launch.
pub(in crate::devices) struct Grid {
    pub groups: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
}

impl Grid {
    pub(in crate::devices) fn checked(groups: [usize; 3], threads: [usize; 3]) -> Result<Self> {
        let within =
            |sizes: [usize; 3], limits: [usize; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        ensure!(within(groups, MAX_GROUPS), Invalid, "{groups:?} groups are past CUDA's limit of {MAX_GROUPS:?}");
        ensure!(
            within(threads, MAX_THREADS) && threads.iter().product::<usize>() <= MAX_GROUP_SIZE,
            Invalid,
            "a group must have from 1 to {MAX_GROUP_SIZE} threads, and at most {MAX_THREADS:?} along the axes, not {threads:?}"
        );
        Ok(Self { groups: groups.map(|size| size as u32), threads: threads.map(|size| size as u32), shared_bytes: 0 })
    }
}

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

    /// Queues the kernel on the compute stream, with the buffers' addresses and then what `values` point to.
    ///
    /// # Safety
    ///
    /// Those are its parameters, it stays within the buffers and its shared memory, and it ends.
    pub(in crate::devices) unsafe fn launch<'a>(
        &self,
        Grid { groups: [gx, gy, gz], threads: [tx, ty, tz], shared_bytes }: Grid,
        buffers: impl Iterator<Item = &'a Allocation>,
        values: impl IntoIterator<Item = *const c_void>,
    ) -> Result<()> {
        let addresses = buffers.map(|buffer| (&raw const buffer.address).cast());
        let mut parameters: SmallVec<[*const c_void; 12]> = addresses.chain(values).collect();
        let stream = self.gpu.compute.raw();
        let parameters = parameters.as_mut_ptr().cast();
        // SAFETY: the caller's promise is the one that this asks for. The driver only reads the parameters.
        let result = self.gpu.context.attempt(|| unsafe {
            sys::cuLaunchKernel(self.raw, gx, gy, gz, tx, ty, tz, shared_bytes, stream, parameters, null_mut())
        });
        // The driver has queued nothing, so the GPU is as it was.
        let is_refused = result == CUresult::CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
        ensure!(!is_refused, Engine, "the kernel needs more registers than a group of this size can have");
        self.gpu.context.judge("launch a kernel", result)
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
