//! Finds and opens Vulkan and Metal devices through wgpu, and adopts an application's own.

mod custom;
mod driver;
#[cfg(feature = "fault-injection")]
pub(in crate::devices) mod dry_run;

use std::sync::{Arc, LazyLock};

use cubecl::prelude::{ComputeClient, Runtime};
use cubecl_wgpu::{RuntimeOptions, WgpuRuntime, WgpuSetup};
use parking_lot::Mutex;
use wgpu::{Adapter, Backend, DeviceType, Features, Instance};

use self::driver::WgpuDriver;
use super::CubeEngine;
use super::gpu::{Abilities, Gpu};
use super::kernel::GROUP;
use crate::devices::EngineOwner;
use crate::devices::discovery::{Hardware, Survey};
use crate::error::{ensure, error};
use crate::{Device, Result};

const BACKEND: Backend = if cfg!(target_vendor = "apple") { Backend::Metal } else { Backend::Vulkan };

struct Entry {
    instance: Instance,
    adapter: Adapter,
    hardware: Hardware,
    /// An application's own device.
    adopted: Option<(wgpu::Device, wgpu::Queue)>,
}

impl Entry {
    fn new(instance: &Instance, adapter: &Adapter, adopted: Option<(wgpu::Device, wgpu::Queue)>) -> Arc<Self> {
        let info = adapter.get_info();
        let software = info.device_type == DeviceType::Cpu;
        let hardware = Hardware { name: info.name, memory_bytes: memory_bytes(adapter), software };
        Arc::new(Self { instance: instance.clone(), adapter: adapter.clone(), hardware, adopted })
    }
}

/// The machine's adapters, the best first, and then the devices that have been adopted.
static ENTRIES: LazyLock<Mutex<Vec<Arc<Entry>>>> = LazyLock::new(|| {
    let (backends, flags) = (BACKEND.into(), wgpu::InstanceFlags::empty().with_env());
    let instance = Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags,
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut adapters = pollster::block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    Mutex::new(adapters.iter().map(|adapter| Entry::new(&instance, adapter, None)).collect())
});

/// The largest heap that is the device's own. wgpu does not tell, so Vulkan is asked.
#[cfg(not(target_vendor = "apple"))]
fn memory_bytes(adapter: &Adapter) -> Option<u64> {
    const DEVICE_LOCAL: u32 = 1;
    // SAFETY: the handles are alive for the call, which only reads the device's properties.
    let memory = unsafe {
        let adapter = adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
        adapter.shared_instance().raw_instance().get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0).map(|heap| heap.size).max()
}

#[cfg(target_vendor = "apple")]
fn memory_bytes(_: &Adapter) -> Option<u64> {
    None
}

fn named(index: usize) -> Device {
    if BACKEND == Backend::Metal { Device::Metal(index as u32) } else { Device::Vulkan(index as u32) }
}

pub(in crate::devices) fn survey(device: Device) -> Survey {
    if device.id().kind != named(0).id().kind {
        return Err("wgpu uses Metal on this system; write `metal`".into());
    }
    match &**ENTRIES.lock() {
        [] if BACKEND == Backend::Metal => Err("Metal offers no GPU here".into()),
        [] => Err("no Vulkan driver offers a device; install your GPU's Vulkan driver and the loader (libvulkan), or \
                   Mesa's software driver for tests"
            .into()),
        entries => Ok(entries.iter().map(|entry| entry.hardware.clone()).collect()),
    }
}

/// Makes an application's own wgpu device a Consort device, so that both work through one queue.
///
/// It gets the next free index after the machine's adapters; adopting it again gives the same one. It computes with
/// `f16` and `i64`, which labels and indices need, only if it was requested with the features `SHADER_F16` and
/// `SHADER_INT64`. Its own limit on storage bindings is the limit on a tensor's size. Its error handler and its
/// device-lost callback stay as they are.
///
/// ```no_run
/// use consort::{Tensor, wgpu};
///
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let instance = wgpu::Instance::default();
/// let adapter = instance.request_adapter(&Default::default()).await?;
/// let required_features = adapter.features() & (wgpu::Features::SHADER_F16 | wgpu::Features::SHADER_INT64);
/// let (device, queue) = adapter.request_device(&wgpu::DeviceDescriptor { required_features, ..Default::default() }).await?;
///
/// let shared = consort::adopt_wgpu(&instance, &adapter, &device, &queue)?;
/// let noise = Tensor::rand([256, 256], shared);
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// If the device is not of the system's own API, Metal on Apple's and otherwise Vulkan, or if its limits are below
/// wgpu's defaults.
pub fn adopt_wgpu(
    instance: &Instance,
    adapter: &Adapter,
    device: &wgpu::Device,
    queue: &wgpu::Queue,
) -> Result<Device> {
    let backend = adapter.get_info().backend;
    ensure!(backend == BACKEND, Device, "cannot adopt a {backend:?} device; request one from the {BACKEND:?} backend");
    check_limits(&device.limits())?;
    let mut entries = ENTRIES.lock();
    // Devices of different instances may compare equal.
    let same =
        |entry: &Arc<Entry>| entry.instance == *instance && entry.adopted.as_ref().is_some_and(|own| own.0 == *device);
    Ok(named(entries.iter().position(same).unwrap_or_else(|| {
        entries.push(Entry::new(instance, adapter, Some((device.clone(), queue.clone()))));
        entries.len() - 1
    })))
}

/// The most bindings that a kernel is given, however many the device allows.
const MAX_BINDINGS: u32 = 128;
/// Metal has 31 slots for buffers. wgpu reports them all, but needs one itself, for the lengths of the others.
const MAX_METAL_BINDINGS: u32 = 30;

/// The most tensors' buffers that a kernel can take, on a device that reports this limit on bindings.
fn max_buffers(backend: Backend, limit: u32) -> usize {
    let most = if backend == Backend::Metal { MAX_METAL_BINDINGS } else { MAX_BINDINGS };
    // One binding holds the launch's numbers.
    limit.min(most) as usize - 1
}

fn check_limits(limits: &wgpu::Limits) -> Result<()> {
    for (name, has, needs) in [
        ("max_compute_invocations_per_workgroup", limits.max_compute_invocations_per_workgroup, GROUP as u32),
        ("max_compute_workgroup_size_x", limits.max_compute_workgroup_size_x, GROUP as u32),
        ("max_compute_workgroup_storage_size", limits.max_compute_workgroup_storage_size, 16_352),
        ("max_compute_workgroups_per_dimension", limits.max_compute_workgroups_per_dimension, 65_535),
        ("max_storage_buffers_per_shader_stage", limits.max_storage_buffers_per_shader_stage, 8),
    ] {
        ensure!(has >= needs, Device, "the device's limit {name} is {has}, and the kernels need {needs}");
    }
    Ok(())
}

fn request(adapter: &Adapter) -> Result<(wgpu::Device, wgpu::Queue)> {
    let mut required_limits = adapter.limits();
    check_limits(&required_limits)?;
    // cubecl makes buffers as large as a binding may be.
    required_limits.max_storage_buffer_binding_size =
        required_limits.max_storage_buffer_binding_size.min(required_limits.max_buffer_size);
    let descriptor = wgpu::DeviceDescriptor {
        label: Some("consort"),
        required_features: adapter.features()
            & (Features::SHADER_F16 | Features::SHADER_INT64 | Features::TIMESTAMP_QUERY),
        required_limits,
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    };
    pollster::block_on(adapter.request_device(&descriptor)).map_err(|cause| error!(Device, "{cause}"))
}

/// Each call gets a client of its own and, unless it is adopted, a new device, so that nothing of a lost one lingers.
fn connect(index: u32) -> Result<(&'static ComputeClient<WgpuRuntime>, Abilities, wgpu::Device, wgpu::Queue)> {
    let entry = ENTRIES.lock()[index as usize].clone();
    let (device, queue) = entry.adopted.clone().map_or_else(|| request(&entry.adapter), Ok)?;
    let (instance, adapter) = (entry.instance.clone(), entry.adapter.clone());
    let setup = WgpuSetup { instance, adapter, device: device.clone(), queue: queue.clone(), backend: BACKEND };
    let client =
        &*Box::leak(Box::new(WgpuRuntime::client(&cubecl_wgpu::init_device(setup, RuntimeOptions::default()))));
    // cubecl goes by what the adapter could do, and an application's device may have asked for less.
    let abilities = Abilities {
        f16: device.features().contains(Features::SHADER_F16),
        i64: device.features().contains(Features::SHADER_INT64),
        narrow_types: false,
        keeps_casts: false,
        timestamps: device.features().contains(Features::TIMESTAMP_QUERY),
        buffer_limit: client.properties().memory.max_page_size as usize,
        max_buffers: max_buffers(BACKEND, device.limits().max_storage_buffers_per_shader_stage),
    };
    Ok((client, abilities, device, queue))
}

/// Runs the actor on cubecl's own thread for the device. There its calls run inline and their panics can be caught,
/// and the thread parks with the actor instead of polling.
pub(in crate::devices) fn open(device: Device, owner: impl EngineOwner) -> Result<()> {
    let (client, abilities, device, queue) = connect(device.id().index)?;
    let serve = || {
        owner.serve(CubeEngine::open(Gpu::new(WgpuDriver::new(client, device, queue), abilities))?);
        // cubecl never ends a client's thread, which would poll for ever if it were let go.
        loop {
            std::thread::park();
        }
    };
    client.exclusive(serve).unwrap_or_else(|_| Err(error!(Device, "cubecl panicked while it opened the device")))
}
