//! Random numbers, dropout and ranges. libtorch's generator is not used, so a seed means the same on every engine.

use std::sync::{Arc, Once};

use tch::{Device, Kind, Tensor};

use super::Outcome;
use super::bindings::kernels;
use super::convert::{copied, kind, longs, received, wrapped};
use super::philox::{Floats, Philox};
use crate::devices::cuda::Gpu;
use crate::devices::{FALLBACK, cpu};
use crate::ops::{Dropout, Op, Spec};
use crate::{DType, Error, Scalar};

/// Where in a draw the rows of `[groups, rows, columns]` start, counted from its offset.
#[derive(Clone, Copy, Default)]
pub(super) struct Places {
    pub first: u64,
    pub group_step: u64,
    pub row_step: u64,
}

pub(super) struct Random {
    device: Device,
    /// Without them, the host draws the numbers.
    kernels: Option<Philox>,
}

impl Random {
    pub(super) fn new(device: Device, gpu: Option<&Arc<Gpu>>) -> Self {
        static WARNING: Once = Once::new();
        let warn = |cause: &Error| {
            WARNING.call_once(|| {
                tracing::warn!(target: FALLBACK, "{cause}. `tch-cuda` draws random numbers on the host, which is slow");
            });
        };
        let load = |gpu| Philox::load(gpu, crate::Device::from(device).id().index).inspect_err(warn).ok();
        Self { device, kernels: gpu.and_then(load) }
    }

    /// The output of an [`Op::Random`] or an [`Op::Iota`].
    pub(super) fn generate(&self, op: &Op, out: &Spec) -> Outcome {
        match (op, &self.kernels) {
            (Op::Random(draw, _), Some(kernels)) => {
                let result = Tensor::f_empty(longs(&out.shape), (kind(out.dtype), self.device))?;
                // SAFETY: the tensor has the draw's dtype, and libtorch frees it in the order of the same stream.
                unsafe { kernels.draw(draw, result.data_ptr() as u64, result.numel()) }.map_err(wrapped)?;
                Ok(result)
            }
            // The other devices have no `f64`.
            (Op::Iota(terms, _), _) if matches!(self.device, Device::Cpu | Device::Cuda(_)) => self.range(**terms, out),
            _ => received(&cpu::generate(op, out).map_err(wrapped)?, out, self.device),
        }
    }

    fn range(&self, [start, step]: [Scalar; 2], out: &Spec) -> Outcome {
        let count = out.shape.elements() as i64;
        let indices = |kind| kernels::count_up(Tensor::f_empty([count], (kind, self.device))?);
        match out.dtype.is_float() {
            true => indices(Kind::Double)?
                .f_mul_scalar_(step.to_f64())?
                .f_add_scalar_(start.to_f64())?
                .f_to_kind(Kind::Float),
            false => indices(Kind::Int64)?.f_mul_scalar_(step.to_i64())?.f_add_scalar_(start.to_i64()),
        }
    }

    /// Floats of `[groups, rows, columns]` after dropout, as `kind`.
    pub(super) fn drop_out(&self, dropout: &Dropout, x: &Tensor, places: Places, kind: Kind) -> Outcome {
        let (groups, rows, columns) = x.size3()?;
        let shape = [groups, rows, columns].map(|size| size as usize);
        let Some(kernels) = &self.kernels else {
            let factors = factors_on_host(dropout, shape, places)?;
            let mut factors =
                if self.device == Device::Cpu { factors } else { copied(&factors, Kind::Float, self.device)? };
            return factors.f_mul_(x)?.f_to_kind(kind);
        };
        let x = x.f_contiguous()?;
        let out = Tensor::f_empty([groups, rows, columns], (kind, self.device))?;
        // SAFETY: both are dense and of this shape, and libtorch frees them in the order of the same stream.
        unsafe { kernels.drop_out(dropout, [floats(&x), floats(&out)], shape, places) }.map_err(wrapped)?;
        Ok(out)
    }
}

fn factors_on_host(dropout: &Dropout, shape @ [_, rows, columns]: [usize; 3], places: Places) -> Outcome {
    let factors = Tensor::f_empty(longs(&shape), (Kind::Float, Device::Cpu))?;
    let start = factors.data_ptr().cast::<f32>();
    // SAFETY: the tensor is new, dense and not empty. Its memory is a `Block`'s, which is initialized.
    let all = unsafe { std::slice::from_raw_parts_mut(start, factors.numel()) };
    for (number, row) in all.chunks_mut(columns).enumerate() {
        let first =
            places.first + (number / rows) as u64 * places.group_step + (number % rows) as u64 * places.row_step;
        cpu::dropout_factors(dropout, first as usize, row);
    }
    Ok(factors)
}

fn floats(x: &Tensor) -> Floats {
    let dtype = [DType::F32, DType::F16, DType::BF16].into_iter().find(|&dtype| kind(dtype) == x.kind());
    (x.data_ptr() as u64, dtype.expect("dropout takes floats"))
}
