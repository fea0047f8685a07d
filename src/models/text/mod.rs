//! Models of text, and their tokenizers.

mod chat;
mod classifier;
mod decoders;
mod embedder;
mod encoders;
mod language_model;
#[cfg(feature = "onnx")]
mod onnx_embedder;
mod sentence_settings;
mod settings;
mod template;
mod tokenizer;
mod tokens;
mod transformer;
mod user_text;
mod vocabulary;

pub use chat::Chat;
pub use classifier::TextClassifier;
pub use embedder::TextEmbedder;
pub use language_model::{Cache, LanguageModel};
#[cfg(feature = "onnx")]
pub use onnx_embedder::OnnxEmbedder;
pub(super) use sentence_settings::{POOLING, RANKING, SentenceSettings};
pub(super) use settings::Settings;
pub use tokenizer::Tokenizer;
pub use tokens::{Encoding, Tokens};
pub use transformer::Transformer;
pub(super) use vocabulary::{Vocabulary, added_token, byte_level};
