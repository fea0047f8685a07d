//! Folding constants, and removing nodes that do nothing, repeat another, or are not needed.
//!
//! Only small constants are folded here. What is computed from weights goes into a graph's prelude, since training
//! changes them.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use super::array::{Shape, float, integer};
use super::call::Call;
use super::graph::{Action, Graph, Id, Node, Values};
use super::value::Value;
use crate::DType;

/// Also finds out which values are sizes, and which are invariant.
pub(super) fn simplify(graph: &mut Graph, values: &mut Values) {
    let mut simplifier =
        Simplifier { values, aliases: HashMap::new(), constants: HashMap::new(), casts: HashMap::new() };
    for id in 0..simplifier.values.0.len() {
        if let Some(value) = simplifier.values.constant(id).cloned() {
            simplifier.define_constant(id, value);
        }
    }
    simplifier.graph(graph);
}

/// Two nodes with the same key compute the same values.
#[derive(Hash, PartialEq, Eq)]
struct NodeKey {
    op_type: Arc<str>,
    opset: i64,
    inputs: Vec<Option<Id>>,
    outputs: usize,
    attributes: Vec<Vec<u8>>,
}

struct Simplifier<'a> {
    values: &'a mut Values,
    /// The value that stands for each one that has been removed.
    aliases: HashMap<Id, Id>,
    constants: HashMap<(DType, Shape, Vec<u64>), Id>,
    /// The dtype of each result of a `Cast`.
    casts: HashMap<Id, DType>,
}

impl Simplifier<'_> {
    fn graph(&mut self, graph: &mut Graph) {
        let mut seen = HashMap::<NodeKey, Vec<Id>>::new();
        for mut node in std::mem::take(&mut graph.nodes) {
            node.inputs.iter_mut().flatten().for_each(|id| self.resolve(id));
            node.subgraphs.iter_mut().for_each(|subgraph| self.graph(subgraph));
            if let ("Identity", Some(source), &[copy]) = (&*node.op_type, node.input(0), &node.outputs[..]) {
                self.aliases.insert(copy, source);
                continue;
            }
            self.settle_dtype(&mut node);
            if self.fold(&node).is_some() {
                continue;
            }
            if let Some(key) = key(&node) {
                let first = seen.entry(key).or_insert_with(|| node.outputs.clone());
                if *first != node.outputs {
                    self.aliases.extend(node.outputs.into_iter().zip(first.iter().copied()));
                    continue;
                }
            }
            self.classify(&node);
            graph.nodes.push(node);
        }
        graph.outputs.iter_mut().for_each(|id| self.resolve(id));
        graph.prune();
    }

    fn resolve(&self, id: &mut Id) {
        *id = self.aliases.get(id).copied().unwrap_or(*id);
    }

    /// A `CastLike` needs only the dtype of its second input. If that is known, a constant takes the input's place.
    fn settle_dtype(&mut self, node: &mut Node) {
        if let ("Cast", Some(dtype)) = (&*node.op_type, node.target_dtype()) {
            self.casts.extend(node.outputs.first().map(|&id| (id, dtype)));
        }
        if let ("CastLike", Some(&dtype)) = (&*node.op_type, node.input(1).and_then(|id| self.casts.get(&id))) {
            let id = self.values.fresh();
            self.values.set_constant(id, Value::scalar(0, dtype));
            node.inputs[1] = Some(id);
        }
    }

    fn define_constant(&mut self, id: Id, value: Value) {
        if let Some(array) = value.array() {
            let bits = |&x| if array.dtype.is_float() { float(x).to_bits() } else { integer(x) as u64 };
            let key = (array.dtype, array.shape.clone(), array.values.iter().map(bits).collect());
            self.aliases.insert(id, *self.constants.entry(key).or_insert(id));
        }
        self.values.set_constant(id, value);
    }

    /// Computes a node now, if its inputs are constants and it can be done on the host.
    fn fold(&mut self, node: &Node) -> Option<()> {
        let Action::Kernel(kernel) = &node.action else { return None };
        let constant = |input: &Option<Id>| input.map_or(Some(None), |id| self.values.constant(id).map(Some));
        let inputs: Vec<Option<&Value>> = node.inputs.iter().map(constant).collect::<Option<_>>()?;
        kernel.is_pure.then_some(())?;
        let outputs = (kernel.run)(&Call { inputs: &inputs, device: None, is_training: false }).ok()?;
        (outputs.len() >= node.outputs.len()).then_some(())?;
        node.outputs.iter().zip(outputs).for_each(|(&id, value)| self.define_constant(id, value));
        Some(())
    }

    fn classify(&mut self, node: &Node) {
        let facts = |id: &Id| &self.values.0[*id];
        let is_invariant = node.is_pure() && node.inputs.iter().flatten().all(|id| facts(id).is_invariant);
        let is_size = match &*node.op_type {
            "Shape" | "Size" => true,
            "Constant" => false,
            "CastLike" => node.input(0).is_some_and(|id| facts(&id).is_size),
            _ => node.is_pure() && node.inputs.iter().flatten().all(|id| facts(id).is_size),
        };
        for &id in &node.outputs {
            self.values.0[id].is_invariant = is_invariant;
            self.values.0[id].is_size = is_size;
        }
    }
}

fn key(node: &Node) -> Option<NodeKey> {
    // A constant that is too large to be folded is also too large to be worth comparing.
    (node.is_pure() && &*node.op_type != "Constant").then(|| NodeKey {
        op_type: node.op_type.clone(),
        opset: node.opset,
        inputs: node.inputs.clone(),
        outputs: node.outputs.len(),
        attributes: node.attributes.iter().map(Message::encode_to_vec).collect(),
    })
}
