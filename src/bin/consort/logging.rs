//! The command's `tracing` subscriber: a log on stderr, and a profiler if it is wanted.
//!
//! Unless `RUST_LOG` is set, the log has only the warnings that a slower path is being used, or that a download waits
//! or is tried again.

use std::path::Path;

use consort::profile::{Profiler, Recording};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Outcome;

pub(crate) fn install(trace: Option<&Path>) -> Outcome<Option<Recording>> {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.trim().is_empty());
    let filter: Targets = wanted
        .as_deref()
        .unwrap_or("consort::fallback=warn")
        .trim()
        .parse()
        .map_err(|cause| format!("RUST_LOG: {cause}"))?;
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false).with_filter(filter);
    let profiler = trace.map(|_| Profiler::new());
    let layers = [log.boxed()].into_iter().chain(profiler.as_ref().map(|profiler| profiler.layer().boxed()));
    tracing_subscriber::registry().with(layers.collect::<Vec<_>>()).try_init()?;
    Ok(profiler.zip(trace).map(|(profiler, path)| profiler.record_to(path)).transpose()?)
}
