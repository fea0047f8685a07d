//! cuBLASLt on the emulator: which products it gets, its settings, and what happens without it.

use consort::{AttentionOptions, ConvOptions, DType, Device, Generator, GpuSettings, Tensor};
use serde_json::Value;

use crate::emulation::*;
use crate::harness::{assert_mentions, floats};

const CPU: Device = Device::Cpu(0);

/// Small integers, whose products and sums are exact in every float dtype that holds them.
fn integers(shape: &[usize], dtype: DType, device: Device) -> Tensor {
    Generator::new(shape.iter().sum::<usize>() as u64).randint(-2..3, shape, CPU).cast(dtype).to(device)
}

#[test]
fn products_of_any_layout_are_one_call_each_and_exact() {
    on_each(&["--gpus 1"], |_| {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let products = |device| {
                let x = |shape: &[usize]| integers(shape, dtype, device);
                [
                    x(&[9, 20]).linear(&x(&[16, 20]), Some(&x(&[16]))),
                    x(&[9, 20]).linear(&x(&[7, 20]), Some(&x(&[8]).narrow(0, 1, 7))),
                    x(&[20, 9]).transpose(0, 1).matmul(&x(&[20, 30]).narrow(1, 3, 11)),
                    x(&[1, 20]).matmul(&x(&[20, 8])),
                    x(&[3, 9, 20]).matmul(&x(&[1, 8, 20]).transpose(1, 2)),
                    x(&[2, 1, 9, 20]).matmul(&x(&[3, 20, 8])),
                    x(&[2, 9, 3, 20]).transpose(1, 2).matmul(&x(&[2, 8, 3, 20]).permute([0, 2, 3, 1])),
                    x(&[9, 20, 2]).slice((.., .., 0)).matmul(&x(&[20, 1]).expand([20, 8])),
                ]
                .map(|product| floats(&product.cast(DType::F32)))
            };
            products(Device::Cuda(0));
            let before = calls().len();
            assert_eq!(products(Device::Cuda(0)), products(CPU), "{dtype}");
            let calls = calls().split_off(before);
            assert_eq!(calls.iter().filter(|call| call.name == "library").count(), 8, "{dtype}");
            assert!(!calls.iter().any(|call| call.name == "heuristic" || call.detail == "consort_matmul"), "{calls:?}");
        }
    });
}

/// With 64 MiB, a GPU works on 2 Mi scores or patch elements at a time.
#[test]
fn attention_and_convolution_in_several_pieces_agree_with_the_cpu() {
    on_each(&["--memory 67108864"], |_| {
        let results = |device, dtype| {
            let generator = Generator::new(1);
            let leaf = |shape: &[usize]| generator.randn(shape, CPU).to(device).cast(dtype).requires_grad();
            let [query, key, value] = [leaf(&[2, 4, 300, 8]), leaf(&[2, 2, 1001, 8]), leaf(&[2, 2, 1001, 8])];
            let mask = generator.rand([2, 1, 1, 1001], CPU).to(device).gt(0.2);
            consort::seed(5);
            let attended =
                query.attention(&key, &value, AttentionOptions::default().causal(true).mask(&mask).dropout(0.1));
            let [image, weight, bias] = [leaf(&[9, 12, 48, 48]), leaf(&[12, 6, 3, 3]), leaf(&[12])];
            let convolved = image.conv2d(&weight, Some(&bias), ConvOptions::default().padding(1).groups(2));
            let mut results = Vec::new();
            for (y, inputs) in [(attended, [query, key, value]), (convolved, [image, weight, bias])] {
                let grads = y.backward_with(&leaf(y.shape()).detach()).unwrap();
                results.extend(
                    inputs
                        .iter()
                        .map(|input| grads.get(input).unwrap())
                        .chain([&y])
                        .map(|x| floats(&x.cast(DType::F32))),
                );
            }
            results
        };
        // In `f16`, attention's weights and their gradients are rounded to 11 bits before their products.
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 1e-2)] {
            for (number, (got, want)) in results(Device::Cuda(0), dtype).iter().zip(results(CPU, dtype)).enumerate() {
                let size = want.iter().map(|x| x.abs()).sum::<f32>() / want.len() as f32;
                let is_close = |(got, want): &(&f32, &f32)| (*got - *want).abs() <= tolerance * (want.abs() + size);
                assert_eq!(got.iter().zip(&want).find(|pair| !is_close(pair)), None, "result {number} in {dtype}");
            }
        }
        let launches = |name: &str| calls().iter().filter(|call| call.detail == name).count();
        assert!(launches("consort_attention_scores_grad") > 2 && launches("consort_fold") > 2);
    });
}

#[test]
fn f32_is_rounded_to_tf32_only_on_request() {
    on_each(&["--gpus 1", "--gpus 2"], |options| {
        let wants_tf32 = options == "--gpus 2";
        if wants_tf32 {
            GpuSettings::default().tf32(true).apply().unwrap();
        }
        let fine = 1.0 + 2f32.powi(-14);
        let x = Tensor::full([8, 8], fine, DType::F32, Device::Cuda(0));
        assert_eq!(floats(&x.matmul(&x.ones_like()))[0], if wants_tf32 { 8.0 } else { 8.0 * fine });
        assert_mentions(GpuSettings::default().tf32(!wants_tf32).apply().unwrap_err(), &["in force already"]);
    });
}

#[test]
fn a_large_half_product_with_odd_sides_is_padded_and_exact() {
    on_each(&["--gpus 1"], |_| {
        let [rows, depth, columns] = [1025, 1027, 2049];
        let product = |device| {
            let [x, weight, bias] =
                [&[rows, depth][..], &[columns, depth], &[columns]].map(|shape| integers(shape, DType::F16, device));
            floats(&x.linear(&weight, Some(&bias)).cast(DType::F32))
        };
        assert!(product(Device::Cuda(0)) == product(CPU));
        // The rows need no padding, since no operand's elements lie side by side along them.
        let flops = 2 * rows * depth.next_multiple_of(8) * columns.next_multiple_of(8);
        let last_call = calls().into_iter().rfind(|call| call.name == "library").unwrap();
        assert_mentions(last_call.detail, &[&format!("flops={flops}")]);
    });
}

#[test]
fn a_factor_that_a_batch_shares_is_padded_once() {
    on_each(&["--gpus 1"], |_| {
        let [weight, x] = [&[1025, 1025][..], &[8, 1025, 256]].map(|shape| integers(shape, DType::F16, CPU));
        let product = |device| floats(&weight.to(device).matmul(&x.to(device)).cast(DType::F32));
        assert!(product(Device::Cuda(0)) == product(CPU));
        // The factors, their copies, the result and its cast take 25 MB. A copy of the weight for each matrix would add 15.
        let (_, peak) = held(0, "allocate", "free");
        assert!((20 << 20..32 << 20).contains(&peak), "{peak}");
    });
}

/// The entry for `cuda:0` of `consort devices --json`, and the warnings.
fn described(options: &str, variables: &[(&str, &str)]) -> (Value, String) {
    let output =
        emulator(options).args([CONSORT, "devices", "--json"]).envs(variables.iter().copied()).output().unwrap();
    let list: Vec<Value> = serde_json::from_str(&stdout(&output)).unwrap();
    (list.into_iter().find(|entry| entry["device"] == "cuda:0").unwrap(), stderr(&output))
}

#[test]
fn the_devices_command_shows_what_was_found_and_which_path_each_family_takes() {
    let off = [("CONSORT_CUDA_LIBRARIES", "off")];
    for (options, variables, path, problem) in [
        ("", &[][..], "cuBLASLt", None),
        ("", &off, "Consort", Some("turned off")),
        ("--without cublaslt", &[], "Consort", Some("libcublasLt")),
        ("--inject cublaslt-wrong", &[], "Consort", Some("fails its check")),
    ] {
        let (entry, _) = described(options, variables);
        let libraries = &entry["libraries"];
        assert!(entry["ready"] == true && libraries["problems"]["cuDNN"].is_string(), "{entry}");
        assert!(
            ["products", "convolution", "attention"].iter().all(|family| libraries["paths"][family] == path),
            "{entry}"
        );
        match problem {
            Some(problem) => assert_mentions(&libraries["problems"]["cuBLASLt"], &[problem]),
            None => assert_mentions(&libraries["found"]["cuBLASLt"], &["13.1", "libcublasLt.so.13"]),
        }
    }
    assert_mentions(&described("", &[("CONSORT_TF32", "yes please")]).0["problem"], &["CONSORT_TF32", "on or off"]);
}

#[test]
fn the_check_of_a_gpu_gives_the_known_answers() {
    let report = stdout(&emulator("").args([CONSORT, "devices", "--check", "cuda:0"]).output().unwrap());
    assert_mentions(&report, &["cuda:0", "cuBLASLt 13.1", "attention", "bf16", "All answers are right"]);
}
