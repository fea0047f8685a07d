//! What `Module` does for a model of nested layers.

use consort::nn::{BatchNorm2d, Dropout, Embedding, Linear, Module};
use consort::train::{Optimizer, Sgd};
use consort::{DType, Device, ErrorKind, Result, Tensor, module};

use crate::values::{assert_close, failure, floats, list, tested, wave};

#[derive(Clone)]
struct Block {
    norm: BatchNorm2d,
    extra: Option<Box<Linear>>,
    dropout: Dropout,
}

module!(Block { norm, extra, dropout });

/// The head's weight is tied to the table's.
#[derive(Clone)]
struct Model {
    table: Embedding,
    blocks: Vec<Block>,
    head: Linear,
}

module!(Model { table, blocks, head });

impl Model {
    fn new() -> Self {
        let table = Embedding::new(5, 4, tested());
        let block = |extra| Block { norm: BatchNorm2d::new(4, tested()), extra, dropout: Dropout::new(0.3) };
        let blocks = vec![block(None), block(Some(Box::new(Linear::new(4, 4, tested()))))];
        Self { head: Linear::from_weights(table.weight.clone(), None), table, blocks }
    }

    fn loss(&self) -> Tensor {
        let ids = Tensor::arange(0, 40, 1, self.head.weight.device()).remainder(5);
        let x = self.blocks.iter().fold(self.table.forward(&ids), |x, block| {
            let x = block.norm.forward(&x.reshape([40, 4, 1, 1])).reshape([40, 4]);
            block.dropout.forward(&block.extra.iter().fold(x, |x, extra| extra.forward(&x)))
        });
        self.head.forward(&x).cross_entropy(&ids)
    }

    fn step(&mut self) -> Result<()> {
        let grads = self.loss().backward()?;
        Optimizer::new(Sgd::new(0.5)).step(self, &grads)
    }

    fn batches(&self) -> Result<i64> {
        self.blocks[1].norm.num_batches_tracked.get().item()
    }

    fn is_tied(&self) -> bool {
        self.head.weight.id() == self.table.weight.id() && floats(&self.head.weight) == floats(&self.table.weight)
    }
}

fn state(module: &impl Module) -> Vec<Vec<f32>> {
    module.state_dict().values().map(floats).collect()
}

#[test]
fn nested_parts_have_dotted_names() {
    let model = Model::new();
    assert_eq!(
        model.parameters().into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(" "),
        "table.weight blocks.0.norm.weight blocks.0.norm.bias blocks.1.norm.weight blocks.1.norm.bias \
         blocks.1.extra.weight blocks.1.extra.bias head.weight"
    );
    assert_eq!((model.buffers().len(), &*model.buffers()[3].0), (6, "blocks.1.norm.running_mean"));
    assert_eq!(model.state_dict().len(), 14);
}

#[test]
fn eval_and_train_reach_every_layer() -> Result<()> {
    let mut model = Model::new();
    model.eval();
    assert_eq!((floats(&model.loss()), model.batches()?), (floats(&model.loss()), 0));
    model.train();
    assert_ne!(floats(&model.loss()), floats(&model.loss()));
    assert_eq!(model.batches()?, 2);
    Ok(())
}

#[test]
fn a_frozen_layer_keeps_its_weights_and_passes_gradients_on() -> Result<()> {
    let mut model = Model::new();
    model.blocks[1].extra.freeze();
    let (frozen, below) = (state(&model.blocks[1].extra), floats(&model.blocks[0].norm.weight));
    model.step()?;
    assert_eq!(state(&model.blocks[1].extra), frozen);
    assert_ne!(floats(&model.blocks[0].norm.weight), below);
    model.unfreeze();
    model.step()?;
    assert_ne!(state(&model.blocks[1].extra), frozen);
    Ok(())
}

#[test]
fn a_tied_weight_takes_one_step_with_both_gradients() -> Result<()> {
    let mut model = Model::new();
    model.eval();
    let mut split = Model { head: model.head.untied(), ..model.clone() };
    let before = model.table.weight.detach();
    model.step()?;
    split.step()?;
    assert!(model.is_tied() && !split.is_tied());
    assert_close(&model.head.weight, &floats(&(&*split.head.weight + &*split.table.weight - before)));
    Ok(())
}

#[test]
fn ties_last_through_copies_and_loading() -> Result<()> {
    let (model, mut loaded, mut thawed) = (Model::new(), Model::new(), Model::new().detached());
    let mut weights = model.state_dict();
    weights.remove("head.weight");
    loaded.load_state_dict(&weights)?;
    assert_eq!(state(&loaded), state(&model));
    thawed.unfreeze();
    assert_ne!(model.untied().head.weight.id(), model.head.weight.id());
    for mut copy in [model.untied(), model.to_device(Device::Cpu(1)), model.to_dtype(DType::BF16), loaded, thawed] {
        let before = floats(&copy.head.weight);
        copy.step()?;
        assert!(copy.is_tied() && floats(&copy.head.weight) != before);
    }
    Ok(())
}

#[test]
fn a_detached_model_is_an_untracked_snapshot() -> Result<()> {
    let mut model = Model::new();
    let (snapshot, before) = (model.detached(), state(&model));
    model.step()?;
    assert_eq!(state(&snapshot), before);
    assert!(!snapshot.loss().is_tracked());
    assert_eq!((snapshot.batches()?, model.batches()?), (1, 1));
    Ok(())
}

#[test]
fn to_dtype_casts_floats_alone_and_keeps_identities() {
    let model = Model::new();
    let half = model.to_dtype(DType::F16);
    for (name, value) in half.state_dict() {
        assert_eq!(value.dtype(), if name.ends_with("tracked") { DType::I64 } else { DType::F16 }, "{name}");
    }
    assert_eq!((half.head.weight.id(), half.loss().dtype()), (model.head.weight.id(), DType::F16));
}

#[test]
fn to_dtype_refuses_to_round_weights_to_integers() {
    let error = failure(&Linear::new(2, 2, tested()).to_dtype(DType::I8).weight);
    assert_eq!((error.kind(), error.operation()), (ErrorKind::DType, Some("to_dtype")));
    assert_eq!(error.location().unwrap().file(), file!());
}

#[test]
fn weights_that_do_not_fit_are_named_and_change_nothing() {
    let mut model = Model::new();
    let (before, mut weights) = (state(&model), Model::new().state_dict());
    weights.remove("blocks.0.norm.running_var");
    weights.extend(["stray", "blocks.1.extra.bias"].map(|name| (name.to_string(), wave(&[3], 0, tested()))));
    assert_eq!(
        model.load_state_dict(&weights).unwrap_err().to_string(),
        "the weights do not fit the model: missing blocks.0.norm.running_var; unexpected stray; \
         blocks.1.extra.bias is [3], not [4]"
    );
    assert_eq!(state(&model), before);
}

#[test]
fn batch_norm_weights_need_no_count_of_batches() {
    let mut model = [BatchNorm2d::new(2, tested())];
    let mut weights = model.state_dict();
    weights.remove("0.num_batches_tracked");
    weights.insert("0.running_mean".into(), list(&[1.0, 2.0]));
    model.load_state_dict(&weights).unwrap();
    assert_eq!(floats(&model[0].running_mean.get()), [1.0, 2.0]);
    weights.remove("0.running_var");
    assert!(model.load_state_dict(&weights).unwrap_err().to_string().ends_with("missing 0.running_var"));
}

#[test]
fn tied_weights_may_hold_a_nan() {
    let weight = consort::nn::Param::new(list(&[0.0, 0.0]));
    let mut model = [weight.clone(), weight];
    let stored = list(&[f32::NAN, 1.0]).cast(DType::BF16);
    model.load_state_dict(&["0", "1"].map(|name| (name.into(), stored.clone())).into()).unwrap();
    assert_eq!(floats(&model[1])[1], 1.0);
}
