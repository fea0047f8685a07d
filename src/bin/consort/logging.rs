//! The command's `tracing` subscriber: a log on stderr, and a profiler if it is wanted.
//!
//! Unless `RUST_LOG` is set, the log has only the warnings that a slower path is being used, that a download waits
//! or is tried again, or that the flight recorder has saved a trace.

use consort::profile::Profiler;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Outcome;

pub(crate) fn install(profiler: Option<&Profiler>) -> Outcome {
    let wanted = std::env::var("RUST_LOG").ok().filter(|wanted| !wanted.trim().is_empty());
    let filter: Targets = wanted
        .as_deref()
        .unwrap_or("consort::fallback=warn,consort::flight_recorder=warn")
        .trim()
        .parse()
        .map_err(|cause| format!("RUST_LOG: {cause}"))?;
    let log = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_ansi(false).with_filter(filter);
    let layers = [log.boxed()].into_iter().chain(profiler.map(|profiler| profiler.layer().boxed()));
    Ok(tracing_subscriber::registry().with(layers.collect::<Vec<_>>()).try_init()?)
}
