//! Which of a model's files holds its weights.

use std::collections::BTreeSet;
use std::path::Path;

use super::file::has_ending;
use super::parts::PartName;

/// The names that transformers gives to weights, in the order in which it looks for them.
pub(super) const USUAL: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

const NATIVE_ENDINGS: [&str; 2] = ["safetensors", "gguf"];
const PYTHON_ENDINGS: [&str; 6] = ["bin", "pt", "pth", "ckpt", "npy", "npz"];

pub(super) fn is_native(name: &str) -> bool {
    has_ending(Path::new(name), &NATIVE_ENDINGS)
}

pub(super) fn is_weights(name: &str) -> bool {
    is_native(name) || has_ending(Path::new(name), &PYTHON_ENDINGS)
}

/// Whether a name is that of an index of shards, such as `model.safetensors.index.json`.
pub(super) fn is_weights_index(name: &str) -> bool {
    name.to_lowercase().strip_suffix(".index.json").is_some_and(is_weights)
}

/// The files that have the best claim to be the weights. Numbered parts count as one, by the first that is there.
///
/// Safetensors and GGUF come before Python's formats, in which a folder often has an optimizer's state too.
pub(super) fn candidates(names: &BTreeSet<String>) -> Vec<&String> {
    let matching = |fits: &dyn Fn(&str) -> bool| {
        let mut models = BTreeSet::new();
        let first_part = |name: &str| PartName::parse(name).and_then(|parts| parts.all().next());
        // macOS leaves a `._` twin beside each file on a foreign disk.
        let fitting = names.iter().filter(|name| !name.starts_with('.') && fits(&name.to_lowercase()));
        fitting.filter(|name| models.insert(first_part(name).unwrap_or_else(|| (*name).clone()))).collect::<Vec<_>>()
    };
    let usual = |number: usize| matching(&|name| name == USUAL[number]);
    let is_index = |name: &str| name == "index.json" || is_weights_index(name);
    let native = matching(&is_native);
    let ranks = [
        usual(0),
        usual(1),
        if native.len() == 1 { native.clone() } else { Vec::new() },
        usual(2),
        usual(3),
        matching(&|name| name.ends_with(".safetensors.index.json")),
        matching(&is_index),
        native,
        matching(&|name| is_weights(name) && name != "training_args.bin"),
    ];
    ranks.into_iter().find(|rank| !rank.is_empty()).unwrap_or_default()
}
