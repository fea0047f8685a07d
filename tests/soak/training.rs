//! Trainers with each kind of partitioning, whose losses must be those of a run on one device that nothing disturbs. A
//! step that fails must change nothing, so it is simply taken again.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use consort::nn::{Linear, Param};
use consort::train::{AdamW, Cluster, DataParallel, Partition, Step};
use consort::{Device, ErrorKind, Generator, Result, Tensor, module};

use crate::program::Dice;
use crate::{on_lasting_state, require_provoked};

/// No trouble is made on this device.
const CALM: Device = Device::Cpu(0);
const ATTEMPTS: usize = 8;
const WIDTH: usize = 23;

/// The steps whose losses were checked.
pub(crate) static STEPS: AtomicUsize = AtomicUsize::new(0);

static EXPECTED: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut trainer = trainer(&[CALM], Partition::None).unwrap();
    (0..ATTEMPTS).map(|_| step(&mut trainer).unwrap().loss).collect()
});

#[derive(Clone)]
struct Mlp {
    layers: Vec<Linear>,
}

module!(Mlp { layers });

fn values(seed: u64, rows: usize, device: Device) -> Tensor {
    Generator::new(seed).randn([rows, WIDTH], CALM).to(device)
}

fn trainer(devices: &[Device], partition: Partition) -> Result<DataParallel<Mlp>> {
    let layers =
        (0..3).map(|seed| Linear::from_weights(Param::new(values(seed, WIDTH, devices[0]) * 0.3), None)).collect();
    DataParallel::partitioned(Mlp { layers }, AdamW::new(0.01).eps(1e-3), devices, partition, &Cluster::default())
}

/// Each step has a batch of its own, so one that is lost or applied twice changes the next loss.
fn step(trainer: &mut DataParallel<Mlp>) -> Result<Step> {
    let batch = values(100 + trainer.steps(), 7, CALM);
    trainer.step(&batch, |model, shard| {
        let outputs = model.layers.iter().fold(shard.batch.clone(), |x, layer| layer.forward(&x).tanh());
        (outputs - &shard.batch).pow(2).mean_all()
    })
}

pub(crate) fn train(mut dice: Dice, devices: &[Device]) {
    let first = dice.below(devices.len() - 1);
    let chosen = &devices[first..][..2 + dice.below(devices.len() - first - 1)];
    let partition = dice.pick(&[Partition::None, Partition::State, Partition::All]);
    let mut trainer = match trainer(chosen, partition) {
        Ok(trainer) => trainer,
        Err(error) => return require_provoked(&error),
    };
    for _ in 0..ATTEMPTS {
        let number = trainer.steps() as usize;
        match on_lasting_state(&mut dice, |job| job.run_blocking(|| step(&mut trainer))) {
            Ok(Step { loss, .. }) => {
                let expected = EXPECTED[number];
                assert!(
                    (loss - expected).abs() < 1e-4,
                    "{partition:?} on {chosen:?}: step {number} gave {loss}, not {expected}"
                );
                STEPS.fetch_add(1, Relaxed);
            }
            Err(error) => {
                require_provoked(&error);
                if error.kind() == ErrorKind::DeviceLost || trainer.needs_resume() {
                    return;
                }
            }
        }
    }
}
