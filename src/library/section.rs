//! A run of a file's bytes, read by position.
//!
//! Threads can share the file, since no read depends on its cursor. If another program cuts the file short, a read
//! fails; through a memory map, it would end the process.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use crate::error::error;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Section<'a> {
    file: &'a File,
    range: Range<usize>,
    /// Where the next read begins, from the section's start.
    position: usize,
}

pub(super) fn read_failed(cause: io::Error) -> Error {
    error!(File, "its data is damaged, or cannot be read: {cause}")
}

impl<'a> Section<'a> {
    /// All of a file that has `len` bytes.
    pub(super) fn whole(file: &'a File, len: u64) -> Self {
        Self { file, range: 0..usize::try_from(len).unwrap_or(usize::MAX), position: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.range.len()
    }

    /// As much of a range as lies within this section.
    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let place = |offset: usize| self.range.start + offset.min(self.len());
        Self { file: self.file, range: place(range.start)..place(range.end), position: 0 }
    }

    /// The bytes of a [`part`](Self::part).
    pub(super) fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut part = self.part(range);
        let mut bytes = vec![0; part.len()];
        part.read_exact(&mut bytes).map_err(read_failed)?;
        Ok(bytes)
    }
}

impl Read for Section<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let next = self.part(self.position..self.position.saturating_add(out.len())).range;
        let out = &mut out[..next.len()];
        #[cfg(unix)]
        let len = std::os::unix::fs::FileExt::read_at(self.file, out, next.start as u64)?;
        #[cfg(windows)]
        let len = std::os::windows::fs::FileExt::seek_read(self.file, out, next.start as u64)?;
        self.position += len;
        Ok(len)
    }
}

impl Seek for Section<'_> {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(distance) => (self.len() as u64).checked_add_signed(distance),
            SeekFrom::Current(distance) => (self.position as u64).checked_add_signed(distance),
        };
        self.position = position.and_then(|position| position.try_into().ok()).ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position as u64)
    }
}
