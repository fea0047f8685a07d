//! The base model of every architecture of text: embeddings, blocks and a norm.

use std::sync::Arc;

use super::encoders::distance_bucket;
use super::settings::Positions;
use super::{Settings, Tokens};
use crate::models::errors::require;
use crate::models::family::Family;
use crate::models::layers::{Context, Layout, Named, Norm, Stack, flat_module, indices};
use crate::models::model::{Architecture, Head};
use crate::models::{Config, Model};
use crate::nn::{Embedding, KvCache, Linear, Mode, PagedStep};
use crate::{DType, Device, Result, Tensor};

/// An encoder or a decoder with no head, for putting one of your own on.
#[derive(Clone, Debug)]
pub struct Transformer {
    pub(super) words: Named<Embedding>,
    positions: Option<Named<Embedding>>,
    types: Option<Named<Embedding>>,
    distance_biases: Option<Named<Embedding>>,
    pub(super) stack: Stack,
    norm: Named<Norm>,
    /// Only BERT's classifier uses it. A model with no head keeps it, so that transformers finds it in the saved folder.
    pub(super) pooler: Option<Named<Linear>>,
    mode: Mode,
    pub(super) config: Config,
    pub(super) settings: Arc<Settings>,
}

flat_module!(Transformer { words, positions, types, distance_biases, stack, norm, pooler, mode });

impl Transformer {
    /// The last layer's vector for each token, as `[rows, length, width]`. Past the end of a row, its last vector repeats.
    ///
    /// # Errors
    ///
    /// If a text is longer than the model's [context](Config::context).
    pub fn forward(&self, tokens: &Tokens) -> Result<Tensor> {
        let (hidden, layout) = self.packed(tokens)?;
        Ok(layout.pad(&hidden))
    }

    pub(super) fn width(&self) -> usize {
        self.settings.blocks[0].width
    }

    pub(super) fn device(&self) -> Device {
        self.norm.weight().device()
    }

    pub(super) fn dtype(&self) -> DType {
        self.norm.weight().dtype()
    }

    fn is_decoder(&self) -> bool {
        self.config.family.is_decoder()
    }

    /// The same vectors as [`forward`](Self::forward) gives, without the padding.
    pub(super) fn packed(&self, tokens: &Tokens) -> Result<(Tensor, Layout)> {
        let (x, context) = self.embed(tokens, 0, 0)?;
        let x = self.stack.forward(x, &context);
        Ok((if self.is_decoder() { self.norm.forward(&x) } else { x }, context.layout))
    }

    /// An encoder's vector for the first token of each row, as `[rows, width]`.
    pub(super) fn firsts(&self, tokens: &Tokens) -> Result<Tensor> {
        let (x, context) = self.embed(tokens, 0, 0)?;
        Ok(self.stack.forward_firsts(x, &context))
    }

    /// A decoder's vector for the last of some tokens, as `[1, width]`. They follow those in the caches, and are a part of
    /// a text of `total` tokens.
    pub(super) fn last(&self, ids: &[u32], total: usize, caches: &mut [KvCache]) -> Result<Tensor> {
        let ids = indices(ids.iter().map(|&id| id as usize), self.device()).unsqueeze(0);
        let (x, context) = self.embed(&ids.into(), caches[0].len(), total)?;
        Ok(self.norm.forward(&self.stack.forward_cached(x, &context, caches).narrow(1, -1, 1).squeeze(1)))
    }

    /// A decoder's vectors for some `rows` of a step's tokens, given the length of each token's prompt.
    pub(super) fn paged(&self, step: &mut PagedStep, prompt_lengths: &[usize], rows: &[usize]) -> Tensor {
        let device = self.device();
        let positions = step.positions();
        let mut x = self.look_up(&self.words, &indices(step.tokens().iter().map(|&id| id as usize), device), None);
        if let Some(table) = &self.positions {
            x += self.look_up(table, &indices(positions.iter().copied(), device), None);
        }
        // A prompt is read as a whole, and each later token as the last of its text.
        let places =
            positions.iter().zip(prompt_lengths).map(|(&position, &prompt)| (position, prompt.max(position + 1)));
        let angles = match &self.settings.positions {
            Positions::Rotary(rope) => Some(rope.angles(places, self.dtype(), device).map(|table| table.unsqueeze(1))),
            _ => None,
        };
        let x = self.stack.forward_paged(x.unsqueeze(0), angles.as_ref(), step).squeeze(0);
        self.norm.forward(&x.index_select(0, &indices(rows.iter().copied(), device)))
    }

    /// The input of the first block, for tokens from the position `first` on.
    fn embed(&self, tokens: &Tokens, first: usize, total: usize) -> Result<(Tensor, Context)> {
        let layout = tokens.layout()?;
        let end = first + layout.length;
        let limit = self.settings.positions.context();
        require!(end <= limit, "a text of {end} tokens is past the model's limit of {limit}");

        let mut x = self.look_up(&self.words, &layout.pack(&tokens.ids), self.settings.padding);
        if let Some(table) = &self.types {
            let types = tokens.types.as_ref().filter(|_| self.settings.types > Some(1));
            let types = types.map_or_else(|| Tensor::zeros([1], DType::I64, x.device()), |types| layout.pack(types));
            x += self.look_up(table, &types, None);
        }
        if let Some(table) = &self.positions {
            x += self.position_vectors(table, tokens, &layout, first);
        }
        if !self.is_decoder() {
            x = self.norm.forward(&x);
        }
        let x = layout.dropout(x, if self.mode.is_training() { self.settings.dropout } else { 0.0 });

        let context = match &self.settings.positions {
            Positions::Rotary(rope) => {
                let places = (first..end).map(|position| (position, total.max(end)));
                Context::causal(layout, Some(rope.angles(places, self.dtype(), x.device())))
            }
            _ if self.is_decoder() => Context::causal(layout, None),
            _ => {
                let bias = self.distance_biases.as_ref().map(|table| self.distance_bias(table, layout.length));
                Context::bidirectional(layout, bias, x.device())
            }
        };
        Ok((x, context))
    }

    /// As in PyTorch, the row of the `padding` id gets no gradient.
    fn look_up(&self, table: &Embedding, ids: &Tensor, padding: Option<i64>) -> Tensor {
        let x = table.forward(ids).cast(self.dtype());
        match padding.filter(|_| x.is_tracked()) {
            Some(padding) => ids.eq(padding).unsqueeze(-1).where_cond(x.detach(), &x),
            None => x,
        }
    }

    fn position_vectors(&self, table: &Embedding, tokens: &Tokens, layout: &Layout, first: usize) -> Tensor {
        if let Positions::AfterPadding { padding, .. } = self.settings.positions {
            let is_token = tokens.ids.ne(padding).cast(DType::I64);
            let positions = is_token.cumsum(1) * is_token + padding;
            return self.look_up(table, &layout.pack(&positions), Some(padding as i64));
        }
        if !layout.is_packed() {
            return table.weight.narrow(0, first, layout.length).dequantize().cast(self.dtype());
        }
        let positions = tokens.lengths().iter().flat_map(|&length| 0..length);
        self.look_up(table, &indices(positions, self.device()), None)
    }

    /// `[1, heads, length, length]`.
    fn distance_bias(&self, table: &Embedding, length: usize) -> Tensor {
        let places = || 0..length as isize;
        let buckets = places().flat_map(|query| places().map(move |key| distance_bucket(key - query)));
        let buckets = indices(buckets, self.device()).reshape([1, length, length]);
        self.look_up(table, &buckets, None).permute([0, 3, 1, 2]).contiguous()
    }
}

impl Model for Transformer {}

impl Architecture for Transformer {
    fn build(config: &Config, device: Device) -> Result<Self> {
        let settings = Settings::read(config)?;
        let block = &settings.blocks[0];
        let table = |name, rows| Named::new(name, Embedding::new(rows, block.width, device));
        let positions = match settings.positions {
            Positions::Learned(rows) | Positions::AfterPadding { rows, .. } => Some(rows),
            Positions::Rotary(_) => None,
        };
        let distance_biases =
            |rows| Named::new("encoder.relative_attention_bias", Embedding::new(rows, block.heads, device));
        let has_pooler = !config.family.is_decoder() && config.family != Family::DistilBert;
        Ok(Self {
            words: table(settings.names.words, settings.vocabulary),
            positions: positions.map(|rows| table(settings.names.positions, rows)),
            types: settings.types.map(|rows| table("embeddings.token_type_embeddings", rows)),
            distance_biases: settings.distance_buckets.map(distance_biases),
            stack: Stack::new(&settings.blocks, device),
            norm: Named::new(settings.names.norm, Norm::new(block.norm, block.width, device)),
            pooler: has_pooler.then(|| Named::new("pooler.dense", Linear::new(block.width, block.width, device))),
            mode: Mode::default(),
            config: config.clone(),
            settings: Arc::new(settings),
        })
    }

    fn head(&self) -> Head {
        Head::None
    }

    fn settings(&self) -> &Config {
        &self.config
    }

    fn settings_mut(&mut self) -> &mut Config {
        &mut self.config
    }

    fn stack(&mut self) -> Option<&mut Stack> {
        Some(&mut self.stack)
    }

    fn recomputes(&mut self) -> &mut bool {
        &mut self.stack.recomputes
    }
}

/// The methods of [`Architecture`] that a model passes on to the [`Transformer`] in its field `base`.
macro_rules! on_base_model {
    ($head:expr) => {
        fn head(&self) -> $crate::models::model::Head {
            $head
        }

        fn settings(&self) -> &Config {
            self.base.settings()
        }

        fn settings_mut(&mut self) -> &mut Config {
            self.base.settings_mut()
        }

        fn stack(&mut self) -> Option<&mut $crate::models::layers::Stack> {
            self.base.stack()
        }

        fn recomputes(&mut self) -> &mut bool {
            self.base.recomputes()
        }
    };
}

pub(super) use on_base_model;
