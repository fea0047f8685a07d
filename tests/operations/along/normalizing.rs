use consort::faults::Fault;
use consort::{CrossEntropyOptions, DType, Device, Generator, Reduction, Tensor};

use super::{CPU, FLOATS, assert_exact, assert_near, assert_within, doubles, groups, shape, smooth};
use crate::choices::{Choices, check};

const EPS: f64 = 0.01;

fn log_softmax(x: &Tensor, lines: &[Vec<usize>]) -> Vec<f64> {
    let mut values = doubles(x);
    for line in lines {
        let log_sum = line.iter().map(|&index| values[index].exp()).sum::<f64>().ln();
        line.iter().for_each(|&index| values[index] -= log_sum);
    }
    values
}

fn total(indices: &[usize], term: impl Fn(usize) -> f64) -> f64 {
    indices.iter().map(|&index| term(index)).sum()
}

#[test]
fn softmax_and_its_gradient_are_near_along_any_dimension() {
    check("softmax", 250, |choices| {
        let shape = shape(choices, 3);
        let dim = choices.within(0..=2);
        let dtype = choices.pick(&FLOATS);
        let log = choices.one_in(2);
        let x = smooth(choices, &shape, dtype).requires_grad();
        let y = if log { x.log_softmax(dim) } else { x.softmax(dim) };
        let lines = groups(&shape, &[dim]);
        let expected: Vec<f64> = log_softmax(&x, &lines).into_iter().map(|y| if log { y } else { y.exp() }).collect();
        assert_near(&y, &expected, if log { 1.0 } else { 1e-4 });

        let cotangent = smooth(choices, &shape, dtype);
        let [outputs, mut grad] = [&y, &cotangent].map(doubles);
        for line in &lines {
            let sum = total(line, |i| if log { grad[i] } else { grad[i] * outputs[i] });
            for &i in line {
                grad[i] = if log { grad[i] - outputs[i].exp() * sum } else { outputs[i] * (grad[i] - sum) };
            }
        }
        assert_near(
            y.backward_with(&cotangent).unwrap().get(&x).unwrap(),
            &grad,
            if log { 1.0 } else { 1.0 / shape[dim] as f64 },
        );
    });
}

#[test]
fn small_probabilities_are_accurate_down_to_the_subnormals_and_then_zero() {
    let far = [-132.0, -133.0, -1e4, -1e30, f32::NEG_INFINITY];
    let scores: Vec<f32> = (17_000..110_000).map(|step| step as f32 * -1e-3).chain(far).collect();
    let expected: Vec<f64> = scores.iter().map(|&score| f64::from(score).exp()).collect();
    let x = Tensor::from_slice(&scores, [scores.len(), 1], CPU).pad(&[[0, 0], [0, 1]], 0);
    assert_within(&x.softmax(1).narrow(1, 0, 1), &expected, |expected| 2e-7 * expected + 1e-45);
}

#[test]
fn a_line_with_nan_or_no_finite_peak_is_nan_and_spoils_no_other() {
    for len in [3, 40] {
        let mut scores = vec![0.0; 4 * len];
        scores[1] = f32::NAN;
        scores[len + 1] = f32::INFINITY;
        scores[2 * len..3 * len].fill(f32::NEG_INFINITY);
        let expected = [vec![f64::NAN; 3 * len], vec![1.0 / len as f64; len]].concat();
        let rows = Tensor::from_vec(scores, [4, len], CPU);
        for (x, dim) in [(rows.clone(), 1), (rows.transpose(0, 1).contiguous(), 0)] {
            assert_near(&x.softmax(dim).transpose(dim, 1), &expected, 0.0);
            assert_near(&x.log_softmax(dim).exp().transpose(dim, 1), &expected, 0.0);
        }
    }
}

#[test]
fn cross_entropy_and_its_gradient_are_near_with_dimensions_after_the_classes() {
    check("cross-entropy", 200, |choices| {
        let rank = choices.within(2..=4);
        let shape = shape(choices, rank);
        let label_shape = [&shape[..1], &shape[2..]].concat();
        let dtype = choices.pick(&FLOATS);
        let x = smooth(choices, &shape, dtype).requires_grad();
        let labels = Generator::new(1).randint(-1..shape[1] as i64, &label_shape, CPU);
        let losses =
            x.cross_entropy_with(&labels, CrossEntropyOptions::default().reduction(Reduction::None).ignore_index(-1));
        let cotangent = smooth(choices, &label_shape, dtype);

        let lines = groups(&shape, &[1]);
        let logs = log_softmax(&x, &lines);
        let mut expected = vec![0.0; lines.len()];
        let mut x_grad = vec![0.0; logs.len()];
        for (((line, loss), label), grad) in
            lines.iter().zip(&mut expected).zip(doubles(&labels)).zip(doubles(&cotangent))
        {
            if label >= 0.0 {
                line.iter().for_each(|&index| x_grad[index] = logs[index].exp() * grad);
                x_grad[line[label as usize]] -= grad;
                *loss = -logs[line[label as usize]];
            }
        }
        assert_near(&losses, &expected, 1.0);
        assert_near(losses.backward_with(&cotangent).unwrap().get(&x).unwrap(), &x_grad, 1.0 / shape[1] as f64);
    });
}

/// Checks a norm whose statistics are taken over `dims`, and whose weight and bias run along dimension 1.
fn assert_normalizes(
    choices: &mut Choices,
    shape: &[usize],
    dims: &[usize],
    centered: bool,
    norm: impl Fn(&[Tensor; 3]) -> Tensor,
) {
    let dtype = choices.pick(&FLOATS);
    let inputs = [(shape, dtype), (&shape[1..2], DType::F32), (&shape[1..2], DType::F32)]
        .map(|(shape, dtype)| smooth(choices, shape, dtype).requires_grad());
    let y = norm(&inputs);
    let cotangent = smooth(choices, shape, dtype);
    let grads = y.backward_with(&cotangent).unwrap();

    let [x, weight, bias, grad] = [&inputs[0], &inputs[1], &inputs[2], &cotangent].map(doubles);
    let inner: usize = shape[2..].iter().product();
    let feature = |index: usize| index / inner % shape[1];
    let [mut expected, mut x_grad] = [x.clone(), x.clone()];
    let mut weight_grad = vec![0.0; shape[1]];
    for group in groups(shape, dims) {
        let mean = |term: &dyn Fn(usize) -> f64| total(&group, term) / group.len() as f64;
        let center = if centered { mean(&|i| x[i]) } else { 0.0 };
        let scale = (mean(&|i| (x[i] - center).powi(2)) + EPS).powf(-0.5);
        let unit = |i: usize| (x[i] - center) * scale;
        let weighted = |i: usize| grad[i] * weight[feature(i)];
        let level = if centered { mean(&weighted) } else { 0.0 };
        let along = mean(&|i| weighted(i) * unit(i));
        for &i in &group {
            expected[i] = unit(i) * weight[feature(i)] + if centered { bias[feature(i)] } else { 0.0 };
            x_grad[i] = (weighted(i) - level - unit(i) * along) * scale;
            weight_grad[feature(i)] += grad[i] * unit(i);
        }
    }
    assert_near(&y, &expected, 5.0);
    assert_near(grads.get(&inputs[0]).unwrap(), &x_grad, 5.0);
    assert_near(grads.get(&inputs[1]).unwrap(), &weight_grad, (x.len() / shape[1]) as f64 * 4.0);
}

#[test]
fn layer_and_rms_norm_and_their_gradients_are_near() {
    check("row norms", 120, |choices| {
        let shape = shape(choices, 2);
        let centered = choices.one_in(2);
        assert_normalizes(choices, &shape, &[1], centered, |[x, weight, bias]| match centered {
            true => x.layer_norm(Some(weight), Some(bias), EPS),
            false => x.rms_norm(Some(weight), EPS),
        });
    });
}

#[test]
fn batch_norm_and_its_gradients_are_near_for_planes_of_any_size() {
    check("batch norm", 200, |choices| {
        let mut shape = shape(choices, 3);
        if shape[0] * shape[2] == 1 {
            shape[0] = 2;
        }
        assert_normalizes(choices, &shape, &[0, 2], true, |[x, weight, bias]| {
            x.batch_norm(Some(weight), Some(bias), EPS).0
        });
    });
}

#[test]
fn batch_norm_by_given_statistics_has_the_same_bits_tracked_untracked_and_decomposed() {
    let decomposing = Device::Cpu(171);
    let fault = Fault::no_fused_kernels().inject(decomposing);
    check("batch norm with", 100, |choices| {
        let shape = shape(choices, 3);
        let dtype = choices.pick(&FLOATS);
        let x = smooth(choices, &shape, dtype);
        let numbers = [0; 4].map(|_| smooth(choices, &shape[1..2], dtype));
        let norm = |x: &Tensor| {
            let [mean, variance, weight, bias] = numbers.each_ref().map(|numbers| numbers.to(x.device()));
            x.batch_norm_with(&mean, &variance.abs(), Some(&weight), Some(&bias), EPS)
        };
        let expected = doubles(&norm(&x.requires_grad()));
        assert_exact(&norm(&x), &expected);
        assert_exact(&norm(&x.to(decomposing)), &expected);
    });
    assert!(fault.strikes() > 0, "nothing was decomposed");
}
