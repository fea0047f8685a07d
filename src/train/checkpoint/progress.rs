//! The user's own value in a checkpoint, such as a position in the data or the best loss so far.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{ensure, error};

/// A safetensors file can be written with a header of any size, but not read with one of over 100 MB.
const MAX_BYTES: usize = 90_000_000;

/// The value twice. JSON can be read by people and by every release, but has no infinity or NaN; CBOR keeps every bit.
#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    progress: String,
    /// The first release did not write it.
    #[serde(default)]
    progress_cbor: Vec<u8>,
}

impl Progress {
    pub(super) fn of(value: &impl Serialize) -> Result<Self> {
        let refusal = |cause: &dyn std::fmt::Display| error!(Invalid, "cannot save the progress: {cause}");
        let progress = serde_json::to_string(value).map_err(|cause| refusal(&cause))?;
        let mut progress_cbor = Vec::new();
        ciborium::into_writer(value, &mut progress_cbor).map_err(|cause| refusal(&cause))?;
        // A value that is nested too deeply can be written, but not read.
        ciborium::from_reader::<IgnoredAny, _>(&progress_cbor[..]).map_err(|cause| refusal(&cause))?;
        let both = Self { progress, progress_cbor };
        // The header holds the state as a JSON string, inside JSON.
        let stored = serde_json::to_string(&both).and_then(|state| serde_json::to_string(&state));
        let bytes = stored.map_err(|cause| refusal(&cause))?.len();
        ensure!(
            bytes <= MAX_BYTES,
            Invalid,
            "cannot save the progress: it takes {bytes} bytes, past the limit of 90 MB"
        );
        Ok(both)
    }

    /// JSON also serves a type that differs from the one that was saved, such as `f64` for `u32`.
    pub(super) fn value<P: DeserializeOwned>(&self) -> serde_json::Result<P> {
        ciborium::from_reader(&self.progress_cbor[..]).or_else(|_| serde_json::from_str(&self.progress))
    }
}
