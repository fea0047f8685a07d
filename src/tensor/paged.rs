//! The two operations of a paged cache. `nn::PagedKvCache` owns the pages, and builds the indices that these take.

use super::launch::{apply, apply_on};
use super::{Tensor, operation};
use crate::Result;
use crate::ops::{Op, PagedOp};

impl Tensor {
    /// Overwrites these rows of a matrix, in place if it has no other handle. Returns a receipt, which fails if the
    /// write does; the matrix keeps its other rows then.
    pub(crate) fn scatter_rows(&mut self, indices: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let mut outputs = apply_on(self.device(), Op::ScatterRows, &[self, indices, rows], &[true])?;
        let receipt = outputs.swap_remove(1);
        receipt.queued()?;
        *self = outputs.swap_remove(0);
        Ok(receipt)
    }

    /// See [`Op::PagedAttention`]. It has no gradient.
    #[track_caller]
    pub(crate) fn paged_attention(
        &self,
        pages: &Tensor,
        table: &Tensor,
        receipt: &Tensor,
        settings: PagedOp,
    ) -> Tensor {
        operation("paged attention", &[self, pages, table], || {
            apply(Op::PagedAttention(Box::new(settings)), &[self, pages, table, receipt])
        })
    }
}
