//! A device's answer to an update: the one read of a training step.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use async_lock::Mutex;

use crate::actors::{Arrival, Pending};
use crate::devices::HostBuffer;
use crate::error::Site;
use crate::{Result, Tensor};

/// It can be waited for any number of times, and by each of its clones. A wait outlasts the caller's job, because the
/// caller must learn whether its weights have changed.
#[derive(Clone)]
pub(super) struct Receipt {
    answer: Arc<Mutex<Answer>>,
    arrival: Arc<Arrival>,
}

struct Answer {
    pending: Pending<HostBuffer>,
    outcome: Option<Result<HostBuffer>>,
}

impl Receipt {
    /// Asks for a vector of `f32` now, so that the read is ahead of whatever is queued next.
    pub(super) fn of(values: &Tensor, site: Site) -> Self {
        let pending = values.request(site);
        Self { arrival: pending.arrival(), answer: Arc::new(Mutex::new(Answer { pending, outcome: None })) }
    }

    pub(super) async fn get(&self) -> Result<Vec<f32>> {
        let mut answer = self.answer.lock().await;
        let outcome = match answer.outcome.take() {
            Some(outcome) => outcome,
            None => answer.pending.get_regardless().await,
        };
        self.arrival.time();
        let data = answer.outcome.insert(outcome).clone()?;
        Ok(data.bytes().chunks_exact(4).map(bytemuck::pod_read_unaligned).collect())
    }

    pub(super) fn wait(&self) -> Result<Vec<f32>> {
        self.answer.lock_blocking().pending.spin();
        pollster::block_on(self.get())
    }

    /// When it came. It must have been waited for.
    pub(super) fn time(&self) -> Instant {
        self.arrival.time()
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}
