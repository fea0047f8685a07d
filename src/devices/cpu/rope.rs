//! Rotary position embedding.

use super::lanes::map;
use super::pool;
use super::simd::vectorized;
use super::view::{Out, View};
use crate::Result;
use crate::ops::{Layout, RopeLayout};

pub(super) fn rope(layout: RopeLayout, inputs: &[View], out: &mut Out) -> Result<()> {
    let last = out.shape.len() - 1;
    let half = out.shape[last] / 2;
    let (x, cos, sin) = (inputs[0].dense::<f32>()?, inputs[1].dense::<f32>()?, inputs[2].dense::<f32>()?);
    let tables = Layout::dense(*inputs[1].shape()).expand(out.shape.with(last, half)).leading(last);
    pool::for_each_row(&mut out.staged()?, 2 * half, 4 * half, |row, out| {
        let (x, angles) = (&x[row * 2 * half..][..2 * half], tables.position(row));
        let (cos, sin) = (&cos[angles..][..half], &sin[angles..][..half]);
        vectorized!(match layout {
            RopeLayout::Halves => {
                let ((a, b), (first, second)) = (x.split_at(half), out.split_at_mut(half));
                map(first, [a, b, cos, sin], |[a, b, cos, sin]| a * cos - b * sin);
                map(second, [a, b, cos, sin], |[a, b, cos, sin]| b * cos + a * sin);
            }
            RopeLayout::Interleaved => {
                for ((out, [a, b]), (cos, sin)) in
                    out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(cos.iter().zip(sin))
                {
                    *out = [a * cos - b * sin, b * cos + a * sin];
                }
            }
        });
    });
    Ok(())
}
