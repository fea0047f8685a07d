//! Reading a node's attributes while its kernel is built.
//!
//! An attribute that nobody reads is refused, and so is a value that its reader does not list. So no setting is ignored.

use std::cell::{Cell, RefCell};

use super::data::ElementType;
use super::proto::{self, Attribute};
use crate::DType;

/// The limit for a window, a stride, a count of heads or any other size in an attribute.
const MAX_SIZE: i64 = 1 << 24;

pub(super) struct Attributes<'a> {
    pub op_type: &'a str,
    pub opset: i64,
    /// How many outputs the node has.
    pub outputs: usize,
    node: &'a proto::Node,
    /// Each with its name, and whether it has been read.
    list: Vec<(&'a str, &'a Attribute, Cell<bool>)>,
    refusals: RefCell<Vec<String>>,
}

impl<'a> Attributes<'a> {
    pub(super) fn new(node: &'a proto::Node, opset: i64, list: &[(&'a str, &'a Attribute)]) -> Self {
        Self {
            op_type: &node.op_type,
            opset,
            node,
            outputs: node.output.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1),
            list: list.iter().map(|&(name, attribute)| (name, attribute, Cell::new(false))).collect(),
            refusals: RefCell::default(),
        }
    }

    /// All that the node has and Consort lacks.
    pub(super) fn finish(self) -> Vec<String> {
        for (name, ..) in self.list.iter().filter(|(.., is_read)| !is_read.get()) {
            self.refuse(format!("the attribute {name:?}"));
        }
        self.refusals.into_inner()
    }

    pub(super) fn refuse(&self, what: impl std::fmt::Display) {
        self.refusals.borrow_mut().push(format!("{} with {what}", self.op_type));
    }

    pub(super) fn has_input(&self, input: usize) -> bool {
        self.node.input.get(input).is_some_and(|name| !name.is_empty())
    }

    pub(super) fn has_output(&self, output: usize) -> bool {
        self.node.output.get(output).is_some_and(|name| !name.is_empty())
    }

    /// For attributes that do not change the result.
    pub(super) fn ignore(&self, names: &[&str]) {
        self.list.iter().filter(|(name, ..)| names.contains(name)).for_each(|(.., is_read)| is_read.set(true));
    }

    fn get(&self, name: &str, kind: i32) -> Option<&'a Attribute> {
        let (_, attribute, is_read) = self.list.iter().find(|(own, ..)| *own == name)?;
        is_read.set(true);
        if attribute.r#type != kind {
            self.refuse(format!("{name} of the wrong type"));
            return None;
        }
        Some(attribute)
    }

    /// The value of an attribute that the operator must have.
    pub(super) fn required<T: Default>(&self, name: &str, read: impl FnOnce(&Self, &str) -> Option<T>) -> T {
        if self.list.iter().all(|(own, ..)| *own != name) {
            self.refuse(format!("no {name}"));
        }
        read(self, name).unwrap_or_default()
    }

    pub(super) fn integer(&self, name: &str) -> Option<i64> {
        self.get(name, Attribute::INT).map(|attribute| attribute.i.unwrap_or(0))
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.integer(name).map_or(default, |value| value != 0)
    }

    pub(super) fn integers(&self, name: &str) -> Option<Vec<i64>> {
        self.get(name, Attribute::INTS).map(|attribute| attribute.ints.clone())
    }

    /// A size of at least 1.
    pub(super) fn size(&self, name: &str) -> Option<usize> {
        self.integer(name).map(|size| self.within(name, size, 1))
    }

    /// Sizes of at least `least`.
    pub(super) fn sizes(&self, name: &str, least: i64) -> Option<Vec<usize>> {
        Some(self.integers(name)?.into_iter().map(|size| self.within(name, size, least)).collect())
    }

    pub(super) fn within(&self, name: &str, size: i64, least: i64) -> usize {
        if !(least..=MAX_SIZE).contains(&size) {
            self.refuse(format!("{name} = {size}"));
        }
        size.clamp(least, MAX_SIZE) as usize
    }

    /// Refuses any value of an integer but these, of which the first is the default.
    pub(super) fn one_of(&self, name: &str, allowed: &[i64]) -> i64 {
        let value = self.integer(name).unwrap_or(allowed[0]);
        if !allowed.contains(&value) {
            self.refuse(format!("{name} = {value}"));
        }
        value
    }

    pub(super) fn float(&self, name: &str) -> Option<f64> {
        self.get(name, Attribute::FLOAT).map(|attribute| attribute.f.unwrap_or(0.0).into())
    }

    pub(super) fn floats(&self, name: &str) -> Option<Vec<f64>> {
        self.get(name, Attribute::FLOATS).map(|attribute| attribute.floats.iter().map(|&x| x.into()).collect())
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        let bytes = self.get(name, Attribute::STRING)?.s.as_deref().unwrap_or_default();
        Some(String::from_utf8_lossy(bytes).into_owned())
    }

    pub(super) fn texts(&self, name: &str) -> Option<Vec<String>> {
        Some(self.get(name, Attribute::STRINGS)?.strings.iter().map(|x| String::from_utf8_lossy(x).into()).collect())
    }

    /// One of these texts, of which the first is the default.
    pub(super) fn choice(&self, name: &str, allowed: &[&'static str]) -> &'static str {
        let Some(text) = self.text(name) else { return allowed[0] };
        allowed.iter().find(|choice| **choice == text).unwrap_or_else(|| {
            self.refuse(format!("{name} = {text:?}"));
            &allowed[0]
        })
    }

    pub(super) fn dtype(&self, name: &str) -> Option<DType> {
        let element = ElementType::numbered(self.integer(name).filter(|&number| number != 0)?);
        if element.dtype().is_none() {
            self.refuse(element.refusal());
        }
        element.dtype()
    }

    pub(super) fn tensor(&self, name: &str) -> Option<&'a proto::Tensor> {
        self.get(name, Attribute::TENSOR)?.t.as_deref()
    }

    pub(super) fn graph(&self, name: &str) -> Option<&'a proto::Graph> {
        self.get(name, Attribute::GRAPH)?.g.as_deref()
    }
}
