//! Saving training as it goes, and taking it up again.
//!
//! The folder holds one checkpoint. The next is written in a subfolder, flushed to disk and renamed over it, so
//! whatever befalls the process or the disk, one of the two is there whole.

mod format;
mod guard;
mod progress;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::format::{Captured, Verified};
use self::guard::Identity;
use self::progress::Progress;
use super::DataParallel;
use super::cluster::Failure;
use crate::error::{Site, ensure, error};
use crate::library::safetensors;
use crate::nn::Module;
use crate::tensor::on_behalf_of;
use crate::{Error, ErrorKind, Result};

const FILE: &str = "checkpoint.safetensors";
const DRAFTS: &str = "checkpoint.partial";

/// A folder in which a [`DataParallel`] is saved: its weights, its optimizer and schedule, its generators, and
/// whatever says where you are in your data. Training resumes exactly, on any list of devices.
///
/// Settings stay the program's own. In a cluster every rank makes the same calls and reads the folder; rank 0 writes.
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
            resumed: false,
            holder: None,
            masks: BTreeSet::new(),
            lock: None,
            writer: None,
        }
    }

    /// Leaves out frozen parameters that were never trained. The model that resumes must then have their values already.
    #[must_use]
    pub fn trainable_only(mut self) -> Self {
        self.trainable_only = true;
        self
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
        trainer.require_finished()?;
        self.wait()?;
        let (cluster, path) = (trainer.cluster.clone(), self.folder.join(FILE));
        let named = |cause: Error| Error::file(&path, cause);
        let mut attempt = || -> Result<Option<P>, Failure> {
            if cluster.rank() == 0 && !self.resumed {
                self.claim()
                    .map_err(|cause| Error::file(&self.folder, format!("cannot keep checkpoints there: {cause}")))?;
            }
            let contents =
                fs::exists(&path).map_err(|cause| Error::file(&path, cause))?.then(|| safetensors::read(&path));
            let found = contents.transpose()?.map(Verified::new).transpose().map_err(named)?;
            cluster.compare("the checkpoint", found.as_ref().map_or("none".into(), Verified::identity))?;
            let progress = found.as_ref().map(|found| found.progress().value()).transpose();
            let progress =
                progress.map_err(|cause| Error::file(&path, format!("another program saved it: {cause}")))?;
            found.map(|found| found.restore(trainer)).transpose().map_err(named)?;
            cluster.exchange("the end of resuming", ()).map(|_| progress)
        };
        let progress =
            cluster.settle(attempt()).inspect_err(|_| self.lock = self.lock.take().filter(|_| self.resumed))?;
        self.resumed = true;
        self.holder = progress.is_some().then(|| Identity::of(trainer.model()));
        let mut untrained = format::saved_weights(trainer.survivor(), self.trainable_only);
        let params = trainer.model().parameters();
        params.iter().filter(|(_, param)| !param.is_frozen()).for_each(|(name, _)| _ = untrained.remove(name));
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
    /// replaced by one of another model, or whose weights are not finite.
    #[track_caller]
    pub fn save<M: Module + Clone>(&mut self, trainer: &DataParallel<M>, progress: &impl Serialize) -> Result<()> {
        ensure!(self.resumed, Invalid, "call `resume` before `save`, even if {} is new", self.folder.display());
        trainer.require_finished()?;
        let progress = Progress::of(progress)?;
        let identity = Identity::of(trainer.model());
        on_behalf_of(Site::here("save"), || self.check_worth_saving(trainer, &identity))?;
        self.holder = Some(identity);
        let earlier = self.wait().or_else(|error| {
            let survivable = trainer.elastic && error.kind() == ErrorKind::DeviceLost;
            tracing::warn!(%error, "a checkpoint was not saved");
            if survivable { Ok(()) } else { Err(error) }
        });
        if trainer.cluster.rank() == 0 {
            let (captured, folder) = (Captured::new(trainer, self.trainable_only, progress)?, self.folder.clone());
            let writer = std::thread::Builder::new().name("checkpoint".into()).spawn(move || write(&folder, captured));
            self.writer = Some(writer.map_err(|cause| error!(File, "cannot start a thread to save: {cause}"))?);
        }
        earlier
    }

    fn check_worth_saving<M: Module + Clone>(&self, trainer: &DataParallel<M>, identity: &Identity) -> Result<()> {
        let checked = self.holder.iter().try_for_each(|holder| holder.require_same(identity)).and_then(|()| {
            let spoilt = guard::not_finite(&format::saved_weights(trainer.survivor(), self.trainable_only))?;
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

fn write(folder: &Path, captured: Captured) -> Result<()> {
    let (contents, drafts, path) = (captured.wait()?, folder.join(DRAFTS), folder.join(FILE));
    let failed = |cause: io::Error| Error::file(&path, format!("cannot write it: {cause}"));
    // Whatever is there was left by a run that was killed.
    let _ = fs::remove_dir_all(&drafts);
    fs::create_dir(&drafts).map_err(failed)?;
    let written = safetensors::write(&drafts.join(FILE), &contents)
        .and_then(|()| fs::rename(drafts.join(FILE), &path).map_err(failed));
    let _ = fs::remove_dir_all(&drafts);
    written?;
    // The rename lasts once the folder is on disk.
    if cfg!(unix) { File::open(folder).and_then(|folder| folder.sync_all()).map_err(failed) } else { Ok(()) }
}
