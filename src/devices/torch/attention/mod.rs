//! Attention: on one of libtorch's fused kernels where that gives the right answer, and otherwise in `blocks`.
//!
//! Query, key and value keep their dtype on a GPU, whatever the mask's is.

mod blocks;
mod fused;

use tch::{Kind, Tensor};

use super::Outcome;
pub(super) use super::bindings::attention::Saved;
use super::convert::{alike, distinct, full};
use super::random::Random;
use crate::ops::AttentionOp;

struct Attention<'a> {
    settings: &'a AttentionOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    /// Of rank 4, with a size of 1 wherever it repeats.
    mask: Option<Tensor>,
    /// The shape of the scores: batch, heads, queries and keys.
    scores: [i64; 4],
}

impl<'a> Attention<'a> {
    fn new(settings: &'a AttentionOp, inputs: &[Tensor]) -> Outcome<Self> {
        let [query, key, value] = alike(&inputs[..3])?.try_into().expect("there are three");
        let (batch, heads, queries, _) = query.size4()?;
        let scores = [batch, heads, queries, key.size()[2]];
        let mask = inputs.get(3).map(|mask| distinct(&mask.f_expand(scores, false)?)).transpose()?;
        Ok(Self { settings, query, key, value, mask, scores })
    }
}

/// The outputs of [`Op::Attention`](crate::ops::Op::Attention), and what a fused kernel has saved. `may_draw` lets
/// such a kernel draw its own dropout.
pub(super) fn forward(
    settings: &AttentionOp,
    inputs: &[Tensor],
    random: &Random,
    may_draw: bool,
) -> Outcome<(Vec<Tensor>, Option<Saved>)> {
    let attention = Attention::new(settings, inputs)?;
    match fused::forward(&attention, may_draw)? {
        Some((outputs, saved)) => Ok((outputs, Some(saved))),
        None => Ok((blocks::forward(&attention, random)?, None)),
    }
}

/// The outputs of [`Op::AttentionBackward`](crate::ops::Op::AttentionBackward), by the forward pass's own path.
pub(super) fn backward(
    settings: &AttentionOp,
    inputs: &[Tensor],
    saved: Option<&Saved>,
    random: &Random,
    gives_scores: bool,
) -> Outcome<Vec<Tensor>> {
    let attention = Attention::new(settings, &inputs[3..])?;
    let grad = inputs[0].f_to_kind(attention.query.kind())?;
    match saved {
        Some(saved) => fused::backward(&attention, saved, &grad),
        None => blocks::backward(&attention, &grad, random, gives_scores),
    }
}

/// What a boolean mask adds to the scores. Each row starts at a multiple of 16 elements, as the GPUs' kernels need.
fn bias(sees: &Tensor, kind: Kind) -> Outcome {
    let (batch, heads, queries, keys) = sees.size4()?;
    let padded = (keys as usize).next_multiple_of(16) as i64;
    let hidden = full(&[batch, heads, queries, padded], f64::NEG_INFINITY, (kind, sees.device()))?;
    hidden.f_narrow(3, 0, keys)?.f_masked_fill_(sees, 0)
}

#[cfg(test)]
mod tests {
    use crate::{AttentionOptions, Device, Generator, Result};

    #[derive(Clone, Copy, Debug)]
    enum Mask {
        None,
        /// Hides all keys from some queries.
        Booleans,
        /// Adds a huge number to all the scores of some queries.
        Floats,
    }

    /// The output and all the gradients, of 4 heads that share 2. These sizes take two blocks.
    fn results(device: Device, [queries, keys]: [usize; 2], causal: bool, mask: Mask, p: f64) -> Result<Vec<Vec<f32>>> {
        let source = Generator::new(1);
        let random = |shape: [usize; 4]| source.rand(shape, device) * 2.0 - 1.0;
        let shapes = [[2, 4, queries, 8], [2, 2, keys, 8], [2, 2, keys, 8]];
        let mut leaves = Vec::from(shapes.map(|shape| random(shape).requires_grad()));
        let sees = random([2, 1, queries, keys]).gt(-0.5).logical_and(random([2, 1, queries, 1]).gt(-0.8));
        let options = AttentionOptions::default().causal(causal).dropout(p);
        let options = match mask {
            Mask::None => options,
            Mask::Booleans => options.mask(&sees),
            Mask::Floats => {
                leaves.push(random([2, 1, queries, keys]).masked_fill(&sees.logical_not(), -1e30).requires_grad());
                options.mask(&leaves[3])
            }
        };
        // The dropout draws from this generator too.
        let y =
            crate::tensor::sharded(Generator::new(2), 0..2, || leaves[0].attention(&leaves[1], &leaves[2], options));
        let grads = (&y * random(shapes[0])).sum_all().backward()?;
        let grads = leaves.iter().map(|leaf| grads.get(leaf).expect("it has a gradient").to_vec());
        grads.chain([y.to_vec()]).collect()
    }

    #[test]
    fn both_paths_agree_with_the_cpu_engine_for_every_kind_of_mask() -> Result<()> {
        for sizes in [[300, 300], [280, 310], [600, 290]] {
            for (causal, p) in [(false, 0.0), (true, 0.0), (true, 0.25)] {
                for mask in [Mask::None, Mask::Booleans, Mask::Floats] {
                    let ours = results(Device::TchCpu, sizes, causal, mask, p)?;
                    let expected = results(Device::Cpu(0), sizes, causal, mask, p)?;
                    let mut pairs = ours.iter().flatten().zip(expected.iter().flatten());
                    let wrong = pairs.find(|&(a, b)| (a - b).is_nan() || (a - b).abs() > 1e-5 * (1.0 + b.abs()));
                    assert_eq!(wrong, None, "{sizes:?}, causal: {causal}, {mask:?}, dropout: {p}");
                }
            }
        }
        Ok(())
    }
}
