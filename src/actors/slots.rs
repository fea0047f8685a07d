//! An actor's table of buffers, and when each may be overwritten or released.
//!
//! A whole batch is admitted before any of it runs. So when an instruction runs, the table knows whether it is the
//! last that will ever read an input.

use crate::Error;
use crate::devices::Input;
use crate::ops::{DType, Layout, Operand, Slot, Target};

pub(super) enum Value<B> {
    /// Not made yet, or given up to an output.
    Absent,
    Ready(B),
    Failed(Error),
}

struct Entry<B> {
    value: Value<B>,
    dtype: DType,
    layout: Layout,
    bytes: usize,
    /// One for the handle, and one for each mention in a message that has not run.
    holds: usize,
}

pub(super) struct Slots<B> {
    entries: Vec<Entry<B>>,
    /// Slots that nothing refers to any more.
    pub released: Vec<Slot>,
    pub live_bytes: usize,
    pub peak_bytes: usize,
}

impl<B> Slots<B> {
    pub(super) fn new() -> Self {
        Self { entries: Vec::new(), released: Vec::new(), live_bytes: 0, peak_bytes: 0 }
    }

    /// Notes that an instruction will read `inputs` and make `outputs`, each of which has a handle.
    pub(super) fn admit(&mut self, inputs: &[Operand], outputs: &[Target]) {
        for input in inputs {
            self.entries[input.slot as usize].holds += 1;
        }
        for Target { slot, spec } in outputs {
            let entry = || Entry {
                value: Value::Absent,
                dtype: spec.dtype,
                layout: Layout::dense(spec.shape),
                bytes: spec.bytes(),
                holds: 2,
            };
            match self.entries.get_mut(*slot as usize) {
                Some(old) => *old = entry(),
                None => self.entries.resize_with(*slot as usize + 1, entry),
            }
        }
    }

    /// Notes that an admitted instruction has run.
    pub(super) fn retire(&mut self, inputs: &[Operand], outputs: &[Target]) {
        inputs.iter().for_each(|input| self.let_go(input.slot));
        outputs.iter().for_each(|output| self.let_go(output.slot));
    }

    pub(super) fn let_go(&mut self, slot: Slot) {
        let holds = &mut self.entries[slot as usize].holds;
        *holds -= 1;
        if *holds == 0 {
            self.replace(slot, Value::Absent);
            self.released.push(slot);
        }
    }

    pub(super) fn value(&self, slot: Slot) -> &Value<B> {
        &self.entries[slot as usize].value
    }

    pub(super) fn replace(&mut self, slot: Slot, value: Value<B>) -> Value<B> {
        let entry = &mut self.entries[slot as usize];
        let bytes = |value: &Value<B>| if matches!(value, Value::Ready(_)) { entry.bytes } else { 0 };
        self.live_bytes = self.live_bytes + bytes(&value) - bytes(&entry.value);
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        std::mem::replace(&mut entry.value, value)
    }

    /// Removes a buffer that is known to be there.
    pub(super) fn take(&mut self, slot: Slot) -> B {
        match self.replace(slot, Value::Absent) {
            Value::Ready(buffer) => buffer,
            _ => unreachable!("slot {slot} has no buffer"),
        }
    }

    pub(super) fn input<'a>(&'a self, operand: &'a Operand) -> Input<'a, B> {
        let entry = &self.entries[operand.slot as usize];
        let buffer = if let Value::Ready(buffer) = &entry.value { Some(buffer) } else { None };
        Input { buffer, dtype: entry.dtype, layout: operand.view.as_deref().unwrap_or(&entry.layout) }
    }

    /// The input's buffer, if this is the last use of it and its elements lie exactly where the output's will.
    pub(super) fn reusable(&self, input: &Operand, output: &Target) -> Option<&B> {
        let entry = &self.entries[input.slot as usize];
        let fits = entry.holds == 1
            && entry.dtype == output.spec.dtype
            && entry.bytes == output.spec.bytes()
            && input.view.as_ref().is_none_or(|view| view.covers(entry.layout.elements()));
        if let (true, Value::Ready(buffer)) = (fits, &entry.value) { Some(buffer) } else { None }
    }

    /// The slots that hold a buffer.
    pub(super) fn filled(&self) -> Vec<Slot> {
        (0..self.entries.len() as Slot).filter(|&slot| matches!(self.value(slot), Value::Ready(_))).collect()
    }
}
