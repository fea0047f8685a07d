//! The operators that run subgraphs. A condition is read from the device only if it depends on the data.

use super::array::integer;
use super::attributes::Attributes;
use super::call::{Outputs, dimension};
use super::errors::{invalid, require};
use super::graph::{Graph, Node};
use super::run::Run;
use super::value::Value;
use super::{Dimension, ValueInfo};
use crate::{DType, Result, Tensor};

/// A loop that has not ended after so many turns is an error.
const MAX_TURNS: i64 = 1 << 20;

fn holds(condition: &Value) -> Result<bool> {
    Ok(integer(condition.item()?) != 0)
}

fn given(run: &Run, node: &Node, first: usize) -> Result<Vec<Value>> {
    let input = |number| run.input(node, number).ok_or_else(|| invalid(format!("its input {number} is missing")));
    (first..node.inputs.len()).map(input).collect()
}

/// `If`.
pub(super) fn branch(run: &mut Run, node: &Node) -> Result<Outputs> {
    let condition = run.input(node, 0).ok_or_else(|| invalid("it has no condition"))?;
    run.graph(&node.subgraphs[usize::from(!holds(&condition)?)], Vec::new())
}

/// `Loop`. Its body takes the turn, the condition and the state, and gives the condition, the state and a row of each
/// of the other outputs.
pub(super) fn repeat(run: &mut Run, node: &Node) -> Result<Outputs> {
    let body = &node.subgraphs[0];
    let turns = run.input(node, 0).map(|turns| turns.item()).transpose()?.map_or(i64::MAX, integer);
    let has_condition = node.input(1).is_some();
    let mut condition = run.input(node, 1).unwrap_or_else(|| Value::scalar(true, DType::Bool));
    let mut state = given(run, node, 2)?;
    require!(body.outputs.len() > state.len(), Invalid, "its body has too few outputs");
    let mut rows = vec![Vec::new(); body.outputs.len() - 1 - state.len()];
    for turn in 0..turns {
        if has_condition && !holds(&condition)? {
            break;
        }
        require!(turn < MAX_TURNS, Invalid, "it has not ended after the limit of {MAX_TURNS} turns");
        let inputs = [Value::scalar(turn, DType::I64), condition].into_iter().chain(state).collect();
        state = take_turn(run, body, inputs, &mut rows)?;
        condition = state.remove(0);
    }
    let declared = &body.declared[1 + state.len()..];
    Ok(state.into_iter().chain(rows.iter().zip(declared).map(|(rows, row)| stacked(run, rows, row, 0))).collect())
}

/// Runs a body once. Its last outputs are added to `rows`, and the others are returned.
fn take_turn(run: &mut Run, body: &Graph, inputs: Vec<Value>, rows: &mut [Vec<Tensor>]) -> Result<Vec<Value>> {
    let mut outputs = run.graph(body, inputs)?.into_vec();
    let new_rows = outputs.split_off(outputs.len() - rows.len());
    for (rows, row) in rows.iter_mut().zip(new_rows) {
        rows.push(row.to_tensor(run.device)?);
    }
    Ok(outputs)
}

/// With no turn, a row has the dtype and the shape that the body declares, and its dynamic sizes are 0.
fn stacked(run: &Run, rows: &[Tensor], declared: &Option<ValueInfo>, axis: i64) -> Value {
    if !rows.is_empty() {
        return Tensor::stack(rows, axis).into();
    }
    let size = |dimension: &Dimension| if let Dimension::Fixed(size) = dimension { *size } else { 0 };
    let shape: Vec<usize> = declared.iter().flat_map(|row| &row.shape).flatten().map(size).collect();
    let dtype = declared.as_ref().map_or(DType::F32, |row| row.dtype);
    Tensor::zeros([], dtype, run.device).expand(shape).unsqueeze(axis).narrow(axis, 0, 0).into()
}

/// `Scan`. Its body takes the state and a row of each scanned input, and gives the state and a row of each other output.
#[derive(Clone)]
pub(super) struct Scan {
    scanned: usize,
    input_axes: Vec<i64>,
    input_directions: Vec<i64>,
    output_axes: Vec<i64>,
    output_directions: Vec<i64>,
}

impl Scan {
    pub(super) fn new(node: &Attributes) -> Self {
        if node.opset < 9 {
            node.refuse("an opset before 9");
        }
        let list = |name| node.integers(name).unwrap_or_default();
        Self {
            scanned: node.required("num_scan_inputs", Attributes::size),
            input_axes: list("scan_input_axes"),
            input_directions: list("scan_input_directions"),
            output_axes: list("scan_output_axes"),
            output_directions: list("scan_output_directions"),
        }
    }

    pub(super) fn run(&self, run: &mut Run, node: &Node) -> Result<Outputs> {
        let setting = |list: &[i64], number: usize| list.get(number).copied().unwrap_or(0);
        let body = &node.subgraphs[0];
        let mut state = given(run, node, 0)?;
        let count = state.len().checked_sub(self.scanned).ok_or_else(|| invalid("it has too few inputs"))?;
        require!(body.outputs.len() >= count, Invalid, "its body has too few outputs");
        let mut scanned = Vec::new();
        for (number, input) in state.split_off(count).into_iter().enumerate() {
            let input = input.to_tensor(run.device)?;
            let dim = dimension(setting(&self.input_axes, number), input.rank())?;
            scanned.push((if setting(&self.input_directions, number) == 0 { input } else { input.flip(dim) }, dim));
        }
        let turns = scanned[0].0.shape()[scanned[0].1];
        let are_even = scanned.iter().all(|(input, dim)| input.shape()[*dim] == turns);
        require!(are_even, Shape, "the inputs that it scans differ in length");
        require!(turns as i64 <= MAX_TURNS, Invalid, "{turns} turns are past the limit of {MAX_TURNS}");
        let mut rows = vec![Vec::new(); body.outputs.len() - count];
        for turn in 0..turns {
            state.extend(scanned.iter().map(|(input, dim)| input.narrow(*dim, turn, 1).squeeze(*dim).into()));
            state = take_turn(run, body, state, &mut rows)?;
        }
        for (number, mut rows) in rows.into_iter().enumerate() {
            if setting(&self.output_directions, number) != 0 {
                rows.reverse();
            }
            state.push(stacked(run, &rows, &body.declared[count + number], setting(&self.output_axes, number)));
        }
        Ok(state.into())
    }
}
