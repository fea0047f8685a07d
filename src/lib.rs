//! x
mod actors;
mod devices;
mod error;
mod ops;
mod tensor;

#[cfg(feature = "fault-injection")]
pub use actors::faults;
pub use actors::{Client, Generator, Memory, get_client, seed, sync_all};
pub use devices::{Device, DeviceId, DeviceInfo, devices};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use ops::{DType, Element, RopeLayout, Scalar};
pub use tensor::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, Gradients, Integer, Integers, Operand, Pair, PoolOptions,
    Reduction, Slice, Slices, Tensor, recompute,
};
