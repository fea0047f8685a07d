//! The header of a GGUF file, of version 2 or 3.
//!
//! Every count is held against the bytes that are left before anything is done for it, so time and memory follow the
//! file's real size.

use serde_json::Value;

use super::header::{Header, MAX_TENSORS, Metadatum, Stored, about};
use super::packing::Packing;
use crate::error::{ensure, error};
use crate::ops::{Dims, MAX_RANK, Spec};
use crate::quant::{Format, Gguf};
use crate::{DType, Result, Scheme};

pub(super) const MAGIC: &[u8] = b"GGUF";
const MAX_KEYS: usize = 1 << 16;
const MAX_NAME: usize = 1 << 16;
const MAX_NESTING: usize = 8;
const MAX_HEADER: usize = 256 << 20;
/// The most numbers and strings in all arrays. The largest vocabularies need a quarter of that.
const MAX_ITEMS: usize = 1 << 22;
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

/// The types that are not read, for errors to name.
const OTHER_TYPES: [(u32, &str); 20] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (25, "I16"),
    (28, "F64"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

fn tensor_type(id: u32) -> Result<(DType, Option<Scheme>)> {
    if let Some(format) = Gguf::with_id(id) {
        return Ok((DType::U8, Some(Scheme(Format::Gguf(format)))));
    }
    Ok(match id {
        0 => (DType::F32, None),
        1 => (DType::F16, None),
        24 => (DType::I8, None),
        26 => (DType::I32, None),
        27 => (DType::I64, None),
        30 => (DType::BF16, None),
        _ => {
            let name = OTHER_TYPES.iter().find(|(known, _)| *known == id).map_or("unknown", |(_, name)| name);
            return Err(error!(File, "dtype {id} ({name}) is not supported"));
        }
    })
}

struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    /// How many more items the arrays may have.
    items: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..len);
        let taken = taken.ok_or_else(|| error!(File, "the file is cut off: it ends within its header"))?;
        self.at += len;
        ensure!(self.at <= MAX_HEADER, File, "its header is larger than the limit of {} MiB", MAX_HEADER >> 20);
        Ok(taken)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(bytemuck::pod_read_unaligned)
    }

    fn word(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.array().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        let count = self.size()?;
        ensure!(count <= limit, File, "it claims {count} {what}, more than the limit of {limit}");
        Ok(count)
    }

    fn name(&mut self) -> Result<&'a str> {
        let len = self.count("bytes in a name", MAX_NAME)?;
        str::from_utf8(self.take(len)?).map_err(|cause| error!(File, "a name is not UTF-8: {cause}"))
    }

    /// A value of a type. Unless it is `wanted`, strings and arrays are only checked, and come back empty.
    fn value(&mut self, kind: u32, depth: usize, wanted: bool) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => u32::from_le_bytes(self.array()?).into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            STRING => {
                let bytes = self.size().and_then(|len| self.take(len))?;
                String::from_utf8_lossy(if wanted { bytes } else { &[] }).into()
            }
            ARRAY => {
                ensure!(depth < MAX_NESTING, File, "arrays are nested deeper than the limit of {MAX_NESTING}");
                let (kind, count, mut items) = (self.word()?, self.size()?, Vec::new());
                ensure!(count <= self.items, File, "the metadata has more items than the limit of {MAX_ITEMS}");
                self.items -= count;
                for _ in 0..count {
                    items.extend(Some(self.value(kind, depth + 1, wanted)?).filter(|_| wanted));
                }
                items.into()
            }
            _ => return Err(error!(File, "its type, {kind}, is unknown")),
        })
    }

    fn typed_value(&mut self, wanted: bool) -> Result<Value> {
        self.word().and_then(|kind| self.value(kind, 0, wanted))
    }

    /// A tensor, with its offset from the start of the data.
    fn tensor(&mut self, alignment: usize) -> Result<(Stored, Option<Packing>)> {
        let rank = self.word()? as usize;
        ensure!(rank <= MAX_RANK, File, "its {rank} dimensions are more than the limit of {MAX_RANK}");
        let mut sizes = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        sizes.reverse();
        let (mut shape, (dtype, scheme), start) = (Dims::checked(&sizes)?, tensor_type(self.word()?)?, self.size()?);
        ensure!(start.is_multiple_of(alignment), File, "its offset {start} is not aligned to {alignment}");
        if let Some(scheme) = scheme {
            let bytes = scheme.row_bytes(sizes.last().copied().unwrap_or(1))?;
            shape = Dims::checked(&shape.with(rank - 1, bytes))?;
        }
        let packing = scheme.map(|scheme| Packing { scheme, shape: sizes, view: None });
        Ok((Stored { spec: Spec { dtype, shape }, start }, packing))
    }
}

/// A value of the metadata, from its type on.
pub(super) fn value(bytes: &[u8]) -> Result<Value> {
    Reader { bytes, at: 0, items: MAX_ITEMS }.typed_value(true)
}

pub(super) fn header(file: &[u8]) -> Result<Header> {
    let (mut reader, mut header) = (Reader { bytes: file, at: MAGIC.len(), items: MAX_ITEMS }, Header::default());
    let version = reader.word()?;
    ensure!(!matches!(version.swap_bytes(), 2 | 3), File, "it is big-endian GGUF, which is not supported");
    ensure!(matches!(version, 2 | 3), File, "it is GGUF of version {version}; only 2 and 3 are read");
    let (tensors, keys) = (reader.count("tensors", MAX_TENSORS)?, reader.count("metadata keys", MAX_KEYS)?);
    let mut alignment = DEFAULT_ALIGNMENT;
    for _ in 0..keys {
        let (key, start) = (reader.name()?, reader.at);
        let value = reader.typed_value(false).map_err(|cause| error!(File, "metadata {key:?}: {cause}"))?;
        if key == "general.alignment" {
            let valid = value.as_u64().filter(|&value| value.is_power_of_two() && value <= 1 << 30);
            alignment = valid.ok_or_else(|| error!(File, "its alignment is {value}, not a power of two up to 2^30"))?;
        }
        let earlier = header.metadata.insert(key.into(), Metadatum::Encoded(start..reader.at));
        ensure!(earlier.is_none(), File, "metadata {key:?}: it is there twice");
    }
    for _ in 0..tensors {
        let name = reader.name()?;
        let (stored, packing) = reader.tensor(alignment as usize).map_err(|cause| about(name, &cause))?;
        ensure!(header.stored.insert(name.into(), stored).is_none(), File, "tensor {name:?}: it is there twice");
        header.packings.extend(packing.map(|packing| (name.into(), packing)));
    }
    let data = reader.at.next_multiple_of(alignment as usize);
    header.stored.values_mut().for_each(|stored| stored.start = stored.start.saturating_add(data));
    header.check_extents(file).map(|()| header)
}
