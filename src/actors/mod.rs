//! One thread for each device, and the handles through which everything else talks to it.
//!
//! A [`Client`] puts messages in the actor's `mailbox`, each marked by `context` with its thread or `job`. The `actor`
//! takes them in batches into its `agenda`, which orders them by priority, and tracks buffers in `slots`. `look_ahead`
//! drops and joins tasks, and `perform` has the `executor` drive the engine. Answers come back through a `reply`, by
//! way of the `watcher` if the hardware has yet to give them; failures that no answer carried are kept in the `ledger`.
//! Each task that is traced ends in a `report`. A sum over several GPUs passes between actors through `all_reduce`.

mod actor;
mod agenda;
mod all_reduce;
mod client;
pub(crate) mod context;
mod executor;
mod exit;
#[cfg(feature = "fault-injection")]
pub mod faults;
mod generator;
mod job;
pub(crate) mod ledger;
mod limits;
mod look_ahead;
mod mailbox;
mod message;
mod pacer;
mod pending;
mod perform;
mod registry;
pub(crate) mod reply;
pub(crate) mod report;
mod running;
mod shared;
mod slots;
mod status;
mod supervision;
mod sync;
mod watcher;

pub(crate) use all_reduce::Reducer;
pub use client::Client;
pub use generator::Generator;
pub use job::{Job, JobHandle, Priority};
pub(crate) use pending::{Arrival, Pending};
pub(crate) use registry::connect;
pub use registry::{get_client, get_client_async, reopen, reopen_async, seed, statuses, sync_all, sync_all_async};
pub(crate) use running::FOREVER;
pub use status::{Activity, Memory, Status};
pub(crate) use supervision::Watchdog;
pub use supervision::{shutdown, shutdown_async};
pub(crate) use sync::may_block;

/// Without the feature, there is nothing to inject.
#[cfg(not(feature = "fault-injection"))]
mod faults {
    use crate::{Device, Result};

    pub(super) fn any() -> bool {
        false
    }

    pub(super) fn any_on(_: Device) -> bool {
        false
    }

    pub(super) fn at_start(_: Device) -> Result<()> {
        Ok(())
    }

    pub(super) use crate::devices::open;

    pub(super) fn at_operation(_: Device, _: &str) -> Result<()> {
        Ok(())
    }

    pub(super) fn hides_fused_kernels(_: Device) -> bool {
        false
    }
}
