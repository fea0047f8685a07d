//! Between our vocabulary and libtorch's.

use half::{bf16, f16};
use tch::{Kind, TchError, Tensor};

use super::Outcome;
use crate::devices::Block;
use crate::error::error;
use crate::ops::{Layout, Spec};
use crate::{DType, Device, Error, Result, Scalar};

impl From<tch::Device> for Device {
    /// The device of the libtorch engine, so `tch::Device::Cpu` is `tch-cpu`.
    fn from(device: tch::Device) -> Self {
        match device {
            tch::Device::Cpu => Self::TchCpu,
            tch::Device::Cuda(index) => Self::TchCuda(index.try_into().unwrap_or(u32::MAX)),
            tch::Device::Mps => Self::Mps,
            tch::Device::Vulkan => Self::TchVulkan,
        }
    }
}

impl TryFrom<Device> for tch::Device {
    type Error = Error;

    /// Fails for a device of another engine.
    fn try_from(device: Device) -> Result<Self> {
        match device {
            Device::TchCpu => Ok(Self::Cpu),
            Device::TchCuda(index) => Ok(Self::Cuda(index as usize)),
            Device::Mps => Ok(Self::Mps),
            Device::TchVulkan => Ok(Self::Vulkan),
            _ => Err(error!(Device, "{device} is not one of libtorch's: tch-cpu, tch-cuda:N, mps and tch-vulkan")),
        }
    }
}

/// One of our errors, to be passed on among libtorch's until [`explain`] takes it out again.
pub(super) fn wrapped(error: Error) -> TchError {
    TchError::Io(std::io::Error::other(error))
}

/// libtorch's errors are only text, with its backtrace and advice after the first line.
pub(super) fn explain(error: TchError) -> Error {
    if let TchError::Io(wrapper) = &error
        && let Some(ours) = wrapper.get_ref().and_then(|cause| cause.downcast_ref::<Error>())
    {
        return ours.clone();
    }
    let text = if let TchError::Torch(text) = error { text } else { error.to_string() };
    match text.lines().next().unwrap_or_default() {
        line if ["out of memory", "can't allocate memory", "ALLOC_FAILED"].iter().any(|sign| line.contains(sign)) => {
            error!(OutOfMemory, "out of memory: {line}")
        }
        // Unless a call was only refused, such an error comes late, from any earlier kernel, and spoils the context.
        line if line.starts_with("CUDA error")
            && !line.contains("CUBLAS_STATUS")
            && !line.contains("invalid configuration") =>
        {
            error!(DeviceLost, "the device is lost: {line}")
        }
        line => error!(Engine, "libtorch: {line}"),
    }
}

pub(super) fn kind(dtype: DType) -> Kind {
    match dtype {
        DType::F32 => Kind::Float,
        DType::F16 => Kind::Half,
        DType::BF16 => Kind::BFloat16,
        DType::I64 => Kind::Int64,
        DType::I32 => Kind::Int,
        DType::I8 => Kind::Int8,
        DType::U8 => Kind::Uint8,
        DType::Bool => Kind::Bool,
    }
}

/// The number as `dtype` holds it. libtorch refuses one that overflows.
pub(super) fn scalar(number: Scalar, dtype: DType) -> tch::Scalar {
    let (float, integer) = (number.to_f64() as f32, number.to_i64());
    match dtype {
        DType::F32 => f64::from(float).into(),
        DType::F16 => f16::from_f32(float).to_f64().into(),
        DType::BF16 => bf16::from_f32(float).to_f64().into(),
        DType::I64 => integer.into(),
        DType::I32 => i64::from(integer as i32).into(),
        DType::I8 => i64::from(integer as i8).into(),
        DType::U8 => i64::from(integer as u8).into(),
        DType::Bool => i64::from(number.to_f64() != 0.0).into(),
    }
}

/// tch panics if a call that takes a number fails, as one that allocates may. So numbers go only to calls that work in
/// place, such as this one, and are otherwise tensors of rank 0.
pub(super) fn full(shape: &[i64], number: impl Into<tch::Scalar>, options: (Kind, tch::Device)) -> Outcome {
    Tensor::f_empty(shape, options)?.f_fill_(number)
}

/// A number of the same dtype as `x`, to go beside it.
pub(super) fn beside(x: &Tensor, number: impl Into<tch::Scalar>) -> Outcome {
    full(&[], number, (x.kind(), x.device()))
}

pub(super) fn longs(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// A view of a tensor that starts at the beginning of its storage.
pub(super) fn strided(whole: &Tensor, layout: &Layout) -> Outcome {
    let offset = if layout.elements() == 0 { 0 } else { layout.offset as i64 };
    whole.f_as_strided(longs(&layout.shape), longs(&layout.strides), offset)
}

/// The view with a size of 1 along each dimension in which it repeats.
pub(super) fn distinct(x: &Tensor) -> Outcome {
    let steps = x.stride();
    let sizes = x.size().into_iter().zip(&steps).map(|(size, &step)| if step == 0 { size.min(1) } else { size });
    x.f_as_strided(sizes.collect::<Vec<_>>(), &steps, None)
}

/// The tensor as `f32` if it is a half type, and as `i64` if it is a narrower integer.
pub(super) fn widened(x: &Tensor) -> Outcome {
    x.f_to_kind(if x.is_floating_point() { Kind::Float } else { Kind::Int64 })
}

/// The inputs, with the floats all `f32` if their dtypes differ. On the CPU they always are, because many of
/// libtorch's kernels there add up half types in their own precision.
pub(super) fn alike(inputs: &[Tensor]) -> Outcome<Vec<Tensor>> {
    let differs = |x: &Tensor| x.is_floating_point() && x.kind() != inputs[0].kind();
    let widen = inputs[0].device() == tch::Device::Cpu || inputs.iter().any(differs);
    inputs.iter().map(|x| if widen && x.is_floating_point() { widened(x) } else { Ok(x.shallow_clone()) }).collect()
}

/// A dense copy.
pub(super) fn copied(x: &Tensor, kind: Kind, device: tch::Device) -> Outcome {
    let mut copy = Tensor::f_empty(x.size(), (kind, device))?;
    copy.f_copy_(x).map(|()| copy)
}

/// A copy of a block that has elements. On a GPU it waits for all earlier work.
pub(super) fn received(data: &Block, spec: &Spec, device: tch::Device) -> Outcome {
    let (layout, kind) = (Layout::dense(spec.shape), kind(spec.dtype));
    let (shape, strides) = (longs(&layout.shape), longs(&layout.strides));
    assert_eq!(data.bytes().len(), spec.bytes());
    // SAFETY: the block holds the whole tensor, which is only read, and is gone before the block is.
    let borrowed = unsafe { Tensor::f_from_blob(data.bytes().as_ptr(), &shape, &strides, kind, tch::Device::Cpu)? };
    copied(&borrowed, kind, device)
}
