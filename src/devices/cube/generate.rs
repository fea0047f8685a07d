//! Tensors made from nothing: constants and ramps.

use super::elementwise::map;
use super::gpu::Gpu;
use super::lang::F32;
use super::storage::working_type;
use super::view::View;
use crate::ops::Scalar;
use crate::{DType, Result};

pub(super) fn fill(gpu: &Gpu, value: impl Into<Scalar>, out: &View) -> Result<()> {
    let (value, ty, mut kernel) = (value.into(), working_type(out.dtype), gpu.kernel("fill"));
    let integer = if out.dtype == DType::Bool { (value.to_f64() != 0.0).into() } else { value.to_i64() };
    let (float, long) = (kernel.float(value.to_f64() as f32), kernel.long(integer));
    map(kernel, [], [out], move |_, []| [if ty == F32 { float } else { long.get(ty) }])
}

pub(super) fn iota(gpu: &Gpu, terms: [Scalar; 2], out: &View) -> Result<()> {
    let (ty, mut kernel) = (working_type(out.dtype), gpu.kernel("iota"));
    if ty != F32 {
        let [start, step] = terms.map(|term| kernel.long(term.to_i64()));
        return map(kernel, [], [out], move |index, []| [start.get(ty) + index.cast(ty) * step.get(ty)]);
    }
    // There is no `f64`, so each number is a float and what that float leaves out.
    let [start, step] = terms.map(|term| {
        let rounded = term.to_f64() as f32;
        let rest = if rounded.is_finite() { term.to_f64() - f64::from(rounded) } else { 0.0 };
        [rounded, rest as f32].map(|part| kernel.float(part))
    });
    map(kernel, [], [out], move |index, []| {
        let [coarse, fine] = [index & !0xffu32, index & 0xff].map(|part| part.cast(F32));
        [fine.mul_add(step[0], coarse.mul_add(step[0], start[0])) + index.cast(F32).mul_add(step[1], start[1])]
    })
}
