//! Turns actors' events and the user's spans into records, while a recording runs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::SystemTime;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::layer::{Context, Filter, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::event;
use super::record::{Kind, NESTED, Record, Text, Texts, Time};
use super::trace::{MAX_RECORDS, Trace};
use crate::Result;
use crate::actors::trace::{TARGET, emit_probe, now, thread_name};
use crate::error::ensure;

/// The most that is kept of a span's fields, or of the names of the spans around it, in bytes.
const MAX_LABEL: usize = 1024;

/// Records what devices do. Cheap to clone.
///
/// Add its [`layer`](Self::layer) to your subscriber, at any time before or after devices have started. Until
/// [`start`](Self::start) is called, operations cost no more than without it.
///
/// ```
/// use consort::profile::Profiler;
/// use consort::{Device, Tensor};
/// use tracing_subscriber::prelude::*;
///
/// let profiler = Profiler::new();
/// tracing_subscriber::registry().with(profiler.layer()).init();
///
/// profiler.start()?;
/// let x = Tensor::rand([64, 64], Device::default());
/// tracing::info_span!("request").in_scope(|| x.matmul(&x)).wait()?;
/// let summary = profiler.stop()?.summary();
/// assert!(summary.spans.iter().any(|row| row.name == "request" && row.calls == 1));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct Profiler {
    shared: Arc<Shared>,
    capacity: usize,
}

#[derive(Default)]
struct Shared {
    on: AtomicBool,
    buffer: Mutex<Option<Buffer>>,
}

struct Buffer {
    records: Vec<Record>,
    capacity: usize,
    dropped: u64,
    texts: Texts,
    began: (Time, SystemTime),
    /// An event has come through the subscriber's filters.
    reached: bool,
}

impl Buffer {
    fn push(&mut self, make: impl FnOnce(&mut Texts, Time) -> Option<Record>) {
        if self.records.len() < self.capacity {
            self.records.extend(make(&mut self.texts, self.began.0));
        } else {
            self.dropped += 1;
        }
    }
}

impl Profiler {
    /// One that keeps the first million records of a recording, which take about 400 MB, and counts the rest.
    pub fn new() -> Self {
        Self { shared: Arc::default(), capacity: 1_000_000 }
    }

    /// Keeps this many records instead, up to ten million. Each operation is one, and so is each stay in a span.
    #[must_use]
    pub fn capacity(self, records: usize) -> Self {
        Self { capacity: records.min(MAX_RECORDS), ..self }
    }

    /// The layer for a `tracing_subscriber::Registry`. It has a filter of its own, and other layers need theirs: write
    /// `fmt::layer().with_filter(filter)`, not `.with(filter)`. It enables spans at `INFO` and above, and while it
    /// records, at every level.
    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + Send + Sync + use<S> {
        Recorder { shared: self.shared.clone(), labels: Mutex::default() }.with_filter(Sieve(self.shared.clone()))
    }

    /// Records the work that is queued from now on.
    ///
    /// # Errors
    ///
    /// If it is recording already, or if the calling thread's subscriber would pass nothing on to it.
    pub fn start(&self) -> Result<()> {
        let mut buffer = self.shared.buffer.lock();
        ensure!(buffer.is_none(), Invalid, "the profiler is recording already");
        let (records, texts) = Default::default();
        *buffer = Some(Buffer {
            records,
            capacity: self.capacity,
            dropped: 0,
            texts,
            began: (now(), SystemTime::now()),
            reached: false,
        });
        drop(buffer);
        self.switch(true);
        emit_probe();
        let reached = self.shared.buffer.lock().as_ref().is_none_or(|buffer| buffer.reached);
        ensure!(
            reached || self.stop().is_err(),
            Invalid,
            "the profiler would see nothing: add its layer to the subscriber, and give other layers filters of their \
             own, or let `{TARGET}=trace` through the filter that they share"
        );
        Ok(())
    }

    /// Ends the recording. Work that has not finished is left out, so end with a read or a `sync`.
    ///
    /// # Errors
    ///
    /// If it was not recording.
    pub fn stop(&self) -> Result<Trace> {
        self.switch(false);
        let buffer = self.shared.buffer.lock().take();
        let Buffer { records, dropped, began, .. } =
            buffer.ok_or_else(|| crate::error::error!(Invalid, "the profiler is not recording"))?;
        Ok(Trace::recorded(records, dropped, began.1))
    }

    /// Whether it has been started and not stopped.
    pub fn is_recording(&self) -> bool {
        self.shared.on.load(SeqCst)
    }

    fn switch(&self, on: bool) {
        self.shared.on.store(on, SeqCst);
        tracing::callsite::rebuild_interest_cache();
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").field("recording", &self.is_recording()).finish_non_exhaustive()
    }
}

struct Sieve(Arc<Shared>);

impl Sieve {
    /// Some spans are followed all the time, since they may be open when a recording starts.
    fn wants(&self, metadata: &Metadata) -> bool {
        (metadata.is_span() || metadata.target() == TARGET) && *metadata.level() <= self.level()
    }

    fn level(&self) -> LevelFilter {
        if self.0.on.load(SeqCst) { LevelFilter::TRACE } else { LevelFilter::INFO }
    }
}

impl<S> Filter<S> for Sieve {
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        self.wants(metadata)
    }

    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        if self.wants(metadata) { Interest::always() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.level())
    }
}

/// The names and the fields of a span and of those around it.
#[derive(Clone, Default)]
struct Label {
    names: Text,
    fields: Text,
}

/// Text that refuses to grow past the limit, which ends the formatting of a large value.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = text.floor_char_boundary(MAX_LABEL.saturating_sub(self.0.len()));
        self.0.push_str(&text[..room]);
        if room == text.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

impl Bounded {
    fn append(&mut self, separator: &str, part: fmt::Arguments) {
        let _ = write!(self, "{}{part}", if self.0.is_empty() { "" } else { separator });
    }
}

struct Recorder {
    shared: Arc<Shared>,
    /// Not in the spans' extensions: another layer holds those while it formats a field, which may be a tensor.
    labels: Mutex<HashMap<span::Id, Label>>,
}

impl Recorder {
    fn with_buffer(&self, write: impl FnOnce(&mut Buffer)) {
        if self.shared.on.load(SeqCst) {
            self.shared.buffer.lock().as_mut().map(write);
        }
    }

    fn label(&self, span: Option<span::Id>) -> Label {
        span.and_then(|span| self.labels.lock().get(&span).cloned()).unwrap_or_default()
    }

    /// Fields can be slow to format, so they are left out unless a recording runs.
    fn with_fields(&self, label: Label, record: impl FnOnce(&mut dyn Visit)) -> Label {
        if !self.shared.on.load(SeqCst) {
            return label;
        }
        let mut text = Bounded(label.fields.to_string());
        record(&mut |field: &Field, value: &dyn fmt::Debug| text.append(" ", format_args!("{field}={value:?}")));
        Label { fields: Arc::<str>::from(text.0).into(), ..label }
    }
}

thread_local! {
    /// The spans that the thread is in, and since when.
    static ENTERED: RefCell<Vec<(span::Id, Time)>> = const { RefCell::new(Vec::new()) };
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let Some(span) = context.span(id) else { return };
        let mut label = self.label(span.parent().map(|parent| parent.id()));
        if span.metadata().target() != TARGET {
            let mut names = Bounded(label.names.to_string());
            names.append(NESTED, format_args!("{}", span.name()));
            label = self.with_fields(Label { names: Arc::<str>::from(names.0).into(), ..label }, |visitor| {
                attributes.record(visitor)
            });
        }
        self.labels.lock().insert(id.clone(), label);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, _: Context<'_, S>) {
        let label = self.with_fields(self.label(Some(id.clone())), |visitor| values.record(visitor));
        self.labels.lock().insert(id.clone(), label);
    }

    fn on_close(&self, id: span::Id, _: Context<'_, S>) {
        self.labels.lock().remove(&id);
    }

    fn on_enter(&self, id: &span::Id, _: Context<'_, S>) {
        let _ = ENTERED.try_with(|entered| entered.borrow_mut().push((id.clone(), now())));
    }

    fn on_exit(&self, id: &span::Id, context: Context<'_, S>) {
        // A span that outstays this one is dropped from the lane, where slices must nest.
        let leave = |entered: &RefCell<Vec<(span::Id, Time)>>| {
            let place = entered.borrow().iter().rposition(|(other, _)| other == id)?;
            entered.borrow_mut().drain(place..).next()
        };
        let (Ok(Some((_, since))), Some(span)) = (ENTERED.try_with(leave), context.span(id)) else { return };
        self.with_buffer(|buffer| {
            buffer.push(|texts, began| {
                let (Label { names, fields }, start) = (self.label(Some(span.id())), since.saturating_sub(began));
                let (name, duration) = (texts.get(span.name()), now().saturating_sub(began + start));
                Some(Record {
                    kind: Kind::Span,
                    name,
                    start,
                    duration,
                    span: names,
                    span_fields: fields,
                    thread: thread_name().into(),
                    ..Record::default()
                })
            });
        });
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let label = self.label(context.event_span(event).map(|span| span.id()));
        self.with_buffer(|buffer| {
            buffer.reached = true;
            let mut compilation = None;
            buffer.push(|texts, origin| {
                let known = Record { span: label.names, span_fields: label.fields, ..Record::default() };
                let record;
                (record, compilation) = event::read(event, known, texts, origin)?;
                Some(record)
            });
            compilation.into_iter().for_each(|record| buffer.push(|_, _| Some(record)));
        });
    }
}
