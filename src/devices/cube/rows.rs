//! Kernels that pass over each row several times, with a team on each. Where the rows allow it, they load vectors.

use std::array::from_fn;

use super::elementwise::Spacing;
use super::kernel::{Array, Code, GROUP, Kernel, MAX_TURNS};
use super::lang::{F32, Operand, Value};
use super::math::{self, exp};
use super::row_threads::{Team, team_size};
use super::storage::LANES;
use super::view::View;
use crate::Result;

/// The widest row that a team can pass over as often as a fused kernel does.
pub(super) const MAX_WIDTH: usize = MAX_TURNS / 4 * GROUP;

/// A kernel over rows, whose arguments are being bound.
pub(super) struct Rows<'a> {
    pub kernel: Kernel<'a>,
    rows: usize,
    width: usize,
    /// How many neighbours a thread takes at a time.
    run: usize,
}

/// A matrix of rows in a kernel, or one row that stands for all.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    array: Array,
    is_one_row: bool,
}

impl<'a> Rows<'a> {
    /// The rows are along the last dimension of the first view. The others are all that will be bound.
    pub(super) fn new<'v>(kernel: Kernel<'a>, views: impl IntoIterator<Item = &'v View>) -> Self {
        let views: Vec<&View> = views.into_iter().collect();
        let [rows, width] = views[0].rows();
        let is_wide = width.is_multiple_of(LANES) && views.iter().all(|x| Spacing::of(&x.layout) == Spacing::Vector);
        Self { kernel: kernel.depending_on(is_wide), rows, width, run: if is_wide { LANES } else { 1 } }
    }

    fn bind(&mut self, view: &View, is_one_row: bool, written: bool) -> Matrix {
        let cells = self.kernel.cells(view, self.run > 1, written);
        Matrix { array: Array { cells, axis: self.kernel.axis(&view.layout) }, is_one_row }
    }

    pub(super) fn input(&mut self, view: &View) -> Matrix {
        self.bind(view, false, false)
    }

    /// A vector with an element for each column.
    pub(super) fn per_column(&mut self, view: &View) -> Matrix {
        self.bind(view, true, false)
    }

    pub(super) fn output(&mut self, view: &View) -> Matrix {
        self.bind(view, false, true)
    }

    pub(super) fn launch(mut self, code: impl Fn(Row) + Code) -> Result<()> {
        let (width, run) = (self.kernel.size(self.width), self.run);
        let team = team_size(self.rows, self.width);
        self.kernel.in_teams(self.rows, team, move |number, team| code(Row { team, number, width, run }))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub team: Team,
    pub number: Value,
    width: Value,
    run: usize,
}

impl Row {
    fn position(self, matrix: Matrix, column: Value) -> Value {
        matrix.array.axis.position(if matrix.is_one_row { column } else { self.number * self.width + column })
    }

    /// Each input's elements, for each column of a run.
    fn load<const N: usize>(self, inputs: [Matrix; N], column: Value) -> Vec<[Value; N]> {
        let runs = inputs.map(|input| input.array.cells.load_run(self.position(input, column), self.run));
        (0..self.run).map(|lane| from_fn(|input| runs[input][lane])).collect()
    }

    pub(super) fn at(self, matrix: Matrix, column: Value) -> Value {
        let [first, lane] = [column / self.run * self.run, column % self.run];
        let run = self.load([matrix], first);
        (1..self.run).fold(run[0][0], |value, other| value.unless(lane.eq(other), run[other][0]))
    }

    fn reduce<const N: usize>(
        self,
        inputs: [Matrix; N],
        neutral: f32,
        combine: fn(Value, Value) -> Value,
        term: impl Fn([Value; N]) -> Value,
    ) -> Value {
        self.team.reduce(self.width / self.run, neutral.typed(F32), combine, |turn| {
            self.load(inputs, turn * self.run).into_iter().map(&term).reduce(combine).expect("a run is not empty")
        })
    }

    pub(super) fn sum<const N: usize>(self, inputs: [Matrix; N], term: impl Fn([Value; N]) -> Value) -> Value {
        self.reduce(inputs, 0.0, |a, b| a + b, term)
    }

    pub(super) fn mean<const N: usize>(self, inputs: [Matrix; N], term: impl Fn([Value; N]) -> Value) -> Value {
        self.sum(inputs, term) / self.width.cast(F32)
    }

    /// The greatest score, and the sum of the exponentials once that is subtracted.
    pub(super) fn exponentials(self, scores: Matrix) -> (Value, Value) {
        let peak = self.reduce([scores], f32::NEG_INFINITY, math::greater, |[score]| score);
        (peak, self.sum([scores], |[score]| exp(score - peak)))
    }

    /// Sets each element of `out` from its column and the inputs' elements.
    pub(super) fn map<const N: usize>(
        self,
        out: Matrix,
        inputs: [Matrix; N],
        formula: impl Fn(Value, [Value; N]) -> Value,
    ) {
        self.team.for_each(self.width / self.run, |turn| {
            let first = turn * self.run;
            let results = self.load(inputs, first).into_iter().zip(0usize..).map(|(x, lane)| formula(first + lane, x));
            out.array.cells.store_run(self.position(out, first), &results.collect::<Vec<_>>());
        });
    }
}
