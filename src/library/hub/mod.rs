//! Fetching a model's files from the Hugging Face hub into the cache that Python's client uses.
//!
//! A file appears in the cache only when it is whole and has the size and the hash that the hub gave. The `hf-hub` crate
//! is not used because it checks neither, cannot resume, and refuses mirrors that send no ETag.

mod cache;
mod download;
mod http;
mod settings;

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;

use cache::{Cache, as_commit};
use download::Description;
use http::{Answers, Failure, Outcome};
use url::Url;

use super::choice::USUAL;
use super::hub_name::HubName;
use super::source::Lookup;
use crate::Result;
use crate::error::error;

const MAX_LISTING: u64 = 64 << 20;

/// One revision of a model.
#[derive(Clone, Debug)]
pub(super) struct Repository {
    model: String,
    commit: String,
    cache: Cache,
}

/// What the hub's API says of a revision. Mirrors often do not have it.
#[derive(serde::Deserialize)]
struct Listing {
    sha: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(serde::Deserialize)]
struct Sibling {
    rfilename: String,
}

fn file_address(model: &str, revision: &str, file: &str) -> Outcome<Url> {
    http::address(model.split('/').chain(["resolve", revision]).chain(file.split('/')))
}

fn ask(method: &str, url: &Url) -> Outcome<Answers> {
    http::retry(|| http::request(method, url, 0), || 0)
}

fn listing(model: &str, revision: &str) -> Option<Listing> {
    let url =
        http::address(["api", "models"].into_iter().chain(model.split('/')).chain(["revision", revision])).ok()?;
    let body = ask("GET", &url).ok()?.last.into_reader().take(MAX_LISTING);
    serde_json::from_reader(std::io::BufReader::new(body)).ok()
}

/// The commit that a revision is at. The hub names it with any file, even an absent one; a mirror, with one that it has.
fn resolve(name: &HubName, revision: &str) -> Outcome<String> {
    let probes = name.file.map_or_else(|| ["config.json"].into_iter().chain(USUAL).collect(), |file| vec![file]);
    let mut refusal = format!("it has none of {probes:?}");
    for file in probes {
        let answers = ask("HEAD", &file_address(name.model, revision, file)?)?;
        if let Some(commit) = answers.header("x-repo-commit").and_then(as_commit) {
            return Ok(commit);
        }
        if answers.last.status() != 404 {
            let what = if answers.last.content_type() == "text/html" { "is a web page, and " } else { "" };
            refusal = format!("its answer {what}names no revision");
            break;
        }
    }
    listing(name.model, revision).and_then(|listing| as_commit(&listing.sha)).ok_or(Failure::Lasting(refusal))
}

impl Repository {
    /// The commit that the cache has for the revision, or else the one that the revision is at now.
    pub(super) fn open(name: &HubName) -> Result<Self> {
        let open = || -> Outcome<Self> {
            let cache = Cache::of(name.model)?;
            let revision = name.revision.unwrap_or("main");
            let commit = match as_commit(revision).or_else(|| cache.read_ref(revision)) {
                Some(commit) => commit,
                None => {
                    resolve(name, revision).and_then(|commit| cache.write_ref(revision, &commit).map(|()| commit))?
                }
            };
            Ok(Self { model: name.model.into(), commit, cache })
        };
        open().map_err(|cause| error!(File, "{name} is no file or folder, and the hub did not give it: {cause}"))
    }

    pub(super) fn snapshot(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The names of all its files, if the hub lists them.
    pub(super) fn file_names(&self) -> Option<BTreeSet<String>> {
        Some(listing(&self.model, &self.commit)?.siblings.into_iter().map(|file| file.rfilename).collect())
    }

    /// Whether the cache has a note that the model lacks a file.
    pub(super) fn lacks(&self, file: &str) -> bool {
        self.cache.is_absent(&self.commit, file)
    }

    /// Whether the hub says that the model has no such file. Nothing is downloaded.
    pub(super) fn denies(&self, file: &str) -> bool {
        let answers = || ask("HEAD", &file_address(&self.model, &self.commit, file)?);
        self.lacks(file) || answers().is_ok_and(|answers| answers.last.status() == 404)
    }

    /// Fetches a file that is not in the snapshot, if the model has it.
    pub(super) fn fetch(&self, file: &str) -> Result<Lookup> {
        match self.try_fetch(file) {
            Ok(lookup) => Ok(lookup),
            Err(Failure::Unreachable(_)) if self.lacks(file) => Ok(Lookup::Absent),
            Err(Failure::Unreachable(cause)) if self.snapshot().is_dir() => Ok(Lookup::Unknown(cause)),
            Err(cause) => Err(error!(File, "the hub did not give {} of {}: {cause}", file.escape_debug(), self.model)),
        }
    }

    fn try_fetch(&self, file: &str) -> Outcome<Lookup> {
        let url = file_address(&self.model, &self.commit, file)?;
        let answers = ask("HEAD", &url)?;
        if answers.last.status() == 404 {
            // A 404 without the hub's own code may be a proxy's passing mistake, so it is not remembered.
            if answers.last.header("x-error-code") == Some("EntryNotFound") {
                self.cache.note_absent(&self.commit, file);
            }
            return Ok(Lookup::Absent);
        }
        self.cache.add(&self.commit, file, &url, &Description::of(&answers))?;
        Ok(Lookup::Found(self.snapshot().join(file)))
    }
}
