//! The engine's driver on CUDA: cubecl prints each kernel's source, and [`devices::cuda`](cuda) does the rest.
//!
//! `libraries` decides what goes to cuBLASLt and cuDNN, once it has passed its `checks`. `calls` and `flash` make the calls,
//! and `padding` aligns large products.

mod calls;
mod checks;
mod flash;
mod libraries;
mod padding;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use cubecl::Compiler as _;
use cubecl::hash::StableHasher;
use cubecl::prelude::{CubeKernel, ExecutionMode, KernelMetadata};
use cubecl_cpp::cuda::CudaDialect;
use cubecl_cpp::cuda::mma::CudaWmmaCompiler;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler};
use parking_lot::Mutex;

use self::libraries::NvidiaLibraries;
pub(in crate::devices) use self::libraries::report;
use super::CubeEngine;
use super::driver::{Driver, Handle, Lap, Launch};
use super::gpu::{Abilities, Gpu};
use super::kernel::{GROUP, Program};
use super::libraries::Libraries;
use super::view::{Buffer, Memory, View};
use crate::devices::cuda::{self, Allocation, Compiler, Function, Grid, Part, Span};
use crate::devices::{Deferred, EngineOwner, GpuSettings, HostBuffer, Notice, OnDevice};
use crate::error::{ensure, error};
use crate::ops::custom::{self, GpuSource};
use crate::{Device, Result};

pub(in crate::devices) fn open(index: u32, owner: impl EngineOwner) -> Result<()> {
    CubeEngine::open(connect(index)?).map(|engine| owner.serve(engine))
}

fn connect(index: u32) -> Result<Gpu> {
    let memory_bytes = cuda::survey().ok().and_then(|gpus| gpus[index as usize].memory_bytes);
    let compiler = Compiler::for_gpu(index).map_err(|problem| error!(Device, "{problem}"))?;
    let buffer_limit = memory_bytes.map_or(usize::MAX, |bytes| bytes as usize);
    let abilities = Abilities {
        f16: true,
        i64: true,
        narrow_types: true,
        keeps_casts: true,
        timestamps: false,
        buffer_limit,
        max_buffers: usize::MAX,
    };
    let settings = GpuSettings::get()?;
    let gpu = cuda::Gpu::open(index)?;
    let driver = CudaDriver {
        libraries: settings.libraries.then(|| NvidiaLibraries::new(&gpu, settings)),
        gpu,
        compiler,
        kernels: RefCell::default(),
        custom_kernels: RefCell::default(),
        untrimmable_bytes: Cell::new(0),
    };
    Ok(Gpu::new(driver, abilities))
}

/// A kernel in CUDA C++.
struct Source {
    name: String,
    text: String,
    shared_bytes: u32,
}

impl Source {
    fn of(program: &Program) -> Result<Self> {
        /// cubecl names temporaries from one counter for the whole process, which each compilation resets.
        static PRINTING: Mutex<()> = Mutex::new(());
        let definition = program.define();
        let name = definition.options.kernel_name.clone();
        let mut options = CompilationOptions::default();
        // The numbers are then a parameter of the launch, and need no upload.
        options.supports_features.grid_constants = true;
        let mut compiler = CppCompiler::<CudaDialect<CudaWmmaCompiler>>::default();
        let _printing = PRINTING.lock();
        let kernel = compiler.compile(definition, &options, ExecutionMode::Unchecked, program.address_type());
        let kernel = kernel.map_err(|cause| error!(Engine, "the kernel `{name}` did not compile: {cause}"))?;
        Ok(Self { name, text: kernel.to_string(), shared_bytes: kernel.shared_memory_size() as u32 })
    }

    /// cubecl declares types in no fixed order, so the lines are sorted. Their own order is in the program's digest. It
    /// places shared arrays in no fixed order either, and any will do.
    fn identity(&self, program: &Program) -> u128 {
        let mut lines: Vec<&str> = self.text.lines().filter(|line| !line.contains("&dynamic_shared_mem[")).collect();
        lines.sort_unstable();
        StableHasher::hash_one(&(program.digest, self.shared_bytes, lines))
    }
}

struct CudaDriver {
    gpu: Arc<cuda::Gpu>,
    compiler: Compiler,
    libraries: Option<NvidiaLibraries>,
    /// Each one with its bytes of shared memory, by its program's digest.
    kernels: RefCell<HashMap<u128, (Function, u32)>>,
    custom_kernels: RefCell<HashMap<GpuSource, Function>>,
    /// The idle bytes that the last trim left. The pool takes memory in large pieces, and cannot give back part of one.
    untrimmable_bytes: Cell<usize>,
}

impl Driver for CudaDriver {
    fn healthy(&self) -> Result<()> {
        self.gpu.healthy()
    }

    fn allocate(&self, capacity: usize) -> Result<Handle> {
        Ok(Box::new(Arc::new(self.gpu.allocate(capacity)?)))
    }

    fn upload(&self, data: &[u8], capacity: usize) -> Result<Handle> {
        Ok(Box::new(Arc::new(self.gpu.upload(data, capacity)?)))
    }

    fn download(&self, memory: &Memory) -> Result<Deferred<HostBuffer>> {
        self.gpu.download(Span::new(allocation(memory).clone(), 0, memory.bytes))
    }

    fn is_being_read(&self, memory: &Memory) -> bool {
        Arc::strong_count(allocation(memory)) > 1
    }

    unsafe fn launch(&self, Launch { program, groups, buffers, numbers, .. }: Launch) -> Result<Option<Lap>> {
        let mut kernels = self.kernels.borrow_mut();
        let (function, shared_bytes) = match kernels.entry(program.digest) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let build = || -> Result<_> {
                    let source = Source::of(&program)?;
                    let identity = source.identity(&program);
                    let function = Function::build(&self.gpu, &self.compiler, &source.name, &source.text, identity)?;
                    Ok((function, source.shared_bytes))
                };
                place.insert(self.gpu.untimed(build)?)
            }
        };
        let buffers = buffers.iter().map(|buffer| &**allocation(buffer));
        let grid =
            Grid { groups: [groups[0], groups[1], 1], threads: [GROUP as u32, 1, 1], shared_bytes: *shared_bytes };
        // SAFETY: cubecl declares the buffers and then the numbers, as one structure. The rest is the caller's promise.
        unsafe { function.launch(grid, buffers, [numbers.data.as_ptr().cast()]) }.map(|()| None)
    }

    fn compile_custom(&self, source: &GpuSource, _: [usize; 2]) -> Result<bool> {
        let is_new = !self.custom_kernels.borrow().contains_key(source);
        if is_new {
            let identity = StableHasher::hash_one(source);
            let build = || Function::build(&self.gpu, &self.compiler, &source.entry, &source.text, identity);
            let function = self.gpu.untimed(build)?;
            self.custom_kernels.borrow_mut().insert(source.clone(), function);
        }
        Ok(is_new)
    }

    unsafe fn launch_custom(&self, source: &GpuSource, launch: &custom::Launch, buffers: &[Buffer]) -> Result<()> {
        let function = &self.custom_kernels.borrow()[source];
        let grid = Grid::checked(launch.groups, launch.threads)?;
        let buffers = buffers.iter().map(|buffer| &**allocation(buffer));
        let words = launch.words.iter().map(|word| std::ptr::from_ref(word).cast());
        // SAFETY: the caller's promise is the one that this asks for.
        unsafe { function.launch(grid, buffers, words) }
    }

    fn dispatch(&self) -> Result<()> {
        self.healthy()
    }

    fn finish(&self) -> Result<Deferred<()>> {
        self.gpu.finish()
    }

    fn notify(&self, then: Notice) -> Option<Notice> {
        self.gpu.notify(then);
        None
    }

    fn cuda(&self) -> Option<&Arc<cuda::Gpu>> {
        Some(&self.gpu)
    }

    fn libraries(&self) -> Option<&dyn Libraries> {
        Some(self.libraries.as_ref()?)
    }

    fn reaches(&self, device: Device) -> bool {
        matches!(device, Device::Cuda(_))
    }

    fn send(&self, view: &View, to: Device, capacity: usize) -> Result<Option<Deferred<OnDevice>>> {
        let copy = self.gpu.send(span(view), to.id().index, capacity)?;
        Ok(copy.map(|copy| copy.map(|memory| Box::new(memory) as OnDevice)))
    }

    fn contribute(&self, view: &View, capacity: Option<usize>) -> Result<OnDevice> {
        Ok(Box::new(Part::new(span(view), capacity)?))
    }

    fn receive(&self, placed: OnDevice) -> Result<Handle> {
        let memory: Allocation = *placed.downcast().expect("only a CUDA engine places values on a `cuda` device");
        ensure!(memory.is_on(&self.gpu), Device, "the values were sent before the device was reopened");
        Ok(Box::new(Arc::new(memory)))
    }

    fn cached_bytes(&self) -> usize {
        self.gpu.idle_bytes()
    }

    /// A trim waits for the GPU, so one for the sake of a budget is not repeated in vain.
    fn trim(&self, keep: usize) {
        if keep == 0 || self.gpu.idle_bytes() > self.untrimmable_bytes.get() {
            self.gpu.trim(keep);
            let left = self.gpu.idle_bytes();
            self.untrimmable_bytes.set(if left > keep { left } else { 0 });
        }
    }
}

impl Drop for CudaDriver {
    /// Kernels must not be unloaded while they run.
    fn drop(&mut self) {
        self.gpu.trim(0);
    }
}

fn allocation(memory: &Memory) -> &Arc<Allocation> {
    memory.handle.downcast_ref().expect("this driver has made it")
}

fn span(view: &View) -> Span {
    let size = view.dtype.size();
    Span::new(allocation(&view.buffer).clone(), view.layout.offset * size, view.elements() * size)
}
