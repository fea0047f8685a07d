//! Packing and unpacking quantized rows. `product` multiplies by them.

mod integer;
mod product;

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

pub(super) use self::product::product;
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::error::ensure;
use crate::quant::encode::{self, Row};
use crate::quant::unpack::Unpacked;
use crate::{Result, Scheme};

/// The rows of a packed matrix. Each is one run of bytes.
#[derive(Clone, Copy)]
struct Rows<'a> {
    scheme: Scheme,
    width: usize,
    count: usize,
    /// From the first row on.
    bytes: &'a [u8],
    /// The bytes in a row.
    len: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    fn new(scheme: Scheme, width: usize, view: View<'a, '_>) -> Self {
        let [count, len] = view.shape().array();
        let bytes = view.bytes.get(view.layout.offset..).unwrap_or_default();
        Self { scheme, width, count, bytes, len, stride: view.layout.strides[0] }
    }

    #[inline(always)]
    fn row(self, number: usize) -> &'a [u8] {
        &self.bytes[number * self.stride..][..self.len]
    }

    fn decode(self, rows: Range<usize>, out: &mut [f32]) {
        let mut unpacked = Unpacked::new(self.scheme, self.width);
        for (number, out) in rows.zip(out.chunks_mut(self.width)) {
            self.read(number, &mut unpacked);
            vectorized!(unpacked.decode(out));
        }
    }

    fn read(self, number: usize, unpacked: &mut Unpacked) {
        vectorized!(unpacked.read(self.row(number)));
    }
}

/// Has `write` fill each row. Of several errors it gives the first row's, whichever thread got there first.
fn write_rows(scheme: Scheme, width: usize, out: &mut Out, write: impl Fn(Row) -> Result<()> + Sync) -> Result<()> {
    let first = Mutex::new((usize::MAX, Ok(())));
    pool::for_each_row(out.bytes, out.shape[1], 8 * width, |number, bytes| {
        if number < first.lock().0
            && let Err(error) = write(Row { scheme, number, bytes })
        {
            let mut first = first.lock();
            if number < first.0 {
                *first = (number, Err(error));
            }
        }
    });
    first.into_inner().1
}

pub(super) fn quantize(scheme: Scheme, x: View, outputs: &mut [Out]) -> Result<()> {
    let (width, x, peak) = (x.shape()[1], x.dense::<f32>()?, AtomicU32::new(0));
    if scheme.has_factor() {
        pool::for_each(x.len(), x.chunks(pool::per_piece(1)), |piece| {
            peak.fetch_max(vectorized!(encode::peak(piece)).to_bits(), Relaxed);
        });
    }
    let factor = encode::factor(scheme, f32::from_bits(peak.into_inner()))?;
    outputs[1].bytes.copy_from_slice(&factor.to_ne_bytes());
    write_rows(scheme, width, &mut outputs[0], |row| {
        let values = &x[row.number * width..][..width];
        vectorized!(row.quantize(values, factor))
    })
}

pub(super) fn pack(scheme: Scheme, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let (values, scales, factor) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?, inputs[2].dense::<f32>()?[0]);
    let (width, groups) = (inputs[0].shape()[1], inputs[1].shape()[1]);
    let held = if scheme.is_per_tensor() {
        encode::exact(scheme, factor).is_some()
    } else {
        (0.0..=f32::MAX).contains(&factor)
    };
    ensure!(held, Invalid, "the tensor's scale is {factor}, which {scheme} cannot hold");
    outputs[1].bytes.copy_from_slice(&factor.to_ne_bytes());
    write_rows(scheme, width, &mut outputs[0], |row| {
        let number = row.number;
        row.pack(&values[number * width..][..width], &scales[number * groups..][..groups])
    })
}

pub(super) fn unpack(scheme: Scheme, view: View, outputs: &mut [Out]) -> Result<()> {
    let [values, scales, minimums] = outputs else { unreachable!("there are three parts") };
    let (width, groups) = (values.shape[1], scales.shape[1]);
    let (mut values, mut scales, mut minimums) = (values.staged()?, scales.staged()?, minimums.staged::<f32>()?);
    let (rows, mut unpacked) = (Rows::new(scheme, width, view), Unpacked::new(scheme, width));
    let parts = values.chunks_mut(width).zip(scales.chunks_mut(groups).zip(minimums.chunks_mut(groups)));
    for (number, (values, (scales, minimums))) in parts.enumerate() {
        rows.read(number, &mut unpacked);
        values.iter_mut().zip(&unpacked.codes).for_each(|(value, &code)| *value = f32::from(code) * scheme.unit());
        scales.copy_from_slice(&unpacked.scales[..groups]);
        minimums.copy_from_slice(&unpacked.minimums[..groups]);
    }
    Ok(())
}

pub(super) fn dequantize(scheme: Scheme, view: View, out: &mut Out) -> Result<()> {
    let (width, mut out) = (out.shape[1], out.staged::<f32>()?);
    let (rows, piece) = (Rows::new(scheme, width, view), pool::per_piece(width));
    pool::for_each(out.len(), out.chunks_mut(piece * width).enumerate(), |(number, out)| {
        rows.decode(number * piece..number * piece + out.len() / width, out);
    });
    Ok(())
}
