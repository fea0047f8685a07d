//! What sets one architecture of text apart from another.

use super::{decoders, encoders};
use crate::Result;
use crate::models::Config;
use crate::models::errors::invalid;
use crate::models::family::Family;
use crate::models::layers::{BlockSettings, Rope};

/// What an architecture calls the layers outside its blocks.
#[derive(Debug)]
pub(super) struct Names {
    pub words: &'static str,
    pub positions: &'static str,
    /// A decoder's norm follows its blocks, and an encoder's precedes them.
    pub norm: &'static str,
}

#[derive(Clone, Debug)]
pub(in crate::models) enum Positions {
    /// A table with this many rows.
    Learned(usize),
    /// A table in which the padding token has the row of its own id, and the other tokens count on from the next row.
    AfterPadding {
        rows: usize,
        padding: usize,
    },
    Rotary(Rope),
}

impl Positions {
    /// The most tokens that a text may have.
    pub(in crate::models) fn context(&self) -> usize {
        match self {
            Self::Learned(rows) => *rows,
            Self::AfterPadding { rows, padding } => rows.saturating_sub(padding + 1),
            Self::Rotary(rope) => rope.context,
        }
    }
}

#[derive(Debug)]
pub(in crate::models) struct Settings {
    pub(super) names: &'static Names,
    pub(super) vocabulary: usize,
    /// The token whose embedding gets no gradient from being looked up.
    pub(super) padding: Option<i64>,
    pub positions: Positions,
    /// How many types of token there are, such as the first and the second text of a pair.
    pub(super) types: Option<usize>,
    /// The rows of MPNet's table of biases for the distance between two tokens.
    pub(super) distance_buckets: Option<usize>,
    /// That of the embeddings.
    pub(super) dropout: f64,
    pub blocks: Vec<BlockSettings>,
}

impl Settings {
    pub(in crate::models) fn read(config: &Config) -> Result<Self> {
        match config.family {
            Family::Gpt2 => decoders::gpt2(config),
            Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 => decoders::llama(config),
            Family::Bert | Family::Roberta | Family::XlmRoberta | Family::MpNet => encoders::bert(config),
            Family::DistilBert => encoders::distilbert(config),
            Family::ResNet | Family::Vit => {
                Err(invalid(format!("{} is a model of images, not of text", config.model_type())))
            }
        }
    }
}
