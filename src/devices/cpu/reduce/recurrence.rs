//! Running products, and the recurrence that their gradient needs. As in PyTorch, the running value of floats is an `f64`.

use bytemuck::Pod;

use crate::Result;
use crate::devices::cpu::lanes::parts;
use crate::devices::cpu::number::Number;
use crate::devices::cpu::pool;
use crate::devices::cpu::simd::vectorized;
use crate::devices::cpu::view::{Out, Scratch, View};

/// Each step along a row waits for the one before it, so this many rows take turns, and the processor overlaps them.
const ROWS: usize = 4;
/// The steps in a row's turn.
const TURN: usize = 16;

pub(in crate::devices::cpu) fn recurrence(dim: usize, inputs: &[View], out: &mut Out) -> Result<()> {
    let narrow = |total: f64| total as f32;
    match *inputs {
        [a, b] => {
            let step = |total: f64, [a, b]: [f32; 2]| total * f64::from(a) + f64::from(b);
            scan(dim, [a, b], out, Steps { start: |[_, b]: [f32; 2]| f64::from(b), step, store: narrow })
        }
        [a] if a.dtype.is_float() => {
            let step = |total: f64, [a]: [f32; 1]| total * f64::from(a);
            scan(dim, [a], out, Steps { start: |[a]: [f32; 1]| f64::from(a), step, store: narrow })
        }
        _ => {
            let step = |total: i64, [a]: [i64; 1]| total.wrapping_mul(a);
            scan(dim, [inputs[0]], out, Steps { start: |[a]: [i64; 1]| a, step, store: |total| total })
        }
    }
}

/// How a running value starts, takes in the next elements, and becomes a result.
struct Steps<A, B, C> {
    start: A,
    step: B,
    store: C,
}

fn scan<C: Number, T: Pod, const N: usize>(
    dim: usize,
    inputs: [View; N],
    out: &mut Out,
    steps: Steps<impl Fn([C; N]) -> T + Sync, impl Fn(T, [C; N]) -> T + Sync, impl Fn(T) -> C + Sync>,
) -> Result<()> {
    let Steps { start, step, store } = steps;
    let [_, len, inner] = out.shape.around(dim);
    let dense = inputs.iter().map(View::dense::<C>).collect::<Result<Vec<_>>>()?;
    let mut out = out.staged::<C>()?;
    let band = len * if inner == 1 { ROWS } else { inner };
    let piece = pool::per_piece(4 * band) * band;
    pool::try_for_each(4 * out.len(), out.chunks_mut(piece).enumerate(), |(number, out)| {
        let mut totals = Scratch::<T>::new(inner)?;
        for (first, out) in (number * piece..).step_by(band).zip(out.chunks_mut(band)) {
            let inputs: [&[C]; N] = std::array::from_fn(|input| &dense[input][first..][..out.len()]);
            let at = |index: usize| -> [C; N] { std::array::from_fn(|input| inputs[input][index]) };
            if inner == 1 {
                let mut totals = [T::zeroed(); ROWS];
                for (row, total) in (0..out.len()).step_by(len).zip(&mut totals) {
                    *total = start(at(row));
                    out[row] = store(*total);
                }
                for place in (1..len).step_by(TURN) {
                    let steps = TURN.min(len - place);
                    for (first, total) in (place..out.len()).step_by(len).zip(&mut totals) {
                        let inputs = parts(inputs, first, steps);
                        let mut running = *total;
                        for (index, out) in out[first..][..steps].iter_mut().enumerate() {
                            running = step(running, std::array::from_fn(|input| inputs[input][index]));
                            *out = store(running);
                        }
                        *total = running;
                    }
                }
                continue;
            }
            vectorized!(for (row, out) in out.chunks_mut(inner).enumerate() {
                let inputs = inputs.map(|input| &input[row * inner..][..inner]);
                for (column, (total, out)) in totals.iter_mut().zip(out).enumerate() {
                    let values = std::array::from_fn(|input| inputs[input][column]);
                    *total = if row == 0 { start(values) } else { step(*total, values) };
                    *out = store(*total);
                }
            });
        }
        Ok(())
    })
}
