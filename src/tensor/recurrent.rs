//! Running an LSTM's or a GRU's cell along a sequence, as one node of the graph.
//!
//! Its gradient goes back through the steps by hand, so the recurrent weight gets one large product, and not a small one
//! and an addition for each step.

use super::Tensor;
use super::backward::by_formula;
use super::launch::apply_all;
use crate::ops::Op;
use crate::{DType, Result};

/// A kind of recurrent cell. Its gates lie side by side, in PyTorch's order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell {
    /// The gates are input, forget, cell and output. The state is the hidden one and the cell's.
    Lstm,
    /// The gates are reset, update and new. The state is the hidden one.
    Gru,
}

/// What a step gives: the state after it, and what its gradient needs.
struct Step {
    state: Vec<Tensor>,
    saved: Vec<Tensor>,
}

/// The gradients that a step passes on.
struct StepGradients {
    input_gates: Tensor,
    /// Absent if they are those of the input's gates.
    hidden_gates: Option<Tensor>,
    /// Of the last member of the state before the step, by the path that does not go through the gates.
    carried: Tensor,
}

impl Cell {
    pub(crate) fn gates(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }

    /// How many tensors its state has.
    pub(crate) fn members(self) -> usize {
        if self == Self::Lstm { 2 } else { 1 }
    }

    /// Every state from the `first` on, as `[members, steps + 1, batch, width]`.
    ///
    /// `input_gates` is the input's part of the gates, `[steps, batch, gates * width]`, and `first` is
    /// `[members, batch, width]`. `weight` and `bias` give the hidden state's part.
    pub(crate) fn run(
        self,
        input_gates: &Tensor,
        first: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let inputs: Vec<&Tensor> = [input_gates, first, weight].into_iter().chain(bias).collect();
        let saved_inputs: Vec<Tensor> = inputs.iter().copied().cloned().collect();
        let detached: Vec<Tensor> = inputs.iter().map(|input| input.detach()).collect();
        let mut saved = Vec::new();
        let is_tracked = inputs.iter().any(|input| input.is_tracked());
        let states = self.forward(&detached, is_tracked.then_some(&mut saved))?;
        let saved_states = states.clone();
        Ok(states.record_holding(&inputs, move |visit| match visit.node {
            Some(_) => by_formula(visit.grad, &saved_inputs, |inputs| self.forward(inputs, None)),
            None => self.backward(visit.grad, &saved_states, &saved_inputs[2].detach(), &saved, visit.wanted),
        }))
    }

    /// The inputs are those of [`run`](Self::run). States are carried in `f32`.
    fn forward(self, inputs: &[Tensor], mut saved: Option<&mut Vec<Vec<Tensor>>>) -> Result<Tensor> {
        let [steps, batch, _] = inputs[0].sizes()?;
        let [members, _, width] = inputs[1].sizes()?;
        let dtype = inputs[0].dtype();
        // A product is quickest with a right operand whose rows lie in order. Several steps repay the copy.
        let weight = inputs[2].transpose(0, 1);
        let weight = if steps > 1 && weight.scheme().is_none() { weight.contiguous() } else { weight };
        let mut state: Vec<Tensor> = (0..members).map(|member| inputs[1].slice(member).cast(DType::F32)).collect();
        let mut states: Vec<Vec<Tensor>> = state.iter().map(|member| vec![member.cast(dtype)]).collect();
        for place in 0..steps {
            let hidden = states[0][place].matmul(&weight).cast(DType::F32);
            let hidden = inputs.get(3).into_iter().fold(hidden, |hidden, bias| hidden + bias);
            hidden.queued()?;
            let step = self.step(&inputs[0].slice(place), hidden, &state)?;
            if let Some(saved) = &mut saved {
                saved.push(step.saved);
            }
            state = step.state;
            states.iter_mut().zip(&state).for_each(|(all, member)| all.push(member.cast(dtype)));
        }
        Ok(Tensor::cat(&states.concat(), 0).reshape([members, steps + 1, batch, width]))
    }

    fn step(self, input_gates: &Tensor, hidden_gates: Tensor, state: &[Tensor]) -> Result<Step> {
        let width = input_gates.shape()[1] / self.gates();
        let gate = |gates: &Tensor, number: usize| gates.narrow(1, number * width, width);
        if self == Self::Lstm {
            let operands = [&hidden_gates, input_gates, &state[1]];
            if !operands.iter().any(|operand| operand.is_tracked()) {
                let [hidden, cell, gates] = apply_all(Op::LstmStep, &operands)?;
                return Ok(Step { saved: vec![gates, state[1].clone(), cell.clone()], state: vec![hidden, cell] });
            }
            // A second derivative goes through the formula.
            let gates = hidden_gates + input_gates;
            let cell = gate(&gates, 0).sigmoid() * gate(&gates, 2).tanh() + gate(&gates, 1).sigmoid() * &state[1];
            return Ok(Step { state: vec![cell.tanh() * gate(&gates, 3).sigmoid(), cell], saved: Vec::new() });
        }
        let reset = (gate(&hidden_gates, 0) + gate(input_gates, 0)).sigmoid();
        let recalled = gate(&hidden_gates, 2);
        let candidate = (&reset * &recalled + gate(input_gates, 2)).tanh();
        let update = (gate(&hidden_gates, 1) + gate(input_gates, 1)).sigmoid();
        let gap = &state[0] - &candidate;
        let hidden = &gap * &update + &candidate;
        Ok(Step { state: vec![hidden], saved: vec![reset, update, candidate, recalled, gap] })
    }

    /// `grads` are those of the state after the step.
    fn step_backward(self, saved: &[Tensor], grads: &[Tensor]) -> Result<StepGradients> {
        if self == Self::Lstm {
            let operands: Vec<&Tensor> = grads.iter().chain(saved).collect();
            let [input_gates, carried] = apply_all(Op::LstmStepBackward, &operands)?;
            return Ok(StepGradients { input_gates, hidden_gates: None, carried });
        }
        let [reset, update, candidate, recalled, gap] = saved else { unreachable!("a GRU's step saves five tensors") };
        let through_sigmoid = |grad: Tensor, y: &Tensor| (1.0 - y) * y * grad;
        let candidate_grad = (1.0 - candidate * candidate) * ((1.0 - update) * &grads[0]);
        let reset_grad = through_sigmoid(&candidate_grad * recalled, reset);
        let update_grad = through_sigmoid(&grads[0] * gap, update);
        Ok(StepGradients {
            hidden_gates: Some(Tensor::cat(&[reset_grad.clone(), update_grad.clone(), &candidate_grad * reset], 1)),
            input_gates: Tensor::cat(&[reset_grad, update_grad, candidate_grad], 1),
            carried: &grads[0] * update,
        })
    }

    /// The gradients of the inputs of [`run`](Self::run), from that of all the `states`.
    fn backward(
        self,
        grad: &Tensor,
        states: &Tensor,
        weight: &Tensor,
        saved: &[Vec<Tensor>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Tensor>>> {
        let [members, _, batch, width] = states.sizes()?;
        let steps = saved.len();
        let given = |member: usize, place: usize| grad.slice((member, place)).cast(DType::F32);
        let mut grads: Vec<Tensor> = (0..members).map(|member| given(member, steps)).collect();
        let mut input_gates = Vec::new();
        let mut hidden_gates = Vec::new();
        for (place, saved) in saved.iter().enumerate().rev() {
            let step = self.step_backward(saved, &grads)?;
            input_gates.push(step.input_gates.cast(states.dtype()));
            hidden_gates.extend(step.hidden_gates.map(|gates| gates.cast(states.dtype())));
            let through_gates = hidden_gates.last().or(input_gates.last()).expect("one has been added").matmul(weight);
            grads = vec![through_gates + given(0, place)];
            match self {
                Self::Lstm => grads.push(step.carried + given(1, place)),
                Self::Gru => grads[0] += step.carried,
            }
        }
        let in_order = |mut gates: Vec<Tensor>| {
            gates.reverse();
            Tensor::cat(&gates, 0)
        };
        let input_gates = in_order(input_gates);
        let hidden_gates = if hidden_gates.is_empty() { input_gates.clone() } else { in_order(hidden_gates) };
        let before = states.slice((0, ..steps)).reshape([steps * batch, width]);
        Ok(vec![
            Some(input_gates.reshape([steps, batch, self.gates() * width])),
            wanted[1].then(|| Tensor::stack(&grads, 0)),
            wanted[2].then(|| hidden_gates.transpose(0, 1).matmul(&before)),
            (wanted.get(3) == Some(&true)).then(|| hidden_gates.sum(0)),
        ])
    }
}
