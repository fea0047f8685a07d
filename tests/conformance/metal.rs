//! Takes the GPU engine's kernels as far towards Metal as can be done with no Mac.
//!
//! The cases and workloads run on a device that only writes WGSL. naga validates each kernel and translates it, as wgpu
//! has it do on macOS. Apple's compiler never sees the result, and nothing is computed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use consort::faults::Fault;
use consort::nn::{Lstm, Module as _, PagedKvCache, PagedKvOptions, Param, RnnOptions};
use consort::train::{AdamW, DataParallel, Optimizer, Sgd};
use consort::wgpu::naga::back::msl;
use consort::wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use consort::wgpu::naga::{self, AddressSpace, Module, StorageAccess};
use consort::{DType, Device, Priority, Tensor};

use crate::placement::Placement;
use crate::{Outcome, case, runner, workloads};

/// The first version with 64-bit integers, that of macOS 11, and the last that wgpu asks for.
const VERSIONS: [(u8, u8); 2] = [(2, 3), (3, 2)];
const BUFFER_SLOTS: usize = 31;
const SHARED_BYTES: u32 = 32 << 10;

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// What came of each kernel, by its name.
static TRANSLATED: Mutex<BTreeMap<String, Vec<Result<(), String>>>> = Mutex::new(BTreeMap::new());

fn record(name: &str, wgsl: &str) {
    let outcome = translate(wgsl).map_err(|cause| format!("{name}: {cause}"));
    TRANSLATED.lock().unwrap().entry(name.into()).or_default().push(outcome);
}

fn translate(wgsl: &str) -> Outcome<()> {
    let module = naga::front::wgsl::parse_str(wgsl).map_err(|cause| cause.emit_to_string(wgsl))?;
    // Those of the features that the engine asks for.
    let capabilities =
        Capabilities::SHADER_FLOAT16 | Capabilities::SHADER_FLOAT16_IN_FLOAT32 | Capabilities::SHADER_INT64;
    let mut validator = Validator::new(ValidationFlags::all(), capabilities & msl::supported_capabilities());
    let info = validator.validate(&module).map_err(|cause| cause.emit_to_string(wgsl))?;

    let shared = module.global_variables.iter().filter(|(_, variable)| variable.space == AddressSpace::WorkGroup);
    let bytes: u32 = shared.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).sum();
    if bytes > SHARED_BYTES {
        return Err(format!("it shares {bytes} bytes in a group, and Metal has {SHARED_BYTES}").into());
    }
    for lang_version in VERSIONS {
        let options = msl::Options {
            lang_version,
            per_entry_point_map: [(module.entry_points[0].name.clone(), slots(&module)?)].into(),
            fake_missing_bindings: false,
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            ..Default::default()
        };
        let (_, translation) = msl::write_string(&module, &info, &options, &Default::default())?;
        translation.entry_point_names[0].clone()?;
    }
    Ok(())
}

/// As wgpu assigns them: one for each binding, and then one for the bindings' lengths.
fn slots(module: &Module) -> Outcome<msl::EntryPointResources> {
    let mut resources = msl::BindingMap::new();
    for (_, variable) in module.global_variables.iter() {
        let Some(binding) = variable.binding else { continue };
        let mutable = variable.space.access().contains(StorageAccess::STORE);
        let buffer = Some(binding.binding.try_into()?);
        resources.insert(binding, msl::BindTarget { buffer, mutable, ..Default::default() });
    }
    let count = resources.len();
    if count + 1 > BUFFER_SLOTS {
        return Err(format!("it needs {} slots for buffers, and Metal has {BUFFER_SLOTS}", count + 1).into());
    }
    Ok(msl::EntryPointResources { resources, sizes_buffer: Some(count as u8), ..Default::default() })
}

fn run_cases(device: Device, placements: &[Placement]) -> Outcome<()> {
    for folder in case::folders() {
        for case in case::load(&folder)? {
            for &placement in placements {
                runner::observe(&case, device, placement)?.iter().try_for_each(|result| result.got.wait())?;
            }
        }
    }
    Ok(())
}

fn convert_and_sort(device: Device) -> Outcome<()> {
    for &from in DType::ALL {
        let x = Tensor::ones([3, 5000], from, device);
        DType::ALL.iter().try_for_each(|&to| x.cast(to).wait())?;
        x.sort(1, false).1.wait()?;
    }
    Ok(())
}

/// The workloads have GGUF's formats.
fn multiply_by_plain_schemes(device: Device) -> Outcome<()> {
    for code in ["int8", "int4", "int2", "fp4"] {
        for scales in ["", "-row-bf16", "-b32", "-b32-f16", "-b16-fp8", "-b32-f16-global", "-row-fp8-global"] {
            let weights =
                Tensor::ones([8, 64], DType::F32, Device::Cpu(0)).quantize(format!("{code}{scales}").parse()?);
            for rows in [1, 37] {
                Tensor::ones([rows, 64], DType::F32, device).linear(&weights.to(device), None).wait()?;
            }
        }
    }
    Ok(())
}

fn recur(device: Device) -> Outcome<()> {
    for dtype in FLOATS {
        let layer = Lstm::new(4, 4, RnnOptions::default(), device).to_dtype(dtype);
        let x = Tensor::ones([2, 3, 4], dtype, device).requires_grad();
        let grads = layer.forward(&x, None, None).0.sum_all().backward()?;
        grads.get(&x).ok_or("the input has no gradient")?.wait()?;
    }
    Ok(())
}

/// A prompt and then one more token, which take different kernels.
fn attend_to_pages(device: Device) -> Outcome<()> {
    for dtype in FLOATS {
        let mut cache = PagedKvCache::new(PagedKvOptions::new(1, 2, 8).dtype(dtype), device)?;
        let sequence = cache.sequence(&[1; 21], Priority::Normal, 0);
        for tokens in [20, 1] {
            let mut step = cache.step();
            let x = Tensor::ones([step.add(&sequence, tokens)?, 2, 8], dtype, device);
            step.attend(0, [&x; 3], 1.0, None).wait()?;
            step.commit()?;
        }
    }
    Ok(())
}

/// With so many parameters that launches take all the buffers that they may.
fn train(device: Device) -> Outcome<()> {
    let batch = Tensor::ones([4, 8], DType::F32, device);
    let model = |dtype| (0..70).map(|_| Param::new(Tensor::ones([8], dtype, device))).collect::<Vec<_>>();
    let optimizers = || {
        let plain = [Sgd::new(0.1).into(), Sgd::new(0.1).momentum(0.9).into(), AdamW::new(0.1).into()];
        plain.into_iter().flat_map(|plain: Optimizer| [plain.clone().clip_norm(1.0), plain])
    };
    let product = |model: &[Param]| model.iter().fold(batch.cast(model[0].dtype()), |x, weight| weight * &x);
    for dtype in FLOATS {
        for mut optimizer in optimizers() {
            let mut model = model(dtype);
            let grads = product(&model).sum_all().backward()?;
            optimizer.step(&mut model, &grads)?;
        }
        let mut trainer = DataParallel::new(model(DType::F32), AdamW::new(0.1), &[device])?.compute_dtype(dtype)?;
        trainer.step(&batch, |model, _| product(model).mean_all())?;
    }
    Ok(())
}

/// The name of each kernel in the source of the engine's shared part.
fn kernels_in_source() -> Outcome<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in std::fs::read_dir("src/devices/cube")? {
        let path = entry?.path();
        if path.is_file() {
            let source = std::fs::read_to_string(path)?;
            for opening in [".kernel(\"", "(gpu, \""] {
                names.extend(source.split(opening).skip(1).filter_map(|rest| Some(rest.split_once('"')?.0.into())));
            }
        }
    }
    Ok(names)
}

#[test]
fn every_kernel_translates_to_metal() -> Outcome<()> {
    let devices @ [fused, decomposed] = [Device::Cpu(94), Device::Cpu(95)];
    let _dry_runs = devices.map(|device| Fault::dry_run_metal(record).inject(device));
    let _hiding = Fault::no_fused_kernels().inject(decomposed);

    run_cases(fused, &[Placement::Dense, Placement::Permuted, Placement::Offset, Placement::Stepped])?;
    run_cases(decomposed, &[Placement::Dense])?;
    workloads::for_each(fused, |_, results| Ok(results.iter().try_for_each(Tensor::wait)?))?;
    convert_and_sort(fused)?;
    multiply_by_plain_schemes(fused)?;
    recur(fused)?;
    attend_to_pages(fused)?;
    train(fused)?;

    let translated = TRANSLATED.lock().unwrap();
    let outcomes = translated.values().flatten();
    let failures: Vec<&str> =
        outcomes.clone().filter_map(|outcome| outcome.as_ref().err()).map(String::as_str).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    let reached: BTreeSet<String> = translated.keys().cloned().collect();
    assert_eq!(reached, kernels_in_source()?, "the kernels that were reached, and those that there are");
    runner::announce(&format!("{} forms of {} kernels translate to Metal", outcomes.count(), reached.len()));
    Ok(())
}

#[test]
fn what_metal_lacks_is_refused() {
    let kernel = |globals: &str| translate(&format!("{globals} @compute @workgroup_size(1) fn main() {{}}"));
    let buffers = |count, ty| -> String {
        (0..count).map(|i| format!("@group(0) @binding({i}) var<storage> x{i}: array<{ty}>;")).collect()
    };
    kernel(&buffers(30, "i64")).unwrap();
    for (globals, cause) in [
        (buffers(31, "i64"), "32 slots"),
        (buffers(1, "f64"), "FLOAT64"),
        ("var<workgroup> x: array<f32, 8193>;".into(), "32772 bytes"),
    ] {
        let refusal = kernel(&globals).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}
