//! Fits attention to libtorch's fused kernels, whose gradients start from the saved log-sum-exp.

use tch::{Device, Kind, Tensor};

use super::{Attention, Saved, bias};
use crate::devices::torch::Outcome;
use crate::devices::torch::bindings::attention::Call;
use crate::devices::torch::convert::{copied, full};
use crate::ops::{Draw, philox};

/// The outputs and what to save, if a kernel takes this attention.
pub(super) fn forward(attention: &Attention, may_draw: bool) -> Outcome<Option<(Vec<Tensor>, Saved)>> {
    if !suits(attention, may_draw) {
        return Ok(None);
    }
    let (call, blind) = prepare(attention)?;
    let Some(([mut output, log_sums], saved)) = call.forward()? else { return Ok(None) };
    let mut log_sums = log_sums.f_flatten(2, -1)?.f_narrow(2, 0, attention.scores[2])?;
    if let Some(blind) = blind {
        // These queries get no gradient, so the saved output may change. The saved log-sum-exp keeps weights finite.
        output = output.f_masked_fill_(&blind, 0)?;
        log_sums = copied(&log_sums, Kind::Float, log_sums.device())?.f_masked_fill_(&blind.f_squeeze_dim(3)?, 0)?;
    }
    Ok(Some((vec![output.f_transpose(1, 2)?, log_sums], saved)))
}

pub(super) fn backward(attention: &Attention, saved: &Saved, grad: &Tensor) -> Outcome<Vec<Tensor>> {
    let (call, blind) = prepare(attention)?;
    let grad = match blind {
        Some(blind) => copied(grad, grad.kind(), grad.device())?.f_masked_fill_(&blind.f_transpose(1, 2)?, 0)?,
        None => aligned(&grad.f_contiguous()?)?,
    };
    call.backward(saved, &grad.f_transpose(1, 2)?)?.iter().map(|grad| grad.f_transpose(1, 2)).collect()
}

fn suits(Attention { settings, query, mask, .. }: &Attention, may_draw: bool) -> bool {
    // A log-sum-exp loses the weights of a row to which a mask adds a huge number, so floats stay off this path.
    let takes_mask = mask.as_ref().is_none_or(|mask| mask.kind() == Kind::Bool);
    let takes_dropout = settings.dropout.is_none_or(|dropout| may_draw && dropout.probability < 1.0);
    // The kernels find each row's greatest score before they scale it.
    takes_mask && takes_dropout && settings.scale > 0.0 && matches!(query.device(), Device::Cpu | Device::Cuda(_))
}

/// The call, and which queries see no key, if any may not. Kernels differ in what they make of such a query, so the
/// call lets it see all keys.
fn prepare(attention: &Attention) -> Outcome<(Call, Option<Tensor>)> {
    let Attention { settings, query, key, value, mask, scores } = attention;
    let [_, _, queries, keys] = *scores;
    let mut sees = mask.as_ref().map(Tensor::shallow_clone);
    // libtorch aligns its causal mask with the first key, and takes no other mask beside it.
    let causal = settings.causal && queries == keys && sees.is_none();
    if settings.causal && !causal && queries > 1 {
        let earlier = full(&[1, 1, queries, keys], 1, (Kind::Bool, query.device()))?.f_tril(keys - queries)?;
        sees = Some(if let Some(sees) = sees { sees.f_logical_and(&earlier)? } else { earlier });
    }
    let (bias, blind) = match sees {
        Some(sees) => {
            let blind = sees.f_any_dim(3, true)?.f_logical_not()?;
            let sees = sees.f_logical_or(&blind)?.f_expand([-1, -1, -1, keys], false)?;
            (bias(&sees, query.kind())?.f_expand(scores, false)?, Some(blind))
        }
        None => (Tensor::new(), None),
    };
    let call = Call {
        operands: [aligned(query)?, aligned(key)?, aligned(value)?, bias],
        scale: settings.scale.into(),
        dropout: settings.dropout.map_or(0.0, |dropout| dropout.probability.into()),
        seed: settings.dropout.map_or(0, |dropout| seed(&dropout.draw)),
        causal,
    };
    Ok((call, blind))
}

/// It differs between draws, and between the shards of one.
fn seed(draw: &Draw) -> u64 {
    let [[low], [high], ..] = philox::blocks::<1>(draw.key, draw.counter, draw.offset);
    u64::from(high) << 32 | u64::from(low)
}

/// The kernels want each row dense. The GPUs' load 16 bytes at a time, and do not check that a view allows it.
fn aligned(x: &Tensor) -> Outcome {
    let strides = x.stride();
    let is_even = |&stride: &i64| (stride as usize * x.kind().elt_size_in_bytes()).is_multiple_of(16);
    let loads = x.data_ptr().addr().is_multiple_of(16) && strides[..3].iter().all(is_even);
    let fits = strides[3] == 1 && (loads || x.device() == Device::Cpu);
    if fits { Ok(x.shallow_clone()) } else { copied(x, x.kind(), x.device()) }
}
