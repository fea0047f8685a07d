//! The [safetensors](https://huggingface.co/docs/safetensors) format, in which PyTorch and others exchange weights.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use safetensors::Dtype;
use serde_json::Value;
use serde_json::value::RawValue;

use super::FileLibrary;
use super::element::ElementType;
use super::header::{Header, MAX_TENSORS, Metadatum, about};
pub(crate) use super::packing::TENSORS_KEY as QUANTIZED_KEY;
use super::packing::{self, Packing, Packings, factor_name};
use super::section::Section;
use super::shard::Shard;
use super::stored::Stored;
use crate::actors::Pending;
use crate::devices::HostBuffer;
use crate::error::{Site, ensure, error};
use crate::ops::{Dims, Spec};
use crate::{DType, Device, Error, Result, Tensor};

const METADATA: &str = "__metadata__";
/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 8] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I8, Dtype::I8),
    (DType::U8, Dtype::U8),
    (DType::Bool, Dtype::BOOL),
];

/// Reads every tensor in a file onto a device. A [`FileLibrary`] reads only those that are asked for.
///
/// # Errors
///
/// Names the file and the cause, if it is missing, cut off or of another format, or has a tensor that cannot be read.
#[track_caller]
pub fn load(path: impl AsRef<Path>, device: Device) -> Result<BTreeMap<String, Tensor>> {
    FileLibrary::open(path, device)?.all_tensors()
}

/// Writes tensors to a file, quantized ones as they are packed. It is written beside `path`, flushed to disk and then
/// renamed, so a failure leaves any earlier file whole.
#[track_caller]
pub fn save(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let path = path.as_ref();
    write(path, &Snapshot::of(tensors, Site::here("save")).map_err(|cause| Error::file(path, cause))?.wait()?)
}

/// The library's own reader does not say which tensor is at fault.
pub(super) fn header(file: &Section) -> Result<Header> {
    #[derive(serde::Deserialize)]
    struct Listed {
        dtype: String,
        shape: Vec<usize>,
        data_offsets: [usize; 2],
    }

    let invalid = |cause: &dyn std::fmt::Display| error!(File, "not a valid safetensors file: {cause}");
    let cut = || error!(File, "the file is cut off: its {} bytes end within the header", file.len());
    let len = u64::from_le_bytes(file.bytes(0..8)?.try_into().map_err(|_| cut())?);
    let len = (len <= MAX_HEADER).then_some(len as usize);
    let len = len.ok_or_else(|| invalid(&"it starts with neither the length of a header, up to 100 MB, nor `GGUF`"))?;
    if 8 + len > file.len() {
        return Err(cut());
    }
    let text = file.bytes(8..8 + len)?;
    let mut entries: BTreeMap<String, &RawValue> = serde_json::from_slice(&text).map_err(|cause| invalid(&cause))?;
    ensure!(entries.len() <= MAX_TENSORS, File, "it has more tensors than the limit of {MAX_TENSORS}");
    let metadata = entries.remove(METADATA).map_or(Ok(None), |text| serde_json::from_str(text.get()));
    let mut metadata: HashMap<String, String> = metadata.map_err(|cause| invalid(&cause))?.unwrap_or_default();
    let mut header = Header { packings: packing::take_from(&mut metadata)?, ..Header::default() };
    header.metadata.extend(metadata.into_iter().map(|(key, text)| (key, Metadatum::Decoded(text.into()))));

    let stored = |entry: &RawValue| {
        let Listed { dtype, shape, data_offsets: [start, end] } =
            serde_json::from_str(entry.get()).map_err(|cause| error!(File, "{cause}"))?;
        let element = ElementType::named(&dtype.to_lowercase());
        let dims = Dims::checked(&shape)?;
        let bytes = element.bytes(dims.elements()).unwrap_or(end.saturating_sub(start));
        let fits = end.checked_sub(start) == Some(bytes);
        ensure!(fits, File, "{shape:?} in {dtype:?} takes {bytes} bytes, not those from {start} to {end}");
        Ok(Stored::dense(element, dims, start.saturating_add(8 + len), bytes))
    };
    for (name, entry) in entries {
        let stored = stored(entry).map_err(|cause| about(&name, &cause))?;
        header.stored.insert(name, stored);
    }
    header.check_extents(file)?;
    let listed = 8 + len + header.stored.values().map(|stored| stored.bytes).sum::<usize>();
    ensure!(listed == file.len(), File, "the file is padded: its header lists {listed} of its {} bytes", file.len());
    Ok(header)
}

/// What a file holds, in host memory. Quantized tensors are their bytes, and entries in the metadata.
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, (Spec, HostBuffer)>,
    pub metadata: HashMap<String, String>,
}

impl Contents {
    #[track_caller]
    pub(crate) fn into_tensors(mut self, device: Device) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for (name, (spec, data)) in self.tensors {
            tensors.insert(name, Tensor::from_host(data, spec, device));
        }
        for (name, packing) in packing::take_from(&mut self.metadata)? {
            let factor = packing.scheme.has_factor().then(|| tensors.remove(&factor_name(&name))).flatten();
            let tensor = packing.assemble(tensors.remove(&name), factor).map_err(|cause| about(&name, &cause))?;
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }
}

pub(crate) fn read(path: &Path) -> Result<Contents> {
    let shard = Shard::open(path)?;
    let Header { stored, packings, metadata, .. } = &shard.header;
    let tensors = stored.keys().map(|name| Ok((name.clone(), shard.read(name)?)));
    let texts = metadata.iter().filter_map(|(key, value)| match value {
        Metadatum::Decoded(Value::String(text)) => Some((key.clone(), text.clone())),
        _ => None,
    });
    let metadata = texts.chain(packing::to_metadata(packings)).collect();
    Ok(Contents { tensors: tensors.collect::<Result<_>>()?, metadata })
}

/// Adds what is to be stored under a name, unless that is taken.
pub(super) fn add<T>(all: &mut BTreeMap<String, T>, name: String, stored: T) -> Result<()> {
    ensure!(name != METADATA && !all.contains_key(&name), Invalid, "the format reserves the name {name:?}");
    all.insert(name, stored);
    Ok(())
}

/// The values that some tensors have now, on their way to the host.
pub(crate) struct Snapshot(BTreeMap<String, (Spec, Pending<HostBuffer>)>, Packings);

impl Snapshot {
    pub(crate) fn of(tensors: &BTreeMap<String, Tensor>, site: Site) -> Result<Self> {
        let (mut all, mut packings) = (BTreeMap::new(), Packings::new());
        let mut store = |name: String, tensor: &Tensor| {
            add(&mut all, name, (tensor.spec(), tensor.forced_if_stored().request(site)))
        };
        for (name, tensor) in tensors {
            let Some((packing, bytes, factor)) = Packing::of(tensor) else {
                store(name.clone(), tensor)?;
                continue;
            };
            store(name.clone(), &bytes)?;
            factor.map(|factor| store(factor_name(name), &factor)).transpose()?;
            packings.insert(name.clone(), packing);
        }
        Ok(Self(all, packings))
    }

    pub(crate) fn wait(self) -> Result<Contents> {
        let tensors = self.0.into_iter().map(|(name, (spec, data))| Ok((name, (spec, data.wait()?))));
        Ok(Contents { tensors: tensors.collect::<Result<_>>()?, metadata: metadata(&self.1) })
    }
}

pub(super) fn metadata(packings: &Packings) -> HashMap<String, String> {
    [("format".into(), "pt".into())].into_iter().chain(packing::to_metadata(packings)).collect()
}

pub(crate) fn write(path: &Path, Contents { tensors, metadata }: &Contents) -> Result<()> {
    let specs = tensors.iter().map(|(name, (spec, _))| (name.clone(), *spec)).collect();
    write_each(path, &specs, metadata.clone(), &|name| Ok(Cow::Borrowed(tensors[name].1.bytes())))
}

type Fetch<'a, 'b> = &'a dyn Fn(&str) -> Result<Cow<'b, [u8]>>;

/// Writes a file whose tensors are fetched one at a time.
pub(super) fn write_each(
    path: &Path,
    specs: &BTreeMap<String, Spec>,
    metadata: HashMap<String, String>,
    fetch: Fetch,
) -> Result<()> {
    struct Due<'a, 'b>(&'a str, &'a Spec, Fetch<'a, 'b>, &'a RefCell<Option<Error>>);

    impl safetensors::View for Due<'_, '_> {
        fn dtype(&self) -> Dtype {
            DTYPES.iter().find(|(dtype, _)| *dtype == self.1.dtype).expect("every dtype is listed").1
        }

        fn shape(&self) -> &[usize] {
            &self.1.shape
        }

        /// It has no way to fail, so the first error is kept aside, and the rest is skipped.
        fn data(&self) -> Cow<'_, [u8]> {
            let mut failure = self.3.borrow_mut();
            let fetched = failure.is_none().then(|| self.2(self.0).map_err(|error| *failure = Some(error)));
            fetched.and_then(Result::ok).unwrap_or_default()
        }

        fn data_len(&self) -> usize {
            self.1.bytes()
        }
    }

    let failure = RefCell::new(None);
    let written = super::file::replace(path, |draft| {
        let tensors = specs.iter().map(|(name, spec)| (name, Due(name, spec, fetch, &failure)));
        safetensors::serialize_to_file(tensors, Some(metadata), draft)?;
        failure.borrow().clone().map_or(Ok(()), |error| Err(error.into()))
    });
    failure.take().map_or(written, Err)
}
