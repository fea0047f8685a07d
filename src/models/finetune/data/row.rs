//! Rows of named cells, from any of the forms of file that have them.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use serde_json::value::RawValue;

use super::{jsonl, table};
use crate::Result;
use crate::models::errors::{in_file, invalid};
use crate::models::files::decoded;

/// The limit for a row of a file.
pub(super) const MAX_ROW_BYTES: usize = 64 << 20;
pub(super) const TOO_LONG: &str = "the row is longer than the limit of 64 MiB";
pub(super) const NAMING: &str =
    "name the columns with --text-column and --label-column, or with --prompt-column and --completion-column";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    PlainText,
    Table,
    JsonLines,
    Parquet,
}

fn ending(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Form {
    /// By the ending of the file's name, before any `.gz`.
    pub(super) fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Err(in_file(path, "it is a folder, and a model of text needs files"));
        }
        match ending(&if ending(path) == "gz" { path.with_extension("") } else { path.into() }).as_str() {
            "csv" | "tsv" | "tab" => Ok(Self::Table),
            "jsonl" | "jsonlines" | "ndjson" | "json" => Ok(Self::JsonLines),
            "parquet" | "pq" => Ok(Self::Parquet),
            "xlsx" | "xls" | "ods" | "numbers" => {
                Err(in_file(path, "it is a workbook; save its sheet as CSV in UTF-8"))
            }
            _ => Ok(Self::PlainText),
        }
    }
}

/// A file's text as UTF-8, which has yet to be checked.
pub(super) fn open(path: &Path) -> Result<Box<dyn Read>> {
    let file = File::open(path).map_err(|cause| in_file(path, cause))?;
    Ok(if ending(path) == "gz" { Box::new(decoded(MultiGzDecoder::new(file))) } else { Box::new(decoded(file)) })
}

pub(super) enum Cell {
    Text(String),
    Json(Box<RawValue>),
}

pub(super) struct Row {
    /// Its line; in Parquet, its number.
    pub number: u64,
    pub cells: Vec<(String, Cell)>,
}

pub(super) type RowIterator = Box<dyn Iterator<Item = Result<Row>>>;

/// `columns` are the names that a table's header is recognized by. Plain text is read as a table too.
pub(super) fn rows(path: &Path, columns: &[&str], quoting: bool) -> Result<RowIterator> {
    match Form::of(path)? {
        Form::PlainText | Form::Table => table::rows(path, columns, quoting),
        Form::JsonLines => jsonl::rows(path),
        #[cfg(feature = "parquet")]
        Form::Parquet => super::parquet::rows(path),
        #[cfg(not(feature = "parquet"))]
        Form::Parquet => Err(in_file(path, "reading Parquet needs Consort's cargo feature `parquet`")),
    }
}

/// Such as `data.csv, line 7`.
pub(super) fn place(path: &Path, number: u64) -> String {
    let unit = if Form::of(path).is_ok_and(|form| form == Form::Parquet) { "row" } else { "line" };
    format!("{}, {unit} {number}", path.display())
}

/// Whether a header's cell names a column. Case does not matter, nor do the spaces, hyphens and underscores.
pub(super) fn names(cell: &str, column: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars()
            .filter(|&letter| !letter.is_whitespace() && !matches!(letter, '-' | '_'))
            .flat_map(char::to_lowercase)
    }
    letters(cell).eq(letters(column))
}

impl Row {
    fn cell(&self, column: &str) -> Option<&Cell> {
        let exact = self.cells.iter().find(|(name, _)| name == column);
        exact.or_else(|| self.cells.iter().find(|(name, _)| names(name, column))).map(|(_, cell)| cell)
    }

    pub(super) fn has(&self, column: &str) -> bool {
        self.cell(column).is_some()
    }

    /// The names of its columns, other than these and those with no name.
    pub(super) fn others(&self, columns: &[&str]) -> Vec<&str> {
        let own = self.cells.iter().map(|(name, _)| name.trim());
        own.filter(|name| !name.is_empty() && !columns.iter().any(|column| names(name, column))).collect()
    }

    /// Exported data has nulls in the columns that only other rows use.
    pub(super) fn has_value(&self, column: &str) -> bool {
        self.cell(column).is_some_and(|cell| !matches!(cell, Cell::Json(json) if json.get() == "null"))
    }

    fn required(&self, column: &str) -> Result<&Cell> {
        self.cell(column).ok_or_else(|| {
            let own: Vec<&String> = self.cells.iter().map(|(name, _)| name).take(20).collect();
            invalid(format!("it has no {column:?}, but only {own:?}; {NAMING}"))
        })
    }

    /// A string, or a number or a boolean as it is written.
    pub(super) fn text(&self, column: &str) -> Result<Cow<'_, str>> {
        let json = match self.required(column)? {
            Cell::Text(text) => return Ok(text.into()),
            Cell::Json(json) => json.get(),
        };
        match json.as_bytes().first() {
            Some(b'"') => serde_json::from_str::<String>(json)
                .map(Cow::from)
                .map_err(|cause| invalid(format!("{column:?}: {cause}"))),
            Some(b'[' | b'{' | b'n') => {
                Err(invalid(format!("{column:?} must be a string or a number, not {json:.40}")))
            }
            _ => Ok(json.into()),
        }
    }

    /// The cell as JSON, which a table or a string may hold too.
    pub(super) fn json(&self, column: &str) -> Result<Cow<'_, str>> {
        match self.required(column)? {
            Cell::Json(json) if !json.get().starts_with('"') => Ok(json.get().into()),
            _ => self.text(column),
        }
    }
}
