//! The flags of `consort train`.

use std::path::PathBuf;
use std::time::Duration;

use consort::Device;
use consort::train::{Partition, Sharding};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum Model {
    /// Three linear layers.
    Mlp,
    /// Two convolutions, then two linear layers.
    Cnn,
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Options {
    /// A folder with the four IDX files of MNIST or a relative, gzipped or not [default: the built-in UCI digits]
    #[arg(long, value_name = "DIR")]
    pub(super) data: Option<PathBuf>,
    /// The model, which is sized to the images.
    #[arg(long, value_enum, default_value = "mlp")]
    pub(super) model: Model,
    /// The devices that share each batch.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "cpu:0,cpu:1")]
    pub(super) devices: Vec<Device>,
    /// Passes over the data [default: 40 for the digits, 3 with --data]
    #[arg(long, value_name = "N")]
    pub(super) epochs: Option<u64>,
    /// The step to stop at, however many epochs that takes.
    #[arg(long, value_name = "N")]
    pub(super) steps: Option<u64>,
    /// Rows in each step, over all devices.
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = batch_size)]
    pub(super) batch_size: usize,
    /// AdamW's learning rate.
    #[arg(long, value_name = "X", default_value_t = 1e-3)]
    pub(super) lr: f64,
    /// The seed of the initial weights and of the shuffling.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(super) seed: u64,
    /// Take the images in the order of the files.
    #[arg(long)]
    pub(super) no_shuffle: bool,
    /// Start from the weights in this safetensors file.
    #[arg(long, value_name = "FILE")]
    pub(super) init: Option<PathBuf>,
    /// Write the trained weights to this safetensors file.
    #[arg(long, value_name = "FILE")]
    pub(super) save: Option<PathBuf>,
    /// Save the run in this folder as it goes, and on Ctrl-C, SIGTERM or SIGHUP. If it holds a checkpoint, resume from
    /// that.
    #[arg(long, value_name = "DIR")]
    pub(super) checkpoint: Option<PathBuf>,
    /// The steps between checkpoints.
    #[arg(long, value_name = "STEPS", default_value_t = 500, requires = "checkpoint", value_parser = clap::value_parser!(u64).range(1..))]
    pub(super) checkpoint_every: u64,
    /// Record what the devices do, for `consort profile` or Perfetto; gzipped if FILE ends in .gz.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    /// Write a log for TensorBoard in this folder: each step's loss, and the weights' histograms after each epoch.
    #[arg(long, value_name = "DIR")]
    pub(super) log: Option<PathBuf>,
    /// Measure the loss and the accuracy on the held-out images after each epoch.
    #[arg(long)]
    pub(super) validate: bool,
    /// Clip the gradients to this global norm.
    #[arg(long, value_name = "X")]
    pub(super) clip_norm: Option<f64>,
    /// How each batch is shared out: even, measured (by speed), or a weight for each device, as in 3,1.
    #[arg(long, value_name = "HOW", default_value = "even", value_parser = sharding)]
    pub(super) shards: Sharding,
    /// What each device keeps only its part of: none, state (gradients and optimizer state), or all (the weights too).
    #[arg(long, value_name = "WHAT", default_value_t)]
    pub(super) partition: Partition,
    /// Go on without a device that is lost or stalls. With --partition, that is from the last checkpoint.
    #[arg(long)]
    pub(super) elastic: bool,
    /// How long a device may take over its queue before it counts as lost, and a rank may hang [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub(super) stall_limit: Option<Duration>,
    /// Fail unless gradients can be summed through NCCL. Otherwise CUDA GPUs use it if it is installed.
    #[arg(long)]
    pub(super) nccl: bool,
    /// Print a line of JSON for each step, then one for the result.
    #[arg(long)]
    pub(super) json: bool,
}

fn batch_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&size| size > 0).ok_or("the batch size must be a whole number, at least 1")
}

fn sharding(text: &str) -> Result<Sharding, &'static str> {
    match text {
        "even" => Ok(Sharding::Even),
        "measured" => Ok(Sharding::Measured),
        _ => {
            let weights = text.split(',').map(|weight| weight.trim().parse()).collect::<Result<_, _>>();
            weights.map(Sharding::Weighted).map_err(|_| "write even, measured, or numbers with commas between")
        }
    }
}

pub(crate) fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("write a number of seconds")
}
