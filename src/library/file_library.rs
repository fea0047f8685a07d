//! A library over weight files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::ser::SerializeStruct;
use serde_json::Value;

use super::element::ElementType;
use super::shard::Shard;
use super::stored::Stored;
use super::{Answer, ModelFiles, Query, TensorLibrary, index, parts};
use crate::devices::HostBuffer;
use crate::error::error;
use crate::ops::Spec;
use crate::{DType, Device, Error, Result, Scheme, Tensor, get_client};

/// What a file says of a tensor.
///
/// In JSON, a tensor of a type that Consort lacks has that type's name as its `dtype`, and one more key, `read_as`,
/// which is null if it cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Its path.
    pub name: String,
    /// The shape of its values, however they are packed.
    pub shape: Vec<usize>,
    /// The dtype that it is read into. `F32` if it is quantized, or cannot be read.
    pub dtype: DType,
    /// How it is quantized.
    pub scheme: Option<Scheme>,
    /// Its size in the file, before any compression.
    pub bytes: usize,
    /// The name of its type in the file, such as `f64` or `iq2_xxs`, if Consort lacks that type.
    pub foreign: Option<String>,
    /// False if its type has no counterpart in Consort, so that reading it is an error.
    pub readable: bool,
}

impl serde::Serialize for TensorInfo {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("TensorInfo", 5 + usize::from(self.foreign.is_some()))?;
        fields.serialize_field("name", &self.name)?;
        fields.serialize_field("shape", &self.shape)?;
        match &self.foreign {
            None => fields.serialize_field("dtype", &self.dtype)?,
            Some(foreign) => {
                fields.serialize_field("dtype", foreign)?;
                fields.serialize_field("read_as", &self.readable.then_some(self.dtype))?;
            }
        }
        fields.serialize_field("scheme", &self.scheme)?;
        fields.serialize_field("bytes", &self.bytes)?;
        fields.end()
    }
}

/// The tensors of a weights file, or of several shards, by their names as paths.
///
/// The formats are safetensors and GGUF; and, with the cargo feature `python-formats`, which `cli` includes, the files
/// of `torch.save`, `.npy` and `.npz`. No code in a pickle is ever run.
///
/// Opening reads and checks only the headers. A query copies one tensor to the library's device, off the executor's
/// threads; quantized ones stay packed. Nothing is cached, and a tensor does not need the file afterwards.
///
/// ```no_run
/// use consort::library::FileLibrary;
///
/// let library = FileLibrary::find("HuggingFaceTB/SmolLM2-135M-Instruct", consort::Device::default())?;
/// println!("{}", library.tensor("model.norm.weight")?);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct FileLibrary {
    pub(super) path: PathBuf,
    pub(super) shards: Vec<Arc<Shard>>,
    pub(super) homes: BTreeMap<String, Arc<Shard>>,
    device: Device,
    is_lazy: bool,
}

impl FileLibrary {
    /// Opens a weights file, any part of a split GGUF, the `.json` index of shards, or a model's folder.
    ///
    /// # Errors
    ///
    /// Names the file, the tensor and the cause, if a header cannot be true or a part is missing.
    pub fn open(path: impl AsRef<Path>, device: Device) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() { ModelFiles::folder(path).weights(device) } else { Self::open_file(path, false, device) }
    }

    /// With `whole_model`, a numbered shard of any format brings its fellows.
    pub(super) fn open_file(path: &Path, whole_model: bool, device: Device) -> Result<Self> {
        get_client(device)?;
        let index = index::is_index(path).then(|| index::read(path)).transpose()?;
        let open_listed = |(file, name): (PathBuf, &String)| match file.symlink_metadata() {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Err(index::missing_shard(path, name)),
            _ => Shard::open(&file),
        };
        let shards = match &index {
            Some(index) => {
                let files: BTreeMap<_, _> = index.values().map(|name| (path.with_file_name(name), name)).collect();
                files.into_iter().map(open_listed).collect::<Result<_>>()?
            }
            None => parts::open(path, whole_model)?,
        };
        let shards: Vec<_> = shards.into_iter().map(Arc::new).collect();
        let mut homes = BTreeMap::new();
        for (shard, name) in shards.iter().flat_map(|shard| shard.names().map(move |name| (shard, name))) {
            if let Some(other) = homes.insert(name.clone(), shard.clone()) {
                return Err(Error::file(&shard.path, format!("tensor {name:?}: it is in {:?} too", other.path)));
            }
        }
        if let Some((name, file)) = index.iter().flatten().find(|(name, _)| !homes.contains_key(*name)) {
            return Err(Error::file(path, format!("tensor {name:?}: it is not in {file:?}, where the index has it")));
        }
        Ok(Self { path: path.into(), shards, homes, device, is_lazy: false })
    }

    /// As [`open`](Self::open), or for a name on the Hugging Face hub; see [`ModelFiles::find`].
    pub fn find(source: impl AsRef<Path>, device: Device) -> Result<Self> {
        ModelFiles::find(source)?.weights(device)
    }

    /// Gives [lazy](Tensor::lazy) tensors, which are read when they are first used, so that a
    /// [partitioned](crate::train::DataParallel::partitioned) trainer can read a model straight into its pieces. The files
    /// must not change until then. Quantized tensors are still read at once.
    #[must_use]
    pub fn lazy(self) -> Self {
        Self { is_lazy: true, ..self }
    }

    /// A tensor that is read when it is used, if this library gives those.
    #[track_caller]
    fn unread(&self, name: &str) -> Option<Tensor> {
        let info = self.info(name).filter(|info| self.is_lazy && info.scheme.is_none() && info.readable)?;
        let (shard, device) = (self.homes[name].clone(), self.device);
        let read = move || shard.read(&info.name).map(|(spec, data)| Tensor::from_host(data, spec, device));
        Some(Tensor::lazy(&info.shape, info.dtype, device, read))
    }

    /// The file, or the index.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every tensor, in the order of their names.
    pub fn tensors(&self) -> impl Iterator<Item = TensorInfo> {
        self.homes.keys().filter_map(|name| self.info(name))
    }

    /// What the file says of one tensor.
    pub fn info(&self, name: &str) -> Option<TensorInfo> {
        let (packing, Stored { spec, element, bytes, .. }, factor) = self.homes.get(name)?.parts(name);
        Some(TensorInfo {
            name: name.into(),
            shape: packing.map_or_else(|| spec.shape.to_vec(), |packing| packing.shape.clone()),
            dtype: packing.map_or(spec.dtype, |_| DType::F32),
            scheme: packing.map(|packing| packing.scheme),
            bytes: bytes + factor.map_or(0, |factor| factor.bytes),
            foreign: (!matches!(element, ElementType::Own(_))).then(|| element.to_string()),
            readable: !matches!(element, ElementType::Unreadable(_)),
        })
    }

    /// Reads a tensor that must be there, on this thread.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let shard =
            self.homes.get(name).ok_or_else(|| Error::file(&self.path, format!("it has no tensor {name:?}")))?;
        match self.unread(name) {
            Some(tensor) => Ok(tensor),
            None => self.upload(shard, name, shard.fetch(name)?),
        }
    }

    /// Every [`tensor`](Self::tensor), by its name.
    #[track_caller]
    pub(super) fn all_tensors(&self) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for name in self.homes.keys() {
            tensors.insert(name.clone(), self.tensor(name)?);
        }
        Ok(tensors)
    }

    #[track_caller]
    fn upload(&self, shard: &Shard, name: &str, parts: [Option<(Spec, HostBuffer)>; 2]) -> Result<Tensor> {
        let mut tensors = [None, None];
        for (tensor, (spec, data)) in tensors.iter_mut().zip(parts.into_iter().flatten()) {
            *tensor = Some(Tensor::from_host(data, spec, self.device));
        }
        let tensor = match (shard.header.packings.get(name), tensors) {
            (Some(packing), [bytes, factor]) => packing.assemble(bytes, factor)?,
            (None, [tensor, _]) => tensor.ok_or_else(|| error!(File, "tensor {name:?} was not read"))?,
        };
        tensor.check().map(|()| tensor)
    }

    /// The keys of the metadata, in order.
    pub fn metadata_keys(&self) -> Vec<&str> {
        let keys = self.shards.iter().flat_map(|shard| shard.header.metadata.keys().map(String::as_str));
        keys.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// A value of the metadata, as a type of your choice or as a `serde_json::Value`. Those of safetensors are strings,
    /// which are read as JSON if another type is asked for. Those of `torch.save` are the plain data beside the tensors.
    ///
    /// # Errors
    ///
    /// If it is there, but is not a `T`.
    pub fn metadata<T: serde::de::DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some((shard, found)) = self.shards.iter().find_map(|x| Some((x, x.header.metadata.get(key)?))) else {
            return Ok(None);
        };
        let value: Value = shard.value(found)?;
        let as_json = |cause| value.as_str().and_then(|text| serde_json::from_str(text).ok()).ok_or(cause);
        let value = T::deserialize(&value).or_else(as_json);
        value.map(Some).map_err(|cause| Error::file(&shard.path, format!("metadata {key:?}: {cause}")))
    }
}

impl TensorLibrary for FileLibrary {
    fn query<'a>(&'a self, query: &'a Query) -> Answer<'a> {
        Box::pin(async {
            let Some((name, shard)) = query.key()?.path().and_then(|name| self.homes.get_key_value(&name)) else {
                return Ok(None);
            };
            if let Some(tensor) = self.unread(name) {
                return Ok(Some(tensor));
            }
            let (own, home) = (name.clone(), shard.clone());
            self.upload(shard, name, blocking::unblock(move || home.fetch(&own)).await?).map(Some)
        })
    }

    fn paths(&self) -> Vec<String> {
        self.homes.keys().cloned().collect()
    }
}

impl std::fmt::Debug for FileLibrary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "FileLibrary({:?}, {} tensors, {})", self.path, self.homes.len(), self.device)
    }
}
