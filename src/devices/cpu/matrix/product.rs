//! The product of two matrices, by whichever of `blocked` and `gemm` is quicker for its shape.

use super::super::simd;
#[cfg(target_arch = "x86_64")]
use super::super::simd::Level;
use super::{Matrix, MatrixMut, work};
use crate::devices::interrupt;

/// `gemm` computes up to so many results as plain dot products, where both operands lie along the sum.
const DOTS: usize = 256;

/// The most work in one call of `gemm`, which cannot be interrupted: about a millisecond's.
const CALL_WORK: usize = 1 << 23;
/// `gemm` sums about this many terms at a time itself, so cutting a sum into such parts costs little.
const CALL_TERMS: usize = 512;

impl MatrixMut<'_> {
    /// Sets the matrix to `scale * a * b`, or adds that to it, on this thread. A long product gives way as it goes.
    pub(in super::super) fn product(&mut self, a: Matrix, b: Matrix, scale: f32, add: bool) {
        assert!(self.shape == [a.shape[0], b.shape[1]] && a.shape[1] == b.shape[0]);
        let [m, n] = self.shape;
        match Method::choose(a, b) {
            Method::Gemm if work(m, n, a.shape[1]) > CALL_WORK => self.by_gemm_in_parts(a, b, scale, add),
            Method::Gemm => self.by_gemm(a, b, scale, add),
            Method::Dots => {
                let width = DOTS / m / 4 * 4;
                for columns in (0..n).step_by(width).map(|first| first..n.min(first + width)) {
                    if !interrupt::proceeds() {
                        return;
                    }
                    self.part(0..m, columns.clone()).by_gemm(a, b.columns(columns), scale, add);
                }
            }
            // SAFETY: the method is chosen only on a processor with AVX2, and a level only if the processor has it.
            #[cfg(target_arch = "x86_64")]
            Method::Blocked => unsafe {
                match simd::chosen() {
                    Ok(Level::Avx512) => super::blocked::with_avx512(self, a, b, scale, add),
                    _ => super::blocked::with_avx2(self, a, b, scale, add),
                }
            },
        }
    }

    /// The parts depend on the shapes alone.
    fn by_gemm_in_parts(&mut self, a: Matrix, b: Matrix, scale: f32, add: bool) {
        let [m, n] = self.shape;
        let k = a.shape[1];
        let depth = (k / work(m, n, k).div_ceil(CALL_WORK)).max(1).next_multiple_of(CALL_TERMS).min(k);
        let height = m.div_ceil(work(m, n, depth).div_ceil(CALL_WORK)).next_multiple_of(48);
        for terms in (0..k).step_by(depth).map(|first| first..k.min(first + depth)) {
            for rows in (0..m).step_by(height).map(|first| first..m.min(first + height)) {
                if !interrupt::proceeds() {
                    return;
                }
                let a = a.rows(rows.clone()).columns(terms.clone());
                self.part(rows, 0..n).by_gemm(a, b.rows(terms.clone()), scale, add || terms.start > 0);
            }
        }
    }

    #[rustfmt::skip]
    fn by_gemm(&mut self, a: Matrix, b: Matrix, scale: f32, add: bool) {
        let ([m, n], k) = (self.shape, a.shape[1]);
        let [[a_row, a_column], [b_row, b_column]] = [a, b].map(|matrix| matrix.strides.map(|stride| stride as isize));
        // SAFETY: the shapes agree, and each constructor checked that its matrix lies within its slice. The output
        // is borrowed exclusively, so it overlaps neither input. `gemm` takes column strides first, and computes
        // `alpha * out + beta * a * b`.
        unsafe {
            gemm::gemm(
                m, n, k,
                self.start, 1, self.stride as isize, add,
                a.data.as_ptr(), a_column, a_row,
                b.data.as_ptr(), b_column, b_row,
                1.0, scale, false, false, false, gemm::Parallelism::None,
            );
        }
    }
}

enum Method {
    Gemm,
    /// `gemm` again, on so few columns at a time that it packs nothing.
    Dots,
    #[cfg(target_arch = "x86_64")]
    Blocked,
}

impl Method {
    /// Goes by the processor, as `gemm` does, so that the chosen level changes no result.
    fn choose(a: Matrix, b: Matrix) -> Self {
        let ([m, k], n) = (a.shape, b.shape[1]);
        let are_dots = |most_rows| a.strides[1] == 1 && b.strides[0] == 1 && (2..=most_rows).contains(&m) && k >= 8 * m;
        match simd::best() {
            _ if are_dots(8) => Self::Dots,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if are_dots(32) => Self::Dots,
            _ if m <= 4 || n <= 4 || k == 0 => Self::Gemm,
            // `gemm` is slow to pack a `b` that lies by columns, and quick to read one by rows where it lies.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 if b.strides[1] != 1 || m > 16 => Self::Blocked,
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 if b.strides[1] != 1 => Self::Blocked,
            _ => Self::Gemm,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Product = fn(&mut MatrixMut, Matrix, Matrix, f32, bool);

    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
    fn products() -> Vec<Product> {
        let mut all: Vec<Product> = vec![|out, a, b, scale, add| out.product(a, b, scale, add)];
        #[cfg(target_arch = "x86_64")]
        {
            use super::super::blocked::{with_avx2, with_avx512};
            if simd::best() != Level::Portable {
                // SAFETY: both other levels have AVX2.
                all.push(|out, a, b, scale, add| unsafe { with_avx2(out, a, b, scale, add) });
            }
            if simd::best() == Level::Avx512 {
                // SAFETY: the processor has it.
                all.push(|out, a, b, scale, add| unsafe { with_avx512(out, a, b, scale, add) });
            }
        }
        all
    }

    /// By rows, by columns, or with gaps both ways.
    fn laid_out(data: &[f32], shape: [usize; 2], layout: usize) -> Matrix<'_> {
        Matrix::new(data, 1, shape, [[shape[1] + 1, 1], [1, shape[0] + 2], [2 * shape[1], 2]][layout])
    }

    #[test]
    fn a_product_in_parts_is_exact() {
        let data: Vec<f32> = (0..1 << 20).map(|i: u64| (i * i * 7919 % 1009 % 9) as f32 - 4.0).collect();
        for [m, n, k] in [[500, 700, 1100], [3, 900, 1030]] {
            let (a, b) = (Matrix::dense(&data, m, k), Matrix::dense(&data[9..], k, n));
            let [mut whole, mut parts] = [(); 2].map(|()| vec![3.0; m * n]);
            MatrixMut::dense(&mut whole, m, n).by_gemm(a, b, 0.5, false);
            MatrixMut::dense(&mut parts, m, n).by_gemm_in_parts(a, b, 0.5, false);
            assert!(whole == parts, "{m} x {n} x {k}");
        }
    }

    /// The values are small integers, so that every order of summation is exact.
    #[test]
    fn every_method_is_exact_at_every_edge_and_writes_nothing_else() {
        let data: Vec<f32> = (0..1 << 19).map(|i: u64| (i * i * 7919 % 1009 % 9) as f32 - 4.0).collect();
        let edges = (1..=130).map(|n| [1 + n % 13, n, 1 + n * 7 % 23]);
        let shapes =
            edges.chain([[2, 300, 17], [7, 77, 60], [31, 21, 250], [55, 50, 330], [9, 530, 321], [5, 1100, 3]]);
        for (case, [m, n, k]) in shapes.enumerate() {
            for layouts in 0..9 {
                let (a, b) = (laid_out(&data, [m, k], layouts / 3), laid_out(&data[9..], [k, n], layouts % 3));
                let at = |x: Matrix, row: usize, column: usize| x.data[row * x.strides[0] + column * x.strides[1]];
                let (add, mut wanted) = ((case + layouts) % 2 == 0, vec![3.0; m * (n + 5)]);
                for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
                    let sum: f32 = (0..k).map(|term| at(a, row, term) * at(b, term, column)).sum();
                    wanted[row * (n + 5) + 2 + column] = 0.5 * sum + if add { 3.0 } else { 0.0 };
                }
                for (method, product) in products().into_iter().enumerate() {
                    let mut got = vec![3.0; wanted.len()];
                    product(&mut MatrixMut::dense(&mut got, m, n + 5).part(0..m, 2..n + 2), a, b, 0.5, add);
                    assert!(got == wanted, "method {method}, {m} x {n} x {k}, layouts {layouts}");
                }
            }
        }
    }
}
