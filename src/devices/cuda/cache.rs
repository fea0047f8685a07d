//! Compiled kernels on disk, one to a file: the code, and then its checksum.
//!
//! The cache only saves time, so a file that is missing, damaged or cannot be written is no error.

use std::hash::Hash;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

/// A kernel's file, if the machine has a place for one.
pub(super) struct Entry(Option<PathBuf>);

impl Entry {
    /// `key` is all that the code depends on.
    pub(super) fn new(name: &str, key: &impl Hash) -> Self {
        let chosen = std::env::var_os("CONSORT_KERNEL_CACHE").filter(|folder| !folder.is_empty());
        let folder = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("consort").join("cuda")));
        let mut hasher = Xxh3Default::new();
        key.hash(&mut hasher);
        Self(folder.map(|folder| folder.join(format!("{name}-{:032x}", hasher.digest128()))))
    }

    /// The driver takes code with no length, and would read past the end of some that has been cut short.
    pub(super) fn read(&self) -> Option<Vec<u8>> {
        let contents = std::fs::read(self.0.as_ref()?).ok()?;
        let (code, sum) = contents.split_last_chunk()?;
        (*sum == checksum(code)).then(|| code.to_vec())
    }

    pub(super) fn write(&self, code: &[u8]) {
        if let Some(path) = &self.0
            && let Err(cause) = replace(path, &[code, &checksum(code)].concat())
        {
            tracing::debug!(path = %path.display(), %cause, "a kernel could not be cached");
        }
    }
}

fn checksum(code: &[u8]) -> [u8; 16] {
    xxh3_128(code).to_le_bytes()
}

/// In one step, since other actors and processes may be reading or writing the same file.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.parent().expect("the path was joined to a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(contents)?;
    file.persist(path)?;
    Ok(())
}
