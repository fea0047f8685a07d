//! Operations on many tensors at once, which on CUDA take a few launches whatever their number.

use tch::{Device, Kind, Tensor};

use super::Outcome;
use super::bindings::kernels;
use super::convert::{beside, widened};
use crate::ops::SHRINK;

/// The CPU adds up this many squares in `f32` at a time.
const PIECE: i64 = 1 << 14;

/// Copies the second float tensor of each pair to the first.
pub(super) fn copy_all(pairs: &[[Tensor; 2]]) -> Outcome<()> {
    // libtorch's kernel for a list takes one pair of dtypes, and dense tensors that have elements.
    let mut batches: Vec<(_, Vec<&[Tensor; 2]>)> = Vec::new();
    for pair in pairs.iter().filter(|[target, _]| target.numel() > 0) {
        let form = (pair[0].kind(), pair[1].kind(), pair[1].is_contiguous());
        match batches.iter_mut().find(|(other, _)| *other == form) {
            Some((_, batch)) => batch.push(pair),
            None => batches.push((form, vec![pair])),
        }
    }
    batches.iter().try_for_each(|(_, batch)| kernels::copy_all(batch))
}

/// Each float tensor as a dense one of `kind`. With `shares`, one that is such already is not copied.
pub(super) fn cast_all<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    kind: Kind,
    shares: bool,
) -> Outcome<Vec<Tensor>> {
    let mut pairs = Vec::new();
    let convert = |x: &Tensor| {
        if shares && x.kind() == kind && x.is_contiguous() {
            return Ok(x.shallow_clone());
        }
        let copy = Tensor::f_empty(x.size(), (kind, x.device()))?;
        pairs.push([copy.shallow_clone(), x.shallow_clone()]);
        Ok(copy)
    };
    let converted = tensors.into_iter().map(convert).collect::<Outcome<_>>()?;
    copy_all(&pairs).map(|()| converted)
}

/// The output of [`Op::SumSquares`](crate::ops::Op::SumSquares), as `f64`. No sum of finite squares overflows that.
pub(super) fn sum_squares(tensors: &[Tensor]) -> Outcome {
    let sums = match tensors[0].device() {
        Device::Cpu => Tensor::f_from_slice(&tensors.iter().map(squares_on_host).collect::<Outcome<Vec<_>>>()?)?,
        _ => squares_on_device(tensors)?,
    };
    let shrunk = sums.f_mul(&beside(&sums, f64::from(SHRINK).powi(2))?)?;
    Tensor::f_stack(&[sums, shrunk], 0)
}

fn squares_on_device(tensors: &[Tensor]) -> Outcome {
    // One empty tensor, or one with gaps, would make libtorch launch a kernel for each in the list.
    let dense = |x: &Tensor| if x.numel() == 0 { beside(x, 0) } else { x.f_contiguous() };
    kernels::norms(&tensors.iter().map(dense).collect::<Outcome<Vec<_>>>()?)?.f_square_()
}

/// For a sum in `f64`, the CPU's kernel would first convert the whole tensor.
fn squares_on_host(x: &Tensor) -> Outcome<f64> {
    let squares = |x: &Tensor| x.f_dot(x)?.f_double_value(&[]);
    let piece_sum = |piece: &Tensor| match squares(&widened(piece)?)? {
        f64::INFINITY => squares(&piece.f_to_kind(Kind::Double)?),
        sum => Ok(sum),
    };
    x.f_reshape([-1])?.f_split(PIECE, 0)?.iter().map(piece_sum).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpus_way_to_sum_squares_agrees_with_the_hosts_past_the_range_of_f32() -> Outcome<()> {
        let tensors = [
            Tensor::from_slice(&[3f32, 0.0, -4.0, 0.0]).slice(0, None, None, 2),
            Tensor::from_slice::<f32>(&[]),
            Tensor::from_slice(&[f32::MAX, -f32::MAX]),
            Tensor::ones([PIECE + 5], (Kind::BFloat16, Device::Cpu)),
        ];
        let expected = [25.0, 0.0, 2.0 * f64::from(f32::MAX).powi(2), PIECE as f64 + 5.0];
        let on_device = Vec::<f64>::try_from(squares_on_device(&tensors)?)?;
        for ((x, on_device), expected) in tensors.iter().zip(on_device).zip(expected) {
            assert_eq!(squares_on_host(x)?, expected);
            assert!((on_device - expected).abs() <= 1e-12 * expected, "{on_device} is not {expected}");
        }
        Ok(())
    }
}
