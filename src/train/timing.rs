//! How long the parts of a data-parallel step took, from timestamps that no thread waits for.

use std::time::{Duration, Instant};

use crate::Device;
use crate::actors::Pending;
use crate::actors::report::Report;
use crate::actors::trace::{TraceContext, nanoseconds};
use crate::error::Site;

/// The timestamps of one replica.
pub(super) struct Stamps {
    pub device: Device,
    pub rows: usize,
    /// When its first forward pass was queued, and when its last backward pass ends. It has neither without rows.
    pub passes: Option<(Instant, Pending<Instant>)>,
    /// When it has all the sums.
    pub summed: Pending<Instant>,
}

pub(super) struct Times {
    /// For each replica, its rows and how long its passes took.
    pub passes: Vec<(usize, Duration)>,
    pub communication: Duration,
}

/// The step with this number could begin no sooner than `began`, and had ended by `ended`.
pub(super) fn read(stamps: Vec<Stamps>, [began, ended]: [Instant; 2], number: u64, site: Site) -> Times {
    // A driver may tell of a moment only after it has given the step's result.
    let moment = |stamp: Pending<Instant>| stamp.now().map_or(ended, |moment| moment.min(ended));
    let (mut passes, mut computed, mut summed) = (Vec::new(), None, began);
    for stamps in stamps {
        summed = summed.max(moment(stamps.summed));
        let Some((queued, end)) = stamps.passes else {
            passes.push((0, Duration::ZERO));
            continue;
        };
        let start = queued.max(began);
        let end = moment(end).max(start);
        passes.push((stamps.rows, end - start));
        computed = computed.max(Some(end));
        if let Some(trace) = TraceContext::here() {
            let [queued, began, ended] = [queued, start, end].map(nanoseconds);
            trace.report(Report::Pass { device: stamps.device, site, step: number, queued, time: began..ended });
        }
    }
    Times { passes, communication: computed.map_or(Duration::ZERO, |computed| summed - computed) }
}
