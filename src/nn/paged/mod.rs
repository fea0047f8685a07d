//! A cache of keys and values for many sequences at once, in pages that they can share.
//!
//! The `table` knows which tokens each page holds, `storage` has the tensors, and a `step` is one pass of a model.

mod step;
mod storage;
mod table;

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::step::PagedStep;
use self::storage::Storage;
use self::table::PageTable;
use crate::error::ensure;
use crate::ops::PAGE_TOKENS;
use crate::{DType, Device, Error, ErrorKind, Priority, Result};

/// The cache grows by a quarter, and by at least this many pages.
const LEAST_GROWTH: usize = 16;

/// The shape and the limits of a [`PagedKvCache`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PagedKvOptions {
    layers: usize,
    heads: usize,
    width: usize,
    dtype: DType,
    max_bytes: usize,
    retained_tokens: usize,
}

impl PagedKvOptions {
    /// For a model with so many layers, each with so many heads of keys and of values, of this width.
    pub fn new(layers: usize, heads: usize, width: usize) -> Self {
        Self {
            layers,
            heads,
            width,
            dtype: DType::F32,
            max_bytes: 4usize.saturating_mul(1 << 30),
            retained_tokens: 8192,
        }
    }

    /// What keys and values are stored as; `f32`, unless set.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The most memory that the cache grows to; 4 GiB, unless set.
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    /// How many tokens of sequences that have ended are kept for later ones that start alike; 8,192, unless set.
    pub fn retained_tokens(self, retained_tokens: usize) -> Self {
        Self { retained_tokens, ..self }
    }

    /// The most tokens that the cache can hold.
    pub fn max_tokens(&self) -> usize {
        self.max_bytes / self.token_bytes().max(1) / PAGE_TOKENS * PAGE_TOKENS
    }

    fn token_bytes(&self) -> usize {
        [self.layers, self.heads, self.width].into_iter().fold(2 * self.dtype.size(), usize::saturating_mul)
    }
}

/// The keys and values of many sequences, in pages of 16 tokens. It takes memory as it needs it.
///
/// - Sequences that start with the same tokens share those pages, and compute them once.
/// - When there is no room, the least urgent sequence is *set aside*: it loses its pages, and its tokens are pending again.
/// - A step that fails costs no sequence its earlier tokens.
///
/// ```
/// use consort::nn::{PagedKvCache, PagedKvOptions};
/// use consort::{Device, Priority, Tensor};
///
/// let mut cache = PagedKvCache::new(PagedKvOptions::new(1, 2, 8), Device::default())?;
/// let sequences = [&[5, 6, 7][..], &[9]].map(|prompt| cache.sequence(prompt, Priority::Normal, 0));
///
/// let mut step = cache.step();
/// for sequence in &sequences {
///     step.add(sequence, 256)?;
/// }
/// assert_eq!((step.tokens(), &step.positions()[..]), (&[5, 6, 7, 9][..], &[0, 1, 2, 0][..]));
/// let [query, key, value] = [(); 3].map(|()| Tensor::randn([4, 2, 8], Device::default()));
/// step.attend(0, [&query, &key, &value], 8f64.powf(-0.5), None).wait()?;
/// step.commit()?;
/// assert_eq!(sequences[0].pending(), 0);
/// # Ok::<(), consort::Error>(())
/// ```
pub struct PagedKvCache {
    storage: Storage,
    table: Arc<Mutex<PageTable>>,
    /// Why the device refused it more pages for a sequence of this priority. It asks again only for a more urgent one, for
    /// one that does not fit alone, or after it has been trimmed.
    refusal: Option<(Priority, Error)>,
}

/// What a [`PagedKvCache`] holds. Tokens are counted in whole pages, and shared ones once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct PagedKvStatus {
    /// The tokens of open sequences.
    pub used_tokens: usize,
    /// The tokens that are kept only because a later sequence may start with them.
    pub retained_tokens: usize,
    /// The memory that it has taken.
    pub bytes: usize,
    /// How many times a sequence has been set aside.
    pub set_aside: u64,
}

impl PagedKvCache {
    /// An empty cache.
    ///
    /// # Errors
    ///
    /// If the dtype is not a float, a size is 0, or the limit has no room for one page.
    pub fn new(options: PagedKvOptions, device: Device) -> Result<Self> {
        ensure!(options.dtype.is_float(), DType, "keys and values must be floats, not {}", options.dtype);
        ensure!(options.token_bytes() > 0, Invalid, "a cache needs at least one layer, one head and one feature");
        let page_bytes = options.token_bytes().saturating_mul(PAGE_TOKENS);
        ensure!(
            options.max_tokens() > 0,
            Invalid,
            "a cache of {} bytes has no room for a page of {page_bytes}",
            options.max_bytes
        );
        let table = PageTable::new(options.retained_tokens / PAGE_TOKENS);
        Ok(Self {
            storage: Storage { options, device, layers: Vec::new() },
            table: Arc::new(table.into()),
            refusal: None,
        })
    }

    /// Opens a sequence. Its tokens are pending, but for those that the cache holds already. Among those of one priority, the older is the more urgent.
    ///
    /// Only sequences of one `namespace` share pages. Give each set of weights its own.
    pub fn sequence(&self, tokens: &[u32], priority: Priority, namespace: u64) -> KvSequence {
        KvSequence { number: self.table.lock().open(tokens, priority, namespace), table: self.table.clone() }
    }

    /// Begins a pass of the model.
    pub fn step(&mut self) -> PagedStep<'_> {
        PagedStep::new(self)
    }

    /// What it holds now.
    pub fn status(&self) -> PagedKvStatus {
        let table = self.table.lock();
        PagedKvStatus {
            used_tokens: table.used_pages() * PAGE_TOKENS,
            retained_tokens: table.retained_pages() * PAGE_TOKENS,
            bytes: table.capacity() * PAGE_TOKENS * self.storage.options.token_bytes(),
            set_aside: table.set_aside,
        }
    }

    /// Forgets all but the most recent `retained_tokens` of sequences that have ended. If half of its memory is then
    /// unused, it gives that back, and waits for the device.
    ///
    /// # Errors
    ///
    /// If the device has no room to move the pages. The sequences are intact.
    pub fn trim(&mut self, retained_tokens: usize) -> Result<()> {
        self.refusal = None;
        let mut table = self.table.lock();
        table.retain_at_most(retained_tokens / PAGE_TOKENS);
        let held = table.capacity() - table.free_pages();
        let capacity = if held == 0 { 0 } else { held + LEAST_GROWTH };
        if 2 * capacity > table.capacity() {
            return Ok(());
        }
        let moves = table.moves(capacity);
        drop(table);
        self.storage.copy(&moves)?;
        self.table.lock().shrink(capacity, &moves);
        self.storage.resize(capacity)
    }

    /// Sets every sequence aside, and gives all its memory back.
    pub fn clear(&mut self) {
        let mut table = self.table.lock();
        table.clear();
        table.shrink(0, &[]);
        drop(table);
        self.storage.layers.clear();
        self.refusal = None;
    }

    /// Gives a sequence pages for all its tokens, and returns whether it could. The `spared` ones are not set aside.
    fn make_room(&mut self, number: u64, spared: &[u64]) -> Result<bool> {
        let tokens = self.table.lock().sequence(number).tokens.len();
        let most = self.storage.options.max_tokens();
        ensure!(tokens <= most, OutOfMemory, "a sequence of {tokens} tokens does not fit in a cache of {most}");
        self.grow_for(number)?;
        let mut table = self.table.lock();
        while !table.allocate(number) {
            if table.set_aside_for(number, |other| spared.contains(&other)) {
                continue;
            }
            if !table.is_alone(number) {
                return Ok(false);
            }
            drop(table);
            self.refusal = None;
            self.grow_for(number)?;
            let has_room = self.table.lock().allocate(number);
            let cause = self.refusal.as_ref().map_or("", |(_, cause)| cause.message());
            ensure!(has_room, OutOfMemory, "the cache cannot grow to {tokens} tokens: {cause}");
            break;
        }
        Ok(true)
    }

    /// Grows, as far as it may, if there are too few free pages for a sequence.
    fn grow_for(&mut self, number: u64) -> Result<()> {
        let mut table = self.table.lock();
        let old = table.capacity();
        let priority = table.sequence(number).priority;
        let missing = table.missing_pages(number).saturating_sub(table.free_pages());
        drop(table);
        let most = self.storage.options.max_tokens() / PAGE_TOKENS;
        if missing == 0 || old == most || self.refusal.as_ref().is_some_and(|(refused, _)| priority <= *refused) {
            return Ok(());
        }
        for added in [missing.max(old / 4).max(LEAST_GROWTH), missing] {
            let capacity = (old + added).min(most);
            match self.storage.resize(capacity) {
                Ok(()) => {
                    self.table.lock().grow(capacity);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::OutOfMemory => self.refusal = Some((priority, error)),
                Err(error) => return Err(error),
            }
        }
        // Layers that have grown would keep memory from the model's other tensors. If they cannot shrink, they still work.
        drop(self.storage.resize(old));
        Ok(())
    }
}

impl fmt::Debug for PagedKvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PagedKvCache").field(&self.storage.options).field(&self.status()).finish()
    }
}

/// The tokens of one text in a [`PagedKvCache`]. Dropping it frees its pages, or retains them for others.
pub struct KvSequence {
    table: Arc<Mutex<PageTable>>,
    number: u64,
}

impl KvSequence {
    /// Adds tokens, which are pending until a step has read them.
    pub fn extend(&mut self, tokens: &[u32]) {
        self.table.lock().sequence(self.number).tokens.extend(tokens);
    }

    /// How many of the last tokens have no keys and values in the cache.
    pub fn pending(&self) -> usize {
        let mut table = self.table.lock();
        let sequence = table.sequence(self.number);
        sequence.tokens.len() - sequence.cached
    }
}

impl Drop for KvSequence {
    fn drop(&mut self) {
        self.table.lock().close(self.number);
    }
}

impl fmt::Debug for KvSequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvSequence").field("pending", &self.pending()).finish_non_exhaustive()
    }
}
