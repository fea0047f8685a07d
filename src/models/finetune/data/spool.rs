//! Tokenized examples in temporary files, which the system deletes when the process ends.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::Label;
use crate::Result;
use crate::models::Encoding;
use crate::models::errors::in_file;

/// A record starts with its label.
const LABEL_WORDS: usize = 2;
/// A token is one word: its id, which is below 2²⁴, then its type, and a bit that is set if it does not count.
const TYPE_SHIFT: u32 = 24;
const UNCOUNTED: u32 = 1 << 31;

/// One file has each example's label and tokens, as words. The other has the offsets between the examples.
pub(super) struct SpoolWriter {
    records: BufWriter<File>,
    offsets: BufWriter<File>,
    end: u64,
    count: usize,
    folder: PathBuf,
}

pub(super) struct Spool {
    files: Mutex<[File; 2]>,
    count: usize,
    folder: PathBuf,
}

fn failure(folder: &Path, cause: &io::Error) -> crate::Error {
    in_file(folder, format!("cannot keep the data's tokens there: {cause}"))
}

impl SpoolWriter {
    /// The files are not in the system's folder for temporary ones, which is often in memory.
    pub(super) fn new(folder: &Path) -> Result<Self> {
        let create = || {
            let records = BufWriter::new(tempfile::tempfile_in(folder)?);
            let mut offsets = BufWriter::new(tempfile::tempfile_in(folder)?);
            offsets.write_all(&0u64.to_ne_bytes())?;
            Ok(Self { records, offsets, end: 0, count: 0, folder: folder.into() })
        };
        create().map_err(|cause| failure(folder, &cause))
    }

    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn push(&mut self, text: &Encoding, label: Label) -> Result<()> {
        let token = |(place, id): (usize, &u32)| {
            let kind = u32::from(text.types.get(place).copied().unwrap_or(0)) << TYPE_SHIFT;
            id | (kind & !UNCOUNTED) | if text.counted.get(place) == Some(&false) { UNCOUNTED } else { 0 }
        };
        let words: Vec<u32> =
            [label.id, label.number.to_bits()].into_iter().chain(text.ids.iter().enumerate().map(token)).collect();
        self.end += size_of_val(&words[..]) as u64;
        self.count += 1;
        let written = self
            .records
            .write_all(bytemuck::cast_slice(&words))
            .and_then(|()| self.offsets.write_all(&self.end.to_ne_bytes()));
        written.map_err(|cause| failure(&self.folder, &cause))
    }

    pub(super) fn finish(self) -> Result<Spool> {
        let flushed = |file: BufWriter<File>| file.into_inner().map_err(|cause| failure(&self.folder, cause.error()));
        Ok(Spool {
            files: Mutex::new([flushed(self.records)?, flushed(self.offsets)?]),
            count: self.count,
            folder: self.folder,
        })
    }
}

impl Spool {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    pub(super) fn get(&self, number: usize) -> Result<(Encoding, Label)> {
        let words = self.words(number).map_err(|cause| failure(&self.folder, &cause))?;
        let tokens = &words[LABEL_WORDS..];
        let text = Encoding {
            ids: tokens.iter().map(|token| token & ((1 << TYPE_SHIFT) - 1)).collect(),
            types: tokens.iter().map(|token| ((token & !UNCOUNTED) >> TYPE_SHIFT) as u8).collect(),
            counted: tokens.iter().map(|token| token & UNCOUNTED == 0).collect(),
            cut: 0,
        };
        Ok((text, Label { id: words[0], number: f32::from_bits(words[1]) }))
    }

    /// How many tokens an example has, without reading them.
    pub(super) fn tokens(&self, number: usize) -> Result<usize> {
        let [start, end] = self.span(number).map_err(|cause| failure(&self.folder, &cause))?;
        Ok((end - start) as usize / size_of::<u32>() - LABEL_WORDS)
    }

    /// Where an example's record starts and ends.
    fn span(&self, number: usize) -> io::Result<[u64; 2]> {
        let [_, offsets] = &mut *self.files.lock();
        let mut span = [0u64; 2];
        offsets.seek(SeekFrom::Start((number * size_of::<u64>()) as u64))?;
        offsets.read_exact(bytemuck::cast_slice_mut(&mut span)).map(|()| span)
    }

    fn words(&self, number: usize) -> io::Result<Vec<u32>> {
        let span = self.span(number)?;
        let [records, _] = &mut *self.files.lock();
        let mut words = vec![0u32; (span[1] - span[0]) as usize / size_of::<u32>()];
        records.seek(SeekFrom::Start(span[0]))?;
        records.read_exact(bytemuck::cast_slice_mut(&mut words))?;
        Ok(words)
    }
}
