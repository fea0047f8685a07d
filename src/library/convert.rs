//! Rewriting weight files in another dtype or scheme, one tensor at a time.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::header::in_tensor;
use super::packing::{Packing, Packings, factor_name};
use super::{FileLibrary, TensorInfo, file, safetensors};
use crate::error::{Site, ensure, error};
use crate::ops::{Dims, Spec};
use crate::{DType, Error, Result, Scheme, Tensor};

/// What is to become of a tensor in [`FileLibrary::convert`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conversion {
    /// It stays as it is, bit for bit. One of a type that Consort lacks is written in the dtype that it is read into.
    Keep,
    /// It becomes floats of this dtype, which must have the range for its values.
    Cast(DType),
    /// It is quantized.
    Quantize(Scheme),
}

impl Conversion {
    fn apply(self, tensor: Tensor) -> Result<Tensor> {
        match self {
            Self::Keep => Ok(tensor),
            Self::Quantize(scheme) => Ok(tensor.quantize(scheme)),
            Self::Cast(dtype) => {
                let (old, infinite) = (tensor.dequantize(), |x: &Tensor| x.abs().eq(f32::INFINITY));
                let new = old.cast(dtype);
                let overflows = infinite(&new).ne(infinite(&old)).any_all().item::<bool>()?;
                ensure!(!overflows, Invalid, "it has values that are too large for {dtype}");
                Ok(new)
            }
        }
    }

    /// How the result is stored, which the header must say before any is made.
    fn plan(self, info: &TensorInfo, kept: (Option<Packing>, Spec)) -> Result<(Option<Packing>, Spec)> {
        let shape = Dims::of(&info.shape);
        match self {
            Self::Keep => Ok(kept),
            Self::Cast(dtype) => {
                ensure!(dtype.is_float(), DType, "it can be cast only to floats, not to {dtype}");
                Ok((None, Spec { dtype, shape }))
            }
            Self::Quantize(scheme) => {
                let (width, _) = shape.split_last().ok_or_else(|| error!(Shape, "a single number has no blocks"))?;
                let bytes = Dims::checked(&shape.with(shape.len() - 1, scheme.row_bytes(*width)?))?;
                Ok((
                    Some(Packing { scheme, shape: info.shape.clone(), view: None }),
                    Spec { dtype: DType::U8, shape: bytes },
                ))
            }
        }
    }
}

impl FileLibrary {
    /// Writes every tensor to one safetensors file, as `choose` says, with its name and shape. Metadata is kept, as
    /// JSON where it is not text. The file is written beside `path` and renamed, and memory holds one tensor at a time.
    ///
    /// `progress` is told each name before its turn. An error from it stops the work, and leaves no file behind.
    /// So does a tensor that cannot be read: none is ever left out.
    pub fn convert(
        &self,
        path: impl AsRef<Path>,
        mut choose: impl FnMut(&TensorInfo) -> Conversion,
        progress: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let path = &file::writable(path.as_ref())?;
        let is_own = |own: &Path| own.canonicalize().is_ok_and(|own| path.canonicalize().is_ok_and(|path| own == path));
        if is_own(&self.path) || self.shards.iter().any(|shard| is_own(&shard.path)) {
            return Err(Error::file(path, "it is what is being converted; name another file"));
        }
        let about = |name: &str, cause: Error| in_tensor(&self.path, name, &cause);
        let (mut specs, mut sources, mut packings) = (BTreeMap::new(), BTreeMap::new(), Packings::new());
        for info in self.tensors() {
            let (name, conversion) = (&info.name, choose(&info));
            let (packing, stored, _) = self.homes[name].parts(name);
            if !info.readable {
                return Err(about(name, stored.element.unreadable()));
            }
            let (packing, spec) =
                conversion.plan(&info, (packing.cloned(), stored.spec)).map_err(|cause| about(name, cause))?;
            let factor = packing.iter().filter(|packing| packing.scheme.has_factor());
            let factor = factor.map(|_| (factor_name(name), Spec { dtype: DType::F32, shape: Dims::default() }));
            for (stored, spec) in factor.chain([(name.clone(), spec)]) {
                safetensors::add(&mut specs, stored.clone(), spec).map_err(|cause| about(name, cause))?;
                sources.insert(stored, (name.clone(), conversion));
            }
            packings.extend(packing.map(|packing| (name.clone(), packing)));
        }
        let mut metadata = safetensors::metadata(&packings);
        let was_split = self.shards.len() > 1 && self.shards[0].header.split.is_some();
        for key in self.metadata_keys().into_iter().filter(|key| !(was_split && key.starts_with("split."))) {
            let value: Value = self.metadata(key)?.unwrap_or_default();
            metadata.entry(key.into()).or_insert(value.as_str().map_or_else(|| value.to_string(), String::from));
        }
        let progress = RefCell::new(progress);
        let fetch = |stored: &str| {
            let (name, conversion) = &sources[stored];
            if stored == name {
                progress.borrow_mut()(name)?;
            }
            let data = if *conversion == Conversion::Keep {
                self.homes[name].read(stored)?.1
            } else {
                let converted = conversion.apply(self.tensor(name)?).and_then(|tensor| {
                    let part = Packing::of(&tensor)
                        .map(|(_, bytes, factor)| factor.filter(|_| stored != name).unwrap_or(bytes));
                    part.unwrap_or(tensor).request(Site::here("convert")).wait()
                });
                converted.map_err(|cause| about(name, cause))?
            };
            Ok(Cow::Owned(data.bytes().to_vec()))
        };
        safetensors::write_each(path, &specs, metadata, &fetch)
    }
}
