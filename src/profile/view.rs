//! A trace's records, for questions of your own.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use super::record::{Kind, NESTED, Record};
use super::{Trace, fields};

/// One thing that happened, from [`Trace::records`]. Times count from the start of the trace. Text that does not apply to
/// its kind is empty.
#[derive(Clone, Copy)]
pub struct TraceRecord<'a>(&'a Record);

impl Trace {
    /// Its records, in the order of their starts.
    pub fn records(&self) -> impl ExactSizeIterator<Item = TraceRecord<'_>> {
        self.records.iter().map(TraceRecord)
    }
}

impl<'a> TraceRecord<'a> {
    /// For a message, `operation`, `upload`, `send`, `receive`, `read` or `barrier`. Otherwise `start` for a device's,
    /// `compile`, `stream` for a GPU's copy or collective, `pass` for a replica's part of a step, `span` or `job`.
    pub fn kind(self) -> &'static str {
        self.0.kind.name()
    }

    /// The name of the call, the span or the job.
    pub fn name(self) -> &'a str {
        &self.0.name
    }

    /// Whether it is part of the call's gradient.
    pub fn is_backward(self) -> bool {
        self.0.backward
    }

    /// The rank of its process.
    pub fn rank(self) -> u32 {
        self.0.rank
    }

    /// The device.
    pub fn device(self) -> &'a str {
        &self.0.device
    }

    /// When it was queued. For what is not a message, this is its start.
    pub fn queued(self) -> Duration {
        Duration::from_nanos(if self.0.kind == Kind::Span { self.0.start } else { self.0.queued_ns })
    }

    /// When it began.
    pub fn start(self) -> Duration {
        Duration::from_nanos(self.0.start)
    }

    /// How long it took.
    pub fn duration(self) -> Duration {
        Duration::from_nanos(self.0.duration)
    }

    /// The file and line of the call.
    pub fn line(self) -> &'a str {
        &self.0.line
    }

    /// The names of the spans around it, the outermost first.
    pub fn spans(self) -> impl Iterator<Item = &'a str> {
        self.0.span.split(NESTED).filter(|name| !name.is_empty())
    }

    /// A field's value in the innermost of those spans that has it; or else what [`Trace::group_by`] groups by under that name.
    pub fn field(self, name: &str) -> Option<Cow<'a, str>> {
        fields::value(&self.0.span_fields, name).or_else(|| self.0.attribute(name).map(Cow::Borrowed))
    }

    /// The name of its job.
    pub fn job(self) -> &'a str {
        &self.0.job
    }

    /// Its arithmetic.
    pub fn flops(self) -> u64 {
        self.0.flops
    }

    /// The size of its operands and results.
    pub fn bytes(self) -> u64 {
        self.0.bytes
    }

    /// The bytes in the device's tensors as it ended.
    pub fn live_bytes(self) -> u64 {
        self.0.live_bytes
    }

    /// Why it failed.
    pub fn error(self) -> &'a str {
        &self.0.error
    }
}

impl fmt::Debug for TraceRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
