//! Host memory: the CPU engine's buffers, and the form in which values enter, leave and cross between devices.
//!
//! Large blocks come from one cache for the whole process, because a page fault on fresh memory costs more than most
//! arithmetic, and because CPU actors hand blocks to each other. A block is initialized, but not cleared for reuse.

mod allocation;
mod cache;
#[cfg(target_os = "linux")]
pub(crate) mod huge_pages;
mod sweeper;

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use self::allocation::Allocation;
use self::cache::{Cache, User};
use crate::error::error;
use crate::{Element, Result};

/// A block that is shared, and so no longer written.
pub(crate) type HostBuffer = Arc<Block>;

const CACHE_LINE: usize = 64;
/// The allocator is quick enough below this size.
const SMALLEST_CACHED: usize = 4 << 10;

static CACHE: Mutex<Cache> = Mutex::new(Cache::new());

/// Bytes that are aligned for the elements that they hold.
pub(crate) struct Block {
    start: NonNull<u8>,
    len: usize,
    /// `None` only while the block is being dropped or taken apart.
    owner: Option<Owner>,
}

/// What keeps a block's bytes alive.
enum Owner {
    Heap(Allocation),
    Cache(Allocation, User),
    /// Another block, or a user's value. The bytes are never written.
    Shared(Box<dyn Send + Sync>),
}

// SAFETY: a block owns its bytes or shares them read-only, and its owner is `Send` and `Sync`.
unsafe impl Send for Block {}
// SAFETY: as above; writing needs `&mut Block`.
unsafe impl Sync for Block {}

impl Block {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let refusal = || error!(OutOfMemory, "out of memory: cannot allocate {len} bytes");
        if len < SMALLEST_CACHED {
            let allocation = Allocation::zeroed(len, 16).ok_or_else(refusal)?;
            return Ok(Self { start: allocation.start, len, owner: Some(Owner::Heap(allocation)) });
        }
        // Eight size classes to each doubling.
        let class = len.checked_next_multiple_of(1 << (len.ilog2() - 3)).and_then(|size| size.checked_add(CACHE_LINE));
        let allocation = class.and_then(|size| CACHE.lock().take(size)).ok_or_else(refusal)?;
        let skip = allocation.start.addr().get().wrapping_neg() % CACHE_LINE;
        // SAFETY: the allocation is a cache line longer than the block.
        let start = unsafe { allocation.start.add(skip) };
        Ok(Self { start, len, owner: Some(Owner::Cache(allocation, User::current())) })
    }

    /// Takes over a vector's memory.
    pub(crate) fn from_vec<T: Element>(values: Vec<T>) -> Self {
        let values = Box::leak(values.into_boxed_slice());
        let layout = Layout::for_value(values);
        let start = NonNull::from(values).cast();
        Self { start, len: layout.size(), owner: Some(Owner::Heap(Allocation { start, layout })) }
    }

    /// The elements that `owner` holds, without a copy.
    pub(crate) fn shared<T: Element, S: AsRef<[T]> + Send + Sync + ?Sized + 'static>(owner: Arc<S>) -> Self {
        // The `Arc` neither moves its value nor lends it mutably while we hold it, so this borrow stays valid.
        let values: &[T] = S::as_ref(&owner);
        Self {
            start: NonNull::from(values).cast(),
            len: size_of_val(values),
            owner: Some(Owner::Shared(Box::new(owner))),
        }
    }

    /// `len` bytes of a buffer from `first` on, without a copy.
    pub(super) fn part(whole: &HostBuffer, first: usize, len: usize) -> HostBuffer {
        if len == whole.len {
            return whole.clone();
        }
        let start = NonNull::from(&whole.bytes()[first..][..len]).cast();
        Arc::new(Self { start, len, owner: Some(Owner::Shared(Box::new(whole.clone()))) })
    }

    /// The block's own memory as a vector, if it was allocated as one of `T` would be. A block from the cache first
    /// moves its bytes to the start of that memory.
    pub(crate) fn into_vec<T: Element>(mut self) -> Result<Vec<T>, Self> {
        let Some(Owner::Heap(allocation) | Owner::Cache(allocation, _)) = &self.owner else { return Err(self) };
        let Allocation { start, layout } = *allocation;
        let fits = layout.align() == align_of::<T>() && layout.size().is_multiple_of(size_of::<T>());
        if !fits || self.len == 0 || bytemuck::checked::try_cast_slice::<u8, T>(self.bytes()).is_err() {
            return Err(self);
        }
        if let Some(Owner::Cache(allocation, _)) = &*ManuallyDrop::new(self.owner.take()) {
            CACHE.lock().forget(allocation);
        }
        // SAFETY: both ranges lie within the allocation, which is ours alone and is no longer freed by its owner. It
        // came from the global allocator with the layout of this many `T`, and the elements have been found valid.
        unsafe {
            if start != self.start {
                self.start.copy_to(start, self.len);
            }
            Ok(Vec::from_raw_parts(start.as_ptr().cast(), self.len / size_of::<T>(), layout.size() / size_of::<T>()))
        }
    }

    /// The cached bytes that this thread was the last to use.
    pub(crate) fn cached_bytes() -> usize {
        CACHE.lock().cached_for(User::current())
    }

    /// Frees those, until no more than `keep` are left. Other devices keep theirs.
    pub(super) fn trim_cache(keep: usize) {
        CACHE.lock().trim(User::current(), keep);
    }

    /// Gives all the freed memory that it can back to the system.
    pub(super) fn empty_cache() {
        CACHE.lock().clear();
        allocation::trim_allocator();
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps `len` initialized bytes alive from `start` on.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        !matches!(self.owner, Some(Owner::Shared(_)))
    }

    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_writable());
        // SAFETY: as in `bytes`. The bytes are the block's own, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.owner.take() {
            Some(Owner::Cache(allocation, user)) => {
                let mut cache = CACHE.lock();
                cache.put(allocation, user);
                if !std::mem::replace(&mut cache.has_sweeper, true) {
                    drop(cache);
                    sweeper::start();
                }
            }
            // This may run a user's destructor on an actor's thread, where a panic must cost the device nothing.
            Some(Owner::Shared(owner)) => drop(catch_unwind(AssertUnwindSafe(|| drop(owner)))),
            Some(Owner::Heap(_)) | None => {}
        }
    }
}
