//! Where the tokens of a batch lie, so that no product is spent on padding.
//!
//! If the rows differ in length, activations are *packed*: `[1, tokens, width]`, with the rows end to end. Only attention
//! and dropout see them *padded*, as `[rows, length, width]`. Rows of one length are always in that second form.

use std::ops::Range;
use std::sync::Arc;

use crate::{Device, Tensor};

#[derive(Clone, Debug)]
pub(in crate::models) struct Layout {
    pub rows: usize,
    /// That of a padded row.
    pub length: usize,
    packing: Option<Arc<Packing>>,
}

#[derive(Debug)]
struct Packing {
    /// Each row's tokens among the packed ones.
    spans: Vec<Range<usize>>,
    /// For each packed token, its place in the padded form.
    places: Tensor,
    /// For each place in the padded form, the packed token that fills it. Padding repeats its row's last token.
    sources: Tensor,
}

pub(in crate::models) fn indices(values: impl IntoIterator<Item = usize>, device: Device) -> Tensor {
    let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
    let count = values.len();
    Tensor::from_vec(values, [count], device)
}

impl Layout {
    pub(in crate::models) fn dense(rows: usize, length: usize) -> Self {
        Self { rows, length, packing: None }
    }

    /// Each of `lengths` is from 1 to `length`.
    pub(in crate::models) fn new(lengths: &[usize], length: usize, device: Device) -> Self {
        if lengths.iter().all(|&own| own == length) {
            return Self::dense(lengths.len(), length);
        }
        let next_span = |end: &mut usize, own: &usize| Some(std::mem::replace(end, *end + own)..*end);
        let spans: Vec<_> = lengths.iter().scan(0, next_span).collect();
        let places = lengths.iter().enumerate().flat_map(|(row, own)| row * length..row * length + own);
        let sources = spans.iter().flat_map(|span| (span.start..).take(length).map(|token| token.min(span.end - 1)));
        let packing = Packing { places: indices(places, device), sources: indices(sources, device), spans };
        Self { rows: lengths.len(), length, packing: Some(Arc::new(packing)) }
    }

    /// A row's tokens among all the batch's.
    pub(in crate::models) fn span(&self, row: usize) -> Range<usize> {
        self.packing.as_ref().map_or(row * self.length..(row + 1) * self.length, |packing| packing.spans[row].clone())
    }

    pub(in crate::models) fn is_packed(&self) -> bool {
        self.packing.is_some()
    }

    /// Whether most of the scores of attention over the padded rows would be for padding.
    pub(super) fn is_mostly_padding(&self) -> bool {
        let scores: usize = (0..self.rows).map(|row| self.span(row).len().pow(2)).sum();
        2 * scores < self.rows * self.length.pow(2)
    }

    /// From `[rows, length, ..]`.
    pub(in crate::models) fn pack(&self, x: &Tensor) -> Tensor {
        let Some(packing) = &self.packing else { return x.clone() };
        x.flatten(0, 1).index_select(0, &packing.places).unsqueeze(0)
    }

    /// To `[rows, length, width]`.
    pub(in crate::models) fn pad(&self, x: &Tensor) -> Tensor {
        let Some(packing) = &self.packing else { return x.clone() };
        x.squeeze(0).index_select(0, &packing.sources).reshape([self.rows as isize, self.length as isize, -1])
    }

    /// The first token of each row, as `[rows, 1, width]`.
    pub(in crate::models) fn firsts(&self, x: &Tensor) -> Tensor {
        let starts = (0..self.rows).map(|row| self.span(row).start);
        match self.packing {
            Some(_) => x.squeeze(0).index_select(0, &indices(starts, x.device())).unsqueeze(1),
            None => x.narrow(1, 0, 1),
        }
    }

    /// `[rows, length]`, true at the tokens and false at the padding.
    pub(in crate::models) fn mask(&self, device: Device) -> Tensor {
        let lengths = indices((0..self.rows).map(|row| self.span(row).len()), device);
        Tensor::arange(0, self.length, 1, device).lt(lengths.unsqueeze(1))
    }

    /// The mask is drawn for the padded form, so that a row gets the same one however a trainer shards the batch.
    pub(in crate::models) fn dropout(&self, x: Tensor, p: f64) -> Tensor {
        if p == 0.0 { x } else { self.pack(&self.pad(&x).dropout(p)) }
    }
}
