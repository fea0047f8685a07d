//! Finding a model's files.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::choice::{self, USUAL};
use super::hub_name::HubName;
use super::parts::PartName;
use super::{FileLibrary, file, index};
use crate::error::ensure;
use crate::warning::warn;
use crate::{Device, Error, Result};

/// The files of a model: in a folder, or on the Hugging Face hub, from where each is fetched when it is first needed.
#[derive(Clone, Debug)]
pub struct ModelFiles {
    folder: PathBuf,
    /// The weights, if they were named.
    named: Option<PathBuf>,
    #[cfg(feature = "hub")]
    repository: Option<super::hub::Repository>,
}

/// What looking for a file came to.
pub(super) enum Lookup {
    Found(PathBuf),
    Absent,
    /// The file is not in the cache, and the hub could not be asked, for this reason.
    #[cfg_attr(not(feature = "hub"), expect(dead_code))]
    Unknown(String),
}

impl ModelFiles {
    pub(super) fn folder(folder: &Path) -> Self {
        Self {
            folder: folder.into(),
            named: None,
            #[cfg(feature = "hub")]
            repository: None,
        }
    }

    /// `source` is a folder or a weights file. If there is none, it is a model on the hub, `owner/name`, or one of its
    /// files, `owner/name/model.gguf`. `owner/name@revision` asks for a branch, a tag or a commit.
    ///
    /// The hub needs the cargo feature `hub`, which `cli` includes. It heeds the environment variables of Python's
    /// client, such as `HF_HOME`, `HF_TOKEN` and `HF_HUB_OFFLINE`, and shares that client's cache. A model that is in
    /// the cache stays at that revision.
    pub fn find(source: impl AsRef<Path>) -> Result<Self> {
        let path = source.as_ref();
        file::check_link(path)?;
        match fs::metadata(path) {
            Ok(found) if found.is_dir() => Ok(Self::folder(path)),
            Ok(_) => Ok(Self { named: Some(path.into()), ..Self::folder(&path.with_file_name("")) }),
            Err(cause) => {
                Self::on_hub(&path.to_str().and_then(HubName::parse).ok_or_else(|| Error::file(path, cause))?)
            }
        }
    }

    #[cfg(feature = "hub")]
    fn on_hub(name: &HubName) -> Result<Self> {
        let repository = super::hub::Repository::open(name)?;
        let found = Self { folder: repository.snapshot(), named: None, repository: Some(repository) };
        Ok(Self { named: name.file.map(|file| found.file(file)).transpose()?, ..found })
    }

    #[cfg(not(feature = "hub"))]
    fn on_hub(name: &HubName) -> Result<Self> {
        Err(crate::error::error!(File, "{name} is no file or folder, and the hub needs Consort's cargo feature `hub`"))
    }

    /// The folder that the files are in, or are fetched to.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// The file that the source named, unless it named a folder or a whole model on the hub.
    pub fn named_file(&self) -> Option<&Path> {
        self.named.as_deref()
    }

    /// As [`look_up`](Self::look_up), but takes the cache's word that a file is absent. A file that is needed is asked
    /// for again, since that word may come from a proxy's mistake.
    fn look_up_optional(&self, name: &str) -> Result<Lookup> {
        #[cfg(feature = "hub")]
        if index::is_inside(name)
            && !self.folder.join(name).exists()
            && self.repository.as_ref().is_some_and(|repository| repository.lacks(name))
        {
            return Ok(Lookup::Absent);
        }
        self.look_up(name)
    }

    fn look_up(&self, name: &str) -> Result<Lookup> {
        ensure!(index::is_inside(name), Invalid, "{name:?} is not the name of a file within a model");
        let path = self.folder.join(name);
        if path.exists() {
            return Ok(Lookup::Found(path));
        }
        #[cfg(feature = "hub")]
        if let Some(repository) = &self.repository {
            let lookup = repository.fetch(name)?;
            if matches!(lookup, Lookup::Found(_)) {
                return Ok(lookup);
            }
            return file::check_link(&path).map(|()| lookup);
        }
        file::check_link(&path).map(|()| Lookup::Absent)
    }

    /// The path of a file, such as `config.json`, if the model has it. While the hub is out of reach, a cached model
    /// has only the files that are in the cache, and there is a warning for each other one.
    pub fn optional_file(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.look_up_optional(name)? {
            Lookup::Found(path) => return Ok(Some(path)),
            Lookup::Absent => {}
            Lookup::Unknown(reason) => warn(&format!("going on without {name:?}: {reason}")),
        }
        Ok(None)
    }

    /// The path of a file that the model must have.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.required(name, || Error::file(&self.folder.join(name), "the model has no such file"))
    }

    fn required(&self, name: &str, absent: impl FnOnce() -> Error) -> Result<PathBuf> {
        match self.look_up(name)? {
            Lookup::Found(path) => Ok(path),
            Lookup::Absent => Err(absent()),
            Lookup::Unknown(reason) => Err(Error::file(&self.folder, format!("{name:?}: {reason}"))),
        }
    }

    /// The file that was named; or else `model.safetensors`, `pytorch_model.bin`, the shards of either, or the model's
    /// only weights file.
    pub fn weights(&self, device: Device) -> Result<FileLibrary> {
        let path = self.named.clone().map_or_else(|| self.choose_weights(), Ok)?;
        if path.is_dir() {
            return Err(Error::file(&path, "it is a folder, not weights"));
        }
        let whole_model = self.named.is_none();
        let name = path.strip_prefix(&self.folder).unwrap_or(&path);
        // The hub's names have slashes on every platform.
        let beside = |file: &str| name.with_file_name(file).to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
        if index::is_index(&path) {
            for shard in index::read(&path)?.values().collect::<BTreeSet<_>>() {
                self.required(&beside(shard), || index::missing_shard(&path, shard))?;
            }
        } else if let Some(parts) = PartName::of(&path).filter(|_| whole_model || file::has_ending(&path, &["gguf"])) {
            // Opening them names the first part that is not there.
            for part in parts.all() {
                if !matches!(self.look_up(&beside(&part))?, Lookup::Found(_)) {
                    break;
                }
            }
        }
        FileLibrary::open_file(&path, whole_model, device)
    }

    /// Whether the model is known to have no file for [`weights`](Self::weights). It downloads nothing, and asks the hub
    /// only for the names that transformers uses.
    pub fn lacks_weights(&self) -> bool {
        let is_empty = self.named.is_none() && choice::candidates(&self.local_names()).is_empty();
        #[cfg(feature = "hub")]
        if let Some(repository) = &self.repository {
            return is_empty && USUAL.iter().all(|name| repository.denies(name));
        }
        is_empty
    }

    fn local_names(&self) -> BTreeSet<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let files = entries.filter(|entry| !entry.path().is_dir());
        files.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    fn choose_weights(&self) -> Result<PathBuf> {
        let names = self.local_names();
        #[cfg(feature = "hub")]
        if let Some(repository) = &self.repository {
            return self.choose_on_hub(repository, &names).map(|chosen| self.index_of(chosen, &names));
        }
        self.choose_among(&names).map(|chosen| self.index_of(chosen, &names))
    }

    /// The index that lists a file as a shard, or else the file. A shard whose fellows are missing can be the only
    /// weights file, and must not pass for the model.
    fn index_of(&self, chosen: PathBuf, names: &BTreeSet<String>) -> PathBuf {
        if chosen.ends_with(USUAL[0]) || index::is_index(&chosen) {
            return chosen;
        }
        let indexes = names.iter().filter(|name| name.to_lowercase().ends_with("index.json"));
        let lists_it = |path: &PathBuf| {
            index::read(path).is_ok_and(|homes| homes.values().any(|shard| self.folder.join(shard) == chosen))
        };
        indexes.map(|name| self.folder.join(name)).find(lists_it).unwrap_or(chosen)
    }

    #[cfg(feature = "hub")]
    fn choose_on_hub(&self, repository: &super::hub::Repository, cached: &BTreeSet<String>) -> Result<PathBuf> {
        if let Some(name) = USUAL.iter().find(|name| cached.contains(**name)) {
            return self.file(name);
        }
        let only_cached = match choice::candidates(cached)[..] {
            [only] if choice::is_native(only) => Some(only),
            _ => None,
        };
        for name in USUAL {
            let lookup = if only_cached.is_some() { self.look_up_optional(name)? } else { self.look_up(name)? };
            match lookup {
                Lookup::Found(path) => return Ok(path),
                Lookup::Absent => {}
                Lookup::Unknown(reason) if choice::candidates(cached).is_empty() => {
                    return Err(Error::file(&self.folder, format!("{name:?}: {reason}")));
                }
                Lookup::Unknown(_) => break,
            }
        }
        match only_cached {
            Some(only) => self.file(only),
            None => self.choose_among(repository.file_names().as_ref().unwrap_or(cached)),
        }
    }

    fn choose_among(&self, names: &BTreeSet<String>) -> Result<PathBuf> {
        let refusal = match &choice::candidates(names)[..] {
            [only] => return self.file(only),
            [] => format!("the model has no {}, no index of shards and no other weights file", USUAL[0]),
            several => {
                several.iter().try_for_each(|name| file::check_link(&self.folder.join(name)))?;
                format!("it has several weights files; name one of {several:?}")
            }
        };
        Err(Error::file(&self.folder, refusal))
    }
}
