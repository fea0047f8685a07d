//! The tensors in a file: their types, and their values, which may be in other files.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use prost::bytes::Bytes;

use super::array::{Array, MAX_RANK};
use super::errors::{in_file, invalid, require};
use super::proto;
use crate::library::ModelFiles;
use crate::{DType, Device, Element, Result, Scalar, Tensor, bf16, f16};

/// ONNX's types of element, from the number 1 on: a name, the bits in one, and the dtype that it is read as.
const TYPES: [(&str, usize, Option<DType>); 28] = [
    ("f32", 32, Some(DType::F32)),
    ("u8", 8, Some(DType::U8)),
    ("i8", 8, Some(DType::I8)),
    ("u16", 16, None),
    ("i16", 16, None),
    ("i32", 32, Some(DType::I32)),
    ("i64", 64, Some(DType::I64)),
    ("string", 0, None),
    ("bool", 8, Some(DType::Bool)),
    ("f16", 16, Some(DType::F16)),
    ("f64", 64, None),
    ("u32", 32, None),
    ("u64", 64, None),
    ("complex64", 64, None),
    ("complex128", 128, None),
    ("bf16", 16, Some(DType::BF16)),
    ("f8_e4m3fn", 8, None),
    ("f8_e4m3fnuz", 8, None),
    ("f8_e5m2", 8, None),
    ("f8_e5m2fnuz", 8, None),
    ("u4", 4, Some(DType::U8)),
    ("i4", 4, Some(DType::I8)),
    ("f4_e2m1", 4, None),
    ("f8_e8m0", 8, None),
    ("u2", 2, None),
    ("i2", 2, None),
    ("f6_e2m3", 6, None),
    ("f6_e3m2", 6, None),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ElementType {
    pub name: &'static str,
    pub bits: usize,
    pub read_as: Option<DType>,
}

impl ElementType {
    pub(super) fn numbered(number: impl Into<i64>) -> Self {
        let known = usize::try_from(number.into()).ok().and_then(|number| TYPES.get(number.checked_sub(1)?));
        let &(name, bits, read_as) = known.unwrap_or(&("unknown", 0, None));
        Self { name, bits, read_as }
    }

    /// The dtype that is exactly this type.
    pub(super) fn dtype(self) -> Option<DType> {
        self.read_as.filter(|_| self.bits >= 8)
    }

    pub(super) fn bytes(self, elements: usize) -> usize {
        (elements * self.bits).div_ceil(8)
    }

    pub(super) fn refusal(self) -> String {
        format!("the dtype {}", self.name)
    }
}

pub(super) fn shape_of(tensor: &proto::Tensor) -> Result<Vec<usize>> {
    let dims = &tensor.dims;
    require!(dims.len() <= MAX_RANK, Shape, "it has {} dimensions, past the limit of {MAX_RANK}", dims.len());
    let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
    let can_be = |shape: &Vec<usize>| shape.iter().try_fold(256usize, |n, &size| n.checked_mul(size.max(1))).is_some();
    shape.filter(can_be).ok_or_else(|| invalid(format!("its shape {dims:?} is not possible")))
}

/// A tensor's values, little-endian, and known to fill its shape.
#[derive(Clone)]
pub(super) struct Data {
    pub element: ElementType,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Data {
    fn elements<T, const N: usize>(&self, convert: impl Fn([u8; N]) -> T) -> Vec<T> {
        self.bytes.as_chunks().0.iter().map(|&bytes| convert(bytes)).collect()
    }

    /// Gives the values to `take`, as the dtype that they are read as.
    fn decoded<S: Sink>(&self, take: S) -> Result<S::Output> {
        let count = self.shape.iter().product();
        // Each 4-bit value is moved to the top of a byte, from where a shift extends its sign.
        let nibbles = || self.bytes.iter().flat_map(|byte| [byte << 4, byte & 0xf0]).take(count);
        Ok(match (self.element.read_as, self.element.bits) {
            (Some(DType::U8), 4) => take.values(nibbles().map(|value| value >> 4).collect()),
            (Some(DType::I8), 4) => take.values(nibbles().map(|value| value as i8 >> 4).collect()),
            (Some(DType::F32), _) => take.values(self.elements(f32::from_le_bytes)),
            (Some(DType::F16), _) => take.values(self.elements(f16::from_le_bytes)),
            (Some(DType::BF16), _) => take.values(self.elements(bf16::from_le_bytes)),
            (Some(DType::I64), _) => take.values(self.elements(i64::from_le_bytes)),
            (Some(DType::I32), _) => take.values(self.elements(i32::from_le_bytes)),
            (Some(DType::I8), _) => take.values(self.elements(i8::from_le_bytes)),
            (Some(DType::U8), _) => take.values(self.bytes.to_vec()),
            (Some(DType::Bool), _) => take.values(self.elements(|[byte]| byte != 0)),
            (None, _) => return Err(invalid(format!("Consort lacks {}", self.element.refusal()))),
        })
    }

    pub(super) fn to_tensor(&self, device: Device) -> Result<Tensor> {
        let tensor = self.decoded((&self.shape[..], device))?;
        tensor.check().map(|()| tensor)
    }

    pub(super) fn to_array(&self) -> Result<Array> {
        self.decoded(&self.shape[..])
    }
}

/// What values of any dtype can become.
trait Sink {
    type Output;

    fn values<T: Element>(self, values: Vec<T>) -> Self::Output;
}

impl Sink for (&[usize], Device) {
    type Output = Tensor;

    fn values<T: Element>(self, values: Vec<T>) -> Tensor {
        Tensor::from_vec(values, self.0, self.1)
    }
}

impl Sink for &[usize] {
    type Output = Array;

    fn values<T: Element>(self, values: Vec<T>) -> Array {
        Array::new(T::DTYPE, self, values.into_iter().map(Into::<Scalar>::into))
    }
}

/// Reads the tensors of one ONNX file.
#[derive(Clone, Debug)]
pub(super) struct Reader {
    pub files: ModelFiles,
    pub path: PathBuf,
}

impl Reader {
    pub(super) fn read(&self, tensor: &proto::Tensor) -> Result<Data> {
        let read = || {
            let element = ElementType::numbered(tensor.data_type);
            require!(element.read_as.is_some(), DType, "Consort lacks {}", element.refusal());
            require!(tensor.segment.is_none(), Invalid, "tensors in segments are not supported");
            let shape = shape_of(tensor)?;
            let size = element.bytes(shape.iter().product());
            let bytes = match &tensor.raw_data {
                _ if tensor.data_location == proto::Tensor::EXTERNAL => self.external(tensor, size)?,
                Some(bytes) if !bytes.is_empty() => bytes.clone(),
                _ => unpacked(tensor, element, size)?,
            };
            let found = bytes.len();
            require!(found == size, File, "it has {found} bytes, but {} {shape:?} takes {size}", element.name);
            Ok(Data { element, shape, bytes })
        };
        read().map_err(|cause| invalid(format!("tensor {:?}: {cause}", tensor.name)))
    }

    fn external(&self, tensor: &proto::Tensor, size: usize) -> Result<Bytes> {
        let entry = |key| proto::entry(&tensor.external_data, key);
        let number = |key| {
            let parsed = |text: &str| text.parse::<u64>().map_err(|_| invalid(format!("its {key} is {text:?}")));
            entry(key).map(parsed).transpose()
        };
        let path = self.locate(entry("location").ok_or_else(|| invalid("its external data has no location"))?)?;
        let start = number("offset")?.unwrap_or(0);
        let length = number("length")?.unwrap_or(size as u64);
        require!(length == size as u64, File, "its external data has {length} bytes, but its shape takes {size}");
        let read = || -> std::io::Result<Option<Vec<u8>>> {
            let mut file = File::open(&path)?;
            if file.metadata()?.len() < start.saturating_add(length) {
                return Ok(None);
            }
            let mut bytes = Vec::new();
            bytes.try_reserve_exact(size)?;
            file.seek(SeekFrom::Start(start))?;
            file.take(length).read_to_end(&mut bytes)?;
            Ok(Some(bytes))
        };
        let bytes = read().map_err(|cause| in_file(&path, cause))?;
        bytes
            .map(Bytes::from)
            .ok_or_else(|| in_file(&path, format!("it is cut off: it lacks {length} bytes at {start}")))
    }

    /// Finds or fetches a file of external data, which must be in the ONNX file's folder or below it.
    fn locate(&self, location: &str) -> Result<PathBuf> {
        let outside = || invalid(format!("its external data {location:?} is outside the model's folder"));
        let is_downward = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if location.is_empty() || !Path::new(location).components().all(is_downward) {
            return Err(outside());
        }
        let folder = self.path.with_file_name("");
        let name = folder.strip_prefix(self.files.path()).unwrap_or(&folder).join(location);
        let path = self.files.file(&name.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/"));
        let path = path.map_err(|cause| invalid(format!("its external data must be kept with it: {cause}")))?;
        let real = |path: &Path| std::fs::canonicalize(path).map_err(|cause| in_file(path, cause));
        let target = real(&path)?;
        // In the hub's cache both files are links, which lead into one other folder.
        let is_beside_model = target.parent() == real(&self.path)?.parent();
        if !is_beside_model && !target.starts_with(real(&folder.join("."))?) {
            return Err(outside());
        }
        require!(target.is_file(), File, "its external data {location:?} is not a regular file");
        Ok(target)
    }
}

/// Values that are stored as a list of numbers. It stops once there are more than `size` bytes.
fn unpacked(tensor: &proto::Tensor, element: ElementType, size: usize) -> Result<Bytes> {
    let lists = match element.read_as {
        Some(DType::F32) => return Ok(tensor.float_data.concat().into()),
        Some(DType::I64) => &tensor.int64_data,
        _ => &tensor.int32_data,
    };
    let mut bytes = Vec::new();
    for mut list in lists.iter().map(|list| &list[..]) {
        while !list.is_empty() && bytes.len() <= size {
            let number = prost::decode_length_delimiter(&mut list).map_err(|_| invalid("its values are damaged"))?;
            bytes.extend_from_slice(&(number as u64).to_le_bytes()[..element.bytes(1)]);
        }
    }
    Ok(bytes.into())
}
