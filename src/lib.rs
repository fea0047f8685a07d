//! An actor-based multi-device tensor runtime.
//!
//! Each [`Device`] has an actor: a thread that owns the device and works through a mailbox. An operation on a
//! [`Tensor`] queues a message and returns at once, so one thread can keep many devices busy, and many threads can
//! share one. Errors travel with tensors, and come back when you read.
//!
//! ```
//! use consort::{Device, Tensor, get_client};
//!
//! let (here, there): (Device, Device) = ("cpu:0".parse()?, "cpu:1".parse()?);
//! consort::seed(42); // A broadcast: it reaches every actor, even those yet to start.
//!
//! let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2], here);
//! let y = (x.matmul(&x.transpose(0, 1)) * 0.5 + &x).to(there);
//! get_client(there)?.sync()?; // A barrier: everything queued on `there` has finished.
//! assert_eq!(y.to_vec::<f32>()?, [3.5, 7.5, 8.5, 16.5]);
//! # Ok::<(), consort::Error>(())
//! ```
//!
//! A [`Job`] gives work a priority and a timeout, and a [`Scheduler`] spreads an application's jobs over devices.
//! [`nn`] has modules and layers, [`train`] has optimizers and [`DataParallel`](train::DataParallel),
//! [`library`] reads and writes files, [`custom`] adds operations of your own, and [`profile`] shows where the time went.
//! With the cargo features of those names, `models` has pretrained models and fine-tunes them, `onnx` imports ONNX
//! files, and `serve` is an HTTP server.
//!
//! Public names keep working from one release to the next. There are two exceptions: items that these docs do not
//! show, and functions that take or return the types of wgpu and tch, whose versions follow the engines'.

mod actors;
pub mod custom;
mod devices;
mod error;
pub mod library;
#[cfg(feature = "models")]
pub mod models;
mod module_path;
pub mod nn;
#[cfg(feature = "onnx")]
pub mod onnx;
mod ops;
pub mod profile;
mod quant;
mod scheduler;
mod scoped;
#[cfg(feature = "serve")]
pub mod serve;
mod tensor;
pub mod train;
mod warning;

pub use actors::{
    Activity, Blocker, Client, Generator, Job, JobHandle, JobTotals, LiveTensors, Memory, Priority, Status, get_client,
    get_client_async, reopen, reopen_async, seed, shutdown, shutdown_async, statuses, sync_all, sync_all_async,
};
#[cfg(feature = "wgpu")]
pub use devices::adopt_wgpu;
#[cfg(feature = "fault-injection")]
pub use devices::faults;
pub use devices::{CudaLibraries, Device, DeviceId, DeviceInfo, GpuSettings, devices, set_threads};
pub use error::{Error, ErrorKind, Result, Shortage};
pub use half::{bf16, f16};
pub use ops::{DType, Element, RopeLayout, Scalar};
pub use quant::Scheme;
pub use scheduler::{
    ActiveRequest, Batcher, Batching, Replica, ReplicaStatus, Scheduler, SchedulerOptions, Session, StepBatcher,
    StepBatching, StepStream, Stepper, WhenFull,
};
/// The version of tch whose `Device` converts to and from ours.
#[cfg(feature = "tch")]
pub use tch;
pub use tensor::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, Elements, Gradients, Integer, Integers, Interpolation, Operand,
    PadMode, Pair, PoolOptions, QuantizedParts, Reduction, Slice, Slices, Tensor, recompute,
};
/// The version of wgpu that [`adopt_wgpu`] takes a device from.
#[cfg(feature = "wgpu")]
pub use wgpu;

/// Runs the Rust examples of the README and the manual with the doctests.
#[cfg(all(doctest, feature = "cli"))]
mod manual {
    macro_rules! pages {
        ($($page:ident)*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($page), ".md"))]
            mod $page {}
        )*};
    }

    #[doc = include_str!("../README.md")]
    mod readme {}

    pages! {
        architecture checkpoints cuda custom data devices embedding finetuning layers libraries models onnx operators
        optimizers performance profiling quantization scaling serving training
    }
}
