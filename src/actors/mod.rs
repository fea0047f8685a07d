//! One thread for each device, and the handles through which everything else talks to it.
//!
//! A [`Client`] puts each `message` in the actor's `mailbox`, marked by `context` with its thread or `job`. The
//! `actor` runs them, and a `reply` carries each answer back. Failures that no answer has carried wait in `unreported`.
//!
//! The modules are listed from the bottom up: each imports only those above it.

// What needs no actor.
pub(crate) mod fork;

mod primitives;

pub(crate) mod reply;

mod mailbox;

mod generator;
mod limits;
mod priority;
mod span;
pub(crate) mod unreported;

// What is counted and reported.
pub(crate) mod line;
mod totals;

mod holders;
mod ledger;

pub(crate) mod report;

pub(crate) mod log;

pub(crate) mod trace;

mod job_record;

// What an actor and its clients share.
mod control;
mod gauges;
mod life;

mod answer;

mod message;

mod handle;

mod exit;
mod status;

// The actor's own thread.
mod actor;

// The caller's side.
mod running;

pub(crate) mod context;

mod pending;

mod client;

mod registry;

mod all_reduce;
mod job;
mod supervision;

pub(crate) use all_reduce::Reducer;
pub use client::Client;
pub use gauges::Memory;
pub use generator::Generator;
pub(crate) use holders::Holder;
pub use holders::LiveTensors;
pub use job::{Job, JobHandle};
pub(crate) use job_record::JOB_TARGET;
pub(crate) use message::Item;
pub(crate) use pending::{Arrival, Pending, Promise};
pub(crate) use primitives::may_block;
pub use priority::Priority;
pub(crate) use registry::connect;
pub use registry::{get_client, get_client_async, reopen, reopen_async, seed, statuses, sync_all, sync_all_async};
pub(crate) use running::{FOREVER, Part};
pub use status::{Activity, Status};
pub(crate) use supervision::Watchdog;
pub use supervision::{shutdown, shutdown_async};
pub use totals::{Blocker, JobTotals};
