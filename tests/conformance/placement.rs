//! The ways in which the same values can lie in a device's memory.

use consort::{Device, Slice, Tensor};

use crate::array::Array;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    /// Row-major, in memory of its own.
    Dense,
    /// Column-major.
    Permuted,
    /// Row-major, but starting some way into its memory.
    Offset,
    /// With gaps along the first and last dimensions.
    Stepped,
}

impl Placement {
    /// A view of `array`'s values. They are arranged on the host, so that no kernel is trusted. The gaps hold NaN,
    /// -1 or true.
    pub(crate) fn upload(self, array: &Array, device: Device) -> Tensor {
        let (shape, rank) = (&array.shape, array.shape.len());
        match self {
            Self::Dense => array.upload(device),
            Self::Permuted => {
                let reversed: Vec<usize> = shape.iter().rev().copied().collect();
                let strides: Vec<usize> = (0..rank).map(|dim| shape[..dim].iter().product()).collect();
                embed(array, reversed, 0, &strides).upload(device).permute((0..rank).rev().collect::<Vec<_>>())
            }
            Self::Stepped if rank > 0 => {
                let step = |dim| 1 + usize::from(dim == 0) + usize::from(dim == rank - 1);
                let whole: Vec<usize> = (0..rank).map(|dim| shape[dim] * step(dim)).collect();
                let (dense, first) = (row_major(&whole), |dim| step(dim) - 1);
                let strides: Vec<usize> = (0..rank).map(|dim| dense[dim] * step(dim)).collect();
                let slices: Vec<Slice> = (0..rank).map(|dim| Slice::stepped(first(dim).., step(dim))).collect();
                let offset = (0..rank).map(|dim| dense[dim] * first(dim)).sum();
                embed(array, whole, offset, &strides).upload(device).slice(&*slices)
            }
            Self::Offset | Self::Stepped => {
                let count: usize = shape.iter().product();
                embed(array, vec![count + 5], 3, &row_major(shape)).upload(device).narrow(0, 3, count).reshape(shape)
            }
        }
    }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
}

/// An array of this `shape`, in which the elements of `array` lie at these strides.
fn embed(array: &Array, shape: Vec<usize>, offset: usize, strides: &[usize]) -> Array {
    let size = array.element_size();
    let mut bytes = vec![0xff; size * shape.iter().product::<usize>()];
    for (mut number, element) in array.bytes.chunks(size).enumerate() {
        let mut position = offset;
        for (extent, stride) in array.shape.iter().zip(strides).rev() {
            position += number % extent * stride;
            number /= extent;
        }
        bytes[position * size..][..size].copy_from_slice(element);
    }
    Array { dtype: array.dtype, shape, bytes }
}
