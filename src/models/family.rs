//! The architectures, with the names and the default settings that transformers gives them.

use serde_json::{Value, json};

use super::errors::invalid;
use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Family {
    Gpt2,
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Bert,
    DistilBert,
    Roberta,
    XlmRoberta,
    MpNet,
    ResNet,
    Vit,
}

/// In the order of the variants: the `model_type`, the start of the classes' names, and the start of the names of the
/// weights that are not in a head.
const NAMES: [(Family, &str, &str, &str); 12] = [
    (Family::Gpt2, "gpt2", "GPT2", "transformer."),
    (Family::Llama, "llama", "Llama", "model."),
    (Family::Mistral, "mistral", "Mistral", "model."),
    (Family::Qwen2, "qwen2", "Qwen2", "model."),
    (Family::Qwen3, "qwen3", "Qwen3", "model."),
    (Family::Bert, "bert", "Bert", "bert."),
    (Family::DistilBert, "distilbert", "DistilBert", "distilbert."),
    (Family::Roberta, "roberta", "Roberta", "roberta."),
    (Family::XlmRoberta, "xlm-roberta", "XLMRoberta", "roberta."),
    (Family::MpNet, "mpnet", "MPNet", "mpnet."),
    (Family::ResNet, "resnet", "ResNet", "resnet."),
    (Family::Vit, "vit", "ViT", "vit."),
];

impl Family {
    pub(super) fn named(model_type: &str) -> Result<Self> {
        let found = NAMES.iter().find(|names| names.1 == model_type).map(|names| names.0);
        found.ok_or_else(|| {
            let known = NAMES.map(|names| names.1).join(", ");
            invalid(format!("the architecture {model_type:?} is not supported; there are {known}"))
        })
    }

    pub(super) fn model_type(self) -> &'static str {
        NAMES[self as usize].1
    }

    pub(super) fn class(self) -> &'static str {
        NAMES[self as usize].2
    }

    pub(super) fn prefix(self) -> &'static str {
        NAMES[self as usize].3
    }

    /// The class that transformers takes for the tokenizer or the image processor, where the model's files name none.
    pub(super) fn processor_class(self) -> &'static str {
        match self {
            Self::Gpt2 => "GPT2Tokenizer",
            Self::Llama | Self::Mistral => "PreTrainedTokenizerFast",
            Self::Qwen2 | Self::Qwen3 => "Qwen2Tokenizer",
            Self::Bert => "BertTokenizer",
            Self::DistilBert => "DistilBertTokenizer",
            Self::Roberta => "RobertaTokenizer",
            Self::XlmRoberta => "XLMRobertaTokenizer",
            Self::MpNet => "MPNetTokenizer",
            Self::ResNet => "ConvNextImageProcessor",
            Self::Vit => "ViTImageProcessor",
        }
    }

    pub(super) fn is_decoder(self) -> bool {
        matches!(self, Self::Gpt2 | Self::Llama | Self::Mistral | Self::Qwen2 | Self::Qwen3)
    }

    pub(super) fn is_vision(self) -> bool {
        matches!(self, Self::ResNet | Self::Vit)
    }

    /// Common keys, and the family's own keys that they stand for.
    pub(super) fn aliases(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Gpt2 => &[
                ("hidden_size", "n_embd"),
                ("max_position_embeddings", "n_positions"),
                ("num_attention_heads", "n_head"),
                ("num_hidden_layers", "n_layer"),
            ],
            Self::DistilBert => {
                &[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers")]
            }
            _ => &[],
        }
    }

    /// The values of the settings that a `config.json` leaves out. Where both objects have a key, the first counts.
    pub(super) fn defaults(self) -> [Value; 2] {
        let own = match self {
            Self::Gpt2 => json!({
                "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
                "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
                "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
                "scale_attn_weights": true, "tie_word_embeddings": true, "eos_token_id": 50256,
            }),
            Self::Llama => json!({"intermediate_size": 11008, "max_position_embeddings": 2048, "eos_token_id": 2}),
            Self::Mistral => json!({
                "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072,
                "sliding_window": 4096, "eos_token_id": 2,
            }),
            Self::Qwen2 | Self::Qwen3 => json!({
                "vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32,
                "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28,
            }),
            Self::Bert => {
                json!({"vocab_size": 30522, "max_position_embeddings": 512, "type_vocab_size": 2, "pad_token_id": 0})
            }
            Self::DistilBert => json!({
                "vocab_size": 30522, "max_position_embeddings": 512, "n_layers": 6, "n_heads": 12, "dim": 768,
                "hidden_dim": 3072, "activation": "gelu", "pad_token_id": 0,
                "dropout": 0.1, "attention_dropout": 0.1, "seq_classif_dropout": 0.2,
            }),
            Self::Roberta | Self::XlmRoberta => json!({
                "vocab_size": if self == Self::Roberta { 50265 } else { 30522 },
                "max_position_embeddings": 512, "type_vocab_size": 2, "pad_token_id": 1,
            }),
            Self::MpNet => {
                json!({"vocab_size": 30527, "max_position_embeddings": 512, "relative_attention_num_buckets": 32})
            }
            Self::ResNet => json!({
                "num_channels": 3, "embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048], "depths": [3, 4, 6, 3],
                "layer_type": "bottleneck", "hidden_act": "relu",
            }),
            Self::Vit => json!({
                "image_size": 224, "patch_size": 16, "num_channels": 3, "qkv_bias": true,
                "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0,
            }),
        };
        let shared = match self {
            Self::Gpt2 | Self::DistilBert | Self::ResNet => json!({}),
            Self::Llama | Self::Mistral | Self::Qwen2 | Self::Qwen3 => json!({
                "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
                "hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_dropout": 0.0, "tie_word_embeddings": false,
            }),
            Self::Bert | Self::Roberta | Self::XlmRoberta | Self::MpNet | Self::Vit => json!({
                "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "intermediate_size": 3072,
                "hidden_act": "gelu", "layer_norm_eps": 1e-12,
                "hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1,
            }),
        };
        [own, shared]
    }
}
