//! The ways in which models are stored: as transformers, llama.cpp, timm and PEFT do.

pub(super) mod gguf;
mod gguf_tokenizer;
mod loading;
mod names;
mod peft;
mod saving;
pub(super) mod timm;

pub(super) use loading::{Plan, has_own_output, load};
pub(super) use peft::Adapter;
pub(super) use saving::{check_savable, save};

pub(super) const CONFIG: &str = "config.json";
/// What a fine-tuning run resumes from.
pub(super) const CHECKPOINT: &str = "checkpoint.safetensors";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(super) const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// How a file names and lays out the weights.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    Transformers,
    /// For Llama, llama.cpp orders the rows of the queries' and the keys' weights so that RoPE turns neighbours.
    Gguf {
        is_interleaved: bool,
    },
    Timm,
}
