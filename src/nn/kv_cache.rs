//! The cache of keys and values that makes generation linear.

use crate::error::ensure;
use crate::tensor::operation;
use crate::{Result, Tensor};

const LEAST_CAPACITY: usize = 64;

/// The keys and values of the tokens so far, as `[batch, heads, length, width]`.
///
/// Appending writes the new tokens in place, so long as the tensors from the last append have been dropped. Only when
/// its room runs out does the cache move, to twice the size; one made [`with_capacity`](Self::with_capacity) never
/// moves below that. A clone is a snapshot.
///
/// An append that fails on the device, as after a bad id or for want of memory, fails every later one too, until its
/// tokens are [truncated](Self::truncate) away. The earlier tokens are then intact.
///
/// ```
/// use consort::{AttentionOptions, Device, Tensor, nn::KvCache};
///
/// let mut cache = KvCache::new();
/// for tokens in [5, 1] {
///     let [query, key, value] = [(); 3].map(|()| Tensor::randn([1, 4, tokens, 8], Device::default()));
///     let (keys, values) = cache.append(&key, &value);
///     query.attention(&keys, &values, AttentionOptions::default().causal(true)).wait()?;
/// }
/// assert_eq!(cache.len(), 6);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// The keys' and the values'.
    rooms: Option<[Room; 2]>,
    len: usize,
    /// What the first tokens make room for.
    capacity: usize,
}

impl KvCache {
    /// An empty cache, which takes its shape, dtype and device from the first tokens.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty cache that will make room for this many tokens at once.
    pub fn with_capacity(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.rooms.iter_mut().flatten().for_each(|room| room.forget_failed_growth(self.len));
        if self.len == 0 {
            self.rooms = None;
        }
    }

    /// Adds tokens, and returns views of all the keys and all the values. Tokens that do not fit the cache's shape,
    /// dtype or device, or that an overloaded device refuses, give failed tensors and leave it as it was.
    #[track_caller]
    pub fn append(&mut self, key: &Tensor, value: &Tensor) -> (Tensor, Tensor) {
        operation("append", &[key, value], || {
            let (new, [batch, heads, added, _]) = ([key, value], key.sizes()?);
            ensure!(value.sizes::<4>()?[..3] == [batch, heads, added], Shape, "value and key may differ only in width");
            let device = self.rooms.as_ref().map_or(key, |[keys, _]| &keys.tokens).device();
            ensure!(new.iter().all(|new| new.device() == device), Device, "keys and values must all be on {device}");
            for (Room { tokens: old, .. }, new) in self.rooms.iter().flatten().zip(new) {
                let form = |x: &Tensor| x.sizes().map(|[batch, heads, _, width]| [batch, heads, width]);
                let (held, given) = (form(old)?, form(new)?);
                ensure!(held == given, Shape, "the cache holds [batch, heads, width] of {held:?}, not {given:?}");
                ensure!(old.dtype() == new.dtype(), DType, "the cache holds {}, not {}", old.dtype(), new.dtype());
            }
            new.iter().try_for_each(|new| new.queued())?;
            let end = self.len + added;
            let rooms = match &mut self.rooms {
                Some(rooms) if self.len > 0 => rooms,
                rooms => {
                    let capacity = capacity_for(end, self.capacity);
                    rooms.insert([Room::new(key, capacity)?, Room::new(value, capacity)?])
                }
            };
            rooms.iter_mut().zip(new).try_for_each(|(room, new)| room.append(self.len, new))?;
            self.len = end;
            Ok(rooms.each_ref().map(|room| room.tokens.narrow(2, 0, end)).into())
        })
    }
}

/// The buffer of the keys, or of the values.
#[derive(Clone, Debug)]
struct Room {
    tokens: Tensor,
    /// How many tokens the next append leaves room for, unless it needs more.
    capacity: usize,
    /// Its earlier capacities, in order.
    outgrown: Vec<usize>,
}

impl Room {
    fn new(like: &Tensor, capacity: usize) -> Result<Self> {
        let [batch, heads, _, width] = like.sizes()?;
        let tokens = Tensor::zeros([batch, heads, capacity, width], like.dtype(), like.device());
        tokens.queued().map(|()| Self { tokens, capacity, outgrown: Vec::new() })
    }

    /// If the append cannot be queued, nothing changes.
    fn append(&mut self, start: usize, new: &Tensor) -> Result<()> {
        let capacity = capacity_for(start + new.shape()[2], self.capacity);
        self.tokens.append(start, new, capacity)?;
        if capacity > self.capacity {
            self.outgrown.push(std::mem::replace(&mut self.capacity, capacity));
        }
        Ok(())
    }

    /// The device still has the buffer from before a growth that failed. While that will do, no larger one is asked
    /// for.
    fn forget_failed_growth(&mut self, len: usize) {
        while let Some(capacity) = self.outgrown.pop_if(|old| len <= *old && self.tokens.known_failure().is_some()) {
            self.capacity = capacity;
        }
    }
}

fn capacity_for(tokens: usize, capacity: usize) -> usize {
    if tokens <= capacity { capacity } else { tokens.max(capacity.saturating_mul(2)).max(LEAST_CAPACITY) }
}
