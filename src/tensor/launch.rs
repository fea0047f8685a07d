//! From tensors to an instruction in their actor's mailbox, and back to tensors.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::{Home, Tensor, check, scope};
use crate::error::ensure;
use crate::ops::{Op, Spec, Target, rules};
use crate::{Client, Device, Result, get_client};

pub(super) type Tensors = SmallVec<[Tensor; 3]>;

/// Queues an operation with one output, as its shape rule gives it.
pub(super) fn apply(op: Op, inputs: &[&Tensor]) -> Result<Tensor> {
    apply_giving(op, inputs, &[])
}

/// As [`apply`]. The caller owns the handles in `spent`, and will drop them without using them again.
pub(super) fn apply_giving(op: Op, inputs: &[&Tensor], spent: &[&Tensor]) -> Result<Tensor> {
    let outputs = outputs(&op, inputs)?;
    Ok(launch(op, inputs, &outputs, spent, None).swap_remove(0))
}

/// As [`apply`], with several outputs.
pub(super) fn apply_all<const N: usize>(op: Op, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
    let outputs = outputs(&op, inputs)?;
    Ok(produce_all(op, inputs, std::array::from_fn(|number| outputs[number])))
}

fn outputs(op: &Op, inputs: &[&Tensor]) -> Result<rules::Specs> {
    let mut specs = rules::Specs::new();
    for input in inputs {
        specs.push(input.shaped()?.spec());
    }
    rules::outputs(op, &specs)
}

/// Queues an operation whose output the caller names.
pub(super) fn produce(op: Op, inputs: &[&Tensor], output: Spec) -> Tensor {
    launch(op, inputs, &[output], &[], None).swap_remove(0)
}

pub(super) fn produce_all<const N: usize>(op: Op, inputs: &[&Tensor], outputs: [Spec; N]) -> [Tensor; N] {
    let tensors = launch(op, inputs, &outputs, &[], None);
    std::array::from_fn(|number| tensors[number].clone())
}

/// Queues an operation that has no inputs.
pub(super) fn generate(op: Op, output: Spec, device: Device) -> Tensor {
    launch(op, &[], &[output], &[], Some(device)).swap_remove(0)
}

pub(super) fn launch(
    op: Op,
    inputs: &[&Tensor],
    outputs: &[Spec],
    spent: &[&Tensor],
    device: Option<Device>,
) -> Tensors {
    let device = device.unwrap_or_else(|| inputs[0].device());
    let queued = match check::mode() {
        check::Mode::Off => queue(op, inputs, outputs, spent, device),
        mode => mode.watch(&op, inputs, || queue(op.clone(), inputs, outputs, &[], device)),
    };
    queued.unwrap_or_else(|error| {
        outputs.iter().map(|spec| Tensor::failed(error.clone(), device, spec.dtype, Some(spec.shape))).collect()
    })
}

fn queue(op: Op, inputs: &[&Tensor], outputs: &[Spec], spent: &[&Tensor], device: Device) -> Result<Tensors> {
    let mut operands = SmallVec::new();
    for input in inputs {
        operands.push(input.operand(input.slot()?.1));
    }
    let client = inputs.first().map_or_else(|| get_client(device), |first| Ok(first.slot()?.0.clone()))?;
    for input in inputs.iter().skip(1) {
        let other = input.slot()?.0;
        ensure!(client.is(other), Device, "operands are on {device} and {}; move one with `to`", other.device());
    }
    let mut targets = SmallVec::<[Target; 3]>::new();
    for spec in outputs {
        supported(&client, spec)?;
        targets.push(Target { slot: 0, spec: *spec });
    }
    let mut given_up = SmallVec::<[_; 4]>::new();
    for tensor in spent.iter().filter(|tensor| Arc::strong_count(&tensor.storage) == 1) {
        if let Home::Slot { client: own, slot, given_up: flag } = &tensor.storage.home
            && own.is(&client)
        {
            flag.store(true, Ordering::Relaxed);
            given_up.push(*slot);
        }
    }
    client.run(op, operands, &mut targets, &given_up, scope::site());
    let mut tensors = Tensors::new();
    targets.iter().for_each(|target| tensors.push(Tensor::in_slot(&client, target.slot, &target.spec)));
    Ok(tensors)
}

pub(super) fn supported(client: &Client, spec: &Spec) -> Result<()> {
    ensure!(client.supports_dtype(spec.dtype), DType, "{} does not support {}", client.device(), spec.dtype);
    Ok(())
}
