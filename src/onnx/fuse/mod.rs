//! Turning the forms that exporters write out back into Consort's fused operations.
//!
//! A file does not say what shapes its values have, so a match is by structure alone. The fused kernel looks at the
//! shapes when it runs, and if they do not suit it, the nodes that it replaced run instead.

mod activations;
mod attention;
mod linear;
mod norms;
mod pattern;

use std::collections::{BTreeSet, HashMap, HashSet};

use self::pattern::{Match, Matcher};
use super::graph::{Action, Facts, Graph, Id, Node, Values};

const RULES: [fn(&Matcher, &Node) -> Option<Match>; 6] = [
    attention::attention,
    norms::norm,
    norms::log_softmax,
    activations::activation,
    linear::with_bias,
    linear::with_batch_norm,
];

pub(super) fn fuse(graph: &mut Graph, values: &mut Values) {
    graph.nodes.iter_mut().flat_map(|node| &mut node.subgraphs).for_each(|subgraph| fuse(subgraph, values));
    let matcher = Matcher::new(graph, values);
    // Going backward, the largest form is found first, and the nodes within it are no longer needed.
    let mut needed: HashSet<Id> = graph.outputs.iter().copied().collect();
    let mut kept = Vec::new();
    for (number, node) in graph.nodes.iter().enumerate().rev() {
        if node.outputs.iter().any(|id| needed.contains(id)) {
            let found = RULES.iter().filter(|_| node.outputs.len() == 1).find_map(|rule| rule(&matcher, node));
            let found = found.map(|found| (replaced(&matcher, number, &found), found));
            needed.extend(found.as_ref().map_or_else(|| node.reads(), |(_, found)| found.operands().collect()));
            kept.push((number, found));
        }
    }
    let mut nodes = Vec::new();
    for (number, found) in kept.into_iter().rev() {
        match found {
            None => nodes.push(graph.nodes[number].clone()),
            Some((replaced, found)) => {
                let replaced: Vec<&Node> = replaced.into_iter().map(|number| &graph.nodes[number]).collect();
                nodes.extend(fused(&replaced, found, values));
            }
        }
    }
    graph.nodes = nodes;
}

/// The numbers of the nodes between a match's operands and its last node.
fn replaced(matcher: &Matcher, last: usize, found: &Match) -> BTreeSet<usize> {
    let operands: HashSet<Id> = found.operands().collect();
    let mut numbers = BTreeSet::new();
    let mut pending = vec![last];
    while let Some(number) = pending.pop() {
        if numbers.insert(number) {
            let read = matcher.graph.nodes[number].reads();
            pending.extend(read.iter().filter(|id| !operands.contains(id)).filter_map(|id| matcher.makers.get(id)));
        }
    }
    numbers
}

/// The node that stands for those `replaced`, after the one that prepares its weights, if there is one.
fn fused(replaced: &[&Node], found: Match, values: &mut Values) -> Vec<Node> {
    let last = replaced[replaced.len() - 1];
    // Other nodes may still read the values within the form, so its copy makes new ones.
    let mut copies = HashMap::new();
    let mut fallback = Graph::default();
    for &node in replaced {
        let mut node = node.clone();
        node.inputs.iter_mut().flatten().for_each(|id| *id = copies.get(id).copied().unwrap_or(*id));
        for id in &mut node.outputs {
            let copy = values.add(values.0[*id].clone());
            copies.insert(std::mem::replace(id, copy), copy);
        }
        fallback.outputs = node.outputs.clone();
        fallback.nodes.push(node);
    }
    let Match { op_type, mut inputs, kernel, preparation, named_after } = found;
    let name = replaced.iter().find(|node| &*node.op_type == named_after).unwrap_or(&last).name.clone();
    let mut nodes = Vec::new();
    if let Some((weights, kernel)) = preparation {
        let facts = Facts { is_invariant: true, ..Facts::default() };
        let results: Vec<Id> = (0..kernel.outputs).map(|_| values.add(facts.clone())).collect();
        inputs.extend(results.iter().copied().map(Some));
        nodes.push(Node::new(name.clone(), &format!("{op_type} weights"), Action::Kernel(kernel), weights, results));
    }
    let node = Node::new(name, op_type, Action::Fused(kernel), inputs, last.outputs.clone());
    nodes.push(Node { subgraphs: vec![fallback], ..node });
    nodes
}
