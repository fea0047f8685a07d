//! Decoding tokens as they come, up to a stop string.

use crate::Result;
use crate::models::Tokenizer;
use crate::models::errors::require;

/// Bytes that are still no character after this many tokens never will be.
const MAX_PENDING: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

/// Turns tokens into text that is safe to show: whole characters, and nothing of a stop string or after one.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    stop: Vec<String>,
    /// A decoder may strip the space at the start of a text, so new tokens are decoded behind these, which are a letter's.
    anchor: Vec<u32>,
    anchor_characters: usize,
    /// The tokens that end within a character.
    pending: Vec<u32>,
    /// The text that may be the start of a stop string.
    held: String,
    is_stopped: bool,
}

impl Detokenizer {
    /// # Errors
    ///
    /// If a stop string is empty, or longer than 1,024 bytes.
    pub fn new(tokenizer: &Tokenizer, stop: &[String]) -> Result<Self> {
        let are_possible = stop.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len()));
        require!(are_possible, "a stop string must have from 1 to {MAX_STOP_BYTES} bytes");
        let anchor = tokenizer.ids("a")?;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            stop: stop.to_vec(),
            anchor_characters: tokenizer.decode(&anchor)?.chars().count(),
            anchor,
            pending: Vec::new(),
            held: String::new(),
            is_stopped: false,
        })
    }

    /// Takes the next token, and gives the text that can now be shown.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.pending.push(token);
        self.release(false)
    }

    /// Gives the text that has been held back, since no more tokens will come.
    pub fn flush(&mut self) -> Result<String> {
        self.release(true)
    }

    /// Whether the text has reached a stop string.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    fn release(&mut self, is_last: bool) -> Result<String> {
        if self.is_stopped {
            return Ok(String::new());
        }
        let decoded = self.tokenizer.decode(&[&self.anchor[..], &self.pending].concat())?;
        if is_last || !decoded.ends_with(char::REPLACEMENT_CHARACTER) || self.pending.len() >= MAX_PENDING {
            self.held.extend(decoded.chars().skip(self.anchor_characters));
            self.pending.clear();
        }
        let stop = self.stop.iter().filter_map(|stop| self.held.find(stop)).min();
        self.is_stopped = stop.is_some();
        let may_begin_stop =
            |&start: &usize| !is_last && self.stop.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let end = stop.or_else(|| self.held.char_indices().map(|(start, _)| start).find(may_begin_stop));
        Ok(self.held.drain(..end.unwrap_or(self.held.len())).collect())
    }
}
