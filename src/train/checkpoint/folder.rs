//! The files of a folder of checkpoints.
//!
//! A checkpoint is written in a subfolder, flushed to disk and renamed over the last, so whatever befalls the process or
//! the disk, one of the two is there whole. Those that are kept are copied from it first. They are not hard links, which a
//! user who copied an earlier checkpoint over the latest would overwrite too.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::format::Captured;
use crate::library::checkpoint::FILE;
use crate::library::{FileLibrary, safetensors};
use crate::{Device, Error, Result};

const DRAFTS: &str = "checkpoint.partial";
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

pub(super) fn write(folder: &Path, captured: Captured, keeping: &Keeping) -> Result<()> {
    let mut contents = captured.wait()?;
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
    written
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
