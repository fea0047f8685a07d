//! Quantization schemes, and how their rows lie in bytes. docs/quantization.md has the formats.
//!
//! Blocks run along a tensor's last dimension, and each row is packed by itself. An element is
//! `code * scale - minimum`, times the tensor's one *factor* if its scheme has any. Nothing here knows of devices.

pub(crate) mod codebook;
pub(crate) mod encode;
#[cfg(any(test, feature = "wgpu", feature = "cuda", feature = "tch"))]
pub(crate) mod formula;
mod scale;
mod scheme;
pub(crate) mod unpack;

pub(crate) use scale::{Halves, ScaleType};
pub use scheme::Scheme;
pub(crate) use scheme::{Code, Format, Gguf, Plain, Span};
