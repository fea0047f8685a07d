//! How one actor's life stands.
//!
//! An actor starts, works, and may be *lost*. It is *gone* once it will answer nothing more, which a watchdog may
//! declare while its thread is still stuck in the engine. It has *stopped* once that thread has left the engine.
//! Reopening the device makes a new actor, so an old tensor can never name a new buffer.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use async_lock::OnceCell;

use super::mailbox::SeqNo;
use super::primitives::ignore_panic;
use crate::devices::Capabilities;
use crate::error::error;
use crate::{DType, Device, Error};

/// What is known of an engine once it has opened.
pub(super) struct Opened {
    pub dtypes: Vec<DType>,
    pub capabilities: Capabilities,
}

pub(super) struct Life {
    pub device: Device,
    /// How many actors the device has had before.
    pub generation: u64,
    /// `None` if the engine did not open.
    started: OnceCell<Option<Opened>>,
    lost: OnceLock<Error>,
    gone: OnceCell<()>,
    stopped: AtomicBool,
    /// Another actor has taken its place.
    reopened: AtomicBool,
}

impl Life {
    pub(super) fn new(device: Device, generation: u64) -> Self {
        Self {
            device,
            generation,
            started: OnceCell::new(),
            lost: OnceLock::new(),
            gone: OnceCell::new(),
            stopped: AtomicBool::new(false),
            reopened: AtomicBool::new(false),
        }
    }

    /// A number for a message that no other of the device's has.
    pub(super) fn id_of(&self, seq: SeqNo) -> u64 {
        self.generation << 40 ^ seq
    }

    pub(super) fn note_started(&self, opened: Option<Opened>) {
        ignore_panic(|| _ = self.started.set_blocking(opened));
    }

    pub(super) fn is_starting(&self) -> bool {
        !self.started.is_initialized()
    }

    #[inline]
    pub(super) fn opened(&self) -> Option<&Opened> {
        self.started.get()?.as_ref()
    }

    pub(super) fn failed_to_start(&self) -> bool {
        matches!(self.started.get(), Some(None))
    }

    /// Comes when the start is over, and tells whether the engine has opened.
    pub(super) async fn until_started(&self) -> bool {
        self.started.wait().await.is_some()
    }

    /// Only the first cause counts.
    pub(super) fn note_lost(&self, cause: Error) {
        self.lost.get_or_init(|| cause);
    }

    #[inline(always)]
    pub(super) fn loss(&self) -> Option<&Error> {
        self.lost.get()
    }

    /// A new error that tells of the loss.
    pub(super) fn loss_error(&self) -> Error {
        let device = self.device;
        match self.loss() {
            None => error!(DeviceLost, "{device} was lost before it answered"),
            Some(cause) if self.reopened.load(Ordering::Relaxed) => {
                error!(DeviceLost, "{device} has been reopened, and what it held before is gone: {}", cause.message())
            }
            Some(cause) => Error::new(cause.kind(), cause.message()),
        }
    }

    /// Ends every wait for the device, whether or not its actor will ever run again.
    pub(super) fn note_gone(&self) {
        ignore_panic(|| _ = self.gone.set_blocking(()));
    }

    pub(super) fn is_gone(&self) -> bool {
        self.gone.is_initialized()
    }

    pub(super) async fn until_gone(&self) -> Error {
        self.gone.wait().await;
        self.loss_error()
    }

    pub(super) fn note_stopped(&self) {
        self.stopped.store(true, Ordering::Release);
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    pub(super) fn note_reopened(&self) {
        self.reopened.store(true, Ordering::Relaxed);
    }
}
