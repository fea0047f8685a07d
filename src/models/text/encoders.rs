//! The settings of BERT and its relatives: RoBERTa, XLM-RoBERTa, MPNet and DistilBERT.

use serde_json::json;

use super::settings::{Names, Positions, Settings};
use crate::Result;
use crate::models::Config;
use crate::models::errors::require;
use crate::models::family::Family;
use crate::models::layers::{Activation, BlockNames, BlockSettings, NormKind};

const NAMES: Names = Names {
    words: "embeddings.word_embeddings",
    positions: "embeddings.position_embeddings",
    norm: "embeddings.LayerNorm",
};

const BERT_BLOCK: BlockNames = BlockNames {
    stack: "encoder.layer",
    attention_norm: "attention.output.LayerNorm",
    query: "attention.self.query",
    key_and_value: Some(["attention.self.key", "attention.self.value"]),
    head_norms: None,
    output: "attention.output.dense",
    mlp_norm: "output.LayerNorm",
    gate: None,
    up: "intermediate.dense",
    down: "output.dense",
};

const MPNET_BLOCK: BlockNames = BlockNames {
    attention_norm: "attention.LayerNorm",
    query: "attention.attn.q",
    key_and_value: Some(["attention.attn.k", "attention.attn.v"]),
    output: "attention.attn.o",
    ..BERT_BLOCK
};

const DISTILBERT_BLOCK: BlockNames = BlockNames {
    stack: "transformer.layer",
    attention_norm: "sa_layer_norm",
    query: "attention.q_lin",
    key_and_value: Some(["attention.k_lin", "attention.v_lin"]),
    head_norms: None,
    output: "attention.out_lin",
    mlp_norm: "output_layer_norm",
    gate: None,
    up: "ffn.lin1",
    down: "ffn.lin2",
};

/// MPNet's, whatever its settings say.
const MPNET_PADDING: i64 = 1;
pub(super) const DISTANCE_BUCKETS: usize = 32;

pub(super) fn bert(config: &Config) -> Result<Settings> {
    config.refuse_unless("is_decoder", &[json!(false)])?;
    config.refuse_unless("position_embedding_type", &[json!("absolute")])?;
    let is_mpnet = config.family == Family::MpNet;
    let sizes = [config.size("hidden_size")?, config.size("intermediate_size")?, config.size("num_attention_heads")?];
    let norm = NormKind::Layer(config.fraction("layer_norm_eps")?);
    let names = if is_mpnet { &MPNET_BLOCK } else { &BERT_BLOCK };
    let dropout = config.dropout("hidden_dropout_prob")?;
    let block = BlockSettings {
        attention_dropout: config.dropout("attention_probs_dropout_prob")?,
        output_dropout: dropout,
        mlp_dropout: dropout,
        ..BlockSettings::plain(names, sizes, norm, Activation::read(config, "hidden_act")?)?
    };
    let rows = config.size("max_position_embeddings")?;
    let padding = if is_mpnet { Some(MPNET_PADDING) } else { config.get("pad_token_id")? };
    let positions = match padding.and_then(|padding| usize::try_from(padding).ok()) {
        _ if config.family == Family::Bert => Positions::Learned(rows),
        padding => Positions::AfterPadding { rows, padding: padding.unwrap_or(rows) },
    };
    require!(positions.context() > 0, "pad_token_id must be a number that is less than max_position_embeddings");
    let distance_buckets = is_mpnet.then(|| config.size("relative_attention_num_buckets")).transpose()?;
    let has_enough = distance_buckets.is_none_or(|buckets| buckets >= DISTANCE_BUCKETS);
    require!(has_enough, "relative_attention_num_buckets must be at least {DISTANCE_BUCKETS}");
    Ok(Settings {
        names: &NAMES,
        vocabulary: config.size("vocab_size")?,
        padding,
        positions,
        types: (!is_mpnet).then(|| config.size("type_vocab_size")).transpose()?,
        distance_buckets,
        dropout,
        blocks: vec![block; config.layers("num_hidden_layers")?],
    })
}

/// With `sinusoidal_pos_embds` the positions' table starts from other values, and is loaded and trained like any other.
pub(super) fn distilbert(config: &Config) -> Result<Settings> {
    let sizes = [config.size("dim")?, config.size("hidden_dim")?, config.size("n_heads")?];
    let activation = Activation::read(config, "activation")?;
    let block = BlockSettings {
        attention_dropout: config.dropout("attention_dropout")?,
        mlp_dropout: config.dropout("dropout")?,
        ..BlockSettings::plain(&DISTILBERT_BLOCK, sizes, NormKind::Layer(1e-12), activation)?
    };
    Ok(Settings {
        names: &NAMES,
        vocabulary: config.size("vocab_size")?,
        padding: config.get("pad_token_id")?,
        positions: Positions::Learned(config.size("max_position_embeddings")?),
        types: None,
        distance_buckets: None,
        dropout: config.dropout("dropout")?,
        blocks: vec![block; config.layers("n_layers")?],
    })
}

/// MPNet's bucket for a key that is `offset` tokens after its query. Near ones have a bucket each, and far ones share.
pub(super) fn distance_bucket(offset: isize) -> usize {
    const EXACT: usize = DISTANCE_BUCKETS / 4;
    let distance = offset.unsigned_abs();
    // From `EXACT` on, each bucket starts at √2 times the distance of the one before.
    let bucket = if distance < EXACT { distance } else { EXACT + (distance.pow(2) / EXACT.pow(2)).ilog2() as usize };
    bucket.min(2 * EXACT - 1) + if offset > 0 { 2 * EXACT } else { 0 }
}
