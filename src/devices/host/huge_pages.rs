//! Asks Linux to back long-lived blocks with huge pages. Streaming a model's weights then misses the TLB far less.
//!
//! Most weights are smaller than a huge page, but lie side by side. So whole stretches of addresses are converted, in place.

use std::collections::BTreeMap;
use std::ops::Range;

/// That of x86-64, and of AArch64 with small pages of 4 KiB.
const HUGE_PAGE: usize = 2 << 20;

/// The starts of the huge pages that these blocks mostly fill. What they leave becomes resident too.
fn filled_pages(blocks: impl Iterator<Item = Range<usize>>) -> Vec<usize> {
    let mut filled = BTreeMap::<usize, usize>::new();
    for block in blocks {
        for start in (block.start / HUGE_PAGE * HUGE_PAGE..block.end).step_by(HUGE_PAGE) {
            *filled.entry(start).or_default() += block.end.min(start + HUGE_PAGE) - block.start.max(start);
        }
    }
    filled.into_iter().filter(|&(_, bytes)| bytes >= HUGE_PAGE / 4 * 3).map(|(start, _)| start).collect()
}

/// The system copies the memory, so that happens on a thread of its own. Where it refuses, the pages stay small.
pub(in crate::devices) fn request<'a>(blocks: impl Iterator<Item = &'a [u8]>) {
    /// Linux has had it since 6.1, on every architecture, but not every C library names it.
    const MADV_COLLAPSE: i32 = 25;

    let pages = filled_pages(blocks.map(|block| block.as_ptr().addr()..block.as_ptr().addr() + block.len()));
    let collapse = |start: usize| {
        // SAFETY: it changes no byte and no address, even of memory that has been freed or reused since.
        unsafe { libc::madvise(std::ptr::without_provenance_mut(start), HUGE_PAGE, MADV_COLLAPSE) };
    };
    if !pages.is_empty() {
        drop(
            std::thread::Builder::new()
                .name("consort-pages".into())
                .spawn(move || pages.into_iter().for_each(collapse)),
        );
    }
}

/// Asks for huge pages for a list's unused room, so that filling it takes few page faults.
pub(crate) fn prefer<T>(list: &mut Vec<T>) {
    let room = list.spare_capacity_mut().as_ptr_range();
    let start = room.start.addr().next_multiple_of(HUGE_PAGE);
    let len = room.end.addr().saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: it changes no byte and no address.
        unsafe { libc::madvise(std::ptr::without_provenance_mut(start), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pages_that_are_mostly_filled_are_chosen() {
        let quarter = HUGE_PAGE / 4;
        let blocks = [3..9, 9..10, 10..11, 13..15].map(|quarters| quarters.start * quarter..quarters.end * quarter);
        assert_eq!(filled_pages(blocks.into_iter()), [HUGE_PAGE, 2 * HUGE_PAGE]);
    }
}
