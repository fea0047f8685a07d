//! Finds the layers that a model holds but has left out of [`module!`](crate::module).
//!
//! Cloning a model reaches every field, listed or not. So the parts that are cloned are compared with those listed.

use std::collections::HashMap;
use std::fmt;
use std::panic::Location;

use super::{Module, Param, ParamId, PartsMut};
use crate::scoped::Scoped;
use crate::warning::warn_once;

#[derive(Default)]
struct Cloned {
    params: Vec<(ParamId, &'static Location<'static>, bool)>,
    training_modes: usize,
    buffers: usize,
}

thread_local!(static CLONED: Scoped<Cloned> = const { Scoped::new() });

fn note(add: impl FnOnce(&mut Cloned)) {
    CLONED.with(|cloned| cloned.with(add));
}

pub(super) fn note_param(param: &Param) {
    note(|cloned| cloned.params.push((param.id, param.origin, param.is_frozen())));
}

pub(super) fn note_training_mode() {
    note(|cloned| cloned.training_modes += 1);
}

pub(super) fn note_buffer() {
    note(|cloned| cloned.buffers += 1);
}

/// The most harmful of a model's unlisted parts.
pub(crate) struct Unlisted {
    model: &'static str,
    part: Part,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    TrainableParam(&'static Location<'static>),
    TrainingMode,
    FrozenParam(&'static Location<'static>),
    Buffer,
}

/// A clone, and what it has that is not listed.
pub(crate) fn audited_clone<M: Module + Clone>(model: &M) -> (M, Option<Unlisted>) {
    let (mut copy, cloned) = CLONED.with(|cloned| cloned.during(Cloned::default(), || model.clone()));
    let listed = PartsMut::of(&mut copy);
    let mut names = HashMap::<ParamId, isize>::new();
    listed.params.iter().for_each(|(_, param)| *names.entry(param.id).or_default() += 1);
    let mut parts = Vec::new();
    for (id, origin, is_frozen) in cloned.params {
        let names = names.entry(id).or_default();
        *names -= 1;
        if *names < 0 {
            parts.push(if is_frozen { Part::FrozenParam(origin) } else { Part::TrainableParam(origin) });
        }
    }
    let training_modes = listed.modes.iter().filter(|mode| mode.is_training()).count();
    parts.extend((cloned.training_modes > training_modes).then_some(Part::TrainingMode));
    parts.extend((cloned.buffers > listed.buffers.len()).then_some(Part::Buffer));
    (copy, parts.into_iter().min().map(|part| Unlisted { model: std::any::type_name::<M>(), part }))
}

impl Unlisted {
    /// What is frozen or is a buffer may have been left out on purpose, so as not to be saved.
    pub(super) fn warn(&self) {
        match self.part {
            Part::TrainableParam(origin) => warn_once(origin.to_string(), || self.to_string()),
            Part::TrainingMode => warn_once(self.model.into(), || self.to_string()),
            Part::FrozenParam(_) | Part::Buffer => {}
        }
    }
}

impl fmt::Display for Unlisted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` has a field that is left out of `module!`, so ", self.model)?;
        match self.part {
            Part::TrainableParam(origin) | Part::FrozenParam(origin) => {
                write!(f, "the parameter that was made at {origin} is never trained, moved or saved")
            }
            Part::TrainingMode => f.write_str("a layer such as `Dropout` stays in training mode during evaluation"),
            Part::Buffer => f.write_str("a buffer is never moved or saved"),
        }
    }
}
