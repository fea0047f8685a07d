//! The JSON index of a model's shards.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Component, Path};

use super::file;
use crate::{Error, Result};

const MAX_INDEX: u64 = 256 << 20;

pub(super) fn is_index(path: &Path) -> bool {
    file::has_ending(path, &["json"])
}

/// Whether a name leads to a file within the folder that it is joined to.
pub(super) fn is_inside(name: &str) -> bool {
    let parts = || Path::new(name).components().filter(|part| *part != Component::CurDir);
    parts().next().is_some() && parts().all(|part| matches!(part, Component::Normal(_)))
}

/// The shard that each tensor is in.
pub(super) fn read(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    file::check_link(path)?;
    let len = path.metadata().map_err(|cause| Error::file(path, cause))?.len();
    if len > MAX_INDEX {
        let cause = format!("an index of {len} bytes is larger than the limit of {} MiB", MAX_INDEX >> 20);
        return Err(Error::file(path, cause));
    }
    let bytes = File::open(path).map_err(|cause| Error::file(path, cause))?.take(MAX_INDEX);
    let refuse = |cause| Error::file(path, format!("not an index of shards: {cause}"));
    let Index { weight_map } = serde_json::from_reader(BufReader::new(file::decoded(bytes))).map_err(refuse)?;
    match weight_map.iter().find(|(_, file)| !is_inside(file)) {
        Some((name, file)) => Err(Error::file(path, format!("tensor {name:?}: {file:?} is outside the folder"))),
        None => Ok(weight_map),
    }
}

pub(super) fn missing_shard(index: &Path, shard: &str) -> Error {
    Error::file(index, format!("shard {shard:?}: the model has no such file"))
}
