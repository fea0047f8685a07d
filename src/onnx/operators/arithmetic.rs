//! Elementwise arithmetic, comparisons and logic. Sizes are computed with these, so they have forms for the host too.

use crate::onnx::array::{Array, float, integer};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel};
use crate::onnx::errors::require;
use crate::onnx::value::Value;
use crate::{DType, Operand, Result, Scalar, Tensor};

/// An operator of two operands that broadcast.
#[derive(Clone, Copy)]
struct Binary {
    floats: fn(f64, f64) -> Scalar,
    /// `None` leaves the case to the device.
    integers: fn(i64, i64) -> Option<Scalar>,
    device: fn(&Tensor, Operand) -> Tensor,
    /// The same with the operands exchanged, which lets a number on the left stay a number.
    reversed: Option<fn(&Tensor, Operand) -> Tensor>,
    gives_bool: bool,
}

macro_rules! arithmetic {
    ($floats:expr, $integers:expr, $device:expr, $reversed:expr) => {
        Binary {
            floats: |a, b| ($floats as fn(f64, f64) -> f64)(a, b).into(),
            integers: |a, b| ($integers as fn(i64, i64) -> Option<i64>)(a, b).map(Scalar::from),
            device: $device,
            reversed: $reversed,
            gives_bool: false,
        }
    };
}

macro_rules! comparison {
    ($operator:tt, $method:ident, $reversed:ident) => {
        Binary {
            floats: |a, b| (a $operator b).into(),
            integers: |a, b| Some((a $operator b).into()),
            device: |a, b| a.$method(b),
            reversed: Some(|b, a| b.$reversed(a)),
            gives_bool: true,
        }
    };
}

macro_rules! bitwise {
    ($operator:tt, $method:ident) => {
        arithmetic!(|_, _| f64::NAN, |a, b| Some(a $operator b), |a, b| a.$method(b), Some(|b, a| b.$method(a)))
    };
}

const ADD: Binary = arithmetic!(|a, b| a + b, |a, b| Some(a.wrapping_add(b)), |a, b| a + b, Some(|b, a| b + a));
const SUB: Binary = arithmetic!(|a, b| a - b, |a, b| Some(a.wrapping_sub(b)), |a, b| a - b, None);
const MUL: Binary = arithmetic!(|a, b| a * b, |a, b| Some(a.wrapping_mul(b)), |a, b| a * b, Some(|b, a| b * a));
const DIV: Binary = arithmetic!(|a, b| a / b, i64::checked_div, |a, b| a / b, None);
const MAX: Binary =
    arithmetic!(|a, b| if a.is_nan() || a > b { a } else { b }, |a, b| Some(a.max(b)), |a, b| a.maximum(b), None);
const MIN: Binary =
    arithmetic!(|a, b| if a.is_nan() || a < b { a } else { b }, |a, b| Some(a.min(b)), |a, b| a.minimum(b), None);

impl Binary {
    fn on_host(&self, a: &Value, b: &Value) -> Option<Value> {
        let (a, b) = (a.array()?, b.array()?);
        let apply = |[x, y]: [Scalar; 2]| match a.dtype.is_float() || b.dtype.is_float() {
            true => Some((self.floats)(float(x), float(y))),
            false => (self.integers)(integer(x), integer(y)),
        };
        Array::zip([a, b], if self.gives_bool { DType::Bool } else { a.dtype }, apply).map(Value::from)
    }

    fn apply(&self, call: &Call, a: &Value, b: &Value) -> Result<Value> {
        if let Some(result) = self.on_host(a, b) {
            return Ok(result);
        }
        let result = match (number_beside(b, a), number_beside(a, b).zip(self.reversed)) {
            (Some(b), _) => (self.device)(&call.upload(a)?, b.into()),
            (_, Some((a, reversed))) => reversed(&call.upload(b)?, a.into()),
            _ => (self.device)(&call.upload(a)?, call.upload(b)?.into()),
        };
        result.check().map(|()| result.into())
    }

    fn kernel(self) -> Kernel {
        Kernel::new(move |call| {
            require_alike(call, 0)?;
            self.apply(call, call.value(0)?, call.value(1)?)
        })
    }

    /// For an operator that takes any number of operands.
    fn folded(&self, call: &Call) -> Result<Value> {
        require_alike(call, 0)?;
        (1..call.inputs.len())
            .try_fold(call.value(0)?.clone(), |total, next| self.apply(call, &total, call.value(next)?))
    }

    /// For an operator whose integers take several operations on a device.
    fn kernel_with(self, integers: fn(&Tensor, &Tensor) -> Tensor) -> Kernel {
        Kernel::new(move |call| {
            require_alike(call, 0)?;
            let (a, b) = (call.value(0)?, call.value(1)?);
            if call.dtype(0)?.is_float() {
                return self.apply(call, a, b);
            }
            self.on_host(a, b).map_or_else(|| Ok(integers(&call.upload(a)?, &call.upload(b)?).into()), Ok)
        })
    }
}

/// ONNX promotes nothing, so the inputs from `first` on must have one dtype. Floats may differ, as after `to_dtype`.
fn require_alike(call: &Call, first: usize) -> Result<()> {
    let mut operands = call.inputs.iter().skip(first).flatten().filter(|operand| !operand.is_empty());
    let Some((dtype, _)) = operands.next().map(|operand| operand.layout()).transpose()? else { return Ok(()) };
    for other in operands {
        let (other, _) = other.layout()?;
        require!(other == dtype || other.is_float() && dtype.is_float(), DType, "it cannot mix {dtype} and {other}");
    }
    Ok(())
}

/// A value as a plain number, if it adds no dimension to the other operand.
fn number_beside(value: &Value, other: &Value) -> Option<Scalar> {
    value.number().filter(|_| value.layout().ok().zip(other.layout().ok()).is_some_and(|(a, b)| a.1.len() <= b.1.len()))
}

fn unary(floats: fn(f64) -> f64, integers: fn(i64) -> i64, device: fn(&Tensor) -> Tensor) -> Kernel {
    Kernel::new(move |call| {
        let apply = |x: Scalar| if let Scalar::Float(x) = x { floats(x).into() } else { integers(integer(x)).into() };
        call.either(call.value(0)?, |x| Some(x.map(x.dtype, apply)), |x| device(&x))
    })
}

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "Add" => ADD.kernel(),
        "Sub" => SUB.kernel(),
        "Mul" => MUL.kernel(),
        "Div" => DIV.kernel_with(quotient),
        "Mod" if node.flag("fmod", false) => {
            let host = arithmetic!(|a, b| a % b, i64::checked_rem, |a, b| a.remainder(b), None);
            Kernel::new(move |call| {
                require_alike(call, 0)?;
                match host.on_host(call.value(0)?, call.value(1)?) {
                    Some(result) => Ok(result),
                    None => Ok(truncated_remainder(&call.tensor(0)?, &call.tensor(1)?).into()),
                }
            })
        }
        "Mod" => arithmetic!(
            |a, b| if a % b != 0.0 && (a < 0.0) != (b < 0.0) { a % b + b } else { a % b },
            |a, b| a.checked_rem(b).map(|rest| if rest != 0 && (a < 0) != (b < 0) { rest + b } else { rest }),
            |a, b| a.remainder(b),
            None
        )
        .kernel(),
        "Pow" => {
            let power = arithmetic!(f64::powf, |a, b| Some(a.wrapping_pow(b.try_into().ok()?)), |a, b| a.pow(b), None);
            Kernel::new(move |call| {
                let is_on_host = call.array(0).and(call.array(1)).is_some();
                if !is_on_host && call.dtype(0)?.is_integer() && call.dtype(1)?.is_float() {
                    return Ok(integer_power(&call.tensor(0)?, &call.tensor(1)?).into());
                }
                let (result, dtype) = (power.apply(call, call.value(0)?, call.value(1)?)?, call.dtype(0)?);
                call.either(&result, |x| Some(x.clone()), |x| x.cast(dtype))
            })
        }
        "Max" => Kernel::new(|call| MAX.folded(call)),
        "Min" => Kernel::new(|call| MIN.folded(call)),
        "Sum" => Kernel::new(|call| ADD.folded(call)),
        "Mean" => Kernel::new(|call| Ok(call.upload(&ADD.folded(call)?)? / call.inputs.len())),
        "Clip" => {
            let attributes = [node.float("min"), node.float("max")];
            Kernel::new(move |call| clip(call, attributes))
        }
        "Equal" => comparison!(==, eq, eq).kernel(),
        "Less" => comparison!(<, lt, gt).kernel(),
        "LessOrEqual" => comparison!(<=, le, ge).kernel(),
        "Greater" => comparison!(>, gt, lt).kernel(),
        "GreaterOrEqual" => comparison!(>=, ge, le).kernel(),
        "And" | "BitwiseAnd" => bitwise!(&, bitwise_and).kernel(),
        "Or" | "BitwiseOr" => bitwise!(|, bitwise_or).kernel(),
        "Xor" | "BitwiseXor" => bitwise!(^, bitwise_xor).kernel(),
        "BitShift" => {
            let is_left =
                node.required("direction", |node, name| Some(node.choice(name, &["LEFT", "RIGHT"]))) == "LEFT";
            Kernel::new(move |call| {
                require_alike(call, 0)?;
                Ok(shifted(&call.tensor(0)?, &call.tensor(1)?, is_left))
            })
        }
        "Where" => Kernel::new(select),
        "Not" => unary(|x| f64::from(x == 0.0), |x| i64::from(x == 0), Tensor::logical_not),
        "BitwiseNot" => unary(|_| f64::NAN, |x| !x, |x| -x - 1),
        "Neg" => unary(|x| -x, i64::wrapping_neg, |x| -x),
        "Abs" => unary(f64::abs, i64::wrapping_abs, Tensor::abs),
        "Floor" => unary(f64::floor, |x| x, Tensor::floor),
        "Ceil" => unary(f64::ceil, |x| x, Tensor::ceil),
        "Round" => unary(f64::round_ties_even, |x| x, Tensor::round),
        "Sqrt" => unary(f64::sqrt, |x| x.max(0).isqrt(), Tensor::sqrt),
        "Reciprocal" => unary(f64::recip, |x| 1i64.checked_div(x).unwrap_or(0), Tensor::reciprocal),
        _ => return None,
    })
}

/// The remainder that has the sign of `a`.
fn truncated_remainder(a: &Tensor, b: &Tensor) -> Tensor {
    if a.dtype().is_float() {
        let magnitude = a.abs().remainder(b.abs());
        return a.lt(0).where_cond(-&magnitude, &magnitude);
    }
    let floored = a.remainder(b);
    floored.ne(0).logical_and(a.lt(0).ne(b.lt(0))).where_cond(&floored - b, &floored)
}

/// The quotient of integers, rounded toward zero.
pub(super) fn quotient(a: &Tensor, b: &Tensor) -> Tensor {
    exact_quotient(&(a - truncated_remainder(a, b)), b)
}

/// An integer to a float's power. `f32` would lose digits, so a whole power is taken in integers.
fn integer_power(base: &Tensor, exponent: &Tensor) -> Tensor {
    let is_whole = exponent.ge(0).logical_and(exponent.lt(64)).logical_and(exponent.floor().eq(exponent));
    let exact = base.pow(is_whole.where_cond(exponent, 0).cast(base.dtype()));
    is_whole.where_cond(exact, base.cast(DType::F32).pow(exponent.cast(DType::F32)).cast(base.dtype()))
}

/// The quotient of integers that divide evenly. Tensors divide in `f32`, so each round finds some 20 more of its bits.
fn exact_quotient(a: &Tensor, b: &Tensor) -> Tensor {
    let rounds = if a.dtype() == DType::I64 { 4 } else { 2 };
    let [wide, divisor] = [a, b].map(|x| x.cast(DType::I64));
    let estimate = |rest: &Tensor| (rest / &divisor).round().clamp(-9e18, 9e18).cast(DType::I64);
    (1..rounds)
        .fold(estimate(&wide), |quotient, _| estimate(&(&wide - &quotient * &divisor)) + quotient)
        .cast(a.dtype())
}

/// A count that is negative, or is the dtype's width or more, shifts every bit out.
fn shifted(x: &Tensor, count: &Tensor, is_left: bool) -> Tensor {
    let (wide, count) = (x.cast(DType::I64), count.cast(DType::I64));
    let is_within = count.ge(0).logical_and(count.lt(if is_left { 64 } else { 63 }));
    let factor = Tensor::full([], 2, DType::I64, x.device()).pow(is_within.where_cond(&count, 0));
    match is_left {
        true => is_within.where_cond(wide * factor, 0),
        false => {
            let quotient = exact_quotient(&(&wide - wide.remainder(&factor)), &factor);
            is_within.where_cond(quotient, -wide.lt(0).cast(DType::I64))
        }
    }
    .cast(x.dtype())
}

fn clip(call: &Call, attributes: [Option<f64>; 2]) -> Result<Value> {
    require_alike(call, 0)?;
    let mut x = call.value(0)?.clone();
    for (side, limit) in [MAX, MIN].iter().enumerate() {
        let bound = call.optional(1 + side).cloned().or(attributes[side].map(|bound| Value::scalar(bound, DType::F32)));
        x = match (&x, bound.as_ref().map(|bound| (bound, bound.number()))) {
            (_, None) => continue,
            // Unlike `maximum`, these give an element at the bound its whole gradient.
            (Value::Device(x), Some((_, Some(bound)))) if side == 0 => x.clamp_min(bound).into(),
            (Value::Device(x), Some((_, Some(bound)))) => x.clamp_max(bound).into(),
            (_, Some((bound, _))) => limit.apply(call, &x, bound)?,
        };
    }
    Ok(x)
}

fn select(call: &Call) -> Result<Value> {
    require_alike(call, 1)?;
    let [condition, yes, no] = [call.value(0)?, call.value(1)?, call.value(2)?];
    let pick = |[condition, yes, no]: [Scalar; 3]| Some(if integer(condition) != 0 { yes } else { no });
    let on_host = || Array::zip([condition.array()?, yes.array()?, no.array()?], yes.array()?.dtype, pick);
    if let Some(result) = on_host() {
        return Ok(result.into());
    }
    let condition = call.upload(condition)?;
    Ok(match (number_beside(yes, no), number_beside(no, yes)) {
        (_, Some(no)) => condition.where_cond(call.upload(yes)?, no),
        (Some(yes), _) => condition.where_cond(yes, call.upload(no)?),
        _ => condition.where_cond(call.upload(yes)?, call.upload(no)?),
    }
    .into())
}
