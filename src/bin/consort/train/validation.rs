//! How well the model does on the held-out images.

use consort::models::small::Classifier;
use consort::train::DataParallel;
use consort::{CrossEntropyOptions, Reduction, Tensor};

use super::logits;
use crate::dataset::Dataset;

const BATCH: usize = 256;

#[derive(Clone, Copy, serde::Serialize)]
pub(super) struct Validation {
    #[serde(rename = "validation_loss")]
    pub loss: f64,
    #[serde(rename = "validation_accuracy")]
    pub accuracy: f64,
}

pub(super) fn validate(trainer: &DataParallel<Classifier>, data: &Dataset) -> consort::Result<Validation> {
    let mut parts = Vec::new();
    for batch in data.test.images.split(BATCH, 0).into_iter().zip(data.test.labels.split(BATCH, 0)) {
        parts.push(trainer.evaluate(&batch, |model, shard| {
            let (images, labels) = &shard.batch;
            let logits = logits(model, images, data);
            let losses = logits.cross_entropy_with(labels, CrossEntropyOptions::default().reduction(Reduction::None));
            Tensor::stack(&[losses, logits.argmax(1).eq(labels)], 1)
        })?);
    }
    let rows = Tensor::cat(&parts, 0).read::<f32>()?;
    let mean =
        |column: usize| rows[column..].iter().step_by(2).map(|&x| f64::from(x)).sum::<f64>() / data.test.len() as f64;
    Ok(Validation { loss: mean(0), accuracy: mean(1) })
}
