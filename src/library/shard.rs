//! One memory-mapped weights file.

use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use super::file::{self, Attempt};
use super::header::{Header, in_tensor};
use super::packing::{Packing, factor_name};
use super::stored::Stored;
use crate::devices::HostBuffer;
use crate::ops::Spec;
use crate::{Error, Result};

/// It keeps no descriptor open, since a model may have more shards than a process may have descriptors.
pub(super) struct Shard {
    pub path: PathBuf,
    pub header: Header,
    map: Mmap,
    /// The file's path without links, which stays right when the process changes its folder.
    target: PathBuf,
    opened: Metadata,
}

impl Shard {
    pub(super) fn open(path: &Path) -> Result<Self> {
        file::check_link(path)?;
        let open = || -> Attempt<Self> {
            if !fs::metadata(path)?.is_file() {
                return Err("it is not a regular file".into());
            }
            let file = File::open(path)?;
            // SAFETY: another program could change the file. Bytes are only copied out or checked as they are read, so
            // that can harm only if it is cut short during a read; `bytes` refuses one that was changed before.
            let map = unsafe { Mmap::map(&file)? };
            let header = Header::parse(&map, &path.file_stem().unwrap_or_default().to_string_lossy())?;
            let target = path.canonicalize().unwrap_or_else(|_| path.into());
            Ok(Self { path: path.into(), header, map, target, opened: file.metadata()? })
        };
        open().map_err(|cause| Error::file(path, cause))
    }

    /// A file that was deleted, or replaced by a rename, lives on unchanged in the map.
    pub(super) fn bytes(&self) -> Result<&[u8]> {
        let now = fs::metadata(&self.target).ok().filter(|now| file::is_same(now, &self.opened));
        let differs =
            |now: Metadata| now.len() != self.map.len() as u64 || now.modified().ok() != self.opened.modified().ok();
        match now.is_some_and(differs) {
            true => Err(Error::file(&self.path, "it has changed since it was opened")),
            false => Ok(&self.map),
        }
    }

    /// Reads what is stored under a name in the header.
    pub(super) fn read(&self, name: &str) -> Result<(Spec, HostBuffer)> {
        let stored = &self.header.stored[name];
        let data = stored.read(self.bytes()?, |range| self.release(range));
        Ok((stored.spec, data.map_err(|cause| in_tensor(&self.path, name, &cause))?))
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        // SAFETY: the pages of a read-only map of a file come back the same if they are read again.
        let _ =
            unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
    }

    #[cfg(not(unix))]
    fn release(&self, _: Range<usize>) {}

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
