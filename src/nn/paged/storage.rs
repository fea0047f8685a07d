//! The tensors that hold the pages: one for each layer, with a row for each key or value of each head and token.
//!
//! They are resized a layer at a time, so that needs little more memory than the larger size.

use super::PagedKvOptions;
use crate::ops::PAGE_TOKENS;
use crate::{Device, Result, Tensor};

#[derive(Debug)]
pub(super) struct Storage {
    pub options: PagedKvOptions,
    pub device: Device,
    /// Empty, or one for each layer. After a failure some may have more pages than the table knows of.
    pub layers: Vec<Tensor>,
}

impl Storage {
    fn page_rows(&self) -> usize {
        2 * self.options.heads * PAGE_TOKENS
    }

    /// The row of a token's key in the first head. The other heads follow, and then the values.
    pub(super) fn first_row(&self, page: usize, token: usize) -> usize {
        page * self.page_rows() + token % PAGE_TOKENS
    }

    /// A layer as `[pages, 2, heads, tokens, width]`.
    pub(super) fn pages(&self, layer: usize) -> Result<Tensor> {
        let [rows, width] = self.layers[layer].dims()?;
        Ok(self.layers[layer].reshape([rows / self.page_rows(), 2, self.options.heads, PAGE_TOKENS, width]))
    }

    pub(super) fn indices(&self, values: impl IntoIterator<Item = usize>) -> Tensor {
        let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
        let count = values.len();
        Tensor::from_vec(values, [count], self.device)
    }

    /// Keeps the first pages. If it fails, every layer still has at least the lesser of the two capacities.
    pub(super) fn resize(&mut self, capacity: usize) -> Result<()> {
        let PagedKvOptions { layers, width, dtype, .. } = self.options;
        let rows = capacity * self.page_rows();
        if rows == 0 {
            self.layers.clear();
            return Ok(());
        }
        self.layers.resize_with(layers, || Tensor::zeros([0, width], dtype, self.device));
        for layer in &mut self.layers {
            let [old_rows, _] = layer.dims()?;
            if old_rows != rows {
                let added = Tensor::zeros([1, 1], dtype, self.device).expand([rows.saturating_sub(old_rows), width]);
                let resized = Tensor::cat(&[layer.narrow(0, 0, rows.min(old_rows)), added], 0);
                resized.wait()?;
                *layer = resized;
            }
        }
        Ok(())
    }

    /// Copies pages to other places, which must be free.
    pub(super) fn copy(&mut self, moves: &[[usize; 2]]) -> Result<()> {
        let page_rows = self.page_rows();
        let rows = |end: usize| moves.iter().flat_map(move |pages| (pages[end] * page_rows..).take(page_rows));
        let sources = self.indices(rows(0));
        let targets = self.indices(rows(1));
        for layer in self.layers.iter_mut().filter(|_| !moves.is_empty()) {
            let copied = layer.index_select(0, &sources);
            crate::tensor::operation("moving pages", &[], || layer.scatter_rows(&targets, &copied)).wait()?;
        }
        Ok(())
    }
}
