//! A recording that goes to a file when it ends.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use tracing_subscriber::layer::SubscriberExt;

use super::{FlightRecorder, FlightRecorderOptions, Profiler, Trace, chrome};
use crate::error::error;
use crate::library::file;
use crate::train::Cluster;
use crate::{Result, get_client, statuses};

/// Records until the result is dropped, and then writes the trace to `path`; see [`Trace::save`].
///
/// It installs a subscriber for the whole process. A program that has its own adds a [`Profiler`]'s layer to that.
///
/// # Errors
///
/// If the file could not be written, another subscriber has been installed, or another such recording is running.
pub fn to_file(path: impl AsRef<Path>) -> Result<Recording> {
    installed()?.record_to(path)
}

/// Starts a [`FlightRecorder`]. Like [`to_file`], it installs a subscriber for the whole process; a program that has its
/// own calls [`Profiler::flight_recorder`].
///
/// # Errors
///
/// As for those two.
pub fn flight_recorder(options: FlightRecorderOptions) -> Result<FlightRecorder> {
    installed()?.flight_recorder(options)
}

fn installed() -> Result<&'static Profiler> {
    static INSTALLED: LazyLock<Option<Profiler>> = LazyLock::new(|| {
        let profiler = Profiler::new();
        let subscriber = tracing_subscriber::registry().with(profiler.layer());
        tracing::subscriber::set_global_default(subscriber).is_ok().then_some(profiler)
    });
    let refuse = || error!(Invalid, "the program has a tracing subscriber already; add `Profiler::layer` to it");
    INSTALLED.as_ref().ok_or_else(refuse)
}

impl Profiler {
    /// [Starts](Self::start), and writes the trace to `path` when the result is dropped or finished.
    ///
    /// # Errors
    ///
    /// As for `start`, or if the file could not be written.
    pub fn record_to(&self, path: impl AsRef<Path>) -> Result<Recording> {
        let path = file::writable(path.as_ref())?;
        self.start().map(|()| Recording { profiler: Some(self.clone()), path, cluster: Cluster::default() })
    }
}

/// A recording that is running. It ends when this is dropped, once the devices have finished what is queued.
/// It then measures their [peaks](Trace::with_peaks).
#[derive(Debug)]
#[must_use = "the recording ends when this is dropped"]
pub struct Recording {
    profiler: Option<Profiler>,
    path: PathBuf,
    cluster: Cluster,
}

impl Recording {
    /// Makes it one rank's part of a trace. If every rank calls [`finish`](Self::finish), rank 0 writes them all in one.
    /// A rank that drops it instead, or whose part cannot be merged, has its own part, with `rankN.` before the file's
    /// name unless it is rank 0.
    pub fn across(mut self, cluster: &Cluster) -> Self {
        self.cluster = cluster.clone();
        self
    }

    /// Ends it and writes the file. Dropping does so too, but can only print an error.
    pub fn finish(mut self) -> Result<()> {
        let Some(trace) = self.stop()? else { return Ok(()) };
        if self.cluster.size() == 1 {
            return self.save(&trace, self.cluster.rank());
        }
        let mut own = Vec::new();
        trace.write(&mut own, true).map_err(|cause| error!(File, "{cause}"))?;
        let parts = match self.cluster.gather("the traces", &own) {
            Ok(_) if self.cluster.rank() > 0 => return Ok(()),
            Ok(parts) => parts,
            Err(error) => return self.save(&trace, self.cluster.rank()).and(Err(error)),
        };
        let read = |part: &Vec<u8>| chrome::read(&part[..]).map_err(|cause| error!(File, "a rank's trace: {cause}"));
        match parts[1..].iter().try_fold(trace, |all, part| all.merge(read(part)?)) {
            Ok(all) => self.save(&all, 0),
            Err(error) => {
                parts.iter().enumerate().try_for_each(|(rank, part)| self.save(&read(part)?, rank)).and(Err(error))
            }
        }
    }

    fn stop(&mut self) -> Result<Option<Trace>> {
        let Some(profiler) = self.profiler.take() else { return Ok(None) };
        // Unlike `sync`, this takes nobody's errors.
        let working = statuses().into_iter().filter(|_| !std::thread::panicking());
        working.for_each(|status| drop(get_client(status.device).and_then(|client| client.memory())));
        let trace = profiler.stop()?;
        let trace = if std::thread::panicking() { trace } else { trace.with_peaks() };
        Ok(Some(trace.of_rank(self.cluster.rank() as u32)))
    }

    fn save(&self, trace: &Trace, rank: usize) -> Result<()> {
        let mut name = std::ffi::OsString::from(if rank > 0 { format!("rank{rank}.") } else { String::new() });
        name.push(self.path.file_name().unwrap_or_default());
        trace.save(self.path.with_file_name(name))
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // There may be no subscriber to log it.
        if let Err(error) =
            self.stop().and_then(|trace| trace.map_or(Ok(()), |trace| self.save(&trace, self.cluster.rank())))
        {
            let _ =
                std::io::Write::write_fmt(&mut std::io::stderr(), format_args!("the trace was not saved: {error}\n"));
        }
    }
}
