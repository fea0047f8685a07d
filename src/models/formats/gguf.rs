//! The settings and the names of llama.cpp's files, as those of transformers.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Format;
pub(in crate::models) use super::gguf_tokenizer::vocabulary;
use crate::library::FileLibrary;
use crate::models::Config;
use crate::models::config::checked_size;
use crate::models::errors::{invalid, require};
use crate::models::family::Family;
use crate::models::layers::{Rope, indices};
use crate::models::text::{POOLING, Settings};
use crate::{DType, Result, Tensor};

const ARCHITECTURES: [&str; 5] = ["gpt2", "llama", "mistral", "qwen2", "qwen3"];
const DIVISORS: &str = "rope_freqs.weight";

/// A part of a name in the file, and what it is in Llama and in GPT-2.
const NAMES: [[&str; 3]; 17] = [
    ["blk", "layers", "h"],
    ["token_embd", "embed_tokens", "wte"],
    ["position_embd", "position_embd", "wpe"],
    ["output_norm", "norm", "ln_f"],
    ["output", "lm_head", "lm_head"],
    ["attn_norm", "input_layernorm", "ln_1"],
    ["attn_qkv", "attn_qkv", "attn.c_attn"],
    ["attn_q", "self_attn.q_proj", "attn_q"],
    ["attn_k", "self_attn.k_proj", "attn_k"],
    ["attn_v", "self_attn.v_proj", "attn_v"],
    ["attn_q_norm", "self_attn.q_norm", "attn_q_norm"],
    ["attn_k_norm", "self_attn.k_norm", "attn_k_norm"],
    ["attn_output", "self_attn.o_proj", "attn.c_proj"],
    ["ffn_norm", "post_attention_layernorm", "ln_2"],
    ["ffn_gate", "mlp.gate_proj", "ffn_gate"],
    ["ffn_up", "mlp.up_proj", "mlp.c_fc"],
    ["ffn_down", "mlp.down_proj", "mlp.c_proj"],
];

/// The tokens that llama.cpp takes for the end of a text or a turn, whatever the file says.
const END_NAMES: [&str; 11] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<EOT>",
    "_<EOT>",
    "<｜end▁of▁sentence｜>",
];

/// Nothing for a tensor that has become a setting.
pub(super) fn own_name(family: Family, stored: &str) -> Option<String> {
    let column = if family == Family::Gpt2 { 2 } else { 1 };
    let renamed = |part| NAMES.iter().find(|names| names[0] == part).map_or(part, |names| names[column]);
    (stored != DIVISORS).then(|| stored.split('.').map(renamed).collect::<Vec<_>>().join("."))
}

/// Reorders the rows of a weight or a bias so that RoPE turns the halves of each head, in place of neighbours.
pub(super) fn in_halves(x: Tensor, head_width: usize) -> Tensor {
    let Some(&rows) = x.shape().first().filter(|rows| rows.is_multiple_of(head_width)) else { return x };
    let order =
        (0..rows).step_by(head_width).flat_map(|head| [0, 1].map(|half| (head + half..head + head_width).step_by(2)));
    x.select_rows(&indices(order.flatten(), x.device()))
}

/// The metadata of one architecture.
struct Metadata<'a> {
    file: &'a FileLibrary,
    architecture: String,
}

impl Metadata<'_> {
    fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.file.metadata(&format!("{}.{name}", self.architecture))
    }

    fn required<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| invalid(format!("its metadata has no {}.{name}", self.architecture)))
    }

    fn has(&self, tensor: &str) -> bool {
        self.file.info(tensor).is_some()
    }

    /// The first size of a tensor.
    fn rows(&self, tensor: &str) -> Result<usize> {
        let rows = self.file.info(tensor).and_then(|info| info.shape.first().copied());
        rows.ok_or_else(|| invalid(format!("it has no tensor {tensor:?}")))
    }

    fn gpt2(&self) -> Result<Value> {
        Ok(json!({
            "model_type": "gpt2",
            "n_inner": self.rows("blk.0.ffn_up.weight")?,
            "layer_norm_epsilon": self.required::<f64>("attention.layer_norm_epsilon")?,
        }))
    }

    fn llama(&self, usual_head_width: usize) -> Result<Value> {
        let head_width = self.optional("attention.key_length")?.unwrap_or(usual_head_width);
        for name in ["rope.dimension_count", "attention.value_length"] {
            let width = self.optional(name)?.unwrap_or(head_width);
            require!(width == head_width, "{name} = {width} is not supported, with heads of {head_width}");
        }
        require!(self.optional::<u64>("expert_count")?.unwrap_or(0) == 0, "a mixture of experts is not supported");
        require!(self.optional("attention.causal")? != Some(false), "attention.causal = false is not supported");
        let has_biases = self.has("blk.0.attn_output.bias");
        let model_type = match self.architecture.as_str() {
            "qwen3" => "qwen3",
            // In transformers, only Qwen2 has biases for the inputs of attention and none for its output.
            _ if self.has("blk.0.attn_q.bias") && !has_biases => "qwen2",
            _ => "llama",
        };
        Ok(json!({
            "model_type": model_type,
            "intermediate_size": self.rows("blk.0.ffn_up.weight")?,
            "num_key_value_heads": self.optional::<usize>("attention.head_count_kv")?,
            "head_dim": head_width,
            "rms_norm_eps": self.required::<f64>("attention.layer_norm_rms_epsilon")?,
            "attention_bias": has_biases,
            "mlp_bias": self.has("blk.0.ffn_up.bias"),
            "rope_parameters": self.rope()?,
        }))
    }

    /// As in llama.cpp, a factor with no type is linear, and a factor of 0 is none.
    fn rope(&self) -> Result<Value> {
        let factor = self.optional::<f64>("rope.scaling.factor")?.or(self.optional("rope.scale_linear")?);
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        let gain = self.optional::<f64>("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let kind = self.optional::<String>("rope.scaling.type")?.unwrap_or("linear".into());
        require!(gain == 1.0 || kind == "yarn", "rope.scaling.attn_factor is supported only with yarn");
        require!(
            self.optional::<f64>("rope.scaling.yarn_log_multiplier")?.is_none(),
            "yarn_log_multiplier is not supported"
        );
        let mut rope = match kind.as_str() {
            "linear" if factor != 1.0 => json!({"rope_type": "linear", "factor": factor}),
            "linear" | "none" => json!({"rope_type": "default"}),
            "yarn" => json!({
                "rope_type": "yarn",
                "factor": factor,
                "attention_factor": gain * (1.0 + 0.1 * factor.ln().max(0.0)),
                "original_max_position_embeddings": match self.optional::<usize>("rope.scaling.original_context_length")? {
                    Some(trained) => trained,
                    None => self.required("context_length")?,
                },
                "beta_fast": self.optional::<f64>("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                "beta_slow": self.optional::<f64>("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
            }),
            _ => return Err(invalid(format!("RoPE scaling of the type {kind:?} is not supported"))),
        };
        rope["rope_theta"] = self.optional::<f64>("rope.freq_base")?.unwrap_or(10_000.0).into();
        Ok(rope)
    }
}

pub(in crate::models) fn config(file: &FileLibrary) -> Result<(Config, Format)> {
    let architecture: String = file.metadata("general.architecture")?.unwrap_or_default();
    let is_known = ARCHITECTURES.contains(&architecture.as_str());
    require!(
        is_known,
        "the architecture {architecture:?} is not supported in GGUF; there are {}",
        ARCHITECTURES.join(", ")
    );
    let format = Format::Gguf { is_interleaved: matches!(architecture.as_str(), "llama" | "mistral") };
    let metadata = Metadata { file, architecture };
    let width: usize = metadata.required("embedding_length")?;
    let heads = checked_size("attention.head_count", metadata.required("attention.head_count")?)?;
    let mut json = if metadata.architecture == "gpt2" { metadata.gpt2()? } else { metadata.llama(width / heads)? };
    json["hidden_size"] = width.into();
    json["num_attention_heads"] = heads.into();
    json["num_hidden_layers"] = metadata.required("block_count")?;
    json["max_position_embeddings"] = metadata.required("context_length")?;
    json["vocab_size"] = metadata.rows("token_embd.weight")?.into();
    json["tie_word_embeddings"] = (!metadata.has("output.weight")).into();
    json["bos_token_id"] = file.metadata::<u32>("tokenizer.ggml.bos_token_id")?.into();
    json["eos_token_id"] = end_tokens(file)?.into();
    if let Some(pooling) = metadata.optional::<u32>("pooling_type")?.filter(|&pooling| pooling > 0) {
        let name = ["mean", "cls", "lasttoken"].get(pooling as usize - 1);
        json[POOLING] = (*name.ok_or_else(|| invalid(format!("pooling_type = {pooling} is not supported")))?).into();
    }
    let config = Config::new(json)?;
    Ok((
        if metadata.has(DIVISORS) {
            with_divisors(&config, file.tensor(DIVISORS)?.cast(DType::F32).to_vec()?)?
        } else {
            config
        },
        format,
    ))
}

fn end_tokens(file: &FileLibrary) -> Result<Vec<u32>> {
    let mut ends = Vec::new();
    for role in ["eos", "eot", "eom"] {
        ends.extend(file.metadata::<u32>(&format!("tokenizer.ggml.{role}_token_id"))?);
    }
    let tokens: Vec<String> = file.metadata("tokenizer.ggml.tokens")?.unwrap_or_default();
    for (token, id) in tokens.iter().zip(0..) {
        if END_NAMES.contains(&token.as_str()) && !ends.contains(&id) {
            ends.push(id);
        }
    }
    Ok(ends)
}

/// Llama 3's scaling is stored as a divisor for each frequency. If those are what its usual settings give, the model gets
/// the settings, which can be saved.
fn with_divisors(config: &Config, divisors: Vec<f32>) -> Result<Config> {
    let frequencies = |config: &Config| {
        Ok::<_, crate::Error>(Rope::read(config, Settings::read(config)?.blocks[0].head_width)?.frequencies().to_vec())
    };
    let scaling = json!({
        "rope_type": "llama3",
        "rope_theta": config.json["rope_parameters"]["rope_theta"],
        "factor": divisors.last(),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    });
    let divided = config.with(Rope::DIVISORS, divisors)?;
    let Ok(named) = config.with("rope_parameters", scaling) else { return Ok(divided) };
    let agree = frequencies(&divided)?.iter().zip(frequencies(&named)?).all(|(a, b)| (a - b).abs() <= 1e-5 * b);
    Ok(if agree { named } else { divided })
}
