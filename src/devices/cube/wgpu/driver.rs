//! The engine's driver on wgpu, through cubecl's runtime.
//!
//! Its calls run inline, because the actor is on the runtime's own thread. So a panic in one can be caught here. wgpu
//! reports some failures late, and not against the launch that caused them; those lose the device.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use cubecl::bytes::Bytes;
use cubecl::prelude::{ComputeClient, CubeCount, KernelMetadata, KernelTask, Runtime};
use cubecl::server::{self, KernelArguments};
use cubecl_wgpu::WgpuRuntime;
use wgpu::{ErrorFilter, ErrorScopeGuard};

use super::super::driver::{Driver, Handle, Lap, Launch};
use super::super::gpu::padded;
use super::super::view::{Buffer, Memory};
use super::custom::Pipelines;
use crate::devices::{Block, Deferred, HostBuffer};
use crate::error::error;
use crate::ops::custom::{self, GpuSource};
use crate::{Error, ErrorKind, Result};

/// Uploads are staged in host memory, so after this many bytes the driver waits for them.
const STAGING_LIMIT: usize = 256 << 20;

pub(super) struct WgpuDriver {
    client: &'static ComputeClient<WgpuRuntime>,
    device: wgpu::Device,
    /// They catch the errors of this thread's work, whatever handler the device has. A lack of memory is left to the
    /// default handler, whose panic keeps the buffer that failed out of cubecl's pool.
    scopes: RefCell<Option<[ErrorScopeGuard; 2]>>,
    /// Reading it waits for all earlier work. Unlike cubecl's `sync`, a read fails if the device has been lost.
    fence: server::Handle,
    staged_bytes: Cell<usize>,
    custom: Pipelines,
    lost: Arc<OnceLock<String>>,
}

impl WgpuDriver {
    pub(super) fn new(client: &'static ComputeClient<WgpuRuntime>, device: wgpu::Device, queue: wgpu::Queue) -> Self {
        let custom = Pipelines::new(device.clone(), queue);
        let scopes = RefCell::new(Some(watch(&device)));
        Self {
            client,
            device,
            scopes,
            fence: client.empty(32),
            staged_bytes: Cell::new(0),
            custom,
            lost: Arc::default(),
        }
    }

    /// Hands all work to the hardware, and returns what went wrong in it.
    fn submit(&self) -> Result<(), String> {
        let flushed = caught(|| self.client.flush().map_err(|error| error.to_string()));
        let innermost_first = self.scopes.take().into_iter().flatten().rev();
        let raised: Vec<_> = innermost_first.filter_map(|scope| pollster::block_on(scope.pop())).collect();
        self.scopes.replace(Some(watch(&self.device)));
        raised.first().map_or(flushed, |error| Err(error.to_string()))
    }

    /// If `make` finds no memory, gives back all that is unused and tries once more.
    fn reserve(&self, capacity: usize, make: impl Fn() -> server::Handle) -> Result<Handle> {
        let attempt = || caught(|| Ok(make()));
        let handle = attempt().or_else(|_| {
            self.dispatch()?;
            self.client.memory_cleanup();
            attempt().map_err(|_| error!(OutOfMemory, "out of memory: cannot allocate {capacity} bytes"))
        })?;
        Ok(Box::new(handle))
    }

    fn read(&self, handle: &server::Handle) -> Result<Deferred<Bytes>> {
        let reading = caught(|| Ok(ComputeClient::read_async(self.client, vec![handle.clone()])));
        self.dispatch()?;
        let bytes = handle.size();
        let reading =
            reading.map_err(|_| error!(OutOfMemory, "out of memory: cannot stage a read of {bytes} bytes"))?;
        let lost = self.lost.clone();
        Ok(Deferred::Later(Box::new(move || {
            let read = caught(|| pollster::block_on(reading).map_err(|error| error.to_string()));
            read.map(|mut all| all.remove(0)).map_err(|cause| lose(&lost, cause))
        })))
    }

    /// Only a launch that is timed can fail here, since it is handed to the hardware at once.
    ///
    /// # Safety
    ///
    /// The kernel must stay within its buffers, and end.
    unsafe fn queue(&self, launch: Launch) -> Result<Option<Lap>, String> {
        let Launch { program, groups: [columns, rows], buffers, numbers, is_timed, .. } = launch;
        let mut arguments = KernelArguments::new();
        arguments.buffers.extend(buffers.iter().map(|buffer| handle(buffer).clone().binding()));
        arguments.info = numbers;
        let task = Box::new(KernelTask::<<WgpuRuntime as Runtime>::Compiler, _>::new(program));
        let client = self.client;
        // SAFETY: the caller's promise is the one that this asks for.
        let run = || unsafe { client.launch_unchecked(task, CubeCount::Static(columns, rows, 1), arguments) };
        if !is_timed {
            run();
            return Ok(None);
        }
        let ((), time) = client.profile(run, "kernel").map_err(|error| error.to_string())?;
        Ok(Some(Box::new(|| pollster::block_on(time.resolve()).duration())))
    }
}

impl Driver for WgpuDriver {
    fn healthy(&self) -> Result<()> {
        self.lost.get().map_or(Ok(()), |cause| Err(lose(&self.lost, cause.clone())))
    }

    fn allocate(&self, capacity: usize) -> Result<Handle> {
        self.reserve(capacity, || self.client.empty(capacity))
    }

    fn upload(&self, data: &[u8], capacity: usize) -> Result<Handle> {
        self.staged_bytes.set(self.staged_bytes.get() + capacity);
        if self.staged_bytes.get() > STAGING_LIMIT {
            self.finish()?.wait()?;
            self.dispatch()?;
        }
        let padded = || [data, &vec![0; capacity - data.len()]].concat();
        self.reserve(capacity, || self.client.create(Bytes::from_bytes_vec(padded())))
    }

    fn download(&self, memory: &Memory) -> Result<Deferred<HostBuffer>> {
        let bytes = memory.bytes;
        self.read(handle(memory))?.and_then(move |data| {
            let mut block = Block::new(bytes)?;
            block.bytes_mut().copy_from_slice(&data[..bytes]);
            Ok(Arc::new(block))
        })
    }

    unsafe fn launch(&self, launch: Launch) -> Result<Option<Lap>> {
        if !launch.is_new {
            // SAFETY: the caller's promise is the one that this asks for.
            return unsafe { self.queue(launch) }.map_err(|cause| lose(&self.lost, cause));
        }
        // A first launch is set apart, so that a failure to compile is known to be its own.
        self.dispatch()?;
        let name = launch.program.name();
        // SAFETY: as above.
        let queued = unsafe { self.queue(launch) };
        let submitted = self.submit();
        let launched = queued.and_then(|lap| submitted.map(|()| lap));
        launched.map_err(|cause| error!(Engine, "the kernel `{name}` did not compile: {cause}"))
    }

    fn compile_custom(&self, source: &GpuSource, [inputs, outputs]: [usize; 2]) -> Result<bool> {
        let buffers = inputs + outputs;
        if self.custom.get(source, buffers).is_some() {
            return self.custom.check_writes(source, inputs).map(|()| false);
        }
        self.dispatch()?;
        let pipeline = self.custom.compile(source, buffers);
        self.submit().map_err(|cause| error!(Engine, "the kernel `{}` did not compile: {cause}", source.entry))?;
        self.custom.keep(source, buffers, pipeline)?;
        self.custom.check_writes(source, inputs).map(|()| true)
    }

    /// Each launch is set apart, so that a refusal is known to be its own.
    unsafe fn launch_custom(&self, source: &GpuSource, launch: &custom::Launch, buffers: &[Buffer]) -> Result<()> {
        let pipeline = self.custom.get(source, buffers.len()).expect("it has been compiled");
        self.dispatch()?;
        let resources = buffers.iter().map(|buffer| self.client.get_resource(handle(buffer).clone()));
        let resources =
            resources.collect::<Result<Vec<_>, _>>().map_err(|cause| lose(&self.lost, cause.to_string()))?;
        let bindings = resources.iter().zip(buffers).map(|(resource, buffer)| wgpu::BufferBinding {
            buffer: &resource.resource().buffer,
            offset: resource.resource().offset,
            size: std::num::NonZero::new(padded(buffer.bytes) as u64),
        });
        self.custom.launch(&pipeline, launch, bindings.collect());
        self.submit().map_err(|cause| error!(Engine, "the kernel `{}` was not launched: {cause}", source.entry))
    }

    fn dispatch(&self) -> Result<()> {
        self.healthy()?;
        self.submit().map_err(|cause| lose(&self.lost, cause))
    }

    fn finish(&self) -> Result<Deferred<()>> {
        self.staged_bytes.set(0);
        Ok(self.read(&self.fence)?.map(drop))
    }

    fn cached_bytes(&self) -> usize {
        self.client.memory_usage().map_or(0, |usage| usage.bytes_reserved.saturating_sub(usage.bytes_in_use) as usize)
    }

    fn trim(&self, _: usize) {
        if self.dispatch().is_ok() {
            self.client.memory_cleanup();
        }
    }
}

impl Drop for WgpuDriver {
    /// wgpu panics unless the inner scope ends first.
    fn drop(&mut self) {
        self.scopes.take().into_iter().flatten().rev().for_each(drop);
    }
}

fn handle(memory: &Memory) -> &server::Handle {
    memory.handle.downcast_ref().expect("this driver has made it")
}

fn watch(device: &wgpu::Device) -> [ErrorScopeGuard; 2] {
    [ErrorFilter::Validation, ErrorFilter::Internal].map(|filter| device.push_error_scope(filter))
}

fn lose(lost: &OnceLock<String>, cause: String) -> Error {
    error!(DeviceLost, "the device is lost: {}", lost.get_or_init(|| cause))
}

/// cubecl and wgpu report several failures, a lack of memory among them, only by panicking.
fn caught<T>(call: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|panic| Err(Error::from_panic(ErrorKind::Engine, "the driver", &*panic).to_string()))
}
