//! The GPU engine. `wgpu` and `cuda` each open devices and implement `driver`, and all the rest is shared.
//!
//! A kernel is a closure in the language of `lang`, with arguments bound by `kernel`. Kernels take any view, compute
//! in `f32`, `i32` or `i64`, use no float atomics, and cut their work by shape alone, so a device repeats its results.
//! A driver may also have `libraries`, which then run products, convolutions and attention.

mod attention;
mod attention_weights;
mod batch_norm;
mod chain;
mod conv;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod custom;
mod divisor;
mod driver;
mod elementwise;
mod generate;
mod gpu;
mod index;
mod kernel;
mod lang;
mod libraries;
mod lstm;
mod many;
mod math;
mod matmul;
mod norm;
mod paged;
mod pooling;
mod quant;
mod random;
mod reduce;
mod rope;
mod row_threads;
mod rows;
mod softmax;
mod sort;
mod storage;
mod tiles;
mod unfolded;
mod update;
mod view;
#[cfg(feature = "wgpu")]
pub(super) mod wgpu;

use std::rc::Rc;

use self::conv::Pass;
use self::gpu::{Gpu, Stopwatch, padded};
use self::reduce::Sink;
use self::view::{Buffer, View};
use super::{Capabilities, Clock, Deferred, Engine, HostBuffer, Input, Notice, OnDevice, Output, Payload, Timing};
use crate::error::{ensure, error};
use crate::ops::custom::CustomKernel;
use crate::ops::{Extremes, Op, Regions, Spec, UnaryOp, ValueCheck};
use crate::{DType, Device, Result};

struct CubeEngine {
    gpu: Gpu,
}

/// A copy from another GPU.
struct Sent {
    memory: OnDevice,
    extremes: Option<Extremes>,
}

impl CubeEngine {
    /// Runs two kernels first, so that a device that cannot compile or compute never starts.
    fn open(gpu: Gpu) -> Result<Self> {
        let numbers = gpu.scratch(DType::F32, &[3])?;
        generate::iota(&gpu, [4.into(), 5.into()], &numbers)?;
        elementwise::unary(&gpu, UnaryOp::Neg, &numbers, &numbers)?;
        let answer: [f32; 3] = bytemuck::pod_read_unaligned(gpu.driver.download(&numbers.buffer)?.wait()?.bytes());
        ensure!(answer == [-4.0, -9.0, -14.0], Device, "a test kernel gave {answer:?}, not [-4, -9, -14]");
        Ok(Self { gpu })
    }

    /// The view, or a copy of it, with its elements side by side.
    fn contiguous(&self, input: &Input<Buffer>) -> Result<View> {
        let x = view_of(input);
        if x.layout.is_contiguous() { Ok(x) } else { elementwise::packed(&self.gpu, &x) }
    }
}

fn view(input: &Input<Buffer>, home: &Buffer) -> View {
    View { buffer: home.clone(), dtype: input.dtype(), layout: *input.layout() }
}

/// For an input of anything but an operation.
fn view_of(input: &Input<Buffer>) -> View {
    view(input, input.buffer.as_ref().expect("only an operation's input can lie in an output"))
}

impl Engine for CubeEngine {
    type Buffer = Buffer;

    const CAPABILITIES: Capabilities =
        Capabilities { needs_exit_hook: true, is_asynchronous: true, runs_chains: true, compiles_kernels: true };

    fn supports_dtype(&self, dtype: DType) -> bool {
        match dtype {
            DType::F16 => self.gpu.abilities.f16,
            DType::I64 => self.gpu.abilities.i64,
            _ => true,
        }
    }

    fn has_kernel(&self, op: &Op, inputs: &[Input<Buffer>], output: &Spec) -> bool {
        let shape = |input: usize| inputs[input].layout().shape;
        let narrow = |input: usize, dim: usize| shape(input)[dim] <= rows::MAX_WIDTH;
        match op {
            Op::Softmax { .. } | Op::SoftmaxBackward { .. } => narrow(0, shape(0).len() - 1),
            Op::Norm(_) | Op::NormBackward(_) | Op::CrossEntropy { .. } => narrow(0, 1),
            Op::CrossEntropyBackward { .. } => narrow(1, 1),
            Op::Attention(_) => narrow(1, 2),
            Op::AttentionBackward { .. } => narrow(4, 2),
            Op::PagedAttention(settings) => {
                shape(0)[0] == settings.sequences.len() && settings.most_keys() <= rows::MAX_WIDTH
            }
            Op::MaxPool(window) | Op::MaxPoolBackward(window, _) => {
                pooling::fits(&Regions::Sliding(**window), shape(0), output.shape)
            }
            Op::AvgPool(regions) | Op::AvgPoolBackward(regions, _) => pooling::fits(regions, shape(0), output.shape),
            Op::BatchNorm { .. } | Op::BatchNormBackward { .. } | Op::Rope(_) | Op::Update(_) => true,
            Op::Conv(_) | Op::ConvBackwardInput(..) | Op::ConvBackwardWeight(_) => true,
            Op::Chain(_) | Op::Linear | Op::PackedMatmul(_) => true,
            Op::CastAll(_) | Op::Dropout(_) | Op::SumSquares => true,
            Op::Resample | Op::LstmStep | Op::LstmStepBackward => true,
            _ => false,
        }
    }

    fn allocate(&self, spec: &Spec) -> Result<Buffer> {
        self.gpu.allocate(spec)
    }

    fn is_exclusive(&self, buffer: &Buffer) -> bool {
        Rc::strong_count(buffer) == 1 && !self.gpu.driver.is_being_read(buffer)
    }

    fn upload(&self, data: HostBuffer, spec: &Spec) -> Result<Buffer> {
        let buffer = self.gpu.reserve(spec, |capacity| self.gpu.driver.upload(data.bytes(), capacity))?;
        buffer.extremes.set(Extremes::of(data.bytes(), spec.dtype));
        Ok(buffer)
    }

    fn download(&self, input: &Input<Buffer>) -> Result<Deferred<HostBuffer>> {
        match view_of(input) {
            x if x.elements() == 0 => self.gpu.download_nothing(),
            x if x.is_whole() => self.gpu.driver.download(&x.buffer),
            x => self.gpu.driver.download(&elementwise::packed(&self.gpu, &x)?.buffer),
        }
    }

    fn export(&self, input: &Input<Buffer>, to: Device) -> Result<Deferred<Payload>> {
        let bytes = input.spec().bytes();
        if bytes > 0
            && self.gpu.driver.reaches(to)
            && let Some(copy) = self.gpu.driver.send(&self.contiguous(input)?, to, padded(bytes))?
        {
            let extremes = view_of(input).buffer.extremes.get();
            return copy.and_then(move |memory| Ok(Payload::OnDevice(Box::new(Sent { memory, extremes }))));
        }
        Ok(self.download(input)?.map(Payload::Host))
    }

    fn contribute(&self, input: &Input<Buffer>, is_sum: bool) -> Result<OnDevice> {
        self.gpu.driver.contribute(&self.contiguous(input)?, is_sum.then(|| padded(input.spec().bytes())))
    }

    fn import(&self, placed: OnDevice, spec: &Spec) -> Result<Buffer> {
        // A sum is bare memory.
        let Sent { memory, extremes } =
            placed.downcast().map_or_else(|memory| Sent { memory, extremes: None }, |sent| *sent);
        let buffer = self.gpu.reserve(spec, |_| self.gpu.driver.receive(memory))?;
        buffer.extremes.set(extremes);
        Ok(buffer)
    }

    fn validate(&self, input: &Input<Buffer>, check: ValueCheck) -> Result<Deferred<()>> {
        index::validate(&self.gpu, &view_of(input), check)
    }

    fn execute(&self, op: &Op, inputs: &[Input<Buffer>], outputs: &mut [Output<Buffer>]) -> Result<()> {
        self.gpu.driver.healthy()?;
        let inputs = inputs.iter().enumerate().map(|(number, input)| view(input, input.home(op, number, outputs)));
        let inputs: Vec<View> = inputs.collect();
        let outputs: Vec<View> = outputs.iter().map(|output| View::whole(&output.buffer, &output.meta.spec)).collect();
        let known = |x: &View| (Spec { dtype: x.dtype, shape: x.shape() }, x.buffer.extremes.get());
        let extremes = op.extremes(inputs.iter().map(known), &known(&outputs[0]).0);
        run(&self.gpu, op, &inputs, &outputs)?;
        outputs[0].buffer.extremes.set(extremes);
        Ok(())
    }

    fn set_busy(&self, busy: bool) {
        if !busy {
            // If this loses the device, the next call says so.
            let _ = self.gpu.driver.dispatch();
        }
    }

    fn finish(&self) -> Result<Deferred<()>> {
        self.gpu.driver.finish()
    }

    fn notify(&self, then: Notice) -> Option<Notice> {
        self.gpu.driver.notify(then)
    }

    /// CUDA has events, and wgpu may have timestamp queries. Otherwise work is timed between two waits.
    fn start_timing(&self) -> Result<()> {
        self.gpu.stopwatch.replace(Some(Stopwatch::default()));
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu.driver.cuda() {
            return gpu.start_timing();
        }
        if self.gpu.abilities.timestamps { Ok(()) } else { self.finish()?.wait() }
    }

    fn stop_timing(&self) -> Result<Deferred<Timing>> {
        let Stopwatch { compiling, laps } = self.gpu.stopwatch.take().unwrap_or_default();
        #[cfg(feature = "cuda")]
        if let Some(gpu) = self.gpu.driver.cuda() {
            return gpu.stop_timing(compiling);
        }
        if !self.gpu.abilities.timestamps {
            return self.finish()?.wait().map(|()| Timing { compiling, ..Timing::by(Clock::Synchronized) }.into());
        }
        let running = || Some(laps.into_iter().map(|lap| lap()).sum());
        Ok(Deferred::Later(Box::new(move || {
            Ok(Timing { clock: Clock::Device, compiling, began: None, running: running() })
        })))
    }

    #[cfg(feature = "cuda")]
    fn collect_timings(&self) -> Result<Deferred<Vec<super::StreamWork>>> {
        Ok(self.gpu.driver.cuda().map_or_else(Deferred::no_stream_work, |gpu| gpu.collect_timings()))
    }

    #[cfg(feature = "cuda")]
    fn annotate(&self, name: impl FnOnce() -> String) -> impl Sized {
        self.gpu.driver.cuda().and_then(|_| super::cuda::NvtxRange::begin(name))
    }

    fn compiled_kernels(&self) -> usize {
        self.gpu.compiled.borrow().len()
    }

    fn cached_bytes(&self) -> usize {
        self.gpu.driver.cached_bytes()
    }

    fn trim(&self, keep: usize) {
        self.gpu.driver.trim(keep);
    }
}

fn run(gpu: &Gpu, op: &Op, x: &[View], outputs: &[View]) -> Result<()> {
    let out = &outputs[0];
    match op {
        Op::Fill(value, _) => generate::fill(gpu, *value, out),
        Op::Iota(terms, _) => generate::iota(gpu, **terms, out),
        Op::Random(draw, _) => random::random(gpu, draw, out),
        Op::Copy(_) => elementwise::copy(gpu, &x[0], out),
        Op::Unary(op) => elementwise::unary(gpu, *op, &x[0], out),
        Op::Binary(op) => elementwise::binary(gpu, *op, [&x[0], &x[1]], out),
        Op::BinaryScalar { op, scalar, reversed } => elementwise::with_scalar(gpu, *op, &x[0], *scalar, *reversed, out),
        Op::Select => elementwise::select(gpu, [&x[0], &x[1], &x[2]], out),
        Op::Chain(program) => chain::run(gpu, program, x, outputs),
        Op::Reduce { op, dims } => reduce::reduce(gpu, *op, *dims, &x[0], out),
        Op::Cumsum { dim } => reduce::cumsum(gpu, *dim, &x[0], out),
        Op::Sort { dim, descending, .. } => sort::sort(gpu, *dim, *descending, &x[0], outputs),
        Op::Matmul => matmul::matmul(gpu, &x[0], &x[1], Sink::new(out)),
        Op::Gather { dim } => index::gather(gpu, *dim, &x[0], &x[1], out),
        Op::ScatterAdd { dim } => index::scatter_add(gpu, *dim, &x[1], &x[2], out),
        Op::ScatterRows => index::scatter_rows(gpu, &x[1], &x[2], out),
        Op::Assign(part) => elementwise::copy(gpu, &x[1], &out.with(**part)),
        Op::Concat { dim } => elementwise::concat(gpu, *dim, x, out),
        Op::Replace => elementwise::copy(gpu, &x[1], out),
        Op::Check(_) => Ok(()),
        Op::Unfold(window) => conv::unfold(gpu, window, &x[0], out),
        Op::Fold(window, _) => conv::fold_windows(gpu, window, &x[0], out),
        Op::Dequantize { scheme, .. } => quant::dequantize(gpu, *scheme, &x[0], out),
        Op::Custom(call) => match &call.kernel {
            CustomKernel::Gpu(source, launch) => custom::run(gpu, source, launch, x, outputs),
            CustomKernel::Cpu(_) => unreachable!("a CPU's kernel is queued only on a CPU"),
        },
        Op::CastAll(_) => elementwise::copy_all(gpu, x.iter().zip(outputs)),
        Op::Dropout(dropout) => random::dropout(gpu, dropout, &x[0], out),
        Op::PackedMatmul(product) => quant::product(gpu, *product, &x[0], &x[1], out),
        Op::Linear => matmul::linear(gpu, x, Sink::new(out)),
        Op::Softmax { log } => softmax::softmax(gpu, *log, &x[0], out),
        Op::SoftmaxBackward { log } => softmax::softmax_backward(gpu, *log, x, out),
        Op::Norm(norm) => norm::norm(gpu, *norm, x, outputs),
        Op::NormBackward(norm) => norm::norm_backward(gpu, *norm, x, outputs),
        Op::BatchNorm { eps } => batch_norm::forward(gpu, *eps, x, outputs),
        Op::BatchNormBackward { eps } => batch_norm::backward(gpu, *eps, x, outputs),
        Op::CrossEntropy { ignore } => softmax::cross_entropy(gpu, *ignore, &x[0], &x[1], out),
        Op::CrossEntropyBackward { ignore } => softmax::cross_entropy_backward(gpu, *ignore, x, out),
        Op::Attention(settings) => match gpu.driver.libraries() {
            Some(libraries) if libraries.attend(gpu, settings, x, outputs)? => Ok(()),
            _ => attention::forward(gpu, settings, x, outputs),
        },
        Op::AttentionBackward { settings, .. } => match gpu.driver.libraries() {
            Some(libraries) if libraries.attend_backward(gpu, settings, x, outputs)? => Ok(()),
            _ => attention::backward(gpu, settings, x, outputs),
        },
        Op::Resample => index::resample(gpu, x, out),
        Op::LstmStep => lstm::step(gpu, x, outputs),
        Op::LstmStepBackward => lstm::step_backward(gpu, x, outputs),
        Op::PagedAttention(settings) => paged::attention(gpu, settings, x, out),
        Op::Rope(layout) => rope::rope(gpu, *layout, x, out),
        Op::Conv(conv) => conv::run(gpu, conv, Pass::Forward, [&x[0], &x[1], out], x.get(2)),
        Op::ConvBackwardInput(conv, _) => conv::run(gpu, conv, Pass::BackwardInput, [out, &x[1], &x[0]], None),
        Op::ConvBackwardWeight(conv) => conv::run(gpu, conv, Pass::BackwardWeight, [&x[1], out, &x[0]], None),
        Op::MaxPool(window) => pooling::max_pool(gpu, &Regions::Sliding(**window), &x[0], outputs),
        Op::MaxPoolBackward(window, _) => pooling::max_pool_backward(gpu, &Regions::Sliding(**window), x, out),
        Op::AvgPool(regions) => pooling::avg_pool(gpu, regions, &x[0], out),
        Op::AvgPoolBackward(regions, _) => pooling::avg_pool_backward(gpu, regions, &x[0], out),
        Op::SumSquares => update::sum_squares(gpu, x, out),
        Op::Update(rules) => update::update(gpu, rules, x, outputs),
        // Only the CPU engine packs, and what `has_kernel` leaves out is decomposed.
        _ => Err(error!(Engine, "this engine has no kernel for {}", op.name())),
    }
}
