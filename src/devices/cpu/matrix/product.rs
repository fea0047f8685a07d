//! The product of two matrices, by whichever method should be quickest for their shapes and layouts.
//!
//! Each method can also compute the transposed product, `bᵀ * aᵀ`. So a layer's weights are seldom copied: they take
//! the part that is read where it lies, and the few rows of the input are what is packed.

use std::cell::RefCell;

use super::super::vectors::{Vectors, with_vectors};
use super::blocked::{self, Blocks};
use super::kernel::{Panels, Scaling};
use super::{Matrix, MatrixMut, dots};
use crate::ops::DType;

/// With more rows than this on both sides, dot products are bound by loads from the L2 cache.
const MOST_DOT_ROWS: usize = 48;

#[derive(Clone, Copy, Debug)]
pub(super) enum Method {
    Blocked,
    Dots,
}

/// A thread's memory for the parts of operands that are copied.
#[derive(Default)]
pub(super) struct Workspace {
    pub panels: Vec<f32>,
    pub strips: Vec<f32>,
    pub sums: Vec<f32>,
}

thread_local!(static WORKSPACE: RefCell<Workspace> = RefCell::default());

/// `len` elements of `memory`, with any values, from the start of a cache line.
pub(super) fn aligned(memory: &mut Vec<f32>, len: usize) -> &mut [f32] {
    if memory.len() < len + 16 {
        memory.resize(len + 16, 0.0);
    }
    let skipped = memory.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    &mut memory[skipped..][..len]
}

impl MatrixMut<'_> {
    /// Sets the matrix to `scale * a * b`, or adds that to it, on this thread. A long product gives way as it goes.
    pub(in super::super) fn product(&mut self, a: Matrix, b: Matrix, scale: f32, add: bool) {
        with_vectors!(cpu => product(cpu, self, &a, &b, Scaling { scale, add }));
    }
}

pub(super) fn product<V: Vectors>(cpu: V, out: &mut MatrixMut, a: &Matrix, b: &Matrix, scaling: Scaling) {
    assert!(out.shape == [a.shape[0], b.shape[1]] && a.shape[1] == b.shape[0]);
    if out.shape.contains(&0) || a.shape[1] == 0 {
        return out.for_each_run(|run| run.iter_mut().filter(|_| !scaling.add).for_each(|out| *out = 0.0));
    }
    // Choosing among the methods would take as long as a small product does.
    let fills_vectors = 2 * b.shape[1] > V::LANES || b.shape[0] <= 16;
    if fills_vectors && Blocks::choose(cpu, a, b).are_needless(a, b) {
        return match Panels::fit_in_place::<V>(b) {
            true => blocked::in_place(cpu, out, a, b, scaling),
            false => product_by(cpu, Method::Blocked, false, out, a, b, scaling),
        };
    }
    let [a_t, b_t] = [a.t(), b.t()];
    let costs = [
        (blocked_cost(cpu, a, b, false), Method::Blocked, false),
        (blocked_cost(cpu, &b_t, &a_t, true), Method::Blocked, true),
        (dots_cost::<V>(a, &b_t), Method::Dots, false),
        (dots_cost::<V>(&b_t, a), Method::Dots, true),
    ];
    let (_, method, is_transposed) =
        costs.into_iter().fold(costs[0], |best, next| if next.0 < best.0 { next } else { best });
    product_by(cpu, method, is_transposed, out, a, b, scaling);
}

/// The product must not be empty. Dot products need `b` to lie by columns or, if transposed, `a` by rows.
pub(super) fn product_by<V: Vectors>(
    cpu: V,
    method: Method,
    is_transposed: bool,
    out: &mut MatrixMut,
    a: &Matrix,
    b: &Matrix,
    scaling: Scaling,
) {
    let [a, b] = if is_transposed { [b.t(), a.t()] } else { [*a, *b] };
    let mut run = |workspace: &mut Workspace| match method {
        Method::Blocked => {
            let blocks = Blocks::choose(cpu, &a, &b);
            blocked::Product { cpu, a, b, blocks, is_transposed }.run(out, scaling, workspace);
        }
        Method::Dots => dots::Product { cpu, few: a, many: b.t(), is_transposed }.run(out, scaling, workspace),
    };
    // A product that interrupts another on the same thread gets memory of its own.
    WORKSPACE.with(|workspace| run(workspace.try_borrow_mut().as_deref_mut().unwrap_or(&mut Workspace::default())));
}

// Costs are estimates, in the time of one multiplication of vectors.

fn vectors<V: Vectors>(len: usize) -> f32 {
    len.div_ceil(V::LANES) as f32
}

/// What it costs to copy a matrix into rows of `f32`.
fn copy_cost<V: Vectors>(matrix: &Matrix) -> f32 {
    let [rows, columns] = matrix.shape;
    let for_each_vector = match (matrix.lies_by_rows(), matrix.t().lies_by_rows(), matrix.dtype) {
        (true, ..) => 4.0,
        (false, true, DType::F32) => 10.0,
        (false, true, _) => 13.0,
        (false, false, _) => 4.0 * V::LANES as f32,
    };
    rows as f32 * vectors::<V>(columns) * for_each_vector
}

fn blocked_cost<V: Vectors>(cpu: V, a: &Matrix, b: &Matrix, is_transposed: bool) -> f32 {
    let [m, k] = a.shape;
    let blocks = Blocks::choose(cpu, a, b);
    let across = vectors::<V>(b.shape[1]);
    // A lone vector keeps too few sums in flight, and so do few rows.
    let lone = if b.shape[1].div_ceil(V::LANES) % (V::REGISTERS / 8) == 1 { 0.4 } else { 0.0 };
    let for_each_term = (m as f32 * (across + lone)).max(8.0).max(1.5 * across);
    let products = k as f32 * for_each_term * if blocks.pairs { 0.55 } else { 1.0 };
    let stores = m as f32 * across * k.div_ceil(blocks.depth) as f32 * if is_transposed { 14.0 } else { 3.0 };
    let is_ready = if blocks.pairs { a.dtype == DType::BF16 && a.lies_by_rows() } else { a.has_f32_rows() };
    let strips = if is_ready { 0.0 } else { copy_cost::<V>(a) };
    let panels = if blocks.packs { copy_cost::<V>(b) } else { 0.0 };
    products + stores + strips + panels
}

fn dots_cost<V: Vectors>(few: &Matrix, many: &Matrix) -> f32 {
    let [m, k] = few.shape;
    if m > MOST_DOT_ROWS || !many.lies_by_rows() {
        return f32::INFINITY;
    }
    let passes = m.div_ceil(dots::height::<V>(many.dtype)) as f32;
    let widening = if many.dtype == DType::F32 { 0.0 } else { 0.2 * passes };
    let for_each_row = vectors::<V>(k) * ((1.1 * m as f32).max(2.0) + widening) + 6.0 * m as f32 + 10.0 * passes;
    let copy = if few.has_f32_rows() { 0.0 } else { copy_cost::<V>(few) };
    many.shape[0].next_multiple_of(dots::GROUP) as f32 * for_each_row + copy
}
