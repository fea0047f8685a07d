//! Generating text: its settings, choosing each token, and decoding as they come.
//!
//! A [`Generation`] computes one text in its caller's thread. A `generator` computes many, with a `stepper` on each device.

mod adapter;
mod affinity;
mod allowance;
mod continuation;
mod detokenizer;
mod generator;
mod options;
mod sampler;
mod stepper;

pub use detokenizer::Detokenizer;
pub use generator::{PieceStream, TextGenerator, TextGeneratorOptions};
pub use options::GenerationOptions;
pub use sampler::Sampler;

use self::continuation::Continuation;
use super::errors::invalid;
use super::{Cache, LanguageModel, Tokenizer};
use crate::{DType, Result};

/// The cache starts with room for the prompt and at most this many more tokens.
const FIRST_ROOM: usize = 512;

/// A new token, and the text that can now be shown. That is empty within a character, and while a stop string may have begun.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Its id.
    pub token: u32,
    /// The text, which follows that of the pieces before.
    pub text: String,
}

/// Why a [`Generation`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FinishReason {
    /// The model gave one of the end tokens.
    EndToken,
    /// The text reached a stop string.
    StopString,
    /// It has as many tokens as it may.
    Length,
}

/// An iterator of the tokens that continue a prompt, from [`LanguageModel::generate`]. Each is computed when it is asked
/// for. An error is the last item.
#[derive(Debug)]
pub struct Generation {
    model: LanguageModel,
    cache: Cache,
    continuation: Continuation,
}

impl Generation {
    pub(super) fn new(
        model: LanguageModel,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        options: &GenerationOptions,
    ) -> Result<Self> {
        let continuation = Continuation::new(tokenizer, prompt, options, model.context(), model.vocabulary())?;
        Ok(Self { cache: model.cache(prompt.len() + continuation.left.min(FIRST_ROOM)), model, continuation })
    }

    /// Why it has ended, once it has given its last piece.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.continuation.finish
    }

    fn step(&mut self) -> Result<Piece> {
        let logits = self.model.next_logits(&self.continuation.tokens()[self.cache.len()..], &mut self.cache)?;
        self.continuation.advance(&mut logits.cast(DType::F32).into_values::<f32>()?, logits.device())
    }
}

impl Iterator for Generation {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        let goes_on = self.continuation.left > 0 && self.finish_reason().is_none();
        goes_on.then(|| self.step().inspect_err(|_| self.continuation.left = 0))
    }
}

/// Refuses a token that a model's vocabulary lacks.
pub(super) fn require_known(ids: &[u32], vocabulary: usize) -> Result<()> {
    let unknown = ids.iter().find(|&&id| id as usize >= vocabulary);
    unknown
        .map_or(Ok(()), |id| Err(invalid(format!("the text has the token {id}, but the model has only {vocabulary}"))))
}
