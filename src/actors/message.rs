//! What can be sent to an actor. Messages are data, so that it can inspect, reorder, drop and trace them.

use std::backtrace::Backtrace;

use smallvec::{SmallVec, smallvec};

use super::ledger::{Account, Caller};
use super::mailbox::Ticket;
use super::reply::{Receiver, Sender};
use super::report::Sent;
use super::{Memory, Pending, Priority};
use crate::devices::{HostBuffer, Parcel};
use crate::error::Site;
use crate::ops::{MapOp, Op, Operand, Slot, Spec, Target};
use crate::{Device, Result};

/// A message, with who sent it and where it stands.
pub(super) struct Task {
    pub message: Message,
    pub origin: Origin,
    pub ticket: Ticket,
    /// The sender's priority, against whose limits it counts.
    pub lane: Priority,
    /// The highest priority of anything that is known to wait for it.
    pub urgency: Priority,
    /// Its job no longer wants it, so it runs only if something else does.
    pub withdrawn: bool,
}

/// Who asked for something, and where.
pub(super) struct Origin {
    pub site: Site,
    pub caller: Caller,
    pub sent: Option<Box<Sent>>,
}

impl Origin {
    /// Whether a failure, and a trace, would put the two down to the same caller.
    pub(super) fn is_with(&self, other: &Self) -> bool {
        let span = |origin: &Self| origin.sent.as_ref().map(|sent| sent.parent.clone());
        self.caller.account == other.caller.account && span(self) == span(other)
    }
}

/// The commonest instruction, in a form that is quick to write and to run: an elementwise operation on whole buffers
/// of one dtype and shape, which its output shares. With one input, both slots are the same.
pub(super) struct Map {
    pub op: MapOp,
    pub inputs: [Slot; 2],
    pub output: Slot,
}

impl Map {
    #[inline(always)]
    pub(super) fn inputs(&self) -> &[Slot] {
        &self.inputs[..self.op.inputs()]
    }

    /// The same instruction in the general form, for when it must wait, fail or be traced.
    #[cold]
    pub(super) fn generalize(&self, spec: Spec) -> Box<Run> {
        let inputs = self.inputs().iter().map(|&slot| Operand { slot, view: None }).collect();
        let outputs = smallvec![Target { slot: self.output, spec }];
        Box::new(Run { op: self.op.into(), inputs, outputs, backtrace: None, verdict: None })
    }
}

/// Any instruction.
pub(super) struct Run {
    pub op: Op,
    pub inputs: SmallVec<[Operand; 3]>,
    pub outputs: SmallVec<[Target; 1]>,
    /// Too slow to capture for every operation, so only for those that can fail on their values.
    pub backtrace: Option<Box<Backtrace>>,
    /// Whether the inputs' values meet the operation's demand, once the actor has asked the engine.
    pub verdict: Option<Receiver<Result<()>>>,
}

/// Where values are sent.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Device(Device),
    /// They are this device's part of a sum.
    AllReduce,
}

/// The first half of a transfer.
pub(super) struct Export {
    pub input: Operand,
    pub to: Destination,
    pub reply: Sender<Result<Parcel>>,
}

/// An upload, or the second half of a transfer.
pub(super) struct Import {
    pub data: Pending<Parcel>,
    pub output: Target,
    /// What it counts for against the mailbox's limit on bytes.
    pub queued_bytes: usize,
}

/// Which earlier messages a barrier waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    All,
    /// Those of the job that sent it.
    Own,
    /// Those ahead of it in its lane that wait for nothing, and so for no other device.
    Queued,
}

pub(super) enum Message {
    Map(Map),
    Run(Box<Run>),
    Read(Operand, Sender<Result<HostBuffer>>),
    Send(Box<Export>),
    Receive(Box<Import>),
    Barrier(Reach, Sender<Result<Memory>>),
}

impl Message {
    /// Those of a [`Map`] are left out.
    pub(super) fn inputs(&self) -> &[Operand] {
        match self {
            Self::Run(run) => &run.inputs,
            Self::Read(input, _) => std::slice::from_ref(input),
            Self::Send(export) => std::slice::from_ref(&export.input),
            _ => &[],
        }
    }

    /// That of a [`Map`] is left out.
    pub(super) fn outputs(&self) -> &[Target] {
        match self {
            Self::Run(run) => &run.outputs,
            Self::Receive(import) => std::slice::from_ref(&import.output),
            _ => &[],
        }
    }

    /// The slots that it reads, and those that it fills.
    pub(super) fn slots(&self) -> [SmallVec<[Slot; 4]>; 2] {
        match self {
            Self::Map(map) => [map.inputs().into(), smallvec![map.output]],
            _ => [self.inputs().iter().map(|x| x.slot).collect(), self.outputs().iter().map(|x| x.slot).collect()],
        }
    }

    /// What it counts for against the mailbox's limit on bytes.
    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        if let Self::Receive(import) = self { import.queued_bytes } else { 0 }
    }

    pub(super) fn checks_values(&self) -> bool {
        matches!(self, Self::Run(run) if run.op.checks_values())
    }
}

/// What an actor acts on between any two operations, whatever is queued.
pub(super) enum Notice {
    /// What a message was set aside for is there: the data of a `Receive`, or the verdict of a `Run`.
    Arrived(Ticket),
    /// Another device's work of this priority waits for a `Send`.
    Hurry(Ticket, Priority),
    /// Nobody waits for a message's answer any more.
    Unwanted(Ticket),
    /// A job no longer wants the work that it has queued so far. Unless it has ended, it still wants its errors.
    Withdraw { account: Account, ended: bool },
    /// The hardware has finished a stretch of paced work.
    Landed,
    /// Something that the actor may be waiting for has changed: a device has been given up, or the process is exiting.
    Recheck,
    /// Give back the memory that is kept for reuse.
    Trim,
}
