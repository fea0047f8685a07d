//! Freed memory, kept by size for the next block that needs it.
//!
//! The cache may take the process a quarter beyond the most that it ever had in use. A loop whose phases use different
//! sizes can need more, so each request for an evicted size adds to that room, up to twice the peak, until a `trim`.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;

/// Allowed on top of the share of the peak.
const SLACK: usize = 32 << 20;
const LIMIT: usize = 4 << 30;
const LARGEST_PAGE: usize = 64 << 10;

/// Initialized memory from the global allocator.
pub(super) struct Allocation {
    pub start: NonNull<u8>,
    pub layout: Layout,
}

// SAFETY: an allocation owns its bytes, as a `Vec<u8>` does.
unsafe impl Send for Allocation {}
// SAFETY: as above; writing needs `&mut Block`.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Up to an alignment of 16, the allocator hands out untouched zero pages; at a larger one it would write them all.
    pub(super) fn zeroed(bytes: usize, align: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.max(1), align).ok()?;
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).map(|start| Self { start, layout })
    }

    /// On Linux, gives the pages within it back to the system. glibc keeps freed ones resident wherever a block that is
    /// still in use lies above, so a process whose sizes vary would keep growing.
    fn release_pages(&mut self) {
        let skip = self.start.addr().get().wrapping_neg() % LARGEST_PAGE;
        let len = self.layout.size().saturating_sub(skip) / LARGEST_PAGE * LARGEST_PAGE;
        if len > 0 {
            #[cfg(target_os = "linux")]
            // SAFETY: these are whole pages of our own bytes, which stay readable. A refusal only leaves them resident.
            let _ = unsafe { libc::madvise(self.start.as_ptr().add(skip).cast(), len, libc::MADV_DONTNEED) };
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.layout.size() > 0 {
            // SAFETY: `start` came from the global allocator with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) }
        }
    }
}

pub(super) struct Cache {
    free: BTreeMap<usize, Vec<Allocation>>,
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
        Self { free: BTreeMap::new(), cached: 0, in_use: 0, peak: 0, evicted: BTreeSet::new(), missed: 0 }
    }

    pub(super) fn cached(&self) -> usize {
        self.cached
    }

    pub(super) fn take(&mut self, size: usize) -> Option<Allocation> {
        let allocation = self.reuse(size).or_else(|| self.allocate(size))?;
        self.in_use += size;
        self.peak = self.peak.max(self.in_use);
        Some(allocation)
    }

    fn reuse(&mut self, size: usize) -> Option<Allocation> {
        self.free.get_mut(&size)?.pop().inspect(|_| self.cached -= size)
    }

    fn allocate(&mut self, size: usize) -> Option<Allocation> {
        if self.evicted.remove(&size) {
            self.missed = (self.missed + size).min(self.peak / 4 * 3);
        }
        self.evict(self.peak.saturating_sub(self.in_use.saturating_add(size)) + self.peak / 4 + self.missed + SLACK);
        // A block finds a cache line's start within it, so the alignment can be the one that a `Vec<f32>` must have.
        let zeroed = || Allocation::zeroed(size, align_of::<f32>());
        zeroed().or_else(|| {
            self.trim(0);
            zeroed()
        })
    }

    pub(super) fn put(&mut self, allocation: Allocation) {
        let size = allocation.layout.size();
        self.in_use -= size;
        if self.cached + size <= LIMIT {
            self.cached += size;
            self.free.entry(size).or_default().push(allocation);
        }
    }

    /// Notes that an allocation which was taken will not come back.
    pub(super) fn forget(&mut self, allocation: &Allocation) {
        self.in_use -= allocation.layout.size();
    }

    /// Frees blocks, the largest first, until no more than `limit` bytes are cached.
    fn evict(&mut self, limit: usize) {
        for (&size, blocks) in self.free.iter_mut().rev() {
            while self.cached > limit
                && let Some(mut block) = blocks.pop()
            {
                block.release_pages();
                self.cached -= size;
                self.evicted.insert(size);
            }
        }
    }

    /// As `evict`, when memory is short, so the cache also gives up the room that it had earned.
    pub(super) fn trim(&mut self, limit: usize) {
        self.evict(limit);
        (self.evicted, self.missed) = Default::default();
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
        blocks.into_iter().for_each(|block| cache.put(block));
        misses
    }

    #[test]
    fn a_loop_whose_phases_use_different_sizes_comes_to_allocate_nothing() {
        let mut cache = Cache::new();
        let mut step = || phase(&mut cache, 4, 64 * MIB) + phase(&mut cache, 6, 32 * MIB);
        assert_eq!([(); 6].map(|()| step())[3..], [0; 3]);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn releasing_takes_the_whole_pages_of_a_block_and_nothing_beside_them() {
        let mut bytes = vec![1u8; 8 * LARGEST_PAGE];
        let page = bytes.as_ptr().align_offset(LARGEST_PAGE) + LARGEST_PAGE;
        let part = &mut bytes[page - 100..page + 4 * LARGEST_PAGE - 1];
        let layout = Layout::for_value(part);
        std::mem::ManuallyDrop::new(Allocation { start: NonNull::from(part).cast(), layout }).release_pages();
        let cleared: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] == 0).collect();
        assert!(cleared.into_iter().eq(page..page + 3 * LARGEST_PAGE));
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
        cache.trim(0);
        assert_eq!((cache.cached, cache.missed), (0, 0));
    }
}
