//! Users' kernels, as an instruction carries them, and what those kernels are given.

use std::fmt;
use std::sync::Arc;

use super::{DType, Dims, Element, Op, Spec};
use crate::Result;
use crate::error::{ensure, error};

/// One use of a user's operation.
#[derive(Clone)]
pub(crate) struct CustomCall {
    pub kernel: CustomKernel,
    /// What its shape rule gave.
    pub outputs: Vec<Spec>,
}

impl fmt::Debug for CustomCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomCall").field("outputs", &self.outputs).finish_non_exhaustive()
    }
}

impl Op {
    /// The address of a user's closure, if the operation is one.
    #[inline]
    pub(crate) fn closure_address(&self) -> Option<usize> {
        let Op::Custom(call) = self else { return None };
        if let CustomKernel::Cpu(kernel) = &call.kernel { Some(Arc::as_ptr(kernel).addr()) } else { None }
    }
}

pub(crate) type CpuKernel = dyn Fn(&mut CpuCall) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub(crate) enum CustomKernel {
    Cpu(Arc<CpuKernel>),
    /// In the language of the device that it is queued on.
    #[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code, reason = "only GPU engines read it"))]
    Gpu(Arc<GpuSource>, Launch),
}

#[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code, reason = "only GPU engines read it"))]
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct GpuSource {
    pub text: String,
    /// The name of the function to launch.
    pub entry: String,
}

/// The dtype and shape of an input or an output of a [`CustomOp`](crate::custom::CustomOp).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each dimension.
    pub shape: Vec<usize>,
}

impl TensorSpec {
    /// The spec of a tensor of this dtype and shape.
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Self {
        Self { dtype, shape: shape.as_ref().to_vec() }
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn of(spec: &Spec) -> Self {
        Self::new(spec.dtype, spec.shape)
    }

    pub(crate) fn checked(&self) -> Result<Spec> {
        Ok(Spec { dtype: self.dtype, shape: Dims::checked(&self.shape)? })
    }
}

/// How a GPU kernel is launched: its groups of threads, and the numbers that it is given after its buffers.
#[derive(Clone, Debug)]
#[must_use]
#[cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only CUDA reads all of it"))]
pub struct Launch {
    pub(crate) groups: [usize; 3],
    pub(crate) threads: [usize; 3],
    pub(crate) words: Vec<u32>,
}

impl Launch {
    /// This many groups along x, y and z, of this many threads each. CUDA calls them the grid and the block. In WGSL
    /// the threads are those of the source's `@workgroup_size`.
    pub fn new(groups: [usize; 3], threads: [usize; 3]) -> Self {
        Self { groups, threads, words: Vec::new() }
    }

    /// Enough groups of 256 threads, along x, to have a thread for each of `count` elements.
    pub fn for_elements(count: usize) -> Self {
        Self::new([count.div_ceil(256), 1, 1], [256, 1, 1])
    }

    /// Adds an argument: an `unsigned int` in CUDA, a `u32` in WGSL.
    pub fn u32(mut self, value: u32) -> Self {
        self.words.push(value);
        self
    }

    /// Adds an argument: an `int` in CUDA, an `i32` in WGSL.
    pub fn i32(self, value: i32) -> Self {
        self.u32(value.cast_unsigned())
    }

    /// Adds an argument: a `float` in CUDA, an `f32` in WGSL.
    pub fn f32(self, value: f32) -> Self {
        self.u32(value.to_bits())
    }
}

/// What a CPU kernel works on: each input and output as a slice in row-major order. The outputs start as zeros.
pub struct CpuCall<'a> {
    inputs: Vec<(Spec, &'a [u8])>,
    /// An output's bytes are `None` once they have been lent.
    outputs: Vec<(Spec, Option<&'a mut [u8]>)>,
    give_way: fn() -> Result<()>,
}

impl<'a> CpuCall<'a> {
    pub(crate) fn new(
        inputs: Vec<(Spec, &'a [u8])>,
        outputs: Vec<(Spec, &'a mut [u8])>,
        give_way: fn() -> Result<()>,
    ) -> Self {
        Self { inputs, outputs: outputs.into_iter().map(|(spec, bytes)| (spec, Some(bytes))).collect(), give_way }
    }

    /// The dtype and shape of each input.
    pub fn input_specs(&self) -> Vec<TensorSpec> {
        self.inputs.iter().map(|(spec, _)| TensorSpec::of(spec)).collect()
    }

    /// The dtype and shape of each output.
    pub fn output_specs(&self) -> Vec<TensorSpec> {
        self.outputs.iter().map(|(spec, _)| TensorSpec::of(spec)).collect()
    }

    /// The elements of the input with this number.
    ///
    /// # Errors
    ///
    /// If there is no such input, or `T` is not its dtype.
    pub fn input<T: Element>(&self, number: usize) -> Result<&'a [T]> {
        let (spec, bytes) = self.inputs.get(number).ok_or_else(|| error!(Invalid, "there is no input {number}"))?;
        ensure!(spec.dtype == T::DTYPE, DType, "input {number} is {}, not {}", spec.dtype, T::DTYPE);
        Ok(if bytes.is_empty() { &[] } else { bytemuck::checked::cast_slice(bytes) })
    }

    /// The elements of the output with this number, to be written.
    ///
    /// # Errors
    ///
    /// If there is no such output, `T` is not its dtype, or it has been asked for before.
    pub fn output<T: Element>(&mut self, number: usize) -> Result<&'a mut [T]> {
        let (spec, bytes) =
            self.outputs.get_mut(number).ok_or_else(|| error!(Invalid, "there is no output {number}"))?;
        ensure!(spec.dtype == T::DTYPE, DType, "output {number} is {}, not {}", spec.dtype, T::DTYPE);
        let bytes = bytes.take().ok_or_else(|| error!(Invalid, "output {number} has been asked for already"))?;
        Ok(if bytes.is_empty() { &mut [] } else { bytemuck::checked::cast_slice_mut(bytes) })
    }

    /// Lets more urgent work on the device run now. A long kernel should call it about once a millisecond, on the
    /// thread that it was called on. With nothing waiting, it takes a few nanoseconds.
    ///
    /// That work runs inside this call, on this thread. It is never a call of the same kernel, which waits for this one, so
    /// a kernel may hold a lock of its own. It must not hold one that another operation's kernel takes.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), if nobody wants the results any more. Return it.
    pub fn give_way(&self) -> Result<()> {
        (self.give_way)()
    }
}

impl fmt::Debug for CpuCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuCall").field("inputs", &self.input_specs()).field("outputs", &self.output_specs()).finish()
    }
}
