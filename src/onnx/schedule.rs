//! The last pass over a graph: it puts the invariant nodes first, and says when each value can be dropped.

use std::collections::HashSet;

use super::graph::{Graph, Id, Node, Prelude, Values};
use crate::nn::LayerScope;

pub(super) fn schedule(graph: &mut Graph, values: &Values) {
    let is_invariant = |node: &Node| node.outputs.iter().all(|&id| values.0[id].is_invariant);
    let (mut nodes, rest): (Vec<Node>, Vec<Node>) = graph.nodes.drain(..).partition(is_invariant);
    let read_later: HashSet<Id> = rest.iter().flat_map(Node::reads).chain(graph.outputs.iter().copied()).collect();
    let results = nodes.iter().flat_map(|node| &node.outputs).copied().filter(|id| read_later.contains(id)).collect();
    graph.prelude = Prelude { nodes: nodes.len(), results };
    nodes.extend(rest);

    let made = nodes.iter().flat_map(|node| &node.outputs);
    let mut unfreed: HashSet<Id> = graph.inputs.iter().chain(made).copied().collect();
    for output in &graph.outputs {
        unfreed.remove(output);
    }
    for node in nodes.iter_mut().rev() {
        node.frees = node.reads().into_iter().chain(node.outputs.clone()).filter(|id| unfreed.remove(id)).collect();
        node.scope = Some(LayerScope::new(&node.name));
        node.attributes = Vec::new();
        node.subgraphs.iter_mut().for_each(|subgraph| schedule(subgraph, values));
    }
    graph.nodes = nodes;
}
