//! What some operations require of the values in an input, and the errors that they give otherwise.
//!
//! The actor has the engine validate those values before the operation runs, so that a bad index changes nothing.

use super::{BinaryOp, Op, Scalar, Spec};
use crate::error::{ensure, error};
use crate::{Error, Result};

/// Which values an operation's inputs may hold. Any others make it fail.
#[derive(Clone, Copy)]
pub(super) enum Domain {
    Any,
    /// The second input holds indices into this dimension of the first.
    Indices {
        dim: usize,
    },
    /// The second input holds a label for each row of the first.
    Labels {
        ignore: i64,
    },
    /// The second input is true everywhere, or else this is the error.
    Condition(&'static str),
    /// The input with this number is not zero, if it holds integers.
    Divisor(usize),
    /// This number is not zero, if the input holds integers.
    ScalarDivisor(Scalar),
    /// The kernel itself refuses some values.
    KernelDecides,
}

impl Domain {
    #[inline]
    pub(super) fn of_pair(op: BinaryOp) -> Self {
        if op == BinaryOp::Remainder { Self::Divisor(1) } else { Self::Any }
    }

    #[inline]
    pub(super) fn with_scalar(op: BinaryOp, scalar: Scalar, reversed: bool) -> Self {
        match op {
            BinaryOp::Remainder if reversed => Self::Divisor(0),
            BinaryOp::Remainder => Self::ScalarDivisor(scalar),
            _ => Self::Any,
        }
    }
}

impl Op {
    /// The number of the input that must be validated before it runs, if there is one, and the check.
    pub(crate) fn value_check(&self, input: impl Fn(usize) -> Spec) -> Result<Option<(usize, ValueCheck)>> {
        Ok(match self.domain() {
            Domain::Any | Domain::KernelDecides => None,
            Domain::Indices { dim } => Some((1, ValueCheck::Index { bound: input(0).shape[dim] })),
            Domain::Labels { ignore } => Some((1, ValueCheck::Label { classes: input(0).shape[1], ignore })),
            Domain::Condition(message) => Some((1, ValueCheck::Condition(message))),
            Domain::Divisor(_) | Domain::ScalarDivisor(_) if input(0).dtype.is_float() => None,
            Domain::Divisor(number) => Some((number, ValueCheck::Divisor)),
            Domain::ScalarDivisor(scalar) => {
                ensure!(scalar.to_i64() != 0, Invalid, "{}", ValueCheck::Divisor.refusal(0));
                None
            }
        })
    }
}

/// A rule for every element of an integer or boolean input.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ValueCheck {
    Index { bound: usize },
    Label { classes: usize, ignore: i64 },
    Divisor,
    Condition(&'static str),
}

impl ValueCheck {
    #[inline(always)]
    pub(crate) fn allows(self, value: i64) -> bool {
        match self {
            Self::Index { bound } => (value as u64) < bound as u64,
            Self::Label { classes, ignore } => (value as u64) < classes as u64 || value == ignore,
            Self::Divisor | Self::Condition(_) => value != 0,
        }
    }

    /// Whether it allows every value, if their extremes are known.
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "tch"))]
    pub(crate) fn allows_all(self, extremes: Option<super::Extremes>) -> bool {
        let Some(super::Extremes { least, next, greatest }) = extremes else { return false };
        match self {
            Self::Index { bound } | Self::Label { classes: bound, .. } => {
                let within = |value: i64| (value as u64) < bound as u64;
                self.allows(least) && (least == greatest || within(next) && within(greatest))
            }
            Self::Divisor | Self::Condition(_) => least > 0 || greatest < 0,
        }
    }

    /// The error for the first value that is not allowed.
    pub(crate) fn refusal(self, value: i64) -> Error {
        match self {
            Self::Index { bound } => error!(Index, "index {value} is out of range for a dimension of size {bound}"),
            Self::Label { classes, .. } => error!(Index, "label {value} is out of range for {classes} classes"),
            Self::Divisor => error!(Invalid, "integer remainder by zero"),
            Self::Condition(message) => error!(Invalid, "{message}"),
        }
    }
}
