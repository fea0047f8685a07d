//! Modules and layers, with PyTorch's parameter names, layouts and initializers.
//!
//! A model is a plain struct of layers with a `forward` method of its own. [`module!`](crate::module) lists its
//! fields, which makes it a [`Module`]: something that can be trained, moved, saved and loaded.

mod attention;
mod batch_norm;
pub mod init;
mod kv_cache;
mod layer_scope;
mod layers;
mod lora;
mod module;
mod norms;
mod paged;
mod parts;
mod quantize;
mod recurrent;
mod sequential;
mod state;
mod unlisted;
mod weights;

pub use attention::MultiHeadAttention;
pub use batch_norm::{BatchNorm1d, BatchNorm2d};
pub use kv_cache::KvCache;
pub use layer_scope::LayerScope;
pub use layers::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, Dropout, Embedding, Linear};
pub use lora::Lora;
pub use module::Module;
pub use norms::{GroupNorm, LayerNorm, RmsNorm};
pub use paged::{KvSequence, PagedKvCache, PagedKvOptions, PagedKvStatus, PagedStep};
pub use parts::{Parts, PartsMut};
pub use quantize::{QuantizationReport, QuantizedLayer};
pub use recurrent::{Gru, Lstm, RnnOptions};
pub use sequential::{Forward, Sequential};
pub use state::{Buffer, Mode, Param, ParamId};
pub(crate) use unlisted::audited_clone;
pub use weights::{LoadOptions, LoadReport, Misfit};
