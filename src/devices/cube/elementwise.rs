//! Operations on each element alone, and copies between views.

use std::array::from_fn;
use std::slice::from_ref;

use super::gpu::Gpu;
use super::kernel::{Array, Code, Kernel};
use super::lang::{F32, I64, Operand, Value};
use super::storage::{LANES, working_type};
use super::view::View;
use super::{many, math};
use crate::Result;
use crate::ops::{BinaryOp, Layout, Scalar, UnaryOp};

/// How the elements for one thread's lanes lie in an input.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Spacing {
    Vector,
    Repeated,
    Apart,
}

impl Spacing {
    pub(super) fn of(layout: &Layout) -> Self {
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
}

/// An input that is read [`LANES`] elements at a time, in row-major order.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    array: Array,
    spacing: Spacing,
    last: Option<Value>,
}

impl Reader {
    pub(super) fn bind(kernel: &mut Kernel, input: &View) -> Self {
        let spacing = Spacing::of(&input.layout);
        kernel.depend_on(spacing);
        let array =
            Array { cells: kernel.cells(input, spacing == Spacing::Vector, false), axis: kernel.axis(&input.layout) };
        Self {
            array,
            spacing,
            last: (spacing == Spacing::Apart).then(|| kernel.size(input.elements().saturating_sub(1))),
        }
    }

    /// `first` is a multiple of the lanes. Those past the end may hold anything.
    pub(super) fn load(self, first: Value) -> [Value; LANES] {
        match (self.spacing, self.last) {
            (_, Some(last)) => from_fn(|lane| self.array.get((first + lane).min(last))),
            (Spacing::Repeated, _) => [self.array.get(first); LANES],
            _ => self.array.cells.load_vector(self.array.axis.position(first)),
        }
    }
}

/// The views of an elementwise kernel.
pub(super) enum Map {
    /// A thread for each element.
    Scalars { inputs: Vec<Array>, outputs: Vec<Array> },
    /// A thread for each vector.
    Vectors { inputs: Vec<Reader>, outputs: Vec<Array> },
}

/// Binds views that all have as many elements, in any shape. Returns how many threads they take.
pub(super) fn bind_map(kernel: &mut Kernel, inputs: &[View], outputs: &[View]) -> (usize, Map) {
    let count = outputs[0].elements();
    // The last vector of a whole buffer may reach into its padding.
    let takes_vectors =
        |out: &View| out.is_whole() || count.is_multiple_of(LANES) && Spacing::of(&out.layout) == Spacing::Vector;
    // A single element is read as a scalar, and one that is updated in place must be bound only once.
    let vectors = count > 1 && outputs.iter().all(takes_vectors);
    kernel.depend_on(vectors);
    if !vectors {
        let inputs = inputs.iter().map(|input| kernel.input(input)).collect();
        return (count, Map::Scalars { inputs, outputs: outputs.iter().map(|output| kernel.output(output)).collect() });
    }
    let inputs = inputs.iter().map(|input| Reader::bind(kernel, input)).collect();
    let bind = |output: &View| Array { cells: kernel.cells(output, true, true), axis: kernel.axis(&output.layout) };
    (count.div_ceil(LANES), Map::Vectors { inputs, outputs: outputs.iter().map(bind).collect() })
}

impl Map {
    /// One thread's work. `formula` gives the outputs' elements for an index and the inputs' elements.
    pub(super) fn run(&self, thread: Value, formula: impl Fn(Value, &[Value]) -> Vec<Value>) {
        match self {
            Self::Scalars { inputs, outputs } => {
                let results = formula(thread, &inputs.iter().map(|input| input.get(thread)).collect::<Vec<_>>());
                outputs.iter().zip(results).for_each(|(output, result)| output.set(thread, result));
            }
            Self::Vectors { inputs, outputs } => {
                let first = thread * LANES;
                let loaded: Vec<_> = inputs.iter().map(|input| input.load(first)).collect();
                let results: [_; LANES] =
                    from_fn(|lane| formula(first + lane, &loaded.iter().map(|lanes| lanes[lane]).collect::<Vec<_>>()));
                for (n, output) in outputs.iter().enumerate() {
                    output.cells.store_vector(output.axis.position(first), from_fn(|lane| results[lane][n]));
                }
            }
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

/// As [`map`], for any number of views, which all have as many elements, in any shape.
pub(super) fn map_all(
    mut kernel: Kernel,
    inputs: &[View],
    outputs: &[View],
    formula: impl Fn(Value, &[Value]) -> Vec<Value> + Code,
) -> Result<()> {
    let (threads, map) = bind_map(&mut kernel, inputs, outputs);
    kernel.for_each(threads, move |thread| map.run(thread, &formula))
}

/// Converts to the output's dtype. The input has as many elements, in any shape, or else it broadcasts.
pub(super) fn copy(gpu: &Gpu, x: &View, out: &View) -> Result<()> {
    let x = if x.elements() == out.elements() { x.clone() } else { x.expand(out.shape()) };
    map_all(gpu.kernel("copy"), &[x], from_ref(out), |_, x| x.to_vec())
}

/// Copies each input to its output, which has as many elements, in a few launches.
pub(super) fn copy_all<'a>(gpu: &Gpu, pairs: impl Iterator<Item = (&'a View, &'a View)>) -> Result<()> {
    let bind = |kernel: &mut Kernel, &(x, out): &(&View, &View)| {
        let (threads, map) = bind_map(kernel, from_ref(x), from_ref(out));
        (threads, move |thread| map.run(thread, |_, x| x.to_vec()))
    };
    many::for_each(gpu, "copy_all", &pairs.collect::<Vec<_>>(), bind, || ())
}

/// A dense copy.
pub(super) fn packed(gpu: &Gpu, x: &View) -> Result<View> {
    let out = gpu.scratch(x.dtype, &x.shape())?;
    copy(gpu, x, &out).map(|()| out)
}

pub(super) fn concat(gpu: &Gpu, dim: usize, parts: &[View], out: &View) -> Result<()> {
    let mut start = 0;
    let place = |part: &View| {
        start += part.shape()[dim];
        out.narrow(dim, start - part.shape()[dim], part.shape()[dim])
    };
    copy_all(gpu, parts.iter().zip(&parts.iter().map(place).collect::<Vec<_>>()))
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
        Expm1 => math::expm1(x),
        Log => math::log(x),
        Log1p => math::log1p(x),
        Sqrt => x.sqrt(),
        Rsqrt => 1.0 / x.sqrt(),
        Reciprocal => 1.0 / x,
        Sin => math::sine(x, 0),
        Cos => math::sine(x, 1),
        Atan => math::atan(x),
        Tanh => math::tanh(x),
        Sigmoid => math::sigmoid(x),
        Erf => math::erf(x),
        Silu => x * math::sigmoid(x),
        Gelu => x * math::normal_cdf(x),
        GeluTanh => math::gelu_tanh(x),
        Hardsigmoid => math::hardsigmoid(x),
        Hardswish => x * math::hardsigmoid(x),
    }
}

pub(super) fn binary_formula(op: BinaryOp, a: Value, b: Value) -> Value {
    use BinaryOp::*;
    let holds = |comparison| math::ordered(comparison, a, b);
    match op {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div if a.ty() == F32 => math::divide(a, b),
        Div => a / b,
        Pow if a.ty() == F32 => math::pow(a, b),
        Pow => math::integer_pow(a, b),
        Remainder => math::remainder(a, b),
        Maximum => math::greater(a, b),
        Minimum => math::lesser(a, b),
        Huber => math::huber(a, b),
        LeakyRelu => (a * b).unless(math::ordered(a.gt(0), a, a), a),
        LeakyReluSlope => b.unless(math::ordered(a.gt(0), a, a), 1),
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
        HardsigmoidBackward => 0.typed(F32).unless(math::ordered(b.abs().lt(3.0), b, b), a * (1.0f32 / 6.0)),
        HardswishBackward => a
            .unless(math::ordered(b.lt(3.0), b, b), a * (b * (1.0f32 / 3.0) + 0.5))
            .unless(math::ordered(b.le(-3.0), b, b), 0),
    }
}
