//! Training across ranks. Each test runs itself again under `mpirun`.

use consort::faults::Fault;
use consort::nn::{BatchNorm2d, Module};
use consort::train::{Cluster, DataParallel, Sgd};
use consort::{Device, Tensor};

use crate::equivalence::Language;
use crate::harness::*;
use crate::open_trainer::{embed, whole_loss};
use crate::training::*;

fn on_three_ranks(test: impl FnOnce(Cluster)) {
    if role().is_some() {
        return test(Cluster::current().unwrap());
    }
    let (status, output) = rerun_under(&["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"], "rank", &[]);
    assert!(status.success() && output.matches("1 passed").count() == 3, "{output}");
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
