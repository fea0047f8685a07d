//! An allocator that can run out of memory on request.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

struct Limited(AtomicUsize);

#[global_allocator]
static ALLOCATOR: Limited = Limited(AtomicUsize::new(usize::MAX));

// SAFETY: every block comes from the system allocator, and goes back to it.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        if layout.size() > self.0.load(SeqCst) { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `test` while no thread of the process can allocate more than 1 MiB at once.
pub(crate) fn refusing_large_blocks<T>(test: impl FnOnce() -> T) -> T {
    ALLOCATOR.0.store(1 << 20, SeqCst);
    let result = test();
    ALLOCATOR.0.store(usize::MAX, SeqCst);
    result
}
