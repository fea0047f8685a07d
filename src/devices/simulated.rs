//! An engine that computes nothing, and only takes time; and a library that sums over such engines.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Waker};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use futures_timer::Delay;
use parking_lot::Mutex;

use super::{
    Block, Breakdown, Capabilities, Communicator, Deferred, Device, Engine, HostBuffer, Input, OnDevice, Output,
    Payload,
};
use crate::Result;
use crate::ops::cost::Operands;
use crate::ops::{DType, Op, Spec, ValueCheck};

/// The devices that are linked to each other.
static SIMULATED: Mutex<BTreeMap<Device, Simulation>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Simulation {
    pub kernel_time: Duration,
    pub bytes_per_second: u64,
    pub gpu: Option<SimulatedGpu>,
}

/// What makes a device work as `cuda` does: its kernels are queued, and take as long as their work needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SimulatedGpu {
    pub flops_per_second: u64,
    pub memory_bytes_per_second: u64,
    pub has_nccl: bool,
}

impl Simulation {
    pub(crate) fn engine(self, device: Device) -> impl Engine {
        SIMULATED.lock().insert(device, self);
        let now = Instant::now();
        SimulatedEngine { settings: self, computed: now.into(), link_free: now.into(), zeros: RefCell::default() }
    }
}

pub(super) fn are_gpus(devices: &[Device]) -> bool {
    devices.iter().all(|device| SIMULATED.lock().get(device).is_some_and(|settings| settings.gpu.is_some()))
}

fn time_for(amount: f64, per_second: u64) -> Duration {
    Duration::from_secs_f64(amount / per_second.max(1) as f64)
}

fn at<T: Send + 'static>(time: Instant, answer: T) -> Deferred<T> {
    Deferred::Later(Box::new(move || {
        sleep(time.saturating_duration_since(Instant::now()));
        Ok(answer)
    }))
}

struct SimulatedEngine {
    settings: Simulation,
    /// When the kernels that it has queued will be done.
    computed: Cell<Instant>,
    /// When its one outgoing link will have carried all that it has been given.
    link_free: Cell<Instant>,
    /// A block of each size that has been read.
    zeros: RefCell<Vec<HostBuffer>>,
}

impl SimulatedEngine {
    /// When a view will have crossed the link.
    fn carry(&self, input: &Input<()>) -> Instant {
        let start = self.link_free.get().max(self.computed.get()).max(Instant::now());
        self.link_free.set(start + time_for(input.spec().bytes() as f64, self.settings.bytes_per_second));
        self.link_free.get()
    }
}

impl Engine for SimulatedEngine {
    type Buffer = ();

    const CAPABILITIES: Capabilities = Capabilities::NONE;

    fn supports_dtype(&self, _: DType) -> bool {
        true
    }

    fn has_kernel(&self, _: &Op, _: &[Input<()>], _: &Spec) -> bool {
        true
    }

    fn allocate(&self, _: &Spec) -> Result<()> {
        Ok(())
    }

    fn is_exclusive(&self, _: &()) -> bool {
        true
    }

    fn upload(&self, _: HostBuffer, _: &Spec) -> Result<()> {
        Ok(())
    }

    fn download(&self, input: &Input<()>) -> Result<Deferred<HostBuffer>> {
        let bytes = input.spec().bytes();
        let mut zeros = self.zeros.borrow_mut();
        let data = match zeros.iter().find(|block| block.bytes().len() == bytes) {
            Some(block) => block.clone(),
            None => {
                let mut block = Block::new(bytes)?;
                block.bytes_mut().fill(0);
                zeros.push_mut(Arc::new(block)).clone()
            }
        };
        Ok(at(self.carry(input), data))
    }

    fn export(&self, input: &Input<()>, to: Device) -> Result<Deferred<Payload>> {
        if SIMULATED.lock().contains_key(&to) {
            Ok(at(self.carry(input), Payload::OnDevice(Box::new(()))))
        } else {
            Ok(self.download(input)?.map(Payload::Host))
        }
    }

    fn contribute(&self, input: &Input<()>, _: bool) -> Result<OnDevice> {
        Ok(Box::new(Part { bytes: input.spec().bytes(), ready: self.computed.get() }))
    }

    fn import(&self, _: OnDevice, _: &Spec) -> Result<()> {
        Ok(())
    }

    fn validate(&self, _: &Input<()>, _: ValueCheck) -> Result<Deferred<()>> {
        Ok(Deferred::Now(()))
    }

    fn execute(&self, op: &Op, inputs: &[Input<()>], outputs: &mut [Output<()>]) -> Result<()> {
        let Some(gpu) = self.settings.gpu else {
            sleep(self.settings.kernel_time);
            return Ok(());
        };
        let inputs = inputs.iter().map(|input| (input.dtype(), input.layout())).collect();
        let cost = op.cost(&Operands { inputs, outputs: outputs.iter().map(|output| &output.meta.spec).collect() });
        let arithmetic = time_for(cost.flops as f64, gpu.flops_per_second);
        let traffic = time_for(cost.bytes as f64, gpu.memory_bytes_per_second);
        let start = self.computed.get().max(Instant::now());
        self.computed.set(start + self.settings.kernel_time + arithmetic.max(traffic));
        Ok(())
    }

    fn set_busy(&self, _: bool) {}

    fn finish(&self) -> Result<Deferred<()>> {
        Ok(if self.settings.gpu.is_some() { at(self.computed.get(), ()) } else { Deferred::Now(()) })
    }

    fn cached_bytes(&self) -> usize {
        0
    }
}

/// One device's addend.
struct Part {
    bytes: usize,
    ready: Instant,
}

/// Takes as long as a ring does, in which each of n devices sends 2 (n - 1) / n of the data.
struct Ring {
    size: usize,
    settings: Simulation,
    /// When the sums that have been started will be done.
    free: Instant,
    sums: VecDeque<Delay>,
}

pub(super) fn communicator(devices: &[Device]) -> Result<Box<dyn Communicator>, String> {
    let settings = SIMULATED.lock().get(&devices[0]).copied();
    let settings = settings.filter(|settings| settings.gpu.is_some_and(|gpu| gpu.has_nccl));
    let settings = settings.ok_or("the simulated GPUs have no NCCL")?;
    Ok(Box::new(Ring { size: devices.len(), settings, free: Instant::now(), sums: VecDeque::new() }))
}

impl Communicator for Ring {
    fn start(&mut self, parts: Vec<OnDevice>) {
        let parts: Vec<&Part> = parts.iter().filter_map(|part| part.downcast_ref()).collect();
        let start = parts.iter().map(|part| part.ready).fold(self.free.max(Instant::now()), Instant::max);
        let sent = (2 * (self.size - 1) * parts[0].bytes) as f64 / self.size as f64;
        let hops = 2 * (self.size as u32 - 1);
        self.free = start + hops * self.settings.kernel_time + time_for(sent, self.settings.bytes_per_second);
        self.sums.push_back(Delay::new(self.free.saturating_duration_since(Instant::now())));
    }

    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<OnDevice>>, Breakdown> {
        let done = self.sums.pop_front_if(|sum| sum.poll(&mut Context::from_waker(waker)).is_ready());
        Ok(done.map(|_| (0..self.size).map(|_| Box::new(()) as OnDevice).collect()))
    }
}
