//! The header of a GGUF file, of version 2 or 3.
//!
//! Every count is held against the bytes that are left before anything is done for it, so time and memory follow the
//! file's real size.

use std::collections::BTreeSet;
use std::io::{BufReader, Read};

use serde_json::Value;

use super::element::ElementType;
use super::header::{Header, MAX_TENSORS, Metadatum, about};
use super::packing::Packing;
use super::section::{Section, read_failed};
use super::stored::Stored;
use crate::error::{ensure, error};
use crate::ops::{Dims, MAX_RANK};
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

/// The types of single elements.
const PLAIN_TYPES: [(u32, &str); 8] =
    [(0, "f32"), (1, "f16"), (24, "i8"), (25, "i16"), (26, "i32"), (27, "i64"), (28, "f64"), (30, "bf16")];

/// The types of blocks that are listed but not read, with the values and the bytes in a block.
const BLOCK_TYPES: [(u32, &str, usize, usize); 16] = [
    (9, "q8_1", 32, 40),
    (15, "q8_k", 256, 292),
    (16, "iq2_xxs", 256, 66),
    (17, "iq2_xs", 256, 74),
    (18, "iq3_xxs", 256, 98),
    (19, "iq1_s", 256, 50),
    (21, "iq3_s", 256, 110),
    (22, "iq2_s", 256, 82),
    (29, "iq1_m", 256, 56),
    (31, "q4_0_4_4", 32, 18),
    (32, "q4_0_4_8", 32, 18),
    (33, "q4_0_8_8", 32, 18),
    (34, "tq1_0", 256, 54),
    (35, "tq2_0", 256, 66),
    (40, "nvfp4", 64, 36),
    (41, "q1_0", 128, 18),
];

/// What the metadata says of the file's place among the parts of a model.
#[derive(Clone, Copy, Default)]
pub(super) struct Split {
    /// From 0.
    pub index: Option<u64>,
    pub count: Option<u64>,
    /// In all the parts together.
    pub tensors: Option<u64>,
}

/// A type that is no scheme, and the bytes that a tensor of it takes, if that is known.
fn other_type(id: u32, shape: Dims) -> Result<(ElementType, Option<usize>)> {
    if let Some((_, name)) = PLAIN_TYPES.iter().find(|(known, _)| *known == id) {
        let element = ElementType::named(name);
        let bytes = element.bytes(shape.elements());
        return Ok((element, bytes));
    }
    let Some(&(_, name, values, bytes)) = BLOCK_TYPES.iter().find(|(known, ..)| *known == id) else {
        return Ok((ElementType::Unreadable(format!("type_{id}")), None));
    };
    let width = shape.last().copied().unwrap_or(1);
    ensure!(width.is_multiple_of(values), File, "its rows of {width} do not fit {name}'s block size of {values}");
    Ok((ElementType::Unreadable(name.into()), Some(shape.elements() / values * bytes)))
}

struct Reader<'a> {
    bytes: BufReader<Section<'a>>,
    at: usize,
    /// How many more items the arrays may have.
    items: usize,
}

impl<'a> Reader<'a> {
    fn new(section: &Section<'a>) -> Self {
        Self { bytes: BufReader::new(section.clone()), at: 0, items: MAX_ITEMS }
    }

    /// Counts the next `len` bytes as read, if the header can have them.
    fn advance(&mut self, len: usize) -> Result<()> {
        ensure!(len <= self.bytes.get_ref().len() - self.at, File, "the file is cut off: it ends within its header");
        self.at += len;
        ensure!(self.at <= MAX_HEADER, File, "its header is larger than the limit of {} MiB", MAX_HEADER >> 20);
        Ok(())
    }

    fn skip(&mut self, len: usize) -> Result<()> {
        self.advance(len)?;
        self.bytes.seek_relative(len as i64).map_err(read_failed)
    }

    fn take(&mut self, len: usize) -> Result<Vec<u8>> {
        self.advance(len)?;
        let mut taken = vec![0; len];
        self.bytes.read_exact(&mut taken).map(|()| taken).map_err(read_failed)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.advance(N)?;
        let mut taken = [0; N];
        self.bytes.read_exact(&mut taken).map(|()| taken).map_err(read_failed)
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

    fn name(&mut self) -> Result<String> {
        let len = self.count("bytes in a name", MAX_NAME)?;
        String::from_utf8(self.take(len)?).map_err(|cause| error!(File, "a name is not UTF-8: {cause}"))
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
            STRING if wanted => String::from_utf8_lossy(&self.size().and_then(|len| self.take(len))?).into(),
            STRING => self.size().and_then(|len| self.skip(len)).map(|()| "".into())?,
            ARRAY => {
                ensure!(depth < MAX_NESTING, File, "arrays are nested deeper than the limit of {MAX_NESTING}");
                let kind = self.word()?;
                let count = self.size()?;
                let mut items = Vec::new();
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

    fn tensor(&mut self, alignment: usize) -> Result<Descriptor> {
        let rank = self.word()? as usize;
        ensure!(rank <= MAX_RANK, File, "its {rank} dimensions are more than the limit of {MAX_RANK}");
        let mut sizes = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        sizes.reverse();
        let shape = Dims::checked(&sizes)?;
        let id = self.word()?;
        let offset = self.size()?;
        ensure!(offset.is_multiple_of(alignment), File, "its offset {offset} is not aligned to {alignment}");
        let Some(scheme) = Gguf::with_id(id).map(|format| Scheme(Format::Gguf(format))) else {
            let (element, bytes) = other_type(id, shape)?;
            return Ok(Descriptor { element, shape, offset, bytes, packing: None });
        };
        let row_bytes = scheme.row_bytes(sizes.last().copied().unwrap_or(1))?;
        let shape = Dims::checked(&shape.with(rank - 1, row_bytes))?;
        let packing = Some(Packing { scheme, shape: sizes, view: None });
        Ok(Descriptor { element: ElementType::Own(DType::U8), shape, offset, bytes: Some(shape.elements()), packing })
    }
}

/// A tensor as the header gives it.
struct Descriptor {
    element: ElementType,
    shape: Dims,
    /// From the start of the data.
    offset: usize,
    bytes: Option<usize>,
    packing: Option<Packing>,
}

/// A value of the metadata, from its type on.
pub(super) fn value(bytes: &Section) -> Result<Value> {
    Reader::new(bytes).typed_value(true)
}

pub(super) fn header(file: &Section) -> Result<Header> {
    let mut reader = Reader::new(file);
    let mut header = Header::default();
    reader.skip(MAGIC.len())?;
    let version = reader.word()?;
    ensure!(!matches!(version.swap_bytes(), 2 | 3), File, "it is big-endian GGUF, which is not supported");
    ensure!(matches!(version, 2 | 3), File, "it is GGUF of version {version}; only 2 and 3 are read");
    let tensors = reader.count("tensors", MAX_TENSORS)?;
    let keys = reader.count("metadata keys", MAX_KEYS)?;
    let mut alignment = DEFAULT_ALIGNMENT;
    let mut split = Split::default();
    for _ in 0..keys {
        let key = reader.name()?;
        let start = reader.at;
        let value = reader.typed_value(false).map_err(|cause| error!(File, "metadata {key:?}: {cause}"))?;
        if key == "general.alignment" {
            let valid = value.as_u64().filter(|&value| value.is_power_of_two() && value <= 1 << 30);
            alignment = valid.ok_or_else(|| error!(File, "its alignment is {value}, not a power of two up to 2^30"))?;
        }
        match key.as_str() {
            "split.no" => split.index = value.as_u64(),
            "split.count" => split.count = value.as_u64(),
            "split.tensors.count" => split.tensors = value.as_u64(),
            _ => {}
        }
        let earlier = header.metadata.insert(key.clone(), Metadatum::Encoded(start..reader.at));
        ensure!(earlier.is_none(), File, "metadata {key:?}: it is there twice");
    }
    header.split = Some(split);
    let mut descriptors = Vec::new();
    for _ in 0..tensors {
        let name = reader.name()?;
        let descriptor = reader.tensor(alignment as usize).map_err(|cause| about(&name, &cause))?;
        descriptors.push((name, descriptor));
    }
    let data = reader.at.next_multiple_of(alignment as usize);
    let starts: BTreeSet<_> = descriptors.iter().map(|(_, tensor)| tensor.offset.saturating_add(data)).collect();
    for (name, Descriptor { element, shape, offset, bytes, packing }) in descriptors {
        let start = offset.saturating_add(data);
        // A tensor of a type that is newer than this release reaches to the next one, or to the end of the file.
        let room = || starts.range(start..).nth(1).unwrap_or(&file.len()).saturating_sub(start);
        header.add(&name, Stored::dense(element, shape, start, bytes.unwrap_or_else(room)))?;
        header.packings.extend(packing.map(|packing| (name, packing)));
    }
    header.check_extents(file).map(|()| header)
}
