//! The layers that the architectures share. One transformer block serves them all, under each one's names.

mod attention;
mod block;
mod layout;
mod named;
mod parts;
mod rope;

pub(super) use attention::Context;
pub(super) use block::{BlockNames, BlockSettings, Stack, in_layer};
pub(super) use layout::{Layout, indices};
pub(super) use named::{Named, flat_module};
pub(super) use parts::{Activation, Norm, NormKind};
pub(super) use rope::Rope;
