//! Attention on views, as calls of cuDNN's flash kernels.

use super::super::attention::by_head;
use super::super::elementwise::{map, packed};
use super::super::generate::iota;
use super::super::gpu::Gpu;
use super::super::lang::{F32, I32, Operand as _, U32, Value, fold, iterate, split, when};
use super::super::matmul::THIN;
use super::super::view::View;
use super::calls::{address, operand};
use crate::devices::GpuSettings;
use crate::devices::cuda::{self, Attention, Cudnn, Gradients, Operand, Outcome};
use crate::error::ensure;
use crate::ops::{AttentionOp, Dropout, Layout, philox};
use crate::{DType, Result};

/// cuDNN takes about half a second to compile for each new shape. So it gets lengths that are multiples of this, which
/// come again and again; and others only if they have this many scores.
const ROUND_LENGTH: usize = 64;
const MANY_SCORES: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(super) struct Flash<'a> {
    pub cudnn: &'a Cudnn,
    pub fastest: bool,
}

/// Whether cuDNN is worth asking, and its results would mean what ours do. Its dropout draws another mask. Its backward pass finds the weights
/// from the log-sum-exp, which loses them where a mask of floats adds a huge number to all of a row.
pub(super) fn suits(allowed: GpuSettings, settings: &AttentionOp, inputs: &[View]) -> bool {
    let scores = inputs[0].shape().with(3, inputs[1].shape()[2]);
    let is_round = scores[2..].iter().all(|length| length.is_multiple_of(ROUND_LENGTH));
    inputs[0].dtype != DType::F32
        && (is_round || scores[2] > THIN && scores.elements() >= MANY_SCORES)
        && inputs.iter().all(|input| input.elements() > 0)
        && inputs.get(3).is_none_or(|mask| mask.dtype == DType::Bool)
        && !(settings.dropout.is_some() && allowed.deterministic)
}

/// A call, with the memory that was made for it.
struct Call {
    attention: Attention,
    _scratch: [Option<View>; 2],
}

impl Flash<'_> {
    /// `results` are the output and the log-sum-exps.
    fn call(self, gpu: &Gpu, settings: &AttentionOp, inputs: &[View], results: &[View]) -> Result<Call> {
        let mask = inputs.get(3).map(|mask| additive(gpu, &spread(mask, inputs), inputs[0].dtype)).transpose()?;
        let seed = settings.dropout.map(|dropout| seed(gpu, &dropout)).transpose()?;
        let dropout = |(dropout, seed): (Dropout, &View)| cuda::Dropout {
            probability: dropout.probability,
            seed: address(seed),
            offset: address(&seed.narrow(0, 1, 1)),
        };
        let attention = Attention {
            dtype: inputs[0].dtype,
            query: operand(&inputs[0]),
            key: operand(&inputs[1]),
            value: operand(&inputs[2]),
            output: operand(&by_head(&results[0])),
            log_sum_exp: address(&results[1]),
            scale: settings.scale,
            causal: settings.causal,
            mask: mask.as_ref().map(operand),
            dropout: settings.dropout.zip(seed.as_ref()).map(dropout),
            gradients: None,
            fastest: self.fastest,
        };
        Ok(Call { attention, _scratch: [mask, seed] })
    }

    pub(super) fn forward(
        self,
        gpu: &Gpu,
        settings: &AttentionOp,
        inputs: &[View],
        outputs: &[View],
    ) -> Result<Outcome> {
        let call = self.call(gpu, settings, inputs, outputs)?;
        // Only cuDNN can draw its mask again.
        let [query, key, value] = [0, 1, 2].map(|number| planned_gradient(&inputs[number]));
        let gradients = Some(Gradients { output: call.attention.output, query, key, value });
        if settings.dropout.is_some() && !self.cudnn.can_attend_backward(&Attention { gradients, ..call.attention }) {
            return Ok(Outcome::Declined("cuDNN has no backward pass for this attention with dropout".into()));
        }
        // SAFETY: the operands are views, which lie within their buffers, and the outputs overlap no input.
        let outcome = unsafe { self.cudnn.attend(&call.attention) }?;
        if outcome == Outcome::Queued {
            outputs[1].buffer.has_library_dropout.set(settings.dropout.is_some());
            inputs
                .get(3)
                .iter()
                .try_for_each(|mask| clear_blind_rows(gpu, settings, &spread(mask, inputs), outputs))?;
        }
        Ok(outcome)
    }

    pub(super) fn backward(
        self,
        gpu: &Gpu,
        settings: &AttentionOp,
        inputs: &[View],
        outputs: &[View],
    ) -> Result<Outcome> {
        let has_library_dropout = inputs[2].buffer.has_library_dropout.get();
        if settings.dropout.is_some() && !has_library_dropout {
            return Ok(Outcome::Declined("the forward pass drew our own mask".into()));
        }
        let call = self.call(gpu, settings, &inputs[3..], &inputs[1..3])?;
        let grad = &inputs[0];
        let grad = if grad.is_whole() { grad.with(Layout::dense(grad.shape())) } else { packed(gpu, grad)? };
        let [output, query, key, value] = [&grad, &outputs[0], &outputs[1], &outputs[2]].map(|x| operand(&by_head(x)));
        let attention = Attention { gradients: Some(Gradients { output, query, key, value }), ..call.attention };
        // SAFETY: as above.
        let outcome = unsafe { self.cudnn.attend(&attention) }?;
        if let Outcome::Declined(reason) = &outcome {
            ensure!(!has_library_dropout, Engine, "{reason}, though it drew the dropout; turn `deterministic` on");
        }
        Ok(outcome)
    }
}

/// How the gradient of an operand will lie.
fn planned_gradient(x: &View) -> Operand {
    let layout = Layout::dense(by_head(x).shape()).transpose(1, 2);
    Operand { address: 0, sizes: layout.shape.array(), strides: layout.strides.array() }
}

/// A mask in the shape of the scores.
fn spread(mask: &View, inputs: &[View]) -> View {
    mask.expand(inputs[0].shape().with(3, inputs[1].shape()[2]))
}

/// Zeros and negative infinities, repeated only along the keys.
fn additive(gpu: &Gpu, mask: &View, dtype: DType) -> Result<View> {
    let mut distinct = mask.layout.without_repeats();
    distinct.shape[3] = mask.shape()[3];
    let added = gpu.scratch(dtype, &distinct.shape)?;
    let formula = |_, [sees]: [Value; 1]| [0.typed(F32).unless(sees.eq(0), f32::NEG_INFINITY)];
    map(gpu.kernel("additive_mask"), [&mask.with(distinct)], [&added], formula).map(|()| added)
}

/// cuDNN's seed and offset. The seed is a block of the draw that no element uses, and differs from shard to shard.
fn seed(gpu: &Gpu, Dropout { draw, .. }: &Dropout) -> Result<View> {
    let [[low], [high], ..] = philox::blocks::<1>(draw.key, draw.counter, !draw.offset);
    let seed = i64::from(high >> 1) << 32 | i64::from(low);
    let both = gpu.scratch(DType::I64, &[2])?;
    iota(gpu, [seed.into(), (-seed).into()], &both).map(|()| both)
}

/// Gives each query that sees no key zeros, where cuDNN promises nothing.
fn clear_blind_rows(gpu: &Gpu, settings: &AttentionOp, mask: &View, outputs: &[View]) -> Result<()> {
    let shape @ [_, _, queries, keys] = mask.shape().array();
    let first_sees = if settings.causal { keys as i64 + 1 - queries as i64 } else { keys as i64 };
    let mut kernel = gpu.kernel("clear_blind_rows");
    let (mask, out, log_sums) =
        (kernel.grid::<4>(mask), kernel.output(&by_head(&outputs[0])), kernel.output(&outputs[1]));
    let (sizes, width, first_sees) =
        (kernel.sizes(shape), kernel.size(outputs[0].shape()[3]), kernel.word(first_sees as u32));
    kernel.for_each(outputs[1].elements(), move |row| {
        let [sample, head, query] = split(row, [sizes[0], sizes[1], sizes[2]]);
        let seen = (first_sees + query).cast(I32).max(0).cast(U32).min(sizes[3]);
        let is_hidden =
            |[key]: [Value; 1]| mask.get([sample, head, query, sizes[3].min(key + 1) - 1]).eq(0) & seen.gt(key);
        let [first_seen] = iterate([0.typed(U32)], is_hidden, |[key]| [key + 1]);
        when(first_seen.eq(seen), || {
            log_sums.set(row, 0.typed(F32));
            fold((0, width, 1), [], |column, []| {
                out.set(row * width + column, 0.typed(F32));
                []
            });
        });
    })
}

#[cfg(test)]
mod tests {
    use super::super::super::generate::fill;
    use super::*;
    use crate::ops::{Dims, Spec};

    /// The emulator has no cuDNN, so without a GPU nothing else runs the kernels before and after it.
    #[test]
    #[ignore = "needs the emulator: scripts/test-all libraries"]
    fn a_mask_becomes_additive_and_queries_that_see_no_key_get_zeros() -> Result<()> {
        let gpu = super::super::connect(0)?;
        let read = |x: &View| -> Result<Vec<f32>> {
            Ok(bytemuck::cast_slice(gpu.driver.download(&x.buffer)?.wait()?.bytes()).to_vec())
        };
        // Two samples of three tokens: one is padded on the left, and the other is all padding.
        let spec = Spec { dtype: DType::Bool, shape: Dims::of(&[2, 1, 1, 3]) };
        let mask = gpu.reserve(&spec, |capacity| gpu.driver.upload(&[0, 1, 1, 0, 0, 0], capacity))?;
        let mask = View::whole(&mask, &spec).expand(Dims::of(&[2, 2, 3, 3]));
        let hidden = f32::NEG_INFINITY;
        assert_eq!(read(&additive(&gpu, &mask, DType::F32)?)?, [hidden, 0.0, 0.0, hidden, hidden, hidden]);

        for (causal, first) in [(true, 0.0), (false, 1.0)] {
            let outputs = [gpu.scratch(DType::F32, &[2, 3, 2, 4])?, gpu.scratch(DType::F32, &[2, 2, 3])?];
            outputs.iter().try_for_each(|output| fill(&gpu, 1, output))?;
            clear_blind_rows(&gpu, &AttentionOp { causal, scale: 1.0, dropout: None }, &mask, &outputs)?;
            assert_eq!(read(&outputs[0])?, [&[first; 8][..], &[1.0; 16], &[0.0; 24]].concat());
            assert_eq!(read(&outputs[1])?, [[first, 1.0, 1.0], [first, 1.0, 1.0], [0.0; 3], [0.0; 3]].concat());
        }
        Ok(())
    }
}
