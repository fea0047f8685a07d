//! Keeps a command from writing over a file that it also reads or writes.

use std::path::{Component, Path, PathBuf};

use crate::Outcome;

const MAX_LINKS: usize = 40;

/// Refuses the output that `flag` names, if it is one of the files that the run already uses.
pub(crate) fn require_other_file(flag: &str, output: &Path, used: impl IntoIterator<Item: AsRef<Path>>) -> Outcome {
    if used.into_iter().any(|path| is_same_file(path.as_ref(), output)) {
        return Err(
            format!("{flag} would overwrite {}, which the run uses; name another file", output.display()).into()
        );
    }
    Ok(())
}

/// Whether two paths lead to one file, which need not exist yet.
pub(crate) fn is_same_file(a: &Path, b: &Path) -> bool {
    resolved(a) == resolved(b)
}

/// Where a file is, or would be made, with every link followed.
fn resolved(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    let end = std::iter::successors(std::path::absolute(path).ok(), follow).take(MAX_LINKS).last().unwrap_or_default();
    let existing = end.ancestors().find_map(|part| Some((part.canonicalize().ok()?, end.strip_prefix(part).ok()?)));
    let Some((mut whole, rest)) = existing else { return end };
    for part in rest.components() {
        if part == Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part);
        }
    }
    whole
}
