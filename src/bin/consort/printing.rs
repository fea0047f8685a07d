//! Printing a file's text so that it cannot steer the terminal.

use std::io::{self, BufWriter, Write, stdout};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// Whether a character could steer the terminal or hide text: a control, a format character such as those that reverse
/// the direction of writing, or an unusual space.
fn is_unprintable(c: char) -> bool {
    // Rust escapes those, and quotes. It escapes a combining mark only at the start of a string, hence the space.
    !matches!(c, ' '..='~') && String::from_iter([' ', c]).escape_debug().count() > 2
}

/// The text, with Rust's escapes for its unprintable characters.
pub(crate) fn printable(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { escaped.extend(c.escape_debug()) } else { escaped.push(c) }
    }
    escaped
}

/// Prints a value as one line of JSON. The text is written as it is made, so it takes no memory.
pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut output = BufWriter::new(stdout().lock());
    value.serialize(&mut Serializer::with_formatter(&mut output, PrintableJson))?;
    writeln!(output)?;
    output.flush()
}

/// Compact JSON, with JSON's own escapes for unprintable characters, so that the value stays the same.
struct PrintableJson;

impl Formatter for PrintableJson {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, writer: &mut W, fragment: &str) -> io::Result<()> {
        for c in fragment.chars() {
            if is_unprintable(c) {
                c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(writer, "\\u{unit:04x}"))?;
            } else {
                writer.write_all(c.encode_utf8(&mut [0; 4]).as_bytes())?;
            }
        }
        Ok(())
    }

    /// Readers parse numbers as `f64`, so these digits give them the exact value.
    fn write_f32<W: ?Sized + Write>(&mut self, writer: &mut W, value: f32) -> io::Result<()> {
        self.write_f64(writer, value.into())
    }
}
