//! The model that a run trains, whatever its task, and its batches. One type for all keeps the trainer compiled once.

use std::ops::Range;
use std::path::Path;

use crate::models::errors::invalid;
use crate::models::layers::flat_module;
use crate::models::model::{Architecture, classifier_loss};
use crate::models::{ImageClassifier, LanguageModel, TextClassifier, Tokens, formats};
use crate::train::Batch;
use crate::{DType, Device, Result, Tensor};

#[derive(Clone, Debug)]
pub(super) enum Trained {
    Language(LanguageModel),
    Texts(TextClassifier),
    Images(ImageClassifier),
}

flat_module!(Trained: Language | Texts | Images);

#[derive(Clone, Debug)]
pub(super) enum Rows {
    Language(Tokens),
    /// With their labels.
    Texts((Tokens, Tensor)),
    Images((Tensor, Tensor)),
}

impl Batch for Rows {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        match self {
            Self::Language(batch) => Self::Language(batch.map(f)),
            Self::Texts(batch) => Self::Texts(batch.map(f)),
            Self::Images(batch) => Self::Images(batch.map(f)),
        }
    }

    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        match self {
            Self::Language(batch) => Self::Language(batch.part(rows, device)),
            Self::Texts(batch) => Self::Texts(batch.part(rows, device)),
            Self::Images(batch) => Self::Images(batch.part(rows, device)),
        }
    }
}

impl Rows {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Language(tokens) => tokens.lengths().len(),
            Self::Texts((_, labels)) | Self::Images((_, labels)) => labels.numel(),
        }
    }

    /// How many things the loss is a mean over.
    pub(super) fn weight(&self) -> usize {
        let Self::Language(tokens) = self else { return self.len() };
        (0..self.len()).flat_map(|row| tokens.counted(row)).filter(|&place| place > 0).count()
    }
}

impl Trained {
    pub(super) fn model(&self) -> &dyn Architecture {
        match self {
            Self::Language(model) => model,
            Self::Texts(model) => model,
            Self::Images(model) => model,
        }
    }

    pub(super) fn model_mut(&mut self) -> &mut dyn Architecture {
        match self {
            Self::Language(model) => model,
            Self::Texts(model) => model,
            Self::Images(model) => model,
        }
    }

    pub(super) fn save(&self, folder: &Path) -> Result<()> {
        formats::save(self.model(), folder)
    }

    /// The mean loss, and for a classifier its scores and the labels.
    fn forward<'a>(&self, rows: &'a Rows) -> Result<(Tensor, Option<(Tensor, &'a Tensor)>)> {
        let (logits, labels) = match (self, rows) {
            (Self::Language(model), Rows::Language(tokens)) => return Ok((model.loss(tokens)?, None)),
            (Self::Texts(model), Rows::Texts((tokens, labels))) => (model.logits(tokens)?, labels),
            (Self::Images(model), Rows::Images((images, labels))) => (model.logits(images)?, labels),
            _ => return Err(invalid("the data is not of the model's kind")),
        };
        Ok((classifier_loss(self.model().settings(), &logits, labels)?, Some((logits, labels))))
    }

    pub(super) fn loss(&self, rows: &Rows) -> Result<Tensor> {
        self.forward(rows).map(|(loss, _)| loss)
    }

    /// `[rows, 2]`, whose columns add up to the sum of the losses and to the number of right answers.
    pub(super) fn measure(&self, rows: &Rows) -> Result<Tensor> {
        let (loss, scores) = self.forward(rows)?;
        let losses = (loss * (rows.weight() as f64 / rows.len() as f64)).expand([rows.len()]);
        let hits =
            scores.map_or_else(|| losses.zeros_like(), |(logits, labels)| logits.argmax(1).eq(labels).cast(DType::F32));
        Ok(Tensor::stack(&[losses, hits], 1))
    }
}
