//! A story, a grouping, a comparison and a device's live tensors as text.

use std::fmt::{self, Display, Formatter};

use super::{Bytes, ROWS, Seconds, holdings_table, plain, share, table, work_table};
use crate::profile::{BlockingJob, Change, Comparison, Grouping, LiveMemory, Segment, Story};

impl Display for Grouping {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        work_table(f, &format!("By {} ", self.field), &self.rows)
    }
}

impl Display for LiveMemory {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} holds {} at {}", plain(&self.device), Bytes(self.bytes), Seconds(self.seconds))?;
        holdings_table(f, "Parameter or call ", &self.holdings)
    }
}

impl Story {
    fn introduction(&self, f: &mut Formatter) -> fmt::Result {
        let period = &self.period;
        write!(
            f,
            "{} took {}, from {} on",
            plain(&period.name),
            Seconds(period.seconds),
            Seconds(period.start_seconds)
        )?;
        if !period.priority.is_empty() {
            write!(f, ", at {} priority", plain(&period.priority))?;
        }
        writeln!(f, ".")?;
        let earlier = period.end_seconds - period.start_seconds - period.seconds;
        if period.priority.is_empty() && earlier > 0.01 * period.seconds {
            writeln!(
                f,
                "That leaves out its first {}, in which the step before it was still running.",
                Seconds(earlier)
            )?;
        }
        if self.namesakes > 1 {
            writeln!(f, "It is the slowest of {} with that name.", self.namesakes)?;
        }
        if !period.error.is_empty() {
            writeln!(f, "It failed: {}", plain(&period.error))?;
        }
        if !self.spans.is_empty() {
            writeln!(f, "Its spans: {}", plain(&self.spans))?;
        }
        write!(f, "Devices spent {} on its {} operations", Seconds(period.device_seconds), self.operation_count)?;
        if let Some(bytes) = self.peak_bytes {
            let [queued, blocked] = [period.queued_seconds, period.blocked_seconds].map(Seconds);
            write!(f, ", which held at most {}. It was queued for {queued}, and blocked for {blocked}", Bytes(bytes))?;
        }
        writeln!(f, ".")?;
        match (&self.batch_sizes[..], self.batch_sizes.iter().max()) {
            ([size], _) => writeln!(f, "It was answered in a batch of {size}."),
            (sizes, Some(largest)) => writeln!(f, "It was in {} batches, the largest of size {largest}.", sizes.len()),
            (_, None) => Ok(()),
        }
    }
}

impl Display for Story {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.introduction(f)?;
        let whole: f64 = self.causes.iter().map(|cause| cause.seconds).sum();
        if whole < 0.99 * self.period.seconds {
            writeln!(f, "The trace has only the last {} of it.", Seconds(whole))?;
        }
        let cells = |segment: &Segment, when: String| {
            let Segment { kind, device, what, line, seconds, .. } = segment.clone();
            [
                format!("{kind:?}").to_lowercase(),
                what,
                device,
                when,
                Seconds(seconds).to_string(),
                share(seconds, whole),
                line,
            ]
        };
        let headings = |first| [first, " ", "Device ", "After", "Time", "Share", "Line "];
        table(f, headings("Why it took so long "), self.causes.iter().map(|cause| cells(cause, String::new())))?;

        // The parts that do not fit are the shortest.
        let path = &self.critical_path;
        let mut order: Vec<usize> = (0..path.len()).collect();
        order.sort_by(|&a, &b| path[b].seconds.total_cmp(&path[a].seconds));
        let shown = order.len().min(f.precision().unwrap_or(ROWS));
        order[..shown].sort_unstable();
        let after =
            |segment: &Segment| Seconds((segment.start_seconds - self.period.start_seconds).max(0.0)).to_string();
        table(f, headings("Critical path "), order.iter().map(|&part| cells(&path[part], after(&path[part]))))?;

        let blockers = self.blocked_by.iter().map(|BlockingJob { job, priority, seconds }| {
            [
                if job.is_empty() { "(unnamed work)" } else { job }.into(),
                priority.clone(),
                Seconds(*seconds).to_string(),
            ]
        });
        table(f, ["Blocked by ", "Priority ", "Time"], blockers)?;
        work_table(f, "Operation ", &self.operations)
    }
}

fn changes_table(f: &mut Formatter, heading: &str, changes: &[Change]) -> fmt::Result {
    let cells = |change: &Change| {
        let difference = change.seconds - change.baseline_seconds;
        let verdict = match (change.within_noise, change.baseline_seconds, change.seconds) {
            (true, ..) => "within noise",
            (_, 0.0, _) => "new",
            (_, _, 0.0) => "gone",
            _ if difference > 0.0 => "slower",
            _ => "faster",
        };
        let relative = Some(100.0 * difference / change.baseline_seconds).filter(|percent| percent.is_finite());
        [
            change.name.clone(),
            Seconds(change.baseline_seconds).to_string(),
            Seconds(change.seconds).to_string(),
            format!("{}{}", if difference < 0.0 { "-" } else { "+" }, Seconds(difference.abs())),
            relative.map_or(String::new(), |percent| format!("{percent:+.1}%")),
            format!("±{}", Seconds(change.noise_seconds)),
            verdict.into(),
        ]
    };
    table(f, [heading, "Baseline", "Now", "Change", "", "Noise", " "], changes.iter().map(cells))
}

impl Display for Comparison {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.unit {
            "trace" => writeln!(f, "The traces do not both have steps or requests, so these are their whole times.")?,
            unit => writeln!(
                f,
                "For each {unit}: the mean of {}, against {} in the baseline.",
                self.count, self.baseline_count
            )?,
        }
        changes_table(f, "Duration ", std::slice::from_ref(&self.duration))?;
        changes_table(f, "Device time by operation ", &self.operations)?;
        changes_table(f, "Device time by line ", &self.lines)?;
        changes_table(f, "Device time by span ", &self.spans)?;
        changes_table(f, "Duration of each span ", &self.span_durations)
    }
}
