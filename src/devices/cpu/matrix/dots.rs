//! The product of a few rows with many, as dot products. The many are read once, where they lie, in their own dtype.

use super::super::simd::prefetch;
use super::super::vectors::{Float, Vectors};
use super::copy::copy;
use super::kernel::Scaling;
use super::product::{Workspace, aligned};
use super::{Matrix, MatrixMut, Offsets, ranges, with_float};
use crate::devices::interrupt;
use crate::ops::DType;

/// The most terms that are summed in one go.
const DEPTH: usize = 2048;
/// How many of the many rows are taken together.
pub(super) const GROUP: usize = 4;
/// The multiplications between two chances for urgent work.
const STRETCH: usize = 1 << 21;

/// How many of the few rows the registers hold sums for, when the many have this dtype.
pub(super) fn height<V: Vectors>(dtype: DType) -> usize {
    match dtype {
        _ if V::REGISTERS >= 32 => 5,
        // The compiler widens a vector ahead, which takes a register.
        DType::F16 => 2,
        _ => 3,
    }
}

/// A product that is not empty, of two matrices whose rows run along the sum.
pub(super) struct Product<'a, V> {
    pub cpu: V,
    pub few: Matrix<'a>,
    /// It lies by rows.
    pub many: Matrix<'a>,
    /// Whether the output has a row for each of the many, and not for each of the few.
    pub is_transposed: bool,
}

impl<V: Vectors> Product<'_, V> {
    pub(super) fn run(&self, out: &mut MatrixMut, scaling: Scaling, workspace: &mut Workspace) {
        let [m, k] = self.few.shape;
        let most = (V::CACHED / m).clamp(256, DEPTH);
        let depth = k.div_ceil(k.div_ceil(most)).next_multiple_of(16);
        let mut work = 0;
        for terms in ranges(k, depth) {
            let mut few = self.few.columns(terms.clone());
            if !few.has_f32_rows() {
                let memory = aligned(&mut workspace.panels, m * depth);
                copy(self.cpu, &few, &mut MatrixMut::dense(memory, m, depth).part(0..m, 0..terms.len()));
                few = Matrix::dense(memory, m, depth).columns(0..terms.len());
            }
            let many = self.many.columns(terms.clone());
            let scaling = Scaling { add: scaling.add || terms.start > 0, ..scaling };
            for rows in ranges(many.shape[0], (STRETCH / (m * depth)).max(1).next_multiple_of(GROUP)) {
                if work >= STRETCH / 2 {
                    work = 0;
                    if !interrupt::proceeds() {
                        return;
                    }
                }
                work += m * rows.len().max(GROUP) * terms.len();
                let many = many.rows(rows.clone());
                let mut out = if self.is_transposed { out.part(rows, 0..m) } else { out.part(0..m, rows) };
                with_float!(many.dtype, T => self.multiply::<T>(&mut out, &few, &many, scaling));
            }
        }
    }

    fn multiply<T: Float>(&self, out: &mut MatrixMut, few: &Matrix, many: &Matrix, scaling: Scaling) {
        let count = many.shape[0];
        let passes = few.shape[0].div_ceil(height::<V>(many.dtype));
        let strip_height = few.shape[0].div_ceil(passes);
        let stride = match many.offsets[0] {
            Offsets::Strided(stride) => stride,
            Offsets::Listed(_) => 0,
        };
        self.cpu.enter(
            #[inline(always)]
            || {
                if count == 1 && few.shape[0] == 1 {
                    let total = lone_dot(self.cpu, few.row(0), many.row::<T>(0));
                    return self.store(out, 0, 0..1, [total; GROUP], scaling);
                }
                for columns in ranges(count, GROUP) {
                    // Places past the last row repeat it, and are not stored.
                    let mut group = [&[][..]; GROUP];
                    for (number, row) in group.iter_mut().enumerate() {
                        *row = many.row::<T>((columns.start + number).min(count - 1));
                    }
                    for (pass, rows) in ranges(few.shape[0], strip_height).enumerate() {
                        let ahead =
                            [0, 1].map(|half| group[(2 * pass + half) % GROUP].as_ptr().wrapping_add(GROUP * stride));
                        let mut totals = [[0.0; GROUP]; 5];
                        match rows.len() {
                            1 => dots::<V, T, 1>(self.cpu, few, rows.start, group, ahead, &mut totals),
                            2 => dots::<V, T, 2>(self.cpu, few, rows.start, group, ahead, &mut totals),
                            4 if const { V::REGISTERS >= 32 } => {
                                dots::<V, T, 4>(self.cpu, few, rows.start, group, ahead, &mut totals)
                            }
                            5 if const { V::REGISTERS >= 32 } => {
                                dots::<V, T, 5>(self.cpu, few, rows.start, group, ahead, &mut totals)
                            }
                            _ => dots::<V, T, 3>(self.cpu, few, rows.start, group, ahead, &mut totals),
                        }
                        for (row, totals) in rows.zip(totals) {
                            self.store(out, row, columns.clone(), totals, scaling);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn store(
        &self,
        out: &mut MatrixMut,
        row: usize,
        columns: std::ops::Range<usize>,
        totals: [f32; GROUP],
        scaling: Scaling,
    ) {
        let settle = |out: &mut f32, total: f32| *out = scaling.scale * total + if scaling.add { *out } else { 0.0 };
        if self.is_transposed {
            columns.zip(totals).for_each(|(column, total)| settle(&mut out.row(column)[row], total));
        } else if let Ok(out) = <&mut [f32; GROUP]>::try_from(&mut out.row(row)[columns.clone()]) {
            out.iter_mut().zip(totals).for_each(|(out, total)| settle(out, total));
        } else {
            out.row(row)[columns].iter_mut().zip(totals).for_each(|(out, total)| settle(out, total));
        }
    }
}

/// One sum alone would wait for each addition, so the terms take turns among four.
#[inline(always)]
fn lone_dot<V: Vectors, T: Float>(cpu: V, a: &[f32], b: &[T]) -> f32 {
    let mut sums = [cpu.splat(0.0); 4];
    let whole = a.len() / (4 * V::LANES) * (4 * V::LANES);
    for (a, b) in a.chunks_exact(4 * V::LANES).zip(b.chunks_exact(4 * V::LANES)) {
        for (number, sum) in sums.iter_mut().enumerate() {
            *sum = cpu.mul_add(cpu.load(&a[number * V::LANES..]), cpu.load(&b[number * V::LANES..]), *sum);
        }
    }
    for (a, b) in a[whole..].chunks(V::LANES).zip(b[whole..].chunks(V::LANES)) {
        sums[0] = cpu.mul_add(cpu.load(a), cpu.load(b), sums[0]);
    }
    cpu.totals(sums).iter().sum()
}

/// The dot products of `M` rows from `first` on with each row of the group. It prefetches two rows `ahead`.
#[inline(always)]
fn dots<V: Vectors, T: Float, const M: usize>(
    cpu: V,
    few: &Matrix,
    first: usize,
    group: [&[T]; GROUP],
    ahead: [*const T; 2],
    totals: &mut [[f32; GROUP]],
) {
    let len = few.shape[1];
    assert!(group.iter().all(|row| row.len() == len));
    let mut rows = [&[][..]; M];
    for (number, row) in rows.iter_mut().enumerate() {
        *row = few.row::<f32>(first + number);
    }
    let mut sums = [[cpu.splat(0.0); GROUP]; M];
    let mut values = [cpu.splat(0.0); M];
    let whole = len / V::LANES * V::LANES;
    for term in (0..len / V::LANES).map(|step| step * V::LANES) {
        ahead.iter().for_each(|row| prefetch(row.wrapping_add(term), 0..1));
        for (value, row) in values.iter_mut().zip(rows) {
            // SAFETY: every row has `len` elements, and a whole vector of them from `term` on.
            *value = unsafe { f32::load(cpu, row.as_ptr().add(term)) };
        }
        for (column, row) in group.iter().enumerate() {
            // SAFETY: as above.
            let vector = unsafe { T::load(cpu, row.as_ptr().add(term)) };
            for (sums, value) in sums.iter_mut().zip(values) {
                sums[column] = cpu.mul_add(value, vector, sums[column]);
            }
        }
    }
    if whole < len {
        let mut vectors = [cpu.splat(0.0); GROUP];
        for (vector, row) in vectors.iter_mut().zip(group) {
            *vector = T::load_part(cpu, &row[whole..]);
        }
        for (sums, row) in sums.iter_mut().zip(rows) {
            let value = cpu.load_part(&row[whole..]);
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = cpu.mul_add(value, vector, *sum);
            }
        }
    }
    for (totals, sums) in totals.iter_mut().zip(sums) {
        *totals = cpu.totals(sums);
    }
}
