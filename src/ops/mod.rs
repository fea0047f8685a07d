//! The vocabulary that tensors, actors and engines share: dtypes, shapes, layouts, operations and programs of them.
//! All of it is plain data and pure functions; nothing here starts a thread or touches a device.
//!
//! `op.rs` lists the operations, and `table.rs` has their properties. A [`Program`] is a list of them, and has three
//! passes: [`decompose()`], [`Program::without_dead_work`] and [`fuse()`].

pub(crate) mod cost;
pub(crate) mod custom;
mod decompose;
mod dtype;
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
mod extremes;
mod fuse;
mod kernel_name;
mod layout;
mod meta;
mod op;
mod paged;
pub(crate) mod philox;
mod program;
mod rules;
mod shape;
mod table;
#[cfg(test)]
mod tests;
mod value_check;
mod window;

pub(crate) use custom::CustomCall;
pub(crate) use decompose::decompose;
pub use dtype::{DType, Element, Scalar};
#[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
pub(crate) use extremes::Extremes;
pub(crate) use fuse::{MAX_CHAIN_BUFFERS, MAX_CHAIN_STEPS, Role, fuse};
pub(crate) use kernel_name::KernelName;
pub(crate) use layout::{Layout, Spec};
pub(crate) use meta::BufferMeta;
pub use op::RopeLayout;
pub(crate) use op::{
    AdamWStep, Append, AttentionOp, BinaryOp, Distribution, Draw, Dropout, GroupNormOp, NormOp, Op, PackedProduct,
    ReduceOp, SHRINK, SgdStep, UnaryOp, UpdateRule,
};
pub(crate) use paged::{PAGE_TOKENS, PagedOp, PagedSequence};
pub(crate) use program::{Instruction, Operand, Program, Slot, Target};
pub(crate) use shape::{Dims, MAX_RANK};
pub(crate) use value_check::ValueCheck;
pub(crate) use window::{Conv, Regions, Window};
