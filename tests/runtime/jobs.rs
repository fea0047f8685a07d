//! Cancellation, timeouts, and whose errors are whose.

use std::future::pending;
use std::sync::OnceLock;
use std::thread::scope;
use std::time::Duration;

use consort::faults::Fault;
use consort::nn::Linear;
use consort::train::{AdamW, Optimizer};
use consort::{DType, Device, ErrorKind, Job, Priority, Result, Tensor, get_client, sync_all};
use futures_lite::{StreamExt, stream};
use pollster::block_on;

use crate::harness::*;

const SOON: Duration = Duration::from_millis(50);

fn chain(x: Tensor) -> Tensor {
    (0..100).fold(x, |x, _| x.abs() + 1)
}

fn bad_index(device: Device) -> Tensor {
    vector(&[1.0], device).index_select(0, &Tensor::from_slice(&[9i64], [1], device))
}

fn live_bytes(device: Device) -> usize {
    get_client(device).unwrap().memory().unwrap().live_bytes
}

#[test]
fn dropping_a_job_drops_its_queued_work_and_its_memory_on_both_sides_of_a_transfer() {
    watched(|| {
        let devices @ [here, there] = fresh();
        let (ran, frozen) = (devices.map(|device| count("abs", device)), freeze(here));
        let request = begun(Job::new().run(async {
            let upload = Tensor::from_vec(vec![0.0f32; 1 << 20], [1 << 20], here);
            chain(chain(upload).to(there)).to_vec_async::<f32>().await
        }));
        drop(request);
        assert_eq!(live_bytes(there), 0);
        drop(frozen);
        assert_eq!((live_bytes(here), ran.each_ref().map(|ran| ran.strikes())), (0, [0, 0]));
        assert!(devices.iter().all(|&device| get_client(device).unwrap().status().cancelled == 201));
    });
}

#[test]
fn what_a_cancelled_job_has_shared_keeps_its_value_and_is_dropped_with_its_last_handle() {
    watched(|| {
        let ([here, there], cache, spare) = (fresh(), OnceLock::new(), OnceLock::new());
        let (ran, frozen) = (count("abs", here), freeze(here));
        drop(begun(Job::new().run(async {
            let shared = cache.get_or_init(|| chain(vector(&[-1.0], here)).to(there));
            spare.get_or_init(|| chain(vector(&[0.0], here)));
            chain(shared.to(here)).wait_async().await
        })));
        drop(spare);
        drop(frozen);
        assert_eq!(Job::new().run_blocking(|| cache.get().unwrap().to_vec::<f32>()).unwrap(), [101.0]);
        assert_eq!((live_bytes(here), ran.strikes()), (0, 100));
    });
}

#[test]
fn a_timeout_ends_a_wait_for_a_read_for_room_or_for_nothing_at_all() {
    watched(|| {
        let [device] = fresh();
        let (x, job, ran, frozen) =
            (vector(&[1.0], device), Job::new().name("slow one").timeout(SOON), count("abs", device), freeze(device));
        let outcomes: [Result<()>; 6] = [
            block_on(job.run(async { chain(x.clone()).wait_async().await })),
            block_on(job.run(pending())),
            job.run_blocking(|| chain(x.clone()).wait()),
            job.run_blocking(|| block_on(chain(x.clone()).wait_async())),
            job.run_blocking(|| (0..5000).fold(x.clone(), |x, _| x.abs()).wait()),
            job.run_blocking(|| get_client(device)?.sync()),
        ];
        for error in outcomes.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert_mentions(error, &["slow one", "50ms"]);
        }
        drop(frozen);
        assert_eq!((live_bytes(device), ran.strikes()), (4, 0));
        assert_eq!(Job::new().timeout(Duration::ZERO).run_blocking(|| Ok(())).unwrap_err().kind(), ErrorKind::Timeout);
        assert_eq!(Job::new().timeout(Duration::MAX).run_blocking(|| x.item::<f32>()).unwrap(), 1.0);
    });
}

#[test]
fn a_timeout_during_an_optimizer_step_leaves_the_step_whole() {
    watched(|| {
        let train = |job: Job, delay| {
            let [device] = fresh();
            get_client(device).unwrap().seed(1);
            let (mut model, mut optimizer) = (Linear::new(2, 2, device), Optimizer::new(AdamW::new(0.1)));
            let _slow = Fault::delay(delay).on("optimizer step").times(1).inject(device);
            for job in [job, Job::new()] {
                let grads =
                    model.forward(&Tensor::ones([1, 2], DType::F32, device)).tanh().sum_all().backward().unwrap();
                job.run_blocking(|| optimizer.step(&mut model, &grads)).unwrap();
            }
            floats(&model.weight)
        };
        assert_eq!(
            train(Job::new().timeout(Duration::from_secs(1)), Duration::from_secs(2)),
            train(Job::new(), Duration::ZERO)
        );
    });
}

#[test]
fn a_jobs_errors_and_barriers_are_its_own_even_on_one_thread() {
    watched(|| {
        let [device, stuck] = fresh();
        let (client, _frozen) = (get_client(device).unwrap(), freeze(stuck));
        let (go, gate) = tokio::sync::oneshot::channel::<()>();
        let faulty = begun(Job::new().run(async {
            drop(bad_index(device));
            let _never_comes = vector(&[1.0], stuck).to(device);
            gate.await.unwrap();
            Ok(())
        }));
        Job::new().run_blocking(|| client.sync().and(sync_all())).unwrap();
        wait_until(|| client.status().failures == 1);
        go.send(()).unwrap();
        assert_eq!(block_on(faulty).unwrap_err().kind(), ErrorKind::Index);

        let synced = Job::new().run_blocking(|| Ok((drop(bad_index(device)), client.sync().unwrap_err().kind()).1));
        assert_eq!(synced.unwrap(), ErrorKind::Index);
        let unread = Job::new().run_blocking(|| Ok(vector(&[1.0], device).reshape([2])));
        assert_eq!(unread.err().unwrap().operation(), Some("reshape"));
        assert!(Job::new().run_blocking(|| Ok(bad_index(device).wait().is_err())).unwrap());
    });
}

#[test]
fn a_handle_carries_a_job_to_another_thread_and_cancels_it_there() {
    watched(|| {
        let [device] = fresh();
        let (ran, frozen, client) = (count("abs", device), freeze(device), get_client(device).unwrap());
        assert!(Job::current().is_none());
        let outcome = Job::new().name("shared").run_blocking(|| {
            let job = Job::current().unwrap();
            scope(|threads| {
                let part = threads.spawn(|| job.run_blocking(|| chain(vector(&[1.0], device)).wait()));
                wait_until(|| client.status().queued == 202);
                job.cancel();
                part.join().unwrap()
            })
        });
        assert_mentions(outcome.unwrap_err(), &["shared", "cancelled"]);
        drop(frozen);
        assert_eq!((live_bytes(device), ran.strikes()), (0, 0));
    });
}

#[test]
fn a_stream_stays_in_its_job_after_the_job_has_returned_and_ends_with_it() {
    watched(|| {
        let [device] = fresh();
        let (job, items) = Job::new()
            .name("tokens")
            .run_blocking(|| {
                let job = Job::current().unwrap();
                let items = job.stream(stream::iter(0..).then(move |number: i32| async move {
                    assert_eq!(Job::current().unwrap().name(), Some("tokens"));
                    (vector(&[1.0], device) * number).item_async::<f32>().await
                }));
                Ok((job, items))
            })
            .unwrap();
        let mut items = stream::block_on(Box::pin(items));
        assert_eq!(items.by_ref().take(3).collect::<Result<Vec<_>>>().unwrap(), [0.0, 1.0, 2.0]);
        job.cancel();
        assert_eq!(items.map(|item| item.unwrap_err().kind()).collect::<Vec<_>>(), [ErrorKind::Cancelled]);
    });
}

#[test]
fn a_panic_cancels_its_job_and_leaves_the_thread_outside_it() {
    watched(|| {
        let [device] = fresh();
        let (ran, frozen) = (count("abs", device), freeze(device));
        let work = || Job::new().run_blocking::<()>(|| panic!("{:?}", chain(vector(&[1.0], device)).shape()));
        assert!(std::panic::catch_unwind(work).is_err() && Job::current().is_none());
        drop(frozen);
        assert_eq!((live_bytes(device), ran.strikes()), (0, 0));
    });
}

/// If each cancellation scanned the queue, this would take many times the watchdog's limit.
#[test]
fn urgent_work_follows_a_hundred_thousand_cancellations() {
    const JOBS: u64 = 100_000;
    watched(|| {
        let [device] = fresh();
        let client = get_client(device).unwrap();
        client.set_queue_bounds(1 << 20, 1 << 30).unwrap();
        let x = vector(&[1.0], device);
        let stall = freeze(device);
        let low = Job::new().priority(Priority::Low);
        let jobs: Vec<_> = (0..JOBS).map(|_| begun(low.run(async { (&x + 1).wait_async().await }))).collect();
        drop((jobs, stall));
        assert_eq!(Job::new().priority(Priority::High).run_blocking(|| (&x * 2).to_vec::<f32>()).unwrap(), [2.0]);
        client.sync().unwrap();
        assert_eq!(client.status().cancelled, JOBS);
    });
}
