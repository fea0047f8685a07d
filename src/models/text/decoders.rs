//! The settings of GPT-2, and of Llama and its relatives: Mistral, Qwen2 and Qwen3.

use super::settings::{Names, Positions, Settings};
use crate::Result;
use crate::models::Config;
use crate::models::config::checked_size;
use crate::models::errors::{invalid, require};
use crate::models::family::Family;
use crate::models::layers::{Activation, BlockNames, BlockSettings, NormKind, Rope};

const GPT2_BLOCK: BlockNames = BlockNames {
    stack: "h",
    attention_norm: "ln_1",
    query: "attn.c_attn",
    key_and_value: None,
    head_norms: None,
    output: "attn.c_proj",
    mlp_norm: "ln_2",
    gate: None,
    up: "mlp.c_fc",
    down: "mlp.c_proj",
};

const LLAMA_BLOCK: BlockNames = BlockNames {
    stack: "layers",
    attention_norm: "input_layernorm",
    query: "self_attn.q_proj",
    key_and_value: Some(["self_attn.k_proj", "self_attn.v_proj"]),
    head_norms: None,
    output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    gate: Some("mlp.gate_proj"),
    up: "mlp.up_proj",
    down: "mlp.down_proj",
};

const QWEN3_BLOCK: BlockNames =
    BlockNames { head_norms: Some(["self_attn.q_norm", "self_attn.k_norm"]), ..LLAMA_BLOCK };

pub(super) fn gpt2(config: &Config) -> Result<Settings> {
    let width = config.size("n_embd")?;
    let sizes = [width, config.optional_size("n_inner")?.unwrap_or(4 * width), config.size("n_head")?];
    let norm = NormKind::Layer(config.fraction("layer_norm_epsilon")?);
    let plain = BlockSettings::plain(&GPT2_BLOCK, sizes, norm, Activation::read(config, "activation_function")?)?;
    let block = BlockSettings {
        norms_first: true,
        scale: if config.flag("scale_attn_weights")? { plain.scale } else { 1.0 },
        attention_dropout: config.dropout("attn_pdrop")?,
        output_dropout: config.dropout("resid_pdrop")?,
        mlp_dropout: config.dropout("resid_pdrop")?,
        ..plain
    };
    let scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx")?;
    let layer =
        |number| if scales_by_layer { BlockSettings { scale: block.scale / number as f64, ..block } } else { block };
    Ok(Settings {
        names: &Names { words: "wte", positions: "wpe", norm: "ln_f" },
        vocabulary: config.size("vocab_size")?,
        padding: None,
        positions: Positions::Learned(config.size("n_positions")?),
        types: None,
        distance_buckets: None,
        dropout: config.dropout("embd_pdrop")?,
        blocks: (1..=config.layers("n_layer")?).map(layer).collect(),
    })
}

pub(super) fn llama(config: &Config) -> Result<Settings> {
    let family = config.family;
    let width = config.size("hidden_size")?;
    let heads = config.size("num_attention_heads")?;
    let shared_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
    require!(heads.is_multiple_of(shared_heads), "{heads} heads cannot share {shared_heads} num_key_value_heads");
    let usual_head_width = if family == Family::Qwen3 { 128 } else { width / heads };
    let head_width = checked_size("head_dim", config.optional_size("head_dim")?.unwrap_or(usual_head_width))?;
    checked_size("head_dim times num_attention_heads", heads * head_width)?;
    let has_biases = matches!(family, Family::Llama | Family::Qwen3) && config.flag("attention_bias")?;
    let block = BlockSettings {
        names: if family == Family::Qwen3 { &QWEN3_BLOCK } else { &LLAMA_BLOCK },
        width,
        inner: config.size("intermediate_size")?,
        heads,
        shared_heads,
        head_width,
        scale: (head_width as f64).sqrt().recip(),
        window: None,
        norm: NormKind::Rms(config.fraction("rms_norm_eps")?),
        norms_first: true,
        activation: Activation::read(config, "hidden_act")?,
        has_qkv_bias: has_biases || family == Family::Qwen2,
        has_output_bias: has_biases,
        has_mlp_bias: family == Family::Llama && config.flag("mlp_bias")?,
        attention_dropout: config.dropout("attention_dropout")?,
        output_dropout: 0.0,
        mlp_dropout: 0.0,
    };
    Ok(Settings {
        names: &Names { words: "embed_tokens", positions: "", norm: "norm" },
        vocabulary: config.size("vocab_size")?,
        padding: config.get("pad_token_id")?,
        positions: Positions::Rotary(Rope::read(config, head_width)?),
        types: None,
        distance_buckets: None,
        dropout: 0.0,
        blocks: windows(config)?.into_iter().map(|window| BlockSettings { window, ..block }).collect(),
    })
}

/// Each layer's sliding window.
fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    let layers = config.layers("num_hidden_layers")?;
    let first_sliding = match config.family {
        Family::Mistral => 0,
        Family::Qwen2 | Family::Qwen3 if config.flag("use_sliding_window")? => config.get("max_window_layers")?,
        _ => return Ok(vec![None; layers]),
    };
    let window = config.optional_size("sliding_window")?;
    let Some(kinds) = config.get::<Option<Vec<String>>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect());
    };
    require!(kinds.len() == layers, "layer_types has {} entries for {layers} layers", kinds.len());
    let of_kind = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(None),
        "sliding_attention" => Ok(window),
        _ => Err(invalid(format!("{kind:?} in layer_types is not supported"))),
    };
    kinds.iter().map(of_kind).collect()
}
