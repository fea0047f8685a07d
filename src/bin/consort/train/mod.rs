//! `consort train`. Under `mpirun`, rank 0 alone prints and saves.

mod fit;
mod options;
mod outputs;
mod report;
mod validation;

use std::io::{Write, stdout};

use consort::models::small::Classifier;
use consort::nn::Module;
use consort::train::{AdamW, Cluster, DataParallel, Optimizer, Partition};
use consort::{DType, Device, Tensor};
use serde_json::json;

pub(crate) use self::fit::Interrupted;
use self::options::Model;
pub(crate) use self::options::{Options, seconds};
pub(crate) use self::outputs::require_distinct;
use crate::Outcome;
use crate::dataset::Dataset;

const MAX_DEVICES: usize = 1024;

pub(crate) fn run(options: &Options, cluster: &Cluster) -> Outcome {
    if options.devices.len() > MAX_DEVICES {
        return Err(format!("{} devices are more than the limit of {MAX_DEVICES}", options.devices.len()).into());
    }
    if options.elastic && options.partition != Partition::None && options.checkpoint.is_none() {
        return Err(
            "with --partition, a lost device takes part of the model with it, so --elastic needs --checkpoint".into()
        );
    }
    for &device in &options.devices {
        consort::get_client(device)?;
    }
    options.save.as_deref().filter(|_| cluster.rank() == 0).map(outputs::check_writable).transpose()?;
    // The data must outlast any device that training can do without.
    let home =
        (0..).map(Device::Cpu).find(|cpu| !options.elastic || !options.devices.contains(cpu)).unwrap_or_default();
    let data = match &options.data {
        Some(folder) => Dataset::read(folder, home)?,
        None => Dataset::digits(home)?,
    };
    if cluster.size() > 1 {
        require_same_run(options, &data, cluster)?;
    }
    train(options, &data, cluster)
}

/// The trainer compares the ranks' models and optimizers. This is the rest.
fn require_same_run(options: &Options, data: &Dataset, cluster: &Cluster) -> Outcome {
    let Options { model, epochs, steps, batch_size, seed, no_shuffle, checkpoint, checkpoint_every, .. } = options;
    let run = [
        format!("--model {model:?}").to_lowercase(),
        format!("--epochs {epochs:?} --steps {steps:?}"),
        format!("--batch-size {batch_size}"),
        format!("--seed {seed}"),
        format!("--no-shuffle {no_shuffle}"),
        checkpoint.as_ref().map_or("no --checkpoint".into(), |_| format!("--checkpoint-every {checkpoint_every}")),
        format!("--trace {}", options.trace.is_some()),
        match options.partition {
            Partition::None => "--partition none".into(),
            // Every rank must lend its pieces to whatever rank 0 does after an epoch.
            partition => format!(
                "--partition {partition} with --validate or --log {}",
                options.validate || options.log.is_some()
            ),
        },
        fingerprint(data)?,
    ];
    Ok(cluster.require_same("the run", run.join("\n"))?)
}

/// Tells one data set from another.
fn fingerprint(data: &Dataset) -> Outcome<String> {
    let (images, labels) = (&data.train.images, &data.train.labels);
    let sum = (images.sum([1, 2]) * (labels.cast(DType::I64) + 1)).cumsum(0).sum_all().item::<i64>()?;
    Ok(format!("images of {:?} with checksum {sum}", images.shape()))
}

fn trainer(options: &Options, data: &Dataset, cluster: &Cluster) -> Outcome<DataParallel<Classifier>> {
    let [height, width] = data.image;
    let (make, least): (fn(_, _, _) -> _, _) = match options.model {
        Model::Mlp => (Classifier::mlp, 1),
        Model::Cnn => (Classifier::cnn, 4),
    };
    if height.min(width) < least {
        return Err(format!("the images are {height}x{width}, but this model needs at least {least}x{least}").into());
    }
    consort::seed(options.seed);
    let mut model = make(data.image, data.classes, options.devices[0]);
    options.init.as_ref().map(|path| model.load(path)).transpose()?;
    let optimizer = options.clip_norm.into_iter().fold(AdamW::new(options.lr).into(), Optimizer::clip_norm);
    let trainer = match options.partition {
        Partition::None => DataParallel::new(model, optimizer, &options.devices)?,
        partition => DataParallel::partitioned(model, optimizer, &options.devices, partition, cluster)?,
    };
    let trainer = trainer.sharding(options.shards.clone())?;
    let trainer =
        options.stall_limit.into_iter().try_fold(trainer.elastic(options.elastic), DataParallel::stall_limit)?;
    Ok(if options.nccl { trainer.nccl()? } else { trainer }.across(cluster)?)
}

fn train(options: &Options, data: &Dataset, cluster: &Cluster) -> Outcome {
    let mut trainer = trainer(options, data, cluster)?;
    let (samples, seconds) = fit::fit(&mut trainer, options, data, cluster)?;
    let finish = |trainer: &DataParallel<Classifier>| {
        options.save.as_ref().map(|path| trainer.model().save(path)).transpose()?;
        validation::validate(trainer, data)
    };
    let validation = trainer.with_whole_model(|trainer| (cluster.rank() == 0).then(|| finish(trainer))).transpose()?;
    let Some(validation::Validation { accuracy, .. }) = validation else { return Ok(()) };
    let rate = samples as f64 / seconds.max(f64::MIN_POSITIVE);
    let (steps, devices, ranks) = (trainer.steps(), trainer.devices(), cluster.size());
    if options.json {
        let summary = json!({
            "accuracy": accuracy, "samples_per_second": rate, "steps": steps, "seconds": seconds,
            "devices": devices, "ranks": ranks,
        });
        return Ok(writeln!(stdout(), "{summary}")?);
    }
    let (percent, tested) = (100.0 * accuracy, data.test.len());
    Ok(writeln!(
        stdout(),
        "accuracy {percent:.2}% on {tested} held-out images; step {steps} reached in {seconds:.2} s, {rate:.0} samples/s"
    )?)
}

fn logits(model: &Classifier, images: &Tensor, data: &Dataset) -> Tensor {
    model.logits(&(images.unsqueeze(1).cast(DType::F32) / data.white))
}
