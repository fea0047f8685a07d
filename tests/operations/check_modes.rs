//! `CONSORT_CHECK`. A process reads it once, so each test runs itself again in a child.

use std::panic::{AssertUnwindSafe, catch_unwind};

use consort::nn::{BatchNorm2d, Conv2d, Embedding, KvCache, LayerNorm, Module, MultiHeadAttention};
use consort::train::{AdamW, Optimizer};
use consort::{AttentionOptions, ConvOptions, DType, ErrorKind, Reduction, Tensor, module, recompute};

use crate::program::this_program;
use crate::values::{failure, floats, list, tested, wave};

fn in_mode(mode: &str, test: &str, body: fn()) {
    if std::env::var("CONSORT_CHECK").is_ok_and(|current| current == mode) {
        return body();
    }
    let mut child = this_program(&[]);
    let output = child.args(["--exact", &format!("check_modes::{test}")]).env("CONSORT_CHECK", mode).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

#[track_caller]
fn assert_panics(operation: &str, call: impl FnOnce() -> Tensor) {
    let place = std::panic::Location::caller();
    let panic = catch_unwind(AssertUnwindSafe(call)).expect_err("the call should have panicked");
    let text = panic.downcast_ref::<String>().unwrap();
    assert!(text.starts_with(operation) && text.contains(&format!("{}:{}:", place.file(), place.line())), "{text}");
}

#[track_caller]
fn assert_blames(x: &Tensor, opening: &str, line: u32) {
    let error = failure(x);
    assert_eq!(error.kind(), ErrorKind::NonFinite);
    assert!(error.to_string().starts_with(opening), "{error}");
    assert_eq!(error.location().map(|place| (place.file(), place.line())), Some((file!(), line)));
}

#[derive(Clone)]
struct Model {
    table: Embedding,
    attention: MultiHeadAttention,
    norm: LayerNorm,
    conv: Conv2d,
    batch_norm: BatchNorm2d,
}

module!(Model { table, attention, norm, conv, batch_norm });

/// Trains and samples with every kind of mask, and a query that sees nothing.
fn ordinary_work() {
    let mut model = Model {
        table: Embedding::new(5, 4, tested()),
        attention: MultiHeadAttention::new(4, 2, tested()).dropout(0.1),
        norm: LayerNorm::new(4, tested()),
        conv: Conv2d::new(1, 1, 3, ConvOptions::default().padding(1), tested()),
        batch_norm: BatchNorm2d::new(1, tested()),
    };
    let (ids, mut optimizer) =
        (Tensor::arange(0, 6, 1, tested()).remainder(5).reshape([2, 3]), Optimizer::new(AdamW::new(0.01)));
    let (seen, plain) = (Tensor::ones([3, 3], DType::Bool, tested()).tril(-1), AttentionOptions::default);
    let masks = [plain().causal(true), plain().mask(&seen), plain().mask(&seen.where_cond(0.0, f32::NEG_INFINITY))];
    for (step, options) in masks.iter().cycle().take(6).enumerate() {
        if step == 3 {
            model.eval();
        }
        let x =
            recompute(&model.norm, &[&model.table.forward(&ids)], |norm, x| norm.forward(&x[0]).gelu().dropout(0.1));
        let x = model.attention.forward_cached(&x, &mut KvCache::new(), options.clone());
        let x = model.batch_norm.forward(&model.conv.forward(&x.unsqueeze(1))).relu().squeeze(1);
        let logits = x.linear(&model.table.weight, None);
        let visible = logits.masked_fill(&Tensor::arange(0, 5, 1, tested()).eq(4), f32::NEG_INFINITY).softmax(-1);
        let loss = logits.transpose(1, 2).cross_entropy(&ids)
            + visible.binary_cross_entropy(&visible.detach().round(), Reduction::Mean);
        optimizer.step(&mut model, &loss.backward().unwrap()).unwrap();
        for replacement in [false, true] {
            visible.flatten(0, 1).multinomial(2, replacement).wait().unwrap();
        }
    }
    consort::sync_all().unwrap();
}

#[test]
fn panic_mode_stops_at_the_failing_call() {
    in_mode("panic", "panic_mode_stops_at_the_failing_call", || {
        let (x, ids) = (wave(&[2, 3], 0, tested()), Tensor::from_vec(vec![7i64], [1], tested()));
        assert_panics("matmul: the inner sizes 3 and 2 differ", || x.matmul(&x));
        assert_panics("embedding: index 7", || x.embedding(&ids));
        assert_panics("zeros: out of memory", || Tensor::zeros([1 << 55], DType::F32, tested()));
        assert!(floats(&list(&[-1.0]).log())[0].is_nan());
        ordinary_work();
    });
}

#[test]
fn nan_mode_names_the_first_operation_to_leave_the_finite() {
    in_mode("nan", "nan_mode_names_the_first_operation_to_leave_the_finite", || {
        let x = list(&[0.0, -1.0]).requires_grad();
        assert_blames(&x.sqrt().exp().sum_all(), "sqrt: made a NaN", line!());
        assert_blames(&(x.abs().log() * 0.0), "log: made an infinity", line!());
        assert_blames(&(&x * 1e6).cast(DType::F16), "cast: made an infinity", line!());
        assert_blames(&x.full_like(f32::NEG_INFINITY).softmax(0), "softmax: made a NaN", line!());
        let (root, line) = (x.abs().sqrt(), line!());
        let grads = root.sum_all().backward().unwrap();
        assert_blames(grads.get(&x).unwrap(), "sqrt backward: made an infinity ([2] on", line);
    });
}

#[test]
fn nan_mode_raises_no_false_alarm() {
    in_mode("nan", "nan_mode_raises_no_false_alarm", ordinary_work);
}

#[test]
fn a_mistyped_mode_is_reported() {
    in_mode("nans", "a_mistyped_mode_is_reported", || {
        assert!(failure(&list(&[1.0])).to_string().contains("but must be `panic`, `nan` or empty"));
    });
}
