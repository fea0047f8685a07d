//! Attention and rotary position embedding, where a graph has them as single operators.

use super::layout::padded;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, Outputs, outputs};
use crate::onnx::errors::{invalid, require};
use crate::{AttentionOptions, DType, Result, RopeLayout, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Attention" => {
            let attention = Attention::new(node);
            Kernel::with_outputs(4, move |call| attention.run(call))
        }
        "RotaryEmbedding" => {
            let heads =
                node.integer("num_heads").filter(|&heads| heads != 0).map(|heads| node.within("num_heads", heads, 1));
            let rotated = node.within("rotary_embedding_dim", node.integer("rotary_embedding_dim").unwrap_or(0), 0);
            let layout = if node.flag("interleaved", false) { RopeLayout::Interleaved } else { RopeLayout::Halves };
            Kernel::new(move |call| rotate(call, heads, rotated, layout))
        }
        _ => return None,
    })
}

/// As `[batch, heads, length, width]`, from that or from `[batch, length, heads * width]`.
fn by_head(x: &Tensor, heads: Option<usize>) -> Result<Tensor> {
    let &[batch, length, features] = x.shape() else { return x.dims::<4>().map(|_| x.clone()) };
    let heads = heads.ok_or_else(|| invalid("an input of 3 dimensions needs the number of heads"))?;
    Ok(x.reshape([batch, length, heads, features / heads]).transpose(1, 2))
}

/// Undoes [`by_head`] for a result.
fn shaped_as(y: Tensor, input: &Tensor) -> Tensor {
    if input.rank() == 3 { y.transpose(1, 2).flatten(2, 3) } else { y }
}

fn rotate(call: &Call, heads: Option<usize>, rotated: usize, layout: RopeLayout) -> Result<Tensor> {
    let input = call.tensor(0)?;
    let x = by_head(&input, heads)?;
    let [.., width] = x.dims::<4>()?;
    let rotated = if rotated == 0 { width } else { rotated };
    require!(rotated <= width, Shape, "it cannot rotate {rotated} of {width} features");
    let positions = call.optional_tensor(3)?;
    let angles = |table: Tensor| {
        let rows = positions.iter().fold(table, |table, positions| table.embedding(positions));
        rows.narrow(-1, 0, rotated / 2).unsqueeze(1).cast(x.dtype())
    };
    let y = x.narrow(3, 0, rotated).rope(&angles(call.tensor(1)?), &angles(call.tensor(2)?), layout);
    Ok(shaped_as(if rotated == width { y } else { Tensor::cat(&[y, x.slice((.., .., .., rotated..))], 3) }, &input))
}

struct Attention {
    /// Of the queries, and of the keys and values.
    heads: [Option<usize>; 2],
    scale: Option<f64>,
    softcap: f64,
    is_causal: bool,
    /// How far before and after its own position a query sees.
    window: [Option<usize>; 2],
    /// If the scores are an output, the stage that they are taken at.
    scores: Option<usize>,
}

impl Attention {
    fn new(node: &Attributes) -> Self {
        // The softmax is always computed in `f32`.
        node.dtype("softmax_precision");
        let reach = |name| node.integer(name).filter(|&size| size != -1).map(|size| node.within(name, size, 0));
        let stage = node.one_of("qk_matmul_output_mode", &[0, 1, 2, 3]) as usize;
        Self {
            heads: [node.size("q_num_heads"), node.size("kv_num_heads")],
            scale: node.float("scale"),
            softcap: node.float("softcap").unwrap_or(0.0),
            is_causal: node.flag("is_causal", false),
            window: ["left_window_size", "right_window_size"].map(reach),
            scores: node.has_output(3).then_some(stage),
        }
    }

    fn run(&self, call: &Call) -> Result<Outputs> {
        let input = call.tensor(0)?;
        let query = by_head(&input, self.heads[0])?;
        let with_past = |new: usize, past: usize| -> Result<Tensor> {
            let new = by_head(&call.tensor(new)?, self.heads[1])?;
            Ok(call.optional_tensor(past)?.into_iter().fold(new, |new, past| Tensor::cat(&[past, new], 2)))
        };
        let (key, value) = (with_past(1, 4)?, with_past(2, 5)?);
        let ([_, heads, queries, width], [_, shared, keys, _]) = (query.dims()?, key.dims()?);
        let past = call.optional_tensor(4)?.map_or(Ok(0), |past| past.dims().map(|[_, _, length, _]| length))?;
        let scale = self.scale.unwrap_or((width as f64).sqrt().recip());

        let is_fused = self.softcap <= 0.0 && self.scores.is_none();
        let has_own_triangle = is_fused && self.is_causal && past + queries == keys && call.optional(6).is_none();
        let mask = self.mask(call, [past, queries, keys], self.is_causal && !has_own_triangle)?;
        if is_fused {
            let options = AttentionOptions::default().scale(scale).causal(has_own_triangle);
            let options = mask.iter().fold(options, |options, mask| options.mask(&mask.cast(query.dtype())));
            let y = query.attention(&key, &value.cast(query.dtype()), options);
            return outputs([shaped_as(y, &input), key, value]);
        }

        let for_each_head = |x: &Tensor| {
            let repeats = (heads / shared.max(1)) as i64;
            x.cast(DType::F32).unsqueeze(2).expand([-1, -1, repeats, -1, -1]).flatten(1, 2)
        };
        let raw = query.cast(DType::F32).matmul(&for_each_head(&key).transpose(2, 3)) * scale;
        let capped = if self.softcap > 0.0 { (&raw / self.softcap).tanh() * self.softcap } else { raw.clone() };
        let masked = mask.iter().fold(capped.clone(), |scores, mask| scores + mask);
        let is_blind = masked.eq(f64::NEG_INFINITY).all_keepdim(3);
        let weights = masked.masked_fill(&is_blind, 0).softmax(3).masked_fill(&is_blind, 0);
        let y = shaped_as(weights.matmul(&for_each_head(&value)).cast(query.dtype()), &input);
        let scores = [raw, capped, masked, weights][self.scores.unwrap_or(0)].cast(query.dtype());
        outputs([y, key, value, scores])
    }

    /// What is added to the scores, as `f32`.
    fn mask(&self, call: &Call, [past, queries, keys]: [usize; 3], is_causal: bool) -> Result<Option<Tensor>> {
        let device = call.device()?;
        let hiding = |is_seen: Tensor| is_seen.where_cond(0.0, f64::NEG_INFINITY);
        let mut terms = Vec::new();
        if let Some(mask) = call.optional_tensor(3)? {
            let mask = if mask.dtype() == DType::Bool { hiding(mask) } else { mask.cast(DType::F32) };
            let mut widths = vec![[0; 2]; mask.rank()];
            if let Some((ends, &own)) = widths.last_mut().zip(mask.shape().last()) {
                ends[1] = keys.saturating_sub(own) as i64;
            }
            terms.push(padded(mask, &widths, f64::NEG_INFINITY.into()));
        }
        let lengths = call.optional_tensor(6)?.map(|lengths| lengths.reshape([-1, 1, 1, 1]));
        let places = || Tensor::arange(0, keys, 1, device);
        terms.extend(lengths.iter().map(|lengths| hiding(places().lt(lengths))));
        let after = if is_causal { Some(0) } else { self.window[1] };
        if self.window[0].is_some() || after.is_some() {
            let own = Tensor::arange(0, queries, 1, device).unsqueeze(1);
            let ahead = places() - lengths.map_or_else(|| &own + past, |lengths| lengths - queries + &own);
            terms.extend(self.window[0].map(|reach| hiding(ahead.ge(-(reach as i64)))));
            terms.extend(after.map(|reach| hiding(ahead.le(reach))));
        }
        Ok(terms.into_iter().reduce(|sum, term| sum + term))
    }
}
