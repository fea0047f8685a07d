//! The files of a folder of checkpoints.
//!
//! A checkpoint is written in a subfolder, flushed to disk and renamed over the last, so whatever befalls the process or
//! the disk, one of the two is there whole. Those that are kept are copied from it first. They are not hard links, which a
//! user who copied an earlier checkpoint over the latest would overwrite too.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::format::Captured;
use crate::library::checkpoint::{FILE, Manifest, PARTS, PARTS_KEY, part_path, write_part};
use crate::library::{FileLibrary, safetensors};
use crate::train::Cluster;
use crate::train::cluster::Failure;
use crate::warning::warn_once;
use crate::{Device, Error, Result};

const DRAFTS: &str = "checkpoint.partial";
/// How the name of a folder of parts starts. The step and some random letters follow.
const PART_PREFIX: &str = "step-";
const KEPT: &str = "kept";
pub(super) const BEST: &str = "kept/best.safetensors";
const SCORE_KEY: &str = "consort.checkpoint.score";

/// What decides whether a checkpoint is copied to the kept ones, and under which names.
pub(super) struct Keeping {
    /// How many of the latest are kept by their numbers.
    pub last: usize,
    /// The number in its name. Without steps to count, it gets the next one.
    pub steps: Option<u64>,
    pub score: Option<f64>,
}

/// Has every rank write its part, and then rank 0 the checkpoint that names them. Until then the last one stands.
pub(super) fn write_in_parts(
    folder: &Path,
    captured: Captured,
    keeping: &Keeping,
    cluster: &Cluster,
) -> Result<(), Failure> {
    let failed = |cause: io::Error| Error::file(&folder.join(PARTS), format!("cannot write there: {cause}"));
    let make = || {
        // A save that failed or was killed may have left parts, which would take the room of these.
        remove_unused_parts(folder);
        fs::create_dir_all(folder.join(PARTS))?;
        let prefix = format!("{PART_PREFIX}{}-", keeping.steps.unwrap_or(0));
        let made = tempfile::Builder::new().prefix(&prefix).make_in(folder.join(PARTS), |path| fs::create_dir(path))?;
        let (_, path) = made.keep().map_err(|refusal| refusal.error)?;
        Ok(path.file_name().unwrap_or_default().to_string_lossy().into_owned())
    };
    let name = (cluster.rank() == 0).then(make).transpose().map_err(failed)?;
    let name = cluster.exchange("the folder of the parts", name)?.swap_remove(0).unwrap_or_default();
    let own = folder.join(PARTS).join(&name);
    // A network file system may not show another machine's new folder at once.
    fs::create_dir_all(&own).map_err(failed)?;
    let checksum = write_part(&own, cluster.rank(), &captured.pieces)?;
    let manifest = Manifest { folder: name, checksums: cluster.exchange("the parts' checksums", checksum)? };
    if cluster.rank() == 0 {
        let absent = (0..cluster.size()).find(|&rank| !part_path(&own, rank).exists());
        if let Some(rank) = absent {
            return Err(
                Error::file(folder, format!("rank {rank} has written its part elsewhere; all must share it")).into()
            );
        }
        sync(&own).and_then(|()| sync(&folder.join(PARTS))).map_err(failed)?;
        write(folder, captured, keeping, Some(&manifest))?;
    }
    cluster.exchange("the end of a save", ()).map(drop)
}

pub(super) fn write(folder: &Path, captured: Captured, keeping: &Keeping, parts: Option<&Manifest>) -> Result<()> {
    let mut contents = captured.wait(parts)?;
    contents.metadata.extend(keeping.score.map(|score| (SCORE_KEY.into(), score.to_string())));
    let drafts = folder.join(DRAFTS);
    let failed = |cause: io::Error| Error::file(&folder.join(FILE), format!("cannot write it: {cause}"));
    // Whatever is there was left by a run that was killed.
    let _ = fs::remove_dir_all(&drafts);
    fs::create_dir(&drafts).map_err(failed)?;
    let draft = drafts.join(FILE);
    let written = safetensors::write(&draft, &contents).and_then(|()| {
        // The checkpoint takes its place even if it cannot be kept.
        let kept = keep(folder, &draft, keeping);
        fs::rename(&draft, folder.join(FILE)).and_then(|()| sync(folder)).map_err(failed)?;
        kept.map_err(|cause| Error::file(&folder.join(KEPT), format!("cannot keep a checkpoint there: {cause}")))
    });
    let _ = fs::remove_dir_all(&drafts);
    remove_unused_parts(folder);
    written
}

/// Removes the parts that no checkpoint in the folder names. If that cannot be known, all stay.
fn remove_unused_parts(folder: &Path) {
    let Ok(all) = folder.join(PARTS).read_dir() else { return };
    let used = match used_parts(folder) {
        Ok(used) => used,
        Err(cause) => {
            let parts = folder.join(PARTS).display().to_string();
            return warn_once(parts.clone(), || {
                format!("old checkpoints' parts are not removed from {parts}: {cause}")
            });
        }
    };
    let is_unused = |name: &str| name.starts_with(PART_PREFIX) && !used.contains(name);
    for entry in all.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_unused)) {
        let _ = fs::remove_dir_all(entry.path());
    }
    // This succeeds only if it is empty.
    let _ = fs::remove_dir(folder.join(PARTS));
}

/// The folders of parts that the checkpoints here and in `kept` name. Users' copies under other names count too.
fn used_parts(folder: &Path) -> Result<HashSet<String>> {
    let mut used = HashSet::new();
    for place in [folder.into(), folder.join(KEPT)] {
        let paths =
            place.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
        let paths = match paths {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            paths => paths.map_err(|cause| Error::file(&place, cause))?,
        };
        for path in paths
            .into_iter()
            .filter(|path| path.file_name().is_some_and(|name| name.to_string_lossy().contains(".safetensors")))
        {
            let is_ours = place != folder || path.ends_with(FILE);
            match FileLibrary::open(&path, Device::Cpu(0)).and_then(|file| file.metadata::<Manifest>(PARTS_KEY)) {
                Ok(manifest) => used.extend(manifest.map(|manifest| manifest.folder)),
                Err(cause) if is_ours => return Err(cause),
                Err(_) => {}
            }
        }
    }
    Ok(used)
}

fn keep(folder: &Path, draft: &Path, keeping: &Keeping) -> io::Result<()> {
    let kept = folder.join(KEPT);
    let is_best = match keeping.score {
        Some(score) => best_score(folder).map_err(io::Error::other)?.is_none_or(|best| score < best),
        None => false,
    };
    if !is_best && keeping.last == 0 {
        return Ok(());
    }
    fs::create_dir_all(&kept)?;
    if is_best {
        duplicate(draft, &folder.join(BEST))?;
    }
    if keeping.last > 0 {
        let path = |number: u64| kept.join(format!("step-{number}.safetensors"));
        let mut numbers = numbers(&kept)?;
        let own = keeping.steps.unwrap_or_else(|| numbers.last().map_or(1, |last| last.saturating_add(1)));
        duplicate(draft, &path(own))?;
        // Higher numbers are from before the run was set back by hand, and stay until it passes them.
        numbers.retain(|&number| number < own);
        numbers.iter().rev().skip(keeping.last - 1).try_for_each(|&number| fs::remove_file(path(number)))?;
    }
    sync(&kept)
}

/// The score of the best checkpoint, if there is one.
pub(super) fn best_score(folder: &Path) -> Result<Option<f64>> {
    let path = folder.join(BEST);
    if !fs::exists(&path).map_err(|cause| Error::file(&path, cause))? {
        return Ok(None);
    }
    let score = FileLibrary::open(&path, Device::default())?.metadata::<String>(SCORE_KEY)?;
    score.and_then(|score| score.parse().ok()).map(Some).ok_or_else(|| Error::file(&path, "it has no score"))
}

/// The numbers of the kept checkpoints, in order.
fn numbers(kept: &Path) -> io::Result<Vec<u64>> {
    let number = |name: &str| {
        let digits = name.strip_prefix("step-")?.strip_suffix(".safetensors")?;
        digits.parse::<u64>().ok().filter(|number| number.to_string() == digits)
    };
    let mut numbers = Vec::new();
    for entry in kept.read_dir()? {
        numbers.extend(entry?.file_name().to_str().and_then(number));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Copies a draft to a path, where it appears whole or not at all.
fn duplicate(draft: &Path, path: &Path) -> io::Result<()> {
    let copy = draft.with_extension("copy");
    fs::copy(draft, &copy)?;
    File::options().write(true).open(&copy)?.sync_all()?;
    fs::rename(copy, path)
}

/// A rename lasts once its folder is on disk.
fn sync(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}
