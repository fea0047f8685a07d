//! The types that files have for their elements, and how those that Consort lacks are read into its own.

use std::fmt;

use half::{bf16, f16};

use crate::error::{ensure, error};
use crate::{DType, Result};

/// The type of a tensor's elements in a file.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ElementType {
    Own(DType),
    Foreign(Foreign),
    /// A type with no counterpart, by its name. Its tensors are listed, but cannot be read.
    Unreadable(String),
}

/// A type that is read into the nearest dtype. All the small floats are read exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Foreign {
    F64,
    F8E4M3,
    F8E4M3Fnuz,
    F8E5M2,
    F8E5M2Fnuz,
    F8E8M0,
    /// E2M1, two to a byte, the first in the low half.
    F4,
    I16,
    U16,
    U32,
    U64,
}

/// The names are those of safetensors, in lower case.
const FOREIGN: [(Foreign, &str, usize, DType); 11] = [
    (Foreign::F64, "f64", 64, DType::F32),
    (Foreign::F8E4M3, "f8_e4m3", 8, DType::F16),
    (Foreign::F8E4M3Fnuz, "f8_e4m3fnuz", 8, DType::F16),
    (Foreign::F8E5M2, "f8_e5m2", 8, DType::F16),
    (Foreign::F8E5M2Fnuz, "f8_e5m2fnuz", 8, DType::F16),
    (Foreign::F8E8M0, "f8_e8m0", 8, DType::BF16),
    (Foreign::F4, "f4", 4, DType::F16),
    (Foreign::I16, "i16", 16, DType::I32),
    (Foreign::U16, "u16", 16, DType::I32),
    (Foreign::U32, "u32", 32, DType::I64),
    (Foreign::U64, "u64", 64, DType::I64),
];

impl ElementType {
    /// The type with a name such as `f32` or `f8_e4m3`.
    pub(super) fn named(name: &str) -> Self {
        let own = DType::ALL.iter().find(|dtype| dtype.to_string() == name).copied().map(Self::Own);
        let foreign = || FOREIGN.iter().find(|row| row.1 == name).map(|row| Self::Foreign(row.0));
        own.or_else(foreign).unwrap_or_else(|| Self::Unreadable(name.into()))
    }

    /// The dtype that it is read into. `F32` stands in where there is none.
    pub(super) fn dtype(&self) -> DType {
        match self {
            Self::Own(dtype) => *dtype,
            Self::Foreign(foreign) => foreign.row().3,
            Self::Unreadable(_) => DType::F32,
        }
    }

    /// The bytes that so many elements take in a file, if that is known.
    pub(super) fn bytes(&self, elements: usize) -> Option<usize> {
        match self {
            Self::Own(dtype) => Some(elements * dtype.size()),
            Self::Foreign(foreign) => Some((elements as u128 * foreign.row().2 as u128).div_ceil(8) as usize),
            Self::Unreadable(_) => None,
        }
    }

    pub(super) fn unreadable(&self) -> crate::Error {
        error!(File, "its type, {:?}, can be listed but not read", self.to_string())
    }

    /// Writes little-endian elements of this type to `out`, as values of its [`dtype`](Self::dtype).
    pub(super) fn decode(&self, raw: &[u8], out: &mut [u8]) -> Result<()> {
        match self {
            Self::Own(DType::Bool) => each(raw, out, |[byte]| Ok([u8::from(byte != 0)])),
            Self::Own(_) => {
                out.copy_from_slice(raw);
                Ok(())
            }
            Self::Foreign(foreign) => foreign.decode(raw, out),
            Self::Unreadable(_) => Err(self.unreadable()),
        }
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(dtype) => dtype.fmt(f),
            Self::Foreign(foreign) => f.write_str(foreign.row().1),
            Self::Unreadable(name) => f.write_str(name),
        }
    }
}

impl Foreign {
    /// The type, its name, its bits and the dtype that it is read into.
    fn row(self) -> &'static (Self, &'static str, usize, DType) {
        FOREIGN.iter().find(|row| row.0 == self).expect("every type is listed")
    }

    fn decode(self, raw: &[u8], out: &mut [u8]) -> Result<()> {
        let by_table = |out: &mut [u8], value: fn(u8) -> f16| {
            let table: [_; 256] = std::array::from_fn(|code| value(code as u8).to_le_bytes());
            each(raw, out, |[code]| Ok(table[usize::from(code)]))
        };
        match self {
            Self::F64 => each(raw, out, |bytes| {
                let wide = f64::from_le_bytes(bytes);
                let narrow = wide as f32;
                ensure!(narrow.is_finite() == wide.is_finite(), File, "its f64 value {wide:e} does not fit in f32");
                Ok(narrow.to_le_bytes())
            }),
            Self::F8E4M3 => by_table(out, |code| if code & 0x7f == 0x7f { f16::NAN } else { small_float(code, 3, 7) }),
            Self::F8E4M3Fnuz => by_table(out, |code| if code == 0x80 { f16::NAN } else { small_float(code, 3, 8) }),
            Self::F8E5M2 => by_table(out, |code| f16::from_bits(u16::from(code) << 8)),
            Self::F8E5M2Fnuz => by_table(out, |code| if code == 0x80 { f16::NAN } else { small_float(code, 2, 16) }),
            Self::F8E8M0 => each(raw, out, |[code]| {
                let value = if code == 0xff { bf16::NAN } else { bf16::from_f64(2f64.powi(i32::from(code) - 127)) };
                Ok(value.to_le_bytes())
            }),
            Self::F4 => {
                let codes = raw.iter().flat_map(|pair| [pair & 0xf, pair >> 4]);
                for (code, value) in codes.zip(out.as_chunks_mut().0) {
                    *value = small_float((code & 8) << 4 | code & 7, 1, 1).to_le_bytes();
                }
                Ok(())
            }
            Self::I16 => each(raw, out, |bytes| Ok(i32::from(i16::from_le_bytes(bytes)).to_le_bytes())),
            Self::U16 => each(raw, out, |bytes| Ok(i32::from(u16::from_le_bytes(bytes)).to_le_bytes())),
            Self::U32 => each(raw, out, |bytes| Ok(i64::from(u32::from_le_bytes(bytes)).to_le_bytes())),
            Self::U64 => each(raw, out, |bytes| {
                let value = u64::from_le_bytes(bytes);
                ensure!(i64::try_from(value).is_ok(), File, "its u64 value {value} does not fit in i64");
                Ok(bytes)
            }),
        }
    }
}

/// The value of a finite float whose sign is its top bit, and whose lowest bits are its mantissa.
fn small_float(code: u8, mantissa_bits: i32, bias: i32) -> f16 {
    let exponent = i32::from(code & 0x7f) >> mantissa_bits;
    let mantissa = i32::from(code) & ((1 << mantissa_bits) - 1);
    let significand = if exponent == 0 { mantissa } else { mantissa + (1 << mantissa_bits) };
    let magnitude = significand as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
    f16::from_f32(if code & 0x80 == 0 { magnitude } else { -magnitude })
}

fn each<const FROM: usize, const TO: usize>(
    raw: &[u8],
    out: &mut [u8],
    convert: impl Fn([u8; FROM]) -> Result<[u8; TO]>,
) -> Result<()> {
    for (from, to) in raw.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
        *to = convert(*from)?;
    }
    Ok(())
}
