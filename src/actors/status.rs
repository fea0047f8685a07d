//! What an actor shows of itself. Looking never waits for it.

use std::time::Duration;

use serde::Serialize;

use super::handle::ActorHandle;
use super::line::Line;
use crate::Device;

/// An actor at one moment, from [`Client::status`](crate::Client::status) or [`statuses`](crate::statuses). The counts
/// start again when a device is reopened.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The actor's device.
    pub device: Device,
    /// Whether its engine is still being opened.
    pub starting: bool,
    /// Why the device is lost, if it is.
    pub lost: Option<String>,
    /// What its thread is busy with. Arithmetic on less than 4 KiB may be too quick to show, and on a GPU this is the
    /// launch, not the kernel.
    pub running: Option<Activity>,
    /// The messages that wait for their turn or for their inputs.
    pub queued: usize,
    /// The bytes in live tensors.
    pub live_bytes: usize,
    /// The most that have been live at once.
    pub peak_bytes: usize,
    /// The limit on the live bytes.
    pub budget_bytes: Option<usize>,
    /// The part of the budget that is kept for `High` work.
    pub reserve_bytes: usize,
    /// How many operations it has dealt with, those that failed or that nobody could read included.
    pub operations: u64,
    /// How many failures have arisen on it, not counting those that were only inherited.
    pub failures: u64,
    /// How many operations and uploads it has dropped or stopped for cancelled jobs.
    pub cancelled: u64,
}

/// An operation that is running.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// The name of the call that it comes from.
    pub operation: &'static str,
    /// The file and line of that call.
    pub line: String,
    /// The name of its job, if that has one and has not returned.
    pub job: Option<String>,
    /// How long it has been running.
    pub elapsed: Duration,
}

impl Status {
    pub(super) fn of(actor: &ActorHandle) -> Self {
        let readings = actor.gauges.read();
        let holds_anything = !actor.life.has_stopped();
        Self {
            device: actor.device(),
            starting: actor.life.is_starting(),
            lost: actor.life.loss().map(|cause| cause.message().into()),
            running: actor.gauges.current().filter(|_| holds_anything).map(|current| Activity {
                operation: current.site.operation,
                line: Line(&current.site).to_string(),
                job: current.owner.name().as_deref().map(Into::into),
                elapsed: current.began.elapsed(),
            }),
            queued: actor.queued(),
            live_bytes: if holds_anything { readings.live_bytes } else { 0 },
            peak_bytes: readings.peak_bytes,
            budget_bytes: Some(actor.budget()).filter(|&bytes| bytes < usize::MAX),
            reserve_bytes: actor.reserve(),
            operations: readings.operations,
            failures: actor.gauges.failures(),
            cancelled: readings.cancelled,
        }
    }
}
