//! Reductions and running sums.
//!
//! A long row is reduced in parts, and then its parts are. That bounds the rounding error and each thread's work.
//! The order depends on the shape alone.

use super::chain::Epilogue;
use super::generate::fill;
use super::gpu::Gpu;
use super::kernel::{Code, GROUP, Kernel};
use super::lang::{F32, I32, Operand, Value, fold, given, split};
use super::math;
use super::row_threads::team_size;
use super::storage::{working, working_type};
use super::view::View;
use crate::ops::{Dims, ReduceOp};
use crate::{DType, Result};

/// How many values a thread combines: when there are few threads, and when there are already plenty.
const TURNS: [usize; 2] = [64, 1024];
/// About as many threads as a large GPU runs at once.
pub(super) const PLENTY: usize = 1 << 16;

#[derive(Clone, Copy, Hash)]
pub(super) enum Combine {
    Sum,
    Max,
    Min,
}

/// Where results go, in row-major order, and what is done to them on the way.
#[derive(Clone)]
pub(super) struct Sink {
    pub out: View,
    divisor: usize,
    pub addend: Option<View>,
    /// It stores the results in place of `out`, which is then a dense layout with its dimensions in any order.
    epilogue: Option<Epilogue>,
}

impl Sink {
    pub(super) fn new(out: &View) -> Self {
        Self { out: out.clone(), divisor: 1, addend: None, epilogue: None }
    }

    pub(super) fn divided_by(self, divisor: usize) -> Self {
        Self { divisor, ..self }
    }

    /// The addend broadcasts, and may be the output itself.
    pub(super) fn plus(self, addend: Option<&View>) -> Self {
        Self { addend: addend.map(|addend| addend.expand(self.out.shape())), ..self }
    }

    pub(super) fn then(self, epilogue: Epilogue) -> Self {
        Self { epilogue: Some(epilogue), ..self }
    }

    pub(super) fn bind(&self, kernel: &mut Kernel) -> impl Fn(Value, Value) + Code + use<> {
        let store: Box<dyn Fn(Value, Value) + Send + Sync> = match &self.epilogue {
            Some(epilogue) => Box::new(epilogue.bind(kernel)),
            None => {
                let cells = kernel.cells(&self.out, false, true);
                Box::new(move |position, value| cells.store(position, value))
            }
        };
        let axis = kernel.axis(&self.out.layout);
        let divisor = (self.divisor != 1).then(|| kernel.float(self.divisor as f32));
        kernel.depend_on(divisor.is_some());
        let addend = kernel.optional(self.addend.as_ref(), Kernel::input);
        move |index, value| {
            let value = divisor.map_or(value, |divisor| value / divisor);
            store(axis.position(index), addend.map_or(value, |addend| value + addend.get(index)));
        }
    }
}

/// A reduction of `len` terms for each element of a sink.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub combine: Combine,
    /// The terms are converted to this working dtype.
    pub dtype: DType,
    pub len: usize,
    /// Neighbours in memory belong to different results, so each thread had better take a result of its own.
    pub across: bool,
}

impl Reduction {
    pub(super) fn sum(len: usize, across: bool) -> Self {
        Self { combine: Combine::Sum, dtype: DType::F32, len, across }
    }

    /// The size of the team for each of `rows` results, and the most terms that it takes.
    fn teams(self, rows: usize) -> (usize, usize) {
        let team = if self.across && rows >= 32 { 1 } else { team_size(rows, self.len) };
        // A few more turns cost less than one more launch.
        let is_enough = rows * team >= PLENTY || self.len <= 4 * team * TURNS[0];
        (team, team * TURNS[usize::from(is_enough)])
    }

    /// As [`run`](Self::run), for terms that may far outnumber the elements in memory.
    pub(super) fn run_sliced(
        self,
        kernel: Kernel,
        sink: &Sink,
        term: impl Fn(Value, Value) -> Value + Code,
    ) -> Result<()> {
        let (team, span) = self.teams(sink.out.elements());
        self.run(kernel.sliced((2 * GROUP / team * span.min(self.len)) as u64), sink, term)
    }

    /// `term` gets the number of the result, and of the term.
    pub(super) fn run(self, kernel: Kernel, sink: &Sink, term: impl Fn(Value, Value) -> Value + Code) -> Result<()> {
        let (Self { combine, dtype, len, .. }, rows, gpu) = (self, sink.out.elements(), kernel.gpu);
        let (team, span) = self.teams(rows);
        let parts = len.div_ceil(span).max(1);
        let partials = (parts > 1).then(|| gpu.scratch(dtype, &[parts, rows])).transpose()?;

        let mut kernel = kernel.depending_on((combine, dtype));
        let store = partials.as_ref().map_or_else(|| sink.clone(), Sink::new).bind(&mut kernel);
        let ([height, end, span], ty) = (kernel.sizes([rows, len, span]), working_type(dtype));
        kernel.in_teams(parts * rows, team, move |number, team| {
            let [part, row] = split(number, [height; 2]);
            let (least, greatest) = dtype.integer_range();
            let bound = |float: f32, integer: i64| if ty == F32 { float.typed(ty) } else { integer.typed(ty) };
            let (neutral, combine): (_, fn(_, _) -> _) = match combine {
                Combine::Sum => (0.typed(ty), |a, b| a + b),
                Combine::Max => (bound(f32::NEG_INFINITY, least), math::greater),
                Combine::Min => (bound(f32::INFINITY, greatest), math::lesser),
            };
            let first = part * span;
            let total = team.reduce((end - first).min(span), neutral, combine, |i| term(row, first + i).cast(ty));
            team.once(|| store(number, total));
        })?;
        partials.map_or(Ok(()), |partials| gather_parts(gpu, combine, &partials, sink))
    }
}

/// Reduces the first dimension of a matrix.
pub(super) fn gather_parts(gpu: &Gpu, combine: Combine, partials: &View, sink: &Sink) -> Result<()> {
    let mut kernel = gpu.kernel("gather_parts");
    let reduction = Reduction { combine, dtype: partials.dtype, len: partials.shape()[0], across: true };
    let partials = kernel.grid(partials);
    reduction.run(kernel, sink, move |row, part| partials.get([part, row]))
}

pub(super) fn reduce(gpu: &Gpu, op: ReduceOp, dims: u8, x: &View, out: &View) -> Result<()> {
    let of = |reduced: bool| -> Dims { (0..x.shape().len()).filter(|dim| (dims >> dim & 1 == 1) == reduced).collect() };
    let (kept, reduced) = (x.layout.permute(&of(false)), x.layout.permute(&of(true)));
    let (len, across) = (reduced.elements(), kept.coalesce().strides.last() == Some(&1));
    let bind = |kernel: &mut Kernel| {
        let (rows, terms) = (kernel.input(&x.with(kept)), kernel.axis(&reduced.rebased()));
        move |row, i| rows.cells.load(rows.axis.position(row) + terms.position(i))
    };
    let plain = |combine, sink: Sink| {
        let mut kernel = gpu.kernel("reduce");
        let term = bind(&mut kernel);
        Reduction { combine, dtype: working(sink.out.dtype), len, across }.run(kernel, &sink, term)
    };
    match op {
        ReduceOp::Sum => plain(Combine::Sum, Sink::new(out)),
        ReduceOp::Mean if len == 0 => fill(gpu, f32::NAN, out),
        ReduceOp::Mean => plain(Combine::Sum, Sink::new(out).divided_by(len)),
        ReduceOp::Max => plain(Combine::Max, Sink::new(out)),
        ReduceOp::Min => plain(Combine::Min, Sink::new(out)),
        ReduceOp::ArgMax | ReduceOp::ArgMin => {
            let best = gpu.scratch(working(x.dtype), &out.shape())?;
            plain(if op == ReduceOp::ArgMax { Combine::Max } else { Combine::Min }, Sink::new(&best))?;
            let mut kernel = gpu.kernel("find_best");
            let (value, best) = (bind(&mut kernel), kernel.input(&best));
            first_where(kernel, len, across, out, move |row, i| {
                let (x, best) = (value(row, i), best.get(row));
                let equal = math::ordered(x.eq(best), x, best);
                if x.ty() == F32 { equal | math::is_nan(x) } else { equal }
            })
        }
    }
}

/// For each element of `out`, the first number below `len` that `matches`; or else `i32::MAX`.
pub(super) fn first_where(
    kernel: Kernel,
    len: usize,
    across: bool,
    out: &View,
    matches: impl Fn(Value, Value) -> Value + Code,
) -> Result<()> {
    let reduction = Reduction { combine: Combine::Min, dtype: DType::I32, len, across };
    reduction.run(kernel, &Sink::new(out), move |row, i| i32::MAX.typed(I32).unless(matches(row, i), i.cast(I32)))
}

/// Each thread sums a stretch, starting from the running sum of the totals of the stretches before it.
pub(super) fn cumsum(gpu: &Gpu, dim: usize, x: &View, out: &View) -> Result<()> {
    const STRETCH: usize = TURNS[0];
    let ([outer, len, inner], dtype) = (x.shape().around(dim), working(x.dtype));
    let stretches = len.div_ceil(STRETCH);
    let pass = |starts: Option<&View>, out: &View, running: bool| {
        let mut kernel = gpu.kernel("cumsum").depending_on(running);
        let (x, starts, out) = (kernel.input(x), kernel.optional(starts, Kernel::input), kernel.output(out));
        let (sizes, end) = (kernel.sizes([outer, stretches, inner]), kernel.size(len));
        kernel.for_each(outer * stretches * inner, move |thread| {
            let ([row, stretch, column], zero) = (split(thread, sizes), 0.typed(working_type(dtype)));
            let start = starts.map_or(zero, |starts| given(stretch.gt(0), zero, || starts.get(thread - sizes[2])));
            let [total] = fold((stretch * STRETCH, (stretch * STRETCH + STRETCH).min(end), 1), [zero], |i, [total]| {
                let index = (row * end + i) * sizes[2] + column;
                let total = total + x.get(index);
                if running {
                    out.set(index, start + total);
                }
                [total]
            });
            if !running {
                out.set(thread, total);
            }
        })
    };
    if stretches == 1 {
        return pass(None, out, true);
    }
    let shape = [outer, stretches, inner];
    let (totals, starts) = (gpu.scratch(dtype, &shape)?, gpu.scratch(dtype, &shape)?);
    pass(None, &totals, false)?;
    cumsum(gpu, 1, &totals, &starts)?;
    pass(Some(&starts), out, true)
}
