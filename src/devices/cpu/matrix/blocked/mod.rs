//! The matrix product for AVX2 and AVX-512, where it is quicker than `gemm`'s.
//!
//! A block of `b` is packed into panels that stay in the L2 cache, and six rows of `a` pass over them from L1. The
//! order of each sum depends on its length alone, so both kinds of vector give the same bits.

mod kernel;
mod pack;

use std::cell::RefCell;

use self::kernel::{Avx2, Avx512, Vectors};
use super::{Matrix, MatrixMut};
use crate::devices::interrupt;

/// The rows in a strip, and the columns in a panel.
const ROWS: usize = 6;
const COLUMNS: usize = 16;
/// The most terms that are summed in one go.
const DEPTH: usize = 320;
/// The strips of rows that are packed together, if `a` lies by columns.
const STRIPS: usize = 8;

/// One step of the sum, in a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Line([f32; COLUMNS]);

/// The packed parts of `b` and of `a`.
#[derive(Default)]
struct Packed {
    panels: Vec<Line>,
    strips: Vec<[f32; ROWS]>,
}

thread_local!(static PACKED: RefCell<Packed> = const { RefCell::new(Packed { panels: Vec::new(), strips: Vec::new() }) });

/// A product that interrupts another on the same thread gets memory of its own.
#[inline(never)]
fn with_packed(run: impl FnOnce(&mut Packed)) {
    PACKED.with(|packed| run(packed.try_borrow_mut().as_deref_mut().unwrap_or(&mut Packed::default())));
}

/// As [`MatrixMut::product`], for shapes that agree and are not empty.
#[target_feature(enable = "avx2,fma")]
pub(super) fn with_avx2(out: &mut MatrixMut, a: Matrix, b: Matrix, scale: f32, add: bool) {
    product(Avx2::new(), out, a, b, scale, add);
}

/// As [`with_avx2`].
#[target_feature(enable = "avx512f")]
pub(super) fn with_avx512(out: &mut MatrixMut, a: Matrix, b: Matrix, scale: f32, add: bool) {
    product(Avx512::new(), out, a, b, scale, add);
}

#[target_feature(enable = "avx2,fma")]
fn product<V: Vectors>(cpu: V, out: &mut MatrixMut, a: Matrix, b: Matrix, scale: f32, add: bool) {
    let even = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
    let ([m, k], n, unit) = (a.shape, b.shape[1], V::LANES * V::ACROSS);
    let depth = even(k, DEPTH);
    let width = even(n, (V::BLOCK / depth).min(1024) / unit * unit).next_multiple_of(unit);
    let packs_a = a.strides[1] != 1 && n > 2 * COLUMNS;
    with_packed(|Packed { panels, strips }| {
        panels.resize(panels.len().max(depth * width / COLUMNS), Line::default());
        strips.resize(STRIPS * DEPTH, [0.0; ROWS]);
        for columns in (0..n).step_by(width).map(|first| first..n.min(first + width)) {
            for terms in (0..k).step_by(depth).map(|first| first..k.min(first + depth)) {
                if (columns.start > 0 || terms.start > 0) && !interrupt::proceeds() {
                    return;
                }
                let a = a.columns(terms.clone());
                let len = terms.len();
                let add = add || terms.start > 0;
                let panels = &mut panels[..len * columns.len().div_ceil(COLUMNS)];
                pack::panels(b.rows(terms).columns(columns.clone()), panels);
                for (number, first) in (0..m).step_by(ROWS).enumerate() {
                    if number % STRIPS == STRIPS - 1 && !interrupt::proceeds() {
                        return;
                    }
                    let mut strip = a.rows(first..m.min(first + ROWS));
                    if packs_a && strip.shape[0] == ROWS {
                        if number % STRIPS == 0 {
                            pack::strips(a.rows(first..m.min(first + STRIPS * ROWS)), strips);
                        }
                        strip = Matrix::dense(strips[number % STRIPS * len..].as_flattened(), len, ROWS).t();
                    }
                    let mut out = out.part(first..first + strip.shape[0], columns.clone());
                    match strip.shape[0] {
                        1 => cpu.pass::<1>(&mut out, strip, panels, scale, add),
                        2 => cpu.pass::<2>(&mut out, strip, panels, scale, add),
                        3 => cpu.pass::<3>(&mut out, strip, panels, scale, add),
                        4 => cpu.pass::<4>(&mut out, strip, panels, scale, add),
                        5 => cpu.pass::<5>(&mut out, strip, panels, scale, add),
                        _ => cpu.pass::<ROWS>(&mut out, strip, panels, scale, add),
                    }
                }
            }
        }
    });
}
