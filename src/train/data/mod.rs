//! Batches from data sets and from streams. What a batch holds depends on its position alone, so neither the number of
//! threads nor a restart changes it.

mod loader;
mod order;
mod shuffle_buffer;
mod stream;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use loader::{DataLoader, Dataset, Position};
pub use stream::{StreamLoader, StreamPosition};

use crate::{Error, ErrorKind, Result};

/// How many finished batches a thread may hold.
const AHEAD: usize = 2;

/// Runs a user's code that reads or collates, and makes an error of its panic.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(ErrorKind::Invalid, "the data set or its collation", &*panic)))
}
