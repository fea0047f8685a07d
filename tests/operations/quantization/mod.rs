//! Quantized tensors: their values, their views and their products.

mod low_bit;
mod rows;
mod tiling;

use consort::library::FileLibrary;
use consort::nn::{Embedding, Linear, Lora, Module};
use consort::train::{Optimizer, Sgd};
use consort::{DType, Device, ErrorKind, Generator, Scheme, Slice, Tensor, module};

use crate::choices::check;
use crate::values::*;

/// Each with the greatest error that it may have, over the peak of a block.
const PLAIN: [(&str, f32); 9] = [
    ("int8", 0.5 / 127.0),
    ("int8-row-bf16", 0.504 / 127.0),
    ("int8-b7", 0.5 / 127.0),
    ("int4-b32-f16", 0.501 / 7.0),
    ("int4-b48-fp8", 0.563 / 7.0),
    ("int4-b64-f16-global", 0.501 / 7.0),
    ("int2-b16", 0.5),
    ("fp4", 1.0 / 6.0),
    ("nvfp4", 1.125 / 6.0),
];
const GGUF: [&str; 8] = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"];

fn scheme(text: &str) -> Scheme {
    text.parse().unwrap()
}

fn open(bytes: &[u8]) -> FileLibrary {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    FileLibrary::open(&file, tested()).unwrap()
}

fn fixture() -> FileLibrary {
    open(include_bytes!("../../fixtures/formats.gguf"))
}

fn noise(shape: &[usize], seed: u64) -> Tensor {
    Generator::new(seed).randn(shape, Device::Cpu(0)).to(tested())
}

#[track_caller]
fn assert_refused(x: &Tensor, cause: &str) {
    assert!(failure(x).to_string().contains(cause), "{} lacks {cause:?}", failure(x));
}

/// To within rounding the input to 16 bits, which moves each term by 2⁻¹⁶ of its group's peak.
#[track_caller]
fn assert_product(actual: &Tensor, a: &Tensor, b: &Tensor) {
    let [a, b] = [a, b].map(|x| x.detach().to(Device::Cpu(0)).dequantize());
    let (expected, bound) = (a.matmul(&b), (a.abs().matmul(&b.abs()) + 1e-30) * 1e-4);
    assert_eq!(actual.shape(), expected.shape());
    let excess = floats(&((actual.to(Device::Cpu(0)) - expected).abs() / bound));
    assert!(excess.iter().all(|&excess| excess <= 1.0), "{:?} by {:?}: {excess:?}", a.shape(), b.shape());
}

#[test]
fn schemes_are_parsed_and_printed_as_text() {
    for text in PLAIN.map(|(text, _)| text).into_iter().chain(GGUF).chain(low_bit::FORMATS) {
        assert_eq!(scheme(&format!(" {} ", text.to_uppercase())).to_string(), text);
        assert_eq!(serde_json::from_value::<Scheme>(serde_json::json!(scheme(text))).unwrap(), scheme(text));
    }
    let refusals = [
        ("q4_k_m", "q4_k"),
        ("int4-b0", "from 1 to 65536"),
        ("int4-f16-b32", "write int8"),
        ("int4-fp8-global", "for each block"),
        ("int4-b32-global", "f16 or fp8"),
        (&"x".repeat(65), "limit of 64"),
    ];
    for (text, cause) in refusals {
        assert!(text.parse::<Scheme>().unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn values_are_really_packed_and_round_ties_away_from_zero() {
    let packed = list(&[7.0, 0.5, -0.5, 2.5, -7.0]).quantize(scheme("int4-row-f16"));
    assert_eq!(floats(&packed), [7.0, 1.0, -1.0, 3.0, -7.0]);
    assert_eq!(packed.packed_bytes().unwrap().to_vec::<u8>().unwrap(), [0x17, 0x3f, 0x09, 0x00, 0x3c]);
    assert_eq!(floats(&list(&[6.0, 0.25, -2.5, 4.9, 0.2]).quantize(scheme("fp4"))), [6.0, 0.5, -3.0, 4.0, 0.0]);
    for (name, bytes) in [("int8", 516), ("int2-b16", 256), ("nvfp4", 292), ("q8_0", 544), ("q4_0", 288)] {
        let (device, source) = (reserved(80), noise(&[8, 64], 0));
        let (source, before) = (source.to(device), live_bytes(device));
        let packed = source.quantize(scheme(name));
        assert_eq!((packed.nbytes(), packed.scheme(), packed.device()), (bytes, Some(scheme(name)), device));
        assert!((live_bytes(device) as i64 - before as i64) <= bytes as i64);
    }
}

#[test]
fn rows_of_any_width_stay_within_the_bound_and_multiply_as_their_values() {
    for ((name, bound), width) in PLAIN.into_iter().flat_map(|plain| [1, 31, 33, 172].map(|width| (plain, width))) {
        let source = noise(&[7, width], 1) + 8;
        let packed = source.quantize(scheme(name));
        let (values, group) = (floats(&source), scheme(name).block_size().unwrap_or(width));
        let whole = values.iter().fold(0.0, |peak, x| x.abs().max(peak));
        for (row, decoded) in values.chunks(width).zip(floats(&packed).chunks(width)) {
            for (block, decoded) in row.chunks(group).zip(decoded.chunks(group)) {
                let peak =
                    if name.contains(['-', 'v']) { block.iter().fold(0.0, |p, x| x.abs().max(p)) } else { whole };
                assert!(
                    block.iter().zip(decoded).all(|(x, y)| (x - y).abs() <= bound * peak * 1.0001),
                    "{name} {width}"
                );
            }
        }
        for rows in [1, 19] {
            let x = noise(&[rows, width], 2);
            assert_product(&x.linear(&packed, None), &x, &packed.transpose(0, 1));
        }
    }
    assert_refused(&noise(&[2, 33], 0).quantize(scheme("q4_0")), "block size of 32");
    assert_refused(&noise(&[2, 256], 0).quantize(scheme("q4_k")), "read but not made");
}

#[test]
fn ggufs_formats_decode_and_are_made_as_pypis_gguf_has_them() {
    let file = fixture();
    for name in GGUF {
        let (packed, expected) = (file.tensor(name).unwrap(), file.tensor(&format!("{name}.decoded")).unwrap());
        assert_eq!((packed.scheme(), packed.shape()), (Some(scheme(name)), expected.shape()));
        // A GPU may fuse the product with the subtraction of a minimum.
        let tolerance = if matches!(tested(), Device::Cpu(_)) { 0.0 } else { 1e-6 };
        assert!(close(&floats(&packed), &floats(&expected), tolerance), "{name}");
        for rows in [1, 3, 21] {
            let (x, y) = (noise(&[rows, 512], 3), noise(&[rows, 2], 4));
            assert_product(&x.linear(&packed, None), &x, &expected.transpose(0, 1));
            assert_product(&x.linear(&packed.narrow(0, 1, 1), None), &x, &expected.narrow(0, 1, 1).transpose(0, 1));
            assert_product(&y.matmul(&packed), &y, &expected);
        }
    }
    for name in &GGUF[..2] {
        let made = [file.tensor("source").unwrap().quantize(scheme(name)), file.tensor(name).unwrap()];
        let [made, expected] = made.map(|x| x.packed_bytes().unwrap().to_vec::<u8>().unwrap());
        assert_eq!(made, expected, "{name}");
    }
}

#[test]
fn a_view_decodes_to_that_view_of_the_decoded_tensor() {
    let scales = (Tensor::arange(-32.0, 32.0, 1.0, tested()) / 6).exp().unsqueeze(1);
    let ramp = Tensor::arange(-1024.0, 1024.0, 1.0, tested()).reshape([64, 32]) * scales;
    check("quantized views", 60, |choices| {
        let source = if choices.one_in(2) { ramp.transpose(0, 1) } else { ramp.clone() };
        let mut packed = source.quantize(scheme(choices.pick(&["q8_0", "int8-b7", "nvfp4"])));
        let mut plain = packed.dequantize();
        for _ in 0..3 {
            let (dim, kind, step) = (choices.within(0..=1), choices.within(0..=4), choices.within(1..=3));
            let (start, across) = (choices.within(0..=plain.shape()[dim] / 2), choices.pick(&[1, 2, 16, 64]));
            [packed, plain] = [packed, plain].map(|x| match kind {
                0 => x.transpose(0, 1),
                1 if x.numel() % across == 0 => x.reshape([x.numel() / across, across]),
                2 => x.slice([0, 1].map(|own| if own == dim { Slice::stepped(start.., step) } else { (..).into() })),
                3 => x.narrow(0, 0, 1).expand([step, x.shape()[1]]),
                _ => x.to(Device::Cpu(1)).to(tested()),
            });
        }
        assert_eq!((packed.shape(), floats(&packed)), (plain.shape(), floats(&plain)));
        assert_eq!(floats(&(&packed + &packed)), floats(&(&plain + &plain)));
        let (x, y) = (noise(&[choices.pick(&[1, 9]), plain.shape()[0]], 5), noise(&[2, plain.shape()[1], 3], 6));
        assert_product(&x.matmul(&packed), &x, &plain);
        assert_product(&packed.matmul(&y), &plain, &y);
        let ids = Tensor::from_vec(vec![plain.shape()[0] as i32 - 1, 0], [1, 2], tested());
        assert_eq!(floats(&packed.embedding(&ids)), floats(&plain.embedding(&ids)));
    });
}

#[test]
fn extreme_blocks_are_right_or_refused_by_name() {
    let with = |value: f32, rest: f32| {
        Tensor::from_vec((0..192).map(|i| if i == 100 { value } else { rest }).collect(), [3, 64], tested())
    };
    for name in PLAIN.map(|(name, _)| name).into_iter().chain(["q8_0", "q4_0"]) {
        let quantized = |x: Tensor| x.quantize(scheme(name));
        assert_eq!(floats(&quantized(with(0.0, 0.0))), [0.0; 192]);
        assert!(floats(&quantized(with(1e-40, 1e-40))).iter().all(|x| x.abs() <= 2e-40), "{name}");
        for large in [1e7, f32::MAX] {
            match quantized(with(large, 1.0)).to_vec::<f32>() {
                Ok(values) => assert!((values[100] / large - 1.0).abs() < 0.1, "{name}"),
                Err(error) => assert!(error.to_string().contains("too large for"), "{error}"),
            }
        }
        let block = 36 / scheme(name).block_size().unwrap_or(64);
        for bad in [f32::NAN, f32::NEG_INFINITY] {
            assert_refused(&quantized(with(bad, 1.0)).sum_all(), &format!("block {block} of row 1 has a NaN"));
        }
    }
    assert_refused(&with(1e7, 1.0).quantize(scheme("q8_0")), "block 1 of row 1 reaches 1e7");
    let weight = noise(&[2, 64], 0).quantize(scheme("q8_0"));
    let y = floats(&with(f32::NAN, 0.0).linear(&weight, None));
    assert!(y[2].is_nan() && y[3].is_nan() && y[..2] == [0.0; 2] && y[4..] == [0.0; 2]);
}

#[test]
fn empty_tensors_and_mistakes_do_not_panic() {
    for [rows, width] in [[0, 32], [3, 0], [0, 0]] {
        let packed = Tensor::zeros([rows, width], DType::F32, tested()).quantize(scheme("nvfp4"));
        assert_eq!(floats(&noise(&[2, width], 0).linear(&packed, None)), vec![0.0; 2 * rows]);
        assert_eq!(floats(&noise(&[2, rows], 0).matmul(&packed)), vec![0.0; 2 * width]);
        assert!(floats(&packed.quantized_parts().unwrap().values).is_empty());
    }
    let packed = noise(&[4, 32], 0).quantize(scheme("q8_0"));
    assert_refused(&noise(&[], 0).quantize(scheme("int8")), "at least one dimension");
    assert_refused(&packed.cast(DType::I32).quantize(scheme("int8")), "needs floats");
    assert_refused(&packed.requires_grad(), "dequantize it first");
    assert_refused(&noise(&[2, 5], 0).matmul(&packed), "inner sizes 5 and 4");
    assert_eq!(failure(&packed.embedding(&Tensor::from_vec(vec![4i32], [1], tested()))).kind(), ErrorKind::Index);
    assert!(packed.transpose(0, 1).quantized_parts().unwrap_err().to_string().contains("cuts across"));
}

#[test]
fn parts_rebuild_the_tensor_and_must_agree_with_the_scheme() {
    for name in PLAIN.map(|(name, _)| name).into_iter().chain(["q8_0", "q4_0"]) {
        let packed = noise(&[2, 3, 96], 7).quantize(scheme(name));
        let parts = packed.quantized_parts().unwrap();
        assert_eq!(parts.global_scale.is_some(), scheme(name).is_two_level());
        let rebuilt =
            Tensor::from_quantized_parts(parts.scheme, &parts.values, &parts.scales, parts.global_scale.as_ref());
        assert_eq!((rebuilt.shape(), floats(&rebuilt)), (packed.shape(), floats(&packed)), "{name}");
    }
    let file = fixture();
    let parts = file.tensor("q5_k").unwrap().quantized_parts().unwrap();
    let blocks = parts.values.reshape([2, 16, 32]) * parts.scales.unsqueeze(2) - parts.minimums.unwrap().unsqueeze(2);
    assert_close(&blocks, &floats(&file.tensor("q5_k.decoded").unwrap()));

    let build = |name, values: &[f32], scales: &[f32], global: Option<f32>| {
        Tensor::from_quantized_parts(scheme(name), &list(values), &list(scales), global.map(|x| list(&[x])).as_ref())
    };
    assert_eq!(floats(&build("int4-b2-fp8-global", &[1.0, -8.0, 3.0], &[0.5, 2.0], Some(4.0))), [2.0, -16.0, 24.0]);
    assert_refused(&build("int4-b2", &[1.0; 3], &[], None), "need scales of [2]");
    assert_refused(&build("int4", &[1.0; 3], &[1.0; 3], None), "need scales of []");
    assert_refused(&build("int4-b2", &[1.0], &[1.0], Some(1.0)), "takes no global scale");
    assert_refused(&build("nvfp4", &[1.0], &[1.0], None), "needs one global scale");
    assert_refused(&build("nvfp4", &[1.0], &[1.0], Some(f32::NAN)), "scale is NaN");
    assert_refused(&build("int4", &[1.0, 8.0], &[1.0], None), "value 1 of row 0 is 8");
    assert_refused(&build("int4-row-f16", &[1.0], &[0.1], None), "scale 0 of row 0 is 0.1");
}

#[test]
fn products_and_lookups_do_not_expand_the_weights() {
    let device = reserved(81);
    let packed = Generator::new(8).randn([2100, 1024], Device::Cpu(0)).quantize(scheme("q4_0")).to(device);
    let before = peak_bytes(device);
    for rows in [1, 7] {
        let (x, y) = (noise(&[rows, 1024], 9).to(device), noise(&[rows, 2100], 10).to(device));
        assert_product(&x.linear(&packed, None), &x, &packed.transpose(0, 1));
        assert_product(&y.matmul(&packed), &y, &packed);
    }
    packed.embedding(&Tensor::from_vec(vec![0i32, 2099], [2], device)).wait().unwrap();
    assert!(peak_bytes(device) < before + packed.nbytes());
}

#[test]
fn adapters_on_a_quantized_layer_learn_and_are_saved_alone() {
    let mut base = Linear::new(32, 8, tested());
    base.quantize(scheme("q8_0")).unwrap();
    let (mut layer, mut fresh) = (Lora::new(base.clone(), 4, 8.0), Lora::new(base.clone(), 4, 8.0));
    let (x, labels) = (noise(&[8, 32], 12), Tensor::arange(0, 8, 1, tested()));
    assert_eq!(floats(&layer.forward(&x)), floats(&base.forward(&x)));
    let (mut optimizer, loss) =
        (Optimizer::new(Sgd::new(0.3)), |layer: &Lora| layer.forward(&x).cross_entropy(&labels));
    for _ in 0..20 {
        let grads = loss(&layer).backward().unwrap();
        optimizer.step(&mut layer, &grads).unwrap();
    }
    assert!(floats(&loss(&layer))[0] < floats(&loss(&fresh))[0] / 2.0);
    assert!(close(&floats(&layer.merged().forward(&x)), &floats(&layer.forward(&x)), 1e-3));

    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(layer.detached().save_trainable(&file).unwrap_err().to_string().contains("detached"));
    layer.save_trainable(&file).and_then(|()| fresh.load_trainable(&file)).unwrap();
    assert_eq!(floats(&fresh.forward(&x)), floats(&layer.forward(&x)));
}

#[test]
fn a_quantized_module_reports_its_errors_keeps_its_ties_and_passes_gradients() {
    struct Model {
        table: Embedding,
        odd: Linear,
        head: Linear,
    }
    module!(Model { table, odd, head });
    let table = Embedding::new(10, 64, tested());
    let head = Linear::from_weights(table.weight.clone(), Linear::new(1, 10, tested()).bias);
    let (original, mut model) = (table.weight.detach(), Model { table, odd: Linear::new(5, 2, tested()), head });

    let report = model.quantize(scheme("q4_0")).unwrap();
    let ([layer], [skipped]) = (&report.layers[..], &report.skipped[..]) else { panic!("{report}") };
    assert_eq!(
        (&*layer.name, layer.bytes_before, layer.bytes_after, &*skipped.name),
        ("table.weight", 2560, 360, "odd.weight")
    );
    let error = &original - &model.head.weight;
    assert_close(&((&error * &error).sum_all() / (&original * &original).sum_all()).sqrt(), &[layer.relative_error]);
    assert_close(&error.abs().amax_all(), &[layer.max_error]);

    model.unfreeze();
    let (x, labels) = (noise(&[6, 64], 11).requires_grad(), Tensor::arange(0, 6, 1, tested()));
    let grads = model.head.forward(&x).cross_entropy(&labels).backward().unwrap();
    let plain = x.linear(&model.head.weight.dequantize(), Some(&model.head.bias.as_ref().unwrap().detach()));
    let expected = plain.cross_entropy(&labels).backward().unwrap();
    assert!(close(&floats(grads.get(&x).unwrap()), &floats(expected.get(&x).unwrap()), 1e-3));
    Optimizer::new(Sgd::new(0.1)).step(&mut model, &grads).unwrap();
    assert!(model.head.weight.is_frozen() && model.head.weight.scheme() == Some(scheme("q4_0")));

    model.odd.weight.set(&Tensor::full([2, 5], f32::MAX, DType::F32, tested())).unwrap();
    assert!(model.quantize(scheme("int8-b8-f16")).unwrap_err().to_string().starts_with("odd.weight: "));
    assert_eq!(model.table.weight.scheme(), Some(scheme("q4_0")));
}
