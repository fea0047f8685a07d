//! Gives libtorch its host memory from the cache of [`Block`]s.
//!
//! libtorch's own allocator keeps nothing, so in each training step the system would map and clear every large tensor
//! again. That costs more than most elementwise kernels do.

use std::ptr::null_mut;
use std::sync::OnceLock;

use super::bindings::runtime;
use super::convert::explain;
use crate::Result;
use crate::devices::Block;

/// What libtorch promises its kernels.
const ALIGNMENT: usize = 64;
/// Each block keeps its own handle just ahead of libtorch's bytes.
const HEADER: usize = size_of::<Block>();

/// Holds for the whole process, from now on.
pub(super) fn install() -> Result<()> {
    static INSTALLED: OnceLock<Result<()>> = OnceLock::new();
    // SAFETY: the two functions are made for each other, and `take` aligns its bytes.
    INSTALLED.get_or_init(|| unsafe { runtime::set_host_allocator(take, give_back) }.map_err(explain)).clone()
}

extern "C" fn take(bytes: usize) -> *mut u8 {
    let Ok(mut block) = Block::new(bytes.saturating_add(HEADER + ALIGNMENT)) else { return null_mut() };
    let first = block.bytes_mut().as_mut_ptr();
    // SAFETY: the block has room for the header, the padding and the bytes, which do not move with its handle. The
    // header ends at a multiple of 64, so it is aligned too.
    unsafe {
        let start = first.add((first.addr() + HEADER).next_multiple_of(ALIGNMENT) - first.addr());
        start.cast::<Block>().sub(1).write(block);
        start
    }
}

/// # Safety
///
/// `start` is null, or has come from [`take`] and is not used again.
unsafe extern "C" fn give_back(start: *mut u8) {
    if start.is_null() {
        return;
    }
    // SAFETY: `take` has put the handle there. A block's bytes must be initialized, which a handle's padding is not.
    unsafe {
        let header = start.cast::<Block>().sub(1);
        let block = header.read();
        header.write_bytes(0, 1);
        drop(block);
    }
}
