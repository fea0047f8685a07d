//! Each format as a formula for one element, with no branches, for engines that decode many side by side.

use std::array::from_fn;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Rem, Shl, Shr, Sub};

use super::{Code, Format, Gguf, Plain, ScaleType, Scheme, Span, codebook};

/// An engine's 32-bit integer. libtorch's is signed, so a formula's constants must be below 2³¹, and so must whatever
/// it divides, shifts to the right or converts to a float.
pub(crate) trait Word:
    Copy
    + Add<Output = Self>
    + BitOr<Output = Self>
    + Shr<Output = Self>
    + Mul<Output = Self>
    + Add<u32, Output = Self>
    + Mul<u32, Output = Self>
    + Div<u32, Output = Self>
    + Rem<u32, Output = Self>
    + BitAnd<u32, Output = Self>
    + Shl<u32, Output = Self>
    + Shr<u32, Output = Self>
{
    type Float: Copy
        + Add<Output = Self::Float>
        + Sub<Output = Self::Float>
        + Mul<Output = Self::Float>
        + Sub<f32, Output = Self::Float>;

    fn to_float(self) -> Self::Float;

    fn as_float_bits(self) -> Self::Float;
}

/// The element in a `column`, without the factor. `byte` reads the row, whose codes take `code_bytes` if the scheme
/// is a plain one.
pub(crate) fn element<W: Word>(scheme: Scheme, column: W, code_bytes: W, byte: impl Fn(W) -> W) -> W::Float {
    match scheme.0 {
        Format::Plain(plain) => plain_element(plain, column, code_bytes, byte),
        Format::Gguf(format) => {
            let (values, bytes) = format.block();
            let start = column / values as u32 * bytes as u32;
            gguf_element(format, column % values as u32, start, byte)
        }
    }
}

/// What [`element`] takes as `code_bytes`.
pub(crate) fn code_bytes(scheme: Scheme, width: usize) -> usize {
    if let Format::Plain(plain) = scheme.0 { plain.code.bytes(width) } else { 0 }
}

fn signed<W: Word>(bits: W, width: u32) -> W::Float {
    let half = 1 << (width - 1);
    ((bits + half) & (2 * half - 1)).to_float() - half as f32
}

/// 1 if `x` is at least `bound`, and otherwise 0. Both are below 512.
fn at_least<W: Word>(x: W, bound: u32) -> W {
    (x + (512 - bound)) >> 9
}

/// `if_set` where `flag` is 1, and `if_clear` where it is 0.
fn select<W: Word>(flag: W, if_set: W, if_clear: W) -> W {
    if_set * flag + if_clear * ((flag + 1) & 1)
}

/// A float with this many bits of exponent and of fraction, and a sign above them. No step makes a subnormal `f32`,
/// which GPUs may flush to zero. `endless` is 1 for what is not finite.
fn small_float<W: Word>(bits: W, [exponent_bits, fraction_bits]: [u32; 2], endless: Option<W>) -> W::Float {
    let top = (1 << exponent_bits) - 1;
    let (exponent, sign) = (bits >> fraction_bits & top, bits >> (exponent_bits + fraction_bits) & 1);
    let normal = (exponent + top) >> exponent_bits;
    let power = exponent + (normal + 1) % 2 + (127 - top / 2 - fraction_bits);
    let fraction = bits & ((1 << fraction_bits) - 1);
    let significand = fraction | normal << fraction_bits;
    // Keeping the fraction is what tells a NaN from an infinity.
    let size = endless.map_or(power << 23, |endless| power << 23 | (endless * (fraction + (255 << 23))));
    significand.to_float() * (sign << 31 | size).as_float_bits()
}

fn half<W: Word>(bits: W) -> W::Float {
    small_float(bits, [5, 10], Some(((bits >> 10 & 31) + 1) >> 5))
}

/// A value of [`codebook::IQ4`]. A formula can index nothing but its row, so the magnitudes are kept in four constants,
/// a byte each. The first eight values are the negative ones.
fn iq4_value<W: Word>(code: W) -> W::Float {
    let four_from = |first: usize| u32::from_le_bytes(from_fn(|i| codebook::IQ4[first + i].unsigned_abs()));
    let later_four = code >> 2 & 1;
    let earlier_four = (later_four + 1) & 1;
    let among_eight = |first: usize| earlier_four * four_from(first) + later_four * four_from(first + 4);
    let positive = code >> 3;
    let magnitude = select(positive, among_eight(8), among_eight(0)) >> (code % 4 * 8) & 127;
    magnitude.to_float() * ((positive * 2).to_float() - 1.0)
}

/// An E2M1 `code` times two to the power of `scale - 127`. The bits are put together as integers, because the smallest
/// results are subnormal, and a GPU's multiplication may flush those to zero.
fn mxfp4_value<W: Word>(code: W, scale: W) -> W::Float {
    let exponent = code >> 1 & 3;
    // The code for 0.5 is a power of two, so its low bit is no fraction.
    let fraction = (code & 1) * at_least(exponent, 1);
    // This is one more than the result's exponent field, so that it is never negative.
    let power = scale + exponent;
    let normal = ((power + 255) & 255) << 23 | fraction << 22;
    let subnormal = ((fraction + 2) << 20) * (power + 1);
    let overflows = at_least(power, 256);
    let size = select(overflows, overflows * f32::INFINITY.to_bits(), select(at_least(power, 2), normal, subnormal));
    // Both codes for zero give a positive one.
    ((code >> 3 << 31 | size) * at_least(code & 7, 1)).as_float_bits()
}

fn plain_element<W: Word>(plain: Plain, column: W, code_bytes: W, byte: impl Fn(W) -> W) -> W::Float {
    let width = plain.code.bits() as u32;
    let bits = byte(column / (8 / width)) >> (column % (8 / width) * width);
    let value = if plain.code == Code::Fp4 { small_float(bits, [2, 1], None) } else { signed(bits, width) };
    let at = match plain.span {
        Span::Tensor => return value,
        Span::Row => code_bytes,
        Span::Block(size) => code_bytes + column / size * plain.scale.size() as u32,
    };
    let bits = (1..plain.scale.size() as u32).fold(byte(at), |bits, i| bits | byte(at + i) << (8 * i));
    value
        * match plain.scale {
            ScaleType::F32 => bits.as_float_bits(),
            ScaleType::F16 => half(bits),
            ScaleType::BF16 => (bits << 16).as_float_bits(),
            ScaleType::Fp8 => small_float(bits & 127, [4, 3], Some(((bits & 127) + 1) >> 7)),
        }
}

fn gguf_element<W: Word>(format: Gguf, i: W, start: W, row: impl Fn(W) -> W) -> W::Float {
    let byte = |at: W| row(start + at);
    let scale = |at: u32| half(row(start + at) | row(start + at + 1) << 8);
    let nibble = |at: u32| byte(i % 16 + at) >> (i / 16 * 4) & 15;
    let five_bits = |at: u32| nibble(at + 4) | (byte(i / 8 + at) >> (i % 8) & 1) << 4;
    let (run, lane) = (i / 32, i % 32);
    let k_nibble = |at: u32| byte(run / 2 * 32 + lane + at) >> (run % 2 * 4) & 15;
    let two_bits = |at: u32| byte(run / 4 * 32 + lane + at) >> (run % 4 * 2) & 3;
    let k_value = |code: W| {
        let six_bits = |kind: u32| {
            let (first, later) = (byte(run % 4 + 4 + 4 * kind), run / 4);
            let joined = byte(run % 4 + 12) >> (4 * kind) & 15 | first >> 6 << 4;
            (joined * later + (first & 63) * ((later + 1) % 2)).to_float()
        };
        code.to_float() * (scale(0) * six_bits(0)) - scale(2) * six_bits(1)
    };
    match format {
        Gguf::Q8_0 => signed(byte(i + 2), 8) * scale(0),
        Gguf::Q4_0 => (nibble(2).to_float() - 8.0) * scale(0),
        Gguf::Q4_1 => nibble(4).to_float() * scale(0) + scale(2),
        Gguf::Q5_0 => (five_bits(2).to_float() - 16.0) * scale(0),
        Gguf::Q5_1 => five_bits(4).to_float() * scale(0) + scale(2),
        Gguf::Q2_K => {
            let both = byte(i / 16);
            two_bits(16).to_float() * (scale(80) * (both & 15).to_float()) - scale(82) * (both >> 4).to_float()
        }
        Gguf::Q3_K => {
            let group = i / 16;
            let low = byte(group % 8 + 96) >> (group / 8 * 4) & 15;
            let high = byte(group % 4 + 104) >> (group / 4 * 2) & 3;
            let code = two_bits(32) | (byte(lane) >> run & 1) << 2;
            (code.to_float() - 4.0) * (scale(108) * ((low | high << 4).to_float() - 32.0))
        }
        Gguf::Q4_K => k_value(k_nibble(16)),
        Gguf::Q5_K => k_value(k_nibble(48) | (byte(lane + 16) >> run & 1) << 4),
        Gguf::Q6_K => {
            let low = byte(run / 4 * 64 + run % 2 * 32 + lane) >> (run % 4 / 2 * 4) & 15;
            ((low | two_bits(128) << 4).to_float() - 32.0) * (scale(208) * signed(byte(i / 16 + 192), 8))
        }
        Gguf::IQ4_NL => iq4_value(nibble(2)) * scale(0),
        Gguf::IQ4_XS => {
            let low = byte(run / 2 + 4) >> (run % 2 * 4) & 15;
            let high = byte(run / 4 + 2) >> (run % 4 * 2) & 3;
            let code = byte(run * 16 + lane % 16 + 8) >> (lane / 16 * 4) & 15;
            iq4_value(code) * (scale(0) * ((low | high << 4).to_float() - 32.0))
        }
        Gguf::MXFP4 => mxfp4_value(nibble(1), row(start)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::unpack::Unpacked;

    impl Word for u32 {
        type Float = f32;

        fn to_float(self) -> f32 {
            self as f32
        }

        fn as_float_bits(self) -> f32 {
            f32::from_bits(self)
        }
    }

    #[test]
    fn the_formulas_agree_with_the_host_on_any_bytes() {
        let plain = ["int8", "int4-row-bf16", "int2-b7-f16", "fp4-b32", "nvfp4"];
        let gguf = "q8_0 q4_0 q4_1 q5_0 q5_1 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4";
        for name in plain.into_iter().chain(gguf.split(' ')) {
            let (scheme, width): (Scheme, _) = (name.parse().unwrap(), 1 << 15);
            let noise = |i: usize| ((i * i) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[0];
            let row: Vec<u8> = (0..scheme.row_bytes(width).unwrap()).map(noise).collect();
            let (mut unpacked, mut expected) = (Unpacked::new(scheme, width), vec![0.0; width]);
            unpacked.read(&row);
            unpacked.decode(&mut expected);
            for (column, expected) in (0u32..).zip(expected) {
                let got = element(scheme, column, code_bytes(scheme, width) as u32, |at| row[at as usize].into());
                assert!(got == expected || (got.is_nan() && expected.is_nan()), "{name}: {got} {expected}");
            }
        }
    }
}
