//! Quantized tensors: packed rows of bytes that stand for `f32` values.
//!
//! A view of one is a layout over those values, like any other. Products and lookups work on the bytes where the view
//! has whole rows; every other operation gets the values that it needs decoded, in `launch`.

use super::launch::{apply, apply_all};
use super::{Location, Tensor, operation};
use crate::error::{ensure, error};
use crate::ops::{Dims, Layout, Op, PackedProduct, Spec};
use crate::{DType, Device, Result, Scheme};

/// Packing and unpacking run here alone, so that every engine gets the same bits.
const PACKER: Device = Device::Cpu(0);

#[derive(Clone)]
pub(crate) struct Packed {
    pub scheme: Scheme,
    pub width: usize,
    /// `[rows, bytes]`, and all of its storage.
    pub rows: Tensor,
    pub factor: Option<Tensor>,
}

/// What a quantized tensor is made of. An element is `(value * scale - minimum) * global_scale`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedParts {
    /// How they are packed.
    pub scheme: Scheme,
    /// In the tensor's shape: `i8`, or `f32` for `fp4`.
    pub values: Tensor,
    /// `f32`: `[.., blocks in a row]`, or `[]` if the tensor has one scale.
    pub scales: Tensor,
    /// `f32`, in the shape of the scales. Only `q4_1`, `q5_1`, `q2_k`, `q4_k` and `q5_k` have them.
    pub minimums: Option<Tensor>,
    /// `f32` of shape `[]`, if the scheme has two levels.
    pub global_scale: Option<Tensor>,
}

impl Packed {
    /// The tensor that is this view of the decoded rows.
    pub(crate) fn viewed(self, layout: Layout) -> Tensor {
        if let Some(error) = [&self.rows].into_iter().chain(&self.factor).find_map(|part| part.queued().err()) {
            return Tensor::failed(error, self.rows.device(), DType::F32, Some(layout.shape));
        }
        let whole = Spec { dtype: DType::F32, shape: Dims::of(&[self.rows.shape()[0], self.width]) };
        Tensor::new(Location::Packed(Box::new(self)), &whole).viewed(layout)
    }

    /// Runs an operation that makes rows and a factor, for a tensor like `like`.
    fn made(op: Op, scheme: Scheme, inputs: &[&Tensor], like: &Tensor) -> Result<Tensor> {
        scheme.check_writable()?;
        let [_, width] = inputs[0].sizes()?;
        let [rows, factor] = apply_all(op, inputs)?;
        let packed = Self { scheme, width, rows, factor: scheme.has_factor().then_some(factor) };
        Ok(packed.to(like.device()).viewed(Layout::dense(like.spec().shape)))
    }

    pub(super) fn to(&self, device: Device) -> Self {
        Self { rows: self.rows.to(device), factor: self.factor.as_ref().map(|factor| factor.to(device)), ..*self }
    }

    /// Only the rows from the first to the last that a view reaches, and the same view of those.
    pub(crate) fn trimmed(&self, layout: &Layout) -> (Self, Layout) {
        if layout.elements() == 0 {
            return (Self { rows: self.rows.narrow(0, 0, 0), ..self.clone() }, Layout::dense(layout.shape));
        }
        let [first, last] = [0, layout.elements() - 1].map(|index| layout.position(index) / self.width);
        let rows = self.rows.narrow(0, first, last + 1 - first);
        (Self { rows, ..self.clone() }, Layout { offset: layout.offset - first * self.width, ..*layout })
    }

    /// The bytes of a view, as `[.., bytes]`, if its last dimension is whole rows.
    pub(crate) fn rows_of(&self, layout: &Layout) -> Option<Tensor> {
        let (last, width, bytes) = (layout.shape.len().checked_sub(1)?, self.width.max(1), self.rows.shape()[1]);
        let steps = |dim: usize| if layout.shape[dim] > 1 && layout.elements() > 0 { layout.strides[dim] } else { 0 };
        let whole = layout.shape[last] == self.width
            && (steps(last) == 1 || width == 1 || layout.elements() == 0)
            && (0..last).map(steps).chain([layout.offset]).all(|step| step.is_multiple_of(width));
        let strides = (0..last).map(|dim| steps(dim) / width * bytes).chain([1]).collect();
        let shape = Dims::checked(&layout.shape.with(last, bytes)).ok().filter(|_| whole)?;
        Some(self.rows.viewed(Layout { shape, strides, offset: layout.offset / width * bytes }))
    }

    fn scaled(&self, x: Tensor) -> Tensor {
        self.factor.iter().fold(x, |x, factor| x * factor)
    }

    /// From `[rows, bytes]` to `[rows, width]`.
    fn decode(&self, rows: &Tensor) -> Tensor {
        let decoded = apply(Op::Dequantize { scheme: self.scheme, width: self.width }, &[rows]);
        self.scaled(decoded.unwrap_or_else(|error| Tensor::failed(error, rows.device(), DType::F32, None)))
    }
}

impl Tensor {
    pub(crate) fn packed(&self) -> Option<(&Packed, &Layout)> {
        if let Location::Packed(packed) = &self.storage.location { Some((packed, self.layout())) } else { None }
    }

    /// How the tensor is quantized, if it is. Its [`dtype`](Self::dtype) is then `F32`, which it decodes to.
    pub fn scheme(&self) -> Option<Scheme> {
        self.packed().map(|(packed, _)| packed.scheme)
    }

    /// The size of the elements as they are stored. For a quantized tensor that is its packed rows, with their scales.
    pub fn nbytes(&self) -> usize {
        let Some((packed, layout)) = self.packed() else { return self.spec().bytes() };
        let rows = packed.rows_of(layout).unwrap_or_else(|| packed.trimmed(layout).0.rows);
        rows.numel() + packed.factor.as_ref().map_or(0, Tensor::nbytes)
    }

    /// These floats, packed in blocks along the last dimension. The result is not tracked.
    ///
    /// Any operation takes it. [`linear`](Self::linear), [`matmul`](Self::matmul) and [`embedding`](Self::embedding)
    /// work on a packed matrix as it is; the others decode what they need. The packing itself is done on `cpu:0`,
    /// whatever the tensor's device, so it gives the same bits everywhere.
    ///
    /// It fails, naming the block, on a value that is not finite or is too large for the scheme's scales.
    ///
    /// ```
    /// use consort::{Device, Tensor};
    ///
    /// let (x, weight) = (Tensor::randn([2, 64], Device::default()), Tensor::randn([8, 64], Device::default()));
    /// let packed = weight.quantize("q8_0".parse()?);
    /// assert_eq!((weight.nbytes(), packed.nbytes()), (2048, 544));
    /// let error = (x.linear(&packed, None) - x.linear(&weight, None)).abs().amax_all();
    /// assert!(error.item::<f32>()? < 0.5);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn quantize(&self, scheme: Scheme) -> Tensor {
        operation("quantize", &[self], || {
            ensure!(self.dtype().is_float(), DType, "needs floats, not {}", self.dtype());
            if self.packed().is_some_and(|(packed, layout)| packed.scheme == scheme && packed.rows_of(layout).is_some())
            {
                return Ok(self.clone());
            }
            Packed::made(Op::Quantize(scheme), scheme, &[&self.detach().as_rows()?.to(PACKER)], self)
        })
    }

    /// The values as plain `f32`. A tensor that is not quantized is returned as it is.
    #[track_caller]
    pub fn dequantize(&self) -> Tensor {
        let Some((packed, layout)) = self.packed() else { return self.clone() };
        operation("dequantize", &[self], || {
            let (packed, layout) = packed.trimmed(layout);
            Ok(packed.decode(&packed.rows).viewed(layout))
        })
    }

    /// A quantized tensor of values and scales from elsewhere, in the shapes of [`QuantizedParts`] and of any dtype.
    ///
    /// Nothing is rounded. It fails unless the scheme can hold every value and scale exactly, there are as many scales
    /// as blocks, and there is a global scale exactly if the scheme has two levels.
    #[track_caller]
    pub fn from_quantized_parts(
        scheme: Scheme,
        values: &Tensor,
        scales: &Tensor,
        global_scale: Option<&Tensor>,
    ) -> Tensor {
        let operands: Vec<&Tensor> = [values, scales].into_iter().chain(global_scale).collect();
        operation("from_quantized_parts", &operands, || {
            let here = |x: &Tensor| x.detach().to(PACKER).cast(DType::F32);
            let rows = here(values).as_rows()?;
            let ([count, width], given) = (rows.sizes()?, global_scale.map(Tensor::numel));
            match (scheme.is_two_level(), given) {
                (true, Some(1)) | (false, None) => {}
                (true, _) => {
                    return Err(error!(Invalid, "{scheme} needs one global scale, not {}", given.unwrap_or(0)));
                }
                (false, _) => return Err(error!(Invalid, "{scheme} has one level, and so takes no global scale")),
            }
            let (groups, alone) = (scheme.groups(width), scheme.is_per_tensor());
            let shape = if alone { Dims::default() } else { values.spec().shape.with(values.rank() - 1, groups) };
            let fits = *scales.shape() == *shape || (scales.rank() <= 1 && scales.numel() == shape.elements());
            ensure!(fits, Shape, "these values need scales of {shape:?} in {scheme}, not {:?}", scales.shape());
            let factor = if alone { Some(scales) } else { global_scale };
            let factor = factor.map_or_else(|| Tensor::ones([], DType::F32, PACKER), here);
            let scales = if alone { rows.narrow(1, 0, 0) } else { here(scales).reshape([count, groups]) };
            Packed::made(Op::Pack(scheme), scheme, &[&rows, &scales, &factor], values)
        })
    }

    /// The values and scales of a quantized tensor, on its device.
    ///
    /// # Errors
    ///
    /// If it is not quantized, or is a view whose last dimension is not the one that was quantized, whole.
    #[track_caller]
    pub fn quantized_parts(&self) -> Result<QuantizedParts> {
        let (packed, rows) = self.whole_rows()?;
        let (&Packed { scheme, width, .. }, last) = (packed, self.rank() - 1);
        let (values, (scales, minimums)): (Tensor, (Tensor, Tensor)) = operation("quantized_parts", &[self], || {
            let [values, scales, minimums] = apply_all(Op::Unpack { scheme, width }, &[&rows.as_rows()?.to(PACKER)])?
                .map(|part| part.reshape(&*self.spec().shape.with(last, part.shape()[1])).to(self.device()));
            Ok((values, (scales, minimums)))
        });
        Ok(QuantizedParts {
            scheme,
            values,
            scales: packed.factor.clone().filter(|_| scheme.is_per_tensor()).unwrap_or(scales),
            minimums: scheme.has_minimums().then_some(minimums),
            global_scale: packed.factor.clone().filter(|_| scheme.is_two_level()),
        })
    }

    /// The packed rows as `u8`, of shape `[.., bytes in a row]`. For GGUF's formats they are the bytes of a file.
    /// It has the errors of [`quantized_parts`](Self::quantized_parts).
    pub fn packed_bytes(&self) -> Result<Tensor> {
        self.whole_rows().map(|(_, rows)| rows)
    }

    /// As [`index_select`](Self::index_select) along the first dimension, but a quantized matrix stays quantized.
    #[track_caller]
    pub fn select_rows(&self, indices: &Tensor) -> Tensor {
        let Some((packed, rows)) = self.whole_rows().ok().filter(|_| self.rank() == 2) else {
            return self.index_select(0, indices);
        };
        operation("select_rows", &[self, indices], || {
            let rows = rows.index_select(0, indices);
            let [count, _] = rows.sizes()?;
            Ok(Packed { rows, ..packed.clone() }.viewed(Layout::dense(Dims::checked(&[count, packed.width])?)))
        })
    }

    fn whole_rows(&self) -> Result<(&Packed, Tensor)> {
        self.check()?;
        let (packed, layout) = self.packed().ok_or_else(|| error!(DType, "the tensor is not quantized"))?;
        let cut = || error!(Shape, "the view {:?} cuts across the packed rows of {}", layout.shape, packed.width);
        Ok((packed, packed.rows_of(layout).ok_or_else(cut)?))
    }

    /// The tensor on another device, if it is quantized.
    pub(super) fn packed_to(&self, device: Device) -> Option<Tensor> {
        let (packed, layout) = self.packed().map(|(packed, layout)| packed.trimmed(layout))?;
        Some(packed.to(device).viewed(layout))
    }

    /// The bytes of a packed matrix, and whether it is their transpose.
    pub(super) fn packed_matrix(&self) -> Option<(&Packed, Tensor, bool)> {
        let (packed, layout) = self.packed().filter(|_| self.rank() == 2)?;
        let turned = packed.rows_of(&layout.transpose(0, 1)).map(|rows| (packed, rows, true));
        turned.or_else(|| Some((packed, packed.rows_of(layout)?, false)))
    }

    /// The untracked product of the matrix `x` with this one, if this one is packed.
    pub(super) fn packed_product(&self, x: &Tensor) -> Option<Result<Tensor>> {
        let (packed @ &Packed { scheme, width, .. }, rows, along_rows) = self.packed_matrix()?;
        let product = || {
            ensure!(x.dtype().is_float(), DType, "a quantized matrix multiplies floats, not {}", x.dtype());
            let op = Op::PackedMatmul(PackedProduct { scheme, width, along_rows });
            let y = apply(op, &[&x.detach().cast(DType::F32), &rows])?;
            Ok(packed.scaled(y).cast(x.dtype()))
        };
        Some(product())
    }

    /// The decoded rows at a list of ids, if this is a packed table.
    pub(super) fn packed_rows(&self, ids: &Tensor) -> Option<Tensor> {
        let (packed, layout) = self.packed()?;
        Some(packed.decode(&packed.rows_of(layout)?.index_select(0, ids)))
    }
}
