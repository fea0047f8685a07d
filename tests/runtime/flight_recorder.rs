//! The flight recorder: what its ring keeps, and when it saves that.

use std::path::{Path, PathBuf};
use std::time::Duration;

use consort::faults::Fault;
use consort::profile::{FlightRecorderOptions, Trace};
use consort::{Device, Job, Tensor};

use crate::harness::*;
use crate::profiling::{events, installed};
use crate::training::{loss, rows, trainer};

const CPU: Device = Device::Cpu(0);
const SLOW: Duration = Duration::from_millis(500);

fn files(folder: &Path) -> Vec<PathBuf> {
    let all = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut traces: Vec<PathBuf> = all.filter(|path| path.extension().is_some_and(|ending| ending == "gz")).collect();
    traces.sort();
    traces
}

fn reasons(folder: &Path) -> Vec<String> {
    files(folder).iter().filter_map(|path| Some(Trace::load(path).ok()?.summary().reason)).collect()
}

#[test]
fn the_ring_has_the_latest_records_and_still_names_what_was_made_long_before() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let profiler = installed();
        let recorder = profiler.flight_recorder(FlightRecorderOptions::new(folder.path()).records(2000)).unwrap();
        let kept = Job::new().name("first").run_blocking(|| Ok(Tensor::rand([10_000], CPU))).unwrap();
        let x = vector(&[1.0], CPU);
        for number in 0..5000 {
            Job::new().name(format!("request {number}")).run_blocking(|| x.exp().wait()).unwrap();
        }
        let trace = recorder.snapshot().unwrap();
        events(&trace);
        let summary = trace.summary();
        assert!(
            (1990..2300).contains(&trace.len()) && summary.overwritten > 12_000 && trace.dropped() == 0,
            "{summary}"
        );
        assert!(trace.story("request 4999").is_ok() && trace.story("request 4000").is_err());
        let largest = &summary.devices[0].at_peak[0];
        assert_eq!((&*largest.job, largest.bytes as usize), ("first", 4 * kept.numel()), "{summary}");
        assert!(files(folder.path()).is_empty());
        assert!(Trace::load(recorder.save().unwrap()).unwrap() == trace);
        assert!(profiler.start().is_err());
        drop(recorder);
        assert!(!profiler.is_recording());
    });
}

#[test]
fn it_saves_when_a_job_fails_or_a_job_or_step_is_slow_and_keeps_its_latest_files() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let x = vector(&[1.0], CPU);
        let mut trainer = trainer(&[CPU]);
        let options = FlightRecorderOptions::new(folder.path()).slower_than(SLOW).interval(Duration::ZERO).files(2);
        let recorder = consort::profile::flight_recorder(options).unwrap();
        let has = |words: &str| reasons(folder.path()).iter().any(|reason| reason.contains(words));
        Job::new().name("quick").run_blocking(|| x.abs().wait()).unwrap();
        drop(begun(Job::new().name("abandoned").run(std::future::pending::<consort::Result<()>>())));

        Job::new().name("broken").run_blocking(|| x.reshape([2]).wait()).unwrap_err();
        wait_until(|| has("\"broken\" failed: reshape"));
        assert_eq!(files(folder.path()).len(), 1);

        let _slow = ["exp", "tanh"].map(|operation| Fault::delay(SLOW).on(operation).times(1).inject(CPU));
        Job::new().name("slow").run_blocking(|| x.exp().wait()).unwrap();
        wait_until(|| has("\"slow\" took"));
        let story = Trace::load(files(folder.path()).pop().unwrap()).unwrap().story("slow").unwrap();
        assert_eq!(story.causes[0].what, "exp");

        trainer.step(&rows(4, CPU), |model, shard| loss(model, shard)).unwrap();
        drop(recorder);
        assert!(
            has("step 1 took") && has("\"slow\" took") && files(folder.path()).len() == 2,
            "{:?}",
            reasons(folder.path())
        );
    });
}

#[test]
fn a_storm_of_failures_saves_one_file_for_each_interval() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let options = FlightRecorderOptions::new(folder.path()).interval(Duration::MAX);
        let recorder = installed().flight_recorder(options).unwrap();
        let fail =
            |name: String| Job::new().name(name).run_blocking(|| vector(&[1.0], CPU).reshape([2]).wait()).unwrap_err();
        fail("first".into());
        wait_until(|| files(folder.path()).len() == 1);
        (0..200).for_each(|number| drop(fail(format!("later {number}"))));
        assert_eq!(files(folder.path()).len(), 1);
        drop(recorder);
        let [_, held] = &reasons(folder.path())[..] else { panic!("{:?}", reasons(folder.path())) };
        assert_mentions(held, &["\"later 0\""]);
    });
}

#[test]
fn jobs_that_are_just_slow_do_not_hide_a_much_slower_one() {
    alone(&[], || {
        let folder = tempfile::tempdir().unwrap();
        let options = FlightRecorderOptions::new(folder.path()).slower_than(Duration::from_nanos(1));
        let recorder = installed().flight_recorder(options.interval(Duration::MAX)).unwrap();
        let run = |name: &str, time| {
            Job::new()
                .name(name)
                .run_blocking(|| {
                    std::thread::sleep(time);
                    Ok(())
                })
                .unwrap()
        };
        run("first", Duration::ZERO);
        wait_until(|| files(folder.path()).len() == 1);
        let start = std::time::Instant::now();
        run("routine", Duration::ZERO);
        run("outlier", 3 * start.elapsed() + SLOW);
        run("routine", Duration::ZERO);
        drop(recorder);
        let [_, held] = &reasons(folder.path())[..] else { panic!("{:?}", reasons(folder.path())) };
        assert_mentions(held, &["\"outlier\""]);
    });
}

#[test]
fn bad_settings_are_refused_by_name() {
    alone(&[], || {
        let file = tempfile::NamedTempFile::new().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let profiler = installed();
        let options = || FlightRecorderOptions::new(folder.path());
        for (options, cause) in [
            (FlightRecorderOptions::new(file.path()), "folder"),
            (options().records(0), "not 0"),
            (options().records(usize::MAX), "10000000"),
            (options().files(0), "one file"),
        ] {
            assert_mentions(profiler.flight_recorder(options).unwrap_err(), &[cause]);
        }
        assert!(!profiler.is_recording());
    });
}
