//! The file of a checkpoint: safetensors with a version, a state and a checksum in its metadata.
//!
//! The trainer knows what the state means. This much is here so that a module can read its weights from one.

mod parts;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::Value;

pub(crate) use self::parts::{Manifest, PARTS, Piece, part_path, write_part};
use super::FileLibrary;
use super::safetensors::{self, Contents, QUANTIZED_KEY};
use crate::error::{ensure, error};
use crate::{Device, Error, Result, Tensor};

/// The latest checkpoint in a folder.
pub(crate) const FILE: &str = "checkpoint.safetensors";
/// Version 2 has parts in other files. A checkpoint without any is still written as version 1.
const NEWEST_VERSION: u32 = 2;
const VERSION_KEY: &str = "consort.checkpoint.version";
const STATE_KEY: &str = "consort.checkpoint.state";
const CHECKSUM_KEY: &str = "consort.checkpoint.crc32";
pub(crate) const PARTS_KEY: &str = "consort.checkpoint.parts";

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

/// Makes a checkpoint of some tensors, and of the parts that have been written.
pub(crate) fn seal(contents: &mut Contents, state: String, parts: Option<&Manifest>) {
    let listed = parts.map(|parts| serde_json::to_string(parts).expect("it has only texts"));
    contents.metadata.extend(listed.map(|listed| (PARTS_KEY.into(), listed)));
    let version = if parts.is_some() { NEWEST_VERSION } else { 1 };
    let entries = [(VERSION_KEY, version.to_string()), (CHECKSUM_KEY, checksum(contents, &state)), (STATE_KEY, state)];
    contents.metadata.extend(entries.map(|(key, value)| (key.into(), value)));
}

/// A checkpoint of a format that this release reads. Its own file is whole, and its parts are checked as they are read.
pub(crate) struct Checkpoint {
    /// What its own file holds.
    pub contents: Contents,
    pub state: String,
    pub checksum: String,
    in_parts: BTreeMap<String, parts::Stored>,
}

impl Checkpoint {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let contents = safetensors::read(path)?;
        let [state, checksum] = verify(&contents).map_err(|cause| Error::file(path, cause))?.map(String::from);
        let in_parts = contents.metadata.get(PARTS_KEY).map(|manifest| parts::open(path, manifest)).transpose();
        let in_parts = in_parts.map_err(|cause| Error::file(path, cause))?.unwrap_or_default();
        Ok(Self { contents, state, checksum, in_parts })
    }

    /// All of its tensors. Those whose names are `lazy` stay where they are, and any range of them can be read alone.
    pub(crate) fn into_tensors(
        mut self,
        device: Device,
        lazy: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<String, Tensor>> {
        let quantized: BTreeMap<String, Value> = self
            .contents
            .metadata
            .get(QUANTIZED_KEY)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();
        let is_plain = |name: &str| !quantized.contains_key(name.strip_suffix(":scale").unwrap_or(name));
        let held = self.contents.tensors.extract_if(.., |name, _| lazy(name) && is_plain(name));
        self.in_parts.extend(held.map(|(name, (spec, data))| (name, parts::Stored::held(spec, data))));
        let mut tensors = self.contents.into_tensors(device)?;
        for (name, stored) in self.in_parts {
            let tensor = if lazy(&name) { stored.lazily(device)? } else { stored.read(device)? };
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }
}

/// The state and the checksum.
fn verify(contents: &Contents) -> Result<[&str; 2]> {
    let entry = |key| contents.metadata.get(key).ok_or_else(|| error!(File, "it is not a checkpoint: it has no {key}"));
    let version = entry(VERSION_KEY)?;
    ensure!(
        matches!(version.parse(), Ok(1..=NEWEST_VERSION)),
        File,
        "its format is version {}, and this release reads only up to version {NEWEST_VERSION}; use a newer Consort",
        version.escape_debug()
    );
    let [state, stored] = [entry(STATE_KEY)?, entry(CHECKSUM_KEY)?];
    ensure!(*stored == checksum(contents, state), File, "it is damaged: its checksum does not match");
    Ok([state, stored])
}

fn checksum(contents: &Contents, state: &str) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(state.as_bytes());
    let lists = [QUANTIZED_KEY, PARTS_KEY].map(|key| contents.metadata.get(key));
    lists.into_iter().flatten().for_each(|list| crc.update(list.as_bytes()));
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
/// With `is_lazy`, they are read only when they are used.
pub(crate) fn weights(path: &Path, name: Option<&str>, is_lazy: bool) -> Result<Weights> {
    let latest = (name.is_some() && path.is_dir()).then(|| path.join(FILE));
    let library = FileLibrary::open(latest.as_deref().unwrap_or(path), Device::default())?;
    if name.is_none() && !library.metadata_keys().contains(&VERSION_KEY) {
        let library = if is_lazy { library.lazy() } else { library };
        return Ok(Weights { tensors: library.all_tensors()?, lacks_frozen: false });
    }
    model_in(Checkpoint::open(library.path())?, name, is_lazy).map_err(|cause| Error::file(library.path(), cause))
}

fn model_in(checkpoint: Checkpoint, name: Option<&str>, is_lazy: bool) -> Result<Weights> {
    let state: Value =
        serde_json::from_str(&checkpoint.state).map_err(|cause| error!(File, "its state is invalid: {cause}"))?;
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
    let prefix = Section::Model.prefix(name);
    let tensors = Section::Model
        .of(name, &checkpoint.into_tensors(Device::default(), |name| is_lazy || !name.starts_with(&prefix))?);
    Ok(Weights { tensors, lacks_frozen: models[name]["trainable_only"] == true })
}
