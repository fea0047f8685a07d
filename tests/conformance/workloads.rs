//! Seeded work for every family of CPU kernels, large enough to be split between threads.

#[path = "../operations/quantization/tiling.rs"]
mod tiling;

use consort::library::FileLibrary;
use consort::{
    AttentionOptions, ConvOptions, DType, Device, Generator, PoolOptions, Reduction, RopeLayout, Slice, Tensor,
};

use crate::Outcome;

type Function = fn(&[Tensor]) -> Tensor;

/// Odd sizes, so that tiles and vectors leave remainders.
const MATRIX: &[usize] = &[517, 643];
const ROW: &[usize] = &[643];
const LONG: &[usize] = &[400_009];
const IMAGES: &[usize] = &[5, 12, 67, 71];
const QUERIES: &[usize] = &[2, 6, 261, 40];
const KEYS: &[usize] = &[2, 3, 389, 40];

/// A name, the shapes of normally distributed inputs, and what to compute from them.
const WORKLOADS: &[(&str, &[&[usize]], Function)] = &[
    ("exponentials", &[LONG], |x| x[0].exp() + x[0].tanh() + x[0].sigmoid() + x[0].erf()),
    ("logarithms", &[LONG], |x| x[0].abs().log() + x[0].abs().log1p() + x[0].abs().sqrt() + x[0].abs().rsqrt()),
    ("waves", &[LONG], |x| (&x[0] * 50).sin() + x[0].cos() + x[0].round() + x[0].floor() * x[0].sign()),
    ("activations", &[LONG], |x| x[0].gelu() + x[0].gelu_tanh() + x[0].silu() + x[0].relu()),
    ("broadcasts", &[MATRIX, ROW], |x| (&x[0] * &x[1] - &x[1]) / &x[0] + x[0].maximum(&x[1])),
    ("powers", &[LONG, LONG], |x| x[0].abs().pow(&x[1]) + x[0].remainder(&x[1])),
    ("select", &[MATRIX, ROW], |x| x[0].gt(&x[1]).where_cond(&x[0], &x[1])),
    ("integers", &[MATRIX], |x| ((&x[0] * 100).cast(DType::I32) * 7).remainder(13).bitwise_xor(5).sum(0)),
    ("transpose", &[MATRIX], |x| x[0].transpose(0, 1).contiguous()),
    ("join", &[MATRIX, MATRIX], |x| Tensor::cat(x, 1).pad(&[[1, 2], [3, 0]], 1).flip(1).tril(5)),
    ("assign", &[MATRIX, &[517, 322]], |x| x[0].clone().slice_assign((.., Slice::stepped(.., 2)), &x[1])),
    ("sum of all", &[LONG], |x| x[0].sum_all()),
    ("sum of rows", &[MATRIX], |x| x[0].sum(1)),
    ("mean of columns", &[MATRIX], |x| x[0].mean(0)),
    ("variance", &[IMAGES], |x| x[0].var([0, 2], 1.0)),
    ("extremes", &[MATRIX], |x| x[0].amax_keepdim(0) + x[0].amin_keepdim(1) + x[0].amax_all()),
    ("positions", &[MATRIX], |x| Tensor::cat(&[x[0].argmax(0), x[0].reshape(-1).argmin_keepdim(0)], 0)),
    ("running sums", &[MATRIX], |x| x[0].cumsum(0) + x[0].cumsum(1)),
    ("long running sum", &[LONG], |x| x[0].cumsum(0)),
    ("sort", &[MATRIX], |x| x[0].sort(0, false).0),
    ("topk", &[MATRIX], |x| x[0].topk(9, 1).0),
    ("gather", &[MATRIX, MATRIX], |x| x[0].gather(1, &indices(&x[1], 643))),
    ("scatter", &[MATRIX, MATRIX], |x| x[0].scatter_add(0, &indices(&x[1], 517), &x[1])),
    ("embedding", &[MATRIX, &[701]], |x| x[0].embedding(&indices(&x[1], 517))),
    ("matmul", &[MATRIX, &[643, 259]], |x| x[0].matmul(&x[1])),
    ("deep matmul", &[&[7, 40_001], &[40_001, 9]], |x| x[0].matmul(&x[1])),
    ("matrix by vector", &[MATRIX, ROW], |x| x[0].matmul(&x[1])),
    ("batched matmul", &[IMAGES, &[12, 71, 33]], |x| x[0].matmul(&x[1])),
    ("linear", &[&[131, 643], MATRIX, &[517]], |x| x[0].linear(&x[1], Some(&x[2]))),
    ("softmax", &[MATRIX], |x| x[0].softmax(1) + x[0].log_softmax(0)),
    ("layer norm", &[MATRIX, ROW, ROW], |x| x[0].layer_norm(Some(&x[1]), Some(&x[2]), 1e-5)),
    ("rms norm", &[MATRIX, ROW], |x| x[0].rms_norm(Some(&x[1]), 1e-6)),
    ("batch norm", &[IMAGES, &[12], &[12]], |x| x[0].batch_norm(Some(&x[1]), Some(&x[2]), 1e-5).0),
    ("cross-entropy", &[MATRIX, &[517]], |x| x[0].cross_entropy(&indices(&x[1], 643))),
    ("binary cross-entropy", &[LONG, LONG], |x| x[0].sigmoid().binary_cross_entropy(&x[1].sigmoid(), Reduction::Mean)),
    ("conv", &[IMAGES, &[14, 12, 3, 3], &[14]], |x| x[0].conv2d(&x[1], Some(&x[2]), ConvOptions::default().padding(1))),
    ("wide conv", &[&[3, 64, 23, 19], &[72, 64, 3, 3]], |x| {
        x[0].conv2d(&x[1], None, ConvOptions::default().padding(1))
    }),
    ("grouped conv", &[IMAGES, &[12, 2, 5, 3]], |x| x[0].conv2d(&x[1], None, ConvOptions::default().groups(6))),
    ("max pool", &[IMAGES], |x| x[0].max_pool2d(PoolOptions::new(3).stride(2).padding(1))),
    ("halving pool", &[IMAGES], |x| (0..5).fold(x[0].clone(), |x, _| x.max_pool2d(2))),
    ("average pool", &[IMAGES], |x| x[0].avg_pool2d(PoolOptions::new(3).stride(1)).adaptive_avg_pool2d([7, 9])),
    ("attention", &[QUERIES, KEYS, KEYS], |x| x[0].attention(&x[1], &x[2], AttentionOptions::default().causal(true))),
    ("masked attention", &[QUERIES, KEYS, KEYS, &[261, 389]], |x| {
        x[0].attention(&x[1], &x[2], AttentionOptions::default().mask(&x[3]))
    }),
    ("rope", &[&[4, 8, 261, 40], &[261, 20], &[261, 20]], |x| {
        x[0].rope(&x[1], &x[2], RopeLayout::Halves).rope(&x[1], &x[2], RopeLayout::Interleaved)
    }),
    ("dropout", &[LONG], |x| Generator::new(3).dropout(&x[0], 0.3)),
    ("uniform", &[LONG], |x| Generator::new(4).rand(LONG, x[0].device())),
    ("permutation", &[LONG], |x| Generator::new(5).randperm(x[0].numel(), x[0].device())),
];

/// Indices below `count` that repeat often.
fn indices(values: &Tensor, count: usize) -> Tensor {
    (values.detach() * 1000).cast(DType::I64).remainder(count)
}

/// Passes each workload's name, and its output followed by its gradients, to `visit`.
pub(crate) fn for_each(device: Device, mut visit: impl FnMut(&str, &[Tensor]) -> Outcome<()>) -> Outcome<()> {
    let generator = Generator::new(1);
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (name, shapes, function) in WORKLOADS {
            let input = |shape| generator.randn(shape, device).cast(dtype).requires_grad();
            let inputs: Vec<Tensor> = shapes.iter().map(input).collect();
            let mut results = vec![function(&inputs)];
            if results[0].is_tracked() {
                let gradients = results[0].backward_with(&generator.randn(results[0].shape(), device).cast(dtype))?;
                results.extend(inputs.iter().filter_map(|input| gradients.get(input).cloned()));
            }
            visit(&format!("{name} in {dtype}"), &results)?;
        }
    }
    let file = FileLibrary::open("tests/fixtures/formats.gguf", device)?;
    let mut matrices = Vec::new();
    for name in ["q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"] {
        matrices.push((name, tiling::tiled(&file.tensor(name)?, [517, 512])));
    }
    let file = FileLibrary::open("tests/fixtures/low-bit.gguf", device)?;
    for name in ["q2_k", "q3_k", "iq4_nl", "iq4_xs", "mxfp4"] {
        matrices.push((name, tiling::tiled(&file.tensor(name)?, [517, 512])));
    }
    for name in ["q8_0", "q4_0", "int4-b32-f16", "nvfp4"] {
        matrices.push((name, generator.randn([517, 512], device).quantize(name.parse()?)));
    }
    for (name, matrix) in matrices {
        let products = [1, 3, 37].map(|rows| generator.randn([rows, 512], device).linear(&matrix, None));
        visit(&format!("products with {name}"), &products)?;
    }
    Ok(())
}
