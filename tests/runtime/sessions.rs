//! Sessions: state that stays on one device of a pool.

use std::future::pending;
use std::sync::Arc;

use consort::faults::Fault;
use consort::{Device, ErrorKind, Job, Result, Scheduler, SchedulerOptions, Session, Tensor};
use pollster::block_on;

use crate::harness::*;

fn ones(devices: &[Device]) -> Scheduler<Tensor> {
    SchedulerOptions::new(devices).start(|device| Ok(vector(&[1.0], device))).unwrap()
}

fn counter(pool: &Scheduler<Tensor>) -> Session<Tensor, Tensor> {
    pool.session_blocking(&Job::new(), |one| Ok(one.zeros_like())).unwrap()
}

fn turn(session: &Session<Tensor, Tensor>) -> Result<f32> {
    session.run_blocking(&Job::new(), |one, count| {
        *count += &*one;
        count.item()
    })
}

#[test]
fn every_turn_stays_with_the_state_however_loaded_its_device_is() {
    watched(|| {
        let pool = ones(&fresh::<2>());
        let sessions = [(); 4].map(|()| counter(&pool));
        assert!(pool.status().iter().all(|device| device.sessions == 2));
        let job = Job::new();
        let _busy = begun(sessions[2].run(&job, async |_, _| pending::<Result<()>>().await));
        for count in 1..=5 {
            assert_eq!([turn(&sessions[0]).unwrap(), turn(&sessions[1]).unwrap()], [count as f32; 2]);
        }
        assert!(pool.session_blocking(&job, |one| one.reshape([7]).wait()).is_err());
        assert_eq!(pool.status().iter().map(|device| device.sessions).sum::<usize>(), 4);
    });
}

#[test]
fn turns_from_many_tasks_run_one_at_a_time() {
    watched(|| {
        let session = Arc::new(counter(&ones(&fresh::<2>())));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let spawn = |_| {
            let session = session.clone();
            runtime.spawn(async move {
                let turn = async |one: consort::Replica<Tensor>, count: &mut Tensor| {
                    let before = count.item_async::<f32>().await?;
                    *count = &*one + before;
                    Ok(())
                };
                session.run(&Job::new(), turn).await
            })
        };
        (0..50).map(spawn).collect::<Vec<_>>().into_iter().for_each(|task| block_on(task).unwrap().unwrap());
        assert_eq!(turn(&session).unwrap(), 51.0);
    });
}

#[test]
fn a_session_is_told_that_its_state_is_lost_even_after_the_device_is_back() {
    watched(|| {
        let pool = ones(&fresh::<2>());
        let [lost, spared] = [(); 2].map(|()| counter(&pool));
        let told = begun(lost.until_lost());
        let fault = Fault::lose_device().times(1).inject(lost.device());
        assert_eq!(turn(&lost).unwrap_err().kind(), ErrorKind::DeviceLost);
        drop(fault);
        assert_mentions(block_on(told), &["the session's state was lost", &lost.device().to_string()]);
        wait_until(|| pool.status().iter().any(|device| device.rebuilds == 1));
        assert_mentions(turn(&lost).unwrap_err(), &["open a new session"]);
        assert!(lost.check().is_err() && spared.check().is_ok());
        assert_eq!([turn(&spared).unwrap(), turn(&counter(&pool)).unwrap()], [1.0; 2]);
    });
}
