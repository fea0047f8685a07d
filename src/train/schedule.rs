//! How the learning rate changes from step to step.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::error::ensure;

/// What an [`Optimizer`](super::Optimizer) multiplies its learning rate by at each update. By default, 1.
///
/// ```
/// let schedule = consort::train::Schedule::default().warmup(4).cosine(104, 0.0);
/// assert_eq!([0, 3, 4, 54, 104].map(|updates| (100.0 * schedule.factor(updates)).round()), [25.0, 100.0, 100.0, 50.0, 0.0]);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Schedule {
    warmup: u64,
    decay: Option<Decay>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Decay {
    total: u64,
    floor: f64,
    is_linear: bool,
}

/// A user's factor for each number of updates.
#[derive(Clone)]
pub(super) struct OwnSchedule(pub Arc<dyn Fn(u64) -> f64 + Send + Sync>);

impl fmt::Debug for OwnSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnSchedule").finish_non_exhaustive()
    }
}

impl Schedule {
    /// Rises evenly over the first `updates`, from `1 / updates` to 1.
    pub fn warmup(self, updates: u64) -> Self {
        Self { warmup: updates, ..self }
    }

    /// After any warm-up, falls along half a cosine to `floor`, which it reaches after `total` updates and keeps.
    pub fn cosine(self, total: u64, floor: f64) -> Self {
        Self { decay: Some(Decay { total, floor, is_linear: false }), ..self }
    }

    /// As [`cosine`](Self::cosine), but along a straight line.
    pub fn linear(self, total: u64, floor: f64) -> Self {
        Self { decay: Some(Decay { total, floor, is_linear: true }), ..self }
    }

    /// The factor once this many updates have been made.
    pub fn factor(&self, updates: u64) -> f64 {
        match (updates.checked_sub(self.warmup), self.decay) {
            (None, _) => (updates + 1) as f64 / self.warmup as f64,
            (Some(_), None) => 1.0,
            (Some(done), Some(Decay { total, floor, is_linear })) => {
                let progress = if updates >= total { 1.0 } else { done as f64 / (total - self.warmup) as f64 };
                let left =
                    if is_linear { 1.0 - progress } else { 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()) };
                floor + (1.0 - floor) * left
            }
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let floor = self.decay.map_or(0.0, |decay| decay.floor);
        ensure!((0.0..=1.0).contains(&floor), Invalid, "a schedule's floor must be from 0 to 1, not {floor}");
        Ok(())
    }
}
