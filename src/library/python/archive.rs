//! The members of a zip archive, as places in the file, so that a tensor can be read without the others.

use std::collections::BTreeMap;
use std::io::BufReader;

use zip::{CompressionMethod, ZipArchive};

use crate::Result;
use crate::error::{ensure, error};
use crate::library::header::{MAX_TENSORS, check_apart};
use crate::library::section::Section;
use crate::library::stored::Extent;

/// Deflate cannot turn one byte into more than this many.
const MAX_INFLATION: usize = 1032;

pub(super) type Members = BTreeMap<String, Extent>;

/// Every member but the folders. They lie within the file, and apart.
pub(super) fn members(file: &Section) -> Result<Members> {
    let damaged = |cause| {
        error!(
            File,
            "it starts as a zip archive, as `torch.save` and `numpy.savez` write, but is cut off or damaged: {cause}"
        )
    };
    let mut archive = ZipArchive::new(BufReader::new(file.clone())).map_err(damaged)?;
    ensure!(archive.len() <= MAX_TENSORS, File, "its archive has more members than the limit of {MAX_TENSORS}");
    ensure!(!archive.has_duplicate_names(), File, "its archive has two members of one name");
    let size = |number: u64| usize::try_from(number).unwrap_or(usize::MAX);
    let mut members = Members::new();
    for number in 0..archive.len() {
        let member = archive.by_index_raw(number).map_err(damaged)?;
        if member.is_dir() {
            continue;
        }
        let name = String::from_utf8_lossy(member.name_raw()).into_owned();
        ensure!(!member.encrypted(), File, "member {name:?}: it is encrypted");
        let method = member.compression();
        let is_deflated = method == CompressionMethod::DEFLATE;
        let is_known = is_deflated || method == CompressionMethod::STORE;
        ensure!(is_known, File, "member {name:?}: its compression is {method}; only deflate is read");
        let packed = size(member.compressed_size());
        let len = size(member.size());
        let is_possible = if is_deflated { len <= packed.saturating_mul(MAX_INFLATION) } else { len == packed };
        ensure!(is_possible, File, "member {name:?}: its {packed} bytes cannot hold the {len} that it claims");
        let place = Extent::plain(member.data_start().map_or(usize::MAX, size), packed);
        let extent = Extent { inflated: is_deflated.then_some(len), crc: Some(member.crc32()), ..place };
        ensure!(members.insert(name, extent).is_none(), File, "its archive has two members of one name");
    }
    check_apart("member", members.iter().map(|(name, extent)| (extent.range.clone(), name)), file)?;
    Ok(members)
}
