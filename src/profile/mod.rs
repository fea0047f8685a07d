//! Shows where the time of a request or a step went, from your own spans down to the kernels, on every engine.
//!
//! A program that has no `tracing` subscriber needs one line:
//!
//! ```no_run
//! let _recording = consort::profile::to_file("trace.json")?;
//! # Ok::<(), consort::Error>(())
//! ```
//!
//! Open the file in Perfetto, or with `consort profile`. A [`Profiler`] is the same as a layer for your own subscriber,
//! which you start and stop. A [`FlightRecorder`] stays on, and saves the latest records when a job is slow or fails.
//!
//! Each gives a [`Trace`], which answers questions: its [`Summary`], the [`Story`] of one request, and a [`Comparison`]
//! with another trace.

// A trace, and its file.
mod chrome;
mod fields;
mod lanes;
mod order;
mod queue_depth;
mod record;
mod trace;
mod view;

// Recording one.
mod buffer;
mod chunk;
mod convert;
mod flight;
mod layer;
mod peaks;
mod profiler;
mod recording;

// Reading one.
mod comparison;
mod findings;
mod host;
mod jobs;
mod memory;
mod page;
mod rows;
mod steps;
mod story;
mod summary;
mod survey;
mod text;

pub use comparison::{Change, Comparison};
pub use findings::{Finding, FindingKind};
pub use flight::{FlightRecorder, FlightRecorderOptions};
pub use memory::{Holding, LiveMemory};
pub use peaks::Peak;
pub use profiler::Profiler;
pub use recording::{Recording, flight_recorder, to_file};
pub use rows::{Grouping, Row};
pub use story::{BlockingJob, Segment, SegmentKind, Story};
pub use summary::{DeviceSummary, Period, Summary};
pub use trace::Trace;
pub use view::TraceRecord;
