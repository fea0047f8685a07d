//! Element types, single numbers, and PyTorch's rules for mixing them.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
// A whole word leaves no padding beside a shape, and copying padding stalls the processor in every operation.
#[repr(u64)]
pub enum DType {
    /// 32-bit float.
    F32,
    /// IEEE 16-bit float.
    F16,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 8-bit signed integer.
    I8,
    /// 8-bit unsigned integer.
    U8,
    /// One byte, 0 or 1.
    Bool,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] = &[Self::F32, Self::F16, Self::BF16, Self::I64, Self::I32, Self::I8, Self::U8, Self::Bool];

    /// Whether this is `F32`, `F16` or `BF16`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether this is `I64`, `I32`, `I8` or `U8`.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::I64 | Self::I32 | Self::I8 | Self::U8)
    }

    /// Bytes in one element.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Booleans rank below integers, and integers below floats.
    pub(crate) fn category(self) -> u8 {
        2 * u8::from(self.is_float()) + u8::from(self.is_integer())
    }

    /// The narrowest dtype that holds both. PyTorch gives `i16` for `i8` with `u8`; we have none, and give `i32`.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::F16, Self::BF16) | (Self::BF16, Self::F16) => Self::F32,
            (Self::I8, Self::U8) | (Self::U8, Self::I8) => Self::I32,
            _ => std::cmp::max_by_key(self, other, |dtype| (dtype.category(), dtype.size())),
        }
    }

    /// The dtype of a result that has to be a float.
    pub(crate) fn or_f32(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The least and greatest value of an integer or boolean dtype.
    pub(crate) fn integer_range(self) -> (i64, i64) {
        match self {
            Self::I32 => (i32::MIN.into(), i32::MAX.into()),
            Self::I8 => (i8::MIN.into(), i8::MAX.into()),
            Self::U8 => (0, u8::MAX.into()),
            Self::Bool => (0, 1),
            _ => (i64::MIN, i64::MAX),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl std::str::FromStr for DType {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let names: Vec<_> = Self::ALL.iter().map(Self::to_string).collect();
        let found =
            names.iter().position(|name| name.eq_ignore_ascii_case(text.trim())).map(|number| Self::ALL[number]);
        found.ok_or_else(|| crate::error::error!(DType, "{text:?} is not a dtype; there are {}", names.join(", ")))
    }
}

/// A Rust type that tensors are made from and read as.
pub trait Element: sealed::Bits + Send + Sync + PartialEq + fmt::Debug + Into<Scalar> {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    pub trait Bits: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Bits for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, i64 => I64, i32 => I32, i8 => I8, u8 => U8, bool => Bool);

/// A plain number beside a tensor. As in PyTorch, only its kind counts for promotion, not its width.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A float of any width.
    Float(f64),
    /// An integer of any width.
    Int(i64),
    /// A boolean.
    Bool(bool),
}

impl Scalar {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Float(_) => DType::F32,
            Self::Int(_) => DType::I64,
            Self::Bool(_) => DType::Bool,
        }
    }

    pub(crate) fn to_f64(self) -> f64 {
        match self {
            Self::Float(value) => value,
            _ => self.to_i64() as f64,
        }
    }

    pub(crate) fn to_i64(self) -> i64 {
        match self {
            Self::Float(value) => value as i64,
            Self::Int(value) => value,
            Self::Bool(value) => value.into(),
        }
    }

    /// Whether storing the number as `dtype` keeps it, up to rounding or a dropped fraction.
    pub(crate) fn fits(self, dtype: DType) -> bool {
        let (least, greatest) = dtype.integer_range();
        match self {
            _ if !dtype.is_integer() => true,
            Self::Float(value) => value >= least as f64 && value.trunc() < greatest as f64 + 1.0,
            _ => (least..=greatest).contains(&self.to_i64()),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Bool(value) => value.fmt(f),
        }
    }
}

macro_rules! scalars {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars!(Float: f64, f32, f16, bf16);
scalars!(Int: i64, i32, i16, i8, u32, u16, u8);
scalars!(Bool: bool);

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        i64::try_from(value).map_or(Self::Float(value as f64), Self::Int)
    }
}
