//! A run's data. All of it is read and checked before training, and batches are then made from any place in it.
//!
//! Texts are kept as tokens in a temporary file, so the data can be larger than memory and is still shuffled as a whole.

mod images;
mod jsonl;
mod labels;
#[cfg(feature = "parquet")]
mod parquet;
mod plain_text;
mod row;
mod spool;
mod table;
mod texts;

use std::path::PathBuf;
use std::sync::Arc;

use self::images::{Augmentation, Images};
pub(super) use self::labels::listed;
use self::labels::{Label, Labels};
use self::spool::Spool;
use self::texts::TextReader;
use super::trained::Rows;
use super::{FineTune, Task};
use crate::models::{ImageProcessor, Pretrained, Tokens};
use crate::train::{DataLoader, Portion, RankShare};
use crate::{Device, Generator, Result, Tensor};

/// Batches are made here, and the trainer sends each device its shard.
const HOST: Device = Device::Cpu(0);
const MAX_IMAGE_WORKERS: usize = 8;

pub(super) struct Reader<'a> {
    pub task: Task,
    run: &'a FineTune,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Texts(TextReader<'a>),
    Images(ImageProcessor),
}

impl<'a> Reader<'a> {
    pub(super) fn new(run: &'a FineTune, pretrained: &Pretrained, context: usize) -> Result<Self> {
        if pretrained.config().family.is_vision() {
            return Ok(Self { task: Task::Classification, run, kind: Kind::Images(pretrained.image_processor()?) });
        }
        let reader = TextReader::new(run, pretrained, context)?;
        Ok(Self { task: reader.task, run, kind: Kind::Texts(reader) })
    }

    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<Data> {
        match &self.kind {
            Kind::Texts(reader) => reader.read(paths),
            Kind::Images(processor) => images::read(self.run, paths, processor),
        }
    }
}

enum Examples {
    Texts(Spool),
    Images(Images),
}

/// What the examples' labels become in a batch.
#[derive(Clone)]
enum Targets {
    None,
    /// The class of each distinct label.
    Classes(Arc<[i64]>),
    Numbers,
}

pub(super) struct Data {
    examples: Arc<Examples>,
    pub labels: Labels,
    targets: Targets,
    /// Tells this data, read this way, from any other.
    pub fingerprint: String,
    /// Such as `120 rows`.
    pub summary: String,
}

impl Data {
    fn new(examples: Examples, labels: Labels, fingerprint: String, summary: String) -> Self {
        Self { examples: Arc::new(examples), labels, targets: Targets::None, fingerprint, summary }
    }

    /// Takes the names of the model's outputs. With `takes_ids`, a label may also be an output's number.
    pub(super) fn match_labels(&mut self, outputs: &[String], takes_ids: bool) -> Result<()> {
        self.targets = match outputs {
            [_] => self.labels.require_numbers().map(|()| Targets::Numbers)?,
            _ => Targets::Classes(self.labels.classes(outputs, takes_ids)?.into()),
        };
        Ok(())
    }

    pub(super) fn has_classes(&self) -> bool {
        matches!(self.targets, Targets::Classes(_))
    }

    pub(super) fn len(&self) -> usize {
        match &*self.examples {
            Examples::Texts(spool) => spool.len(),
            Examples::Images(images) => images.len(),
        }
    }

    /// Whole batches, as they are.
    pub(super) fn loader(&self, batch_size: usize) -> Result<DataLoader<Rows>> {
        let (examples, targets) = (self.examples.clone(), self.targets.clone());
        self.loading(batch_size, move |numbers: Vec<usize>, _: &_| examples.rows(&numbers, &targets, 0, &[]))
    }

    /// This rank's rows of each of the parts that a step accumulates.
    pub(super) fn training_loader(&self, run: &FineTune, share: RankShare) -> Result<DataLoader<Vec<Portion<Rows>>>> {
        let (examples, targets) = (self.examples.clone(), self.targets.clone());
        let (parts, augments) = (run.accumulate, run.augment);
        self.loading(run.batch_size, move |numbers: Vec<usize>, generator: &Generator| {
            // Dropout and augmentation must not depend on how the batch is shared out.
            let length = examples.longest(&numbers)?;
            let draws = if augments { images::augmentations(numbers.len(), generator)? } else { Vec::new() };
            let size = numbers.len().div_ceil(parts);
            let load = |start: usize| {
                share.load(size.min(numbers.len() - start), |own| {
                    let own = start + own.start..start + own.end;
                    examples.rows(&numbers[own.clone()], &targets, length, draws.get(own).unwrap_or_default())
                })
            };
            (0..numbers.len()).step_by(size).map(load).collect()
        })
    }

    fn loading<B: Send + 'static>(
        &self,
        batch_size: usize,
        collate: impl Fn(Vec<usize>, &Generator) -> Result<B> + Send + Sync + 'static,
    ) -> Result<DataLoader<B>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers =
            if matches!(*self.examples, Examples::Images(_)) { (cores / 2).clamp(1, MAX_IMAGE_WORKERS) } else { 1 };
        Ok(DataLoader::new(0..self.len(), batch_size, collate)?.workers(workers))
    }
}

impl Examples {
    /// The most tokens that any of these has.
    fn longest(&self, numbers: &[usize]) -> Result<usize> {
        let Self::Texts(spool) = self else { return Ok(0) };
        numbers.iter().try_fold(0, |longest, &number| Ok(spool.tokens(number)?.max(longest)))
    }

    /// Texts are padded to at least `length`. Images are augmented if there are `draws`.
    fn rows(&self, numbers: &[usize], targets: &Targets, length: usize, draws: &[Augmentation]) -> Result<Rows> {
        match self {
            Self::Texts(spool) => {
                let (texts, labels): (Vec<_>, Vec<_>) =
                    numbers.iter().map(|&number| spool.get(number)).collect::<Result<_>>()?;
                let tokens = Tokens::padded(&texts, length, HOST)?;
                Ok(if matches!(targets, Targets::None) {
                    Rows::Language(tokens)
                } else {
                    Rows::Texts((tokens, targets.of(&labels)))
                })
            }
            Self::Images(images) => {
                let (pixels, labels) = images.batch(numbers, draws)?;
                Ok(Rows::Images((pixels, targets.of(&labels))))
            }
        }
    }
}

impl Targets {
    fn of(&self, labels: &[Label]) -> Tensor {
        match self {
            Self::Classes(classes) => {
                Tensor::from_vec(labels.iter().map(|label| classes[label.id as usize]).collect(), [labels.len()], HOST)
            }
            _ => Tensor::from_vec(labels.iter().map(|label| label.number).collect(), [labels.len()], HOST),
        }
    }
}
