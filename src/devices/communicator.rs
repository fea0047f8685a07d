//! What a library that sums over several devices must offer.

use std::task::Waker;

use super::{Device, OnDevice};
use crate::Error;

/// Runs all-reduces over a fixed list of devices, in the order in which they are started, beside the devices' other
/// work. Dropping it aborts those that have not finished.
pub(crate) trait Communicator: Send {
    /// Takes what each device's engine has [contributed](super::Engine::contribute), in the order of the devices.
    fn start(&mut self, parts: Vec<OnDevice>);

    /// The copies of the oldest sum, for the engines to import, once it has finished on all devices. Otherwise `waker`
    /// is woken when that may have changed. Some failures are found only by asking, so ask now and then regardless.
    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<OnDevice>>, Breakdown>;
}

/// A failure after which a communicator is of no more use.
pub(crate) struct Breakdown {
    /// The device that has failed or, if none has, any of them.
    pub device: Device,
    pub error: Error,
}
