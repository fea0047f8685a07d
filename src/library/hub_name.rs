//! The names of models and files on the Hugging Face hub.

use std::fmt;
use std::path::Path;

use super::file::has_ending;
use super::{choice, index};

/// `owner/name`, with a `/file`, an `@revision`, or both in either order.
#[derive(Debug, PartialEq)]
pub(super) struct HubName<'a> {
    pub model: &'a str,
    pub revision: Option<&'a str>,
    pub file: Option<&'a str>,
}

impl<'a> HubName<'a> {
    /// Gives nothing for text that looks like a mistyped path, which should not go to the network.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let (path, revision) = text.split_once('@').map_or((text, None), |(path, rest)| (path, Some(rest)));
        if !is_plain(path) || !revision.is_none_or(is_plain) {
            return None;
        }
        match (split_after(path, 2), revision) {
            (Some((model, file)), _) => {
                (is_file(file) && !Path::new(model).exists()).then_some(Self { model, revision, file: Some(file) })
            }
            (None, None) => (!is_file(path)).then_some(Self { model: path, revision, file: None }),
            (None, Some(rest)) => {
                // Pull requests and conversions have revisions such as `refs/pr/1`.
                let segments = if rest.starts_with("refs/") { 3 } else { 1 };
                let both = split_after(rest, segments).filter(|(_, file)| is_file(file));
                let revision = both.map_or(rest, |(revision, _)| revision);
                Some(Self { model: path, revision: Some(revision), file: both.map(|(_, file)| file) })
            }
        }
    }
}

impl fmt::Display for HubName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.model)?;
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))?;
        self.file.iter().try_for_each(|file| write!(f, "/{file}"))
    }
}

fn is_plain(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_allowed))
}

fn is_file(name: &str) -> bool {
    choice::is_weights(name) || index::is_index(Path::new(name)) || has_ending(Path::new(name), &["onnx"])
}

/// The first so many segments, and the rest.
fn split_after(text: &str, segments: usize) -> Option<(&str, &str)> {
    text.match_indices('/').nth(segments - 1).map(|(slash, _)| (&text[..slash], &text[slash + 1..]))
}
