//! Streams, and the events that join them.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags};

use super::context::Context;
use crate::Result;

/// The driver takes any number that is past its range for its most urgent priority.
const MOST_URGENT: i32 = -100;

/// A queue of work. A new one does not take turns with the application's default stream.
pub(super) struct Stream {
    pub context: Arc<Context>,
    raw: CUstream,
}

// SAFETY: the driver's handles may be used on any thread, and on several at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, 0)
    }

    /// Its kernels get the processors that come free before those of other streams do.
    pub(super) fn urgent(context: &Arc<Context>) -> Result<Self> {
        Self::with_priority(context, MOST_URGENT)
    }

    /// The legacy default stream, which the context owns.
    #[cfg(feature = "tch")]
    pub(super) fn default_of(context: &Arc<Context>) -> Self {
        Self { context: context.clone(), raw: null_mut() }
    }

    fn with_priority(context: &Arc<Context>, priority: i32) -> Result<Self> {
        let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        let mut raw = null_mut();
        // SAFETY: the call writes one handle.
        let create = || unsafe { sys::cuStreamCreateWithPriority(&raw mut raw, flags, priority) };
        context.call("create a stream", create)?;
        Ok(Self { context: context.clone(), raw })
    }

    pub(super) fn raw(&self) -> CUstream {
        self.raw
    }

    /// Makes the event stand for all that has been queued here so far.
    pub(super) fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call("record an event", || unsafe { sys::cuEventRecord(event.raw, self.raw) })
    }

    /// A new event that stands for all that has been queued here so far.
    pub(super) fn mark(&self) -> Result<Event> {
        let event = Event::new(&self.context)?;
        self.record(&event)?;
        Ok(event)
    }

    /// As [`mark`](Self::mark), for an event that also notes when it is reached.
    pub(super) fn stamp(&self) -> Result<Event> {
        let event = Event::with_flags(&self.context, 0)?;
        self.record(&event)?;
        Ok(event)
    }

    /// Holds back what is queued here from now on, until the work that the event now stands for is done.
    pub(super) fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both handles are alive.
        self.context.call("join two streams", || unsafe { sys::cuStreamWaitEvent(self.raw, event.raw, 0) })
    }

    /// Has a thread of the driver's call `then`, when all that has been queued so far is done or the GPU has failed.
    /// It must not use CUDA, nor drop anything that does.
    pub(super) fn when_done<F: FnOnce(CUresult) + Send + 'static>(&self, then: F) -> Result<()> {
        unsafe extern "C" fn run<F: FnOnce(CUresult)>(_: CUstream, result: CUresult, then: *mut c_void) {
            // SAFETY: this is the box that was given up below, and the driver calls only once.
            unsafe { Box::from_raw(then.cast::<F>())(result) }
        }
        // The newer cuLaunchHostFunc is not called after a failure, which is what most needs telling.
        let then = Box::into_raw(Box::new(then)).cast();
        // SAFETY: the stream is alive, and `run` takes the box. If the call fails, the box is only leaked.
        self.context.call("watch a stream", || unsafe { sys::cuStreamAddCallback(self.raw, Some(run::<F>), then, 0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the handle is not used again. The driver lets its work finish.
            self.context.attempt(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
        }
    }
}

/// A place in a stream. One that has never been recorded counts as reached.
pub(super) struct Event {
    context: Arc<Context>,
    raw: CUevent,
}

// SAFETY: the driver's handles may be used on any thread, and on several at once.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        Self::with_flags(context, flags)
    }

    fn with_flags(context: &Arc<Context>, flags: u32) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: the call writes one handle.
        context.call("create an event", || unsafe { sys::cuEventCreate(&raw mut raw, flags) })?;
        Ok(Self { context: context.clone(), raw })
    }

    /// Sleeps until it is reached.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the handle is alive.
        self.context.call("finish its work", || unsafe { sys::cuEventSynchronize(self.raw) })?;
        self.context.healthy()
    }

    /// The time since an earlier [stamp](Stream::stamp), if both have been reached. It does not wait.
    pub(super) fn since(&self, earlier: &Self) -> Option<Duration> {
        type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        // The bindings choose between this and a `_v2` by the toolkit that they were built with. Every driver has this.
        // SAFETY: this is its type in `cuda.h`, and the library is never unloaded.
        static ELAPSED_TIME: LazyLock<Option<ElapsedTime>> =
            LazyLock::new(|| unsafe { sys::culib().get(b"cuEventElapsedTime").ok().map(|symbol| *symbol) });
        let elapsed_time = (*ELAPSED_TIME)?;
        let mut milliseconds = 0.0;
        // SAFETY: both handles are alive, and the call writes one float.
        let result = self.context.attempt(|| unsafe { elapsed_time(&raw mut milliseconds, earlier.raw, self.raw) });
        (result == CUresult::CUDA_SUCCESS).then(|| Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    pub(super) fn is_reached(&self) -> bool {
        // SAFETY: the handle is alive.
        self.context.attempt(|| unsafe { sys::cuEventQuery(self.raw) }) != CUresult::CUDA_ERROR_NOT_READY
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again. Streams that follow it still wait for its work.
        self.context.attempt(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}
