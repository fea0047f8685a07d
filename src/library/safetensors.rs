//! The [safetensors](https://huggingface.co/docs/safetensors) format, in which PyTorch and others exchange weights.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::devices::Block;
use crate::error::Site;
use crate::ops::{Dims, Spec};
use crate::{DType, Device, Error, Result, Tensor, get_client};

const MAX_LINKS: usize = 40;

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

/// Reads every tensor in a file onto a device.
///
/// # Errors
///
/// Names the file and the cause, if it is missing, cut off or of another format, or has a dtype that Consort lacks.
#[track_caller]
pub fn load(path: impl AsRef<Path>, device: Device) -> Result<BTreeMap<String, Tensor>> {
    let path = path.as_ref();
    get_client(device)?;
    let bytes = fs::read(path).map_err(|cause| Error::file(path, cause))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|cause| Error::file(path, diagnose(&bytes, cause)))?;
    let mut tensors = BTreeMap::new();
    for (name, view) in file.iter() {
        let refuse = |cause: &str| Error::file(path, format!("tensor {name:?}: {cause}"));
        let dtype = DTYPES.iter().find(|(_, stored)| *stored == view.dtype()).map(|(dtype, _)| *dtype);
        let dtype = dtype.ok_or_else(|| refuse(&format!("dtype {} is not supported", view.dtype())))?;
        let shape = Dims::checked(view.shape()).map_err(|cause| refuse(cause.message()))?;
        let mut block = Block::new(view.data().len())?;
        block.bytes_mut().copy_from_slice(view.data());
        if dtype == DType::Bool {
            block.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        tensors.insert(name.to_owned(), Tensor::from_block(block, Spec { dtype, shape }, device));
    }
    Ok(tensors)
}

fn diagnose(bytes: &[u8], cause: SafeTensorError) -> String {
    use SafeTensorError::*;
    match cause {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer, not the weights; run `git lfs pull`".into()
        }
        _ if bytes.starts_with(b"PK\x03\x04") => {
            "this is a zip archive, as `torch.save` writes, not safetensors".into()
        }
        HeaderTooSmall | InvalidHeaderLength => {
            format!("the file is cut off: its {} bytes end within the header", bytes.len())
        }
        MetadataIncompleteBuffer => {
            format!("the file is cut off or padded: its {} bytes are not what its header lists", bytes.len())
        }
        cause => format!("not a valid safetensors file: {cause}"),
    }
}

/// The file that a rename should replace: not a link to it, and never a device or a pipe.
fn destination(path: &Path) -> Result<PathBuf, &'static str> {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let end = std::iter::successors(Some(path.to_owned()), follow).take(MAX_LINKS).last().unwrap_or_default();
    if fs::symlink_metadata(&end).is_ok_and(|existing| !existing.is_file()) {
        Err("it is not a regular file")
    } else {
        Ok(end)
    }
}

/// Writes tensors to a file. It is written beside `path`, flushed to disk and then renamed, so a failure leaves any
/// earlier file whole.
#[track_caller]
pub fn save(path: impl AsRef<Path>, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    let (path, site) = (path.as_ref(), Site::here("save"));
    if tensors.contains_key("__metadata__") {
        return Err(Error::file(path, "the format reserves the name \"__metadata__\""));
    }
    let requests: Vec<_> = tensors.values().map(|tensor| tensor.request(site)).collect();
    let data = requests.into_iter().map(|request| request.wait()).collect::<Result<Vec<_>>>()?;
    let write = || -> Result<(), Box<dyn std::error::Error>> {
        let mut views = Vec::new();
        for ((name, tensor), data) in tensors.iter().zip(&data) {
            let (_, dtype) = DTYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()).ok_or("unknown dtype")?;
            views.push((name, TensorView::new(*dtype, tensor.shape().to_vec(), data.bytes())?));
        }
        let path = &destination(path)?;
        let folder = path.parent().unwrap_or(path);
        let draft = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
        // The library writes a file that only its owner can read; ours gets the usual permissions.
        let permissions = fs::metadata(path).or_else(|_| draft.as_file().metadata())?.permissions();
        let draft = draft.into_temp_path();
        safetensors::serialize_to_file(views, Some(HashMap::from([("format".into(), "pt".into())])), &draft)?;
        File::options().write(true).open(&draft)?.sync_all()?;
        fs::set_permissions(&draft, permissions)?;
        Ok(draft.persist(path).map_err(|failure| failure.error)?)
    };
    write().map_err(|cause| Error::file(path, format!("cannot write it: {cause}")))
}
