//! The operations that lay out an image's windows as the rows of a matrix, and add them back.

use super::super::number::with_number;
use super::super::pool;
use super::super::simd::vectorized;
use super::super::view::{Out, Scratch, View};
use super::patches::Patches;
use crate::Result;
use crate::ops::Window;

pub(in super::super) fn unfold(window: &Window, x: View, out: &mut Out) -> Result<()> {
    let patches = Patches::new(window, [x.shape()[2], x.shape()[3]])?;
    let crops = patches.crops(0..patches.down.places);
    let pixels = patches.pixels();
    let len = patches.taps() * patches.places();
    with_number!(x.dtype, C => {
        let planes = x.dense::<C>()?;
        pool::for_each_row(&mut out.staged::<C>()?, len, len, |plane, out| {
            for (crop, out) in crops.iter().zip(out.chunks_mut(patches.places())) {
                patches.copy(crop, &planes[plane * pixels..][..pixels], out);
            }
        });
    });
    Ok(())
}

pub(in super::super) fn fold(window: &Window, x: View, out: &mut Out) -> Result<()> {
    let patches = Patches::new(window, [out.shape[2], out.shape[3]])?;
    let crops = patches.crops(0..patches.down.places);
    let len = patches.taps() * patches.places();
    let mut out = out.staged::<f32>()?;
    pool::try_for_each(x.layout.elements(), out.chunks_mut(patches.pixels()).enumerate(), |(number, plane)| {
        let mut matrix = Scratch::new(len)?;
        x.read(number * len, &mut matrix);
        plane.fill(0.0);
        vectorized!(for (crop, values) in crops.iter().zip(matrix.chunks_mut(patches.places())) {
            patches.add_back(crop, values, plane);
        });
        Ok(())
    })
}
