//! The engine as it is on Metal, on a driver that only writes each kernel's WGSL, for tests to validate.

use std::sync::Arc;

use cubecl::Compiler;
use cubecl::prelude::{CubeKernel, ExecutionMode, KernelMetadata};
use cubecl_wgpu::WgslCompiler;
use wgpu::Backend;

use super::super::CubeEngine;
use super::super::driver::{Driver, Handle, Lap, Launch};
use super::super::gpu::{Abilities, Gpu};
use super::super::view::{Buffer, Memory};
use super::max_buffers;
use crate::Result;
use crate::devices::{Block, Deferred, Engine, HostBuffer};
use crate::error::error;
use crate::ops::custom::{self, GpuSource};

/// The limit on storage buffers that wgpu reports for every Metal device.
const METAL_BINDINGS: u32 = 31;

/// An engine that computes nothing and reads as zeros. `inspect` gets each new kernel's name and source.
pub(in crate::devices) fn engine(inspect: fn(&str, &str)) -> impl Engine {
    let abilities = Abilities {
        f16: true,
        i64: true,
        narrow_types: false,
        keeps_casts: false,
        timestamps: false,
        buffer_limit: 1 << 30,
        max_buffers: max_buffers(Backend::Metal, METAL_BINDINGS),
    };
    CubeEngine { gpu: Gpu::new(DryRun { inspect }, abilities) }
}

struct DryRun {
    inspect: fn(&str, &str),
}

impl Driver for DryRun {
    fn healthy(&self) -> Result<()> {
        Ok(())
    }

    fn allocate(&self, _: usize) -> Result<Handle> {
        Ok(Box::new(()))
    }

    fn upload(&self, _: &[u8], capacity: usize) -> Result<Handle> {
        self.allocate(capacity)
    }

    fn download(&self, memory: &Memory) -> Result<Deferred<HostBuffer>> {
        let mut block = Block::new(memory.bytes)?;
        block.bytes_mut().fill(0);
        Ok(Deferred::Now(Arc::new(block)))
    }

    unsafe fn launch(&self, Launch { program, is_new, .. }: Launch) -> Result<Option<Lap>> {
        if is_new {
            let options = cubecl::WgpuCompilationOptions { supports_u64: true, ..Default::default() };
            let shader = WgslCompiler::default()
                .compile(program.define(), &options, ExecutionMode::Unchecked, program.address_type())
                .map_err(|cause| error!(Engine, "the kernel `{}` did not compile: {cause}", program.name()))?;
            (self.inspect)(program.name(), &shader.to_string());
        }
        Ok(None)
    }

    fn compile_custom(&self, _: &GpuSource, _: [usize; 2]) -> Result<bool> {
        Err(error!(Engine, "a dry run takes no kernels of users"))
    }

    unsafe fn launch_custom(&self, _: &GpuSource, _: &custom::Launch, _: &[Buffer]) -> Result<()> {
        unreachable!("none has been compiled")
    }

    fn dispatch(&self) -> Result<()> {
        Ok(())
    }

    fn finish(&self) -> Result<Deferred<()>> {
        Ok(Deferred::Now(()))
    }

    fn cached_bytes(&self) -> usize {
        0
    }

    fn trim(&self, _: usize) {}
}
