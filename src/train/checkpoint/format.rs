//! What a checkpoint holds, and how its parts go into it and come back. docs/checkpoints.md describes the format.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::parts::{Commit, Part, PartMut, Tensors, TrainerState};
use super::progress::Progress;
use crate::error::{Site, ensure, error};
use crate::library::checkpoint::{self, Checkpoint, Manifest, Piece, Section};
use crate::library::safetensors::{Contents, Snapshot};
use crate::nn::Param;
use crate::train::cluster::Failure;
use crate::train::{Optimizer, optimizer};
use crate::{Client, Device, Error, Generator, Result, Tensor, get_client};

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
pub(super) struct Captured {
    whole: Snapshot,
    state: String,
    /// This process's pieces of the tensors that are partitioned.
    pub pieces: Vec<Piece>,
}

impl Captured {
    pub(super) fn new(parts: &[(&str, Part)], trainable_only: bool, progress: Progress) -> Result<Self, Failure> {
        let generators = plain_devices(parts)?.iter().map(|client| client.generator().clone()).collect();
        let mut state = State { parts: BTreeMap::new(), generators, progress };
        let (mut tensors, mut pieces) = (Tensors::new(), Vec::new());
        for &(name, part) in parts {
            let mut weights = part.saved_weights(parts, trainable_only);
            let (own, moments, moment_pieces) = match part {
                Part::Trainer(trainer) => {
                    let (own, moments, pieces) = trainer.export(trainable_only)?;
                    (PartState::Trainer(own), moments, pieces)
                }
                Part::Module(_) => (PartState::Module { trainable_only }, Tensors::new(), Vec::new()),
                Part::Optimizer(optimizer) => {
                    let (own, moments) = optimizer.export(&module_params(parts));
                    (PartState::Optimizer(own), moments, Vec::new())
                }
            };
            state.parts.insert(name.into(), own);
            let is_partitioned = part.trainer().is_some_and(|trainer| trainer.is_partitioned());
            let weight_pieces = weights.extract_if(.., |_, weight| is_partitioned && weight.source().is_some());
            let weight_pieces = weight_pieces.flat_map(|(name, weight)| pieces_of(&name, &weight)).collect();
            for (section, members, own) in
                [(Section::Model, weights, weight_pieces), (Section::Optimizer, moments, moment_pieces)]
            {
                let prefix = section.prefix(name);
                tensors.extend(members.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
                pieces.extend(
                    own.into_iter().map(|piece: Piece| Piece { name: format!("{prefix}{}", piece.name), ..piece }),
                );
            }
        }
        let state = state.into_json().map_err(|cause| error!(Invalid, "{cause}"))?;
        Ok(Self { whole: Snapshot::of(&tensors, Site::here("checkpoint"))?, state, pieces })
    }

    /// The checkpoint's own file.
    pub(super) fn wait(self, parts: Option<&Manifest>) -> Result<Contents> {
        let mut contents = self.whole.wait()?;
        checkpoint::seal(&mut contents, self.state, parts);
        Ok(contents)
    }
}

fn pieces_of(name: &str, weight: &Tensor) -> Vec<Piece> {
    let pieces = weight.source().map(|source| source.pieces()).unwrap_or_default().into_iter();
    pieces.map(|(start, values)| Piece { name: name.into(), shape: weight.spec().shape, start, values }).collect()
}

/// Refuses parts that a checkpoint would not hold whole: an optimizer that trains something else, or a module that has
/// failed. Unlike a trainer, a module does not move off a device that is lost.
pub(super) fn require_whole(parts: &[(&str, Part)]) -> Result<()> {
    parts.iter().filter_map(|(_, part)| part.trainer()).try_for_each(|trainer| trainer.require_undamaged())?;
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
    checkpoint: Checkpoint,
    state: State,
}

impl Verified {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let state = State::from_json(&checkpoint.state);
        Ok(Self {
            state: state.map_err(|cause| Error::file(path, format!("its state is invalid: {cause}")))?,
            checkpoint,
        })
    }

    pub(super) fn progress(&self) -> &Progress {
        &self.state.progress
    }

    /// The same for two copies of one checkpoint.
    pub(super) fn identity(&self) -> String {
        let steps = |part: &PartState| if let PartState::Trainer(trainer) = part { trainer.steps } else { 0 };
        format!(
            "step {} with checksum {}",
            self.state.parts.values().map(steps).max().unwrap_or(0),
            self.checkpoint.checksum
        )
    }

    /// Reads and checks all that this rank needs. Nothing changes until the result is called.
    pub(super) fn prepare<'a>(self, parts: &'a mut [(&str, PartMut)]) -> Result<Commit<'a>> {
        let Self { checkpoint, state: State { parts: mut states, generators, .. }, .. } = self;
        let shared: Vec<(&str, Part)> = parts.iter().map(|(name, part)| (*name, part.shared())).collect();
        require_same_names(&shared, &states)?;
        let clients = plain_devices(&shared)?;
        let first_param = shared.iter().find_map(|(_, part)| Some(part.model()?.parameters().first()?.1.device()));
        let ties = ties(&shared, &checkpoint.contents);
        // A partitioned trainer reads only its own pieces.
        let partitioned =
            shared.iter().filter(|(_, part)| part.trainer().is_some_and(|trainer| trainer.is_partitioned()));
        let prefixes: Vec<String> =
            partitioned.flat_map(|(name, _)| [Section::Model.prefix(name), Section::Optimizer.prefix(name)]).collect();
        let is_lazy = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let mut tensors = checkpoint.into_tensors(first_param.unwrap_or_default(), is_lazy)?;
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
        Ok(Box::new(move || {
            commits.into_iter().for_each(|commit| commit());
            clients.iter().zip(generators).for_each(|(client, saved)| client.generator().follow(saved));
        }))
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
