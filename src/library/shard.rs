//! One open weights file.

use std::fs::{self, File, Metadata};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::file::{self, Attempt};
use super::gguf;
use super::header::{Header, Metadatum, in_tensor};
use super::packing::{Packing, factor_name};
use super::section::Section;
use super::stored::Stored;
use crate::devices::HostBuffer;
use crate::ops::Spec;
use crate::{Error, Result};

pub(super) struct Shard {
    pub path: PathBuf,
    pub header: Header,
    /// Absent if descriptors are scarce. The file is then opened again for each read.
    file: Option<File>,
    /// The file's path without links, which stays right when the process changes its folder.
    target: PathBuf,
    opened: Metadata,
}

/// Whether the process can spare a descriptor, as a model may have more shards than a process may have descriptors.
///
/// A new descriptor has the lowest free number, so a high one shows that half of those allowed are in use.
#[cfg(unix)]
fn may_keep(file: &File) -> bool {
    use std::os::fd::AsRawFd;

    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.is_none_or(|limit| (file.as_raw_fd() as u64) < limit / 2)
}

#[cfg(not(unix))]
fn may_keep(_: &File) -> bool {
    true
}

/// The kind is checked first, because opening a pipe would wait for a writer.
fn open_regular(path: &Path) -> Attempt<File> {
    if !fs::metadata(path)?.is_file() {
        return Err("it is not a regular file".into());
    }
    Ok(File::open(path)?)
}

impl Shard {
    pub(super) fn open(path: &Path) -> Result<Self> {
        file::check_link(path)?;
        let open = || -> Attempt<Self> {
            let file = open_regular(path)?;
            let opened = file.metadata()?;
            let stem = path.file_stem().unwrap_or_default().to_string_lossy();
            let header = Header::parse(&Section::whole(&file, opened.len()), &stem)?;
            let target = path.canonicalize().unwrap_or_else(|_| path.into());
            Ok(Self { path: path.into(), header, file: Some(file).filter(may_keep), target, opened })
        };
        open().map_err(|cause| Error::file(path, cause))
    }

    /// Gives what `read` makes of the file, unless the file has changed since it was opened, or does so meanwhile.
    fn with_file<T>(&self, read: impl FnOnce(&Section) -> Result<T>) -> Result<T> {
        let lost = |cause| Error::file(&self.path, format!("it cannot be opened again: {cause}"));
        let file = match &self.file {
            Some(file) => file,
            None => &open_regular(&self.target).map_err(lost)?,
        };
        let outcome = read(&Section::whole(file, self.opened.len()));
        let now = file.metadata().map_err(|cause| Error::file(&self.path, cause))?;
        let version = |of: &Metadata| (of.len(), of.modified().ok());
        if !file::is_same(&now, &self.opened) || version(&now) != version(&self.opened) {
            return Err(Error::file(&self.path, "it has changed since it was opened"));
        }
        outcome
    }

    /// Reads what is stored under a name in the header.
    pub(super) fn read(&self, name: &str) -> Result<(Spec, HostBuffer)> {
        let stored = &self.header.stored[name];
        let data = self.with_file(|file| stored.read(file).map_err(|cause| in_tensor(&self.path, name, &cause)))?;
        Ok((stored.spec, data))
    }

    /// Reads a value of the header's metadata.
    pub(super) fn value(&self, metadatum: &Metadatum) -> Result<Value> {
        match metadatum {
            Metadatum::Decoded(value) => Ok(value.clone()),
            Metadatum::Encoded(range) => self.with_file(|file| gguf::value(&file.part(range.clone()))),
        }
    }

    /// What is stored under a tensor's name, and its factor.
    pub(super) fn parts(&self, name: &str) -> (Option<&Packing>, &Stored, Option<&Stored>) {
        let Header { stored, packings, .. } = &self.header;
        let factor = packings.get(name).filter(|packing| packing.scheme.has_factor());
        (packings.get(name), &stored[name], factor.and_then(|_| stored.get(&factor_name(name))))
    }

    /// Reads a tensor and its factor.
    pub(super) fn fetch(&self, name: &str) -> Result<[Option<(Spec, HostBuffer)>; 2]> {
        let (_, _, factor) = self.parts(name);
        Ok([Some(self.read(name)?), factor.map(|_| self.read(&factor_name(name))).transpose()?])
    }

    /// The names of its tensors, without those of their factors.
    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        let owner = |name: &str| self.header.packings.get(name.strip_suffix(":scale")?);
        self.header.stored.keys().filter(move |name| owner(name).is_none_or(|owner| !owner.scheme.has_factor()))
    }
}
