//! A table of buffers, and when each may be overwritten or released.
//!
//! A slot has one reference for its handle, one for the instruction that has yet to fill it, and one for each mention
//! as an input of an instruction that has yet to run. A free, or a donation, gives up the handle's. So an instruction
//! whose input has a single reference is the last that will ever read it.

use std::rc::Rc;
use std::sync::Arc;

use super::run_queue::TaskId;
use crate::actors::holders::Holder;
use crate::actors::ledger::JobMemory;
use crate::actors::mailbox::SeqNo;
use crate::devices::{Input, is_recording};
use crate::error::Site;
use crate::module_path::ModulePath;
use crate::ops::cost::Operands;
use crate::ops::{BufferMeta, Instruction, Layout, Operand, Slot, Target};
use crate::{DType, Error, Result, Shortage};

/// How many names of traced parameters are kept for the next traced task, which may never come.
const MAX_TRACED_NAMES: usize = 1 << 16;

pub(super) enum Value<B> {
    /// Not made yet, or given up to an output.
    Absent,
    Ready(B),
    Failed(Error),
}

/// The slot that has a cache as it was before an append failed, and how many of its tokens are good; see `append.rs`.
#[derive(Clone, Copy)]
pub(super) struct Backup {
    pub slot: Slot,
    pub tokens: usize,
}

/// What a failure has left in a slot.
enum Remnant {
    /// The slot has a reference to another.
    Backup(Backup),
    /// Its buffer is also in the other slots that hold this, and counts once.
    Shared(Rc<()>),
}

struct Entry<B> {
    value: Value<B>,
    meta: BufferMeta,
    refs: usize,
    producer: TaskId,
    /// The call that fills it, and the job whose memory its buffer counts as.
    site: Option<Site>,
    job: Option<Arc<JobMemory>>,
    parameter: ModulePath,
    /// The task under which a trace recorded this allocation, and so must record the free.
    traced: Option<SeqNo>,
    remnant: Option<Box<Remnant>>,
}

pub(super) struct Slots<B> {
    entries: Vec<Entry<B>>,
    /// Slots that nothing refers to any more.
    pub released: Vec<Slot>,
    pub live_bytes: usize,
    /// In the outputs of operations that are under way.
    pub pending_bytes: usize,
    pub peak_bytes: usize,
    /// The limit on the live and the pending bytes.
    pub budget: usize,
    /// The part of the budget that only `High` work may use, and whether the task in hand is such work.
    pub reserve: usize,
    pub may_use_reserve: bool,
    /// The job of the task in hand.
    pub job: Option<Arc<JobMemory>>,
    /// The task and the size of each traced allocation that has been freed.
    pub traced_frees: Vec<(SeqNo, usize)>,
    /// The same for those that have turned out to be parameters, with their names.
    pub traced_names: Vec<(SeqNo, usize, ModulePath)>,
}

impl<B: Clone> Slots<B> {
    pub(super) fn new() -> Self {
        Self {
            entries: Vec::new(),
            released: Vec::new(),
            live_bytes: 0,
            pending_bytes: 0,
            peak_bytes: 0,
            budget: usize::MAX,
            reserve: 0,
            may_use_reserve: false,
            job: None,
            traced_frees: Vec::new(),
            traced_names: Vec::new(),
        }
    }

    /// Notes that a task will read `inputs` and make `outputs`, each of which has a handle.
    #[inline(always)]
    pub(super) fn admit(&mut self, producer: TaskId, site: Option<Site>, inputs: &[Operand], outputs: &[Target]) {
        inputs.iter().filter(|input| !input.is_donated).for_each(|input| self.retain(input.slot));
        for output in outputs {
            let entry = self.open(output.slot, &output.meta, 2);
            entry.producer = producer;
            entry.site = site;
            entry.parameter = ModulePath::default();
        }
    }

    /// Puts a buffer that belongs to another table in a slot. It is never released, and adds nothing to the live bytes.
    pub(super) fn lend(&mut self, slot: Slot, input: &Input<B>) {
        self.open(slot, &input.meta, 1).value = input.buffer.clone().map_or(Value::Absent, Value::Ready);
    }

    /// Starts to use a slot that is empty.
    #[inline(always)]
    fn open(&mut self, slot: Slot, meta: &BufferMeta, refs: usize) -> &mut Entry<B> {
        if slot as usize >= self.entries.len() {
            let vacant = || Entry {
                value: Value::Absent,
                meta: meta.clone(),
                refs: 0,
                producer: TaskId::default(),
                site: None,
                job: None,
                parameter: ModulePath::default(),
                traced: None,
                remnant: None,
            };
            self.entries.resize_with(slot as usize + 1, vacant);
        }
        let entry = &mut self.entries[slot as usize];
        entry.meta.clone_from(meta);
        entry.refs = refs;
        entry
    }

    #[inline(always)]
    pub(super) fn retain(&mut self, slot: Slot) {
        self.entries[slot as usize].refs += 1;
    }

    #[inline(always)]
    pub(super) fn release(&mut self, slot: Slot) {
        let refs = &mut self.entries[slot as usize].refs;
        *refs -= 1;
        if *refs == 0 {
            // A buffer that was reused has left its slot empty.
            if !matches!(self.value(slot), Value::Absent) {
                self.replace(slot, Value::Absent);
            }
            self.released.push(slot);
        }
    }

    /// Notes that an admitted task has run, or never will.
    #[inline(always)]
    pub(super) fn retire(&mut self, inputs: &[Operand], outputs: &[Target]) {
        for input in inputs {
            self.release(input.slot);
        }
        for output in outputs {
            self.release(output.slot);
        }
    }

    #[inline(always)]
    pub(super) fn refs(&self, slot: Slot) -> usize {
        self.entries[slot as usize].refs
    }

    /// Whether anything refers to one of a task's outputs, apart from the task itself.
    #[inline]
    pub(super) fn is_any_wanted(&self, outputs: &[Target]) -> bool {
        outputs.iter().any(|output| self.refs(output.slot) > 1)
    }

    /// The task that fills, or has filled, the slot.
    pub(super) fn producer(&self, slot: Slot) -> TaskId {
        self.entries[slot as usize].producer
    }

    /// The task that has yet to fill the slot, if it is empty.
    #[inline]
    pub(super) fn pending_producer(&self, slot: Slot) -> Option<TaskId> {
        let entry = &self.entries[slot as usize];
        matches!(entry.value, Value::Absent).then_some(entry.producer)
    }

    #[inline]
    pub(super) fn value(&self, slot: Slot) -> &Value<B> {
        &self.entries[slot as usize].value
    }

    #[inline]
    pub(super) fn buffer(&self, slot: Slot) -> Option<&B> {
        if let Value::Ready(buffer) = self.value(slot) { Some(buffer) } else { None }
    }

    #[inline]
    pub(super) fn dtype(&self, slot: Slot) -> DType {
        self.meta(slot).spec.dtype
    }

    #[inline]
    pub(super) fn meta(&self, slot: Slot) -> &BufferMeta {
        &self.entries[slot as usize].meta
    }

    #[inline]
    pub(super) fn bytes(&self, slot: Slot) -> usize {
        self.meta(slot).bytes
    }

    #[inline]
    pub(super) fn layout<'a>(&'a self, operand: &'a Operand) -> &'a Layout {
        operand.view.as_deref().unwrap_or(&self.meta(operand.slot).layout)
    }

    #[inline(always)]
    pub(super) fn input(&self, operand: &Operand) -> Input<B> {
        Input {
            buffer: self.buffer(operand.slot).cloned(),
            meta: self.meta(operand.slot).clone(),
            view: operand.view.clone(),
        }
    }

    #[inline(always)]
    pub(super) fn operands<'a>(&'a self, Instruction { inputs, outputs, .. }: &'a Instruction) -> Operands<'a> {
        Operands {
            inputs: inputs.iter().map(|input| (self.dtype(input.slot), self.layout(input))).collect(),
            outputs: outputs.iter().map(|output| &output.meta.spec).collect(),
        }
    }

    #[inline(always)]
    pub(super) fn replace(&mut self, slot: Slot, value: Value<B>) -> Value<B> {
        if let Some(remnant) = self.entries[slot as usize].remnant.take() {
            self.clear_remnant(slot, *remnant);
        }
        let entry = &mut self.entries[slot as usize];
        let bytes = |value: &Value<B>| if matches!(value, Value::Ready(_)) { entry.meta.bytes } else { 0 };
        self.live_bytes = self.live_bytes + bytes(&value) - bytes(&entry.value);
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        if let Some(job) = entry.job.take() {
            job.remove(entry.meta.bytes);
        }
        if let (Some(job), Value::Ready(_)) = (&self.job, &value) {
            job.add(entry.meta.bytes);
            entry.job = Some(job.clone());
        }
        if let Some(seq) = entry.traced.take() {
            self.traced_frees.push((seq, entry.meta.bytes));
        }
        std::mem::replace(&mut entry.value, value)
    }

    /// For a slot whose value is about to go.
    #[cold]
    fn clear_remnant(&mut self, slot: Slot, remnant: Remnant) {
        match remnant {
            Remnant::Backup(backup) => self.release(backup.slot),
            // The bytes stay live in another slot, so this makes up for their being taken off.
            Remnant::Shared(sharers) if Rc::strong_count(&sharers) > 1 => self.live_bytes += self.bytes(slot),
            Remnant::Shared(_) => {}
        }
    }

    /// Puts one slot's buffer in an empty slot too, which takes no more memory.
    #[cold]
    pub(super) fn share(&mut self, from: Slot, to: Slot) {
        let source = &mut self.entries[from as usize];
        let remnant = source.remnant.get_or_insert_with(|| Box::new(Remnant::Shared(Rc::default())));
        let (Value::Ready(buffer), Remnant::Shared(sharers)) = (&source.value, &**remnant) else {
            unreachable!("slot {from} has no buffer")
        };
        let value = Value::Ready(buffer.clone());
        let remnant = Remnant::Shared(sharers.clone());
        self.entries[to as usize].value = value;
        self.entries[to as usize].remnant = Some(Box::new(remnant));
    }

    pub(super) fn backup(&self, slot: Slot) -> Option<Backup> {
        if let Remnant::Backup(backup) = self.entries[slot as usize].remnant.as_deref()? { Some(*backup) } else { None }
    }

    /// The slot has failed.
    pub(super) fn set_backup(&mut self, slot: Slot, backup: Backup) {
        self.retain(backup.slot);
        self.entries[slot as usize].remnant = Some(Box::new(Remnant::Backup(backup)));
    }

    /// Removes a buffer that is known to be there.
    #[inline(always)]
    pub(super) fn take(&mut self, slot: Slot) -> B {
        match self.replace(slot, Value::Absent) {
            Value::Ready(buffer) => buffer,
            _ => unreachable!("slot {slot} has no buffer"),
        }
    }

    /// Notes that a trace records the slot's buffer, if it has one, under this task. Returns its size.
    pub(super) fn trace(&mut self, slot: Slot, seq: SeqNo) -> usize {
        let entry = &mut self.entries[slot as usize];
        entry.traced = matches!(entry.value, Value::Ready(_)).then_some(seq);
        if entry.parameter.is_known() {
            self.traced_names.push((seq, entry.meta.bytes, entry.parameter));
        }
        entry.traced.map_or(0, |_| entry.meta.bytes)
    }

    /// Notes which parameter a slot holds, or is to hold.
    pub(super) fn name(&mut self, slot: Slot, parameter: ModulePath) {
        let Some(entry) = self.entries.get_mut(slot as usize) else { return };
        entry.parameter = parameter;
        if let Some(seq) = entry.traced.filter(|_| is_recording() && self.traced_names.len() < MAX_TRACED_NAMES) {
            self.traced_names.push((seq, entry.meta.bytes, parameter));
        }
    }

    /// Notes that a trace records every live buffer.
    pub(super) fn trace_all(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| matches!(entry.value, Value::Ready(_))) {
            entry.traced.get_or_insert(entry.producer.seq);
        }
    }

    /// Each live buffer, with the task that a trace knows it by.
    pub(super) fn holders(&self) -> impl Iterator<Item = (SeqNo, Holder)> {
        let live = self.entries.iter().filter(|entry| matches!(entry.value, Value::Ready(_)));
        live.map(|entry| {
            let holder = Holder {
                bytes: entry.meta.bytes,
                made: entry.site.map(|site| (site, entry.meta.clone())),
                job: entry.job.as_ref().and_then(|job| job.name.clone()),
                parameter: entry.parameter,
            };
            (entry.traced.unwrap_or(entry.producer.seq), holder)
        })
    }

    /// The input's buffer, if this is the last use of it and its elements lie exactly where the output's will.
    #[inline(always)]
    pub(super) fn reusable(&self, input: &Operand, output: &Target) -> Option<&B> {
        let entry = &self.entries[input.slot as usize];
        let fits = entry.refs == 1
            && entry.meta.spec.dtype == output.meta.spec.dtype
            && entry.meta.bytes == output.meta.bytes
            && input.view.as_ref().is_none_or(|view| view.covers(entry.meta.elements));
        self.buffer(input.slot).filter(|_| fits)
    }

    pub(super) fn buffers(&self) -> Vec<&B> {
        (0..self.entries.len() as Slot).filter_map(|slot| self.buffer(slot)).collect()
    }

    /// The budget of the task in hand.
    pub(super) fn limit(&self) -> usize {
        if self.may_use_reserve || self.budget == usize::MAX {
            self.budget
        } else {
            self.budget.saturating_sub(self.reserve)
        }
    }

    #[inline]
    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.budget == usize::MAX || bytes <= self.limit().saturating_sub(self.live_bytes + self.pending_bytes)
    }

    /// Refuses more bytes than the budget has left.
    #[inline]
    pub(super) fn afford(&self, bytes: usize) -> Result<()> {
        if self.has_room(bytes) {
            return Ok(());
        }
        let live_bytes = self.live_bytes + self.pending_bytes;
        Err(Error::short_of_memory(Shortage { asked_bytes: bytes, live_bytes, budget_bytes: self.limit() }))
    }
}
