//! A device whose queue was empty while the host was busy, and the span that the host was in.

use std::collections::BTreeMap;

use super::{Finding, FindingKind, Occasions};
use crate::profile::host::Host;
use crate::profile::record::{Record, Time};
use crate::profile::survey::{Survey, seconds};
use crate::profile::text::Seconds;

/// A device is starved if the host keeps it idle for this share of its time, and for this long.
const SHARE: f64 = 0.3;
const LEAST: Time = 20_000_000;

/// `known` are the findings so far, one of which may say all that there is to say.
pub(super) fn find(survey: &Survey, known: &[Finding]) -> Vec<Finding> {
    let host = Host::of(survey.trace);
    let finding = |(&place, records): (_, &Vec<&Record>)| {
        let spans = idle_times(&host, records);
        let idle = spans.values().fold(0, |sum: Time, span| sum.saturating_add(span.time));
        let first = records.iter().map(|record| record.queued_ns).min()?;
        let share = idle as f64 / records.last()?.end().saturating_sub(first).max(idle) as f64;
        let (span, Occasions { time, worst, .. }) = spans.into_iter().max_by_key(|(_, span)| span.time)?;
        let (worst, next) = worst.filter(|_| idle >= LEAST && share >= SHARE)?;

        let device = survey.label(place);
        let is_stalled = known.iter().any(|other| other.kind == FindingKind::StallingRead && other.device == device);
        let (whereabouts, advice) = match span {
            "" if is_stalled => return None,
            "" => ("in no span".into(), "Put spans around the host's work to see what that is."),
            _ => (
                format!("in the span `{span}`"),
                "Make that quicker, do it ahead on another thread, or give the device larger work.",
            ),
        };
        let message = format!(
            "{device} was starved, with nothing queued, for {:.0}% of its time. The host spent {} of that {whereabouts}, before it \
             queued `{}`. {advice}",
            100.0 * share,
            Seconds(seconds(time)),
            next.title(),
        );
        let finding = Finding::new(FindingKind::StarvedDevice, device, message, &next.line, &worst);
        Some(Finding { seconds: seconds(idle), ..finding })
    };
    survey.devices.iter().filter_map(finding).collect()
}

/// The times in which the device's queue was empty and the host waited for no device, by the host's span. Each comes with
/// the message that ended it.
fn idle_times<'a>(host: &Host<'a>, device: &[&'a Record]) -> BTreeMap<&'a str, Occasions<&'a Record>> {
    let mut spans = BTreeMap::<&str, Occasions<_>>::new();
    let mut first_queued: Option<&Record> = None;
    for pair in device.windows(2).rev() {
        let [last, later] = [pair[0], pair[1]];
        let next =
            *first_queued.insert(first_queued.filter(|first| first.queued_ns < later.queued_ns).unwrap_or(later));
        // Between two jobs there may just have been no request, unless the host has entered a span meanwhile.
        let is_new_job = next.is_of_job() && next.caller != last.caller;
        let mut blame = |time, stay: Option<&'a Record>| {
            if !is_new_job || stay.is_some_and(|stay| stay.start >= last.queued_ns) {
                spans.entry(stay.map_or("", |stay| &stay.span)).or_default().add(time, next);
            }
        };
        if last.end() < next.queued_ns {
            host.not_waiting(next, last.end()..next.queued_ns, |time| {
                host.spans(next, time, last.queued_ns, &mut blame)
            });
        }
    }
    spans
}
