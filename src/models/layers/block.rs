//! The transformer block, and a stack of them.

use super::attention::Attention;
use super::parts::Projection;
use super::{Activation, Context, Layout, Named, Norm, NormKind, flat_module};
use crate::models::errors::require;
use crate::nn::{KvCache, Mode, PagedStep};
use crate::{Device, Result, Tensor, recompute};

/// What an architecture calls the layers of a block. A layer that has no name is left out.
#[derive(Debug)]
pub(in crate::models) struct BlockNames {
    /// The list of blocks.
    pub stack: &'static str,
    pub attention_norm: &'static str,
    pub query: &'static str,
    pub key_and_value: Option<[&'static str; 2]>,
    /// The norms of each head's queries and keys.
    pub head_norms: Option<[&'static str; 2]>,
    pub output: &'static str,
    pub mlp_norm: &'static str,
    pub gate: Option<&'static str>,
    pub up: &'static str,
    pub down: &'static str,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::models) struct BlockSettings {
    pub names: &'static BlockNames,
    pub width: usize,
    /// The width of the MLP.
    pub inner: usize,
    pub heads: usize,
    /// The heads of the keys and the values.
    pub shared_heads: usize,
    pub head_width: usize,
    /// What the scores of attention are multiplied by.
    pub scale: f64,
    /// How many tokens a query sees, with its own, if not all.
    pub window: Option<usize>,
    pub norm: NormKind,
    /// Whether the norms come before attention and the MLP, or after their sums with the input.
    pub norms_first: bool,
    pub activation: Activation,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    pub has_mlp_bias: bool,
    /// The dropout of the attention weights, of attention's output and of the MLP's.
    pub attention_dropout: f64,
    pub output_dropout: f64,
    pub mlp_dropout: f64,
}

impl BlockSettings {
    /// The original transformer's block, with no dropout.
    pub(in crate::models) fn plain(
        names: &'static BlockNames,
        [width, inner, heads]: [usize; 3],
        norm: NormKind,
        activation: Activation,
    ) -> Result<Self> {
        require!(width.is_multiple_of(heads), "a width of {width} cannot be split among {heads} heads");
        Ok(Self {
            names,
            width,
            inner,
            heads,
            shared_heads: heads,
            head_width: width / heads,
            scale: ((width / heads) as f64).sqrt().recip(),
            window: None,
            norm,
            norms_first: false,
            activation,
            has_qkv_bias: true,
            has_output_bias: true,
            has_mlp_bias: true,
            attention_dropout: 0.0,
            output_dropout: 0.0,
            mlp_dropout: 0.0,
        })
    }
}

#[derive(Clone, Debug)]
struct Block {
    attention_norm: Named<Norm>,
    attention: Attention,
    mlp_norm: Named<Norm>,
    gate: Option<Named<Projection>>,
    up: Named<Projection>,
    down: Named<Projection>,
    settings: BlockSettings,
    mode: Mode,
}

flat_module!(Block { attention_norm, attention, mlp_norm, gate, up, down, mode });

impl Block {
    fn new(settings: &BlockSettings, device: Device) -> Self {
        let BlockSettings { names, width, inner, .. } = *settings;
        let norm = |name| Named::new(name, Norm::new(settings.norm, width, device));
        let linear = |name, sizes| Named::new(name, Projection::new(sizes, settings.has_mlp_bias, device));
        Self {
            attention_norm: norm(names.attention_norm),
            attention: Attention::new(settings, device),
            mlp_norm: norm(names.mlp_norm),
            gate: names.gate.map(|name| linear(name, [width, inner])),
            up: linear(names.up, [width, inner]),
            down: linear(names.down, [inner, width]),
            settings: *settings,
            mode: Mode::default(),
        }
    }

    fn projections(&mut self) -> impl Iterator<Item = &mut Named<Projection>> {
        self.attention.projections().chain(&mut self.gate).chain([&mut self.up, &mut self.down])
    }

    fn forward(&self, x: Tensor, context: &Context, cache: Option<&mut KvCache>) -> Tensor {
        let attended = self.attention.forward(&self.norm_before(&self.attention_norm, &x), context, cache);
        self.after_attention(x, attended, &context.layout)
    }

    /// Only the first token of each row, as `[rows, 1, width]`.
    fn forward_firsts(&self, x: &Tensor, context: &Context) -> Tensor {
        let layout = &context.layout;
        let normed = self.norm_before(&self.attention_norm, x);
        let attended = self.attention.forward_firsts(&layout.firsts(&normed), &normed, context);
        self.after_attention(layout.firsts(x), attended, &Layout::dense(layout.rows, 1))
    }

    fn after_attention(&self, x: Tensor, attended: Tensor, layout: &Layout) -> Tensor {
        let dropout = |x, p| layout.dropout(x, if self.mode.is_training() { p } else { 0.0 });
        let x = self.norm_after(&self.attention_norm, dropout(attended, self.settings.output_dropout) + x);
        let mixed = self.mlp(&self.norm_before(&self.mlp_norm, &x));
        self.norm_after(&self.mlp_norm, dropout(mixed, self.settings.mlp_dropout) + x)
    }

    fn mlp(&self, x: &Tensor) -> Tensor {
        let activation = self.settings.activation;
        let hidden = match &self.gate {
            Some(gate) => activation.apply(&gate.forward(x)) * self.up.forward(x),
            None => activation.apply(&self.up.forward(x)),
        };
        self.down.forward(&hidden)
    }

    fn norm_before(&self, norm: &Norm, x: &Tensor) -> Tensor {
        if self.settings.norms_first { norm.forward(x) } else { x.clone() }
    }

    fn norm_after(&self, norm: &Norm, x: Tensor) -> Tensor {
        if self.settings.norms_first { x } else { norm.forward(&x) }
    }
}

/// At least one block.
#[derive(Clone, Debug)]
pub struct Stack {
    blocks: Named<Vec<Block>>,
    pub(in crate::models) recomputes: bool,
}

flat_module!(Stack { blocks });

impl Stack {
    pub(in crate::models) fn new(settings: &[BlockSettings], device: Device) -> Self {
        let blocks = settings.iter().map(|settings| Block::new(settings, device)).collect();
        Self { blocks: Named::new(settings[0].names.stack, blocks), recomputes: false }
    }

    pub(in crate::models) fn len(&self) -> usize {
        self.blocks.len()
    }

    /// The names of a block's linear layers.
    pub(in crate::models) fn projection_names(&mut self) -> Vec<&'static str> {
        self.blocks[0].projections().map(|projection| projection.name).collect()
    }

    /// Every linear layer, with its name in the model.
    pub(in crate::models) fn projections(&mut self) -> Vec<(String, &mut Projection)> {
        let stack = self.blocks.name;
        let mut all = Vec::new();
        for (number, block) in self.blocks.iter_mut().enumerate() {
            all.extend(block.projections().map(|layer| (format!("{stack}.{number}.{}", layer.name), &mut **layer)));
        }
        all
    }

    /// Keeps the shape.
    pub(in crate::models) fn forward(&self, x: Tensor, context: &Context) -> Tensor {
        self.blocks.iter().enumerate().fold(x, |x, (index, block)| in_layer(index, || self.run(block, x, context)))
    }

    /// For tokens that follow those in the caches, of which there is one for each block.
    pub(in crate::models) fn forward_cached(&self, x: Tensor, context: &Context, caches: &mut [KvCache]) -> Tensor {
        let layers = self.blocks.iter().zip(caches).enumerate();
        layers.fold(x, |x, (index, (block, cache))| in_layer(index, || block.forward(x, context, Some(cache))))
    }

    /// For the tokens of a step, as `[1, tokens, width]`. The angles of RoPE are `[tokens, 1, head width / 2]`.
    pub(in crate::models) fn forward_paged(
        &self,
        x: Tensor,
        angles: Option<&[Tensor; 2]>,
        step: &mut PagedStep,
    ) -> Tensor {
        let layout = Layout::dense(1, step.tokens().len());
        self.blocks.iter().enumerate().fold(x, |x, (layer, block)| {
            in_layer(layer, || {
                let attended =
                    block.attention.forward_paged(&block.norm_before(&block.attention_norm, &x), angles, step, layer);
                block.after_attention(x, attended, &layout)
            })
        })
    }

    /// The first token of each row, as `[rows, width]`, which spares most of the last block. Attention must not be causal.
    pub(in crate::models) fn forward_firsts(&self, x: Tensor, context: &Context) -> Tensor {
        let last = self.blocks.len() - 1;
        let x = (0..last).fold(x, |x, index| in_layer(index, || self.run(&self.blocks[index], x, context)));
        in_layer(last, || self.blocks[last].forward_firsts(&x, context)).squeeze(1)
    }

    fn run(&self, block: &Block, x: Tensor, context: &Context) -> Tensor {
        if !self.recomputes {
            return block.forward(x, context, None);
        }
        let context = context.clone();
        recompute(block, &[&x], move |block, inputs| block.forward(inputs[0].clone(), &context, None))
    }
}

/// Runs one block of a model in its span, so that `consort profile --by index` has a row for each.
pub(in crate::models) fn in_layer(index: usize, forward: impl FnOnce() -> Tensor) -> Tensor {
    tracing::debug_span!("layer", index).in_scope(forward)
}
