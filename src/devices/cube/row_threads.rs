//! Threads of one group that work on a row together.

use super::kernel::{Code, GROUP, Kernel};
use super::lang::{F32, Operand, U32, Value, fold, shared, synchronize, when};
use super::math;
use crate::Result;

/// How many of a team's values one thread combines. Its square is a group.
const FAN: usize = 16;

/// How many threads to put on each of `rows` rows.
pub(super) fn team_size(rows: usize, width: usize) -> usize {
    match width {
        0..=32 => 1,
        33..256 => FAN,
        256..=2048 if rows >= 1024 => FAN,
        _ => GROUP,
    }
}

impl Kernel<'_> {
    /// Launches a team of `size` threads for each number below `count`.
    pub(super) fn in_teams(self, count: usize, size: usize, code: impl Fn(Value, Team) + Code) -> Result<()> {
        let mut kernel = self.depending_on(size);
        let last = kernel.size(count.saturating_sub(1));
        kernel.in_groups(count.div_ceil(GROUP / size), move |group, thread| {
            // Teams that are left over repeat the last row and write nothing, so that all threads reach each barrier.
            let number = group * (GROUP / size) + thread / size;
            code(number.min(last), Team { size, thread, member: thread % size, needed: number.le(last) });
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Team {
    size: usize,
    thread: Value,
    pub member: Value,
    needed: Value,
}

impl Team {
    /// Shares out the numbers below `end`, for writing results.
    pub(super) fn for_each(self, end: Value, body: impl FnOnce(Value)) {
        when(self.needed, || {
            fold((self.member, end, self.size), [], |i, []| {
                body(i);
                []
            });
        });
    }

    /// Has one member write a result.
    pub(super) fn once(self, body: impl FnOnce()) {
        when(self.needed & self.member.eq(0), body);
    }

    /// Combines the terms for the numbers below `end`. Every member gets the result.
    pub(super) fn reduce(
        self,
        end: Value,
        neutral: Value,
        combine: fn(Value, Value) -> Value,
        term: impl FnOnce(Value) -> Value,
    ) -> Value {
        let [own] = fold((self.member, end, self.size), [neutral], |i, [total]| [combine(total, term(i))]);
        self.combine(own, combine)
    }

    /// Combines a value from each member. Every member gets the result.
    pub(super) fn combine(self, own: Value, combine: fn(Value, Value) -> Value) -> Value {
        let gather = |values: Value, first: Value, step: usize| {
            (1..FAN).fold(values.at(first), |total, i| combine(total, values.at(first + i * step)))
        };
        if self.size == 1 {
            return own;
        }
        let values = shared(own.ty(), GROUP);
        values.put(self.thread, own);
        synchronize();
        if self.size == FAN {
            return gather(values, self.thread - self.member, 1);
        }
        when(self.thread.lt(FAN), || values.put(self.thread, gather(values, self.thread, FAN)));
        synchronize();
        gather(values, 0.typed(U32), 1)
    }

    pub(super) fn sum(self, end: Value, term: impl FnOnce(Value) -> Value) -> Value {
        self.reduce(end, 0.typed(F32), |a, b| a + b, term)
    }

    pub(super) fn peak(self, end: Value, term: impl FnOnce(Value) -> Value) -> Value {
        self.reduce(end, f32::NEG_INFINITY.typed(F32), math::greater, term)
    }
}
