//! Reading inputs and writing outputs a cache-sized piece at a time, converting each as it is used.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::number::Number;
use super::view::{Out, Scratch, Values, View, load, store};
use super::{copy, pool};
use crate::Result;
use crate::ops::{DType, Layout};

/// This many values stay in the L1 cache between their conversion and their use.
pub(super) const BLOCK: usize = 4096;
/// A view is read where it lies if its runs of neighbouring or repeated elements are this long. Otherwise it is packed.
const SHORTEST_RUN: usize = 32;

/// Working memory that is allocated only if it is needed, and then used again.
pub(super) struct Spare<T>(Option<Scratch<T>>);

impl<T: Pod> Spare<T> {
    pub(super) fn new() -> Self {
        Self(None)
    }

    /// This many elements, with any contents.
    pub(super) fn take(&mut self, len: usize) -> Result<&mut [T]> {
        let scratch = match self.0.take().filter(|scratch| scratch.len() >= len) {
            Some(scratch) => scratch,
            None => Scratch::new(len)?,
        };
        Ok(&mut self.0.insert(scratch)[..len])
    }
}

impl<C: Number> Spare<C> {
    /// Has `fill` overwrite a piece of an output: directly if the output holds `C`, or else by way of this memory.
    #[inline(always)]
    pub(super) fn write<R>(&mut self, bytes: &mut [u8], dtype: DType, fill: impl FnOnce(&mut [C]) -> R) -> Result<R> {
        let len = bytes.len() / dtype.size();
        let is_direct = dtype == C::DTYPE;
        let outcome = fill(if is_direct { cast_slice_mut(bytes) } else { self.take(len)? });
        if !is_direct {
            store(self.take(len)?, dtype, bytes);
        }
        Ok(outcome)
    }
}

/// An input whose elements can be had as `T` from any row-major index on.
pub(super) struct Reader<'a, T> {
    bytes: Values<'a, u8>,
    dtype: DType,
    /// Coalesced, with a last stride of 0 or 1.
    layout: Layout,
    is_contiguous: bool,
    /// Absent if the elements are stored as `T`.
    convert: Option<Convert<T>>,
}

type Convert<T> = fn(&[u8], DType, &mut [T]);

impl<'a, C: Number> Reader<'a, C> {
    pub(super) fn new(x: View<'a, '_>) -> Result<Self> {
        Ok(Self { convert: (x.dtype != C::DTYPE).then_some(load::<C>), ..Self::stored(x)? })
    }
}

impl<'a, T: Pod> Reader<'a, T> {
    /// For an input whose elements are stored as `T`.
    pub(super) fn stored(x: View<'a, '_>) -> Result<Self> {
        let mut layout = x.layout.coalesce();
        let mut bytes = Values::Borrowed(x.bytes);
        let has_runs = matches!((layout.shape.last(), layout.strides.last()), (Some(SHORTEST_RUN..), Some(0 | 1)));
        if !has_runs && !layout.is_contiguous() {
            let mut packed = Scratch::new(layout.elements() * x.dtype.size())?;
            copy::pack(x, &mut packed);
            bytes = Values::Owned(packed);
            layout = Layout::dense(layout.shape).coalesce();
        }
        Ok(Self { bytes, dtype: x.dtype, is_contiguous: layout.is_contiguous(), layout, convert: None })
    }

    /// `len` elements from `start` on, which are copied into `spare` only if they have to be.
    #[inline(always)]
    pub(super) fn get<'b>(&'b self, start: usize, len: usize, spare: &'b mut Spare<T>) -> Result<&'b [T]> {
        if self.is_contiguous && self.convert.is_none() && len > 0 {
            return Ok(&cast_slice(&self.bytes)[self.layout.offset + start..][..len]);
        }
        let values = spare.take(len)?;
        self.read(start, values);
        Ok(values)
    }

    /// Fills `out` with the elements from `start` on.
    pub(super) fn read(&self, mut start: usize, mut out: &mut [T]) {
        if self.is_contiguous && !out.is_empty() {
            return self.read_run(self.layout.offset + start, out);
        }
        while !out.is_empty() {
            let last = self.layout.shape.len() - 1;
            let len = out.len().min(self.layout.shape[last] - start % self.layout.shape[last]);
            let run = out.split_off_mut(..len).expect("a run is no longer than the rest");
            if self.layout.strides[last] == 0 {
                self.read_run(self.layout.position(start), &mut run[..1]);
                run.fill(run[0]);
            } else {
                self.read_run(self.layout.position(start), run);
            }
            start += len;
        }
    }

    fn read_run(&self, position: usize, out: &mut [T]) {
        let size = self.dtype.size();
        let bytes = &self.bytes[position * size..][..out.len() * size];
        match self.convert {
            Some(convert) => convert(bytes, self.dtype, out),
            None => out.copy_from_slice(cast_slice(bytes)),
        }
    }
}

/// Several inputs that are read in step, with working memory for each.
pub(super) struct Inputs<'a, const N: usize> {
    readers: [&'a Reader<'a, f32>; N],
    spares: [Spare<f32>; N],
}

impl<'a, const N: usize> Inputs<'a, N> {
    pub(super) fn new(readers: [&'a Reader<'a, f32>; N]) -> Self {
        Self { readers, spares: readers.map(|_| Spare::new()) }
    }

    /// `len` elements of each, from `start` on.
    #[inline(always)]
    pub(super) fn get(&mut self, start: usize, len: usize) -> Result<[&[f32]; N]> {
        let mut parts = [&[][..]; N];
        for ((part, reader), spare) in parts.iter_mut().zip(self.readers).zip(&mut self.spares) {
            *part = reader.get(start, len, spare)?;
        }
        Ok(parts)
    }
}

/// Computes each row of `out` from the same row of the inputs. `widths` are those of an input's rows and of the
/// output's, and `cost` is the work for each element of the wider. `kernel` gets a few whole rows at a time, after the
/// number of the first.
pub(super) fn map_rows<const N: usize>(
    inputs: [&Reader<f32>; N],
    out: &mut Out,
    [width, out_width]: [usize; 2],
    cost: usize,
    kernel: impl Fn(usize, [&[f32]; N], &mut [f32]) + Sync,
) -> Result<()> {
    if out.bytes.is_empty() {
        return Ok(());
    }
    let dtype = out.dtype;
    let row_bytes = out_width * dtype.size();
    let wider = width.max(out_width);
    let block_rows = (BLOCK / wider).max(1);
    let piece_rows = pool::per_piece(cost * wider).next_multiple_of(block_rows);
    let work = (out.bytes.len() / row_bytes).saturating_mul(cost * wider);
    pool::try_for_each(work, out.bytes.chunks_mut(piece_rows * row_bytes).enumerate(), |(piece, bytes)| {
        let mut inputs = Inputs::new(inputs);
        let mut spare = Spare::new();
        for (block, bytes) in bytes.chunks_mut(block_rows * row_bytes).enumerate() {
            let first = piece * piece_rows + block * block_rows;
            let rows = inputs.get(first * width, bytes.len() / row_bytes * width)?;
            spare.write(bytes, dtype, |out| kernel(first, rows, out))?;
        }
        Ok(())
    })
}
