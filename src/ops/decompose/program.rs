//! A small language in which decompositions read like their formulas.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::ops::{BinaryOp, DType, Dims, Layout, Op, Operand, ReduceOp, Scalar, Slot, Spec, Target, UnaryOp, rules};

pub(crate) struct Step {
    pub op: Op,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Target>,
}

/// Core operations over slots of the program's own.
pub(crate) struct Program {
    pub steps: Vec<Step>,
    /// Where the fused operation's outputs end up.
    pub results: Vec<Slot>,
}

pub(super) struct Builder {
    steps: RefCell<Vec<Step>>,
    slots: Cell<Slot>,
}

impl Builder {
    pub(super) fn new(inputs: usize) -> Self {
        Self { steps: RefCell::default(), slots: Cell::new(inputs as Slot) }
    }

    pub(super) fn input(&self, slot: usize, dtype: DType, layout: Layout) -> Term<'_> {
        Term { builder: self, slot: slot as Slot, dtype, layout }
    }

    /// Copies each result to a dense buffer of its output's dtype, which the actor does in place where it can.
    pub(super) fn finish(&self, results: &[Term], outputs: &[Spec]) -> Program {
        let store = |(term, spec): (&Term, &Spec)| term.reshape(&spec.shape).copy(spec.dtype).slot;
        let results = results.iter().zip(outputs).map(store).collect();
        Program { steps: self.steps.take(), results }
    }

    fn emit(&self, op: Op, inputs: &[Term], spec: Spec) -> Term<'_> {
        let slot = self.slots.replace(self.slots.get() + 1);
        let inputs = inputs.iter().map(|term| Operand { slot: term.slot, view: Some(Arc::new(term.layout)) }).collect();
        self.steps.borrow_mut().push(Step { op, inputs, outputs: vec![Target { slot, spec }] });
        Term { builder: self, slot, dtype: spec.dtype, layout: Layout::dense(spec.shape) }
    }
}

/// A value in a program.
#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    builder: &'a Builder,
    slot: Slot,
    pub dtype: DType,
    pub layout: Layout,
}

impl Term<'_> {
    /// Runs `op` on this term and others.
    pub(super) fn apply(self, op: Op, others: &[Self]) -> Self {
        let inputs = [&[self], others].concat();
        let specs: Vec<Spec> = inputs.iter().map(|term| Spec { dtype: term.dtype, shape: term.shape() }).collect();
        let outputs = rules::outputs(&op, &specs).expect("a decomposition keeps to the shape rules");
        self.builder.emit(op, &inputs, outputs[0])
    }

    /// Runs an `op` whose output is ours to name on this term.
    pub(super) fn produce(self, op: Op, dtype: DType, shape: Dims) -> Self {
        self.builder.emit(op, &[self], Spec { dtype, shape })
    }

    pub(super) fn full(self, shape: &[usize], value: impl Into<Scalar>) -> Self {
        let value = value.into();
        self.builder.emit(Op::Fill(value), &[], Spec { dtype: value.dtype(), shape: Dims::of(shape) })
    }

    /// The integers from `start`, in row-major order.
    pub(super) fn iota(self, start: i64, shape: &[usize]) -> Self {
        let op = Op::Iota(Box::new([start.into(), 1.into()]));
        self.builder.emit(op, &[], Spec { dtype: DType::I64, shape: Dims::of(shape) })
    }

    pub(super) fn shape(self) -> Dims {
        self.layout.shape
    }

    pub(super) fn last(self) -> usize {
        self.shape().len() - 1
    }

    fn copy(self, dtype: DType) -> Self {
        self.produce(Op::Copy, dtype, self.shape())
    }

    pub(super) fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype { self } else { self.copy(dtype) }
    }

    pub(super) fn view(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub(super) fn reshape(self, shape: &[usize]) -> Self {
        match self.layout.reshape(Dims::of(shape)) {
            Some(layout) => self.view(layout),
            None => self.copy(self.dtype).reshape(shape),
        }
    }

    pub(super) fn expand(self, shape: &[usize]) -> Self {
        self.view(self.layout.expand(Dims::of(shape)))
    }

    pub(super) fn narrow(self, dim: usize, start: usize, length: usize) -> Self {
        self.view(self.layout.narrow(dim, start, length))
    }

    /// Swaps the last two dimensions.
    pub(super) fn t(self) -> Self {
        self.view(self.layout.transpose(self.last() - 1, self.last()))
    }

    pub(super) fn unary(self, op: UnaryOp) -> Self {
        self.apply(Op::Unary(op), &[])
    }

    pub(super) fn binary(self, op: BinaryOp, other: Self) -> Self {
        self.apply(Op::Binary(op), &[other])
    }

    pub(super) fn scalar(self, op: BinaryOp, scalar: impl Into<Scalar>) -> Self {
        self.apply(Op::BinaryScalar { op, scalar: scalar.into(), reversed: false }, &[])
    }

    /// This term, with `value` wherever `condition` holds.
    pub(super) fn replace(self, condition: Self, value: impl Into<Scalar>) -> Self {
        condition.apply(Op::Select, &[self.full(&[], value).cast(self.dtype), self])
    }

    pub(super) fn reduce(self, op: ReduceOp, dims: &[usize]) -> Self {
        self.apply(Op::Reduce { op, dims: dims.iter().map(|dim| 1 << dim).sum() }, &[])
    }

    pub(super) fn sum(self, dims: &[usize]) -> Self {
        self.reduce(ReduceOp::Sum, dims)
    }

    pub(super) fn mean(self, dims: &[usize]) -> Self {
        self.reduce(ReduceOp::Mean, dims)
    }

    pub(super) fn matmul(self, other: Self) -> Self {
        self.apply(Op::Matmul, &[other])
    }

    pub(super) fn gather(self, dim: usize, indices: Self) -> Self {
        self.apply(Op::Gather { dim }, &[indices])
    }

    pub(super) fn concat(parts: &[Self], dim: usize) -> Self {
        parts[0].apply(Op::Concat { dim }, &parts[1..])
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl std::ops::$trait for Term<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.binary(BinaryOp::$trait, other)
            }
        }

        impl std::ops::$trait<f32> for Term<'_> {
            type Output = Self;
            fn $method(self, other: f32) -> Self {
                self.scalar(BinaryOp::$trait, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
