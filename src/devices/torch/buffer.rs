//! A buffer of the engine's: a tensor, and what is known about it.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use tch::Tensor;

use super::attention::Saved;
use crate::ops::Extremes;

pub(super) type Buffer = Rc<Memory>;

/// An operation that edits a buffer puts a new `Memory` in its place, so nothing here outlives the values.
pub(crate) struct Memory {
    /// Dense, from the start of a storage that no other buffer uses.
    pub(super) tensor: Tensor,
    pub(super) extremes: Option<Extremes>,
    /// Beside a log-sum-exp, what its fused kernel has left for the gradient.
    pub(super) saved: Option<Saved>,
    loans: OnceCell<Loan>,
}

/// Held by whatever reads a buffer outside libtorch's stream. While it lives, the buffer is not written.
#[derive(Clone, Default)]
pub(super) struct Loan(Arc<()>);

impl Memory {
    pub(super) fn new(tensor: Tensor, extremes: Option<Extremes>, saved: Option<Saved>) -> Buffer {
        Rc::new(Self { tensor, extremes, saved, loans: OnceCell::new() })
    }

    pub(super) fn lend(&self) -> Loan {
        self.loans.get_or_init(Loan::default).clone()
    }

    pub(super) fn is_lent(&self) -> bool {
        self.loans.get().is_some_and(|loan| Arc::strong_count(&loan.0) > 1)
    }
}
