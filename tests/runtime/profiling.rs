//! What a recording holds, and what becomes of it in a file.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier, Mutex};
use std::thread::scope;
use std::time::Duration;

use consort::faults::Fault;
use consort::profile::{Profiler, Row, Trace};
use consort::{DType, Device, Job, Tensor, get_client};
use serde_json::Value;
use tracing::{Instrument, info_span};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

use crate::harness::*;

const HOSTILE: &str = "\"</script>\u{1b}[2J";

pub(crate) fn installed() -> Profiler {
    let profiler = Profiler::new();
    tracing_subscriber::registry().with(profiler.layer()).init();
    profiler
}

pub(crate) fn record(profiler: &Profiler, work: impl FnOnce()) -> Trace {
    profiler.start().unwrap();
    work();
    profiler.stop().unwrap()
}

fn row<'a>(rows: &'a [Row], name: &str) -> &'a Row {
    rows.iter().find(|row| row.name == name).unwrap_or_else(|| panic!("there is no {name} in {rows:?}"))
}

fn nanoseconds(event: &Value, key: &str) -> u64 {
    (event[key].as_f64().unwrap() * 1e3).round() as u64
}

/// The file's events, checked for what must hold in every trace.
pub(crate) fn events(trace: &Trace) -> Vec<Value> {
    let folder = tempfile::tempdir().unwrap();
    for name in ["trace.json", "trace.json.gz"] {
        trace.save(folder.path().join(name)).unwrap();
        assert!(Trace::load(folder.path().join(name)).unwrap() == *trace);
    }
    let file: Value = serde_json::from_slice(&std::fs::read(folder.path().join("trace.json")).unwrap()).unwrap();
    let (events, mut ends) = (file["traceEvents"].as_array().unwrap().clone(), BTreeMap::new());
    for event in events.iter().filter(|event| event["args"]["device"].is_string()) {
        let start = nanoseconds(event, "ts");
        assert!(start >= event["args"]["queued_ns"].as_u64().unwrap_or(0), "{event}");
        assert!(
            ends.insert(event["tid"].to_string(), start + nanoseconds(event, "dur")).unwrap_or(0) <= start,
            "{event}"
        );
    }
    let summary = trace.summary();
    let busy: f64 = summary.devices.iter().map(|device| device.busy_seconds).sum();
    for table in [&summary.operations, &summary.spans, &summary.lines] {
        assert!((table.iter().map(|row| row.self_seconds).sum::<f64>() - busy).abs() < 1e-9);
    }
    for x in &summary.devices {
        let parts = x.busy_seconds + x.starved_seconds + x.waiting_seconds + x.start_seconds + x.compile_seconds;
        assert!((parts - summary.seconds).abs() < 1e-9, "{x:?}");
    }
    events
}

fn slices<'a>(events: &'a [Value], category: &str) -> Vec<&'a Value> {
    events.iter().filter(|event| event["cat"] == category).collect()
}

#[test]
fn start_queue_wait_and_run_are_apart() {
    alone(&[], || {
        let [device] = fresh();
        let after = |milliseconds| Fault::delay(Duration::from_millis(milliseconds));
        let _faults =
            [after(300).on_start(), after(500).on("exp"), after(1).on("abs")].map(|fault| fault.inject(device));
        let trace = record(&installed(), || _ = floats(&vector(&[1.0], device).exp().abs()));
        let (summary, events) = (trace.summary(), events(&trace));
        let (slow, quick) = (row(&summary.operations, "exp"), row(&summary.operations, "abs"));
        assert!(slow.self_seconds >= 0.5 && slow.queue_wait_seconds < 0.3 && slow.clocks == ["host"], "{slow:?}");
        assert!((0.001..0.3).contains(&quick.self_seconds) && quick.queue_wait_seconds >= 0.3, "{quick:?}");
        assert!(row(&summary.operations, "to_vec").self_seconds < 0.3 && summary.devices[0].start_seconds >= 0.3);
        assert_eq!(slices(&events, "start").len(), 1);
    });
}

#[test]
fn every_engine_but_libtorch_runs_a_chain_as_one_kernel_that_lists_its_members() {
    alone(&[], || {
        let profiler = installed();
        for device in engines() {
            let [x, a, b] = [(); 3].map(|()| Tensor::randn([1 << 14], device));
            get_client(device).unwrap().sync().unwrap();
            let trace = record(&profiler, || {
                let frozen = freeze(device);
                let y = ((&x * &a + &b).tanh() * 0.5 + &x).relu() * &a - &b;
                let z = info_span!("another request").in_scope(|| y * 2);
                drop(frozen);
                z.wait().unwrap();
            });
            let events = events(&trace);
            let ran = slices(&events, "operation").into_iter().filter(|event| event["args"]["kernel"] != "Neg");
            let members: Vec<_> = ran.map(|event| event["args"]["members"].as_str().unwrap_or("")).collect();
            let joins = !matches!(device, Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan);
            assert_eq!(members, if joins { &["Mul, Add, Tanh, Mul, Add, Relu, Mul, Sub", ""][..] } else { &[""; 9] });
            if let [_, lead, other] = slices(&events, "operation")[..] {
                assert!(other["args"]["span"] == "another request" && other["dur"] == 0.0, "{other}");
                assert_eq!(other["args"]["joined_to"], lead["args"]["id"]);
            } else {
                assert!(!joins, "{events:?}");
            }
            assert!(trace.summary().findings.is_empty());
        }
    });
}

#[test]
fn every_engine_reports_its_own_time_with_compilation_apart() {
    alone(&[], || {
        let profiler = installed();
        for device in engines() {
            let product = || {
                let x = Tensor::rand([256, 256], device);
                x.matmul(&x).wait().unwrap();
            };
            let [cold, warm] = [(); 2].map(|()| record(&profiler, product));
            let compiles = matches!(device, Device::Vulkan(_) | Device::Metal(_) | Device::Cuda(_));
            assert_eq!(
                [&cold, &warm].map(|trace| slices(&events(trace), "compile").len()),
                [2 * usize::from(compiles), 0]
            );
            let (matmul, wanted) = (
                row(&warm.summary().operations, "matmul").clone(),
                match device {
                    Device::Cpu(_) | Device::TchCpu => "host",
                    Device::Vulkan(_) | Device::Metal(_) | Device::Cuda(_) | Device::TchCuda(_) => "device",
                    _ => "synchronized host",
                },
            );
            assert_eq!(matmul.clocks, [wanted]);
            let start = std::time::Instant::now();
            let overlapped = record(&profiler, || {
                let x = Tensor::rand([256, 256], device);
                let reads: Vec<_> = (0..8).map(|_| x.matmul(&x).to_vec_async::<f32>()).collect();
                reads.into_iter().for_each(|read| drop(pollster::block_on(read).unwrap()));
            });
            assert!(overlapped.summary().seconds <= start.elapsed().as_secs_f64(), "{}", overlapped.summary());
            assert!(((matmul.gflops * 1e9 * matmul.self_seconds) / (2 << 24) as f64 - 1.0).abs() < 1e-6, "{matmul:?}");
        }
    });
}

#[test]
fn nested_spans_add_up_in_each_of_three_recordings_and_their_names_stay_text() {
    alone(&[], || {
        let (profiler, x) = (installed(), Tensor::ones([64, 32], DType::F32, Device::Cpu(0)));
        let _outer = info_span!("outer", user = HOSTILE).entered();
        for _ in 0..3 {
            drop(x.cos());
            let trace = record(&profiler, || {
                info_span!("middle")
                    .in_scope(|| info_span!(HOSTILE).in_scope(|| x.matmul(&x.transpose(0, 1))))
                    .wait()
                    .unwrap();
            });
            let (summary, events, innermost) = (trace.summary(), events(&trace), format!("outer > middle > {HOSTILE}"));
            let spans: Vec<_> = summary.spans.iter().map(|row| (&*row.name, row.calls)).collect();
            assert_eq!(spans, [("outer", 1), ("outer > middle", 0), (&*innermost, 1)]);
            assert!((summary.spans[0].total_seconds - summary.devices[0].busy_seconds).abs() < 1e-9);
            let [operation] = slices(&events, "operation")[..] else { panic!("{events:?}") };
            let wanted = serde_json::json!({"shapes": "[[64, 32], [32, 64]]", "dtype": "f32", "flops": 262_144, "bytes": 32_768, "span": innermost});
            assert!(
                wanted.as_object().unwrap().iter().all(|(key, value)| operation["args"][key] == *value),
                "{operation}"
            );
            assert_mentions(&operation["args"]["line"], &[file!()]);

            let page = tempfile::NamedTempFile::new().unwrap().into_temp_path();
            trace.save_html(&page).unwrap();
            assert_eq!(std::fs::read_to_string(&page).unwrap().matches("</script>").count(), 2);
            assert!(!summary.to_string().contains('\u{1b}'));
        }
    });
}

#[test]
fn each_operation_appears_once_under_its_own_request_even_if_the_actor_came_first() {
    alone(&[], || {
        let (x, together) = (vector(&[1.0], Device::Cpu(0)), Barrier::new(2));
        let trace = record(&installed(), || {
            scope(|threads| {
                for (id, operation) in [(1, Tensor::exp as fn(&Tensor) -> Tensor), (2, Tensor::abs)] {
                    let (x, together) = (&x, &together);
                    let request = Job::new().name(format!("job {id}")).run(async move {
                        for _ in 0..100 {
                            together.wait();
                            operation(x).wait_async().await?;
                        }
                        Ok(())
                    });
                    threads.spawn(move || pollster::block_on(request.instrument(info_span!("request", id))).unwrap());
                }
            });
        });
        let (events, mut counts) = (events(&trace), BTreeMap::new());
        for event in slices(&events, "operation") {
            let labels = [&event["name"], &event["args"]["span"], &event["args"]["span_fields"], &event["args"]["job"]];
            *counts.entry(labels.map(|label| label.as_str().unwrap())).or_insert(0) += 1;
        }
        assert_eq!(
            counts,
            [(["abs", "request", "id=2", "job 2"], 100), (["exp", "request", "id=1", "job 1"], 100)].into()
        );
    });
}

#[test]
fn arrows_join_enqueues_transfers_and_barriers_and_a_late_transfer_is_waiting() {
    alone(&[], || {
        let [here, there] = fresh();
        let _slow = Fault::delay(Duration::from_millis(400)).on("exp").inject(here);
        let trace = record(&installed(), || {
            let _moved = vector(&[1.0], here).exp().to(there);
            get_client(there).unwrap().sync().unwrap();
        });
        let events = events(&trace);
        let ends = |name: &str, phase: &str| -> Vec<&str> {
            let arrows = events.iter().filter(|event| event["name"] == name && event["ph"] == phase);
            let at = |end: &Value| {
                events.iter().find(|slice| slice["ph"] == "X" && slice["tid"] == end["tid"] && slice["ts"] == end["ts"])
            };
            arrows.map(|end| at(end).unwrap()["cat"].as_str().unwrap()).collect()
        };
        assert_eq!([ends("transfer", "s"), ends("transfer", "f")], [["send"], ["receive"]]);
        assert_eq!(ends("enqueue", "s"), ["enqueue"; 5]);
        assert_eq!(ends("enqueue", "f"), ["upload", "operation", "send", "receive", "barrier"]);
        assert!(
            ["queue", "memory"]
                .iter()
                .all(|what| slices(&events, "counter").iter().any(|x| x["name"] == format!("{there} {what}")))
        );
        assert!(trace.summary().devices[1].waiting_seconds > 0.1);
    });
}

#[test]
fn the_tensors_at_the_peak_are_named() {
    alone(&[], || {
        let ones = |count: usize| Tensor::ones([count], DType::F32, Device::Cpu(0));
        let _earlier = ones(100);
        let trace = record(&installed(), || {
            ones(5000).wait().unwrap();
            let kept = [ones(1000), ones(1000)];
            (ones(4000) + 1).wait().unwrap();
            drop(kept);
            ones(10).wait().unwrap();
        });
        let device = &trace.summary().devices[0];
        let held: Vec<_> = device.at_peak.iter().map(|held| (&*held.tensor, held.count, held.bytes)).collect();
        assert_eq!(
            (device.peak_bytes, held),
            (24_400, vec![("f32 [4000]", 1, 16_000), ("f32 [1000]", 2, 8000), ("f32 [100]", 1, 400)])
        );
    });
}

#[test]
fn the_peak_includes_what_a_decomposition_holds_between_its_parts() {
    alone(&[], || {
        let (x, _parts) = (
            Tensor::ones([1, 1, 256, 2], DType::F32, Device::Cpu(0)),
            Fault::no_fused_kernels().inject(Device::Cpu(0)),
        );
        let trace = record(&installed(), || x.attention(&x, &x, Default::default()).wait().unwrap());
        let largest = &trace.summary().devices[0].at_peak[0];
        assert!(largest.operation == "attention" && largest.bytes > 20 * 2048, "{largest:?}");
    });
}

#[test]
fn a_full_buffer_counts_what_it_drops() {
    alone(&[], || {
        let (profiler, x) = (installed().capacity(10), vector(&[1.0], Device::Cpu(0)));
        let trace = record(&profiler, || (0..49).fold(x, |x, _| x + 1).wait().unwrap());
        assert_eq!((trace.len(), trace.dropped()), (10, 40));
        assert_mentions(trace.summary(), &["40 later records"]);
        assert!(profiler.stop().is_err() && profiler.start().is_ok() && profiler.start().is_err());
        assert!(profiler.is_recording() && events(&profiler.stop().unwrap()).is_empty() && !profiler.is_recording());
    });
}

#[test]
fn it_leaves_other_layers_as_they_were_and_says_when_a_filter_hides_everything() {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);

    impl std::io::Write for Log {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    alone(&[], || {
        let (profiler, log, x) = (Profiler::new(), Log::default(), vector(&[1.0], Device::Cpu(0)));
        assert_mentions(profiler.start().unwrap_err(), &["add its layer"]);
        let hidden = tracing_subscriber::registry().with(profiler.layer()).with(LevelFilter::INFO);
        tracing::subscriber::with_default(hidden, || {
            assert_mentions(profiler.start().unwrap_err(), &["consort::device=trace"])
        });

        let sink = log.clone();
        let text = tracing_subscriber::fmt::layer()
            .with_writer(move || sink.clone())
            .with_ansi(false)
            .without_time()
            .with_filter(LevelFilter::INFO);
        let _scoped = tracing_subscriber::registry().with(text).with(profiler.layer()).set_default();
        let trace = record(&profiler, || {
            let y = x.exp();
            info_span!("mine").in_scope(|| (y.abs(), tracing::info!("hello")).0).wait().unwrap();
            let span = info_span!("reads while it is formatted", value = tracing::field::Empty).entered();
            span.record("value", tracing::field::display(&x));
        });
        assert_eq!((row(&trace.summary().spans, "mine").calls, slices(&events(&trace), "operation").len()), (1, 2));
        assert_eq!(String::from_utf8_lossy(&log.0.lock().unwrap()).trim(), "INFO mine: runtime::profiling: hello");
    });
}

#[test]
fn one_line_records_to_a_file_and_waits_for_what_is_queued() {
    alone(&[], || {
        let (folder, device) = (tempfile::tempdir().unwrap(), Device::Cpu(0));
        assert_mentions(
            consort::profile::to_file(folder.path().join("no/trace.json")).unwrap_err(),
            &["no/trace.json"],
        );
        let _slow = Fault::delay(Duration::from_millis(50)).on("exp").inject(device);
        let ranks = [0, 1].map(|rank| {
            let path = folder.path().join("trace.json");
            let recording = consort::profile::to_file(&path).unwrap();
            drop((vector(&[1.0], device).exp(), recording));
            Trace::load(path).unwrap().of_rank(rank)
        });
        assert_mentions(ranks[0].clone().merge(ranks[0].clone()).unwrap_err(), &["rank 0"]);
        let merged = ranks[1].clone().merge(ranks[0].clone()).unwrap();
        let (summary, events) = (merged.summary(), events(&merged));
        assert!(summary.devices.iter().map(|device| &device.device).eq(["rank 0 cpu:0", "rank 1 cpu:0"]));
        let [first, second] = slices(&events, "operation")[..] else { panic!("{events:?}") };
        assert!(nanoseconds(second, "ts") > nanoseconds(first, "ts") + 50_000_000 && second["pid"] != first["pid"]);
    });
}

#[test]
fn a_scoped_subscriber_gets_a_span_that_a_thread_with_none_reached_first() {
    alone(&[], || {
        let request = || info_span!("request").in_scope(|| vector(&[1.0], Device::Cpu(0)).exp().wait().unwrap());
        let profiler = Profiler::new();
        let _scoped = tracing_subscriber::registry().with(profiler.layer()).set_default();
        let trace = record(&profiler, || {
            std::thread::spawn(request).join().unwrap();
            request();
        });
        assert!(trace.summary().spans.iter().any(|row| row.name == "request" && row.span_count == 1));
    });
}
