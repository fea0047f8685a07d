//! The threads that CPU actors share.
//!
//! An actor works on its own loop, and helpers join in while the budget has cores that no actor or helper is using.
//! So one busy actor gets every core, and as many busy actors as there are cores get one each.
//!
//! Every thread [gives way](interrupt) before each piece. On the actor's thread that runs urgent work, which may open a
//! loop of its own; on a helper's it joins such a loop. Once an operation has been stopped, its loops skip their pieces.

use std::any::Any;
use std::cell::Cell;
use std::cmp::Reverse;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread::ThreadId;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::Result;
use crate::devices::interrupt::{self, Courtesy, Interrupter};
use crate::devices::{ScratchBudget, scratch, spin};
use crate::error::{ensure, error};

const MAX_THREADS: usize = 1024;
/// The least work, in cheap operations on one element, that repays handing some of it over.
const PARALLEL_WORK: usize = 1 << 16;
/// The work in one piece of a loop.
const PIECE_WORK: usize = 1 << 15;
/// How long a thread looks for more before it parks.
const SPIN: Duration = Duration::from_micros(200);

/// What [`set_threads`] has set, or 0.
static CHOSEN: AtomicUsize = AtomicUsize::new(0);
static DEFAULT: LazyLock<Result<usize>> = LazyLock::new(|| {
    let Some(text) = std::env::var_os("CONSORT_THREADS").filter(|text| !text.is_empty()) else {
        return Ok(std::thread::available_parallelism().map_or(1, usize::from));
    };
    let count =
        text.to_str().and_then(|text| text.trim().parse().ok()).filter(|count| (1..=MAX_THREADS).contains(count));
    count.ok_or_else(|| error!(Invalid, "CONSORT_THREADS is {text:?}, but must be a number from 1 to {MAX_THREADS}"))
});

/// Cores in use.
static CLAIMED: AtomicUsize = AtomicUsize::new(0);
/// Loops that may have pieces left, and their number, for helpers to poll.
static OPEN: Mutex<Vec<Arc<Loop>>> = Mutex::new(Vec::new());
static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);
/// How many of them interrupt another loop of their actor's.
static URGENT_COUNT: AtomicUsize = AtomicUsize::new(0);
static OPENED: Condvar = Condvar::new();
static LEFT: Condvar = Condvar::new();

thread_local! {
    /// How many loops this thread is sharing, one inside the other.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Sets how many cores the CPU devices share, from 1 to 1,024, in place of `CONSORT_THREADS` or else all of them. It
/// can be changed at any time, and changes no result. Each busy CPU device uses a core, however few are allowed.
pub fn set_threads(count: usize) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&count),
        Invalid,
        "the threads must number from 1 to {MAX_THREADS}, not {count}"
    );
    CHOSEN.store(count, SeqCst);
    Ok(())
}

pub(super) fn threads() -> Result<usize> {
    Some(CHOSEN.load(SeqCst)).filter(|&count| count > 0).map_or_else(|| DEFAULT.clone(), Ok)
}

fn spare_cores() -> usize {
    threads().map_or(0, |threads| threads.saturating_sub(CLAIMED.load(SeqCst)))
}

/// One core of the budget, in use until this is dropped.
pub(super) struct Core(());

impl Core {
    pub(super) fn claim() -> Self {
        CLAIMED.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(1, SeqCst);
    }
}

struct Loop {
    /// Takes pieces until there are none. Not really `'static`: see `share`.
    drain: *const (dyn Fn() + Sync),
    owner: ThreadId,
    /// How many of its owner's loops it interrupts.
    depth: usize,
    scratch_budget: Option<ScratchBudget>,
    helpers: AtomicUsize,
    is_stopped: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: `drain` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for Loop {}
// SAFETY: as above.
unsafe impl Sync for Loop {}

type OpenLoops<'a> = parking_lot::MutexGuard<'a, Vec<Arc<Loop>>>;

fn count(open: &OpenLoops) {
    OPEN_COUNT.store(open.len(), SeqCst);
    URGENT_COUNT.store(open.iter().filter(|shared| shared.depth > 0).count(), SeqCst);
}

impl Loop {
    /// Runs a share of the pieces, then closes the loop to further helpers.
    fn work(self: &Arc<Self>, drain: &dyn Fn()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(drain)) {
            *self.panic.lock() = Some(panic);
        }
        let mut open = OPEN.lock();
        open.retain(|other| !Arc::ptr_eq(self, other));
        count(&open);
    }

    /// Works on the loop as a helper. It must be among the `open` ones.
    fn join(self: Arc<Self>, open: OpenLoops, core: Option<Core>) {
        self.helpers.fetch_add(1, SeqCst);
        drop(open);
        // SAFETY: we joined while the loop was open, and `share` does not return until we have left.
        let drain = unsafe { &*self.drain };
        interrupt::scope(&mut Helping(&self, Courtesy::new()), || self.work(drain));
        drop(core);
        let _open = OPEN.lock();
        self.helpers.fetch_sub(1, SeqCst);
        LEFT.notify_all();
    }

    /// For the loop's owner: lets urgent work run, and tells the helpers if the operation has been stopped.
    fn give_way(&self) {
        if !interrupt::proceeds() {
            self.is_stopped.store(true, SeqCst);
        }
    }
}

/// A helper in a loop.
struct Helping<'a>(&'a Loop, Courtesy);

impl Interrupter for Helping<'_> {
    fn give_way(&mut self) -> bool {
        let Self(own, courtesy) = self;
        courtesy.offer_core();
        if URGENT_COUNT.load(SeqCst) > 0 {
            let open = OPEN.lock();
            let urgent = open.iter().rfind(|other| other.owner == own.owner && other.depth > own.depth);
            if let Some(urgent) = urgent.cloned() {
                urgent.join(open, None);
            }
        }
        !own.is_stopped.load(SeqCst)
    }

    fn scratch_budget(&self) -> Option<ScratchBudget> {
        self.0.scratch_budget.clone()
    }
}

fn help() {
    loop {
        let called = spin(SPIN, || OPEN_COUNT.load(SeqCst) > 0 || spare_cores() == 0);
        let mut open = OPEN.lock();
        if spare_cores() == 0 || (open.is_empty() && !called) {
            OPENED.wait(&mut open);
        }
        let emptiest = open.iter().min_by_key(|shared| (Reverse(shared.depth), shared.helpers.load(SeqCst)));
        if let Some(shared) = emptiest.filter(|_| spare_cores() > 0).cloned() {
            shared.join(open, Some(Core::claim()));
        }
    }
}

fn start_helpers() {
    static STARTED: AtomicUsize = AtomicUsize::new(1);
    let wanted = threads().unwrap_or(1);
    for number in STARTED.fetch_max(wanted, SeqCst)..wanted {
        if let Err(error) = std::thread::Builder::new().name(format!("consort-cpu-{number}")).spawn(help) {
            tracing::warn!(%error, "cannot start another CPU thread; going on with {number}");
            break;
        }
    }
}

/// Runs `own` here and `helpers` on any threads that are free, and returns when all of them have.
fn share(own: &dyn Fn(), helpers: &(dyn Fn() + Sync)) {
    start_helpers();
    // SAFETY: only the lifetime changes. Helpers use the pointer while they are counted in `helpers`; they can join
    // only while the loop is open; and below we close it, then wait for the count to reach zero, without unwinding.
    let drain = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), *const (dyn Fn() + Sync)>(helpers) };
    let depth = DEPTH.replace(DEPTH.get() + 1);
    let shared = Arc::new(Loop {
        drain,
        owner: std::thread::current().id(),
        depth,
        scratch_budget: scratch::current_budget(),
        helpers: AtomicUsize::new(0),
        is_stopped: AtomicBool::new(false),
        panic: Mutex::new(None),
    });
    let mut open = OPEN.lock();
    open.push(shared.clone());
    count(&open);
    drop(open);
    OPENED.notify_all();
    shared.work(own);
    let is_helped = || shared.helpers.load(SeqCst) > 0;
    // A helper's last piece may be long, so urgent work must not wait for it.
    let mut is_first_wait = true;
    while is_helped() {
        shared.work(&|| shared.give_way());
        if std::mem::take(&mut is_first_wait) {
            spin(SPIN, || !is_helped());
        } else {
            LEFT.wait_while_for(&mut OPEN.lock(), |_| is_helped(), SPIN);
        }
    }
    DEPTH.set(depth);
    if let Some(panic) = shared.panic.lock().take() {
        resume_unwind(panic);
    }
}

/// Runs `task` on each piece, in parallel if `work` (in cheap operations on one element) is worth it.
#[inline]
pub(super) fn for_each<I>(work: usize, pieces: I, task: impl Fn(I::Item) + Sync)
where
    I: DoubleEndedIterator + Send,
{
    for_each_dyn(work, pieces, &task);
}

/// [`for_each`], compiled once for each type of iterator and not once for each caller.
fn for_each_dyn<I>(work: usize, pieces: I, task: &(dyn Fn(I::Item) + Sync))
where
    I: DoubleEndedIterator + Send,
{
    if work < PARALLEL_WORK {
        return pieces.for_each(task);
    }
    let is_single = pieces.size_hint().1 == Some(1);
    let pieces = Mutex::new(pieces);
    drain(is_single, &|end| {
        let mut left = pieces.lock();
        let piece = match end {
            End::Front => left.next(),
            End::Back => left.next_back(),
        };
        drop(left);
        piece.map(task).is_some()
    });
}

/// The actor takes pieces from the front and helpers from the back, so data tends to stay in the same core's cache.
#[derive(Clone, Copy)]
enum End {
    Front,
    Back,
}

/// Calls `run_next` until it finds no piece to run, on the threads that are free.
fn drain(is_single: bool, run_next: &(dyn Fn(End) -> bool + Sync)) {
    let drain_from = |end| while interrupt::proceeds() && run_next(end) {};
    // The helpers of a loop that this one interrupts can join it, though their cores are claimed.
    if is_single || (spare_cores() == 0 && DEPTH.get() == 0) {
        return drain_from(End::Front);
    }
    share(&|| drain_from(End::Front), &|| drain_from(End::Back));
}

/// As [`for_each`], for tasks that can fail.
pub(super) fn try_for_each<I>(work: usize, pieces: I, task: impl Fn(I::Item) -> Result<()> + Sync) -> Result<()>
where
    I: DoubleEndedIterator + Send,
{
    let outcome = Mutex::new(Ok(()));
    for_each(work, pieces, |piece| {
        if let Err(error) = task(piece) {
            *outcome.lock() = Err(error);
        }
    });
    outcome.into_inner()
}

/// How many items of this much work make one piece.
pub(super) fn per_piece(work: usize) -> usize {
    (PIECE_WORK / work.max(1)).max(1)
}

/// As [`per_piece`], but longer if there are many `items` that are read in order, so that prefetching seldom restarts.
#[inline]
pub(super) fn per_streamed_piece(cost: usize, items: usize) -> usize {
    per_piece(cost).max((items / 16).min(per_piece(1)))
}

/// Runs `task` on each row of `out` with its number, given the `work` in one row.
#[inline(always)]
pub(super) fn for_each_row<T: Send>(out: &mut [T], width: usize, work: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    if out.is_empty() {
        return;
    }
    let (rows, total) = (per_piece(work), (out.len() / width).saturating_mul(work));
    for_each(total, out.chunks_mut(rows * width).enumerate(), |(piece, out)| {
        for (row, out) in out.chunks_mut(width).enumerate() {
            task(piece * rows + row, out);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_piece_runs_once_and_a_panic_reaches_the_caller() {
        let mut counts = vec![0; 10_000];
        for _ in 0..50 {
            for_each(usize::MAX, counts.iter_mut(), |count| *count += 1);
        }
        assert!(counts.iter().all(|&count| count == 50));
        for bad in [0, 999] {
            assert!(catch_unwind(|| for_each(usize::MAX, 0..1000, |piece| assert_ne!(piece, bad))).is_err());
        }
    }
}
