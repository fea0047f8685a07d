//! Fused kernels agree with their decompositions, in values and gradients.

use consort::faults::Fault;
use consort::nn::Param;
use consort::train::{AdamW, Optimizer, Sgd};
use consort::{AttentionOptions, ConvOptions, CrossEntropyOptions, Device, PoolOptions, Reduction, RopeLayout, Tensor};

use crate::choices::{Choices, check};
use crate::values::{close, floats, tested, wave};

/// One run of a property on one device.
struct Trial {
    choices: Choices,
    device: Device,
    leaves: Vec<Tensor>,
}

impl Trial {
    /// A tracked input, which may be a strided view.
    fn input(&mut self, shape: &[usize]) -> Tensor {
        let x = self.choices.floats(shape, self.device);
        let x = if self.choices.one_in(3) { x.transpose(0, -1).contiguous().transpose(0, -1) } else { x };
        self.leaves.push(x.requires_grad());
        self.leaves[self.leaves.len() - 1].clone()
    }

    fn optional(&mut self, shape: &[usize]) -> Option<Tensor> {
        self.choices.one_in(2).then(|| self.input(shape))
    }
}

/// Compares the result of `compute` and the gradient of each input, on the device under test and decomposed on a CPU.
/// `number` names that CPU device, which no other test may use.
fn agree(name: &str, number: u32, compute: impl Fn(&mut Trial) -> Tensor) {
    let devices = [tested(), Device::Cpu(number)];
    let fault = Fault::no_fused_kernels().inject(devices[1]);
    check(name, 40, |choices| {
        let [fused, decomposed] = devices.map(|device| {
            let mut trial = Trial { choices: choices.fork(), device, leaves: Vec::new() };
            let y = compute(&mut trial);
            let mut results = vec![floats(&y)];
            if !trial.leaves.is_empty() {
                let grads = y.backward_with(&wave(y.shape(), 1, device)).unwrap();
                results.extend(trial.leaves.iter().map(|leaf| floats(grads.get(leaf).unwrap())));
            }
            results
        });
        for (number, (fused, decomposed)) in fused.iter().zip(&decomposed).enumerate() {
            assert!(close(fused, decomposed, 1e-4), "result {number}: {fused:?} against {decomposed:?}");
        }
    });
    assert!(fault.strikes() > 0, "nothing was decomposed");
}

#[test]
fn linear_agrees() {
    agree("linear", 100, |t| {
        let [rows, inputs, outputs] = t.choices.sizes(0..=20);
        t.input(&[2, rows, inputs]).linear(&t.input(&[outputs, inputs]), Some(&t.input(&[outputs])))
    });
}

#[test]
fn softmax_agrees() {
    agree("softmax", 102, |t| {
        let (shape, dim) = (t.choices.sizes::<3>(1..=19), t.choices.within(0..=2));
        if t.choices.one_in(2) { t.input(&shape).softmax(dim) } else { t.input(&shape).log_softmax(dim) }
    });
}

#[test]
fn norms_agree() {
    agree("norms", 104, |t| {
        let ([rows, width], eps) = (t.choices.sizes(1..=40), t.choices.pick(&[1e-3, 0.1]));
        let (x, weight) = (t.input(&[2, rows, width]), t.optional(&[width]));
        match t.choices.within(0..=2) {
            0 => x.layer_norm(weight.as_ref(), t.optional(&[width]).as_ref(), eps),
            1 => x.rms_norm(weight.as_ref(), eps),
            _ => {
                let (y, mean, variance) =
                    x.transpose(1, 2).batch_norm(weight.as_ref(), t.optional(&[width]).as_ref(), eps);
                y + (mean + variance).unsqueeze(1)
            }
        }
    });
}

#[test]
fn cross_entropy_agrees() {
    agree("cross_entropy", 106, |t| {
        let [rows, classes] = t.choices.sizes(2..=30);
        let labels = (0..rows).map(|row| if row == 0 { 0 } else { t.choices.within(0..=classes - 1) as i64 });
        let labels = Tensor::from_vec(labels.collect(), [rows], t.device);
        let options = CrossEntropyOptions::default()
            .reduction(t.choices.pick(&[Reduction::Mean, Reduction::Sum, Reduction::None]))
            .ignore_index(t.choices.pick(&[-100, 1]));
        match t.choices.one_in(2) {
            true => t.input(&[rows, classes]).cross_entropy_with(&labels, options),
            false => t.input(&[1, classes, rows]).cross_entropy_with(&labels.unsqueeze(0), options),
        }
    });
}

#[test]
fn attention_agrees() {
    agree("attention", 108, |t| {
        let ([batch, shared, group], [width, value_width]) = (t.choices.sizes(1..=2), t.choices.sizes(1..=9));
        let [queries, keys] = [(); 2].map(|()| t.choices.pick(&[1, 2, 5, 17, 70, 0]));
        let (heads, mut options) = (shared * group, AttentionOptions::default().causal(t.choices.one_in(2)));
        let mask = t.choices.pick(&[vec![queries, keys], vec![batch, 1, 1, keys], vec![heads, queries, 1]]);
        match t.choices.within(0..=3) {
            0 => options = options.mask(&t.input(&mask)),
            1 => options = options.mask(&t.choices.floats(&mask, t.device).gt(0)),
            2 => options = options.scale(0.7),
            _ => {}
        }
        let (key, value) = (t.input(&[batch, shared, keys, width]), t.input(&[batch, shared, keys, value_width]));
        t.input(&[batch, heads, queries, width]).attention(&key, &value, options)
    });
}

#[test]
fn rope_agrees() {
    agree("rope", 110, |t| {
        let ([heads, length, pairs], layout) =
            (t.choices.sizes(1..=9), t.choices.pick(&[RopeLayout::Halves, RopeLayout::Interleaved]));
        t.input(&[heads, length, 2 * pairs]).rope(&t.input(&[length, pairs]), &t.input(&[length, pairs]), layout)
    });
}

#[test]
fn convolution_agrees() {
    agree("convolution", 112, |t| {
        let ([batch, groups, depth, filters], [height, width]) = (t.choices.sizes(1..=3), t.choices.sizes(5..=11));
        let [rows, columns] = t.choices.sizes(1..=3);
        let options = ConvOptions::default()
            .groups(groups)
            .stride(t.choices.sizes::<2>(1..=3))
            .padding(t.choices.sizes::<2>(0..=3))
            .dilation(t.choices.sizes::<2>(1..=2));
        let (weight, bias) = (t.input(&[groups * filters, depth, rows, columns]), t.optional(&[groups * filters]));
        t.input(&[batch, groups * depth, height, width]).conv2d(&weight, bias.as_ref(), options)
    });
}

#[test]
fn pooling_agrees() {
    agree("pooling", 114, |t| {
        let (kernel, [height, width]) = (t.choices.sizes::<2>(1..=4), t.choices.sizes(4..=11));
        let padding = kernel.map(|size| t.choices.within(0..=size / 2));
        let window = PoolOptions::new(kernel).stride(t.choices.sizes::<2>(1..=3)).padding(padding);
        let x = t.input(&[2, 3, height, width]);
        match t.choices.within(0..=3) {
            0 => x.max_pool2d(window),
            // Ties go to the same pixel.
            1 => x.relu().max_pool2d(window) + x.avg_pool2d(window),
            2 => x.avg_pool2d(window),
            _ => x.adaptive_avg_pool2d(t.choices.sizes::<2>(1..=13)),
        }
    });
}

#[test]
fn pooling_by_halves_agrees() {
    agree("pooling by halves", 115, |t| {
        let [height, width] = [t.choices.within(2..=5), t.choices.within(2..=40)];
        t.input(&[1, 2, height, width]).relu().max_pool2d(2)
    });
}

#[test]
fn optimizers_agree() {
    agree("optimizers", 116, |t| {
        let (rate, decay) = (t.choices.pick(&[0.1, 0.003]), t.choices.pick(&[0.0, 0.1]));
        let momentum = t.choices.pick(&[0.0, 0.9]);
        let mut optimizer = match t.choices.within(0..=1) {
            0 => Optimizer::new(Sgd::new(rate).weight_decay(decay).momentum(momentum).nesterov(t.choices.one_in(2))),
            _ => Optimizer::new(AdamW::new(rate).weight_decay(decay).betas(momentum, 0.99)),
        };
        let mut params = t.choices.sizes::<3>(0..=70).map(|size| Param::new(t.choices.floats(&[size], t.device)));
        let joined = |params: &[Param; 3]| Tensor::cat(&params.each_ref().map(|param| Tensor::clone(param)), 0);
        for _ in 0..3 {
            let grads = joined(&params).sin().sum_all().backward().unwrap();
            optimizer.step(&mut params, &grads).unwrap();
        }
        joined(&params)
    });
}

#[test]
fn group_norm_agrees() {
    agree("group_norm", 420, |t| {
        let [samples, groups, members] = t.choices.sizes(1..=4);
        let len = t.choices.within(3..=300);
        let [weight, bias] = [(); 2].map(|()| t.optional(&[groups * members]));
        t.input(&[samples, groups * members, len]).group_norm(groups, weight.as_ref(), bias.as_ref(), 1e-3)
    });
}

#[test]
fn cumprod_agrees() {
    agree("cumprod", 421, |t| {
        let (shape, dim) = (t.choices.sizes::<3>(1..=19), t.choices.within(0..=2));
        t.input(&shape).tanh().cumprod(dim)
    });
}
