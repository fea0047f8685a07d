//! The settings for generating, and reading them from a model's `generation_config.json`.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Result;
use crate::models::config::{refuse_unless, setting};
use crate::models::errors::{invalid, require};

/// How tokens are chosen, and when to stop. By default the likeliest is taken, until the model's context is full.
///
/// [`Pretrained::generation_options`](crate::models::Pretrained::generation_options) gives a model's own, with its end tokens.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerationOptions {
    /// The most tokens to add.
    pub max_tokens: Option<usize>,
    /// No end token is chosen until there are this many new tokens.
    pub min_tokens: usize,
    /// Above 0, tokens are drawn from the softmax of their scores over this.
    pub temperature: f32,
    /// If it is not 0, draws are only from so many of the likeliest tokens.
    pub top_k: usize,
    /// Draws are only from the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Draws are only from the tokens that have at least this share of the likeliest one's probability.
    pub min_p: f32,
    /// Above 1, it lowers the scores of the tokens that the prompt or the new text has.
    pub repetition_penalty: f32,
    /// Taken from a token's score for each time that the new text has it, as in OpenAI's API.
    pub frequency_penalty: f32,
    /// Taken from a token's score once, if the new text has it.
    pub presence_penalty: f32,
    /// Tokens, each with what is added to its score.
    pub token_biases: Vec<(u32, f32)>,
    /// If it is not 0, no run of so many tokens occurs twice.
    pub no_repeat_ngram_size: usize,
    /// Tokens that are never chosen.
    pub suppress_tokens: Vec<u32>,
    /// The seed of the draws.
    pub seed: u64,
    /// The tokens that end a text.
    pub end_tokens: Vec<u32>,
    /// The text ends before the first of these that it has.
    pub stop: Vec<String>,
    /// transformers' `min_length` and `max_length`, which count the prompt too.
    pub(super) min_length: usize,
    pub(super) max_length: usize,
    /// Why tokens cannot be drawn as the model's file says.
    refusal_to_draw: Option<String>,
}

impl Default for GenerationOptions {
    fn default() -> Self {
        Self {
            max_tokens: None,
            min_tokens: 0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            token_biases: Vec::new(),
            no_repeat_ngram_size: 0,
            suppress_tokens: Vec::new(),
            seed: 0,
            end_tokens: Vec::new(),
            stop: Vec::new(),
            min_length: 0,
            max_length: usize::MAX,
            refusal_to_draw: None,
        }
    }
}

/// A setting that is a list, one value or null.
fn list<T: DeserializeOwned>(json: &Value, key: &str) -> Result<Vec<T>> {
    if json[key].is_array() { setting(json, key) } else { setting::<Option<T>>(json, key).map(Vec::from_iter) }
}

fn or<T: DeserializeOwned>(json: &Value, key: &str, usual: T) -> Result<T> {
    Ok(setting::<Option<T>>(json, key)?.unwrap_or(usual))
}

/// The settings that would change the tokens and are not supported, with the values that turn them off.
fn refuse_unsupported(json: &Value) -> Result<()> {
    for key in ["num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale", "encoder_repetition_penalty"]
    {
        refuse_unless(json, key, &[json!(1)])?;
    }
    let lists =
        ["bad_words_ids", "begin_suppress_tokens", "sequence_bias", "force_words_ids", "constraints", "dola_layers"];
    let others = ["penalty_alpha", "encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "token_healing"];
    for key in lists.into_iter().chain(others) {
        refuse_unless(json, key, &[json!([]), json!(0), json!(false)])?;
    }
    let unset = ["forced_bos_token_id", "forced_eos_token_id", "max_time", "watermarking_config"];
    unset.into_iter().try_for_each(|key| refuse_unless(json, key, &[]))
}

impl GenerationOptions {
    pub(in crate::models) fn read(json: &Value) -> Result<Self> {
        require!(json.is_object(), "the settings must be a JSON object");
        refuse_unsupported(json)?;
        let for_drawing = [("typical_p", 1), ("top_h", 1), ("epsilon_cutoff", 0), ("eta_cutoff", 0)];
        let refusal = for_drawing.into_iter().find_map(|(key, off)| refuse_unless(json, key, &[json!(off)]).err());
        let draws = or(json, "do_sample", false)?;
        Ok(Self {
            max_tokens: setting(json, "max_new_tokens")?,
            min_tokens: or(json, "min_new_tokens", 0)?,
            temperature: if draws { or(json, "temperature", 1.0)? } else { 0.0 },
            top_k: or::<i64>(json, "top_k", if draws { 50 } else { 0 })?.max(0) as usize,
            top_p: or(json, "top_p", 1.0)?,
            min_p: or(json, "min_p", 0.0)?,
            repetition_penalty: or(json, "repetition_penalty", 1.0)?,
            no_repeat_ngram_size: or(json, "no_repeat_ngram_size", 0)?,
            suppress_tokens: list(json, "suppress_tokens")?,
            end_tokens: list(json, "eos_token_id")?,
            stop: list(json, "stop_strings")?,
            min_length: or(json, "min_length", 0)?,
            max_length: or(json, "max_length", usize::MAX)?,
            refusal_to_draw: refusal.map(|refusal| format!("the model's settings for drawing tokens: {refusal}")),
            ..Self::default()
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_p, min_p, repetition_penalty, .. } = *self;
        require!((0.0..=f32::MAX).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        require!((0.0..=1.0).contains(&top_p), "top_p must be from 0 to 1, not {top_p}");
        require!((0.0..=1.0).contains(&min_p), "min_p must be from 0 to 1, not {min_p}");
        let is_penalty = repetition_penalty > 0.0 && repetition_penalty.is_finite();
        require!(is_penalty, "the repetition penalty must be above 0, not {repetition_penalty}");
        let mut added =
            self.token_biases.iter().map(|&(_, bias)| bias).chain([self.frequency_penalty, self.presence_penalty]);
        require!(added.all(f32::is_finite), "the penalties and the biases of tokens must be finite");
        self.refusal_to_draw.as_ref().filter(|_| temperature > 0.0).map_or(Ok(()), |refusal| Err(invalid(refusal)))
    }
}
