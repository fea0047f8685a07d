//! Padded batches: a mean over the labels that count is weighted by those labels, however the batch is cut.

use consort::nn::Linear;
use consort::train::{DataParallel, Loss, Sgd, Shard};
use consort::{CrossEntropyOptions, DType, Device, Generator, Reduction, Tensor, recompute};

use crate::harness::*;
use crate::training::{Rows, agreed, assert_close, classifier, state};

type Model = Vec<Linear>;
type LossOf = fn(&Model, &Shard<Rows>) -> Tensor;

const PADDED: [i64; 12] = [0, 1, 2, 1, 0, -100, 2, -100, -100, 1, -100, -100];
const HALF_EMPTY: [i64; 12] = [0, 1, -100, 1, 0, 2, -100, -100, -100, -100, -100, -100];

/// Rows of `length` tokens.
fn tokens(labels: &[i64], length: usize) -> Rows {
    let rows = labels.len() / length;
    let inputs = Generator::new(3).randn([rows, length, 5], Device::Cpu(0));
    (inputs, Tensor::from_slice(labels, [rows, length], Device::Cpu(0)))
}

fn logits(model: &Model, shard: &Shard<Rows>) -> Tensor {
    model[1].forward(&model[0].forward(&shard.batch.0).tanh())
}

fn plain(model: &Model, shard: &Shard<Rows>) -> Tensor {
    logits(model, shard).flatten(0, 1).cross_entropy(&shard.batch.1.flatten(0, 1))
}

fn summed(model: &Model, shard: &Shard<Rows>) -> Tensor {
    let options = CrossEntropyOptions::default().reduction(Reduction::Sum);
    logits(model, shard).transpose(1, 2).cross_entropy_with(&shard.batch.1, options)
}

fn with_mean_over_rows(model: &Model, shard: &Shard<Rows>) -> Tensor {
    plain(model, shard) + logits(model, shard).pow(2).mean_all()
}

/// The loss of one step, and then the weights.
fn trained(devices: &[Device], batches: &[Rows], loss: LossOf) -> Vec<f32> {
    let [home] = fresh();
    let mut trainer = DataParallel::new(classifier(home), Sgd::new(0.5), devices).unwrap();
    let step = trainer.step_accumulating(batches, loss).unwrap();
    assert_eq!(step.skipped, None);
    [vec![step.loss], state(trainer.model())].concat()
}

#[test]
fn a_padded_loss_is_that_of_one_device_on_every_engine() {
    let losses: [LossOf; 5] = [
        plain,
        |model, shard| plain(model, shard) + model[0].weight.pow(2).sum_all() * 0.01,
        |model, shard| (plain(model, shard).cast(DType::F32) * 0.25 + 1).reshape(1),
        |model, shard| logits(model, shard).transpose(1, 2).cross_entropy(&shard.batch.1),
        |model, shard| {
            let options = CrossEntropyOptions::default().ignore_index(7);
            let labels = shard.batch.1.masked_fill(&shard.batch.1.lt(0), 7);
            logits(model, shard).transpose(1, 2).cross_entropy_with(&labels, options)
        },
    ];
    for (labels, loss) in [PADDED, HALF_EMPTY].iter().flat_map(|labels| losses.map(|loss| (labels, loss))) {
        let batch = [tokens(labels, 3)];
        let want = trained(&fresh::<1>(), &batch, loss);
        assert_close(&trained(&fresh::<3>(), &batch, loss), &want);
        for engine in engines() {
            assert_close(&trained(&[fresh::<1>()[0], engine], &batch, loss), &want);
        }
    }
}

#[test]
fn a_loss_that_is_made_a_mean_over_rows_counts_by_its_rows() {
    let losses: [LossOf; 2] = [
        |model, shard| {
            let counted = shard.batch.1.ge(0).sum_all().item::<i64>().unwrap();
            plain(model, shard) * (counted as f64 / shard.rows as f64)
        },
        |model, shard| {
            let logits = logits(model, shard);
            let rows = (0..shard.rows).map(|row| logits.slice(row).cross_entropy(&shard.batch.1.slice(row)));
            rows.reduce(|a, b| a + b).unwrap() / shard.rows
        },
    ];
    for loss in losses {
        let batch = [tokens(&PADDED, 3)];
        assert_close(&trained(&fresh::<3>(), &batch, loss), &trained(&fresh::<1>(), &batch, loss));
    }
}

#[test]
fn accumulated_batches_of_different_lengths_count_by_their_labels() {
    let (inputs, labels) = tokens(&PADDED, 1);
    let part = |start: usize, rows: usize, length: usize| {
        let cut = |x: &Tensor| x.narrow(0, start, rows * length);
        (cut(&inputs).reshape([rows, length, 5]), cut(&labels).reshape([rows, length]))
    };
    let want = trained(&fresh::<1>(), &[part(0, 12, 1)], plain);
    assert_close(&trained(&fresh::<2>(), &[part(0, 2, 4), part(8, 2, 2)], plain), &want);
}

#[test]
fn a_batch_in_which_nothing_counts_changes_nothing_and_a_full_one_weighs_its_rows() {
    for devices in [&fresh::<1>()[..], &fresh::<2>()] {
        let optimizer = Sgd::new(0.5).weight_decay(0.1);
        let mut trainer = DataParallel::new(classifier(devices[0]), optimizer, devices).unwrap();
        let before = agreed(&trainer);
        let step = trainer.step(&tokens(&[-100; 12], 3), plain).unwrap();
        assert!(step.loss.is_nan() && step.weight == 0.0 && agreed(&trainer) == before);
        assert_eq!(trainer.step(&tokens(&[1; 12], 3), plain).unwrap().weight, 4.0);
    }
}

#[test]
fn a_loss_that_has_lost_its_count_is_warned_of_once_and_only_if_that_matters() {
    if let Some(role) = role() {
        let labels = if role == "even" { [0, -100, 1].repeat(4) } else { PADDED.to_vec() };
        let devices = fresh::<2>();
        let devices = if role == "alone" { &devices[..1] } else { &devices };
        let mut trainer = DataParallel::new(classifier(devices[0]), Sgd::new(0.1), devices).unwrap();
        for _ in 0..3 {
            let batch = tokens(&labels, 3);
            match &*role {
                "weighted" => {
                    trainer.step(&batch, |model, shard| Loss::weighted(with_mean_over_rows(model, shard), 1.0))
                }
                "kept" => trainer.step(&batch, plain),
                "logged" => {
                    trainer.step(&batch, |model, shard| (plain(model, shard), logits(model, shard).mean_all()).1)
                }
                "by rows" => trainer.step(&batch, |model, shard| summed(model, shard) / shard.rows),
                "by hand" => trainer.step(&batch, |model, shard| summed(model, shard) / shard.batch.1.ge(0).sum_all()),
                "recomputed" => trainer.step(&batch, |model, shard| {
                    let shard = shard.clone();
                    recompute(model, &[], move |model, _| plain(model, &shard))
                }),
                _ => trainer.step(&batch, with_mean_over_rows),
            }
            .unwrap();
        }
        return;
    }
    let warned = ["uneven", "by hand", "recomputed"];
    for role in warned.into_iter().chain(["even", "alone", "weighted", "kept", "logged", "by rows"]) {
        let warnings = usize::from(warned.contains(&role));
        let (status, output) = rerun(role, &[]);
        assert!(status.success() && output.matches("Loss::counted").count() == warnings, "{role}: {output}");
    }
}
