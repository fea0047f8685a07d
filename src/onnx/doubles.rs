//! The one use of `f64` that is accepted. PyTorch exports some Python floats, such as attention's scale, as an `f64`
//! constant that is cast to a narrower float, perhaps after a square root. Such a constant is read as `f32`.

use std::collections::HashSet;

use super::array::Array;
use super::data::ElementType;
use super::graph::{Graph, Id};
use super::proto;
use super::refusals::Refusals;
use crate::DType;

/// A tensor of one `f64` that is within the range of `f32`, as that.
pub(super) fn narrowed(tensor: &proto::Tensor) -> Option<Array> {
    (ElementType::numbered(tensor.data_type).name == "f64" && matches!(tensor.dims[..], [] | [1])).then_some(())?;
    let bytes = tensor.raw_data.as_ref().or(tensor.double_data.first())?;
    let value = f64::from_le_bytes(bytes[..].try_into().ok()?);
    let is_in_range = (value as f32).is_normal() || !value.is_normal();
    is_in_range.then(|| Array::new(DType::F32, &vec![1; tensor.dims.len()], [value.into()]))
}

/// Refuses every other use of these constants.
pub(super) fn check(graph: &Graph, mut doubles: HashSet<Id>, refusals: &mut Refusals) {
    graph.visit(&mut |node| {
        let results = node.subgraphs.iter().flat_map(|subgraph| &subgraph.outputs);
        if !node.inputs.iter().flatten().chain(results).any(|id| doubles.contains(id)) {
            return;
        }
        match &*node.op_type {
            "Sqrt" | "Identity" => doubles.extend(&node.outputs),
            "Cast" if node.target_dtype().is_some_and(DType::is_float) => {}
            _ => refusals.add("the dtype f64".into(), &node.name),
        }
    });
}
