//! When a GPU ran its work, from events in its streams. Nothing waits for them, so work overlaps as it does untimed.
//!
//! Events tell only the time between them. An *anchor* ties them to the host's clock: it is an event on a stream with no
//! other work, which the GPU reaches as soon as it is recorded.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::gpu::Gpu;
use super::stream::{Event, Stream};
use crate::Result;
use crate::devices::{Clock, Deferred, StreamWork, Timing, is_recording};
use crate::error::error;

/// The driver gives times as `f32` milliseconds, which lose a microsecond after some seconds.
const ANCHOR_LIFE: Duration = Duration::from_secs(1);
/// How many copies and collectives are kept until they are collected.
const MAX_KEPT: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Timeline {
    anchor: Mutex<Option<(Stream, Arc<Anchor>)>>,
    /// The operation that is being timed: its laps so far, and the one under way. Compiling ends a lap.
    operation: Mutex<Option<(Vec<Lap>, OpenLap)>>,
    /// The work of the other streams, the oldest first.
    others: Mutex<VecDeque<(Lap, Label)>>,
}

struct Anchor {
    event: Event,
    time: Instant,
}

pub(super) struct OpenLap {
    anchor: Arc<Anchor>,
    start: Event,
}

struct Lap {
    open: OpenLap,
    end: Event,
}

/// What a trace calls a piece of work on another stream than the kernels'.
#[derive(Clone, Copy)]
pub(super) struct Label {
    pub stream: &'static str,
    pub name: &'static str,
    pub bytes: usize,
}

impl OpenLap {
    fn close(self, stream: &Stream) -> Result<Lap> {
        Ok(Lap { open: self, end: stream.stamp()? })
    }
}

impl Lap {
    /// When it began, and how long it took; or `None` until it has ended.
    fn read(&self) -> Option<(Instant, Duration)> {
        let OpenLap { anchor, start } = &self.open;
        let running = self.end.since(start)?;
        Some((anchor.time + start.since(&anchor.event)?, running))
    }
}

impl Gpu {
    fn open_lap(&self, stream: &Stream) -> Result<OpenLap> {
        let mut kept = self.timeline.anchor.lock();
        if kept.as_ref().is_none_or(|(_, anchor)| anchor.time.elapsed() >= ANCHOR_LIFE) {
            let idle = kept.take().map_or_else(|| Stream::new(&self.context), |(idle, _)| Ok(idle))?;
            let anchor = Anchor { event: idle.stamp()?, time: Instant::now() };
            *kept = Some((idle, Arc::new(anchor)));
        }
        let anchor = kept.as_ref().expect("it has just been made").1.clone();
        Ok(OpenLap { anchor, start: stream.stamp()? })
    }

    /// Starts to time the kernels and the libraries' calls that follow.
    pub(in crate::devices) fn start_timing(&self) -> Result<()> {
        *self.timeline.operation.lock() = Some((Vec::new(), self.open_lap(&self.compute)?));
        Ok(())
    }

    /// Runs what is done once, such as compiling or checking a library, and must not count as the operation's time.
    pub(in crate::devices) fn untimed<T>(&self, work: impl FnOnce() -> T) -> T {
        let Some((mut laps, open)) = self.timeline.operation.lock().take() else { return work() };
        let lap = open.close(&self.compute);
        let outcome = work();
        // Otherwise the operation has no timing.
        if let (Ok(lap), Ok(open)) = (lap, self.open_lap(&self.compute)) {
            laps.push(lap);
            *self.timeline.operation.lock() = Some((laps, open));
        }
        outcome
    }

    /// The timing can be read once [`collect_timings`](Self::collect_timings) has come.
    pub(in crate::devices) fn stop_timing(&self, compiling: Duration) -> Result<Deferred<Timing>> {
        let untimed = || error!(Engine, "the GPU gave no time for the operation");
        let (mut laps, open) = self.timeline.operation.lock().take().ok_or_else(untimed)?;
        laps.push(open.close(&self.compute)?);
        Ok(Deferred::Later(Box::new(move || {
            let times: Vec<_> = laps.iter().map(Lap::read).collect::<Option<_>>().ok_or_else(untimed)?;
            let running: Duration = times.iter().map(|(_, running)| running).sum();
            // A trace draws it in one piece, which ends when its last lap does.
            let began = times.last().and_then(|(began, last)| began.checked_sub(running - *last));
            Ok(Timing { clock: Clock::Device, compiling, began, running: Some(running) })
        })))
    }

    /// Starts to time a copy or a collective, if a recording runs. A failure is left for the work itself to meet.
    pub(super) fn begin_stream_work(&self, stream: &Stream) -> Option<OpenLap> {
        is_recording().then(|| self.open_lap(stream).ok())?
    }

    pub(super) fn end_stream_work(&self, lap: Option<OpenLap>, stream: &Stream, label: Label) {
        let Some(Ok(lap)) = lap.map(|lap| lap.close(stream)) else { return };
        let mut others = self.timeline.others.lock();
        if others.len() == MAX_KEPT {
            others.pop_front();
        }
        others.push_back((lap, label));
    }

    /// Comes when the kernels that have been launched so far are done, with the other streams' work that has ended.
    pub(in crate::devices) fn collect_timings(self: &Arc<Self>) -> Deferred<Vec<StreamWork>> {
        let (notice, done) = mpsc::channel::<()>();
        self.notify(Box::new(|| drop(notice)));
        let gpu = self.clone();
        Deferred::Later(Box::new(move || {
            let _ = done.recv();
            let mut ended = Vec::new();
            gpu.timeline.others.lock().retain(|(lap, Label { stream, name, bytes })| {
                let work =
                    lap.read().map(|(began, running)| StreamWork { stream, name, bytes: *bytes, began, running });
                ended.extend(work);
                work.is_none()
            });
            Ok(ended)
        }))
    }
}
