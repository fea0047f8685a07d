//! Resizing, and padding with a tensor's own values. Both pick elements by lists of indices that the host works out.

use super::{Integer, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::Dims;
use crate::{DType, Result};

/// The `A` of Keys' cubic kernel, as PyTorch has it.
const CUBIC: f32 = -0.75;

/// How [`Tensor::interpolate`] finds a value between the given ones.
///
/// With `align_corners`, the first and last elements of the input and the output have their centres in common. Without
/// it, which is PyTorch's default, they have their outer edges in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the field is described above")]
pub enum Interpolation {
    /// PyTorch's `nearest`, which rounds a position down.
    Nearest,
    /// PyTorch's `linear`, `bilinear` and `trilinear`.
    Linear { align_corners: bool },
    /// PyTorch's `bicubic`.
    Cubic { align_corners: bool },
}

/// What [`Tensor::pad_with`] puts past an edge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PadMode {
    /// The mirror image, without the edge itself. A width must be less than its dimension's size.
    Reflect,
    /// The element at the edge.
    Replicate,
    /// The other end. A width must be no more than its dimension's size.
    Circular,
}

impl Tensor {
    /// Resizes `[batch, channels, ..]` to this `size` in the dimensions after the channels. There is no antialiasing.
    ///
    /// ```
    /// # use consort::{Device, Interpolation, Tensor};
    /// let x = Tensor::from_vec(vec![0.0f32, 4.0], [1, 1, 2], Device::default());
    /// let y = x.interpolate([4], Interpolation::Linear { align_corners: false });
    /// assert_eq!(y.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn interpolate(&self, size: impl AsRef<[usize]>, mode: Interpolation) -> Tensor {
        operation("interpolate", &[self], || {
            let size = size.as_ref();
            let fits = !size.is_empty() && self.rank() == size.len() + 2;
            ensure!(fits, Shape, "a size of {size:?} needs an input of [batch, channels] and as many more dimensions");
            let (leading, old) = self.shape().split_at(2);
            ensure!(!old.contains(&0) && !size.contains(&0), Shape, "cannot resize {old:?} to {size:?}");
            Dims::checked(&[leading, size].concat())?;
            let is_exact = mode == Interpolation::Nearest;
            let mut x = if is_exact { self.clone() } else { self.float()?.cast(DType::F32) };
            // Picking along the last dimension is the slowest, so that is done where there are the fewest elements.
            let mut dims: Vec<usize> = (2..self.rank()).filter(|&dim| old[dim - 2] != size[dim - 2]).collect();
            dims.sort_by_key(|&dim| if size[dim - 2] < old[dim - 2] { dim } else { usize::MAX - dim });
            for dim in dims {
                x = resized(&x, dim, size[dim - 2], mode)?;
            }
            Ok(x.cast(self.dtype()))
        })
    }

    /// As [`pad`](Self::pad), with the tensor's own values.
    #[track_caller]
    pub fn pad_with(&self, widths: &[[impl Integer; 2]], mode: PadMode) -> Tensor {
        operation("pad_with", &[self], || {
            let rank = self.rank();
            ensure!(widths.len() == rank, Shape, "needs widths for each of {rank} dimensions, not {}", widths.len());
            let mut x = self.clone();
            for (dim, widths) in widths.iter().enumerate().rev() {
                let [before, after] = widths.map(|width| width.get());
                if (before, after) != (0, 0) {
                    x = padded(&x, dim, [before, after], mode)?;
                }
            }
            Ok(x)
        })
    }
}

fn padded(x: &Tensor, dim: usize, [before, after]: [i64; 2], mode: PadMode) -> Result<Tensor> {
    let size = x.shaped()?.shape()[dim] as i64;
    let most = match mode {
        PadMode::Reflect => size - 1,
        PadMode::Replicate => i64::MAX,
        PadMode::Circular => size,
    };
    let fits = size > 0 && before.max(after) <= most;
    ensure!(fits, Shape, "widths of {before} and {after} are too wide for {mode:?} padding of a size of {size}");
    let len = usize::try_from(size.saturating_add(before).saturating_add(after));
    let len = len.map_err(|_| error!(Shape, "widths of {before} and {after} cut more than a size of {size}"))?;
    Dims::checked(&x.spec().shape.with(dim, len))?;
    let source = |place: usize| {
        let place = (place as i64).saturating_sub(before);
        match mode {
            PadMode::Reflect => size - 1 - (size - 1 - place.saturating_abs()).abs(),
            PadMode::Replicate => place.clamp(0, size - 1),
            PadMode::Circular => place.rem_euclid(size),
        }
    };
    Ok(x.index_select(dim, &Tensor::from_vec(listed(len, source)?, [len], x.device())))
}

fn resized(x: &Tensor, dim: usize, len: usize, mode: Interpolation) -> Result<Tensor> {
    let old = x.shaped()?.shape()[dim];
    // Positions are `f32`, as in PyTorch, so that they round to the same elements.
    let position = |place: usize, align_corners: bool| match align_corners {
        true => place as f32 * ((old - 1) as f32 / (len - 1).max(1) as f32),
        false => (old as f32 / len as f32).mul_add(place as f32 + 0.5, -0.5),
    };
    // A tap gives, for each place in the output, the index of an element and its weight.
    let (taps, tap): (i64, &dyn Fn(i64, usize) -> (i64, f32)) = match mode {
        Interpolation::Nearest => (1, &|_, place| ((place as f32 * (old as f32 / len as f32)) as i64, 1.0)),
        Interpolation::Linear { align_corners } => (2, &move |tap, place| {
            let position = position(place, align_corners).max(0.0);
            (position as i64 + tap, if tap == 0 { 1.0 - position.fract() } else { position.fract() })
        }),
        Interpolation::Cubic { align_corners } => (4, &move |tap, place| {
            let position = position(place, align_corners);
            let index = position.floor() as i64 + tap - 1;
            (index, cubic_weight((position - position.floor() - (tap - 1) as f32).abs()))
        }),
    };
    let mut picks = Vec::new();
    let mut weights = Vec::new();
    for number in 0..taps {
        let indices = listed(len, |place| tap(number, place).0.clamp(0, old as i64 - 1))?;
        picks.push(x.index_select(dim, &Tensor::from_vec(indices, [len], x.device())));
        if taps > 1 {
            let shape: Dims = (dim..x.rank()).map(|other| if other == dim { len } else { 1 }).collect();
            weights.push(Tensor::from_vec(listed(len, |place| tap(number, place).1)?, shape, x.device()));
        }
    }
    if taps == 1 {
        return Ok(picks.remove(0));
    }
    Ok(picks
        .into_iter()
        .zip(weights)
        .map(|(pick, weight)| pick * weight)
        .reduce(|total, term| total + term)
        .expect("it has taps"))
}

fn cubic_weight(distance: f32) -> f32 {
    match distance {
        ..=1.0 => ((CUBIC + 2.0) * distance - (CUBIC + 3.0)) * distance * distance + 1.0,
        _ => (((distance - 5.0) * distance + 8.0) * distance - 4.0) * CUBIC,
    }
}

/// A value for each of `len` places. Running out of memory is an error.
fn listed<T>(len: usize, value: impl Fn(usize) -> T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    ensure!(values.try_reserve_exact(len).is_ok(), OutOfMemory, "out of memory: cannot list {len} positions");
    values.extend((0..len).map(value));
    Ok(values)
}
