//! The flight recorder of `consort serve` and `consort finetune`.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use consort::profile::{FlightRecorder, FlightRecorderOptions, Profiler};

use crate::Outcome;

#[derive(clap::Args)]
#[group(id = "flight")]
pub(crate) struct Options {
    /// Keep the latest records, and save them here for `consort profile` after a failure, a slow request or step, or SIGUSR1.
    #[arg(long, value_name = "DIR", conflicts_with = "trace", help_heading = "Flight recorder")]
    flight_recorder: Option<PathBuf>,
    /// Save them when a request or a step takes longer than this.
    #[arg(long, value_name = "MS", requires = "flight_recorder", help_heading = "Flight recorder")]
    slow_ms: Option<u64>,
    /// How many are kept, at about 250 bytes each [default: 200000]
    #[arg(long, value_name = "N", requires = "flight_recorder", help_heading = "Flight recorder")]
    flight_records: Option<usize>,
}

impl Options {
    pub(crate) fn is_wanted(&self) -> bool {
        self.flight_recorder.is_some()
    }

    /// Starts it, if it is wanted, for the process of this rank.
    pub(crate) fn start(&self, profiler: &Profiler, rank: usize) -> Outcome<Option<Arc<FlightRecorder>>> {
        let Some(folder) = &self.flight_recorder else { return Ok(None) };
        let mut options = FlightRecorderOptions::new(folder).rank(rank.try_into()?);
        if let Some(milliseconds) = self.slow_ms {
            options = options.slower_than(Duration::from_millis(milliseconds));
        }
        if let Some(records) = self.flight_records {
            options = options.records(records);
        }
        let recorder = Arc::new(profiler.flight_recorder(options)?);
        #[cfg(unix)]
        save_on_signal(&recorder)?;
        Ok(Some(recorder))
    }
}

/// A failure to save is told, and the command goes on.
pub(crate) fn save(recorder: &FlightRecorder) {
    if let Err(error) = recorder.save() {
        tracing::warn!(target: "consort::flight_recorder", "the trace was not saved: {error}");
    }
}

#[cfg(unix)]
fn save_on_signal(recorder: &Arc<FlightRecorder>) -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};

    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { signal(SignalKind::user_defined1()) })?;
    let recorder = Arc::downgrade(recorder);
    let listen = move || {
        while let Some(recorder) = runtime.block_on(signals.recv()).and_then(|()| recorder.upgrade()) {
            save(&recorder);
        }
    };
    std::thread::Builder::new().name("SIGUSR1".into()).spawn(listen).map(drop)
}
