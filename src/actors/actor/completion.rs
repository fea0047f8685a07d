//! Waits for the hardware in an actor's stead, so that a read or a barrier does not stall the work behind it.

use std::sync::mpsc::{self, Sender};

use crate::actors::primitives::{IS_ACTOR, catch_engine_panic, ignore_panic};
use crate::devices::Deferred;
use crate::error::error;
use crate::{Device, Result};

type Wait = Box<dyn FnOnce() + Send>;

pub(super) struct CompletionThread {
    device: Device,
    /// The thread starts with the first answer that has to be waited for.
    waits: Option<Sender<Wait>>,
}

impl CompletionThread {
    pub(super) fn new(device: Device) -> Self {
        Self { device, waits: None }
    }

    /// Gives an engine's answer to `then` once it is there. Those that are waited for come in the order of the calls.
    pub(super) fn deliver<T: 'static>(
        &mut self,
        answer: Result<Deferred<T>>,
        then: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        match answer {
            Ok(Deferred::Now(value)) => ignore_panic(|| then(Ok(value))),
            Ok(Deferred::Later(wait)) => match self.waits() {
                Ok(waits) => drop(waits.send(Box::new(|| then(catch_engine_panic(wait))))),
                Err(error) => ignore_panic(|| then(Err(error))),
            },
            Err(error) => ignore_panic(|| then(Err(error))),
        }
    }

    fn waits(&mut self) -> Result<&Sender<Wait>> {
        let waits = self.waits.take().map_or_else(|| start(self.device), Ok)?;
        Ok(self.waits.insert(waits))
    }
}

fn start(device: Device) -> Result<Sender<Wait>> {
    let (waits, queue) = mpsc::channel();
    let thread = std::thread::Builder::new().name(format!("watcher<{device}>")).spawn(|| {
        IS_ACTOR.set(true);
        queue.into_iter().for_each(ignore_panic);
    });
    thread.map(|_| waits).map_err(|cause| error!(Engine, "cannot start a thread to wait for the device: {cause}"))
}
