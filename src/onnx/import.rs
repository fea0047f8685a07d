//! From a file's messages to a graph: names become numbers, functions are inlined, and each node gets its kernel.

use std::collections::{HashMap, HashSet};

use prost::Message;

use super::array::small_count;
use super::attributes::Attributes;
use super::call::Kernel;
use super::control::Scan;
use super::data::ElementType;
use super::errors::{invalid, require};
use super::file::{self, OnnxFile};
use super::graph::{Action, Graph, Id, Node, Values};
use super::proto::{self, Attribute};
use super::refusals::{Refusals, shortened};
use super::{ValueInfo, doubles, operators};
use crate::Result;

const NEWEST_OPSET: i64 = 29;
/// The most nodes once functions are inlined. A node with many inputs or large attributes counts as several.
const MAX_NODES: usize = 250_000;
/// How deep subgraphs and calls of functions may be nested.
const MAX_DEPTH: usize = 32;

pub(super) struct Imported {
    pub graph: Graph,
    pub values: Values,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    pub refusals: Refusals,
}

pub(super) fn import(file: &OnnxFile) -> Result<Imported> {
    let mut values = Values::default();
    let initializers = file::initializers(&file.model).into_iter();
    let initializers = initializers.map(|tensor| (std::ptr::from_ref(tensor), values.fresh())).collect();
    let functions = file.model.functions.iter().map(|f| ([&f.domain, &f.name, &f.overload], f)).collect();
    let mut importer = Importer {
        file,
        values,
        initializers,
        functions,
        refusals: Refusals::default(),
        doubles: HashSet::new(),
        size: 0,
    };
    let opsets = &file.model.opset_import;
    let outermost = Scope { names: HashMap::new(), outer: None, opsets, arguments: &[], prefix: "", depth: 0 };
    let graph = importer.graph(file.graph(), &outermost)?;
    doubles::check(&graph, std::mem::take(&mut importer.doubles), &mut importer.refusals);
    let inputs = importer.signature(file::inputs(file.graph()))?;
    let outputs = importer.signature(file.graph().output.iter())?;
    Ok(Imported { graph, inputs, outputs, values: importer.values, refusals: importer.refusals })
}

type Named<'a> = (&'a str, &'a Attribute);

/// A graph or the body of a function, as its nodes see it.
struct Scope<'a, 's> {
    /// An optional input of a function that was left out is `None`.
    names: HashMap<&'a str, Option<Id>>,
    outer: Option<&'s Scope<'a, 's>>,
    opsets: &'a [proto::Opset],
    /// The attributes of the call that it is in.
    arguments: &'s [Named<'a>],
    /// The name of that call, which starts the names of the nodes.
    prefix: &'s str,
    depth: usize,
}

impl<'a> Scope<'a, '_> {
    fn define(&mut self, name: &'a str, id: Option<Id>) -> Result<()> {
        let is_new = name.is_empty() || self.names.insert(name, id).is_none();
        require!(is_new, File, "the value {name:?} is defined twice");
        Ok(())
    }

    fn find(&self, name: &str) -> Result<Option<Id>> {
        match (self.names.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(&id), _) => Ok(id),
            (None, Some(outer)) => outer.find(name),
            (None, None) => Err(invalid(format!("the value {name:?} is used, but nothing makes it"))),
        }
    }

    fn find_output(&self, name: &str) -> Result<Id> {
        self.find(name)?.ok_or_else(|| invalid(format!("the output {name:?} has no value")))
    }

    /// A node's attributes, with those that refer to the call's replaced by its values.
    fn attributes(&self, node: &'a proto::Node) -> Vec<Named<'a>> {
        let resolve = |attribute: &'a Attribute| match attribute.ref_attr_name.as_str() {
            "" => Some(attribute),
            wanted => self.arguments.iter().find(|(name, _)| *name == wanted).map(|&(_, value)| value),
        };
        node.attribute.iter().filter_map(|attribute| Some((attribute.name.as_str(), resolve(attribute)?))).collect()
    }
}

fn domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

struct Importer<'a> {
    file: &'a OnnxFile,
    values: Values,
    initializers: HashMap<*const proto::Tensor, Id>,
    /// By domain, name and overload.
    functions: HashMap<[&'a String; 3], &'a proto::Function>,
    refusals: Refusals,
    /// The constants that are `f64` in the file.
    doubles: HashSet<Id>,
    /// What has been imported so far, in nodes.
    size: usize,
}

impl<'a> Importer<'a> {
    fn signature<'i>(&mut self, infos: impl Iterator<Item = &'i proto::ValueInfo>) -> Result<Vec<ValueInfo>> {
        let mut read = Vec::new();
        for info in infos {
            match ValueInfo::read(info)? {
                Ok(info) => read.push(info),
                Err(what) => self.refusals.add(what, &info.name),
            }
        }
        Ok(read)
    }

    fn count(&mut self, items: usize, depth: usize) -> Result<()> {
        self.size += 1 + items / 16;
        require!(self.size <= MAX_NODES, File, "its graph is larger than the limit of {MAX_NODES} nodes");
        require!(depth <= MAX_DEPTH, File, "its subgraphs and functions call themselves, or are over {MAX_DEPTH} deep");
        Ok(())
    }

    fn graph(&mut self, source: &'a proto::Graph, outer: &Scope<'a, '_>) -> Result<Graph> {
        let mut scope = Scope { names: HashMap::new(), outer: Some(outer), depth: outer.depth + 1, ..*outer };
        self.count(source.initializer.len() + source.input.len() + source.output.len(), scope.depth)?;
        require!(source.sparse_initializer.is_empty(), File, "Consort does not support sparse initializers");
        for tensor in &source.initializer {
            scope.define(&tensor.name, self.initializers.get(&std::ptr::from_ref(tensor)).copied())?;
        }
        let mut graph = Graph::default();
        for input in file::inputs(source) {
            graph.inputs.push(self.values.fresh());
            scope.define(&input.name, graph.inputs.last().copied())?;
        }
        self.nodes(&source.node, &mut scope, &mut graph.nodes)?;
        graph.outputs = source.output.iter().map(|output| scope.find_output(&output.name)).collect::<Result<_>>()?;
        for output in &source.output {
            self.count(output.r#type.as_ref().map_or(0, |declared| declared.len()) / 16, scope.depth)?;
            graph.declared.push(ValueInfo::read(output)?.ok());
        }
        graph.sort().map_err(|node| invalid(format!("its graph has a cycle through the node {node:?}")))?;
        Ok(graph)
    }

    /// A node may read what a later one makes, so all outputs are numbered first.
    fn nodes(&mut self, sources: &'a [proto::Node], scope: &mut Scope<'a, '_>, nodes: &mut Vec<Node>) -> Result<()> {
        let mut outputs = Vec::new();
        for source in sources {
            let plain = scope.attributes(source).into_iter().filter(|(_, x)| x.t.is_none() && x.g.is_none());
            let settings: usize = plain.map(|(_, attribute)| 1 + attribute.encoded_len() / 64).sum();
            self.count(source.input.len() + source.output.len() + settings, scope.depth)?;
            let ids: Vec<Id> = source.output.iter().map(|_| self.values.fresh()).collect();
            source.output.iter().zip(&ids).try_for_each(|(name, &id)| scope.define(name, Some(id)))?;
            outputs.push(ids);
        }
        for (source, outputs) in sources.iter().zip(outputs) {
            let own = [&source.name].into_iter().chain(&source.output).find(|name| !name.is_empty());
            let name = shortened(&format!("{}{}", scope.prefix, shortened(own.unwrap_or(&source.op_type))));
            let inputs = source.input.iter().map(|name| scope.find(name)).collect::<Result<_>>()?;
            let node = Node::new(name, &shortened(&source.op_type), Action::If, inputs, outputs);
            match self.functions.get(&[&source.domain, &source.op_type, &source.overload]) {
                Some(function) => self.inline(function, source, node, scope, nodes)?,
                None => self.operator(source, node, scope, nodes)?,
            }
        }
        Ok(())
    }

    fn inline(
        &mut self,
        function: &'a proto::Function,
        source: &'a proto::Node,
        call: Node,
        caller: &Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let fits = call.inputs.len() <= function.input.len() && call.outputs.len() <= function.output.len();
        require!(fits, File, "the node {:?} has more inputs or outputs than its function", call.name);
        let mut arguments = caller.attributes(source);
        if arguments.iter().any(|(_, attribute)| attribute.g.is_some()) {
            self.refusals.add("a graph as the attribute of a function".into(), &call.name);
            return Ok(());
        }
        arguments.extend(function.attribute_proto.iter().map(|default| (default.name.as_str(), default)));
        let mut scope = Scope {
            names: HashMap::new(),
            outer: None,
            opsets: &function.opset_import,
            arguments: &arguments,
            prefix: &format!("{}/", call.name),
            depth: caller.depth + 1,
        };
        self.count(function.input.len() + arguments.len(), scope.depth)?;
        for (number, name) in function.input.iter().enumerate() {
            scope.define(name, call.input(number))?;
        }
        self.nodes(&function.node, &mut scope, nodes)?;
        for (name, &output) in function.output.iter().zip(&call.outputs) {
            let action = Action::Kernel(operators::identity());
            nodes.push(Node::new(call.name.clone(), "Identity", action, vec![scope.find(name)?], vec![output]));
        }
        Ok(())
    }

    fn operator(
        &mut self,
        source: &'a proto::Node,
        mut node: Node,
        scope: &Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let domain = domain(&source.domain);
        let opset = scope.opsets.iter().find(|opset| self::domain(&opset.domain) == domain);
        node.opset = opset.map_or(0, |opset| opset.version);
        if domain.is_empty() && !(1..=NEWEST_OPSET).contains(&node.opset) {
            self.refusals.add(format!("opset {}, since it knows 1 to {NEWEST_OPSET}", node.opset), &node.name);
        }
        if !domain.is_empty() {
            node.op_type = shortened(&format!("{domain}.{}", node.op_type));
        }
        let list = scope.attributes(source);
        let attributes = Attributes::new(source, node.opset, &list);
        node.outputs.truncate(attributes.outputs);
        let Some(action) = self.action(&mut node, &attributes, scope)? else {
            self.refusals.add(format!("the operator {}", node.op_type), &node.name);
            return Ok(());
        };
        node.action = action;
        if matches!(&node.action, Action::Kernel(kernel) if kernel.outputs < node.outputs.len()) {
            attributes.refuse(format!("{} outputs", node.outputs.len()));
        }
        let inputs = node.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        if inputs > operators::most_inputs(&node.op_type) {
            attributes.refuse(format!("{inputs} inputs"));
        }
        attributes.finish().into_iter().for_each(|what| self.refusals.add(what, &node.name));
        let kept = list.iter().filter(|(_, attribute)| attribute.g.is_none());
        node.attributes = kept.map(|&(name, attribute)| Attribute { name: name.into(), ..attribute.clone() }).collect();
        nodes.extend(self.preparation(&mut node));
        nodes.push(node);
        Ok(())
    }

    /// Nothing, if there is no such operator.
    fn action(
        &mut self,
        node: &mut Node,
        attributes: &Attributes<'a>,
        scope: &Scope<'a, '_>,
    ) -> Result<Option<Action>> {
        let (action, subgraphs) = match &*node.op_type {
            "If" => (Action::If, &["then_branch", "else_branch"][..]),
            "Loop" => (Action::Loop, &["body"][..]),
            "Scan" => (Action::Scan(Scan::new(attributes)), &["body"][..]),
            "Constant" | "ConstantOfShape" => return Ok(Some(Action::Kernel(self.constant(node, attributes)?))),
            op_type => return Ok(operators::kernel(op_type, attributes).map(Action::Kernel)),
        };
        for name in subgraphs {
            let source = attributes.graph(name).ok_or_else(|| invalid(format!("{:?} has no {name}", node.name)))?;
            node.subgraphs.push(self.graph(source, scope)?);
        }
        Ok(Some(action))
    }

    fn constant(&mut self, node: &Node, attributes: &Attributes) -> Result<Kernel> {
        let tensor = attributes.tensor("value");
        let element = tensor.map(|tensor| ElementType::numbered(tensor.data_type));
        if let Some(number) = tensor.filter(|_| attributes.op_type == "Constant").and_then(doubles::narrowed) {
            self.doubles.extend(node.outputs.first());
            return Ok(operators::constant(attributes, Some(number)));
        }
        if let Some(element) = element.filter(|element| element.dtype().is_none()) {
            attributes.refuse(element.refusal());
            return Ok(operators::identity());
        }
        let data = tensor.map(|tensor| self.file.reader.read(tensor)).transpose()?;
        match data {
            Some(data) if small_count(&data.shape).is_none() && attributes.op_type == "Constant" => {
                Ok(Kernel::new(move |call| data.to_tensor(call.device()?)))
            }
            _ => {
                require!(data.iter().all(|x| small_count(&x.shape).is_some()), File, "ConstantOfShape takes one value");
                Ok(operators::constant(attributes, data.map(|data| data.to_array()).transpose()?))
            }
        }
    }

    /// The node for a kernel's first step, if it has one. That step's result becomes an input of `node`.
    fn preparation(&mut self, node: &mut Node) -> Option<Node> {
        let Action::Kernel(kernel) = &mut node.action else { return None };
        let (taken, preparation) = kernel.preparation.take()?;
        let inputs = taken.iter().map(|&number| node.inputs.get_mut(number).and_then(Option::take)).collect();
        let result = self.values.fresh();
        node.inputs.resize(node.inputs.len().max(taken[0] + 1), None);
        node.inputs[taken[0]] = Some(result);
        let op_type = format!("{} weights", node.op_type);
        let first = Node::new(node.name.clone(), &op_type, Action::Kernel(*preparation), inputs, vec![result]);
        Some(Node { attributes: node.attributes.clone(), ..first })
    }
}
