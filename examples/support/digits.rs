//! What the examples that train on the built-in digits share: their flags, their batches and their loop.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Parser;
use consort::library::{idx, safetensors};
use consort::train::{Batch, Bundle, Checkpoints, DataLoader};
use consort::{DType, Device, Generator, Result, Tensor};

const BATCH_SIZE: usize = 64;
const CHECKPOINT_EVERY: usize = 100;

#[derive(Parser)]
pub(crate) struct Options {
    /// The devices that share each batch.
    #[arg(long, value_delimiter = ',', default_value = "cpu:0,cpu:1")]
    pub devices: Vec<Device>,
    /// The step to stop at.
    #[arg(long, default_value_t = 300)]
    steps: usize,
    /// Save the run in this folder. If it holds a checkpoint, resume from that.
    #[arg(long)]
    checkpoint: Option<PathBuf>,
    /// Write the batches to this safetensors file, so that another program can repeat the run.
    #[arg(long)]
    record: Option<PathBuf>,
}

/// One way to train.
pub(crate) trait Training {
    type Batch: Batch + Send + 'static;

    /// A batch of images `[rows, 1, 8, 8]`, from -1 to 1, with their labels and a generator for its noise.
    fn collate(images: Tensor, labels: Tensor, generator: &Generator) -> Self::Batch;

    /// Returns the step's losses.
    fn step(&mut self, batch: &Self::Batch) -> Result<Vec<f32>>;

    /// All that a checkpoint must hold.
    fn bundle(&mut self) -> Bundle<'_>;
}

/// Trains, and prints the losses of each step.
pub(crate) fn train<T: Training>(training: &mut T, options: &Options) -> Result<()> {
    let device = Device::default();
    let images = idx::read(&include_bytes!("../../data/digits-images.idx.gz")[..], device)?;
    let images = images.unsqueeze(1).cast(DType::F32) / 8 - 1;
    let labels = idx::read(&include_bytes!("../../data/digits-labels.idx.gz")[..], device)?.cast(DType::I64);
    let rows: Vec<i64> = (0..labels.numel() as i64).collect();
    let collate = move |rows: Vec<i64>, generator: &Generator| {
        let rows = Tensor::from_slice(&rows, [rows.len()], device);
        Ok(T::collate(images.index_select(0, &rows), labels.index_select(0, &rows), generator))
    };
    let mut loader = DataLoader::new(rows, BATCH_SIZE, collate)?.shuffle(0).drop_last()?;

    let mut checkpoints = options.checkpoint.as_ref().map(Checkpoints::new);
    let mut done = 0;
    if let Some(checkpoints) = &mut checkpoints
        && let Some((steps, position)) = checkpoints.resume_bundle(training.bundle())?
    {
        loader.seek(position)?;
        done = steps;
    }
    let mut recorded = BTreeMap::new();
    while done < options.steps
        && let Some(batch) = loader.next().transpose()?
    {
        done += 1;
        println!("step {done}: {:?}", training.step(&batch)?);
        if options.record.is_some() {
            batch.map(&mut |tensor| recorded.entry(format!("{:08}", recorded.len())).or_insert(tensor.clone()).clone());
        }
        if let Some(checkpoints) = checkpoints.as_mut().filter(|_| done.is_multiple_of(CHECKPOINT_EVERY)) {
            checkpoints.save_bundle(training.bundle(), &(done, loader.position()))?;
        }
    }
    if let Some(checkpoints) = &mut checkpoints {
        checkpoints.save_bundle(training.bundle(), &(done, loader.position()))?;
        checkpoints.wait()?;
    }
    options.record.as_ref().map_or(Ok(()), |path| safetensors::save(path, &recorded))
}
