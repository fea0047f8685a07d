//! Memory that grows in every step, and memory that runs out.
//!
//! Activations come and go within a step, so it is the least that is live in each step that must not rise.

use std::collections::{BTreeMap, HashMap};

use super::{Finding, FindingKind};
use crate::profile::Holding;
use crate::profile::memory::holdings;
use crate::profile::record::{Kind, Record, Time};
use crate::profile::survey::Survey;
use crate::profile::text::Bytes;

/// Memory grows if it rises between this share of at least this many steps, and by this much in all.
const RISING: f64 = 0.8;
const STEPS: usize = 5;
const LEAST_BYTES: u64 = 256 << 10;

pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&place, device) in &survey.devices {
        let shortage = device.iter().position(|record| record.error.contains("out of memory") && record.kind.is_work());
        let name = survey.label(place);
        let healthy = shortage.unwrap_or(device.len());
        findings.extend(growth(survey, &name, device, healthy));
        findings.extend(shortage.and_then(|failed| out_of_memory(survey, &name, device, failed)));
    }
    findings
}

/// When each step began: by the steps' spans, or else by requests, or else by the user's read that repeats most.
fn boundaries(survey: &Survey, device: &[&Record]) -> Vec<Time> {
    let rank = device[0].rank;
    let steps = survey.steps.all.iter().filter(|step| step.stay.rank == rank).map(|step| step.start).collect();
    let jobs =
        survey.jobs.all.iter().enumerate().filter(|&(number, job)| job.rank == rank && survey.jobs.is_request(number));
    let mut reads = BTreeMap::<&str, Vec<Time>>::new();
    for read in device.iter().filter(|record| record.kind.is_question() && !record.internal && &*record.name != "wait")
    {
        reads.entry(&read.line).or_default().push(read.queued_ns + 1);
    }
    let reads = reads.into_values().max_by_key(Vec::len).unwrap_or_default();
    let candidates: [Vec<Time>; 3] = [steps, jobs.map(|(_, job)| job.start).collect(), reads];
    let mut times = candidates.into_iter().find(|times| times.len() >= STEPS).unwrap_or_default();
    times.sort_unstable();
    times
}

/// Looks at the first `count` of a device's records.
fn growth(survey: &Survey, name: &str, device: &[&Record], count: usize) -> Option<Finding> {
    let boundaries = boundaries(survey, device);
    // For each step, the operation after which the least was live.
    let mut floors = BTreeMap::<usize, usize>::new();
    for (number, record) in device[..count].iter().enumerate().filter(|(_, record)| record.kind == Kind::Operation) {
        let Some(step) = boundaries.partition_point(|&time| time <= record.queued_ns).checked_sub(1) else { continue };
        let floor = floors.entry(step).or_insert(number);
        if record.live_bytes < device[*floor].live_bytes {
            *floor = number;
        }
    }
    // The first step makes what the others reuse, such as an optimizer's state.
    let floors: Vec<usize> = floors.into_values().skip(1).collect();
    let rises = floors.windows(2).filter(|pair| device[pair[0]].live_bytes < device[pair[1]].live_bytes).count();
    let [first, last] = [*floors.first()?, *floors.last()?];
    let bytes = device[last].live_bytes.saturating_sub(device[first].live_bytes);
    let intervals = floors.len() - 1;
    if floors.len() + 1 < STEPS || (rises as f64) < RISING * intervals as f64 || bytes < LEAST_BYTES {
        return None;
    }

    let before = by_call(holdings(survey.trace, device, first + 1));
    let gain = |(call, after): ((String, String), Holding)| {
        let Holding { bytes, count, .. } = before.get(&call).cloned().unwrap_or_default();
        Holding { bytes: after.bytes.saturating_sub(bytes), count: after.count.saturating_sub(count), ..after }
    };
    // A call that holds no more tensors than before, such as an optimizer's step, has only replaced them.
    let gains = by_call(holdings(survey.trace, device, last + 1)).into_iter().map(gain);
    let culprit = gains.max_by_key(|gain| (2 * gain.count >= intervals as u64, gain.bytes, gain.line.clone()))?;
    let message = format!(
        "The memory of {name} grew by {} in each step, to {}. The most is {}. Something keeps each step's tensors, such as a \
         list of results or a running sum of tracked losses; `detach` them, or read them with `item`.",
        Bytes(bytes / intervals as u64),
        Bytes(device[last].live_bytes),
        describe(&culprit),
    );
    let time = device[first].start..device[last].end();
    Some(Finding { bytes, ..Finding::new(FindingKind::GrowingMemory, name.into(), message, &culprit.line, &time) })
}

fn out_of_memory(survey: &Survey, name: &str, device: &[&Record], failed: usize) -> Option<Finding> {
    let record = device[failed];
    // Another device's shortage may have come with a transfer.
    record.error.contains(&format!("on {}, at", &*record.device)).then_some(())?;
    let largest = by_call(holdings(survey.trace, device, failed + 1))
        .into_values()
        .max_by_key(|held| (held.bytes, held.line.clone()));
    let holder = largest.as_ref().map_or(String::new(), |largest| format!(" The most is {}.", describe(largest)));
    let message = format!(
        "{name} ran out of memory in `{}` at {}, with {} live.{holder}",
        record.title(),
        &*record.line,
        Bytes(record.live_bytes)
    );
    let line = largest.as_ref().map(|largest| &*largest.line).filter(|line| !line.is_empty()).unwrap_or(&record.line);
    let finding = Finding::new(FindingKind::OutOfMemory, name.into(), message, line, &(record.start..record.end()));
    Some(Finding { bytes: record.live_bytes.max(1), ..finding })
}

/// Joins the holdings of one call, whatever their shapes and jobs.
fn by_call(holdings: Vec<Holding>) -> HashMap<(String, String), Holding> {
    let mut calls = HashMap::<_, Holding>::new();
    for held in holdings {
        let add = |known: &mut Holding| {
            known.count += held.count;
            known.bytes = known.bytes.saturating_add(held.bytes);
        };
        calls.entry((held.operation.clone(), held.line.clone())).and_modify(add).or_insert(held);
    }
    calls
}

fn describe(held: &Holding) -> String {
    match held.count {
        0 => format!("{} {}", Bytes(held.bytes), held.operation),
        count => format!("{} in {count} results of `{}`", Bytes(held.bytes), held.operation),
    }
}
