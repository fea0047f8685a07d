//! Users' own operations: which of their forms runs on a device, and their gradients.

use std::fmt;
use std::sync::Arc;

use super::Tensor;
use super::launch::apply_on;
use super::scope::{self, Outcome};
use crate::error::{Site, catch_panic, ensure, error};
use crate::ops::custom::{CpuCall, CpuKernel, CustomKernel, GpuSource, Launch, TensorSpec};
use crate::ops::{CustomCall, Op, Spec};
use crate::{Device, Error, Result};

/// The most bytes in a kernel's source, and in the name of its entry point.
const MAX_SOURCE_BYTES: usize = 16 << 20;
const MAX_ENTRY_BYTES: usize = 128;
/// The most tensors and numbers that a GPU kernel may take together. CUDA's limit on parameters is 4 KiB.
const MAX_ARGUMENTS: usize = 256;

type ShapeRule = dyn Fn(&[TensorSpec]) -> Result<Vec<TensorSpec>> + Send + Sync;
type Decomposition = dyn Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync;
type LaunchRule = dyn Fn(&[TensorSpec], &[TensorSpec]) -> Result<Launch> + Send + Sync;
type GradientRule = dyn Fn(&Backward) -> Vec<Option<Tensor>> + Send + Sync;

/// An operation of your own; see the [module](crate::custom). Cheap to clone, and usable on any thread.
///
/// A device runs the kernel that was given for its kind or, without one, the decomposition. With neither, the operation
/// fails there: it never moves to another device. An error or a panic in any of its closures fails only its outputs.
#[derive(Clone)]
#[must_use = "an operation does nothing until it is applied"]
pub struct CustomOp {
    name: &'static str,
    shape_rule: Arc<ShapeRule>,
    decomposition: Option<Arc<Decomposition>>,
    cpu: Option<Arc<CpuKernel>>,
    cuda: Option<GpuKernel>,
    wgsl: Option<GpuKernel>,
    gradient: Option<Arc<GradientRule>>,
}

#[derive(Clone)]
struct GpuKernel {
    source: Arc<GpuSource>,
    launch: Arc<LaunchRule>,
}

/// What the [gradient](CustomOp::gradient) of an operation is worked out from. These tensors are tracked only in a pass
/// for [second derivatives](Tensor::grad), which go through the operations that the gradient is made with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Backward {
    /// The operation's inputs.
    pub inputs: Vec<Tensor>,
    /// Its outputs.
    pub outputs: Vec<Tensor>,
    /// The gradient of each output.
    pub grads: Vec<Tensor>,
    /// Which inputs need a gradient.
    pub wanted: Vec<bool>,
}

impl CustomOp {
    /// An operation that errors, statuses and traces call `name`. Its shape rule gives the outputs for some inputs, or
    /// refuses them. It runs on the caller's thread.
    pub fn new(
        name: &'static str,
        shape_rule: impl Fn(&[TensorSpec]) -> Result<Vec<TensorSpec>> + Send + Sync + 'static,
    ) -> Self {
        let shape_rule = Arc::new(shape_rule);
        Self { name, shape_rule, decomposition: None, cpu: None, cuda: None, wgsl: None, gradient: None }
    }

    /// Computes the outputs with other operations, on devices that it has no kernel for. If it has no
    /// [`gradient`](Self::gradient), this also runs whenever an input is tracked, and so gives the gradient.
    pub fn decomposition(self, outputs: impl Fn(&[Tensor]) -> Vec<Tensor> + Send + Sync + 'static) -> Self {
        Self { decomposition: Some(Arc::new(outputs)), ..self }
    }

    /// The kernel for `cpu` devices. It runs on the actor's thread, in its turn, and may call any code, such as another
    /// runtime's; but it cannot wait for a tensor. It runs even if its results are dropped, unless its job is cancelled.
    pub fn cpu(self, kernel: impl Fn(&mut CpuCall) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { cpu: Some(Arc::new(kernel)), ..self }
    }

    /// The kernel for `cuda` devices: the `extern "C" __global__` function `entry` in `source`, which NVRTC compiles.
    ///
    /// Its parameters are a pointer to each input, one to each output, and then the numbers of the [`Launch`] that
    /// `launch` gives for the inputs and the outputs. Tensors are in row-major order, and outputs start as zeros.
    ///
    /// # Safety
    ///
    /// For whatever the shape rule and `launch` accept, the function must have those parameters, stay within those
    /// tensors, write only to the outputs, and end.
    pub unsafe fn cuda(
        self,
        source: impl Into<String>,
        entry: impl Into<String>,
        launch: impl Fn(&[TensorSpec], &[TensorSpec]) -> Result<Launch> + Send + Sync + 'static,
    ) -> Self {
        Self { cuda: Some(GpuKernel::new(source.into(), entry.into(), Arc::new(launch))), ..self }
    }

    /// The kernel for `vulkan` and `metal` devices: the compute function `entry` in `source`.
    ///
    /// The bindings of its group 0 are each input and then each output, all `var<storage, read_write>`; and then a
    /// `var<uniform>` structure with the numbers of the [`Launch`] that `launch` gives for the inputs and the outputs.
    /// Tensors are in row-major order, and outputs start as zeros. Source that writes to an input is refused.
    pub fn wgsl(
        self,
        source: impl Into<String>,
        entry: impl Into<String>,
        launch: impl Fn(&[TensorSpec], &[TensorSpec]) -> Result<Launch> + Send + Sync + 'static,
    ) -> Self {
        Self { wgsl: Some(GpuKernel::new(source.into(), entry.into(), Arc::new(launch))), ..self }
    }

    /// Gives a gradient for each input, in its shape, or `None` for one that gets none. The inputs and the outputs are
    /// kept for it until the backward pass. With several outputs, it is called for each one that has a gradient, with
    /// zeros for the others, and the results are added.
    pub fn gradient(self, rule: impl Fn(&Backward) -> Vec<Option<Tensor>> + Send + Sync + 'static) -> Self {
        Self { gradient: Some(Arc::new(rule)), ..self }
    }

    /// Queues the operation on its inputs' device. `N` is the number of its outputs: write `let [y] = op.apply(&[&x])`.
    #[track_caller]
    pub fn apply<const N: usize>(&self, inputs: &[&Tensor]) -> [Tensor; N] {
        self.apply_on(inputs.first().map_or_else(Device::default, |first| first.device()), inputs)
    }

    /// As [`apply`](Self::apply), for an operation that may have no inputs. Any that it has must be on `device`.
    #[track_caller]
    pub fn apply_on<const N: usize>(&self, device: Device, inputs: &[&Tensor]) -> [Tensor; N] {
        const { assert!(N > 0, "an operation has at least one output, even if that is empty") };
        scope::framed(Site::here(self.name), inputs, Some(device), || {
            for other in inputs.iter().map(|input| input.device()) {
                ensure!(other == device, Device, "operands are on {device} and {other}; move one with `to`");
            }
            let input_specs: Vec<TensorSpec> = inputs.iter().map(|input| TensorSpec::of(&input.spec())).collect();
            let output_specs =
                catch_panic("its shape rule", || (self.shape_rule)(&input_specs)).map_err(Error::adopted)?;
            let count = output_specs.len();
            ensure!(count == N, Shape, "its shape rule gives {count} outputs, but the caller takes {N}");
            let outputs = output_specs.iter().map(TensorSpec::checked).collect::<Result<Vec<Spec>>>()?;

            let is_tracked = inputs.iter().any(|input| input.is_tracked());
            let tracks_steps = is_tracked && self.gradient.is_none() && self.decomposition.is_some();
            let kernel = if tracks_steps { None } else { self.kernel_for(device, &input_specs, &output_specs)? };
            let results = match kernel {
                Some(kernel) => {
                    apply_on(device, Op::Custom(Box::new(CustomCall { kernel, outputs })), inputs, &[])?.into_vec()
                }
                None => self.decomposed(device, inputs, tracks_steps, &outputs)?,
            };
            Ok(std::array::from_fn(|number| match is_tracked && !tracks_steps {
                true => tracked_output(self.gradient.clone(), inputs, &results, number),
                false => results[number].clone(),
            }))
        })
    }

    fn kernel_for(
        &self,
        device: Device,
        inputs: &[TensorSpec],
        outputs: &[TensorSpec],
    ) -> Result<Option<CustomKernel>> {
        let kernel = match device {
            Device::Cpu(_) => return Ok(self.cpu.clone().map(CustomKernel::Cpu)),
            Device::Cuda(_) => &self.cuda,
            Device::Vulkan(_) | Device::Metal(_) => &self.wgsl,
            Device::TchCpu | Device::TchCuda(_) | Device::Mps | Device::TchVulkan => &None,
        };
        kernel.as_ref().map(|kernel| kernel.for_call(inputs, outputs)).transpose()
    }

    fn decomposed(
        &self,
        device: Device,
        inputs: &[&Tensor],
        tracks_steps: bool,
        specs: &[Spec],
    ) -> Result<Vec<Tensor>> {
        let missing = || error!(Device, "it has no kernel for {device}, and no decomposition");
        let decomposition = self.decomposition.as_ref().ok_or_else(missing)?;
        let given: Vec<Tensor> =
            inputs.iter().map(|&input| if tracks_steps { input.clone() } else { input.detach() }).collect();
        let results = catch_panic("its decomposition", || Ok(decomposition(&given)))?;
        let count = results.len();
        ensure!(
            count == specs.len(),
            Shape,
            "its decomposition gives {count} outputs, but its shape rule {}",
            specs.len()
        );
        for (number, (result, spec)) in results.iter().zip(specs).enumerate() {
            let Spec { dtype, shape } = result.shaped()?.spec();
            ensure!(
                result.spec() == *spec && result.device() == device,
                Shape,
                "its decomposition gives {dtype} {shape:?} on {} as output {number}, but its shape rule {} {:?} on {device}",
                result.device(),
                spec.dtype,
                spec.shape
            );
        }
        Ok(results)
    }
}

/// The output with this number, tracked by `rule`.
fn tracked_output(rule: Option<Arc<GradientRule>>, inputs: &[&Tensor], outputs: &[Tensor], number: usize) -> Tensor {
    let saved_inputs: Vec<Tensor> = inputs.iter().copied().cloned().collect();
    let saved_outputs: Vec<Tensor> = outputs.iter().map(Tensor::detach).collect();
    outputs[number].detach().record_holding(inputs, move |visit| {
        let gradient = rule.as_ref().ok_or_else(|| error!(Autograd, "it has no gradient, and no decomposition"))?;
        let inputs: Vec<Tensor> = saved_inputs.iter().map(|input| visit.restore(input)).collect();
        let output = |other| tracked_output(rule.clone(), &inputs.iter().collect::<Vec<_>>(), &saved_outputs, other);
        let grad_of =
            |(other, output): (usize, &Tensor)| if other == number { visit.grad.clone() } else { output.zeros_like() };
        let backward = Backward {
            outputs: (0..saved_outputs.len()).map(output).collect(),
            grads: saved_outputs.iter().enumerate().map(grad_of).collect(),
            wanted: visit.wanted.to_vec(),
            inputs,
        };
        let grads = catch_panic("its gradient", || Ok(gradient(&backward)))?;
        let expected: Vec<_> = saved_inputs.iter().map(|input| (input.spec().shape, input.device())).collect();
        super::custom::checked_gradients(visit, grads, &expected)
    })
}

impl GpuKernel {
    fn new(text: String, entry: String, launch: Arc<LaunchRule>) -> Self {
        Self { source: Arc::new(GpuSource { text, entry }), launch }
    }

    fn for_call(&self, inputs: &[TensorSpec], outputs: &[TensorSpec]) -> Result<CustomKernel> {
        let GpuSource { text, entry } = &*self.source;
        let is_name = (1..=MAX_ENTRY_BYTES).contains(&entry.len())
            && entry.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        ensure!(
            is_name,
            Invalid,
            "its entry point {entry:?} is not 1 to {MAX_ENTRY_BYTES} letters, digits and underscores"
        );
        ensure!(text.len() <= MAX_SOURCE_BYTES, Invalid, "its source is past the limit of {MAX_SOURCE_BYTES} bytes");
        let launch = catch_panic("its launch rule", || (self.launch)(inputs, outputs)).map_err(Error::adopted)?;
        let arguments = inputs.len() + outputs.len() + launch.words.len();
        ensure!(
            arguments <= MAX_ARGUMENTS,
            Invalid,
            "its {arguments} tensors and numbers are past the limit of {MAX_ARGUMENTS}"
        );
        Ok(CustomKernel::Gpu(self.source.clone(), launch))
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CustomOp").field("name", &self.name).finish_non_exhaustive()
    }
}

impl<const N: usize> Outcome for [Tensor; N] {
    fn from_failure(failed: Tensor) -> Self {
        std::array::from_fn(|_| failed.clone())
    }

    fn for_each(&self, visit: impl FnMut(&Tensor)) {
        self.iter().for_each(visit);
    }
}
