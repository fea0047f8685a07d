//! Freed memory, kept by size for the next block that needs it.
//!
//! The cache may take the process a quarter beyond the most that it ever had in use. A loop whose phases use different
//! sizes can need more, so each request for an evicted size adds to that room, up to twice the peak, until a `clear`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering};

use super::allocation::Allocation;

/// Allowed on top of the share of the peak.
const SLACK: usize = 32 << 20;
const LIMIT: usize = 4 << 30;

/// The thread that took a block. An actor's thread stands for its device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct User(u64);

impl User {
    pub(super) fn current() -> Self {
        static USERS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static CURRENT: User = User(USERS.fetch_add(1, Ordering::Relaxed)));
        CURRENT.with(|user| *user)
    }
}

struct Cached {
    allocation: Allocation,
    user: User,
    /// It has sat here since before the last call of `take_unused`.
    is_stale: bool,
}

pub(super) struct Cache {
    free: BTreeMap<usize, Vec<Cached>>,
    by_user: BTreeMap<User, usize>,
    pub has_sweeper: bool,
    cached: usize,
    in_use: usize,
    peak: usize,
    /// The sizes that were freed to make room for others.
    evicted: BTreeSet<usize>,
    /// The bytes of those that were then asked for again.
    missed: usize,
}

impl Cache {
    pub(super) const fn new() -> Self {
        Self {
            free: BTreeMap::new(),
            by_user: BTreeMap::new(),
            has_sweeper: false,
            cached: 0,
            in_use: 0,
            peak: 0,
            evicted: BTreeSet::new(),
            missed: 0,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.cached == 0
    }

    pub(super) fn cached_for(&self, user: User) -> usize {
        self.by_user.get(&user).copied().unwrap_or(0)
    }

    pub(super) fn take(&mut self, size: usize) -> Option<Allocation> {
        let allocation = self.reuse(size).or_else(|| self.allocate(size))?;
        self.in_use += size;
        self.peak = self.peak.max(self.in_use);
        Some(allocation)
    }

    fn reuse(&mut self, size: usize) -> Option<Allocation> {
        let block = self.free.get_mut(&size)?.pop()?;
        Some(self.uncount(block))
    }

    /// For a block that has been taken out of its list.
    fn uncount(&mut self, Cached { allocation, user, .. }: Cached) -> Allocation {
        self.cached -= allocation.layout.size();
        self.by_user.entry(user).and_modify(|bytes| *bytes -= allocation.layout.size());
        allocation
    }

    fn allocate(&mut self, size: usize) -> Option<Allocation> {
        if self.evicted.remove(&size) {
            self.missed = (self.missed + size).min(self.peak / 4 * 3);
        }
        self.evict(self.peak.saturating_sub(self.in_use.saturating_add(size)) + self.peak / 4 + self.missed + SLACK);
        // A block finds a cache line's start within it, so the alignment can be the one that a `Vec<f32>` must have.
        let zeroed = || Allocation::zeroed(size, align_of::<f32>());
        zeroed().or_else(|| {
            self.clear();
            zeroed()
        })
    }

    pub(super) fn put(&mut self, allocation: Allocation, user: User) {
        let size = allocation.layout.size();
        self.in_use -= size;
        if self.cached + size <= LIMIT {
            self.cached += size;
            *self.by_user.entry(user).or_default() += size;
            self.free.entry(size).or_default().push(Cached { allocation, user, is_stale: false });
        }
    }

    /// Notes that an allocation which was taken will not come back.
    pub(super) fn forget(&mut self, allocation: &Allocation) {
        self.in_use -= allocation.layout.size();
    }

    /// Takes out blocks that are `chosen`, the largest first, until they add up to `bytes` or there are no more.
    fn remove(&mut self, mut bytes: usize, chosen: impl Fn(&Cached) -> bool) -> Vec<Allocation> {
        let mut removed = Vec::new();
        for (&size, blocks) in self.free.iter_mut().rev() {
            let mut place = blocks.len();
            while bytes > 0 && place > 0 {
                place -= 1;
                if chosen(&blocks[place]) {
                    removed.push(blocks.swap_remove(place));
                    bytes = bytes.saturating_sub(size);
                }
            }
        }
        removed.into_iter().map(|block| self.uncount(block)).collect()
    }

    /// Frees blocks until no more than `limit` bytes are cached.
    fn evict(&mut self, limit: usize) {
        for mut block in self.remove(self.cached.saturating_sub(limit), |_| true) {
            block.release_pages();
            self.evicted.insert(block.layout.size());
        }
    }

    /// Frees a user's blocks until it has no more than `limit` bytes cached.
    pub(super) fn trim(&mut self, user: User, limit: usize) {
        let excess = self.cached_for(user).saturating_sub(limit);
        self.remove(excess, |block| block.user == user).into_iter().for_each(|mut block| block.release_pages());
    }

    /// Frees every block, and gives up the room that the cache had earned.
    pub(super) fn clear(&mut self) {
        self.evict(0);
        self.evicted.clear();
        self.missed = 0;
    }

    /// Takes out the blocks that have not been used since the last call.
    pub(super) fn take_unused(&mut self) -> Vec<Allocation> {
        let unused = self.remove(usize::MAX, |block| block.is_stale);
        self.free.values_mut().flatten().for_each(|block| block.is_stale = true);
        self.by_user.retain(|_, bytes| *bytes > 0);
        unused
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Has `count` blocks in use together, and gives how many were not in the cache. Their pages are never touched.
    fn phase(cache: &mut Cache, count: usize, size: usize) -> usize {
        let misses = count.saturating_sub(cache.free.get(&size).map_or(0, Vec::len));
        let blocks: Vec<_> = (0..count).map(|_| cache.take(size).unwrap()).collect();
        blocks.into_iter().for_each(|block| cache.put(block, User(0)));
        misses
    }

    #[test]
    fn a_loop_whose_phases_use_different_sizes_comes_to_allocate_nothing() {
        let mut cache = Cache::new();
        let mut step = || phase(&mut cache, 4, 64 * MIB) + phase(&mut cache, 6, 32 * MIB);
        assert_eq!([(); 6].map(|()| step())[3..], [0; 3]);
    }

    #[test]
    fn only_blocks_that_sit_out_a_whole_period_are_unused() {
        let mut cache = Cache::new();
        phase(&mut cache, 5, MIB);
        assert_eq!(cache.take_unused().len(), 0);
        phase(&mut cache, 2, MIB);
        assert_eq!((cache.take_unused().len(), cache.cached_for(User(0))), (3, 2 * MIB));
    }

    #[test]
    fn the_cache_stays_within_its_share_of_the_peak() {
        let mut cache = Cache::new();
        for size in (64..128).map(|size| size * MIB) {
            phase(&mut cache, 2, size);
            assert!(cache.cached <= cache.peak + cache.peak / 4 + SLACK, "with sizes that never come again");
        }
        for size in (0..200).map(|step| (64 + step * 7 % 20) * MIB) {
            phase(&mut cache, 2, size);
            assert!(cache.cached <= 2 * cache.peak + SLACK, "with sizes that do");
        }
        cache.clear();
        assert_eq!((cache.cached, cache.missed), (0, 0));
    }
}
