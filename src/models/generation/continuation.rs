//! One text that is being continued: from a model's scores to its next piece. It holds no tensor.

use super::{Detokenizer, FinishReason, GenerationOptions, Piece, Sampler};
use crate::models::Tokenizer;
use crate::models::errors::require;
use crate::{Device, Result};

#[derive(Debug)]
pub(super) struct Continuation {
    sampler: Sampler,
    stream: Detokenizer,
    end_tokens: Vec<u32>,
    /// How many more tokens it may give.
    pub left: usize,
    pub finish: Option<FinishReason>,
}

impl Continuation {
    /// The whole text may have `context` tokens.
    pub(super) fn new(
        tokenizer: &Tokenizer,
        prompt: &[u32],
        options: &GenerationOptions,
        context: usize,
        vocabulary: usize,
    ) -> Result<Self> {
        let are_known = options.token_biases.iter().all(|&(id, _)| (id as usize) < vocabulary);
        require!(are_known, "a bias is for a token that is not among the model's {vocabulary}");
        let count = prompt.len();
        require!(count > 0, "the prompt is empty");
        let left = options.max_tokens.unwrap_or(context.min(options.max_length).saturating_sub(count).max(1));
        let fits = count.saturating_add(left) <= context;
        require!(fits, "{count} tokens of prompt and {left} more pass the model's limit of {context}");
        Ok(Self {
            sampler: Sampler::new(options, prompt)?,
            stream: Detokenizer::new(tokenizer, &options.stop)?,
            end_tokens: options.end_tokens.clone(),
            left,
            finish: (left == 0).then_some(FinishReason::Length),
        })
    }

    /// The prompt, and the tokens that have been chosen.
    pub(super) fn tokens(&self) -> &[u32] {
        self.sampler.tokens()
    }

    /// Chooses the next token by its scores. Random numbers are drawn on `device`.
    pub(super) fn advance(&mut self, scores: &mut [f32], device: Device) -> Result<Piece> {
        let token = self.sampler.choose_by(scores, device)?;
        self.left -= 1;
        let is_end = self.end_tokens.contains(&token);
        let mut text = self.stream.push(token)?;
        if is_end || self.left == 0 {
            text += &self.stream.flush()?;
        }
        let reasons = [
            (self.stream.is_stopped(), FinishReason::StopString),
            (is_end, FinishReason::EndToken),
            (self.left == 0, FinishReason::Length),
        ];
        self.finish = reasons.into_iter().find(|(holds, _)| *holds).map(|(_, reason)| reason);
        Ok(Piece { token, text })
    }
}
