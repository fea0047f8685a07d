//! What an operation is called in traces and errors, in a form that costs nothing until it is shown.

use std::fmt;

use super::{BinaryOp, Op, ReduceOp, UnaryOp};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KernelName {
    /// The pattern of the operation's row in `table.rs`, such as `Op::Rope(layout)`. A thin reference keeps this small.
    Row(&'static &'static str),
    Unary(UnaryOp),
    Binary(BinaryOp),
    Reduce(ReduceOp),
}

impl Op {
    pub(crate) fn name(&self) -> KernelName {
        match self {
            Op::Unary(op) => KernelName::Unary(*op),
            Op::Binary(op) | Op::BinaryScalar { op, .. } => KernelName::Binary(*op),
            Op::Reduce { op, .. } => KernelName::Reduce(*op),
            other => KernelName::Row(other.pattern()),
        }
    }
}

impl fmt::Display for KernelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Row(pattern) => {
                let mut words = pattern.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
                f.write_str(words.nth(1).unwrap_or(pattern))
            }
            Self::Unary(op) => write!(f, "{op:?}"),
            Self::Binary(op) => write!(f, "{op:?}"),
            Self::Reduce(op) => write!(f, "{op:?}"),
        }
    }
}
