//! The `tracing` layer. It follows the user's spans, and tells each thread that asks where to send its reports.
//!
//! Operations themselves do not pass through the subscriber, which would cost several times as much.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber, span};
use tracing_subscriber::layer::{Context, Filter, Layer};
use tracing_subscriber::registry::LookupSpan;

use super::buffer::Buffer;
use super::fields::FieldWriter;
use super::record::{NESTED, Time};
use crate::actors::JOB_TARGET;
use crate::actors::log::TARGET;
use crate::actors::report::SpanLabel;
use crate::actors::trace::{self, PROBE, now, thread_name};
use crate::devices::is_recording;

/// The most that is kept of the names of a span and of those around it, in bytes.
const MAX_NAMES: usize = 1024;

/// Where a profiler and its layers find the recording that is running.
pub(super) type Slot = Mutex<Option<Arc<Buffer>>>;

pub(super) fn new<S: Subscriber + for<'a> LookupSpan<'a>>(slot: Arc<Slot>) -> impl Layer<S> + Send + Sync + use<S> {
    trace::note_listeners_changed();
    Recorder { slot, spans: Mutex::default() }.with_filter(Sieve)
}

struct Sieve;

impl Sieve {
    /// Some spans are followed all the time, since they may be open when a recording starts.
    fn wants(metadata: &Metadata) -> bool {
        let is_wanted = match metadata.target() {
            TARGET => metadata.name() == PROBE,
            JOB_TARGET => false,
            _ => metadata.is_span(),
        };
        is_wanted && *metadata.level() <= Self::level()
    }

    fn level() -> LevelFilter {
        if is_recording() { LevelFilter::TRACE } else { LevelFilter::INFO }
    }
}

impl<S> Filter<S> for Sieve {
    fn enabled(&self, metadata: &Metadata<'_>, _: &Context<'_, S>) -> bool {
        Self::wants(metadata)
    }

    fn callsite_enabled(&self, metadata: &'static Metadata<'static>) -> Interest {
        if Self::wants(metadata) { Interest::always() } else { Interest::never() }
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(Self::level())
    }
}

struct OpenSpan {
    label: Arc<SpanLabel>,
    /// When it was opened, if it is a trainer's step.
    step_began: Option<Time>,
}

struct Recorder {
    slot: Arc<Slot>,
    /// Not in the spans' extensions: another layer holds those while it formats a field, which may be a tensor.
    spans: Mutex<BTreeMap<u64, OpenSpan>>,
}

/// A span that the thread is in.
struct Stay {
    /// The address of the layer, and the span's id there.
    key: (usize, u64),
    label: Arc<SpanLabel>,
    since: Time,
}

thread_local!(static STAYS: RefCell<Vec<Stay>> = const { RefCell::new(Vec::new()) });

/// Changes the spans that the thread is in.
fn change_stays<T>(change: impl FnOnce(&mut Vec<Stay>) -> T) -> Option<T> {
    let apply = |stays: &RefCell<Vec<Stay>>| {
        let stays = &mut *stays.borrow_mut();
        let outcome = change(stays);
        trace::set_spans(stays.last().map(|stay| stay.label.clone()));
        outcome
    };
    STAYS.try_with(apply).ok()
}

/// Fields can be slow to format, so they are left out unless a recording runs.
fn with_fields(label: SpanLabel, record: impl FnOnce(&mut FieldWriter)) -> Arc<SpanLabel> {
    let mut writer = FieldWriter { text: label.text, start: label.fields_start };
    if is_recording() {
        record(&mut writer);
    }
    Arc::new(SpanLabel { text: writer.text, ..label })
}

/// A new span's label, with the fields of the spans around it alone.
fn label_within(parent: Option<&SpanLabel>, name: &'static str) -> SpanLabel {
    static NUMBERS: AtomicU64 = AtomicU64::new(1);
    let mut text = String::with_capacity(parent.map_or(0, |parent| parent.text.len()) + name.len() + 24);
    parent.iter().for_each(|parent| text.extend([parent.names(), NESTED]));
    text.push_str(name);
    text.truncate(text.floor_char_boundary(MAX_NAMES));
    let fields_start = text.len();
    text.push_str(parent.map_or("", SpanLabel::fields));
    SpanLabel { number: NUMBERS.fetch_add(1, Relaxed), name, text, fields_start }
}

impl Recorder {
    fn key(&self, id: &span::Id) -> (usize, u64) {
        (std::ptr::from_ref(self).addr(), id.into_u64())
    }

    fn buffer(&self) -> Option<Arc<Buffer>> {
        is_recording().then(|| self.slot.lock().clone())?
    }

    fn label(&self, id: &span::Id) -> Option<Arc<SpanLabel>> {
        self.spans.lock().get(&id.into_u64()).map(|span| span.label.clone())
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &span::Attributes<'_>, id: &span::Id, context: Context<'_, S>) {
        let metadata = attributes.metadata();
        let parent = context.span(id).and_then(|span| self.label(&span.parent()?.id()));
        let label = with_fields(label_within(parent.as_deref(), metadata.name()), |writer| attributes.record(writer));
        let is_step = metadata.name() == "step" && metadata.target().starts_with("consort::train");
        let span = OpenSpan { label, step_began: is_step.then(now) };
        self.spans.lock().insert(id.into_u64(), span);
    }

    fn on_record(&self, id: &span::Id, values: &span::Record<'_>, _: Context<'_, S>) {
        let Some(old) = self.label(id).filter(|_| is_recording()) else { return };
        let label = with_fields(SpanLabel { text: old.text.clone(), ..*old }, |writer| values.record(writer));
        self.spans.lock().entry(id.into_u64()).and_modify(|span| span.label = label.clone());
        let key = self.key(id);
        change_stays(|stays| {
            stays.iter_mut().filter(|stay| stay.key == key).for_each(|stay| stay.label = label.clone())
        });
    }

    fn on_close(&self, id: span::Id, _: Context<'_, S>) {
        let span = self.spans.lock().remove(&id.into_u64());
        if let Some(OpenSpan { label, step_began: Some(began), .. }) = span
            && let Some(buffer) = self.buffer()
        {
            buffer.trigger.iter().for_each(|trigger| trigger.step_ended(&buffer, &label, now() - began));
        }
    }

    fn on_enter(&self, id: &span::Id, _: Context<'_, S>) {
        let Some(label) = self.label(id) else { return };
        change_stays(|stays| stays.push(Stay { key: self.key(id), label, since: now() }));
    }

    fn on_exit(&self, id: &span::Id, _: Context<'_, S>) {
        let key = self.key(id);
        let ended = now();
        let leave = |stays: &mut Vec<Stay>| {
            let place = stays.iter().rposition(|stay| stay.key == key)?;
            // A span that outstays this one starts anew, because the slices of a lane must nest.
            stays[place + 1..].iter_mut().filter(|stay| stay.key.0 == key.0).for_each(|stay| stay.since = ended);
            Some(stays.remove(place))
        };
        if let Some(Stay { label, since, .. }) = change_stays(leave).flatten()
            && let Some(buffer) = self.buffer()
        {
            buffer.push_stay(&label, &thread_name(), since..ended);
        }
    }

    fn on_event(&self, _: &Event<'_>, _: Context<'_, S>) {
        if let Some(buffer) = self.buffer() {
            buffer.is_reached.store(true, Relaxed);
            trace::answer_probe(buffer);
        }
    }
}
