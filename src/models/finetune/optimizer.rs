//! The optimizer and the schedules of transformers' `Trainer`.

use std::f64::consts::PI;
use std::fmt;
use std::sync::Arc;

use super::FineTune;
use crate::Result;
use crate::models::errors::require;
use crate::train::{AdamW, Optimizer, ParamGroup};

/// How the learning rate changes from the end of the warm-up to the last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScheduleKind {
    /// It stays as it is.
    Constant,
    /// It falls to 0 along a line.
    Linear,
    /// It falls to 0 along half a cosine.
    Cosine,
}

#[derive(Clone)]
pub(super) struct OwnOptimizer(pub Arc<dyn Fn(u64) -> Optimizer + Send + Sync>);

impl fmt::Debug for OwnOptimizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("OwnOptimizer").finish_non_exhaustive()
    }
}

pub(super) fn check(run: &FineTune) -> Result<()> {
    let numbers = [
        ("--lr", run.learning_rate),
        ("--weight-decay", run.weight_decay),
        ("--clip-norm", run.clip_norm.unwrap_or(1.0)),
    ];
    for (flag, value) in numbers {
        require!(value.is_finite() && value >= 0.0, "{flag} must be 0 or more, not {value}");
    }
    Ok(())
}

/// The optimizer for a run of so many steps.
pub(super) fn optimizer(run: &FineTune, steps: u64) -> Optimizer {
    if let Some(OwnOptimizer(make)) = &run.optimizer {
        return make(steps);
    }
    let FineTune { warmup, schedule: kind, .. } = *run;
    // Unlike `Schedule`'s, the `Trainer`'s warm-up starts from 0.
    let factor = move |updates: u64| {
        let Some(done) = updates.checked_sub(warmup) else { return updates as f64 / warmup as f64 };
        let progress = (done as f64 / steps.saturating_sub(warmup).max(1) as f64).min(1.0);
        match kind {
            ScheduleKind::Constant => 1.0,
            ScheduleKind::Linear => 1.0 - progress,
            ScheduleKind::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        }
    };
    let is_not_decayed =
        |name: &str| ["bias", "norm.", "layernorm", "ln_"].iter().any(|part| name.to_lowercase().contains(part));
    let optimizer = Optimizer::new(AdamW::new(run.learning_rate).weight_decay(run.weight_decay))
        .group(ParamGroup::new(is_not_decayed).weight_decay(0.0))
        .schedule_with(factor);
    match run.clip_norm {
        Some(limit) if limit > 0.0 => optimizer.clip_norm(limit),
        _ => optimizer,
    }
}
