//! What the runtime tells a profiler. Reports are numbers and shared references: text is made only when they are read.
//!
//! Times are nanoseconds on the clock of `trace::now`.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::holders::Holder;
use super::priority::Priority;
use super::totals::JobTotals;
use crate::devices::{Clock, StreamWork};
use crate::error::Site;
use crate::module_path::ModulePath;
use crate::ops::cost::Cost;
use crate::ops::{Dims, KernelName};
use crate::{DType, Device, ErrorKind};

/// One of the user's spans.
pub(crate) struct SpanLabel {
    /// No other span has it.
    pub number: u64,
    pub name: &'static str,
    /// The names of the spans around it and its own, and from `fields_start` on their fields.
    pub text: String,
    pub fields_start: usize,
}

impl SpanLabel {
    /// As in `step > layer`.
    pub(crate) fn names(&self) -> &str {
        &self.text[..self.fields_start]
    }

    /// As in `number=3 route="/v1/chat"`.
    pub(crate) fn fields(&self) -> &str {
        &self.text[self.fields_start..]
    }
}

/// Anything but a task.
#[derive(Clone)]
pub(crate) enum Report {
    /// The tensors on a device before its next task, each with the id of the task that made it.
    Census {
        device: Device,
        time: u64,
        tensors: Arc<[(u64, Holder)]>,
    },
    /// Tensors that have turned out to be parameters, each by the id of the task that made it and its size.
    Parameters {
        device: Device,
        names: Arc<[(u64, usize, ModulePath)]>,
    },
    Job(Box<JobReport>),
    Start {
        device: Device,
        time: Range<u64>,
    },
    /// A replica's forward and backward passes in one training step.
    Pass {
        device: Device,
        site: Site,
        step: u64,
        queued: u64,
        time: Range<u64>,
    },
    Stream {
        device: Device,
        work: StreamWork,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TaskKind {
    Operation,
    Upload,
    Send,
    Receive,
    Read,
    Barrier,
}

impl TaskKind {
    pub(crate) fn name(self) -> &'static str {
        ["operation", "upload", "send", "receive", "read", "barrier"][self as usize]
    }
}

/// A message that an actor has dealt with. docs/profiling.md describes the fields.
///
/// Its parts lie apart so that a recording can keep the usual task in few bytes, with nothing to free.
#[derive(Clone)]
pub(crate) struct TaskReport {
    pub facts: TaskFacts,
    /// The shape that goes with the dtype, and then those of the inputs.
    pub shapes: Shapes,
    /// The bytes that have been freed since the last operation, by the id of the task that made them.
    pub freed: Vec<[u64; 2]>,
    pub extra: Option<Box<TaskExtra>>,
}

#[derive(Clone, Copy)]
pub(crate) struct TaskFacts {
    pub kind: TaskKind,
    pub site: Site,
    pub device: Device,
    pub id: u64,
    pub caller: u64,
    pub priority: Priority,
    pub kernel: Option<KernelName>,
    /// Of the first result; or of the first input, if there is no result.
    pub dtype: Option<DType>,
    pub more_outputs: u32,
    pub queued: u64,
    pub began: u64,
    pub ended: u64,
    pub clock: Clock,
    pub cost: Cost,
    pub live: usize,
    pub made: usize,
}

/// What most tasks on the CPU have none of.
#[derive(Clone, Default)]
pub(crate) struct TaskExtra {
    pub compiling: u64,
    /// When the hardware began, if it says so. The task then ends that much later than `ended`.
    pub began_on_device: Option<u64>,
    /// It is counted only for the log.
    pub queue: usize,
    pub temporary: usize,
    pub copied: usize,
    pub members: SmallVec<[KernelName; 4]>,
    /// The send that a receive belongs to.
    pub source: Option<(Device, u64)>,
    pub through_host: bool,
    /// More of the operation follows, after urgent work.
    pub is_interrupted: bool,
    /// If it ran in one kernel with another task that has the time, that task's id.
    pub joined_to: Option<u64>,
    pub error: Option<Box<str>>,
}

#[derive(Clone)]
pub(crate) struct JobReport {
    pub number: u64,
    pub priority: Priority,
    pub began: u64,
    /// When it had its place in a scheduler, or its first batch.
    pub admitted: u64,
    /// How long it had been waiting for one of those when it failed.
    pub last_wait: u64,
    pub totals: JobTotals,
    /// The number of the job that it was started in.
    pub parent: Option<u64>,
    /// If it is a batch, the numbers of the jobs that it answers.
    pub requests: Vec<u64>,
    /// It is a batch, or was started in one.
    pub is_in_batch: bool,
    pub failure: Option<(ErrorKind, String)>,
}

/// A list of shapes, each as its rank and its sizes, in LEB128.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Shapes(pub Vec<u8>);

impl Shapes {
    pub(super) fn push(&mut self, shape: &[usize]) {
        self.0.push(shape.len() as u8);
        for mut size in shape.iter().copied() {
            while size >= 0x80 {
                self.0.push(size as u8 | 0x80);
                size >>= 7;
            }
            self.0.push(size as u8);
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Dims> {
        let mut numbers = self
            .0
            .split_inclusive(|byte| byte & 0x80 == 0)
            .map(|bytes| bytes.iter().rev().fold(0, |size, byte| size << 7 | usize::from(byte & 0x7f)));
        std::iter::from_fn(move || {
            let rank = numbers.next()?;
            Some(numbers.by_ref().take(rank).collect())
        })
    }
}

impl TaskReport {
    pub(super) fn extra_mut(&mut self) -> &mut TaskExtra {
        self.extra.get_or_insert_default()
    }

    pub(crate) fn inputs_text(&self) -> String {
        format!("{:?}", self.shapes.iter().skip(1).collect::<Vec<_>>())
    }

    /// The first result's shape, and how many more results there are.
    pub(crate) fn output_text(&self) -> Option<String> {
        let first = self.shapes.iter().next()?;
        Some(match self.facts.more_outputs {
            0 => format!("{first:?}"),
            more => format!("{first:?} and {more} more"),
        })
    }
}

impl TaskExtra {
    pub(crate) fn members_text(&self) -> String {
        self.members.iter().map(KernelName::to_string).collect::<Vec<_>>().join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_of_any_size_come_back_whole() {
        let all: [&[usize]; 4] = [&[], &[0, 127, 128], &[usize::MAX, 1], &[16_384; 8]];
        let mut shapes = Shapes::default();
        all.iter().for_each(|shape| shapes.push(shape));
        assert_eq!(shapes.iter().map(|shape| shape.to_vec()).collect::<Vec<_>>(), all);
    }
}
