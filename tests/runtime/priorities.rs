//! Who overtakes whom, and that it never changes a value.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;
use std::time::Duration;

use consort::Priority::{High, Low, Normal};
use consort::faults::Fault;
use consort::{Device, Job, Priority, Tensor, get_client};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::harness::*;

pub(crate) fn at<T>(priority: Priority, work: impl FnOnce() -> T) -> T {
    Job::new().priority(priority).run_blocking(|| Ok(work())).unwrap()
}

/// Makes each `abs` take 20 ms, so that a thousand of them outlast any urgent job.
fn slow(device: Device) -> consort::faults::Injected {
    Fault::delay(Duration::from_millis(20)).on("abs").inject(device)
}

fn bulk(x: &Tensor, operations: usize) -> Tensor {
    (0..operations).fold(x.clone(), |x, _| x.abs())
}

#[test]
fn an_urgent_job_waits_neither_for_room_nor_for_the_work_that_fills_the_mailbox() {
    watched(|| {
        for (device, lower) in fresh::<2>().into_iter().zip([Low, Normal]) {
            let (x, client, slow) = (vector(&[-2.0], device), get_client(device).unwrap(), slow(device));
            scope(|threads| {
                let filler = threads.spawn(|| at(lower, || floats(&bulk(&x, 5000))));
                wait_until(|| client.status().queued >= 1000);
                let urgent = at(High, || ((0..3000).fold(x.clone(), |x, _| x + 1), client.sync().unwrap()).0);
                assert_eq!(at(High, || floats(&urgent)), [2998.0]);
                assert!(slow.strikes() < 500 && !filler.is_finished(), "{} ran", slow.strikes());
                drop(slow);
                assert_eq!(filler.join().unwrap(), [2.0]);
            });
        }
    });
}

#[test]
fn urgency_reaches_a_jobs_inputs_across_transfers_and_nothing_else() {
    watched(|| {
        let devices @ [first, second, third] = fresh();
        let slow = devices.map(slow);
        let (inputs, _bulk) = at(Low, || {
            let bulk = devices.map(|device| bulk(&vector(&[1.0], device), 900));
            let picked = vector(&[5.0, 7.0], first).index_select(0, &Tensor::from_slice(&[1i64], [1], first));
            ((picked.to(second) * 2).to(third) + 1, bulk)
        });
        assert_eq!(at(High, || floats(&(&inputs * 10))), [150.0]);
        assert!(slow.iter().all(|slow| slow.strikes() < 450));
    });
}

#[test]
fn lower_priorities_are_slowed_but_never_starved() {
    watched(|| {
        let ([device], done) = (fresh(), AtomicBool::new(false));
        let (x, _slow) = (vector(&[-1.0], device), Fault::delay(Duration::from_millis(1)).on("abs").inject(device));
        scope(|threads| {
            threads.spawn(|| at(High, || std::iter::repeat_with(|| drop(x.abs())).any(|()| done.load(SeqCst))));
            wait_until(|| get_client(device).unwrap().status().queued > 500);
            let waiters = [Low, Normal].map(|priority| {
                let x = &x;
                threads.spawn(move || at(priority, || floats(&bulk(x, 20))))
            });
            assert!(waiters.into_iter().all(|waiter| waiter.join().unwrap() == [1.0]));
            assert!(get_client(device).unwrap().status().queued > 0);
            done.store(true, SeqCst);
        });
    });
}

#[test]
fn a_passed_over_lane_is_given_time_not_turns_and_spends_none_on_cancelled_work() {
    watched(|| {
        let [device] = fresh();
        let (x, frozen, slow) = (vector(&[1.0], device), freeze(device), slow(device));
        let _bulk = at(High, || bulk(&x, 1000));
        drop(begun(
            Job::new().priority(Low).run(async { (0..20_000).fold(x.clone(), |x, _| x.exp()).wait_async().await }),
        ));
        drop(frozen);
        assert_eq!(at(Low, || floats(&(0..900).fold(x.clone(), |x, _| x + 1))), [901.0]);
        assert!(slow.strikes() < 450, "{} ran", slow.strikes());
    });
}

#[test]
fn a_barrier_outside_any_job_waits_for_every_priority() {
    watched(|| {
        let [device] = fresh();
        let (frozen, ran) = (freeze(device), Fault::delay(Duration::from_millis(1)).on("abs").inject(device));
        let _kept = at(Low, || bulk(&vector(&[1.0], device), 30));
        let barrier = get_client(device).unwrap().sync_async();
        drop(frozen);
        pollster::block_on(barrier).unwrap();
        assert_eq!(ran.strikes(), 30);
    });
}

const REGISTERS: usize = 6;

/// An operation, the register that it writes, and the two that it reads.
type Instruction = (u8, [usize; 3]);

fn execute(registers: &mut [Tensor], devices: &[Device], &(operation, [out, a, b]): &Instruction) {
    let (a, b) = (registers[a].clone(), registers[b].to(registers[a].device()));
    registers[out] = match operation {
        0 => a + b,
        1 => (a * b).tanh(),
        2 => a.matmul(&b.transpose(0, 1)).tanh(),
        3 => a.index_select(0, &b.argmax(1)),
        4 => a.slice_assign(1, &b.sum(0)),
        other => a.to(devices[usize::from(other) % devices.len()]),
    };
}

#[test]
fn priorities_and_cancellation_never_change_a_surviving_value() {
    let instruction = (0..8u8, [0..REGISTERS, 0..REGISTERS, 0..REGISTERS]);
    // A job's priority, whether it is cancelled, its instructions, and which of its registers the next jobs get.
    let job = (0..3usize, any::<bool>(), vec(instruction, 1..25), any::<[bool; REGISTERS]>());
    let config = Config { cases: 200, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() };
    watched(move || {
        let (devices, calm) = (fresh::<3>(), fresh::<1>());
        let start = |devices: &[Device]| -> Vec<Tensor> {
            (0..REGISTERS)
                .map(|seed| consort::Generator::new(seed as u64).randn([4, 4], devices[seed % devices.len()]))
                .collect()
        };
        let outcome = TestRunner::new(config).run(&(vec(job, 1..10), any::<[bool; 3]>()), |(jobs, frozen)| {
            let (mut got, mut want, mut doomed) = (start(&devices), start(&calm), Vec::new());
            let frozen: Vec<_> =
                devices.iter().zip(frozen).filter(|(_, frozen)| *frozen).map(|(&device, _)| freeze(device)).collect();
            for (priority, cancelled, program, shared) in jobs {
                let (mut own, mut reference, (keep, kept)) = (got.clone(), want.clone(), std::sync::mpsc::channel());
                program.iter().for_each(|instruction| execute(&mut reference, &calm, instruction));
                let work = Job::new().priority(Priority::ALL[priority]).run(async move {
                    program.iter().for_each(|instruction| execute(&mut own, &devices, instruction));
                    keep.send(own.clone()).unwrap();
                    let _unread = own.iter().map(Tensor::wait_async).collect::<Vec<_>>();
                    if cancelled { pending().await } else { Ok(()) }
                });
                if cancelled {
                    doomed.push(begun(work))
                } else {
                    pollster::block_on(work).unwrap()
                }
                for (register, value) in
                    kept.recv().unwrap().into_iter().enumerate().filter(|(register, _)| shared[*register])
                {
                    (got[register], want[register]) = (value, reference[register].clone());
                }
                doomed.truncate(priority);
            }
            drop((doomed, frozen));
            for (register, (got, want)) in got.into_iter().zip(&want).enumerate() {
                prop_assert_eq!(at(Priority::ALL[register % 3], || floats(&got)), floats(want));
            }
            // A transfer that is dropped on one device frees its source a moment later.
            wait_until(|| devices.iter().all(|&device| get_client(device).unwrap().memory().unwrap().live_bytes == 0));
            Ok(())
        });
        outcome.unwrap();
        assert!(devices.iter().all(|&device| get_client(device).unwrap().status().cancelled > 100));
    });
}

#[test]
fn every_engine_lets_an_urgent_job_overtake_and_drops_a_cancelled_one() {
    alone(&[], || {
        for device in engines() {
            let (x, client) = (Tensor::rand([256, 256], device), get_client(device).unwrap());
            let want = floats(&x.sum_all());
            let bulk = begun(Job::new().priority(Low).run(async {
                let products: Vec<Tensor> = (0..20_000).map(|_| x.matmul(&x).sum_all()).collect();
                products[products.len() - 1].wait_async().await
            }));
            assert_eq!(at(High, || floats(&x.sum_all())), want);
            drop(bulk);
            assert_eq!(client.memory().unwrap().live_bytes, 256 * 256 * 4);
            assert!(client.status().cancelled > 10_000, "{:?}", client.status());
        }
    });
}
