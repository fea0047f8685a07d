//! Trainers whose devices each keep a part of the model: their results, their memory and their failures.

use consort::faults::Fault;
use consort::library::FileLibrary;
use consort::nn::{BatchNorm2d, Embedding, Linear, LoadOptions, Module, Param};
use consort::train::{
    AdamW, Algorithm, Cluster, DataLoader, DataParallel, Ema, Optimizer, ParamGroup, Partition, RmsProp, Sgd, Shard,
    Update,
};
use consort::{DType, Device, ErrorKind, Generator, Result, Tensor, get_client, module, recompute};

use crate::harness::*;
use crate::training::*;

pub(crate) const BOTH: [Partition; 2] = [Partition::State, Partition::All];
const CPU: Device = Device::Cpu(0);

/// A tied table, blocks of sizes that no number of devices divides, a frozen one, and a head that is never used.
#[derive(Clone)]
pub(crate) struct Stack {
    pub table: Embedding,
    pub blocks: Vec<Linear>,
    head: Linear,
    idle: Linear,
}

module!(Stack { table, blocks, head, idle });

impl Stack {
    pub(crate) fn new(device: Device) -> Self {
        get_client(device).unwrap().seed(5);
        let table = Embedding::new(53, 23, device);
        let head = Linear::from_weights(table.weight.clone(), None);
        let mut blocks: Vec<Linear> = (0..6).map(|_| Linear::new(23, 23, device)).collect();
        blocks[2].freeze();
        Self { table, blocks, head, idle: Linear::new(23, 23, device) }
    }

    /// Every other block is recomputed.
    pub(crate) fn logits(&self, tokens: &Tensor) -> Tensor {
        let block = |block: &Linear, x: &[Tensor]| block.forward(&x[0]).tanh().dropout(0.1) + &x[0];
        let mut x = self.table.forward(tokens) * 0.2;
        for (number, layer) in self.blocks.iter().enumerate() {
            x = if number % 2 == 0 { recompute(layer, &[&x], block) } else { block(layer, &[x]) };
        }
        self.head.forward(&x).cast(DType::F32) * 0.2
    }

    pub(crate) fn loss(&self, shard: &Shard<Rows>) -> Tensor {
        self.logits(&shard.batch.0).cross_entropy(&shard.batch.1)
    }

    /// The first third of the labels are ignored.
    pub(crate) fn batch(rows: usize, step: u64) -> Rows {
        let [tokens, labels] = [0, 1].map(|part| Generator::new(2 * step + part).randint(0..53, [rows], CPU));
        (tokens, labels.masked_fill(&Tensor::arange(0, rows, 1, CPU).lt(rows / 3), -100))
    }

    pub(crate) fn trainer(
        optimizer: Optimizer,
        devices: &[Device],
        partition: Partition,
        cluster: &Cluster,
    ) -> DataParallel<Self> {
        DataParallel::partitioned(Self::new(devices[0]), optimizer, devices, partition, cluster).unwrap()
    }
}

pub(crate) fn adam() -> Optimizer {
    Optimizer::new(AdamW::new(0.01).eps(1e-3)).clip_norm(0.5)
}

pub(crate) fn stack(devices: &[Device], partition: Partition) -> DataParallel<Stack> {
    Stack::trainer(adam(), devices, partition, &Cluster::default())
}

/// Takes the steps up to this one, on batches of many sizes, some in two parts. Returns their losses and norms.
pub(crate) fn train_to(trainer: &mut DataParallel<Stack>, last: u64) -> Vec<f32> {
    let mut trace = Vec::new();
    for step in trainer.steps()..last {
        let (tokens, labels) = Stack::batch([13, 1, 4, 9, 2][step as usize % 5], step);
        let parts = 1 + step as usize % 2;
        let batches: Vec<Rows> = tokens.chunk(parts, 0).into_iter().zip(labels.chunk(parts, 0)).collect();
        let report = trainer.step_accumulating(&batches, Stack::loss).unwrap();
        trace.extend([report.loss / 10.0, report.weight as f32 / 10.0, report.grad_norm.unwrap_or(0.0) as f32 / 10.0]);
    }
    trace
}

/// Momentum, scaled by each row's norm, with a count of no dimensions: wrong on anything but a whole matrix.
#[derive(Debug)]
pub(crate) struct RowWise;

impl Algorithm for RowWise {
    fn name(&self) -> &str {
        "RowWise"
    }

    fn learning_rate(&self) -> f64 {
        0.02
    }

    fn initial_state(&self, weights: &Tensor) -> Vec<Tensor> {
        vec![weights.zeros_like(), Tensor::zeros([], DType::F32, weights.device())]
    }

    fn update(&self, update: &Update, state: &mut [Tensor]) -> Result<Tensor> {
        state[0] = &state[0] * 0.9 + &update.grad;
        state[1] = &state[1] + 1;
        let norms = state[0].pow(2).sum_keepdim(-1).sqrt() + 0.01;
        Ok(&update.weights - &state[0] / norms / state[1].sqrt() * update.learning_rate)
    }
}

pub(crate) fn optimizers() -> [Optimizer; 4] {
    let mixed = adam().group(ParamGroup::new(|name| name.starts_with("blocks.")).algorithm(RowWise));
    [adam(), Optimizer::new(Sgd::new(0.1).momentum(0.9)), Optimizer::new(RmsProp::new(0.003).eps(1e-2)), mixed]
}

#[test]
fn both_partitionings_follow_one_device_with_any_optimizer() {
    for optimizer in optimizers() {
        let run = |devices: &[Device], partition| {
            let mut trainer = Stack::trainer(optimizer.clone(), devices, partition, &Cluster::default());
            [train_to(&mut trainer, 6), agreed(&trainer)].concat()
        };
        let want = run(&fresh::<1>(), Partition::None);
        for partition in BOTH {
            assert_close(&run(&fresh::<1>(), partition), &want);
            assert_close(&run(&fresh::<2>(), partition), &want);
            assert_close(&run(&fresh::<5>(), partition), &want);
        }
    }
}

#[test]
fn half_types_and_deferred_steps_give_what_whole_replicas_do() {
    for dtype in [DType::BF16, DType::F16] {
        let run = |partition| {
            let mut trainer = stack(&fresh::<2>(), partition).compute_dtype(dtype).unwrap();
            let mut steps = Vec::new();
            for step in 0..6 {
                steps.extend(trainer.step_deferred(&Stack::batch(8, step), Stack::loss).unwrap());
            }
            steps.extend(trainer.finish_step().unwrap());
            let logits = trainer.evaluate(&Stack::batch(5, 0).0, |model: &Stack, shard: &Shard<Tensor>| {
                assert_eq!(model.table.weight.dtype(), dtype);
                model.logits(&shard.batch).sum(1).zeros_like()
            });
            [steps.iter().map(|step| step.loss / 10.0).collect(), floats(&logits.unwrap()), agreed(&trainer)].concat()
        };
        let want = run(Partition::None);
        BOTH.into_iter().for_each(|partition| assert_close(&run(partition), &want));
    }
}

#[test]
fn hooks_joined_steps_edits_and_buffers_work_on_pieces() {
    let run = |devices: &[Device], partition| {
        let mut trainer = stack(devices, partition);
        let mut trace = train_to(&mut trainer, 2);
        let edit = |model: &mut Stack| {
            model.blocks[2].unfreeze();
            model.blocks[4].freeze();
            model.blocks[0].map_parameters(|_, weights| weights * 0.5)
        };
        trainer.edit_model(edit).unwrap();
        let hooked = trainer.with_gradients(|grads| {
            trace.push(grads["table.weight"].abs().mean_all().item()?);
            grads.entry("blocks.1.weight".into()).and_modify(|grad| *grad = grad.transpose(0, 1));
            grads.remove("blocks.3.weight");
            Ok(())
        });
        let forward = |model: &Stack, shard: &Shard<Rows>| model.logits(&shard.batch.0);
        hooked.step_joined(&Stack::batch(7, 9), forward, |_, logits| logits.mean(0).pow(2).sum_all()).unwrap();
        trace.extend(train_to(&mut trainer, 5));
        assert_eq!(state(&trainer.gathered(CPU).unwrap()), state(&trainer.snapshot(devices[0])));
        [trace, agreed(&trainer)].concat()
    };
    let want = run(&fresh::<1>(), Partition::None);
    BOTH.into_iter().for_each(|partition| assert_close(&run(&fresh::<3>(), partition), &want));

    let devices = fresh::<2>();
    let norm = BatchNorm2d::new(4, devices[0]);
    let mut trainer =
        DataParallel::partitioned(norm, Sgd::new(0.0), &devices, Partition::All, &Cluster::default()).unwrap();
    let mean = |norm: &BatchNorm2d| floats(&norm.state_dict()["running_mean"]);
    trainer
        .model()
        .buffers()
        .iter()
        .filter(|(name, _)| name == "running_mean")
        .for_each(|(_, x)| x.set(&(x.get() + 10)));
    trainer
        .step(&Tensor::ones([4, 4, 2, 2], DType::F32, CPU), |norm, shard| norm.forward(&shard.batch).mean_all())
        .unwrap();
    trainer.replicas().for_each(|norm| assert_close(&mean(norm), &[9.1; 4]));
}

#[test]
fn an_algorithms_noise_differs_between_pieces_and_not_between_whole_copies() {
    #[derive(Debug)]
    struct Noise;

    impl Algorithm for Noise {
        fn name(&self) -> &str {
            "Noise"
        }

        fn learning_rate(&self) -> f64 {
            1.0
        }

        fn initial_state(&self, _: &Tensor) -> Vec<Tensor> {
            Vec::new()
        }

        fn update(&self, update: &Update, _: &mut [Tensor]) -> Result<Tensor> {
            Ok(Tensor::randn(update.weights.shape(), update.weights.device()))
        }
    }

    let devices = fresh::<2>();
    let model: Vec<Linear> = (0..3).map(|_| Linear::new(200, 2, devices[0])).collect();
    let mut trainer = DataParallel::partitioned(model, Noise, &devices, Partition::All, &Cluster::default()).unwrap();
    let loss = |model: &Vec<Linear>, shard: &Shard<Tensor>| {
        model.iter().map(|layer| layer.forward(&shard.batch).mean_all()).reduce(|a, b| a + b).unwrap()
    };
    trainer.step(&Tensor::ones([2, 200], DType::F32, CPU), loss).unwrap();
    let mut values: Vec<u32> = agreed(&trainer).iter().map(|value| value.to_bits()).collect();
    values.sort_unstable();
    values.dedup();
    assert!(values.len() > 1200, "{}", values.len());
}

const WIDTH: usize = 192;
const LAYERS: usize = 48;
pub(crate) const WEIGHT_BYTES: usize = 4 * LAYERS * WIDTH * (WIDTH + 1);

pub(crate) fn deep(device: Device) -> Vec<Linear> {
    get_client(device).unwrap().seed(2);
    (0..LAYERS).map(|_| Linear::new(WIDTH, WIDTH, device)).collect()
}

pub(crate) fn deep_step(trainer: &mut DataParallel<Vec<Linear>>) -> Result<f32> {
    let loss = |model: &Vec<Linear>, shard: &Shard<Tensor>| {
        model.iter().fold(shard.batch.clone(), |x, layer| layer.forward(&x).tanh() + x).pow(2).mean_all()
    };
    let batches = Generator::new(1).randn([16, WIDTH], CPU).chunk(2, 0);
    trainer.step_accumulating(&batches, loss).map(|step| step.loss)
}

pub(crate) fn with_budget<const N: usize>(times_the_weights: f64) -> [Device; N] {
    fresh().map(|device| {
        get_client(device).unwrap().set_memory_budget((times_the_weights * WEIGHT_BYTES as f64) as usize);
        device
    })
}

#[test]
fn four_devices_train_within_their_budgets_even_if_one_is_slow() {
    let optimizer = || Optimizer::new(AdamW::new(1e-4).eps(1e-3));
    let [roomy] = fresh();
    let mut alone = DataParallel::new(deep(roomy), optimizer(), &[roomy]).unwrap();
    let want: Vec<f32> = (0..3).map(|_| deep_step(&mut alone).unwrap() / 100.0).collect();
    for (partition, budget) in [(Partition::State, 2.25), (Partition::All, 1.25), (Partition::None, 2.25)] {
        let devices = with_budget::<4>(budget);
        let mut trainer =
            DataParallel::partitioned(deep(devices[0]), optimizer(), &devices, partition, &Cluster::default()).unwrap();
        let _slow = Fault::delay(std::time::Duration::from_millis(1)).on("linear").inject(devices[2]);
        let losses: Result<Vec<f32>> = (0..3).map(|_| Ok(deep_step(&mut trainer)? / 100.0)).collect();
        match partition {
            Partition::None => assert_eq!(losses.unwrap_err().kind(), ErrorKind::OutOfMemory),
            _ => assert_close(&losses.unwrap(), &want),
        }
    }
}

#[test]
fn a_model_is_loaded_into_its_pieces_and_saved_from_them_without_being_whole_on_a_device() {
    let folder = tempfile::tempdir().unwrap();
    let [stored, saved] = ["stored", "saved"].map(|name| folder.path().join(name));
    let [roomy] = fresh();
    let mut want = deep(roomy);
    want.map_parameters(|_, weights| weights + 1).and_then(|()| want.save(&stored)).unwrap();

    let devices = with_budget::<4>(0.4);
    let mut model = deep(devices[0]);
    let turned = LoadOptions::default().transform(|_, x| x.transpose(0, -1));
    model.load_from(&FileLibrary::open(&stored, devices[0]).unwrap().lazy(), turned).unwrap();
    let mut trainer = DataParallel::partitioned(model, adam(), &devices, Partition::All, &Cluster::default()).unwrap();
    trainer.model().save(&saved).unwrap();
    let mut got = deep(roomy);
    got.load(&saved).and_then(|()| got.map_parameters(|_, x| x.transpose(0, -1))).unwrap();
    assert_eq!(state(&got), state(&want));
    // The old pieces are kept until all the new ones are there.
    devices.iter().for_each(|&device| get_client(device).unwrap().set_memory_budget(WEIGHT_BYTES * 2 / 3));
    trainer.edit_model(|model| model.load(&stored)).unwrap();
    assert_eq!(state(trainer.model()), state(&want));
    assert_eq!(trainer.gathered(devices[0]).map(drop).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_failed_step_changes_nothing_wherever_it_fails() {
    for partition in BOTH {
        let devices = fresh::<3>();
        let (mut trainer, mut calm) = (stack(&devices, partition), stack(&fresh::<3>(), partition));
        let failures =
            [("optimizer step", 0), ("all_gather", 3), ("linear", 4), ("tanh", 7), ("optimizer step", 0), ("to", 9)];
        for (step, (operation, chances)) in (1..).zip(failures) {
            let fault = Fault::fail("a planted failure").on(operation).after(chances).times(1).inject(devices[1]);
            assert_mentions(trainer.step(&Stack::batch(9, 0), Stack::loss).unwrap_err(), &["a planted failure"]);
            drop(fault);
            assert!(!trainer.needs_resume(), "{operation}");
            assert_eq!(train_to(&mut trainer, step), train_to(&mut calm, step), "{operation}");
        }
        let before = agreed(&trainer);
        let spoilt = trainer.step(&Stack::batch(9, 0), |model, shard| model.loss(shard) * f32::NAN).unwrap();
        assert!(spoilt.skipped.is_some() && agreed(&trainer) == before && before == agreed(&calm));
        devices.iter().for_each(|&device| get_client(device).unwrap().sync().unwrap());
    }
}

#[test]
fn a_closure_may_read_values_and_use_other_weights_on_each_shard() {
    let run = |devices: &[Device], partition| {
        let mut trainer = stack(devices, partition);
        let loss = |model: &Stack, shard: &Shard<Rows>| -> Result<Tensor> {
            let mut rows = Vec::new();
            for (row, token) in shard.batch.0.chunk(shard.rows, 0).iter().enumerate() {
                let expert = token.to_vec::<i64>()?[0] as usize % 6;
                let x = model.blocks[expert].forward(&model.table.forward(token));
                rows.push(x.pow(2).mean_all() * (x.sum_all().item::<f32>()?.signum() + (shard.first_row + row) as f32));
            }
            Ok(Tensor::stack(&rows, 0).mean_all() / 10)
        };
        let losses: Vec<f32> = (0..3).map(|step| trainer.step(&Stack::batch(5, step), loss).unwrap().loss).collect();
        [losses, agreed(&trainer)].concat()
    };
    let want = run(&fresh::<1>(), Partition::None);
    BOTH.into_iter().for_each(|partition| assert_close(&run(&fresh::<3>(), partition), &want));
}

#[test]
fn a_tie_of_which_one_side_is_frozen_is_refused() {
    let mut model = Stack::new(fresh::<1>()[0]);
    model.table.freeze();
    let refusal = DataParallel::partitioned(model, adam(), &fresh::<2>(), Partition::All, &Cluster::default());
    assert_mentions(refusal.map(drop).unwrap_err(), &["are tied"]);
}

#[test]
fn an_average_and_a_loaded_copy_outlast_the_trainers_devices() {
    let devices = fresh::<2>();
    let mut trainer = stack(&devices, Partition::All);
    let (mut ema, mut copy) = (Ema::new(trainer.model()), Stack::new(devices[0]));
    train_to(&mut trainer, 1);
    ema.update(trainer.model(), 0.0).and_then(|()| copy.load_state_dict(&trainer.model().state_dict())).unwrap();
    let want = agreed(&trainer);
    get_client(devices[0]).unwrap().sync().unwrap();
    get_client(devices[1]).unwrap().shutdown(std::time::Duration::from_secs(60)).unwrap();
    assert_close(&state(ema.model()), &want);
    assert_eq!(state(&copy), want);
}

#[test]
fn a_portion_that_was_loaded_with_other_rows_is_refused() {
    let mut trainer = DataParallel::new(Param::new(vector(&[0.0], CPU)), Sgd::new(1.0), &[CPU]).unwrap();
    let collate = |rows: Vec<f32>, _: &_| Ok(vector(&rows, CPU));
    let mut loader = DataLoader::new(vec![1.0, 3.0, 8.0], 2, collate).unwrap().portions(trainer.rank_share());
    trainer.step(&loader.next().unwrap().unwrap(), |w, shard| (w * &*shard.batch).mean_all()).unwrap();
    assert_eq!(agreed(&trainer), [-2.0]);
    let short = trainer.rank_share().load(3, |_| Ok(vector(&[1.0], CPU))).unwrap();
    assert_mentions(trainer.step(&short, |w, _| w.sum_all()).unwrap_err(), &["0..3", "1 rows"]);
}

#[test]
fn a_model_that_was_placed_by_hand_is_moved_with_a_warning() {
    if role().is_some() {
        let model = vec![Linear::new(2, 2, CPU), Linear::new(2, 2, Device::Cpu(1))];
        let trainer = DataParallel::new(model, Sgd::new(0.1), &[CPU]).unwrap();
        return assert_eq!(trainer.model()[1].weight.device(), CPU);
    }
    let (status, output) = rerun("alone", &[]);
    assert!(status.success(), "{output}");
    assert_mentions(output, &["warning", "0.weight on cpu:0 and 1.weight on cpu:1"]);
}
