//! Streams text from a language model. `consort generate` is the same with more flags; see docs/models.md.
//!
//!     cargo run --release --example generate -- HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Once upon" --tokens 40

use std::io::{self, IsTerminal, Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use consort::models::{LanguageModel, Pretrained, Tokenizer};
use consort::nn::Module;
use consort::profile::{self, Recording};
use consort::{Device, Scheme};
use serde_json::json;

/// Continues a text with a language model.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face hub, a folder or a GGUF file.
    model: PathBuf,
    /// The text to continue, exactly as it is: no chat template is applied.
    #[arg(long, required_unless_present = "perplexity", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most tokens to add. It stops earlier if the model ends its text.
    #[arg(long, value_name = "N", default_value_t = 64)]
    tokens: usize,
    /// Quantize the weights first: q8_0, q4_0, nvfp4, int4-b32-f16 and so on.
    #[arg(long, value_name = "SCHEME")]
    quant: Option<Scheme>,
    /// Where the model runs.
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// Above 0, tokens are drawn at random, in place of the likeliest.
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Seeds those draws.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Take the tokenizer from this folder or hub model.
    #[arg(long, value_name = "MODEL")]
    tokenizer: Option<PathBuf>,
    /// Score this text file, in place of generating.
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    perplexity: Option<PathBuf>,
    /// Print the tokens and the figures as JSON, at the end.
    #[arg(long)]
    json: bool,
    /// Record a trace for `consort profile`.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn run(options: &Options) -> Result<(), Box<dyn std::error::Error>> {
    let recording = options.trace.as_ref().map(profile::to_file).transpose()?;
    let pretrained = options.quant.into_iter().try_fold(Pretrained::find(&options.model)?, Pretrained::quantize)?;
    let tokenizer = options.tokenizer.as_ref().map_or_else(|| pretrained.tokenizer(), Tokenizer::find)?;
    let model: LanguageModel = pretrained.load(options.device)?;
    let bytes: usize = model.parameters().iter().map(|(_, param)| param.nbytes()).sum();

    let (figures, line) = if let Some(path) = &options.perplexity {
        let (perplexity, count) = model.perplexity(&tokenizer.encode_file(path)?.ids, 512)?;
        let line =
            format!("perplexity {perplexity:.3} over {count} tokens, with {:.1} MB of weights", bytes as f64 / 1e6);
        (json!({"perplexity": perplexity, "tokens": count, "bytes": bytes}), line)
    } else {
        let given = options.prompt.as_deref().unwrap_or_default();
        let prompt = tokenizer.encode(given)?.ids;
        let mut settings = pretrained.generation_options()?;
        settings.max_tokens = Some(options.tokens);
        settings.temperature = options.temperature;
        settings.seed = options.seed;

        let pieces = model.generate(&tokenizer, &prompt, &settings)?;
        let mut out: Box<dyn Write> = if options.json { Box::new(io::sink()) } else { Box::new(stdout()) };
        write!(out, "{}", if stdout().is_terminal() { given } else { "" })?;
        let mut tokens = Vec::new();
        let mut text = String::new();
        for piece in pieces {
            let piece = piece?;
            write!(out, "{}", piece.text).and_then(|()| out.flush())?;
            tokens.push(piece.token);
            text += &piece.text;
        }
        (json!({"prompt": prompt, "tokens": tokens, "text": text, "bytes": bytes}), String::new())
    };
    writeln!(stdout(), "{}", if options.json { figures.to_string() } else { line })?;
    Ok(recording.map_or(Ok(()), Recording::finish)?)
}

fn main() -> ExitCode {
    let Err(error) = run(&Options::parse()) else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        eprintln!("error: {error}");
    }
    ExitCode::FAILURE
}
