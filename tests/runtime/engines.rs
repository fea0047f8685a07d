//! What every engine must do, on each device under test.

use std::sync::Mutex;

use consort::nn::{Linear, Module};
use consort::train::{AdamW, Optimizer};
use consort::{AttentionOptions, DType, Device, ErrorKind, Generator, Tensor, get_client};

use crate::harness::*;

#[test]
fn work_past_one_axis_of_a_launch_is_all_done() {
    for device in engines() {
        let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device);
        assert!(floats(&ones(&[70_000, 4]).sum(1)) == [4.0; 70_000], "{device}");
        assert!(floats(&ones(&[513, 1024]).matmul(&ones(&[1024, 1024]))) == vec![1024.0; 513 * 1024], "{device}");
        assert!(floats(&(ones(&[(1 << 24) + 1]) + 1)) == vec![2.0; (1 << 24) + 1], "{device}");
        // This has a thread for each element, and so more groups than one axis may have.
        let padded = ones(&[(1 << 24) + 1]).pad(&[[1, 0]], 0);
        assert_eq!(
            (padded.amin(0).item::<f32>().unwrap(), padded.eq(1).sum_all().item::<i64>().unwrap()),
            (0.0, (1 << 24) + 1)
        );
    }
}

#[test]
fn a_buffer_past_the_limit_is_right_or_names_the_limit() {
    for device in engines() {
        let len = (1 << 25) + 8;
        for large in [Tensor::ones([len], DType::F32, device), Tensor::from_vec(vec![1.0f32; len], [len], device)] {
            match (large * 3).narrow(0, len - 2, 2).to_vec::<f32>() {
                Ok(last) => assert_eq!(last, [3.0, 3.0], "{device}"),
                Err(error) => assert_mentions(error, &["134217760 bytes", "limit of 134217728"]),
            }
        }
        let error = Tensor::zeros([1 << 50], DType::F32, device).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert_eq!(floats(&(vector(&[1.0], device) + 1)), [2.0]);
    }
}

#[test]
fn hundreds_of_uploads_with_no_barrier_all_arrive() {
    let values = |number: i32| (0..1000 + 97 * number).map(move |i| i * 7 + number);
    for device in engines() {
        let upload = |number| Tensor::from_vec(values(number).collect(), [values(number).len()], device);
        let uploads: Vec<Tensor> = (0..300).map(upload).collect();
        for (number, upload) in (0..).zip(uploads) {
            assert_eq!(upload.sum_all().item::<i64>().unwrap(), values(number).map(i64::from).sum::<i64>(), "{device}");
        }
    }
}

#[test]
fn a_copy_between_any_two_devices_waits_for_a_slow_producer() {
    watched(|| {
        for (from, to) in engines().into_iter().flat_map(|from| engines().into_iter().map(move |to| (from, to))) {
            let ones = Tensor::ones([256, 256], DType::F32, from);
            let one = (0..3).fold(ones.clone(), |x, _| x.matmul(&ones) / 256).amax([0, 1]);
            assert_eq!(floats(&(vector(&[1.0, 2.0, 3.0], from) * one).to(to)), [1.0, 2.0, 3.0], "{from} to {to}");
        }
    });
}

#[test]
fn a_seed_gives_the_same_numbers_on_every_engine_even_one_opened_later() {
    alone(&[], || {
        get_client(Device::Cpu(0)).unwrap();
        consort::seed(42);
        let draws = |device| {
            let [uniform, normal] = [Tensor::rand, Tensor::randn].map(|draw: fn([usize; 1], Device) -> Tensor| {
                [3, 1 << 22].map(|len| floats(&draw([len], device))).concat()
            });
            let integers =
                [-5..7, i64::MIN..i64::MAX].map(|range| Tensor::randint(range, [1001], device).to_vec::<i64>());
            (uniform, normal, integers.map(Result::unwrap))
        };
        let want = draws(Device::Cpu(99));
        for device in engines() {
            let got = draws(device);
            assert!(got.0 == want.0 && got.2 == want.2, "{device}");
            assert!(got.1.iter().zip(&want.1).all(|(a, b)| (a - b).abs() < 1e-5), "{device}");
        }
    });
}

#[test]
fn a_bad_value_is_the_same_error_as_on_the_cpu_whether_uploaded_or_computed() {
    let failures = |device, computed: bool| {
        let ids = |values: &[i64], dtype| {
            let ids = Tensor::from_slice(values, [values.len()], device).cast(dtype);
            if computed { ids + 0 } else { ids }
        };
        let (table, long) = (Tensor::ones([10, 3], DType::F32, device), [vec![1; 70_000], vec![12, 11]].concat());
        let failed = [
            table.index_select(0, &ids(&[3, 10, -1], DType::I64)),
            table.index_select(0, &ids(&[-1], DType::I32)),
            table.index_select(0, &ids(&[-7], DType::I8)),
            table.index_select(0, &ids(&[1 << 32], DType::I64)),
            table.index_select(0, &ids(&long, DType::I64)).sum_all(),
            table.index_add(0, &ids(&[10], DType::U8), &table.narrow(0, 0, 1)),
            table.narrow(0, 0, 3).cross_entropy(&ids(&[-100, 2, 3], DType::I64)),
            ids(&[5, 6], DType::I32).remainder(ids(&[1, 0], DType::I32)),
            (table.clone() * 2).binary_cross_entropy(&table, consort::Reduction::Mean),
        ];
        let errors = failed.map(|x| (x + 1).wait().unwrap_err());
        assert_eq!(floats(&table.index_select(0, &ids(&[9], DType::I64))), [1.0; 3]);
        get_client(device).unwrap().sync().unwrap();

        // It fails even if its result is dropped.
        drop(table.index_select(0, &ids(&[77], DType::I64)));
        assert_mentions(get_client(device).unwrap().sync().unwrap_err(), &["index 77"]);
        errors.map(|error| (error.kind(), error.to_string().replace(&device.to_string(), "")))
    };
    for (device, computed) in engines().into_iter().flat_map(|device| [(device, false), (device, true)]) {
        assert_eq!(failures(device, computed), failures(Device::Cpu(98), computed), "{device}");
    }
}

#[test]
fn indices_that_were_good_and_are_overwritten_in_place_are_screened_again() {
    for device in engines() {
        let (table, ids) = (vector(&[1.0, 2.0], device), || Tensor::from_slice(&[0i64, 1], [2], device));
        for ids in [ids() + 1, ids().slice_assign(1.., &Tensor::from_slice(&[2i64], [1], device))] {
            assert_mentions(table.index_select(0, &ids).wait().unwrap_err(), &["index 2"]);
        }
    }
}

#[test]
fn a_label_that_fails_on_the_device_leaves_the_weights() {
    for device in engines() {
        let (mut model, mut optimizer) = (Linear::new(2, 3, device), Optimizer::new(AdamW::new(0.1)));
        let weights = |model: &Linear| model.state_dict().values().map(floats).collect::<Vec<_>>();
        for (label, fits) in [(1, true), (3, false), (2, true)] {
            let (before, x) = (weights(&model), Tensor::ones([1, 2], DType::F32, device));
            let grads =
                model.forward(&x).cross_entropy(&Tensor::full([1], label, DType::I64, device)).backward().unwrap();
            assert_eq!(
                (optimizer.step(&mut model, &grads).is_ok(), weights(&model) != before),
                (fits, fits),
                "{device}"
            );
        }
    }
}

#[test]
fn attention_never_holds_all_the_scores() {
    alone(&[], || {
        // It is slow in software, and a second adapter would show nothing new.
        for device in engines().into_iter().filter(|device| *device != Device::Vulkan(1)) {
            // The scores would be 144 MB, which is more than software Vulkan can bind.
            let [q, k] = [1, 2].map(|seed| Generator::new(seed).randn([1, 1, 6000, 2], device).requires_grad());
            let v = Tensor::ones([1, 1, 6000, 2], DType::F32, device).requires_grad();
            let y = q.attention(&k, &v, AttentionOptions::default().causal(true));
            assert!(floats(&y).iter().all(|value| (value - 1.0).abs() < 1e-4), "{device}");
            let grads = y.sum_all().backward().unwrap();
            assert!((grads.get(&v).unwrap().mean_all().item::<f32>().unwrap() - 1.0).abs() < 1e-4, "{device}");
            assert!(get_client(device).unwrap().memory().unwrap().peak_bytes < 8 << 20, "{device}");
        }
    });
}

#[test]
fn a_process_ends_cleanly_with_work_queued_on_any_engine() {
    static KEPT: Mutex<Vec<Tensor>> = Mutex::new(Vec::new());
    let Some(ending) = role() else {
        for (ending, code) in [("return", 0), ("panic", 101), ("exit", 0)].repeat(4) {
            let (status, output) = rerun(ending, &[]);
            assert_eq!(status.code(), Some(code), "{ending}: {output}");
        }
        return;
    };
    for device in engines() {
        let x = Tensor::ones([64, 64], DType::F32, device);
        let leaf = x.reshape([4, 4, 16, 16]).requires_grad();
        let rich = || leaf.conv2d(&leaf, None, Default::default()).layer_norm(None, None, 0.1).sum_all().backward();
        rich().unwrap().get(&leaf).unwrap().wait().unwrap();
        let layer = |y: Tensor| y.matmul(&x).tanh().softmax(0);
        layer(x.clone()).wait().unwrap();
        (0..20).for_each(|_| drop(rich()));
        let y = (0..230).fold(x.clone(), |y, _| layer(y));
        KEPT.lock().unwrap().extend([y.to(Device::Cpu(1)), x]);
    }
    match ending.as_str() {
        "panic" => panic!("on purpose"),
        "exit" => std::process::exit(0),
        _ => {}
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_idle_engine_wakes_none_of_its_threads() {
    alone(&[], || {
        engines().into_iter().for_each(|device| assert_eq!(floats(&(vector(&[1.0], device) + 1)), [2.0]));
        // A vendor's Vulkan driver starts threads with timers of their own, which inherit the name of the one that opened it.
        let is_vendors =
            |info: &consort::DeviceInfo| matches!(info.device, Device::Vulkan(_)) && info.is_usable() && !info.software;
        let has_namesakes = cfg!(feature = "wgpu") && consort::devices().iter().any(is_vendors);
        let switches = || {
            let tasks = std::fs::read_dir("/proc/self/task").unwrap();
            let statuses = tasks.filter_map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).ok());
            // cubecl's threads are named DSD. The oldest threads are listed first.
            let mut names = std::collections::BTreeSet::new();
            let ours = statuses
                .filter(|status| ["actor<", "watcher<", "DSD-"].iter().any(|name| status.contains(name)))
                .filter(|status| names.insert(status.lines().next().map(String::from)) || !has_namesakes);
            let lines = ours.collect::<String>().lines().map(String::from).collect::<Vec<_>>();
            lines.into_iter().filter(|line| line.contains("ctxt") || line.starts_with("State")).collect::<String>()
        };
        wait_until(|| {
            let before = switches();
            std::thread::sleep(std::time::Duration::from_millis(500));
            before.contains("sleeping") && !before.contains("running") && before == switches()
        });
    });
}
