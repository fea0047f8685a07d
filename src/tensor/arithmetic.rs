//! Elementwise operations of several operands, which broadcast and promote as in PyTorch.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::launch::{apply, apply_donating};
use super::{Tensor, operation};
use crate::error::ensure;
use crate::ops::{BinaryOp, Op};
use crate::{DType, Result, Scalar, bf16, f16};

/// The other side of an elementwise operation: a `Tensor`, a `&Tensor` or a number, through `From`.
///
/// A tensor that is passed by value, and has no other handle, may have its memory reused for the result.
#[derive(Debug)]
pub struct Operand<'a>(Side<'a>);

#[derive(Debug)]
enum Side<'a> {
    Tensor(Cow<'a, Tensor>),
    Number(Scalar),
}

impl From<Tensor> for Operand<'_> {
    fn from(tensor: Tensor) -> Self {
        Self(Side::Tensor(Cow::Owned(tensor)))
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self(Side::Tensor(Cow::Borrowed(tensor)))
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    fn from(number: T) -> Self {
        Self(Side::Number(number.into()))
    }
}

impl Operand<'_> {
    fn tensor(&self) -> Option<&Tensor> {
        if let Side::Tensor(tensor) = &self.0 { Some(tensor) } else { None }
    }

    /// Its dtype, and its say in promotion: tensors count most, then those of rank 0, then numbers.
    fn claim(&self) -> (DType, u8) {
        match &self.0 {
            Side::Tensor(tensor) => (tensor.dtype(), 1 + u8::from(tensor.rank() > 0)),
            Side::Number(number) => (number.dtype(), 0),
        }
    }

    fn to_tensor(&self, dtype: DType, beside: &Tensor) -> Cow<'_, Tensor> {
        match &self.0 {
            Side::Tensor(tensor) if tensor.dtype() == dtype => Cow::Borrowed(tensor),
            Side::Tensor(tensor) => Cow::Owned(tensor.cast(dtype)),
            Side::Number(number) => Cow::Owned(Tensor::full([], *number, dtype, beside.device())),
        }
    }
}

/// The operand with less say decides the dtype only if it is of a higher category.
#[inline]
fn promote(a: &Operand, b: &Operand) -> DType {
    let claims = [a.claim(), b.claim()];
    let [(major, say), (minor, other_say)] = if claims[0].1 >= claims[1].1 { claims } else { [claims[1], claims[0]] };
    if say == other_say || minor.category() > major.category() { major.promote(minor) } else { major }
}

macro_rules! methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name<'a>(&self, other: impl Into<Operand<'a>>) -> Tensor {
                binary(stringify!($name), BinaryOp::$op, self.into(), other.into())
            }
        )*}
    };
}

methods! {
    /// Raises to a power.
    pow => Pow,
    /// The remainder of flooring division, which has the divisor's sign. An integer divisor of zero is an error.
    remainder => Remainder,
    /// The greater of each pair, or NaN if either is.
    maximum => Maximum,
    /// The lesser of each pair, or NaN if either is.
    minimum => Minimum,
    /// Where `self == other`.
    eq => Eq,
    /// Where `self != other`.
    ne => Ne,
    /// Where `self < other`.
    lt => Lt,
    /// Where `self <= other`.
    le => Le,
    /// Where `self > other`.
    gt => Gt,
    /// Where `self >= other`.
    ge => Ge,
    /// The bits that both have, of integers or booleans.
    bitwise_and => And,
    /// The bits that either has, of integers or booleans.
    bitwise_or => Or,
    /// The bits that just one has, of integers or booleans.
    bitwise_xor => Xor,
}

impl Tensor {
    /// Where both are nonzero.
    #[track_caller]
    pub fn logical_and(&self, other: impl std::borrow::Borrow<Tensor>) -> Tensor {
        let other = other.borrow();
        operation("logical_and", &[self, other], || Ok(self.cast(DType::Bool).bitwise_and(other.cast(DType::Bool))))
    }

    /// Where either is nonzero.
    #[track_caller]
    pub fn logical_or(&self, other: impl std::borrow::Borrow<Tensor>) -> Tensor {
        let other = other.borrow();
        operation("logical_or", &[self, other], || Ok(self.cast(DType::Bool).bitwise_or(other.cast(DType::Bool))))
    }

    /// Takes from `yes` where this boolean tensor is true, and from `no` elsewhere. This is PyTorch's `where`.
    #[track_caller]
    pub fn where_cond<'a, 'b>(&self, yes: impl Into<Operand<'a>>, no: impl Into<Operand<'b>>) -> Tensor {
        let yes = yes.into();
        let no = no.into();
        let operands: SmallVec<[_; 3]> = [Some(self), yes.tensor(), no.tensor()].into_iter().flatten().collect();
        operation("where_cond", &operands, || {
            let dtype = promote(&yes, &no);
            let yes = yes.to_tensor(dtype, self);
            let no = no.to_tensor(dtype, self);
            Ok(apply(Op::Select, &[self, &yes, &no])?.record(&[&yes, &no], [self], |input, grad, [condition]| {
                Ok(if input == 0 { condition.where_cond(grad, 0) } else { condition.where_cond(0, grad) })
            }))
        })
    }

    /// Puts `value` wherever a boolean mask is true.
    #[track_caller]
    pub fn masked_fill(&self, mask: &Tensor, value: impl Into<Scalar>) -> Tensor {
        operation("masked_fill", &[self, mask], || {
            Ok(mask.where_cond(Tensor::full([], value, self.dtype(), self.device()), self))
        })
    }

    /// Limits each element to a range. NaN stays NaN.
    #[track_caller]
    pub fn clamp(&self, min: impl Into<Scalar>, max: impl Into<Scalar>) -> Tensor {
        operation("clamp", &[self], || Ok(self.clamp_min(min).clamp_max(max)))
    }

    /// Raises each element to at least `min`.
    #[track_caller]
    pub fn clamp_min(&self, min: impl Into<Scalar>) -> Tensor {
        operation("clamp_min", &[self], || Ok(self.clamped(BinaryOp::Maximum, BinaryOp::Ge, min.into())))
    }

    /// Lowers each element to at most `max`.
    #[track_caller]
    pub fn clamp_max(&self, max: impl Into<Scalar>) -> Tensor {
        operation("clamp_max", &[self], || Ok(self.clamped(BinaryOp::Minimum, BinaryOp::Le, max.into())))
    }

    /// Unlike `maximum` and `minimum`, an element at the bound gets its whole gradient.
    fn clamped(&self, limit: BinaryOp, within: BinaryOp, bound: Scalar) -> Tensor {
        binary("clamp", limit, self.detach().into(), bound.into()).record(&[self], [self], move |_, grad, [x]| {
            Ok(binary("clamp", within, x.into(), bound.into()).where_cond(grad, 0))
        })
    }

    /// The same values, which fail with `message` unless `condition` holds everywhere.
    pub(crate) fn checked(&self, condition: &Tensor, message: &'static str) -> Result<Tensor> {
        Ok(apply(Op::Check(message), &[self, condition])?.record(&[self], [], |_, grad, []| Ok(grad.clone())))
    }
}

/// At least one operand is a tensor.
#[track_caller]
pub(super) fn binary(name: &'static str, op: BinaryOp, a: Operand, b: Operand) -> Tensor {
    let operands: &[&Tensor] = match (a.tensor(), b.tensor()) {
        (Some(a), Some(b)) => &[a, b],
        (a, b) => &[a.or(b).expect("one of them is a tensor")],
    };
    let is_tracked = !op.is_comparison() && operands.iter().any(|operand| operand.is_tracked());
    // A gradient rule may save its operands, so they cannot be donated.
    let donates = |side: &Operand| !is_tracked && matches!(side.0, Side::Tensor(Cow::Owned(_)));
    operation(name, operands, || {
        let has_bool = || a.claim().0 == DType::Bool || b.claim().0 == DType::Bool;
        ensure!(op != BinaryOp::Sub || !has_bool(), DType, "not defined for bool; use `logical_not` or `bitwise_xor`");
        let dtype = if op == BinaryOp::Div { promote(&a, &b).or_f32() } else { promote(&a, &b) };
        let (side, scalar, reversed) = match (&a.0, &b.0) {
            (_, Side::Number(scalar)) if !matches!(op, BinaryOp::Maximum | BinaryOp::Minimum) => (&a, *scalar, false),
            (Side::Number(scalar), _) => (&b, *scalar, true),
            _ => {
                let left = a.to_tensor(dtype, operands[0]);
                let right = b.to_tensor(dtype, operands[0]);
                let y = apply_donating(Op::Binary(op), &[&left, &right], &[donates(&a), donates(&b)])?;
                return Ok(if is_tracked { record_pair(op, &y, &left, &right) } else { y });
            }
        };
        let scalar = beside(op, scalar, dtype)?;
        let x = side.to_tensor(dtype, operands[0]);
        let y = apply_donating(Op::BinaryScalar { op, scalar, reversed }, &[&x], &[donates(side)])?;
        Ok(if is_tracked { record_scalar(op, &y, &x, scalar.to_f64(), reversed) } else { y })
    })
}

/// A number as an operation takes it beside a tensor of this dtype.
fn beside(op: BinaryOp, scalar: Scalar, dtype: DType) -> Result<Scalar> {
    let negative_power = op == BinaryOp::Pow && !dtype.is_float() && scalar.to_i64() < 0;
    ensure!(!negative_power, Invalid, "integers cannot be raised to a negative power");
    // A number is compared at the tensor's precision, so that `half(0.1) == 0.1`. An integer wraps, as in PyTorch.
    let wraps = op.is_comparison() || op == BinaryOp::Remainder;
    Ok(match dtype {
        DType::F16 if op.is_comparison() => f16::from_f64(scalar.to_f64()).into(),
        DType::BF16 if op.is_comparison() => bf16::from_f64(scalar.to_f64()).into(),
        DType::I32 if wraps => (scalar.to_i64() as i32).into(),
        DType::I8 if wraps => (scalar.to_i64() as i8).into(),
        DType::U8 if wraps => (scalar.to_i64() as u8).into(),
        _ => scalar,
    })
}

fn record_pair(op: BinaryOp, y: &Tensor, a: &Tensor, b: &Tensor) -> Tensor {
    use BinaryOp::*;
    if matches!(op, Add | Sub) {
        return y.record(&[a, b], [], move |input, grad, []| {
            Ok(if (op, input) == (Sub, 1) { -grad } else { grad.clone() })
        });
    }
    let saved = match op {
        Mul => [a.saved_for(b), b.saved_for(a)],
        Div => [a.saved_for(b), b],
        Remainder => [a.saved_for(b), b.saved_for(b)],
        _ => [a, b],
    };
    y.record(&[a, b], saved, move |input, grad, [a, b]| {
        let (own, other) = if input == 0 { (a, b) } else { (b, a) };
        Ok(match (op, input) {
            (Mul, _) => grad * other,
            (Div, 0) => grad / b,
            (Div, _) => -grad * (a / b / b),
            // Where the power does not vary, as at 0 to the 0, the gradient is 0 rather than NaN.
            // In a half type, taking 1 from the exponent could round it to a whole number.
            (Pow, 0) => grad * (b * a.cast(DType::F32).pow((b.cast(DType::F32) - 1).masked_fill(&b.eq(0), 0))),
            (Pow, _) => grad * (a.pow(b) * a.masked_fill(&a.eq(0).logical_and(b.ge(0)), 1).log()),
            (Remainder, 0) => grad.clone(),
            (Remainder, _) => -grad * floored_quotient(&a.cast(DType::F32), &b.cast(DType::F32)),
            // Equal operands share the gradient.
            (Maximum, _) => own.eq(other).where_cond(grad * 0.5, grad).masked_fill(&own.lt(other), 0),
            (Minimum, _) => own.eq(other).where_cond(grad * 0.5, grad).masked_fill(&own.gt(other), 0),
            _ => unreachable!("{op:?} has no gradient"),
        })
    })
}

/// The whole number that goes with `a.remainder(b)`. Flooring `a / b` would be one too many where that rounds up.
fn floored_quotient(a: &Tensor, b: &Tensor) -> Tensor {
    let (quotient, remainder) = (a / b, a.remainder(b));
    // The remainder is infinite only for an infinite divisor of the other sign.
    let whole = (&quotient - &remainder / b).round().masked_fill(&remainder.isinf(), -1);
    b.eq(0).where_cond(quotient, whole)
}

fn record_scalar(op: BinaryOp, y: &Tensor, x: &Tensor, scalar: f64, reversed: bool) -> Tensor {
    use BinaryOp::*;
    let y = match (op, reversed) {
        (Sub, true) => y.record(&[x], [], |_, grad, []| Ok(-grad)),
        (Mul, _) => y.record(&[x], [], move |_, grad, []| Ok(grad * scalar)),
        (Div, false) => y.record(&[x], [], move |_, grad, []| Ok(grad / scalar)),
        (Div, true) => y.record(&[x], [x, y], |_, grad, [x, y]| Ok(-grad * (y / x))),
        (Pow, _) if scalar == 0.0 => y.record(&[x], [], |_, grad, []| Ok(grad.zeros_like())),
        (Pow, _) => y.record(&[x], [x], move |_, grad, [x]| Ok(grad * (x.pow(scalar - 1.0) * scalar))),
        _ => y.record(&[x], [], |_, grad, []| Ok(grad.clone())),
    };
    if matches!(op, Mul | Div) {
        super::label_counts::note_factor(&y, scalar);
    }
    y
}
