//! What a `tracing` subscriber sees, and what it may do on an actor's thread. Each test installs its own.

use std::fmt::Write;
use std::sync::Mutex;
use std::thread;

use consort::{Device, ErrorKind, Tensor, get_client};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::harness::*;

static LOG: Mutex<String> = Mutex::new(String::new());

struct Hook<F>(F);

impl<S: Subscriber, F: Fn(&str) + Send + Sync + 'static> Layer<S> for Hook<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = format!("{}:", thread::current().name().unwrap_or(""));
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            write!(line, " {field}={value:?}").unwrap()
        });
        writeln!(LOG.lock().unwrap(), "{line}").unwrap();
        self.0(&line);
    }
}

fn subscribe(hook: impl Fn(&str) + Send + Sync + 'static) {
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Hook(hook))).unwrap();
}

#[test]
fn actors_tell_of_starts_operations_and_failures_that_nobody_collects() {
    alone(&[], || {
        subscribe(|_| ());
        let x = vector(&[1.0, 2.0], Device::Cpu(0));
        x.exp().wait().unwrap();
        assert!(x.reshape([5]).check().is_err());
        thread::spawn(move || drop(x.sum(4))).join().unwrap();
        let log = LOG.lock().unwrap().clone();
        assert_mentions(&log, &["actor<cpu:0>: message=actor started", "operation=\"exp\"", "shapes=[[2]]", file!()]);
        let lost: Vec<_> = log.lines().filter(|line| line.contains("no read or sync collected")).collect();
        assert!(lost.len() == 1 && lost[0].contains("sum: dimension 4"), "{log}");
    });
}

#[test]
fn waiting_on_an_actors_own_thread_is_an_error() {
    static KINDS: Mutex<Vec<ErrorKind>> = Mutex::new(Vec::new());
    alone(&[], || {
        let x = vector(&[1.0], Device::Cpu(0));
        let seen = x.clone();
        subscribe(move |line| {
            if line.contains("\"exp\"") {
                // More than the mailbox holds, to show that queueing does not wait there either.
                let y: Tensor = (0..3000).fold(seen.clone(), |y, _| y + 1);
                let errors = [
                    y.to_vec::<f32>().unwrap_err(),
                    pollster::block_on(y.to_vec_async::<f32>()).unwrap_err(),
                    get_client(Device::Cpu(0)).unwrap().sync().unwrap_err(),
                    consort::sync_all().unwrap_err(),
                    get_client(Device::Cpu(1)).unwrap_err(),
                ];
                KINDS.lock().unwrap().extend(errors.iter().map(consort::Error::kind));
            }
        });
        x.exp().wait().unwrap();
        assert_eq!(*KINDS.lock().unwrap(), [ErrorKind::Blocking; 5]);
    });
}

#[test]
fn a_subscriber_that_reads_at_every_event_does_not_feed_itself() {
    alone(&[], || {
        let (x, client) = (vector(&[1.0], Device::Cpu(0)), get_client(Device::Cpu(0)).unwrap());
        let seen = x.clone();
        client.sync().unwrap();
        subscribe(move |_| assert!(seen.item::<f32>().is_err() && get_client(seen.device()).unwrap().sync().is_err()));
        x.exp().wait().unwrap();
        (0..10).for_each(|_| client.sync().unwrap());
        assert_eq!(LOG.lock().unwrap().lines().count(), 12);
    });
}

#[test]
fn a_subscriber_or_waker_that_panics_on_an_actors_thread_costs_nothing() {
    struct Broken;

    impl std::task::Wake for Broken {
        fn wake(self: std::sync::Arc<Self>) {
            panic!("the waker broke");
        }
    }

    alone(&[], || {
        let (x, client) = (vector(&[1.0], Device::Cpu(0)), get_client(Device::Cpu(0)).unwrap());
        subscribe(|line| assert!(!line.starts_with("actor"), "the subscriber broke"));
        let stall = consort::faults::Fault::stall().inject(x.device());
        let (mut read, waker) = (Box::pin((&x * 3).to_vec_async::<f32>()), std::sync::Arc::new(Broken).into());
        assert!(read.as_mut().poll(&mut std::task::Context::from_waker(&waker)).is_pending());
        drop(stall);
        client.sync().unwrap();
        assert_eq!((pollster::block_on(read).unwrap(), floats(&(x + 1))), (vec![3.0], vec![2.0]));
    });
}
