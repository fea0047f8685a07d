//! Training across ranks. Each test runs itself again under `mpirun`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use consort::faults::Fault;
use consort::nn::{BatchNorm2d, Module};
use consort::train::{Checkpoints, Cluster, DataLoader, DataParallel, Partition, Sgd, Shard};
use consort::{Device, Tensor};

use crate::equivalence::Language;
use crate::harness::*;
use crate::open_trainer::{embed, whole_loss};
use crate::partitioned::{BOTH, Stack, adam, optimizers, stack, train_to};
use crate::training::*;

fn on_three_ranks(test: impl FnOnce(Cluster)) {
    if role().is_some() {
        return test(Cluster::current().unwrap());
    }
    let (status, output) = under_mpirun();
    assert!(status.success() && output.matches("1 passed").count() == 3, "{output}");
}

/// Each rank's [`role`] is a folder that all share.
fn under_mpirun() -> (std::process::ExitStatus, String) {
    let folder = tempfile::tempdir().unwrap();
    rerun_under(&["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"], folder.path().to_str().unwrap(), &[])
}

#[test]
fn ranks_of_unequal_size_follow_one_device_through_the_loss_of_a_device() {
    on_three_ranks(|cluster| {
        assert_eq!((cluster.size(), cluster.local_rank()), (3, cluster.rank()));
        let devices = &fresh::<3>()[..=cluster.rank()];
        let (mut alone, mut together) =
            (Language::trainer(&fresh::<1>()), Language::trainer(devices).elastic(true).across(&cluster).unwrap());
        for (step, rows) in (1..=10).zip([13, 1, 2, 30].repeat(3)) {
            let strikes = [(5, 2, "tanh"), (8, 1, "optimizer step")]
                .into_iter()
                .find(|moment| (moment.0, moment.1) == (step, cluster.rank()));
            let _fault = strikes.map(|(.., call)| Fault::lose_device().on(call).inject(devices[0]));
            let [want, got] = [&mut alone, &mut together]
                .map(|trainer| trainer.step(&Language::batch(rows, step), Language::loss).unwrap());
            assert_close(&[got.loss / 10.0, got.weight as f32], &[want.loss / 10.0, want.weight as f32]);
        }
        assert_close(&agreed(&together), &agreed(&alone));
        assert_eq!(together.devices().len(), [1, 1, 2][cluster.rank()]);
        cluster.require_same("the weights", format!("{:?}", agreed(&together))).unwrap();
    });
}

#[test]
fn ranks_start_from_the_first_ones_weights_and_merge_their_statistics() {
    on_three_ranks(|cluster| {
        let mut norm = BatchNorm2d::new(1, Device::Cpu(0));
        norm.weight.set(&vector(&[2.0 + cluster.rank() as f32], Device::Cpu(0))).unwrap();
        let mut trainer = DataParallel::new(norm, Sgd::new(0.0), &[Device::Cpu(0)]).unwrap().across(&cluster).unwrap();
        let images = vector(&[0.0, 0.0, 10.0, 10.0], Device::Cpu(0)).reshape([2, 1, 1, 2]);
        trainer.step(&images, |norm, shard| norm.forward(&shard.batch).mean_all()).unwrap();
        assert!(trainer.model().state_dict().keys().eq([
            "bias",
            "num_batches_tracked",
            "running_mean",
            "running_var",
            "weight"
        ]));
        assert_close(&agreed(&trainer), &[0.0, 1.0, 0.5, 0.9, 2.0]);
    });
}

#[test]
fn a_failure_or_a_disagreement_on_one_rank_is_an_error_on_all() {
    on_three_ranks(|cluster| {
        let (odd, batch) = (cluster.rank() == 2, rows(6, Device::Cpu(0)));
        let mut model = classifier(Device::Cpu(0));
        model.truncate(2 - usize::from(odd));
        let refusal = DataParallel::new(model, Sgd::new(0.1), &[Device::Cpu(0)]).unwrap().across(&cluster).unwrap_err();
        assert_mentions(refusal, &["disagree", "rank 0 has 1.weight as f32 [3, 8]", "rank 2"]);

        let (mut trainer, mut calm) = (trainer(&fresh::<2>()).across(&cluster).unwrap(), trainer(&fresh::<1>()));
        let bad_label =
            (batch.0.clone(), batch.1.clone().slice_assign(5, &Tensor::full([], 3, batch.1.dtype(), Device::Cpu(0))));
        assert_mentions(step(&mut trainer, &bad_label).unwrap_err(), &["label 3"]);
        assert_mentions(
            step(&mut trainer, &rows(6 + usize::from(odd), Device::Cpu(0))).unwrap_err(),
            &["[6] rows", "[7] rows"],
        );
        assert_close(&[step(&mut trainer, &batch).unwrap()], &[step(&mut calm, &batch).unwrap()]);
        assert_close(&agreed(&trainer), &agreed(&calm));
        if !odd {
            assert_mentions(step(&mut trainer, &batch).unwrap_err(), &["rank 2 has stopped"]);
        }
    });
}

#[test]
fn joined_steps_hooks_and_edits_follow_one_device() {
    on_three_ranks(|cluster| {
        let new = |devices: &[Device]| DataParallel::new(classifier(devices[0]), Sgd::new(0.5), devices).unwrap();
        let mut alone = new(&fresh::<1>());
        let mut together = new(&fresh::<2>()[cluster.rank() % 2..]).across(&cluster).unwrap();
        for batch in [11, 1, 3].map(|count| rows(count, Device::Cpu(0))) {
            let [want, got] = [(&mut alone, 0), (&mut together, cluster.rank())].map(|(trainer, rank)| {
                trainer.edit_model(|model| model.map_parameters(|_, x| x * 0.9 + rank)).unwrap();
                let noisy = trainer.with_gradients(|grads| {
                    grads.values_mut().for_each(|grad| *grad += Tensor::randn(grad.shape(), grad.device()) * 0.01);
                    Ok(())
                });
                noisy.step_joined(&batch, embed, whole_loss).unwrap().loss
            });
            assert_close(&[got], &[want]);
        }
        assert_close(&agreed(&together), &agreed(&alone));
        cluster.require_same("the weights", format!("{:?}", agreed(&together))).unwrap();
    });
}

#[test]
fn partitioned_ranks_of_unequal_size_follow_one_device_and_resume_otherwise() {
    on_three_ranks(|cluster| {
        for (number, optimizer) in optimizers().into_iter().enumerate() {
            let folder = format!("{}/{number}", role().unwrap());
            let mut alone = Stack::trainer(optimizer.clone(), &fresh::<1>(), Partition::None, &Cluster::default());
            let forms =
                [(1, Partition::All), (1 + cluster.rank(), Partition::State), (3 - cluster.rank(), Partition::All)];
            for (round, (count, partition)) in (1..).zip(forms) {
                let mut trainer = Stack::trainer(optimizer.clone(), &fresh::<3>()[..count], partition, &cluster);
                let mut checkpoints = Checkpoints::new(&folder);
                checkpoints.resume::<_, ()>(&mut trainer).unwrap();
                assert_close(&train_to(&mut trainer, 3 * round), &train_to(&mut alone, 3 * round));
                checkpoints.save(&trainer, &()).unwrap();
                assert_close(&state(trainer.model()), &agreed(&alone));
                let last_only = trainer.with_whole_model(|trainer| (cluster.rank() == 2).then(|| agreed(trainer)));
                last_only.iter().for_each(|weights| assert_close(weights, &agreed(&alone)));
            }
        }
    });
}

#[test]
fn a_partitioned_step_that_fails_on_one_rank_changes_nothing_on_any() {
    on_three_ranks(|cluster| {
        for partition in BOTH {
            let devices = fresh::<1>();
            let mut trainer = Stack::trainer(adam(), &devices, partition, &cluster);
            let mut calm = stack(&fresh::<1>(), Partition::None);
            let operations =
                ["optimizer step", "all_gather", "tanh", "reduce_scatter", "the closure", "a gradient rule"];
            for (step, operation) in (1..).zip(operations) {
                let is_struck = cluster.rank() == step as usize % 3;
                let fault = is_struck.then(|| Fault::fail("planted").on(operation).times(1).inject(devices[0]));
                let loss = |model: &Stack, shard: &Shard<Rows>| match operation {
                    "the closure" if is_struck => Err(consort::Error::new(consort::ErrorKind::Invalid, "planted")),
                    "a gradient rule" if is_struck => {
                        let loss = model.loss(shard);
                        Ok(loss.with_gradient(&[&loss], |_| Vec::new()))
                    }
                    _ => Ok(model.loss(shard)),
                };
                let cause = if operation == "a gradient rule" { "gave 0 gradients" } else { "planted" };
                assert_mentions(trainer.step(&Stack::batch(9, 0), loss).unwrap_err(), &[cause]);
                drop(fault);
                assert_close(&train_to(&mut trainer, step), &train_to(&mut calm, step));
            }
            if cluster.rank() == 0 {
                assert_mentions(trainer.model().table.weight.wait().unwrap_err(), &["with_whole_model"]);
            }
            assert!(!cluster.any(false).unwrap());
            assert_close(&state(trainer.model()), &agreed(&calm));
        }
    });
}

#[test]
fn elastic_partitioned_ranks_go_on_from_their_checkpoint() {
    on_three_ranks(|cluster| {
        let mut alone = stack(&fresh::<1>(), Partition::None);
        let devices = fresh::<2>();
        let mut trainer = Stack::trainer(adam(), &devices, Partition::All, &cluster).elastic(true);
        let mut checkpoints = Checkpoints::new(role().unwrap());
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        train_to(&mut trainer, 2);
        checkpoints.save(&trainer, &()).unwrap();
        let _fault = (cluster.rank() == 1).then(|| Fault::lose_device().on("tanh").inject(devices[0]));
        assert!(trainer.step(&Stack::batch(12, 0), Stack::loss).is_err() && trainer.needs_resume());
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        train_to(&mut trainer, 5);
        train_to(&mut alone, 5);
        assert_close(&state(trainer.model()), &agreed(&alone));
        assert_eq!(trainer.devices().len(), [2, 1, 2][cluster.rank()]);
    });
}

#[test]
fn each_rank_loads_its_own_rows_and_a_step_has_one_exchange() {
    use tracing_subscriber::layer::SubscriberExt;

    struct Exchanges(Arc<AtomicUsize>);

    impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Exchanges {
        fn on_new_span(
            &self,
            span: &tracing::span::Attributes,
            _: &tracing::Id,
            _: tracing_subscriber::layer::Context<S>,
        ) {
            self.0.fetch_add(usize::from(span.metadata().name() == "exchange"), Ordering::Relaxed);
        }
    }

    on_three_ranks(|cluster| {
        let [exchanges, fetched] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
        let _subscriber =
            tracing::subscriber::set_default(tracing_subscriber::registry().with(Exchanges(exchanges.clone())));
        let loader = |fetched: Arc<AtomicUsize>| {
            let (tokens, labels) = Stack::batch(20, 1);
            let collate = move |rows: Vec<usize>, _: &_| {
                fetched.fetch_add(rows.len(), Ordering::Relaxed);
                let rows = Tensor::from_vec(rows.iter().map(|&row| row as i64).collect(), [rows.len()], Device::Cpu(0));
                Ok((tokens.index_select(0, &rows), labels.index_select(0, &rows)))
            };
            DataLoader::new(0..20, 9, collate).unwrap().shuffle(3).epochs(1)
        };
        for partition in [Partition::None, Partition::All] {
            let mut alone = stack(&fresh::<1>(), Partition::None);
            let mut trainer = Stack::trainer(adam(), &fresh::<1>(), partition, &cluster);
            exchanges.store(0, Ordering::Relaxed);
            for (whole, own) in loader(Arc::default()).zip(loader(fetched.clone()).portions(trainer.rank_share())) {
                if cluster.rank() == 1 && trainer.steps() == 2 {
                    trainer.request_stop();
                }
                let got = trainer
                    .step(&own.unwrap(), |model, shard| model.logits(&shard.batch.0).cross_entropy(&shard.batch.1));
                assert_close(&[got.unwrap().loss], &[alone.step(&whole.unwrap(), Stack::loss).unwrap().loss]);
                assert_eq!(trainer.should_stop(), trainer.steps() == 3);
            }
            // The last batch has two rows, and the rank without one borrows the first.
            assert_eq!([&exchanges, &fetched].map(|count| count.swap(0, Ordering::Relaxed)), [3, 7]);
        }
    });
}

#[test]
fn a_rank_that_hangs_ends_the_others_and_is_named() {
    if role().is_none() {
        let (status, output) = under_mpirun();
        return assert!(!status.success() && output.matches("ended in time: rank 1 hangs").count() == 2, "{output}");
    }
    let cluster = Cluster::current().unwrap();
    let trainer = Stack::trainer(adam(), &fresh::<1>(), Partition::All, &cluster);
    let mut trainer = trainer.stall_limit(Duration::from_secs(2)).unwrap();
    train_to(&mut trainer, 2);
    if cluster.rank() == 1 {
        std::thread::sleep(Duration::from_secs(100));
    }
    let start = Instant::now();
    let error = trainer.step(&Stack::batch(9, 0), Stack::loss).unwrap_err().to_string();
    drop((trainer, cluster));
    assert!(start.elapsed() < Duration::from_secs(50));
    println!("ended in time: {}", &error[error.find("rank").unwrap()..]);
    // The launcher kills the other ranks once one has ended.
    std::thread::sleep(Duration::from_secs(1));
    std::process::exit(1);
}

#[test]
fn an_update_that_fails_on_one_rank_is_an_error_of_the_same_call_on_all() {
    on_three_ranks(|cluster| {
        // With partitioning, the first update of a step is the rehearsal.
        for (partition, rehearsals) in [(Partition::None, 0), (Partition::All, 1)] {
            let devices = fresh::<1>();
            let mut trainer = Stack::trainer(adam(), &devices, partition, &cluster);
            let fault = Fault::fail("planted").on("optimizer step").after(rehearsals).times(1);
            let _fault = (cluster.rank() == 1).then(|| fault.inject(devices[0]));
            assert_mentions(trainer.step(&Stack::batch(9, 0), Stack::loss).unwrap_err(), &["planted"]);
            assert_eq!(trainer.needs_resume(), partition == Partition::All);
            assert!(trainer.step(&Stack::batch(9, 0), Stack::loss).is_err() && !cluster.any(false).unwrap());
        }
    });
}

#[test]
fn a_part_that_only_one_rank_finds_damaged_changes_no_rank() {
    on_three_ranks(|cluster| {
        let folder = std::path::PathBuf::from(role().unwrap());
        let mut trainer = Stack::trainer(adam(), &fresh::<1>(), Partition::All, &cluster);
        let mut checkpoints = Checkpoints::new(&folder);
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        checkpoints.save(&trainer, &()).unwrap();
        if cluster.rank() == 2 {
            let parts = folder.join("checkpoint.parts").read_dir().unwrap().next().unwrap().unwrap().path();
            let mut bytes = std::fs::read(parts.join("rank-2.safetensors")).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            std::fs::write(parts.join("rank-2.safetensors"), bytes).unwrap();
        }
        train_to(&mut trainer, 1);
        assert_mentions(checkpoints.resume::<_, ()>(&mut trainer).unwrap_err(), &["rank-2.safetensors: it is damaged"]);
        assert_eq!(trainer.steps(), 1);
        train_to(&mut trainer, 2);
    });
}

#[test]
fn a_rank_whose_devices_work_may_keep_the_others_waiting() {
    on_three_ranks(|cluster| {
        let trainer = Stack::trainer(adam(), &fresh::<1>(), Partition::None, &cluster);
        let mut trainer = trainer.stall_limit(Duration::from_secs(3)).unwrap();
        let start = Instant::now();
        while cluster.rank() == 0 && start.elapsed() < Duration::from_secs(5) {
            trainer.model().logits(&Stack::batch(2, 0).0.to(trainer.devices()[0])).wait().unwrap();
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(train_to(&mut trainer, 1).len(), 3);
    });
}
