//! onnxruntime's `MatMulNBits`: a product with weights of a few bits, which have a scale for each block of a row.

use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel};
use crate::{DType, Result, Tensor};

pub(super) fn product(node: &Attributes) -> Kernel {
    let [depth, rows, block] = ["K", "N", "block_size"].map(|name| node.required(name, Attributes::size).max(1));
    let bits = node.one_of("bits", &[4, 2, 8]).clamp(1, 8) as usize;
    // It allows the input to be rounded, and does not require that.
    node.ignore(&["accuracy_level"]);
    if node.has_input(4) {
        node.refuse("g_idx");
    }
    let product = Kernel::new(|call| {
        let (x, weight) = (call.tensor(0)?, call.tensor(1)?);
        let y =
            if weight.scheme().is_some() { x.linear(&weight, None) } else { x.linear(&weight.cast(x.dtype()), None) };
        Ok(call.optional_tensor(5)?.into_iter().fold(y, |y, bias| y + bias))
    });
    product.prepared(&[1, 2, 3], Kernel::new(move |call| weight(call, [rows, depth], block, bits)))
}

/// Each row's bytes as `f32` values of `bits` each, the lowest first.
fn unpacked(bytes: &Tensor, rows: usize, bits: usize) -> Tensor {
    let bytes = bytes.reshape([rows as i64, -1]).cast(DType::F32);
    let value = |shift: usize| (&bytes / (1 << shift)).floor().remainder(1 << bits);
    Tensor::stack(&(0..8).step_by(bits).map(value).collect::<Vec<_>>(), 2).flatten(1, 2)
}

/// The weight as `[rows, depth]`. It is packed in one of Consort's schemes, unless its values fit none.
fn weight(call: &Call, [rows, depth]: [usize; 2], block: usize, bits: usize) -> Result<Tensor> {
    let blocks = depth.div_ceil(block);
    let values = unpacked(&call.tensor(0)?, rows, bits).reshape([rows, blocks, block]);
    let scales = call.tensor(1)?.reshape([rows, blocks]).cast(DType::F32);
    let zero = call.optional_tensor(2)?;
    let values = match &zero {
        None => values - (1 << (bits - 1)),
        Some(zero) if zero.dtype() == DType::U8 => {
            values - unpacked(zero, rows, bits).narrow(1, 0, blocks).unsqueeze(2)
        }
        Some(zero) => values - zero.reshape([rows, blocks, 1]).cast(DType::F32),
    };
    let whole = |values: Tensor| values.flatten(1, 2).narrow(1, 0, depth);
    if bits == 8 || zero.is_some_and(|zero| zero.dtype().is_float()) || block > 1 << 16 {
        return Ok(whole(values * scales.unsqueeze(2)));
    }
    // Our scales are never negative, so the values take their signs.
    let values = whole(values * scales.sign().unsqueeze(2));
    Ok(Tensor::from_quantized_parts(format!("int8-b{block}-f32").parse()?, &values, &scales.abs(), None))
}
