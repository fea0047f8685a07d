//! Whether a step's gradients are finite, and what to multiply them by.
//!
//! The device decides that, so its update waits for no host. It works from [`Tensor::sum_squares`], and the host later
//! reads the same sums, to report what happened.

use crate::ops::SHRINK;
use crate::{DType, Tensor};

/// It follows the name of a parameter whose gradient is not finite, which is seldom where the fault is.
pub(super) const ADVICE: &str = "; run with CONSORT_CHECK=nan to find the operation that is the cause";

/// Whether all the gradients are finite, as one boolean.
pub(super) fn are_finite(squares: &Tensor) -> Tensor {
    squares.narrow(0, 1, 1).sum(1).lt(f32::INFINITY)
}

/// The first element of a verdict: `scale`, lessened as in PyTorch's `clip_grad_norm_` if the gradients times `scale`
/// have a norm above `limit`. It is negative unless `applies` is true.
pub(super) fn factor(squares: &Tensor, scale: Tensor, limit: Option<f64>, applies: &Tensor) -> Tensor {
    let Some(limit) = limit else { return applies.where_cond(scale, -1.0) };
    let norms = squares.sum(1).sqrt() * &scale;
    let [plain, shrunk] = [0, 1].map(|row| norms.narrow(0, row, 1));
    let excess = plain.lt(f32::INFINITY).where_cond((&plain + 1e-6) / limit, shrunk / (limit * f64::from(SHRINK)));
    applies.where_cond(scale / excess.maximum(1), -1.0)
}

/// The gradients' global norm, or else why they cannot be applied. `names` are their parameters'.
pub(super) fn norm(squares: &[f32], names: &[String]) -> Result<f64, String> {
    let (plain, shrunk) = squares.split_at(names.len());
    let mut total = 0.0;
    for ((&plain, &shrunk), name) in plain.iter().zip(shrunk).zip(names) {
        if !shrunk.is_finite() {
            return Err(format!("the gradient of {name} is not finite"));
        }
        total += if plain.is_finite() { f64::from(plain) } else { f64::from(shrunk) / f64::from(SHRINK).powi(2) };
    }
    Ok(total.sqrt())
}

/// None of a tensor's elements, as `f32`. Whatever joins it in fails if the tensor has, and that takes no kernel.
pub(super) fn nothing_of(tensor: &Tensor) -> Tensor {
    let lifted = if tensor.rank() == 0 { tensor.detach().unsqueeze(0) } else { tensor.detach() };
    lifted.narrow(0, 0, 0).reshape(0).cast(DType::F32)
}
