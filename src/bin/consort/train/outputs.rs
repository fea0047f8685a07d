//! Finds out before training, rather than after, that a file could not be written or would replace another.

use std::path::{Path, PathBuf};

use super::Options;
use crate::overwriting::is_same_file;
use crate::{Outcome, dataset};

pub(super) fn check_writable(path: &Path) -> Outcome {
    let refuse = |cause: &str| format!("cannot save to {}: {cause}", path.display());
    if path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(refuse("it is a folder").into());
    }
    if path.exists() && !path.is_file() {
        return Err(refuse("it is not a regular file").into());
    }
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    if !folder.is_dir() {
        return Err(refuse(&format!("there is no folder {}", folder.display())).into());
    }
    tempfile::tempfile_in(folder).map(drop).map_err(|cause| refuse(&cause.to_string()).into())
}

/// Refuses an output that is also another file of the run. Only `--save` may replace `--init`.
pub(crate) fn require_distinct(options: &Options) -> Outcome {
    let mut taken: Vec<(&str, PathBuf)> = Vec::new();
    if let Some(folder) = &options.checkpoint {
        let own = ["checkpoint.safetensors", "checkpoint.partial", "checkpoint.parts"].map(|name| folder.join(name));
        taken.extend([folder.clone()].into_iter().chain(own).map(|path| ("--checkpoint", path)));
    }
    taken.extend(options.log.clone().map(|folder| ("--log", folder)));
    taken.extend(options.data.iter().flat_map(|folder| dataset::files(folder)).map(|path| ("--data", path)));
    for (flag, output) in [("--save", &options.save), ("--trace", &options.trace)] {
        if let Some(output) = output {
            if let Some((other, _)) = taken.iter().find(|(_, path)| is_same_file(path, output)) {
                return Err(format!(
                    "{flag} would overwrite {}, which {other} uses; name another file",
                    output.display()
                )
                .into());
            }
            taken.push((flag, output.clone()));
        }
        taken.extend(options.init.clone().map(|path| ("--init", path)));
    }
    Ok(())
}
