//! Operations on each element alone.
//!
//! The output is cut into tiles that fit the L1 cache. Each input is a [`Source`], which gives a plain slice for a
//! tile, so one loop for each operation serves every layout. Floats are computed in `f32`, and integers in their own
//! width.

use bytemuck::{cast_slice, cast_slice_mut};

use super::lanes::{edit, map};
use super::math::POWERS;
use super::number::{Number, with_integer};
use super::simd::vectorized;
use super::source::{Source, TileRoom, tile_len};
use super::view::{Out, Scratch, View, load, store};
use super::{halves, integers, math, pool};
use crate::Result;
use crate::devices::{HostBuffer, Input, Output};
use crate::ops::{BinaryOp, DType, Dims, Op, Scalar, UnaryOp};

const TINY: usize = 32;
/// A half type has this many values.
const HALVES: usize = 1 << 16;

type Kernel<'a, C, const N: usize> = &'a (dyn Fn(&mut [C], [&[C]; N]) + Sync);

/// Shares out the output in pieces of whole tiles. `task` gets the index of a piece's first element, and its bytes.
#[inline(always)]
fn in_pieces<C>(out: &mut Out, cost: usize, task: impl Fn(usize, &mut [u8]) + Sync) {
    let len = out.shape.elements();
    if len <= tile_len::<C>() {
        return task(0, out.bytes);
    }
    let piece = pool::per_streamed_piece(cost, len).next_multiple_of(tile_len::<C>());
    let pieces = out.bytes.chunks_mut(piece * out.dtype.size()).enumerate();
    pool::for_each(len * cost, pieces, |(number, bytes)| task(number * piece, bytes));
}

/// Runs `kernel`, which takes about `cost` cheap operations an element, over every tile. For a boolean output it must
/// give 0 or 1.
fn tiled<C: Number, const N: usize>(sources: &[Source<C>; N], out: &mut Out, cost: usize, kernel: Kernel<C, N>) {
    let dtype = out.dtype;
    let size = dtype.size();
    let len = out.shape.elements();
    in_pieces::<C>(out, cost, |mut start, bytes| {
        let mut spares: [TileRoom<C>; N] = std::array::from_fn(|_| TileRoom::new());
        let mut results = None;
        for bytes in bytes.chunks_mut(tile_len::<C>() * size) {
            let count = tile_len::<C>().min(len - start);
            let mut inputs: [&[C]; N] = [&[]; N];
            for ((input, source), spare) in inputs.iter_mut().zip(sources).zip(&mut spares) {
                *input = source.tile(start, count, bytes, dtype, spare);
            }
            if C::stores(dtype) {
                kernel(cast_slice_mut(bytes), inputs);
            } else {
                let results = results.get_or_insert_with(TileRoom::new).sized(count);
                kernel(results, inputs);
                store(results, dtype, bytes);
            }
            start += count;
        }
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
    let values = |number: usize| inputs[number].buffer.as_ref().map_or(&old[..], |buffer| cast_slice(buffer.bytes()));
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
    if x.dtype.is_float() || out.dtype.is_float() {
        cast_through::<f32>(x, out)
    } else {
        with_integer!(x.dtype, C => cast_through::<C>(x, out))
    }
}

fn cast_through<C: Number>(x: View, out: &mut Out) -> Result<()> {
    let source = Source::<C>::new(x, out.shape)?;
    let dtype = out.dtype;
    let size = dtype.size();
    in_pieces::<C>(out, 1, |start, bytes| {
        let len = bytes.len() / size;
        match source {
            Source::Dense(values) => store(&values[start..start + len], dtype, bytes),
            Source::Converted(stored, from) if dtype == C::DTYPE => {
                load::<C>(&stored[start * from.size()..][..len * from.size()], from, cast_slice_mut(bytes));
            }
            _ => {
                let mut spare = TileRoom::new();
                for (first, bytes) in (start..).step_by(tile_len::<C>()).zip(bytes.chunks_mut(tile_len::<C>() * size)) {
                    store(source.tile(first, bytes.len() / size, bytes, dtype, &mut spare), dtype, bytes);
                }
            }
        }
    });
    Ok(())
}

pub(super) fn select(inputs: [View; 3], out: &mut Out) -> Result<()> {
    fn select_as<C: Number>([condition, yes, no]: [View; 3], out: &mut Out) -> Result<()> {
        let sources = [Source::new(condition, out.shape)?, Source::new(yes, out.shape)?, Source::new(no, out.shape)?];
        tiled::<C, 3>(&sources, out, 2, &select_values);
        Ok(())
    }
    if out.dtype.is_float() {
        select_as::<f32>(inputs, out)
    } else {
        with_integer!(out.dtype, C => select_as::<C>(inputs, out))
    }
}

pub(super) fn select_values<C: Number>(out: &mut [C], inputs: [&[C]; 3]) {
    vectorized!(map(out, inputs, |[condition, a, b]| if condition != C::default() { a } else { b }));
}

/// About how many cheap operations it takes for a float.
pub(super) fn unary_cost(op: UnaryOp) -> usize {
    if op.keeps_integers() || matches!(op, UnaryOp::Hardsigmoid | UnaryOp::Hardswish) { 1 } else { 6 }
}

pub(super) fn binary_cost(op: BinaryOp) -> usize {
    use BinaryOp::*;
    if matches!(op, Pow | Remainder | SiluBackward | GeluBackward | GeluTanhBackward) { 12 } else { 1 }
}

pub(super) fn unary(op: UnaryOp, x: View, out: &mut Out) -> Result<()> {
    use UnaryOp::*;
    if x.dtype.is_float() {
        match Source::new(x, out.shape)? {
            source @ (Source::Converted(..) | Source::InPlace)
                if matches!(op, Erf | Gelu | GeluTanh)
                    && out.dtype != DType::F32
                    && out.shape.elements() >= 4 * HALVES =>
            {
                look_up(op, &source, out)?;
            }
            source => tiled(&[source], out, unary_cost(op), &|out, x| unary_floats(op, out, x)),
        }
    } else {
        with_integer!(x.dtype, C => {
            tiled::<C, 1>(&[Source::new(x, out.shape)?], out, 1, &|out, x| integers::unary(op, out, x));
        });
    }
    Ok(())
}

/// Computes a slow function once for every value of a half type, and looks each element's result up. The source lies in
/// order, or in the output.
fn look_up(op: UnaryOp, source: &Source<f32>, out: &mut Out) -> Result<()> {
    let mut table = Scratch::<u16>::new(HALVES)?;
    table.iter_mut().zip(0..=u16::MAX).for_each(|(entry, bits)| *entry = bits);
    let shape = &Dims::of(&[HALVES]);
    let mut every_value = Out { bytes: cast_slice_mut(&mut table), dtype: out.dtype, shape };
    tiled(&[Source::InPlace], &mut every_value, unary_cost(op), &|out, x| unary_floats(op, out, x));
    let table = &table[..HALVES];
    in_pieces::<f32>(out, 2, |start, bytes| {
        let out = cast_slice_mut::<u8, u16>(bytes);
        match source {
            Source::Converted(x, _) => map(out, [&cast_slice::<u8, u16>(x)[start..]], |[x]| table[usize::from(x)]),
            _ => edit(out, [], |x, []| table[usize::from(x)]),
        }
    });
    Ok(())
}

pub(super) fn binary(op: BinaryOp, a: View, b: View, out: &mut Out) -> Result<()> {
    if a.dtype.is_float() {
        let sources = [Source::new(a, out.shape)?, Source::new(b, out.shape)?];
        let halves = match sources {
            [Source::Converted(a, first), Source::Converted(b, second)] if [first, second] == [out.dtype; 2] => {
                Some([a, b])
            }
            _ => None,
        };
        match (halves, op) {
            (Some(halves), BinaryOp::Add) => zip_halves(halves, out, |a, b| a + b),
            (Some(halves), BinaryOp::Sub) => zip_halves(halves, out, |a, b| a - b),
            (Some(halves), BinaryOp::Mul) => zip_halves(halves, out, |a, b| a * b),
            _ => tiled(&sources, out, binary_cost(op), &|out, x| binary_floats(op, out, x)),
        }
    } else {
        with_integer!(a.dtype, C => {
            binary_integers::<C>(op, &[Source::new(a, out.shape)?, Source::new(b, out.shape)?], out);
        });
    }
    Ok(())
}

/// Runs an operation on operands of the output's half type that lie in order. It is so cheap that converting them in
/// tiles would take most of the time, so they are converted in registers.
fn zip_halves(operands: [&[u8]; 2], out: &mut Out, combine: impl Fn(f32, f32) -> f32 + Copy + Sync) {
    let dtype = out.dtype;
    in_pieces::<f32>(out, 1, |start, bytes| {
        let operands = operands.map(|operand| &operand[start * dtype.size()..][..bytes.len()]);
        if dtype == DType::F16 {
            halves::zip_f16(cast_slice_mut(bytes), operands.map(cast_slice), combine);
        } else {
            halves::zip_bf16(cast_slice_mut(bytes), operands.map(cast_slice), combine);
        }
    });
}

pub(super) fn with_scalar(op: BinaryOp, x: View, scalar: Scalar, reversed: bool, out: &mut Out) -> Result<()> {
    use BinaryOp::*;
    fn pair<'a, C: Number>(x: View<'a, 'a>, scalar: Scalar, reversed: bool, out: &Out) -> Result<[Source<'a, C>; 2]> {
        let x = Source::new(x, out.shape)?;
        let scalar = Source::Constant(C::of_scalar(scalar));
        Ok(if reversed { [scalar, x] } else { [x, scalar] })
    }
    let cost = binary_cost(op);
    match (x.dtype.is_float(), op, reversed) {
        (true, Pow, false) => {
            let exponent = f32::of_scalar(scalar);
            tiled(&[Source::new(x, out.shape)?], out, cost, &|out, x| power(exponent, out, x));
        }
        (true, ..) => tiled(&pair(x, scalar, reversed, out)?, out, cost, &|out, x| binary_floats(op, out, x)),
        (false, Pow, false) => with_integer!(x.dtype, C => {
            tiled::<C, 1>(&[Source::new(x, out.shape)?], out, cost, &|out, x| integers::power(scalar.to_i64(), out, x));
        }),
        (false, ..) => with_integer!(x.dtype, C => {
            // A number outside the dtype's range can be wrapped into it only if that leaves the result the same.
            let fits = if x.dtype == DType::Bool {
                matches!(scalar.to_i64(), 0 | 1)
            } else {
                matches!(op, Add | Sub | Mul | And | Or | Xor) || i64::of(C::of_scalar(scalar)) == scalar.to_i64()
            };
            if fits {
                binary_integers::<C>(op, &pair(x, scalar, reversed, out)?, out);
            } else {
                tiled::<i64, 2>(&pair(x, scalar, reversed, out)?, out, cost, &|out, x| integers::binary(op, out, x));
            }
        }),
    }
    Ok(())
}

fn binary_integers<C: Number>(op: BinaryOp, sources: &[Source<C>; 2], out: &mut Out) {
    let op = if (op, out.dtype) == (BinaryOp::Add, DType::Bool) { BinaryOp::Or } else { op };
    tiled(sources, out, binary_cost(op), &|out, x| integers::binary(op, out, x));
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

pub(super) use loops;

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
    } else unreachable!());
    if matches!(op, Sin | Cos) && any(&inputs[0][..out.len()], |x| x.abs() > math::SINE_LIMIT) {
        for (out, x) in out.iter_mut().zip(inputs[0]).filter(|(_, x)| x.abs() > math::SINE_LIMIT) {
            *out = if op == Sin { x.sin() } else { x.cos() };
        }
    }
}

/// Whether the condition holds for any value. It has no early exit, so that it vectorizes.
#[inline(always)]
fn any(values: &[f32], holds: impl Fn(f32) -> bool) -> bool {
    vectorized!(values.iter().fold(0, |found, &value| found | u32::from(holds(value))) != 0)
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
    } else any_power(out, inputs[0], std::iter::repeat(&[exponent; POWERS][..])))
}

/// `exponents` gives those for each [`POWERS`] bases.
fn any_power<'a>(out: &mut [f32], bases: &[f32], exponents: impl Iterator<Item = &'a [f32]>) {
    for ((out, bases), exponents) in out.chunks_mut(POWERS).zip(bases.chunks(POWERS)).zip(exponents) {
        vectorized!(math::powers(out, bases, exponents));
    }
}

fn remainder(out: &mut [f32], inputs @ [dividends, divisors]: [&[f32]; 2]) {
    vectorized!(map(
        out,
        inputs,
        #[inline(always)]
        |[a, b]| math::small_remainder(a, b).floored(b)
    ));
    if any(out, f32::is_nan) {
        for ((out, a), &b) in out.iter_mut().zip(dividends).zip(divisors).filter(|((out, _), _)| out.is_nan()) {
            *out = (a % b).floored(b);
        }
    }
}

pub(super) fn binary_floats(op: BinaryOp, out: &mut [f32], inputs: [&[f32]; 2]) {
    use BinaryOp::*;
    loops!(op, out, inputs, |[a, b]| {
        Add => a + b,
        Sub => a - b,
        Mul => a * b,
        Div => a / b,
        Huber => math::huber(a, b),
        LeakyRelu => if a > 0.0 { a } else { a * b },
        LeakyReluSlope => if a > 0.0 { 1.0 } else { b },
        ReluBackward => if b <= 0.0 { 0.0 } else { a },
        TanhBackward => a * (1.0 - b * b),
        SigmoidBackward => a * b * (1.0 - b),
        SiluBackward => a * math::silu_slope(b),
        GeluBackward => a * math::gelu_slope(b),
        GeluTanhBackward => a * math::gelu_tanh_slope(b),
        HardsigmoidBackward => if b.abs() < 3.0 { a * (1.0 / 6.0) } else { 0.0 },
        HardswishBackward => if b <= -3.0 { 0.0 } else if b < 3.0 { a * (b * (1.0 / 3.0) + 0.5) } else { a },
    } else match op {
        Pow => any_power(out, inputs[0], inputs[1].chunks(POWERS)),
        Remainder => remainder(out, inputs),
        _ => compare(op, out, inputs),
    })
}

pub(super) fn compare<C: Number>(op: BinaryOp, out: &mut [C], inputs: [&[C]; 2]) {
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
