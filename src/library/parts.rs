//! Weights in numbered parts, such as `NAME-00001-of-00003.gguf`.

use std::path::Path;

use super::gguf::Split;
use super::shard::Shard;
use crate::{Error, Result};

/// A file's name, taken apart around its number.
pub(super) struct PartName<'a> {
    before: &'a str,
    /// From 1.
    number: usize,
    /// The digits that the number is written with.
    width: usize,
    count: usize,
    /// From `-of-` on.
    after: &'a str,
}

impl<'a> PartName<'a> {
    pub(super) fn parse(name: &'a str) -> Option<Self> {
        // Shorter numbers, as in `fold-1-of-5`, need not be those of shards.
        let padded = |text: &str| {
            let fits = (3..=6).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
            fits.then(|| text.parse::<usize>().ok())?
        };
        let (stem, _) = name.rsplit_once('.')?;
        let middle = stem.to_ascii_lowercase().rfind("-of-")?;
        let before = stem[..middle].trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = &stem[before.len()..middle];
        let number = padded(digits)?;
        let count = padded(&stem[middle + "-of-".len()..])?;
        let parsed = Self { before, number, width: digits.len(), count, after: &name[middle..] };
        (1..=count).contains(&number).then_some(parsed)
    }

    pub(super) fn of(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }

    /// The names of all the parts, in order.
    pub(super) fn all(&self) -> impl Iterator<Item = String> {
        let Self { before, width, after, .. } = *self;
        (1..=self.count).map(move |number| format!("{before}{number:0width$}{after}"))
    }
}

/// Opens a file, and the other parts if it is one of a split GGUF.
///
/// A shard of another format is a whole file by itself, so its fellows are opened only if `whole_model` asks for them.
pub(super) fn open(path: &Path, whole_model: bool) -> Result<Vec<Shard>> {
    let shard = Shard::open(path)?;
    let is_part = match shard.header.split {
        Some(Split { count: Some(count), .. }) => count > 1,
        Some(_) => true,
        None => whole_model,
    };
    let Some(name) = PartName::of(path).filter(|_| is_part) else {
        if let Some(Split { count: Some(count @ 2..), .. }) = shard.header.split {
            let pattern = format!("NAME-00001-of-{count:05}.gguf");
            let cause = format!("it is one of {count} parts, which must be named {pattern} and so on");
            return Err(Error::file(path, cause));
        }
        return Ok(vec![shard]);
    };
    let mut named = Some(shard);
    let mut shards = Vec::new();
    for (number, file) in (1u64..).zip(name.all()) {
        let part = path.with_file_name(file);
        if part.symlink_metadata().is_err() {
            return Err(Error::file(&part, format!("part {number} of {} is missing", name.count)));
        }
        let shard = named.take_if(|_| number == name.number as u64).map_or_else(|| Shard::open(&part), Ok)?;
        if let Some(Split { index: Some(index), count: Some(count), .. }) = shard.header.split
            && (index, count) != (number - 1, name.count as u64)
        {
            let own = index.saturating_add(1);
            return Err(Error::file(&part, format!("its metadata says that it is part {own} of {count}")));
        }
        shards.push(shard);
    }
    let found = shards.iter().map(|shard| shard.header.stored.len() as u64).sum::<u64>();
    match shards.iter().filter_map(|shard| shard.header.split?.tensors).find(|&expected| expected != found) {
        Some(expected) => Err(Error::file(path, format!("its parts have {found} tensors, and should have {expected}"))),
        None => Ok(shards),
    }
}
