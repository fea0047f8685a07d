//! Many reports, stored compactly. The usual task takes under 200 bytes.
//!
//! Tasks and spans own no memory of their own here: their text is copied. So a ring forgets a chunk with nothing to free.

use std::ops::Range;

use super::record::Time;
use crate::actors::report::{Report, SpanLabel, TaskExtra, TaskFacts, TaskReport};
use crate::actors::trace::TraceContext;

/// The most that is kept of a thread's or a job's name, in bytes.
const MAX_NAME: usize = 1024;

/// Where something was queued: the names and the fields of its spans, its thread and its job.
pub(super) type Whereabouts<'a> = [&'a str; 4];

/// The same, as the bounds of its parts in a chunk's text.
#[derive(Clone, Copy)]
pub(super) struct Bounds([u32; 5]);

#[derive(Clone, Copy)]
struct StoredTask {
    facts: TaskFacts,
    whereabouts: Bounds,
    /// How many of the chunk's next shape bytes, frees and extras are its own.
    shape_bytes: u16,
    frees: u32,
    has_extra: bool,
}

/// A thread's stay in a span.
#[derive(Clone)]
pub(super) struct Stay {
    pub name: &'static str,
    pub number: u64,
    pub time: Range<Time>,
    pub whereabouts: Bounds,
}

#[derive(Clone)]
pub(super) struct Chunk {
    tasks: Vec<StoredTask>,
    shapes: Vec<u8>,
    freed: Vec<[u64; 2]>,
    extras: Vec<TaskExtra>,
    text: String,
    pub stays: Vec<Stay>,
    pub reports: Vec<(Bounds, Report)>,
}

impl Chunk {
    /// An empty one with room for so many usual reports, so that it seldom grows. Memory that is never written costs nothing.
    pub(super) fn new(reports: usize) -> Self {
        #[allow(unused_mut, reason = "only Linux is asked for huge pages")]
        let mut tasks = Vec::with_capacity(reports);
        #[cfg(target_os = "linux")]
        crate::devices::huge_pages::prefer(&mut tasks);
        Self {
            tasks,
            shapes: Vec::with_capacity(16 * reports),
            freed: Vec::with_capacity(2 * reports),
            extras: Vec::with_capacity(reports / 4),
            text: String::with_capacity(32 * reports),
            stays: Vec::with_capacity(reports / 4),
            reports: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.tasks.len() + self.stays.len() + self.reports.len()
    }

    /// Keeps its memory, but for what a rare burst of frees or of long fields has taken.
    pub(super) fn clear(&mut self) {
        let reports = self.len();
        self.tasks.clear();
        self.shapes.clear();
        self.freed.clear();
        self.freed.shrink_to(4 * reports);
        self.extras.clear();
        self.text.clear();
        self.text.shrink_to(128 * reports);
        self.stays.clear();
        self.reports.clear();
    }

    fn write(&mut self, spans: Option<&SpanLabel>, names: [&str; 2]) -> Bounds {
        let [thread, job] = names.map(|name| &name[..name.floor_char_boundary(MAX_NAME)]);
        let parts = [spans.map_or("", SpanLabel::names), spans.map_or("", SpanLabel::fields), thread, job];
        let mut bounds = [self.text.len() as u32; 5];
        for (part, end) in parts.into_iter().zip(&mut bounds[1..]) {
            self.text.push_str(part);
            *end = self.text.len() as u32;
        }
        Bounds(bounds)
    }

    pub(super) fn write_context(&mut self, context: &TraceContext) -> Bounds {
        self.write(context.spans.as_deref(), [&context.thread, context.job.as_deref().unwrap_or_default()])
    }

    pub(super) fn whereabouts(&self, Bounds(bounds): Bounds) -> Whereabouts<'_> {
        std::array::from_fn(|part| &self.text[bounds[part] as usize..bounds[part + 1] as usize])
    }

    pub(super) fn push_stay(&mut self, label: &SpanLabel, thread: &str, time: Range<Time>) {
        let whereabouts = self.write(Some(label), [thread, ""]);
        self.stays.push(Stay { name: label.name, number: label.number, time, whereabouts });
    }

    #[inline]
    pub(super) fn push_task(&mut self, whereabouts: Bounds, task: &TaskReport) {
        self.shapes.extend_from_slice(&task.shapes.0);
        self.freed.extend_from_slice(&task.freed);
        self.extras.extend(task.extra.as_deref().cloned());
        self.tasks.push(StoredTask {
            facts: task.facts,
            whereabouts,
            shape_bytes: task.shapes.0.len() as u16,
            frees: task.freed.len() as u32,
            has_extra: task.extra.is_some(),
        });
    }

    /// When its earliest task began.
    pub(super) fn first_start(&self) -> Option<Time> {
        self.tasks.iter().map(|task| task.facts.began).min()
    }

    pub(super) fn for_each_task(&self, mut visit: impl FnMut(Whereabouts, &TaskReport)) {
        let Some(first) = self.tasks.first() else { return };
        let mut task = TaskReport { facts: first.facts, shapes: Default::default(), freed: Vec::new(), extra: None };
        let mut shapes = self.shapes.iter();
        let mut freed = self.freed.iter();
        let mut extras = self.extras.iter();
        for stored in &self.tasks {
            task.facts = stored.facts;
            task.shapes.0.clear();
            task.shapes.0.extend(shapes.by_ref().take(stored.shape_bytes.into()));
            task.freed.clear();
            task.freed.extend(freed.by_ref().take(stored.frees as usize));
            task.extra = stored.has_extra.then(|| extras.next().cloned().map(Box::new)).flatten();
            visit(self.whereabouts(stored.whereabouts), &task);
        }
    }
}
