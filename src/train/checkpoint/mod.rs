//! Saving training as it goes, and taking it up again.

mod bundle;
mod folder;
mod format;
mod guard;
mod parts;
mod progress;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::thread::JoinHandle;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::bundle::Bundle;
use self::folder::Keeping;
use self::format::{Captured, Verified};
use self::guard::{Identity, qualified};
use self::parts::{Part, Tensors};
use self::progress::Progress;
use super::cluster::Failure;
use super::{Cluster, DataParallel};
use crate::error::{Site, ensure, error};
use crate::library::checkpoint::FILE;
use crate::nn::Module;
use crate::tensor::on_behalf_of;
use crate::{Error, ErrorKind, Result};

/// A folder in which a [`DataParallel`] is saved: its weights, its optimizer and schedule, its generators, and
/// whatever says where you are in your data. Training resumes exactly, on any list of devices. A [`Bundle`] saves
/// several trainers, modules and plain optimizers together.
///
/// Settings stay the program's own. In a cluster every rank makes the same calls and reads the folder; rank 0 writes.
/// A [partitioned](DataParallel::partitioned) trainer is saved in parts instead, one from each rank, and `save` waits for them.
/// Either form resumes with any partitioning.
///
/// ```
/// use consort::nn::Linear;
/// use consort::train::{AdamW, Checkpoints, DataLoader, DataParallel};
/// use consort::{Device, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let device = Device::default();
/// let mut trainer = DataParallel::new(Linear::new(1, 1, device), AdamW::new(0.1), &[device])?;
/// let collate = move |x: Vec<f32>, _: &_| Ok(Tensor::from_slice(&x, [x.len(), 1], device));
/// let mut loader = DataLoader::new(vec![1.0, 2.0, 3.0], 2, collate)?.epochs(5);
///
/// let mut checkpoints = Checkpoints::new(folder.path());
/// if let Some(position) = checkpoints.resume(&mut trainer)? {
///     loader.seek(position)?;
/// }
/// while let Some(batch) = loader.next() {
///     trainer.step(&batch?, |model, shard| model.forward(&shard.batch).abs().mean_all())?;
///     checkpoints.save(&trainer, &loader.position())?;
/// }
/// checkpoints.wait()?;
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoints {
    folder: PathBuf,
    trainable_only: bool,
    keep_last: usize,
    /// The next save's score.
    score: Option<f64>,
    /// The ranks that have resumed together.
    cluster: Cluster,
    resumed: bool,
    /// That of the model whose checkpoint the folder holds.
    holder: Option<Identity>,
    /// The buffers and frozen parameters that were not finite from the start, such as masks.
    masks: BTreeSet<String>,
    /// Keeps other runs out of the folder.
    lock: Option<File>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Checkpoints {
    /// The folder is made by [`resume`](Self::resume), if it is missing.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            trainable_only: false,
            keep_last: 0,
            score: None,
            cluster: Cluster::default(),
            resumed: false,
            holder: None,
            masks: BTreeSet::new(),
            lock: None,
            writer: None,
        }
    }

    /// Leaves out frozen parameters that were never trained. The model that resumes must then have their values already.
    /// An elastic trainer still saves those that are partitioned, since it would lose them with a device.
    #[must_use]
    pub fn trainable_only(mut self) -> Self {
        self.trainable_only = true;
        self
    }

    /// Also keeps the last `count` checkpoints, the latest included, as `kept/step-N.safetensors`. `N` is the most steps that
    /// a trainer or an optimizer in it has taken. To go back to one, copy it over `checkpoint.safetensors`.
    #[must_use]
    pub fn keep_last(mut self, count: usize) -> Self {
        self.keep_last = count;
        self
    }

    /// Gives the next save a score, such as a validation loss. If that is lower than any before it, in earlier runs too,
    /// the checkpoint is also kept as the [best](Self::best). Negate a score that should be high. NaN is never the best.
    /// A save that is refused uses the score up too.
    pub fn scored(&mut self, score: f64) -> &mut Self {
        self.score = Some(score).filter(|score| !score.is_nan());
        self
    }

    /// The file of the checkpoint with the lowest [score](Self::scored), and that score. [`Module::load`] takes the file, or
    /// [`Module::load_part`] if it is a bundle's. It waits for the last save, and every rank gets the same answer.
    ///
    /// # Errors
    ///
    /// If that save has failed, or the file cannot be read.
    pub fn best(&mut self) -> Result<Option<(PathBuf, f64)>> {
        let own = self
            .wait()
            .and_then(|()| if self.cluster.rank() == 0 { folder::best_score(&self.folder) } else { Ok(None) });
        // JSON has no infinities, so the score travels as its bits.
        let share = |score: Option<f64>| self.cluster.exchange("the best score", score.map(f64::to_bits));
        let scores = self.cluster.settle(own.map_err(Failure::from).and_then(share))?;
        Ok(scores[0].map(|bits| (self.folder.join(folder::BEST), f64::from_bits(bits))))
    }

    /// If the folder holds a checkpoint, restores the trainer and returns the progress that was saved with it.
    ///
    /// # Errors
    ///
    /// If it is of another model or optimizer, of a newer format, or damaged; or if the folder is in use or cannot be
    /// written. The trainer and the checkpoint are then untouched.
    pub fn resume<M: Module + Clone, P: DeserializeOwned>(
        &mut self,
        trainer: &mut DataParallel<M>,
    ) -> Result<Option<P>> {
        self.restore(Bundle::new().trainer("", trainer))
    }

    /// As [`resume`](Self::resume), for all the parts of a bundle or for none. The checkpoint must have the same names.
    pub fn resume_bundle<P: DeserializeOwned>(&mut self, bundle: Bundle) -> Result<Option<P>> {
        bundle.check_names()?;
        self.restore(bundle)
    }

    fn restore<P: DeserializeOwned>(&mut self, mut bundle: Bundle) -> Result<Option<P>> {
        bundle.parts().iter().try_for_each(|(_, part)| part.require_finished())?;
        self.wait()?;
        let cluster = cluster_of(&bundle.parts());
        let path = self.folder.join(FILE);
        let named = |cause: Error| Error::file(&path, cause);
        let mut attempt = || -> Result<Option<P>, Failure> {
            if cluster.rank() == 0 && !self.resumed {
                self.claim()
                    .map_err(|cause| Error::file(&self.folder, format!("cannot keep checkpoints there: {cause}")))?;
            }
            let exists = fs::exists(&path).map_err(|cause| Error::file(&path, cause))?;
            let found = exists.then(|| Verified::open(&path)).transpose()?;
            cluster.compare("the checkpoint", found.as_ref().map_or("none".into(), Verified::identity))?;
            let progress = found.as_ref().map(|found| found.progress().value()).transpose();
            let progress =
                progress.map_err(|cause| Error::file(&path, format!("another program saved it: {cause}")))?;
            let commit = found.map(|found| found.prepare(&mut bundle.0)).transpose().map_err(named)?;
            // Each rank has checked only its own pieces.
            cluster.exchange("the end of resuming", ())?;
            commit.into_iter().for_each(|commit| commit());
            Ok(progress)
        };
        let progress =
            cluster.settle(attempt()).inspect_err(|_| self.lock = self.lock.take().filter(|_| self.resumed))?;
        self.resumed = true;
        self.cluster = cluster;
        let parts = bundle.parts();
        self.holder = progress.is_some().then(|| Identity::of(&parts));
        let mut untrained = self.saved_weights(&parts);
        for (part, model) in parts.iter().filter_map(|(name, part)| Some((name, part.model()?))) {
            let trained = model.parameters().into_iter().filter(|(_, param)| !param.is_frozen());
            trained.for_each(|(name, _)| _ = untrained.remove(&qualified(part, &name)));
        }
        // The trainer has been restored, so a device that fails now is left for its first step to report.
        self.masks = guard::not_finite(&untrained).unwrap_or_default();
        Ok(progress)
    }

    fn claim(&mut self) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        tempfile::tempfile_in(&self.folder)?;
        // Only Unix opens folders, and some network file systems have no locks.
        if let Ok(folder) = File::open(&self.folder) {
            if let Err(fs::TryLockError::WouldBlock) = folder.try_lock() {
                return Err(io::Error::other("another run is using it"));
            }
            self.lock = Some(folder);
        }
        Ok(())
    }

    /// Takes the trainer's state as it is now, with your `progress`, such as a [`Position`](super::Position), and
    /// writes it in the background. Numbers come back bit for bit. It first waits for the save before it.
    ///
    /// # Errors
    ///
    /// That earlier save's, unless elastic training lost the device that it was reading; this one goes ahead all the
    /// same. Or if the folder has not been [resumed](Self::resume) from, and so may hold another's work;
    /// or if a deferred step has not been [finished](DataParallel::finish_step). The folder's checkpoint is never
    /// replaced by one of another model, or whose weights are not finite. A save in parts returns its own error, with the same
    /// exception for a lost device.
    #[track_caller]
    pub fn save<M: Module + Clone>(&mut self, trainer: &DataParallel<M>, progress: &impl Serialize) -> Result<()> {
        self.write(&[("", Part::Trainer(trainer))], progress)
    }

    /// As [`save`](Self::save), for all the parts of a bundle, in one file.
    #[track_caller]
    pub fn save_bundle(&mut self, bundle: Bundle, progress: &impl Serialize) -> Result<()> {
        bundle.check_names()?;
        self.write(&bundle.parts(), progress)
    }

    #[track_caller]
    fn write(&mut self, parts: &[(&str, Part)], progress: &impl Serialize) -> Result<()> {
        let score = self.score.take();
        ensure!(self.resumed, Invalid, "call `resume` before `save`, even if {} is new", self.folder.display());
        parts.iter().try_for_each(|(_, part)| part.require_finished())?;
        format::require_whole(parts)?;
        let trainers = || parts.iter().filter_map(|(_, part)| part.trainer());
        let optimizers = parts.iter().filter_map(|(_, part)| part.optimizer());
        let steps =
            trainers().map(|trainer| trainer.steps()).chain(optimizers.map(|optimizer| optimizer.steps())).max();
        let keeping = Keeping { last: self.keep_last, steps, score };
        // The next step of elastic training deals with a lost device.
        let unless_survivable = |error: Error| {
            tracing::warn!(%error, "a checkpoint was not saved");
            let is_survivable = trainers().any(|trainer| trainer.is_elastic()) && error.kind() == ErrorKind::DeviceLost;
            if is_survivable { Ok(()) } else { Err(error) }
        };
        let cluster = cluster_of(parts);
        if trainers().any(|trainer| trainer.is_partitioned()) {
            // The next update could not overwrite pieces that were still being written, and would need their memory again.
            let mut attempt = || {
                let progress = self.check(parts, progress)?;
                self.wait()?;
                let captured = Captured::new(parts, self.trainable_only, progress)?;
                folder::write_in_parts(&self.folder, captured, &keeping, &cluster)
            };
            return cluster.settle(attempt()).or_else(unless_survivable);
        }
        let progress = self.check(parts, progress)?;
        let earlier = self.wait().or_else(unless_survivable);
        if cluster.rank() == 0 {
            let captured = Captured::new(parts, self.trainable_only, progress).map_err(Failure::into_error)?;
            let folder = self.folder.clone();
            let write = move || folder::write(&folder, captured, &keeping, None);
            let writer = std::thread::Builder::new().name("checkpoint".into()).spawn(write);
            self.writer = Some(writer.map_err(|cause| error!(File, "cannot start a thread to save: {cause}"))?);
        }
        earlier
    }

    /// Refuses what must not be saved. The folder is then this model's.
    #[track_caller]
    fn check(&mut self, parts: &[(&str, Part)], progress: &impl Serialize) -> Result<Progress> {
        let progress = Progress::of(progress)?;
        let identity = Identity::of(parts);
        on_behalf_of(Site::here("save"), || self.check_worth_saving(parts, &identity))?;
        self.holder = Some(identity);
        Ok(progress)
    }

    /// The weights that a checkpoint of these parts holds.
    fn saved_weights(&self, parts: &[(&str, Part)]) -> Tensors {
        let mut all = Tensors::new();
        for (name, part) in parts {
            let own = part.saved_weights(parts, self.trainable_only);
            all.extend(own.into_iter().map(|(weight, tensor)| (qualified(name, &weight), tensor)));
        }
        all
    }

    fn check_worth_saving(&self, parts: &[(&str, Part)], identity: &Identity) -> Result<()> {
        let checked = self.holder.iter().try_for_each(|holder| holder.require_same(identity)).and_then(|()| {
            let spoilt = guard::not_finite(&self.saved_weights(parts))?;
            spoilt.difference(&self.masks).next().map_or(Ok(()), |name| Err(error!(NonFinite, "{name} is not finite")))
        });
        match checked {
            // The save will meet the loss too, and is the one to report it.
            Err(cause) if cause.kind() == ErrorKind::DeviceLost => Ok(()),
            Err(cause) => {
                Err(Error::new(cause.kind(), format!("{} is left as it is: {cause}", self.folder.join(FILE).display())))
            }
            Ok(()) => Ok(()),
        }
    }

    /// Waits until the last save is on disk, and returns its error. A failed save leaves the one before it.
    pub fn wait(&mut self) -> Result<()> {
        let panicked = |panic: Box<_>| Err(Error::from_panic(ErrorKind::File, "saving a checkpoint", &*panic));
        self.writer.take().map_or(Ok(()), |writer| writer.join().unwrap_or_else(panicked))
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            tracing::error!(%error, "a checkpoint was not saved");
        }
    }
}

/// The cluster of the first trainer, or else this process alone.
fn cluster_of(parts: &[(&str, Part)]) -> Cluster {
    parts.iter().find_map(|(_, part)| part.trainer()).map(|trainer| trainer.cluster().clone()).unwrap_or_default()
}
