//! A small language in which decompositions read like their formulas.

use std::cell::RefCell;
use std::sync::Arc;

use crate::ops::{
    BinaryOp, DType, Dims, Dropout, Instruction, Layout, Op, Operand, Program, ReduceOp, Scalar, Slot, Spec, Target,
    UnaryOp,
};

pub(super) struct Builder {
    inputs: Vec<Target>,
    steps: RefCell<Vec<Instruction>>,
}

impl Builder {
    /// The inputs get the slots from 0 on.
    pub(super) fn new(inputs: &[Spec]) -> Self {
        let inputs = (0..).zip(inputs).map(|(slot, spec)| Target::new(slot, spec)).collect();
        Self { inputs, steps: RefCell::default() }
    }

    pub(super) fn input(&self, slot: usize, dtype: DType, layout: Layout) -> Term<'_> {
        Term { builder: self, slot: slot as Slot, dtype, layout }
    }

    /// Copies each result to a dense buffer of its output's dtype, which the executor does in place where it can.
    pub(super) fn finish(&self, results: &[Term], outputs: &[Spec]) -> Program {
        let store = |(term, spec): (&Term, &Spec)| term.reshape(&spec.shape).copy(spec.dtype).slot;
        let results = results.iter().zip(outputs).map(store).collect();
        Program { inputs: self.inputs.clone(), steps: self.steps.take(), results }
    }

    /// Gives the first output.
    fn emit(&self, op: Op, inputs: &[Term]) -> Term<'_> {
        let specs: Vec<Spec> = inputs.iter().map(|term| Spec { dtype: term.dtype, shape: term.shape() }).collect();
        let specs = op.outputs(&specs).expect("a decomposition keeps to the shape rules");
        let mut steps = self.steps.borrow_mut();
        let slot =
            steps.last().map_or(self.inputs.len(), |last| last.outputs[0].slot as usize + last.outputs.len()) as Slot;
        let inputs = inputs.iter().map(|term| Operand::new(term.slot, Some(Arc::new(term.layout)))).collect();
        let outputs = (slot..).zip(&specs).map(|(slot, spec)| Target::new(slot, spec)).collect();
        steps.push(Instruction { op, inputs, outputs });
        Term { builder: self, slot, dtype: specs[0].dtype, layout: Layout::dense(specs[0].shape) }
    }
}

/// A value in a program.
#[derive(Clone, Copy)]
pub(in crate::ops) struct Term<'a> {
    builder: &'a Builder,
    slot: Slot,
    pub dtype: DType,
    pub layout: Layout,
}

impl Term<'_> {
    /// Runs `op` on this term and others.
    pub(super) fn apply(self, op: Op, others: &[Self]) -> Self {
        self.builder.emit(op, &[&[self], others].concat())
    }

    pub(super) fn full(self, shape: &[usize], value: impl Into<Scalar>) -> Self {
        let value = value.into();
        let spec = Spec { dtype: value.dtype(), shape: Dims::of(shape) };
        self.builder.emit(Op::Fill(value, Box::new(spec)), &[])
    }

    /// The integers from `start`, in row-major order.
    pub(super) fn iota(self, start: i64, shape: &[usize]) -> Self {
        let spec = Spec { dtype: DType::I64, shape: Dims::of(shape) };
        self.builder.emit(Op::Iota(Box::new([start.into(), 1.into()]), Box::new(spec)), &[])
    }

    pub(super) fn shape(self) -> Dims {
        self.layout.shape
    }

    pub(in crate::ops) fn last(self) -> usize {
        self.shape().len() - 1
    }

    fn copy(self, dtype: DType) -> Self {
        self.apply(Op::Copy(dtype), &[])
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
        self.unless(condition, self.full(&[], value).cast(self.dtype))
    }

    /// This term, with `other` wherever `condition` holds.
    pub(super) fn unless(self, condition: Self, other: Self) -> Self {
        condition.apply(Op::Select, &[other, self])
    }

    pub(in crate::ops) fn dropout(self, dropout: &Dropout) -> Self {
        let spec = Spec { dtype: DType::F32, shape: self.shape() };
        let uniform = self.builder.emit(Op::Random(Box::new(dropout.draw), Box::new(spec)), &[]);
        self * uniform.scalar(BinaryOp::Ge, dropout.probability).cast(DType::F32) * dropout.scale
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
