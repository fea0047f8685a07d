//! Warnings of mistakes that do not stop a program, but make its results other than its author expects.
//!
//! They go to the program's `tracing` subscriber or, if none would show them, to stderr.

use std::collections::BTreeSet;
use std::io::Write;

use parking_lot::Mutex;

/// Warns, unless the process has been warned about this `subject` before.
pub(crate) fn warn_once(subject: String, text: impl FnOnce() -> String) {
    static SUBJECTS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SUBJECTS.lock().insert(subject) {
        warn(&text());
    }
}

pub(crate) fn warn(text: &str) {
    if tracing::event_enabled!(tracing::Level::WARN) {
        tracing::warn!("{text}");
    } else {
        let _ = writeln!(std::io::stderr(), "consort: warning: {text}");
    }
}
