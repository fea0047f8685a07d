//! The CPU engine.
//!
//! Kernels compute floats in `f32`, and integers in their own width or in `i64`. They cut work into pieces by shape
//! alone, so that results are bit-equal on any number of threads.

mod attention;
mod chain;
mod columns;
mod conv;
mod copy;
mod custom;
mod elementwise;
mod generate;
mod halves;
mod index;
mod integers;
mod lanes;
mod lstm;
mod math;
mod matmul;
mod matrix;
mod norm;
mod number;
mod pieces;
mod pool;
mod pooling;
mod quant;
mod reduce;
mod resample;
mod rope;
mod simd;
mod softmax;
mod sort;
mod source;
mod update;
mod vectors;
mod view;

use std::cell::Cell;
use std::sync::Arc;

use smallvec::SmallVec;

pub use self::pool::set_threads;
use self::view::{Out, View};
use super::discovery::{Hardware, Survey, host_hardware};
use super::{Block, Capabilities, Deferred, Engine, HostBuffer, Input, Output, Payload};
use crate::ops::custom::CustomKernel;
use crate::ops::{DType, Op, Spec, ValueCheck};
use crate::{Device, Result};

/// The threads and the instruction set in use, or what is wrong with their settings.
fn describe() -> Result<String> {
    let threads = pool::threads()?;
    Ok(format!("{threads} thread{}, {}", if threads == 1 { "" } else { "s" }, simd::chosen()?.name()))
}

pub(super) fn survey() -> Survey {
    let settings = describe().map_err(|error| error.to_string())?;
    let host = host_hardware();
    Ok(vec![Hardware { name: format!("{} ({settings})", host.name), ..host }])
}

pub(crate) struct CpuEngine {
    /// Held while the actor has work.
    core: Cell<Option<pool::Core>>,
}

impl CpuEngine {
    pub(crate) fn open() -> Result<Self> {
        describe().map(|_| Self { core: Cell::new(None) })
    }
}

impl Engine for CpuEngine {
    type Buffer = HostBuffer;

    const CAPABILITIES: Capabilities = Capabilities { runs_chains: true, ..Capabilities::NONE };

    fn supports_dtype(&self, _: DType) -> bool {
        true
    }

    fn has_kernel(&self, _: &Op, _: &[Input<HostBuffer>], _: &Spec) -> bool {
        true
    }

    fn allocate(&self, spec: &Spec) -> Result<HostBuffer> {
        Block::new(spec.bytes()).map(Arc::new)
    }

    fn is_exclusive(&self, buffer: &HostBuffer) -> bool {
        Arc::strong_count(buffer) == 1 && buffer.is_writable()
    }

    fn upload(&self, data: HostBuffer, _: &Spec) -> Result<HostBuffer> {
        Ok(data)
    }

    /// Elements that lie in order are not copied.
    fn download(&self, input: &Input<HostBuffer>) -> Result<Deferred<HostBuffer>> {
        let bytes = input.spec().bytes();
        let data = match &input.buffer {
            Some(buffer) if bytes > 0 && input.layout().is_contiguous() => {
                Block::part(buffer, input.layout().offset * input.dtype().size(), bytes)
            }
            _ => packed(input)?,
        };
        Ok(Deferred::Now(data))
    }

    /// A part of a buffer is copied, or the tensor that is made of it would keep the whole alive.
    fn export(&self, input: &Input<HostBuffer>, _: Device) -> Result<Deferred<Payload>> {
        let whole =
            input.buffer.clone().filter(|buffer| input.layout().covers(buffer.bytes().len() / input.dtype().size()));
        Ok(Deferred::Now(Payload::Host(whole.map_or_else(|| packed(input), Ok)?)))
    }

    fn validate(&self, input: &Input<HostBuffer>, check: ValueCheck) -> Result<Deferred<()>> {
        index::validate(View::of(input), check).map(Deferred::Now)
    }

    #[inline]
    fn execute(&self, op: &Op, inputs: &[Input<HostBuffer>], outputs: &mut [Output<HostBuffer>]) -> Result<()> {
        if let [output] = outputs
            && elementwise::tiny(op, inputs, output)
        {
            return Ok(());
        }
        let views: SmallVec<[_; 5]> = inputs.iter().map(View::of).collect();
        run(op, &views, &mut outputs.iter_mut().map(Out::of).collect::<SmallVec<[_; 3]>>())
    }

    fn set_busy(&self, busy: bool) {
        self.core.set(busy.then(|| self.core.take().unwrap_or_else(pool::Core::claim)));
    }

    fn finish(&self) -> Result<Deferred<()>> {
        Ok(Deferred::Now(()))
    }

    fn cached_bytes(&self) -> usize {
        Block::cached_bytes()
    }

    fn trim(&self, keep: usize) {
        Block::trim_cache(keep);
    }

    fn trim_all(&self) {
        Block::empty_cache();
    }

    #[cfg(target_os = "linux")]
    fn note_long_lived(&self, buffers: &[&HostBuffer]) {
        super::host::huge_pages::request(buffers.iter().map(|buffer| buffer.bytes()));
    }
}

fn packed(input: &Input<HostBuffer>) -> Result<HostBuffer> {
    let mut block = Block::new(input.spec().bytes())?;
    copy::pack(View::of(input), block.bytes_mut());
    Ok(Arc::new(block))
}

/// The result of an operation that has no inputs.
#[cfg(feature = "tch")]
pub(super) fn generate(op: &Op, spec: &Spec) -> Result<Block> {
    let mut block = Block::new(spec.bytes())?;
    run(op, &[], &mut [Out { bytes: block.bytes_mut(), dtype: spec.dtype, shape: &spec.shape }]).map(|()| block)
}

/// What dropout multiplies each element by, from the one with the index `first` on.
#[cfg(feature = "tch")]
pub(super) fn dropout_factors(dropout: &crate::ops::Dropout, first: usize, out: &mut [f32]) {
    generate::dropout_factors(dropout, first, out);
}

fn run(op: &Op, x: &[View], outputs: &mut [Out]) -> Result<()> {
    let out = &mut outputs[0];
    match op {
        Op::Fill(value, _) => generate::fill(*value, out),
        Op::Iota(terms, _) => generate::iota(**terms, out),
        Op::Random(draw, _) => generate::random(draw, out),
        Op::Copy(_) if x[0].dtype == out.dtype => copy::copy(x[0], out),
        Op::Copy(_) => elementwise::cast(x[0], out),
        Op::Unary(op) => elementwise::unary(*op, x[0], out),
        Op::Binary(op) => elementwise::binary(*op, x[0], x[1], out),
        Op::BinaryScalar { op, scalar, reversed } => elementwise::with_scalar(*op, x[0], *scalar, *reversed, out),
        Op::Select => elementwise::select([x[0], x[1], x[2]], out),
        Op::Chain(program) => chain::run(program, x, outputs),
        Op::Reduce { op, dims } => reduce::reduce(*op, *dims, x[0], out),
        Op::Cumsum { dim } => reduce::cumsum(*dim, x[0], out),
        Op::Sort { dim, descending, .. } => sort::sort(*dim, *descending, x[0], outputs),
        Op::Matmul => matmul::matmul(x[0], x[1], out),
        Op::Gather { dim } => index::gather(*dim, x[0], x[1], out),
        Op::ScatterAdd { dim } => index::scatter_add(*dim, x[1], x[2], out),
        Op::ScatterRows => index::scatter_rows(x[1], x[2], out),
        Op::Assign(part) => copy::assign(part, x[1], out),
        Op::Append(_) => unreachable!("the actor runs it as other operations"),
        Op::Concat { dim } => copy::concat(*dim, x, out),
        Op::Replace => copy::copy(x[1], out),
        Op::Check(_) => Ok(()),
        Op::Unfold(window) => conv::unfold(window, x[0], out),
        Op::Fold(window, _) => conv::fold(window, x[0], out),
        Op::Dequantize { scheme, .. } => quant::dequantize(*scheme, x[0], out),
        Op::Quantize(scheme) => quant::quantize(*scheme, x[0], outputs),
        Op::Pack(scheme) => quant::pack(*scheme, x, outputs),
        Op::Unpack { scheme, .. } => quant::unpack(*scheme, x[0], outputs),
        Op::Custom(call) => match &call.kernel {
            CustomKernel::Cpu(kernel) => custom::run(&**kernel, x, outputs),
            CustomKernel::Gpu(..) => unreachable!("a GPU's kernel is queued only on a GPU"),
        },
        Op::CastAll(_) => {
            let mut pairs = x.iter().zip(outputs).filter(|(_, out)| !out.bytes.is_empty());
            pairs.try_for_each(|(&x, out)| elementwise::cast(x, out))
        }
        Op::Dropout(dropout) => generate::dropout(dropout, x[0], out),
        Op::PackedMatmul(product) => quant::product(*product, x[0], x[1], out),
        Op::Linear => matmul::linear(x[0], x[1], x[2], out, None),
        Op::Softmax { log } => softmax::softmax(*log, out.shape.len() - 1, x[0], out),
        Op::SoftmaxBackward { log } => softmax::softmax_backward(*log, out.shape.len() - 1, x[0], x[1], out),
        Op::SoftmaxAlong { log, dim } => softmax::softmax(*log, *dim, x[0], out),
        Op::SoftmaxAlongBackward { log, dim } => softmax::softmax_backward(*log, *dim, x[0], x[1], out),
        Op::Norm(norm) => norm::norm(*norm, x, outputs),
        Op::NormBackward(norm) => norm::norm_backward(*norm, x, outputs),
        Op::BatchNorm { eps } => norm::batch_norm(*eps, x, outputs),
        Op::BatchNormBackward { eps } => norm::batch_norm_backward(*eps, x, outputs),
        Op::BatchNormWith { eps } => norm::batch_norm_with(*eps, x, out),
        Op::GroupNorm(norm) => norm::group_norm(*norm, x, outputs),
        Op::GroupNormBackward(norm) => norm::group_norm_backward(*norm, x, outputs),
        Op::Recurrence { dim } => reduce::recurrence(*dim, x, out),
        Op::RowSquares => reduce::row_squares(x[0], out),
        Op::Resample => resample::resample(x, out),
        Op::ResampleBackward { .. } => resample::resample_backward(x, out),
        Op::LstmStep => lstm::step(x, outputs),
        Op::LstmStepBackward => lstm::step_backward(x, outputs),
        Op::CrossEntropy { ignore } => softmax::cross_entropy(*ignore, x[0], x[1], out),
        Op::CrossEntropyBackward { ignore } => softmax::cross_entropy_backward(*ignore, x, out),
        Op::Attention(settings) => attention::forward(**settings, x, outputs),
        Op::AttentionBackward { settings, .. } => attention::backward(**settings, x[0], &x[3..], outputs),
        Op::PagedAttention(settings) => attention::paged::forward(settings, x, out),
        Op::Rope(layout) => rope::rope(*layout, x, out),
        Op::Conv(conv) => conv::forward(conv, x, out, None),
        Op::ConvBackwardInput(conv, _) => conv::backward_input(conv, x[0], x[1], out),
        Op::ConvBackwardWeight(conv) => conv::backward_weight(conv, x[0], x[1], out),
        Op::MaxPool(window) => pooling::max_pool(window, x[0], outputs),
        Op::MaxPoolBackward(..) => pooling::max_pool_backward(x[0], x[1], out),
        Op::AvgPool(regions) => pooling::avg_pool(regions, x[0], out),
        Op::AvgPoolBackward(regions, _) => pooling::avg_pool_backward(regions, x[0], out),
        Op::SumSquares => update::sum_squares(x, out),
        Op::Update(rules) => update::update(rules, x, outputs),
    }
}
