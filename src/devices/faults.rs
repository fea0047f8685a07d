//! Makes devices misbehave, to test how a program copes. Needs the cargo feature `fault-injection`.
//!
//! Any `cpu:N` is a device of its own, so tests that run side by side can each take one.
//!
//! ```
//! use consort::faults::Fault;
//! use consort::{DType, Device, Tensor};
//!
//! let device = Device::Cpu(7);
//! let _fault = Fault::fail("cosmic ray").on("exp").times(1).inject(device);
//! let x = Tensor::zeros([2], DType::F32, device);
//! assert!(x.exp().to_vec::<f32>().is_err());
//! assert_eq!(x.exp().to_vec::<f32>()?, [1.0, 1.0]);
//! # Ok::<(), consort::Error>(())
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::devices::{self, EngineOwner, SimulatedGpu, Simulation};
use crate::error::error;
use crate::{Device, Result};

#[derive(Clone, Debug)]
enum Effect {
    Delay(Duration),
    Fail(String),
    Panic(String),
    Lose,
    Decompose,
    Simulate(Simulation),
    #[cfg(feature = "wgpu")]
    DryRun(fn(&str, &str)),
}

#[derive(Clone, Debug, PartialEq)]
enum Moment {
    Start,
    Operation(Option<String>),
}

impl Moment {
    fn covers(&self, operation: &str) -> bool {
        matches!(self, Self::Operation(name) if name.as_ref().is_none_or(|name| name == operation))
    }
}

/// Something to go wrong. Unless narrowed, it strikes every operation, upload and read that the device runs.
///
/// Operations that are joined into one kernel stay so, and each of them is struck before that kernel runs. An operation
/// that a fault is aimed at is not skipped when its result is dropped.
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is injected"]
pub struct Fault {
    effect: Effect,
    moment: Moment,
    after: usize,
    times: usize,
}

impl Fault {
    fn new(effect: Effect) -> Self {
        Self { effect, moment: Moment::Operation(None), after: 0, times: usize::MAX }
    }

    /// The actor waits first, for this long or until the fault is removed.
    pub fn delay(duration: Duration) -> Self {
        Self::new(Effect::Delay(duration))
    }

    /// The actor stops until the fault is removed.
    pub fn stall() -> Self {
        Self::delay(Duration::MAX)
    }

    /// The engine returns an error with this text.
    pub fn fail(message: impl Into<String>) -> Self {
        Self::new(Effect::Fail(message.into()))
    }

    /// The engine panics with this text.
    pub fn panic(message: impl Into<String>) -> Self {
        Self::new(Effect::Panic(message.into()))
    }

    /// The device is lost, with all its tensors, until it is reopened.
    pub fn lose_device() -> Self {
        Self::new(Effect::Lose)
    }

    /// The engine has no fused kernels, so fused operations run as their decompositions. This cannot be narrowed.
    pub fn no_fused_kernels() -> Self {
        Self::new(Effect::Decompose)
    }

    /// The device computes nothing, and reads as zeros. Each kernel takes `kernel_time`, and data leaves it at
    /// `bytes_per_second`. This measures the runtime alone, with more devices than a machine has. It must be there when
    /// the device's actor starts, and then lasts.
    pub fn simulate(kernel_time: Duration, bytes_per_second: u64) -> Self {
        Self::new(Effect::Simulate(Simulation { kernel_time, bytes_per_second, gpu: None })).on_start()
    }

    /// Makes a [simulated](Self::simulate) device work as a `cuda` one does, with NCCL or without it. Its kernels are
    /// queued, and each takes longer by the time that its arithmetic needs or, if that is more, its memory traffic.
    pub fn like_cuda(mut self, flops_per_second: u64, memory_bytes_per_second: u64, has_nccl: bool) -> Self {
        if let Effect::Simulate(simulation) = &mut self.effect {
            simulation.gpu = Some(SimulatedGpu { flops_per_second, memory_bytes_per_second, has_nccl });
        }
        self
    }

    /// For Consort's own tests. As [`simulate`](Self::simulate), but the device has the GPU engine with Metal's limits,
    /// and passes the name and the WGSL of each new kernel to `inspect`.
    #[cfg(feature = "wgpu")]
    #[doc(hidden)]
    pub fn dry_run_metal(inspect: fn(&str, &str)) -> Self {
        Self::new(Effect::DryRun(inspect)).on_start()
    }

    /// Strikes only the steps of the public operation with this name, such as `"matmul"`, and of its gradient.
    pub fn on(self, operation: impl Into<String>) -> Self {
        Self { moment: Moment::Operation(Some(operation.into())), ..self }
    }

    /// Strikes the start of the device's actor instead of operations.
    pub fn on_start(self) -> Self {
        Self { moment: Moment::Start, ..self }
    }

    /// Lets this many chances pass first.
    pub fn after(self, chances: usize) -> Self {
        Self { after: chances, ..self }
    }

    /// Strikes no more than this many times.
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Puts the fault into a device until the result is dropped. It also strikes work that is already queued.
    pub fn inject(self, device: Device) -> Injected {
        let active = Arc::new(Active { device, fault: self, chances: AtomicUsize::new(0) });
        ACTIVE.lock().push(active.clone());
        COUNT.fetch_add(1, SeqCst);
        Injected(active)
    }
}

#[derive(Debug)]
struct Active {
    device: Device,
    fault: Fault,
    chances: AtomicUsize,
}

static ACTIVE: Mutex<Vec<Arc<Active>>> = Mutex::new(Vec::new());
/// Spares actors the lock while there are no faults.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static REMOVED: Condvar = Condvar::new();

/// A fault in a device. Dropping this removes it.
#[derive(Debug)]
#[must_use = "the fault is removed when this is dropped"]
pub struct Injected(Arc<Active>);

impl Injected {
    /// How many times the fault has struck.
    pub fn strikes(&self) -> usize {
        self.0.chances.load(SeqCst).saturating_sub(self.0.fault.after).min(self.0.fault.times)
    }
}

impl Drop for Injected {
    fn drop(&mut self) {
        ACTIVE.lock().retain(|active| !Arc::ptr_eq(active, &self.0));
        COUNT.fetch_sub(1, SeqCst);
        REMOVED.notify_all();
    }
}

#[inline]
pub(crate) fn any() -> bool {
    COUNT.load(SeqCst) > 0
}

fn active_on(device: Device) -> Vec<Arc<Active>> {
    if !any() {
        return Vec::new();
    }
    ACTIVE.lock().iter().filter(|active| active.device == device).cloned().collect()
}

fn strike(device: Device, now: impl Fn(&Moment) -> bool) -> Result<()> {
    for active in active_on(device) {
        let fault = &active.fault;
        if matches!(fault.effect, Effect::Decompose) || !now(&fault.moment) {
            continue;
        }
        if active.chances.fetch_add(1, SeqCst).checked_sub(fault.after).is_none_or(|strikes| strikes >= fault.times) {
            continue;
        }
        match &fault.effect {
            Effect::Delay(duration) => {
                let present = |faults: &mut Vec<Arc<Active>>| faults.iter().any(|other| Arc::ptr_eq(other, &active));
                match Instant::now().checked_add(*duration) {
                    Some(deadline) => drop(REMOVED.wait_while_until(&mut ACTIVE.lock(), present, deadline)),
                    None => REMOVED.wait_while(&mut ACTIVE.lock(), present),
                }
            }
            Effect::Fail(message) => return Err(error!(Engine, "{message}")),
            Effect::Panic(message) => panic!("{message}"),
            Effect::Lose => return Err(error!(DeviceLost, "the device is lost, by an injected fault")),
            Effect::Decompose | Effect::Simulate(_) => {}
            #[cfg(feature = "wgpu")]
            Effect::DryRun(_) => {}
        }
    }
    Ok(())
}

pub(crate) fn at_start(device: Device) -> Result<()> {
    strike(device, |moment| *moment == Moment::Start)
}

/// Serves `owner` the device's engine, or a simulation.
pub(crate) fn open(device: Device, owner: impl EngineOwner) -> Result<()> {
    for active in active_on(device) {
        match active.fault.effect {
            Effect::Simulate(settings) => owner.serve(settings.engine(device)),
            #[cfg(feature = "wgpu")]
            Effect::DryRun(inspect) => owner.serve(devices::cube::wgpu::dry_run::engine(inspect)),
            _ => continue,
        }
        return Ok(());
    }
    devices::open(device, owner)
}

#[inline]
pub(crate) fn at_operation(device: Device, operation: &str) -> Result<()> {
    if !any() {
        return Ok(());
    }
    strike(device, |moment| moment.covers(operation))
}

/// Whether a fault may strike an operation of this name.
pub(crate) fn aims_at(device: Device, operation: &str) -> bool {
    active_on(device).iter().any(|active| active.fault.moment.covers(operation))
}

pub(crate) fn hides_fused_kernels(device: Device) -> bool {
    let hiding = active_on(device).into_iter().find(|active| matches!(active.fault.effect, Effect::Decompose));
    hiding.inspect(|active| _ = active.chances.fetch_add(1, SeqCst)).is_some()
}
