//! How many messages wait on a device, from when each was queued and when it began.

use super::record::{Record, Time};

/// A plot leaves out a value that lasts for less than this, unless it is a peak.
const RESOLUTION: Time = 50_000;

/// The depth after each change, in order. The members of a chain count one by one.
pub(super) fn changes<'a>(device: impl Iterator<Item = &'a Record>) -> Vec<(Time, u64)> {
    let mut steps = Vec::new();
    for record in device.filter(|record| record.kind.is_message() && record.queued_ns < record.start) {
        let count = record.messages() as i64;
        steps.extend([(record.queued_ns, count), (record.start, -count)]);
    }
    steps.sort();
    let mut depth = 0;
    let after = |(time, step): (Time, i64)| {
        depth += step;
        (time, depth as u64)
    };
    steps.into_iter().map(after).collect()
}

/// The changes that a plot needs: those that last, and the greatest of each run of those that do not.
pub(super) fn plotted(device: &[&Record]) -> Vec<(Time, u64)> {
    let changes = changes(device.iter().copied());
    let mut points: Vec<(Time, u64)> = Vec::new();
    let mut rest = &changes[..];
    while let Some(&(first, _)) = rest.first() {
        let (run, later) = rest.split_at(rest.iter().take_while(|(time, _)| *time < first + RESOLUTION).count());
        let greatest = run.iter().max_by_key(|(_, depth)| *depth);
        let lasts = |(time, _): &&(Time, u64)| later.first().is_none_or(|(next, _)| next - time >= RESOLUTION);
        points.extend(greatest.into_iter().chain(run.last().filter(lasts)));
        rest = later;
    }
    points.dedup_by_key(|(_, depth)| *depth);
    points
}
