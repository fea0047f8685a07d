//! Attention over a paged cache, as plain attention over copies of the keys and the values.

use super::term::Term;
use crate::ops::{AttentionOp, BinaryOp, DType, Op, PAGE_TOKENS, PagedOp, PagedSequence};

/// Sequences are padded to the longest of their group. A group has about this many keys at most, unless it is one sequence.
const GROUP_KEYS: usize = 1 << 15;

/// Its inputs have their own dtypes, since converting the whole cache would cost more than the attention.
pub(in crate::ops) fn attention<'a>(settings: &PagedOp, inputs: &[Term<'a>]) -> Term<'a> {
    let runs: Vec<&[PagedSequence]> = settings.sequences.chunk_by(|a, b| a.queries == b.queries).collect();
    let is_mixed = runs.len() > 1;
    let groups = match is_mixed {
        true => runs,
        false => settings.sequences.chunks((GROUP_KEYS / settings.most_keys()).max(1)).collect(),
    };
    let mut first_sequence = 0;
    let mut first_token = 0;
    let mut results = Vec::new();
    for sequences in groups {
        let tokens = sequences.len() * sequences[0].queries;
        let query = inputs[0].narrow(0, first_token, tokens);
        let table = inputs[2].narrow(0, first_sequence, sequences.len());
        let part = PagedOp { sequences: sequences.into(), ..*settings };
        // An engine may have a kernel for one of the runs, such as that of the sequences with one query.
        results.push(match is_mixed {
            true => query.apply(Op::PagedAttention(Box::new(part)), &[inputs[1], table]),
            false => padded(&part, query, inputs[1], table),
        });
        first_sequence += sequences.len();
        first_token += tokens;
    }
    if let [only] = results[..] { only } else { Term::concat(&results, 0) }
}

/// For sequences with equally many queries.
fn padded<'a>(settings: &PagedOp, query: Term<'a>, pages: Term<'a>, table: Term<'a>) -> Term<'a> {
    let batch = settings.sequences.len();
    let queries = settings.sequences[0].queries;
    let keys = settings.most_keys();
    let [_, heads, width] = query.shape().array();
    let key_heads = pages.shape()[2];
    let lengths = table.narrow(1, 0, 1).reshape(&[batch, 1, 1, 1]);
    let key_positions = table.iota(0, &[keys]);

    // The row of each token's key in the first head. Padding repeats the first token: other rows may hold a NaN.
    let page_count = keys.div_ceil(PAGE_TOKENS);
    let page_rows = (2 * key_heads * PAGE_TOKENS) as i64;
    let starts = table.narrow(1, 1, page_count).scalar(BinaryOp::Mul, page_rows).reshape(&[batch, page_count, 1]);
    let rows = (starts + table.iota(0, &[PAGE_TOKENS])).reshape(&[batch, 1, 1, page_count * PAGE_TOKENS]);
    let rows = rows.narrow(3, 0, keys).unless(key_positions.binary(BinaryOp::Ge, lengths), rows.narrow(3, 0, 1));
    let rows = rows + table.iota(0, &[2, key_heads, 1]).scalar(BinaryOp::Mul, PAGE_TOKENS as i64);
    let count = rows.shape().elements();
    let all_rows = pages.reshape(&[pages.shape().elements() / width, width]);
    let gathered = all_rows.gather(0, rows.reshape(&[count, 1]).expand(&[count, width]));

    let dtype = if query.dtype == pages.dtype { query.dtype } else { DType::F32 };
    let gathered = gathered.cast(dtype).reshape(&[batch, 2, key_heads, keys, width]);
    let mut operands =
        Vec::from([0, 1].map(|part| gathered.narrow(1, part, 1).reshape(&[batch, key_heads, keys, width])));
    let window = settings.window.filter(|&window| window < keys);
    let needs_mask = window.is_some() || settings.sequences.iter().any(|sequence| sequence.keys < keys);
    if needs_mask {
        let distances = lengths + table.iota(-(queries as i64), &[queries, 1]) - key_positions;
        let is_near = distances.scalar(BinaryOp::Lt, window.unwrap_or(keys) as i64);
        operands.push(distances.scalar(BinaryOp::Ge, 0).binary(BinaryOp::And, is_near));
    }
    let by_token = query.cast(dtype).reshape(&[batch, queries, heads, width]);
    let plain = AttentionOp { causal: !needs_mask, scale: settings.scale, dropout: None };
    let attended = by_token.view(by_token.layout.transpose(1, 2)).apply(Op::Attention(Box::new(plain)), &operands);
    attended.reshape(&query.shape())
}
