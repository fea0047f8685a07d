//! One model's folder in the cache, laid out and locked as Python's client does it, so that the two can share it.
//!
//! | Path | Holds |
//! | --- | --- |
//! | `refs/REVISION` | The commit that a branch or a tag was at |
//! | `blobs/HASH`, `blobs/HASH.incomplete` | A file's bytes, and those of one that is on its way |
//! | `snapshots/COMMIT/FILE` | A link to the blob, or the file itself |
//! | `.no_exist/COMMIT/FILE` | Nothing: the commit has no such file |

use std::fs::{self, File};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::symlink;
#[cfg(windows)]
use std::os::windows::fs::symlink_file as symlink;
use std::path::{Component, Path, PathBuf};

use ring::digest;
use url::Url;

use super::download::{Description, Download, hex, in_cache, is_hex};
use super::http::{Failure, Outcome};
use super::settings;
use crate::library::{Uuid, file};

#[derive(Clone, Debug)]
pub(super) struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

pub(super) fn as_commit(text: &str) -> Option<String> {
    is_hex(text, 40).then(|| text.to_ascii_lowercase())
}

fn make_parent(path: &Path) -> Outcome<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(in_cache(path))
}

impl Cache {
    pub(super) fn of(model: &str) -> Outcome<Self> {
        let cache = settings::cache().map_err(Failure::lasting)?;
        let folder = format!("models--{}", model.replace('/', "--"));
        Ok(Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) })
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub(super) fn read_ref(&self, revision: &str) -> Option<String> {
        as_commit(&settings::short_text(&self.root.join("refs").join(revision)).ok()?)
    }

    pub(super) fn write_ref(&self, revision: &str, commit: &str) -> Outcome<()> {
        let path = self.root.join("refs").join(revision);
        make_parent(&path)?;
        file::replace(&path, |draft| Ok(fs::write(draft, commit)?)).map_err(Failure::lasting)
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(name)
    }

    pub(super) fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).is_file()
    }

    /// The note only spares a request, so a cache that cannot be written does without.
    pub(super) fn note_absent(&self, commit: &str, name: &str) {
        let path = self.absence(commit, name);
        let _ = make_parent(&path).map(|()| File::create(&path));
    }

    /// Puts a file in a snapshot, and downloads it unless its blob is there.
    pub(super) fn add(&self, commit: &str, name: &str, url: &Url, description: &Description) -> Outcome<()> {
        let path = self.snapshot(commit).join(name);
        let by_place = || hex(digest::digest(&digest::SHA256, format!("{commit}/{name}").as_bytes()));
        let key = description.hash.clone().unwrap_or_else(by_place);
        let blob = self.root.join("blobs").join(&key);
        make_parent(&path)?;
        make_parent(&blob)?;
        let lock = self.lock(&key);
        if path.exists() {
            return Ok(());
        }
        if path.is_symlink() {
            // Its blob has been deleted.
            let _ = fs::remove_file(&path);
        }
        if !fs::metadata(&blob).is_ok_and(|blob| description.size.is_none_or(|size| size == blob.len())) {
            // Without a lock, another process could be writing to the usual name.
            let ending = if lock.is_some() { "incomplete".into() } else { format!("{}.incomplete", Uuid::new_v4()) };
            let partial = blob.with_extension(ending);
            let downloaded = Download { url, name, description, partial: &partial }.run();
            if downloaded.is_err() && lock.is_none() {
                let _ = fs::remove_file(&partial);
            }
            downloaded?;
            // Only a hash may name a blob, since other files and commits will share it.
            if description.hash.is_none() {
                return fs::rename(&partial, &path).map_err(in_cache(&path));
            }
            fs::rename(&partial, &blob).map_err(in_cache(&blob))?;
            return link(&key, name, &path).or_else(|_| fs::rename(&blob, &path)).map_err(in_cache(&path));
        }
        // Other snapshots may link to the blob, so where links cannot be made it is copied.
        link(&key, name, &path)
            .or_else(|_| file::replace(&path, |draft| Ok(fs::copy(&blob, draft).map(drop)?)).map_err(Failure::lasting))
    }

    /// Waits until nobody else is fetching a blob. Gives nothing where the file system has no locks.
    fn lock(&self, key: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let file =
            File::options().create(true).append(true).read(true).open(self.locks.join(format!("{key}.lock"))).ok()?;
        if matches!(file.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            tracing::warn!(target: "consort::fallback", "waiting for another download of the same file");
        }
        file.lock().ok().map(|()| file)
    }
}

/// Links a file of a snapshot to its blob. The link is relative, so the cache can move.
fn link(key: &str, name: &str, path: &Path) -> io::Result<()> {
    if settings::avoids_links() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let depth = Path::new(name).components().filter(|part| matches!(part, Component::Normal(_))).count();
    let target: PathBuf = std::iter::repeat_n("..", depth + 1).chain(["blobs", key]).collect();
    symlink(target, path)
}
