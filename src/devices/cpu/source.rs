//! The inputs of elementwise kernels. Whatever its dtype and layout, each gives a plain slice for a tile of the output.

use bytemuck::cast_slice;

use super::copy::untransposed;
use super::number::Number;
use super::simd::{prefetch, vectorized};
use super::view::{Scratch, Values, View, load};
use crate::Result;
use crate::ops::{DType, Dims, Layout};

/// The most values that are laid out once if an input repeats them. They stay in the L2 cache.
const LONGEST_PERIOD: usize = 1 << 15;
/// A tile of up to this many values needs no allocation.
const SHORT_TILE: usize = 64;
const CACHE_LINE: usize = 64;

/// The most values in a tile. A few tiles fit the L1 cache together.
pub(super) const fn tile_len<C>() -> usize {
    4096 / size_of::<C>()
}

#[allow(clippy::large_enum_variant, reason = "a box would cost a small operation more than its arithmetic")]
pub(super) enum Source<'a, C> {
    Dense(&'a [C]),
    /// Elements that lie in order, but have another dtype.
    Converted(&'a [u8], DType),
    Constant(C),
    /// The output's own old values.
    InPlace,
    /// Values that repeat: one period and a tile more, so that every tile is a slice of them.
    Periodic(Scratch<C>),
    /// A buffer, and a coalesced layout in it that has at least one dimension.
    Strided(Values<'a, u8>, DType, Layout),
}

impl<'a, C: Number> Source<'a, C> {
    /// The view, broadcast to `shape`.
    #[inline(always)]
    pub(super) fn new(view: View<'a, '_>, shape: &Dims) -> Result<Self> {
        // Kernels never run on empty tensors, so an input without bytes has given its buffer to the output.
        if view.bytes.is_empty() {
            return Ok(Self::InPlace);
        }
        let elements = shape.elements();
        if !view.layout.covers(elements) {
            let layout = view.layout.expand(*shape).coalesce();
            if elements <= tile_len::<C>() {
                return Ok(Self::Strided(Values::Borrowed(view.bytes), view.dtype, layout));
            }
            return Self::scattered(view.with_layout(&layout));
        }
        let size = view.dtype.size();
        let bytes = &view.bytes[view.layout.offset * size..][..elements * size];
        Ok(if C::stores(view.dtype) { Self::Dense(cast_slice(bytes)) } else { Self::Converted(bytes, view.dtype) })
    }

    /// For a coalesced view of more than a tile, whose elements do not lie in order.
    fn scattered(view: View<'a, '_>) -> Result<Self> {
        let Layout { shape, strides, offset } = view.layout;
        if **strides == [0] {
            return Ok(Self::Constant(value_at(view.bytes, view.dtype, *offset)));
        }
        let elements = shape.elements();
        let period = elements / shape[0];
        if strides[0] == 0 && period <= LONGEST_PERIOD && 4 * (period + tile_len::<C>()) <= elements {
            let mut values = Scratch::new(period + tile_len::<C>())?;
            view.read(0, &mut values);
            return Ok(Self::Periodic(values));
        }
        let (bytes, layout) = untransposed(view);
        Ok(Self::Strided(bytes, view.dtype, layout.coalesce()))
    }

    /// The values for the tile at `start`, whose output is `bytes`. `len` is at most [`tile_len`].
    #[inline(always)]
    pub(super) fn tile<'s>(
        &'s self,
        start: usize,
        len: usize,
        bytes: &[u8],
        dtype: DType,
        spare: &'s mut TileRoom<C>,
    ) -> &'s [C] {
        match self {
            Self::Dense(values) => &values[start..start + len],
            Self::Converted(bytes, dtype) => spare.loaded(&bytes[start * dtype.size()..], *dtype, len),
            Self::Constant(value) => spare.repeated(0, len, || *value),
            Self::InPlace => spare.loaded(bytes, dtype, len),
            Self::Periodic(values) => &values[start % (values.len() - tile_len::<C>())..][..len],
            Self::Strided(bytes, dtype, layout) => {
                strided_tile(View { bytes, dtype: *dtype, layout }, start, len, spare)
            }
        }
    }

    /// Starts to fetch these elements into the cache, if they lie in order. They need not exist.
    #[inline(always)]
    pub(super) fn prefetch(&self, first: usize, end: usize) {
        match self {
            Self::Dense(values) => prefetch(values.as_ptr(), first..end),
            Self::Converted(bytes, dtype) => prefetch(bytes.as_ptr(), first * dtype.size()..end * dtype.size()),
            _ => {}
        }
    }
}

fn strided_tile<'s, C: Number>(view: View<'s, '_>, start: usize, len: usize, spare: &'s mut TileRoom<C>) -> &'s [C] {
    let last = view.shape().len() - 1;
    let width = view.shape()[last];
    if len <= width && start % width + len <= width {
        let position = view.layout.position(start);
        match view.layout.strides[last] {
            0 => return spare.repeated(position, len, || value_at(view.bytes, view.dtype, position)),
            1 if C::stores(view.dtype) => return &cast_slice(view.bytes)[position..position + len],
            _ => {}
        }
    }
    let values = spare.sized(len);
    view.read(start, values);
    values
}

fn value_at<C: Number>(bytes: &[u8], dtype: DType, position: usize) -> C {
    let mut value = [C::default()];
    load(&bytes[position * dtype.size()..][..dtype.size()], dtype, &mut value);
    value[0]
}

/// Room for a tile that is not in memory as it is needed.
pub(super) struct TileRoom<C> {
    short: [C; SHORT_TILE],
    /// Empty until a longer tile needs it.
    long: Vec<C>,
    /// If it holds copies of one element, that element's position and their number.
    copies: Option<[usize; 2]>,
}

impl<C: Number> TileRoom<C> {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self { short: [C::default(); SHORT_TILE], long: Vec::new(), copies: None }
    }

    /// Room for `len` values, to be overwritten.
    #[inline(always)]
    pub(super) fn sized(&mut self, len: usize) -> &mut [C] {
        self.copies = None;
        self.room(len)
    }

    #[inline(always)]
    fn room(&mut self, len: usize) -> &mut [C] {
        if len <= SHORT_TILE {
            return &mut self.short[..len];
        }
        // A vector that lay across two cache lines would take twice as long to load or store.
        let padded = len + CACHE_LINE / size_of::<C>();
        if self.long.len() < padded {
            self.long.resize(padded, C::default());
        }
        let skipped = self.long.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<C>();
        &mut self.long[skipped..skipped + len]
    }

    /// The first `len` elements of `bytes`.
    fn loaded(&mut self, bytes: &[u8], dtype: DType, len: usize) -> &[C] {
        let values = self.sized(len);
        load(&bytes[..len * dtype.size()], dtype, values);
        values
    }

    /// Copies of the element at `position`. They are kept from one tile to the next.
    fn repeated(&mut self, position: usize, len: usize, value: impl FnOnce() -> C) -> &[C] {
        let is_kept = self.copies.replace([position, len]) == Some([position, len]);
        let values = self.room(len);
        if !is_kept {
            let value = value();
            vectorized!(values.fill(value));
        }
        values
    }
}
