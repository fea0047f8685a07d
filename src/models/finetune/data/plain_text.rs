//! Plain text, which is tokenized a piece at a time.

use std::io::Read;
use std::path::Path;

use super::row::{open, place};
use crate::Result;
use crate::models::Tokenizer;
use crate::models::errors::{at, in_file, invalid};
use crate::models::files::{NOT_UTF8, as_text};

/// The file is read this many bytes at a time.
const PIECE: u64 = 64 << 10;
/// A text that has no space between two words within so many bytes is cut elsewhere, which may change a token there.
const MAX_PIECE: usize = 4 << 20;

/// Calls `take` with the tokens of each piece. Together they are those of the whole text, without special ones. Unless
/// the text `is_certain` to be plain, JSON Lines under another name are refused.
pub(super) fn tokenize(
    path: &Path,
    tokenizer: &Tokenizer,
    is_certain: bool,
    take: &mut dyn FnMut(&[u32]) -> Result<()>,
) -> Result<()> {
    let mut source = open(path)?;
    // Some tokenizers put a space before a text, so a later piece is tokenized behind a letter.
    let anchor = tokenizer.ids("a")?;
    let mut unread = Vec::new();
    let mut line = 1;
    let mut is_first = true;
    loop {
        let is_last = source.by_ref().take(PIECE).read_to_end(&mut unread).map_err(|cause| in_file(path, cause))? == 0;
        let text = unread.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let readable = text.find('\0').unwrap_or(text.len());
        // Up to three bytes at the end may be the start of a character.
        if readable < text.len() || unread.len() - readable > if is_last { 0 } else { 3 } {
            let line = line + text[..readable].matches('\n').count() as u64;
            return Err(at(place(path, line), &invalid(NOT_UTF8)));
        }
        let is_object =
            |line: &str| line.starts_with('{') && serde_json::from_str::<serde::de::IgnoredAny>(line).is_ok();
        if is_first && !is_certain && text.lines().next().is_some_and(is_object) {
            return Err(in_file(path, "its first line is a JSON object; end its name in .jsonl, or pass --plain-text"));
        }
        let end = if is_last { text.len() } else { cut(text) };
        let piece = as_text(&unread[..end]).unwrap_or_default();
        unread.drain(..end);
        line += piece.matches('\n').count() as u64;
        if is_first || !piece.starts_with(' ') {
            take(&tokenizer.ids(&piece)?)?;
        } else {
            let ids = tokenizer.ids(&["a", &piece].concat())?;
            match ids.strip_prefix(&anchor[..]) {
                Some(own) => take(own)?,
                None => take(&tokenizer.ids(&piece)?)?,
            }
        }
        is_first &= piece.is_empty();
        if is_last {
            return Ok(());
        }
    }
}

/// How many bytes of a text can be tokenized without what follows: up to its last space between two words.
fn cut(text: &str) -> usize {
    let is_between_words = |&space: &usize| {
        text[..space].ends_with(char::is_alphanumeric) && text[space + 1..].starts_with(char::is_alphanumeric)
    };
    let forced = || if text.len() < MAX_PIECE { 0 } else { text.strip_suffix('\r').unwrap_or(text).len() };
    text.rmatch_indices(' ').map(|(space, _)| space).find(is_between_words).unwrap_or_else(forced)
}
