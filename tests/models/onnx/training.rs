//! Gradients, training and saving.

use consort::train::{Cluster, DataParallel, Partition, Sgd, Shard};

use super::writer::{self, FLOAT, graph, load, model, node};
use super::*;

const CNN: &str = "cnn-torchscript";

#[test]
fn gradients_match_pytorchs() {
    for (name, first) in
        [("bert-torchscript", "last_hidden_state"), ("bert-dynamo", "last_hidden_state"), (CNN, "logits")]
    {
        let model = exported(name);
        let y = output(&model, name, first);
        let gradients = y.backward_with(&Tensor::arange(0, y.numel(), 1, CPU).cos().reshape(y.shape())).unwrap();
        let parameters: BTreeMap<_, _> = model.parameters().into_iter().collect();
        let wanted = stored(name, "gradients", CPU);
        assert!(wanted.len() > 10);
        for (key, want) in wanted {
            assert!(error(gradients.get(parameters[&key]).unwrap(), &want) < 1e-4, "{name}: {key}");
        }
    }
}

#[test]
fn statistics_and_constants_are_not_trained() {
    let frozen = |name| -> Vec<String> {
        exported(name).parameters().into_iter().filter(|(_, param)| param.is_frozen()).map(|(name, _)| name).collect()
    };
    let statistics = frozen(CNN);
    assert!(statistics.len() == 6 && statistics.iter().all(|name| name.contains("running_")), "{statistics:?}");
    // This is attention's scale, which the exporter stores as it stores weights.
    assert!(!exported("bert-dynamo").state_dict().contains_key("val_113"));
    assert!(exported("bert-dynamo").trainable_state_dict().contains_key("val_74"));
}

#[test]
fn unfreezing_a_model_does_not_train_its_statistics() {
    let mut model = exported(CNN);
    model.freeze();
    model.unfreeze();
    let before = model.state_dict();
    let devices = [CPU, Device::Cpu(1)];
    let mut trainer = DataParallel::new(model, consort::train::AdamW::new(0.01), &devices).unwrap();
    let loss = |model: &OnnxModel, shard: &Shard<Tensor>| -> consort::Result<Tensor> {
        Ok(model.run([("pixel_values", &shard.batch)])?["logits"].pow(2).mean_all())
    };
    trainer.step(&stored(CNN, "inputs-2", CPU)["pixel_values"], loss).unwrap();
    for (name, after) in trainer.model().state_dict() {
        assert_eq!(error(&after, &before[&name]) == 0.0, name.contains("running_"), "{name}");
    }
}

fn train(devices: &[Device], partition: Partition) -> (Vec<f64>, OnnxModel) {
    let batch = (stored(CNN, "inputs-2", CPU)["pixel_values"].clone(), Tensor::from_vec(vec![0i64, 3, 1], [3], CPU));
    let mut trainer =
        DataParallel::partitioned(exported(CNN), Sgd::new(0.05), devices, partition, &Cluster::default()).unwrap();
    let mut step = || {
        let loss = |model: &OnnxModel, shard: &Shard<(Tensor, Tensor)>| -> consort::Result<Tensor> {
            Ok(model.run([("pixel_values", &shard.batch.0)])?["logits"].cross_entropy(&shard.batch.1))
        };
        f64::from(trainer.step(&batch, loss).unwrap().loss)
    };
    ((0..8).map(|_| step()).collect(), trainer.gathered(CPU).unwrap().detached())
}

#[test]
fn two_devices_train_as_one_does_and_the_result_is_saved_both_ways() {
    let (alone, trained) = train(&[CPU], Partition::None);
    assert!(alone[7] < 0.9 * alone[0], "{alone:?}");
    for partition in [Partition::None, Partition::All] {
        assert!(distance(&train(&[CPU, Device::Cpu(1)], partition).0, &alone) < 1e-4);
    }

    let want = floats(&output(&trained, CNN, "logits"));
    let folder = tempfile::tempdir().unwrap();
    trained.save_onnx(folder.path().join("tuned.onnx")).unwrap();
    assert_eq!(floats(&output(&OnnxModel::from_pretrained(folder.path(), CPU).unwrap(), CNN, "logits")), want);

    // This model has folded its batch norms already, and must fold them again.
    let mut fresh = exported(CNN).detached();
    let untouched = fresh.clone();
    let before = floats(&output(&fresh, CNN, "logits"));
    trained.save(folder.path().join("tuned.safetensors")).unwrap();
    fresh.load(folder.path().join("tuned.safetensors")).unwrap();
    assert_eq!(floats(&output(&fresh, CNN, "logits")), want);
    assert!(floats(&output(&untouched, CNN, "logits")) == before && before != want);
}

#[test]
fn every_fixture_is_the_same_model_once_it_is_saved() {
    for name in std::fs::read_dir(case("")).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let (model, inputs, folder) = (exported(&name), stored(&name, "inputs", CPU), tempfile::tempdir().unwrap());
        model.save_onnx(folder.path().join("model.onnx")).unwrap();
        let [before, after] =
            [model, OnnxModel::from_pretrained(folder.path(), CPU).unwrap()].map(|x| x.run(&inputs).unwrap());
        assert!(before.values().map(floats).eq(after.values().map(floats)), "{name}");
    }
}

#[test]
fn a_batch_norm_that_was_exported_for_training_keeps_statistics_for_eval() {
    let tensors = [("scale", 1.0), ("bias", 0.0), ("mean", 0.0), ("variance", 1.0)]
        .map(|(name, x)| writer::floats(name, &[1], &[x]));
    let norm = node("y new_mean new_variance = BatchNormalization x scale bias mean variance").int("training_mode", 1);
    let mut model = load(model(graph(&[("x", FLOAT)], &[norm], &tensors, &[("y", FLOAT)]), 15)).unwrap();
    let x = Tensor::from_vec(vec![8f32, 12.0], [2, 1], CPU);
    assert!(distance(&floats(&model.run([("x", &x)]).unwrap()["y"]), &[-1.0, 1.0]) < 1e-4);
    model.eval();
    let want = [7.0, 11.0].map(|centred: f32| centred / 1.3f32.sqrt());
    for _ in 0..2 {
        assert!(distance(&floats(&model.run([("x", &x)]).unwrap()["y"]), &want) < 1e-3);
    }
}
