//! Matrix products.

use crate::Tensor;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Kernel, beside};
use crate::onnx::errors::require;

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "MatMul" => Kernel::new(|call| {
            let b = call.tensor(1)?;
            Ok(beside(&call.tensor(0)?, &b).matmul(&b))
        }),
        "Gemm" => {
            let [alpha, beta] = ["alpha", "beta"].map(|name| node.float(name).unwrap_or(1.0));
            let [turns_a, turns_b] = ["transA", "transB"].map(|name| node.flag(name, false));
            Kernel::new(move |call| {
                let (a, b) = (call.tensor(0)?, call.tensor(1)?);
                require!(b.rank() == 2, Shape, "its second operand must be a matrix, not {:?}", b.shape());
                let (a, b) = (turned(beside(&a, &b), turns_a), turned(b, turns_b));
                let scaled = |x: Tensor, factor: f64| if factor == 1.0 { x } else { (&x * factor).cast(x.dtype()) };
                Ok(match call.optional_tensor(2)?.filter(|_| beta != 0.0).map(|c| scaled(c, beta).cast(a.dtype())) {
                    Some(c) if alpha == 1.0 && c.shape() == &b.shape()[1..] => a.linear(&b.transpose(0, 1), Some(&c)),
                    c => c.into_iter().fold(scaled(a.matmul(&b), alpha), |y, c| y + c),
                })
            })
        }
        "Einsum" => {
            let equation = node.required("equation", Attributes::text);
            Kernel::new(move |call| {
                let y = Tensor::einsum(&equation, &call.tensors()?.iter().collect::<Vec<_>>());
                // Our sums widen integers, and ONNX's do not.
                Ok(if y.dtype().is_integer() { y.cast(call.dtype(0)?) } else { y })
            })
        }
        _ => return None,
    })
}

pub(super) fn turned(x: Tensor, is_transposed: bool) -> Tensor {
    if is_transposed && x.rank() > 1 { x.transpose(-1, -2) } else { x }
}
