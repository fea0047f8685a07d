//! Streams of random numbers.

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ops::{Distribution, Draw, philox};

/// A reproducible source of random tensors.
///
/// Each device has a default generator, which [`seed`](crate::seed) resets. Threads that share one get different
/// numbers in no fixed order; a generator of your own gives the same numbers on any device, whatever else runs.
/// A clone continues from the same point, independently, and so does one that has been serialized.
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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

    /// One of many unrelated streams that a seed has.
    pub(crate) fn stream(seed: u64, number: u64) -> Self {
        Self::new(Self::mix(seed, number))
    }

    /// Takes the next draw, as a seed.
    pub(crate) fn next_seed(&self) -> u64 {
        let Draw { key, counter, .. } = self.reserve(Distribution::Uniform);
        Self::mix(key, counter)
    }

    /// A key that is unrelated to `key`, and to those for other counters.
    pub(crate) fn mix(key: u64, counter: u64) -> u64 {
        let [[low], [high], ..] = philox::blocks(key, counter, 0);
        u64::from(high) << 32 | u64::from(low)
    }

    /// Goes to where another generator is.
    pub(crate) fn follow(&self, other: Self) {
        *self.0.lock() = other.0.into_inner();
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

impl Serialize for Generator {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.clone().0.into_inner().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Generator {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        State::deserialize(deserializer).map(|state| Self(Mutex::new(state)))
    }
}
