//! Streams of random numbers.

use parking_lot::Mutex;

use crate::ops::{Distribution, Draw, philox};

/// A reproducible source of random tensors.
///
/// Each device has a default generator, which [`seed`](crate::seed) resets. Threads that share one get different
/// numbers in no fixed order; a generator of your own gives the same numbers on any device, whatever else runs.
/// A clone continues from the same point, independently.
///
/// ```
/// use consort::{Device, Generator};
///
/// let here = Generator::new(7).rand([3], Device::Cpu(0));
/// let there = Generator::new(7).rand([3], Device::Cpu(1));
/// assert_eq!(here.to_vec::<f32>()?, there.to_vec::<f32>()?);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Debug)]
pub struct Generator(Mutex<State>);

#[derive(Clone, Copy, Debug)]
struct State {
    seed: u64,
    draws: u64,
}

impl Generator {
    /// A generator at the start of a seed's stream.
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(State { seed, draws: 0 }))
    }

    /// Goes to the start of a seed's stream.
    pub fn seed(&self, seed: u64) {
        *self.0.lock() = State { seed, draws: 0 };
    }

    /// Takes the next draw, as the seed of a stream of its own.
    pub(crate) fn fork(&self) -> Self {
        let Draw { key, counter, .. } = self.reserve(Distribution::Uniform);
        let [[low], [high], ..] = philox::blocks(key, counter, 0);
        Self::new(u64::from(high) << 32 | u64::from(low))
    }

    /// Takes the next draw. Every draw has counters of its own, whatever its size.
    pub(crate) fn reserve(&self, distribution: Distribution) -> Draw {
        let mut state = self.0.lock();
        state.draws += 1;
        Draw { distribution, key: state.seed, counter: state.draws - 1, offset: 0 }
    }
}

impl Clone for Generator {
    fn clone(&self) -> Self {
        Self(Mutex::new(*self.0.lock()))
    }
}
