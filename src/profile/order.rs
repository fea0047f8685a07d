//! Puts a recording's records in order, so that nothing overlaps on a device's lane.
//!
//! On a GPU the host compiles, uploads and waits while kernels run. The lane shows the kernels, and of the host's work only
//! the part that they do not hide.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::queue_depth;
use super::record::{Kind, Record, Text, Time};

pub(super) fn sort(records: &mut [Record]) {
    // Of two spans that start together, the outer comes first.
    let order = |record: &Record| (record.start, if record.kind == Kind::Span { !record.duration } else { Time::MAX });
    if !records.is_sorted_by_key(order) {
        records.sort_by_cached_key(order);
    }
}

pub(super) fn arrange(records: &mut [Record]) {
    sort(records);
    let devices: BTreeSet<Text> =
        records.iter().map(|record| record.device.clone()).filter(|name| !name.is_empty()).collect();
    for device in &devices {
        let on_lane = records.iter_mut().filter(|record| record.kind.occupies_device() && record.device == *device);
        place_by_device_clock(on_lane.collect());
    }
    sort(records);
    place_in_turn(records);
    for device in devices {
        let depths = queue_depth::changes(records.iter().filter(|record| record.device == device));
        for record in records.iter_mut().filter(|record| record.kind.is_message() && record.device == device) {
            let known = &depths[..depths.partition_point(|(time, _)| *time <= record.start)];
            record.queue_depth = known.last().map_or(0, |(_, depth)| *depth);
        }
    }
    sort(records);
}

/// If the device has told when each operation began, moves them there, and fits the rest between them.
fn place_by_device_clock(mut lane: Vec<&mut Record>) {
    if lane.iter().all(|record| record.device_start == 0) {
        return;
    }
    let mut kernels: Vec<Range<Time>> = Vec::new();
    for record in lane.iter_mut().filter(|record| record.kind == Kind::Operation) {
        let free = kernels.last().map_or(0, |last| last.end);
        record.start = record.start.max(free).max(std::mem::take(&mut record.device_start));
        kernels.push(record.start..record.end());
    }
    for record in lane.iter_mut().filter(|record| record.kind != Kind::Operation) {
        let later = kernels.partition_point(|kernel| kernel.end <= record.end());
        match kernels.get(later).filter(|kernel| kernel.start < record.end()) {
            Some(kernel) if kernel.start > record.start => record.duration = kernel.start - record.start,
            Some(kernel) => {
                record.start = kernel.end;
                record.duration = 0;
            }
            None => {}
        }
    }
    lane.sort_by_key(|record| (record.end(), record.kind != Kind::Operation));
    let mut free = 0;
    for record in lane {
        let end = record.end().max(free);
        record.start = record.start.max(free);
        record.duration = end - record.start;
        free = end;
    }
}

/// A GPU may tell only how long its work took. It runs in order, so each piece began when it had been launched and the one
/// before it had ended. The host may see an answer only after work that was launched later, whose time is not the answer's.
fn place_in_turn(records: &mut [Record]) {
    // For each device, when each operation was launched, and the run time of all up to it.
    let mut launches = BTreeMap::<Text, Vec<(Time, Time)>>::new();
    for record in records.iter().filter(|record| record.kind == Kind::Operation) {
        let launched = launches.entry(record.device.clone()).or_default();
        launched.push((record.start, launched.last().map_or(0, |last| last.1) + record.duration));
    }
    let mut devices = BTreeMap::new();
    for record in records.iter_mut().filter(|record| record.kind.occupies_device()) {
        let (free, started, compiled): &mut (Time, Time, Time) = devices.entry(record.device.clone()).or_default();
        let start = record.start.max(*free);
        let launched = launches.get(&record.device).map_or(&[][..], Vec::as_slice);
        if record.kind != Kind::Operation {
            let before =
                |time| launched[..launched.partition_point(|(at, _)| *at < time)].last().map_or(0, |last| last.1);
            record.duration = record.end().saturating_sub(start + before(record.end()) - before(record.start));
        }
        (record.start, *free) = (start, start + record.duration);
        match record.kind {
            Kind::Start => *started = *free,
            Kind::Compile => *compiled = record.duration,
            _ => record.queue_wait_ns = start.saturating_sub(record.queued_ns.max(*started) + std::mem::take(compiled)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_keep_the_devices_times_and_the_hosts_work_shows_where_they_do_not_hide_it() {
        let record = |id, kind, time: Range<Time>, device_start| {
            let device = std::sync::Arc::<str>::from("gpu").into();
            Record {
                id,
                kind,
                device,
                start: time.start,
                duration: time.end - time.start,
                device_start,
                ..Record::default()
            }
        };
        let mut records = [
            record(0, Kind::Operation, 10..110, 20),
            record(1, Kind::Upload, 30..40, 0),
            record(2, Kind::Compile, 50..200, 0),
            record(3, Kind::Operation, 200..250, 205),
            record(4, Kind::Read, 201..290, 0),
            record(5, Kind::Operation, 202..222, 280),
        ];
        arrange(&mut records);
        let times = records.map(|record| (record.id, record.start..record.end()));
        assert_eq!(times, [(0, 20..120), (1, 120..120), (2, 120..200), (3, 205..255), (4, 255..280), (5, 280..300)]);
    }
}
