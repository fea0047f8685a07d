//! Lists of tensors, which exporters use within a graph for `split`, `unbind` and loops.

use std::sync::Arc;

use super::layout::{split, squeeze, unsqueeze};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, position};
use crate::onnx::errors::{invalid, require};
use crate::onnx::value::Value;
use crate::{DType, Result};

/// The most tensors that one is split into.
const MAX_PARTS: i64 = 1 << 20;

fn sequence(members: impl IntoIterator<Item = Value>) -> Result<Value> {
    let members: Vec<Value> = members.into_iter().collect();
    members.iter().try_for_each(|member| member.layout().map(drop))?;
    Ok(Value::Sequence(Arc::new(members)))
}

fn members<'a>(call: &'a Call) -> Result<&'a [Value]> {
    match call.value(0)? {
        Value::Sequence(members) => Ok(members),
        _ => Err(invalid("it needs a sequence, not a tensor")),
    }
}

fn place(index: i64, length: usize) -> Result<usize> {
    position(index, length).ok_or_else(|| invalid(format!("a sequence of {length} has no position {index}")))
}

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "SequenceEmpty" => {
            node.dtype("dtype");
            Kernel::new(|_| sequence([]))
        }
        "SequenceConstruct" => Kernel::new(|call| sequence(call.inputs.iter().flatten().map(|&x| x.clone()))),
        "SequenceLength" => Kernel::new(|call| Ok(Value::scalar(members(call)?.len(), DType::I64))),
        "SequenceAt" => Kernel::new(|call| Ok(members(call)?[place(call.integer(1)?, members(call)?.len())?].clone())),
        "SequenceInsert" => Kernel::new(|call| {
            let mut members = members(call)?.to_vec();
            let end = members.len();
            let index = call.integer_or(2, end as i64)?;
            members.insert(if index == end as i64 { end } else { place(index, end)? }, call.value(1)?.clone());
            sequence(members)
        }),
        "SplitToSequence" => {
            let (axis, keeps) = (node.integer("axis").unwrap_or(0), node.flag("keepdims", true));
            Kernel::new(move |call| {
                let size = call.shape(0)?[call.axis(axis)?] as i64;
                if call.optional(1).is_some() && !call.shape(1)?.is_empty() {
                    return sequence(split(call, axis, &call.integers(1)?)?);
                }
                let length = call.integer_or(1, 1)?;
                require!(
                    length > 0 && size / length <= MAX_PARTS,
                    Invalid,
                    "it cannot split {size} into parts of {length}"
                );
                let lengths: Vec<i64> =
                    (0..size).step_by(length as usize).map(|start| length.min(size - start)).collect();
                let parts = split(call, axis, &lengths)?;
                match keeps || call.optional(1).is_some() {
                    true => sequence(parts),
                    false => {
                        sequence(parts.iter().map(|x| squeeze(call, x, Some(&[axis]))).collect::<Result<Vec<_>>>()?)
                    }
                }
            })
        }
        "ConcatFromSequence" => {
            let (axis, stacks) = (node.required("axis", Attributes::integer), node.flag("new_axis", false));
            Kernel::new(move |call| {
                let fitted =
                    |member: &Value| if stacks { unsqueeze(call, member, &[axis]) } else { Ok(member.clone()) };
                let parts: Vec<Value> = members(call)?.iter().map(fitted).collect::<Result<_>>()?;
                call.cat(&parts.iter().collect::<Vec<_>>(), axis)
            })
        }
        _ => return None,
    })
}
