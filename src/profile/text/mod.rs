//! Answers as text for a terminal: what their tables have in common.

mod answers;
mod summary;

use std::fmt::{self, Display, Formatter};

use super::{Holding, Row};

const ROWS: usize = 12;

pub(super) struct Seconds(pub f64);

impl Display for Seconds {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            0.0 => f.write_str("0"),
            ..1e-3 => write!(f, "{:.1} µs", self.0 * 1e6),
            ..1.0 => write!(f, "{:.1} ms", self.0 * 1e3),
            seconds => write!(f, "{seconds:.2} s"),
        }
    }
}

pub(super) struct Bytes(pub u64);

impl Display for Bytes {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        bytesize::ByteSize(self.0).fmt(f)
    }
}

/// Text from a trace, with nothing left in it that a terminal would act on.
fn plain(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}

/// A heading that ends in a space belongs to a column of text; the others are of numbers. A column with nothing in it
/// is left out.
fn table<const N: usize>(
    f: &mut Formatter,
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) -> fmt::Result {
    let (count, limit) = (rows.len(), f.precision().unwrap_or(ROWS));
    let lines: Vec<[String; N]> = [headings.map(|heading| heading.trim().into())]
        .into_iter()
        .chain(rows.take(limit))
        .map(|row: [String; N]| row.map(|cell| plain(&cell)))
        .collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0).min(200));
    let used: Vec<usize> = (0..N).filter(|&column| lines[1..].iter().any(|line| !line[column].is_empty())).collect();
    if used.is_empty() {
        return Ok(());
    }
    writeln!(f)?;
    for line in &lines {
        let cell = |column: usize| match (&line[column], widths[column]) {
            (text, width) if headings[column].ends_with(' ') => format!("{text:<width$}"),
            (text, width) => format!("{text:>width$}"),
        };
        writeln!(f, "{}", used.iter().copied().map(cell).collect::<Vec<_>>().join("  ").trim_end())?;
    }
    if count > limit { writeln!(f, "and {} more", count - limit) } else { Ok(()) }
}

fn share(part: f64, whole: f64) -> String {
    format!("{:.1}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// Nothing for a time that is zero.
fn time(seconds: f64) -> String {
    if seconds > 0.0 { Seconds(seconds).to_string() } else { String::new() }
}

fn count(count: u64) -> String {
    if count > 0 { count.to_string() } else { String::new() }
}

/// Rows of work, with their shares of their sum.
fn work_table(f: &mut Formatter, heading: &str, rows: &[Row]) -> fmt::Result {
    let busy: f64 = rows.iter().map(|row| row.self_seconds).sum();
    let rate = |rate: f64| if rate > 0.0 { format!("{rate:.2}") } else { String::new() };
    let cells = |row: &Row| {
        let of_peak = row.of_peak.zip(row.bound).map(|(share, bound)| format!("{:.0}% of {bound}", 100.0 * share));
        [
            row.name.clone(),
            count(row.span_count),
            time(row.span_seconds),
            row.calls.to_string(),
            Seconds(row.self_seconds).to_string(),
            share(row.self_seconds, busy),
            rate(row.gflops),
            rate(row.gigabytes_per_second),
            of_peak.unwrap_or_default(),
            row.clocks.join(", "),
        ]
    };
    let headings =
        [heading, "Count", "Duration", "Operations", "Device time", "Share", "GFLOP/s", "GB/s", "Of peak", "Clock "];
    table(f, headings, rows.iter().map(cells))
}

fn holdings_table(f: &mut Formatter, heading: &str, holdings: &[Holding]) -> fmt::Result {
    let cells = |held: &Holding| {
        let name = if held.parameter.is_empty() { &held.operation } else { &held.parameter };
        [
            name.clone(),
            held.tensor.clone(),
            count(held.count),
            Bytes(held.bytes).to_string(),
            held.job.clone(),
            held.line.clone(),
        ]
    };
    table(f, [heading, "Tensor ", "Count", "Size", "Job ", "Line "], holdings.iter().map(cells))?;
    let parameters = holdings.iter().filter(|held| !held.parameter.is_empty());
    match parameters.fold(0, |sum: u64, held| sum.saturating_add(held.bytes)) {
        0 => Ok(()),
        bytes => writeln!(f, "Parameters hold {} in all", Bytes(bytes)),
    }
}
