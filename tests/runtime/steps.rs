//! The batcher for requests that take many steps.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use consort::faults::Fault;
use consort::{
    ActiveRequest, Device, Error, ErrorKind, Job, Priority, Result, Scheduler, SchedulerOptions, StepBatcher,
    StepBatching, StepStream, Stepper,
};

use crate::harness::*;

/// Gives the numbers from `left` down to 1. One named `bad` fails alone, and one named `fatal` panics.
struct Countdown {
    name: &'static str,
    left: u32,
}

struct Counter {
    device: Device,
    /// Each step tells who is in it, and waits to be let go on.
    began: Sender<(Priority, Vec<&'static str>)>,
    permits: Arc<Mutex<Receiver<()>>>,
}

impl Stepper for Counter {
    type Request = Countdown;
    type Item = u32;

    fn step(&mut self, batch: &mut [ActiveRequest<Countdown, u32>]) -> Result<()> {
        let _ =
            self.began.send((Job::current().unwrap().priority(), batch.iter().map(|request| request.name).collect()));
        let _ = self.permits.lock().unwrap().recv();
        (-vector(&[1.0], self.device)).wait()?;
        for request in batch {
            assert_ne!(request.name, "fatal");
            if request.name == "bad" {
                request.fail(Error::new(ErrorKind::Invalid, "it is bad"));
            }
            let left = request.left;
            request.send(left);
            request.left -= 1;
            if left == 1 {
                request.finish();
            }
        }
        Ok(())
    }

    fn prepare_to_move(request: &mut Countdown) -> bool {
        request.name == "movable"
    }
}

struct Rig {
    pool: Scheduler<()>,
    batcher: StepBatcher<(), Countdown, u32>,
    steps: Receiver<(Priority, Vec<&'static str>)>,
    /// Without it, steps do not wait.
    permits: Option<Sender<()>>,
}

impl Rig {
    fn new(devices: &[Device], batching: StepBatching) -> Self {
        let pool = SchedulerOptions::new(devices).start(|_| Ok(())).unwrap();
        let (began, steps) = channel();
        let (permits, waiting) = channel();
        let waiting = Arc::new(Mutex::new(waiting));
        let batcher = pool.step_batcher(batching, move |replica| {
            Ok(Counter { device: replica.device(), began: began.clone(), permits: waiting.clone() })
        });
        Self { pool, batcher: batcher.unwrap(), steps, permits: Some(permits) }
    }

    fn join(&self, name: &'static str, left: u32, job: Job) -> StepStream<u32> {
        let mut stream = self.batcher.submit(&job, Countdown { name, left });
        drop(begun(stream.next()));
        stream
    }

    /// Lets the step that has begun end, and gives the next one's requests.
    fn next_step(&self) -> Vec<&'static str> {
        self.permits.as_ref().unwrap().send(()).unwrap();
        self.steps.recv().unwrap().1
    }
}

fn rest(mut stream: StepStream<u32>) -> (Vec<u32>, Option<Error>) {
    let (items, errors): (Vec<_>, Vec<_>) = std::iter::from_fn(|| stream.next_blocking()).partition(Result::is_ok);
    (items.into_iter().map(Result::unwrap).collect(), errors.into_iter().next().map(Result::unwrap_err))
}

#[test]
fn requests_join_and_leave_between_steps_and_each_ends_in_its_own_way() {
    watched(|| {
        let mut rig = Rig::new(&fresh::<1>(), StepBatching::new(4));
        let long = rig.join("long", 6, Job::new());
        assert_eq!(rig.steps.recv().unwrap().1, ["long"]);
        let [short, bad, dropped, fifth] = [("short", 2), ("bad", 9), ("dropped", 9), ("fifth", 1)]
            .map(|(name, left)| rig.join(name, left, Job::new()));
        assert_eq!(rig.next_step(), ["long", "short", "bad", "dropped"]);
        drop(dropped);
        assert_eq!(rig.next_step(), ["long", "short", "fifth"]);
        let late = rig.join("late", 9, Job::new().timeout(Duration::from_millis(200)));
        assert_eq!(rest(late).1.unwrap().kind(), ErrorKind::Timeout);
        assert_eq!(rig.next_step(), ["long"]);
        rig.permits = None;
        assert_mentions(rest(bad).1.unwrap(), &["it is bad"]);
        let counted =
            [long, short, fifth].map(|stream| Some(rest(stream)).filter(|(_, error)| error.is_none()).unwrap().0);
        assert_eq!(counted, [vec![6, 5, 4, 3, 2, 1], vec![2, 1], vec![1]]);
        assert_eq!(rig.pool.status()[0].jobs, 0);
    });
}

#[test]
fn a_step_has_the_most_urgent_requests_and_every_tenth_has_the_others_too() {
    watched(|| {
        let rig = Rig::new(&fresh::<1>(), StepBatching::new(2));
        let _low = rig.join("low", 50, Job::new().priority(Priority::Low));
        assert_eq!(rig.steps.recv().unwrap(), (Priority::Low, vec!["low"]));
        let _high = ["first", "second"].map(|name| rig.join(name, 50, Job::new().priority(Priority::High)));
        (2..10).for_each(|_| assert_eq!(rig.next_step(), ["first", "second"]));
        assert_eq!(rig.next_step(), ["first", "low"]);
        rig.permits.as_ref().unwrap().send(()).unwrap();
        assert_eq!(rig.steps.recv().unwrap(), (Priority::High, vec!["first", "second"]));
        let _normal = rig.join("normal", 50, Job::new());
        assert_eq!(
            Vec::from_iter((0..20).map(|_| rig.next_step()[1]).filter(|&name| name != "second")),
            ["normal", "low"]
        );
    });
}

#[test]
fn a_step_that_panics_is_not_repeated_and_the_batcher_goes_on() {
    watched(|| {
        let mut rig = Rig::new(&fresh::<1>(), StepBatching::new(8));
        let beside = rig.join("beside", 9, Job::new());
        rig.steps.recv().unwrap();
        let fatal = rig.join("fatal", 9, Job::new());
        rig.permits = None;
        let (items, error) = rest(beside);
        assert_eq!(items, [9, 8]);
        [error, rest(fatal).1].into_iter().for_each(|error| assert_mentions(error.unwrap(), &["a step panicked"]));
        assert_eq!(rig.steps.try_iter().count(), 1);
        assert_eq!(rest(rig.batcher.submit(&Job::new(), Countdown { name: "later", left: 2 })).0, [2, 1]);
    });
}

#[test]
fn a_request_whose_items_are_not_read_sits_steps_out_and_a_finished_one_cannot_time_out() {
    watched(|| {
        let mut rig = Rig::new(&fresh::<1>(), StepBatching::new(8).unread_items(3));
        let slow = rig.join("slow", 100, Job::new());
        let done = rig.join("done", 2, Job::new().timeout(Duration::from_secs(3)));
        rig.permits = None;
        assert_eq!(rest(rig.batcher.submit(&Job::new(), Countdown { name: "quick", left: 50 })).0.len(), 50);
        assert_eq!(rig.steps.try_iter().filter(|(_, names)| names.contains(&"slow")).count(), 3);
        assert!(rest(slow).0.into_iter().eq((1..=100).rev()));
        std::thread::sleep(Duration::from_secs(3));
        assert!(matches!(rest(done), (items, None) if items == [2, 1]));
    });
}

#[test]
fn when_a_device_is_lost_only_the_requests_that_can_move_go_on() {
    watched(|| {
        let [device] = fresh();
        let mut rig = Rig::new(&[device], StepBatching::new(2));
        let fixed = rig.join("fixed", 5, Job::new());
        rig.steps.recv().unwrap();
        let [movable, waiting] = ["movable", "waiting"].map(|name| rig.join(name, 3, Job::new()));
        assert_eq!(rig.next_step(), ["fixed", "movable"]);
        rig.next_step();
        let _fault = Fault::lose_device().on("neg").times(1).inject(device);
        rig.permits = None;
        assert!(
            matches!(rest(fixed), (items, Some(error)) if items == [5, 4] && error.kind() == ErrorKind::DeviceLost)
        );
        assert_eq!([rest(movable).0, rest(waiting).0], [[3, 2, 1]; 2]);
    });
}

#[test]
fn a_request_goes_near_its_device_until_that_is_much_the_busier() {
    watched(|| {
        let devices = fresh::<2>();
        let rig = Rig::new(&devices, StepBatching::new(8));
        let near = |_| {
            let mut stream = rig.batcher.submit_near(&Job::new(), Countdown { name: "near", left: 9 }, devices[1]);
            drop(begun(stream.next()));
            stream
        };
        let _streams: Vec<_> = (0..6).map(near).collect();
        assert_eq!(Vec::from_iter(rig.pool.status().iter().map(|device| device.jobs)), [1, 5]);
    });
}

#[test]
fn each_steps_span_follows_from_its_requests() {
    use tracing_subscriber::prelude::*;
    use tracing_subscriber::registry::LookupSpan;

    struct Links(Sender<[&'static str; 2]>);

    impl<S: tracing::Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Links {
        fn on_follows_from(
            &self,
            span: &tracing::Id,
            cause: &tracing::Id,
            context: tracing_subscriber::layer::Context<S>,
        ) {
            self.0.send([span, cause].map(|id| context.span(id).unwrap().name())).unwrap();
        }
    }

    alone(&[], || {
        let (sender, links) = channel();
        tracing_subscriber::registry().with(Links(sender)).init();
        let mut rig = Rig::new(&fresh::<1>(), StepBatching::new(8));
        let stream = tracing::info_span!("chat").in_scope(|| rig.join("one", 2, Job::new()));
        rig.permits = None;
        rest(stream);
        let each_step = [["step", "chat"], ["job", "job"], ["job", "chat"]];
        assert_eq!(Vec::from_iter(links.try_iter()), [each_step; 2].concat());
    });
}
