//! Batches from a data set, shuffled and made ahead of time on other threads.
//!
//! What a batch holds depends on its position alone, so neither the number of threads nor a restart changes it.

use std::fmt;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::actors::fork;
use crate::error::{ensure, error};
use crate::ops::philox;
use crate::{Error, ErrorKind, Generator, Result};

const MAX_WORKERS: usize = 256;
/// How many finished batches each worker may hold.
const AHEAD: usize = 2;
const SHUFFLE_ROUNDS: u64 = 8;

/// Examples that can be fetched by number, from any thread.
pub trait Dataset: Send + Sync + 'static {
    /// One example.
    type Item;

    /// How many there are.
    fn len(&self) -> usize;

    /// Whether there are none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The example with a number below [`len`](Self::len).
    fn get(&self, index: usize) -> Result<Self::Item>;
}

impl<T: Clone + Send + Sync + 'static> Dataset for Vec<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.len()
    }

    fn get(&self, index: usize) -> Result<T> {
        self.as_slice()
            .get(index)
            .cloned()
            .ok_or_else(|| error!(Index, "there is no example {index} among {}", self.len()))
    }
}

/// The numbers themselves, for data that is already in tensors.
impl Dataset for Range<usize> {
    type Item = usize;

    fn len(&self) -> usize {
        ExactSizeIterator::len(self)
    }

    fn get(&self, index: usize) -> Result<usize> {
        self.clone().nth(index).ok_or_else(|| error!(Index, "there is no example {index} in {self:?}"))
    }
}

/// How far a [`DataLoader`] has got, for a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Position {
    /// The passes over the data that are complete.
    pub epoch: u64,
    /// The examples of the next pass that have been handed out.
    pub offset: usize,
    examples: usize,
    shuffle: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    batch_size: usize,
    drop_last: bool,
    epochs: u64,
}

impl Plan {
    /// Where the next batch starts and how large it is, and the position after it.
    fn next(&self, mut at: Position) -> Option<(Position, usize, Position)> {
        let least = if self.drop_last { self.batch_size } else { 1 };
        let wrap = |at: Position| {
            if at.examples - at.offset < least { Position { epoch: at.epoch + 1, offset: 0, ..at } } else { at }
        };
        at = wrap(at);
        let size = self.batch_size.min(at.examples - at.offset);
        (at.epoch < self.epochs).then(|| (at, size, wrap(Position { offset: at.offset + size, ..at })))
    }
}

type Maker<B> = Arc<dyn Fn(Position, usize) -> Result<B> + Send + Sync>;

/// An iterator of batches that goes through a [`Dataset`] again and again.
///
/// ```
/// use consort::train::DataLoader;
/// use consort::{Device, Tensor};
///
/// let collate = |rows: Vec<[f32; 2]>, _: &_| Ok(Tensor::from_vec(rows.concat(), [rows.len(), 2], Device::default()));
/// let loader = DataLoader::new(vec![[1.0, 2.0]; 10], 4, collate)?.shuffle(7).epochs(2);
/// let sizes: consort::Result<Vec<usize>> = loader.map(|batch| Ok(batch?.shape()[0])).collect();
/// assert_eq!(sizes?, [4, 4, 2, 4, 4, 2]);
/// # Ok::<(), consort::Error>(())
/// ```
pub struct DataLoader<B> {
    make: Maker<B>,
    plan: Plan,
    position: Position,
    workers: usize,
    /// Started by the first batch that is asked for. The one at the front has the next.
    running: std::collections::VecDeque<Worker<B>>,
}

struct Worker<B> {
    /// The lock is never contended. It lets a loader be `Sync`.
    batches: Mutex<Receiver<Result<B>>>,
    thread: JoinHandle<()>,
}

impl<B: Send + 'static> DataLoader<B> {
    /// `collate` makes a batch of some examples. For random augmentation it gets a generator that belongs to the
    /// batch's position; the devices' default generators would depend on timing.
    ///
    /// # Errors
    ///
    /// If the data set is empty, or the batch size is 0.
    pub fn new<D: Dataset>(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Item>, &Generator) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        ensure!(!dataset.is_empty(), Invalid, "the data set is empty");
        ensure!(batch_size > 0, Invalid, "the batch size must be at least 1");
        let position = Position { epoch: 0, offset: 0, examples: dataset.len(), shuffle: None };
        let make = move |at: Position, size: usize| {
            let key = Generator::stream(at.shuffle.unwrap_or(0), at.epoch).next_seed();
            let index = |place| if at.shuffle.is_some() { shuffled(place, at.examples, key) } else { place };
            let items = (at.offset..at.offset + size).map(|place| dataset.get(index(place))).collect::<Result<_>>()?;
            collate(items, &Generator::stream(!key, at.offset as u64))
        };
        let plan = Plan { batch_size, drop_last: false, epochs: u64::MAX };
        Ok(Self { make: Arc::new(make), plan, position, workers: 1, running: Default::default() })
    }

    /// Takes each pass in an order of its own, which the seed decides.
    #[must_use]
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.stop();
        self.position.shuffle = Some(seed);
        self
    }

    /// Ends after this many passes; never, unless set.
    #[must_use]
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.stop();
        self.plan.epochs = epochs;
        self
    }

    /// Leaves out the short batch at the end of a pass.
    ///
    /// # Errors
    ///
    /// If that is the only one.
    pub fn drop_last(mut self) -> Result<Self> {
        let (examples, size) = (self.position.examples, self.plan.batch_size);
        ensure!(examples >= size, Invalid, "{examples} examples do not fill one batch of {size}");
        self.stop();
        self.plan.drop_last = true;
        Ok(self)
    }

    /// How many threads make batches, up to 256; one, unless set. With none, each is made when it is asked for.
    #[must_use]
    pub fn workers(mut self, workers: usize) -> Self {
        self.stop();
        self.workers = workers.min(MAX_WORKERS);
        self
    }

    /// How many batches a whole pass has.
    pub fn batches_per_epoch(&self) -> usize {
        let (examples, size) = (self.position.examples, self.plan.batch_size);
        if self.plan.drop_last { examples / size } else { examples.div_ceil(size) }
    }

    /// The position after the batches that have been handed out, whatever has been made ahead.
    pub fn position(&self) -> Position {
        self.position
    }

    /// Goes on from a position. The batch size may differ from what it was then.
    ///
    /// # Errors
    ///
    /// If the position is in a data set of another size, or in another order.
    pub fn seek(&mut self, position: Position) -> Result<()> {
        let (then, now) = (position.examples, self.position.examples);
        ensure!(
            then == now && position.offset <= now,
            Invalid,
            "the position is among {then} examples, but there are {now}"
        );
        let order = |at: Position| at.shuffle.map_or("unshuffled".into(), |seed| format!("shuffled with seed {seed}"));
        let (then, now) = (order(position), order(self.position));
        ensure!(then == now, Invalid, "the position is in data that was {then}, but now it is {now}");
        self.stop();
        self.position = position;
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        fork::watch();
        for number in 0..self.workers {
            let (make, plan, from, workers) = (self.make.clone(), self.plan, self.position, self.workers);
            let (sender, batches) = mpsc::sync_channel(AHEAD);
            let thread = std::thread::Builder::new().name(format!("loader-{number}")).spawn(move || {
                let all = std::iter::successors(plan.next(from), |&(.., after)| plan.next(after));
                let _ = all
                    .skip(number)
                    .step_by(workers)
                    .try_for_each(|(at, size, _)| sender.send(guarded(&make, at, size)));
            });
            let thread = thread.map_err(|cause| error!(Engine, "cannot start a thread to load data: {cause}"));
            let thread = thread.inspect_err(|_| self.stop())?;
            self.running.push_back(Worker { batches: batches.into(), thread });
        }
        Ok(())
    }
}

impl<B> DataLoader<B> {
    fn stop(&mut self) {
        if fork::is_child() {
            return std::mem::forget(std::mem::take(&mut self.running));
        }
        // A worker ends when nobody takes its batches.
        let threads: Vec<_> = self.running.drain(..).map(|worker| worker.thread).collect();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

fn guarded<B>(make: &Maker<B>, at: Position, size: usize) -> Result<B> {
    catch_unwind(AssertUnwindSafe(|| make(at, size)))
        .unwrap_or_else(|panic| Err(Error::from_panic(ErrorKind::Invalid, "the data set or its collation", &*panic)))
}

/// Where a permutation of `0..len` takes `place`: a Feistel network, applied until it lands in range. It needs no
/// memory, and a checkpoint's position relies on it never changing.
fn shuffled(place: usize, len: usize, key: u64) -> usize {
    let half = (usize::BITS - (len - 1).leading_zeros()).div_ceil(2).max(4);
    let (mask, mut value) = ((1u64 << half) - 1, place as u64);
    loop {
        for round in 0..SHUFFLE_ROUNDS {
            let [[noise], ..] = philox::blocks(key, round, value & mask);
            value = (value & mask) << half | (value >> half ^ u64::from(noise)) & mask;
        }
        if value < len as u64 {
            return value as usize;
        }
    }
}

impl<B: Send + 'static> Iterator for DataLoader<B> {
    /// A batch that fails is an error in its place, and the next one follows.
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let (at, size, after) = self.plan.next(self.position)?;
        if self.running.is_empty()
            && let Err(error) = self.start()
        {
            return Some(Err(error));
        }
        self.position = after;
        if let Err(error) = fork::check() {
            return Some(Err(error));
        }
        let Some(worker) = self.running.pop_front() else { return Some(guarded(&self.make, at, size)) };
        let batch =
            worker.batches.lock().recv().unwrap_or_else(|_| Err(error!(Engine, "a thread that loads data has ended")));
        self.running.push_back(worker);
        Some(batch)
    }
}

impl<B> Drop for DataLoader<B> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<B> fmt::Debug for DataLoader<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DataLoader").field("plan", &self.plan).field("position", &self.position).finish_non_exhaustive()
    }
}
