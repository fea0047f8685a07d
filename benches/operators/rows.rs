//! A linear layer on 1 to 128 rows, with weights of each dtype and scheme.

use consort::{DType, Device, Result, Tensor};

use crate::timer::Timer;

/// The outputs and the inputs of the layer.
const WEIGHT: [usize; 2] = [2048, 1024];
const SCHEMES: [&str; 8] = ["q8_0", "q4_0", "int8", "int8-row", "int4-b32-f16", "int2-b32", "fp4-b32", "nvfp4"];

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
    Ok(())
}

fn sweep(timer: &mut Timer, kind: &str, weight: &Tensor) -> Result<()> {
    for count in counts() {
        let x = Tensor::randn([count, WEIGHT[1]], weight.device()).cast(weight.dtype());
        timer.case(&format!("rows_{kind}_{count}"), [&x], |[x]| x.linear(weight, None))?;
    }
    Ok(())
}
