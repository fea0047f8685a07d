//! Optimizers, and training on several devices at once.

mod algorithms;
mod batch;
mod collective;
mod data_parallel;
mod loss;
mod optimizer;

pub use algorithms::{AdamW, Sgd};
pub use batch::{Batch, Shard};
pub use data_parallel::{DataParallel, Step};
pub use loss::{IntoLoss, Loss};
pub use optimizer::Optimizer;
