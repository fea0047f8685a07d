//! A job's totals: on its handle, and in its span as OpenTelemetry exports it.

use std::thread::{scope, sleep};
use std::time::Duration;

use consort::faults::Fault;
use consort::{
    Batching, DType, ErrorKind, Job, JobHandle, JobTotals, Priority, Result, SchedulerOptions, Tensor, WhenFull,
};
use opentelemetry::Value;
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing::{Span, info_span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use crate::harness::*;

const PAUSE: Duration = Duration::from_millis(100);

/// Runs a job, and gives its handle with the outcome.
fn handled(job: &Job, work: impl FnOnce() -> Result<()>) -> (JobHandle, Result<()>) {
    let mut handle = None;
    let outcome = job.run_blocking(|| {
        handle = Job::current();
        work()
    });
    (handle.unwrap(), outcome)
}

fn totals(job: &Job, work: impl FnOnce() -> Result<()>) -> JobTotals {
    let (handle, outcome) = handled(job, work);
    outcome.unwrap();
    handle.totals()
}

#[test]
fn a_job_knows_how_long_it_ran_and_who_blocked_it() {
    watched(|| {
        let [device] = fresh();
        let x = vector(&[1.0], device);
        let _slow = Fault::delay(PAUSE).on("exp").inject(device);
        let frozen = Job::new().name("index").priority(Priority::Low).run_blocking(|| Ok(freeze(device))).unwrap();
        let totals = totals(&Job::new().priority(Priority::High), || {
            let y = x.exp().abs();
            sleep(PAUSE);
            drop(frozen);
            y.wait()
        });
        assert!(totals.blocked >= PAUSE && totals.run >= PAUSE && totals.operations == 2, "{totals:?}");
        assert!(totals.queued + totals.blocked + totals.run <= totals.elapsed, "{totals:?}");
        let [blocker] = &totals.blocked_by[..] else { panic!("{totals:?}") };
        assert_eq!(
            (blocker.job.as_deref(), blocker.priority, blocker.time),
            (Some("index"), Priority::Low, totals.blocked)
        );
    });
}

#[test]
fn a_job_that_times_out_behind_a_stuck_device_still_knows_why() {
    watched(|| {
        let [device] = fresh();
        let x = vector(&[1.0], device);
        let _frozen = Job::new().name("stuck").run_blocking(|| Ok(freeze(device))).unwrap();
        let (job, outcome) = handled(&Job::new().timeout(4 * PAUSE), || x.exp().wait());
        let totals = job.totals();
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
        assert!(totals.blocked >= PAUSE && totals.run.is_zero() && totals.operations == 0, "{totals:?}");
        assert_eq!(totals.blocked_by[0].job.as_deref(), Some("stuck"));
        sleep(Duration::from_millis(5));
        assert_eq!(job.totals(), totals);
    });
}

#[test]
fn waiting_for_another_device_or_a_place_is_queued_and_the_hosts_own_time_is_neither() {
    watched(|| {
        let [here, there] = fresh();
        let _slow = Fault::delay(2 * PAUSE).on("exp").inject(here);
        let moved = totals(&Job::new(), || vector(&[1.0], here).exp().to(there).abs().wait());
        assert!(moved.queued >= PAUSE && moved.run >= 2 * PAUSE && moved.blocked.is_zero(), "{moved:?}");

        let idle = totals(&Job::new(), || {
            vector(&[1.0], there).wait()?;
            sleep(4 * PAUSE);
            vector(&[1.0], there).wait()
        });
        assert!(idle.elapsed - idle.queued - idle.run >= 3 * PAUSE, "{idle:?}");
    });
}

#[test]
fn the_peak_counts_only_the_jobs_own_tensors_on_each_device_and_inner_jobs_count_too() {
    watched(|| {
        let [here, there] = fresh();
        let ones = |count: usize, device| Tensor::ones([count], DType::F32, device);
        let others = ones(100_000, here);
        let own = totals(&Job::new(), || {
            let kept = [ones(1000, here), ones(500, there)];
            kept.iter().try_for_each(Tensor::wait)?;
            drop((kept, others));
            ones(10, here).wait()
        });
        assert_eq!((own.peak_bytes, own.operations), (6000, 3));

        let outer = totals(&Job::new(), || Job::new().run_blocking(|| ones(2000, here).wait()));
        assert_eq!((outer.peak_bytes, outer.operations), (8000, 1));
    });
}

#[test]
fn a_wait_for_a_place_that_never_comes_is_queued() {
    watched(|| {
        let pool =
            SchedulerOptions::new(&fresh::<1>()).capacity(1).when_full(WhenFull::Wait).start(|_| Ok(())).unwrap();
        let _seated = begun(pool.run(&Job::new(), |_| std::future::pending::<Result<()>>()));
        let (outer, outcome) = handled(&Job::new(), || pool.run_blocking(&Job::new().timeout(3 * PAUSE), |_| Ok(())));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
        assert!(outer.totals().queued >= PAUSE, "{:?}", outer.totals());
    });
}

#[test]
fn a_batch_that_answers_several_parts_of_one_job_counts_once() {
    watched(|| {
        let [device] = fresh();
        let _slow = Fault::delay(PAUSE).on("exp").inject(device);
        let pool = SchedulerOptions::new(&[device]).start(|_| Ok(())).unwrap();
        let batching = Batching::new(8, PAUSE);
        let batcher =
            pool.batcher(batching, move |_, numbers: &[f32]| vector(numbers, device).exp().to_vec::<f32>()).unwrap();
        let parts = || futures_util::future::try_join_all((0..7).map(|_| batcher.submit(&Job::new(), 0.0)));
        let totals = totals(&Job::new(), || pollster::block_on(parts()).map(drop));
        assert_eq!((totals.batches, totals.operations), (1, 1));
        assert!(totals.queued >= PAUSE && totals.queued + totals.run <= totals.elapsed, "{totals:?}");
    });
}

fn attribute<'a>(span: &'a SpanData, key: &str) -> Option<&'a Value> {
    span.attributes.iter().find(|pair| pair.key.as_str() == key).map(|pair| &pair.value)
}

fn job_span<'a>(spans: &'a [SpanData], name: &str) -> &'a SpanData {
    let is_named =
        |span: &&SpanData| span.name == "job" && attribute(span, "job").is_some_and(|job| job.as_str() == name);
    let [span] = spans.iter().filter(is_named).collect::<Vec<_>>()[..] else { panic!("{name} in {spans:#?}") };
    span
}

#[test]
fn opentelemetry_gets_one_span_for_each_job_and_a_batch_is_linked_to_its_requests() {
    alone(&[], || {
        let exporter = InMemorySpanExporter::default();
        let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        tracing_subscriber::registry().with(layer).with(LevelFilter::INFO).init();

        let [device] = fresh();
        let _slow = Fault::delay(PAUSE).on("exp").inject(device);
        let pool = SchedulerOptions::new(&[device]).start(|_| Ok(())).unwrap();
        let batching = Batching::new(2, Duration::from_secs(100));
        let batcher =
            pool.batcher(batching, move |_, numbers: &[f32]| vector(numbers, device).exp().to_vec::<f32>()).unwrap();
        scope(|threads| {
            for name in ["first", "second"] {
                let batcher = &batcher;
                let submit = move || batcher.submit_blocking(&Job::new().name(name), 0.0).unwrap();
                threads.spawn(move || info_span!("http").in_scope(submit));
            }
        });
        let (kept, outcome) = info_span!("mine").in_scope(|| {
            handled(&Job::new().name("broken").priority(Priority::High), || {
                assert_eq!(Span::current().metadata().unwrap().name(), "mine");
                vector(&[1.0], device).reshape([2]).wait()
            })
        });
        assert!(outcome.is_err() && kept.totals().batches == 0);
        std::panic::catch_unwind(|| Job::new().name("panics").run_blocking::<()>(|| panic!("on purpose"))).unwrap_err();

        let spans = exporter.get_finished_spans().unwrap();
        let batch = job_span(&spans, "batch");
        for request in ["first", "second"].map(|name| job_span(&spans, name)) {
            let parent = spans.iter().find(|span| span.span_context.span_id() == request.parent_span_id).unwrap();
            assert_eq!(parent.name, "http");
            for linked in [request, parent] {
                assert!(batch.links.iter().any(|link| link.span_context == linked.span_context), "{batch:#?}");
            }
            let got = ["outcome", "operations", "batches"].map(|key| attribute(request, key).cloned());
            assert_eq!(got, [Some("ok".into()), Some(Value::I64(1)), Some(Value::I64(1))]);
            assert!(matches!(attribute(request, "peak_bytes"), Some(Value::I64(8..))), "{request:#?}");
            assert!(matches!(attribute(request, "run_ms"), Some(Value::F64(100.0..))), "{request:#?}");
            assert!(matches!(attribute(request, "queued_ms"), Some(Value::F64(0.0..))), "{request:#?}");
        }
        assert_eq!(attribute(job_span(&spans, "panics"), "outcome").unwrap().as_str(), "failed");
        let broken = job_span(&spans, "broken");
        assert!(matches!(broken.status, Status::Error { .. }), "{broken:#?}");
        assert_eq!(["outcome", "priority"].map(|key| attribute(broken, key).unwrap().as_str()), ["failed", "high"]);
        assert_mentions(attribute(broken, "error").unwrap(), &["reshape", file!()]);
    });
}
