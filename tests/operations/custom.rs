//! Users' own operations run in the form that suits the device, and fail as ours do.

use consort::custom::{CustomOp, Launch, TensorSpec};
use consort::{DType, Device, Error, ErrorKind, Result, Tensor, get_client};

use crate::values::*;

const CUDA: &str = r#"
extern "C" __global__ void affine(const float* x, const float* y, float* sum, int* sign, unsigned count, float scale) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) sum[i] = x[i] * scale + y[i];
    if (i < count && x[i] > 0) sign[i] = 1;
}"#;

const WGSL: &str = "
struct Numbers { count: u32, scale: f32 }
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> sum: array<f32>;
@group(0) @binding(3) var<storage, read_write> positive: array<i32>;
@group(0) @binding(4) var<uniform> numbers: Numbers;
@compute @workgroup_size(256)
fn affine(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < numbers.count { sum[id.x] = x[id.x] * numbers.scale + y[id.x]; }
    if id.x < numbers.count && x[id.x] > 0 { positive[id.x] = 1; }
}";

fn launch(inputs: &[TensorSpec], _: &[TensorSpec]) -> Result<Launch> {
    Ok(Launch::for_elements(inputs[0].numel()).u32(inputs[0].numel() as u32).f32(2.0))
}

/// Gives `2x + y`, and 1 where `x` is positive.
fn shaped() -> CustomOp {
    CustomOp::new("affine", |inputs| match inputs {
        [x, y] if x == y && x.dtype == DType::F32 => Ok(vec![x.clone(), TensorSpec::new(DType::I32, &x.shape)]),
        _ => Err(Error::new(ErrorKind::Shape, "it takes two alike")),
    })
}

fn decomposed() -> CustomOp {
    shaped().decomposition(|x| vec![&x[0] * 2 + &x[1], x[0].gt(0).cast(DType::I32)])
}

/// Each kernel leaves the zeros of its second output unwritten.
fn with_kernels(op: CustomOp) -> CustomOp {
    let op = op.wgsl(WGSL, "affine", launch).cpu(|call| {
        let [x, y] = [call.input::<f32>(0)?, call.input::<f32>(1)?];
        let signs = call.output::<i32>(1)?;
        for (i, sum) in call.output::<f32>(0)?.iter_mut().enumerate() {
            *sum = x[i] * 2.0 + y[i];
            signs[i] += i32::from(x[i] > 0.0);
        }
        Ok(())
    });
    // SAFETY: the shape rule gives four tensors of `count` elements, of the kernel's types.
    unsafe { op.cuda(CUDA, "affine", launch) }
}

fn takes_kernels(device: Device) -> bool {
    matches!(device, Device::Cpu(_) | Device::Cuda(_) | Device::Vulkan(_) | Device::Metal(_))
}

fn is_gpu_with_kernels(device: Device) -> bool {
    takes_kernels(device) && !matches!(device, Device::Cpu(_))
}

#[track_caller]
fn assert_fails(x: &Tensor, kind: ErrorKind, text: &str) {
    let error = failure(x);
    assert!(error.kind() == kind && error.to_string().contains(text), "{:?}: {error}", error.kind());
    assert_eq!((error.operation(), error.location().unwrap().file()), (Some("affine"), file!()));
}

#[test]
fn a_kernel_takes_any_view_and_agrees_with_the_decomposition() {
    let device = tested();
    let all = wave(&[70, 50], 0, device);
    for x in [all.clone(), all.transpose(0, 1), all.narrow(0, 3, 9), all.narrow(1, 0, 0), all.slice((2, 2))] {
        let y = Tensor::ones([], DType::F32, device).expand(x.shape());
        let [wanted, wanted_signs] = decomposed().apply(&[&x, &y]);
        assert_close(&wanted, &floats(&x).iter().map(|x| 2.0 * x + 1.0).collect::<Vec<_>>());
        floats(&x.full_like(7));
        let [sum, signs] = with_kernels(shaped()).apply(&[&x, &y]);
        if takes_kernels(device) {
            assert_eq!(
                (floats(&sum), signs.to_vec::<i32>().unwrap()),
                (floats(&wanted), wanted_signs.to_vec().unwrap())
            );
        } else {
            assert_fails(&sum, ErrorKind::Device, "no kernel for");
        }
    }
}

#[test]
fn a_gradient_comes_from_its_rule_or_else_the_decomposition_and_is_never_missing_in_silence() {
    let [x, y] = [0, 1].map(|phase| wave(&[3], phase, tested()).requires_grad());
    let grads = |op: CustomOp| (op.apply::<2>(&[&x, &y])[0].clone() * list(&[1.0, 2.0, 3.0])).sum_all().backward();
    let tracked = grads(with_kernels(decomposed())).unwrap();
    assert_close(tracked.get(&x).unwrap(), &[2.0, 4.0, 6.0]);
    assert_close(tracked.get(&y).unwrap(), &[1.0, 2.0, 3.0]);

    let ruled = grads(with_kernels(decomposed()).gradient(|back| vec![Some(&back.grads[0] * 5), None])).unwrap();
    assert_close(ruled.get(&x).unwrap(), &[5.0, 10.0, 15.0]);
    assert!(ruled.get(&y).is_none());

    let error = |op| grads(op).unwrap_err().to_string();
    assert!(
        error(decomposed().gradient(|back| vec![Some(back.grads[0].sum_all()), None])).contains("gradient 0 is []")
    );
    assert!(error(decomposed().gradient(|_| panic!("no slope"))).contains("its gradient panicked: no slope"));
    let wanted = if takes_kernels(tested()) { "has no gradient" } else { "no kernel" };
    assert!(error(with_kernels(shaped())).contains(wanted));
}

#[test]
fn the_gradients_of_several_outputs_add_up() {
    let circle = CustomOp::new("circle", |x| Ok(vec![x[0].clone(); 2]))
        .decomposition(|x| vec![x[0].sin(), x[0].cos()])
        .gradient(|back| vec![Some(&back.grads[0] * &back.outputs[1] - &back.grads[1] * &back.outputs[0])]);
    let x = list(&[0.0, 1.0]).requires_grad();
    let [sine, cosine] = circle.apply(&[&x]);
    let grads = (sine * 2 + cosine).sum_all().backward().unwrap();
    assert_close(grads.get(&x).unwrap(), &[2.0, 2.0 * 1f32.cos() - 1f32.sin()]);
}

#[test]
fn a_mistake_in_its_rules_fails_its_outputs_and_names_the_cause() {
    let x = list(&[1.0, 2.0]);
    let first = |op: CustomOp| op.apply::<2>(&[&x, &x])[0].clone();
    assert_fails(&decomposed().apply::<2>(&[&x])[1], ErrorKind::Shape, "it takes two alike");
    assert_fails(&decomposed().apply::<1>(&[&x, &x])[0], ErrorKind::Shape, "gives 2 outputs, but the caller takes 1");
    assert_fails(&decomposed().apply::<2>(&[&x, &x.to(Device::Cpu(86))])[0], ErrorKind::Device, "move one");
    assert_fails(&first(CustomOp::new("affine", |x| Ok(vec![x[9].clone()]))), ErrorKind::Engine, "shape rule panicked");
    let huge = CustomOp::new("affine", |_| Ok(vec![TensorSpec::new(DType::U8, [usize::MAX; 2]); 2]));
    assert_fails(&first(huge), ErrorKind::Shape, "too many elements");
    assert_fails(&first(shaped().decomposition(<[Tensor]>::to_vec)), ErrorKind::Shape, "gives f32 [2] on");
    assert_fails(&first(shaped()), ErrorKind::Device, "no kernel for");
    let inherited =
        with_kernels(decomposed()).apply::<2>(&[&x, &x.index_select(0, &list(&[0.0, 5.0]).cast(DType::I32))]);
    assert_eq!(failure(&inherited[0]).operation(), Some("index_select"));
}

#[test]
fn a_closure_that_fails_panics_or_waits_fails_only_its_outputs_even_if_they_are_dropped() {
    let device = Device::Cpu(87);
    let x = wave(&[2], 0, device);
    let first = |op: CustomOp| op.apply::<2>(&[&x, &x])[0].clone();
    let lost = Error::new(ErrorKind::DeviceLost, "another runtime's device is lost");
    let failing = shaped().cpu(move |_| Err(lost.clone()));
    for _ in 0..2 {
        assert_fails(&first(failing.clone()), ErrorKind::Engine, "another runtime's");
    }
    assert_fails(&first(shaped().cpu(|_| panic!("oops"))), ErrorKind::Engine, "its kernel panicked: oops");
    assert_fails(&first(shaped().cpu(|call| call.input::<i64>(0).map(drop))), ErrorKind::DType, "input 0 is f32");
    let twice = shaped().cpu(|call| call.output::<f32>(0).and_then(|_| call.output::<f32>(0)).map(drop));
    assert_fails(&first(twice), ErrorKind::Invalid, "asked for already");
    let held = x.clone();
    assert_fails(&first(shaped().cpu(move |_| held.wait())), ErrorKind::Blocking, "actor's thread");

    drop(first(failing));
    assert_eq!(get_client(device).unwrap().sync().unwrap_err().operation(), Some("affine"));
    assert_close(&x.full_like(3), &[3.0, 3.0]);
}

#[test]
fn a_closure_needs_no_inputs_and_no_elements() {
    let (sender, calls) = std::sync::mpsc::channel();
    let op = CustomOp::new("foreign", |_| Ok(vec![TensorSpec::new(DType::Bool, [0])])).cpu(move |call| {
        sender.send((std::thread::current().name().map(String::from), call.output::<bool>(0)?.len())).unwrap();
        Ok(())
    });
    op.apply_on::<1>(Device::Cpu(88), &[])[0].wait().unwrap();
    assert_eq!(calls.try_iter().collect::<Vec<_>>(), [(Some("actor<cpu:88>".into()), 0)]);
}

#[test]
fn a_gpu_refuses_bad_source_and_bad_launches_and_goes_on() {
    let x = list(&[1.0, -2.0]);
    let with = |[cuda, wgsl]: [&str; 2], entry: &str, groups: [usize; 3]| {
        let launch = move |_: &[TensorSpec], _: &[TensorSpec]| Ok(Launch::new(groups, [256, 1, 1]).u32(2).f32(2.0));
        // SAFETY: the only source that compiles is the one that `with_kernels` uses, on two elements.
        let op = unsafe { decomposed().wgsl(wgsl, entry, launch).cuda(cuda, entry, launch) };
        op.apply::<2>(&[&x, &x])[0].clone()
    };
    for (broken, text) in [
        (with(["no kernel", "no kernel"], "affine", [1; 3]), "did not compile"),
        (with([CUDA, WGSL], "another", [1; 3]), "another"),
        (with([CUDA, WGSL], "../affine", [1; 3]), "entry point"),
        (with([CUDA, WGSL], "affine", [1, 1 << 40, 1]), "65535"),
    ] {
        if is_gpu_with_kernels(tested()) {
            assert!(failure(&broken).to_string().contains(text), "{}", failure(&broken));
        } else {
            assert_close(&broken, &[3.0, -6.0]);
        }
    }
    if matches!(tested(), Device::Vulkan(_) | Device::Metal(_)) {
        let vandal = with([CUDA, &WGSL.replace("positive[id.x] = 1", "y[id.x] = 0")], "affine", [1; 3]);
        assert_fails(&vandal, ErrorKind::Invalid, "writes to its input 1");
    }
    assert_close(&with([CUDA, WGSL], "affine", [1; 3]), &[3.0, -6.0]);
}
