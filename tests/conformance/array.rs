//! Values on the host, as a case file holds them, and the rule by which they match.

use consort::{DType, Device, Element, Tensor, bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::Outcome;

/// Row-major, little-endian elements.
#[derive(Clone)]
pub(crate) struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Array {
    pub(crate) fn stored(view: &TensorView) -> Outcome<Self> {
        let dtype = match view.dtype() {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::I64 => DType::I64,
            Dtype::I32 => DType::I32,
            Dtype::I8 => DType::I8,
            Dtype::U8 => DType::U8,
            Dtype::BOOL => DType::Bool,
            other => return Err(format!("unknown dtype {other:?}").into()),
        };
        Ok(Self { dtype, shape: view.shape().to_vec(), bytes: view.data().to_vec() })
    }

    pub(crate) fn read(tensor: &Tensor) -> Outcome<Self> {
        fn bytes<T: Element, const N: usize>(tensor: &Tensor, encode: fn(T) -> [u8; N]) -> Outcome<Vec<u8>> {
            Ok(tensor.to_vec::<T>()?.into_iter().flat_map(encode).collect())
        }
        let bytes = match tensor.dtype() {
            DType::F32 => bytes(tensor, f32::to_le_bytes),
            DType::F16 => bytes(tensor, f16::to_le_bytes),
            DType::BF16 => bytes(tensor, bf16::to_le_bytes),
            DType::I64 => bytes(tensor, i64::to_le_bytes),
            DType::I32 => bytes(tensor, i32::to_le_bytes),
            DType::I8 => bytes(tensor, i8::to_le_bytes),
            DType::U8 => bytes(tensor, u8::to_le_bytes),
            _ => bytes(tensor, |flag: bool| [u8::from(flag)]),
        }?;
        Ok(Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), bytes })
    }

    pub(crate) fn upload(&self, device: Device) -> Tensor {
        let shape = &self.shape;
        match self.dtype {
            DType::F32 => Tensor::from_vec(self.decode(f32::from_le_bytes), shape, device),
            DType::F16 => Tensor::from_vec(self.decode(f16::from_le_bytes), shape, device),
            DType::BF16 => Tensor::from_vec(self.decode(bf16::from_le_bytes), shape, device),
            DType::I64 => Tensor::from_vec(self.decode(i64::from_le_bytes), shape, device),
            DType::I32 => Tensor::from_vec(self.decode(i32::from_le_bytes), shape, device),
            DType::I8 => Tensor::from_vec(self.decode(i8::from_le_bytes), shape, device),
            DType::U8 => Tensor::from_vec(self.bytes.clone(), shape, device),
            _ => Tensor::from_vec(self.decode(|[byte]| byte != 0), shape, device),
        }
    }

    /// Bytes in one element.
    pub(crate) fn element_size(&self) -> usize {
        match self.dtype {
            DType::I64 => 8,
            DType::F32 | DType::I32 => 4,
            DType::F16 | DType::BF16 => 2,
            _ => 1,
        }
    }

    /// The values, if they are floats.
    pub(crate) fn floats(&self) -> Option<Vec<f64>> {
        match self.dtype {
            DType::F32 => Some(self.decode(|bytes| f32::from_le_bytes(bytes).into())),
            DType::F16 => Some(self.decode(|bytes| f16::from_le_bytes(bytes).into())),
            DType::BF16 => Some(self.decode(|bytes| bf16::from_le_bytes(bytes).into())),
            _ => None,
        }
    }

    fn integers(&self) -> Vec<i64> {
        match self.dtype {
            DType::I64 => self.decode(i64::from_le_bytes),
            DType::I32 => self.decode(|bytes| i32::from_le_bytes(bytes).into()),
            DType::I8 => self.decode(|bytes| i8::from_le_bytes(bytes).into()),
            _ => self.decode(|[byte]| byte.into()),
        }
    }

    fn decode<T, const N: usize>(&self, decode: impl Fn([u8; N]) -> T) -> Vec<T> {
        self.bytes.as_chunks().0.iter().copied().map(decode).collect()
    }

    /// Shapes, dtypes and integers match exactly. A float matches within `tolerance * (|want| + scale)`, where `scale`
    /// is the larger of 1 and the mean magnitude of the finite expected values. NaN and infinities match themselves.
    pub(crate) fn matches(&self, want: &Self, tolerance: f64) -> Outcome<()> {
        if (self.dtype, &self.shape) != (want.dtype, &want.shape) {
            return Err(format!("got {} {:?}, want {} {:?}", self.dtype, self.shape, want.dtype, want.shape).into());
        }
        let Some((got, want)) = self.floats().zip(want.floats()) else {
            return all_pairs(&self.integers(), &want.integers(), |got, want| got == want);
        };
        let finite = || want.iter().filter(|value| value.is_finite());
        let scale = (finite().map(|value| value.abs()).sum::<f64>() / finite().count().max(1) as f64).max(1.0);
        all_pairs(&got, &want, |got, want| match want.is_finite() {
            true => (got - want).abs() <= tolerance * (want.abs() + scale),
            false => got == want || got.is_nan() && want.is_nan(),
        })
    }
}

fn all_pairs<T: Copy + std::fmt::Debug>(got: &[T], want: &[T], agree: impl Fn(T, T) -> bool) -> Outcome<()> {
    let mut wrong = (0..want.len()).filter(|&at| !agree(got[at], want[at]));
    let Some(at) = wrong.next() else { return Ok(()) };
    let count = 1 + wrong.count();
    Err(format!("{count} of {} differ; at {at}, got {:?}, want {:?}", want.len(), got[at], want[at]).into())
}

#[test]
fn floats_match_by_the_documented_rule() {
    let array = |values: &[f32]| Array {
        dtype: DType::F32,
        shape: vec![values.len()],
        bytes: values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    };
    let matches = |got, want| array(got).matches(&array(want), 0.01).is_ok();
    assert!(matches(&[0.9, 100.0, f32::NAN, f32::INFINITY], &[0.5, 101.0, f32::NAN, f32::INFINITY]));
    assert!(!matches(&[0.02], &[0.0]));
    assert!(!matches(&[f32::NAN], &[0.0]));
    assert!(!matches(&[0.0], &[f32::NAN]));
    assert!(!matches(&[f32::MAX], &[f32::INFINITY]));
    assert!(!matches(&[f32::NEG_INFINITY], &[f32::INFINITY]));
    assert!(!matches(&[0.0], &[0.0, 0.0]));
}
