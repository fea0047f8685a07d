//! What can be sent to an actor. Messages are data, so that it can inspect, set aside and trace them.

use std::backtrace::Backtrace;

use smallvec::SmallVec;

use super::Memory;
use super::backlog::Ticket;
use super::ledger::Caller;
use super::reply::{Receiver, Sender};
use crate::Result;
use crate::devices::HostBuffer;
use crate::error::Site;
use crate::ops::{Op, Operand, Target};

/// Who asked for something, and where.
pub(super) struct Origin {
    pub site: Site,
    pub caller: Caller,
    /// Too slow to capture for every operation, so only for those that can fail on their values.
    pub backtrace: Option<Box<Backtrace>>,
}

impl Origin {
    pub(super) fn new(site: Site) -> Self {
        Self { site, caller: Caller::current(), backtrace: None }
    }
}

pub(super) enum Message {
    Run {
        op: Op,
        inputs: SmallVec<[Operand; 3]>,
        outputs: SmallVec<[Target; 1]>,
        origin: Origin,
    },
    /// A read, or the first half of a transfer.
    Send {
        input: Operand,
        reply: Sender<Result<HostBuffer>>,
        origin: Origin,
    },
    /// An upload, or the second half of a transfer.
    Receive {
        data: Receiver<Result<HostBuffer>>,
        output: Target,
        origin: Origin,
    },
    /// Answered when all earlier messages have finished.
    Barrier(Sender<Result<Memory>>),
    /// The data for a `Receive` that was set aside is there.
    Arrived(Ticket),
}

impl Message {
    pub(super) fn inputs(&self) -> &[Operand] {
        match self {
            Self::Run { inputs, .. } => inputs,
            Self::Send { input, .. } => std::slice::from_ref(input),
            _ => &[],
        }
    }

    pub(super) fn outputs(&self) -> &[Target] {
        match self {
            Self::Run { outputs, .. } => outputs,
            Self::Receive { output, .. } => std::slice::from_ref(output),
            _ => &[],
        }
    }

    /// What it counts for against the mailbox's limit on bytes.
    pub(super) fn bytes(&self) -> usize {
        if let Self::Receive { output, .. } = self { output.spec.bytes() } else { 0 }
    }
}
