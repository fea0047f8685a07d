//! What every format needs of the file system: endings, links, text, and writes that appear whole or not at all.

use std::fs::{self, File, Metadata};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

const MAX_LINKS: usize = 40;

pub(super) type Attempt<T> = Result<T, Box<dyn std::error::Error>>;

/// Whether a file's name has one of these extensions, in any case.
pub(super) fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

/// Refuses a link to nothing, which would otherwise pass for a file that is absent.
pub(super) fn check_link(path: &Path) -> Result<()> {
    let Ok(target) = fs::read_link(path) else { return Ok(()) };
    if fs::metadata(path).is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
        let advice = "copy a model out of the hub's cache with `cp -rL`";
        return Err(Error::file(path, format!("it is a broken link to {target:?}; {advice}")));
    }
    Ok(())
}

/// Whether these describe the same file, and not one that has taken the other's name.
#[cfg(unix)]
pub(super) fn is_same(a: &Metadata, b: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

/// Whether these describe the same file, and not one that has taken the other's name.
#[cfg(not(unix))]
pub(super) fn is_same(a: &Metadata, b: &Metadata) -> bool {
    a.created().ok() == b.created().ok()
}

/// Text as UTF-8, from UTF-8 or from what a byte order mark announces.
pub(super) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes)
}

/// The file that a rename should replace: not a link to it, and never a device or a pipe.
fn destination(path: &Path) -> Attempt<PathBuf> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let end = std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).last().unwrap_or_default();
    let is_folder = end.to_string_lossy().ends_with(std::path::is_separator);
    if is_folder || fs::symlink_metadata(&end).is_ok_and(|existing| !existing.is_file()) {
        return Err("it is not a regular file".into());
    }
    Ok(std::path::absolute(end)?)
}

fn draft_beside(path: &Path) -> Attempt<tempfile::NamedTempFile> {
    Ok(tempfile::Builder::new().make_in(path.parent().unwrap_or(path), |path| File::create_new(path))?)
}

fn explained<T>(path: &Path, attempt: impl FnOnce() -> Attempt<T>) -> Result<T> {
    attempt().map_err(|cause| Error::file(path, format!("cannot write it: {cause}")))
}

/// Finds out now whether [`replace`] could work later, wherever the process's folder is by then.
pub(crate) fn writable(path: &Path) -> Result<PathBuf> {
    explained(path, || draft_beside(&destination(path)?).and_then(|_| Ok(std::path::absolute(path)?)))
}

/// Has `write` make a draft beside `path`, flushes that to disk and renames it.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&Path) -> Attempt<()>) -> Result<()> {
    explained(path, || {
        let path = &destination(path)?;
        let draft = draft_beside(path)?;
        // A library may write a file that only its owner can read; ours gets the usual permissions.
        let permissions = fs::metadata(path).or_else(|_| draft.as_file().metadata())?.permissions();
        let draft = draft.into_temp_path();
        write(&draft)?;
        File::options().write(true).open(&draft)?.sync_all()?;
        fs::set_permissions(&draft, permissions)?;
        Ok(draft.persist(path).map_err(|failure| failure.error)?)
    })
}
