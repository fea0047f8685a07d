//! Where a tensor lies in a file, and reading it from there into dense values of one of Consort's dtypes.

use std::io::Read;
use std::ops::Range;
use std::sync::Arc;

use flate2::bufread::DeflateDecoder;

use super::element::ElementType;
use crate::Result;
use crate::devices::{Block, HostBuffer};
use crate::error::{ensure, error};
use crate::ops::{Dims, Layout, Spec};

/// So many elements are read before the file's pages are let go, which keeps them from counting twice in memory.
const STRETCH: usize = 1 << 20;

/// A run of a file's bytes: one tensor's own, or a member of a zip archive.
#[derive(Clone, Default)]
pub(super) struct Extent {
    pub range: Range<usize>,
    /// The size of the contents, if the bytes are compressed with deflate.
    pub inflated: Option<usize>,
    /// The CRC-32 that the contents must have.
    pub crc: Option<u32>,
}

impl Extent {
    pub(super) fn plain(start: usize, len: usize) -> Self {
        Self { range: start..start.saturating_add(len), ..Self::default() }
    }

    /// The contents, if they are compressed.
    pub(super) fn inflate(&self, file: &[u8]) -> Result<Option<Block>> {
        let Some(len) = self.inflated else { return Ok(None) };
        let mut block = Block::new(len)?;
        DeflateDecoder::new(&file[self.range.clone()])
            .read_exact(block.bytes_mut())
            .map_err(|cause| error!(File, "its compressed data is damaged: {cause}"))?;
        Ok(Some(block))
    }

    pub(super) fn verify(&self, contents: &[u8]) -> Result<()> {
        let Some(expected) = self.crc else { return Ok(()) };
        let mut crc = flate2::Crc::new();
        crc.update(contents);
        ensure!(crc.sum() == expected, File, "its data is damaged: the archive's checksum does not match");
        Ok(())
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

    /// Reads its values. `release` is told each range of the file that is no longer needed.
    pub(super) fn read(&self, file: &[u8], release: impl Fn(Range<usize>)) -> Result<HostBuffer> {
        let bytes_of = |elements| self.element.bytes(elements).ok_or_else(|| self.element.unreadable());
        let width = bytes_of(1)?;
        let inflated = self.extent.inflate(file)?;
        let contents = inflated.as_ref().map_or(&file[self.extent.range.clone()], Block::bytes);
        self.extent.verify(contents)?;
        let source = &contents[self.offset..];
        let layout = self.strides.map(|strides| Layout { shape: self.spec.shape, strides, offset: 0 });
        let scattered = layout.filter(|layout| !layout.is_contiguous()).map(|layout| layout.coalesce());
        let is_in_order = scattered.is_none() && inflated.is_none();

        let size = self.spec.dtype.size();
        let mut block = Block::new(self.spec.bytes())?;
        let mut scratch = Vec::new();
        for (first, out) in (0..).step_by(STRETCH).zip(block.bytes_mut().chunks_mut(STRETCH * size)) {
            let elements = first..first + out.len() / size;
            let bytes = bytes_of(elements.start)?..bytes_of(elements.end)?;
            if scattered.is_none() && !self.big_endian {
                self.element.decode(&source[bytes.clone()], out)?;
            } else {
                scratch.clear();
                match &scattered {
                    Some(layout) => gather(source, layout, width, elements, &mut scratch),
                    None => scratch.extend_from_slice(&source[bytes.clone()]),
                }
                if self.big_endian {
                    scratch.chunks_mut(width).for_each(<[u8]>::reverse);
                }
                self.element.decode(&scratch, out)?;
            }
            if is_in_order {
                let start = self.extent.range.start + self.offset;
                release(start + bytes.start..start + bytes.end);
            }
        }
        if !is_in_order {
            release(self.extent.range.clone());
        }
        Ok(Arc::new(block))
    }
}

/// Appends some of a view's elements, each of `width` bytes, to `out`.
fn gather(source: &[u8], layout: &Layout, width: usize, elements: Range<usize>, out: &mut Vec<u8>) {
    let row = layout.shape.last().copied().unwrap_or(1);
    let stride = layout.strides.last().copied().unwrap_or(0);
    let mut next = elements.start;
    while next < elements.end {
        let count = (row - next % row).min(elements.end - next);
        let start = layout.position(next);
        for step in 0..count {
            out.extend_from_slice(&source[(start + step * stride) * width..][..width]);
        }
        next += count;
    }
}
