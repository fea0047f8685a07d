//! What can be queued on an actor. Messages are data, so that it can inspect, reorder, drop and trace them.

use std::backtrace::Backtrace;
use std::sync::Arc;
use std::time::Instant;

use super::answer::Answer;
use super::gauges::Memory;
use super::holders::LiveTensors;
use super::mailbox::SeqNo;
use super::priority::Priority;
use super::reply::{Receiver, Sender};
use super::trace::TraceContext;
use super::unreported::Caller;
use crate::devices::{HostBuffer, Payload};
use crate::error::Site;
use crate::ops::{Instruction, Operand, Target};
use crate::{Device, Result};

/// A message, with who sent it and when.
/// Each has its own cache lines, which cross from the sender's core to the actor's.
#[repr(align(64))]
pub(super) struct Task {
    pub message: Message,
    pub origin: Origin,
    pub seq: SeqNo,
    /// The sender's priority, against whose bounds it counts.
    pub priority: Priority,
}

/// Who asked for something, and where.
#[derive(Clone)]
pub(super) struct Origin {
    pub site: Site,
    pub caller: Caller,
    /// It is known for a job's messages, and for those that are traced.
    pub queued_at: u64,
    pub trace: Option<Arc<TraceContext>>,
}

pub(super) enum Message {
    /// The validation is there if the operation can fail on its values.
    Run(Instruction, Option<Box<Validation>>),
    Read(Operand, Sender<Result<HostBuffer>>),
    /// A read of one element. Its bytes come back in the reply itself, so its buffer stays in the actor's cache.
    ReadItem(Operand, Sender<Result<Item>>),
    /// Asks when the hardware has computed the operand and all before it. Where it can, no thread waits for that.
    Timestamp(Operand, Sender<Result<Instant>>),
    Send(Box<Export>),
    Receive(Box<Import>),
    Barrier(BarrierScope, Sender<Result<Memory>>),
    /// Asks what is live now.
    Census(Sender<Result<Vec<LiveTensors>>>),
}

/// An element's bytes, and zeros after them.
pub(crate) type Item = [u8; 8];

pub(super) struct Validation {
    /// The caller's. It is too slow to capture for every operation.
    pub backtrace: Backtrace,
    /// Whether the values pass, once the actor has asked the engine.
    pub outcome: Option<Receiver<Result<()>>>,
}

/// Where values are sent.
#[derive(Clone, Copy)]
pub(super) enum Destination {
    Device(Device),
    /// They are this device's part of a collective that a library runs. For a sum, the engine also finds the result's memory.
    Library {
        is_sum: bool,
    },
}

/// The first half of a transfer.
pub(super) struct Export {
    pub input: Operand,
    pub to: Destination,
    pub reply: Sender<Result<Payload>>,
}

/// An upload, or the second half of a transfer.
pub(super) struct Import {
    pub data: Answer<Payload>,
    pub output: Target,
    /// What it counts for against the mailbox's bound on bytes.
    pub queued_bytes: usize,
}

/// Which earlier messages a barrier waits for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BarrierScope {
    All,
    /// Those of the job that sent it.
    Own,
    /// Those of its priority that are ready to run, and so wait for no other device.
    Ready,
}

impl Message {
    #[inline]
    pub(super) fn instruction(&self) -> Option<&Instruction> {
        if let Self::Run(instruction, _) = self { Some(instruction) } else { None }
    }

    #[inline]
    pub(super) fn inputs(&self) -> &[Operand] {
        match self {
            Self::Run(instruction, _) => &instruction.inputs,
            Self::Read(input, _) | Self::ReadItem(input, _) | Self::Timestamp(input, _) => std::slice::from_ref(input),
            Self::Send(export) => std::slice::from_ref(&export.input),
            Self::Receive(_) | Self::Barrier(..) | Self::Census(_) => &[],
        }
    }

    #[inline]
    pub(super) fn outputs(&self) -> &[Target] {
        match self {
            Self::Run(instruction, _) => &instruction.outputs,
            Self::Receive(import) => std::slice::from_ref(&import.output),
            Self::Read(..) | Self::ReadItem(..) | Self::Timestamp(..) | Self::Send(_) => &[],
            Self::Barrier(..) | Self::Census(_) => &[],
        }
    }

    /// What it counts for against the mailbox's bound on bytes.
    #[inline(always)]
    pub(super) fn bytes(&self) -> usize {
        if let Self::Receive(import) = self { import.queued_bytes } else { 0 }
    }

    /// Whether its sender holds an [`Answer`] to it.
    #[inline]
    pub(super) fn is_question(&self) -> bool {
        !matches!(self, Self::Run(..) | Self::Receive(_))
    }
}
