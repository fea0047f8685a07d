//! The tokens of one text, and of a batch.

use std::ops::Range;

use crate::models::errors::require;
use crate::models::layers::Layout;
use crate::train::Batch;
use crate::{Device, Result, Tensor};

/// The tokens of a text, or of a pair of texts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Encoding {
    /// Their ids.
    pub ids: Vec<u32>,
    /// For each, 0 in the first text of a pair and 1 in the second. It is empty if the model does not tell them apart.
    pub types: Vec<u8>,
    /// For each, whether it counts in a language model's loss or in an embedding's pooling. It is empty if all count.
    pub counted: Vec<bool>,
    /// How many more tokens there were, which were cut off.
    pub cut: usize,
}

impl From<Vec<u32>> for Encoding {
    fn from(ids: Vec<u32>) -> Self {
        Self { ids, ..Self::default() }
    }
}

/// A batch of texts for a model. They may differ in length. A trainer shards it as any other [`Batch`].
#[derive(Clone, Debug)]
pub struct Tokens {
    /// `[rows, length]`, with zeros after the end of a row.
    pub(super) ids: Tensor,
    pub(super) types: Option<Tensor>,
    /// These two stay on the host, so that a model can leave tokens out without reading from its device.
    lengths: Vec<usize>,
    counted: Vec<Vec<bool>>,
}

impl Tokens {
    /// # Errors
    ///
    /// If there is no text, or one has no tokens.
    pub fn new(texts: &[Encoding], device: Device) -> Result<Self> {
        Self::padded(texts, 0, device)
    }

    /// The same, with rows of at least this length.
    pub(in crate::models) fn padded(texts: &[Encoding], length: usize, device: Device) -> Result<Self> {
        require!(!texts.is_empty(), "a batch needs at least one text");
        for (number, Encoding { ids, types, counted, .. }) in texts.iter().enumerate() {
            require!(!ids.is_empty(), "text {number} has no tokens");
            let fit = [types.len(), counted.len()].iter().all(|&length| length == 0 || length == ids.len());
            require!(fit, "the `types` and `counted` of text {number} must be empty, or as long as its ids");
        }
        let lengths: Vec<usize> = texts.iter().map(|text| text.ids.len()).collect();
        let length = lengths.iter().copied().fold(length, usize::max);
        let padded = |value: &dyn Fn(&Encoding, usize) -> Option<i64>| {
            let values = texts.iter().flat_map(|text| (0..length).map(move |place| value(text, place).unwrap_or(0)));
            Tensor::from_vec(values.collect(), [texts.len(), length], device)
        };
        let has_types = texts.iter().any(|text| text.types.iter().any(|&kind| kind != 0));
        Ok(Self {
            ids: padded(&|text, place| text.ids.get(place).map(|&id| id.into())),
            types: has_types.then(|| padded(&|text, place| text.types.get(place).map(|&kind| kind.into()))),
            lengths,
            counted: texts.iter().map(|text| text.counted.clone()).collect(),
        })
    }

    /// How many tokens each text has.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The places of a row's tokens that count.
    pub(in crate::models) fn counted(&self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.lengths[row]).filter(move |&place| self.counted[row].get(place) != Some(&false))
    }

    pub(super) fn all_count(&self) -> bool {
        !self.counted.iter().flatten().any(|counts| !counts)
    }

    pub(super) fn layout(&self) -> Result<Layout> {
        let [rows, length] = self.ids.dims()?;
        require!(rows > 0 && length > 0, "the batch has no tokens");
        let fit = rows == self.lengths.len() && self.lengths.iter().all(|&own| own <= length);
        require!(fit, "the shape of `Tokens` has been changed; take some of its rows with `Batch::part`");
        Ok(Layout::new(&self.lengths, length, self.ids.device()))
    }
}

/// Texts of one length, as integers `[rows, length]`.
impl From<Tensor> for Tokens {
    fn from(ids: Tensor) -> Self {
        let [rows, length] = if let &[rows, length] = ids.shape() { [rows, length] } else { [0, 0] };
        Self { ids, types: None, lengths: vec![length; rows], counted: vec![Vec::new(); rows] }
    }
}

impl Batch for Tokens {
    fn map(&self, f: &mut dyn FnMut(&Tensor) -> Tensor) -> Self {
        Self { ids: f(&self.ids), types: self.types.as_ref().map(f), ..self.clone() }
    }

    fn part(&self, rows: Range<usize>, device: Device) -> Self {
        Self {
            ids: self.ids.part(rows.clone(), device),
            types: self.types.as_ref().map(|types| types.part(rows.clone(), device)),
            lengths: self.lengths.get(rows.clone()).unwrap_or_default().to_vec(),
            counted: self.counted.get(rows).unwrap_or_default().to_vec(),
        }
    }
}
