//! Urgent work that was ready, and waited while its device ran less urgent work.

use std::collections::{BTreeMap, HashMap};

use super::{Finding, FindingKind, Occasions, times};
use crate::Priority;
use crate::profile::record::{BlockedBy, Kind, Record, Time};
use crate::profile::survey::{Survey, seconds};
use crate::profile::text::Seconds;

/// A shorter wait is the usual time for an operation to give way, or for the system to wake a thread.
const LEAST_WAIT: Time = 20_000_000;

pub(super) fn find(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&place, device) in &survey.devices {
        let mut cases = BTreeMap::<(&str, &str), (Occasions<_>, Time)>::new();
        for (urgent, ready, blockers) in waits(survey, device) {
            let Some((_, blocker)) = blockers.worst.filter(|_| blockers.time >= LEAST_WAIT) else { continue };
            let (occasions, blocked) = cases.entry((&blocker.line, &blocker.name)).or_default();
            occasions.add(ready..urgent.start, (urgent, blocker, blockers.time));
            *blocked = blocked.saturating_add(blockers.time);
        }
        for ((line, _), (Occasions { count, worst, .. }, blocked)) in cases {
            let Some((time, (urgent, blocker, longest))) = worst else { continue };
            let device = survey.label(place);
            let message = format!(
                "Urgent work waited on {device} behind less urgent work {}. At worst, `{}` of {} waited {}, longest for `{}` of {}. \
                 Cut that operation into smaller ones or move it to another device, and let urgent work depend on none of its results.",
                times(count),
                urgent.title(),
                urgent.owner(),
                Seconds(seconds(longest)),
                blocker.title(),
                blocker.owner(),
            );
            let finding = Finding::new(FindingKind::BlockedUrgentWork, device, message, line, &time);
            findings.push(Finding { seconds: seconds(blocked), ..finding });
        }
    }
    findings.extend(given_up(survey, &findings));
    findings
}

/// Urgent jobs that failed while they were blocked. Their work never ran and has no records, so this goes by their totals.
fn given_up(survey: &Survey, known: &[Finding]) -> Option<Finding> {
    let mut occasions = Occasions::default();
    for job in survey.jobs.all.iter().filter(|job| !job.error.is_empty()) {
        let blockers = job.totals.iter().flat_map(|totals| &totals.blocked_by);
        let is_less_urgent =
            |blocker: &&BlockedBy| (blocker.priority.parse::<Priority>().unwrap_or_default() as usize) < priority(job);
        if let Some(blocker) = blockers.filter(is_less_urgent).find(|blocker| blocker.ns >= LEAST_WAIT) {
            occasions.add(job.end().saturating_sub(blocker.ns)..job.end(), (job, blocker));
        }
    }
    let (time, (job, blocker)) = occasions.worst?;
    let is_known = |other: &Finding| other.start_seconds < seconds(time.end) && seconds(time.start) < other.end_seconds;
    if known.iter().any(is_known) {
        return None;
    }
    let is_blocker =
        |record: &&Record| record.rank == job.rank && record.job == blocker.job && record.priority == blocker.priority;
    let overlap = |record: &&Record| record.end().min(time.end).saturating_sub(record.start.max(time.start));
    let operation = survey.work().filter(is_blocker).filter(|record| overlap(record) > 0).max_by_key(overlap);
    let message = format!(
        "Urgent work gave up behind less urgent work {}. At worst, {} waited {} for {} of \"{}\" ({}). Cut that work into \
         smaller operations, or move it to another device.",
        times(occasions.count),
        job.owner(),
        Seconds(seconds(blocker.ns)),
        operation.map_or("an operation".into(), |record| format!("`{}`", record.title())),
        &*blocker.job,
        &*blocker.priority,
    );
    let device = operation.map(|record| survey.label(record.place())).unwrap_or_default();
    let finding = Finding::new(
        FindingKind::BlockedUrgentWork,
        device,
        message,
        operation.map_or("", |record| &record.line),
        &time,
    );
    Some(Finding { seconds: seconds(occasions.time), ..finding })
}

fn priority(record: &Record) -> usize {
    record.priority.parse::<Priority>().unwrap_or_default() as usize
}

/// Each message that was the first of its priority to be held up, when it was ready, and the work that held it up.
fn waits<'a>(survey: &Survey<'a>, device: &[&'a Record]) -> Vec<(&'a Record, Time, Occasions<&'a Record>)> {
    if device.iter().all(|record| record.priority.is_empty() || record.priority == device[device.len() - 1].priority) {
        return Vec::new();
    }
    // A message is not ready while it, or one of its caller's before it, waits for values from outside.
    let mut callers = HashMap::<u64, Time>::new();
    let ready = |record: &&'a Record| {
        let arrival = match survey.send_of(record) {
            Some(send) => send.end(),
            None if record.kind == Kind::Receive || record.is_arrival() && record.is_in_collective() => record.start,
            None => 0,
        };
        let outside = callers.entry(record.caller).or_default();
        *outside = arrival.max(*outside);
        record.queued_ns.max(*outside)
    };
    let ready: Vec<Time> = device.iter().map(ready).collect();

    // Going backward, `waiting` has for each priority the message that was ready first, of those that are still to run.
    let mut waiting = [None::<usize>; Priority::LEVELS.len()];
    let mut blockers = BTreeMap::<usize, Occasions<_>>::new();
    for (number, &record) in device.iter().enumerate().rev().filter(|(_, record)| record.kind.is_work()) {
        let level = priority(record);
        let urgent = waiting[level + 1..].iter().flatten().min_by_key(|&&urgent| ready[urgent]);
        if let Some(&urgent) = urgent.filter(|&&urgent| ready[urgent] < record.end()) {
            blockers.entry(urgent).or_default().add(record.start.max(ready[urgent])..record.end(), record);
        }
        // A thread that reads what a background job has made is only waiting for that job.
        let is_onlooker = record.kind.is_question() && !record.is_of_job();
        if !is_onlooker && waiting[level].is_none_or(|later| ready[number] <= ready[later]) {
            waiting[level] = Some(number);
        }
    }
    blockers.into_iter().map(|(urgent, blockers)| (device[urgent], ready[urgent], blockers)).collect()
}
