//! One step of an LSTM, between its products. A row's gates lie side by side: input, forget, candidate and output.

use bytemuck::cast_slice_mut;

use super::lanes::{edit, map};
use super::math::{sigmoid, tanh};
use super::pieces::{Inputs, Reader};
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;

/// About how many cheap operations a step takes for each element of the state.
const COST: usize = 40;

fn split(gates: &[f32]) -> [&[f32]; 4] {
    let width = gates.len() / 4;
    std::array::from_fn(|number| &gates[number * width..][..width])
}

fn split_mut(gates: &mut [f32]) -> [&mut [f32]; 4] {
    let mut gates = gates.chunks_mut(gates.len() / 4);
    std::array::from_fn(|_| gates.next().expect("there are four gates"))
}

pub(super) fn step(inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [hidden, cell, gates] = outputs else { unreachable!("a step has three outputs") };
    let [batch, width] = cell.shape.array();
    let parts = [&Reader::new(inputs[0])?, &Reader::new(inputs[1])?];
    let before = inputs[2].dense::<f32>()?;
    let rows = pool::per_piece(COST * width);
    let [hidden, cell] = [hidden, cell].map(|out| cast_slice_mut::<_, f32>(out.bytes).chunks_mut(rows * width));
    let pieces = cast_slice_mut::<_, f32>(gates.bytes).chunks_mut(rows * 4 * width).zip(hidden.zip(cell));
    pool::try_for_each(COST * batch * width, pieces.enumerate(), |(piece, (gates, (hidden, cell)))| {
        let mut parts = Inputs::new(parts);
        let states = hidden.chunks_mut(width).zip(cell.chunks_mut(width));
        for (row, (gates, (hidden, cell))) in (piece * rows..).zip(gates.chunks_mut(4 * width).zip(states)) {
            let parts = parts.get(row * 4 * width, 4 * width)?;
            vectorized!(step_row(parts, &before[row * width..], [hidden, cell, gates]));
        }
        Ok(())
    })
}

#[inline(always)]
#[rustfmt::skip]
fn step_row(parts: [&[f32]; 2], before: &[f32], [hidden, cell, gates]: [&mut [f32]; 3]) {
    let [from_hidden, from_input] = parts.map(split);
    for (number, gate) in split_mut(gates).into_iter().enumerate() {
        let parts = [from_hidden[number], from_input[number]];
        match number {
            2 => map(gate, parts, #[inline(always)] |[a, b]| tanh(a + b)),
            _ => map(gate, parts, #[inline(always)] |[a, b]| sigmoid(a + b)),
        }
    }
    let [input, forget, candidate, output] = split(gates);
    map(cell, [input, candidate, forget, before], |[input, candidate, forget, before]| {
        input * candidate + forget * before
    });
    map(hidden, [cell, output], #[inline(always)] |[cell, output]| tanh(cell) * output);
}

pub(super) fn step_backward(inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let [gate_grads, carried] = outputs else { unreachable!("a step has two gradients") };
    let [batch, width] = carried.shape.array();
    let [hidden_grad, cell_grad, before, after] = [0, 1, 3, 4].map(|number| Reader::new(inputs[number]));
    let states = [&hidden_grad?, &cell_grad?, &before?, &after?];
    let gates = inputs[2].dense::<f32>()?;
    let rows = pool::per_piece(COST * width);
    let gate_grads = cast_slice_mut::<_, f32>(gate_grads.bytes).chunks_mut(rows * 4 * width);
    let pieces = gate_grads.zip(cast_slice_mut::<_, f32>(carried.bytes).chunks_mut(rows * width));
    pool::try_for_each(COST * batch * width, pieces.enumerate(), |(piece, (gate_grads, carried))| {
        let mut states = Inputs::new(states);
        let outputs = gate_grads.chunks_mut(4 * width).zip(carried.chunks_mut(width));
        for (row, (gate_grads, carried)) in (piece * rows..).zip(outputs) {
            let states = states.get(row * width, width)?;
            vectorized!(backward_row(states, &gates[row * 4 * width..][..4 * width], gate_grads, carried));
        }
        Ok(())
    })
}

#[inline(always)]
#[rustfmt::skip]
fn backward_row(states: [&[f32]; 4], gates: &[f32], gate_grads: &mut [f32], carried: &mut [f32]) {
    let [hidden_grad, cell_grad, before, after] = states;
    let [input, forget, candidate, output] = split(gates);
    let [input_grad, forget_grad, candidate_grad, output_grad] = split_mut(gate_grads);
    let through_sigmoid = |[grad, factor, gate]: [f32; 3]| grad * factor * gate * (1.0 - gate);
    let through_tanh = |[grad, factor, value]: [f32; 3]| grad * factor * (1.0 - value * value);

    // Until their own values are due, two of the outputs hold the squashed cell state and the cell state's whole gradient.
    let squashed = &mut *input_grad;
    map(squashed, [after], #[inline(always)] |[after]| tanh(after));
    map(output_grad, [hidden_grad, squashed, output], through_sigmoid);
    map(carried, [hidden_grad, output, squashed, cell_grad], |[a, b, c, rest]| through_tanh([a, b, c]) + rest);
    map(input_grad, [carried, candidate, input], through_sigmoid);
    map(forget_grad, [carried, before, forget], through_sigmoid);
    map(candidate_grad, [carried, input, candidate], through_tanh);
    edit(carried, [forget], |grad, [forget]| grad * forget);
}
