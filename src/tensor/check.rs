//! The debugging modes of `CONSORT_CHECK`. Both wait for every instruction as it is queued, so both are slow.

use std::sync::LazyLock;

use super::launch::Tensors;
use super::{Tensor, scope};
use crate::error::error;
use crate::ops::{Op, Scalar};
use crate::{DType, Error, ErrorKind, Result, bf16, f16};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Off,
    /// Panic in the call that fails.
    Panic,
    /// Fail the first operation that makes a NaN or an infinity.
    Nan,
    /// The variable has some other value, which every operation reports.
    Mistyped,
}

#[inline]
pub(super) fn mode() -> Mode {
    static MODE: LazyLock<Mode> = LazyLock::new(|| {
        match std::env::var_os("CONSORT_CHECK").unwrap_or_default().to_string_lossy().trim().to_lowercase().as_str() {
            "" | "0" | "off" => Mode::Off,
            "panic" => Mode::Panic,
            "nan" => Mode::Nan,
            _ => Mode::Mistyped,
        }
    });
    *MODE
}

pub(super) fn on_failure(error: &Error) {
    assert!(mode() != Mode::Panic, "{}", error.clone().report());
}

/// How far from finite a tensor's worst value is.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worst {
    Finite,
    Infinite,
    Nan,
}

fn worst_of(values: impl Iterator<Item = f32>) -> Worst {
    let rate = |x: f32| {
        if x.is_nan() {
            Worst::Nan
        } else if x.is_infinite() {
            Worst::Infinite
        } else {
            Worst::Finite
        }
    };
    values.map(rate).max().unwrap_or(Worst::Finite)
}

fn worst<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Worst {
    let one = |tensor: &Tensor| {
        let data = tensor.request(scope::site()).wait_quietly().ok()?;
        Some(match tensor.dtype() {
            DType::F16 => worst_of(bytemuck::cast_slice(data.bytes()).iter().copied().map(f16::to_f32)),
            DType::BF16 => worst_of(bytemuck::cast_slice(data.bytes()).iter().copied().map(bf16::to_f32)),
            _ => worst_of(bytemuck::cast_slice(data.bytes()).iter().copied()),
        })
    };
    let floats = tensors.into_iter().filter(|tensor| tensor.dtype().is_float() && tensor.numel() > 0);
    floats.filter_map(one).max().unwrap_or(Worst::Finite)
}

impl Mode {
    /// Runs `queue`, and examines what came of `op`.
    #[cold]
    pub(super) fn watch(self, op: &Op, inputs: &[&Tensor], queue: impl FnOnce() -> Result<Tensors>) -> Result<Tensors> {
        // An infinity that was asked for, as in a mask, is no fault; nor is one that is only passed along.
        let asked = match op {
            Op::Fill(Scalar::Float(value), _) | Op::BinaryScalar { scalar: Scalar::Float(value), .. } => *value as f32,
            _ => 0.0,
        };
        self.examine(queue, || worst(inputs.iter().copied()).max(worst_of([asked].into_iter())))
    }

    /// As [`watch`](Self::watch), for values from the host or another device.
    #[cold]
    pub(super) fn watch_upload(self, tensor: Tensor) -> Result<Tensor> {
        self.examine(|| Ok(smallvec::smallvec![tensor]), || Worst::Infinite).map(|mut tensors| tensors.swap_remove(0))
    }

    fn examine(self, queue: impl FnOnce() -> Result<Tensors>, allowed: impl FnOnce() -> Worst) -> Result<Tensors> {
        if self == Self::Mistyped {
            return Err(error!(
                Invalid,
                "CONSORT_CHECK is {:?}, but must be `panic`, `nan` or empty",
                std::env::var_os("CONSORT_CHECK").unwrap_or_default()
            ));
        }
        let outputs = queue()?;
        if self == Self::Panic {
            let outcome = outputs[outputs.len() - 1].probe(scope::site()).wait_quietly();
            outcome.err().filter(|error| error.kind() != ErrorKind::Blocking).inspect(on_failure);
            return Ok(outputs);
        }
        match worst(&outputs) {
            Worst::Finite => Ok(outputs),
            made if made <= allowed() => Ok(outputs),
            made => Err(error!(NonFinite, "made {}", if made == Worst::Nan { "a NaN" } else { "an infinity" })),
        }
    }
}
