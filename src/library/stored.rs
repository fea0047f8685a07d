//! Where a tensor lies in a file, and reading it from there into dense values of one of Consort's dtypes.

use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use flate2::CrcReader;
use flate2::bufread::DeflateDecoder;

use super::element::ElementType;
use super::section::{Section, read_failed};
use crate::devices::{Block, HostBuffer};
use crate::error::ensure;
use crate::ops::{Dims, Layout, Spec};
use crate::{DType, Result};

/// So many elements are converted at a time.
const STRETCH: usize = 1 << 20;
/// Elements that lie more bytes apart than this are read one by one, and not with all that is between them.
const MAX_GAP: usize = 4096;

/// A run of a file's bytes: one tensor's own, or a member of a zip archive.
#[derive(Clone, Default)]
pub(super) struct Extent {
    pub range: Range<usize>,
    /// The size of the contents, if the bytes are compressed with deflate.
    pub inflated: Option<usize>,
    /// The CRC-32 that the contents must have.
    pub crc: Option<u32>,
    /// The contents, if a pickle has them in an encoding of its own. `range` is then their place here, not in the file.
    pub held: Option<Arc<[u8]>>,
}

impl Extent {
    pub(super) fn plain(start: usize, len: usize) -> Self {
        Self { range: start..start.saturating_add(len), ..Self::default() }
    }

    /// The size of the contents.
    #[cfg(feature = "python-formats")]
    pub(super) fn len(&self) -> usize {
        self.inflated.unwrap_or(self.range.len())
    }

    /// The contents from their start, inflated only as far as they are read.
    pub(super) fn reader<'a>(&self, file: &Section<'a>) -> Box<dyn Read + 'a> {
        if let Some(held) = &self.held {
            return Box::new(io::Cursor::new(held.clone()));
        }
        let bytes = file.part(self.range.clone());
        match self.inflated {
            Some(len) => Box::new(DeflateDecoder::new(BufReader::new(bytes)).take(len as u64)),
            None => Box::new(bytes),
        }
    }

    /// The contents from `offset` on, if any part of them can be read without the rest.
    fn direct<'a>(&self, file: &Section<'a>, offset: usize) -> Option<Section<'a>> {
        let is_plain = self.inflated.is_none() && self.crc.is_none() && self.held.is_none();
        is_plain.then(|| file.part(self.range.start + offset..self.range.end))
    }

    /// Gives what `read` makes of the contents from `offset` on, and verifies their checksum.
    fn scan<T>(&self, file: &Section, offset: usize, read: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        if let Some(mut contents) = self.direct(file, offset) {
            return read(&mut contents);
        }
        let mut contents = CrcReader::new(self.reader(file));
        io::copy(&mut contents.by_ref().take(offset as u64), &mut io::sink()).map_err(read_failed)?;
        let value = read(&mut contents)?;
        io::copy(&mut contents, &mut io::sink()).map_err(read_failed)?;
        let is_intact = self.crc.is_none_or(|expected| expected == contents.crc().sum());
        ensure!(is_intact, File, "its data is damaged: the archive's checksum does not match");
        Ok(value)
    }
}

/// A tensor in a file. Whoever makes one checks that its elements lie within its extent, and that within the file.
#[derive(Clone)]
pub(super) struct Stored {
    /// What it is read into.
    pub spec: Spec,
    pub element: ElementType,
    pub big_endian: bool,
    pub extent: Extent,
    /// The bytes before its first element, in the extent's contents.
    pub offset: usize,
    /// In elements. Absent if they are dense, in row-major order.
    pub strides: Option<Dims>,
    /// The size of its elements in the file, before any compression.
    pub bytes: usize,
}

impl Stored {
    /// A dense little-endian tensor that fills `bytes` of the file from `start` on.
    pub(super) fn dense(element: ElementType, shape: Dims, start: usize, bytes: usize) -> Self {
        let spec = Spec { dtype: element.dtype(), shape };
        Self { spec, element, big_endian: false, extent: Extent::plain(start, bytes), offset: 0, strides: None, bytes }
    }

    /// Reads its values.
    pub(super) fn read(&self, file: &Section) -> Result<HostBuffer> {
        let width = self.bytes_of(1)?;
        let layout = self.strides.map(|strides| Layout { shape: self.spec.shape, strides, offset: 0 });
        let Some(layout) = layout.filter(|layout| !layout.is_contiguous()).map(|layout| layout.coalesce()) else {
            let in_order = |contents: &mut dyn Read| self.decode(|_, raw| contents.read_exact(raw));
            return self.extent.scan(file, self.offset, in_order);
        };
        let count = self.spec.shape.elements();
        let reach = (layout.position(count - 1) + 1) * width;
        if let Some(contents) = self.extent.direct(file, self.offset).filter(|_| reach / count > MAX_GAP) {
            let fetch = |start: usize, out: &mut [u8]| contents.part(start..start + width).read_exact(out);
            return self.decode(|first, raw| gather(&layout, width, first, raw, fetch));
        }
        let mut contents = Block::new(reach)?;
        self.extent.scan(file, self.offset, |source| source.read_exact(contents.bytes_mut()).map_err(read_failed))?;
        let contents = contents.bytes();
        let fetch = |start: usize, out: &mut [u8]| {
            out.copy_from_slice(&contents[start..start + width]);
            Ok(())
        };
        self.decode(|first, raw| gather(&layout, width, first, raw, fetch))
    }

    fn bytes_of(&self, elements: usize) -> Result<usize> {
        self.element.bytes(elements).ok_or_else(|| self.element.unreadable())
    }

    /// Makes the values, a stretch at a time. `fill` is given the number of an element and a buffer, which it fills
    /// with the elements from that one on, as the file has them.
    fn decode(&self, mut fill: impl FnMut(usize, &mut [u8]) -> io::Result<()>) -> Result<HostBuffer> {
        let is_verbatim = !self.big_endian && matches!(self.element, ElementType::Own(dtype) if dtype != DType::Bool);
        let width = self.bytes_of(1)?;
        let size = self.spec.dtype.size();
        let mut block = Block::new(self.spec.bytes())?;
        let mut raw = Vec::new();
        for (first, out) in (0..).step_by(STRETCH).zip(block.bytes_mut().chunks_mut(STRETCH * size)) {
            if is_verbatim {
                fill(first, out).map_err(read_failed)?;
                continue;
            }
            raw.resize(self.bytes_of(out.len() / size)?, 0);
            fill(first, &mut raw).map_err(read_failed)?;
            if self.big_endian {
                raw.chunks_mut(width).for_each(<[u8]>::reverse);
            }
            self.element.decode(&raw, out)?;
        }
        Ok(Arc::new(block))
    }
}

/// Fills `out` with a view's elements from `first` on, each of `width` bytes. `fetch` copies one from its first byte.
fn gather(
    layout: &Layout,
    width: usize,
    first: usize,
    mut out: &mut [u8],
    fetch: impl Fn(usize, &mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let row = layout.shape.last().copied().unwrap_or(1);
    let stride = layout.strides.last().copied().unwrap_or(0);
    let mut next = first;
    while !out.is_empty() {
        let count = (row - next % row).min(out.len() / width);
        let start = layout.position(next);
        let (run, rest) = out.split_at_mut(count * width);
        for (step, element) in run.chunks_mut(width).enumerate() {
            fetch((start + step * stride) * width, element)?;
        }
        out = rest;
        next += count;
    }
    Ok(())
}
