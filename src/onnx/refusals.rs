//! Collecting what a file has and Consort lacks, so that one error can list it all.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::errors::require;
use crate::Result;

/// A name from the file is cut to so many characters.
const MAX_NAME: usize = 200;
/// An error lists no more kinds of thing that are lacking.
const MAX_LISTED: usize = 100;

/// Each thing that is lacking has the first place that it is in, and the number of places.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<String, (String, usize)>);

impl Refusals {
    pub(super) fn add(&mut self, what: String, place: &str) {
        self.0.entry(shortened(&what).to_string()).or_insert_with(|| (shortened(place).to_string(), 0)).1 += 1;
    }

    pub(super) fn check(&self) -> Result<()> {
        let described = |(what, (place, count)): (&String, &(String, usize))| match count {
            1 => format!("{what} (in {place:?})"),
            _ => format!("{what} (in {place:?} and {} more)", count - 1),
        };
        let mut listed: Vec<String> = self.0.iter().take(MAX_LISTED).map(described).collect();
        listed.extend((self.0.len() > MAX_LISTED).then(|| format!("and {} more", self.0.len() - MAX_LISTED)));
        require!(listed.is_empty(), File, "Consort does not support {}", listed.join("; "));
        Ok(())
    }
}

pub(super) fn shortened(name: &str) -> Arc<str> {
    name.chars().take(MAX_NAME).collect::<String>().into()
}
