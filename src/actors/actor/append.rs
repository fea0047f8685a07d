//! [`Op::Append`], which the actor runs itself so that a failure never costs a cache its earlier tokens.
//!
//! An append that fails leaves a failed slot, as any operation does. That slot also keeps a *backup*: a reference to
//! the cache as it was before. A later append that overwrites all that has failed starts from the backup.

use std::slice::from_mut;
use std::sync::Arc;

use super::slots::{Backup, Slots};
use crate::Result;
use crate::devices::{Engine, Input, Output};
use crate::ops::{Append, Layout, Op, Operand, Scalar, Slot};

/// Points the operand at its backup, if it has failed and the backup has all the tokens that `append` keeps.
#[inline(never)]
pub(super) fn recover<B: Clone>(slots: &mut Slots<B>, append: &Append, cache: &mut Operand) {
    if let Some(backup) = slots.backup(cache.slot).filter(|backup| backup.tokens >= append.start) {
        slots.retain(backup.slot);
        slots.release(std::mem::replace(&mut cache.slot, backup.slot));
    }
}

/// Gives the output of an append that has failed its backup.
pub(super) fn back_up<B: Clone>(slots: &mut Slots<B>, append: &Append, cache: Slot, output: Slot) {
    let intact = slots.buffer(cache).map(|_| Backup { slot: cache, tokens: append.start });
    if let Some(backup) = intact.or(slots.backup(cache)) {
        slots.set_backup(output, backup);
    }
}

/// Runs it as the engine's core operations.
#[inline(never)]
pub(super) fn launch<E: Engine>(
    engine: &E,
    append: &Append,
    inputs: &[Input<E::Buffer>],
    output: &mut Output<E::Buffer>,
) -> Result<()> {
    let [cache, new] = inputs else { unreachable!("an append has two inputs") };
    if cache.buffer.is_some() && output.meta.bytes > 0 {
        engine.execute(&Op::Fill(Scalar::Int(0), Box::new(append.output)), &[], from_mut(output))?;
        let kept = Some(Arc::new(cache.layout().narrow(Append::TOKENS, 0, append.start)));
        write(engine, Input { view: kept, ..cache.clone() }, 0, output)?;
    }
    write(engine, new.clone(), append.start, output)
}

fn write<E: Engine>(engine: &E, tokens: Input<E::Buffer>, start: usize, output: &mut Output<E::Buffer>) -> Result<()> {
    let Layout { shape, .. } = *tokens.layout();
    if shape.elements() == 0 {
        return Ok(());
    }
    let part = output.meta.layout.narrow(Append::TOKENS, start, shape[Append::TOKENS]);
    let edited = Input { buffer: None, meta: output.meta.clone(), view: None };
    engine.execute(&Op::Assign(Box::new(part)), &[edited, tokens], from_mut(output))
}
