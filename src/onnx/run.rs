//! The interpreter. It queues each node's operations in order, and drops each value after its last use.

use std::collections::HashMap;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::call::{Call, Kernel, Outputs};
use super::control;
use super::errors::require;
use super::graph::{Action, Graph, Id, Node, Values};
use super::value::Value;
use crate::{Device, Error, Result};

/// The results of each graph's prelude, by the device and the number of the first. They hold until a weight changes.
pub(super) type Preludes = Mutex<HashMap<(Device, Id), Vec<Value>>>;

pub(super) struct Run<'a> {
    pub values: &'a Values,
    pub preludes: &'a Preludes,
    pub device: Device,
    pub is_training: bool,
    /// The values that are not constants, by their numbers.
    pub slots: Vec<Option<Value>>,
}

impl Run<'_> {
    pub(super) fn get(&self, id: Id) -> &Value {
        self.slots[id].as_ref().or_else(|| self.values.constant(id)).expect("a value is made before it is read")
    }

    pub(super) fn input(&self, node: &Node, number: usize) -> Option<Value> {
        node.input(number).map(|id| self.get(id).clone())
    }

    /// For the helpers of [`Call`] that take their operands as arguments.
    pub(super) fn context(&self) -> Call<'static> {
        Call { inputs: &[], device: Some(self.device), is_training: self.is_training }
    }

    pub(super) fn graph(&mut self, graph: &Graph, inputs: Vec<Value>) -> Result<Outputs> {
        let wanted = graph.inputs.len();
        require!(inputs.len() == wanted, Invalid, "its subgraph takes {wanted} inputs, not {}", inputs.len());
        graph.inputs.iter().zip(inputs).for_each(|(&id, value)| self.slots[id] = Some(value));
        self.prelude(graph)?;
        graph.nodes[graph.prelude.nodes..].iter().try_for_each(|node| self.node(node))?;
        let outputs = graph.outputs.iter().map(|&id| self.get(id).clone()).collect();
        for node in &graph.nodes {
            node.outputs.iter().for_each(|&id| self.slots[id] = None);
        }
        Ok(outputs)
    }

    /// Results that are tracked are computed in each run, since a backward pass uses up their graph.
    fn prelude(&mut self, graph: &Graph) -> Result<()> {
        let ids = &graph.prelude.results;
        let Some(&first) = ids.first() else { return Ok(()) };
        let kept = self.preludes.lock().get(&(self.device, first)).cloned();
        if let Some(results) = kept.filter(|results| results.iter().all(|value| value.check().is_ok())) {
            ids.iter().zip(results).for_each(|(&id, value)| self.slots[id] = Some(value));
            return Ok(());
        }
        graph.nodes[..graph.prelude.nodes].iter().try_for_each(|node| self.node(node))?;
        let results: Vec<Value> = ids.iter().map(|&id| self.get(id).clone()).collect();
        if !results.iter().flat_map(Value::tensors).any(|tensor| tensor.is_tracked()) {
            let _earlier = self.preludes.lock().insert((self.device, first), results);
        }
        Ok(())
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        // Most nodes of an exported graph compute sizes, and would only clutter a trace.
        let is_size = node.outputs.iter().all(|&id| self.values.0[id].is_size);
        let _span = (!is_size).then(|| tracing::debug_span!("node", node = &*node.name, op = &*node.op_type).entered());
        let outputs = match node.scope {
            Some(scope) => scope.in_scope(|| self.outputs(node)),
            None => self.outputs(node),
        };
        let outputs = outputs.map_err(|error| in_node(node, error))?;
        node.outputs.iter().zip(outputs).for_each(|(&id, value)| self.slots[id] = Some(value));
        node.frees.iter().for_each(|&id| self.slots[id] = None);
        Ok(())
    }

    fn outputs(&mut self, node: &Node) -> Result<Outputs> {
        let outputs = match &node.action {
            Action::Kernel(kernel) => self.call(node, kernel)?,
            Action::Fused(kernel) => match self.call(node, kernel)? {
                outputs if outputs.is_empty() => self.graph(&node.subgraphs[0], Vec::new())?,
                outputs => outputs,
            },
            Action::If => control::branch(self, node)?,
            Action::Loop => control::repeat(self, node)?,
            Action::Scan(scan) => scan.run(self, node)?,
        };
        outputs.iter().try_for_each(Value::check)?;
        let wanted = node.outputs.len();
        require!(outputs.len() >= wanted, Invalid, "it gives {} outputs, not {wanted}", outputs.len());
        Ok(outputs)
    }

    fn call(&self, node: &Node, kernel: &Kernel) -> Result<Outputs> {
        let inputs: SmallVec<[_; 8]> = node.inputs.iter().map(|input| input.map(|id| self.get(id))).collect();
        (kernel.run)(&Call { inputs: &inputs, ..self.context() })
    }
}

/// The error of a queued operation has its node's name already, from the node's scope.
fn in_node(node: &Node, error: Error) -> Error {
    match error.module() {
        Some(_) => error,
        None => Error::new(error.kind(), format!("node {:?} ({}): {error}", node.name, node.op_type)),
    }
}
