//! A linear layer on 1 to 128 rows, with weights of each dtype and scheme.

use consort::library::FileLibrary;
use consort::{DType, Device, Result, Scheme, Tensor};
use serde_json::json;

use crate::timer::Timer;

/// The outputs and the inputs of the layer.
const WEIGHT: [usize; 2] = [2048, 1024];
const SCHEMES: [&str; 8] = ["q8_0", "q4_0", "int8", "int8-row", "int4-b32-f16", "int2-b32", "fp4-b32", "nvfp4"];
/// GGUF's formats that cannot be made.
const READ_ONLY: [&str; 11] =
    ["q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "mxfp4"];

/// Every count up to 24, and then those on both sides of the sizes that kernels work in.
fn counts() -> impl Iterator<Item = usize> {
    (1..=24).chain([25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 96, 97, 127, 128])
}

pub(crate) fn run(timer: &mut Timer) -> Result<()> {
    let weight = Tensor::randn(WEIGHT, Device::Cpu(0));
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        sweep(timer, &dtype.to_string(), &weight.cast(dtype))?;
    }
    for scheme in SCHEMES {
        sweep(timer, scheme, &weight.quantize(scheme.parse()?))?;
    }
    for scheme in READ_ONLY {
        if counts().any(|count| timer.wants(&name(scheme, count))) {
            sweep(timer, scheme, &random_blocks(scheme.parse()?)?)?;
        }
    }
    Ok(())
}

/// Weights of random bytes, by way of a file. Read as a scale's exponent, each byte gives a normal number.
fn random_blocks(scheme: Scheme) -> Result<Tensor> {
    let shape = [WEIGHT[0], scheme.row_bytes(WEIGHT[1])?];
    let blocks = (Tensor::rand(shape, Device::Cpu(0)) * 56 + 64).cast(DType::U8).to_vec::<u8>()?;
    let listed = json!({"weight": {"scheme": scheme, "shape": WEIGHT}});
    let header = json!({
        "__metadata__": {"consort.quantized.version": "1", "consort.quantized.tensors": listed.to_string()},
        "weight": {"dtype": "U8", "shape": shape, "data_offsets": [0, blocks.len()]},
    })
    .to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &blocks].concat();
    let file = tempfile::NamedTempFile::new().expect("a temporary file can be made");
    std::fs::write(&file, bytes).expect("a temporary file can be written");
    FileLibrary::open(&file, Device::Cpu(0))?.tensor("weight")
}

fn name(kind: &str, count: usize) -> String {
    format!("rows_{kind}_{count}")
}

fn sweep(timer: &mut Timer, kind: &str, weight: &Tensor) -> Result<()> {
    for count in counts() {
        let x = Tensor::randn([count, WEIGHT[1]], weight.device()).cast(weight.dtype());
        timer.case(&name(kind, count), [&x], |[x]| x.linear(weight, None))?;
    }
    Ok(())
}
