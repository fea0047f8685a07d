//! Tensors in files.

pub mod idx;
pub mod safetensors;
