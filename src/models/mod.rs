//! Pretrained models, with their tokenizers and preprocessing, and fine-tuning them.
//!
//! | Model | Gives | Architectures |
//! | --- | --- | --- |
//! | [`LanguageModel`] | The next token | GPT-2, Llama, Mistral, Qwen2, Qwen3 |
//! | [`TextClassifier`] | A class or a score for a text or a pair | Those, and BERT, DistilBERT, RoBERTa, XLM-RoBERTa, MPNet |
//! | [`TextEmbedder`] | A vector for a text, as sentence-transformers does | The same |
//! | [`Transformer`] | A vector for each token | The same |
//! | [`ImageClassifier`] | A class for an image | ResNet, ViT |
//!
//! ```no_run
//! use consort::Device;
//! use consort::models::{Chat, LanguageModel, Pretrained};
//!
//! let pretrained = Pretrained::find("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model: LanguageModel = pretrained.load(Device::default())?;
//! let tokenizer = pretrained.tokenizer()?;
//! let prompt = tokenizer.encode_prompt(&Chat::new().user("What is the capital of France?"))?;
//! for piece in model.generate(&tokenizer, &prompt.ids, &pretrained.generation_options()?)? {
//!     print!("{}", piece?.text);
//! }
//! # Ok::<(), consort::Error>(())
//! ```
//!
//! A [`TextGenerator`] serves many users at once. [`FineTune`] is `consort finetune` as a library. This module needs the cargo feature `models`, which `cli` includes.
//! It uses only Consort's public API.

mod config;
mod errors;
mod family;
mod files;
mod finetune;
mod formats;
mod generation;
mod layers;
mod lora;
mod model;
mod pretrained;
#[doc(hidden)]
pub mod small;
mod text;
mod vision;

pub use config::Config;
pub use finetune::{FineTune, FineTuneProgress, FineTuneReport, ScheduleKind, Task, Validation};
pub use generation::{
    Detokenizer, FinishReason, Generation, GenerationOptions, Piece, PieceStream, Sampler, TextGenerator,
    TextGeneratorOptions,
};
pub use lora::LoraOptions;
pub use model::Model;
pub use pretrained::Pretrained;
#[cfg(feature = "onnx")]
pub use text::OnnxEmbedder;
pub use text::{Cache, Chat, Encoding, LanguageModel, TextClassifier, TextEmbedder, Tokenizer, Tokens, Transformer};
pub use vision::{ImageClassifier, ImageProcessor};
