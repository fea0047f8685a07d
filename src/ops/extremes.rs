//! What the host knows of the integers in a buffer on a GPU.
//!
//! Labels and token ids nearly always come from the host, or are cut, padded and joined from such. An engine that
//! follows their extremes through those operations can validate them without waiting for its device.

use super::{BinaryOp, DType, Distribution, Op, ReduceOp, Scalar, Spec};

/// Every value is `least`, or from `next` to `greatest`. The gap leaves room for a label that is to be ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Extremes {
    pub least: i64,
    pub next: i64,
    pub greatest: i64,
}

impl Extremes {
    /// Those of a dense buffer's bytes, if it holds integers.
    pub(crate) fn of(bytes: &[u8], dtype: DType) -> Option<Self> {
        fn of<T: bytemuck::Pod + Ord + Into<i64>>(bytes: &[u8]) -> Option<Extremes> {
            let values = bytemuck::try_cast_slice::<u8, T>(bytes).ok()?.iter().copied();
            let (least, greatest) = (values.clone().min()?, values.clone().max()?);
            let next = values.map(|value| if value == least { greatest } else { value }).min()?;
            Some(Extremes { least: least.into(), next: next.into(), greatest: greatest.into() })
        }
        match dtype {
            DType::I64 => of::<i64>(bytes),
            DType::I32 => of::<i32>(bytes),
            DType::U8 => of::<u8>(bytes),
            _ => None,
        }
    }

    /// Any values between two bounds, which may come in either order.
    fn between(a: i64, b: i64) -> Self {
        let (least, greatest) = (a.min(b), a.max(b));
        Self { least, next: least.saturating_add(1).min(greatest), greatest }
    }

    fn union(self, other: Self) -> Self {
        let least = self.least.min(other.least);
        let greatest = self.greatest.max(other.greatest);
        let starts = [self.least, self.next, other.least, other.next];
        Self { least, next: starts.into_iter().filter(|&start| start > least).min().unwrap_or(greatest), greatest }
    }

    /// After a function that never decreases, unless it overflows.
    fn map(self, function: impl Fn(i64) -> Option<i64>) -> Option<Self> {
        let least = function(self.least)?;
        Some(Self::between(least, least).union(Self::between(function(self.next)?, function(self.greatest)?)))
    }

    fn with_scalar(known: Option<Self>, op: BinaryOp, number: i64, reversed: bool) -> Option<Self> {
        match op {
            BinaryOp::Add => known?.map(|value| value.checked_add(number)),
            BinaryOp::Sub if !reversed => known?.map(|value| value.checked_sub(number)),
            BinaryOp::Maximum => known?.map(|value| Some(value.max(number))),
            BinaryOp::Minimum => known?.map(|value| Some(value.min(number))),
            BinaryOp::Remainder if !reversed && number > 0 => Some(Self::between(0, number - 1)),
            _ => None,
        }
    }
}

impl Op {
    /// The extremes of its first output, if they follow from each input's spec and extremes.
    pub(crate) fn extremes(
        &self,
        inputs: impl IntoIterator<Item = (Spec, Option<Extremes>)>,
        output: &Spec,
    ) -> Option<Extremes> {
        if !output.dtype.is_integer() {
            return None;
        }
        let inputs: Vec<_> = inputs.into_iter().collect();
        let any_of = |inputs: &[(Spec, Option<Extremes>)]| {
            let filled = inputs.iter().filter(|(spec, _)| spec.shape.elements() > 0);
            filled.map(|&(_, known)| known).reduce(|a, b| Some(a?.union(b?)))?
        };
        let (least, greatest) = output.dtype.integer_range();
        let integer = |scalar: Scalar| match scalar {
            Scalar::Int(value) if (least..=greatest).contains(&value) => Some(value),
            _ => None,
        };
        let extremes = match self {
            Op::Fill(value, _) => integer(*value).map(|value| Extremes::between(value, value)),
            Op::Iota(terms, _) => {
                let start = integer(terms[0])?;
                let steps = output.shape.elements() as i64 - 1;
                Some(Extremes::between(start, start.checked_add(steps.checked_mul(integer(terms[1])?)?)?))
            }
            Op::Random(draw, _) => match draw.distribution {
                Distribution::Integer { low, span } => {
                    Some(Extremes::between(low, low.checked_add_unsigned(span - 1)?))
                }
                _ => None,
            },
            Op::Copy(_) | Op::Gather { .. } | Op::Check(_) | Op::Sort { .. } => inputs[0].1,
            Op::Assign(_) | Op::Concat { .. } => any_of(&inputs),
            Op::Select | Op::Replace => any_of(&inputs[1..]),
            Op::BinaryScalar { op, scalar, reversed } => {
                Extremes::with_scalar(inputs[0].1, *op, integer(*scalar)?, *reversed)
            }
            Op::Reduce { op: ReduceOp::ArgMax | ReduceOp::ArgMin, dims } => {
                let reduced = inputs[0].0.shape.get(dims.trailing_zeros() as usize).filter(|_| dims.count_ones() == 1);
                reduced.map(|&size| Extremes::between(0, size as i64 - 1))
            }
            _ => None,
        };
        // Values that the dtype cannot hold have wrapped.
        extremes.filter(|extremes| extremes.least >= least && extremes.greatest <= greatest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{Dims, Layout, ValueCheck};

    fn known(values: &[i64]) -> (Spec, Option<Extremes>) {
        let spec = Spec { dtype: DType::I64, shape: Dims::of(&[values.len()]) };
        (spec, Extremes::of(bytemuck::cast_slice(values), DType::I64))
    }

    #[test]
    fn padded_labels_are_known_to_be_valid_unless_one_may_not_be() {
        let check = ValueCheck::Label { classes: 10, ignore: -100 };
        let padded = |labels: &[i64]| {
            let inputs = [known(&[-100; 4]), known(labels)];
            Op::Assign(Box::new(Layout::dense(inputs[1].0.shape))).extremes(inputs, &inputs[0].0)
        };
        assert!(check.allows_all(padded(&[0, 9, 3])) && check.allows_all(padded(&[-100, 2])));
        assert!(!check.allows_all(padded(&[0, 10])) && !check.allows_all(padded(&[-1, 5])));
        assert!(!check.allows_all(padded(&[-101, 5])) && !check.allows_all(padded(&[-100, -99])));
    }

    #[test]
    fn nothing_is_known_of_values_that_may_wrap_and_a_clamp_closes_no_gap_too_far() {
        let (spec, _) = known(&[0; 3]);
        let with = |op, number: i64, values: &[i64]| {
            Op::BinaryScalar { op, scalar: number.into(), reversed: false }.extremes([known(values)], &spec)
        };
        assert_eq!(with(BinaryOp::Add, 1, &[0, 5, i64::MAX]), None);
        assert_eq!(with(BinaryOp::Maximum, 3, &[0, 2, 9]), Some(Extremes { least: 3, next: 4, greatest: 9 }));
        assert_eq!(Op::Copy(DType::U8).extremes([known(&[1, 2, 256])], &Spec { dtype: DType::U8, ..spec }), None);
    }
}
