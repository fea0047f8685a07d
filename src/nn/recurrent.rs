//! Recurrent layers, on inputs of `[batch, length, features]`.

use super::layers::uniform;
use super::{Dropout, Module, Param, Parts, PartsMut};
use crate::error::ensure;
use crate::tensor::{Cell, layer_operation};
use crate::{DType, Device, Result, Tensor};

const MAX_LAYERS: usize = 1024;

/// The settings of an [`Lstm`] or a [`Gru`]. The defaults are PyTorch's: one layer, one direction, biases, no dropout.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct RnnOptions {
    layers: usize,
    bidirectional: bool,
    bias: bool,
    dropout: f64,
}

impl Default for RnnOptions {
    fn default() -> Self {
        Self { layers: 1, bidirectional: false, bias: true, dropout: 0.0 }
    }
}

impl RnnOptions {
    /// How many layers are stacked, from 1 to 1,024.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Whether each layer also reads the sequence from its end.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { bidirectional, ..self }
    }

    /// Leaves out the biases of the gates.
    pub fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }

    /// The probability of dropout on the output of each layer but the last, in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

/// A long short-term memory, with the parameters of PyTorch's `LSTM`, such as `weight_ih_l0` and `bias_hh_l1_reverse`.
/// It is batch first.
///
/// ```
/// use consort::nn::{Lstm, RnnOptions};
/// use consort::{Device, Tensor};
///
/// let device = Device::default();
/// let lstm = Lstm::new(3, 8, RnnOptions::default().layers(2).bidirectional(true), device);
/// let lengths = Tensor::from_vec(vec![5i64, 2], [2], device);
/// let (outputs, (hidden, _cell)) = lstm.forward(&Tensor::randn([2, 5, 3], device), None, Some(&lengths));
/// assert_eq!((outputs.dims()?, hidden.dims()?), ([2, 5, 16], [4, 2, 8]));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

/// A gated recurrent unit, with the parameters of PyTorch's `GRU`. It is used as an [`Lstm`] is, and has no cell state.
#[derive(Clone, Debug)]
pub struct Gru(Stack);

impl Lstm {
    /// A layer with random weights, from `inputs` features to a state of `width`.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, options: RnnOptions, device: Device) -> Self {
        Self(Stack::new("Lstm::new", Cell::Lstm, [inputs, width], options, device))
    }

    /// Gives the last layer's outputs, `[batch, length, directions * width]`, and the last hidden and cell states.
    ///
    /// Each state is `[layers * directions, batch, width]`, and starts as zeros unless one is given. With integer `lengths`,
    /// `[batch]`, each sequence ends there, as a packed one does in PyTorch: what follows is not read, and gives zeros.
    #[track_caller]
    pub fn forward(
        &self,
        x: &Tensor,
        state: Option<(&Tensor, &Tensor)>,
        lengths: Option<&Tensor>,
    ) -> (Tensor, (Tensor, Tensor)) {
        let first = state.map_or_else(Vec::new, |(hidden, cell)| vec![hidden, cell]);
        let (outputs, last) = self.0.forward("lstm", x, &first, lengths);
        (outputs, (last.slice(0), last.slice(1)))
    }
}

impl Gru {
    /// A layer with random weights, from `inputs` features to a state of `width`.
    #[track_caller]
    pub fn new(inputs: usize, width: usize, options: RnnOptions, device: Device) -> Self {
        Self(Stack::new("Gru::new", Cell::Gru, [inputs, width], options, device))
    }

    /// Gives the last layer's outputs and the last state; see [`Lstm::forward`].
    #[track_caller]
    pub fn forward(&self, x: &Tensor, state: Option<&Tensor>, lengths: Option<&Tensor>) -> (Tensor, Tensor) {
        let (outputs, last) = self.0.forward("gru", x, state.as_slice(), lengths);
        (outputs, last.slice(0))
    }
}

#[derive(Clone, Debug)]
struct Stack {
    cell: Cell,
    /// Each layer's directions.
    directions: Vec<Direction>,
    options: RnnOptions,
    dropout: Dropout,
}

/// One layer's parameters for one direction.
#[derive(Clone, Debug)]
struct Direction {
    weight_ih: Param,
    weight_hh: Param,
    bias_ih: Option<Param>,
    bias_hh: Option<Param>,
}

impl Stack {
    #[track_caller]
    fn new(name: &'static str, cell: Cell, [inputs, width]: [usize; 2], options: RnnOptions, device: Device) -> Self {
        let mut stack = Self { cell, directions: Vec::new(), options, dropout: Dropout::new(options.dropout) };
        let ways = stack.ways();
        let gates = width.saturating_mul(cell.gates());
        let bound = (width.max(1) as f64).sqrt().recip();
        // A count of layers that is out of range is reported by `forward`.
        for number in 0..ways * options.layers.clamp(1, MAX_LAYERS) {
            let features = if number < ways { inputs } else { width.saturating_mul(ways) };
            stack.directions.push(Direction {
                weight_ih: uniform(name, &[gates, features], bound, device),
                weight_hh: uniform(name, &[gates, width], bound, device),
                bias_ih: if options.bias { Some(uniform(name, &[gates], bound, device)) } else { None },
                bias_hh: if options.bias { Some(uniform(name, &[gates], bound, device)) } else { None },
            });
        }
        stack
    }

    /// How many directions a layer has.
    fn ways(&self) -> usize {
        1 + usize::from(self.options.bidirectional)
    }

    /// Gives the outputs, and the last states as `[members, layers * directions, batch, width]`.
    #[track_caller]
    fn forward(&self, name: &'static str, x: &Tensor, first: &[&Tensor], lengths: Option<&Tensor>) -> (Tensor, Tensor) {
        let operands: Vec<&Tensor> = [x].into_iter().chain(first.iter().copied()).chain(lengths).collect();
        layer_operation(name, &self.directions[0].weight_ih, &operands, || {
            let layers = self.options.layers;
            ensure!((1..=MAX_LAYERS).contains(&layers), Invalid, "it needs 1 to {MAX_LAYERS} layers, not {layers}");
            ensure!(x.float()?.rank() == 3, Shape, "the input must be [batch, length, features]");
            let [batch, steps, _] = x.sizes()?;
            ensure!(steps > 0, Shape, "the sequences are empty");
            let first = self.first_states(x, first)?;
            let lengths = lengths.map(|lengths| Lengths::new(lengths, [steps, batch], x.device())).transpose()?;
            let masked = |x: Tensor| lengths.iter().fold(x, |x, lengths| x.masked_fill(&lengths.is_past, 0));
            let reversed = |x: &Tensor| lengths.as_ref().map_or_else(|| x.flip(0), |lengths| lengths.reversed(x));

            let mut x = masked(x.transpose(0, 1));
            let mut last = Vec::new();
            for (layer, directions) in self.directions.chunks(self.ways()).enumerate() {
                if layer > 0 {
                    // Dropout is batch first, so that a row's mask does not depend on its shard.
                    x = self.dropout.forward(&x.transpose(0, 1)).transpose(0, 1);
                }
                let mut outputs = Vec::new();
                for (way, direction) in directions.iter().enumerate() {
                    let turned = |x: &Tensor| if way == 0 { x.clone() } else { reversed(x) };
                    let states = direction.run(self.cell, &turned(&x), &first.slice((.., last.len())))?;
                    last.push(
                        lengths.as_ref().map_or_else(|| states.slice((.., -1..)), |lengths| lengths.last(&states)),
                    );
                    outputs.push(turned(&states.slice((0, 1..))));
                }
                x = masked(if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, 2) });
            }
            Ok((x.transpose(0, 1), Tensor::cat(&last, 1)))
        })
    }

    /// `[members, layers * directions, batch, width]`.
    fn first_states(&self, x: &Tensor, given: &[&Tensor]) -> Result<Tensor> {
        let [_, width] = self.directions[0].weight_hh.sizes()?;
        let shape = [self.directions.len(), x.shape()[0], width];
        if given.is_empty() {
            return Ok(Tensor::zeros([&[self.cell.members()], &shape[..]].concat(), x.dtype(), x.device()));
        }
        for state in given {
            ensure!(state.shape() == shape, Shape, "a state must be {shape:?}, not {:?}", state.shape());
        }
        Ok(Tensor::stack(&given.iter().copied().cloned().collect::<Vec<_>>(), 0))
    }
}

impl Direction {
    /// All the states, for an input of `[steps, batch, features]`; see [`Cell::run`].
    fn run(&self, cell: Cell, x: &Tensor, first: &Tensor) -> Result<Tensor> {
        let [input_bias, hidden_bias] = [&self.bias_ih, &self.bias_hh].map(Option::as_deref);
        // An LSTM only adds its two biases, so that is done once and not at each step.
        if let (Cell::Lstm, Some(input_bias), Some(hidden_bias)) = (cell, input_bias, hidden_bias) {
            return cell.run(
                &x.linear(&self.weight_ih, Some(&(input_bias + hidden_bias))),
                first,
                &self.weight_hh,
                None,
            );
        }
        cell.run(&x.linear(&self.weight_ih, input_bias), first, &self.weight_hh, hidden_bias)
    }
}

/// Where each sequence ends. A cell runs on over the padding, and what it makes there is left out.
struct Lengths {
    /// `[batch, 1]`.
    lengths: Tensor,
    /// `[steps, batch, 1]`.
    is_past: Tensor,
    /// `[steps, batch, 1]`: each step's place when its sequence is reversed and its padding stays.
    mirrors: Tensor,
}

impl Lengths {
    fn new(lengths: &Tensor, [steps, batch]: [usize; 2], device: Device) -> Result<Self> {
        ensure!(lengths.dtype().is_integer(), DType, "lengths must be integers, not {}", lengths.dtype());
        ensure!(lengths.shape() == [batch], Shape, "the lengths must be [{batch}], not {:?}", lengths.shape());
        let lengths = lengths.to(device).cast(DType::I64).unsqueeze(1);
        let is_valid = lengths.ge(0).logical_and(lengths.le(steps));
        let lengths = lengths.checked(&is_valid, "a length is negative, or more than the input's")?;
        let places = Tensor::arange(0, steps, 1, device).reshape([steps, 1, 1]);
        let is_past = places.ge(&lengths);
        let mirrors = is_past.where_cond(&places, &lengths - 1 - &places);
        Ok(Self { lengths, is_past, mirrors })
    }

    fn reversed(&self, x: &Tensor) -> Tensor {
        x.gather(0, &self.mirrors.expand(x.shape()))
    }

    /// Of `[members, steps + 1, batch, width]`, the states at the sequences' ends.
    fn last(&self, states: &Tensor) -> Tensor {
        states.gather(1, &self.lengths.expand(states.slice((.., ..1)).shape()))
    }
}

macro_rules! list_parts {
    ($stack:expr, $parts:ident, $($borrow:tt)+) => {{
        let ways = $stack.ways();
        for (number, direction) in ($($borrow)+ $stack.directions).into_iter().enumerate() {
            let suffix = format!("l{}{}", number / ways, if number % ways == 1 { "_reverse" } else { "" });
            $parts.add(&format!("weight_ih_{suffix}"), $($borrow)+ direction.weight_ih);
            $parts.add(&format!("weight_hh_{suffix}"), $($borrow)+ direction.weight_hh);
            $parts.add(&format!("bias_ih_{suffix}"), $($borrow)+ direction.bias_ih);
            $parts.add(&format!("bias_hh_{suffix}"), $($borrow)+ direction.bias_hh);
        }
        $parts.add("dropout", $($borrow)+ $stack.dropout);
    }};
}

macro_rules! modules {
    ($($layer:ty),*) => {$(
        impl Module for $layer {
            fn parts<'a>(&'a self, parts: &mut Parts<'a>) {
                list_parts!(self.0, parts, &);
            }

            fn parts_mut<'a>(&'a mut self, parts: &mut PartsMut<'a>) {
                list_parts!(self.0, parts, &mut);
            }
        }
    )*};
}

modules!(Lstm, Gru);
