//! Sharing a device: the reserve of memory for urgent work, and turns among the jobs of one priority.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use consort::faults::Fault;
use consort::{DType, ErrorKind, Job, Priority, Result, Tensor, get_client, reopen};

use crate::harness::*;

const MIB: usize = 1 << 20;

#[test]
fn low_work_that_fills_the_budget_leaves_the_reserve_to_high_work() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        client.set_memory_budget(8 * MIB);
        client.set_memory_reserve(3 * MIB);
        let allocate = |priority| -> Result<Tensor> {
            Job::new().priority(priority).run_blocking(|| {
                let block = Tensor::ones([MIB], DType::U8, device);
                block.wait().map(|()| block)
            })
        };
        let fill = |priority| Vec::from_iter(std::iter::from_fn(|| allocate(priority).ok()));
        let low = fill(Priority::Low);
        assert_eq!(allocate(Priority::Normal).unwrap_err().shortage().unwrap().budget_bytes, 5 * MIB);
        assert_eq!([low.len(), fill(Priority::High).len()], [5, 3]);

        let fault = Fault::lose_device().inject(device);
        drop(low);
        assert_eq!(allocate(Priority::High).unwrap_err().kind(), ErrorKind::DeviceLost);
        drop(fault);
        assert_eq!(reopen(device).unwrap().status().reserve_bytes, 3 * MIB);
    });
}

#[test]
fn a_variable_sets_the_reserve() {
    alone(&[("CONSORT_MEMORY_RESERVE", "cpu:1=2MiB")], || {
        let reserves = [0, 1].map(|index| get_client(consort::Device::Cpu(index)).unwrap().status().reserve_bytes);
        assert_eq!(reserves, [0, 2 * MIB]);
    });
}

#[test]
fn an_addition_does_not_wait_for_a_long_job_of_its_priority_that_fills_the_queue() {
    watched(|| {
        let [device] = fresh();
        get_client(device).unwrap().set_take_turns(true);
        let slow = Fault::delay(Duration::from_millis(20)).on("neg").inject(device);
        thread::scope(|scope| {
            let long = scope
                .spawn(|| Job::new().run_blocking(|| (0..5000).fold(vector(&[3.0], device), |x, _| -x).item::<f32>()));
            wait_until(|| get_client(device).unwrap().status().queued >= 1000);
            for _ in 0..3 {
                assert_eq!(Job::new().run_blocking(|| (vector(&[1.0], device) + 1).item::<f32>()).unwrap(), 2.0);
            }
            assert!(slow.strikes() < 500, "{} of the long job's operations came first", slow.strikes());
            drop(slow);
            assert_eq!(long.join().unwrap().unwrap(), 3.0);
        });
    });
}

#[test]
fn nor_for_the_end_of_its_long_operation() {
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        client.set_take_turns(true);
        let x = Tensor::ones([8192, 4096], DType::F32, device);
        x.wait().unwrap();
        let has_ended = AtomicBool::new(false);
        thread::scope(|scope| {
            let (sender, job) = std::sync::mpsc::channel();
            let (x, has_ended) = (&x, &has_ended);
            scope.spawn(move || {
                let _ = Job::new().run_blocking(|| {
                    sender.send(Job::current().unwrap()).unwrap();
                    x.matmul(&x.transpose(0, 1)).wait()
                });
                has_ended.store(true, SeqCst);
            });
            wait_until(|| client.status().running.is_some_and(|running| running.operation == "matmul"));
            assert_eq!(Job::new().run_blocking(|| (vector(&[1.0], device) + 1).item::<f32>()).unwrap(), 2.0);
            assert!(!has_ended.load(SeqCst));
            job.recv().unwrap().cancel();
        });
    });
}

#[test]
fn jobs_that_take_turns_and_read_each_others_results_get_the_same_values() {
    watched(|| {
        let [device] = fresh();
        let run = |takes_turns| {
            get_client(device).unwrap().set_take_turns(takes_turns);
            let frozen = freeze(device);
            let mut values = vec![consort::Generator::new(1).randn([256, 256], device)];
            for number in 0..40 {
                let [a, b] = [values[number / 2].clone(), values[number].clone()];
                values.push(Job::new().run_blocking(|| Ok((a.matmul(&b) / 16).tanh() + &b * 0.5)).unwrap());
            }
            drop(frozen);
            floats(&values[40])
        };
        assert_eq!(run(true), run(false));
    });
}
