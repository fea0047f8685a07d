//! A recording that stays on: a ring of the latest records, which is saved when something goes wrong.

use std::collections::VecDeque;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::buffer::{Buffer, Contents, Trigger};
use super::record::Time;
use super::trace::MAX_RECORDS;
use super::{Peak, Profiler, Trace, convert, fields, peaks};
use crate::actors::report::{JobReport, SpanLabel};
use crate::error::{ensure, error};
use crate::library::file;
use crate::{DType, Error, ErrorKind, Result, statuses};

/// The target of the events that tell of saved traces.
const TARGET: &str = "consort::flight_recorder";
const MIN_RECORDS: usize = 1000;

/// The settings of a [`FlightRecorder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct FlightRecorderOptions {
    folder: PathBuf,
    records: usize,
    slow: Option<Duration>,
    interval: Duration,
    files: usize,
    rank: u32,
}

impl FlightRecorderOptions {
    /// Saves into this folder, which is made if need be, whenever a job fails or times out.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            records: 200_000,
            slow: None,
            interval: Duration::from_secs(10),
            files: 32,
            rank: 0,
        }
    }

    /// Also saves when a job, or a trainer's step, takes longer than this.
    pub fn slower_than(self, limit: Duration) -> Self {
        Self { slow: Some(limit), ..self }
    }

    /// How many records the ring holds, from a thousand to ten million; 200,000, unless set. Each takes about 250 bytes.
    pub fn records(self, records: usize) -> Self {
        Self { records, ..self }
    }

    /// The least time between two files that it saves by itself; ten seconds, unless set. One cause that comes meanwhile
    /// is kept, with the ring as it was then: the first failure, or else the first slow job or step, unless a later one is
    /// more than twice as slow.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval: interval.min(crate::actors::FOREVER), ..self }
    }

    /// How many of the files that it has saved by itself are kept; 32, unless set. The oldest is removed first.
    pub fn files(self, files: usize) -> Self {
        Self { files, ..self }
    }

    /// Marks its traces as those of one rank of a cluster, so that they can be merged with the others'.
    pub fn rank(self, rank: u32) -> Self {
        Self { rank, ..self }
    }
}

/// Keeps the latest records in bounded memory, and saves them when asked, or when a job is slow or fails. It ends when it
/// is dropped.
///
/// Files are named `flight-TIME-PROCESS-NUMBER.json.gz`. Each is announced by a `WARN` event of the target
/// `consort::flight_recorder`, and says why it was saved.
///
/// ```
/// use std::time::Duration;
/// use consort::profile::{FlightRecorderOptions, Trace};
/// use consort::{Device, Job, Tensor};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let options = FlightRecorderOptions::new(folder.path()).slower_than(Duration::from_secs(2));
/// let recorder = consort::profile::flight_recorder(options)?;
///
/// Job::new().name("request 7").run_blocking(|| Tensor::rand([64], Device::default()).exp().wait())?;
/// let story = Trace::load(recorder.save()?)?.story("request 7")?;
/// assert_eq!(story.operation_count, 2);
/// # Ok::<(), consort::Error>(())
/// ```
#[must_use = "the recording ends when this is dropped"]
pub struct FlightRecorder {
    profiler: Profiler,
    buffer: Arc<Buffer>,
    saver: Arc<Saver>,
    thread: Option<JoinHandle<()>>,
}

impl Profiler {
    /// Starts it as a [`FlightRecorder`]. First it measures the [peaks](Peak) of the devices that are open.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start); or if a setting is out of range, or the folder cannot be written.
    pub fn flight_recorder(&self, mut options: FlightRecorderOptions) -> Result<FlightRecorder> {
        let FlightRecorderOptions { records, files, .. } = options;
        let is_in_range = (MIN_RECORDS..=MAX_RECORDS).contains(&records);
        ensure!(is_in_range, Invalid, "a flight recorder holds {MIN_RECORDS} to {MAX_RECORDS} records, not {records}");
        ensure!(files > 0, Invalid, "a flight recorder must keep at least one file");
        let unusable = |cause| Error::file(&options.folder, format!("cannot make it a folder: {cause}"));
        std::fs::create_dir_all(&options.folder).map_err(unusable)?;
        options.folder = file::writable(&options.folder.join("flight"))?.with_file_name("");

        let peaks = statuses().into_iter().filter_map(|status| peaks::measure(status.device, DType::F32)).collect();
        let saver = Arc::new(Saver { options, peaks, state: Mutex::default(), changed: Condvar::new() });
        // The chunk that is being filled comes on top, and a file must stay within the limit.
        let buffer = Arc::new(Buffer::new(records.min(MAX_RECORDS / 100 * 99), Some(saver.clone())));
        self.start_with(buffer.clone())?;
        let mut recorder = FlightRecorder { profiler: self.clone(), buffer, saver: saver.clone(), thread: None };
        let thread = std::thread::Builder::new().name("flight recorder".into()).spawn(move || saver.run());
        recorder.thread =
            Some(thread.map_err(|cause| error!(Engine, "cannot start the flight recorder's thread: {cause}"))?);
        Ok(recorder)
    }
}

impl FlightRecorder {
    /// The latest records. The recording goes on, and no device waits.
    ///
    /// # Errors
    ///
    /// If its profiler has been stopped.
    pub fn snapshot(&self) -> Result<Trace> {
        let contents = self.buffer.snapshot().ok_or_else(|| error!(Invalid, "the flight recorder has been stopped"))?;
        Ok(self.saver.trace(contents, ""))
    }

    /// Writes a [`snapshot`](Self::snapshot) into the folder, and returns the file, which the recorder never removes.
    pub fn save(&self) -> Result<PathBuf> {
        self.saver.write(&self.snapshot()?)
    }
}

impl Drop for FlightRecorder {
    /// Waits until a trace that is due has been written.
    fn drop(&mut self) {
        self.profiler.abandon(&self.buffer);
        self.saver.state.lock().is_closed = true;
        self.saver.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
    }
}

impl fmt::Debug for FlightRecorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FlightRecorder").field(&self.saver.options).finish()
    }
}

struct Saver {
    options: FlightRecorderOptions,
    peaks: Vec<Peak>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The ring as it was when something went wrong, and what that was.
    due: Option<(Contents, String)>,
    /// How slow its cause was.
    due_time: Duration,
    files: u64,
    is_closed: bool,
}

impl Saver {
    fn run(&self) {
        let mut saved = VecDeque::new();
        let mut earliest = Instant::now();
        while let Some((contents, reason)) = self.next(earliest) {
            match self.write(&self.trace(contents, &reason)) {
                Ok(path) => saved.push_back(path),
                Err(error) => tracing::warn!(target: TARGET, "{reason}, but the trace was not saved: {error}"),
            }
            if saved.len() > self.options.files {
                saved.pop_front().map(std::fs::remove_file);
            }
            earliest = Instant::now() + self.options.interval;
        }
    }

    /// Waits until a trace is due, or the recorder has ended.
    fn next(&self, earliest: Instant) -> Option<(Contents, String)> {
        let mut state = self.state.lock();
        self.changed.wait_while_until(&mut state, |state| !state.is_closed, earliest);
        self.changed.wait_while(&mut state, |state| !state.is_closed && state.due.is_none());
        state.due.take()
    }

    fn trace(&self, contents: Contents, reason: &str) -> Trace {
        Trace { reason: reason.into(), peaks: self.peaks.clone(), ..convert::trace(contents) }
            .of_rank(self.options.rank)
    }

    fn write(&self, trace: &Trace) -> Result<PathBuf> {
        let number = {
            let files = &mut self.state.lock().files;
            *files += 1;
            *files
        };
        let seconds = (trace.began + trace.end() / 1000) / 1_000_000;
        let path = self.options.folder.join(format!("flight-{seconds}-{}-{number}.json.gz", std::process::id()));
        trace.save(&path)?;
        let reason = if trace.reason.is_empty() { "as asked" } else { &trace.reason };
        tracing::warn!(target: TARGET, "saved {}: {reason}", path.display());
        Ok(path)
    }

    /// A failure counts as infinitely slow. Only a much slower cause replaces one that is due, since snapshots take time.
    fn raise(&self, buffer: &Buffer, time: Duration, reason: impl FnOnce() -> String) {
        let mut state = self.state.lock();
        let is_wanted = state.due.is_none() || time > state.due_time.saturating_mul(2);
        if is_wanted && let Some(contents) = buffer.snapshot() {
            state.due = Some((contents, reason()));
            state.due_time = time;
            self.changed.notify_all();
        }
    }

    fn is_slow(&self, time: Duration) -> bool {
        self.options.slow.is_some_and(|limit| time > limit)
    }
}

impl Trigger for Saver {
    fn job_ended(&self, buffer: &Buffer, name: Option<&str>, job: &JobReport) {
        // The request that it has worked for will say whether this mattered.
        if job.is_in_batch || (name.is_none() && job.parent.is_some()) {
            return;
        }
        let subject = || name.map_or_else(|| format!("the job #{}", job.number), |name| format!("the job {name:?}"));
        match job.failure.as_ref().filter(|(kind, _)| *kind != ErrorKind::Cancelled) {
            Some((_, message)) => self.raise(buffer, Duration::MAX, || format!("{} failed: {message}", subject())),
            None if self.is_slow(job.totals.elapsed) => {
                self.raise(buffer, job.totals.elapsed, || format!("{} took {}", subject(), job.totals))
            }
            None => {}
        }
    }

    fn step_ended(&self, buffer: &Buffer, step: &SpanLabel, time: Time) {
        let time = Duration::from_nanos(time);
        if self.is_slow(time) {
            let number = fields::value(step.fields(), "number").unwrap_or_default();
            self.raise(buffer, time, || format!("step {number} took {time:.1?}, with any wait for the step before it"));
        }
    }
}
