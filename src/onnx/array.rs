//! Small arrays on the host. Sizes are computed in them, so that no size is read from a device.
//!
//! A method gives `None` if its result would be large or its arguments are wrong. The operator then runs on the device,
//! which computes the result or reports the mistake.

use smallvec::SmallVec;

use crate::{DType, Device, Element, Scalar, Tensor, bf16, f16};

/// The most elements in an array.
pub(super) const MAX_ELEMENTS: usize = 256;
/// The most dimensions in a tensor.
pub(super) const MAX_RANK: usize = 8;

pub(super) type Shape = SmallVec<[usize; 4]>;

#[derive(Clone, Debug)]
pub(super) struct Array {
    pub dtype: DType,
    pub shape: Shape,
    /// In row-major order. Each is of the dtype's kind, and the dtype holds it exactly.
    pub values: SmallVec<[Scalar; 4]>,
}

pub(super) fn float(value: Scalar) -> f64 {
    if let Scalar::Float(value) = value { value } else { integer(value) as f64 }
}

pub(super) fn integer(value: Scalar) -> i64 {
    match value {
        Scalar::Float(value) => value as i64,
        Scalar::Int(value) => value,
        Scalar::Bool(value) => value.into(),
    }
}

fn converted(value: Scalar, dtype: DType) -> Scalar {
    match dtype {
        DType::F32 => (float(value) as f32).into(),
        DType::F16 => f16::from_f64(float(value)).into(),
        DType::BF16 => bf16::from_f64(float(value)).into(),
        DType::I64 => integer(value).into(),
        DType::I32 => (integer(value) as i32).into(),
        DType::I8 => (integer(value) as i8).into(),
        DType::U8 => (integer(value) as u8).into(),
        DType::Bool => (float(value) != 0.0).into(),
    }
}

/// The number of elements in a shape that an array may have.
pub(super) fn small_count(shape: &[usize]) -> Option<usize> {
    let bound = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)))?;
    (bound <= MAX_ELEMENTS && shape.len() <= MAX_RANK).then(|| shape.iter().product())
}

/// The shape that these broadcast to.
pub(super) fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Option<Shape> {
    let mut joined = Shape::new();
    for shape in shapes {
        joined.insert_many(0, std::iter::repeat_n(1, shape.len().saturating_sub(joined.len())));
        for (joined, &size) in joined.iter_mut().rev().zip(shape.iter().rev()) {
            *joined = if *joined == 1 { size } else { (size == 1 || size == *joined).then_some(*joined)? };
        }
    }
    Some(joined)
}

impl Array {
    /// The values are converted to the dtype.
    pub(super) fn new(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = Scalar>) -> Self {
        Self { dtype, shape: shape.into(), values: values.into_iter().map(|value| converted(value, dtype)).collect() }
    }

    pub(super) fn full(shape: &[usize], value: Scalar, dtype: DType) -> Option<Self> {
        Some(Self::new(dtype, shape, std::iter::repeat_n(value, small_count(shape)?)))
    }

    /// The value, if there is just one.
    pub(super) fn number(&self) -> Option<Scalar> {
        if let [only] = self.values[..] { Some(only) } else { None }
    }

    pub(super) fn to_tensor(&self, device: Device) -> Tensor {
        fn upload<T: Element>(array: &Array, device: Device, convert: impl Fn(Scalar) -> T) -> Tensor {
            Tensor::from_vec(array.values.iter().map(|&value| convert(value)).collect(), &array.shape, device)
        }
        match self.dtype {
            DType::F32 => upload(self, device, |value| float(value) as f32),
            DType::F16 => upload(self, device, |value| f16::from_f64(float(value))),
            DType::BF16 => upload(self, device, |value| bf16::from_f64(float(value))),
            DType::I64 => upload(self, device, integer),
            DType::I32 => upload(self, device, |value| integer(value) as i32),
            DType::I8 => upload(self, device, |value| integer(value) as i8),
            DType::U8 => upload(self, device, |value| integer(value) as u8),
            DType::Bool => upload(self, device, |value| integer(value) != 0),
        }
    }

    pub(super) fn map(&self, dtype: DType, function: impl Fn(Scalar) -> Scalar) -> Self {
        Self::new(dtype, &self.shape, self.values.iter().map(|&value| function(value)))
    }

    /// Applies a function to the elements of arrays that broadcast together.
    pub(super) fn zip<const N: usize>(
        arrays: [&Self; N],
        dtype: DType,
        function: impl Fn([Scalar; N]) -> Option<Scalar>,
    ) -> Option<Self> {
        let shape = broadcast(arrays.iter().map(|array| &array.shape[..]))?;
        let expanded: SmallVec<[Self; 3]> = arrays.iter().map(|array| array.expand(&shape)).collect::<Option<_>>()?;
        let at = |place| Some(converted(function(std::array::from_fn(|n| expanded[n].values[place]))?, dtype));
        Some(Self { dtype, values: (0..small_count(&shape)?).map(at).collect::<Option<_>>()?, shape })
    }

    pub(super) fn reshape(&self, shape: &[usize]) -> Option<Self> {
        (small_count(shape)? == self.values.len()).then(|| Self { shape: shape.into(), ..self.clone() })
    }

    pub(super) fn expand(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.shape.len())?;
        self.rearranged(shape, |index| {
            (self.shape.iter().zip(&index[added..])).fold(0, |offset, (&size, &place)| offset * size + place % size)
        })
    }

    /// `order` has each dimension once.
    pub(super) fn permute(&self, order: &[usize]) -> Option<Self> {
        let shape: Shape = order.iter().map(|&dim| self.shape[dim]).collect();
        let stride = |dim: usize| self.shape[dim + 1..].iter().product::<usize>();
        self.rearranged(&shape, |index| index.iter().zip(order).map(|(place, &dim)| place * stride(dim)).sum())
    }

    /// The slices at these places along a dimension.
    pub(super) fn select(&self, dim: usize, places: &[usize]) -> Option<Self> {
        let mut shape = self.shape.clone();
        shape[dim] = places.len();
        places.iter().all(|&place| place < self.shape[dim]).then_some(())?;
        self.rearranged(&shape, |index| {
            let place = |own: usize| if own == dim { places[index[own]] } else { index[own] };
            self.shape.iter().enumerate().fold(0, |offset, (own, size)| offset * size + place(own))
        })
    }

    pub(super) fn cat(arrays: &[&Self], dim: usize) -> Option<Self> {
        let first = arrays.first()?;
        let fits = |array: &&Self| {
            let mut sizes = array.shape.iter().zip(&first.shape).enumerate();
            array.dtype == first.dtype
                && array.shape.len() == first.shape.len()
                && sizes.all(|(n, (a, b))| n == dim || a == b)
        };
        arrays.iter().all(fits).then_some(())?;
        let mut shape = first.shape.clone();
        shape[dim] = arrays.iter().map(|array| array.shape[dim]).sum();
        small_count(&shape)?;
        let rows: usize = shape[..dim].iter().product();
        let mut values = SmallVec::new();
        for row in 0..rows {
            for array in arrays {
                let width = array.values.len() / rows;
                values.extend_from_slice(&array.values[row * width..][..width]);
            }
        }
        Some(Self { dtype: first.dtype, shape, values })
    }

    /// An array of another shape. `source` gives the place in this one of the element at an index.
    fn rearranged(&self, shape: &[usize], source: impl Fn(&[usize]) -> usize) -> Option<Self> {
        let mut index = Shape::from_elem(0, shape.len());
        let mut values = SmallVec::new();
        for _ in 0..small_count(shape)? {
            values.push(self.values[source(&index)]);
            for (place, &size) in index.iter_mut().zip(shape).rev() {
                *place = (*place + 1) % size;
                if *place > 0 {
                    break;
                }
            }
        }
        Some(Self { dtype: self.dtype, shape: shape.into(), values })
    }
}
