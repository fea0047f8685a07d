//! Turns the reports of a recording into a trace's records.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::buffer::Contents;
use super::chunk::{Chunk, Stay, Whereabouts};
use super::order;
use super::record::{BlockedBy, JobDetails, Kind, Record, Text, Texts, Time};
use super::trace::Trace;
use crate::actors::Holder;
use crate::actors::line::{Line, is_ours};
use crate::actors::report::{JobReport, Report, Shapes, TaskExtra, TaskFacts, TaskReport};
use crate::actors::trace::nanoseconds;
use crate::devices::Clock;
use crate::error::Site;
use crate::module_path::ModulePath;
use crate::{Device, Priority};

pub(super) fn trace(contents: Contents) -> Trace {
    let Contents { full, newest, dropped, overwritten, began: (started, wall_time), .. } = contents;
    let chunks: Vec<Arc<Chunk>> = full.into_iter().chain([Arc::new(newest)]).collect();
    // A ring's trace begins with its first task. What began sooner is cut short.
    let first_task = (overwritten > 0).then(|| chunks.iter().filter_map(|chunk| chunk.first_start()).min());
    let origin = first_task.flatten().unwrap_or(started).max(started);

    let mut converter = Converter { origin, ..Converter::default() };
    converter.records.reserve(chunks.iter().map(|chunk| chunk.len()).sum());
    for chunk in chunks {
        chunk.for_each_task(|whereabouts, task| converter.add_task(whereabouts, task));
        chunk.stays.iter().for_each(|stay| converter.add_stay(chunk.whereabouts(stay.whereabouts), stay));
        chunk.reports.iter().for_each(|(bounds, report)| converter.add(chunk.whereabouts(*bounds), report));
    }
    let began = wall_time + Duration::from_nanos(origin - started);
    let began = began.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64);
    let (mut records, earlier) = converter.finish();
    order::arrange(&mut records);
    Trace { dropped, overwritten, earlier, ..Trace::new(records, began) }
}

/// The tensors that a device had at one time.
struct Census {
    time: Time,
    tensors: Arc<[(u64, Holder)]>,
}

#[derive(Default)]
struct Converter {
    origin: Time,
    records: Vec<Record>,
    first_censuses: HashMap<Device, Census>,
    /// By device, the id of the task that made it, and its size.
    parameters: HashMap<(Text, u64, u64), ModulePath>,
    texts: Texts,
    /// What has been formatted, so that it is not formatted again.
    devices: HashMap<Device, Text>,
    lines: HashMap<usize, (Text, bool)>,
    shapes: HashMap<Shapes, (u32, [Text; 2])>,
    last_whereabouts: [Text; 4],
}

impl Converter {
    fn add_stay(&mut self, whereabouts: Whereabouts, stay: &Stay) {
        let slice = self.slice(Kind::Span, stay.name, stay.time.start, stay.time.end);
        let record = Record { id: stay.number, ..self.placed(slice, whereabouts) };
        self.records.extend((stay.time.end >= self.origin).then_some(record));
    }

    fn add(&mut self, whereabouts: Whereabouts, report: &Report) {
        let record = match report {
            Report::Job(job) => self.job(whereabouts, job),
            Report::Census { device, time, tensors } => {
                let census = || Census { time: time.saturating_sub(self.origin), tensors: tensors.clone() };
                self.first_censuses.entry(*device).or_insert_with(census);
                return;
            }
            Report::Parameters { device, names } => {
                let device = self.device(*device);
                return self
                    .parameters
                    .extend(names.iter().map(|&(id, bytes, name)| ((device.clone(), id, bytes as u64), name)));
            }
            Report::Start { device, time } => {
                let slice = self.slice(Kind::Start, "device start", time.start, time.end);
                Record { device: self.device(*device), ..self.placed(slice, whereabouts) }
            }
            Report::Pass { device, site, step, queued, time } => Record {
                device: self.device(*device),
                line: self.line(site).0,
                id: *step,
                queued_ns: queued.saturating_sub(self.origin),
                clock: self.texts.get(Clock::Host.name()),
                ..self.slice(Kind::Pass, "passes", time.start, time.end)
            },
            Report::Stream { work, .. } if nanoseconds(work.began) < self.origin => return,
            Report::Stream { device, work } => Record {
                device: self.device(*device),
                stream: self.texts.get(work.stream),
                bytes: work.bytes as u64,
                clock: self.texts.get(Clock::Device.name()),
                ..self.slice(Kind::Stream, work.name, nanoseconds(work.began), nanoseconds(work.began + work.running))
            },
        };
        self.records.push(record);
    }

    fn slice(&mut self, kind: Kind, name: &str, began: Time, ended: Time) -> Record {
        let start = began.saturating_sub(self.origin);
        let duration = ended.saturating_sub(self.origin + start);
        let queued_ns = if kind == Kind::Span { 0 } else { start };
        Record { kind, name: self.texts.get(name), start, duration, queued_ns, ..Record::default() }
    }

    fn placed(&mut self, record: Record, whereabouts: Whereabouts) -> Record {
        for (last, text) in self.last_whereabouts.iter_mut().zip(whereabouts).filter(|(last, text)| ***last != **text) {
            *last = self.texts.get(text);
        }
        let [span, span_fields, thread, job] = self.last_whereabouts.clone();
        Record { span, span_fields, thread, job, ..record }
    }

    fn add_task(&mut self, whereabouts: Whereabouts, task: &TaskReport) {
        let facts @ TaskFacts { site, .. } = &task.facts;
        let none = TaskExtra::default();
        let extra = task.extra.as_deref().unwrap_or(&none);
        let slice = self.slice(facts.kind.into(), site.operation, facts.began + extra.compiling, facts.ended);
        let (line, internal) = self.line(site);
        let [shapes, output] = self.shapes(task);
        let record = Record {
            device: self.device(facts.device),
            kernel: facts.kernel.map(|kernel| self.texts.show(kernel)).unwrap_or_default(),
            backward: site.backward,
            shapes,
            output,
            dtype: facts.dtype.map(|dtype| self.texts.show(dtype)).unwrap_or_default(),
            clock: self.texts.get(facts.clock.name()),
            flops: facts.cost.flops,
            bytes: facts.cost.bytes,
            queued_ns: facts.queued.saturating_sub(self.origin),
            device_start: extra.began_on_device.map_or(0, |began| began.saturating_sub(self.origin)),
            line,
            internal,
            module: self.texts.get(site.module.layer().unwrap_or_default()),
            priority: self.priority(facts.priority),
            caller: facts.caller,
            id: facts.id,
            live_bytes: facts.live as u64,
            made_bytes: facts.made as u64,
            temporary_bytes: extra.temporary as u64,
            freed: task.freed[..].into(),
            copied_bytes: extra.copied as u64,
            members: self.texts.get(&extra.members_text()),
            source: extra.source.map(|(device, _)| self.device(device)).unwrap_or_default(),
            source_id: extra.source.map_or(0, |(_, id)| id),
            through_host: extra.through_host,
            interrupted: extra.is_interrupted,
            joined_to: extra.joined_to.unwrap_or(0),
            error: self.texts.get(extra.error.as_deref().unwrap_or_default()),
            ..self.placed(slice, whereabouts)
        };
        if extra.compiling > 0 {
            let Record { device, kernel, line, id, queued_ns, .. } = record.clone();
            let slice = self.slice(Kind::Compile, "compile", facts.began, facts.began + extra.compiling);
            let clock = self.texts.get(Clock::Host.name());
            self.records.push(Record { device, kernel, line, clock, id, queued_ns, ..slice });
        }
        self.records.push(record);
    }

    /// The shapes of a task's inputs, and of its result.
    fn shapes(&mut self, task: &TaskReport) -> [Text; 2] {
        let more_outputs = task.facts.more_outputs;
        if let Some((_, texts)) = self.shapes.get(&task.shapes).filter(|(more, _)| *more == more_outputs) {
            return texts.clone();
        }
        let texts = [task.inputs_text(), task.output_text().unwrap_or_default()].map(|text| self.texts.get(&text));
        self.shapes.insert(task.shapes.clone(), (more_outputs, texts.clone()));
        texts
    }

    fn job(&mut self, whereabouts: Whereabouts, job: &JobReport) -> Record {
        let totals = &job.totals;
        let time = |time: Duration| time.as_nanos() as Time;
        let blocked_by = totals.blocked_by.iter().map(|blocker| BlockedBy {
            job: blocker.job.clone().map(Text::from).unwrap_or_default(),
            priority: self.priority(blocker.priority),
            ns: time(blocker.time),
        });
        let details = JobDetails {
            blocked_by: blocked_by.collect(),
            elapsed_ns: time(totals.elapsed),
            queued_ns: time(totals.queued),
            run_ns: time(totals.run),
            blocked_ns: time(totals.blocked),
            operations: totals.operations,
            peak_bytes: totals.peak_bytes as u64,
            batches: totals.batches,
            admitted_after_ns: job.admitted.saturating_sub(job.began.max(self.origin)),
            last_wait_ns: job.last_wait,
            parent: job.parent.unwrap_or(0),
            requests: job.requests[..].into(),
            in_batch: job.is_in_batch,
        };
        let name = if let [.., ""] = whereabouts { "job" } else { whereabouts[3] };
        let slice = self.slice(Kind::Job, name, job.began, job.began + details.elapsed_ns);
        Record {
            caller: job.number,
            priority: self.priority(job.priority),
            error: self.texts.get(job.failure.as_ref().map_or("", |(_, message)| message)),
            totals: Some(Box::new(details)),
            ..self.placed(slice, whereabouts)
        }
    }

    fn device(&mut self, device: Device) -> Text {
        self.devices.entry(device).or_insert_with(|| self.texts.show(device)).clone()
    }

    fn priority(&mut self, priority: Priority) -> Text {
        self.texts.show(priority)
    }

    /// A call's file and line, and whether that is the library's own.
    fn line(&mut self, site: &Site) -> (Text, bool) {
        let place = std::ptr::from_ref(site.location).addr();
        self.lines.entry(place).or_insert_with(|| (self.texts.show(Line(site)), is_ours(site))).clone()
    }

    /// The records, and the tensors that were made before them.
    fn finish(mut self) -> (Vec<Record>, Vec<Record>) {
        let mut censuses: Vec<_> = std::mem::take(&mut self.first_censuses).into_iter().collect();
        censuses.sort_by_key(|(device, _)| *device);
        let mut earlier = Vec::new();
        for (device, Census { time, tensors }) in censuses {
            let device = self.device(device);
            let before = self.records.iter().filter(|record| record.made_bytes > 0 && record.start <= time);
            let recorded: HashSet<u64> =
                before.filter(|record| record.device == device).map(|record| record.id).collect();
            for (id, holder) in tensors.iter().filter(|(id, holder)| holder.bytes > 0 && !recorded.contains(id)) {
                earlier.push(Record { device: device.clone(), id: *id, ..self.tensor(holder) });
            }
        }
        // A task that made several tensors at once has another size than any of them, and keeps its own name.
        for record in self.records.iter_mut().filter(|record| record.made_bytes > 0 && !self.parameters.is_empty()) {
            if let Some(path) = self.parameters.get(&(record.device.clone(), record.id, record.made_bytes)) {
                record.parameter = self.texts.get(path.parameter().unwrap_or_default());
            }
        }
        (self.records, earlier)
    }

    fn tensor(&mut self, holder: &Holder) -> Record {
        let record = Record { made_bytes: holder.bytes as u64, ..Record::default() };
        let Some((site, meta)) = &holder.made else { return record };
        Record {
            name: self.texts.get(site.operation),
            backward: site.backward,
            line: self.line(site).0,
            dtype: self.texts.show(meta.spec.dtype),
            output: self.texts.show(format_args!("{:?}", meta.spec.shape)),
            job: holder.job.clone().map(Text::from).unwrap_or_default(),
            parameter: self.texts.get(holder.parameter.parameter().unwrap_or_default()),
            ..record
        }
    }
}
