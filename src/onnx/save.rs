//! Writing a model back to an ONNX file.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use super::data::ElementType;
use super::errors::in_file;
use super::file::{OnnxFile, tensors_mut};
use super::graph::Id;
use super::proto;
use crate::{DType, Element, Result, Tensor, bf16, f16};

/// With more bytes of weights than this, they are written to a file of their own.
const MAX_INLINE_BYTES: usize = 1 << 30;
/// Other runtimes map external data, which is quickest if each tensor starts a page.
const ALIGNMENT: usize = 4096;

/// An encoded model that lacks the values of its weights, and needs no other file.
pub(super) struct Skeleton(Bytes);

impl Skeleton {
    pub(super) fn new(file: &OnnxFile, weights: impl Iterator<Item = Id>) -> Result<Self> {
        let mut model = file.model.clone();
        let mut tensors = tensors_mut(&mut model);
        for id in weights {
            fill(tensors[id], None);
        }
        for tensor in tensors.into_iter().filter(|tensor| tensor.data_location == proto::Tensor::EXTERNAL) {
            fill(tensor, Some(file.reader.read(tensor)?.bytes));
        }
        Ok(Self(model.encode_to_vec().into()))
    }

    pub(super) fn save(&self, weights: Vec<(Id, Tensor)>, path: &Path) -> Result<()> {
        let unwritable = |cause: io::Error| in_file(path, format!("cannot write it: {cause}"));
        let mut model: proto::Model = proto::decode(self.0.clone())?;
        let mut tensors = tensors_mut(&mut model);
        let element = |tensor: &proto::Tensor| ElementType::numbered(tensor.data_type);
        let size: usize = weights.iter().map(|(id, weight)| element(tensors[*id]).bytes(weight.numel())).sum();
        let mut external = (size > MAX_INLINE_BYTES).then(|| draft_beside(path)).transpose().map_err(unwritable)?;
        let location = format!("{}.data", path.file_name().unwrap_or_default().to_string_lossy());
        let mut offset = 0;
        for (id, weight) in weights {
            let tensor = &mut *tensors[id];
            let mut bytes = encoded(&weight, element(tensor))?;
            let Some(external) = external.as_mut().filter(|_| bytes.len() >= ALIGNMENT) else {
                fill(tensor, Some(bytes.into()));
                continue;
            };
            let entries =
                [("location", location.clone()), ("offset", offset.to_string()), ("length", bytes.len().to_string())];
            tensor.external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
            tensor.data_location = proto::Tensor::EXTERNAL;
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
            external.write_all(&bytes).map_err(unwritable)?;
            offset += bytes.len();
        }
        let write = || -> io::Result<()> {
            let mut draft = draft_beside(path)?;
            draft.write_all(&model.encode_to_vec())?;
            draft.as_file().sync_all()?;
            if let Some(external) = external {
                external.as_file().sync_all()?;
                external.persist(path.with_file_name(location))?;
            }
            draft.persist(path)?;
            Ok(())
        };
        write().map_err(unwritable)
    }
}

fn draft_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    tempfile::Builder::new().make_in(path.with_file_name("."), |path| File::create_new(path))
}

/// Gives a tensor these values, in place of any that it had.
fn fill(tensor: &mut proto::Tensor, bytes: Option<Bytes>) {
    let proto::Tensor { dims, data_type, name, doc_string, metadata_props, .. } = std::mem::take(tensor);
    *tensor =
        proto::Tensor { dims, data_type, name, doc_string, metadata_props, raw_data: bytes, ..Default::default() };
}

fn encoded(weight: &Tensor, element: ElementType) -> Result<Vec<u8>> {
    fn bytes<T: Element, const N: usize>(weight: &Tensor, convert: impl Fn(T) -> [u8; N]) -> Result<Vec<u8>> {
        let values = weight.detach().dequantize().cast(T::DTYPE).read::<T>()?;
        Ok(values.iter().flat_map(|&value| convert(value)).collect())
    }
    let whole = match element.read_as {
        Some(DType::F16) => bytes(weight, f16::to_le_bytes),
        Some(DType::BF16) => bytes(weight, bf16::to_le_bytes),
        Some(DType::I64) => bytes(weight, i64::to_le_bytes),
        Some(DType::I32) => bytes(weight, i32::to_le_bytes),
        Some(DType::I8 | DType::U8 | DType::Bool) => bytes(weight, u8::to_le_bytes),
        Some(DType::F32) | None => bytes(weight, f32::to_le_bytes),
    }?;
    let paired = |pair: &[u8]| (pair[0] & 0xf) | pair.get(1).map_or(0, |high| high << 4);
    Ok(if element.bits == 4 { whole.chunks(2).map(paired).collect() } else { whole })
}
