//! The passes over programs, with no device and no thread.

use std::sync::Arc;

use super::*;

const ROWS: usize = 64;
const MATRIX: &[usize] = &[ROWS, ROWS];

/// Writes a program, whose slots are far from 0 as an actor's are.
struct Writer(Program);

impl Writer {
    fn new() -> Self {
        Self(Program { inputs: Vec::new(), steps: Vec::new(), results: Vec::new() })
    }

    fn next_slot(&self) -> Slot {
        (100 + 3 * (self.0.inputs.len() + self.0.steps.len())) as Slot
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> Operand {
        let slot = self.next_slot();
        self.0.inputs.push(Target::new(slot, &Spec { dtype, shape: Dims::of(shape) }));
        Operand::new(slot, None)
    }

    fn step(&mut self, op: Op, inputs: &[&Operand]) -> Operand {
        let slot = self.next_slot();
        let spec = op.outputs(&inputs.iter().map(|input| spec_of(&self.0, input)).collect::<Vec<_>>()).unwrap()[0];
        let inputs = inputs.iter().map(|&input| input.clone()).collect();
        self.0.steps.push(Instruction { op, inputs, outputs: [Target::new(slot, &spec)].into() });
        Operand::new(slot, None)
    }

    fn giving(&self, results: &[&Operand]) -> Program {
        Program { results: results.iter().map(|result| result.slot).collect(), ..self.0.clone() }
    }
}

fn spec_of(program: &Program, operand: &Operand) -> Spec {
    let spec = program.spec(operand.slot);
    Spec { shape: operand.view.as_ref().map_or(spec.shape, |view| view.shape), ..spec }
}

fn viewed(operand: &Operand, layout: Layout) -> Operand {
    Operand::new(operand.slot, Some(Arc::new(layout)))
}

fn dense(shape: &[usize]) -> Layout {
    Layout::dense(Dims::of(shape))
}

/// The names of a program's steps, each of which is checked against its shape rule.
fn names(program: &Program) -> String {
    for step in &program.steps {
        let inputs: Vec<Spec> = step.inputs.iter().map(|input| spec_of(program, input)).collect();
        assert_eq!(step.op.outputs(&inputs).unwrap()[0], step.outputs[0].meta.spec, "{step:?}");
    }
    program.steps.iter().map(|step| step.op.name().to_string()).collect::<Vec<_>>().join(" ")
}

/// The steps of the chain that a program starts with, and the slots that it stores.
fn fused(program: &Program) -> Option<(String, Vec<Slot>)> {
    let Instruction { op, outputs, .. } = fuse(program)?;
    assert!(op.outputs(&[]).unwrap().into_iter().eq(outputs.iter().map(|output| output.meta.spec)));
    Some((names(&decompose(&op, &[], &[])), outputs.iter().map(|output| output.slot).collect()))
}

#[test]
fn dead_work_goes_with_what_only_it_reads_but_an_index_is_still_checked() {
    let mut writer = Writer::new();
    let x = writer.input(DType::F32, &[4]);
    let indices = writer.input(DType::I64, &[2]);
    let sine = writer.step(Op::Unary(UnaryOp::Sin), &[&x]);
    writer.step(Op::Unary(UnaryOp::Exp), &[&sine]);
    let source = writer.step(Op::Unary(UnaryOp::Abs), &[&x]);
    writer.step(Op::Gather { dim: 0 }, &[&source, &indices]);
    let result = writer.step(Op::Unary(UnaryOp::Neg), &[&x]);
    assert_eq!(names(&writer.giving(&[&result]).without_dead_work()), "Abs Gather Neg");
}

#[test]
fn a_decomposition_has_only_core_steps_and_gives_what_the_shape_rule_says() {
    let settings = Box::new(AttentionOp { causal: true, scale: 0.5, dropout: None });
    let heads: &[usize] = &[2, 4, 5, 8];
    let tokens: &[usize] = &[2, 5, 4, 8];
    let window = Window { kernel: [3, 3], stride: [2, 1], padding: [1, 1], dilation: [1, 1] };
    let cases: [(Op, &[&[usize]]); 5] = [
        (Op::Linear, &[&[3, 5], &[7, 5], &[7]]),
        (Op::NormBackward(NormOp { centered: true, eps: 1e-5 }), &[&[3, 5], &[3, 5], &[5], &[3], &[3]]),
        (Op::SumSquares, &[&[3, 5], &[0], &[]]),
        (Op::AttentionBackward { settings, gives_scores: false }, &[tokens, tokens, &[2, 4, 5], heads, heads, heads]),
        (Op::ConvBackwardInput(Box::new(Conv { window, groups: 2 }), [8, 6]), &[&[1, 4, 4, 6], &[4, 3, 3, 3]]),
    ];
    for (op, shapes) in cases {
        let specs: Vec<Spec> = shapes.iter().map(|shape| Spec { dtype: DType::BF16, shape: Dims::of(shape) }).collect();
        let outputs = op.outputs(&specs).unwrap();
        let program =
            decompose(&op, &shapes.iter().map(|shape| (DType::BF16, dense(shape))).collect::<Vec<_>>(), &outputs);
        assert!(!op.is_core() && program.steps.iter().all(|step| step.op.is_core()), "{}", names(&program));
        assert!(program.results.iter().map(|&slot| program.spec(slot)).eq(outputs), "{op:?}");
    }
}

#[test]
fn a_gradient_of_another_shape_than_the_output_is_refused() {
    let window = Window { kernel: [3, 3], stride: [1, 1], padding: [0, 0], dilation: [1, 1] };
    let op = Op::ConvBackwardWeight(Box::new(Conv { window, groups: 1 }));
    let spec = |shape: &[usize]| Spec { dtype: DType::F32, shape: Dims::of(shape) };
    assert_eq!(op.outputs(&[spec(&[2, 5, 6, 6]), spec(&[2, 3, 8, 8])]).unwrap()[0], spec(&[5, 3, 3, 3]));
    assert!(op.outputs(&[spec(&[2, 5, 7, 6]), spec(&[2, 3, 8, 8])]).is_err());
}

#[test]
fn an_activation_and_a_residual_join_a_layer_and_what_is_wanted_is_stored() {
    let mut writer = Writer::new();
    let [x, weight] = [(); 2].map(|()| writer.input(DType::F32, MATRIX));
    let bias = writer.input(DType::F32, &[ROWS]);
    let residual = writer.input(DType::F32, &[8, 8, ROWS]);
    let layer = writer.step(Op::Linear, &[&x, &weight, &bias]);
    let active = writer.step(Op::Unary(UnaryOp::Gelu), &[&viewed(&layer, dense(&[8, 8, ROWS]))]);
    let sum = writer.step(Op::Binary(BinaryOp::Add), &[&active, &residual]);
    assert_eq!(fused(&writer.giving(&[&sum])), Some(("Linear Gelu Add".into(), vec![sum.slot])));
    assert_eq!(fused(&writer.giving(&[&sum, &layer])), Some(("Linear Gelu Add".into(), vec![sum.slot, layer.slot])));

    let next = writer.step(Op::Matmul, &[&active, &weight]);
    assert_eq!(fused(&writer.giving(&[&next])), Some(("Linear Gelu Add".into(), vec![sum.slot, active.slot])));
}

#[test]
fn a_chain_passes_through_casts_comparisons_and_selects() {
    let mut writer = Writer::new();
    let pixels = writer.input(DType::U8, MATRIX);
    let half = writer.step(Op::Copy(DType::BF16), &[&pixels]);
    let bright = writer.step(Op::BinaryScalar { op: BinaryOp::Gt, scalar: 9.into(), reversed: false }, &[&half]);
    let zero = writer.step(Op::Fill(0.into(), Box::new(Spec { dtype: DType::BF16, shape: Dims::of(&[]) })), &[]);
    let kept = writer.step(Op::Select, &[&bright, &half, &zero]);
    let wide = writer.step(Op::Copy(DType::F32), &[&kept]);
    assert_eq!(fused(&writer.giving(&[&wide])), Some(("Copy Gt Fill Select Copy".into(), vec![wide.slot])));
    assert_eq!(fused(&writer.giving(&[&wide, &zero])), Some(("Copy Gt".into(), vec![bright.slot, half.slot])));
}

#[test]
fn a_chain_ends_at_another_order_size_or_kind_of_number_and_at_what_does_not_feed_it() {
    let ends: [fn(&mut Writer, &Operand) -> Operand; 5] = [
        |writer, y| writer.step(Op::Unary(UnaryOp::Abs), &[&viewed(y, dense(MATRIX).transpose(0, 1))]),
        |writer, y| {
            writer.step(Op::Unary(UnaryOp::Abs), &[&viewed(y, dense(MATRIX).expand(Dims::of(&[2, ROWS, ROWS])))])
        },
        |writer, y| writer.step(Op::Copy(DType::I32), &[y]),
        |writer, y| writer.step(Op::BinaryScalar { op: BinaryOp::Remainder, scalar: 2.into(), reversed: false }, &[y]),
        |writer, _| {
            let other = writer.input(DType::F32, MATRIX);
            writer.step(Op::Unary(UnaryOp::Abs), &[&other])
        },
    ];
    for end in ends {
        let mut writer = Writer::new();
        let x = writer.input(DType::F32, MATRIX);
        let sine = writer.step(Op::Unary(UnaryOp::Sin), &[&x]);
        let y = writer.step(Op::Unary(UnaryOp::Exp), &[&sine]);
        let last = end(&mut writer, &y);
        assert_eq!(fused(&writer.giving(&[&y, &last])), Some(("Sin Exp".into(), vec![y.slot])));
    }
}

#[test]
fn a_chain_has_at_most_seven_buffers_and_small_operations_form_none() {
    for (shape, wanted) in [(MATRIX, Some("Add Add Add Add Add")), (&[ROWS], None)] {
        let mut writer = Writer::new();
        let mut total = writer.input(DType::F32, shape);
        for _ in 0..9 {
            let term = writer.input(DType::F32, &[ROWS]);
            total = writer.step(Op::Binary(BinaryOp::Add), &[&total, &term]);
        }
        assert_eq!(fused(&writer.giving(&[&total])).map(|(names, _)| names).as_deref(), wanted);
    }
}
