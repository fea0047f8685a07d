//! One thing that happened on a device or a thread. As JSON, it is the `args` of a slice in the trace file.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::actors::report::TaskKind;

/// Nanoseconds, or nanoseconds since the trace began.
pub(super) type Time = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Operation,
    Upload,
    Send,
    Receive,
    Read,
    Barrier,
    /// Of a device.
    Start,
    Compile,
    /// A replica's forward and backward passes in one training step, whose number is the `id`.
    Pass,
    /// A thread's stay in one of the user's spans, whose number is the `id`.
    Span,
    /// A job from its start to its end, whose number is the `caller`.
    Job,
    /// A copy or a collective on another of a GPU's streams than that of its kernels.
    Stream,
    /// Whatever else a file has, such as arrows and counters, which follow from the rest.
    #[default]
    #[serde(other)]
    Other,
}

impl From<TaskKind> for Kind {
    fn from(kind: TaskKind) -> Self {
        match kind {
            TaskKind::Operation => Self::Operation,
            TaskKind::Upload => Self::Upload,
            TaskKind::Send => Self::Send,
            TaskKind::Receive => Self::Receive,
            TaskKind::Read => Self::Read,
            TaskKind::Barrier => Self::Barrier,
        }
    }
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        let names = [
            "operation",
            "upload",
            "send",
            "receive",
            "read",
            "barrier",
            "start",
            "compile",
            "pass",
            "span",
            "job",
            "stream",
        ];
        names.get(self as usize).unwrap_or(&"other")
    }

    /// Whether the host waits for it.
    pub(super) fn is_question(self) -> bool {
        matches!(self, Self::Read | Self::Barrier)
    }

    /// Whether it counts as a device's being busy.
    pub(super) fn is_work(self) -> bool {
        matches!(self, Self::Operation | Self::Upload | Self::Send | Self::Receive | Self::Read)
    }

    /// Whether it is a message, which a caller queued.
    pub(super) fn is_message(self) -> bool {
        self.is_work() || self == Self::Barrier
    }

    /// Whether it lies on a device's own lane, where nothing overlaps.
    pub(super) fn occupies_device(self) -> bool {
        self.is_message() || matches!(self, Self::Start | Self::Compile)
    }
}

/// Text that many records share.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Text(Option<Arc<str>>);

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.as_deref().unwrap_or("")
    }
}

impl From<Arc<str>> for Text {
    fn from(text: Arc<str>) -> Self {
        Self(Some(text).filter(|text| !text.is_empty()))
    }
}

/// Keeps each text once. Most fields are what they were a moment ago, so a few recent ones spare the hashing.
#[derive(Default)]
pub(super) struct Texts {
    all: HashSet<Arc<str>>,
    recent: [Text; 32],
    scratch: String,
}

impl Texts {
    pub(super) fn show(&mut self, value: impl Display) -> Text {
        let mut text = std::mem::take(&mut self.scratch);
        text.clear();
        let _ = write!(text, "{value}");
        let shared = self.get(&text);
        self.scratch = text;
        shared
    }

    pub(super) fn get(&mut self, text: &str) -> Text {
        if text.is_empty() {
            return Text::default();
        }
        let [first, last] = [text.bytes().next(), text.bytes().next_back()].map(|byte| usize::from(byte.unwrap_or(0)));
        let recent = &mut self.recent[(text.len() * 7 + first * 3 + last) % 32];
        if **recent != *text {
            let shared = self.all.get(text).cloned().unwrap_or_else(|| text.into());
            if Arc::strong_count(&shared) == 1 {
                self.all.insert(shared.clone());
            }
            *recent = shared.into();
        }
        recent.clone()
    }
}

thread_local! {
    /// Those of the file that this thread is reading.
    pub(super) static FILE_TEXTS: RefCell<Texts> = RefCell::default();
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Text;

            fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.write_str("text")
            }

            fn visit_str<E>(self, text: &str) -> Result<Text, E> {
                Ok(FILE_TEXTS.with_borrow_mut(|texts| texts.get(text)))
            }
        }

        deserializer.deserialize_str(Visitor)
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Declares the record so that a field with its default value is left out of the file.
macro_rules! record {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub(super) struct Record {
            // The slice itself holds these.
            #[serde(skip)] pub kind: Kind,
            #[serde(skip)] pub rank: u32,
            #[serde(skip)] pub name: Text,
            #[serde(skip)] pub start: Time,
            #[serde(skip)] pub duration: Time,
            /// When the hardware began it, if it said so. It is used up as the trace is put in order.
            #[serde(skip)] pub device_start: Time,
            $($(#[$doc])* #[serde(skip_serializing_if = "is_default")] pub $field: $type,)*
        }
    };
}

record! {
    device: Text,
    /// What the engine was asked to run, where the name is that of the user's call.
    kernel: Text,
    backward: bool,
    shapes: Text,
    output: Text,
    dtype: Text,
    clock: Text,
    flops: u64,
    bytes: u64,
    queued_ns: Time,
    /// From then until it ran, less the device's start and its own kernels' compilation.
    queue_wait_ns: Time,
    line: Text,
    /// The line is the library's own.
    internal: bool,
    /// The layer whose parameter is an operand.
    module: Text,
    /// The names of the spans around it, the outermost first, with [`NESTED`] between them; and their fields.
    span: Text,
    span_fields: Text,
    job: Text,
    priority: Text,
    thread: Text,
    /// The number of its job or else of its thread.
    caller: u64,
    /// Its number among its device's messages.
    id: u64,
    /// The messages that waited as it began, and the bytes in tensors as it ended.
    queue_depth: u64,
    live_bytes: u64,
    made_bytes: u64,
    /// The part of the live bytes that went as it ended.
    temporary_bytes: u64,
    /// The bytes freed since the operation before, by the id of the message that made them.
    freed: Box<[[u64; 2]]>,
    /// Of operands that it could have edited in place, had nothing else held them.
    copied_bytes: u64,
    /// The kernels that ran in its place.
    members: Text,
    /// The send that a receive belongs to.
    source: Text,
    source_id: u64,
    through_host: bool,
    /// It is a part of an operation, whose next part follows after more urgent work.
    interrupted: bool,
    /// It ran in one kernel with the operation of this id, which has the time.
    joined_to: u64,
    error: Text,
    stream: Text,
    /// The name of the tensor that it made, if that is a parameter.
    parameter: Text,
    totals: Option<Box<JobDetails>>,
}

/// A job's totals, and its links to other jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct JobDetails {
    /// Longer than its record, if it began before the trace.
    pub elapsed_ns: Time,
    pub queued_ns: Time,
    pub run_ns: Time,
    pub blocked_ns: Time,
    pub blocked_by: Box<[BlockedBy]>,
    pub operations: u64,
    pub peak_bytes: u64,
    pub batches: u64,
    /// From the start of its record until it had its place in a scheduler.
    pub admitted_after_ns: Time,
    /// How long it had been waiting for a place or a batch when it failed.
    pub last_wait_ns: Time,
    /// The number of the job that it was started in.
    pub parent: u64,
    /// If it is a batch, the numbers of the jobs that it answered.
    pub requests: Box<[u64]>,
    /// It is a batch, or was started in one.
    pub in_batch: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BlockedBy {
    pub job: Text,
    pub priority: Text,
    pub ns: Time,
}

/// A rank, and a device or a thread.
pub(super) type Place<'a> = (u32, &'a str);

/// What [`Record::attribute`] knows.
pub(super) const ATTRIBUTES: [&str; 8] = ["job", "priority", "device", "thread", "kernel", "dtype", "shapes", "module"];
/// The spans in which devices exchange gradients and weights.
const COLLECTIVES: [&str; 5] = ["all_reduce", "reduce_scatter", "all_gather", "broadcast", "exchange"];

pub(super) const NESTED: &str = " > ";

impl Record {
    pub(super) fn end(&self) -> Time {
        self.start + self.duration
    }

    pub(super) fn place(&self) -> Place<'_> {
        (self.rank, &self.device)
    }

    /// A job's whole time.
    pub(super) fn elapsed(&self) -> Time {
        self.totals.as_ref().map_or(self.duration, |totals| totals.elapsed_ns)
    }

    /// The numbers of jobs are odd.
    pub(super) fn is_of_job(&self) -> bool {
        self.caller % 2 == 1
    }

    /// Whether it brings values from outside its device.
    pub(super) fn is_arrival(&self) -> bool {
        matches!(self.kind, Kind::Receive | Kind::Upload)
    }

    /// The outermost collective that it is part of.
    pub(super) fn collective(&self) -> Option<&str> {
        self.span.split(NESTED).find(|name| COLLECTIVES.contains(name))
    }

    pub(super) fn is_in_collective(&self) -> bool {
        self.collective().is_some()
    }

    /// How many messages it stands for, which is more than one for a chain.
    pub(super) fn messages(&self) -> u64 {
        if &*self.kernel == "Chain" { self.members.split(',').count() as u64 } else { 1 }
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&str> {
        let values = [
            &self.job,
            &self.priority,
            &self.device,
            &self.thread,
            &self.kernel,
            &self.dtype,
            &self.shapes,
            &self.module,
        ];
        Some(&**values[ATTRIBUTES.iter().position(|known| *known == name)?]).filter(|value| !value.is_empty())
    }

    /// Who queued it, and how urgently, in words.
    pub(super) fn owner(&self) -> String {
        match (self.is_of_job(), &*self.job) {
            (false, _) => format!("the thread {}", &*self.thread),
            (true, "") => format!("the job #{} ({})", self.caller, &*self.priority),
            (true, name) => format!("the job \"{name}\" ({})", &*self.priority),
        }
    }

    /// The name of the user's call, and whether this is part of its gradient.
    pub(super) fn title(&self) -> String {
        format!("{}{}", &*self.name, if self.backward { " backward" } else { "" })
    }
}
