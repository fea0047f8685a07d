//! Batches from examples that can only be read in order, made ahead of time on another thread.

use std::fmt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::order::{POOL_BATCHES, by_length};
use super::shuffle_buffer::{Cursor, Examples, ShuffleBuffer};
use super::{AHEAD, guarded};
use crate::actors::fork;
use crate::error::{ensure, error};
use crate::{Generator, Result};

/// How far a [`StreamLoader`] has got, for a checkpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StreamPosition {
    /// The passes over the stream that are complete.
    pub epoch: u64,
    /// The examples of the next pass that have been handed out.
    pub offset: u64,
    /// The start of the next batch's pool, which is the run of batches that are sorted by length together.
    pool: Cursor,
    /// The seed and the size of the buffer.
    shuffle: Option<(u64, usize)>,
    /// The batch size, if batches are grouped by length.
    grouped: Option<usize>,
}

/// An iterator of batches from a stream, such as the lines of a file that is larger than memory.
///
/// It resumes exactly if the stream gives the same examples again. For that it opens the stream anew, and passes over
/// what it no longer needs with [`Iterator::nth`], which a stream that can seek should implement.
///
/// ```
/// use consort::train::StreamLoader;
/// use consort::{Device, Tensor};
///
/// let open = |_epoch| Ok((0..10i64).map(Ok));
/// let collate = |rows: Vec<i64>, _: &_| Ok(Tensor::from_slice(&rows, [rows.len()], Device::default()));
/// let mut loader = StreamLoader::new(open, 4, collate)?.shuffle(7, 1000).epochs(1);
/// loader.next().unwrap()?;
/// let position = loader.position();
/// let second = loader.next().unwrap()?;
/// loader.seek(position)?;
/// assert_eq!(loader.next().unwrap()?.to_vec::<i64>()?, second.to_vec::<i64>()?);
/// # Ok::<(), consort::Error>(())
/// ```
pub struct StreamLoader<T, B> {
    recipe: Recipe<T, B>,
    position: StreamPosition,
    /// Started by the first batch that is asked for. The lock is never contended; it lets a loader be `Sync`.
    batches: Option<Mutex<Receiver<Message<B>>>>,
}

/// A batch, and the position after it; or why the stream cannot go on.
type Message<B> = Result<(Result<B>, StreamPosition)>;
type Collate<T, B> = dyn Fn(Vec<T>, &Generator) -> Result<B> + Send + Sync;
type Length<T> = dyn Fn(&T) -> usize + Send + Sync;

struct Recipe<T, B> {
    open: Arc<dyn Fn(u64) -> Result<Examples<T>> + Send + Sync>,
    collate: Arc<Collate<T, B>>,
    length: Option<Arc<Length<T>>>,
    batch_size: usize,
    drop_last: bool,
    epochs: u64,
}

impl<T: 'static, B: Send + 'static> StreamLoader<T, B> {
    /// `open` gives the examples of the pass with a number, from its start. `collate` is as for a
    /// [`DataLoader`](super::DataLoader::new).
    ///
    /// # Errors
    ///
    /// If the batch size is 0.
    pub fn new<I: IntoIterator<Item = Result<T>, IntoIter: 'static>>(
        open: impl Fn(u64) -> Result<I> + Send + Sync + 'static,
        batch_size: usize,
        collate: impl Fn(Vec<T>, &Generator) -> Result<B> + Send + Sync + 'static,
    ) -> Result<Self> {
        ensure!(batch_size > 0, Invalid, "the batch size must be at least 1");
        let open = Arc::new(move |epoch| Ok(Box::new(open(epoch)?.into_iter()) as Examples<T>));
        let recipe =
            Recipe { open, collate: Arc::new(collate), length: None, batch_size, drop_last: false, epochs: u64::MAX };
        Ok(Self { recipe, position: StreamPosition::default(), batches: None })
    }

    /// Holds this many examples in a buffer, and hands out one of them at random for each that it reads. Each pass has an
    /// order of its own, which the seed decides.
    #[must_use]
    pub fn shuffle(mut self, seed: u64, buffer: usize) -> Self {
        self.position.shuffle = Some((seed, buffer.max(1)));
        Self { batches: None, ..self }
    }

    /// Puts examples of like length in a batch, as a [`DataLoader`](super::DataLoader::group_by_length) does.
    #[must_use]
    pub fn group_by_length(mut self, length: impl Fn(&T) -> usize + Send + Sync + 'static) -> Self {
        self.recipe.length = Some(Arc::new(length));
        self.position.grouped = Some(self.recipe.batch_size);
        Self { batches: None, ..self }
    }

    /// Ends after this many passes; never, unless set.
    #[must_use]
    pub fn epochs(mut self, epochs: u64) -> Self {
        self.recipe.epochs = epochs;
        Self { batches: None, ..self }
    }

    /// Leaves out the short batch at the end of a pass.
    #[must_use]
    pub fn drop_last(mut self) -> Self {
        self.recipe.drop_last = true;
        Self { batches: None, ..self }
    }

    /// The position after the batches that have been handed out, whatever has been made ahead.
    pub fn position(&self) -> StreamPosition {
        self.position
    }

    /// Goes on from a position. The batch size may differ from what it was then, unless batches are grouped by length.
    ///
    /// # Errors
    ///
    /// If the stream was shuffled or grouped in another way. One that has become too short is an error of the next batch.
    pub fn seek(&mut self, position: StreamPosition) -> Result<()> {
        let order = |at: StreamPosition| {
            let shuffle = at.shuffle.map(|(seed, buffer)| format!("shuffled with seed {seed} in a buffer of {buffer}"));
            let grouping = at.grouped.map(|size| format!(" and grouped by length in batches of {size}"));
            shuffle.unwrap_or("unshuffled".into()) + &grouping.unwrap_or_default()
        };
        let (then, now) = (order(position), order(self.position));
        ensure!(then == now, Invalid, "the position is in a stream that was {then}, but now it is {now}");
        self.position = position;
        self.batches = None;
        Ok(())
    }

    /// The thread ends when nobody takes its batches. It is never waited for, since its stream may be blocked.
    fn start(&self) -> Result<Receiver<Message<B>>> {
        fork::watch();
        let Recipe { open, collate, length, .. } = &self.recipe;
        let recipe = Recipe { open: open.clone(), collate: collate.clone(), length: length.clone(), ..self.recipe };
        let from = self.position;
        let (sender, batches) = mpsc::sync_channel(AHEAD);
        let thread = std::thread::Builder::new().name("stream".into()).spawn(move || {
            if let Err(error) = guarded(|| recipe.send_all(from, &sender)) {
                let _ = sender.send(Err(error));
            }
        });
        thread.map(|_| batches).map_err(|cause| error!(Engine, "cannot start a thread to load data: {cause}"))
    }
}

impl<T, B> Recipe<T, B> {
    fn send_all(&self, mut at: StreamPosition, sender: &SyncSender<Message<B>>) -> Result<()> {
        while at.epoch < self.epochs {
            let (seed, capacity) = at.shuffle.unwrap_or((0, 1));
            let key = Generator::stream(seed, at.epoch).next_seed();
            let mut buffer = ShuffleBuffer::new((self.open)(at.epoch)?, capacity, key, at.pool)?;
            let next_pass = StreamPosition { epoch: at.epoch + 1, offset: 0, pool: Cursor::default(), ..at };
            let is_at_start = at.offset == 0;
            // A batch waits for the next, since the position after a pass's last batch is the start of the next pass.
            let mut held = None;
            while !buffer.is_empty() {
                let start = buffer.cursor;
                let order_key = at.shuffle.map(|_| Generator::mix(!key, start.taken));
                let mut examples = self.pool(&mut buffer, order_key);
                examples.drain(..examples.len().min(at.offset.saturating_sub(start.taken) as usize));
                let mut examples = examples.into_iter();
                while examples.len() > 0 {
                    let rows: Vec<Result<T>> = examples.by_ref().take(self.batch_size).collect();
                    let generator = Generator::stream(!key, at.offset);
                    at.offset += rows.len() as u64;
                    at.pool = if examples.len() > 0 { start } else { buffer.cursor };
                    let batch = guarded(|| (self.collate)(rows.into_iter().collect::<Result<_>>()?, &generator));
                    if held.replace((batch, at)).is_some_and(|earlier| sender.send(Ok(earlier)).is_err()) {
                        return Ok(());
                    }
                }
            }
            let has_batches = held.is_some() || !is_at_start;
            ensure!(has_batches, Invalid, "pass {} of the stream has too few examples for a batch", at.epoch);
            if held.is_some_and(|(last, _)| sender.send(Ok((last, next_pass))).is_err()) {
                return Ok(());
            }
            at = next_pass;
        }
        Ok(())
    }

    /// The examples of the next batch, or of the next run of batches that are sorted together.
    fn pool(&self, buffer: &mut ShuffleBuffer<T>, key: Option<u64>) -> Vec<Result<T>> {
        let batches = if self.length.is_some() { POOL_BATCHES } else { 1 };
        let mut examples: Vec<Result<T>> = buffer.take(self.batch_size.saturating_mul(batches)).collect();
        if self.drop_last {
            examples.truncate(examples.len() - examples.len() % self.batch_size);
        }
        let Some(length) = &self.length else { return examples };
        let lengths: Vec<usize> = examples.iter().map(|example| example.as_ref().map_or(0, &**length)).collect();
        let mut examples: Vec<_> = examples.into_iter().map(Some).collect();
        by_length(&lengths, self.batch_size, key).into_iter().filter_map(|member| examples[member].take()).collect()
    }
}

impl<T: 'static, B: Send + 'static> Iterator for StreamLoader<T, B> {
    /// A batch that has a bad example is an error in its place, and the next one follows. If the stream cannot be opened or
    /// resumed, or panics, that error is the last item. A [`seek`](StreamLoader::seek) starts it again.
    type Item = Result<B>;

    fn next(&mut self) -> Option<Result<B>> {
        let batches = fork::check().and_then(|()| self.batches.take().map_or_else(|| self.start().map(Mutex::new), Ok));
        let message = match batches {
            Ok(batches) => self.batches.insert(batches).get_mut().recv().ok()?,
            Err(error) => Err(error),
        };
        Some(message.and_then(|(batch, after)| {
            self.position = after;
            batch
        }))
    }
}

impl<T, B> fmt::Debug for StreamLoader<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamLoader").field("position", &self.position).finish_non_exhaustive()
    }
}
