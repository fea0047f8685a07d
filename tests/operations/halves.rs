//! The CPU's conversions between `f32` and the half types have the bits of the `half` crate's.

use consort::{DType, Device, Tensor, bf16, f16};

const CPU: Device = Device::Cpu(0);

/// Floats of every size and sign, at and beside each point where either half type rounds the other way.
fn floats_near_ties() -> Vec<f32> {
    (0..1u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low))).collect()
}

macro_rules! conversions_agree {
    ($test:ident, $half:ty, $dtype:expr) => {
        #[test]
        fn $test() {
            let halves: Vec<$half> = (0..=u16::MAX).map(<$half>::from_bits).collect();
            let floats = floats_near_ties();
            // Short lengths end in a part of a vector.
            for len in (1..40).chain([usize::MAX]) {
                let halves = &halves[if len == usize::MAX { 0..halves.len() } else { 15_000..15_000 + len }];
                let widened = Tensor::from_slice(halves, [halves.len()], CPU).cast(DType::F32);
                for (got, half) in widened.to_vec::<f32>().unwrap().iter().zip(halves) {
                    // Whether widening makes a NaN quiet is left open.
                    assert!(got.to_bits() == half.to_f32().to_bits() || got.is_nan() && half.is_nan(), "{half}");
                }
                let floats = &floats[if len == usize::MAX { 0..floats.len() } else { 780_000..780_000 + len }];
                let narrowed = Tensor::from_slice(floats, [floats.len()], CPU).cast($dtype);
                for (got, &float) in narrowed.to_vec::<$half>().unwrap().iter().zip(floats) {
                    assert_eq!(got.to_bits(), <$half>::from_f32(float).to_bits(), "{float:e}");
                }
            }
        }
    };
}

conversions_agree!(f16_conversions_round_to_nearest_even, f16, DType::F16);
conversions_agree!(bf16_conversions_round_to_nearest_even, bf16, DType::BF16);
