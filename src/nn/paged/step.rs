//! One pass of a model over the new tokens of several sequences.

use std::collections::HashSet;
use std::sync::Arc;

use super::table::Prefix;
use super::{KvSequence, PagedKvCache};
use crate::error::ensure;
use crate::ops::{PAGE_TOKENS, PagedOp, PagedSequence};
use crate::tensor::operation;
use crate::{Result, Tensor};

/// The tokens that one pass of a model reads, from [`PagedKvCache::step`].
///
/// [`add`](Self::add) the sequences, the most urgent first; call [`attend`](Self::attend) in each layer; then
/// [`commit`](Self::commit). If it is dropped instead, as after a failure, its tokens stay pending and nothing else is lost.
#[derive(Debug)]
pub struct PagedStep<'a> {
    cache: &'a mut PagedKvCache,
    /// The numbers of its sequences, which the borrow keeps open.
    numbers: Vec<u64>,
    sequences: Vec<PagedSequence>,
    tokens: Vec<u32>,
    /// The first page that each sequence is about to fill.
    begun: HashSet<Prefix>,
    /// A sequence has found no room, so less urgent ones must not take any.
    is_full: bool,
    indices: Option<Indices>,
    /// One for each layer that has been written.
    receipts: Vec<Option<Tensor>>,
}

/// What the operations of all layers share.
#[derive(Debug)]
struct Indices {
    sequences: Arc<[PagedSequence]>,
    table: Tensor,
    /// Where the new keys go, and then the new values.
    rows: Tensor,
}

impl<'a> PagedStep<'a> {
    pub(super) fn new(cache: &'a mut PagedKvCache) -> Self {
        Self {
            receipts: vec![None; cache.storage.options.layers],
            cache,
            numbers: Vec::new(),
            sequences: Vec::new(),
            tokens: Vec::new(),
            begun: HashSet::new(),
            is_full: false,
            indices: None,
        }
    }

    /// Adds at most so many of a sequence's pending tokens, and returns how many. It first takes over the pages that hold
    /// its next tokens already. If it needs room, the cache grows, which waits for the device; or else less urgent
    /// sequences are set aside.
    ///
    /// It adds none if more urgent sequences leave no room, or if another in this step is about to compute the same page.
    ///
    /// # Errors
    ///
    /// [`OutOfMemory`](crate::ErrorKind::OutOfMemory), if the sequence does not fit even alone.
    pub fn add(&mut self, sequence: &'a KvSequence, most: usize) -> Result<usize> {
        let number = sequence.number;
        ensure!(Arc::ptr_eq(&sequence.table, &self.cache.table), Invalid, "the sequence is another cache's");
        ensure!(!self.numbers.contains(&number), Invalid, "the sequence is in this step already");
        ensure!(self.indices.is_none(), Invalid, "a sequence cannot join a step after its first layer");
        let mut table = self.cache.table.lock();
        table.share(number);
        let prefix = table.next_prefix(number);
        let needs_room = table.missing_pages(number) > 0;
        drop(table);
        let count = sequence.pending().min(most);
        let is_duplicate = prefix.is_some_and(|prefix| self.begun.contains(&prefix));
        if count == 0 || is_duplicate || (needs_room && self.is_full) {
            return Ok(0);
        }
        if needs_room && !self.cache.make_room(number, &self.numbers)? {
            self.is_full = true;
            return Ok(0);
        }
        let mut table = self.cache.table.lock();
        let own = table.sequence(number);
        self.tokens.extend(&own.tokens[own.cached..][..count]);
        self.sequences.push(PagedSequence { queries: count, keys: own.cached + count });
        self.numbers.push(number);
        self.begun.extend(prefix);
        Ok(count)
    }

    /// The tokens that have been added, in that order.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The position of each in its own sequence.
    pub fn positions(&self) -> Vec<usize> {
        self.sequences.iter().flat_map(|sequence| sequence.keys - sequence.queries..sequence.keys).collect()
    }

    /// Stores one layer's new keys and values, and gives each token's causal attention over its own sequence.
    ///
    /// The operands are `[tokens, heads, width]`, and so is the result; the queries may have a multiple of the cache's
    /// heads. Scores are multiplied by `scale`. With a `window`, a token sees only so many, itself included. There is no
    /// gradient.
    #[track_caller]
    pub fn attend(
        &mut self,
        layer: usize,
        [query, key, value]: [&Tensor; 3],
        scale: f64,
        window: Option<usize>,
    ) -> Tensor {
        operation("paged attention", &[query, key, value], || {
            let options = self.cache.storage.options;
            let shape = [self.tokens.len(), options.heads, options.width];
            ensure!(layer < options.layers, Index, "the cache has {} layers, and no layer {layer}", options.layers);
            ensure!(shape[0] > 0, Invalid, "the step has no tokens");
            ensure!(window != Some(0), Invalid, "a window must hold at least one token");
            ensure!([key.dims()?, value.dims()?] == [shape; 2], Shape, "keys and values must be {shape:?}");
            let indices = self.indices.take().unwrap_or_else(|| self.build_indices());
            let Indices { sequences, table, rows } = self.indices.insert(indices);

            let new = Tensor::cat(&[key.detach(), value.detach()], 0).cast(options.dtype).flatten(0, 1);
            let storage = &mut self.cache.storage;
            let receipt = self.receipts[layer].insert(storage.layers[layer].scatter_rows(rows, &new)?);
            let settings = PagedOp { sequences: sequences.clone(), scale: scale as f32, window };
            Ok(query.detach().paged_attention(&storage.pages(layer)?, table, receipt, settings))
        })
    }

    fn build_indices(&self) -> Indices {
        let storage = &self.cache.storage;
        let most_pages = self.sequences.iter().map(|own| own.keys.div_ceil(PAGE_TOKENS)).max().unwrap_or(0);
        let mut table = Vec::new();
        let mut first_rows = Vec::new();
        let mut pages = self.cache.table.lock();
        for (&number, own) in self.numbers.iter().zip(&self.sequences) {
            let pages = &pages.sequence(number).pages;
            table.push(own.keys);
            table.extend(pages.iter().copied().chain(std::iter::repeat(0)).take(most_pages));
            let positions = own.keys - own.queries..own.keys;
            first_rows.extend(positions.map(|position| storage.first_row(pages[position / PAGE_TOKENS], position)));
        }
        drop(pages);
        let heads = storage.options.heads;
        let rows_in = |heads: std::ops::Range<usize>| {
            first_rows.iter().flat_map(move |first| heads.clone().map(move |head| first + head * PAGE_TOKENS))
        };
        Indices {
            sequences: self.sequences.as_slice().into(),
            table: storage.indices(table).reshape([self.sequences.len(), 1 + most_pages]),
            rows: storage.indices(rows_in(0..heads).chain(rows_in(heads..2 * heads))),
        }
    }

    /// Waits until every layer has stored its keys and values. The tokens are then no longer pending, and other sequences
    /// can share them.
    ///
    /// # Errors
    ///
    /// If a layer was left out or has failed. The tokens then stay pending.
    pub fn commit(self) -> Result<()> {
        if self.tokens.is_empty() {
            return Ok(());
        }
        let receipts: Vec<Tensor> = self.receipts.iter().flatten().cloned().collect();
        let layers = self.receipts.len();
        ensure!(
            receipts.len() == layers,
            Invalid,
            "only {} of the {layers} layers have stored the tokens",
            receipts.len()
        );
        Tensor::cat(&receipts, 0).wait()?;
        let mut table = self.cache.table.lock();
        self.numbers.iter().zip(&self.sequences).for_each(|(&number, own)| table.advance(number, own.queries));
        Ok(())
    }
}
