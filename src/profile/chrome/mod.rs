//! The trace file: Chrome's JSON format, with a header of ours.
//!
//! Each record is a slice whose category is its kind. Enqueues, arrows, counters and the names of lanes follow from
//! the records, and are there for viewers alone.

mod read;
mod window;
mod write;

pub(super) use read::read;
pub(super) use write::write;

const VERSION: u32 = 2;

/// The value of the key `consort`.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Header {
    version: u32,
    began_unix_us: u64,
    records: usize,
    dropped: u64,
    overwritten: u64,
    reason: String,
    peaks: Vec<super::Peak>,
}

/// A member of the list `consortTensors`: a tensor that was made before the first record of its device.
#[derive(serde::Serialize, serde::Deserialize)]
struct EarlierTensor<R> {
    rank: u32,
    name: super::record::Text,
    args: R,
}
