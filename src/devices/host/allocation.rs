//! Memory from the global allocator, and how it goes back to the system.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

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
    pub(super) fn release_pages(&mut self) {
        #[cfg(target_os = "linux")]
        {
            let page = page_size();
            let skip = self.start.addr().get().wrapping_neg() % page;
            let len = self.layout.size().saturating_sub(skip) / page * page;
            if len > 0 {
                // SAFETY: these are whole pages of our own bytes, which stay readable. A refusal only leaves them
                // resident.
                let _ = unsafe { libc::madvise(self.start.as_ptr().add(skip).cast(), len, libc::MADV_DONTNEED) };
            }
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

#[cfg(target_os = "linux")]
fn page_size() -> usize {
    // SAFETY: it only reads a setting, which every Linux has.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Has glibc give back its free pages, such as those of blocks that are smaller than a page. It walks the whole heap.
pub(super) fn trim_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it changes no memory that is in use, and may be called on any thread.
    let _ = unsafe { libc::malloc_trim(0) };
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn releasing_takes_the_whole_pages_of_a_block_and_nothing_beside_them() {
        let size = page_size();
        let mut bytes = vec![1u8; 8 * size];
        let page = bytes.as_ptr().align_offset(size) + size;
        let part = &mut bytes[page - 100..page + 4 * size - 1];
        let layout = Layout::for_value(part);
        std::mem::ManuallyDrop::new(Allocation { start: NonNull::from(part).cast(), layout }).release_pages();
        let cleared: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] == 0).collect();
        assert!(cleared.into_iter().eq(page..page + 3 * size));
    }
}
