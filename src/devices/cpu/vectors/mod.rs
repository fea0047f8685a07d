//! Vectors of `f32` in registers, for the kernels that the compiler cannot vectorize alone: products, and attention.
//!
//! These kernels fuse multiplication with addition, and sum in an order that follows the vectors' width. So they always
//! use the best instructions that the processor has, whichever [level](super::simd) is chosen.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(test, not(target_arch = "aarch64")))]
mod plain;
#[cfg(target_arch = "x86_64")]
mod x86;

use half::{bf16, f16};

#[cfg(target_arch = "aarch64")]
pub(super) use self::neon::Neon;
#[cfg(any(test, not(target_arch = "aarch64")))]
pub(super) use self::plain::Plain;
#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::{Avx2, Avx512};
use super::number::Stored;

/// No instruction set has more lanes.
pub(super) const MAX_LANES: usize = 16;

/// An instruction set. A value of such a type is proof that the processor has it.
pub(super) trait Vectors: Copy {
    /// Any bits are a valid vector.
    type Vector: Copy;

    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    const REGISTERS: usize;
    /// How many `f32` fill half of the L2 cache that such processors have.
    const CACHED: usize;
    /// Whether some processors with this set have [`add_pair_products`](Self::add_pair_products).
    const MAY_HAVE_PAIRS: bool = false;

    /// Runs a kernel that is compiled for this set. Whatever it calls must be inlined to benefit.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.mul_add(self.splat(1.0), a, b)
    }

    /// [`mul_add`](Self::mul_add) for one lane, in loops that are left to the compiler.
    #[inline(always)]
    fn mul_add_lane(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    /// The sum of each vector's lanes.
    fn totals(self, vectors: [Self::Vector; 4]) -> [f32; 4];

    /// Turns four values for each lane into four vectors.
    fn transpose(self, values: impl Fn(usize) -> [f32; 4]) -> [Self::Vector; 4];

    /// # Safety
    ///
    /// There must be a value to read for each lane.
    unsafe fn widen_f16(self, values: *const f16) -> Self::Vector;

    /// # Safety
    ///
    /// As for [`widen_f16`](Self::widen_f16).
    unsafe fn widen_bf16(self, values: *const bf16) -> Self::Vector;

    /// Loads fewer values than there are lanes, and zeros after them.
    #[inline(always)]
    fn load_part(self, values: &[f32]) -> Self::Vector {
        load_padded(self, values)
    }

    /// Stores the first lanes, in fewer places than there are lanes.
    #[inline(always)]
    fn store_part(self, out: &mut [f32], vector: Self::Vector) {
        let mut lanes = [0.0; MAX_LANES];
        self.store(&mut lanes, vector);
        out.iter_mut().zip(&lanes[..Self::LANES]).for_each(|(out, lane)| *out = *lane);
    }

    /// Whether products of `bf16` should use [`add_pair_products`](Self::add_pair_products).
    fn uses_pairs(self) -> bool {
        false
    }

    /// Takes each lane of `a` and `b` as two `bf16`, and adds both products to that lane of `sums`.
    ///
    /// # Safety
    ///
    /// [`uses_pairs`](Self::uses_pairs) must be true.
    unsafe fn add_pair_products(self, _a: Self::Vector, _b: Self::Vector, _sums: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set has no products of pairs")
    }

    /// Loads the first values, or all of them and zeros.
    #[inline(always)]
    fn load<T: Float>(self, values: &[T]) -> Self::Vector {
        if values.len() < Self::LANES {
            return T::load_part(self, values);
        }
        // SAFETY: the length was checked above.
        unsafe { T::load(self, values.as_ptr()) }
    }

    /// Stores as many lanes as there is room for.
    #[inline(always)]
    fn store(self, out: &mut [f32], vector: Self::Vector) {
        if out.len() < Self::LANES {
            return self.store_part(out, vector);
        }
        // SAFETY: the length was checked above.
        unsafe { out.as_mut_ptr().cast::<Self::Vector>().write_unaligned(vector) }
    }
}

#[inline(always)]
fn load_padded<V: Vectors, T: Float>(cpu: V, values: &[T]) -> V::Vector {
    let mut padded = [T::zeroed(); MAX_LANES];
    padded[..values.len()].copy_from_slice(values);
    // SAFETY: no vector has more lanes.
    unsafe { T::load(cpu, padded.as_ptr()) }
}

/// A type that is widened to `f32` as it is loaded.
pub(super) trait Float: Stored {
    /// # Safety
    ///
    /// There must be a value to read for each lane.
    unsafe fn load<V: Vectors>(cpu: V, values: *const Self) -> V::Vector;

    /// As [`Vectors::load_part`].
    #[inline(always)]
    fn load_part<V: Vectors>(cpu: V, values: &[Self]) -> V::Vector {
        load_padded(cpu, values)
    }
}

impl Float for f32 {
    #[inline(always)]
    unsafe fn load<V: Vectors>(_: V, values: *const f32) -> V::Vector {
        // SAFETY: the caller promises the values.
        unsafe { values.cast::<V::Vector>().read_unaligned() }
    }

    #[inline(always)]
    fn load_part<V: Vectors>(cpu: V, values: &[f32]) -> V::Vector {
        cpu.load_part(values)
    }
}

impl Float for f16 {
    #[inline(always)]
    unsafe fn load<V: Vectors>(cpu: V, values: *const f16) -> V::Vector {
        // SAFETY: the caller promises the values.
        unsafe { cpu.widen_f16(values) }
    }
}

impl Float for bf16 {
    #[inline(always)]
    unsafe fn load<V: Vectors>(cpu: V, values: *const bf16) -> V::Vector {
        // SAFETY: the caller promises the values.
        unsafe { cpu.widen_bf16(values) }
    }
}

/// Evaluates an expression with a name bound to the best [`Vectors`] that the processor has.
macro_rules! with_vectors {
    ($cpu:ident => $body:expr) => {{
        use $crate::devices::cpu::vectors;
        std::cfg_select! {
            target_arch = "x86_64" => {
                if let Some($cpu) = vectors::Avx512::detect() {
                    $body
                } else if let Some($cpu) = vectors::Avx2::detect() {
                    $body
                } else {
                    let $cpu = vectors::Plain::<4, 16>;
                    $body
                }
            }
            target_arch = "aarch64" => {{
                let $cpu = vectors::Neon::detect();
                $body
            }}
            _ => {{
                let $cpu = vectors::Plain::<4, 16>;
                $body
            }}
        }
    }};
}

pub(super) use with_vectors;
