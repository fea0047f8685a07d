//! The forms in which dimensions and sizes can be written, and their checks.

use smallvec::SmallVec;

use crate::Result;
use crate::error::{ensure, error};
use crate::ops::Dims;

mod sealed {
    pub trait Integer: Copy {
        /// Saturates, which keeps a huge value out of range.
        fn get(self) -> i64;
    }

    pub trait Integers {
        fn list(&self) -> smallvec::SmallVec<[i64; 8]>;
    }

    pub trait Pair {
        fn pair(self) -> [usize; 2];
    }
}

/// A dimension or a position, as any of the usual integer types. A negative one counts from the end.
pub trait Integer: sealed::Integer {}

/// One [`Integer`], or an array, slice or vector of them.
pub trait Integers: sealed::Integers {}

/// A size for both height and width, or `[height, width]`.
pub trait Pair: sealed::Pair {}

impl<T: sealed::Integer> Integer for T {}
impl<T: sealed::Integers> Integers for T {}
impl<T: sealed::Pair> Pair for T {}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl sealed::Integer for $type {
            fn get(self) -> i64 {
                i64::try_from(self).unwrap_or(i64::MAX)
            }
        }

        impl sealed::Integers for $type {
            fn list(&self) -> SmallVec<[i64; 8]> {
                [*self].list()
            }
        }
    )*};
}

integers!(i32, i64, isize, usize);

// Arrays are listed one by one so that `[]` has a single meaning, and needs no annotation.
macro_rules! arrays {
    ($($len:literal)*) => {$(
        impl<T: Integer> sealed::Integers for [T; $len] {
            fn list(&self) -> SmallVec<[i64; 8]> {
                self[..].list()
            }
        }
    )*};
}

arrays!(1 2 3 4 5 6 7 8 9 10 11 12);

impl sealed::Integers for [usize; 0] {
    fn list(&self) -> SmallVec<[i64; 8]> {
        SmallVec::new()
    }
}

impl<T: Integer> sealed::Integers for [T] {
    fn list(&self) -> SmallVec<[i64; 8]> {
        self.iter().map(|value| value.get()).collect()
    }
}

impl<T: Integer> sealed::Integers for Vec<T> {
    fn list(&self) -> SmallVec<[i64; 8]> {
        self[..].list()
    }
}

impl<T: sealed::Integers + ?Sized> sealed::Integers for &T {
    fn list(&self) -> SmallVec<[i64; 8]> {
        (**self).list()
    }
}

impl sealed::Pair for usize {
    fn pair(self) -> [usize; 2] {
        [self; 2]
    }
}

impl sealed::Pair for [usize; 2] {
    fn pair(self) -> [usize; 2] {
        self
    }
}

pub(crate) fn pair(sizes: impl Pair) -> [usize; 2] {
    sizes.pair()
}

/// A dimension of a tensor of this rank. As in PyTorch, a rank-0 tensor accepts 0 and -1.
pub(super) fn axis(dim: impl Integer, rank: usize) -> Result<usize> {
    let (dim, count) = (dim.get(), rank.max(1) as i64);
    ensure!((-count..count).contains(&dim), Shape, "dimension {dim} is out of range for rank {rank}");
    Ok(dim.rem_euclid(count) as usize)
}

/// Dimensions of a tensor of this rank, none named twice.
pub(super) fn axes(dims: impl Integers, rank: usize) -> Result<Dims> {
    let mut axes = Dims::default();
    for dim in dims.list() {
        let dim = axis(dim, rank)?;
        ensure!(!axes.contains(&dim), Shape, "dimension {dim} is named twice");
        axes.push(dim);
    }
    Ok(if rank == 0 { Dims::default() } else { axes })
}

/// A shape in which `unknown` gives the size at each place where -1 stands.
pub(super) fn shape(sizes: &[i64], mut unknown: impl FnMut(usize) -> Result<usize>) -> Result<Dims> {
    let size = |(place, &size)| match size {
        -1 => unknown(place),
        size => usize::try_from(size).map_err(|_| error!(Shape, "{size} is not a size")),
    };
    Dims::checked(&sizes.iter().enumerate().map(size).collect::<Result<SmallVec<[usize; 8]>>>()?)
}
