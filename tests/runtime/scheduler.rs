//! The pool of devices, and the batching of requests.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use consort::faults::Fault;
use consort::{
    Batcher, Batching, Device, Error, ErrorKind, Job, Priority, Result, Scheduler, SchedulerOptions, Tensor, WhenFull,
    get_client,
};
use pollster::block_on;

use crate::harness::*;

const LONG: Duration = Duration::from_secs(600);

/// Each replica is the table 0, 10, …, 90.
fn tables(options: SchedulerOptions) -> Scheduler<Tensor> {
    options.start(|device| Ok(Tensor::arange(0, 100, 10, device))).unwrap()
}

fn total(pool: &Scheduler<Tensor>, job: &Job) -> impl Future<Output = Result<Device>> + use<> {
    pool.run(job, async |table| {
        assert_eq!(table.sum_all().item_async::<i64>().await?, 450);
        Ok(table.device())
    })
}

fn occupy(pool: &Scheduler<Tensor>, priority: Priority) -> impl Future<Output = Result<()>> + use<> {
    begun(pool.run(&Job::new().priority(priority), |_| pending()))
}

type Batches = Arc<Mutex<Vec<Vec<i64>>>>;

/// Looks ids up, and notes each batch that it tries. 13 panics.
fn lookups(pool: &Scheduler<Tensor>, batching: Batching) -> (Batcher<Tensor, i64, i64>, Batches) {
    let seen = Batches::default();
    let noted = seen.clone();
    let batcher = pool.batcher(batching, move |table, ids: &[i64]| {
        noted.lock().unwrap().push(ids.to_vec());
        assert!(!ids.contains(&13), "unlucky");
        table.index_select(0, &Tensor::from_slice(ids, [ids.len()], table.device())).abs().to_vec()
    });
    (batcher.unwrap(), seen)
}

#[test]
fn a_job_goes_to_the_least_loaded_device() {
    watched(|| {
        let devices = fresh::<3>();
        let pool = tables(SchedulerOptions::new(&devices));
        let mut held: Vec<_> = (0..6).map(|_| occupy(&pool, Priority::Normal)).collect();
        assert!(pool.status().iter().all(|device| device.jobs == 2));
        drop(held.remove(1));
        assert!((0..5).all(|_| block_on(total(&pool, &Job::new())).unwrap() == devices[1]));
        drop(held);
        let _busy = [devices[0], devices[1]].map(freeze);
        assert!((0..5).all(|_| pool.run_blocking(&Job::new(), |table| Ok(table.device())).unwrap() == devices[2]));
    });
}

#[test]
fn a_full_pool_refuses_or_waits_but_not_for_less_urgent_jobs() {
    watched(|| {
        for (when_full, kind) in [(WhenFull::Refuse, ErrorKind::Overloaded), (WhenFull::Wait, ErrorKind::Timeout)] {
            let pool = tables(SchedulerOptions::new(&fresh::<1>()).capacity(2).when_full(when_full));
            let held = [(); 2].map(|()| occupy(&pool, Priority::Normal));
            assert_eq!(
                block_on(total(&pool, &Job::new().timeout(Duration::from_millis(500)))).unwrap_err().kind(),
                kind
            );
            block_on(total(&pool, &Job::new().priority(Priority::High))).unwrap();
            let waiting = (when_full == WhenFull::Wait).then(|| begun(total(&pool, &Job::new())));
            drop(held);
            waiting.map(block_on).transpose().and_then(|_| block_on(total(&pool, &Job::new()))).unwrap();
        }
    });
}

#[test]
fn a_crowd_that_waits_is_let_in_by_degrees_and_a_request_that_is_over_leaves_its_seat() {
    watched(|| {
        let [device] = fresh();
        let (pool, frozen) = (tables(SchedulerOptions::new(&[device])), freeze(device));
        get_client(device).unwrap().set_queue_bounds(8, 1 << 20).unwrap();
        let work =
            async |table: consort::Replica<Tensor>| (0..40).fold((*table).clone(), |x, _| x + 1).wait_async().await;
        let crowd: Vec<_> = (0..200).map(|_| begun(pool.run(&Job::new(), work))).collect();
        drop(frozen);
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let outcomes =
            runtime.block_on(async { crowd.into_iter().collect::<tokio::task::JoinSet<_>>().join_all().await });
        outcomes.into_iter().collect::<Result<()>>().unwrap();

        let pool = tables(SchedulerOptions::new(&[device]).capacity(1).when_full(WhenFull::Refuse));
        let ((quick, _), (patient, _)) =
            (lookups(&pool, Batching::new(1, LONG)), lookups(&pool, Batching::new(2, LONG)));
        for _ in 0..200 {
            drop(begun(patient.submit(&Job::new(), 1)));
            assert_eq!(quick.submit_blocking(&Job::new(), 2).unwrap(), 20);
        }
    });
}

#[test]
fn the_pool_routes_around_a_lost_device_and_rebuilds_its_replica() {
    watched(|| {
        let (devices, builds) = (fresh::<2>(), AtomicUsize::new(0));
        let build = move |device| match builds.fetch_add(1, SeqCst) {
            2 => panic!("the first rebuild fails"),
            _ => Ok(Tensor::arange(0, 100, 10, device)),
        };
        let pool = SchedulerOptions::new(&devices).start(build).unwrap();
        let (closed, _loss) =
            (Fault::stall().on_start().inject(devices[0]), Fault::lose_device().times(1).inject(devices[0]));
        assert_eq!(block_on(total(&pool, &Job::new())).unwrap_err().kind(), ErrorKind::DeviceLost);
        assert!((0..5).all(|_| block_on(total(&pool, &Job::new())).unwrap() == devices[1]));
        assert_mentions(pool.status()[0].problem.as_ref().unwrap(), &["injected fault"]);
        drop(closed);
        wait_until(|| pool.status()[0].problem.is_none());
        assert_eq!((block_on(total(&pool, &Job::new())).unwrap(), pool.status()[0].rebuilds), (devices[0], 1));
    });
}

#[test]
fn a_device_that_stalls_is_replaced_and_jobs_wait_for_that() {
    watched(|| {
        let [device] = fresh();
        let pool = tables(SchedulerOptions::new(&[device]).stall_limit(Duration::from_secs(2)));
        let _frozen = freeze(device);
        assert_mentions(block_on(total(&pool, &Job::new())).unwrap_err(), &["stalled"]);
        assert_eq!(block_on(total(&pool, &Job::new())).unwrap(), device);
    });
}

#[test]
fn a_pool_that_cannot_start_says_why() {
    let [device] = fresh();
    let start = |options: SchedulerOptions| options.start(|_| Ok(())).unwrap_err();
    assert_mentions(start(SchedulerOptions::new(&[])), &["at least one device"]);
    assert_mentions(start(SchedulerOptions::new(&[device, device])), &["twice"]);
    assert_mentions(start(SchedulerOptions::new(&[device]).capacity(0)), &["capacity"]);
    assert_mentions(start(SchedulerOptions::new(&[device, Device::Cuda(99)])), &["cuda:99"]);
    let options = || SchedulerOptions::new(&[device]);
    assert_mentions(
        options().start::<()>(|_| Err(Error::new(ErrorKind::File, "no weights"))).unwrap_err(),
        &["no weights"],
    );
    assert_mentions(options().start(|device| Ok(vector(&[1.0], device).reshape([2]))).unwrap_err(), &["reshape"]);
}

#[test]
fn requests_are_gathered_by_size_and_by_delay_and_a_bad_one_fails_alone() {
    watched(|| {
        let pool = tables(SchedulerOptions::new(&fresh::<2>()));
        let (batcher, batches) = lookups(&pool, Batching::new(4, LONG));
        for ids in [[1, 2, 3, 4], [5, 99, 7, 13]] {
            let answers = ids.map(|id| Box::pin(batcher.submit(&Job::new(), id))).map(|mut request| {
                let early = block_on(futures_lite::future::poll_once(&mut request));
                async { if let Some(answer) = early { answer } else { request.await } }
            });
            for (id, answer) in ids.into_iter().zip(answers.map(block_on)) {
                match id {
                    99 => assert_eq!(answer.unwrap_err().kind(), ErrorKind::Index),
                    13 => assert_mentions(answer.unwrap_err(), &["unlucky"]),
                    _ => assert_eq!(answer.unwrap(), 10 * id),
                }
            }
        }
        assert_eq!(batches.lock().unwrap()[..2], [[1, 2, 3, 4], [5, 99, 7, 13]]);
        let (hasty, _) = lookups(&pool, Batching::new(1000, Duration::from_millis(5)));
        assert_eq!(hasty.submit_blocking(&Job::new(), 6).unwrap(), 60);
        let mute = pool.batcher(Batching::new(1, LONG), |_, _: &[u8]| Ok(Vec::<u8>::new())).unwrap();
        assert_mentions(mute.submit_blocking(&Job::new(), 0).unwrap_err(), &["given 0 answers"]);
    });
}

#[test]
fn a_batch_is_cancelled_when_its_last_caller_has_gone() {
    watched(|| {
        let [device] = fresh();
        let (pool, client) = (tables(SchedulerOptions::new(&[device])), get_client(device).unwrap());
        let ((batcher, _), ran) = (lookups(&pool, Batching::new(2, LONG)), count("abs", device));
        for survives in [false, true] {
            let frozen = freeze(device);
            let [first, second] = [1, 2].map(|id| begun(batcher.submit(&Job::new(), id)));
            wait_until(|| client.status().queued == 4);
            drop(first);
            let second = survives.then_some(second);
            wait_until(|| pool.status()[0].jobs == usize::from(survives));
            drop(frozen);
            assert_eq!(second.map(|second| block_on(second).unwrap()), survives.then_some(20));
            assert_eq!((client.memory().unwrap().live_bytes, ran.strikes()), (80, usize::from(survives)));
        }
    });
}

#[test]
fn a_batch_whose_device_is_lost_is_answered_by_another() {
    watched(|| {
        let devices = fresh::<2>();
        let (batcher, batches) = lookups(&tables(SchedulerOptions::new(&devices)), Batching::new(1, LONG));
        let _loss = Fault::lose_device().on("abs").times(1).inject(devices[0]);
        assert_eq!((batcher.submit_blocking(&Job::new(), 3).unwrap(), batches.lock().unwrap().len()), (30, 2));
    });
}

#[test]
fn a_shutdown_refuses_new_jobs_drains_the_old_and_cancels_the_late() {
    watched(|| {
        let [device] = fresh();
        let (pool, frozen) = (tables(SchedulerOptions::new(&[device])), freeze(device));
        let (old, shutdown) = (begun(total(&pool, &Job::new())), begun(pool.shutdown_async(LONG)));
        assert_mentions(block_on(total(&pool, &Job::new())).unwrap_err(), &["shutting down"]);
        drop(frozen);
        block_on(old).and(block_on(shutdown)).unwrap();
        wait_until(|| get_client(device).unwrap().memory().unwrap().live_bytes == 0);

        let pool = tables(SchedulerOptions::new(&[device]));
        let late = occupy(&pool, Priority::Low);
        assert_eq!(pool.shutdown(Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(block_on(late).unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn without_retries_a_request_runs_once_even_beside_a_bad_one() {
    watched(|| {
        let pool = tables(SchedulerOptions::new(&fresh::<1>()));
        let (batcher, seen) = lookups(&pool, Batching::new(4, LONG).without_retries());
        let answers = block_on(futures_util::future::join_all([1, 2, 99, 3].map(|id| batcher.submit(&Job::new(), id))));
        assert!(answers.into_iter().all(|answer| answer.unwrap_err().kind() == ErrorKind::Index));
        assert_eq!(*seen.lock().unwrap(), [[1, 2, 99, 3]]);
    });
}
