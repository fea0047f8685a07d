//! Models in ONNX files, run as ordinary tensor operations.
//!
//! An [`OnnxModel`] is a [`Module`](crate::nn::Module), so it runs on any device and in any job, shows in traces, and
//! can be trained, quantized and saved.
//!
//! ```no_run
//! use consort::nn::Module;
//! use consort::onnx::OnnxModel;
//! use consort::{Device, Tensor};
//!
//! let device = Device::default();
//! let model = OnnxModel::from_pretrained("resnet.onnx", device)?.detached();
//! let images = Tensor::randn([2, 3, 224, 224], device);
//! let outputs = model.run([("pixel_values", &images)])?;
//! println!("{}", outputs["logits"].argmax(1));
//! # Ok::<(), consort::Error>(())
//! ```
//!
//! This module needs the cargo feature `onnx`, which `cli` includes. It uses only Consort's public API.

// A file is decoded (`proto`, `file`, `data`) and becomes a `graph` (`import`), each of whose nodes gets a kernel from
// `operators`. The graph is then rewritten (`simplify`, `fuse`, `schedule`), and `run` interprets it.

mod array;
mod attributes;
mod call;
mod control;
mod data;
mod doubles;
mod errors;
mod file;
mod fuse;
mod graph;
mod import;
mod model;
mod operators;
mod proto;
mod refusals;
mod run;
mod save;
mod schedule;
mod signature;
mod simplify;
mod value;
mod weights;

pub use file::OnnxFile;
pub use model::OnnxModel;
pub use signature::{Dimension, ValueInfo};
