//! One step of an LSTM, between its products, with a thread for each element of the state.

use super::gpu::Gpu;
use super::lang::{Value, split};
use super::math::{sigmoid, tanh};
use super::view::View;
use crate::Result;

/// Where an element of the state has its input, forget, candidate and output gates.
fn gate_places(element: Value, width: Value) -> [Value; 4] {
    let [row, column] = split(element, [width; 2]);
    [0usize, 1, 2, 3].map(|gate| (row * 4 + gate) * width + column)
}

pub(super) fn step(gpu: &Gpu, inputs: &[View], outputs: &[View]) -> Result<()> {
    let mut kernel = gpu.kernel("lstm_step");
    let width = kernel.size(outputs[0].shape()[1]);
    let [from_hidden, from_input, before] = [0, 1, 2].map(|number| kernel.input(&inputs[number]));
    let [hidden, cell, gates] = [0, 1, 2].map(|number| kernel.output(&outputs[number]));
    kernel.for_each(outputs[0].elements(), move |element| {
        let places = gate_places(element, width);
        let [input, forget, candidate, output] = places.map(|place| from_hidden.get(place) + from_input.get(place));
        let activated = [sigmoid(input), sigmoid(forget), tanh(candidate), sigmoid(output)];
        places.into_iter().zip(activated).for_each(|(place, gate)| gates.set(place, gate));
        let [input, forget, candidate, output] = activated;
        let after = input * candidate + forget * before.get(element);
        cell.set(element, after);
        hidden.set(element, tanh(after) * output);
    })
}

pub(super) fn step_backward(gpu: &Gpu, inputs: &[View], outputs: &[View]) -> Result<()> {
    let mut kernel = gpu.kernel("lstm_step_backward");
    let width = kernel.size(outputs[1].shape()[1]);
    let [hidden_grad, cell_grad, gates, before, after] = [0, 1, 2, 3, 4].map(|number| kernel.input(&inputs[number]));
    let [gate_grads, carried] = [0, 1].map(|number| kernel.output(&outputs[number]));
    kernel.for_each(outputs[1].elements(), move |element| {
        let through_sigmoid = |grad: Value, gate: Value| grad * gate * (1.0 - gate);
        let through_tanh = |grad: Value, value: Value| grad * (1.0 - value * value);
        let places = gate_places(element, width);
        let [input, forget, candidate, output] = places.map(|place| gates.get(place));
        let hidden_grad = hidden_grad.get(element);
        let squashed = tanh(after.get(element));
        let cell_grad = through_tanh(hidden_grad * output, squashed) + cell_grad.get(element);
        let grads = [
            through_sigmoid(cell_grad * candidate, input),
            through_sigmoid(cell_grad * before.get(element), forget),
            through_tanh(cell_grad * input, candidate),
            through_sigmoid(hidden_grad * squashed, output),
        ];
        places.into_iter().zip(grads).for_each(|(place, grad)| gate_grads.set(place, grad));
        carried.set(element, cell_grad * forget);
    })
}
