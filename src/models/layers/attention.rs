//! Self-attention, with shared heads, rotary positions, a sliding window and a cache.

use super::parts::Projection;
use super::{BlockSettings, Layout, Named, Norm, flat_module};
use crate::nn::{KvCache, Mode, PagedStep};
use crate::{AttentionOptions, DType, Device, RopeLayout, Tensor};

/// What the blocks of one pass have in common.
#[derive(Clone, Debug)]
pub(in crate::models) struct Context {
    pub layout: Layout,
    is_causal: bool,
    /// The cosines and the sines for RoPE, as `[length, head width / 2]`.
    angles: Option<[Tensor; 2]>,
    /// What is added to the scores, as `[1, heads, length, length]`.
    bias: Option<Tensor>,
    /// The bias, and what hides the padding.
    mask: Option<Tensor>,
}

impl Context {
    /// Each token sees those before it. Padding follows the tokens, so it needs no mask.
    pub(in crate::models) fn causal(layout: Layout, angles: Option<[Tensor; 2]>) -> Self {
        Self { layout, is_causal: true, angles, bias: None, mask: None }
    }

    /// Each token sees all of its row.
    pub(in crate::models) fn bidirectional(layout: Layout, bias: Option<Tensor>, device: Device) -> Self {
        let seen = layout.is_packed().then(|| layout.mask(device).reshape([layout.rows, 1, 1, layout.length]));
        let mask = match (seen, &bias) {
            (Some(seen), Some(bias)) => Some(seen.where_cond(bias, f32::NEG_INFINITY)),
            (seen, _) => seen.or(bias.clone()),
        };
        Self { layout, is_causal: false, angles: None, bias, mask }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Attention {
    /// If there are no projections for keys and values, this one gives all three.
    query: Named<Projection>,
    key: Option<Named<Projection>>,
    value: Option<Named<Projection>>,
    query_norm: Option<Named<Norm>>,
    key_norm: Option<Named<Norm>>,
    output: Named<Projection>,
    settings: BlockSettings,
    mode: Mode,
}

flat_module!(Attention { query, key, value, query_norm, key_norm, output, mode });

impl Attention {
    pub(super) fn new(settings: &BlockSettings, device: Device) -> Self {
        let BlockSettings { names, width, head_width, .. } = *settings;
        let all = settings.heads * head_width;
        let shared = settings.shared_heads * head_width;
        let input = |name, outputs| Named::new(name, Projection::new([width, outputs], settings.has_qkv_bias, device));
        let norm = |name| Named::new(name, Norm::new(settings.norm, head_width, device));
        Self {
            query: input(names.query, if names.key_and_value.is_some() { all } else { 3 * all }),
            key: names.key_and_value.map(|[name, _]| input(name, shared)),
            value: names.key_and_value.map(|[_, name]| input(name, shared)),
            query_norm: names.head_norms.map(|[name, _]| norm(name)),
            key_norm: names.head_norms.map(|[_, name]| norm(name)),
            output: Named::new(names.output, Projection::new([all, width], settings.has_output_bias, device)),
            settings: *settings,
            mode: Mode::default(),
        }
    }

    pub(super) fn projections(&mut self) -> impl Iterator<Item = &mut Named<Projection>> {
        [&mut self.query].into_iter().chain(&mut self.key).chain(&mut self.value).chain([&mut self.output])
    }

    /// Keeps the shape.
    pub(super) fn forward(&self, x: &Tensor, context: &Context, cache: Option<&mut KvCache>) -> Tensor {
        let layout = &context.layout;
        let inputs = self.project(x, x);
        // Taking the rows one by one would make the backward pass quadratic in their number, and change dropout's masks.
        let is_inference = self.dropout() == 0.0 && !inputs.iter().any(Tensor::is_tracked);
        let attended = if is_inference && layout.is_mostly_padding() {
            let row = |row| {
                let span = layout.span(row);
                let own = inputs.each_ref().map(|input| input.narrow(1, span.start, span.len()));
                self.attend(own, context, context.bias.as_ref(), None)
            };
            Tensor::cat(&(0..layout.rows).map(row).collect::<Vec<_>>(), 1)
        } else {
            layout.pack(&self.attend(inputs.map(|input| layout.pad(&input)), context, context.mask.as_ref(), cache))
        };
        self.output.forward(&attended)
    }

    /// The results for `firsts` alone, which are the first tokens of the rows of `x`. Attention must not be causal.
    pub(super) fn forward_firsts(&self, firsts: &Tensor, x: &Tensor, context: &Context) -> Tensor {
        let [query, key, value] = self.project(firsts, x);
        let inputs = [query, context.layout.pad(&key), context.layout.pad(&value)];
        self.output.forward(&self.attend(inputs, context, context.mask.as_ref(), None))
    }

    /// For the tokens of a step, as `[1, tokens, width]`.
    pub(super) fn forward_paged(
        &self,
        x: &Tensor,
        angles: Option<&[Tensor; 2]>,
        step: &mut PagedStep,
        layer: usize,
    ) -> Tensor {
        let tokens = step.tokens().len() as isize;
        let [query, key, value] =
            self.project(x, x).map(|x| x.reshape([tokens, -1, self.settings.head_width as isize]));
        let [query, key] = [(query, &self.query_norm), (key, &self.key_norm)].map(|(mut x, norm)| {
            if let Some(norm) = norm {
                x = norm.forward(&x);
            }
            if let Some([cos, sin]) = angles { x.rope(cos, sin, RopeLayout::Halves) } else { x }
        });
        let attended = step.attend(layer, [&query, &key, &value], self.settings.scale, self.settings.window);
        self.output.forward(&attended.reshape([1, tokens, -1]))
    }

    fn dropout(&self) -> f64 {
        if self.mode.is_training() { self.settings.attention_dropout } else { 0.0 }
    }

    /// The queries of `asking`, and the keys and the values of `x`.
    fn project(&self, asking: &Tensor, x: &Tensor) -> [Tensor; 3] {
        let projected = self.query.forward(asking);
        match self.key.as_ref().zip(self.value.as_ref()) {
            Some((key, value)) => [projected, key.forward(x), value.forward(x)],
            None => {
                let width = self.settings.heads * self.settings.head_width;
                [0, 1, 2].map(|part| projected.narrow(2, part * width, width))
            }
        }
    }

    /// The inputs and the result are `[rows, length, heads × head width]`. The mask and the angles may be for longer rows.
    fn attend(
        &self,
        inputs: [Tensor; 3],
        context: &Context,
        mask: Option<&Tensor>,
        cache: Option<&mut KvCache>,
    ) -> Tensor {
        let (&[rows, queries, _], &[_, keys, _]) = (inputs[0].shape(), inputs[1].shape()) else {
            // One of them has failed, and the sum has its error.
            return &inputs[0] + &inputs[1];
        };
        let heads = |x: &Tensor, length: usize, norm: Option<&Named<Norm>>| {
            let x = x.reshape([rows as isize, length as isize, -1, self.settings.head_width as isize]);
            norm.map_or_else(|| x.clone(), |norm| norm.forward(&x)).transpose(1, 2)
        };
        let rotated = |x: Tensor| match &context.angles {
            Some([cos, sin]) => x.rope(&cos.narrow(0, 0, keys), &sin.narrow(0, 0, keys), RopeLayout::Halves),
            None => x,
        };
        let query = rotated(heads(&inputs[0], queries, self.query_norm.as_ref()));
        let key = rotated(heads(&inputs[1], keys, self.key_norm.as_ref()));
        let value = heads(&inputs[2], keys, None);
        drop(inputs);
        let (mut key, mut value, all_keys) = match cache {
            Some(cache) => {
                let (key, value) = cache.append(&key, &value);
                (key, value, cache.len())
            }
            None => (key, value, keys),
        };

        let mut options = AttentionOptions::default().causal(context.is_causal).scale(self.settings.scale);
        if let Some(mask) = mask {
            let mask_rows = mask.shape().get(2).map_or(1, |&own| own.min(queries));
            options = options.mask(&mask.narrow(2, 0, mask_rows).narrow(3, 0, keys));
        }
        if let Some(window) = self.settings.window.filter(|&window| all_keys > window) {
            let seen = all_keys.min(window + queries - 1);
            key = key.narrow(2, all_keys - seen, seen);
            value = value.narrow(2, all_keys - seen, seen);
            if seen > window {
                let oldest = (seen - queries + 1) as i64 - window as i64;
                options = options.mask(&Tensor::ones([queries, seen], DType::Bool, query.device()).triu(oldest));
            }
        }
        query.attention(&key, &value, options.dropout(self.dropout())).transpose(1, 2).flatten(2, 3)
    }
}
