//! Tracked gradients. The conformance cases compare each operator's second derivatives with PyTorch's; this is the rest.

use consort::custom::CustomOp;
use consort::nn::{KvCache, Linear, Sequential};
use consort::train::{AdamW, Optimizer};
use consort::{AttentionOptions, ConvOptions, Device, ErrorKind, Generator, Reduction, Tensor, get_client, recompute};

use crate::values::{assert_close, close, floats, list, live_bytes, reserved, wave};

/// The Hessian of `sum(f(x)³)` times a direction must be the change of the gradient along it.
#[track_caller]
fn assert_differences_agree(shape: &[usize], f: impl Fn(&Tensor) -> Tensor) {
    let device = reserved(400);
    let direction = wave(shape, 3, device);
    let loss = |x: &Tensor| {
        get_client(device).unwrap().seed(1);
        f(x).pow(3).sum_all()
    };
    let gradient_at = |step: f64| {
        let x = (wave(shape, 0, device) + &direction * step).requires_grad();
        loss(&x).backward().unwrap().get(&x).unwrap().clone()
    };
    let x = wave(shape, 0, device).requires_grad();
    let [grad] = loss(&x).grad([&x]).unwrap();
    assert_close(&grad, &floats(&gradient_at(0.0)));
    let got = floats((grad * &direction).sum_all().backward().unwrap().get(&x).unwrap());
    let want = floats(&((gradient_at(5e-3) - gradient_at(-5e-3)) / 1e-2));
    assert!(want.iter().any(|x| x.abs() > 0.01) && close(&got, &want, 5e-3), "{got:?} is not {want:?}");
}

#[test]
fn operations_that_pytorch_has_no_case_for_agree_with_differences() {
    let dropping = AttentionOptions::default().causal(true).dropout(0.3);
    assert_differences_agree(&[1, 2, 3, 4], |x| x.attention(x, &x.sin(), dropping.clone()));
    assert_differences_agree(&[12], |x| x.dropout(0.4));
    assert_differences_agree(&[6], |x| x.hardsigmoid().masked_fill(&x.gt(0.9), 2));
    assert_differences_agree(&[6], |x| Tensor::cat(&[x.slice(1..4), x.slice(2..).sin()], 0));
    assert_differences_agree(&[6], |x| x.to(Device::Cpu(401)).exp().to(x.device()));
    assert_differences_agree(&[2, 3], |x| x.batch_norm_with(&x.slice(0), &x.slice(1).exp(), None, None, 0.1));
    assert_differences_agree(&[2, 3, 4], |x| {
        x.cross_entropy(&Tensor::arange(0, 8, 1, x.device()).remainder(3).reshape([2, 4]))
    });
    assert_differences_agree(&[1, 1, 2, 2], |x| {
        x.conv_transpose2d(x, None, ConvOptions::default().dilation(2).output_padding(1))
    });
    assert_differences_agree(&[1, 1, 2, 3], |x| {
        let mut cache = KvCache::new();
        drop(cache.append(&x.sin(), x));
        cache.append(x, x).0
    });
}

#[test]
fn users_rules_and_recomputed_blocks_have_second_derivatives() {
    assert_differences_agree(&[5], |x| recompute(&(), &[x], |(), x| x[0].tanh().dropout(0.3) * &x[0]));
    assert_differences_agree(&[5], |x| {
        let input = x.clone();
        x.detach().sin().with_gradient(&[x], move |grad| vec![grad * input.cos()])
    });
    let pair = CustomOp::new("pair", |inputs| Ok(vec![inputs[0].clone(); 2]))
        .decomposition(|x| vec![x[0].sin(), x[0].cos()])
        .gradient(|step| vec![Some(&step.grads[0] * &step.outputs[1] - &step.grads[1] * step.inputs[0].sin())]);
    assert_differences_agree(&[5], |x| {
        let [sine, cosine] = pair.apply(&[x]);
        sine + cosine * 0.5
    });
}

#[test]
fn a_third_derivative_is_a_gradient_of_the_second() {
    let x = list(&[0.3, -1.2]).requires_grad();
    let derivative = |y: Tensor| y.sum_all().grad([&x]).map(|[grad]| grad).unwrap();
    let third = derivative(derivative(derivative(x.tanh())));
    assert_close(&third, &[0.3f32, -1.2].map(|x| x.tanh().powi(2)).map(|t| (1.0 - t) * (6.0 * t - 2.0)));
    assert_close(&derivative(derivative(x.relu() + x.leaky_relu(0.1))), &[0.0, 0.0]);
}

#[test]
fn a_physics_informed_loss_finds_the_sine() {
    let device = reserved(402);
    get_client(device).unwrap().seed(0);
    let mut model =
        Sequential::new().layer(Linear::new(1, 16, device)).function(Tensor::tanh).layer(Linear::new(16, 1, device));
    let mut optimizer = Optimizer::new(AdamW::new(0.03).weight_decay(0.0));
    let x = Tensor::linspace(0.0, 2.0, 16, device).unsqueeze(1).requires_grad();
    for _ in 0..250 {
        let u = model.forward(&x);
        let [slope] = u.sum_all().grad([&x]).unwrap();
        let [curvature] = slope.sum_all().grad([&x]).unwrap();
        let loss = (curvature + &u).pow(2).mean_all() + u.slice(0).pow(2) + (slope.slice(0) - 1).pow(2);
        optimizer.step(&mut model, &loss.backward().unwrap()).unwrap();
    }
    let error = floats(&model.forward(&x).l1_loss(&x.sin(), Reduction::Mean))[0];
    assert!(error < 0.03, "{error}");
}

#[test]
fn grad_takes_any_tracked_input_and_names_one_that_has_no_gradient() {
    let x = list(&[1.0, 2.0]).requires_grad();
    let doubled = &x * 2;
    let loss = (&doubled * &x).sum_all();
    let [for_doubled, for_x, for_itself] = loss.grad([&doubled, &x, &loss]).unwrap();
    assert_eq!([&for_doubled, &for_x, &for_itself].map(floats), [vec![1.0, 2.0], vec![4.0, 8.0], vec![1.0]]);
    for (stranger, cause) in [(x.detach(), "not tracked"), (x.detach().requires_grad(), "not computed from that input")]
    {
        let error = loss.grad([&x, &stranger]).unwrap_err();
        assert!(error.kind() == ErrorKind::Autograd && error.to_string().contains(cause), "{error}");
        assert!(error.to_string().contains("input 1"), "{error}");
    }
    assert!(!loss.backward().unwrap().get(&x).unwrap().is_tracked());
    assert!(loss.grad([&x]).unwrap_err().to_string().contains("released"));
}

#[test]
fn retain_grad_keeps_a_gradient_from_the_middle_even_after_its_use() {
    let x = list(&[1.0, 2.0]).requires_grad();
    let [kept, part, plain] = [&x * 3, x.slice(1..), &x * 5];
    let loss = (kept.pow(2) + &part * 7 + &plain).sum_all();
    kept.retain_grad().and(part.retain_grad()).unwrap();
    let grads = loss.backward().unwrap();
    assert_eq!(
        [&kept, &part, &x].map(|x| floats(grads.get(x).unwrap())),
        [vec![6.0, 12.0], vec![14.0], vec![23.0, 55.0]]
    );
    assert!(grads.get(&plain).is_none());
    assert_eq!(x.detach().retain_grad().unwrap_err().kind(), ErrorKind::Autograd);
}

#[test]
fn a_graph_of_gradients_is_freed_with_its_last_handle() {
    let device = reserved(403);
    let x = Generator::new(0).randn([64, 64], device).requires_grad();
    let layer = Linear::new(64, 64, device);
    layer.forward(&x).wait().unwrap();
    let before = live_bytes(device);
    let [grad] = layer.forward(&x).tanh().softmax(1).exp().sum_all().grad([&x]).unwrap();
    assert!(live_bytes(device) > before + 2 * x.nbytes());
    drop(grad);
    assert_eq!(live_bytes(device), before);
}
