//! A chain as one kernel: by itself, or as the last thing that its head's kernel does with each result. A head that a
//! library may run is left to it, and the rest is one kernel after it.

use super::elementwise::{binary_formula, map_all, root, unary_formula};
use super::gpu::Gpu;
use super::kernel::{Array, Code, Kernel};
use super::lang::Value;
use super::reduce::Sink;
use super::storage::rounded;
use super::view::View;
use super::{conv, matmul};
use crate::ops::{BinaryOp, Instruction, Layout, Op, Program, Spec, UnaryOp};
use crate::{DType, Result};

/// A step without its number, which is passed at launch. Operands are slots of the chain's program.
#[derive(Clone, Copy, Hash)]
enum Function {
    Number,
    Cast(usize),
    Unary(UnaryOp, usize),
    /// The operand `None` is the number.
    Binary(BinaryOp, [Option<usize>; 2]),
    Select([usize; 3]),
}

impl Function {
    /// An elementwise step's function and number.
    fn of(step: &Instruction) -> (Self, f32) {
        let slot = |number: usize| step.inputs[number].slot as usize;
        match step.op {
            Op::Fill(scalar, _) => (Self::Number, scalar.to_f64() as f32),
            Op::Copy(_) => (Self::Cast(slot(0)), 0.0),
            Op::Unary(op) => (Self::Unary(op, slot(0)), 0.0),
            Op::Binary(op) => (Self::Binary(op, [Some(slot(0)), Some(slot(1))]), 0.0),
            Op::BinaryScalar { op, scalar, reversed } => {
                let plain = Self::Binary(op, if reversed { [None, Some(slot(0))] } else { [Some(slot(0)), None] });
                (root(op, scalar, reversed).map_or(plain, |root| Self::Unary(root, slot(0))), scalar.to_f64() as f32)
            }
            Op::Select => (Self::Select([0, 1, 2].map(slot)), 0.0),
            _ => unreachable!("{:?} is no step of a chain", step.op),
        }
    }
}

/// The elementwise steps of a chain, and what they read and write.
#[derive(Clone)]
pub(super) struct Epilogue {
    /// Each step's function, and the dtype that its result is rounded to.
    steps: Vec<(Function, DType)>,
    numbers: Vec<f32>,
    /// The slots of the inputs that the steps read, and their views.
    input_slots: Vec<usize>,
    inputs: Vec<View>,
    /// The slot after all the inputs', which is the first result's.
    first_result: usize,
    head_dtype: Option<DType>,
    output_slots: Vec<usize>,
    outputs: Vec<View>,
}

pub(super) fn run(gpu: &Gpu, program: &Program, inputs: &[View], outputs: &[View]) -> Result<()> {
    let epilogue = Epilogue::new(program, inputs, outputs);
    if !program.has_head() {
        let mut kernel = gpu.kernel("chain");
        let formula = epilogue.formula(&mut kernel);
        return map_all(kernel, &epilogue.inputs, outputs, move |_, inputs| formula(inputs, None));
    }
    let head = &program.steps[0];
    let x: Vec<View> = head.inputs.iter().map(|input| inputs[input.slot as usize].clone()).collect();
    let spec = head.outputs[0].meta.spec;
    if gpu.driver.libraries().is_some() {
        return after_head(gpu, &head.op, &x, &spec, epilogue);
    }
    // Only this view's dtype and layout are used, since the epilogue does the storing.
    let result = View { buffer: outputs[0].buffer.clone(), dtype: spec.dtype, layout: Layout::dense(spec.shape) };
    let sink = Sink::new(&result).then(epilogue);
    match &head.op {
        Op::Matmul => matmul::matmul(gpu, &x[0], &x[1], sink),
        Op::Linear => matmul::linear(gpu, &x, sink),
        Op::Conv(conv) => conv::forward(gpu, conv, [&x[0], &x[1]], x.get(2), sink),
        other => unreachable!("{other:?} is no head"),
    }
}

fn after_head(gpu: &Gpu, head: &Op, inputs: &[View], spec: &Spec, mut epilogue: Epilogue) -> Result<()> {
    // If the head's result is wanted, it goes straight to its output.
    let result = match epilogue.output_slots.iter().position(|&slot| slot == epilogue.first_result) {
        Some(number) => {
            epilogue.output_slots.remove(number);
            epilogue.outputs.remove(number)
        }
        None => gpu.scratch(spec.dtype, &spec.shape)?,
    };
    super::run(gpu, head, inputs, std::slice::from_ref(&result))?;
    let mut kernel = gpu.kernel("chain");
    let formula = epilogue.formula(&mut kernel);
    epilogue.inputs.push(result);
    map_all(kernel, &epilogue.inputs, &epilogue.outputs, move |_, inputs| formula(inputs, inputs.last().copied()))
}

impl Epilogue {
    fn new(program: &Program, inputs: &[View], outputs: &[View]) -> Self {
        let (head, steps) = program.steps.split_at(usize::from(program.has_head()));
        let is_read = |slot: &usize| steps.iter().any(|step| step.reads(*slot as u32));
        let input_slots: Vec<usize> = (0..inputs.len()).filter(is_read).collect();
        Self {
            steps: steps.iter().map(|step| (Function::of(step).0, step.outputs[0].meta.spec.dtype)).collect(),
            numbers: steps.iter().map(|step| Function::of(step).1).collect(),
            inputs: input_slots.iter().map(|&slot| inputs[slot].clone()).collect(),
            input_slots,
            first_result: inputs.len(),
            head_dtype: head.first().map(|head| head.outputs[0].meta.spec.dtype),
            output_slots: program.results.iter().map(|&slot| slot as usize).collect(),
            outputs: outputs.to_vec(),
        }
    }

    /// From an element of each input, and of the head's result if there is one, to an element of each output.
    fn formula(&self, kernel: &mut Kernel) -> impl Fn(&[Value], Option<Value>) -> Vec<Value> + Code + use<> {
        let Self { steps, input_slots, first_result, head_dtype, output_slots, .. } = self;
        let form = (steps.clone(), input_slots.clone(), *first_result, *head_dtype, output_slots.clone());
        kernel.depend_on(&form);
        let numbers: Vec<Value> = self.numbers.iter().map(|&number| kernel.float(number)).collect();
        let keeps_casts = kernel.gpu.abilities.keeps_casts;
        move |inputs, head| {
            let (steps, input_slots, first_result, head_dtype, output_slots) = &form;
            let mut slots: Vec<Option<Value>> = vec![None; *first_result];
            input_slots.iter().zip(inputs).for_each(|(&slot, &value)| slots[slot] = Some(value));
            slots.extend(head_dtype.map(|dtype| head.map(|head| rounded(dtype, head, keeps_casts))));
            for (&(function, dtype), &number) in steps.iter().zip(&numbers) {
                let value = |slot: usize| slots[slot].expect("a step reads only what has been loaded or computed");
                let result = match function {
                    Function::Number => number,
                    Function::Cast(x) => value(x),
                    Function::Unary(op, x) => unary_formula(op, value(x)),
                    Function::Binary(op, [a, b]) => {
                        binary_formula(op, a.map_or(number, value), b.map_or(number, value))
                    }
                    Function::Select([condition, a, b]) => value(a).unless(value(condition).eq(0), value(b)),
                };
                slots.push(Some(rounded(dtype, result, keeps_casts)));
            }
            output_slots.iter().filter_map(|&slot| slots[slot]).collect()
        }
    }

    /// Code that takes the head's result at a row-major index through the steps, and stores the outputs.
    pub(super) fn bind(&self, kernel: &mut Kernel) -> impl Fn(Value, Value) + Code + use<> {
        let formula = self.formula(kernel);
        let inputs: Vec<Array> = self.inputs.iter().map(|input| kernel.input(input)).collect();
        let outputs: Vec<_> = self.outputs.iter().map(|output| kernel.cells(output, false, true)).collect();
        move |index, head| {
            let inputs: Vec<Value> = inputs.iter().map(|input| input.get(index)).collect();
            outputs.iter().zip(formula(&inputs, Some(head))).for_each(|(output, value)| output.store(index, value));
        }
    }
}
