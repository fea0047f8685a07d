//! JSON Lines: one object on each line.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde_json::value::RawValue;

use super::row::{Cell, MAX_ROW_BYTES, Row, RowIterator, TOO_LONG, open, place};
use crate::Result;
use crate::models::errors::{at, invalid, require};
use crate::models::files::NOT_UTF8;

pub(super) fn rows(path: &Path) -> Result<RowIterator> {
    let mut file = BufReader::new(open(path)?);
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        let read = file.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut line);
        read.map(|count| (count > 0).then_some(line)).transpose()
    });
    let path = path.to_owned();
    let row = move |(line, number): (std::io::Result<Vec<u8>>, u64)| {
        let cells =
            line.map_err(invalid).and_then(|line| cells(&line)).map_err(|cause| at(place(&path, number), &cause));
        cells.map(|cells| cells.map(|cells| Row { number, cells })).transpose()
    };
    Ok(Box::new(lines.zip(1..).filter_map(row)))
}

/// Nothing for a blank line.
fn cells(line: &[u8]) -> Result<Option<Vec<(String, Cell)>>> {
    require!(line.len() <= MAX_ROW_BYTES, "{TOO_LONG}");
    let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0')).ok_or_else(|| invalid(NOT_UTF8))?;
    // Files that have been joined can have a byte order mark at the start of any line.
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    require!(!text.starts_with('['), "it starts a JSON array; write one object on each line, as `jq -c '.[]'` does");
    let object: BTreeMap<String, Box<RawValue>> = serde_json::from_str(text).map_err(|cause| {
        let cause = cause.to_string().replace("at line 1 column", "at column");
        invalid(format!("each line must be one JSON object: {cause}"))
    })?;
    Ok(Some(object.into_iter().map(|(name, json)| (name, Cell::Json(json))).collect()))
}
