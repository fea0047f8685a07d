//! What a weights file says that it holds, in any format, and whether that can be true.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::element::ElementType;
use super::packing::{Packings, factor_name};
use super::section::Section;
use super::stored::Stored;
use super::{gguf, safetensors};
use crate::error::{ensure, error};
use crate::ops::Spec;
use crate::{Error, Result};

/// The most tensors in one file.
pub(super) const MAX_TENSORS: usize = 1 << 20;

/// What kind of file something is can be told from so many of its first bytes.
pub(super) const TELLING_BYTES: usize = 1024;

pub(super) enum Metadatum {
    Decoded(Value),
    /// Where a GGUF value lies. Decoded, it could take many times the room.
    Encoded(Range<usize>),
}

#[derive(Default)]
pub(super) struct Header {
    pub stored: BTreeMap<String, Stored>,
    pub packings: Packings,
    pub metadata: BTreeMap<String, Metadatum>,
    /// Present in GGUF files only.
    pub split: Option<gguf::Split>,
}

pub(super) fn about(name: &str, cause: &Error) -> Error {
    error!(File, "tensor {name:?}: {}", cause.message())
}

/// The same error, with the file and the tensor that it is about.
pub(super) fn in_tensor(path: &Path, name: &str, cause: &Error) -> Error {
    Error::new(cause.kind(), Error::file(path, about(name, cause).message()).message())
}

/// The containers that Python's tools write.
#[derive(Clone, Copy)]
pub(super) enum Container {
    Zip,
    Npy,
    Pickle,
}

impl Container {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            // Safetensors starts with a length, whose bytes may look like any mark, and then with JSON.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => None,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Some(Self::Zip),
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Some(Self::Npy),
            [0x80, 2..=5, ..] if start.len() > 8 => Some(Self::Pickle),
            _ => None,
        }
    }

    #[cfg(feature = "python-formats")]
    fn header(self, file: &Section, stem: &str) -> Result<Header> {
        super::python::header(self, file, stem)
    }

    #[cfg(not(feature = "python-formats"))]
    fn header(self, _: &Section, _: &str) -> Result<Header> {
        let what = match self {
            Self::Zip => "a zip archive, as `torch.save` and `numpy.savez` write",
            Self::Npy => "a NumPy array",
            Self::Pickle => "a pickle, as older versions of `torch.save` write",
        };
        Err(error!(File, "this is {what}; reading it needs Consort's cargo feature `python-formats`"))
    }
}

/// Whether these are the first bytes of an HTML page, as a proxy sends in place of a file.
pub(super) fn is_web_page(start: &[u8]) -> bool {
    let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
    let has = |tag: &str| start.windows(tag.len()).any(|own| own.eq_ignore_ascii_case(tag.as_bytes()));
    is_text(start) && start.starts_with(b"<") && ["<!doctype html", "<html", "<head>", "<body"].into_iter().any(has)
}

/// Whether these are the first bytes of text, or of an empty file. Every format of weights has zeros near its start.
pub(super) fn is_text(start: &[u8]) -> bool {
    start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

impl Header {
    /// The format is told by the first bytes, since files get renamed. A tensor that has no name gets `stem`.
    pub(super) fn parse(file: &Section, stem: &str) -> Result<Self> {
        let start = &file.bytes(0..TELLING_BYTES)?;
        ensure!(!start.is_empty(), File, "the file is cut off: it is empty");
        ensure!(
            !start.starts_with(b"version https://git-lfs"),
            File,
            "this is a Git LFS pointer, not the weights; run `git lfs pull`"
        );
        ensure!(
            !is_web_page(start),
            File,
            "not a valid safetensors file, but a web page; delete it and fetch it again"
        );
        let header = match Container::of(start) {
            Some(container) => container.header(file, stem)?,
            None if start.starts_with(gguf::MAGIC) => gguf::header(file)?,
            None => safetensors::header(file)?,
        };
        for (name, packing) in &header.packings {
            let [bytes, factor] = [name, &factor_name(name)].map(|name| header.own_spec(name));
            packing.check(bytes, factor).map_err(|cause| about(name, &cause))?;
        }
        Ok(header)
    }

    /// A tensor's dtype and shape, if it is stored in one of Consort's own dtypes.
    fn own_spec(&self, name: &str) -> Option<Spec> {
        let is_own = |stored: &&Stored| matches!(stored.element, ElementType::Own(_));
        self.stored.get(name).filter(is_own).map(|stored| stored.spec)
    }

    pub(super) fn add(&mut self, name: &str, stored: Stored) -> Result<()> {
        ensure!(self.stored.len() < MAX_TENSORS, File, "it has more tensors than the limit of {MAX_TENSORS}");
        ensure!(self.stored.insert(name.into(), stored).is_none(), File, "tensor {name:?}: it is there twice");
        Ok(())
    }

    /// Refuses tensors that do not lie within the file and apart, so that together they are no larger than it.
    pub(super) fn check_extents(&self, file: &Section) -> Result<()> {
        check_apart("tensor", self.stored.iter().map(|(name, stored)| (stored.extent.range.clone(), name)), file)
    }
}

/// Refuses named ranges that overlap, or that pass the end of the file. `what` says what they are.
pub(super) fn check_apart<'a>(
    what: &str,
    ranges: impl Iterator<Item = (Range<usize>, &'a String)>,
    file: &Section,
) -> Result<()> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|(range, _)| (range.start, range.end));
    let len = file.len();
    let mut last = 0;
    for (Range { start, end }, name) in ranges {
        ensure!(end <= len, File, "{what} {name:?}: the file is cut off: it ends at byte {len}, not at {end} or later");
        ensure!(last <= start || start == end, File, "{what} {name:?}: it overlaps the one before");
        last = last.max(end);
    }
    Ok(())
}
