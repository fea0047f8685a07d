//! Operators and layers of research code. `benches/research_operators.py` does the same work in PyTorch.

use consort::nn::{Gru, Lstm, Module, RnnOptions};
use consort::{ConvOptions, CrossEntropyOptions, Interpolation, PadMode, PoolOptions, Reduction, Result, Tensor};

use crate::cases::{CPU, IMAGES, MATRIX, integers, randn};
use crate::timer::Timer;

pub(crate) fn run(timer: &mut Timer) -> Result<()> {
    for pass in ["", "_fb"] {
        [functions, losses, images, sequences].iter().try_for_each(|group| group(timer, pass))?;
    }
    timer.case("linspace", [], |[]| Tensor::linspace(0.0, 1.0, 1 << 21, CPU))
}

fn functions(timer: &mut Timer, pass: &str) -> Result<()> {
    let x = randn(MATRIX);
    let mut case =
        |name: &str, function: fn(&Tensor) -> Tensor| timer.case(&format!("{name}{pass}"), [&x], |[x]| function(x));
    case("expm1", Tensor::expm1)?;
    case("tan", Tensor::tan)?;
    case("atan", Tensor::atan)?;
    case("softplus", Tensor::softplus)?;
    case("mish", Tensor::mish)?;
    case("hardsigmoid", Tensor::hardsigmoid)?;
    case("hardswish", Tensor::hardswish)?;
    case("leaky_relu", |x| x.leaky_relu(0.2))?;
    case("elu", |x| x.elu(1.0))?;
    case("logsumexp_0", |x| x.logsumexp(0))?;
    case("logsumexp_1", |x| x.logsumexp(1))?;
    case("l1_norm_1", |x| x.vector_norm(1.0, 1))?;
    case("l2_norm_0", |x| x.vector_norm(2.0, 0))?;
    case("l2_norm_1", |x| x.vector_norm(2.0, 1))?;
    case("l2_norm_all", |x| x.vector_norm(2.0, []))?;
    case("normalize", |x| x.normalize(2.0, 1))?;
    let factors = &x * 0.01 + 1;
    for dim in [0, 1] {
        timer.case(&format!("cumprod_{dim}{pass}"), [&factors], |[x]| x.cumprod(dim))?;
    }
    let mut einsum = |name: &str, equation: &str, [a, b]: [&[usize]; 2]| {
        timer.case(&format!("einsum_{name}{pass}"), [&randn(a), &randn(b)], |[a, b]| Tensor::einsum(equation, &[a, b]))
    };
    einsum("scores", "bqhd,bkhd->bhqk", [&[4, 256, 8, 64]; 2])?;
    einsum("rows", "ij,ij->i", [&MATRIX; 2])?;
    einsum("outer", "bi,bj->bij", [&[128, 128]; 2])
}

fn losses(timer: &mut Timer, pass: &str) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let probabilities = y.softmax(1);
    let labels = integers(1024, [2048]);
    let weights = randn([1024]).abs();
    let plain = CrossEntropyOptions::default();
    let mut case =
        |name: &str, loss: &dyn Fn(&Tensor) -> Tensor| timer.case(&format!("{name}{pass}"), [&x], |[x]| loss(x));
    case("l1_loss", &|x| x.l1_loss(&y, Reduction::Mean))?;
    case("huber_loss", &|x| x.huber_loss(&y, 1.0, Reduction::Mean))?;
    case("kl_div", &|x| x.kl_div(&probabilities, Reduction::BatchMean))?;
    case("ce_weighted", &|x| x.cross_entropy_weighted(&labels, &weights, plain))?;
    case("ce_smoothed", &|x| x.cross_entropy_with(&labels, plain.label_smoothing(0.1)))?;
    case("ce_probabilities", &|x| x.cross_entropy(&probabilities))
}

fn images(timer: &mut Timer, pass: &str) -> Result<()> {
    let large = randn(IMAGES);
    let small = randn([16, 64, 28, 28]);
    let mut case = |name: &str, x: &Tensor, run: &dyn Fn(&Tensor) -> Tensor| {
        timer.case(&format!("{name}{pass}"), [x], |[x]| run(x))
    };
    let modes = [
        ("nearest", Interpolation::Nearest),
        ("bilinear", Interpolation::Linear { align_corners: false }),
        ("bicubic", Interpolation::Cubic { align_corners: false }),
    ];
    for (name, mode) in modes {
        case(&format!("{name}_up"), &small, &|x| x.interpolate([56, 56], mode))?;
        case(&format!("{name}_down"), &large, &|x| x.interpolate([24, 24], mode))?;
    }
    for (name, mode) in [("pad_reflect", PadMode::Reflect), ("pad_replicate", PadMode::Replicate)] {
        case(name, &large, &|x| x.pad_with(&[[0, 0], [0, 0], [2, 2], [2, 2]], mode))?;
    }
    case("pool_ceil", &large, &|x| x.max_pool2d(PoolOptions::new(3).stride(2).ceil_mode(true)))?;
    case("pool_dilated", &large, &|x| x.max_pool2d(PoolOptions::new(3).stride(2).padding(1).dilation(2)))?;

    for (name, x) in [("group_norm", &large), ("group_norm_8x8", &randn([64, 256, 8, 8]))] {
        let [weight, bias] = [[x.shape()[1]]; 2].map(randn);
        timer.case(&format!("{name}{pass}"), [x, &weight, &bias], |[x, w, b]| {
            x.group_norm(32, Some(w), Some(b), 1e-5)
        })?;
    }
    let doubling = ConvOptions::default().stride(2);
    for (kernel, options) in [(2, doubling), (4, doubling.padding(1))] {
        let inputs = [&small, &randn([64, 32, kernel, kernel]), &randn([32])];
        timer.case(&format!("conv_transpose_{kernel}{pass}"), inputs, |[x, w, b]| {
            x.conv_transpose2d(w, Some(b), options)
        })?;
    }
    timer.case(&format!("conv_transpose_1d{pass}"), [&randn([4, 128, 1000]), &randn([128, 64, 16])], |[x, weight]| {
        x.conv_transpose1d(weight, None, ConvOptions::default().stride(8).padding(4))
    })
}

fn sequences(timer: &mut Timer, pass: &str) -> Result<()> {
    for (batch, width) in [(32, 256), (8, 64)] {
        let x = randn([batch, 64, width]);
        let mut layers =
            (Lstm::new(width, width, RnnOptions::default(), CPU), Gru::new(width, width, RnnOptions::default(), CPU));
        if pass.is_empty() {
            layers.freeze();
        }
        timer.case(&format!("lstm_{width}{pass}"), [&x], |[x]| layers.0.forward(x, None, None).0)?;
        timer.case(&format!("gru_{width}{pass}"), [&x], |[x]| layers.1.forward(x, None, None).0)?;
    }
    Ok(())
}
