//! The two layouts of `torch.save`. Each has a pickle whose tensors are views of storages, which lie outside it.
//!
//! Since PyTorch 1.6 the file is a zip archive with a member for the pickle and one for each storage. Before, it was
//! five pickles and then the storages, one after another.

use std::collections::HashMap;
use std::io::Read;

use super::archive::Members;
use super::globals::Global;
use super::pickle::{Kind, Value};
use super::state::{self, Pickle, State, Tensor, View};
use crate::Result;
use crate::devices::Block;
use crate::error::{ensure, error};
use crate::library::element::ElementType;
use crate::library::header::{Header, Metadatum, about};
use crate::library::section::{Section, read_failed};
use crate::library::stored::{Extent, Stored};
use crate::ops::Dims;

/// The number that the first pickle of the older layout holds.
const MAGIC: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_PICKLE: usize = 256 << 20;
/// The older layout does not say where its pickles end, so this much is read, and then more until they fit.
const FIRST_GUESS: usize = 1 << 20;

fn check_pickle_size(len: usize) -> Result<()> {
    ensure!(len <= MAX_PICKLE, File, "its pickle is larger than the limit of {} MiB", MAX_PICKLE >> 20);
    Ok(())
}

/// The folder in the archive that has the pickle, with its slash.
pub(super) fn root(members: &Members) -> Option<&str> {
    let folders = members.keys().filter_map(|name| name.strip_suffix("data.pkl"));
    folders.filter(|folder| folder.is_empty() || folder.ends_with('/')).min_by_key(|folder| folder.len())
}

pub(super) fn zipped(file: &Section, members: &Members, root: &str, stem: &str) -> Result<Header> {
    let member = |name: &str| members.get(&format!("{root}{name}"));
    let is_script = member("constants.pkl").is_some();
    ensure!(!is_script, File, "it is a TorchScript program, which is never run; save the model's `state_dict()`");
    let mut order = String::new();
    if let Some(extent) = member("byteorder") {
        extent.reader(file).take(16).read_to_string(&mut order).map_err(|cause| error!(File, "byteorder: {cause}"))?;
        ensure!(order == "little" || order == "big", File, "its byte order, {order:?}, is unknown");
    }
    let extent = member("data.pkl").expect("the root was found by it");
    check_pickle_size(extent.len())?;
    let mut bytes = Block::new(extent.len())?;
    extent.reader(file).read_exact(bytes.bytes_mut()).map_err(read_failed)?;
    let pickle = Pickle::read(&mut bytes.bytes(), Global::resolve)?;
    // PyTorch can be told to write no checksums, and never checks them, so only another archiver's can be relied on.
    let storage = |key: &str| {
        member(&format!("data/{key}")).map(|extent| Extent { crc: extent.inflated.and(extent.crc), ..extent.clone() })
    };
    assemble(state::read(&pickle, stem)?, order == "big", storage)
}

pub(super) fn legacy(file: &Section, stem: &str) -> Result<Header> {
    let mut guess = FIRST_GUESS;
    loop {
        let start = file.bytes(0..guess)?;
        let mut rest = &start[..];
        match legacy_pickles(&mut rest) {
            Ok([pickle, keys]) => {
                let extents = legacy_storages(file, start.len() - rest.len(), &pickle, &keys)?;
                return assemble(state::read(&pickle, stem)?, false, |key| extents.get(key).cloned());
            }
            Err(_) if rest.is_empty() && guess < file.len() => guess *= 4,
            Err(refusal) => return Err(refusal),
        }
        check_pickle_size(guess)?;
    }
}

/// The pickle of what was saved, and that of the storages' keys.
fn legacy_pickles<'a>(input: &mut &'a [u8]) -> Result<[Pickle<'a>; 2]> {
    let mut next = || Pickle::read(input, Global::resolve);
    ensure!(matches!(next()?.root, Value::Long(MAGIC)), File, "it is a pickle, but `torch.save` did not write it");
    ensure!(matches!(next()?.root, Value::Int(1001)), File, "it is of an unknown version of `torch.save`");
    // The description of the system does not matter: storages are little-endian from any.
    next()?;
    Ok([next()?, next()?])
}

/// The place of each storage. They follow one another from byte `next` on, each after the count of its elements.
fn legacy_storages<'a>(
    file: &Section,
    mut next: usize,
    pickle: &Pickle<'a>,
    keys: &Pickle<'a>,
) -> Result<HashMap<&'a str, Extent>> {
    let invalid = || error!(File, "its list of storages is invalid");
    let storages = pickle.persistent_ids().filter_map(|id| state::storage(pickle, id));
    let widths: HashMap<_, _> = storages.map(|storage| (storage.key, storage.dtype.width)).collect();
    let mut extents = HashMap::new();
    for key in keys.items(keys.root, Kind::Sequence).ok_or_else(invalid)? {
        let key = state::storage_key(*key).ok_or_else(invalid)?;
        let width = widths.get(key).ok_or_else(invalid)?;
        let cut = || error!(File, "the file is cut off: it ends within storage {key:?}");
        let count = u64::from_le_bytes(file.bytes(next..next + 8)?.try_into().map_err(|_| cut())?);
        let len = usize::try_from(count).unwrap_or(usize::MAX).saturating_mul(*width);
        let extent = Extent::plain(next + 8, len);
        next = Some(extent.range.end).filter(|&end| end <= file.len()).ok_or_else(cut)?;
        extents.insert(key, extent);
    }
    Ok(extents)
}

/// Joins each view to the place of its storage in the file.
fn assemble(state: State, big_endian: bool, find: impl Fn(&str) -> Option<Extent>) -> Result<Header> {
    let mut header = Header::default();
    let join = |view: &View| -> Result<Stored> {
        let key = view.storage.key;
        let extent = find(key).ok_or_else(|| error!(File, "its storage, {key:?}, is not in the file"))?;
        Ok(Stored { big_endian, ..place(view, extent)? })
    };
    for (name, tensor) in state.tensors {
        let stored = match tensor {
            Tensor::View(view) => join(&view).map_err(|cause| about(&name, &cause))?,
            Tensor::Array(stored) => *stored,
        };
        header.add(&name, stored)?;
    }
    header.metadata.extend(state.plain.into_iter().map(|(key, value)| (key, Metadatum::Decoded(value))));
    Ok(header)
}

fn place(view: &View, extent: Extent) -> Result<Stored> {
    let View { storage, dtype, sizes, strides, offset } = view;
    let claimed = storage.elements.saturating_mul(storage.dtype.width);
    ensure!(claimed == extent.len(), File, "its storage has {} bytes, and should have {claimed}", extent.len());
    let shape = Dims::checked(sizes)?;
    let dense = Stored::dense(ElementType::named(dtype.name), shape, 0, shape.elements() * dtype.width);
    if shape.elements() == 0 {
        return Ok(dense);
    }
    // The stride of a dimension of one element means nothing, and may be any number.
    let strides: Dims = sizes.iter().zip(strides).map(|(&size, &stride)| if size > 1 { stride } else { 0 }).collect();
    let offset = offset.saturating_add(storage.offset);
    let reaches = sizes.iter().zip(strides.iter()).map(|(size, stride)| stride.saturating_mul(size - 1));
    let room = extent.len() / dtype.width;
    ensure!(
        reaches.fold(offset, usize::saturating_add) < room,
        File,
        "{sizes:?} with strides {strides:?} and offset {offset} passes the end of its storage of {room} elements"
    );
    Ok(Stored { extent, offset: offset * dtype.width, strides: Some(strides), ..dense })
}
