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

use self::images::Images;
pub(super) use self::labels::listed;
use self::labels::{Label, Labels};
use self::spool::Spool;
use self::texts::TextReader;
use super::trained::Rows;
use super::{FineTune, Task};
use crate::models::{ImageProcessor, Pretrained, Tokens};
use crate::train::DataLoader;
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

    pub(super) fn loader(&self, batch_size: usize, augments: bool) -> Result<DataLoader<Rows>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (count, workers) = match &*self.examples {
            Examples::Texts(spool) => (spool.len(), 1),
            Examples::Images(images) => (images.len(), (cores / 2).clamp(1, MAX_IMAGE_WORKERS)),
        };
        let examples = self.examples.clone();
        let targets = self.targets.clone();
        let collate = move |numbers: Vec<usize>, generator: &Generator| match &*examples {
            Examples::Texts(spool) => {
                let (texts, labels): (Vec<_>, Vec<_>) =
                    numbers.iter().map(|&number| spool.get(number)).collect::<Result<_>>()?;
                let tokens = Tokens::new(&texts, HOST)?;
                Ok(if matches!(targets, Targets::None) {
                    Rows::Language(tokens)
                } else {
                    Rows::Texts((tokens, targets.of(&labels)))
                })
            }
            Examples::Images(images) => {
                let (pixels, labels) = images.batch(&numbers, augments.then_some(generator))?;
                Ok(Rows::Images((pixels, targets.of(&labels))))
            }
        };
        Ok(DataLoader::new(0..count, batch_size, collate)?.workers(workers))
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
