//! What passes between the nodes of a graph.

use std::sync::Arc;

use super::array::{Array, float, integer};
use super::errors::invalid;
use crate::{DType, Device, Result, Scalar, Tensor};

#[derive(Clone, Debug)]
pub(super) enum Value {
    /// Small constants, sizes, and what is computed from those alone.
    Host(Arc<Array>),
    Device(Tensor),
    Sequence(Arc<Vec<Value>>),
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Host(Arc::new(array))
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Device(tensor)
    }
}

impl Value {
    pub(super) fn scalar(value: impl Into<Scalar>, dtype: DType) -> Self {
        Array::new(dtype, &[], [value.into()]).into()
    }

    pub(super) fn array(&self) -> Option<&Array> {
        if let Self::Host(array) = self { Some(array) } else { None }
    }

    /// The value, if it is one number on the host.
    pub(super) fn number(&self) -> Option<Scalar> {
        self.array()?.number()
    }

    /// Its dtype and its shape.
    pub(super) fn layout(&self) -> Result<(DType, &[usize])> {
        match self {
            Self::Host(array) => Ok((array.dtype, &array.shape)),
            Self::Device(tensor) => Ok((tensor.dtype(), tensor.shape())),
            Self::Sequence(_) => Err(not_a_tensor()),
        }
    }

    /// An empty value may have any dtype, since the rows of a `Loop` that took no turn need not declare one.
    pub(super) fn is_empty(&self) -> bool {
        self.layout().is_ok_and(|(_, shape)| shape.contains(&0))
    }

    pub(super) fn to_tensor(&self, device: Device) -> Result<Tensor> {
        match self {
            Self::Host(array) => Ok(array.to_tensor(device)),
            Self::Device(tensor) => Ok(tensor.clone()),
            Self::Sequence(_) => Err(not_a_tensor()),
        }
    }

    /// The error of a tensor that is known to have failed.
    pub(super) fn check(&self) -> Result<()> {
        self.tensors().try_for_each(Tensor::check)
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let members = if let Self::Sequence(members) = self { &members[..] } else { std::slice::from_ref(self) };
        members.iter().filter_map(|member| if let Self::Device(tensor) = member { Some(tensor) } else { None })
    }

    /// Its elements. If they depend on the data, this waits for the device.
    pub(super) fn integers(&self) -> Result<Vec<i64>> {
        match self {
            Self::Host(array) => Ok(array.values.iter().copied().map(integer).collect()),
            Self::Device(tensor) => tensor.cast(DType::I64).to_vec(),
            Self::Sequence(_) => Err(not_a_tensor()),
        }
    }

    /// As [`integers`](Self::integers).
    pub(super) fn floats(&self) -> Result<Vec<f64>> {
        match self {
            Self::Host(array) => Ok(array.values.iter().copied().map(float).collect()),
            Self::Device(tensor) => Ok(tensor.cast(DType::F32).to_vec::<f32>()?.into_iter().map(f64::from).collect()),
            Self::Sequence(_) => Err(not_a_tensor()),
        }
    }

    /// Its only element, which may have to be read from the device.
    pub(super) fn item(&self) -> Result<Scalar> {
        let (dtype, shape) = self.layout()?;
        if shape.iter().any(|&size| size != 1) {
            return Err(invalid(format!("it needs a single number, not a tensor of {shape:?}")));
        }
        match self.number() {
            Some(number) => Ok(number),
            None if dtype.is_float() => Ok(self.floats()?[0].into()),
            None => Ok(self.integers()?[0].into()),
        }
    }
}

fn not_a_tensor() -> crate::Error {
    invalid("it needs a tensor, not a sequence")
}
