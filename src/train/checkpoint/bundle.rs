//! The things that one checkpoint holds, by name.

use std::fmt;

use super::parts::{Part, PartMut};
use crate::Result;
use crate::error::ensure;
use crate::nn::Module;
use crate::train::{DataParallel, Optimizer};

/// Trainers, modules and optimizers that are saved in one [checkpoint](super::Checkpoints), and restored together.
///
/// It borrows them, so make it anew for each call. A name is 1 to 64 letters, digits, `_` and `-`.
///
/// ```
/// use consort::nn::{Linear, Module};
/// use consort::train::{AdamW, Bundle, Checkpoints, Ema, Optimizer};
///
/// struct Run {
///     model: Linear,
///     optimizer: Optimizer,
///     ema: Ema<Linear>,
/// }
///
/// impl Run {
///     fn bundle(&mut self) -> Bundle<'_> {
///         Bundle::new().module("model", &mut self.model).optimizer("adam", &mut self.optimizer).module("ema", &mut self.ema)
///     }
/// }
///
/// # let folder = tempfile::tempdir().unwrap();
/// let model = Linear::new(1, 1, consort::Device::default());
/// let mut run = Run { ema: Ema::new(&model), model, optimizer: AdamW::new(0.1).into() };
/// let mut checkpoints = Checkpoints::new(folder.path());
/// let epoch: u32 = checkpoints.resume_bundle(run.bundle())?.unwrap_or(0);
/// checkpoints.save_bundle(run.bundle(), &(epoch + 1))?;
/// checkpoints.wait()?;
/// run.model.load_part(folder.path(), "ema")?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Bundle<'a>(pub(super) Vec<(&'a str, PartMut<'a>)>);

impl<'a> Bundle<'a> {
    /// An empty bundle.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a trainer, with its model and its optimizer.
    pub fn trainer<M: Module + Clone>(mut self, name: &'a str, trainer: &'a mut DataParallel<M>) -> Self {
        self.0.push((name, PartMut::Trainer(trainer)));
        self
    }

    /// Adds a module. The default generators of its device and of the default device are then saved too.
    pub fn module<M: Module + Clone>(mut self, name: &'a str, module: &'a mut M) -> Self {
        self.0.push((name, PartMut::Module(module)));
        self
    }

    /// Adds an optimizer. What it trains must be among the bundle's [modules](Self::module).
    pub fn optimizer(mut self, name: &'a str, optimizer: &'a mut Optimizer) -> Self {
        self.0.push((name, PartMut::Optimizer(optimizer)));
        self
    }

    pub(super) fn parts(&self) -> Vec<(&'a str, Part<'_>)> {
        self.0.iter().map(|(name, part)| (*name, part.shared())).collect()
    }

    pub(super) fn check_names(&self) -> Result<()> {
        ensure!(!self.0.is_empty(), Invalid, "the bundle is empty");
        for (number, (name, _)) in self.0.iter().enumerate() {
            let is_name = (1..=64).contains(&name.chars().count())
                && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
            ensure!(is_name, Invalid, "the name {name:?} is not 1 to 64 letters, digits, `_` and `-`");
            ensure!(self.0[..number].iter().all(|(other, _)| other != name), Invalid, "the bundle has {name:?} twice");
        }
        Ok(())
    }
}

impl fmt::Debug for Bundle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Bundle ")?;
        f.debug_list().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}
