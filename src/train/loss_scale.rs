//! Dynamic loss scaling, which keeps the gradients of a backward pass in `f16` from underflowing.
//!
//! The loss is multiplied by a power of two, and the update divides the gradients by it, in `f32`.

use serde::{Deserialize, Serialize};

/// 2¹⁵ is the largest power of two in `f16`, so a loss of that dtype can take it as its gradient.
const FIRST_EXPONENT: u8 = 15;
const MAX_EXPONENT: u8 = 24;
/// The scale doubles after this many steps with no overflow, as PyTorch's does.
const GROWTH_INTERVAL: u32 = 2000;

/// It is part of the checkpoint format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct LossScale {
    exponent: u8,
    steps_since_change: u32,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { exponent: FIRST_EXPONENT, steps_since_change: 0 }
    }
}

impl LossScale {
    pub(super) fn factor(self) -> f64 {
        2f64.powi(self.exponent.into())
    }

    pub(super) fn halve(&mut self) {
        *self = Self { exponent: self.exponent.saturating_sub(1), steps_since_change: 0 };
    }

    /// Counts a step whose gradients were finite.
    pub(super) fn count_step(&mut self) {
        self.steps_since_change += 1;
        if self.steps_since_change >= GROWTH_INTERVAL {
            *self = Self { exponent: self.exponent.saturating_add(1).min(MAX_EXPONENT), steps_since_change: 0 };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scale_grows_only_after_an_unbroken_run_and_stays_within_its_bounds() {
        let mut scale = LossScale::default();
        let mut after = |halvings: u32, steps: u32| {
            (0..halvings).for_each(|_| scale.halve());
            (0..steps).for_each(|_| scale.count_step());
            scale.factor().log2()
        };
        let exponents = [after(0, 1999), after(1, 1999), after(0, 1), after(0, 50_000), after(30, 0)];
        assert_eq!(exponents, [15.0, 14.0, 15.0, 24.0, 0.0]);
    }
}
