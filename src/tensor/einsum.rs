//! Einstein summation, as a series of batched matrix products.

use std::collections::BTreeMap;

use super::{Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Dims, Layout};
use crate::{DType, Result};

const MAX_OPERANDS: usize = 64;
const ELLIPSIS: &str = "...";

/// What an equation calls a dimension. Their order is that of an output that is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// A dimension under an ellipsis, by its place from the end, which is -1.
    Batch(isize),
    Letter(char),
}

/// An operand, or the product of some, with a different label on each dimension.
struct Factor {
    values: Tensor,
    labels: Vec<Label>,
}

impl Tensor {
    /// Multiplies operands whose dimensions an equation names by letters, and sums over those that its output lacks.
    ///
    /// The notation is PyTorch's: a letter that is repeated in an operand takes a diagonal, `...` stands for dimensions
    /// that broadcast, and with no `->` the output has the letters that appear once, in alphabetical order. It takes up
    /// to 64 operands of one dtype, and multiplies first the pair with the smallest result.
    ///
    /// ```
    /// # use consort::{Device, Tensor};
    /// let [queries, keys] = [[2, 5, 8], [2, 7, 8]].map(|shape| Tensor::randn(shape, Device::default()));
    /// assert_eq!(Tensor::einsum("bqd,bkd->bqk", &[&queries, &keys]).shape(), [2, 5, 7]);
    /// ```
    #[track_caller]
    pub fn einsum(equation: &str, operands: &[&Tensor]) -> Tensor {
        operation("einsum", operands, || {
            let count = operands.len();
            ensure!((1..=MAX_OPERANDS).contains(&count), Invalid, "takes 1 to {MAX_OPERANDS} operands, not {count}");
            let dtype = operands[0].dtype();
            if let Some(other) = operands.iter().find(|operand| operand.dtype() != dtype) {
                return Err(error!(DType, "the operands are {dtype} and {}; cast one of them", other.dtype()));
            }
            let (inputs, output) = parse(equation, operands)?;
            let mut factors = Vec::new();
            for (operand, labels) in operands.iter().zip(inputs) {
                factors.push(Factor::diagonal(operand, labels)?);
            }
            let sizes = sizes(&factors)?;
            let mut factors: Vec<Factor> =
                factors.into_iter().map(|factor| factor.without_broadcasts(&sizes)).collect();
            while let Some([first, second]) = cheapest_pair(&factors, &output, &sizes) {
                let kept = needed(&factors, [first, second], &output);
                let right = factors.remove(second);
                let left = factors.remove(first);
                factors.insert(first, left.times(right, &kept, &sizes));
            }
            Ok(factors.remove(0).summed(|label| output.contains(label)).arranged(&output))
        })
    }
}

/// The labels of each operand, and of the output.
fn parse(equation: &str, operands: &[&Tensor]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let equation = equation.replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(left, right)| (left, Some(right)));
    let terms = left.split(',').count();
    ensure!(terms == operands.len(), Invalid, "the equation has {terms} operands, but {} are given", operands.len());
    let mut inputs = Vec::new();
    let mut counts = BTreeMap::<Label, usize>::new();
    for (term, operand) in left.split(',').zip(operands) {
        let letters = term.len() - if term.contains(ELLIPSIS) { ELLIPSIS.len() } else { 0 };
        let labels = labels(term, operand.rank().saturating_sub(letters))?;
        ensure!(labels.len() == operand.rank(), Shape, "{term:?} does not fit an operand of {:?}", operand.shape());
        labels.iter().for_each(|&label| *counts.entry(label).or_default() += 1);
        inputs.push(labels);
    }
    let is_batch = |label: &Label| matches!(label, Label::Batch(_));
    let Some(right) = right else {
        let output = counts.into_iter().filter(|(label, count)| is_batch(label) || *count == 1);
        return Ok((inputs, output.map(|(label, _)| label).collect()));
    };
    let output = labels(right, counts.keys().filter(|label| is_batch(label)).count())?;
    for label in &output {
        ensure!(counts.remove(label).is_some(), Invalid, "the output has {label} twice, or no operand has it");
    }
    Ok((inputs, output))
}

/// `batch` is how many dimensions an ellipsis stands for.
fn labels(term: &str, batch: usize) -> Result<Vec<Label>> {
    let (before, after, batch) =
        term.split_once(ELLIPSIS).map_or((term, "", 0), |(before, after)| (before, after, batch));
    if let Some(other) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        return Err(error!(Invalid, "{other:?} is not a letter, or part of a term's one `...`"));
    }
    let batch = (-(batch as isize)..0).map(Label::Batch);
    Ok(before.chars().map(Label::Letter).chain(batch).chain(after.chars().map(Label::Letter)).collect())
}

/// The size of each label. A size of 1 broadcasts.
fn sizes(factors: &[Factor]) -> Result<BTreeMap<Label, usize>> {
    let mut sizes = BTreeMap::new();
    for (&label, &size) in factors.iter().flat_map(|factor| factor.labels.iter().zip(factor.values.shape())) {
        let known = sizes.entry(label).or_insert(size);
        ensure!(*known == size || *known == 1 || size == 1, Shape, "{label} has the sizes {known} and {size}");
        *known = if size == 1 { *known } else { size };
    }
    Ok(sizes)
}

/// The labels of a pair of factors that the output or another factor has too.
fn needed(factors: &[Factor], pair: [usize; 2], output: &[Label]) -> Vec<Label> {
    let others = || factors.iter().enumerate().filter(|(number, _)| !pair.contains(number));
    let is_needed = |label: &Label| output.contains(label) || others().any(|(_, other)| other.labels.contains(label));
    let mut labels: Vec<Label> =
        pair.iter().flat_map(|&number| &factors[number].labels).copied().filter(is_needed).collect();
    labels.sort();
    labels.dedup();
    labels
}

/// The pair whose product has the fewest elements, if there is a pair.
fn cheapest_pair(factors: &[Factor], output: &[Label], sizes: &BTreeMap<Label, usize>) -> Option<[usize; 2]> {
    let elements =
        |pair| needed(factors, pair, output).iter().fold(1, |total, label| sizes[label].saturating_mul(total));
    (0..factors.len())
        .flat_map(|second| (0..second).map(move |first| [first, second]))
        .min_by_key(|&pair| elements(pair))
}

impl Factor {
    /// A view in which the dimensions that share a label are one.
    fn diagonal(operand: &Tensor, labels: Vec<Label>) -> Result<Self> {
        let mut factor = Self { values: operand.clone(), labels };
        let earlier = |labels: &[Label], dim: usize| labels[..dim].iter().position(|label| *label == labels[dim]);
        for dim in (0..factor.labels.len()).rev() {
            let Some(first) = earlier(&factor.labels, dim) else { continue };
            let label = factor.labels.remove(dim);
            let [size, other] = [first, dim].map(|dim| factor.values.shape()[dim]);
            ensure!(size == other, Shape, "{label} has the sizes {size} and {other} in one operand");
            let rest: Dims = (0..factor.values.rank()).filter(|&other| other != dim).collect();
            factor.values = factor.values.part(|layout| {
                let strides = layout.strides.with(first, layout.strides[first] + layout.strides[dim]);
                Ok(Layout { strides, ..layout }.permute(&rest))
            })?;
        }
        Ok(factor)
    }

    /// Without the dimensions along which it is only repeated.
    fn without_broadcasts(self, sizes: &BTreeMap<Label, usize>) -> Self {
        let own = self.labels.iter().zip(self.values.shape()).filter(|(label, size)| sizes[label] == **size);
        let (labels, shape): (Vec<Label>, Vec<usize>) = own.unzip();
        Self { values: self.values.reshape(shape), labels }
    }

    /// Sums over the labels that are not kept.
    fn summed(self, is_kept: impl Fn(&Label) -> bool) -> Self {
        let dims: Vec<usize> = (0..self.labels.len()).filter(|&dim| !is_kept(&self.labels[dim])).collect();
        if dims.is_empty() {
            return self;
        }
        // As in PyTorch, the sum of integers or booleans is `i64`.
        Self { values: self.values.sum(dims), labels: self.labels.into_iter().filter(is_kept).collect() }
    }

    /// The values with their dimensions in the order of these labels, which are its own.
    fn arranged(&self, order: &[Label]) -> Tensor {
        let dim = |label| self.labels.iter().position(|own| own == label).expect("it has the label");
        self.values.permute(order.iter().map(dim).collect::<Vec<_>>())
    }

    /// The product, summed over the labels that are not `kept`.
    fn times(self, other: Self, kept: &[Label], sizes: &BTreeMap<Label, usize>) -> Self {
        let shared: Vec<Label> = self.labels.iter().copied().filter(|label| other.labels.contains(label)).collect();
        let [left, right] =
            [self, other].map(|factor| factor.summed(|label| kept.contains(label) || shared.contains(label)));
        let own = |factor: &Self| -> Vec<Label> {
            factor.labels.iter().copied().filter(|label| !shared.contains(label)).collect()
        };
        let [rows, columns] = [&left, &right].map(own);
        let (batch, depth): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let dtype = DType::promote(left.values.dtype(), right.values.dtype());
        let matrices = |factor: &Self, groups: [&[Label]; 3]| {
            let shape = groups.map(|labels| labels.iter().map(|label| sizes[label]).product::<usize>());
            factor.arranged(&groups.concat()).reshape(shape).cast(dtype)
        };
        let left = matrices(&left, [&batch, &rows, &depth]);
        let right = matrices(&right, [&batch, &depth, &columns]);
        let is_outer_product = dtype.is_float() && !rows.is_empty() && !columns.is_empty();
        let product = if depth.is_empty() && !is_outer_product { left * right } else { left.matmul(&right) };
        let labels = [batch, rows, columns].concat();
        Self { values: product.reshape(labels.iter().map(|label| sizes[label]).collect::<Vec<_>>()), labels }
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Batch(place) => write!(f, "dimension {place} of `...`"),
            Self::Letter(letter) => write!(f, "`{letter}`"),
        }
    }
}
