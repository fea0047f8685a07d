//! What is served, and the server's settings.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::time::Duration;

use ring::digest::{Digest, SHA256, digest};
use subtle::ConstantTimeEq;

use super::invalid;
use crate::models::TextGeneratorOptions;
use crate::{DType, Device, Error, Priority, Result, Scheme};

/// The longest of the server's time limits.
const DAY: Duration = Duration::from_secs(86_400);
const MAX_CAPACITY: usize = 1 << 20;

/// What a model is served for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelKind {
    /// Chat and completions.
    Generation,
    /// Embeddings.
    Embedding,
    /// Reranking, by a classifier with one output. Such a model is served for classification too.
    Reranking,
    /// The labels of texts.
    Classification,
}

/// A model for a [`Server`](super::Server).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServedModel {
    /// A name on the Hugging Face hub, a folder or a GGUF file. Requests call the model by this, or by its last part.
    pub source: String,
    /// By default it follows from the model's files.
    pub kind: Option<ModelKind>,
    /// That of the requests that name none.
    pub priority: Priority,
}

impl ServedModel {
    /// A model of normal priority.
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), kind: None, priority: Priority::Normal }
    }
}

/// The secret that requests must bear, as `Authorization: Bearer KEY`. Make one with `parse`. Only its hash is kept.
#[derive(Clone)]
pub struct ApiKey(Digest);

impl ApiKey {
    /// The time that this takes tells nothing of the key, nor of its length.
    pub(super) fn matches(&self, offered: &[u8]) -> bool {
        digest(&SHA256, offered).as_ref().ct_eq(self.0.as_ref()).into()
    }
}

impl FromStr for ApiKey {
    type Err = Error;

    fn from_str(key: &str) -> Result<Self> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(invalid("an API key must be ASCII letters, digits or punctuation, and not empty"));
        }
        Ok(Self(digest(&SHA256, key.as_bytes())))
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ApiKey").finish_non_exhaustive()
    }
}

/// The settings of a [`Server`](super::Server). The defaults are those of `consort serve`, on the CPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// The address to listen on.
    pub host: IpAddr,
    /// The port, or 0 for any that is free.
    pub port: u16,
    /// With a key, every route but `/health` needs it.
    pub api_key: Option<ApiKey>,
    /// Each gets a copy of every model.
    pub devices: Vec<Device>,
    /// What the models compute in. Weights that are packed in their file stay so.
    pub dtype: DType,
    /// Quantizes the weights as they are loaded.
    pub quantize: Option<Scheme>,
    /// The settings of the language models.
    pub generation: TextGeneratorOptions,
    /// How many requests of each priority may be in progress. A request counts once for each choice.
    pub capacity: usize,
    /// The most requests in a batch to embed, rerank or classify. A request of many texts counts once for each part of
    /// about 256 tokens.
    pub batch_size: usize,
    /// How long such a request may wait for others to join its batch.
    pub batch_delay: Duration,
    /// How long a request may take. By default it is 2 minutes, and 10 for generation.
    pub timeout: Option<Duration>,
    /// The most open connections; fewer, if the process may not open so many files.
    pub connections: usize,
    /// How long the server waits for a client to send or to read, before it drops the connection.
    pub idle_timeout: Duration,
    /// Whether token ids are taken as input. They must be the model's own, which those of OpenAI's clients are not.
    pub accept_token_ids: bool,
    /// Whether a special token that a request spells out becomes that token.
    pub parse_special_tokens: bool,
    /// Whether `/v1/embeddings` ignores the parameters that it does not know, in place of refusing them.
    pub ignore_unknown_parameters: bool,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            host: Ipv4Addr::LOCALHOST.into(),
            port: 8080,
            api_key: None,
            devices: vec![Device::default()],
            dtype: DType::F32,
            quantize: None,
            generation: TextGeneratorOptions::default(),
            capacity: 256,
            batch_size: 16,
            batch_delay: Duration::ZERO,
            timeout: None,
            connections: 1024,
            idle_timeout: Duration::from_secs(30),
            accept_token_ids: false,
            parse_special_tokens: false,
            ignore_unknown_parameters: false,
        }
    }
}

impl ServerOptions {
    pub(super) fn check(&self) -> Result<()> {
        for (name, count) in [("capacity", self.capacity), ("number of connections", self.connections)] {
            if !(1..=MAX_CAPACITY).contains(&count) {
                return Err(invalid(format!("the {name} must be from 1 to {MAX_CAPACITY}, not {count}")));
            }
        }
        match self.timeout.into_iter().chain([self.idle_timeout]).find(|&limit| limit.is_zero() || limit > DAY) {
            Some(limit) => Err(invalid(format!("a timeout must be above 0 and at most a day, not {limit:?}"))),
            None => Ok(()),
        }
    }

    pub(super) fn timeout_of(&self, kind: ModelKind) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(if kind == ModelKind::Generation { 600 } else { 120 }))
    }
}
