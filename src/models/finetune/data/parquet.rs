//! Parquet files, a row group at a time.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::file::reader::SerializedFileReader;
use parquet::record::reader::RowIter;

use super::row::{Cell, Row, RowIterator};
use crate::Result;
use crate::models::errors::in_file;

/// The reader panics on some damaged files.
fn guarded<T>(path: &Path, read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(read)).map_err(|_| in_file(path, "it is a damaged Parquet file"))?;
    outcome.map_err(|cause| in_file(path, cause))
}

pub(super) fn rows(path: &Path) -> Result<RowIterator> {
    let file = File::open(path).map_err(|cause| in_file(path, cause))?;
    let mut records = guarded(path, || Ok(RowIter::from_file_into(Box::new(SerializedFileReader::new(file)?))))?;
    let path = path.to_owned();
    let mut number = 0;
    let mut next = move || {
        let Some(record) = guarded(&path, || records.next().transpose())? else { return Ok(None) };
        let cell = |(name, field): (&String, &parquet::record::Field)| {
            let json =
                serde_json::value::to_raw_value(&field.to_json_value()).map_err(|cause| in_file(&path, cause))?;
            Ok((name.clone(), Cell::Json(json)))
        };
        number += 1;
        Ok(Some(Row { number, cells: record.get_column_iter().map(cell).collect::<Result<_>>()? }))
    };
    Ok(Box::new(std::iter::from_fn(move || next().transpose())))
}
