//! Looking back from a node at what makes its inputs.

use std::collections::HashMap;

use crate::onnx::array::{float, integer};
use crate::onnx::call::{Call, Kernel, Outputs};
use crate::onnx::graph::{Facts, Graph, Id, Node, Values};
use crate::{DType, Result, Tensor};

/// A product is taken apart no deeper than this.
const MAX_DEPTH: usize = 4;

/// A form that has been found, and what computes it.
pub(super) struct Match {
    pub op_type: &'static str,
    pub inputs: Vec<Option<Id>>,
    pub kernel: Kernel,
    /// Invariant values, and a kernel that makes further inputs from them.
    pub preparation: Option<(Vec<Option<Id>>, Kernel)>,
    /// The fused node takes its name from the first node of this operator, or else from the last.
    pub named_after: &'static str,
}

impl Match {
    /// `run` gives nothing if the operands do not suit it.
    pub(super) fn new(
        op_type: &'static str,
        inputs: impl IntoIterator<Item = impl Into<Option<Id>>>,
        run: impl Fn(&Call) -> Result<Option<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        let kernel =
            Kernel::with_outputs(1, move |call| Ok(run(call)?.into_iter().map(Into::into).collect::<Outputs>()));
        Self {
            op_type,
            inputs: inputs.into_iter().map(Into::into).collect(),
            kernel,
            preparation: None,
            named_after: "",
        }
    }

    pub(super) fn named_after(self, op_type: &'static str) -> Self {
        Self { named_after: op_type, ..self }
    }

    /// All the values that the form starts from, apart from constants.
    pub(super) fn operands(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().chain(self.preparation.iter().flat_map(|(weights, _)| weights)).flatten().copied()
    }
}

/// A constant times some values.
pub(super) struct Product {
    pub coefficient: f64,
    pub factors: Vec<Id>,
}

impl Product {
    /// A constant such as √2 has been rounded to `f32`, so it is not compared exactly.
    pub(super) fn is(&self, coefficient: f64, factors: &[Id]) -> bool {
        self.factors == factors && (self.coefficient / coefficient - 1.0).abs() < 1e-6
    }
}

pub(super) struct Matcher<'a> {
    pub graph: &'a Graph,
    values: &'a Values,
    /// The number of the node that makes each value.
    pub makers: HashMap<Id, usize>,
    /// How often each value is read.
    readers: HashMap<Id, usize>,
}

impl<'a> Matcher<'a> {
    pub(super) fn new(graph: &'a Graph, values: &'a Values) -> Self {
        let mut readers = HashMap::new();
        for id in graph.nodes.iter().flat_map(Node::reads).chain(graph.outputs.iter().copied()) {
            *readers.entry(id).or_default() += 1;
        }
        Self { graph, values, makers: graph.makers(), readers }
    }

    pub(super) fn facts(&self, id: Id) -> &Facts {
        &self.values.0[id]
    }

    pub(super) fn readers(&self, id: Id) -> usize {
        self.readers.get(&id).copied().unwrap_or(0)
    }

    /// The node whose first output this is, if it is of this operator.
    pub(super) fn maker(&self, id: Id, op_type: &str) -> Option<&'a Node> {
        let node = &self.graph.nodes[*self.makers.get(&id)?];
        (&*node.op_type == op_type && node.outputs[0] == id).then_some(node)
    }

    /// The inputs of that node, if it has just so many.
    pub(super) fn inputs<const N: usize>(&self, id: Id, op_type: &str) -> Option<[Id; N]> {
        let inputs: Vec<Id> = self.maker(id, op_type)?.inputs.iter().copied().collect::<Option<_>>()?;
        inputs.try_into().ok()
    }

    /// What `find` makes of the two inputs, in either order.
    pub(super) fn either<T>(&self, id: Id, op_type: &str, find: impl Fn(Id, Id) -> Option<T>) -> Option<T> {
        let [a, b] = self.inputs(id, op_type)?;
        find(a, b).or_else(|| find(b, a))
    }

    /// A constant that is one number, with at most one dimension.
    pub(super) fn number(&self, id: Id) -> Option<f64> {
        self.facts(id).constant.as_ref()?.array().filter(|array| array.shape.len() <= 1)?.number().map(float)
    }

    /// The other term of a sum with a constant, and that constant.
    pub(super) fn plus_number(&self, id: Id) -> Option<(Id, f64)> {
        self.either(id, "Add", |x, number| Some((x, self.number(number)?)))
    }

    /// The input and the axis of a reduction over one dimension, which it keeps.
    pub(super) fn reduced(&self, id: Id, op_type: &str) -> Option<(Id, i64)> {
        let node = self.maker(id, op_type).filter(|node| node.integer("keepdims") != Some(0))?;
        let axis = match node.input(1) {
            Some(axes) => integer(self.facts(axes).constant.as_ref()?.number()?),
            None => <[i64; 1]>::try_from(&node.attribute("axes")?.ints[..]).ok()?[0],
        };
        Some((node.input(0)?, axis))
    }

    /// The input of a cast to a float.
    pub(super) fn before_cast(&self, id: Id) -> Option<Id> {
        self.maker(id, "Cast").filter(|cast| cast.target_dtype().is_some_and(DType::is_float))?.input(0)
    }

    /// A value as a product, however that is bracketed. `atom` is not taken apart.
    pub(super) fn product(&self, id: Id, atom: Option<Id>) -> Product {
        let mut product = Product { coefficient: 1.0, factors: Vec::new() };
        let mut pending = vec![(id, 0)];
        while let Some((id, depth)) = pending.pop() {
            let parts = |op_type| self.inputs::<2>(id, op_type).filter(|_| depth < MAX_DEPTH && Some(id) != atom);
            let by_number = |op_type| parts(op_type).and_then(|[x, number]| Some((x, self.number(number)?)));
            if let Some(number) = self.number(id) {
                product.coefficient *= number;
            } else if let Some(factors) = parts("Mul") {
                pending.extend(factors.map(|factor| (factor, depth + 1)));
            } else if let Some((x, divisor)) = by_number("Div") {
                product.coefficient /= divisor;
                pending.push((x, depth + 1));
            } else if let Some((x, power)) = by_number("Pow").filter(|(_, power)| [2.0, 3.0].contains(power)) {
                pending.extend(std::iter::repeat_n((x, depth + 1), power as usize));
            } else {
                product.factors.push(id);
            }
        }
        product
    }
}
