//! Each engine against the CPU's, at sizes where kernels take several passes and on values where devices differ.
//!
//! The CPU itself is compared with a sample of libtorch's results, kept in `tests/fixtures/agreement`, or with `f64`.
//! `CONSORT_RECORD_AGREEMENT=1 cargo test --features tch --test runtime agreement::` writes the samples again.

use std::collections::BTreeMap;

use consort::library::safetensors;
use consort::{AttentionOptions, ConvOptions, DType, Device, Generator, PoolOptions, Tensor, get_client};

use crate::harness::*;

const CPU: Device = Device::Cpu(96);
/// How many elements of each result are recorded.
const SAMPLES: usize = 64;

/// Makes the same inputs on any device.
struct Inputs(Device, Generator);

impl Inputs {
    fn noise(&self, shape: &[usize]) -> Tensor {
        self.1.randn(shape, Device::Cpu(0)).to(self.0)
    }

    fn integers(&self, bound: i64, shape: &[usize]) -> Tensor {
        self.1.randint(0..bound, shape, Device::Cpu(0)).to(self.0)
    }

    /// The result, and the gradient of each input.
    fn with_gradients<const N: usize>(&self, shapes: [&[usize]; N], f: impl Fn(&[Tensor; N]) -> Tensor) -> Vec<Tensor> {
        let inputs = shapes.map(|shape| self.noise(shape).requires_grad());
        let y = f(&inputs);
        let grads = y.backward_with(&self.noise(y.shape()).cast(y.dtype())).unwrap();
        [y].into_iter().chain(inputs.iter().map(|input| grads.get(input).unwrap().clone())).collect()
    }
}

/// The devices under test that are not the CPU.
fn other_engines() -> Vec<Device> {
    engines().into_iter().filter(|device| !matches!(device, Device::Cpu(_))).collect()
}

fn integers(x: &Tensor) -> Vec<i64> {
    x.cast(DType::I64).to_vec().unwrap()
}

/// A float may be off by `tolerance` times its size plus the tensor's mean size; other values must be exact.
#[track_caller]
fn assert_alike(got: &Tensor, want: &Tensor, tolerance: f32, what: &str) {
    assert_eq!((got.shape(), got.dtype()), (want.shape(), want.dtype()), "{what}");
    let [got, want] = [got, want].map(|x| x.detach().to(Device::Cpu(0)));
    if !want.dtype().is_float() {
        let wrong = integers(&got).into_iter().zip(integers(&want)).enumerate().find(|(_, (a, b))| a != b);
        return assert_eq!(wrong, None, "{what}");
    }
    let [got, want] = [got, want].map(|x| floats(&x.cast(DType::F32)));
    let scale = want.iter().map(|x| x.abs()).filter(|x| x.is_finite()).sum::<f32>() / want.len() as f32;
    let close = |a: f32, b: f32| {
        a == b || (a - b).abs() <= tolerance * (b.abs() + scale) && b.is_finite() || a.is_nan() && b.is_nan()
    };
    assert_eq!(got.iter().zip(&want).enumerate().find(|(_, (a, b))| !close(**a, **b)), None, "{what}");
}

/// Some elements from all over a result, and then a figure that all have a part in: the mean size, or a checksum.
fn sample(result: &Tensor) -> Tensor {
    fn spread<T: Copy>(values: &[T], figure: T) -> Vec<T> {
        let count = SAMPLES.min(values.len());
        (0..count).map(|i| values[i * (values.len() - 1) / (count - 1).max(1)]).chain([figure]).collect()
    }
    let result = result.detach().to(CPU);
    if result.dtype().is_float() {
        let values = floats(&result.cast(DType::F32));
        let mean_size = values.iter().map(|x| f64::from(x.abs())).sum::<f64>() / values.len() as f64;
        return vector(&spread(&values, mean_size as f32), CPU);
    }
    let values = integers(&result);
    let checksum = values.iter().fold(0i64, |sum, &x| sum.wrapping_mul(31).wrapping_add(x));
    let samples = spread(&values, checksum);
    Tensor::from_slice(&samples, [samples.len()], CPU)
}

/// `name` is that of the recorded samples.
#[track_caller]
fn agree(name: &str, tolerance: f32, compute: impl Fn(Inputs) -> Vec<Tensor>) {
    let on = |device| compute(Inputs(device, Generator::new(1)));
    let samples = |results: &[Tensor]| -> BTreeMap<String, Tensor> {
        results.iter().enumerate().map(|(number, result)| (number.to_string(), sample(result))).collect()
    };
    let path = format!("tests/fixtures/agreement/{name}.safetensors");
    if std::env::var_os("CONSORT_RECORD_AGREEMENT").is_some() {
        safetensors::save(&path, &samples(&on(Device::TchCpu))).unwrap();
    }
    let wanted = on(CPU);
    let recorded = safetensors::load(&path, CPU).unwrap();
    assert_eq!(recorded.len(), wanted.len());
    for (number, got) in samples(&wanted) {
        assert_alike(&got, &recorded[&number], tolerance, &format!("the CPU against libtorch, result {number}"));
    }
    for device in other_engines() {
        for (number, (got, want)) in on(device).iter().zip(&wanted).enumerate() {
            assert_alike(got, want, tolerance, &format!("{device}, result {number}"));
        }
    }
}

#[test]
fn long_reductions_and_scans_agree() {
    agree("reductions", 1e-4, |make| {
        let (long, tall, ties) =
            (make.noise(&[3_000_001]) + 0.5, make.noise(&[9001, 70]), make.integers(50, &[3, 40_000]));
        let mut results = vec![long.sum_all(), long.mean_all(), long.amax(0), long.argmin(0), long.cumsum(0)];
        results.extend([tall.sum(0), tall.argmax(0), tall.cumsum(0), tall.transpose(0, 1).sum(1), tall.amin(1)]);
        results.extend([
            ties.argmax(1),
            ties.sum(1),
            ties.cumsum(1),
            ties.cast(DType::U8).sum_all(),
            ties.gt(48).any(0),
        ]);
        results
    });
}

#[test]
fn long_sorts_and_scatters_agree() {
    agree("sorts", 1e-4, |make| {
        let (ties, wide) = (make.integers(300, &[2, 5003]), make.noise(&[1001, 3]));
        let sorted = [ties.sort(1, false), ties.sort(1, true), wide.sort(0, true), ties.topk(70, 1), wide.topk(5, 0)];
        let mut results: Vec<Tensor> = sorted.into_iter().flat_map(<[Tensor; 2]>::from).collect();
        for bound in [1, 1000] {
            let (places, values) = (make.integers(bound, &[70_000]), make.noise(&[70_000, 2]));
            results.push(make.noise(&[1000, 2]).index_add(0, &places, &values));
        }
        results.push(make.noise(&[300, 7]).scatter_add(0, &make.integers(300, &[900, 7]), &make.noise(&[900, 7])));
        results
    });
}

#[test]
fn products_of_every_proportion_agree() {
    agree("products", 1e-4, |make| {
        let shapes = [[1, 3000, 70], [70, 3000, 1], [9, 600_000, 5], [130, 77, 65], [1030, 9, 1025], [3, 5, 40_000]];
        let product = |[m, k, n]: [usize; 3]| make.with_gradients([&[m, k], &[k, n]], |[a, b]| a.matmul(b));
        let mut results = shapes.map(product).concat();
        results.extend(make.with_gradients([&[2, 1, 33, 20], &[3, 20, 17]], |[a, b]| a.matmul(b)));
        results.push(make.integers(1 << 40, &[20, 300]).matmul(&make.integers(1 << 41, &[300, 30])));
        results
    });
}

#[test]
fn half_precision_products_agree() {
    for (dtype, tolerance) in [(DType::F16, 2e-3), (DType::BF16, 2e-2)] {
        agree(&format!("{dtype}-products"), tolerance, |make| {
            let linear = |[x, w, b]: &[Tensor; 3]| x.cast(dtype).linear(&w.cast(dtype), Some(&b.cast(dtype)));
            let batched = |[a, b]: &[Tensor; 2]| a.cast(dtype).matmul(&b.cast(dtype).narrow(1, 1, 48));
            [
                make.with_gradients([&[70, 300], &[40, 300], &[40]], linear),
                make.with_gradients([&[3, 32, 64], &[64, 50]], batched),
            ]
            .concat()
        });
    }
}

/// CUDA multiplies these in padded copies.
#[test]
fn large_half_precision_products_with_odd_sides_agree() {
    agree("odd-products", 2e-2, |make| {
        make.with_gradients([&[1025, 1027], &[2049, 1027], &[2049]], |inputs| {
            let [x, weight, bias] = inputs.each_ref().map(|x| x.cast(DType::BF16));
            x.linear(&weight, Some(&bias))
        })
    });
}

#[test]
fn batch_norms_of_every_proportion_agree() {
    agree("batch-norms", 2e-4, |make| {
        let normalize = |shape: [usize; 3]| {
            make.with_gradients([&shape, &shape[1..2], &shape[1..2]], |[x, weight, bias]| {
                // The mean is large, and differs from one part of a channel to the next.
                let trend = Tensor::linspace(100.0, 104.0, shape[0], make.0).reshape([shape[0], 1, 1]);
                (x + trend).batch_norm(Some(weight), Some(bias), 1e-5).0
            })
        };
        [[130, 5, 49], [3, 2, 8196], [5000, 3, 1], [33, 33, 1], [9, 1030, 36], [5, 7, 12]].map(normalize).concat()
    });
}

#[test]
fn a_large_mean_costs_batch_norms_variance_no_accuracy() {
    let x = Inputs(CPU, Generator::new(1)).noise(&[40, 500]) + 1e4;
    let want = (&x - 1e4).batch_norm(None, None, 1e-5).2;
    // libtorch promises no such thing.
    for device in engines().into_iter().filter(|device| !get_client(*device).unwrap().name().contains("libtorch")) {
        assert_alike(&x.to(device).batch_norm(None, None, 1e-5).2, &want, 2e-5, &device.to_string());
    }
}

#[test]
fn convolutions_and_large_pools_agree() {
    agree("convolutions", 1e-4, |make| {
        let plain = ConvOptions::default().padding(1);
        [
            make.with_gradients([&[8, 6, 28, 28], &[20, 6, 3, 3], &[20]], |[x, w, b]| x.conv2d(w, Some(b), plain)),
            make.with_gradients([&[3, 12, 19, 17], &[14, 6, 3, 2]], |[x, w]| {
                x.conv2d(w, None, plain.groups(2).stride(2).dilation(2))
            }),
            make.with_gradients([&[4, 8, 20, 20], &[8, 1, 3, 3]], |[x, w]| x.conv2d(w, None, plain.groups(8))),
            make.with_gradients([&[1, 2, 300, 300]], |[x]| (x + 1).adaptive_avg_pool2d(1)),
            make.with_gradients([&[1, 2, 300, 300]], |[x]| x.max_pool2d(PoolOptions::new(290).stride(10))),
        ]
        .concat()
    });
}

#[test]
fn wide_rows_agree() {
    agree("rows", 1e-4, |make| {
        let rows = |[rows, width]: [usize; 2]| {
            let labels = make.integers(width as i64, &[rows]);
            [
                make.with_gradients([&[rows, width]], |[x]| x.log_softmax(1)),
                make.with_gradients([&[rows, width]], |[x]| x.cross_entropy(&labels)),
                make.with_gradients([&[rows, width], &[width], &[width]], |[x, w, b]| {
                    x.layer_norm(Some(w), Some(b), 1e-5)
                }),
            ]
            .concat()
        };
        let mut results = [[1100, 300], [3, 5000], [1, 1_100_000]].map(rows).concat();
        for shape in [&[9000, 40][..], &[20, 3, 900]] {
            results.extend(make.with_gradients([shape, &shape[1..2], &shape[1..2]], |[x, w, b]| {
                x.batch_norm(Some(w), Some(b), 1e-5).0
            }));
        }
        results
    });
}

#[test]
fn attention_in_several_blocks_agrees() {
    agree("attention", 1e-4, |make| {
        let attend = |queries, keys| {
            let shapes: [&[usize]; 4] = [&[1, 4, queries, 6], &[1, 2, keys, 6], &[1, 2, keys, 5], &[keys]];
            make.with_gradients(shapes, |[q, k, v, mask]| {
                q.attention(k, v, AttentionOptions::default().causal(true).mask(mask))
            })
        };
        [attend(1100, 2100), attend(3100, 700)].concat()
    });
}

/// Even the largest GPU cuts this many causal scores into blocks, and a mask of floats keeps them from cuDNN.
#[test]
fn half_precision_attention_in_several_blocks_agrees() {
    agree("attention-blocks", 8e-2, |make| {
        let mask = make.noise(&[2100]);
        make.with_gradients([&[1, 4, 2100, 8]; 3], |inputs| {
            let [query, key, value] = inputs.each_ref().map(|x| x.cast(DType::BF16));
            query.attention(&key, &value, AttentionOptions::default().causal(true).mask(&mask))
        })
    });
}

/// On CUDA these go to cuDNN's flash kernels, which take only half types and round lengths.
#[test]
fn half_precision_attention_agrees() {
    for (dtype, tolerance) in [(DType::F16, 1e-2), (DType::BF16, 8e-2)] {
        agree(&format!("{dtype}-attention"), tolerance, |make| {
            let attend = |key_heads, [queries, keys]: [usize; 2], width, options: AttentionOptions| {
                let (query, key) = ([2, queries, 4, width], [2, keys, key_heads, width]);
                make.with_gradients([&query, &key, &key], |inputs| {
                    let [query, key, value] = inputs.each_ref().map(|x| x.cast(dtype).transpose(1, 2));
                    query.attention(&key, &value, options.clone())
                })
            };
            let causal = AttentionOptions::default().causal(true);
            // The first sample is padded on the left, so under a causal mask its first queries see no key.
            let sees: Vec<bool> = (0..256).map(|key| (20..228).contains(&key)).collect();
            let padding = Tensor::from_vec(sees, [2, 1, 1, 128], make.0);
            [
                attend(4, [128, 128], 64, AttentionOptions::default()),
                attend(2, [192, 192], 128, causal.clone()),
                attend(1, [64, 256], 40, causal.clone()),
                attend(4, [64, 128], 32, AttentionOptions::default().mask(&padding)),
                attend(2, [128, 128], 64, causal.mask(&padding)),
            ]
            .concat()
        });
    }
}

/// The output is linear in the values, so its product with a cotangent is theirs with their gradient. That holds
/// whoever draws the mask, as cuDNN does when `deterministic` is off.
#[test]
fn attention_drops_the_same_weights_in_both_passes() {
    for device in engines() {
        let make = Inputs(device, Generator::new(1));
        let [query, key, value] = [(); 3].map(|()| make.noise(&[8, 8, 128, 64]).cast(DType::BF16).requires_grad());
        let attend = |dropout| query.attention(&key, &value, AttentionOptions::default().causal(true).dropout(dropout));
        let dot = |a: &Tensor, b: &Tensor| floats(&(a.cast(DType::F32) * b.cast(DType::F32)).sum_all())[0];
        let (whole, dropped) = (attend(0.0), attend(0.5));
        let grads = dropped.backward_with(&dropped.detach()).unwrap();

        let energy = dot(&dropped, &dropped);
        let through_gradient = dot(&value, grads.get(&value).unwrap());
        assert!((through_gradient / energy - 1.0).abs() < 0.01, "{device}: {through_gradient} is not {energy}");
        // Dropout keeps the mean, and adds noise that is about as strong as the signal.
        let signal = dot(&whole, &whole);
        assert!((dot(&dropped, &whole) / signal - 1.0).abs() < 0.15, "{device}");
        assert!((1.6..2.4).contains(&(energy / signal)), "{device}: {energy} against {signal}");
    }
}

#[test]
fn half_precision_convolutions_agree() {
    for (dtype, tolerance) in [(DType::F16, 3e-3), (DType::BF16, 3e-2)] {
        agree(&format!("{dtype}-convolutions"), tolerance, |make| {
            let convolve = |image: [usize; 4], weight: [usize; 4], options: ConvOptions| {
                make.with_gradients([&image, &weight], |[x, w]| x.cast(dtype).conv2d(&w.cast(dtype), None, options))
            };
            let plain = ConvOptions::default();
            [
                convolve([4, 3, 32, 32], [16, 3, 7, 7], plain.stride(2).padding(3)),
                convolve([4, 32, 14, 14], [32, 32, 3, 3], plain.padding(1)),
                convolve([4, 64, 7, 7], [24, 64, 1, 1], plain),
                convolve([4, 16, 14, 14], [32, 16, 1, 1], plain.stride(2)),
                convolve([3, 16, 9, 11], [16, 1, 3, 3], plain.padding(2).dilation(2).groups(16)),
            ]
            .concat()
        });
    }
}

#[test]
fn a_cast_to_integers_truncates_and_makes_nan_zero() {
    // libtorch leaves these undefined.
    for device in engines().into_iter().filter(|device| !get_client(*device).unwrap().name().contains("libtorch")) {
        let x = vector(&[f32::NAN, -f32::NAN, -2.9, 2.9], device);
        assert_eq!(integers(&x), [0, 0, -2, 2], "{device}");
    }
}

#[test]
fn every_dtype_converts_and_joins_alike() {
    agree("casts", 0.0, |make| {
        let dtypes = DType::ALL;
        let client = get_client(make.0).unwrap();
        let x = make.integers(120, &[7, 33]);
        let convert = |(from, to): (DType, DType)| {
            // A pair that the device lacks is left to the CPU.
            let x = if client.supports_dtype(from) && client.supports_dtype(to) { x.clone() } else { x.to(CPU) };
            let x = x.cast(from);
            Tensor::cat(&[x.transpose(0, 1).cast(to), x.narrow(0, 1, 3).cast(to).transpose(0, 1)], 1)
        };
        dtypes.iter().flat_map(|&from| dtypes.iter().map(move |&to| (from, to))).map(convert).collect()
    });
}

/// Floats of every size and sign, and the special ones. GPUs may treat subnormals as zero, so there are none.
fn all_kinds_of_float(step: usize) -> Vec<f32> {
    let special = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -3.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    (0..=u32::MAX).step_by(step).map(f32::from_bits).filter(|x| x.is_normal()).chain(special).collect()
}

/// A result may be off by `relative` times its size, plus `floor`: the CPU's from `exact`, and the others' from it.
/// Returns the first few that are further off, for each device.
fn disagreements(
    name: &str,
    [relative, floor]: [f32; 2],
    [a, b]: [&[f32]; 2],
    f: impl Fn(&Tensor, &Tensor) -> Tensor,
    exact: impl Fn(f64, f64) -> f64,
) -> Vec<String> {
    let run = |device| floats(&f(&vector(a, device), &vector(b, device)).cast(DType::F32));
    let compare = |device: Device, got: &[f32], want: &[f32]| -> Vec<String> {
        let is_wrong = |&i: &usize| {
            let (got, want) = (got[i], want[i]);
            let close = (got - want).abs() <= relative * want.abs() + floor && want.is_finite();
            !(got == want || close || got.is_nan() && want.is_nan())
        };
        let describe =
            |i: usize| format!("{device}: {name}({:e}, {:e}) is {:e}, not {:e}", a[i], b[i], got[i], want[i]);
        (0..want.len()).filter(is_wrong).take(8).map(describe).collect()
    };
    let on_cpu = run(CPU);
    let wanted: Vec<f32> = a.iter().zip(b).map(|(&a, &b)| exact(a.into(), b.into()) as f32).collect();
    // libtorch's own functions are the reference for ours, and have their own ways at the extremes.
    let others = other_engines().into_iter().filter(|device| !get_client(*device).unwrap().name().contains("libtorch"));
    let of_others = others.flat_map(|device| compare(device, &run(device), &on_cpu));
    compare(CPU, &on_cpu, &wanted).into_iter().chain(of_others).collect()
}

#[test]
fn functions_agree_on_floats_of_every_size() {
    let (x, tiny) = (all_kinds_of_float(40_009), 2.0 * f32::MIN_POSITIVE);
    let mut wrong = Vec::new();
    macro_rules! unary {
        ($($name:ident $bounds:expr, $exact:expr;)*) => {$(
            let exact: fn(f64) -> f64 = $exact;
            wrong.extend(disagreements(stringify!($name), $bounds, [&x, &x], |x, _| x.$name(), |x, _| exact(x)));
        )*};
    }
    // Devices compute exp(x) as a power of two, which loses about one unit in the last place for each unit of x.
    unary! {
        exp [1e-5, tiny], f64::exp;
        sigmoid [1e-5, tiny], |x| 1.0 / (1.0 + (-x).exp());
        silu [1e-5, 1e-35], |x| x / (1.0 + (-x).exp());
        gelu [1e-6, 3e-7], |x| x * libm::erfc(-x / 2f64.sqrt()) / 2.0;
        log [1e-6, 0.0], f64::ln;
        log1p [1e-6, tiny], f64::ln_1p;
        tanh [1e-6, 0.0], f64::tanh;
        erf [1e-6, 0.0], libm::erf;
        sin [1e-6, 1e-9], f64::sin;
        cos [1e-6, 1e-9], f64::cos;
        sqrt [5e-7, 0.0], f64::sqrt;
        rsqrt [5e-7, 0.0], |x| 1.0 / x.sqrt();
        floor [0.0; 2], f64::floor;
        ceil [0.0; 2], f64::ceil;
        round [0.0; 2], f64::round_ties_even;
        sign [0.0; 2], |x| f64::from(i8::from(x > 0.0) - i8::from(x < 0.0));
        relu [0.0; 2], |x| if x < 0.0 { 0.0 } else { x };
    }
    let rounded = |x: f64, _| half::bf16::from_f32(x as f32).to_f64();
    wrong.extend(disagreements("bf16", [0.0; 2], [&x, &x], |x, _| x.cast(DType::BF16), rounded));
    // The cast there and the cast back form one kernel, whose compiler may drop both.
    let rounded = |x: f64, _| half::f16::from_f32(x as f32).to_f64();
    wrong.extend(disagreements("f16", [0.0; 2], [&x, &x], |x, _| x.cast(DType::F16), rounded));

    let few = all_kinds_of_float(20_000_003);
    let (a, b): (Vec<f32>, Vec<f32>) = few.iter().flat_map(|&a| few.iter().map(move |&b| (a, b))).unzip();
    let remainder = |a: f64, b: f64| if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) { a % b + b } else { a % b };
    let maximum = |a: f64, b: f64| if a.is_nan() || b.is_nan() { f64::NAN } else { a.max(b) };
    wrong.extend(disagreements("div", [5e-7, tiny], [&a, &b], |a, b| a / b, |a, b| a / b));
    wrong.extend(disagreements("pow", [3e-5, tiny], [&a, &b], |a, b| a.pow(b), f64::powf));
    wrong.extend(disagreements("remainder", [0.0, tiny], [&a, &b], |a, b| a.remainder(b), remainder));
    wrong.extend(disagreements("maximum", [0.0; 2], [&a, &b], |a, b| a.maximum(b), maximum));
    wrong.extend(disagreements("ne", [0.0; 2], [&a, &b], |a, b| a.ne(b), |a, b| u8::from(a != b).into()));
    wrong.extend(disagreements("le", [0.0; 2], [&a, &b], |a, b| a.le(b), |a, b| u8::from(a <= b).into()));
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
