//! The fields of spans as one text, such as `index=3 route="/v1/chat"`. A value that could be misread is quoted.

use std::borrow::Cow;
use std::fmt::{self, Write};

use tracing::field::{Field, Visit};

/// The most that is kept of the fields of a span and of those around it, in bytes.
const MAX_FIELDS: usize = 1024;
/// A value with one of these is quoted.
const SPECIAL: [char; 3] = [' ', '=', '"'];

/// Text that refuses to grow past the limit, which ends the formatting of a large value.
pub(super) struct FieldWriter {
    pub text: String,
    /// Where the fields begin.
    pub start: usize,
}

impl Write for FieldWriter {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = text.floor_char_boundary((self.start + MAX_FIELDS).saturating_sub(self.text.len()));
        self.text.push_str(&text[..room]);
        if room == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

impl FieldWriter {
    fn add(&mut self, field: &Field, value: fmt::Arguments, is_text: bool) {
        let separator = if self.text.len() == self.start { "" } else { " " };
        let name = field.name();
        let name = if name.contains(SPECIAL) { &name.replace(SPECIAL, "_") } else { name };
        if [separator, name, "="].into_iter().try_for_each(|text| self.write_str(text)).is_err() {
            return;
        }
        let start = self.text.len();
        let _ = self.write_fmt(value);
        if is_text || self.text[start..].contains(SPECIAL) {
            let value = self.text.split_off(start);
            self.text += &serde_json::Value::from(value).to_string();
        }
    }
}

impl Visit for FieldWriter {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, format_args!("{value}"), true);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format_args!("{value:?}"), false);
    }
}

/// Each field's name and value, the outermost span's first.
pub(super) fn parse(mut text: &str) -> impl Iterator<Item = (&str, Cow<'_, str>)> {
    std::iter::from_fn(move || {
        let (name, rest) = text.split_once('=')?;
        let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
        let (value, length) = match rest.starts_with('"').then(|| strings.next()).flatten() {
            Some(Ok(value)) => (Cow::Owned(value), strings.byte_offset()),
            // Format 1 did not quote a value with spaces, so it runs up to the next name.
            _ => {
                let length = rest.find('=').and_then(|next| rest[..next].rfind(' ')).unwrap_or(rest.len());
                (Cow::Borrowed(&rest[..length]), length)
            }
        };
        text = &rest[length..];
        Some((name.trim_start(), value))
    })
}

/// The value in the innermost span that has this field.
pub(super) fn value<'a>(text: &'a str, field: &str) -> Option<Cow<'a, str>> {
    parse(text).filter(|(name, _)| *name == field).last().map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_taken_for_another_field() {
        let text = r#"index=1 user="a \" index=9" size=[2, 3] index=4 empty="" last=x"#;
        let values = ["index", "user", "size", "empty", "last", "absent"].map(|field| value(text, field));
        let wanted = [Some("4"), Some("a \" index=9"), Some("[2, 3]"), Some(""), Some("x"), None];
        assert_eq!(values.each_ref().map(Option::as_deref), wanted);
    }
}
