//! Attention over a paged cache. Keys and values are read in their pages, once for all the heads that share them.

use std::ops::Range;

use bytemuck::cast_slice;

use super::super::matrix::{self, Matrix, MatrixMut, with_float};
use super::super::pool;
use super::super::vectors::{Float, MAX_LANES, with_vectors};
use super::super::view::{Out, Scratch, View};
use super::BLOCK;
use super::decoding::{HEADS, Past};
use super::scores::exponentiate;
use crate::Result;
use crate::ops::{PAGE_TOKENS, PagedOp};

/// Some queries of one sequence, in the heads that share one key head.
struct Block<'a> {
    /// Their results, with a row for each token.
    out: MatrixMut<'a>,
    /// The first one's number among all the tokens.
    first_token: usize,
    /// Their positions in the sequence.
    positions: Range<usize>,
    key_head: usize,
    page_numbers: &'a [i64],
}

struct Problem<'a> {
    settings: &'a PagedOp,
    query: &'a [f32],
    pages: View<'a, 'a>,
    heads: usize,
    key_heads: usize,
    width: usize,
}

impl Problem<'_> {
    /// Query heads for each key head.
    fn sharing(&self) -> usize {
        self.heads / self.key_heads
    }

    /// From a head's keys to its values.
    fn values_offset(&self) -> usize {
        self.key_heads * PAGE_TOKENS * self.width
    }

    fn attend(&self, block: Block) -> Result<()> {
        let keys = self.settings.visible(block.positions.start).start..block.positions.end;
        let key_start = |key: usize| {
            let page = block.page_numbers[key / PAGE_TOKENS] as usize;
            ((2 * page * self.key_heads + block.key_head) * PAGE_TOKENS + key % PAGE_TOKENS) * self.width
        };
        let key_starts: Vec<usize> = keys.clone().map(key_start).collect();
        if block.positions.len() == 1 && self.width.is_multiple_of(MAX_LANES) {
            return with_float!(self.pages.dtype, T => self.attend_alone::<T>(block, &key_starts));
        }
        self.attend_by_products(block, keys, &key_starts)
    }

    /// For a block of one token.
    fn attend_alone<T: Float>(&self, mut block: Block, starts: &[usize]) -> Result<()> {
        let width = self.width;
        let keys = &cast_slice::<u8, T>(self.pages.bytes)[self.pages.layout.offset..];
        let past = Past { keys, values: &keys[self.values_offset()..], starts, width };
        let first_head = block.first_token * self.heads + block.key_head * self.sharing();
        let queries = &self.query[first_head * width..][..self.sharing() * width];
        let heads = self.sharing().div_ceil(self.sharing().div_ceil(HEADS));
        let mut scores = Scratch::new(heads * starts.len())?;
        for (queries, out) in queries.chunks(heads * width).zip(block.out.row(0).chunks_mut(heads * width)) {
            with_vectors!(cpu => past.attend(cpu, queries, self.settings.scale, &mut scores, out));
        }
        Ok(())
    }

    fn attend_by_products(&self, mut block: Block, keys: Range<usize>, key_starts: &[usize]) -> Result<()> {
        let Self { settings, pages, width, .. } = *self;
        let sharing = self.sharing();
        let rows = block.positions.len() * sharing;
        let head_of =
            |row: usize| (block.first_token + row / sharing) * self.heads + block.key_head * sharing + row % sharing;
        let query_starts: Vec<usize> = (0..rows).map(|row| head_of(row) * width).collect();
        let rows_from = |first: usize| {
            let bytes = &pages.bytes[(pages.layout.offset + first) * pages.dtype.size()..];
            Matrix::listed_in(bytes, pages.dtype, key_starts, width)
        };

        let mut weights = Scratch::new(rows * keys.len())?;
        let query = Matrix::listed(self.query, &query_starts, width);
        MatrixMut::dense(&mut weights, rows, keys.len()).product(query, rows_from(0).t(), settings.scale, false);
        let mut totals = Vec::with_capacity(rows);
        for (row, scores) in weights.chunks_mut(keys.len()).enumerate() {
            let seen = settings.visible(block.positions.start + row / sharing);
            let seen = seen.start - keys.start..seen.end - keys.start;
            scores[..seen.start].fill(0.0);
            scores[seen.end..].fill(0.0);
            totals.push(exponentiate(&mut scores[seen]));
        }

        let mut sums = Scratch::new(rows * width)?;
        let values = rows_from(self.values_offset());
        MatrixMut::dense(&mut sums, rows, width).product(Matrix::dense(&weights, rows, keys.len()), values, 1.0, false);
        for (row, (sums, total)) in sums.chunks_mut(width).zip(totals).enumerate() {
            total.divide(sums);
            block.out.row(row / sharing)[row % sharing * width..][..width].copy_from_slice(sums);
        }
        Ok(())
    }
}

pub(in super::super) fn forward(settings: &PagedOp, inputs: &[View], out: &mut Out) -> Result<()> {
    let [_, heads, width] = inputs[0].shape().array();
    let query = inputs[0].dense::<f32>()?;
    let table = inputs[2].dense::<i64>()?;
    let problem = Problem { settings, query: &query, pages: inputs[1], heads, key_heads: inputs[1].shape()[2], width };
    let tile = [(BLOCK / problem.sharing()).max(1), problem.sharing() * width];

    let mut out = out.staged::<f32>()?;
    let mut rest = &mut out[..];
    let mut blocks = Vec::new();
    let mut first_token = 0;
    for (sequence, row) in settings.sequences.iter().zip(table.chunks(inputs[2].shape()[1])) {
        let own = rest.split_off_mut(..sequence.queries * heads * width).expect("each query has a result");
        let first_position = sequence.keys - sequence.queries;
        let tiles = MatrixMut::dense(own, sequence.queries, heads * width).tiles(tile);
        blocks.extend(tiles.map(|(out, queries, columns)| Block {
            out,
            first_token: first_token + queries.start,
            positions: first_position + queries.start..first_position + queries.end,
            key_head: columns.start / tile[1],
            page_numbers: &row[1..],
        }));
        first_token += sequence.queries;
    }
    // One core then takes the same head of many sequences, and finds a prefix that they share in its cache.
    blocks.sort_by_key(|block| block.key_head);
    let work = settings.sequences.iter().map(|own| matrix::work(own.queries, own.keys, 2 * width + 64) * heads).sum();
    pool::try_for_each(work, blocks.into_iter(), |block| problem.attend(block))
}
