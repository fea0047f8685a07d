//! How the ranks reach each other.

use crate::devices::{Block, HostBuffer};

/// Where a process stands among the ranks.
#[derive(Clone, Copy)]
pub(in crate::train) struct Seat {
    pub rank: usize,
    /// Its rank on its own machine.
    pub local_rank: usize,
    /// How many ranks there are.
    pub size: usize,
}

impl Seat {
    pub(in crate::train) const ALONE: Self = Self { rank: 0, local_rank: 0, size: 1 };
}

/// No call blocks. Dropping it waits for nobody, and leaves what is under way to the end of the process.
pub(in crate::train) trait Link: Send {
    fn seat(&self) -> Seat;

    /// Messages to one rank arrive in order.
    fn send(&mut self, rank: usize, message: Vec<u8>);

    /// A message that has come, and its sender.
    fn receive(&mut self) -> Option<(usize, Vec<u8>)>;

    /// Whether every message has left. Asking helps them along.
    fn is_flushed(&mut self) -> bool;

    /// All ranks start the same transfers, in the same order.
    fn start(&mut self, transfer: Transfer);

    /// The result of the oldest transfer, if it has finished. Asking helps all of them along.
    fn poll(&mut self) -> Result<Option<Block>, String>;

    /// Ends the link, together with the other ranks.
    fn close(self: Box<Self>);
}

#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "MPI is the only link"))]
pub(in crate::train) enum Transfer {
    /// The sum of every rank's `f32` values.
    Sum { own: HostBuffer, result: Block },
    /// Each rank gets the next `lengths[rank]` elements of that sum.
    Scatter { own: HostBuffer, result: Block, lengths: Vec<usize> },
    /// Every rank's `lengths[rank]` bytes, in order.
    Join { own: HostBuffer, result: Block, lengths: Vec<usize> },
}

/// The widest unit, up to four bytes, in which all these lengths can be counted.
pub(super) fn unit(lengths: &[usize]) -> usize {
    1 << lengths.iter().fold(4, |bits, length| bits | length).trailing_zeros()
}

/// MPI counts in 32 bits. A sum is cut to fit, and the other transfers must.
pub(super) const MAX_COUNT: usize = i32::MAX as usize;
