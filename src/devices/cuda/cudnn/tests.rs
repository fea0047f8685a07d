//! Tests of what is declined, and tests that have the real cuDNN validate and compile graphs with no GPU.
//!
//! The second kind load `driver.c` as the process's `libcuda.so.1`, so run them in a process of their own. They
//! need cuDNN 9.19 or later: 9.10 can crash when it plans a convolution with no device.

use std::collections::HashMap;
use std::ffi::{CStr, c_int};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;
use serde_json::{Value, json};

use super::api::{Attribute, Descriptor, Setting};
use super::constants::*;
use super::convolution::channels_last;
use super::graph::{Operation, Storage, dense};
use super::plan::Target;
use super::*;
use crate::DType;

// The constants that only these tests need.
const DEVICEPROP: c_int = 38;
const TYPE_CHAR: c_int = 24;
// SAFETY: the value is text.
const DEVICEPROP_JSON: Attribute<u8> = unsafe { Attribute::new(2702, TYPE_CHAR) };
// SAFETY: the value is text.
const EXECUTION_PLAN_JSON: Attribute<u8> = unsafe { Attribute::new(405, TYPE_CHAR) };
// SAFETY: the value is a descriptor.
const ENGINEHEUR_DEVICEPROP: Attribute<Descriptor> = unsafe { Attribute::new(204, TYPE_BACKEND_DESCRIPTOR) };
// SAFETY: the value is a descriptor.
const ENGINE_DEVICEPROP: Attribute<Descriptor> = unsafe { Attribute::new(1307, TYPE_BACKEND_DESCRIPTOR) };

const H100: Platform = Platform { version: Version(91900), capability: 90 };

/// Loads the stand-in for the driver, and then cuDNN.
fn driver() -> &'static Library {
    static DRIVER: LazyLock<Library> = LazyLock::new(|| {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("driver.c"), include_str!("driver.c")).unwrap();
        let arguments = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "driver.c", "-o", "driver.so"];
        assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());
        // SAFETY: loading it runs no code.
        let driver = unsafe { Library::new(folder.path().join("driver.so")) }.unwrap();
        describe().unwrap();
        driver
    });
    &DRIVER
}

/// A GPU that is only described to cuDNN. The figures are written from public specifications, and were not read from a
/// device: the A100's, with the processors and shared memory of the H100 and the B200 for capabilities 90 and 100.
struct Described {
    platform: Platform,
    properties: Descriptor,
}

impl Described {
    fn new(capability: i32) -> Self {
        driver();
        let (processors, shared_kib) = match capability {
            80 => (108, 163),
            90 => (132, 227),
            _ => (148, 227),
        };
        let text = json!({
            "deviceName": "described", "deviceVer": capability * 10, "driverVer": 13000, "cudaDeviceId": 0,
            "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1, "multiProcessorCount": processors,
            "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048,
            "maxBlockSize": [1024, 1024, 64], "maxGridSize": [i32::MAX, 65535, 65535],
            "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 48 << 10,
            "maxSharedMemoryPerBlockOptin": shared_kib << 10, "reservedSharedMemoryPerBlock": 1024,
            "totalGlobalMem": 80u64 << 30, "l2CacheSize": 40 << 20, "smClockRateKHz": 1_410_000,
            "memClockRateKHz": 1_593_000, "memoryBusWidth": 5120, "oversizedSharedMemoryPerBlock": 0,
        });
        let properties = Descriptor::new(DEVICEPROP, [DEVICEPROP_JSON.are(text.to_string().as_bytes())]).unwrap();
        Self { platform: Platform { version: Api::get().unwrap().version, capability }, properties }
    }

    fn plan(&self, attention: &Attention) -> Result<Plan, Failure> {
        let call = attention.call(self.platform).unwrap();
        let plan = Plan::build(&call.graph, self)?;
        plan.bind(&call, 1 << 40)?;
        Ok(plan)
    }
}

impl Target for Described {
    fn setting(&self, kind: c_int) -> Option<Setting<'_>> {
        match kind {
            ENGINEHEUR => Some(ENGINEHEUR_DEVICEPROP.is(&self.properties)),
            ENGINE => Some(ENGINE_DEVICEPROP.is(&self.properties)),
            _ => None,
        }
    }
}

/// cuDNN's own account of a plan's engine.
fn engine(plan: &Plan) -> Value {
    let mut text = vec![0; plan.compiled.read(EXECUTION_PLAN_JSON, &mut []).unwrap() + 1];
    plan.compiled.read(EXECUTION_PLAN_JSON, &mut text).unwrap();
    let mut account: Value = serde_json::from_slice(CStr::from_bytes_until_nul(&text).unwrap().to_bytes()).unwrap();
    account["engine"].take()
}

fn operand(sizes: [usize; 4]) -> Operand {
    Operand { address: 4096, sizes, strides: dense(sizes) }
}

/// Laid out as `[batch, tokens, heads, width]`.
fn by_token(sizes @ [_, heads, tokens, width]: [usize; 4]) -> Operand {
    Operand { strides: [tokens * heads * width, width, heads * width, 1], ..operand(sizes) }
}

fn attention(
    [heads, key_heads]: [usize; 2],
    [queries, keys]: [usize; 2],
    [width, value_width]: [usize; 2],
) -> Attention {
    Attention {
        dtype: DType::BF16,
        query: by_token([2, heads, queries, width]),
        key: operand([2, key_heads, keys, width]),
        value: operand([2, key_heads, keys, value_width]),
        output: by_token([2, heads, queries, value_width]),
        log_sum_exp: 4096,
        scale: 0.125,
        causal: false,
        mask: None,
        dropout: None,
        gradients: None,
        fastest: false,
    }
}

/// Its queries, keys and values are slices of one product.
fn gpt2() -> Attention {
    let slice = Operand { strides: [1024 * 2304, 64, 2304, 1], ..operand([2, 12, 1024, 64]) };
    Attention { query: slice, key: slice, value: slice, causal: true, ..attention([12; 2], [1024; 2], [64; 2]) }
}

fn masked(attention: Attention, sizes: [usize; 4]) -> Attention {
    Attention { mask: Some(operand(sizes)), ..attention }
}

fn dropping(attention: Attention, probability: f32) -> Attention {
    Attention { dropout: Some(Dropout { probability, seed: 4096, offset: 4104 }), fastest: true, ..attention }
}

fn backward(attention: Attention) -> Attention {
    let Attention { query, key, value, output, .. } = attention;
    let [output, query, key, value] = [output, query, key, value].map(|operand| by_token(operand.sizes));
    Attention { gradients: Some(Gradients { output, query, key, value }), ..attention }
}

fn convolution(pass: Pass, dtype: DType, groups: usize) -> Convolution {
    Convolution {
        pass,
        dtype,
        image: operand([8, 64, 56, 40]),
        weight: operand([128, 64 / groups, 3, 5]),
        output: operand([8, 128, 28, 38]),
        stride: [2, 1],
        padding: [1, 3],
        dilation: [1, 2],
        tf32: false,
        fastest: false,
    }
}

fn with_channels_last(convolution: Convolution) -> Convolution {
    let operands = [convolution.image, convolution.weight, convolution.output];
    let [image, weight, output] = operands.map(|operand| Operand { strides: channels_last(operand.sizes), ..operand });
    Convolution { image, weight, output, ..convolution }
}

#[test]
fn attention_is_declined_outside_the_known_limits() {
    let on = |version, capability| Platform { version: Version(version), capability };
    let plain = |lengths| attention([4, 2], lengths, [64; 2]);
    let causal = |lengths| Attention { causal: true, ..plain(lengths) };
    let with_query = |query| Attention { query, ..gpt2() };
    for (attention, platform, reason) in [
        (Attention { dtype: DType::F32, ..gpt2() }, H100, "only in f16 and bf16"),
        (gpt2(), on(91001, 90), "9.10.2"),
        (gpt2(), on(91900, 75), "capability 8"),
        (gpt2(), on(91800, 120), "9.18.1"),
        (plain([0, 128]), H100, "empty"),
        (with_query(Operand { address: 4104, ..gpt2().query }), H100, "rows are not aligned"),
        (with_query(Operand { strides: [1024 * 772, 64, 772, 1], ..gpt2().query }), H100, "rows are not aligned"),
        (attention([4, 4], [128; 2], [264; 2]), H100, "width"),
        (plain([128, 1]), H100, "one key"),
        (causal([256, 128]), H100, "more queries"),
        (masked(causal([128, 256]), [1, 1, 1, 256]), H100, "has a mask or dropout"),
        (masked(gpt2(), [1, 1, 1024, 1]), H100, "dense along the keys"),
        (masked(gpt2(), [1, 1, 1, 1024]), on(91300, 90), "9.14"),
        (dropping(gpt2(), 0.1), on(91900, 100), "1/16"),
        (dropping(gpt2(), 1.0), H100, "below 1"),
        (dropping(gpt2(), 0.125), on(91200, 90), "9.11 to 9.13"),
        (backward(attention([4, 4], [128; 2], [256; 2])), on(91900, 80), "too wide"),
        (backward(plain([1, 128])), H100, "one query"),
        (backward(plain([100; 2])), on(91500, 90), "128 keys"),
        (backward(masked(plain([192; 2]), [2, 1, 1, 192])), H100, "odd multiple of 64"),
        (backward(gpt2()), on(91700, 100), "not deterministic"),
        (backward(gpt2()), on(91900, 120), "not deterministic"),
    ] {
        let found = attention.call(platform).err();
        assert!(found.is_some_and(|found| found.contains(reason)), "expected {reason:?}, found {found:?}");
    }
}

#[test]
fn a_plan_serves_any_aligned_address_and_any_scale() {
    let graph = |attention: Attention| attention.call(H100).unwrap().graph;
    assert!(graph(gpt2()) == graph(Attention { log_sum_exp: 16, scale: 1.0, ..gpt2() }));
    assert!(graph(gpt2()) != graph(Attention { causal: false, ..gpt2() }));

    let at = |address| {
        let mut convolution = convolution(Pass::Forward, DType::F16, 1);
        convolution.image.address = address;
        convolution.call().unwrap().graph
    };
    assert!(at(0) == at(48));
    assert!(at(52).tensors[0].storage == Storage::Device { alignment: 4 });
}

#[test]
fn tf32_and_nondeterminism_are_allowed_only_when_asked_for() {
    let forbids = |convolution: Convolution| {
        [TENSOR_CORE, NONDETERMINISTIC].map(|note| convolution.call().unwrap().graph.forbidden.contains(&note))
    };
    let exact = convolution(Pass::BackwardWeight, DType::F32, 1);
    assert_eq!(forbids(exact), [true, true]);
    assert_eq!(forbids(Convolution { tf32: true, ..exact }), [false, true]);
    assert_eq!(forbids(Convolution { fastest: true, ..exact }), [true, false]);
    assert_eq!(forbids(Convolution { dtype: DType::BF16, ..exact }), [false, true]);
}

#[test]
fn a_convolution_has_one_layout_which_dimensions_of_size_1_follow() {
    let first = convolution(Pass::Forward, DType::F16, 1);
    let last = with_channels_last(first);
    assert!(Convolution { weight: first.weight, ..last }.call().is_err());
    let pointwise = Convolution { weight: operand([128, 64, 1, 1]), ..last };
    assert_eq!(pointwise.call().unwrap().graph.tensors[1].strides, [64, 1, 64, 64]);
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn the_constants_are_those_of_the_header() {
    driver();
    let header = Api::get().unwrap().path.with_file_name("../include/cudnn_graph.h");
    let header = std::fs::read_to_string(header).unwrap().replace("CUDNN_DEPRECATED_ENUM", "");
    let words: Vec<_> = header.split([' ', '\n', ',']).filter(|word| !word.is_empty()).collect();
    let assignments = words.windows(3).filter(|at| at[1] == "=");
    let members: HashMap<_, c_int> = assignments.filter_map(|at| Some((at[0], at[2].parse().ok()?))).collect();
    for (name, value) in CONSTANTS.iter().chain(ATTRIBUTES) {
        assert_eq!(members.get(name), Some(value), "{name}");
    }
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn cudnn_compiles_both_passes_of_attention() {
    let bert = attention([4; 2], [100; 2], [64; 2]);
    let grouped = Attention { dtype: DType::F16, causal: true, ..attention([8, 2], [200, 333], [128, 64]) };
    let everything =
        masked(dropping(Attention { causal: true, ..attention([4, 1], [256; 2], [32; 2]) }, 0.5), [1, 4, 256, 256]);
    let decoding = Attention { causal: true, ..attention([8, 2], [1, 77], [128; 2]) };
    for gpu in [80, 90, 100].map(Described::new) {
        let dropout = if gpu.platform.capability < 100 { 0.1 } else { 0.125 };
        let both = [gpt2(), dropping(gpt2(), dropout), masked(bert, [2, 1, 1, 100]), grouped, everything];
        for attention in both.into_iter().flat_map(|forward| [forward, backward(forward)]).chain([decoding]) {
            if let Err(failure) = gpu.plan(&attention) {
                panic!("{failure:?} on {} for {attention:?}", gpu.platform.capability);
            }
        }
    }
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn the_deterministic_backward_pass_takes_the_engines_that_cudnn_frontend_does() {
    // The gradient of all the scores is kept only where nothing is added atomically.
    let scores_bytes = 2 * 12 * 1024 * 1024 * 2;
    let h100 = Described::new(90);
    assert!(h100.plan(&backward(gpt2())).unwrap().bytes > scores_bytes);
    assert!(h100.plan(&backward(Attention { fastest: true, ..gpt2() })).unwrap().bytes < scores_bytes);
    let long = h100.plan(&backward(attention([8; 2], [16384; 2], [64; 2]))).err().unwrap();
    assert!(long.message.contains("workspace"), "{long:?}");

    let b200 = engine(&Described::new(100).plan(&backward(gpt2())).unwrap());
    assert_eq!([&b200["engineId"], &b200["knobChoices"]["CUDNN_KNOB_TYPE_STAGES"]], [5, 2]);
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn cudnn_plans_each_pass_of_convolution() {
    for gpu in [80, 90, 100].map(Described::new) {
        for pass in [Pass::Forward, Pass::BackwardInput, Pass::BackwardWeight] {
            for dtype in [DType::F32, DType::F16, DType::BF16] {
                let plain = convolution(pass, dtype, 1);
                let stem = Convolution {
                    image: operand([32, 3, 224, 224]),
                    weight: operand([64, 3, 7, 7]),
                    output: operand([32, 64, 112, 112]),
                    stride: [2; 2],
                    padding: [3; 2],
                    dilation: [1; 2],
                    ..plain
                };
                let misaligned = Convolution { image: Operand { address: 4100, ..plain.image }, ..plain };
                let first = [plain, stem, misaligned, convolution(pass, dtype, 4), convolution(pass, dtype, 64)];
                for convolution in first.into_iter().flat_map(|first| [first, with_channels_last(first)]) {
                    let call = convolution.call().unwrap();
                    if let Err(failure) = Plan::build(&call.graph, &gpu).and_then(|plan| plan.bind(&call, 1 << 40)) {
                        panic!("{failure:?} on {} for {convolution:?}", gpu.platform.capability);
                    }
                }
            }
        }
    }
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn tf32_and_fastest_each_admit_an_engine_that_is_otherwise_passed_over() {
    let gpu = Described::new(90);
    let chosen = |convolution: Convolution| {
        engine(&Plan::build(&convolution.call().unwrap().graph, &gpu).unwrap())["engineId"].as_i64().unwrap()
    };
    let exact = convolution(Pass::BackwardWeight, DType::F32, 1);
    assert_ne!(chosen(exact), chosen(Convolution { tf32: true, ..exact }));
    assert_ne!(chosen(exact), chosen(Convolution { fastest: true, ..exact }));
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn cudnn_refuses_wrong_descriptors() {
    let gpu = Described::new(90);
    let refusal = |graph: &Graph| Plan::build(graph, &gpu).err().unwrap().message;

    let right = convolution(Pass::Forward, DType::F16, 1);
    let wrong_size = refusal(&Convolution { output: operand([8, 128, 28, 39]), ..right }.call().unwrap().graph);
    assert!(wrong_size.contains("BAD_PARAM"), "{wrong_size}");

    let mut not_a_softmax = gpt2().call(gpu.platform).unwrap().graph;
    for operation in &mut not_a_softmax.operations {
        if let Operation::Reduce { operator, .. } = operation {
            *operator = REDUCE_TENSOR_ADD;
        }
    }
    let no_match = refusal(&not_a_softmax);
    assert!(no_match.contains("no engine"), "{no_match}");

    // SAFETY: the value is one `f32`, as cuDNN is told.
    let mistyped = unsafe { Attribute::<f32>::new(1500, TYPE_FLOAT) };
    assert!(Descriptor::new(MATMUL, [mistyped.is(&0.0)]).err().unwrap().message.contains("BAD_PARAM"));
}

#[test]
#[ignore = "needs the real cuDNN: scripts/test-all libraries"]
fn no_room_for_a_kernel_is_a_lack_of_memory_and_not_a_refusal() {
    let gpu = Described::new(90);
    // SAFETY: this is the function's type in `driver.c`.
    let set_load_result = *unsafe { driver().get::<extern "C" fn(c_int)>("set_load_result") }.unwrap();
    set_load_result(2);
    let failure = gpu.plan(&attention([2; 2], [64; 2], [16; 2])).err().unwrap();
    set_load_result(0);
    assert!(failure.is_out_of_memory(), "{failure:?}");
}
