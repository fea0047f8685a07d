//! Operations on each element alone.
//!
//! The output is cut into tiles that fit the L1 cache. Each input gives a plain slice for a tile, converted,
//! gathered or repeated as need be, so one loop for each operation serves every dtype and layout.

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;

use super::lanes::map;
use super::number::{Number, with_number};
use super::simd::vectorized;
use super::view::{Out, View, load, store};
use super::{math, pool};
use crate::Result;
use crate::devices::{HostBuffer, Input, Output};
use crate::ops::{BinaryOp, DType, Dims, Layout, Op, Scalar, UnaryOp};

const TILE: usize = 1024;
const TINY: usize = 32;

/// Room for a tile that is not in memory as it is needed. A short one costs no allocation.
pub(super) type Spare<C> = SmallVec<[C; 64]>;

#[allow(clippy::large_enum_variant, reason = "a box would cost a small operation more than its arithmetic")]
pub(super) enum Source<'a, C> {
    Dense(&'a [C]),
    Constant(C),
    /// The output's own old values.
    InPlace,
    Strided(View<'a, 'a>, Layout),
}

impl<'a, C: Number> Source<'a, C> {
    /// The view, broadcast to `shape`.
    #[inline(always)]
    pub(super) fn new(view: View<'a, 'a>, shape: &Dims) -> Self {
        // Kernels never run on empty tensors, so an input without bytes has given its buffer to the output.
        if view.bytes.is_empty() {
            return Self::InPlace;
        }
        let alike = view.dtype == C::DTYPE && view.layout.elements() == shape.elements();
        match alike.then(|| view.contiguous()).flatten() {
            Some(values) => Self::Dense(values),
            None => Self::Strided(view, view.layout.expand(*shape).coalesce()),
        }
    }

    /// The values for the tile at `start`, whose output is `bytes`.
    #[inline(always)]
    pub(super) fn tile<'s>(
        &'s self,
        start: usize,
        len: usize,
        bytes: &[u8],
        dtype: DType,
        spare: &'s mut Spare<C>,
    ) -> &'s [C] {
        match self {
            Self::Dense(values) => return &values[start..start + len],
            Self::Constant(value) => spare.resize(len, *value),
            Self::InPlace if dtype == C::DTYPE => {
                spare.clear();
                spare.extend_from_slice(bytemuck::cast_slice(bytes));
            }
            Self::InPlace => load(bytes, dtype, sized(spare, len)),
            Self::Strided(view, layout) => view.with_layout(layout).read(start, sized(spare, len)),
        }
        spare
    }
}

fn sized<C: Number>(spare: &mut Spare<C>, len: usize) -> &mut [C] {
    spare.resize(len, C::default());
    spare
}

type Kernel<'a, C, const N: usize> = &'a (dyn Fn(&mut [C], [&[C]; N]) + Sync);

/// Runs `kernel`, which takes about `cost` cheap operations an element, over every tile.
fn tiled<C: Number, const N: usize>(sources: &[Source<C>; N], out: &mut Out, cost: usize, kernel: Kernel<C, N>) {
    let dtype = out.dtype;
    let size = dtype.size();
    let len = out.shape.elements();
    let run = |mut start: usize, bytes: &mut [u8]| {
        let mut spares: [Spare<C>; N] = std::array::from_fn(|_| Spare::new());
        let mut result = Spare::new();
        for bytes in bytes.chunks_mut(TILE * size) {
            let count = TILE.min(len - start);
            let mut inputs: [&[C]; N] = [&[]; N];
            for ((input, source), spare) in inputs.iter_mut().zip(sources).zip(&mut spares) {
                *input = source.tile(start, count, bytes, dtype, spare);
            }
            if dtype == C::DTYPE {
                kernel(cast_slice_mut(bytes), inputs);
            } else {
                kernel(sized(&mut result, count), inputs);
                store(&result, dtype, bytes);
            }
            start += count;
        }
    };
    if len <= TILE {
        return run(0, out.bytes);
    }
    let piece = pool::per_piece(cost).next_multiple_of(TILE);
    pool::for_each(len * cost, out.bytes.chunks_mut(piece * size).enumerate(), |(number, bytes)| {
        run(number * piece, bytes)
    });
}

/// Runs arithmetic on whole buffers of a few `f32`, for which tiling would take longer than the work. Returns false,
/// having done nothing, for anything else.
#[inline(always)]
pub(super) fn tiny(op: &Op, inputs: &[Input<HostBuffer>], output: &mut Output<HostBuffer>) -> bool {
    let len = output.meta.elements;
    let is_plain =
        |input: &Input<HostBuffer>| input.view.is_none() && input.dtype() == DType::F32 && input.meta.elements == len;
    if len > TINY || output.meta.spec.dtype != DType::F32 || !inputs.iter().all(is_plain) {
        return false;
    }
    let out: &mut [f32] = cast_slice_mut(Out::of(output).bytes);
    let mut old = [0.0; TINY];
    old[..len].copy_from_slice(out);
    let values =
        |number: usize| inputs[number].buffer.as_ref().map_or(&old[..], |buffer| bytemuck::cast_slice(buffer.bytes()));
    match *op {
        Op::Unary(op) => unary_floats(op, out, [&values(0)[..len]]),
        Op::Binary(op) => binary_floats(op, out, [values(0), values(1)]),
        Op::BinaryScalar { op, scalar, reversed: false } if op != BinaryOp::Pow => {
            binary_floats(op, out, [values(0), &[f32::of_scalar(scalar); TINY]]);
        }
        _ => return false,
    }
    true
}

pub(super) fn cast(x: View, out: &mut Out) -> Result<()> {
    // Integers, such as pixels, become floats by way of `f32` anyway, and get there sooner without `i64`.
    let through = if out.dtype.is_float() { out.dtype } else { x.dtype };
    with_number!(through, C => tiled::<C, 1>(&[Source::new(x, out.shape)], out, 1, &|out, [x]| out.copy_from_slice(x)));
    Ok(())
}

pub(super) fn select(inputs: [View; 3], out: &mut Out) -> Result<()> {
    with_number!(out.dtype, C => tiled::<C, 3>(&inputs.map(|view| Source::new(view, out.shape)), out, 2, &select_values));
    Ok(())
}

pub(super) fn select_values<C: Number>(out: &mut [C], inputs: [&[C]; 3]) {
    vectorized!(map(out, inputs, |[condition, a, b]| if condition != C::default() { a } else { b }));
}

/// About how many cheap operations it takes for a float.
pub(super) fn unary_cost(op: UnaryOp) -> usize {
    if op.keeps_integers() { 1 } else { 6 }
}

pub(super) fn binary_cost(op: BinaryOp) -> usize {
    use BinaryOp::*;
    if matches!(op, Pow | Remainder | SiluBackward | GeluBackward | GeluTanhBackward) { 12 } else { 1 }
}

pub(super) fn unary(op: UnaryOp, x: View, out: &mut Out) -> Result<()> {
    if x.dtype.is_float() {
        tiled(&[Source::new(x, out.shape)], out, unary_cost(op), &|out, x| unary_floats(op, out, x));
    } else {
        tiled(&[Source::new(x, out.shape)], out, 1, &|out, x| unary_integers(op, out, x));
    }
    Ok(())
}

pub(super) fn binary(op: BinaryOp, a: View, b: View, out: &mut Out) -> Result<()> {
    if a.dtype.is_float() {
        floats(op, &[Source::new(a, out.shape), Source::new(b, out.shape)], out)
    } else {
        integers(op, [Source::new(a, out.shape), Source::new(b, out.shape)], out)
    }
}

pub(super) fn with_scalar(op: BinaryOp, x: View, scalar: Scalar, reversed: bool, out: &mut Out) -> Result<()> {
    fn pair<'a, C: Number>(x: View<'a, 'a>, scalar: C, reversed: bool, out: &Out) -> [Source<'a, C>; 2] {
        let (x, scalar) = (Source::new(x, out.shape), Source::Constant(scalar));
        if reversed { [scalar, x] } else { [x, scalar] }
    }
    if x.dtype.is_float() {
        floats(op, &pair(x, f32::of_scalar(scalar), reversed, out), out)
    } else {
        integers(op, pair(x, scalar.to_i64(), reversed, out), out)
    }
}

fn floats(op: BinaryOp, sources: &[Source<f32>; 2], out: &mut Out) -> Result<()> {
    use BinaryOp::*;
    let cost = binary_cost(op);
    match sources[1] {
        Source::Constant(exponent) if op == Pow => tiled(sources, out, cost, &|out, [x, _]| power(exponent, out, [x])),
        _ => tiled(sources, out, cost, &|out, x| binary_floats(op, out, x)),
    }
    Ok(())
}

fn integers(op: BinaryOp, sources: [Source<i64>; 2], out: &mut Out) -> Result<()> {
    tiled(&sources, out, 2, &|out, x| binary_integers(op, out, x));
    Ok(())
}

/// A `match` whose every arm is a vectorized loop. A last arm for other operations is written as usual.
macro_rules! loops {
    ($op:expr, $out:ident, $inputs:ident, |$names:pat_param| { $($case:pat => $value:expr,)* } else $other:expr) => {
        match $op {
            $($case => vectorized!(map($out, $inputs, #[inline(always)] |$names| $value)),)*
            #[allow(unreachable_patterns, reason = "some tables are complete")]
            _ => $other,
        }
    };
}

pub(super) fn unary_floats(op: UnaryOp, out: &mut [f32], inputs: [&[f32]; 1]) {
    use UnaryOp::*;
    loops!(op, out, inputs, |[x]| {
        Neg => -x,
        Abs => x.abs(),
        Sign => f32::from(x > 0.0) - f32::from(x < 0.0),
        Relu => if x < 0.0 { 0.0 } else { x },
        Floor => x.floor(),
        Ceil => x.ceil(),
        Round => x.round_ties_even(),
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
    } else unreachable!());
    if matches!(op, Sin | Cos) {
        for (out, x) in out.iter_mut().zip(inputs[0]).filter(|(_, x)| x.abs() > math::SINE_LIMIT) {
            *out = if op == Sin { x.sin() } else { x.cos() };
        }
    }
}

fn unary_integers(op: UnaryOp, out: &mut [i64], inputs: [&[i64]; 1]) {
    use UnaryOp::*;
    loops!(op, out, inputs, |[x]| {
        Neg => x.wrapping_neg(),
        Abs => x.wrapping_abs(),
        Sign => x.signum(),
        Relu => x.max(0),
        Floor | Ceil | Round => x,
    } else unreachable!("{op:?} takes floats"))
}

/// The exponents that models use are products and roots, as in PyTorch.
pub(super) fn power(exponent: f32, out: &mut [f32], inputs: [&[f32]; 1]) {
    loops!(exponent, out, inputs, |[x]| {
        1.0 => x,
        2.0 => x * x,
        3.0 => x * x * x,
        0.5 => x.sqrt(),
        -0.5 => 1.0 / x.sqrt(),
        -1.0 => 1.0 / x,
        -2.0 => 1.0 / (x * x),
    } else map(out, inputs, |[x]| x.powf(exponent)))
}

pub(super) fn binary_floats(op: BinaryOp, out: &mut [f32], inputs: [&[f32]; 2]) {
    use BinaryOp::*;
    loops!(op, out, inputs, |[a, b]| {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Pow => a.powf(b),
        Remainder => floored(a % b, b),
        ReluBackward => if b <= 0.0 { 0.0 } else { a },
        TanhBackward => a * (1.0 - b * b),
        SigmoidBackward => a * b * (1.0 - b),
        SiluBackward => a * math::silu_slope(b),
        GeluBackward => a * math::gelu_slope(b),
        GeluTanhBackward => a * math::gelu_tanh_slope(b),
    } else compare(op, out, inputs))
}

fn binary_integers(op: BinaryOp, out: &mut [i64], inputs: [&[i64]; 2]) {
    use BinaryOp::*;
    loops!(op, out, inputs, |[a, b]| {
        Add => a.wrapping_add(b),
        Sub => a.wrapping_sub(b),
        Mul => a.wrapping_mul(b),
        Pow => integer_power(a, b),
        Remainder => floored(a.wrapping_rem(b), b),
        And => a & b,
        Or => a | b,
        Xor => a ^ b,
    } else compare(op, out, inputs))
}

fn compare<C: Number>(op: BinaryOp, out: &mut [C], inputs: [&[C]; 2]) {
    use BinaryOp::*;
    let flag = |holds: bool| C::of(u8::from(holds));
    loops!(op, out, inputs, |[a, b]| {
        Maximum => a.greater(b),
        Minimum => a.lesser(b),
        Eq => flag(a == b),
        Ne => flag(a != b),
        Lt => flag(a < b),
        Le => flag(a <= b),
        Gt => flag(a > b),
        Ge => flag(a >= b),
    } else unreachable!("{op:?} is not defined for {}", C::DTYPE))
}

/// Turns a remainder with the dividend's sign into one with the divisor's.
#[inline(always)]
fn floored<C: Number>(remainder: C, divisor: C) -> C {
    let zero = C::default();
    if remainder != zero && (remainder < zero) != (divisor < zero) { remainder.plus(divisor) } else { remainder }
}

/// Wraps. A negative power is truncated toward zero, as in PyTorch.
fn integer_power(mut base: i64, exponent: i64) -> i64 {
    if exponent < 0 && base != 1 && base != -1 {
        return 0;
    }
    let (mut result, mut bits) = (1i64, exponent.unsigned_abs());
    while bits > 0 {
        if bits & 1 == 1 {
            result = result.wrapping_mul(base);
        }
        (base, bits) = (base.wrapping_mul(base), bits >> 1);
    }
    result
}
