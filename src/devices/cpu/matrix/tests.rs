//! Every method, on every instruction set that the processor has, and on models of the others.

use bytemuck::cast_slice;

use super::super::number::Stored;
use super::super::vectors::{self, Plain, Vectors};
use super::kernel::Scaling;
use super::product::{Method, product, product_by};
use super::{Matrix, MatrixMut, Offsets, with_float};
use crate::ops::DType;

const LAYOUTS: usize = 7;

/// Small integers, so that every order of summation is exact, in each float dtype.
struct Values([(DType, Vec<u8>); 3]);

impl Values {
    fn new() -> Self {
        let values = || (0..1 << 16).map(|i: u64| (i * i * 7919 % 1009 % 9) as f32 - 4.0);
        let stored =
            |dtype| with_float!(dtype, T => cast_slice(&values().map(T::from_f32).collect::<Vec<_>>()).to_vec());
        Self([DType::F32, DType::BF16, DType::F16].map(|dtype| (dtype, stored(dtype))))
    }

    /// By rows, by columns, with gaps both ways, in overlapping rows, by rows or columns that start at even places, or
    /// by rows to the very end of its memory.
    fn matrix<'a>(&'a self, dtype: usize, shape: [usize; 2], layout: usize, starts: &'a [usize]) -> Matrix<'a> {
        let (dtype, bytes) = &self.0[dtype];
        let strided = |bytes, steps| Matrix::strided(bytes, *dtype, 1, shape, steps);
        match layout {
            0 => strided(bytes, [shape[1] + 1, 1]),
            1 => strided(bytes, [1, shape[0] + 2]),
            2 => strided(bytes, [2 * shape[1], 2]),
            3 => Matrix::listed(cast_slice(&self.0[0].1), &starts[..shape[0]], shape[1]).widened_from(*dtype),
            4 => Matrix::strided(bytes, *dtype, 0, shape, [shape[1].next_multiple_of(2), 1]),
            5 => Matrix::strided(bytes, *dtype, 0, shape, [1, shape[0].next_multiple_of(2)]),
            _ => strided(&bytes[..(1 + shape[0] * shape[1]) * dtype.size()], [shape[1], 1]),
        }
    }
}

fn elements(matrix: &Matrix) -> Vec<f32> {
    let [rows, columns]: [Offsets; 2] = matrix.offsets;
    let places = (0..matrix.shape[0]).flat_map(|row| (0..matrix.shape[1]).map(move |at| rows.at(row) + columns.at(at)));
    with_float!(matrix.dtype, T => places.map(|place| Stored::to_f32(matrix.elements::<T>()[place])).collect())
}

fn check<V: Vectors>(cpu: V, a: Matrix, b: Matrix, add: bool, case: &str) {
    let [m, k] = a.shape;
    let n = b.shape[1];
    let [rows, columns] = [elements(&a), elements(&b.t())];
    let mut wanted = vec![3.0; m * (n + 5)];
    for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
        let sum: f32 = rows[row * k..][..k].iter().zip(&columns[column * k..]).map(|(a, b)| a * b).sum();
        wanted[row * (n + 5) + 2 + column] = 0.5 * sum + if add { 3.0 } else { 0.0 };
    }
    let methods = [
        Some(None),
        (k > 0).then_some(Some((Method::Blocked, false))),
        (k > 0).then_some(Some((Method::Blocked, true))),
        (k > 0 && b.t().lies_by_rows()).then_some(Some((Method::Dots, false))),
        (k > 0 && a.lies_by_rows()).then_some(Some((Method::Dots, true))),
    ];
    for method in methods.into_iter().flatten() {
        let mut got = vec![3.0; wanted.len()];
        let mut out = MatrixMut::dense(&mut got, m, n + 5);
        let mut out = out.part(0..m, 2..n + 2);
        let scaling = Scaling { scale: 0.5, add };
        match method {
            Some((method, is_transposed)) => product_by(cpu, method, is_transposed, &mut out, &a, &b, scaling),
            None => product(cpu, &mut out, &a, &b, scaling),
        }
        assert!(got == wanted, "{method:?}, {m} x {n} x {k}, {case}");
    }
}

fn every_method_is_exact_at_every_edge_and_writes_nothing_else<V: Vectors>(cpu: V) {
    let values = Values::new();
    let starts: Vec<usize> = (0..2100).map(|row| row * 37 % 101).collect();
    let edges = (1..=135).map(|n| [1 + n % 14, n, n * 7 % 37]);
    let blocks = [
        [2, 300, 17],
        [7, 77, 60],
        [31, 21, 250],
        [55, 19, 391],
        [14, 13, 800],
        [13, 1100, 3],
        [101, 5, 20],
        [3, 5, 2100],
        [1, 1, 203],
    ];
    for (number, [m, n, k]) in edges.chain(blocks.into_iter().cycle().take(3 * blocks.len())).enumerate() {
        // Each shape takes a seventh of the pairs of layouts, and the next shapes take the others.
        for layout in 0..LAYOUTS {
            let layouts = [layout, (layout + number) % LAYOUTS];
            let dtypes = [number % 3, if layout == 2 { (number + 1) % 3 } else { number % 3 }];
            let a = values.matrix(dtypes[0], [m, k], layouts[0], &starts);
            let b = values.matrix(dtypes[1], [k, n], layouts[1], &starts);
            let case = format!("layouts {layouts:?}, {} and {}", a.dtype, b.dtype);
            check(cpu, a, b, (number + layout) % 2 == 0, &case);
        }
    }
}

/// What lies beside the operands, or is left in the workspace, must not reach a result.
fn values_outside_the_operands_are_ignored<V: Vectors>(cpu: V) {
    let spoiled = vec![f32::NAN; 80 * 80];
    let everything = Matrix::dense(&spoiled, 80, 80).widened_from(DType::BF16);
    let scaling = Scaling { scale: 1.0, add: false };
    for [m, n, k] in [[1, 1, 1], [3, 5, 7], [17, 19, 21], [50, 3, 33]] {
        let framed = |rows: usize, columns: usize| {
            let mut values = spoiled.clone();
            values.chunks_mut(80).take(rows).for_each(|row| row[..columns].fill(1.0));
            values
        };
        let [a, b, b_t] = [framed(m, k), framed(k, n), framed(n, k)];
        let inside = |values, rows, columns| Matrix::dense(values, 80, 80).rows(0..rows).columns(0..columns);
        for dtype in [DType::F32, DType::BF16] {
            for b in [inside(&b, k, n), inside(&b_t, n, k).t()] {
                product(cpu, &mut MatrixMut::dense(&mut spoiled.clone(), 80, 80), &everything, &everything, scaling);
                check(cpu, inside(&a, m, k).widened_from(dtype), b.widened_from(dtype), false, "framed by NaN");
            }
        }
    }
}

fn check_set<V: Vectors>(cpu: V) {
    every_method_is_exact_at_every_edge_and_writes_nothing_else(cpu);
    values_outside_the_operands_are_ignored(cpu);
}

#[test]
fn products_are_exact_on_the_portable_vectors() {
    check_set(Plain::<4, 16>);
}

#[test]
fn products_are_exact_on_a_model_of_wide_vectors_with_pairs() {
    check_set(Plain::<16, 32, true>);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn products_are_exact_on_each_instruction_set_of_this_processor() {
    use std::io::Write;

    let report = |name: &str, ran: Option<()>| {
        if ran.is_none() {
            // The test harness does not capture this.
            writeln!(std::io::stderr(), "not tested, as this processor lacks it: products on {name}").unwrap();
        }
    };
    report("AVX2", vectors::Avx2::detect().map(check_set));
    report("AVX-512", vectors::Avx512::detect().map(check_set));
    report("AVX512-BF16", vectors::Avx512::detect_with_pairs().map(check_set));
}

#[cfg(target_arch = "aarch64")]
#[test]
fn products_are_exact_on_neon() {
    check_set(vectors::Neon::detect());
}
