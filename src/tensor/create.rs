//! New tensors, and copies in another dtype or on another device.

use std::sync::Arc;

use super::launch::{apply, generate, supported};
use super::scope::{self, creation};
use super::{Tensor, check, operation, read};
use crate::actors::{Pending, connect};
use crate::devices::{Block, HostBuffer, Payload};
use crate::error::{Site, ensure};
use crate::ops::{Dims, Op, Spec};
use crate::{DType, Device, Element, Result, Scalar};

impl Tensor {
    /// A tensor of these values, in row-major order. On the CPU it takes over the vector without a copy.
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("from_vec", device, || Ok(Self::filled_by::<T>(Block::from_vec(values), shape.as_ref(), device)))
    }

    /// A tensor of values that others hold too, in row-major order: an `Arc<[T]>`, an `Arc<Vec<T>>`, or an `Arc` of
    /// anything else that lends a slice. On the CPU it uses that memory, which it never changes, for as long as it lives.
    ///
    /// ```
    /// # use consort::{Device, Tensor};
    /// let values = std::sync::Arc::new(vec![1.0f32, 2.0]);
    /// let x = Tensor::from_shared(values.clone(), [2], Device::Cpu(0));
    /// assert_eq!(x.read::<f32>()?.as_ptr(), values.as_ptr());
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn from_shared<T: Element>(
        values: Arc<impl AsRef<[T]> + Send + Sync + ?Sized + 'static>,
        shape: impl AsRef<[usize]>,
        device: Device,
    ) -> Tensor {
        creation("from_shared", device, || Ok(Self::filled_by::<T>(Block::shared(values), shape.as_ref(), device)))
    }

    fn filled_by<T: Element>(values: Block, shape: &[usize], device: Device) -> Tensor {
        Self::made(shape, T::DTYPE, device, |spec| {
            let count = values.bytes().len() / size_of::<T>();
            ensure!(count == spec.shape.elements(), Shape, "{count} values do not fill the shape {:?}", spec.shape);
            Ok(Self::from_block(values, spec, device))
        })
    }

    /// A tensor of a copy of these values.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl AsRef<[usize]>, device: Device) -> Tensor {
        creation("from_slice", device, || {
            let shape = shape.as_ref();
            Ok(Self::made(shape, T::DTYPE, device, |_| Ok(Self::from_vec(read::to_vec(values)?, shape, device))))
        })
    }

    #[track_caller]
    pub(crate) fn from_block(block: Block, spec: Spec, device: Device) -> Tensor {
        Self::from_host(Arc::new(block), spec, device)
    }

    #[track_caller]
    pub(crate) fn from_host(data: HostBuffer, spec: Spec, device: Device) -> Tensor {
        Self::from_outcome(Ok(data), spec, device)
    }

    /// The same, or a failed tensor if the data could not be had.
    #[track_caller]
    pub(crate) fn from_outcome(data: Result<HostBuffer>, spec: Spec, device: Device) -> Tensor {
        creation("upload", device, || Ok(Self::receive(spec, device, || Ok(Pending::ready(Ok(Payload::Host(data?)))))))
    }

    /// What `make` gives, or a failed tensor that still has the dtype and, if it is valid, the shape.
    pub(super) fn made(
        shape: &[usize],
        dtype: DType,
        device: Device,
        make: impl FnOnce(Spec) -> Result<Tensor>,
    ) -> Tensor {
        let shape = Dims::checked(shape);
        let made = shape.clone().and_then(|shape| make(Spec { dtype, shape }));
        made.unwrap_or_else(|error| Self::failed(error, device, dtype, shape.ok()))
    }

    pub(super) fn receive(spec: Spec, device: Device, send: impl FnOnce() -> Result<Pending<Payload>>) -> Tensor {
        let queued = connect(device).and_then(|client| {
            supported(&client, &spec)?;
            let tensor = Self::in_slot(&client, client.receive(send()?, spec, scope::site())?, &spec);
            match check::mode() {
                check::Mode::Off => Ok(tensor),
                mode => mode.watch_upload(tensor),
            }
        });
        queued.unwrap_or_else(|error| Self::failed(error, device, spec.dtype, Some(spec.shape)))
    }

    /// A tensor with one value everywhere. An integer dtype must be able to hold it.
    #[track_caller]
    pub fn full(shape: impl AsRef<[usize]>, value: impl Into<Scalar>, dtype: DType, device: Device) -> Tensor {
        creation("full", device, || {
            Ok(Self::made(shape.as_ref(), dtype, device, |spec| generate(fill(value.into(), spec)?, device)))
        })
    }

    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType, device: Device) -> Tensor {
        creation("zeros", device, || Ok(Self::full(shape, 0, dtype, device)))
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType, device: Device) -> Tensor {
        creation("ones", device, || Ok(Self::full(shape, 1, dtype, device)))
    }

    /// One value everywhere, in this tensor's shape, dtype and device.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Tensor {
        operation("full_like", &[self], || apply(fill(value.into(), self.spec())?, &[self]))
    }

    /// Zeros in this tensor's shape, dtype and device.
    #[track_caller]
    pub fn zeros_like(&self) -> Tensor {
        operation("zeros_like", &[self], || Ok(self.full_like(0)))
    }

    /// Ones in this tensor's shape, dtype and device.
    #[track_caller]
    pub fn ones_like(&self) -> Tensor {
        operation("ones_like", &[self], || Ok(self.full_like(1)))
    }

    /// The numbers from `start` up to but not including `end`, `step` apart: `i64` if all three are integers, and
    /// otherwise `f32`.
    #[track_caller]
    pub fn arange(start: impl Into<Scalar>, end: impl Into<Scalar>, step: impl Into<Scalar>, device: Device) -> Tensor {
        creation("arange", device, || {
            let terms @ [start, end, step] = [start.into(), end.into(), step.into()];
            let finite = terms.iter().all(|term| term.to_f64().is_finite());
            ensure!(finite && step.to_f64() != 0.0, Invalid, "cannot count from {start} to {end} in steps of {step}");
            let (dtype, count) = if terms.iter().any(|term| term.dtype().is_float()) {
                let count = (end.to_f64() - start.to_f64()) / step.to_f64();
                (DType::F32, (count >= 0.0).then_some(count.ceil() as u128))
            } else {
                let [start, end, step] = terms.map(|term| i128::from(term.to_i64()));
                let span = u128::try_from((end - start) * step.signum()).ok();
                (DType::I64, span.map(|span| span.div_ceil(step.unsigned_abs())))
            };
            ensure!(count.is_some(), Invalid, "steps of {step} lead from {start} away from {end}");
            let shape = Dims::checked(&[count.and_then(|count| count.try_into().ok()).unwrap_or(usize::MAX)])?;
            generate(Op::Iota(Box::new([start, step]), Box::new(Spec { dtype, shape })), device)
        })
    }

    /// `count` evenly spaced `f32` numbers from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, count: usize, device: Device) -> Tensor {
        creation("linspace", device, || {
            ensure!(start.is_finite() && end.is_finite(), Invalid, "cannot count from {start} to {end}");
            let step = (end - start) / count.saturating_sub(1).max(1) as f64;
            let spec = Spec { dtype: DType::F32, shape: Dims::checked(&[count])? };
            let numbers = generate(Op::Iota(Box::new([start.into(), step.into()]), Box::new(spec)), device)?;
            // Rounding must not move the end.
            Ok(if count > 1 { numbers.slice_assign(-1, &Tensor::full([], end, DType::F32, device)) } else { numbers })
        })
    }

    /// The values as another dtype. Floats are rounded to nearest, or toward zero for an integer; integers wrap.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Tensor {
        if dtype == self.dtype() {
            return self.clone();
        }
        operation("cast", &[self], || Ok(self.copied(dtype)))
    }

    /// The values in row-major order in memory of their own, which lets go of the rest of a large tensor that this
    /// is a view of. No operation requires it.
    #[track_caller]
    pub fn contiguous(&self) -> Tensor {
        operation("contiguous", &[self], || Ok(self.clone().into_dense()))
    }

    /// Converts this tensor as part of the call at `site`, for callers whose closures hide the user's line.
    pub(crate) fn within_call(&self, site: Site, convert: impl FnOnce() -> Result<Tensor>) -> Tensor {
        scope::framed(site, &[self], None, convert)
    }

    /// A tensor that is all of its storage, in order.
    pub(super) fn into_dense(self) -> Tensor {
        if self.layout().covers(self.storage.meta.elements) { self } else { self.copied(self.dtype()) }
    }

    pub(super) fn copied(&self, dtype: DType) -> Tensor {
        let copy =
            apply(Op::Copy(dtype), &[self]).unwrap_or_else(|error| Self::failed(error, self.device(), dtype, None));
        copy.record(&[self], [], |_, grad, []| Ok(grad.clone()))
    }

    /// The values on another device. Neither device waits for the other, and between CPU actors memory is shared.
    #[track_caller]
    pub fn to(&self, device: Device) -> Tensor {
        let source = self.device();
        if device == source {
            return self.clone();
        }
        scope::framed(Site::here("to"), &[self], Some(device), || {
            if let Some(moved) = self.packed_to(device) {
                return Ok(moved);
            }
            let values = self.forced();
            let moved = match values.slot() {
                Ok((client, slot)) => {
                    Self::receive(self.spec(), device, || client.send(self.operand(slot), device, scope::site()))
                }
                Err(error) => Self::failed(error, device, self.dtype(), Some(self.spec().shape)),
            };
            Ok(moved.record(&[self], [], move |_, grad, []| Ok(grad.to(source))))
        })
    }
}

fn fill(value: Scalar, spec: Spec) -> Result<Op> {
    ensure!(value.fits(spec.dtype), Invalid, "{value} does not fit in {}", spec.dtype);
    Ok(Op::Fill(value, Box::new(spec)))
}
