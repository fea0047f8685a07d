//! Operations on each element alone, and copies between views.

use std::array::from_fn;

use super::gpu::Gpu;
use super::kernel::{Array, Code, Kernel};
use super::lang::{F32, I64, Operand, Value};
use super::math;
use super::storage::{LANES, working_type};
use super::view::View;
use crate::Result;
use crate::ops::{BinaryOp, Layout, Scalar, UnaryOp};

/// How the elements for one thread's lanes lie in an input.
#[derive(Clone, Copy, PartialEq, Hash)]
enum Spacing {
    Vector,
    Repeated,
    Apart,
}

impl Spacing {
    fn of(layout: &Layout) -> Self {
        let layout = layout.coalesce();
        let (Some(width), Some((step, outer))) = (layout.shape.last(), layout.strides.split_last()) else {
            return Self::Repeated;
        };
        let within_rows = outer.is_empty() || width.is_multiple_of(LANES);
        match step {
            0 if within_rows => Self::Repeated,
            1 if within_rows && outer.iter().chain([&layout.offset]).all(|n| n.is_multiple_of(LANES)) => Self::Vector,
            _ => Self::Apart,
        }
    }

    fn load(self, input: Array, first: Value, last: Value) -> [Value; LANES] {
        match self {
            Self::Vector => input.cells.load_vector(input.axis.position(first)),
            Self::Repeated => [input.get(first); LANES],
            Self::Apart => from_fn(|lane| input.get((first + lane).min(last))),
        }
    }
}

/// Sets each element of the outputs to what `formula` gives for its index and the inputs, which broadcast.
pub(super) fn map<const N: usize, const M: usize>(
    kernel: Kernel,
    inputs: [&View; N],
    outputs: [&View; M],
    formula: impl Fn(Value, [Value; N]) -> [Value; M] + Code,
) -> Result<()> {
    let inputs = inputs.map(|input| input.expand(outputs[0].shape()));
    map_all(kernel, &inputs, &outputs.map(View::clone), move |index, x| formula(index, from_fn(|n| x[n])).to_vec())
}

/// As [`map`], for any number of views, which all have as many elements, in any shape. Where the outputs are whole
/// buffers, each thread does a vector.
pub(super) fn map_all(
    kernel: Kernel,
    inputs: &[View],
    outputs: &[View],
    formula: impl Fn(Value, &[Value]) -> Vec<Value> + Code,
) -> Result<()> {
    let count = outputs[0].elements();
    let vectors = outputs.iter().all(View::is_whole);
    if !vectors {
        let mut kernel = kernel.depending_on(vectors);
        let inputs: Vec<Array> = inputs.iter().map(|input| kernel.input(input)).collect();
        let outputs: Vec<Array> = outputs.iter().map(|output| kernel.output(output)).collect();
        return kernel.for_each(count, move |index| {
            let results = formula(index, &inputs.iter().map(|input| input.get(index)).collect::<Vec<_>>());
            outputs.iter().zip(results).for_each(|(output, result)| output.set(index, result));
        });
    }
    let spacings: Vec<Spacing> = inputs.iter().map(|input| Spacing::of(&input.layout)).collect();
    let mut kernel = kernel.depending_on((vectors, &spacings));
    let bind = |(input, spacing): (&View, Spacing)| {
        let cells = kernel.cells(input, spacing == Spacing::Vector, false);
        (Array { cells, axis: kernel.axis(&input.layout) }, spacing)
    };
    let inputs: Vec<(Array, Spacing)> = inputs.iter().zip(spacings).map(bind).collect();
    let outputs: Vec<_> = outputs.iter().map(|output| kernel.cells(output, true, true)).collect();
    let last = kernel.size(count.saturating_sub(1));
    kernel.for_each(count.div_ceil(LANES), move |number| {
        let first = number * LANES;
        let loaded: Vec<_> = inputs.iter().map(|&(input, spacing)| spacing.load(input, first, last)).collect();
        let results: [_; LANES] =
            from_fn(|lane| formula(first + lane, &loaded.iter().map(|lanes| lanes[lane]).collect::<Vec<_>>()));
        for (n, output) in outputs.iter().enumerate() {
            output.store_vector(first, from_fn(|lane| results[lane][n]));
        }
    })
}

/// Converts to the output's dtype.
pub(super) fn copy(gpu: &Gpu, x: &View, out: &View) -> Result<()> {
    map(gpu.kernel("copy"), [x], [out], |_, x| x)
}

/// A dense copy.
pub(super) fn packed(gpu: &Gpu, x: &View) -> Result<View> {
    let out = gpu.scratch(x.dtype, &x.shape())?;
    copy(gpu, x, &out).map(|()| out)
}

pub(super) fn concat(gpu: &Gpu, dim: usize, parts: &[View], out: &View) -> Result<()> {
    let mut start = 0;
    for part in parts {
        copy(gpu, part, &out.narrow(dim, start, part.shape()[dim]))?;
        start += part.shape()[dim];
    }
    Ok(())
}

pub(super) fn select(gpu: &Gpu, inputs: [&View; 3], out: &View) -> Result<()> {
    map(gpu.kernel("select"), inputs, [out], |_, [condition, a, b]| [a.unless(condition.eq(0), b)])
}

pub(super) fn unary(gpu: &Gpu, op: UnaryOp, x: &View, out: &View) -> Result<()> {
    map(gpu.kernel("unary").depending_on(op), [x], [out], move |_, [x]| [unary_formula(op, x)])
}

pub(super) fn binary(gpu: &Gpu, op: BinaryOp, inputs: [&View; 2], out: &View) -> Result<()> {
    map(gpu.kernel("binary").depending_on(op), inputs, [out], move |_, [a, b]| [binary_formula(op, a, b)])
}

pub(super) fn with_scalar(gpu: &Gpu, op: BinaryOp, x: &View, scalar: Scalar, reversed: bool, out: &View) -> Result<()> {
    let (number, integer) = (scalar.to_f64() as f32, scalar.to_i64());
    let ty = if x.dtype.is_float() || i32::try_from(integer).is_ok() { working_type(x.dtype) } else { I64 };
    let root = root(op, scalar, reversed);
    let mut kernel = gpu.kernel("binary_scalar").depending_on((op, reversed, ty, root));
    let (float, long) = (kernel.float(number), kernel.long(integer));
    map(kernel, [x], [out], move |_, [x]| {
        let (x, scalar) = (x.cast(ty), if ty == F32 { float } else { long.get(ty) });
        [match root {
            Some(root) => unary_formula(root, x),
            None if reversed => binary_formula(op, scalar, x),
            None => binary_formula(op, x, scalar),
        }]
    })
}

/// As in PyTorch, two exponents are roots.
pub(super) fn root(op: BinaryOp, scalar: Scalar, reversed: bool) -> Option<UnaryOp> {
    let exponent = (op == BinaryOp::Pow && !reversed).then_some(scalar.to_f64() as f32);
    exponent.filter(|x| x.abs() == 0.5).map(|x| if x > 0.0 { UnaryOp::Sqrt } else { UnaryOp::Rsqrt })
}

pub(super) fn unary_formula(op: UnaryOp, x: Value) -> Value {
    use UnaryOp::*;
    let holds = |comparison| math::ordered(comparison, x, x);
    match op {
        Neg => -x,
        Abs => math::absolute(x),
        Sign => 0.typed(x.ty()).unless(holds(x.gt(0)), 1).unless(holds(x.lt(0)), -1),
        Relu => x.unless(holds(x.lt(0)), 0),
        Floor | Ceil | Round if x.ty() != F32 => x,
        Floor => x.floor(),
        Ceil => x.ceil(),
        Round => x.round(),
        Exp => math::exp(x),
        Log => math::log(x),
        Log1p => math::log1p(x),
        Sqrt => x.sqrt(),
        Rsqrt => 1.0 / x.sqrt(),
        Reciprocal => 1.0 / x,
        Sin => math::sine(x, 0),
        Cos => math::sine(x, 1),
        Tanh => math::tanh(x),
        Sigmoid => math::sigmoid(x),
        Erf => math::erf(x),
        Silu => x * math::sigmoid(x),
        Gelu => x * math::normal_cdf(x),
        GeluTanh => math::gelu_tanh(x),
    }
}

pub(super) fn binary_formula(op: BinaryOp, a: Value, b: Value) -> Value {
    use BinaryOp::*;
    let holds = |comparison| math::ordered(comparison, a, b);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow if a.ty() == F32 => math::pow(a, b),
        Pow => math::integer_pow(a, b),
        Remainder => math::remainder(a, b),
        Maximum => math::greater(a, b),
        Minimum => math::lesser(a, b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
        Eq => holds(a.eq(b)),
        Ne => !holds(a.eq(b)),
        Lt => holds(a.lt(b)),
        Le => holds(a.le(b)),
        Gt => holds(a.gt(b)),
        Ge => holds(a.ge(b)),
        ReluBackward => a.unless(math::ordered(b.le(0), b, b), 0),
        TanhBackward => a * (1.0 - b * b),
        SigmoidBackward => a * b * (1.0 - b),
        SiluBackward => a * math::silu_slope(b),
        GeluBackward => a * math::gelu_slope(b),
        GeluTanhBackward => a * math::gelu_tanh_slope(b),
    }
}
