//! Batches from a data set, shuffled and made ahead of time on other threads.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::order::Order;
use super::{AHEAD, guarded};
use crate::actors::fork;
use crate::error::{ensure, error};
use crate::train::{Portion, RankShare};
use crate::{Generator, Result};

const MAX_WORKERS: usize = 256;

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
    /// A checksum of the weights and the lengths that decide the order, if there are any.
    #[serde(default)]
    sampling: Option<u32>,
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

/// Makes a batch of the examples with these numbers.
type Collate<B> = dyn Fn(Vec<usize>, &Generator) -> Result<B> + Send + Sync;

/// Makes the batch of `size` examples at a position.
fn make<B>(collate: &Collate<B>, order: &Order, at: Position, size: usize) -> Result<B> {
    let key = Generator::stream(at.shuffle.unwrap_or(0), at.epoch).next_seed();
    let indices = order.indices(at.offset..at.offset + size, at.examples, key, at.shuffle.is_some());
    guarded(|| collate(indices, &Generator::stream(!key, at.offset as u64)))
}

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
    collate: Arc<Collate<B>>,
    order: Order,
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
        let position = Position { epoch: 0, offset: 0, examples: dataset.len(), shuffle: None, sampling: None };
        let collate = Arc::new(move |indices: Vec<usize>, generator: &Generator| {
            collate(indices.into_iter().map(|index| dataset.get(index)).collect::<Result<_>>()?, generator)
        });
        let plan = Plan { batch_size, drop_last: false, epochs: u64::MAX };
        Ok(Self { collate, order: Order::default(), plan, position, workers: 1, running: Default::default() })
    }

    /// Takes each pass in an order of its own, which the seed decides.
    #[must_use]
    pub fn shuffle(mut self, seed: u64) -> Self {
        self.stop();
        self.position.shuffle = Some(seed);
        self
    }

    /// Draws each example of a pass at random, with replacement, in proportion to its weight. A pass stays as long as the
    /// data set. The seed is that of [`shuffle`](Self::shuffle), or else 0.
    ///
    /// # Errors
    ///
    /// Unless there is a weight for each example, none is negative, and their sum is finite and above 0.
    pub fn weighted(mut self, weights: &[f64]) -> Result<Self> {
        self.stop();
        self.order.set_weights(weights, self.position.examples)?;
        self.position.sampling = self.order.checksum();
        Ok(self)
    }

    /// Puts examples of like length in a batch, so that it needs little padding. Each run of 50 batches is sorted by length
    /// and cut again; if the loader shuffles, those batches then come in random order.
    ///
    /// # Errors
    ///
    /// Unless there is a length for each example.
    pub fn group_by_length(mut self, lengths: Vec<usize>) -> Result<Self> {
        let (given, examples) = (lengths.len(), self.position.examples);
        ensure!(given == examples, Invalid, "there are {given} lengths for {examples} examples");
        self.stop();
        self.order.set_lengths(lengths, self.plan.batch_size);
        self.position.sampling = self.order.checksum();
        Ok(self)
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

    /// Has this rank fetch and collate only its own rows of each batch. Every rank needs the same data set and settings.
    /// Each gets random numbers of its own for collating, so augmentation depends on the ranks.
    #[must_use]
    pub fn portions(self, share: RankShare) -> DataLoader<Portion<B>> {
        let whole = self.collate.clone();
        let collate = Arc::new(move |indices: Vec<usize>, generator: &Generator| {
            share.load(indices.len(), |rows| match rows.start {
                0 => whole(indices[rows].to_vec(), generator),
                start => whole(indices[rows].to_vec(), &Generator::stream(generator.next_seed(), start as u64)),
            })
        });
        let Self { plan, position, workers, .. } = self;
        DataLoader { collate, order: self.order.clone(), plan, position, workers, running: Default::default() }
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

    /// Goes on from a position. The batch size may differ from what it was then, unless batches are grouped by length.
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
        ensure!(
            position.sampling == self.position.sampling,
            Invalid,
            "the position is in data with other weights or lengths, or grouped in batches of another size"
        );
        self.stop();
        self.position = position;
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        fork::watch();
        for number in 0..self.workers {
            let Self { plan, position: from, workers, .. } = *self;
            let collate = self.collate.clone();
            let order = self.order.clone();
            let (sender, batches) = mpsc::sync_channel(AHEAD);
            let thread = std::thread::Builder::new().name(format!("loader-{number}")).spawn(move || {
                let all = std::iter::successors(plan.next(from), |&(.., after)| plan.next(after));
                let _ = all
                    .skip(number)
                    .step_by(workers)
                    .try_for_each(|(at, size, _)| sender.send(make(&*collate, &order, at, size)));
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

impl<B: Send + 'static> Iterator for DataLoader<B> {
    /// A batch that fails is an error in its place, and the next one follows.
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let (at, size, after) = self.plan.next(self.position)?;
        let _span = tracing::debug_span!("load_batch").entered();
        if self.running.is_empty()
            && let Err(error) = self.start()
        {
            return Some(Err(error));
        }
        self.position = after;
        if let Err(error) = fork::check() {
            return Some(Err(error));
        }
        let Some(worker) = self.running.pop_front() else { return Some(make(&*self.collate, &self.order, at, size)) };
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
