//! Resizing, and padding with a tensor's own values. Both pick elements by lists of indices that the host works out.

use super::launch::apply;
use super::{Integer, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Dims, Op};
use crate::{DType, Device, Result};

/// The `A` of Keys' cubic kernel, as PyTorch has it.
const CUBIC: f32 = -0.75;
/// On the CPU, one list for a whole plane pads both its dimensions in one pass. That repays making the list if there are
/// this many planes, of no more than this many elements.
const MANY_PLANES: usize = 16;
const SMALL_PLANE: usize = 1 << 16;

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
    /// The other end. A width must be no more than its dimension's size, less what a negative width cuts off.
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
            let mut shape = self.spec().shape;
            let mut edges = Vec::new();
            for (dim, widths) in widths.iter().enumerate() {
                edges.push(Edges::new(shape[dim], widths.map(|width| width.get()), mode)?);
                shape[dim] = edges[dim].len;
            }
            Dims::checked(&shape)?;
            let picked = |x: &Tensor, dim: usize, len: usize, source: &dyn Fn(usize) -> i64| {
                listed(len, source).map(|indices| x.index_select(dim, &Tensor::from_vec(indices, [len], x.device())))
            };
            let mut x = self.clone();
            if let [.., rows, columns] = edges[..]
                && matches!(self.device(), Device::Cpu(_))
                && rows.len.saturating_mul(columns.len) <= SMALL_PLANE
                && rows.pads()
                && columns.pads()
                && self.shape()[..rank - 2].iter().product::<usize>() >= MANY_PLANES
            {
                let source =
                    |place| rows.source(place / columns.len) * columns.size + columns.source(place % columns.len);
                x = picked(&x.flatten(-2, -1), rank - 2, rows.len * columns.len, &source)?
                    .reshape([&self.shape()[..rank - 2], &shape[rank - 2..]].concat());
                edges.truncate(rank - 2);
            }
            for (dim, edges) in edges.iter().enumerate().rev().filter(|(_, edges)| edges.pads()) {
                x = picked(&x, dim, edges.len, &|place| edges.source(place))?;
            }
            Ok(x)
        })
    }
}

/// How one dimension is padded.
#[derive(Clone, Copy)]
struct Edges {
    size: i64,
    widths: [i64; 2],
    mode: PadMode,
    /// The size with the padding.
    len: usize,
}

impl Edges {
    fn new(size: usize, widths @ [before, after]: [i64; 2], mode: PadMode) -> Result<Self> {
        let size = size as i64;
        let len = usize::try_from(size.saturating_add(before).saturating_add(after));
        let len = len.map_err(|_| error!(Shape, "widths of {before} and {after} cut more than a size of {size}"))?;
        let edges = Self { size, widths, mode, len };
        let most = match mode {
            PadMode::Reflect => size - 1,
            PadMode::Replicate => i64::MAX,
            PadMode::Circular => edges.kept(),
        };
        let fits = !edges.pads() || (size > 0 && before.max(after) <= most);
        let room = if mode == PadMode::Circular { most } else { size };
        ensure!(fits, Shape, "widths of {before} and {after} are too wide for {mode:?} padding of {room} elements");
        Ok(edges)
    }

    fn pads(&self) -> bool {
        self.widths != [0, 0]
    }

    /// How many elements the negative widths leave.
    fn kept(&self) -> i64 {
        self.widths.iter().fold(self.size, |kept, &width| kept.saturating_add(width.min(0)))
    }

    /// The index of the element that a place in the output has.
    fn source(&self, place: usize) -> i64 {
        let Self { size, widths: [before, _], .. } = *self;
        let place = (place as i64).saturating_sub(before);
        match self.mode {
            PadMode::Reflect => size - 1 - (size - 1 - place.saturating_abs()).abs(),
            PadMode::Replicate => place.clamp(0, size - 1),
            // As in PyTorch, what is cut off is not wrapped around.
            PadMode::Circular => (place + before.min(0)).rem_euclid(self.kept()) - before.min(0),
        }
    }
}

fn resized(x: &Tensor, dim: usize, len: usize, mode: Interpolation) -> Result<Tensor> {
    let old = x.shaped()?.shape()[dim];
    // Positions are `f32`, as in PyTorch, so that they round to the same elements.
    let position = |place: usize, align_corners: bool| match align_corners {
        true => place as f32 * ((old - 1) as f32 / (len - 1).max(1) as f32),
        false => (old as f32 / len as f32).mul_add(place as f32 + 0.5, -0.5),
    };
    // A tap gives, for each place in the output, the index of an element and its weight.
    let (taps, tap): (usize, &dyn Fn(i64, usize) -> (i64, f32)) = match mode {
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
    let at = |entry: usize| tap((entry % taps) as i64, entry / taps);
    let entries = len.saturating_mul(taps);
    let indices =
        Tensor::from_vec(listed(entries, |entry| at(entry).0.clamp(0, old as i64 - 1))?, [len, taps], x.device());
    if taps == 1 {
        return Ok(x.index_select(dim, &indices.reshape([len])));
    }
    let weights = Tensor::from_vec(listed(entries, |entry| at(entry).1)?, [len, taps], x.device());
    let shape = x.spec().shape;
    Ok(resample(Op::Resample, &x.reshape(shape.around(dim)), &indices, &weights)?.reshape(&*shape.with(dim, len)))
}

/// Runs [`Op::Resample`] or [`Op::ResampleBackward`], each of which is the other's gradient.
fn resample(op: Op, x: &Tensor, indices: &Tensor, weights: &Tensor) -> Result<Tensor> {
    let transpose =
        if matches!(op, Op::Resample) { Op::ResampleBackward { size: x.sizes::<3>()?[1] } } else { Op::Resample };
    let y = apply(op, &[x, indices, weights])?;
    Ok(y.record(&[x], [indices, weights], move |_, grad, [indices, weights]| {
        resample(transpose.clone(), grad, indices, weights)
    }))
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
