//! How kernels read and write each dtype.
//!
//! A buffer has the same bytes as on the host. Kernels compute in `f32`, `i32` or `i64`. WGSL has no 8-bit types and
//! no `bf16`, so there those are picked out of 32-bit words, and written with atomics unless a thread has whole words.

use std::array::from_fn;

use cubecl::ir::{AtomicOp, BinaryOperator, ElemType, FloatKind, StorageType, Type, UIntKind, UnaryOperator};

use super::lang::{BOOL, F32, I32, I64, Operand, U32, Value, emit, scalar};
use super::math;
use crate::DType;

/// Elements in a vector.
pub(super) const LANES: usize = 4;

/// The dtype that holds what a kernel computes from this one.
pub(super) fn working(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() => DType::F32,
        DType::I64 => dtype,
        _ => DType::I32,
    }
}

pub(super) fn working_type(dtype: DType) -> Type {
    element_type(working(dtype))
}

fn element_type(dtype: DType) -> Type {
    match dtype {
        DType::F32 => F32,
        DType::F16 => scalar(ElemType::Float(FloatKind::F16)),
        DType::BF16 => scalar(ElemType::UInt(UIntKind::U16)),
        DType::I64 => I64,
        DType::I32 => I32,
        DType::I8 | DType::U8 | DType::Bool => scalar(ElemType::UInt(UIntKind::U8)),
    }
}

/// What storing a value as a float dtype, and loading it again, would give.
pub(super) fn rounded(dtype: DType, value: Value, keeps_casts: bool) -> Value {
    if dtype == DType::F16 && !keeps_casts {
        return math::nearest_f16(value.cast(F32));
    }
    let format = Format::new(dtype, false, false, false);
    format.decode(format.encode(value))
}

/// How a kernel sees a buffer.
#[derive(Clone, Copy, Hash)]
pub(super) struct Format {
    dtype: DType,
    /// Several elements share a word.
    packed: bool,
    /// The type of the array that is bound.
    pub ty: Type,
}

impl Format {
    pub(super) fn new(dtype: DType, has_narrow_types: bool, vectors: bool, written: bool) -> Self {
        let element = element_type(dtype);
        let packed = element.is_unsigned_int() && !has_narrow_types;
        let ty = match (packed, vectors) {
            (false, false) => element,
            (false, true) => element.with_vector_size(LANES),
            (true, true) => U32.with_vector_size(LANES * dtype.size() / 4),
            (true, false) if written => Type::new(StorageType::Atomic(U32.elem_type())),
            (true, false) => U32,
        };
        Self { dtype, packed, ty }
    }

    fn bits(self) -> usize {
        8 * self.dtype.size()
    }

    fn per_word(self) -> usize {
        32 / self.bits()
    }

    fn mask(self) -> u32 {
        (1 << self.bits()) - 1
    }

    /// From an element as it is stored, or a word whose lowest bits are one.
    fn decode(self, stored: Value) -> Value {
        match self.dtype {
            DType::BF16 => (stored.cast(U32) << 16).bits_as(F32),
            DType::I8 => (stored.cast(U32) << 24).cast(I32) >> 24,
            DType::U8 | DType::Bool => (stored.cast(U32) & 0xff).cast(I32),
            _ => stored.cast(working_type(self.dtype)),
        }
    }

    /// Converts a value of any type, as a cast does.
    fn encode(self, value: Value) -> Value {
        let stored = match self.dtype {
            DType::Bool if value.ty() == BOOL => value.cast(U32),
            DType::Bool if value.ty() == F32 => (!math::magnitude(value).eq(0)).cast(U32),
            DType::Bool => (!value.eq(0)).cast(U32),
            DType::I8 | DType::U8 => value.cast(I32).cast(U32) & 0xff,
            // CUDA would make NaN the least integer, and a Rust cast makes it 0.
            DType::I64 if value.ty() == F32 => value.cast(I64).unless(math::is_nan(value), 0),
            DType::BF16 => {
                let (value, bits) = (value.cast(F32), value.cast(F32).bits_as(U32));
                ((bits + 0x7fff + (bits >> 16 & 1)) >> 16).unless(math::is_nan(value), 0x7fc0)
            }
            _ => value.cast(working_type(self.dtype)),
        };
        if self.packed { stored } else { stored.cast(element_type(self.dtype)) }
    }
}

/// A buffer in a kernel. Positions count elements.
#[derive(Clone, Copy)]
pub(super) struct Cells {
    pub array: Value,
    pub format: Format,
}

impl Cells {
    /// The word that holds a packed element, and how far up in it the element is.
    fn word(self, position: Value) -> (Value, Value) {
        (self.array.at(position / self.format.per_word()), position % self.format.per_word() * self.format.bits())
    }

    pub(super) fn load(self, position: Value) -> Value {
        if !self.format.packed {
            return self.format.decode(self.array.at(position));
        }
        let (word, shift) = self.word(position);
        self.format.decode(if word.ty().is_atomic() { atomic_load(word) } else { word } >> shift)
    }

    pub(super) fn store(self, position: Value, value: Value) {
        let stored = self.format.encode(value);
        if !self.format.packed {
            return self.array.put(position, stored);
        }
        // Other threads change only the rest of the word, so flipping the bits that differ is enough.
        let (word, shift) = self.word(position);
        let difference = ((atomic_load(word) >> shift ^ stored) & self.format.mask()) << shift;
        emit(U32, AtomicOp::Xor(BinaryOperator { lhs: word.0, rhs: difference.0 }));
    }

    /// One element or a vector, whichever the buffer is bound for.
    pub(super) fn load_run(self, position: Value, run: usize) -> Vec<Value> {
        if run == 1 { vec![self.load(position)] } else { self.load_vector(position).into() }
    }

    pub(super) fn store_run(self, position: Value, values: &[Value]) {
        match values.try_into() {
            Ok(vector) => self.store_vector(position, vector),
            Err(_) => self.store(position, values[0]),
        }
    }

    pub(super) fn load_vector(self, position: Value) -> [Value; LANES] {
        let (vector, format) = (self.array.at(position / LANES), self.format);
        let part = |number: usize| if vector.ty().vector_size() > 1 { vector.at(number) } else { vector };
        from_fn(|lane| match format.packed {
            true => format.decode(part(lane / format.per_word()) >> (lane % format.per_word() * format.bits())),
            false => format.decode(part(lane)),
        })
    }

    pub(super) fn store_vector(self, position: Value, values: [Value; LANES]) {
        let (format, mut parts) = (self.format, values.map(|value| self.format.encode(value)).to_vec());
        if format.packed {
            let pack = |lanes: &[Value]| lanes.iter().rfold(0.typed(U32), |word, &lane| word << format.bits() | lane);
            parts = parts.chunks(format.per_word()).map(pack).collect();
        }
        self.array.put(position / LANES, if parts.len() > 1 { Value::vector(&parts) } else { parts[0] });
    }
}

fn atomic_load(word: Value) -> Value {
    emit(U32, AtomicOp::Load(UnaryOperator { input: word.0 }))
}
