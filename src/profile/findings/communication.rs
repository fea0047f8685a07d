//! Collectives that no computing hides: the time that a device spends on them, or idle while their values travel.
//!
//! Waiting for a device that has yet to send its part does not count. That one is a straggler.

use std::collections::BTreeMap;

use super::{Finding, FindingKind, Occasions};
use crate::profile::record::{Kind, Record, Time};
use crate::profile::survey::{Survey, seconds};
use crate::profile::text::{Bytes, Seconds};

/// Communication is a finding if it takes this share of the trace's time, and this long.
const SHARE: f64 = 0.1;
const LEAST: Time = 10_000_000;

/// One finding for each rank, about its device with the most.
pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let is_departure = |record: &&Record| matches!(record.kind, Kind::Send | Kind::Read) && record.is_in_collective();
    let departures: Vec<Time> = survey.trace.records.iter().filter(is_departure).map(|record| record.start).collect();
    let mut findings = BTreeMap::<u32, Finding>::new();
    for (&place, device) in survey.devices.iter().filter(|_| !departures.is_empty()) {
        let mut exposed = Occasions::default();
        let mut received: u64 = 0;
        for pair in device.windows(2).filter(|pair| pair[1].kind.is_work() && pair[1].is_in_collective()) {
            let [last, record] = [pair[0], pair[1]];
            exposed.add(record.start..record.end(), record);
            if !record.is_arrival() {
                continue;
            }
            received = received.saturating_add(record.bytes);
            // A library's collective begins with the last part that it gets.
            let last_part = departures[..departures.partition_point(|&time| time <= record.start)].last();
            let travel = survey.send_of(record).map(|send| send.start..send.end());
            let travel = travel.unwrap_or(last_part.copied().unwrap_or(record.start)..record.start);
            exposed.add(travel.start.max(last.end()).max(record.queued_ns)..travel.end.min(record.start), record);
        }
        let time = seconds(exposed.time);
        let is_costly = exposed.time >= LEAST && time >= SHARE * survey.seconds();
        let is_worst = findings.get(&place.0).is_none_or(|other| other.seconds < time);
        let Some((worst, record)) = exposed.worst.filter(|_| is_costly && is_worst) else { continue };
        let device = survey.label(place);
        let message = format!(
            "{device} spent {} on communication that no computing hid, such as `{}`, and received {}. Do more between exchanges: \
             take larger batches or accumulate gradients, or train fewer parameters or on fewer devices.",
            Seconds(time),
            record.collective().unwrap_or_default(),
            Bytes(received),
        );
        let finding = Finding::new(FindingKind::ExposedCommunication, device, message, &record.line, &worst);
        findings.insert(place.0, Finding { seconds: time, ..finding });
    }
    findings.into_values().collect()
}
