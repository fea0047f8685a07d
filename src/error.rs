//! The crate's one error type.
//!
//! An error is shared by every tensor computed from the operation that failed. It remembers whether anybody has
//! seen it, so that `sync` reports it at most once and an unseen one is logged when its last holder lets go.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::Device;
use crate::module_path::ModulePath;

/// An error's text has the shapes of no more operands than this.
const SHOWN_SHAPES: usize = 6;

/// A value, or a Consort [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for code that reacts to errors. [`Error`]'s text has the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or dimensions do not fit the operation.
    Shape,
    /// The operation is not defined for a dtype.
    #[serde(rename = "dtype")]
    DType,
    /// A device is unknown or unavailable, or operands are on different devices.
    Device,
    /// An index or a label is out of range.
    Index,
    /// Some other argument or value is invalid.
    Invalid,
    /// The device could not allocate a buffer.
    OutOfMemory,
    /// The engine failed, or panicked, in one operation.
    Engine,
    /// The device stopped working, and its tensors are gone.
    DeviceLost,
    /// A call that waits was made on an actor's thread.
    Blocking,
    /// Gradients cannot be computed as asked.
    Autograd,
    /// Gradients are NaN or infinite, or `CONSORT_CHECK=nan` saw an operation make such a value.
    NonFinite,
    /// A file is missing, unreadable or not what it should be.
    File,
    /// A job, or a shutdown, ran out of time.
    Timeout,
    /// A job was cancelled, or its scheduler is shutting down.
    Cancelled,
    /// A queue is full, and the caller may not wait. Trying again later can succeed.
    Overloaded,
}

/// The figures of an operation that would have taken a device past its memory budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Shortage {
    /// What the operation needed.
    pub asked_bytes: usize,
    /// What was live on the device.
    pub live_bytes: usize,
    /// The budget, without the [reserve](crate::Client::set_memory_reserve) unless the work was of `High` priority.
    pub budget_bytes: usize,
}

impl Error {
    pub(crate) fn short_of_memory(shortage: Shortage) -> Self {
        let [asked, used, limit] = [shortage.asked_bytes, shortage.live_bytes, shortage.budget_bytes]
            .map(|bytes| format!("{bytes} bytes ({})", bytesize::ByteSize(bytes as u64)));
        let message = format!("out of memory: asked for {asked}, with {used} used of a limit of {limit}");
        Self::traced(ErrorKind::OutOfMemory, message, Some(shortage), Backtrace::capture())
    }
}

/// The public call that an instruction comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    pub operation: &'static str,
    pub location: &'static Location<'static>,
    /// The instruction is part of the call's gradient, and `location` is the forward line.
    pub backward: bool,
    /// The path of a parameter that is an operand.
    pub module: ModulePath,
}

impl Site {
    #[track_caller]
    pub(crate) fn here(operation: &'static str) -> Self {
        Self { operation, location: Location::caller(), backward: false, module: ModulePath::default() }
    }
}

#[derive(Clone)]
struct Context {
    site: Site,
    shapes: Vec<Vec<usize>>,
    device: Device,
}

struct Inner {
    kind: ErrorKind,
    message: String,
    shortage: Option<Shortage>,
    context: OnceLock<Context>,
    backtrace: Backtrace,
    unreported: AtomicBool,
    has_warned: AtomicBool,
}

/// A failure, with the operation, shapes, device and line that it came from.
///
/// `Display` gives one line, unless it quotes a compiler, and escapes other control characters. `Debug`
/// adds the backtrace, if `RUST_BACKTRACE` is set.
///
/// ```
/// use consort::{Device, ErrorKind, Tensor};
///
/// let x = Tensor::rand([2, 3], Device::default());
/// let error = x.matmul(&x).relu().wait().unwrap_err();
/// assert_eq!((error.kind(), error.operation()), (ErrorKind::Shape, Some("matmul")));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Inner>);

impl Error {
    /// An error of your own, for example to return from a loss closure.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::traced(kind, message.into(), None, Backtrace::capture())
    }

    fn traced(kind: ErrorKind, message: String, shortage: Option<Shortage>, backtrace: Backtrace) -> Self {
        Self(Arc::new(Inner {
            kind,
            message: escaped(message),
            shortage,
            context: OnceLock::new(),
            backtrace,
            unreported: AtomicBool::new(false),
            has_warned: AtomicBool::new(false),
        }))
    }

    /// The class of failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What was asked for, used and allowed, if the error is that of a memory budget.
    pub fn shortage(&self) -> Option<Shortage> {
        self.0.shortage
    }

    /// The name of the operation that failed.
    pub fn operation(&self) -> Option<&'static str> {
        self.0.context.get().map(|context| context.site.operation)
    }

    /// The path of the layer whose parameter the operation took, such as `blocks.7.down`. A layer knows its path once its
    /// model has been loaded, moved, trained or otherwise [listed](crate::nn::Module::parameters).
    pub fn module(&self) -> Option<&'static str> {
        self.0.context.get().and_then(|context| context.site.module.layer())
    }

    /// The device that the operation was meant for.
    pub fn device(&self) -> Option<Device> {
        self.0.context.get().map(|context| context.device)
    }

    /// Where the operation was called. For a gradient, this is the line of the forward operation.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        self.0.context.get().map(|context| context.site.location)
    }

    /// The backtrace, captured if `RUST_BACKTRACE` is set. It is the caller's, except for a failure of the engine
    /// itself, where it is the actor's.
    pub fn backtrace(&self) -> &Backtrace {
        &self.0.backtrace
    }

    /// The bare cause, without the operation and the line.
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// A new error with the same cause, for one more operation that it brings down.
    pub(crate) fn repeat(&self, backtrace: Option<Backtrace>) -> Self {
        Self::traced(
            self.0.kind,
            self.0.message.clone(),
            self.0.shortage,
            backtrace.unwrap_or_else(Backtrace::disabled),
        )
    }

    /// The same error, with something more to say about its cause.
    pub(crate) fn with_note(self, note: impl fmt::Display) -> Self {
        let noted =
            Self::traced(self.kind(), format!("{}; {note}", self.message()), self.0.shortage, Backtrace::capture());
        self.0.context.get().inspect(|&context| _ = noted.0.context.set(context.clone()));
        self.report();
        noted
    }

    /// A new error for one that a user's closure has returned. That may have been returned before, or come from
    /// elsewhere, so it says nothing about this device.
    pub(crate) fn adopted(self) -> Self {
        let kind = if self.kind() == ErrorKind::DeviceLost { ErrorKind::Engine } else { self.kind() };
        Self::new(kind, self.report().to_string())
    }

    /// Ties the error to the operation that raised it, after which it is owed to somebody.
    /// Returns false if it already belongs to an earlier operation.
    pub(crate) fn attribute(&self, site: Site, device: Device, shapes: impl FnOnce() -> Vec<Vec<usize>>) -> bool {
        let first =
            self.0.context.get().is_none() && self.0.context.set(Context { site, shapes: shapes(), device }).is_ok();
        if first {
            self.0.unreported.store(true, Ordering::Relaxed);
        }
        first
    }

    pub(crate) fn is_unreported(&self) -> bool {
        self.0.unreported.load(Ordering::Relaxed)
    }

    /// Shows the error once, if nobody has seen it, for a caller that is about to go on as if there were none.
    #[cold]
    pub(crate) fn warn_if_unseen(&self, circumstance: &str) {
        if self.is_unreported() && !self.0.has_warned.swap(true, Ordering::Relaxed) {
            crate::warning::warn(&format!("{circumstance}: {self}"));
        }
    }

    /// Notes that the error is being handed to the user.
    pub(crate) fn report(self) -> Self {
        self.0.unreported.store(false, Ordering::Relaxed);
        self
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Describes what `catch_unwind` caught.
    pub(crate) fn from_panic(kind: ErrorKind, what: &str, payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Self::new(kind, format!("{what} panicked: {}", text.unwrap_or("(no message)")))
    }

    pub(crate) fn file(path: &std::path::Path, cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::File, format!("{}: {cause}", path.display().to_string().replace('\n', "\\n")))
    }
}

/// Messages quote paths and names from files. Those must not move a terminal's cursor, or reorder or hide its text.
fn escaped(message: String) -> String {
    let is_unsafe = |c: char| match c {
        '\n' | '\t' => false,
        '\u{61c}'
        | '\u{200b}'
        | '\u{200e}'
        | '\u{200f}'
        | '\u{2028}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}'
        | '\u{feff}' => true,
        _ => c.is_control(),
    };
    if !message.contains(is_unsafe) {
        return message;
    }
    message.chars().map(|c| if is_unsafe(c) { c.escape_debug().to_string() } else { c.into() }).collect()
}

impl fmt::Display for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(Context { site, shapes, device }) = self.context.get() else {
            return f.write_str(&self.message);
        };
        write!(f, "{}{}: {} (", site.operation, if site.backward { " backward" } else { "" }, self.message)?;
        if let Some(path) = site.module.layer() {
            write!(f, "in {}, ", path.escape_debug())?;
        }
        let shown = &shapes[..shapes.len().min(SHOWN_SHAPES)];
        for (i, shape) in shown.iter().enumerate() {
            write!(f, "{shape:?}{}", if i + 1 < shown.len() { ", " } else { " " })?;
        }
        if shapes.len() > shown.len() {
            write!(f, "and {} more ", shapes.len() - shown.len())?;
        }
        write!(f, "on {device}, at {})", site.location)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if *self.unreported.get_mut() {
            tracing::error!(error = %self, "an operation failed, and no read or sync collected its error");
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")?;
        if self.0.backtrace.status() == BacktraceStatus::Captured {
            write!(f, "\nstack backtrace:\n{}", self.0.backtrace)?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// Turns a panic in `what` into an error.
#[inline(always)]
pub(crate) fn catch_panic<T>(what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::from_panic(ErrorKind::Engine, what, &*panic)))
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)) };
}

/// Returns an [`Error`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
