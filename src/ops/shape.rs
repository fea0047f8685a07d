//! Lists of sizes or strides, held inline so that an instruction needs no allocation.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::Result;
use crate::error::ensure;

pub(crate) const MAX_RANK: usize = 8;

/// Sizes multiply to no more than this, zeros left out, so that no count of bytes and no stride can overflow.
const MAX_ELEMENTS: usize = isize::MAX as usize / 16;

#[derive(Clone, Copy, Default)]
pub(crate) struct Dims {
    values: [usize; MAX_RANK],
    rank: usize,
}

impl Dims {
    /// A shape from outside, checked against the limits on rank and size.
    pub(crate) fn checked(sizes: &[usize]) -> Result<Self> {
        ensure!(sizes.len() <= MAX_RANK, Shape, "{} dimensions are more than the limit of {MAX_RANK}", sizes.len());
        let elements = sizes.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
        ensure!(elements <= MAX_ELEMENTS, Shape, "shape {sizes:?} has too many elements to address");
        Ok(Self::of(sizes))
    }

    /// A shape that is known to be within the limits.
    pub(crate) fn of(sizes: &[usize]) -> Self {
        sizes.iter().copied().collect()
    }

    #[inline]
    pub(crate) fn elements(&self) -> usize {
        self.iter().product()
    }

    pub(crate) fn push(&mut self, value: usize) {
        self.values[self.rank] = value;
        self.rank += 1;
    }

    /// The same list with one entry replaced.
    pub(crate) fn with(mut self, dim: usize, value: usize) -> Self {
        self[dim] = value;
        self
    }

    /// The sizes before `dim` multiplied together, its own, and those after it.
    pub(crate) fn around(&self, dim: usize) -> [usize; 3] {
        [self[..dim].iter().product(), self[dim], self[dim + 1..].iter().product()]
    }

    /// The sizes of a shape whose rank is known.
    pub(crate) fn array<const N: usize>(&self) -> [usize; N] {
        debug_assert_eq!(self.len(), N);
        std::array::from_fn(|dim| self[dim])
    }

    /// The shape that two shapes broadcast to.
    pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Result<Self> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut shape = Self::of(long);
        let mut grew = false;
        for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
            if *size != other && other != 1 {
                ensure!(*size == 1, Shape, "shapes {a:?} and {b:?} do not broadcast");
                (*size, grew) = (other, true);
            }
        }
        if grew { Self::checked(&shape) } else { Ok(shape) }
    }
}

impl Deref for Dims {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.values[..self.rank]
    }
}

impl DerefMut for Dims {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.values[..self.rank]
    }
}

impl AsRef<[usize]> for Dims {
    fn as_ref(&self) -> &[usize] {
        self
    }
}

impl FromIterator<usize> for Dims {
    fn from_iter<I: IntoIterator<Item = usize>>(values: I) -> Self {
        let mut dims = Self::default();
        values.into_iter().for_each(|value| dims.push(value));
        dims
    }
}

impl PartialEq for Dims {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.rank == other.rank && self.iter().zip(other.iter()).all(|(a, b)| a == b)
    }
}

impl fmt::Debug for Dims {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
