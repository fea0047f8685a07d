//! Steps that are queued while the one before still runs, and steps on an executor.

use consort::faults::Fault;
use consort::nn::{BatchNorm2d, Buffer, Linear, Module, Param};
use consort::train::{AdamW, Checkpoints, DataParallel, Loss, Optimizer, Schedule, Sgd, Shard, Step};
use consort::{DType, Device, ErrorKind, Tensor, get_client};

use crate::harness::*;
use crate::training::{Rows, agreed, assert_close, classifier, loss, rows, state, step, trainer};

type Trainer = DataParallel<Vec<Linear>>;

fn defer(trainer: &mut Trainer, batch: &Rows) -> consort::Result<Option<Step>> {
    trainer.step_deferred(batch, |model, shard| loss(model, shard))
}

/// Clipping, and a rate that changes at every update.
fn optimizer() -> Optimizer {
    Optimizer::new(AdamW::new(0.01)).clip_norm(0.1).schedule(Schedule::default().warmup(10))
}

/// The third has a NaN.
fn batches(device: Device) -> Vec<Rows> {
    let spoil = |(x, labels): Rows| if labels.numel() == 7 { (x * f32::NAN, labels) } else { (x, labels) };
    (5..10).map(|count| spoil(rows(count, device))).collect()
}

#[test]
fn deferred_and_async_steps_are_the_same_as_plain_ones_on_every_engine() {
    let dropping = |model: &Vec<Linear>, shard: &Shard<Rows>| {
        model[1].forward(&model[0].forward(&shard.batch.0).dropout(0.3)).cross_entropy(&shard.batch.1)
    };
    for (device, elastic) in engines().into_iter().flat_map(|device| [(device, false), (device, true)]) {
        let run = |take: &dyn Fn(&mut Trainer, &Rows) -> Option<Step>| {
            let [first] = fresh();
            let mut trainer =
                DataParallel::new(classifier(first), optimizer(), &[first, device]).unwrap().elastic(elastic);
            let mut steps: Vec<Step> = batches(first).iter().filter_map(|batch| take(&mut trainer, batch)).collect();
            steps.extend(trainer.finish_step().unwrap());
            let report =
                |step: Step| (step.number, step.loss.to_bits(), step.grad_norm, step.learning_rate, step.skipped);
            (steps.into_iter().map(report).collect::<Vec<_>>(), trainer.replicas().map(state).collect::<Vec<_>>())
        };
        let plain = run(&|trainer, batch| trainer.step(batch, dropping).ok());
        assert_eq!(plain.0.iter().map(|step| step.4.is_some()).collect::<Vec<_>>(), [false, false, true, false, false]);
        assert_eq!(run(&|trainer, batch| trainer.step_deferred(batch, dropping).unwrap()), plain, "{device}");
        assert_eq!(
            run(&|trainer, batch| pollster::block_on(trainer.step_async(batch, dropping)).ok()),
            plain,
            "{device}"
        );
    }
}

#[test]
fn the_next_passes_are_queued_before_a_deferred_step_is_waited_for() {
    watched(|| {
        let devices = fresh::<2>();
        let (mut trainer, batch) = (trainer(&devices), rows(9, Device::Cpu(0)));
        let mut stall = Some(Fault::stall().on("optimizer step").inject(devices[1]));
        assert_eq!(defer(&mut trainer, &batch).unwrap(), None);
        let folder = tempfile::tempdir().unwrap();
        assert_mentions(Checkpoints::new(folder.path()).resume::<_, ()>(&mut trainer).unwrap_err(), &["finish_step"]);
        let releasing = |model: &Vec<Linear>, shard: &Shard<Rows>| {
            stall.take().iter().for_each(|stall| wait_until(|| stall.strikes() == 1));
            loss(model, shard)
        };
        assert_eq!(trainer.step_deferred(&batch, releasing).unwrap().unwrap().number, 1);
        assert_eq!((trainer.steps(), trainer.finish_step().unwrap().unwrap().number), (1, 2));
        assert_eq!(trainer.finish_step().unwrap(), None);
    });
}

#[test]
fn a_deferred_step_that_fails_changes_nothing_and_neither_does_the_call_that_reports_it() {
    watched(|| {
        let devices = fresh::<2>();
        let (mut troubled, mut calm, batch) = (trainer(&devices), trainer(&fresh::<2>()), rows(9, devices[0]));
        // A failure that is found at once would be this call's error.
        let stalls = devices.map(|device| Fault::stall().on("tanh").inject(device));
        defer(&mut troubled, &(batch.0.clone(), &batch.1 + 3)).unwrap();
        drop(stalls);
        // The application's own failure is not the step's to report.
        let _unread = vector(&[1.0], devices[0]).index_select(0, &Tensor::from_slice(&[77i64], [1], devices[0]));
        assert_mentions(defer(&mut troubled, &batch).unwrap_err(), &["3 classes"]);
        assert_eq!((troubled.finish_step().unwrap(), troubled.steps(), agreed(&troubled)), (None, 0, agreed(&calm)));
        assert_mentions(get_client(devices[0]).unwrap().sync().unwrap_err(), &["index 77"]);
        get_client(devices[1]).unwrap().sync().unwrap();

        // A step that cannot be queued leaves the one before it to be collected.
        defer(&mut troubled, &batch).unwrap();
        assert!(troubled.step_deferred(&batch, |model, shard| loss(model, shard).reshape([2])).is_err());
        assert_eq!(troubled.finish_step().unwrap().unwrap().loss, step(&mut calm, &batch).unwrap());
    });
}

#[test]
fn passes_that_used_the_weights_of_a_replica_that_missed_its_update_are_taken_again() {
    watched(|| {
        let devices = fresh::<2>();
        let (mut troubled, mut calm, batch) = (trainer(&devices), trainer(&fresh::<2>()), rows(9, devices[0]));
        let _fault = Fault::fail("missed").on("optimizer step").times(1).inject(devices[1]);
        let mut steps: Vec<Step> = (0..3).filter_map(|_| defer(&mut troubled, &batch).unwrap()).collect();
        steps.extend(troubled.finish_step().unwrap());
        let want: Vec<f32> = (0..3).map(|_| step(&mut calm, &batch).unwrap()).collect();
        assert_eq!((steps.iter().map(|step| step.loss).collect::<Vec<_>>(), agreed(&troubled)), (want, agreed(&calm)));
    });
}

#[test]
fn a_skipped_step_leaves_running_statistics_alone_before_the_host_knows_of_it() {
    let devices = fresh::<2>();
    let mut trainer = DataParallel::new(BatchNorm2d::new(1, devices[0]), Sgd::new(0.1), &devices).unwrap();
    let before = agreed(&trainer);
    let images = vector(&[0.0, 1.0, f32::NAN, 3.0], devices[0]).reshape([2, 1, 1, 2]);
    trainer.step_deferred(&images, |model, shard| model.forward(&shard.batch).mean_all()).unwrap();
    assert_eq!(agreed(&trainer), before);
    assert!(trainer.finish_step().unwrap().unwrap().skipped.is_some());
}

#[test]
fn a_count_of_nothing_keeps_its_nan_out_and_a_negative_one_is_an_error() {
    let devices = fresh::<2>();
    let (mut counted, mut plain) = (trainer(&devices), trainer(&fresh::<1>()));
    let (x, labels) = rows(4, devices[0]);
    let mut step_with = |marks: [f32; 4]| {
        counted.step(&(x.clone(), labels.clone(), vector(&marks, devices[0])), |model, shard| {
            let (x, labels, marks) = &shard.batch;
            let logits = model[1].forward(&model[0].forward(x).tanh());
            Loss::counted(logits.cross_entropy(labels) * marks.sum_all() / marks.sum_all(), &marks.sum_all())
        })
    };
    assert_mentions(step_with([1.0, 1.0, 0.0, -3.0]).unwrap_err(), &["weight", "-3"]);
    let got = step_with([1.0, 1.0, 0.0, 0.0]).unwrap();
    assert_close(&[got.loss], &[step(&mut plain, &(x.narrow(0, 0, 2), labels.narrow(0, 0, 2))).unwrap()]);
    assert_close(&agreed(&counted), &agreed(&plain));
}

#[test]
fn an_async_step_blocks_nothing_and_is_deferred_if_it_is_dropped() {
    fn sendable<T: Send>(future: T) -> T {
        future
    }
    watched(|| {
        let devices = fresh::<2>();
        let (mut trainer, batch) = (trainer(&devices), rows(9, Device::Cpu(0)));
        let stall = Fault::stall().on("tanh").inject(devices[0]);
        drop(begun(sendable(trainer.step_async(&batch, |model, shard| loss(model, shard)))));
        drop(stall);
        assert_eq!(trainer.finish_step().unwrap().unwrap().number, 1);

        let (mut model, mut optimizer) = (classifier(devices[0]), optimizer());
        let before = state(&model);
        let stall = Fault::stall().on("optimizer step").inject(devices[0]);
        let grads = model[0].forward(&batch.0.to(devices[0])).sum_all().backward().unwrap();
        drop(begun(sendable(optimizer.step_async(&mut model, &grads))));
        drop(stall);
        optimizer.finish_step().unwrap();
        assert_ne!(state(&model), before);
    });
}

#[test]
fn an_optimizers_deferred_steps_report_one_call_late_even_over_two_devices() {
    let devices = fresh::<2>();
    let gradients = |model: &[Linear], (x, labels): &Rows| {
        let logits = model[1].forward(&model[0].forward(x).to(devices[1]));
        logits.cross_entropy(&labels.to(devices[1])).backward().unwrap()
    };
    let first = classifier(devices[0]);
    let model = vec![first[0].clone(), first[1].to_device(devices[1])];
    let (mut plain, mut plain_optimizer) = (model.clone(), optimizer());
    let (mut ahead, mut ahead_optimizer) = (model, optimizer());
    for (number, batch) in batches(devices[0]).iter().enumerate() {
        let grads = gradients(&plain, batch);
        assert_eq!(plain_optimizer.step(&mut plain, &grads).is_err(), number == 2);
        let grads = gradients(&ahead, batch);
        if number == 3 {
            assert_eq!(ahead_optimizer.step_deferred(&mut ahead, &grads).unwrap_err().kind(), ErrorKind::NonFinite);
        }
        ahead_optimizer.step_deferred(&mut ahead, &grads).unwrap();
    }
    assert_eq!(ahead_optimizer.learning_rate(), plain_optimizer.learning_rate());
    ahead_optimizer.finish_step().unwrap();
    assert_eq!(state(&ahead), state(&plain));
}

/// It scales by a statistic that each pass updates, and that starts out empty.
#[derive(Clone)]
struct Scaled {
    weight: Param,
    size: Buffer,
}

consort::module!(Scaled { weight, size });

impl Scaled {
    fn trainer(devices: &[Device]) -> DataParallel<Self> {
        let weight = Param::new(Tensor::ones([1; 8], DType::F32, devices[0]));
        let model = Self { weight, size: Buffer::new(Tensor::zeros([0], DType::F32, devices[0])) };
        DataParallel::new(model, AdamW::new(0.1), devices).unwrap()
    }

    fn loss(&self, shard: &Shard<Tensor>) -> Tensor {
        let size = self.size.get().sum_keepdim(0) + shard.batch.tanh().mean_all();
        self.size.set(&size);
        // As a closure that logs would.
        drop(size.wait());
        (&*self.weight * size).sum_all()
    }
}

#[test]
fn buffers_that_the_next_pass_reads_survive_a_failed_or_skipped_step() {
    watched(|| {
        let devices = fresh::<2>();
        let (mut troubled, mut calm) = (Scaled::trainer(&devices), Scaled::trainer(&fresh::<2>()));
        let [good, spoilt] = [1.0, f32::NAN].map(|value| vector(&[value, 2.0], devices[0]));
        troubled.step_deferred(&spoilt, Scaled::loss).unwrap();
        assert!(troubled.step_deferred(&good, Scaled::loss).unwrap().unwrap().skipped.is_some());
        troubled.finish_step().unwrap();

        let fault = Fault::fail("no norms").on("gradient norms").times(1).inject(devices[0]);
        troubled.step_deferred(&good, Scaled::loss).unwrap();
        assert_mentions(troubled.step_deferred(&good, Scaled::loss).unwrap_err(), &["no norms"]);
        drop(fault);
        assert_eq!(troubled.step_deferred(&good, Scaled::loss).unwrap(), None);
        let want = [(); 2].map(|()| calm.step(&good, Scaled::loss).unwrap().loss);
        assert_eq!((troubled.finish_step().unwrap().unwrap().loss, agreed(&troubled)), (want[1], agreed(&calm)));
    });
}

#[test]
fn a_head_whose_labels_are_all_ignored_is_left_alone() {
    let [device] = fresh();
    let heads = vec![Linear::new(5, 3, device), Linear::new(5, 3, device)];
    let mut trainer = DataParallel::new(heads.clone(), AdamW::new(0.1), &[device]).unwrap();
    let (x, labels) = rows(4, device);
    let batches = [(x.clone(), labels.zeros_like() - 100), (x, labels)];
    let loss = |heads: &Vec<Linear>, shard: &Shard<Rows>| {
        let (x, labels) = &shard.batch;
        Loss::counted(heads[shard.first_row / 4].forward(x).cross_entropy(labels), &labels.ne(-100).sum_all())
    };
    trainer.step_accumulating(&batches, loss).unwrap();
    assert_eq!([0, 1].map(|head| state(&trainer.model()[head]) == state(&heads[head])), [true, false]);
}
