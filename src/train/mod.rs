//! Optimizers, data loading, training on several devices and machines, and checkpoints.

mod algorithms;
mod batch;
mod buckets;
mod buffers;
mod checkpoint;
mod cluster;
mod collective;
mod data_parallel;
mod evaluation;
mod gradients;
mod interrupt;
mod launcher;
mod loader;
mod loss;
mod loss_scale;
#[cfg(feature = "mpi")]
mod mpi;
mod optimizer;
mod params;
mod receipt;
mod recovery;
mod replica;
mod schedule;
mod sharding;
mod stepping;
mod tally;
mod timing;
mod verdict;
mod weighting;
mod worker;

pub use algorithms::{AdamW, Sgd};
pub use batch::{Batch, Shard};
pub use checkpoint::Checkpoints;
pub use cluster::Cluster;
pub use collective::Group;
pub use data_parallel::{DataParallel, Step};
pub use evaluation::Evaluator;
pub use interrupt::Interrupt;
pub use loader::{DataLoader, Dataset, Position};
pub use loss::{IntoLoss, Loss};
pub use optimizer::Optimizer;
pub use params::ParamGroup;
pub use schedule::Schedule;
pub use sharding::Sharding;
