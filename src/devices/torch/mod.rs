//! The libtorch engine, through tch.
//!
//! libtorch allocates its own results, so a new buffer is empty until an operation puts one in its place. Its autograd
//! is off, except within a few gradient kernels, and its random generator is never used.

mod basic;
mod bindings;
mod convert;
mod discovery;
mod elementwise;
mod fused;
mod quant;
mod update;

use std::cell::Cell;
use std::mem::discriminant;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use tch::{Kind, NoGradGuard, TchError, Tensor};

use self::convert::{copied, explain, full, kind, longs, scalar, strided, widened};
pub(super) use self::discovery::survey;
use super::{Block, Capabilities, Clock, Deferred, Engine, HostBuffer, Input, OnDevice, Output, Payload, Timing, cpu};
use crate::error::error;
use crate::ops::{Layout, Op, Spec, ValueCheck};
use crate::{DType, Device, Error, ErrorKind, Result};

type Outcome<T = Tensor> = Result<T, TchError>;

pub(crate) struct Memory {
    /// Dense, from the start of a storage that nothing else uses.
    tensor: Tensor,
    /// Those of the host block that it came from, until it is written.
    extremes: Cell<Option<[i64; 3]>>,
}

type Buffer = Rc<Memory>;

fn buffer(tensor: Tensor) -> Buffer {
    Rc::new(Memory { tensor, extremes: Cell::new(None) })
}

pub(super) struct TorchEngine {
    device: tch::Device,
    _no_grad: NoGradGuard,
}

impl TorchEngine {
    pub(super) fn open(device: Device) -> Result<Self> {
        LazyLock::force(&discovery::CUDA);
        let engine = Self { device: device.try_into()?, _no_grad: tch::no_grad_guard() };
        if engine.device.is_cuda() {
            bindings::forbid_tf32().map_err(explain)?;
        }
        engine.finish()?;
        Ok(engine)
    }

    fn received(&self, data: &Block, spec: &Spec) -> Outcome {
        let (layout, kind) = (Layout::dense(spec.shape), kind(spec.dtype));
        let (shape, strides) = (longs(&layout.shape), longs(&layout.strides));
        assert_eq!(data.bytes().len(), spec.bytes());
        // SAFETY: the block holds the whole tensor, which is only read, and is gone before the block is.
        let borrowed = unsafe { Tensor::f_from_blob(data.bytes().as_ptr(), &shape, &strides, kind, tch::Device::Cpu)? };
        copied(&borrowed, kind, self.device)
    }

    fn run(&self, op: &Op, x: &[Tensor], outputs: &[Output<Buffer>]) -> Outcome<Vec<Tensor>> {
        let out = &outputs[0].meta.spec;
        let edited = &outputs[0].buffer.tensor;
        let (shape, options) = (longs(&out.shape), (kind(out.dtype), self.device));
        let result = match op {
            Op::Fill(value, _) => full(&shape, scalar(*value, out.dtype), options),
            Op::Copy(_) => copied(&x[0], options.0, self.device),
            Op::Unary(op) => elementwise::unary(*op, &x[0]),
            Op::Binary(op) => elementwise::binary(*op, &x[0], &x[1]),
            Op::BinaryScalar { op, scalar, reversed } => elementwise::with_scalar(*op, &x[0], *scalar, *reversed),
            Op::Select => x[1].f_where_self(&x[0], &x[2]),
            Op::Reduce { op, dims } => basic::reduce(*op, *dims, &x[0], out),
            Op::Cumsum { dim } => widened(&x[0])?.f_cumsum(*dim as i64, None),
            Op::Sort { dim, descending, keep } => return basic::sort(*dim as i64, *descending, *keep as i64, &x[0]),
            Op::Matmul => basic::matmul(&x[0], &x[1], out),
            Op::Gather { dim } => x[0].f_gather(*dim as i64, &basic::indices(&x[1])?, false),
            Op::ScatterAdd { dim } => basic::scatter_add(*dim as i64, &edited.f_view(&*shape)?, &x[1], &x[2]),
            Op::Assign(part) => strided(edited, part)?.f_copy_(&x[1]).map(|()| edited.shallow_clone()),
            Op::Concat { dim } => Tensor::f_cat(x, *dim as i64),
            Op::Replace => copied(&x[1], options.0, self.device),
            Op::Check(_) => Ok(edited.shallow_clone()),
            Op::Unfold(window) => basic::unfold(window, &x[0]),
            Op::Fold(window, _) => basic::fold(window, &x[0], out),
            Op::Dequantize { scheme, .. } => quant::dequantize(*scheme, &x[0], out),
            _ => return fused::run(op, x, &outputs.iter().map(|output| &output.meta.spec).collect::<Vec<_>>()),
        };
        Ok(vec![result?])
    }
}

fn view(input: &Input<Buffer>) -> Outcome {
    strided(&input.buffer.as_ref().expect("only an operation's input can be in its output").tensor, input.layout())
}

impl Engine for TorchEngine {
    type Buffer = Buffer;

    const CAPABILITIES: Capabilities =
        Capabilities { needs_exit_hook: true, is_asynchronous: true, ..Capabilities::NONE };

    fn supports_dtype(&self, dtype: DType) -> bool {
        Tensor::f_ones([1], (kind(dtype), self.device)).and_then(|one| one.f_mul(&one)).is_ok()
    }

    fn has_kernel(&self, op: &Op, inputs: &[Input<Buffer>], _: &Spec) -> bool {
        match op {
            Op::Update(_) => self.device != tch::Device::Vulkan,
            // Many of libtorch's kernels refuse empty tensors, and only the CPU's pool integers.
            _ if !inputs[0].dtype().is_float() || inputs.iter().any(|input| input.layout().elements() == 0) => false,
            Op::Linear | Op::Softmax { .. } | Op::SoftmaxBackward { .. } | Op::Norm(_) | Op::NormBackward(_) => true,
            Op::BatchNorm { .. } | Op::BatchNormBackward { .. } => true,
            Op::CrossEntropy { .. } | Op::CrossEntropyBackward { .. } => true,
            Op::Attention(_) | Op::AttentionBackward { .. } => true,
            Op::Conv(_) | Op::ConvBackwardInput(..) | Op::ConvBackwardWeight(_) => true,
            Op::MaxPool(_) | Op::MaxPoolBackward(..) | Op::AvgPool(_) | Op::AvgPoolBackward(..) => true,
            _ => false,
        }
    }

    fn allocate(&self, spec: &Spec) -> Result<Buffer> {
        match spec.bytes() {
            0 => Tensor::f_empty([0], (kind(spec.dtype), self.device)).map(buffer).map_err(explain),
            _ => Ok(buffer(Tensor::new())),
        }
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        Rc::strong_count(buffer) == 1
    }

    fn upload(&self, data: HostBuffer, spec: &Spec) -> Result<Buffer> {
        if spec.bytes() == 0 {
            return self.allocate(spec);
        }
        let tensor = self.received(&data, spec).map_err(explain)?;
        Ok(Rc::new(Memory { tensor, extremes: Cell::new(data.extremes(spec.dtype)) }))
    }

    fn download(&self, input: &Input<Buffer>) -> Result<Deferred<HostBuffer>> {
        let mut block = Block::new(input.spec().bytes())?;
        match input.layout().elements() {
            0 => self.finish().map(drop)?,
            count => view(input).and_then(|x| x.f_copy_data_u8(block.bytes_mut(), count)).map_err(explain)?,
        }
        Ok(Deferred::Now(Arc::new(block)))
    }

    /// libtorch copies between GPUs directly where they can reach each other, and orders both their streams.
    fn export(&self, input: &Input<Buffer>, to: Device) -> Result<Deferred<Payload>> {
        let Some(to) = tch::Device::try_from(to).ok().filter(|to| discriminant(to) == discriminant(&self.device))
        else {
            return Ok(self.download(input)?.map(Payload::Host));
        };
        let placed = view(input).and_then(|x| copied(&x, x.kind(), to)).map_err(explain);
        // If a device is lost, it may be the other one. Each finds that out in its own work.
        let uncertain = |cause: Error| {
            if cause.kind() == ErrorKind::DeviceLost {
                error!(Device, "a copy between GPUs failed: {cause}")
            } else {
                cause
            }
        };
        Ok(Deferred::Now(Payload::OnDevice(Box::new(placed.map_err(uncertain)?))))
    }

    fn import(&self, placed: OnDevice, _: &Spec) -> Result<Buffer> {
        placed
            .downcast()
            .map(|tensor| buffer(*tensor))
            .map_err(|_| error!(Engine, "libtorch takes only its own tensors"))
    }

    fn validate(&self, input: &Input<Buffer>, check: ValueCheck) -> Result<Deferred<()>> {
        if check.allows_all(input.buffer.as_ref().and_then(|buffer| buffer.extremes.get())) {
            return Ok(Deferred::Now(()));
        }
        let offender = view(input).and_then(|x| basic::offender(&x, check)).map_err(explain)?;
        offender.map_or(Ok(Deferred::Now(())), |value| Err(check.refusal(value)))
    }

    fn execute(&self, op: &Op, inputs: &[Input<Buffer>], outputs: &mut [Output<Buffer>]) -> Result<()> {
        let located =
            |(number, input): (usize, &Input<Buffer>)| strided(&input.home(op, number, outputs).tensor, input.layout());
        let x = inputs.iter().enumerate().map(located).collect::<Outcome<Vec<_>>>().map_err(explain)?;
        let out = &outputs[0].meta.spec;
        let results = match op {
            Op::Update(rules) => {
                let whole =
                    |output: &Output<Buffer>| strided(&output.buffer.tensor, &Layout::dense(output.meta.spec.shape));
                let state = outputs.iter().map(whole).collect::<Outcome<Vec<_>>>().map_err(explain)?;
                return update::update(rules, &x[x.len() - rules.len()..], &state);
            }
            // Our own kernels make these, so that a seed means the same on every engine, and no `f64` is needed.
            Op::Random(..) | Op::Iota(..) => self.received(&cpu::generate(op, out)?, out).map(|result| vec![result]),
            _ => self.run(op, &x, outputs),
        };
        for (result, output) in results.map_err(explain)?.into_iter().zip(outputs) {
            let kind = kind(output.meta.spec.dtype);
            let ready = result.kind() == kind && result.is_contiguous();
            output.buffer = buffer(if ready { result } else { copied(&result, kind, self.device).map_err(explain)? });
        }
        Ok(())
    }

    fn set_busy(&self, _: bool) {}

    /// Each of libtorch's devices works through one stream, so reading a new number waits for all that came before.
    fn finish(&self) -> Result<Deferred<()>> {
        let read = Tensor::f_ones([1], (Kind::Float, self.device)).and_then(|one| one.f_to_device(tch::Device::Cpu));
        read.map(|_| Deferred::Now(())).map_err(explain)
    }

    /// tch has no events, so a GPU is timed between two waits.
    fn start_timing(&self) -> Result<()> {
        if self.device == tch::Device::Cpu { Ok(()) } else { self.finish().map(drop) }
    }

    fn stop_timing(&self) -> Result<Deferred<Timing>> {
        let clock = if self.device == tch::Device::Cpu { Clock::Host } else { Clock::Synchronized };
        self.start_timing().map(|()| Timing::by(clock).into())
    }

    /// tch does not tell what libtorch's allocator keeps.
    fn cached_bytes(&self) -> usize {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{BufferMeta, Dims};

    /// There is one `tch-cpu`, so no transfer takes this path without two GPUs.
    #[test]
    fn a_view_goes_straight_to_another_engine_of_its_kind() -> Result<()> {
        let (from, to) = (TorchEngine::open(Device::TchCpu)?, TorchEngine::open(Device::TchCpu)?);
        let spec = Spec { dtype: DType::U8, shape: Dims::of(&[2, 2]) };
        let (source, dense) =
            (from.upload(Arc::new(Block::from_vec(vec![1u8, 2, 3, 4])), &spec)?, Layout::dense(spec.shape));
        let turned =
            Input { buffer: Some(source), meta: BufferMeta::of(&spec), view: Some(dense.transpose(0, 1).into()) };
        assert!(matches!(from.export(&turned, Device::Cpu(0))?, Deferred::Now(Payload::Host(_))));
        let Deferred::Now(Payload::OnDevice(placed)) = from.export(&turned, Device::TchCpu)? else {
            panic!("it went by the host")
        };
        let copy = to.import(placed, &spec)?;
        let read = to.download(&Input { buffer: Some(copy), meta: BufferMeta::of(&spec), view: None })?;
        assert!(matches!(read, Deferred::Now(data) if data.bytes() == [1, 3, 2, 4]));
        Ok(())
    }
}
