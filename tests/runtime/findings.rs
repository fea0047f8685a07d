//! Each kind of finding, with its cause planted and then without it.
//!
//! Delays make the planted cause large beside anything that a busy machine adds.

use std::time::Duration;

use consort::faults::{Fault, Injected};
use consort::profile::{FindingKind, Profiler};
use consort::{DType, Device, Job, Priority, Tensor, get_client};
use tracing::info_span;

use crate::harness::*;
use crate::profiling::{installed, record};
use crate::training::{loss, rows, trainer};

const CPU: Device = Device::Cpu(0);

fn slow(operation: &str, device: Device) -> Injected {
    Fault::delay(Duration::from_millis(20)).on(operation).inject(device)
}

/// `work` is told whether to have the fault.
#[track_caller]
fn assert_found(profiler: &Profiler, kind: FindingKind, words: &[&str], mut work: impl FnMut(bool)) {
    let [clean, faulty] = [false, true].map(|faulty| record(profiler, || work(faulty)).summary());
    assert!(clean.findings.is_empty(), "{clean}");
    assert!(!faulty.findings.is_empty() && faulty.findings.iter().all(|finding| finding.kind == kind), "{faulty}");
    assert!(
        faulty.findings[0].line.contains(file!()) && faulty.findings[0].seconds >= 0.05 * faulty.seconds,
        "{faulty}"
    );
    assert_mentions(&faulty.findings[0].message, words);
    assert_mentions(&faulty.findings[0].message, &[&faulty.findings[0].device]);
    assert!(faulty.devices.iter().any(|device| device.device == faulty.findings[0].device), "{faulty}");
}

#[test]
fn a_read_that_stalls_a_loop() {
    alone(&[], || {
        let (x, _slow) = (vector(&[1.0], CPU), slow("exp", CPU));
        assert_found(&installed(), FindingKind::StallingRead, &["`item`", "cpu:0", "11 times"], |faulty| {
            let step = |_| {
                std::thread::sleep(Duration::from_millis(10));
                Some(x.exp()).inspect(|y| _ = faulty.then(|| y.item::<f32>().unwrap())).unwrap()
            };
            let results: Vec<Tensor> = (0..12).map(step).collect();
            (!faulty).then(|| Tensor::cat(&results, 0).wait().unwrap());
        });
    });
}

#[test]
fn a_copy_that_a_reshape_or_a_second_handle_hides() {
    alone(&[], || {
        let (profiler, x, _slow) = (
            installed(),
            Tensor::ones([64, 32], DType::F32, CPU),
            ["reshape", "slice_assign", "contiguous"].map(|name| slow(name, CPU)),
        );
        assert_found(&profiler, FindingKind::HiddenCopy, &["`reshape`", "5 times", "40.0 KiB"], |faulty| {
            let turned = if faulty { x.transpose(0, 1) } else { x.transpose(0, 1).contiguous() };
            (0..5).for_each(|_| turned.reshape([2048]).wait().unwrap());
        });
        assert_found(&profiler, FindingKind::HiddenCopy, &["`slice_assign`", "another handle"], |faulty| {
            let (mut table, mut kept) = (x.zeros_like(), Vec::new());
            for row in 0..5 {
                kept.extend(faulty.then(|| table.clone()));
                table = table.slice_assign(row, &x.slice(0));
            }
            table.wait().unwrap();
        });
    });
}

#[test]
fn an_operation_that_is_decomposed() {
    alone(&[], || {
        let (x, _slow) = (Tensor::ones([4, 8], DType::F32, CPU), slow("softmax", CPU));
        assert_found(&installed(), FindingKind::Decomposed, &["`softmax`", "[[4, 8]]", "Exp", "Sum"], |faulty| {
            let _fault = faulty.then(|| Fault::no_fused_kernels().inject(CPU));
            x.softmax(1).wait().unwrap();
        });
    });
}

/// CPU actors share their memory, so this takes a second engine.
#[cfg(any(feature = "wgpu", feature = "tch"))]
#[test]
fn a_transfer_through_the_host() {
    alone(&[], || {
        let (profiler, others) =
            (installed(), engines().into_iter().filter(|device| !matches!(device, Device::Cpu(_))));
        let tried = others.map(|other| {
            let (x, _slow) = (vector(&[1.0; 256], CPU), slow("to", CPU));
            x.to(other).wait().unwrap();
            assert_found(
                &profiler,
                FindingKind::HostTransfer,
                &[&format!("from cpu:0 to {other}"), "5.0 KiB"],
                |faulty| {
                    (0..5).for_each(|_| x.to(if faulty { other } else { Device::Cpu(1) }).wait().unwrap());
                },
            );
        });
        assert!(tried.count() > 0, "CONSORT_TEST_DEVICES has only CPU devices");
    });
}

#[test]
fn a_replica_that_straggles() {
    alone(&[], || {
        let devices = fresh::<3>();
        let (mut trainer, batch, _even) =
            (trainer(&devices), rows(9, devices[0]), devices.map(|device| slow("tanh", device)));
        assert_found(
            &installed(),
            FindingKind::Straggler,
            &[&format!("{} was the slowest", devices[1]), "of 6 steps"],
            |faulty| {
                let _faults = faulty.then(|| [(); 4].map(|()| slow("tanh", devices[1])));
                (0..6).for_each(|_| drop(trainer.step(&batch, |model, shard| loss(model, shard)).unwrap()));
            },
        );
    });
}

#[test]
fn urgent_work_that_waits_behind_less_urgent_work() {
    alone(&[], || {
        let x = vector(&[1.0], CPU);
        let words = ["`abs` of the job \"chat\" (high)", "`exp` of the job \"index\" (low)"];
        assert_found(&installed(), FindingKind::BlockedUrgentWork, &words, |faulty| {
            let slow = Fault::delay(Duration::from_millis(248)).on("exp").inject(CPU);
            let priority = if faulty { Priority::Low } else { Priority::High };
            let _index = Job::new().name("index").priority(priority).run_blocking(|| Ok(x.exp())).unwrap();
            wait_until(|| slow.strikes() == 1);
            Job::new().name("chat").priority(Priority::High).run_blocking(|| x.abs().wait()).unwrap();
        });
    });
}

#[test]
fn urgent_work_that_waits_for_another_device_is_not_blocked_by_what_runs_meanwhile() {
    alone(&[], || {
        let [here, there] = fresh();
        let [x, y] = [here, there].map(|device| vector(&[1.0], device));
        let _slow = [(here, 600), (there, 100)]
            .map(|(device, time)| Fault::delay(Duration::from_millis(time)).on("exp").inject(device));
        let trace = record(&installed(), || {
            let urgent = Job::new().priority(Priority::High).run_blocking(|| Ok(x.exp().to(there).abs())).unwrap();
            Job::new().priority(Priority::Low).run_blocking(|| y.exp().wait()).unwrap();
            urgent.wait().unwrap();
        });
        assert!(trace.summary().findings.is_empty(), "{}", trace.summary());
    });
}

#[test]
fn a_device_that_a_span_of_the_host_starves_but_not_one_that_has_no_requests() {
    alone(&[], || {
        let (x, _slow) = (vector(&[1.0], CPU), slow("exp", CPU));
        assert_found(&installed(), FindingKind::StarvedDevice, &["`request > tokenize`", "`exp`"], |faulty| {
            let pause = || std::thread::sleep(Duration::from_millis(60));
            let _server = (!faulty).then(|| info_span!("server").entered());
            for _ in 0..4 {
                (!faulty).then(pause);
                let _request = info_span!("request").entered();
                faulty.then(|| info_span!("tokenize").in_scope(pause));
                Job::new().run_blocking(|| x.exp().wait()).unwrap();
            }
        });
    });
}

#[test]
fn communication_that_no_computing_hides() {
    alone(&[], || {
        let devices = fresh::<2>();
        let mut trainer = trainer(&devices);
        let batch = rows(8, devices[0]);
        let _work = devices.map(|device| slow("tanh", device));
        let profiler = installed();
        let mut train = || {
            record(&profiler, || {
                (0..3).for_each(|_| drop(trainer.step(&batch, |model, shard| loss(model, shard)).unwrap()))
            })
        };
        let hidden = train().summary();
        assert!(hidden.findings.is_empty(), "{hidden}");
        let _links = devices.map(|device| slow("to", device));
        let exposed = train().summary();
        assert_eq!(
            exposed.findings.first().map(|finding| finding.kind),
            Some(FindingKind::ExposedCommunication),
            "{exposed}"
        );
        assert_mentions(&exposed.findings[0].message, &["`all_reduce`"]);
    });
}

#[test]
fn a_leaked_graph_that_grows_in_every_step_and_runs_out_of_memory() {
    alone(&[], || {
        let profiler = installed();
        let weights = Tensor::rand([1 << 16], CPU).requires_grad();
        get_client(CPU).unwrap().set_memory_budget(3 << 20);
        let line = line!() + 6;
        let kinds = |leaks: bool, has_spans: bool| {
            let trace = record(&profiler, || {
                let mut total = vector(&[0.0], CPU);
                for _ in 0..20 {
                    let _span = has_spans.then(|| info_span!("step").entered());
                    let loss = weights.exp().sum_all();
                    total += if leaks { loss } else { loss.detach() };
                    drop(total.item::<f32>());
                }
            });
            let findings = trace.summary().findings.into_iter().filter(|finding| finding.bytes > 0);
            let check = |finding: &consort::profile::Finding| {
                assert_eq!(finding.line, format!("{}:{line}", file!()));
                assert_mentions(&finding.message, &["`exp`", "cpu:0"]);
            };
            findings.inspect(check).map(|finding| finding.kind).collect::<Vec<_>>()
        };
        for has_spans in [true, false] {
            assert_eq!(kinds(false, has_spans), []);
            assert_eq!(kinds(true, has_spans), [FindingKind::OutOfMemory, FindingKind::GrowingMemory]);
        }
    });
}
