//! Modules and layers, with PyTorch's parameter names, layouts and initializers.
//!
//! A model is a plain struct of layers with a `forward` method of its own. [`module!`](crate::module) lists its
//! fields, which makes it a [`Module`]: something that can be trained, moved, saved and loaded.

mod attention;
mod kv_cache;
mod layers;
mod lora;
mod module;
mod norms;
mod parts;
mod quantize;
mod state;
mod unlisted;
mod weights;

pub use attention::MultiHeadAttention;
pub use kv_cache::KvCache;
pub use layers::{Conv1d, Conv2d, Dropout, Embedding, Linear};
pub use lora::Lora;
pub use module::Module;
pub use norms::{BatchNorm2d, LayerNorm, RmsNorm};
pub use parts::{Parts, PartsMut};
pub use quantize::{QuantizationReport, QuantizedLayer};
pub use state::{Buffer, Mode, Param, ParamId};
pub(crate) use unlisted::audited_clone;
pub use weights::{LoadOptions, LoadReport, Misfit};
