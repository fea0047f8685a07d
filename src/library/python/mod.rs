//! The files that Python's tools write: those of `torch.save`, `.npy` and `.npz`.
//!
//! In these a few bytes can stand for many, through compression, ties and strides of zero. So beyond checking that
//! each tensor lies within the file, opening one bounds what reading all of them can cost.

mod archive;
mod globals;
mod npy;
mod numpy;
mod pickle;
mod state;
mod torch;

use super::header::{Container, Header};
use super::section::Section;
use crate::Result;
use crate::error::ensure;

/// A file's tensors may together take this many bytes, and [`MAX_GROWTH`] times the size of the file.
const ALLOWANCE: usize = 1 << 30;
const MAX_GROWTH: usize = 100;

pub(super) fn header(container: Container, file: &Section, stem: &str) -> Result<Header> {
    let header = match container {
        Container::Npy => npy::single(file, stem)?,
        Container::Pickle => torch::legacy(file, stem)?,
        Container::Zip => {
            let members = archive::members(file)?;
            match torch::root(&members) {
                Some(root) => torch::zipped(file, &members, root, stem)?,
                None => npy::archive(file, &members)?,
            }
        }
    };
    // Reading a view of a compressed storage inflates all of that storage.
    let costs = header.stored.values().map(|stored| stored.bytes.max(stored.extent.inflated.unwrap_or(0)));
    let total = costs.fold(0, usize::saturating_add);
    ensure!(
        total <= file.len().saturating_mul(MAX_GROWTH).saturating_add(ALLOWANCE),
        File,
        "its {} bytes unpack to {total}, more than the limit of 1 GiB plus {MAX_GROWTH} times the file's size",
        file.len()
    );
    Ok(header)
}
