//! From tensors to an instruction in their actor's mailbox, and back to tensors. Every operation goes through here.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use smallvec::SmallVec;

use super::{Location, Tensor, check, scope};
use crate::actors::connect;
use crate::error::ensure;
use crate::ops::{BufferMeta, Instruction, Op, Operand, Spec, Target};
use crate::{Client, Device, Result};

pub(super) type Tensors = SmallVec<[Tensor; 1]>;

/// Queues an operation that has one output.
pub(super) fn apply(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    apply_donating(op, inputs, &[])
}

/// As [`apply`]. If `donated[n]` is true, the caller owns input `n` and will not use it again.
#[inline(always)]
pub(super) fn apply_donating(op: Op, inputs: &[&Tensor], donated: &[bool]) -> Result<Tensor> {
    Ok(apply_on(inputs[0].device(), op, inputs, donated)?.pop().expect("it has one output"))
}

/// As [`apply`], with several outputs.
pub(super) fn apply_all<const N: usize>(op: Op, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
    let mut outputs = apply_on(inputs[0].device(), op, inputs, &[])?.into_iter();
    Ok(std::array::from_fn(|_| outputs.next().expect("it has that many outputs")))
}

/// Queues an operation that has no inputs.
pub(super) fn generate(op: Op, device: Device) -> Result<Tensor> {
    Ok(apply_on(device, op, &[], &[])?.swap_remove(0))
}

/// Queues any operation. It is an error if the shape rule refuses the inputs; any other failure gives failed tensors,
/// which have their shapes.
pub(super) fn apply_on(device: Device, op: Op, inputs: &[&Tensor], donated: &[bool]) -> Result<Tensors> {
    for input in inputs {
        if input.as_lazy().is_some() {
            let forced: Vec<Tensor> = inputs.iter().map(|input| input.forced()).collect();
            let outputs = apply_on(device, op, &forced.iter().collect::<Vec<_>>(), &[])?;
            inputs.iter().filter_map(|input| input.source()).for_each(|source| source.note_use(&outputs[0]));
            return Ok(outputs);
        }
        if input.shaped()?.packed().is_some() {
            let decoded: Vec<Tensor> = inputs.iter().map(|input| input.dequantize()).collect();
            return apply_on(device, op, &decoded.iter().collect::<Vec<_>>(), &[]);
        }
    }
    let specs: SmallVec<[Spec; 2]> = list(inputs, |_, input| input.spec());
    let outputs = op.outputs(&specs)?;
    let queued = match check::mode() {
        check::Mode::Off => queue(device, op, inputs, donated, &outputs),
        mode => mode.watch(&op, inputs, || queue(device, op.clone(), inputs, &[], &outputs)),
    };
    queued.or_else(|error| {
        Ok(list(&outputs, |_, spec| Tensor::failed(error.clone(), device, spec.dtype, Some(spec.shape))))
    })
}

#[inline(always)]
fn queue(device: Device, op: Op, inputs: &[&Tensor], donated: &[bool], outputs: &[Spec]) -> Result<Tensors> {
    for input in inputs {
        input.slot()?;
    }
    let client = inputs.first().map_or_else(|| connect(device), |first| Ok(first.slot()?.0.clone()))?;
    for input in inputs {
        client.require_same(input.slot()?.0)?;
    }
    outputs.iter().try_for_each(|spec| supported(&client, spec))?;

    let operand = |number: usize, input: &&Tensor| {
        let (_, slot) = input.slot().expect("it was checked above");
        Operand { slot, view: input.view.clone(), is_donated: donated.get(number) == Some(&true) && input.donate() }
    };
    let instruction =
        Instruction { op, inputs: list(inputs, operand), outputs: list(outputs, |_, spec| Target::new(0, spec)) };
    let metas: SmallVec<[BufferMeta; 1]> = list(&instruction.outputs, |_, output| output.meta.clone());
    // A refused instruction has taken no reference.
    let slots = client
        .submit(instruction, scope::site())
        .inspect_err(|_| inputs.iter().for_each(|input| input.revoke_donation()))?;
    Ok(list(&metas, |number, meta| {
        let location =
            Location::Slot { client: client.clone(), slot: slots[number], is_donated: AtomicBool::new(false) };
        Tensor::with_meta(location, meta.clone())
    }))
}

/// Maps items, with their numbers, to a list. One that just fills the list's own space, as most do, is written there
/// directly, which takes a small operation a third less time than pushing.
#[inline(always)]
pub(super) fn list<T, U, const N: usize>(items: &[T], mut convert: impl FnMut(usize, &T) -> U) -> SmallVec<[U; N]> {
    if items.len() == N {
        return SmallVec::from_buf(std::array::from_fn(
            #[inline(always)]
            |number| convert(number, &items[number]),
        ));
    }
    items.iter().enumerate().map(|(number, item)| convert(number, item)).collect()
}

impl Tensor {
    /// If this is the only handle, notes that a message takes its reference, so that dropping it queues no free.
    /// Returns whether it is.
    #[inline]
    pub(super) fn donate(&self) -> bool {
        let Location::Slot { is_donated, .. } = &self.storage.location else { return false };
        let is_only_handle = Arc::strong_count(&self.storage) == 1;
        if is_only_handle {
            is_donated.store(true, Ordering::Relaxed);
        }
        is_only_handle
    }

    fn revoke_donation(&self) {
        if let Location::Slot { is_donated, .. } = &self.storage.location {
            is_donated.store(false, Ordering::Relaxed);
        }
    }
}

#[inline]
pub(super) fn supported(client: &Client, spec: &Spec) -> Result<()> {
    ensure!(client.supports_dtype(spec.dtype), DType, "{} does not support {}", client.device(), spec.dtype);
    Ok(())
}
