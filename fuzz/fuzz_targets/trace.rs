//! A trace is refused, or else every question about it has an answer or an error.
#![no_main]

use std::time::Duration;

use consort::ErrorKind;
use consort::profile::Trace;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let trace = match Trace::load(&file) {
        Ok(trace) => trace,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::File),
    };
    assert!(!trace.summary().to_string().is_empty());
    trace.against(&trace).to_string();
    trace.memory_at(Duration::from_millis(1));
    drop(trace.group_by("job").map(|grouping| grouping.to_string()));
    drop(trace.story("step 1").map(|story| story.to_string()));
});
