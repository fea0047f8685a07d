//! The files of a folder of checkpoints.
//!
//! A checkpoint is written in a subfolder, flushed to disk and renamed over the last, so whatever befalls the process or
//! the disk, one of the two is there whole. Those that are kept get their names first, as hard links where the file system
//! has them, so they take no more time or space.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::format::Captured;
use crate::library::{FileLibrary, safetensors};
use crate::{Device, Error, Result};

pub(super) const FILE: &str = "checkpoint.safetensors";
const DRAFTS: &str = "checkpoint.partial";
const KEPT: &str = "kept";
pub(super) const BEST: &str = "kept/best.safetensors";
const SCORE_KEY: &str = "consort.checkpoint.score";

/// Whether a checkpoint is to outlast the next.
pub(super) struct Keeping {
    /// How many of the latest are kept by their numbers.
    pub last: usize,
    /// Its number, if it has steps to count. Otherwise it gets the next.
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
    let is_best = keeping.score.is_some_and(|score| best_score(folder).is_none_or(|best| score < best));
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

/// The score of the best checkpoint, if there is one that can be read.
pub(super) fn best_score(folder: &Path) -> Option<f64> {
    let best = FileLibrary::open(folder.join(BEST), Device::default()).ok()?;
    best.metadata::<String>(SCORE_KEY).ok()??.parse().ok()
}

/// Those of the kept checkpoints, in order.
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

/// Gives a draft a second name, under which it appears whole or not at all.
fn duplicate(draft: &Path, path: &Path) -> io::Result<()> {
    let twin = draft.with_extension("twin");
    if fs::hard_link(draft, &twin).is_err() {
        fs::copy(draft, &twin)?;
        File::options().write(true).open(&twin)?.sync_all()?;
    }
    fs::rename(twin, path)
}

/// A rename lasts once its folder is on disk.
fn sync(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}
