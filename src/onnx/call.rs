//! An operator's kernel, and the inputs that one call of it gets.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::array::{Array, MAX_RANK, Shape, integer};
use super::errors::{invalid, require};
use super::value::Value;
use crate::{DType, Device, Result, Scalar, Tensor};

pub(super) type Outputs = SmallVec<[Value; 1]>;
type Compute = dyn Fn(&Call) -> Result<Outputs> + Send + Sync;

/// What computes a node's outputs. It has been given the node's attributes.
#[derive(Clone)]
pub(super) struct Kernel {
    pub run: Arc<Compute>,
    /// The most outputs that it gives.
    pub outputs: usize,
    /// Whether the same inputs always give the same outputs.
    pub is_pure: bool,
    /// A first step that takes some of the inputs, which are usually weights, and whose output replaces the first of
    /// them. It becomes a node of its own, so that it is not repeated while the weights stay the same.
    pub preparation: Option<(&'static [usize], Box<Kernel>)>,
}

impl Kernel {
    pub(super) fn new<V: Into<Value>>(run: impl Fn(&Call) -> Result<V> + Send + Sync + 'static) -> Self {
        Self::with_outputs(1, move |call| Ok(smallvec![run(call)?.into()]))
    }

    /// An operator with one input, which is on the device.
    pub(super) fn unary(run: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self::new(move |call| Ok(run(&call.tensor(0)?)))
    }

    pub(super) fn with_outputs(outputs: usize, run: impl Fn(&Call) -> Result<Outputs> + Send + Sync + 'static) -> Self {
        Self { run: Arc::new(run), outputs, is_pure: true, preparation: None }
    }

    pub(super) fn impure(self) -> Self {
        Self { is_pure: false, ..self }
    }

    pub(super) fn prepared(self, inputs: &'static [usize], preparation: Kernel) -> Self {
        Self { preparation: Some((inputs, Box::new(preparation))), ..self }
    }
}

pub(super) fn outputs(tensors: impl IntoIterator<Item = Tensor>) -> Result<Outputs> {
    Ok(tensors.into_iter().map(Value::from).collect())
}

pub(super) struct Call<'a> {
    /// An optional input that is left out is `None`.
    pub inputs: &'a [Option<&'a Value>],
    /// There is none while constants are folded, so a kernel then succeeds only if it can stay on the host.
    pub device: Option<Device>,
    /// False after `eval()`, which overrides the nodes that were exported for training.
    pub is_training: bool,
}

impl Call<'_> {
    pub(super) fn device(&self) -> Result<Device> {
        self.device.ok_or_else(|| invalid("it needs a device"))
    }

    pub(super) fn optional(&self, input: usize) -> Option<&Value> {
        self.inputs.get(input).copied().flatten()
    }

    pub(super) fn value(&self, input: usize) -> Result<&Value> {
        self.optional(input).ok_or_else(|| invalid(format!("its input {input} is missing")))
    }

    pub(super) fn array(&self, input: usize) -> Option<&Array> {
        self.optional(input)?.array()
    }

    pub(super) fn dtype(&self, input: usize) -> Result<DType> {
        Ok(self.value(input)?.layout()?.0)
    }

    pub(super) fn shape(&self, input: usize) -> Result<&[usize]> {
        Ok(self.value(input)?.layout()?.1)
    }

    pub(super) fn tensor(&self, input: usize) -> Result<Tensor> {
        self.upload(self.value(input)?)
    }

    pub(super) fn optional_tensor(&self, input: usize) -> Result<Option<Tensor>> {
        self.optional(input).map(|value| self.upload(value)).transpose()
    }

    pub(super) fn tensors(&self) -> Result<Vec<Tensor>> {
        (0..self.inputs.len().max(1)).map(|input| self.tensor(input)).collect()
    }

    pub(super) fn upload(&self, value: &Value) -> Result<Tensor> {
        value.to_tensor(self.device()?)
    }

    pub(super) fn integers(&self, input: usize) -> Result<Vec<i64>> {
        self.require_integers(input)?;
        self.value(input)?.integers()
    }

    pub(super) fn integer_tensor(&self, input: usize) -> Result<Tensor> {
        self.require_integers(input)?;
        self.tensor(input)
    }

    /// For an input of indices or sizes.
    pub(super) fn require_integers(&self, input: usize) -> Result<()> {
        let dtype = self.dtype(input)?;
        let is_valid = dtype.is_integer() || self.value(input)?.is_empty();
        require!(is_valid, DType, "its input {input} must be integers, not {dtype}");
        Ok(())
    }

    /// A list that later opsets give as an input, and earlier ones as an attribute.
    pub(super) fn list(&self, input: usize, attribute: &Option<Vec<i64>>) -> Result<Option<Vec<i64>>> {
        self.optional(input).map_or_else(|| Ok(attribute.clone()), |_| self.integers(input).map(Some))
    }

    pub(super) fn item(&self, input: usize) -> Result<Option<Scalar>> {
        self.optional(input).map(Value::item).transpose()
    }

    pub(super) fn integer(&self, input: usize) -> Result<i64> {
        self.require_integers(input)?;
        self.value(input)?.item().map(integer)
    }

    pub(super) fn integer_or(&self, input: usize, default: i64) -> Result<i64> {
        self.optional(input).map_or(Ok(default), |_| self.integer(input))
    }

    /// A dimension of the first input.
    pub(super) fn axis(&self, axis: i64) -> Result<usize> {
        dimension(axis, self.shape(0)?.len())
    }

    /// Computes on the host if the value is there and `host` can, and else on the device.
    pub(super) fn either(
        &self,
        value: &Value,
        host: impl FnOnce(&Array) -> Option<Array>,
        device: impl FnOnce(Tensor) -> Tensor,
    ) -> Result<Value> {
        if let Some(result) = value.array().and_then(host) {
            return Ok(result.into());
        }
        let result = device(self.upload(value)?);
        result.check().map(|()| result.into())
    }

    pub(super) fn reshape(&self, value: &Value, shape: &[usize]) -> Result<Value> {
        self.either(value, |array| array.reshape(shape), |tensor| tensor.reshape(shape))
    }

    pub(super) fn cat(&self, values: &[&Value], axis: i64) -> Result<Value> {
        require!(!values.is_empty(), Invalid, "there is nothing to join");
        let dim = dimension(axis, values[0].layout()?.1.len())?;
        let arrays: Option<SmallVec<[&Array; 4]>> = values.iter().map(|value| value.array()).collect();
        if let Some(joined) = arrays.and_then(|arrays| Array::cat(&arrays, dim)) {
            return Ok(joined.into());
        }
        let tensors: Vec<Tensor> = values.iter().map(|value| self.upload(value)).collect::<Result<_>>()?;
        Ok(if let [only] = &tensors[..] { only.clone() } else { Tensor::cat(&tensors, dim) }.into())
    }
}

/// An axis as a number below `rank`. A negative one counts from the end.
pub(super) fn dimension(axis: i64, rank: usize) -> Result<usize> {
    position(axis, rank).ok_or_else(|| invalid(format!("the axis {axis} is out of range for {rank} dimensions")))
}

/// Each of them as [`dimension`] gives it. They must differ.
pub(super) fn dimensions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    require!(axes.len() <= rank.min(MAX_RANK), Shape, "{} axes are too many", axes.len());
    let dims: Vec<usize> = axes.iter().map(|&axis| dimension(axis, rank)).collect::<Result<_>>()?;
    let are_distinct = dims.iter().enumerate().all(|(place, dim)| !dims[..place].contains(dim));
    require!(are_distinct, Invalid, "the axes {axes:?} repeat a dimension");
    Ok(dims)
}

/// An index as a number below `size`. A negative one counts from the end.
pub(super) fn position(index: i64, size: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + size as i64 } else { index }).ok().filter(|&place| place < size)
}

pub(super) fn sizes(numbers: &[i64]) -> Result<Shape> {
    require!(numbers.len() <= MAX_RANK, Shape, "{} dimensions are past the limit of {MAX_RANK}", numbers.len());
    let shape: Option<Shape> = numbers.iter().map(|&size| size.try_into().ok()).collect();
    shape.ok_or_else(|| invalid(format!("the sizes {numbers:?} cannot be negative")))
}

/// A shape with another size in one dimension.
pub(super) fn resized(shape: &[usize], dim: usize, size: usize) -> Shape {
    let mut shape = Shape::from(shape);
    shape[dim] = size;
    shape
}

/// Values along one dimension of `rank`, which broadcast over the others.
pub(super) fn along(values: &Tensor, dim: usize, rank: usize) -> Tensor {
    values.reshape(&resized(&vec![1; rank], dim, values.numel())[..])
}

/// Activations in the dtype of the weight that they meet, which differs after `to_dtype`.
pub(super) fn beside(x: &Tensor, weight: &Tensor) -> Tensor {
    let converts = x.dtype().is_float() && weight.dtype().is_float() && weight.scheme().is_none();
    if converts && x.dtype() != weight.dtype() { x.cast(weight.dtype()) } else { x.clone() }
}

/// Integers become `f32`, and floats keep their dtype.
pub(super) fn as_floats(x: &Tensor) -> Tensor {
    if x.dtype().is_float() { x.clone() } else { x.cast(DType::F32) }
}

/// Computes a formula in `f32`, so that a half type is rounded only once.
pub(super) fn in_f32(x: &Tensor, formula: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    formula(&x.cast(DType::F32)).cast(x.dtype())
}
