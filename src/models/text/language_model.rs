//! A decoder with the head that predicts the next token.

use super::settings::Positions;
use super::transformer::on_base_model;
use super::{Tokenizer, Tokens, Transformer};
use crate::models::errors::{invalid, require};
use crate::models::generation::require_known;
use crate::models::layers::{Named, flat_module, indices};
use crate::models::model::{Architecture, Head};
use crate::models::{Config, Generation, GenerationOptions, Model, Pretrained};
use crate::nn::{KvCache, Linear, Module, PagedKvOptions, PagedStep};
use crate::{DType, Device, Result, Tensor};

/// A long prompt is read this many tokens at a time, which bounds the memory for activations.
const PROMPT_PIECE: usize = 512;
/// The label that a cross-entropy ignores.
const IGNORED: i64 = -100;

/// A model that continues a text.
#[derive(Clone, Debug)]
pub struct LanguageModel {
    base: Transformer,
    /// If there is none, the table of the tokens' embeddings is the output layer too.
    output: Option<Named<Linear>>,
}

flat_module!(LanguageModel { base, output });

/// The keys and values of the tokens that a [`LanguageModel`] has read of one text. A clone is a snapshot.
#[derive(Clone, Debug)]
pub struct Cache(Vec<KvCache>);

impl Cache {
    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.0[0].len()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.0.iter_mut().for_each(|cache| cache.truncate(len));
    }
}

impl LanguageModel {
    /// For each token, the scores of those that may follow it, as `[rows, length, vocabulary]`.
    ///
    /// # Errors
    ///
    /// If a text is longer than the model's [context](Config::context).
    pub fn logits(&self, tokens: &Tokens) -> Result<Tensor> {
        Ok(self.scores(&self.base.forward(tokens)?))
    }

    /// The mean cross-entropy of the tokens that [count](super::Encoding::counted), each given those before it.
    pub fn loss(&self, tokens: &Tokens) -> Result<Tensor> {
        let (hidden, layout) = self.base.packed(tokens)?;
        let mut hidden = hidden.flatten(0, 1);
        let labels = if !layout.is_packed() && tokens.all_count() {
            tokens.ids.cast(DType::I64).slice((.., 1..)).pad(&[[0, 0], [0, 1]], IGNORED).flatten(0, 1)
        } else {
            // The output layer is large, so it gets only the tokens whose successors count.
            let predicted = |row| tokens.counted(row).filter(|&place| place > 0).map(move |place| (row, place));
            let predicted: Vec<(usize, usize)> = (0..layout.rows).flat_map(predicted).collect();
            let before = predicted.iter().map(|&(row, place)| layout.span(row).start + place - 1);
            hidden = hidden.index_select(0, &indices(before, hidden.device()));
            let places = predicted.iter().map(|&(row, place)| row * layout.length + place);
            tokens.ids.flatten(0, 1).index_select(0, &indices(places, hidden.device()))
        };
        Ok(self.scores(&hidden).cast(DType::F32).cross_entropy(&labels))
    }

    /// The perplexity of a text, and how many tokens were predicted. Each `window` of tokens is scored by itself.
    pub fn perplexity(&self, ids: &[u32], window: usize) -> Result<(f64, usize)> {
        let model = self.for_inference();
        let mut total = 0.0;
        let mut count = 0;
        for ids in ids.chunks(window.min(self.context()).max(1)).filter(|ids| ids.len() > 1) {
            let loss = model.loss(&Tokens::new(&[ids.to_vec().into()], self.base.device())?)?;
            total += f64::from(loss.item::<f32>()?) * (ids.len() - 1) as f64;
            count += ids.len() - 1;
        }
        require!(count > 0, "a perplexity needs at least two tokens");
        Ok(((total / count as f64).exp(), count))
    }

    /// Continues a prompt, a token at a time.
    ///
    /// # Errors
    ///
    /// If the prompt is empty, an option is not possible, or the prompt and the new tokens would pass the model's context.
    pub fn generate(&self, tokenizer: &Tokenizer, prompt: &[u32], options: &GenerationOptions) -> Result<Generation> {
        Generation::new(self.for_inference(), tokenizer, prompt, options)
    }

    /// An empty cache for [`next_logits`](Self::next_logits), which does not move until it has `capacity` tokens.
    pub fn cache(&self, capacity: usize) -> Cache {
        Cache(vec![KvCache::with_capacity(capacity); self.base.stack.len()])
    }

    /// Reads tokens that follow those in the cache, and gives the scores of the next, as `[vocabulary]`. Call it on a
    /// [detached](Module::detached) model, so that nothing is kept for a backward pass.
    ///
    /// # Errors
    ///
    /// If there are no tokens, or the text would pass the model's context. The cache is then unchanged.
    pub fn next_logits(&self, ids: &[u32], cache: &mut Cache) -> Result<Tensor> {
        let total = cache.len() + ids.len();
        require!(total <= self.context(), "a text of {total} tokens is past the model's limit of {}", self.context());
        require!(cache.0.len() == self.base.stack.len(), "the cache is another model's");
        require_known(ids, self.vocabulary())?;
        let mut last = None;
        for piece in ids.chunks(PROMPT_PIECE) {
            last = Some(self.base.last(piece, total, &mut cache.0)?);
        }
        Ok(self.scores(&last.ok_or_else(|| invalid("there are no tokens to read"))?).squeeze(0))
    }

    pub(in crate::models) fn context(&self) -> usize {
        self.base.settings.positions.context()
    }

    pub(in crate::models) fn vocabulary(&self) -> usize {
        self.base.settings.vocabulary
    }

    pub(in crate::models) fn device(&self) -> Device {
        self.base.device()
    }

    /// The memory that its weights take.
    pub(in crate::models) fn bytes(&self) -> usize {
        self.parameters().iter().map(|(_, param)| param.nbytes()).sum()
    }

    /// The shape and the dtype of its keys and values.
    pub(in crate::models) fn paged_options(&self) -> PagedKvOptions {
        let blocks = &self.base.settings.blocks;
        PagedKvOptions::new(blocks.len(), blocks[0].shared_heads, blocks[0].head_width).dtype(self.base.dtype())
    }

    /// A prompt's length, if its keys depend on that, as they do past the trained context of dynamic RoPE; or else 0.
    pub(in crate::models) fn stretched_length(&self, prompt_length: usize) -> usize {
        match &self.base.settings.positions {
            Positions::Rotary(rope) if rope.stretches(prompt_length) => prompt_length,
            _ => 0,
        }
    }

    /// Reads a step's tokens, given the length of each one's prompt. Gives the scores that follow those in `rows`.
    pub(in crate::models) fn paged_logits(
        &self,
        step: &mut PagedStep,
        prompt_lengths: &[usize],
        rows: &[usize],
    ) -> Tensor {
        self.scores(&self.base.paged(step, prompt_lengths, rows))
    }

    pub(in crate::models) fn for_inference(&self) -> Self {
        let mut model = self.detached();
        model.eval();
        model
    }

    fn scores(&self, hidden: &Tensor) -> Tensor {
        hidden.linear(self.output.as_ref().map_or(&self.base.words.weight, |output| &output.weight), None)
    }
}

impl Model for LanguageModel {}

impl Architecture for LanguageModel {
    fn build(config: &Config, device: Device) -> Result<Self> {
        require!(config.family.is_decoder(), "{} is not a model that continues a text", config.model_type());
        let base = Transformer::build(config, device)?;
        let output =
            || Named::new("lm_head", Linear::new(base.width(), base.settings.vocabulary, device).without_bias());
        Ok(Self { output: (!config.flag("tie_word_embeddings")?).then(output), base })
    }

    fn load_pretrained(pretrained: &Pretrained, device: Device) -> Result<Self> {
        pretrained.load_language_model(device).map(|(model, _)| model)
    }

    on_base_model!(Head::Language);
}
