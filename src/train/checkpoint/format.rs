//! What a checkpoint holds, and how its parts go into it and come back. docs/checkpoints.md describes the format.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::parts::{Commit, Part, PartMut, Tensors, TrainerState};
use super::progress::Progress;
use crate::error::{Site, ensure, error};
use crate::library::checkpoint::{self, Section};
use crate::library::safetensors::{Contents, Snapshot};
use crate::nn::Param;
use crate::train::{Optimizer, optimizer};
use crate::{Client, Device, Error, Generator, Result, get_client};

/// The state of a trainer that is saved by itself.
#[derive(Serialize, Deserialize)]
struct Single {
    #[serde(flatten)]
    trainer: TrainerState,
    #[serde(flatten)]
    progress: Progress,
}

/// All that is not a tensor.
#[derive(Serialize, Deserialize)]
struct State {
    parts: BTreeMap<String, PartState>,
    /// The default generators of the [devices](plain_devices) that no trainer speaks for.
    generators: Vec<Generator>,
    #[serde(flatten)]
    progress: Progress,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum PartState {
    Trainer(TrainerState),
    Module { trainable_only: bool },
    Optimizer(optimizer::Progress),
}

impl State {
    fn into_json(mut self) -> serde_json::Result<String> {
        match self.parts.remove("") {
            Some(PartState::Trainer(trainer)) => serde_json::to_string(&Single { trainer, progress: self.progress }),
            _ => serde_json::to_string(&self),
        }
    }

    fn from_json(text: &str) -> serde_json::Result<Self> {
        if serde_json::from_str::<HashMap<String, serde::de::IgnoredAny>>(text)?.contains_key("parts") {
            return serde_json::from_str(text);
        }
        let Single { trainer, progress } = serde_json::from_str(text)?;
        Ok(Self {
            parts: BTreeMap::from([(String::new(), PartState::Trainer(trainer))]),
            generators: Vec::new(),
            progress,
        })
    }
}

/// The parameters of the parts that are modules, under those parts' names. An optimizer's state is saved by these.
fn module_params<'a>(parts: &[(&str, Part<'a>)]) -> Vec<(String, &'a Param)> {
    let mut all = Vec::new();
    for (part, module) in parts {
        if let Part::Module(module) = *module {
            all.extend(module.parameters().into_iter().map(|(name, param)| (format!("{part}.{name}"), param)));
        }
    }
    all
}

/// The default device and those of the modules' parameters, if there are any modules.
fn plain_devices(parts: &[(&str, Part)]) -> Result<Vec<Client>> {
    let mut devices = Vec::new();
    for (_, param) in module_params(parts) {
        if !devices.contains(&param.device()) {
            devices.push(param.device());
        }
    }
    let default = (!devices.is_empty()).then(Device::default);
    default.into_iter().chain(devices).map(get_client).collect()
}

/// The state of some parts at one moment, on its way to the host. Training may go on meanwhile.
pub(super) struct Captured(Snapshot, String);

impl Captured {
    pub(super) fn new(parts: &[(&str, Part)], trainable_only: bool, progress: Progress) -> Result<Self> {
        let generators = plain_devices(parts)?.iter().map(|client| client.generator().clone()).collect();
        let mut state = State { parts: BTreeMap::new(), generators, progress };
        let mut tensors = Tensors::new();
        for &(name, part) in parts {
            let weights = part.saved_weights(parts, trainable_only);
            let (own, moments) = match part {
                Part::Trainer(trainer) => {
                    let (own, moments) = trainer.export(trainable_only);
                    (PartState::Trainer(own), moments)
                }
                Part::Module(_) => (PartState::Module { trainable_only }, Tensors::new()),
                Part::Optimizer(optimizer) => {
                    let (own, moments) = optimizer.export(&module_params(parts));
                    (PartState::Optimizer(own), moments)
                }
            };
            state.parts.insert(name.into(), own);
            for (section, members) in [(Section::Model, weights), (Section::Optimizer, moments)] {
                let prefix = section.prefix(name);
                tensors.extend(members.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
            }
        }
        let state = state.into_json().map_err(|cause| error!(Invalid, "{cause}"))?;
        Ok(Self(Snapshot::of(&tensors, Site::here("checkpoint"))?, state))
    }

    pub(super) fn wait(self) -> Result<Contents> {
        let mut contents = self.0.wait()?;
        checkpoint::seal(&mut contents, self.1);
        Ok(contents)
    }
}

/// Refuses parts that a checkpoint would not hold whole: an optimizer that trains something else, or a module that has
/// failed. Unlike a trainer, a module does not move off a device that is lost.
pub(super) fn require_whole(parts: &[(&str, Part)]) -> Result<()> {
    let params = module_params(parts);
    for (name, param) in &params {
        param.check().map_err(|cause| Error::new(cause.kind(), format!("{name} cannot be saved: {cause}")))?;
    }
    for (name, optimizer) in parts.iter().filter_map(|(name, part)| Some((name, part.optimizer()?))) {
        optimizer.require_among(name, &params)?;
    }
    Ok(())
}

/// The names of the modules' tensors that were saved as one parameter, each with the first of them. Restoring them from one
/// tensor keeps a tie between two modules.
fn ties(parts: &[(&str, Part)], contents: &Contents) -> Vec<[String; 2]> {
    let bytes = |name: &String| contents.tensors.get(name).map(|(_, data)| data.bytes());
    let mut firsts = HashMap::new();
    let mut ties = Vec::new();
    for (part, module) in parts {
        let Part::Module(module) = module else { continue };
        for (name, param) in module.parameters().into_iter().filter(|(_, param)| !param.is_frozen()) {
            let name = Section::Model.prefix(part) + &name;
            let first = firsts.entry(param.id()).or_insert_with(|| name.clone());
            if *first != name && bytes(&name).is_some_and(|own| Some(own) == bytes(first)) {
                ties.push([name, first.clone()]);
            }
        }
    }
    ties
}

/// A checkpoint that is whole, and of a format that this release reads.
pub(super) struct Verified {
    contents: Contents,
    state: State,
    checksum: String,
}

impl Verified {
    pub(super) fn new(contents: Contents) -> Result<Self> {
        let [state, checksum] = checkpoint::verify(&contents)?;
        let state = State::from_json(state).map_err(|cause| error!(File, "its state is invalid: {cause}"))?;
        Ok(Self { state, checksum: checksum.into(), contents })
    }

    pub(super) fn progress(&self) -> &Progress {
        &self.state.progress
    }

    /// The same for two copies of one checkpoint.
    pub(super) fn identity(&self) -> String {
        let steps = |part: &PartState| if let PartState::Trainer(trainer) = part { trainer.steps } else { 0 };
        format!("step {} with checksum {}", self.state.parts.values().map(steps).max().unwrap_or(0), self.checksum)
    }

    /// Changes nothing if it fails.
    pub(super) fn restore(self, parts: &mut [(&str, PartMut)]) -> Result<()> {
        let Self { contents, state: State { parts: mut states, generators, .. }, .. } = self;
        let shared: Vec<(&str, Part)> = parts.iter().map(|(name, part)| (*name, part.shared())).collect();
        require_same_names(&shared, &states)?;
        let clients = plain_devices(&shared)?;
        let first_param = shared.iter().find_map(|(_, part)| Some(part.model()?.parameters().first()?.1.device()));
        let ties = ties(&shared, &contents);
        let mut tensors = contents.into_tensors(first_param.unwrap_or_default())?;
        ties.into_iter().for_each(|[name, first]| _ = tensors.insert(name, tensors[&first].clone()));
        let of_part = |name: &str, cause: Error| match name {
            "" => cause,
            _ => Error::new(cause.kind(), format!("in {name:?}, {cause}")),
        };

        let mut optimizers = HashMap::<&str, Optimizer>::new();
        for (name, part) in parts.iter() {
            if let (PartMut::Optimizer(optimizer), PartState::Optimizer(saved)) = (part, &states[*name]) {
                let imported = optimizer.import(&module_params(&shared), saved, &Section::Optimizer.of(name, &tensors));
                optimizers.insert(name, imported.map_err(|cause| of_part(name, cause))?);
            }
        }
        let mut commits = Vec::<Commit>::new();
        for (name, part) in parts {
            let [weights, moments] = [Section::Model, Section::Optimizer].map(|section| section.of(name, &tensors));
            let commit = match (part, states.remove(*name), optimizers.remove(name)) {
                (PartMut::Trainer(trainer), Some(PartState::Trainer(saved)), _) => {
                    trainer.prepare(saved, &weights, &moments)
                }
                (PartMut::Module(module), Some(PartState::Module { trainable_only }), _) => {
                    module.prepare(&weights, trainable_only)
                }
                (PartMut::Optimizer(optimizer), _, Some(imported)) => {
                    Ok(Box::new(move || **optimizer = imported) as Commit)
                }
                _ => Err(error!(File, "it has another kind of part")),
            };
            commits.push(commit.map_err(|cause| of_part(name, cause))?);
        }
        commits.into_iter().for_each(|commit| commit());
        clients.iter().zip(generators).for_each(|(client, saved)| client.generator().follow(saved));
        Ok(())
    }
}

fn require_same_names(parts: &[(&str, Part)], saved: &BTreeMap<String, PartState>) -> Result<()> {
    let listed = |mut names: Vec<&str>| {
        names.sort_unstable();
        if names == [""] { "one trainer".into() } else { format!("{names:?}") }
    };
    let theirs = listed(saved.keys().map(String::as_str).collect());
    let own = listed(parts.iter().map(|(name, _)| *name).collect());
    ensure!(theirs == own, File, "it holds {theirs}, not {own}");
    Ok(())
}
