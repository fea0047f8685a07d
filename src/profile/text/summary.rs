//! A summary as text: its findings first, and then its tables.

use std::fmt::{self, Display, Formatter};

use super::{Bytes, ROWS, Seconds, count, holdings_table, plain, share, table, time, work_table};
use crate::profile::record::NESTED;
use crate::profile::{Period, Row, Summary};

/// How many of the slowest steps and jobs are shown, unless a number of rows is asked for.
const PERIODS: usize = 5;

impl Summary {
    fn findings_list(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "\n{}", if self.findings.is_empty() { "No findings." } else { "Findings" })?;
        for (number, finding) in (1..).zip(&self.findings) {
            let cost = match finding.bytes {
                0 => format!("{} ({})", Seconds(finding.seconds), share(finding.seconds, self.seconds)),
                bytes => Bytes(bytes).to_string(),
            };
            let at = if finding.line.is_empty() { "" } else { " at " };
            writeln!(f, "{number}. {cost}{at}{}\n   {}", plain(&finding.line), plain(&finding.message))?;
        }
        Ok(())
    }

    fn devices_table(&self, f: &mut Formatter) -> fmt::Result {
        let rows = self.devices.iter().map(|device| {
            let [busy, starved, waiting] = [device.busy_seconds, device.starved_seconds, device.waiting_seconds]
                .map(|time| format!("{} ({})", Seconds(time), share(time, self.seconds)));
            let [start, compile] = [device.start_seconds, device.compile_seconds].map(|time| Seconds(time).to_string());
            [device.device.clone(), busy, starved, waiting, start, compile, Bytes(device.peak_bytes).to_string()]
        });
        table(f, ["Device ", "Busy", "Starved", "Waiting", "Start", "Compile", "Peak memory"], rows)
    }

    fn spans_table(&self, f: &mut Formatter) -> fmt::Result {
        // The spans that do not fit are the cheapest, and an outer one is taken to cost as much as any inside it.
        let mut costs: Vec<f64> = self.spans.iter().map(|row| row.total_seconds.max(row.span_seconds)).collect();
        let depth = |row: &Row| row.name.matches(NESTED).count();
        let mut outer: Vec<usize> = Vec::new();
        for (place, row) in self.spans.iter().enumerate() {
            outer.retain(|&outer| depth(&self.spans[outer]) < depth(row));
            outer.iter().for_each(|&outer| costs[outer] = costs[outer].max(costs[place]));
            outer.push(place);
        }
        let mut order: Vec<usize> = (0..costs.len()).collect();
        order.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
        let shown = order.len().min(f.precision().unwrap_or(ROWS));
        order[..shown].sort_unstable();
        let cells = |row: &Row| {
            let name = "  ".repeat(depth(row)) + row.name.rsplit(NESTED).next().unwrap_or("");
            let [total, own] = [row.total_seconds, row.self_seconds].map(|time| Seconds(time).to_string());
            [name, count(row.span_count), time(row.span_seconds), total, own, row.calls.to_string()]
        };
        let headings = ["Span ", "Count", "Duration", "Device time", "Without inner spans", "Operations"];
        table(f, headings, order.iter().map(|&place| cells(&self.spans[place])))
    }
}

fn periods_table(f: &mut Formatter, kind: &str, periods: &[Period]) -> fmt::Result {
    let mut slowest: Vec<&Period> = periods.iter().collect();
    slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let Some(median) = slowest.get(periods.len() / 2) else { return Ok(()) };
    let heading = format!("Slowest {kind} of {}, median {} ", periods.len(), Seconds(median.seconds));
    let cells = |period: &&Period| {
        let [start, seconds] = [period.start_seconds, period.seconds].map(|time| Seconds(time).to_string());
        let [device, queued, blocked] =
            [period.device_seconds, period.queued_seconds, period.blocked_seconds].map(time);
        [period.name.clone(), start, seconds, device, queued, blocked, period.priority.clone(), period.error.clone()]
    };
    let shown = f.precision().unwrap_or(PERIODS);
    let headings = [&*heading, "Began", "Duration", "Device time", "Queued", "Blocked", "Priority ", "Error "];
    table(f, headings, slowest.iter().take(shown).map(cells))
}

impl Display for Summary {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let latest = if self.overwritten > 0 { "The latest " } else { "" };
        writeln!(f, "{latest}{} records over {}", self.records, Seconds(self.seconds))?;
        if self.dropped > 0 {
            writeln!(f, "{} later records did not fit in the profiler's buffer, and are left out", self.dropped)?;
        }
        if !self.reason.is_empty() {
            writeln!(f, "Saved because {}", plain(&self.reason))?;
        }
        self.findings_list(f)?;
        self.devices_table(f)?;
        periods_table(f, "jobs", &self.jobs)?;
        periods_table(f, "steps", &self.steps)?;
        work_table(f, "Operation ", &self.operations)?;
        self.spans_table(f)?;
        work_table(f, "Line ", &self.lines)?;
        for device in &self.devices {
            holdings_table(f, &format!("At the peak of {} ", device.device), &device.at_peak)?;
        }
        let has_ranks = self.peaks.iter().any(|peak| peak.rank > 0);
        let peaks = self.peaks.iter().map(|peak| {
            let device = if has_ranks { format!("rank {} {}", peak.rank, peak.device) } else { peak.device.clone() };
            [device, peak.dtype.clone(), format!("{:.1}", peak.gflops), format!("{:.1}", peak.gigabytes_per_second)]
        });
        table(f, ["Measured peak ", "Dtype ", "GFLOP/s", "GB/s"], peaks)
    }
}
