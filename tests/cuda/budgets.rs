//! What a steady training step may launch, wait for and move, and how much of its arithmetic the libraries get.

use consort::models::{Config, ImageClassifier, LanguageModel, Model, Tokens};
use consort::nn::{Linear, Lstm, Module, RnnOptions};
use consort::train::{AdamW, Batch, DataParallel, IntoLoss, Loss, Optimizer, Shard};
use consort::{DType, Device, Generator, Tensor};

use crate::emulation::*;

const CPU: Device = Device::Cpu(0);

/// What one GPU was asked to do.
#[derive(Debug)]
struct Counts {
    /// Kernels and library calls.
    launches: usize,
    waits: usize,
    reads: usize,
    uploaded_bytes: usize,
    library_flops: usize,
    /// Of our own kernels for products and convolutions.
    own_products: usize,
}

/// The counts of each of two GPUs, for `work`.
fn counted(work: impl FnOnce()) -> [Counts; 2] {
    consort::sync_all().unwrap();
    let before = calls().len();
    work();
    let calls = calls().split_off(before);
    [0, 1].map(|gpu| {
        let named = |name: &'static str| calls.iter().filter(move |call| call.gpu == gpu && call.name == name);
        let last_number = |call: &Call| call.detail.rsplit('=').next().unwrap().parse::<usize>().unwrap();
        let is_product =
            |call: &&Call| ["consort_matmul", "consort_conv"].iter().any(|name| call.detail.starts_with(name));
        Counts {
            launches: named("launch").count() + named("library").count(),
            waits: named("wait").count(),
            reads: named("download").count(),
            uploaded_bytes: named("upload").map(last_number).sum(),
            library_flops: named("library").map(last_number).sum(),
            own_products: named("launch").filter(is_product).count(),
        }
    })
}

/// Takes three `bf16` steps on two GPUs and on the CPU, compares their losses, and counts the last step.
fn steady_step<M: Module + Clone, B: Batch, L: IntoLoss>(
    model: &M,
    batch: &B,
    tolerance: f32,
    loss: impl Fn(&M, &Shard<B>) -> L + Copy,
) -> [Counts; 2] {
    let trainer = |devices: [Device; 2]| {
        consort::seed(3);
        let optimizer = Optimizer::new(AdamW::new(1e-4)).clip_norm(1.0);
        DataParallel::new(model.clone(), optimizer, &devices).unwrap().compute_dtype(DType::BF16).unwrap()
    };
    let mut on_gpus = trainer(gpus());
    let mut got: Vec<f32> = (0..2).map(|_| on_gpus.step(batch, loss).unwrap().loss).collect();
    let counts = counted(|| got.push(on_gpus.step(batch, loss).unwrap().loss));
    let mut on_cpus = trainer([CPU, Device::Cpu(1)]);
    let want: Vec<f32> = (0..3).map(|_| on_cpus.step(batch, loss).unwrap().loss).collect();
    assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() < tolerance), "{got:?} {want:?}");
    assert!(want[2] < want[0] - tolerance, "{want:?}");
    println!("{counts:?}");
    counts
}

#[test]
fn a_gpt2_step_with_dropout_keeps_to_its_budget() {
    on_each(&["--gpus 2"], |_| {
        let ([rows, length], width, layers, vocabulary) = ([4, 64], 64, 12, 501);
        let config = serde_json::json!({"model_type": "gpt2", "vocab_size": vocabulary, "n_embd": width, "n_head": 2, "n_layer": layers});
        consort::seed(1);
        let model = LanguageModel::new(&Config::new(config).unwrap(), CPU).unwrap();
        let tokens = Tokens::from(Generator::new(2).randint(0..vocabulary as i64, [rows, length], CPU));
        // A weight takes part in three products. Attention has two forward, and five backward.
        let weights = layers * 12 * width * width + vocabulary * width;
        let flops = 2 * (rows / 2 * length) * (3 * weights + 7 * layers * length * width);
        for counts in steady_step(&model, &tokens, 5e-3, |model, shard| model.loss(&shard.batch)) {
            assert!(counts.launches <= 1000, "{counts:?}");
            assert_eq!(
                (counts.waits, counts.reads, counts.uploaded_bytes),
                (1, 1, rows / 2 * length * 8),
                "{counts:?}"
            );
            assert_eq!((counts.library_flops, counts.own_products), (flops, 0), "{counts:?}");
        }
    });
}

#[test]
fn a_resnets_products_all_go_to_a_library_even_without_cudnn() {
    on_each(&["--gpus 2"], |_| {
        consort::seed(1);
        let config = serde_json::json!({
            "model_type": "resnet", "depths": [1, 1, 1, 1], "embedding_size": 8, "hidden_sizes": [32, 64, 128, 256],
            "num_labels": 10,
        });
        let model = ImageClassifier::new(&Config::new(config).unwrap(), CPU).unwrap();
        let generator = Generator::new(2);
        let batch = (generator.randn([16, 3, 64, 64], CPU), generator.randint(0..10, [16], CPU));
        for counts in steady_step(&model, &batch, 3e-2, |model, shard| model.loss(&shard.batch.0, &shard.batch.1)) {
            // The first GPU also waits for the copy of batch norm's counters.
            assert!(counts.waits <= 2, "{counts:?}");
            assert_eq!((counts.reads, counts.uploaded_bytes), (1, 8 * (3 * 64 * 64 * 4 + 8)), "{counts:?}");
            assert!(counts.library_flops > 0 && counts.own_products == 0, "{counts:?}");
        }
    });
}

#[test]
fn counted_losses_accumulation_and_a_batch_on_another_gpu_cost_no_more_reads() {
    on_each(&["--gpus 2", "--gpus 2 --without nccl"], |_| {
        let devices = gpus::<2>();
        let mut trainer = DataParallel::new(Linear::new(4, 3, CPU), AdamW::new(0.1), &devices).unwrap();
        let labels = Tensor::from_slice(&[-100i64, -100, 2, 0], [4], devices[0]);
        let batches = vec![(Tensor::randn([4, 4], devices[0]), labels); 2];
        let mut step = || {
            let loss = |model: &Linear, shard: &Shard<(Tensor, Tensor)>| {
                let (x, labels) = &shard.batch;
                Loss::counted(model.forward(x).cross_entropy(labels), &labels.ne(-100).sum_all())
            };
            assert_eq!(trainer.step_accumulating(&batches, loss).unwrap().weight, 4.0);
        };
        step();
        assert!(counted(step).iter().all(|counts| counts.reads == 1));
    });
}

#[test]
fn an_optimizer_clips_and_updates_many_tensors_in_a_few_launches_and_one_read() {
    on_each(&["--gpus 2"], |_| {
        let [gpu] = gpus();
        let mut model: Vec<Linear> = (0..64).map(|_| Linear::new(8, 8, gpu)).collect();
        let mut optimizer = Optimizer::new(AdamW::new(0.1)).clip_norm(1.0);
        let mut step = || {
            let x = model.iter().fold(Tensor::ones([8, 8], DType::F32, gpu), |x, layer| layer.forward(&x));
            let grads = x.sum_all().backward().unwrap();
            counted(|| optimizer.step(&mut model, &grads).unwrap())
        };
        step();
        let [counts, _] = step();
        assert!(counts.launches <= 40 && (counts.waits, counts.reads) == (1, 1), "{counts:?}");
    });
}

#[test]
fn an_lstm_takes_a_few_launches_for_each_step_of_its_sequence() {
    on_each(&["--gpus 2"], |_| {
        let [gpu] = gpus();
        let layer = Lstm::new(16, 16, RnnOptions::default(), gpu);
        let launches = |steps: usize| {
            let x = Tensor::ones([4, steps, 16], DType::F32, gpu);
            let [counts, _] = counted(|| {
                let _grads = layer.forward(&x, None, None).0.sum_all().backward().unwrap();
                consort::sync_all().unwrap();
            });
            counts.launches
        };
        launches(10);
        let each = (launches(20) - launches(10)).div_ceil(10);
        assert!(each <= 10, "{each} launches for each step");
    });
}
