//! `consort generate`: streams a language model's text, or scores a file.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write, stderr, stdout};
use std::path::{Path, PathBuf};
use std::time::Instant;

use consort::models::{Chat, GenerationOptions, LanguageModel, Model, Pretrained, Tokenizer};
use consort::nn::Module;
use consort::{DType, Device, Scheme};
use serde_json::json;

use crate::Outcome;
use crate::overwriting::require_other_file;

/// A text is scored this many tokens at a time.
const WINDOW: usize = 512;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A name on the Hugging Face hub, a folder or a GGUF file.
    model: PathBuf,
    /// The text to continue, exactly as it is; or with --chat, the user's message.
    #[arg(long, value_name = "TEXT", required_unless_present = "perplexity", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Put the prompt in the model's chat template.
    #[arg(long, conflicts_with = "perplexity")]
    chat: bool,
    /// The chat's system message.
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to add. It stops earlier if the model ends its text.
    #[arg(long, value_name = "N", default_value_t = 64)]
    tokens: usize,
    /// End the text before this string. Repeat it for more.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Above 0, tokens are drawn at random, in place of the likeliest.
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    temperature: f32,
    /// Draw only from so many of the likeliest tokens; 0 for all [default: the model's]
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,
    /// Draw only from the likeliest tokens that have this probability between them [default: the model's]
    #[arg(long, value_name = "X")]
    top_p: Option<f32>,
    /// Draw only from the tokens with this share of the likeliest one's probability [default: the model's]
    #[arg(long, value_name = "X")]
    min_p: Option<f32>,
    /// Above 1, tokens that the text has already are less likely [default: the model's]
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// The seed of the draws.
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Where the model runs.
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Compute and cache in f32, bf16 or f16.
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Quantize the weights first: q8_0, q4_0, nvfp4, int4-b32-f16 and so on.
    #[arg(long, value_name = "SCHEME")]
    quant: Option<Scheme>,
    /// Take the tokenizer from this folder or hub model.
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<PathBuf>,
    /// Score this text file, in place of generating.
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    perplexity: Option<PathBuf>,
    /// Print the tokens and the figures as JSON, at the end.
    #[arg(long)]
    json: bool,
    /// Record what the device does, for `consort profile` or Perfetto; gzipped if FILE ends in .gz.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
}

impl Options {
    /// Refuses a trace that would replace another file of the run.
    pub(crate) fn require_distinct(&self) -> Outcome {
        let Some(trace) = &self.trace else { return Ok(()) };
        require_other_file("--trace", trace, self.perplexity.iter().chain([&self.model]))
    }

    fn generation(&self, pretrained: &Pretrained) -> Outcome<GenerationOptions> {
        let mut own = pretrained.generation_options()?;
        if own.temperature > 0.0 && self.temperature == 0.0 {
            writeln!(stderr(), "taking the likeliest tokens; the model suggests --temperature {}", own.temperature)?;
        }
        own.max_tokens = Some(self.tokens);
        own.temperature = self.temperature;
        own.top_k = self.top_k.unwrap_or(own.top_k);
        own.top_p = self.top_p.unwrap_or(own.top_p);
        own.min_p = self.min_p.unwrap_or(own.min_p);
        own.repetition_penalty = self.repetition_penalty.unwrap_or(own.repetition_penalty);
        own.seed = self.seed;
        own.stop.extend(self.stop.iter().cloned());
        Ok(own)
    }

    /// The model, and the bytes of its weights.
    fn load(&self, pretrained: Pretrained) -> Outcome<(LanguageModel, usize)> {
        let pretrained = self.quant.into_iter().try_fold(pretrained.dtype(self.dtype), Pretrained::quantize)?;
        let mut model: LanguageModel = pretrained.load(self.device)?;
        if self.quant.is_none() && model.parameters().iter().all(|(_, param)| param.scheme().is_none()) {
            model.merge_lora();
        }
        for (name, param) in model.parameters() {
            if let (Some(scheme), &[_, width]) = (self.quant, param.shape())
                && let Err(misfit) = scheme.row_bytes(width)
                && !name.contains(".lora_")
            {
                writeln!(stderr(), "{name} is not quantized: {misfit}")?;
            }
        }
        let sizes: HashMap<_, _> = model.parameters().iter().map(|(_, param)| (param.id(), param.nbytes())).collect();
        Ok((model, sizes.values().sum()))
    }
}

pub(crate) fn run(options: &Options) -> Outcome {
    let pretrained = Pretrained::find(&options.model)?;
    let tokenizer = options.tokenizer.as_ref().map_or_else(|| pretrained.tokenizer(), Tokenizer::find)?;
    match &options.perplexity {
        Some(path) => score(options, pretrained, &tokenizer, path),
        None => generate(options, pretrained, &tokenizer),
    }
}

fn generate(options: &Options, pretrained: Pretrained, tokenizer: &Tokenizer) -> Outcome {
    let text = options.prompt.as_deref().unwrap_or_default();
    let chat = options.system.iter().fold(Chat::new(), |chat, system| chat.system(system));
    let prompt = if options.chat { tokenizer.encode_prompt(&chat.user(text))? } else { tokenizer.encode(text)? }.ids;
    let settings = options.generation(&pretrained)?;
    let (model, bytes) = options.load(pretrained)?;
    let pieces = model.generate(tokenizer, &prompt, &settings)?;

    let mut out: Box<dyn Write> = if options.json { Box::new(io::sink()) } else { Box::new(stdout()) };
    write!(out, "{}", if stdout().is_terminal() && !options.chat { text } else { "" })?;
    let start = Instant::now();
    let mut first = None;
    let mut tokens = Vec::new();
    let mut text = String::new();
    for piece in pieces {
        let piece = piece?;
        first.get_or_insert(start.elapsed());
        write!(out, "{}", piece.text).and_then(|()| out.flush())?;
        tokens.push(piece.token);
        text += &piece.text;
    }
    writeln!(out)?;
    if let Some(first) = first {
        let reading = prompt.len() as f64 / first.as_secs_f64();
        let writing = (tokens.len() - 1) as f64 / (start.elapsed() - first).as_secs_f64();
        writeln!(
            stderr(),
            "read {} tokens at {reading:.0} a second, and wrote {} at {writing:.0} a second",
            prompt.len(),
            tokens.len()
        )?;
    }
    if options.json {
        writeln!(stdout(), "{}", json!({"prompt": prompt, "tokens": tokens, "text": text, "bytes": bytes}))?;
    }
    Ok(())
}

fn score(options: &Options, pretrained: Pretrained, tokenizer: &Tokenizer, path: &Path) -> Outcome {
    let ids = tokenizer.encode_file(path)?.ids;
    let (model, bytes) = options.load(pretrained)?;
    let (perplexity, count) = model.perplexity(&ids, WINDOW)?;
    let line = match options.json {
        true => json!({"perplexity": perplexity, "tokens": count, "bytes": bytes}).to_string(),
        false => {
            format!("perplexity {perplexity:.3} over {count} tokens, with {:.1} MB of weights", bytes as f64 / 1e6)
        }
    };
    Ok(writeln!(stdout(), "{line}")?)
}
