//! An operation of your own, with a kernel for each kind of device and a gradient; and foreign code that runs under an
//! actor's priorities.
//!
//!     cargo run --release --example custom_op -- [DEVICE]

use std::time::{Duration, Instant};

use consort::custom::{CustomOp, Launch, TensorSpec};
use consort::{DType, Device, Error, ErrorKind, Job, Priority, Result, Tensor};

const CUDA: &str = r#"
extern "C" __global__ void softshrink(const float* x, float* y, unsigned count, float margin) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] > margin ? x[i] - margin : x[i] < -margin ? x[i] + margin : x[i] * 0.0f;
}"#;

const WGSL: &str = "
struct Numbers { count: u32, margin: f32 }
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<uniform> numbers: Numbers;

@compute @workgroup_size(256)
fn softshrink(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < numbers.count { y[id.x] = x[id.x] - clamp(x[id.x], -numbers.margin, numbers.margin); }
}";

/// Moves each value toward zero by `margin`, and stops there.
fn softshrink(margin: f32) -> CustomOp {
    let launch = move |inputs: &[TensorSpec], _: &[TensorSpec]| {
        let count = inputs[0].numel();
        Ok(Launch::for_elements(count).u32(count as u32).f32(margin))
    };
    let op = CustomOp::new("softshrink", |inputs| match inputs {
        [x] if x.dtype == DType::F32 => Ok(vec![x.clone()]),
        _ => Err(Error::new(ErrorKind::DType, "it takes one tensor of f32")),
    })
    .decomposition(move |x| vec![&x[0] - x[0].clamp(-margin, margin)])
    .cpu(move |call| {
        let x = call.input::<f32>(0)?;
        call.output::<f32>(0)?.iter_mut().zip(x).for_each(|(y, x)| *y = x - x.clamp(-margin, margin));
        Ok(())
    })
    .wgsl(WGSL, "softshrink", launch)
    .gradient(move |back| vec![Some(back.inputs[0].abs().gt(margin).where_cond(&back.grads[0], 0))]);
    // SAFETY: the shape rule admits one tensor of `f32`, which a GPU limits to 2^31 elements, and the kernel touches only
    // those below `count`.
    unsafe { op.cuda(CUDA, "softshrink", launch) }
}

/// Counts the primes below a bound. It stands for any long computation of another library's.
fn count_primes(bound: u64) -> CustomOp {
    CustomOp::new("count_primes", |_| Ok(vec![TensorSpec::new(DType::I64, [])])).cpu(move |call| {
        let count = &mut call.output::<i64>(0)?[0];
        for number in 2..bound {
            call.give_way()?;
            *count += i64::from((2..=number.isqrt()).all(|divisor| number % divisor != 0));
        }
        Ok(())
    })
}

fn main() -> Result<()> {
    let device: Device = std::env::args().nth(1).as_deref().unwrap_or("cpu").parse()?;
    let x = Tensor::from_vec(vec![-2.0f32, -0.25, 0.0, 0.75], [4], device).requires_grad();
    let [y] = softshrink(0.5).apply(&[&x]);
    let grads = y.sum_all().backward()?;
    println!("softshrink on {device}: {:?}", y.read::<f32>()?);
    println!("its gradient: {:?}", grads.get(&x).expect("y depends on x").read::<f32>()?);

    let cpu = Device::Cpu(0);
    let start = Instant::now();
    let [primes] =
        Job::new().priority(Priority::Low).run_blocking(|| Ok(count_primes(2_000_000).apply_on(cpu, &[])))?;
    std::thread::sleep(Duration::from_millis(20));
    let sum =
        Job::new().priority(Priority::High).run_blocking(|| Tensor::arange(0, 5, 1, cpu).sum_all().item::<i64>())?;
    println!("an urgent sum, {sum}, after {:.0?}", start.elapsed());
    println!("{} primes, after {:.0?}", primes.item::<i64>()?, start.elapsed());
    Ok(())
}
