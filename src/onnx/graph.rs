//! A graph as it is rewritten and run. Values are numbered across the whole model, so a subgraph refers to those of the
//! graphs around it by their own numbers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use super::ValueInfo;
use super::call::Kernel;
use super::control::Scan;
use super::data::ElementType;
use super::proto::Attribute;
use super::value::Value;
use crate::DType;
use crate::nn::LayerScope;

/// The number of a value. The file's initializers have the first numbers.
pub(super) type Id = usize;

/// What is known of a value when the model is loaded.
#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    pub constant: Option<Value>,
    /// It is computed from sizes and constants alone, so it is on the host unless it is large.
    pub is_size: bool,
    /// It is computed from weights and constants alone, so it is the same in every run until a weight changes.
    pub is_invariant: bool,
}

/// The facts of each value, by its number.
#[derive(Debug, Default)]
pub(super) struct Values(pub Vec<Facts>);

impl Values {
    pub(super) fn add(&mut self, facts: Facts) -> Id {
        self.0.push(facts);
        self.0.len() - 1
    }

    pub(super) fn fresh(&mut self) -> Id {
        self.add(Facts::default())
    }

    pub(super) fn set_constant(&mut self, id: Id, value: Value) {
        self.0[id] = Facts { constant: Some(value), is_size: true, is_invariant: true };
    }

    pub(super) fn constant(&self, id: Id) -> Option<&Value> {
        self.0[id].constant.as_ref()
    }
}

#[derive(Clone)]
pub(super) enum Action {
    Kernel(Kernel),
    /// One kernel in place of the nodes of a subgraph. If it gives no outputs, its operands do not suit it, and the
    /// subgraph runs.
    Fused(Kernel),
    /// The subgraphs are the branch for true and the branch for false.
    If,
    Loop,
    Scan(Scan),
}

#[derive(Clone)]
pub(super) struct Node {
    pub name: Arc<str>,
    pub op_type: Arc<str>,
    pub opset: i64,
    /// For the passes that rewrite the graph. They are dropped afterwards.
    pub attributes: Vec<Attribute>,
    pub action: Action,
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Id>,
    pub subgraphs: Vec<Graph>,
    /// The values that no later node needs.
    pub frees: Vec<Id>,
    /// It names the node in errors and traces.
    pub scope: Option<LayerScope>,
}

impl Node {
    pub(super) fn new(
        name: Arc<str>,
        op_type: &str,
        action: Action,
        inputs: Vec<Option<Id>>,
        outputs: Vec<Id>,
    ) -> Self {
        Self {
            name,
            op_type: op_type.into(),
            opset: 0,
            attributes: Vec::new(),
            action,
            inputs,
            outputs,
            subgraphs: Vec::new(),
            frees: Vec::new(),
            scope: None,
        }
    }

    pub(super) fn input(&self, number: usize) -> Option<Id> {
        self.inputs.get(number).copied().flatten()
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub(super) fn integer(&self, name: &str) -> Option<i64> {
        self.attribute(name).map(|attribute| attribute.i.unwrap_or(0))
    }

    /// The dtype that a `Cast` gives.
    pub(super) fn target_dtype(&self) -> Option<DType> {
        ElementType::numbered(self.integer("to")?).dtype()
    }

    pub(super) fn is_pure(&self) -> bool {
        matches!(&self.action, Action::Kernel(kernel) | Action::Fused(kernel) if kernel.is_pure)
    }

    /// Its inputs, and what its subgraphs take from outside.
    pub(super) fn reads(&self) -> Vec<Id> {
        self.inputs.iter().flatten().copied().chain(self.subgraphs.iter().flat_map(Graph::captures)).collect()
    }
}

/// Each node comes after those that make what it reads.
#[derive(Clone, Default)]
pub(super) struct Graph {
    pub inputs: Vec<Id>,
    pub outputs: Vec<Id>,
    /// What the file declares of each output, if it is a tensor.
    pub declared: Vec<Option<ValueInfo>>,
    pub nodes: Vec<Node>,
    pub prelude: Prelude,
}

/// The first nodes of a graph, whose results are invariant.
#[derive(Clone, Default)]
pub(super) struct Prelude {
    pub nodes: usize,
    /// The results that the rest of the graph reads.
    pub results: Vec<Id>,
}

impl Graph {
    /// The values that it reads and does not make.
    pub(super) fn captures(&self) -> BTreeSet<Id> {
        let made = self.nodes.iter().flat_map(|node| &node.outputs);
        let own: HashSet<&Id> = self.inputs.iter().chain(made).collect();
        let read = self.nodes.iter().flat_map(Node::reads).chain(self.outputs.iter().copied());
        read.filter(|id| !own.contains(id)).collect()
    }

    /// The number of the node that makes each value.
    pub(super) fn makers(&self) -> HashMap<Id, usize> {
        let numbered = self.nodes.iter().enumerate();
        numbered.flat_map(|(number, node)| node.outputs.iter().map(move |&id| (id, number))).collect()
    }

    /// Visits its nodes and those of its subgraphs, in order.
    pub(super) fn visit<'a>(&'a self, visit: &mut impl FnMut(&'a Node)) {
        for node in &self.nodes {
            node.subgraphs.iter().for_each(|graph| graph.visit(visit));
            visit(node);
        }
    }

    /// Removes the nodes that no output depends on.
    pub(super) fn prune(&mut self) {
        let mut needed: HashSet<Id> = self.outputs.iter().copied().collect();
        self.nodes.reverse();
        self.nodes.retain(|node| {
            let is_needed = node.outputs.iter().any(|id| needed.contains(id));
            if is_needed {
                needed.extend(node.reads());
            }
            is_needed
        });
        self.nodes.reverse();
    }

    /// Orders the nodes so that each follows what it reads, and otherwise leaves them as they are. The error is a node
    /// in a cycle.
    pub(super) fn sort(&mut self) -> Result<(), Arc<str>> {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            New,
            Open,
            Placed,
        }
        let makers = self.makers();
        let mut states = vec![State::New; self.nodes.len()];
        let mut order = Vec::new();
        // Each entry is a node, and whether what it reads has been placed.
        let mut stack: Vec<(usize, bool)> = (0..self.nodes.len()).rev().map(|number| (number, false)).collect();
        while let Some((number, is_ready)) = stack.pop() {
            match (states[number], is_ready) {
                (State::Placed, _) => {}
                (State::Open, false) => return Err(self.nodes[number].name.clone()),
                (_, true) => {
                    states[number] = State::Placed;
                    order.push(number);
                }
                (State::New, false) => {
                    states[number] = State::Open;
                    stack.push((number, true));
                    stack.extend(self.nodes[number].reads().iter().filter_map(|id| Some((*makers.get(id)?, false))));
                }
            }
        }
        let mut nodes: Vec<Option<Node>> = self.nodes.drain(..).map(Some).collect();
        self.nodes = order.into_iter().filter_map(|number| nodes[number].take()).collect();
        Ok(())
    }
}
