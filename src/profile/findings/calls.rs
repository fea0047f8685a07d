//! Calls that cost more than they look: reads that stall a loop, hidden copies, decompositions and transfers by the host.

use std::collections::BTreeMap;

use super::{Finding, FindingKind, times};
use crate::profile::record::{Kind, Place, Record, Time};
use crate::profile::survey::{Survey, seconds};
use crate::profile::text::Bytes;

/// How often a line must stall its device to count as a loop.
const LOOP: u64 = 8;
/// The calls whose purpose is a copy.
const COPIES: [&str; 4] = ["contiguous", "cast", "to_dtype", "to_device"];

/// The occasions of one fault at one line, on one device.
struct Case<'a> {
    first: &'a Record,
    /// With its cost.
    worst: (&'a Record, f64),
    count: u64,
    bytes: u64,
    seconds: f64,
}

#[derive(Default)]
struct Cases<'a>(BTreeMap<(FindingKind, Place<'a>, &'a str, &'a str), Case<'a>>);

impl<'a> Cases<'a> {
    fn add(&mut self, kind: FindingKind, record: &'a Record, bytes: u64, seconds: f64) {
        let case = self.0.entry((kind, record.place(), &record.line, &record.name)).or_insert(Case {
            first: record,
            worst: (record, seconds),
            count: 0,
            bytes: 0,
            seconds: 0.0,
        });
        case.count += 1;
        case.bytes = case.bytes.saturating_add(bytes);
        case.seconds += seconds;
        if seconds > case.worst.1 {
            case.worst = (record, seconds);
        }
    }

    /// The device stood idle from an answer until the same caller had queued more.
    fn stalls(&mut self, device: &[&'a Record]) {
        // An optimizer's step always waits, so there is nothing to advise.
        let is_question = |record: &Record| record.kind.is_question() && !record.internal && &*record.name != "step";
        for pair in device.windows(2).filter(|pair| is_question(pair[0]) && pair[0].caller == pair[1].caller) {
            if pair[1].queued_ns >= pair[0].end() {
                self.add(FindingKind::StallingRead, pair[0], 0, seconds(pair[1].start.saturating_sub(pair[0].end())));
            }
        }
    }

    fn detours(&mut self, record: &'a Record) {
        let time = seconds(record.duration);
        if &*record.kernel == "Copy" && !COPIES.contains(&&*record.name) && !record.internal {
            self.add(FindingKind::HiddenCopy, record, record.made_bytes, time);
        } else if record.copied_bytes > 0 && !record.internal {
            // A copy reads and writes its bytes, and is taken to go at the pace of the rest.
            let moved = 2.0 * record.copied_bytes as f64;
            self.add(
                FindingKind::HiddenCopy,
                record,
                record.copied_bytes,
                time * moved / (moved + record.bytes as f64),
            );
        }
        if !record.members.is_empty() && &*record.kernel != "Chain" {
            self.add(FindingKind::Decomposed, record, 0, time);
        }
    }

    fn transfers(&mut self, work: impl Iterator<Item = &'a Record>) {
        let mut sends = BTreeMap::<(Place, u64), Time>::new();
        for record in work {
            if record.kind == Kind::Send && record.through_host {
                sends.insert(((record.rank, &record.device), record.id), record.duration);
            } else if let Some(sending) = sends.remove(&((record.rank, &*record.source), record.source_id)) {
                self.add(FindingKind::HostTransfer, record, record.bytes, seconds(sending + record.duration));
            }
        }
    }
}

fn explain(kind: FindingKind, device: &str, case: &Case) -> Option<String> {
    let (Case { first, count, .. }, bytes) = (case, Bytes(case.bytes));
    let (name, times) = (&*first.name, times(*count));
    Some(match kind {
        FindingKind::StallingRead if *count >= LOOP => format!(
            "`{name}` emptied the queue of {device} {times}, and the device stood idle until more came. Wait less \
             often, or queue the next work before waiting for the last."
        ),
        FindingKind::HiddenCopy if first.copied_bytes > 0 => format!(
            "`{name}` copied its operand on {device} {times} ({bytes}), because another handle still held it. Pass the only handle \
             by value, and it is changed in place."
        ),
        FindingKind::HiddenCopy => format!(
            "`{name}` copied a tensor of {} on {device} {times} ({bytes}), to give it another layout or dtype. Make it so \
             to begin with, or convert it once and keep the result.",
            &*first.output
        ),
        FindingKind::Decomposed => format!(
            "{device} has no kernel for `{name}` on {} {}, so it ran {times} in parts ({}). Other sizes, another dtype or \
             another engine may have one.",
            &*first.dtype, &*first.shapes, &*first.members
        ),
        FindingKind::HostTransfer => format!(
            "`{name}` moved tensors from {} to {device} through host memory {times} ({bytes}). Keep them on one device, \
             or move them once.",
            &*first.source
        ),
        _ => return None,
    })
}

pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let mut cases = Cases::default();
    survey.devices.values().for_each(|device| cases.stalls(device));
    survey.work().for_each(|record| cases.detours(record));
    cases.transfers(survey.work());
    let finding = |((kind, place, line, _), case): ((_, _, &str, _), Case)| {
        let device = survey.label(place);
        let message = explain(kind, &device, &case)?;
        let (worst, cost) = case.worst;
        let end = if kind == FindingKind::StallingRead { worst.end() + (cost * 1e9) as Time } else { worst.end() };
        Some(Finding { seconds: case.seconds, ..Finding::new(kind, device, message, line, &(worst.start..end)) })
    };
    cases.0.into_iter().filter_map(finding).collect()
}
