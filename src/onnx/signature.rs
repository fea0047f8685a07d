//! What a graph says of its inputs and outputs.

use std::fmt;

use super::data::ElementType;
use super::errors::require;
use super::proto;
use crate::{DType, Result, Tensor};

/// The size of one dimension of an input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dimension {
    /// It is always this.
    Fixed(usize),
    /// It may change between calls. The name, such as `batch`, is empty if the file gives none.
    Dynamic(String),
}

/// An input or an output of a graph. It prints as `input_ids: i64 [batch, length]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ValueInfo {
    /// Its name in the graph.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Its sizes, unless the file leaves even their number open.
    pub shape: Option<Vec<Dimension>>,
}

impl ValueInfo {
    /// The inner error is what Consort lacks.
    pub(super) fn read(info: &proto::ValueInfo) -> Result<Result<Self, String>> {
        let declared: proto::Type = proto::decode(info.r#type.clone().unwrap_or_default())?;
        let Some(tensor) = declared.tensor_type else {
            return Ok(Err("inputs and outputs that are not tensors".into()));
        };
        let dimension = |dim: proto::Dimension| match dim.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Dimension::Fixed(size),
            _ => Dimension::Dynamic(dim.dim_param),
        };
        let shape = tensor.shape.map(|shape| shape.dim.into_iter().map(dimension).collect());
        let element = ElementType::numbered(tensor.elem_type);
        Ok(element.dtype().map(|dtype| Self { name: info.name.clone(), dtype, shape }).ok_or_else(|| element.refusal()))
    }

    pub(super) fn check(&self, input: &Tensor) -> Result<()> {
        input.check()?;
        require!(input.dtype() == self.dtype, DType, "the model takes {self}, not {}", input.dtype());
        let fits = |(dimension, size): (&Dimension, &usize)| match dimension {
            Dimension::Fixed(fixed) => fixed == size,
            Dimension::Dynamic(_) => true,
        };
        let has_shape =
            |shape: &Vec<Dimension>| shape.len() == input.rank() && shape.iter().zip(input.shape()).all(fits);
        require!(self.shape.iter().all(has_shape), Shape, "the model takes {self}, not {:?}", input.shape());
        Ok(())
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Dynamic(name) if name.is_empty() => f.write_str("?"),
            Self::Dynamic(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}

impl fmt::Display for ValueInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name.escape_debug(), self.dtype)?;
        let Some(shape) = &self.shape else { return Ok(()) };
        write!(f, " [{}]", shape.iter().map(Dimension::to_string).collect::<Vec<_>>().join(", "))
    }
}
