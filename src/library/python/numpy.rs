//! NumPy's scalars and arrays within a pickle, where training scripts keep scores and the state of its generator.

use serde_json::Value as Json;

use super::globals::Global;
use super::npy;
use super::pickle::Kind;
use super::state::{Pickle, Value, float, sizes};
use crate::Result;
use crate::library::stored::{Extent, Stored};
use crate::ops::{Dims, Layout};

/// The longest code of a dtype, such as `f4` or `U12`.
const MAX_CODE: usize = 16;

pub(super) struct Array<'a> {
    descr: String,
    /// The shape of the elements in row-major order, as they are stored.
    sizes: Vec<usize>,
    /// The stored dimension that each of the array's own is.
    axes: Vec<usize>,
    pub data: Data<'a>,
}

/// Bytes, in one of the ways that pickles have them.
pub(super) enum Data<'a> {
    Raw(&'a [u8]),
    /// Protocol 2 has no bytes, so they are text with a character for each.
    Latin1(&'a str),
}

impl<'a> Data<'a> {
    fn of(pickle: &Pickle<'a>, value: Value<'a>) -> Option<Self> {
        match (value, pickle.call(value)) {
            (Value::Bytes(bytes), _) => Some(Self::Raw(bytes)),
            (Value::Text(text), _) => Some(Self::Raw(text.as_bytes())),
            (_, Some((Global::Encode, [Value::Text(text), ..]))) => Some(Self::Latin1(text)),
            (_, Some((Global::Collection, []))) => Some(Self::Raw(&[])),
            _ => None,
        }
    }

    /// The room that they take in the pickle.
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Raw(bytes) => bytes.len(),
            Self::Latin1(text) => text.len(),
        }
    }

    fn to_vec(&self) -> Vec<u8> {
        match self {
            Self::Raw(bytes) => bytes.to_vec(),
            Self::Latin1(text) => text.chars().map(|c| c as u8).collect(),
        }
    }
}

/// A dtype as an `.npy` header has it: a byte order, and then its code.
fn descr<'a>(pickle: &Pickle<'a>, dtype: Value<'a>) -> Option<String> {
    let (Global::NumpyDType, [Value::Text(code), ..]) = pickle.call(dtype)? else { return None };
    let state = pickle.items(pickle.object(dtype)?.state, Kind::Sequence)?;
    let order = if let [_, Value::Text(">"), ..] = state { '>' } else { '<' };
    (code.len() <= MAX_CODE).then(|| format!("{order}{code}"))
}

impl<'a> Array<'a> {
    /// The array that a call makes, unless it is malformed or its elements are Python objects.
    pub(super) fn of(pickle: &Pickle<'a>, call: Value<'a>) -> Option<Self> {
        let state = pickle.items(pickle.object(call)?.state, Kind::Sequence);
        let (shape, dtype, is_fortran, axes, data) = match (pickle.call(call)?, state) {
            ((Global::NumpyReconstruct, _), Some(&[_, shape, dtype, Value::Bool(is_fortran), data])) => {
                (shape, dtype, is_fortran, None, data)
            }
            ((Global::NumpyFromBuffer, &[data, dtype, shape, Value::Text("K"), axes]), _) => {
                (shape, dtype, false, Some(sizes(pickle, axes)?), data)
            }
            ((Global::NumpyFromBuffer, &[data, dtype, shape, Value::Text(order @ ("C" | "F")), ..]), _) => {
                (shape, dtype, order == "F", None, data)
            }
            _ => return None,
        };
        let mut sizes = sizes(pickle, shape)?;
        let rank = sizes.len();
        let mut axes = axes.unwrap_or_else(|| (0..rank).collect());
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return None;
        }
        if is_fortran {
            sizes.reverse();
            axes.reverse();
        }
        Some(Self { descr: descr(pickle, dtype)?, sizes, axes, data: Data::of(pickle, data)? })
    }

    /// Copies the elements out of the pickle.
    pub(super) fn hold(&self) -> Result<Stored> {
        let bytes = self.data.to_vec();
        let place = Extent::plain(0, bytes.len());
        let mut stored = npy::place(&self.descr, false, &self.sizes, Extent { held: Some(bytes.into()), ..place }, 0)?;
        let permuted = |dims: Dims| self.axes.iter().map(|&axis| dims[axis]).collect();
        stored.strides = (stored.bytes > 0).then(|| permuted(Layout::dense(stored.spec.shape).strides));
        stored.spec.shape = permuted(stored.spec.shape);
        Ok(stored)
    }
}

/// A number such as a `numpy.float64`.
pub(super) fn scalar<'a>(pickle: &Pickle<'a>, dtype: Value<'a>, data: Value<'a>) -> Option<Json> {
    let descr = descr(pickle, dtype)?;
    // Eight bytes take up to sixteen as text.
    let mut bytes = Data::of(pickle, data).filter(|data| data.len() <= 16)?.to_vec();
    if descr.starts_with('>') {
        bytes.reverse();
    }
    let unsigned = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    Some(match (&descr[1..], bytes.len()) {
        ("f8", 8) => float(f64::from_bits(unsigned)),
        ("f4", 4) => float(f32::from_bits(unsigned as u32).into()),
        ("f2", 2) => float(half::f16::from_bits(unsigned as u16).into()),
        ("i8", 8) | ("i4", 4) | ("i2", 2) | ("i1", 1) => {
            let unused = 64 - 8 * bytes.len();
            ((unsigned as i64) << unused >> unused).into()
        }
        ("u8", 8) | ("u4", 4) | ("u2", 2) | ("u1", 1) => unsigned.into(),
        ("b1", 1) => (unsigned != 0).into(),
        _ => return None,
    })
}
