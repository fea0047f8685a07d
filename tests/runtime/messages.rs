//! What errors say about common mistakes.

use consort::nn::Linear;
use consort::train::{DataParallel, Optimizer, Sgd, Shard};
use consort::{AttentionOptions, DType, Device, Error, ErrorKind, Tensor};

use crate::harness::*;

const CPU: Device = Device::Cpu(0);

#[test]
fn a_panic_on_the_shape_of_a_failed_tensor_comes_with_its_error() {
    if role().is_some() {
        let x = Tensor::rand([2, 3], CPU);
        let y = x.matmul(&x).relu();
        return assert_eq!(y.shape().len() + y.shape()[1], 0);
    }
    let (status, output) = rerun("index", &[]);
    assert!(!status.success() && output.matches("matmul: the inner sizes 3 and 2 differ").count() == 1, "{output}");
}

#[test]
fn an_evaluation_may_return_its_error() {
    let trainer = DataParallel::new(Linear::new(3, 1, CPU), Sgd::new(0.1), &[CPU]).unwrap();
    let evaluate = |width: usize| {
        trainer.evaluate(&Tensor::rand([2, width], CPU), |model, shard| {
            let outputs = model.forward(&shard.batch);
            let [rows, _] = outputs.dims()?;
            Ok(outputs.reshape(rows))
        })
    };
    assert_eq!(evaluate(3).unwrap().shape(), [2]);
    assert_eq!(evaluate(4).unwrap_err().operation(), Some("linear"));
    // Programs that name the type of the batch still compile.
    assert!(trainer.evaluate::<Tensor>(&Tensor::rand([2, 3], CPU), |model, shard| model.forward(&shard.batch)).is_ok());
}

#[test]
fn a_gradient_that_is_not_finite_comes_with_the_way_to_find_its_operation() {
    let log_of_zero = |model: &Linear, x: &Tensor| (model.forward(x) * 0.0).log().mean_all();
    let x = Tensor::rand([2, 3], CPU);
    let mut model = Linear::new(3, 1, CPU);
    let mut trainer = DataParallel::new(model.clone(), Sgd::new(0.1), &[CPU]).unwrap().skip_limit(2);
    let mut step = || trainer.step(&x, |model, shard: &Shard<Tensor>| log_of_zero(model, &shard.batch));
    assert_mentions(step().unwrap().skipped.unwrap(), &["not finite", "CONSORT_CHECK=nan"]);
    assert_mentions(step().unwrap_err(), &["at step 2", "CONSORT_CHECK=nan"]);
    let grads = log_of_zero(&model, &x).backward().unwrap();
    let error = Optimizer::new(Sgd::new(0.1)).clip_norm(1.0).step(&mut model, &grads).unwrap_err();
    assert_mentions(error, &["CONSORT_CHECK=nan"]);
}

#[test]
fn recurrent_state_that_is_not_detached_is_told_to_be() {
    let cell = Linear::new(2, 2, CPU);
    let state = cell.forward(&Tensor::rand([1, 2], CPU)).tanh();
    state.sum_all().backward().unwrap();
    let text = cell.forward(&state).sum_all().backward().unwrap_err().to_string();
    assert!(text.find("`detach`").is_some_and(|detach| Some(detach) < text.find("`backward_retaining`")), "{text}");
}

#[test]
fn an_integer_mask_is_told_to_become_bool() {
    let x = Tensor::rand([1, 1, 2, 4], CPU);
    let mask = Tensor::ones([2, 2], DType::I64, CPU);
    let error = x.attention(&x, &x, AttentionOptions::default().mask(&mask)).wait().unwrap_err();
    assert_mentions(&error, &["mask", "i64", "`bool`"]);
    assert!(!error.to_string().contains("needs floats"), "{error}");
}

#[test]
fn an_error_never_controls_the_terminal() {
    let error = Error::new(ErrorKind::File, "a\u{1b}[2Jb\u{202e}c\rd\u{9b}\u{2066} é中 \"\\\nnext");
    assert_eq!(error.to_string(), "a\\u{1b}[2Jb\\u{202e}c\\rd\\u{9b}\\u{2066} é中 \"\\\nnext");
}
