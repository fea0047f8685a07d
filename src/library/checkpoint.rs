//! The file of a checkpoint: safetensors with a version, a state and a checksum in its metadata.
//!
//! The trainer knows what the state means. This much is here so that a module can read its weights from one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

use super::FileLibrary;
use super::safetensors::{self, Contents, QUANTIZED_KEY};
use crate::error::{ensure, error};
use crate::{Device, Error, Result, Tensor};

/// The latest checkpoint in a folder.
pub(crate) const FILE: &str = "checkpoint.safetensors";
const VERSION: u32 = 1;
const VERSION_KEY: &str = "consort.checkpoint.version";
const STATE_KEY: &str = "consort.checkpoint.state";
const CHECKSUM_KEY: &str = "consort.checkpoint.crc32";

/// What a tensor belongs to, within a part.
#[derive(Clone, Copy)]
pub(crate) enum Section {
    Model,
    Optimizer,
}

impl Section {
    /// How the names of its tensors start. A trainer that is saved by itself is the part with no name.
    pub(crate) fn prefix(self, part: &str) -> String {
        let section = match self {
            Self::Model => "model.",
            Self::Optimizer => "optimizer.",
        };
        if part.is_empty() { section.into() } else { format!("{part}.{section}") }
    }

    /// Its tensors, without their prefix.
    pub(crate) fn of(self, part: &str, all: &BTreeMap<String, Tensor>) -> BTreeMap<String, Tensor> {
        let prefix = self.prefix(part);
        all.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(&prefix)?.into(), tensor.clone()))).collect()
    }
}

/// Makes a checkpoint of some tensors.
pub(crate) fn seal(contents: &mut Contents, state: String) {
    let entries = [(VERSION_KEY, VERSION.to_string()), (CHECKSUM_KEY, checksum(contents, &state)), (STATE_KEY, state)];
    contents.metadata.extend(entries.map(|(key, value)| (key.into(), value)));
}

/// The state and the checksum of a checkpoint that is whole, and of a format that this release reads.
pub(crate) fn verify(contents: &Contents) -> Result<[&str; 2]> {
    let entry = |key| contents.metadata.get(key).ok_or_else(|| error!(File, "it is not a checkpoint: it has no {key}"));
    let version = entry(VERSION_KEY)?;
    ensure!(
        version.parse() == Ok(VERSION),
        File,
        "its format is version {}, and this release reads only version {VERSION}; use a newer Consort",
        version.escape_debug()
    );
    let [state, stored] = [entry(STATE_KEY)?, entry(CHECKSUM_KEY)?];
    ensure!(*stored == checksum(contents, state), File, "it is damaged: its checksum does not match");
    Ok([state, stored])
}

fn checksum(contents: &Contents, state: &str) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(state.as_bytes());
    contents.metadata.get(QUANTIZED_KEY).into_iter().for_each(|quantized| crc.update(quantized.as_bytes()));
    contents.tensors.values().for_each(|(_, data)| crc.update(data.bytes()));
    format!("{:08x}", crc.sum())
}

/// One model's tensors.
pub(crate) struct Weights {
    pub tensors: BTreeMap<String, Tensor>,
    /// They are a checkpoint's, which has left out frozen parameters.
    pub lacks_frozen: bool,
}

/// The tensors of a file or a folder. Of a checkpoint it gives those of the model with this name, or of its only model.
pub(crate) fn weights(path: &Path, name: Option<&str>) -> Result<Weights> {
    let latest = (name.is_some() && path.is_dir()).then(|| path.join(FILE));
    let library = FileLibrary::open(latest.as_deref().unwrap_or(path), Device::default())?;
    if name.is_none() && !library.metadata_keys().contains(&VERSION_KEY) {
        return Ok(Weights { tensors: safetensors::load(path, Device::default())?, lacks_frozen: false });
    }
    let contents = safetensors::read(library.path())?;
    model_in(contents, name).map_err(|cause| Error::file(library.path(), cause))
}

fn model_in(contents: Contents, name: Option<&str>) -> Result<Weights> {
    let [state, _] = verify(&contents)?;
    let state: Value = serde_json::from_str(state).map_err(|cause| error!(File, "its state is invalid: {cause}"))?;
    let is_model = |part: &Value| part["kind"] != "optimizer";
    let models: BTreeMap<&str, &Value> = match state["parts"].as_object() {
        Some(parts) => parts.iter().filter(|(_, part)| is_model(part)).map(|(name, part)| (&**name, part)).collect(),
        None => BTreeMap::from([("", &state)]),
    };
    let names: BTreeSet<&str> = models.keys().copied().collect();
    let name = match name.or(names.first().copied().filter(|_| names.len() == 1)) {
        Some(name) if names.contains(name) => name,
        Some(_) if names.contains("") => {
            return Err(error!(File, "it holds one trainer, which has no name; use `load`"));
        }
        Some(name) => return Err(error!(File, "it has no model {name:?}, only {names:?}")),
        None => return Err(error!(File, "it holds the models {names:?}; choose one with `load_part`")),
    };
    let tensors = Section::Model.of(name, &contents.into_tensors(Device::default())?);
    Ok(Weights { tensors, lacks_frozen: models[name]["trainable_only"] == true })
}
