//! What a checkpoint holds, and how it is laid out in a safetensors file. docs/training.md describes the format.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::progress::Progress;
use crate::error::{Site, ensure, error};
use crate::library::safetensors::{Contents, QUANTIZED_KEY, Snapshot};
use crate::nn::{Module, Param};
use crate::train::DataParallel;
use crate::train::loss_scale::LossScale;
use crate::train::optimizer;
use crate::train::replica::Replica;
use crate::{Generator, Result, Tensor};

const VERSION: u32 = 1;
const VERSION_KEY: &str = "consort.checkpoint.version";
const STATE_KEY: &str = "consort.checkpoint.state";
const CHECKSUM_KEY: &str = "consort.checkpoint.crc32";
const MODEL: &str = "model.";
const OPTIMIZER: &str = "optimizer.";

/// All that is not a tensor.
#[derive(Serialize, Deserialize)]
struct State {
    steps: u64,
    skipped: u32,
    seed: u64,
    /// The default generator of each replica's device.
    generators: Vec<Generator>,
    trainable_only: bool,
    optimizer: optimizer::Progress,
    /// The first release had none.
    #[serde(default)]
    loss_scale: LossScale,
    #[serde(flatten)]
    progress: Progress,
}

/// A trainer's state at one moment, on its way to the host. Training may go on meanwhile.
pub(super) struct Captured(Snapshot, String);

impl Captured {
    pub(super) fn new<M: Module + Clone>(
        trainer: &DataParallel<M>,
        trainable_only: bool,
        progress: Progress,
    ) -> Result<Self> {
        let replica = trainer.survivor();
        let params = replica.model.parameters();
        let weights = saved_weights(replica, trainable_only);
        let (optimizer, moments) = replica.optimizer.export(&params);
        let named = |prefix, tensors: BTreeMap<String, Tensor>| {
            tensors.into_iter().map(move |(name, x)| (format!("{prefix}{name}"), x))
        };
        let tensors = named(MODEL, weights).chain(named(OPTIMIZER, moments)).collect();

        let DataParallel { steps, skipped, seed, loss_scale, .. } = *trainer;
        let generators = trainer.replicas.iter().map(|replica| replica.client.generator().clone()).collect();
        let state = State { steps, skipped, seed, generators, trainable_only, optimizer, loss_scale, progress };
        let state = serde_json::to_string(&state).map_err(|cause| error!(Invalid, "{cause}"))?;
        Ok(Self(Snapshot::of(&tensors, Site::here("checkpoint"))?, state))
    }

    pub(super) fn wait(self) -> Result<Contents> {
        let mut contents = self.0.wait()?;
        let checksum = checksum(&contents, &self.1);
        let entries = [(VERSION_KEY, VERSION.to_string()), (CHECKSUM_KEY, checksum), (STATE_KEY, self.1)];
        contents.metadata.extend(entries.map(|(key, value)| (key.into(), value)));
        Ok(contents)
    }
}

/// Those of a replica's parameters and buffers that a checkpoint holds.
pub(super) fn saved_weights<M: Module>(replica: &Replica<M>, trainable_only: bool) -> BTreeMap<String, Tensor> {
    let mut weights = replica.model.state_dict();
    let mut seen = HashSet::new();
    // A frozen parameter that has been trained before differs from what the program starts with.
    let is_left_out = |param: &Param| trainable_only && param.is_frozen() && !replica.optimizer.has_updated(param);
    for (name, _) in
        replica.model.parameters().iter().filter(|(_, param)| !seen.insert(param.id()) || is_left_out(param))
    {
        weights.remove(name);
    }
    weights
}

fn checksum(contents: &Contents, state: &str) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(state.as_bytes());
    contents.metadata.get(QUANTIZED_KEY).into_iter().for_each(|quantized| crc.update(quantized.as_bytes()));
    contents.tensors.values().for_each(|(_, data)| crc.update(data.bytes()));
    format!("{:08x}", crc.sum())
}

/// A checkpoint that is whole, and of a format that this release reads.
pub(super) struct Verified(Contents, State);

impl Verified {
    pub(super) fn new(contents: Contents) -> Result<Self> {
        let entry =
            |key| contents.metadata.get(key).ok_or_else(|| error!(File, "it is not a checkpoint: it has no {key}"));
        let version = entry(VERSION_KEY)?;
        ensure!(
            version.parse() == Ok(VERSION),
            File,
            "its format is version {}, and this release reads only version {VERSION}; use a newer Consort",
            version.escape_debug()
        );
        let state = entry(STATE_KEY)?;
        ensure!(
            *entry(CHECKSUM_KEY)? == checksum(&contents, state),
            File,
            "it is damaged: its checksum does not match"
        );
        let state = serde_json::from_str(state).map_err(|cause| error!(File, "its state is invalid: {cause}"))?;
        Ok(Self(contents, state))
    }

    pub(super) fn progress(&self) -> &Progress {
        &self.1.progress
    }

    /// The same for two copies of one checkpoint.
    pub(super) fn identity(&self) -> String {
        format!("step {} with checksum {}", self.1.steps, self.0.metadata[CHECKSUM_KEY])
    }

    /// Changes nothing if it fails.
    pub(super) fn restore<M: Module + Clone>(self, trainer: &mut DataParallel<M>) -> Result<()> {
        let (Self(contents, state), replica) = (self, trainer.survivor());
        let tensors = contents.into_tensors(replica.device())?;
        let section = |prefix| -> BTreeMap<String, Tensor> {
            tensors.iter().filter_map(|(name, x)| Some((name.strip_prefix(prefix)?.into(), x.clone()))).collect()
        };
        let (mut model, weights) = (replica.model.clone(), section(MODEL));
        let loaded = if state.trainable_only {
            model.load_trainable_state_dict(&weights)
        } else {
            model.load_state_dict(&weights)
        };
        loaded.map_err(|cause| match cause.operation() {
            None => error!(File, "it is of another model: {cause}"),
            Some(_) => cause,
        })?;
        let optimizer = replica.optimizer.import(&model.parameters(), state.optimizer, &section(OPTIMIZER))?;
        trainer.replace(&model, &optimizer)?;
        (trainer.steps, trainer.skipped, trainer.seed) = (state.steps, state.skipped, state.seed);
        trainer.loss_scale = state.loss_scale;
        trainer
            .replicas
            .iter()
            .zip(state.generators)
            .for_each(|(replica, saved)| replica.client.generator().follow(saved));
        Ok(())
    }
}
