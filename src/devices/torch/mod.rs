//! The libtorch engine, through tch and our own `bindings`.
//!
//! libtorch allocates its own results, so a new buffer is empty until an operation puts one in its place. Its autograd
//! is off. On CUDA, whatever enters or leaves the GPU goes over the `bridge`, so that the actor never waits for it.
//!
//! `docs/devices.md` says which of its devices have run on real hardware.

mod allocator;
mod attention;
mod basic;
mod bindings;
mod bridge;
mod buffer;
mod convert;
mod discovery;
mod dispatch;
mod elementwise;
mod fused;
mod lists;
mod norm;
mod philox;
mod quant;
mod random;
#[cfg(test)]
mod tests;
mod update;

use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use tch::{Kind, NoGradGuard, TchError, Tensor};

use self::bindings::runtime;
use self::buffer::{Buffer, Loan, Memory};
use self::convert::{explain, kind, received, strided};
pub(super) use self::discovery::survey;
use self::random::Random;
use super::cuda::{Allocation, Gpu, Part};
use super::{
    Block, Capabilities, Clock, Deferred, Engine, GpuSettings, HostBuffer, Input, Notice, OnDevice, Output, Payload,
    Timing,
};
use crate::error::error;
use crate::ops::{Extremes, Op, Regions, Spec, UpdateRule, ValueCheck};
use crate::{DType, Device, Result};

type Outcome<T = Tensor> = Result<T, TchError>;

/// What another `tch-cuda` device has copied to this one.
struct Sent(Allocation, Option<Extremes>);

pub(super) struct TorchEngine {
    device: tch::Device,
    /// Those in force, on CUDA.
    settings: Option<GpuSettings>,
    /// Our side of the bridge.
    gpu: Option<Arc<Gpu>>,
    random: Random,
    _no_grad: NoGradGuard,
}

impl TorchEngine {
    pub(super) fn open(device: Device) -> Result<Self> {
        LazyLock::force(&discovery::CUDA);
        allocator::install()?;
        let index = device.id().index;
        let device = tch::Device::try_from(device)?;
        let settings = device.is_cuda().then(GpuSettings::get).transpose()?;
        settings.map(runtime::configure_cuda).transpose().map_err(explain)?;
        // libtorch opens a device when it first uses it.
        wait_by_reading(device)?;
        let gpu = settings.and_then(|_| bridge::open(index));
        Ok(Self { device, settings, random: Random::new(device, gpu.as_ref()), gpu, _no_grad: tch::no_grad_guard() })
    }

    /// Makes calls to libtorch. Any of them may allocate or load a kernel, and so wait for the whole GPU.
    fn calling<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match &self.gpu {
            Some(gpu) => gpu.healthy().and_then(|()| gpu.between_collectives(work)),
            None => work(),
        }
    }

    /// The elements of a view that has some.
    fn read(&self, x: &Tensor, loan: Option<Loan>) -> Result<Deferred<HostBuffer>> {
        if let Some(gpu) = &self.gpu {
            return gpu.download(bridge::lend(gpu, x, loan)?);
        }
        let mut block = Block::new(x.numel() * x.kind().elt_size_in_bytes())?;
        x.f_copy_data_u8(block.bytes_mut(), x.numel()).map_err(explain)?;
        Ok(Deferred::Now(Arc::new(block)))
    }
}

fn memory(input: &Input<Buffer>) -> &Memory {
    input.buffer.as_ref().expect("only an input that is overwritten lies in an output")
}

fn view(input: &Input<Buffer>) -> Result<Tensor> {
    strided(&memory(input).tensor, input.layout()).map_err(explain)
}

/// Each of libtorch's devices works through one stream, so reading a new number waits for all that came before.
fn wait_by_reading(device: tch::Device) -> Result<()> {
    let read = Tensor::f_ones([1], (Kind::Float, device)).and_then(|one| one.f_to_device(tch::Device::Cpu));
    read.map(drop).map_err(explain)
}

impl Engine for TorchEngine {
    type Buffer = Buffer;

    const CAPABILITIES: Capabilities =
        Capabilities { needs_exit_hook: true, is_asynchronous: true, ..Capabilities::NONE };

    /// It runs two kernels. The actor asks once for each dtype, when it opens.
    fn supports_dtype(&self, dtype: DType) -> bool {
        Tensor::f_ones([1], (kind(dtype), self.device)).and_then(|one| one.f_mul(&one)).is_ok()
    }

    fn has_kernel(&self, op: &Op, inputs: &[Input<Buffer>], output: &Spec) -> bool {
        let is_cpu_or_cuda = matches!(self.device, tch::Device::Cpu | tch::Device::Cuda(_));
        match op {
            Op::Update(rules) if rules.contains(&UpdateRule::Assign) => false,
            Op::Update(_) | Op::CastAll(_) => self.device != tch::Device::Vulkan,
            Op::SumSquares => is_cpu_or_cuda,
            // RMS norm's means are empty, and only CUDA has a kernel for its gradient.
            Op::NormBackward(norm) => output.shape.elements() > 0 && (norm.centered || self.device.is_cuda()),
            // Many of libtorch's kernels refuse empty tensors, and only the CPU's pool integers.
            _ if !inputs[0].dtype().is_float() || inputs.iter().any(|input| input.layout().elements() == 0) => false,
            Op::Norm(norm) => norm.centered || is_cpu_or_cuda,
            Op::AvgPoolBackward(regions, image) if self.settings.is_some_and(|settings| settings.deterministic) => {
                !matches!(**regions, Regions::Adaptive(cells) if fused::even_cells(cells, image).is_none())
            }
            Op::Dropout(_) | Op::Linear | Op::Softmax { .. } | Op::SoftmaxBackward { .. } => true,
            Op::BatchNorm { .. } | Op::BatchNormBackward { .. } => true,
            Op::CrossEntropy { .. } | Op::CrossEntropyBackward { .. } => true,
            Op::Attention(_) | Op::AttentionBackward { .. } => true,
            Op::Conv(_) | Op::ConvBackwardInput(..) | Op::ConvBackwardWeight(_) => true,
            Op::MaxPool(_) | Op::MaxPoolBackward(..) | Op::AvgPool(_) | Op::AvgPoolBackward(..) => true,
            _ => false,
        }
    }

    fn allocate(&self, spec: &Spec) -> Result<Buffer> {
        let tensor = match spec.bytes() {
            0 => Tensor::f_empty([0], (kind(spec.dtype), self.device)).map_err(explain)?,
            _ => Tensor::new(),
        };
        Ok(Memory::new(tensor, None, None))
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        Rc::strong_count(buffer) == 1 && !buffer.is_lent()
    }

    fn upload(&self, data: HostBuffer, spec: &Spec) -> Result<Buffer> {
        let tensor = match &self.gpu {
            _ if spec.bytes() == 0 => return self.allocate(spec),
            Some(gpu) => bridge::adopt(gpu, self.device, gpu.upload(data.bytes(), spec.bytes())?, spec)?,
            None => received(&data, spec, self.device).map_err(explain)?,
        };
        Ok(Memory::new(tensor, Extremes::of(data.bytes(), spec.dtype), None))
    }

    fn download(&self, input: &Input<Buffer>) -> Result<Deferred<HostBuffer>> {
        match input.layout().elements() {
            0 => self.finish()?.and_then(|()| Block::new(0).map(Arc::new)),
            _ => self.read(&view(input)?, self.gpu.as_ref().map(|_| memory(input).lend())),
        }
    }

    fn export(&self, input: &Input<Buffer>, to: Device) -> Result<Deferred<Payload>> {
        let bytes = input.spec().bytes();
        if let (Some(gpu), Device::TchCuda(to), 1..) = (&self.gpu, to, bytes)
            && let Some(copy) = gpu.send(bridge::lend(gpu, &view(input)?, Some(memory(input).lend()))?, to, bytes)?
        {
            let extremes = memory(input).extremes;
            return copy.and_then(move |copy| Ok(Payload::OnDevice(Box::new(Sent(copy, extremes)))));
        }
        Ok(self.download(input)?.map(Payload::Host))
    }

    fn contribute(&self, input: &Input<Buffer>, is_sum: bool) -> Result<OnDevice> {
        let gpu = self.gpu.as_ref().ok_or_else(|| error!(Engine, "this device has no library for all-reduces"))?;
        let addend = bridge::lend(gpu, &view(input)?, Some(memory(input).lend()))?;
        Ok(Box::new(Part::new(addend, is_sum.then(|| input.spec().bytes()))?))
    }

    fn import(&self, placed: OnDevice, spec: &Spec) -> Result<Buffer> {
        let gpu = self.gpu.as_ref().ok_or_else(|| error!(Engine, "this device takes values only from the host"))?;
        let Sent(memory, extremes) = match placed.downcast::<Allocation>() {
            Ok(sum) => Sent(*sum, None),
            Err(placed) => *placed.downcast().expect("only NCCL and its peers place values on a `tch-cuda` device"),
        };
        Ok(Memory::new(bridge::adopt(gpu, self.device, memory, spec)?, extremes, None))
    }

    fn validate(&self, input: &Input<Buffer>, check: ValueCheck) -> Result<Deferred<()>> {
        if check.allows_all(memory(input).extremes) {
            return Ok(Deferred::Now(()));
        }
        let report = self.calling(|| basic::offender(&view(input)?, check).map_err(explain))?;
        self.read(&report, None)?.and_then(move |report| {
            match bytemuck::pod_read_unaligned::<[i64; 2]>(report.bytes()) {
                [0, _] => Ok(()),
                [_, value] => Err(check.refusal(value)),
            }
        })
    }

    fn execute(&self, op: &Op, inputs: &[Input<Buffer>], outputs: &mut [Output<Buffer>]) -> Result<()> {
        self.calling(|| self.dispatch(op, inputs, outputs))
    }

    fn set_busy(&self, _: bool) {}

    fn finish(&self) -> Result<Deferred<()>> {
        match &self.gpu {
            Some(gpu) => gpu.finish(),
            None if self.device == tch::Device::Cpu => Ok(Deferred::Now(())),
            None => wait_by_reading(self.device).map(Deferred::Now),
        }
    }

    fn notify(&self, then: Notice) -> Option<Notice> {
        let Some(gpu) = &self.gpu else { return Some(then) };
        gpu.notify(then);
        None
    }

    /// A GPU that NVIDIA's driver gives events on is timed with those, and any other between two waits.
    fn start_timing(&self) -> Result<()> {
        self.gpu.as_ref().map_or_else(|| self.finish()?.wait(), |gpu| gpu.start_timing())
    }

    fn stop_timing(&self) -> Result<Deferred<Timing>> {
        if let Some(gpu) = &self.gpu {
            return gpu.stop_timing(std::time::Duration::ZERO);
        }
        let clock = if self.device == tch::Device::Cpu { Clock::Host } else { Clock::Synchronized };
        self.finish()?.wait().map(|()| Timing::by(clock).into())
    }

    fn collect_timings(&self) -> Result<Deferred<Vec<super::StreamWork>>> {
        Ok(self.gpu.as_ref().map_or_else(Deferred::no_stream_work, |gpu| gpu.collect_timings()))
    }

    fn annotate(&self, name: impl FnOnce() -> String) -> impl Sized {
        self.gpu.as_ref().and_then(|_| super::cuda::NvtxRange::begin(name))
    }

    fn cached_bytes(&self) -> usize {
        match self.device {
            tch::Device::Cpu => Block::cached_bytes(),
            tch::Device::Cuda(index) => {
                runtime::idle_cuda_bytes(index).unwrap_or(0) + self.gpu.as_ref().map_or(0, |gpu| gpu.idle_bytes())
            }
            _ => 0,
        }
    }

    /// On CUDA a trim waits for the GPU, and libtorch gives back all or nothing. So only a full one is done.
    fn trim(&self, keep: usize) {
        match self.device {
            tch::Device::Cpu => Block::trim_cache(keep),
            tch::Device::Cuda(_) if keep == 0 => {
                // If this loses the device, the next call says so.
                let _ = self.calling(|| runtime::empty_cuda_cache().map_err(explain));
                self.gpu.iter().for_each(|gpu| gpu.trim(0));
            }
            _ => {}
        }
    }

    /// libtorch can empty only the caches of all GPUs together.
    fn trims_other_devices(&self) -> bool {
        self.device.is_cuda() && tch::Cuda::device_count() > 1
    }

    fn trim_all(&self) {
        if self.device == tch::Device::Cpu { Block::empty_cache() } else { self.trim(0) }
    }
}
