//! What the real NVRTC makes of our kernels, for A100s and H100s: no spills, and wide loads where they are hot.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io::Write;
use std::process::Command;
use std::ptr::{null, null_mut};

use consort::nn::Linear;
use consort::train::{AdamW, Optimizer};
use consort::{AttentionOptions, ConvOptions, DType, Device, Tensor};

use crate::emulation::{SCRIPT, stdout};
use crate::harness::{rerun_under, role};

/// Kernels whose loads from global memory, inside their loops if they have any, must all be vectors.
const WIDE: [&str; 10] = [
    "matmul",
    "attention_weights",
    "attention_scores_grad",
    "norm",
    "norm_grad",
    "softmax",
    "cross_entropy",
    "cross_entropy_grad",
    "sum_squares",
    "dropout",
];

/// Runs the kernels of a training step, on aligned tensors, with our own products.
fn run_kernels() {
    let gpu = Device::Cuda(0);
    let leaf = |shape: &[usize], dtype| Tensor::ones(shape, dtype, gpu).requires_grad();
    // A million results take the largest tiles.
    let mut layer = Linear::new(16, 1024, gpu);
    let logits = layer.forward(&leaf(&[1024, 16], DType::F32)).dropout(0.1).layer_norm(None, None, 1e-5);
    let grads = logits.cross_entropy(&Tensor::zeros([1024], DType::I64, gpu)).backward().unwrap();
    Optimizer::new(AdamW::new(0.1)).clip_norm(1.0).step(&mut layer, &grads).unwrap();

    let heads = leaf(&[1, 2, 256, 16], DType::BF16);
    let attended = heads.attention(&heads, &heads, AttentionOptions::default().causal(true).dropout(0.1));
    let convolved = leaf(&[4, 8, 64, 64], DType::F32).conv2d(
        &leaf(&[128, 8, 3, 3], DType::F32),
        None,
        ConvOptions::default().padding(1),
    );
    let _kept = (attended.backward_with(&heads).unwrap(), convolved, logits.softmax(1));
    consort::sync_all().unwrap();
}

/// The instructions that the real NVRTC gives for a kernel, and the labels among them.
fn disassemble(nvrtc: &libloading::Library, source: &CStr, architecture: &str) -> Vec<String> {
    type Program = *mut c_void;
    type Text = *const c_char;
    let options = [CString::new(format!("--gpu-architecture={architecture}")).unwrap(), c"--no-cache".into()];
    let (mut program, mut size) = (null_mut(), 0);
    // SAFETY: each function has the type that nvrtc.h gives it, and the strings end with zeros.
    let cubin = unsafe {
        let create: unsafe extern "C" fn(*mut Program, Text, Text, c_int, *const Text, *const Text) -> c_int =
            *nvrtc.get("nvrtcCreateProgram").unwrap();
        let compile: unsafe extern "C" fn(Program, c_int, *const Text) -> c_int =
            *nvrtc.get("nvrtcCompileProgram").unwrap();
        let get_size: unsafe extern "C" fn(Program, *mut usize) -> c_int = *nvrtc.get("nvrtcGetCUBINSize").unwrap();
        let get: unsafe extern "C" fn(Program, *mut u8) -> c_int = *nvrtc.get("nvrtcGetCUBIN").unwrap();
        assert_eq!(create(&raw mut program, source.as_ptr(), null(), 0, null(), null()), 0);
        assert_eq!(compile(program, 2, options.each_ref().map(|option| option.as_ptr()).as_ptr()), 0);
        assert_eq!(get_size(program, &raw mut size), 0);
        let mut cubin = vec![0; size];
        assert_eq!(get(program, cubin.as_mut_ptr()), 0);
        cubin
    };
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&cubin).unwrap();
    let listing = stdout(&Command::new(toolkit("bin/nvdisasm")).arg("--print-code").arg(file.path()).output().unwrap());
    let instruction = |line: &str| match line.split_once("*/") {
        Some((_, instruction)) => Some(instruction.trim().to_owned()),
        None => line.starts_with(".L_").then(|| line.to_owned()),
    };
    listing.lines().filter_map(instruction).collect()
}

fn toolkit(file: &str) -> String {
    format!("{}/{file}", std::env::var("EMULATED_CUDA_TOOLKIT").unwrap())
}

/// The instructions between each label and a later branch to it.
fn loops(code: &[String]) -> Vec<&[String]> {
    let body = |(end, line): (usize, &String)| {
        let label = format!("{}:", line.split_once("BRA")?.1.split(['(', ')']).nth(1)?);
        code[..end].iter().position(|line| *line == label).map(|start| &code[start..end])
    };
    code.iter().enumerate().filter_map(body).collect()
}

/// The full names of the instructions of one kind, such as `LDG.E.128` for `LDG`.
fn named<'a>(code: &'a [String], kind: &str) -> Vec<&'a str> {
    let name = |line: &'a String| line.split_whitespace().find(|word| !word.starts_with('@'));
    code.iter().filter_map(name).filter(|name| name.split('.').next() == Some(kind)).collect()
}

/// Four `f32` are 128 bits, and four half floats 64.
fn is_vector(load: &&str) -> bool {
    load.contains(".128") || load.contains(".64")
}

fn check(name: &str, code: &[String]) -> Result<(), String> {
    let require = |holds: bool, fault: String| holds.then_some(()).ok_or(fault);
    require(named(code, "STL").is_empty() && named(code, "LDL").is_empty(), "it spills".into())?;
    let loops = loops(code);
    let loads: Vec<&str> = loops.iter().flat_map(|body| named(body, "LDG")).collect();
    let loads = if loads.is_empty() { named(code, "LDG") } else { loads };
    require(!WIDE.contains(&name) || !loads.is_empty() && loads.iter().all(is_vector), format!("it loads {loads:?}"))?;
    // The update's one narrow load is its verdict, for each of its members.
    require(
        name != "update" || 5 * loads.iter().copied().filter(is_vector).count() >= 4 * loads.len(),
        format!("it loads {loads:?}"),
    )?;
    if !["matmul", "conv"].contains(&name) {
        return Ok(());
    }
    let body = loops.into_iter().max_by_key(|body| named(body, "FFMA").len()).ok_or("it has no loop")?;
    let [products, shared] = ["FFMA", "LDS"].map(|kind| named(body, kind));
    require(products.len() < 512 || shared.iter().all(|load| load.contains(".128")), format!("it reads {shared:?}"))?;
    // No load is stored to shared memory before the last one has been issued, and none is behind a branch.
    let is = |kind| move |line: &String| !named(std::slice::from_ref(line), kind).is_empty();
    let loading = &body[body.iter().position(is("LDG")).unwrap()..body.iter().rposition(is("LDG")).unwrap()];
    require(!loading.iter().any(|line| is("STS")(line) || is("BRA")(line)), "its loads wait for each other".into())?;
    require(named(code, "FCHK").is_empty(), "it divides floats".into())
}

#[test]
fn nothing_spills_and_hot_loops_load_vectors() {
    if role().is_none() {
        let cache = tempfile::tempdir().unwrap();
        let variables = [("CONSORT_KERNEL_CACHE", cache.path().to_str().unwrap()), ("CONSORT_CUDA_LIBRARIES", "off")];
        let (status, output) = rerun_under(&[SCRIPT, "--strict"], "compile", &variables);
        return assert!(status.success(), "{output}");
    }
    run_kernels();
    // SAFETY: it is NVIDIA's library, which the emulator has loaded already.
    let nvrtc = unsafe { libloading::Library::new(toolkit("lib/libnvrtc.so.13")) }.unwrap();
    let mut faults = BTreeMap::<String, Vec<String>>::new();
    for file in std::fs::read_dir(std::env::var("CONSORT_KERNEL_CACHE").unwrap()).unwrap().map(Result::unwrap) {
        // What the emulator caches as machine code is the source, with its headers in place.
        let image = std::fs::read(file.path()).unwrap();
        let file_name = file.file_name().into_string().unwrap();
        let name = file_name.trim_start_matches("consort_").split('-').next().unwrap();
        for architecture in ["sm_80", "sm_90a"] {
            let code = disassemble(&nvrtc, CStr::from_bytes_until_nul(&image).unwrap(), architecture);
            let fault = check(name, &code).err().map(|fault| format!("{file_name} on {architecture}: {fault}"));
            faults.entry(name.into()).or_default().extend(fault);
        }
    }
    assert!(WIDE.iter().chain(&["conv", "update"]).all(|&name| faults.contains_key(name)), "{:?}", faults.keys());
    assert_eq!(faults.into_values().flatten().collect::<Vec<_>>(), Vec::<String>::new());
}
