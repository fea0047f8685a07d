//! Instructions, and lists of them.
//!
//! An instruction names its buffers by slot, and each slot is written once. The same type travels in a mailbox, makes
//! up a decomposition and lies inside a chain.

use std::collections::HashSet;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{BufferMeta, Layout, Op, Spec};

/// The number of a buffer in a table: an actor's, or a program's own.
pub(crate) type Slot = u32;

/// What an instruction reads.
#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub slot: Slot,
    /// `None` for the slot's own layout, which is the usual case.
    pub view: Option<Arc<Layout>>,
    /// The sender gave up its handle with this instruction, so no free follows.
    pub is_donated: bool,
}

impl Operand {
    #[inline]
    pub(crate) fn new(slot: Slot, view: Option<Arc<Layout>>) -> Self {
        Self { slot, view, is_donated: false }
    }
}

/// What an instruction writes: always a whole, new, dense buffer.
#[derive(Clone, Debug)]
pub(crate) struct Target {
    pub slot: Slot,
    pub meta: BufferMeta,
}

impl Target {
    #[inline]
    pub(crate) fn new(slot: Slot, spec: &Spec) -> Self {
        Self { slot, meta: BufferMeta::of(spec) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Instruction {
    pub op: Op,
    pub inputs: SmallVec<[Operand; 2]>,
    pub outputs: SmallVec<[Target; 1]>,
}

impl Instruction {
    pub(crate) fn reads(&self, slot: Slot) -> bool {
        self.inputs.iter().any(|input| input.slot == slot)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Program {
    /// The slots that it reads and does not write.
    pub inputs: Vec<Target>,
    /// Each one reads only the inputs and the outputs of earlier steps.
    pub steps: Vec<Instruction>,
    /// The outputs of steps that are wanted once it has run.
    pub results: Vec<Slot>,
}

impl Program {
    /// The same program without the pure steps that no result depends on.
    pub(crate) fn without_dead_work(mut self) -> Self {
        let mut needed: HashSet<Slot> = self.results.iter().copied().collect();
        self.steps.reverse();
        self.steps.retain(|step| {
            let is_live = !step.op.is_pure() || step.outputs.iter().any(|output| needed.contains(&output.slot));
            if is_live {
                needed.extend(step.inputs.iter().map(|input| input.slot));
            }
            is_live
        });
        self.steps.reverse();
        self
    }

    /// The dtype and shape of one of its slots.
    pub(crate) fn spec(&self, slot: Slot) -> Spec {
        let mut targets = self.inputs.iter().chain(self.steps.iter().flat_map(|step| &step.outputs));
        targets.find(|target| target.slot == slot).expect("a program has each slot that it names").meta.spec
    }
}
