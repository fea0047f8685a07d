//! Choosing the next token from a model's scores.

use super::GenerationOptions;
use crate::models::errors::{invalid, require};
use crate::{DType, Device, Generator, Result, Tensor};

const EXCLUDED: f32 = f32::NEG_INFINITY;

/// Chooses the tokens of one text. It applies the options in transformers' order: the penalties, the temperature,
/// `top_k`, `top_p` and `min_p`.
#[derive(Clone, Debug)]
pub struct Sampler {
    options: GenerationOptions,
    generator: Generator,
    /// The prompt, and the tokens that have been chosen.
    tokens: Vec<u32>,
    prompt_length: usize,
}

impl Sampler {
    /// # Errors
    ///
    /// If an option is out of its range.
    pub fn new(options: &GenerationOptions, prompt: &[u32]) -> Result<Self> {
        options.check()?;
        let generator = Generator::new(options.seed);
        Ok(Self { options: options.clone(), generator, tokens: prompt.to_vec(), prompt_length: prompt.len() })
    }

    /// The next token, given a score for each in the vocabulary. It waits for them.
    ///
    /// # Errors
    ///
    /// If the scores have failed or are not numbers, or the options exclude every token.
    pub fn choose(&mut self, logits: &Tensor) -> Result<u32> {
        self.choose_by(&mut logits.cast(DType::F32).into_values::<f32>()?, logits.device())
    }

    /// The same, for scores on the host, which it overwrites. Random numbers are drawn on `device`.
    pub(super) fn choose_by(&mut self, scores: &mut [f32], device: Device) -> Result<u32> {
        let has_nan = scores.iter().fold(false, |found, score| found | score.is_nan());
        require!(!has_nan, "the model's scores are not numbers; its weights are damaged");
        self.penalize(scores);
        if self.options.temperature > 0.0 {
            self.exclude_unlikely(scores);
            // The greatest of the scores plus Gumbel noise is a draw from their softmax.
            let uniform = self.generator.rand([scores.len()], device);
            let noise = ((-uniform.log()).log() * self.options.temperature).into_values::<f32>()?;
            scores.iter_mut().zip(noise).for_each(|(score, noise)| *score -= noise.min(f32::MAX));
        }
        let best = greatest(scores);
        let token = scores.iter().position(|&score| score == best && best > EXCLUDED);
        let token = token.ok_or_else(|| invalid("the options leave no token to choose"))? as u32;
        self.tokens.push(token);
        Ok(token)
    }

    /// The prompt, and the tokens that have been chosen.
    pub(super) fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    fn penalize(&self, scores: &mut [f32]) {
        let GenerationOptions { repetition_penalty: penalty, no_repeat_ngram_size: run, .. } = self.options;
        if penalty != 1.0 {
            let mut seen = self.tokens.clone();
            seen.sort_unstable();
            seen.dedup();
            for id in seen {
                if let Some(score) = scores.get_mut(id as usize) {
                    *score = if *score < 0.0 { *score * penalty } else { *score / penalty };
                }
            }
        }
        let GenerationOptions { frequency_penalty, presence_penalty, .. } = self.options;
        let mut biases = self.options.token_biases.clone();
        if frequency_penalty != 0.0 || presence_penalty != 0.0 {
            let mut new = self.tokens[self.prompt_length..].to_vec();
            new.sort_unstable();
            let bias_of = |same: &[u32]| (same[0], -(same.len() as f32 * frequency_penalty + presence_penalty));
            biases.extend(new.chunk_by(u32::eq).map(bias_of));
        }
        for (id, bias) in biases {
            scores.get_mut(id as usize).into_iter().for_each(|score| *score += bias);
        }
        let mut excluded = self.options.suppress_tokens.clone();
        if (1..=self.tokens.len()).contains(&run) {
            let start = &self.tokens[self.tokens.len() + 1 - run..];
            excluded.extend(
                self.tokens.windows(run).filter(|earlier| earlier.starts_with(start)).map(|earlier| earlier[run - 1]),
            );
        }
        if self.tokens.len() < self.options.min_length.max(self.prompt_length.saturating_add(self.options.min_tokens)) {
            excluded.extend(&self.options.end_tokens);
        }
        for id in excluded {
            scores.get_mut(id as usize).into_iter().for_each(|score| *score = EXCLUDED);
        }
    }

    /// Each of the three filters keeps the tokens whose scores reach some least one.
    fn exclude_unlikely(&self, scores: &mut [f32]) {
        let GenerationOptions { temperature, top_k, top_p, min_p, .. } = self.options;
        if top_k == 0 && top_p == 1.0 && min_p == 0.0 {
            return;
        }
        let best = greatest(scores);
        let descending = |a: &f32, b: &f32| b.total_cmp(a);
        let mut least = best + temperature * min_p.ln();
        let mut kept = scores.to_vec();
        if (1..kept.len()).contains(&top_k) {
            let last = *kept.select_nth_unstable_by(top_k - 1, descending).1;
            kept.retain(|&score| score >= last);
            least = least.max(last);
        }
        if top_p < 1.0 {
            let weight = |score: f32| f64::from((score - best) / temperature).exp();
            let total: f64 = kept.iter().map(|&score| weight(score)).sum();
            let mut missing = f64::from(top_p) * total;
            // The tokens below this weigh too little together to be needed, and need no sorting.
            let negligible = best + temperature * ((total - missing) / (2 * kept.len()) as f64).ln() as f32;
            kept.retain(|&score| score >= negligible);
            kept.sort_unstable_by(descending);
            let completes = |score: &f32| {
                missing -= weight(*score);
                missing <= 0.0
            };
            least = least.max(kept.into_iter().find(completes).unwrap_or(EXCLUDED));
        }
        scores.iter_mut().filter(|score| **score < least).for_each(|score| *score = EXCLUDED);
    }
}

/// The greatest score that is a number. It keeps several maxima, so that the compiler can use vectors.
fn greatest(scores: &[f32]) -> f32 {
    let (rows, rest) = scores.as_chunks::<16>();
    let mut maxima = [EXCLUDED; 16];
    for row in rows {
        maxima = std::array::from_fn(|lane| if row[lane] > maxima[lane] { row[lane] } else { maxima[lane] });
    }
    maxima.iter().chain(rest).copied().fold(EXCLUDED, f32::max)
}
