//! The parts of a checkpoint: a safetensors file from each rank, with its pieces of the partitioned tensors.
//!
//! A piece is a range of a tensor's elements, and says which, so the tensors can be cut anew for any devices. The checkpoint's
//! own file has the checksum of each part's list of pieces, and that list has the checksum of each piece.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::devices::{Block, HostBuffer};
use crate::error::{Site, ensure, error};
use crate::library::header::Metadatum;
use crate::library::safetensors::{self, Snapshot};
use crate::library::shard::Shard;
use crate::ops::{Dims, Spec};
use crate::tensor::RangeReader;
use crate::{Device, Error, Result, Tensor};

/// The folder, beside the checkpoint, that has a folder of parts for each checkpoint that is kept.
pub(crate) const PARTS: &str = "checkpoint.parts";
const PIECES_KEY: &str = "consort.checkpoint.pieces";

/// What a checkpoint says of its parts.
#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    /// Within [`PARTS`].
    pub folder: String,
    /// Of each rank's list of pieces.
    pub checksums: Vec<String>,
}

/// Some elements of a tensor, which are to be saved.
pub(crate) struct Piece {
    pub name: String,
    /// The whole tensor's.
    pub shape: Dims,
    pub start: usize,
    pub values: Tensor,
}

/// A piece in a part's list, which has it under its name in that file.
#[derive(Serialize, Deserialize)]
struct Listed {
    of: String,
    shape: Vec<usize>,
    start: usize,
    crc32: String,
}

pub(crate) fn part_path(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.safetensors"))
}

fn crc32(bytes: &[u8]) -> String {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    format!("{:08x}", crc.sum())
}

/// Writes a rank's file, and returns the checksum of its list.
pub(crate) fn write_part(folder: &Path, rank: usize, pieces: &[Piece]) -> Result<String> {
    let key = |piece: &Piece| format!("{}@{}", piece.name, piece.start);
    let tensors = pieces.iter().map(|piece| (key(piece), piece.values.reshape(piece.values.numel()))).collect();
    let mut contents = Snapshot::of(&tensors, Site::here("checkpoint"))?.wait()?;
    let listed = |piece: &Piece| {
        let crc32 = crc32(contents.tensors[&key(piece)].1.bytes());
        (key(piece), Listed { of: piece.name.clone(), shape: piece.shape.to_vec(), start: piece.start, crc32 })
    };
    let list = serde_json::to_string(&pieces.iter().map(listed).collect::<BTreeMap<_, _>>());
    let list = list.expect("it has only texts and numbers");
    let checksum = crc32(list.as_bytes());
    contents.metadata.insert(PIECES_KEY.into(), list);
    safetensors::write(&part_path(folder, rank), &contents).map(|()| checksum)
}

/// A tensor whose elements have not been read.
pub(super) struct Stored {
    spec: Spec,
    /// In order, with no gap.
    pieces: Vec<(Range<usize>, Place)>,
}

enum Place {
    Memory(HostBuffer),
    File { part: Arc<Shard>, key: String, crc32: String },
}

/// Reads the headers of a checkpoint's parts. A checkpoint that is kept lies one folder deeper than the latest.
pub(super) fn open(checkpoint: &Path, manifest: &str) -> Result<BTreeMap<String, Stored>> {
    let invalid = |cause: serde_json::Error| error!(File, "its list of parts is invalid: {cause}");
    let Manifest { folder, checksums } = serde_json::from_str(manifest).map_err(invalid)?;
    let is_name = !folder.is_empty() && folder.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    ensure!(is_name, File, "its parts are in {folder:?}, which is not a plain name");
    let places = [PARTS.into(), format!("../{PARTS}")].map(|parts| checkpoint.with_file_name(parts).join(&folder));
    let missing = || error!(File, "its parts are missing: there is no {}; copy the whole folder", places[0].display());
    let folder = places.iter().find(|place| place.is_dir()).ok_or_else(missing)?;

    let mut tensors = BTreeMap::<String, Stored>::new();
    for (rank, checksum) in checksums.iter().enumerate() {
        let part = Arc::new(Shard::open(&part_path(folder, rank))?);
        let damaged = || Error::file(&part.path, "it is damaged, or is a part of another checkpoint");
        let list = match part.header.metadata.get(PIECES_KEY) {
            Some(Metadatum::Decoded(list)) => list.as_str().filter(|list| crc32(list.as_bytes()) == *checksum),
            _ => None,
        };
        let list: BTreeMap<String, Listed> = serde_json::from_str(list.ok_or_else(damaged)?).map_err(invalid)?;
        for (key, Listed { of, shape, start, crc32 }) in list {
            let own = part.header.stored.get(&key).ok_or_else(damaged)?.spec;
            let spec = Spec { dtype: own.dtype, shape: Dims::checked(&shape)? };
            let tensor = tensors.entry(of).or_insert_with(|| Stored { spec, pieces: Vec::new() });
            let end = start.checked_add(own.shape.elements()).filter(|_| tensor.spec == spec).ok_or_else(damaged)?;
            tensor.pieces.push((start..end, Place::File { part: part.clone(), key, crc32 }));
        }
    }
    for (name, Stored { spec, pieces }) in &mut tensors {
        pieces.sort_by_key(|(range, _)| range.start);
        let end = pieces.iter().try_fold(0, |end, (range, _)| (range.start == end).then_some(range.end));
        ensure!(end == Some(spec.shape.elements()), File, "its parts do not make up all of {name:?}");
    }
    Ok(tensors)
}

impl Place {
    fn read(&self) -> Result<HostBuffer> {
        match self {
            Self::Memory(data) => Ok(data.clone()),
            Self::File { part, key, crc32: stored } => {
                let (_, data) = part.read(key)?;
                let damaged =
                    || Error::file(&part.path, format!("it is damaged: the checksum of {key:?} does not match"));
                (crc32(data.bytes()) == *stored).then_some(data).ok_or_else(damaged)
            }
        }
    }
}

impl Stored {
    pub(super) fn held(spec: Spec, data: HostBuffer) -> Self {
        Self { spec, pieces: vec![(0..spec.shape.elements(), Place::Memory(data))] }
    }

    pub(super) fn read(&self, device: Device) -> Result<Tensor> {
        Ok(Tensor::from_host(self.bytes(0..self.spec.shape.elements())?, self.spec, device))
    }

    pub(super) fn lazily(self, device: Device) -> Result<Tensor> {
        let (spec, whole) = (self.spec, Arc::new(self));
        let in_ranges = whole.clone();
        let read_range: RangeReader = Arc::new(move |range, device| {
            let spec = Spec { shape: Dims::of(&[range.len()]), ..spec };
            Tensor::from_outcome(in_ranges.bytes(range), spec, device)
        });
        Tensor::stored(spec, device, move || whole.read(device), Some(read_range))
    }

    /// Reads the pieces that have any of these elements.
    fn bytes(&self, wanted: Range<usize>) -> Result<HostBuffer> {
        if let Some((_, place)) = self.pieces.iter().find(|(range, _)| *range == wanted) {
            return place.read();
        }
        let size = self.spec.dtype.size();
        let mut bytes = Block::new(wanted.len() * size)?;
        for (range, place) in &self.pieces {
            let shared = range.start.max(wanted.start)..range.end.min(wanted.end);
            let within = |start: usize| (shared.start - start) * size..(shared.end - start) * size;
            if !shared.is_empty() {
                bytes.bytes_mut()[within(wanted.start)].copy_from_slice(&place.read()?.bytes()[within(range.start)]);
            }
        }
        Ok(Arc::new(bytes))
    }
}
