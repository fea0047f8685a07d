//! The reports of one recording: the first so many, or the latest so many.
//!
//! They lie in chunks that do not change once they are full. So a snapshot shares them, and holds up no actor.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;

use super::chunk::Chunk;
use super::record::Time;
use crate::actors::report::{JobReport, Report, SpanLabel, TaskReport};
use crate::actors::trace::{Listener, TraceContext, now};

/// A ring has this many chunks, of no more than so many reports, since a snapshot copies the newest. Any other recording has
/// larger ones, which need fewer allocations and page faults.
const RING_CHUNKS: usize = 128;
const MAX_RING_CHUNK: usize = 2048;
const MAX_CHUNK: usize = 1 << 16;
/// A ring asks for the live tensors this many times in each turn, since it forgets the answers too.
const CENSUSES: usize = 4;

/// What a buffer holds at one moment.
#[derive(Clone)]
pub(super) struct Contents {
    pub full: VecDeque<Arc<Chunk>>,
    pub newest: Chunk,
    /// How many records it has taken in, how many later ones it has refused, and how many earlier ones forgotten.
    records: usize,
    pub dropped: u64,
    pub overwritten: u64,
    pub began: (Time, SystemTime),
}

/// What a flight recorder is told about, so that it can save the ring.
pub(super) trait Trigger: Send + Sync {
    fn job_ended(&self, buffer: &Buffer, name: Option<&str>, job: &JobReport);

    fn step_ended(&self, buffer: &Buffer, step: &SpanLabel, time: Time);
}

pub(super) struct Buffer {
    /// `None` once the recording has ended.
    contents: Mutex<Option<Contents>>,
    capacity: usize,
    /// How many reports fill a chunk.
    chunk: usize,
    /// Chunks that a ring has forgotten, the oldest first. Each is used again once no snapshot shares it. Allocating new ones
    /// instead would fragment the heap a little more with every snapshot.
    retired: Mutex<VecDeque<Arc<Chunk>>>,
    /// Only a ring has one.
    pub trigger: Option<Arc<dyn Trigger>>,
    census_round: AtomicU64,
    /// Some thread has found it through its subscriber's filters.
    pub is_reached: AtomicBool,
}

fn new_round() -> u64 {
    static ROUNDS: AtomicU64 = AtomicU64::new(0);
    ROUNDS.fetch_add(1, Relaxed)
}

impl Buffer {
    pub(super) fn new(capacity: usize, trigger: Option<Arc<dyn Trigger>>) -> Self {
        let chunk = match trigger {
            Some(_) => capacity.div_ceil(RING_CHUNKS).min(MAX_RING_CHUNK),
            None => capacity.clamp(1, MAX_CHUNK),
        };
        let contents = Contents {
            full: VecDeque::new(),
            newest: Chunk::new(chunk),
            records: 0,
            dropped: 0,
            overwritten: 0,
            began: (now(), SystemTime::now()),
        };
        Self {
            contents: Some(contents).into(),
            capacity,
            chunk,
            retired: Mutex::default(),
            trigger,
            census_round: new_round().into(),
            is_reached: false.into(),
        }
    }

    pub(super) fn push_stay(&self, label: &SpanLabel, thread: &str, time: Range<Time>) {
        self.contents.lock().iter_mut().for_each(|contents| {
            self.add(contents, true, |chunk| chunk.push_stay(label, thread, time.clone()));
        });
    }

    /// Has `push` add one report, if there is room.
    #[inline]
    fn add(&self, contents: &mut Contents, is_record: bool, push: impl FnOnce(&mut Chunk)) {
        if contents.records >= self.capacity && self.trigger.is_none() {
            contents.dropped += u64::from(is_record);
            return;
        }
        contents.records += usize::from(is_record);
        push(&mut contents.newest);
        if contents.newest.len() == self.chunk {
            self.seal(contents);
        }
    }

    /// Starts a new chunk: in a full ring, in the memory of one that it has forgotten.
    #[cold]
    fn seal(&self, contents: &mut Contents) {
        let chunks = self.capacity.div_ceil(self.chunk);
        let is_ring = self.trigger.is_some();
        let oldest = (is_ring && contents.full.len() == chunks).then(|| contents.full.pop_front()).flatten();
        contents.overwritten += if oldest.is_some() { self.chunk as u64 } else { 0 };
        let mut retired = self.retired.lock();
        retired.extend(oldest);
        let unshared = retired.iter().rposition(|chunk| Arc::strong_count(chunk) == 1);
        let mut next = unshared.and_then(|place| Arc::into_inner(retired.remove(place)?));
        next.iter_mut().for_each(Chunk::clear);
        let next = next.unwrap_or_else(|| Chunk::new(self.chunk));
        contents.full.push_back(Arc::new(std::mem::replace(&mut contents.newest, next)));
        let sealed = contents.full.len() as u64 + contents.overwritten / self.chunk as u64;
        if is_ring && sealed.is_multiple_of(chunks.div_ceil(CENSUSES) as u64) {
            self.census_round.store(new_round(), Relaxed);
        }
    }

    pub(super) fn snapshot(&self) -> Option<Contents> {
        self.contents.lock().clone()
    }

    /// Ends the recording. Threads and messages may refer to the buffer for longer, so it is emptied.
    pub(super) fn close(&self) -> Option<Contents> {
        let contents = self.contents.lock().take();
        self.retired.lock().clear();
        contents
    }
}

impl Listener for Buffer {
    fn hear_tasks(&self, tasks: &mut dyn Iterator<Item = (&TraceContext, &TaskReport)>) {
        let mut guard = self.contents.lock();
        let Some(contents) = guard.as_mut() else { return };
        let mut last = None;
        for (context, task) in tasks {
            self.add(contents, true, |chunk| {
                last.take_if(|(known, _)| !std::ptr::eq(*known, context) || chunk.len() == 0);
                let (_, whereabouts) = *last.get_or_insert_with(|| (context, chunk.write_context(context)));
                chunk.push_task(whereabouts, task);
            });
        }
    }

    fn hear(&self, context: &TraceContext, report: Report) {
        self.contents.lock().iter_mut().for_each(|contents| {
            self.add(contents, !matches!(report, Report::Census { .. } | Report::Parameters { .. }), |chunk| {
                let whereabouts = chunk.write_context(context);
                chunk.reports.push((whereabouts, report.clone()));
            });
        });
        if let (Some(trigger), Report::Job(job)) = (&self.trigger, &report) {
            trigger.job_ended(self, context.job.as_deref(), job);
        }
    }

    fn is_open(&self) -> bool {
        self.contents.lock().is_some()
    }

    fn census_round(&self) -> u64 {
        self.census_round.load(Relaxed)
    }
}
