//! Between a model's names for its weights and those in transformers' files.

use crate::models::family::Family;
use crate::models::model::{Head, is_classifier};

/// ViT's layers have other names in files than in transformers' own modules, which are ours. The order matters.
const VIT: [(&str, &str); 7] = [
    ("encoder.layer.", "layers."),
    ("attention.attention.query", "attention.q_proj"),
    ("attention.attention.key", "attention.k_proj"),
    ("attention.attention.value", "attention.v_proj"),
    ("attention.output.dense", "attention.o_proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
];

/// The starts of the names of the heads that a file may have for other tasks.
const OTHER_HEADS: [&str; 8] = [
    "cls.",
    "lm_head.",
    "pooler.",
    "qa_outputs.",
    "multiple_choice_head.",
    "vocab_transform.",
    "vocab_layer_norm.",
    "vocab_projector.",
];

/// The ends of the names of constants that older files hold, and of weights that only pretraining uses.
const CONSTANTS: [&str; 6] =
    [".position_ids", ".token_type_ids", ".inv_freq", ".attn.bias", ".attn.masked_bias", ".mask_token"];

pub(super) const OUTPUT: &str = "lm_head.weight";

pub(super) fn from_file(family: Family, name: &str) -> String {
    let name = name.strip_prefix(family.prefix()).unwrap_or(name);
    let name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias");
    VIT.iter().filter(|_| family == Family::Vit).fold(name, |name, (stored, own)| name.replace(stored, own))
}

pub(super) fn to_file(family: Family, head: Head, name: &str) -> String {
    let name = in_transformers(family, head, name);
    VIT.iter().filter(|_| family == Family::Vit).fold(name, |name, (stored, own)| name.replace(own, stored))
}

/// The name in transformers' model for the same task.
pub(super) fn in_transformers(family: Family, head: Head, name: &str) -> String {
    let is_in_base = head != Head::None && name != OUTPUT && !is_classifier(name);
    [if is_in_base { family.prefix() } else { "" }, name].concat()
}

/// Whether a tensor that a model has no use for can be left in the file without changing its results.
pub(super) fn is_spare(head: Head, name: &str) -> bool {
    let changes_output = head == Head::Language && name.starts_with("lm_head.") && name != OUTPUT;
    let is_other_head = is_classifier(name) || OTHER_HEADS.iter().any(|start| name.starts_with(start));
    is_other_head && !changes_output || CONSTANTS.iter().any(|end| name.ends_with(end))
}

/// Whether transformers keeps a weight as `[inputs, outputs]`, as it does those of GPT-2's blocks.
pub(super) fn is_transposed(family: Family, name: &str) -> bool {
    family == Family::Gpt2 && ["c_attn.weight", "c_proj.weight", "c_fc.weight"].iter().any(|end| name.ends_with(end))
}
