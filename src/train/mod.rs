//! Optimizers, data loading, training on several devices and machines, and checkpoints.

mod algorithms;
mod batch;
mod buckets;
mod buffers;
mod checkpoint;
mod cluster;
mod collective;
mod data;
mod data_parallel;
mod editing;
mod ema;
mod evaluation;
mod gradients;
mod hook;
mod interrupt;
mod joined;
mod launcher;
mod loss;
mod loss_scale;
#[cfg(feature = "mpi")]
mod mpi;
mod objective;
mod optimizer;
mod params;
mod receipt;
mod recovery;
mod replica;
mod rms_prop;
mod schedule;
mod sharding;
mod stepping;
mod tally;
#[cfg(feature = "tensorboard")]
mod tensorboard;
mod timing;
mod verdict;
mod weighting;
mod worker;

pub use algorithms::{AdamW, IntoAlgorithm, Sgd};
pub use batch::{Batch, Shard};
pub use checkpoint::{Bundle, Checkpoints};
pub use cluster::Cluster;
pub use collective::Group;
pub use data::{DataLoader, Dataset, Position, StreamLoader, StreamPosition};
pub use data_parallel::{DataParallel, Step};
pub use ema::Ema;
pub use evaluation::{Evaluator, IntoTensor};
pub use hook::WithGradients;
pub use interrupt::Interrupt;
pub use joined::IntoBatch;
pub use loss::{IntoLoss, Loss};
pub use optimizer::{Algorithm, Optimizer, Update};
pub use params::ParamGroup;
pub use rms_prop::RmsProp;
pub use schedule::Schedule;
pub use sharding::Sharding;
#[cfg(feature = "tensorboard")]
pub use tensorboard::SummaryWriter;
