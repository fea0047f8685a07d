//! `RNN`, `GRU` and `LSTM`. The input's part of the gates is one product over all the steps.

use super::index::reverse_sequences;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, Outputs, beside, outputs};
use crate::onnx::errors::require;
use crate::{Result, Tensor};

type Activation = fn(&Tensor) -> Tensor;

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    /// The gates are update, reset and new. The reset gate applies before the recurrent product, or after it.
    Gru {
        resets_after: bool,
    },
    /// The gates are input, output, forget and cell.
    Lstm,
}

impl Cell {
    fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm => 4,
        }
    }
}

struct Layer {
    cell: Cell,
    /// For each direction, whether it reads from the end, and its activations.
    directions: Vec<(bool, Vec<Activation>)>,
    clip: Option<f64>,
    is_batch_first: bool,
}

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    let (cell, usual): (_, &[&str]) = match op_type {
        "RNN" => (Cell::Plain, &["Tanh"]),
        "GRU" => (Cell::Gru { resets_after: node.flag("linear_before_reset", false) }, &["Sigmoid", "Tanh"]),
        "LSTM" => (Cell::Lstm, &["Sigmoid", "Tanh", "Tanh"]),
        _ => return None,
    };
    // The weights give the same size.
    node.size("hidden_size");
    node.one_of("input_forget", &[0]);
    let ways: &[bool] = match node.choice("direction", &["forward", "reverse", "bidirectional"]) {
        "forward" => &[false],
        "reverse" => &[true],
        _ => &[false, true],
    };
    let names = node.texts("activations").unwrap_or_else(|| usual.repeat(2).into_iter().map(String::from).collect());
    if names.len() < ways.len() * usual.len() {
        node.refuse("too few activations");
    }
    let activation = |name: &String| -> Activation {
        match name.to_lowercase().as_str() {
            "sigmoid" => return Tensor::sigmoid,
            "relu" => return Tensor::relu,
            "tanh" => {}
            _ => node.refuse(format!("the activation {name:?}")),
        }
        Tensor::tanh
    };
    let activations = names.chunks(usual.len()).map(|names| names.iter().map(activation).collect());
    let directions = ways.iter().copied().zip(activations).collect();
    let layer = Layer { cell, directions, clip: node.float("clip"), is_batch_first: node.flag("layout", false) };
    Some(Kernel::with_outputs(if cell == Cell::Lstm { 3 } else { 2 }, move |call| layer.run(call)))
}

/// One direction's weights for a step.
struct Weights<'a> {
    /// `[width, gates * width]`.
    recurrent: Tensor,
    /// Only a GRU keeps this apart from the input's bias.
    recurrent_bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    activations: &'a [Activation],
    width: usize,
}

impl Layer {
    fn run(&self, call: &Call) -> Result<Outputs> {
        let time_first = |x: Tensor| if self.is_batch_first { x.transpose(0, 1) } else { x };
        let (input_weights, recurrent_weights) = (call.tensor(1)?, call.tensor(2)?);
        let x = time_first(beside(&call.tensor(0)?, &input_weights));
        let ([steps, batch, _], [ways, rows, width]) = (x.dims()?, recurrent_weights.dims()?);
        let fits = ways == self.directions.len() && rows == self.cell.gates() * width;
        require!(
            fits,
            Shape,
            "recurrent weights of {:?} do not fit its gates and directions",
            recurrent_weights.shape()
        );
        require!(steps > 0, Shape, "the sequences are empty");
        let [biases, lengths, peepholes] =
            [call.optional_tensor(3)?, call.optional_tensor(4)?, call.optional_tensor(7)?];
        // `[steps, batch, 1]`.
        let is_within = lengths
            .as_ref()
            .map(|lengths| Tensor::arange(0, steps, 1, x.device()).unsqueeze(1).lt(lengths).unsqueeze(2));

        let mut all = Vec::new();
        let mut last: Vec<Vec<Tensor>> = Vec::new();
        for (way, (is_reversed, activations)) in self.directions.iter().enumerate() {
            let turned = |x: &Tensor| match (is_reversed, &lengths) {
                (false, _) => Ok(x.clone()),
                (true, None) => Ok(x.flip(0)),
                (true, Some(lengths)) => reverse_sequences(x, lengths, 1, 0),
            };
            let [mut input_bias, mut recurrent_bias] =
                [0, rows].map(|first| Some(biases.as_ref()?.slice(way).narrow(0, first, rows)));
            if !matches!(self.cell, Cell::Gru { resets_after: true }) {
                input_bias = input_bias.zip(recurrent_bias.take()).map(|(a, b)| a + b);
            }
            let gates = turned(&x)?.linear(&input_weights.slice(way), input_bias.as_ref());
            let weights = Weights {
                recurrent: recurrent_weights.slice(way).transpose(0, 1),
                recurrent_bias,
                peepholes: peepholes.as_ref().map(|peepholes| peepholes.slice(way)),
                activations,
                width,
            };
            let first = |input| -> Result<Tensor> {
                let given = call.optional_tensor(input)?.map(|state| time_first(state).slice(way).cast(x.dtype()));
                Ok(given.unwrap_or_else(|| Tensor::zeros([batch, width], x.dtype(), x.device())))
            };
            let mut state = if self.cell == Cell::Lstm { vec![first(5)?, first(6)?] } else { vec![first(5)?] };
            let mut hidden = Vec::new();
            for (step, gates) in gates.split(1, 0).iter().enumerate() {
                let next = self.step(&gates.squeeze(0), &state, &weights);
                next[0].check()?;
                let is_within = is_within.as_ref().map(|is_within| is_within.slice(step));
                hidden.push(is_within.iter().fold(next[0].clone(), |new, is_within| is_within.where_cond(new, 0)));
                let kept = |(new, old): (Tensor, &Tensor)| {
                    is_within.iter().fold(new, |new, is_within| is_within.where_cond(new, old))
                };
                state = next.into_iter().zip(&state).map(kept).collect();
            }
            all.push(turned(&Tensor::stack(&hidden, 0))?);
            last.push(state);
        }
        let all = Tensor::stack(&all, 1);
        let member = |member: usize| {
            let states = Tensor::stack(&last.iter().map(|state| state[member].clone()).collect::<Vec<_>>(), 0);
            // ONNX does not say what a sequence of length 0 ends in. onnxruntime gives zeros.
            is_within.iter().fold(states, |states, is_within| is_within.slice(0).where_cond(states, 0))
        };
        let states = (0..last[0].len()).map(member).map(time_first);
        outputs([if self.is_batch_first { all.permute([2, 0, 1, 3]) } else { all }].into_iter().chain(states))
    }

    /// The state after one step, given the input's part of the gates.
    fn step(&self, input: &Tensor, state: &[Tensor], weights: &Weights) -> Vec<Tensor> {
        let Weights { recurrent, width, .. } = weights;
        let gate = |gates: &Tensor, number: usize| gates.narrow(-1, number * width, *width);
        let activate = |number: usize, x: Tensor| {
            weights.activations[number](&self.clip.into_iter().fold(x, |x, bound| x.clamp(-bound, bound)))
        };
        let hidden = &state[0];
        match self.cell {
            Cell::Plain => vec![activate(0, hidden.matmul(recurrent) + input)],
            Cell::Gru { resets_after } => {
                let own = match resets_after {
                    true => hidden.linear(&recurrent.transpose(0, 1), weights.recurrent_bias.as_ref()),
                    false => hidden.matmul(&recurrent.narrow(1, 0, 2 * width)),
                };
                let gates = activate(0, own.narrow(1, 0, 2 * width) + input.narrow(1, 0, 2 * width));
                let recalled = match resets_after {
                    true => gate(&gates, 1) * gate(&own, 2),
                    false => (gate(&gates, 1) * hidden).matmul(&gate(recurrent, 2)),
                };
                let candidate = activate(1, recalled + gate(input, 2));
                vec![(hidden - &candidate) * gate(&gates, 0) + candidate]
            }
            Cell::Lstm => {
                let gates = hidden.matmul(recurrent) + input;
                // Without peepholes, the three gates that lie side by side take one operation.
                let all = weights.peepholes.is_none().then(|| activate(0, gates.narrow(1, 0, 3 * width)));
                let opened = |number: usize, cell: &Tensor| match &all {
                    Some(all) => gate(all, number),
                    None => {
                        let peeped = |x: Tensor, peepholes| x + gate(peepholes, number) * cell;
                        activate(0, weights.peepholes.iter().fold(gate(&gates, number), peeped))
                    }
                };
                let cell = opened(0, &state[1]) * activate(1, gate(&gates, 3)) + opened(2, &state[1]) * &state[1];
                vec![opened(1, &cell) * weights.activations[2](&cell), cell]
            }
        }
    }
}
