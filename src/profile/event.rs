//! Reads the event in which an actor reports its work.

use std::fmt::{self, Write};

use tracing::Event;
use tracing::field::{Field, Visit};

use super::record::{Kind, Record, Texts, Time};

/// Completes `record`, for a recording that began at `origin`. The second is for any kernels that had to be compiled.
pub(super) fn read(event: &Event, record: Record, texts: &mut Texts, origin: Time) -> Option<(Record, Option<Record>)> {
    let mut fields = Fields { record, texts, scratch: String::new(), began: 0, compiling: 0, ended: 0 };
    event.record(&mut fields);
    let Fields { mut record, began, compiling, ended, .. } = fields;
    // What was queued for an earlier recording belongs to neither.
    record.queued_ns = record.queued_ns.checked_sub(origin).filter(|_| record.kind != Kind::Other)?;
    (record.start, record.duration) = (began - origin + compiling, ended.saturating_sub(began + compiling));
    if record.name.is_empty() {
        record.name = texts.get(if record.kind == Kind::Start { "device start" } else { "passes" });
    }
    let compilation = (compiling > 0).then(|| record.compilation(compiling, texts));
    Some((record, compilation))
}

impl Record {
    /// The compiling of this operation's kernels, which came just before it.
    fn compilation(&self, duration: Time, texts: &mut Texts) -> Self {
        let Self { device, kernel, line, id, queued_ns, .. } = self.clone();
        let (name, clock, start) = (texts.get("compile"), texts.get("host"), self.start - duration);
        Self {
            kind: Kind::Compile,
            name,
            start,
            duration,
            device,
            kernel,
            line,
            clock,
            id,
            queued_ns,
            ..Self::default()
        }
    }
}

struct Fields<'a> {
    record: Record,
    texts: &'a mut Texts,
    scratch: String,
    began: Time,
    compiling: Time,
    ended: Time,
}

impl Visit for Fields<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        let record = &mut self.record;
        *match field.name() {
            "began" => &mut self.began,
            "compiling" => &mut self.compiling,
            "ended" => &mut self.ended,
            "queued" => &mut record.queued_ns,
            "caller" => &mut record.caller,
            "id" => &mut record.id,
            "flops" => &mut record.flops,
            "bytes" => &mut record.bytes,
            "queue" => &mut record.queue_depth,
            "live" => &mut record.live_bytes,
            "made" => &mut record.made_bytes,
            "temporary" => &mut record.temporary_bytes,
            "copied" => &mut record.copied_bytes,
            "joined_to" => &mut record.joined_to,
            "source_id" => &mut record.source_id,
            _ => return,
        } = value;
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        *match field.name() {
            "backward" => &mut self.record.backward,
            "internal" => &mut self.record.internal,
            "interrupted" => &mut self.record.interrupted,
            "through_host" => &mut self.record.through_host,
            _ => return,
        } = value;
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        let record = &mut self.record;
        *match field.name() {
            "kind" => return record.kind = Kind::named(value),
            "freed" => return record.freed = serde_json::from_str(value).unwrap_or_default(),
            "operation" => &mut record.name,
            "device" => &mut record.device,
            "kernel" => &mut record.kernel,
            "shapes" => &mut record.shapes,
            "output" => &mut record.output,
            "dtype" => &mut record.dtype,
            "clock" => &mut record.clock,
            "at" => &mut record.line,
            "job" => &mut record.job,
            "priority" => &mut record.priority,
            "thread" => &mut record.thread,
            "members" => &mut record.members,
            "source" => &mut record.source,
            "error" => &mut record.error,
            _ => return,
        } = self.texts.get(value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let mut text = std::mem::take(&mut self.scratch);
        text.clear();
        let _ = write!(text, "{value:?}");
        self.record_str(field, &text);
        self.scratch = text;
    }
}
