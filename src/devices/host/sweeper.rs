//! A thread that frees the cached blocks which nobody has used for some seconds. It lives only while the cache has any.

use std::time::Duration;

use super::CACHE;
use super::allocation::trim_allocator;

/// A block goes once it has sat unused for the whole of one period.
const PERIOD: Duration = Duration::from_secs(4);

/// If no thread can be started, the next block that comes back tries again.
pub(super) fn start() {
    if std::thread::Builder::new().name("consort-sweeper".into()).spawn(sweep).is_err() {
        CACHE.lock().has_sweeper = false;
    }
}

fn sweep() {
    let mut goes_on = true;
    while goes_on {
        std::thread::sleep(PERIOD);
        let mut cache = CACHE.lock();
        let unused = cache.take_unused();
        goes_on = !cache.is_empty();
        cache.has_sweeper = goes_on;
        drop(cache);
        // Walking the heap holds up other threads' allocations, so a few small blocks are not worth it.
        let is_much = unused.iter().map(|block| block.layout.size()).sum::<usize>() >= 16 << 20;
        unused.into_iter().for_each(|mut block| block.release_pages());
        if is_much || !goes_on {
            trim_allocator();
        }
    }
}
