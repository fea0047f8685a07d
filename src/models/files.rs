//! Reading and writing the text files of models and of data.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::Value;

use super::errors::in_file;
use crate::Result;
use crate::library::ModelFiles;

/// The limit for a model's settings and vocabularies, which are read whole. Parsed, JSON can take 32 times its size.
const MAX_BYTES: u64 = 64 << 20;

pub(super) const NOT_UTF8: &str = "it is not UTF-8 text; save it as UTF-8";

/// The bytes without a byte order mark. UTF-16 that has one becomes UTF-8.
pub(super) fn decoded(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(bytes)
}

/// The text, with every line ending as `\n`. A NUL is the sign of a binary file, or of UTF-16 with no byte order mark.
pub(super) fn as_text(bytes: &[u8]) -> Option<String> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'))?;
    Some(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, MAX_BYTES)
}

pub(super) fn read_text_up_to(path: &Path, limit: u64) -> Result<String> {
    let too_large = || in_file(path, format!("it is larger than the limit of {} MiB", limit >> 20));
    if fs::metadata(path).is_ok_and(|file| file.len() > limit) {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| decoded(file).take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| in_file(path, cause))? as u64 > limit {
        return Err(too_large());
    }
    as_text(&bytes).ok_or_else(|| in_file(path, NOT_UTF8))
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).map_err(|cause| in_file(path, cause))
}

/// A JSON file of a model, or null if the model has none by that name.
pub(super) fn optional_json(files: &ModelFiles, name: &str) -> Result<Value> {
    files.optional_file(name)?.map_or(Ok(Value::Null), |path| read_json(&path))
}

/// The file appears whole or not at all, and a link in its place is replaced, not followed.
pub(super) fn write(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let attempt = || -> std::io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(())
    };
    attempt().map_err(|cause| in_file(path, format!("cannot write it: {cause}")))
}

pub(super) fn write_json(path: &Path, json: &Value) -> Result<()> {
    write(path, &format!("{json:#}\n"))
}
