//! Where tensors come from: [`TensorLibrary`], its kinds, and the file formats.
//!
//! | Library | Holds |
//! | --- | --- |
//! | [`MemoryLibrary`] | Tensors that exist |
//! | [`LazyLibrary`] | Builders, which run when they are first asked |
//! | [`FileLibrary`] | Safetensors, GGUF, PyTorch or NumPy files, on disk or on the Hugging Face hub |
//! | [`Collection`] | Other libraries |
//!
//! ```
//! use consort::library::{MemoryLibrary, Query, TensorLibrary};
//! use consort::{Device, Tensor};
//!
//! let library = MemoryLibrary::new();
//! library.insert("head.bias", Tensor::arange(0, 3, 1, Device::default()))?;
//! let bias = library.query_blocking(&Query::route(["head", "bias"]))?.unwrap();
//! assert_eq!(bias.to_vec::<i64>()?, [0, 1, 2]);
//! # Ok::<(), consort::Error>(())
//! ```

pub(crate) mod checkpoint;
mod choice;
mod collection;
mod convert;
mod element;
pub(crate) mod file;
mod file_library;
mod gguf;
mod header;
#[cfg(feature = "hub")]
mod hub;
mod hub_name;
pub mod idx;
mod index;
mod lazy;
mod memory;
mod packing;
mod parts;
#[cfg(feature = "python-formats")]
mod python;
mod query;
pub mod safetensors;
mod section;
mod shard;
mod source;
mod stored;

use std::pin::Pin;
use std::sync::Arc;

pub use collection::Collection;
pub use convert::Conversion;
pub use file_library::{FileLibrary, TensorInfo};
pub use lazy::LazyLibrary;
pub use memory::MemoryLibrary;
pub use query::Query;
pub use source::ModelFiles;
pub use uuid::Uuid;

use crate::{Result, Tensor};

/// What a query comes to: a tensor, nothing, or an error.
pub type Answer<'a> = Pin<Box<dyn Future<Output = Result<Option<Tensor>>> + Send + 'a>>;

/// Something that can be asked for tensors. It works on any executor, and as `dyn TensorLibrary`.
pub trait TensorLibrary: Send + Sync {
    /// The tensor, or `None` if the library has none by that name. An [invalid](Query::check) query is an error.
    fn query<'a>(&'a self, query: &'a Query) -> Answer<'a>;

    /// The paths that it answers to, in order. One that cannot tell lists none.
    fn paths(&self) -> Vec<String> {
        Vec::new()
    }

    /// As [`query`](Self::query), for code that is not async.
    fn query_blocking(&self, query: &Query) -> Result<Option<Tensor>> {
        crate::actors::may_block()?;
        pollster::block_on(self.query(query))
    }
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<L: TensorLibrary + ?Sized> TensorLibrary for $pointer {
            fn query<'a>(&'a self, query: &'a Query) -> Answer<'a> {
                (**self).query(query)
            }

            fn paths(&self) -> Vec<String> {
                (**self).paths()
            }
        }
    )*};
}

pointers!(Arc<L>, Box<L>);
