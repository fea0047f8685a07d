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

/// A communicator that has every collective of partitioned training, and may span processes. Its *places* are the devices of
/// all of them; the lists of parts and results have only this process's.
pub(crate) trait Collectives: Send {
    /// Every device gets the sum of the parts.
    fn sum(&mut self, parts: Vec<OnDevice>);

    /// Each place gets the next `lengths[place]` elements of the sum.
    fn scatter(&mut self, parts: Vec<OnDevice>, lengths: &[usize]);

    /// The devices that are `wanted` get every place's piece, joined. The pieces have been computed, and `bytes` has their
    /// sizes.
    fn gather(&mut self, pieces: &[Option<OnDevice>], bytes: &[usize], wanted: &[bool]);

    /// As [`Communicator::poll`]. A device that gets no elements has no result.
    fn poll(&mut self, waker: &Waker) -> Result<Option<Vec<Option<OnDevice>>>, Breakdown>;
}

/// Where a process's devices stand in a communicator that spans several.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "cuda", feature = "tch")), expect(dead_code, reason = "only NCCL reads it"))]
pub(crate) struct Membership {
    /// What [`communicator_id`](super::communicator_id) gave in one of the processes.
    pub id: Vec<u8>,
    /// The place of this process's first device.
    pub first: usize,
    pub places: usize,
}

/// A failure after which a communicator is of no more use.
pub(crate) struct Breakdown {
    /// The device that has failed or, if none has, any of them.
    pub device: Device,
    pub error: Error,
}
