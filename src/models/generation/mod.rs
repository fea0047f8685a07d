//! Generating text: its settings, choosing each token, and decoding as they come.

mod options;
mod sampler;
mod text_stream;

pub use options::GenerationOptions;
pub use sampler::Sampler;
pub use text_stream::TextStream;

use super::errors::require;
use super::{Cache, LanguageModel, Tokenizer};
use crate::Result;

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
pub enum Finish {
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
    sampler: Sampler,
    stream: TextStream,
    end_tokens: Vec<u32>,
    /// The tokens that the model has yet to read: the prompt, and then the last new one.
    unread: Vec<u32>,
    /// How many more tokens it may give.
    left: usize,
    finish: Option<Finish>,
}

impl Generation {
    pub(super) fn new(
        model: LanguageModel,
        tokenizer: &Tokenizer,
        prompt: &[u32],
        options: &GenerationOptions,
    ) -> Result<Self> {
        let count = prompt.len();
        let context = model.context();
        require!(count > 0, "the prompt is empty");
        let left = options.max_tokens.unwrap_or(context.min(options.max_length).saturating_sub(count).max(1));
        let fits = count.saturating_add(left) <= context;
        require!(fits, "{count} tokens of prompt and {left} more pass the model's limit of {context}");
        Ok(Self {
            cache: model.cache(count + left.min(FIRST_ROOM)),
            model,
            sampler: Sampler::new(options, prompt)?,
            stream: TextStream::new(tokenizer, &options.stop)?,
            end_tokens: options.end_tokens.clone(),
            unread: prompt.to_vec(),
            left,
            finish: (left == 0).then_some(Finish::Length),
        })
    }

    /// Why it has ended, once it has given its last piece.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    fn step(&mut self) -> Result<Piece> {
        let token = self.sampler.choose(&self.model.next_logits(&self.unread, &mut self.cache)?)?;
        self.unread = vec![token];
        self.left -= 1;
        let is_end = self.end_tokens.contains(&token);
        let mut text = self.stream.push(token)?;
        if is_end || self.left == 0 {
            text += &self.stream.flush()?;
        }
        let reasons = [
            (self.stream.is_stopped(), Finish::StopString),
            (is_end, Finish::EndToken),
            (self.left == 0, Finish::Length),
        ];
        self.finish = reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason);
        Ok(Piece { token, text })
    }
}

impl Iterator for Generation {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Result<Piece>> {
        (self.left > 0 && self.finish.is_none()).then(|| self.step().inspect_err(|_| self.left = 0))
    }
}
