//! One step of an LSTM, between its products. The gates lie side by side: input, forget, candidate and output.

use super::term::Term;
use crate::ops::BinaryOp::{SigmoidBackward, TanhBackward};
use crate::ops::UnaryOp::{Sigmoid, Tanh};

fn split(gates: Term) -> [Term; 4] {
    let width = gates.shape()[1] / 4;
    std::array::from_fn(|number| gates.narrow(1, number * width, width))
}

pub(in crate::ops) fn step<'a>(inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let [input, forget, candidate, output] = split(inputs[0] + inputs[1]);
    let gates = [input.unary(Sigmoid), forget.unary(Sigmoid), candidate.unary(Tanh), output.unary(Sigmoid)];
    let [input, forget, candidate, output] = gates;
    let cell = input * candidate + forget * inputs[2];
    vec![cell.unary(Tanh) * output, cell, Term::concat(&gates, 1)]
}

pub(in crate::ops) fn step_backward<'a>(inputs: &[Term<'a>]) -> Vec<Term<'a>> {
    let [hidden_grad, cell_grad, gates, before, after] = *inputs else { unreachable!("it has five inputs") };
    let [input, forget, candidate, output] = split(gates);
    let squashed = after.unary(Tanh);
    let cell_grad = (hidden_grad * output).binary(TanhBackward, squashed) + cell_grad;
    let gate_grads = [
        (cell_grad * candidate).binary(SigmoidBackward, input),
        (cell_grad * before).binary(SigmoidBackward, forget),
        (cell_grad * input).binary(TanhBackward, candidate),
        (hidden_grad * squashed).binary(SigmoidBackward, output),
    ];
    vec![Term::concat(&gate_grads, 1), cell_grad * forget]
}
