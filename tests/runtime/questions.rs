//! What a trace answers: one job's story, groups by a field, comparisons, and who held the memory.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{scope, sleep};
use std::time::Duration;

use consort::custom::CustomOp;
use consort::faults::Fault;
use consort::nn::{Linear, Module};
use consort::profile::{Change, FindingKind, SegmentKind, Story, Trace};
use consort::{Batching, DType, Device, Job, Priority, SchedulerOptions, Tensor, get_client};
use tracing::{Instrument, info_span};

use crate::harness::*;
use crate::profiling::{events, installed, record};

const CPU: Device = Device::Cpu(0);
const PAUSE: Duration = Duration::from_millis(100);

/// The parts of the critical path that take long, having checked that all of them add up.
fn long_parts(story: &Story) -> Vec<(SegmentKind, &str, &str)> {
    for parts in [&story.critical_path, &story.causes] {
        assert!((parts.iter().map(|part| part.seconds).sum::<f64>() - story.period.seconds).abs() < 1e-6, "{story}");
    }
    let long = story.critical_path.iter().filter(|part| part.seconds >= 0.95 * PAUSE.as_secs_f64());
    long.map(|part| (part.kind, &*part.device, part.what.split(", and").next().unwrap())).collect()
}

#[test]
fn a_story_follows_the_critical_path_across_devices_and_leaves_out_what_ran_beside_it() {
    alone(&[], || {
        let [first, second, aside] = [0, 1, 2].map(Device::Cpu);
        let _slow = [(first, "exp", 2), (second, "abs", 1), (aside, "cos", 1)]
            .map(|(device, operation, pauses)| Fault::delay(pauses * PAUSE).on(operation).inject(device));
        let [x, y] = [first, aside].map(|device| vector(&[1.0], device));
        get_client(second).unwrap();
        let trace = record(&installed(), || {
            let frozen = Job::new().name("index").priority(Priority::Low).run_blocking(|| Ok(freeze(first))).unwrap();
            let request = || {
                info_span!("tokenize").in_scope(|| sleep(PAUSE));
                let result = (x.exp().to(second) * y.cos().to(second)).abs();
                sleep(PAUSE);
                drop(frozen);
                result.wait()
            };
            info_span!("http", id = 7)
                .in_scope(|| Job::new().name("slow").priority(Priority::High).run_blocking(request))
                .unwrap();
        });
        events(&trace);
        let story = trace.story("slow").unwrap();
        let wanted = [
            (SegmentKind::Host, "", "http > tokenize"),
            (SegmentKind::Blocked, "cpu:0", "by `neg` of the job \"index\" (low)"),
            (SegmentKind::Run, "cpu:0", "exp"),
            (SegmentKind::Run, "cpu:1", "abs"),
        ];
        assert_eq!(long_parts(&story), wanted, "{story}");
        assert_eq!((&*story.spans, story.operation_count, &*story.blocked_by[0].job), ("http id=7", 4, "index"));
        assert!(story.operations.iter().any(|row| row.name == "cos"));
        assert_mentions(&story, &["slow took", "Critical path", "Blocked by", file!()]);
        assert_mentions(trace.story("slo").unwrap_err(), &["\"slo\"", "\"slow\"", "\"index\""]);
    });
}

#[test]
fn the_time_before_an_interruption_is_not_blamed_on_the_host() {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    static MAY_END: AtomicBool = AtomicBool::new(false);
    alone(&[], || {
        let _slow = ["exp", "abs"].map(|operation| Fault::delay(PAUSE).on(operation).inject(CPU));
        let patient = CustomOp::new("patient", |inputs| Ok(inputs.to_vec())).cpu(|call| {
            HAS_BEGUN.store(true, SeqCst);
            while !MAY_END.load(SeqCst) {
                call.give_way()?;
            }
            call.output::<f32>(0).map(|output| output.fill(0.0))
        });
        let x = vector(&[1.0], CPU);
        let trace = record(&installed(), || {
            scope(|threads| {
                threads.spawn(|| {
                    wait_until(|| HAS_BEGUN.load(SeqCst));
                    Job::new().name("urgent").priority(Priority::High).run_blocking(|| x.abs().wait()).unwrap();
                    MAY_END.store(true, SeqCst);
                });
                let request = || {
                    let [y] = patient.apply(&[&x.exp()]);
                    y.wait()
                };
                Job::new().name("slow").priority(Priority::Low).run_blocking(request).unwrap();
            });
        });
        let story = trace.story("slow").unwrap();
        let seconds = |kind| story.causes.iter().filter(|part| part.kind == kind).map(|part| part.seconds).sum::<f64>();
        let pause = PAUSE.as_secs_f64();
        assert!(seconds(SegmentKind::Run) >= pause && seconds(SegmentKind::Blocked) >= pause, "{story}");
    });
}

#[test]
fn a_batched_request_keeps_its_name_and_span_and_is_linked_to_its_batch() {
    alone(&[], || {
        let profiler = installed();
        let _slow = Fault::delay(PAUSE).on("exp").inject(CPU);
        let pool = SchedulerOptions::new(&[CPU]).start(|_| Ok(())).unwrap();
        let batching = Batching::new(2, Duration::from_secs(100));
        let batcher = pool.batcher(batching, |_, numbers: &[f32]| vector(numbers, CPU).exp().to_vec::<f32>()).unwrap();
        let submit = |name: &str| {
            info_span!("http", name).in_scope(|| batcher.submit_blocking(&Job::new().name(name), 0.0).unwrap())
        };
        let trace = record(&profiler, || {
            scope(|threads| {
                threads.spawn(|| submit("early"));
                sleep(3 * PAUSE);
                submit("late");
            });
        });
        assert_eq!(events(&trace).iter().filter(|event| event["name"] == "batch" && event["ph"] == "s").count(), 2);
        let story = trace.story("early").unwrap();
        let wanted = [(SegmentKind::Queued, "", "for a place or a batch"), (SegmentKind::Run, "cpu:0", "exp")];
        assert_eq!(long_parts(&story), wanted, "{story}");
        assert_eq!((&*story.spans, &story.batch_sizes[..]), ("http name=\"early\"", &[2][..]));
        assert!(story.period.queued_seconds >= 0.1 && story.period.device_seconds >= 0.1, "{story}");
        assert!(trace.summary().jobs.iter().map(|job| &job.name).eq(["early", "late"]));
    });
}

#[test]
fn a_job_that_times_out_before_its_turn_is_not_blamed_on_the_host() {
    alone(&[], || {
        let profiler = installed();
        let x = vector(&[1.0], CPU);
        let pool = SchedulerOptions::new(&[CPU]).start(|_| Ok(())).unwrap();
        let batcher =
            pool.batcher(Batching::new(2, Duration::from_secs(100)), |_, all: &[()]| Ok(all.to_vec())).unwrap();
        let job = |name: &str| Job::new().name(name).priority(Priority::High).timeout(4 * PAUSE);
        let trace = record(&profiler, || {
            batcher.submit_blocking(&job("alone"), ()).unwrap_err();
            let frozen = Job::new().name("index").priority(Priority::Low).run_blocking(|| Ok(freeze(CPU))).unwrap();
            job("stuck").run_blocking(|| x.exp().wait()).unwrap_err();
            drop(frozen);
            x.wait().unwrap();
        });
        for (name, kind) in [("alone", SegmentKind::Queued), ("stuck", SegmentKind::Blocked)] {
            let story = trace.story(name).unwrap();
            assert_eq!(long_parts(&story).iter().map(|part| part.0).collect::<Vec<_>>(), [kind], "{story}");
        }
        let summary = trace.summary();
        let blocked = summary.findings.iter().find(|finding| finding.kind == FindingKind::BlockedUrgentWork);
        assert_mentions(&blocked.unwrap().message, &["\"stuck\"", "`neg`", "\"index\""]);
    });
}

#[test]
fn a_field_tells_spans_of_one_name_apart() {
    alone(&[], || {
        let x = Tensor::ones([16, 16], DType::F32, CPU);
        let trace = record(&installed(), || {
            for (index, count) in [(0, 1), (1, 20), (2, 1), (0, 1)] {
                let _layer = info_span!("layer", index, note = %"not index=9").entered();
                let products = info_span!("inner").in_scope(|| (0..count).fold(x.clone(), |y, _| y.matmul(&x)));
                products.wait().unwrap();
            }
            x.wait().unwrap();
        });
        let mut rows: Vec<_> = trace
            .group_by("index")
            .unwrap()
            .rows
            .into_iter()
            .map(|row| (row.name, row.span_count, row.calls))
            .collect();
        rows.sort();
        let wanted = [("(no index)", 0, 1), ("index=0", 2, 4), ("index=1", 1, 21), ("index=2", 1, 2)];
        assert_eq!(rows, wanted.map(|(name, spans, calls)| (name.to_owned(), spans, calls)));
        assert_eq!(trace.group_by("note").unwrap().rows[0].name, "note=not index=9");
        assert_eq!(trace.group_by("device").unwrap().rows[0].name, "device=cpu:0");
        assert_mentions(trace.group_by("layer").unwrap_err(), &["\"layer\"", "index", "note", "job"]);
        let in_layer = |record: &consort::profile::TraceRecord| record.field("index").is_some_and(|index| index == "1");
        let products: Vec<_> = trace.records().filter(|record| record.kind() == "operation").filter(in_layer).collect();
        assert!(products.len() == 20 && products.iter().all(|record| record.spans().eq(["layer", "inner"])));
    });
}

#[test]
fn a_span_has_its_own_count_and_duration_however_often_it_is_polled() {
    alone(&[], || {
        let x = vector(&[1.0], CPU);
        let trace = record(&installed(), || {
            info_span!("load").in_scope(|| sleep(Duration::from_millis(137)));
            for number in 1..=50 {
                let step = async {
                    futures_lite::future::yield_now().await;
                    x.exp().wait_async().await
                };
                pollster::block_on(step.instrument(info_span!("step", number))).unwrap();
            }
        });
        let summary = trace.summary();
        let [load, step] = &summary.spans[..] else { panic!("{summary}") };
        assert!(load.span_count == 1 && load.span_seconds >= 0.137 && load.total_seconds == 0.0, "{load:?}");
        assert_eq!(
            (step.span_count, step.calls, summary.steps.len(), &*summary.steps[42].name),
            (50, 100, 50, "step 43")
        );
        assert_eq!(trace.story("step 43").unwrap().operation_count, 1);
    });
}

#[test]
fn operations_that_wait_for_an_input_count_in_the_queue() {
    alone(&[], || {
        let [here, there] = fresh();
        let x = vector(&[1.0], here);
        let trace = record(&installed(), || {
            let frozen = freeze(here);
            let moved = x.to(there);
            let y = (0..24).fold(moved, |y, _| y.exp());
            sleep(Duration::from_millis(5));
            assert_eq!(get_client(there).unwrap().status().queued, 25);
            drop(frozen);
            wait_until(|| get_client(there).unwrap().status().queued == 0);
            y.wait().unwrap();
        });
        let events = events(&trace);
        let depths = events.iter().filter(|event| event["name"] == format!("{there} queue"));
        let depths: Vec<u64> = depths.map(|event| event["args"]["messages"].as_u64().unwrap()).collect();
        assert_eq!((depths.iter().max(), depths.last()), (Some(&25), Some(&0)), "{depths:?}");
    });
}

#[test]
fn a_comparison_is_for_each_step_or_request_and_marks_what_is_within_noise() {
    alone(&[], || {
        let profiler = installed();
        let x = vector(&[1.0], CPU);
        let run = |count: usize, milliseconds: u64, as_jobs: bool| -> Trace {
            let _slow = [("exp", milliseconds), ("abs", 40)]
                .map(|(operation, time)| Fault::delay(Duration::from_millis(time)).on(operation).inject(CPU));
            let work = || info_span!("changed").in_scope(|| x.exp()).abs().wait();
            let one = |_| if as_jobs { Job::new().run_blocking(work) } else { info_span!("step").in_scope(work) };
            record(&profiler, || (0..count).try_for_each(one).unwrap())
        };
        let named =
            |changes: &[Change], end: &str| changes.iter().find(|change| change.name.ends_with(end)).unwrap().clone();
        for (as_jobs, unit) in [(false, "step"), (true, "request")] {
            let comparison = run(6, 100, as_jobs).against(&run(12, 20, as_jobs));
            assert_eq!((comparison.unit, comparison.count, comparison.baseline_count), (unit, 6, 12));
            let slower = [
                &comparison.operations[0],
                &named(&comparison.spans, "changed"),
                &comparison.lines[0],
                &comparison.duration,
            ];
            assert!(
                slower.iter().all(|change| !change.within_noise && change.seconds > change.baseline_seconds),
                "{comparison}"
            );
            assert!(
                comparison.operations[0].name == "exp" && (0.1..0.2).contains(&comparison.operations[0].seconds),
                "{comparison}"
            );
            assert!(named(&comparison.operations, "abs").within_noise, "{comparison}");
            assert_mentions(&comparison, &["slower", "within noise"]);
        }
    });
}

#[test]
fn live_tensors_go_by_parameter_or_line_and_job_with_or_without_a_recording() {
    alone(&[], || {
        let profiler = installed();
        let client = get_client(CPU).unwrap();
        let load = || {
            let mut model = [Linear::new(256, 256, CPU), Linear::new(256, 64, CPU)];
            model[1].quantize("q8_0".parse().unwrap()).unwrap();
            assert_eq!(model.parameters().len(), 4);
            model[1].forward(&model[0].forward(&Tensor::rand([1, 256], CPU))).wait().unwrap();
            model
        };
        let model = load();
        let cache = Job::new().name("session 3").run_blocking(|| Ok(Tensor::rand([20_000], CPU))).unwrap();
        let live = client.live_tensors().unwrap();
        let named: Vec<_> = live.iter().take(3).map(|held| (held.parameter, held.job.as_deref(), held.bytes)).collect();
        assert_eq!(
            named,
            [(Some("0.weight"), None, 262_144), (None, Some("session 3"), 80_000), (Some("1.weight"), None, 17_408)]
        );
        assert!(live[1].line.contains(file!()) && live[1].operation == "rand", "{live:?}");
        assert_eq!(live.iter().map(|held| held.bytes).sum::<usize>(), client.memory().unwrap().live_bytes);

        client.set_memory_budget(500_000);
        let error = Tensor::rand([100_000], CPU).wait().unwrap_err();
        assert_mentions(&error, &["largest holders", "`0.weight`", "78.1 KiB from 1 × `rand`", "\"session 3\""]);
        assert!(error.shortage().is_some());
        client.set_memory_budget(None);

        let trace = record(&profiler, || {
            vector(&[1.0], CPU).exp().wait().unwrap();
            drop(cache);
            sleep(PAUSE);
            vector(&[1.0], CPU).exp().wait().unwrap();
        });
        events(&trace);
        let held = &trace.summary().devices[0].at_peak;
        assert_eq!((&*held[0].parameter, &*held[1].job, &*held[2].parameter), ("0.weight", "session 3", "1.weight"));
        assert!(held.iter().all(|held| !held.line.is_empty()), "{held:?}");
        let later = &trace.memory_at(Duration::MAX)[0];
        assert!(later.holdings.iter().all(|held| held.job.is_empty() && !held.line.is_empty()), "{later}");

        drop(model);
        let loading = record(&profiler, || drop(load()));
        assert_eq!(loading.summary().devices[0].at_peak.iter().filter(|held| held.parameter == "0.weight").count(), 1);
    });
}

#[test]
fn an_operation_is_rated_against_the_measured_peak_that_bounds_it() {
    alone(&[], || {
        let x = Tensor::ones([256, 256], DType::F32, CPU);
        let trace = record(&installed(), || x.matmul(&x).transpose(0, 1).contiguous().wait().unwrap());
        assert!(trace.summary().operations.iter().all(|row| row.of_peak.is_none()));
        let trace = trace.with_peaks();
        events(&trace);
        let summary = trace.summary();
        let [peak] = &summary.peaks[..] else { panic!("{summary}") };
        let row = |name: &str| summary.operations.iter().find(|row| row.name == name).unwrap();
        let [product, copy] = [row("matmul"), row("contiguous")];
        assert_eq!((product.bound, copy.bound), (Some("FLOPs"), Some("bytes")), "{summary}");
        assert!((product.of_peak.unwrap() * peak.gflops / product.gflops - 1.0).abs() < 1e-9);
        assert!((copy.of_peak.unwrap() * peak.gigabytes_per_second / copy.gigabytes_per_second - 1.0).abs() < 1e-9);
    });
}
