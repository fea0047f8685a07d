//! CSV and TSV, as spreadsheets save them: with any common separator, lines above the header, and empty rows.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use csv::{ByteRecord, ReaderBuilder};

use super::row::{Cell, MAX_ROW_BYTES, NAMING, Row, RowIterator, TOO_LONG, names, open, place};
use crate::Result;
use crate::models::errors::{at, in_file, invalid, require};
use crate::models::files::{NOT_UTF8, as_text};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// The header is looked for among so many rows, within so many bytes.
const TOP_ROWS: usize = 50;
const TOP_BYTES: u64 = 1 << 20;

fn csv_reader<R: Read>(bytes: R, separator: u8, quoting: bool) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).quoting(quoting).has_headers(false).flexible(true).from_reader(bytes)
}

/// A row near the top, as one separator splits it.
#[derive(Clone)]
struct Candidate {
    separator: u8,
    /// How many rows precede it.
    above: usize,
    cells: Vec<String>,
    /// How many of the columns it names.
    named: usize,
}

impl Candidate {
    fn filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    /// Whether `other` is one of the two rows above, and has the same shape. A row of data may have a cell such as `text`
    /// too, and that is how it differs from a header under a title.
    fn continues(&self, other: &Self) -> bool {
        let is_just_above =
            self.separator == other.separator && (other.above + 1..=other.above + 2).contains(&self.above);
        is_just_above && self.filled_cells() > 1 && self.filled_cells() == other.filled_cells()
    }
}

/// The header is the first row that names the most of `columns`, with the separator that gives it the most cells.
fn find_header(path: &Path, top: &[u8], columns: &[&str], quoting: bool) -> Result<Candidate> {
    let has_tabs = path.to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with(".tsv");
    let usual = if has_tabs { b'\t' } else { b',' };
    let mut candidates = Vec::new();
    for separator in SEPARATORS {
        for (above, record) in csv_reader(top, separator, quoting).byte_records().flatten().take(TOP_ROWS).enumerate() {
            let cells: Vec<String> = record.iter().map(|cell| String::from_utf8_lossy(cell).into_owned()).collect();
            let named = columns.iter().filter(|column| cells.iter().any(|cell| names(cell, column))).count();
            candidates.push(Candidate { separator, above, cells, named });
        }
    }
    let best =
        candidates.iter().max_by_key(|row| (row.named, Reverse(row.above), row.cells.len(), row.separator == usual));
    let best = best.ok_or_else(|| in_file(path, "it is empty"))?;
    if best.named == 1 && candidates.iter().filter(|row| best.continues(row)).count() == 2 {
        let cells = format!("{:?}", best.cells);
        let remedy = format!("if it is the header, remove the rows above it; if not, {NAMING}");
        return Err(in_file(path, format!("the row {cells:.200} may be the header or data; {remedy}")));
    }
    if best.named > 0 {
        return Ok(best.clone());
    }
    if best.cells.iter().any(|cell| cell.contains(['\0', char::REPLACEMENT_CHARACTER])) {
        return Err(in_file(path, NOT_UTF8));
    }
    let first = format!("{:?}", best.cells);
    Err(in_file(
        path,
        format!("no header has any of {columns:?}, and the first row is {first:.200}; add a header, or {NAMING}"),
    ))
}

/// Keeps what the CSV reader has read, until each row's own bytes are taken.
struct Recorder {
    source: Box<dyn Read>,
    bytes: VecDeque<u8>,
}

impl Read for Recorder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.bytes.len() > MAX_ROW_BYTES {
            return Err(io::Error::other(format!("{TOO_LONG}; is a quote not closed?")));
        }
        let count = self.source.read(buffer)?;
        self.bytes.extend(&buffer[..count]);
        Ok(count)
    }
}

struct Table {
    path: PathBuf,
    reader: csv::Reader<Recorder>,
    separator: u8,
    quoting: bool,
    header: Vec<String>,
    /// The line that the row being read starts on, and the one that the next byte is on.
    row_line: u64,
    line: u64,
    last_byte: u8,
}

pub(super) fn rows(path: &Path, columns: &[&str], quoting: bool) -> Result<RowIterator> {
    let mut source = open(path)?;
    let mut top = Vec::new();
    source.by_ref().take(TOP_BYTES).read_to_end(&mut top).map_err(|cause| in_file(path, cause))?;
    let Candidate { separator, above, .. } = find_header(path, &top, columns, quoting)?;
    let source = Recorder { source: Box::new(io::Cursor::new(top).chain(source)), bytes: VecDeque::new() };
    let reader = csv_reader(source, separator, quoting);
    let mut table =
        Table { path: path.into(), reader, separator, quoting, header: Vec::new(), row_line: 1, line: 1, last_byte: 0 };
    table.read_header(above, columns).map_err(|cause| table.located(&cause))?;
    Ok(Box::new(std::iter::from_fn(move || table.next_row().map_err(|cause| table.located(&cause)).transpose())))
}

impl Table {
    fn located(&self, cause: &crate::Error) -> crate::Error {
        at(place(&self.path, self.row_line), cause)
    }

    fn read_header(&mut self, above: usize, columns: &[&str]) -> Result<()> {
        for _ in 0..above {
            self.next_record()?;
        }
        self.header = self.next_cells()?.unwrap_or_default();
        for column in columns {
            let count = self.header.iter().filter(|cell| names(cell, column)).count();
            require!(count <= 1, "the header has {column:?} {count} times; rename the others");
        }
        Ok(())
    }

    fn next_row(&mut self) -> Result<Option<Row>> {
        while let Some(mut cells) = self.next_cells()? {
            let is_header = cells.len() == self.header.len()
                && cells.len() > 1
                && cells.iter().zip(&self.header).all(|(a, b)| names(a, b));
            let Some(last) = cells.iter().rposition(|cell| !cell.trim().is_empty()).filter(|_| !is_header) else {
                continue;
            };
            let columns = self.header.len();
            let separator = char::from(self.separator);
            require!(
                last < columns,
                "it has {} cells, but the header has {columns}; put a cell that has {separator:?} in quotes",
                last + 1
            );
            cells.resize(columns, String::new());
            let cells = self.header.iter().cloned().zip(cells.into_iter().map(Cell::Text)).collect();
            return Ok(Some(Row { number: self.row_line, cells }));
        }
        Ok(None)
    }

    fn next_cells(&mut self) -> Result<Option<Vec<String>>> {
        let Some((record, written)) = self.next_record()? else { return Ok(None) };
        if self.quoting {
            let remedy = "put the whole cell in quotes and double each quote within it, or pass --no-quoting";
            require!(
                quotes_are_closed(&record, &written),
                "a quote opens a cell and does not close it at its end; {remedy}"
            );
            require!(
                !self.joins_rows(&written),
                "quotes join lines that each look like a row; pass --no-quoting if they are rows"
            );
        }
        record.iter().map(|cell| as_text(cell).ok_or_else(|| invalid(NOT_UTF8))).collect::<Result<_>>().map(Some)
    }

    /// Tabs are rare within a text, so lines that all have a row's tabs are rows that two stray quotes have joined.
    fn joins_rows(&self, written: &[u8]) -> bool {
        let lines: Vec<&[u8]> = written.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty()).collect();
        let is_row = |line: &&[u8]| line.split(|&byte| byte == b'\t').count() == self.header.len();
        self.separator == b'\t' && self.header.len() > 1 && lines.len() > 1 && lines.iter().all(is_row)
    }

    /// A row, and its bytes as they are written. The reader's own line numbers are wrong after blank lines and `\r`.
    fn next_record(&mut self) -> Result<Option<(ByteRecord, Vec<u8>)>> {
        self.row_line = self.line;
        let start = self.reader.position().byte();
        let mut record = ByteRecord::new();
        if !self.reader.read_byte_record(&mut record).map_err(invalid)? {
            return Ok(None);
        }
        let length = (self.reader.position().byte() - start) as usize;
        let mut written: Vec<u8> = self.reader.get_mut().bytes.drain(..length).collect();
        let blank = written.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.count_lines(&written[..blank]);
        self.row_line = self.line;
        written.drain(..blank);
        self.count_lines(&written);
        Ok(Some((record, written)))
    }

    fn count_lines(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.line += u64::from(byte == b'\r' || byte == b'\n' && self.last_byte != b'\r');
            self.last_byte = byte;
        }
    }
}

/// The reader takes a stray quote at the start of a cell for the start of a quoted one, and joins the rows up to the next.
/// That shows when the cell is written out again.
fn quotes_are_closed(record: &ByteRecord, mut written: &[u8]) -> bool {
    record.iter().all(|cell| {
        let mut expected = cell.to_vec();
        if written.starts_with(b"\"") {
            let doubled = cell.iter().flat_map(|&byte| std::iter::repeat_n(byte, 1 + usize::from(byte == b'"')));
            expected = [b'"'].into_iter().chain(doubled).chain([b'"']).collect();
        }
        let is_same = written.starts_with(&expected);
        written = written.get(expected.len() + 1..).unwrap_or_default();
        is_same
    })
}
