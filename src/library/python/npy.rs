//! NumPy's `.npy`, which is a header in Python's syntax and then the elements, and `.npz`, which is a zip of those.

use std::io::Read;

use serde::Deserialize;
use serde_json::Value;

use super::archive::Members;
use crate::Result;
use crate::error::{ensure, error};
use crate::library::element::ElementType;
use crate::library::header::{Header, about};
use crate::library::section::Section;
use crate::library::stored::{Extent, Stored};
use crate::ops::{Dims, Layout};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER: usize = 10_000;
/// The replacements that turn a header into JSON, in order. Python 2 wrote an `L` after each size.
const AS_JSON: [(&str, &str); 10] = [
    ("'", "\""),
    ("True", "true"),
    ("False", "false"),
    ("(", "["),
    (")", "]"),
    ("L,", ","),
    ("L]", "]"),
    (", ", ","),
    (",]", "]"),
    (",}", "}"),
];
/// The type of arrays whose data is a pickle.
const OBJECT: &str = "object";

pub(super) fn single(file: &Section, name: &str) -> Result<Header> {
    let stored = array(file, Extent::plain(0, file.len()))?;
    let is_pickle = stored.element.to_string() == OBJECT;
    ensure!(!is_pickle, File, "its dtype is `object`: it is a pickle of Python objects, which is never run");
    let mut header = Header::default();
    header.add(name, stored).map(|()| header)
}

pub(super) fn archive(file: &Section, members: &Members) -> Result<Header> {
    let mut header = Header::default();
    // macOS adds a folder of twins to the archives that it makes.
    for (member, extent) in members.iter().filter(|(member, _)| !member.starts_with("__MACOSX/")) {
        let name = member.strip_suffix(".npy").ok_or_else(|| {
            error!(File, "its archive has no data.pkl, as `torch.save` writes, and {member:?} is not a NumPy array")
        })?;
        header.add(name, array(file, extent.clone()).map_err(|cause| about(name, &cause))?)?;
    }
    Ok(header)
}

fn array(file: &Section, extent: Extent) -> Result<Stored> {
    let (text, offset) = header_text(extent.reader(file))?;
    let (descr, is_fortran, sizes) =
        fields(&text).ok_or_else(|| error!(File, "its NumPy header is invalid: {:?}", text.trim_end()))?;
    place(&descr, is_fortran, &sizes, extent, offset)
}

/// An array whose elements fill an extent from `offset` on.
pub(super) fn place(descr: &str, is_fortran: bool, sizes: &[usize], extent: Extent, offset: usize) -> Result<Stored> {
    let shape = Dims::checked(sizes)?;
    let element = element_type(descr);
    let present = extent.len() - offset;
    let bytes = element.bytes(shape.elements()).unwrap_or(present);
    ensure!(bytes <= present, File, "the file is cut off: {sizes:?} in {element} takes {bytes} bytes, not {present}");
    ensure!(bytes == present, File, "the file goes on after the {bytes} bytes of {sizes:?} in {element}");
    let reversed = |dims: Dims| dims.iter().rev().copied().collect::<Dims>();
    let strides = (is_fortran && bytes > 0).then(|| reversed(Layout::dense(reversed(shape)).strides));
    let big_endian = descr.starts_with('>');
    Ok(Stored { big_endian, extent, offset, strides, ..Stored::dense(element, shape, 0, bytes) })
}

/// The header, and where the elements start.
fn header_text(mut source: impl Read) -> Result<(String, usize)> {
    let mut read = |len: usize| {
        let mut bytes = vec![0; len];
        let cut = |cause| error!(File, "the file is cut off or damaged within its header: {cause}");
        source.read_exact(&mut bytes).map(|()| bytes).map_err(cut)
    };
    ensure!(read(MAGIC.len())? == MAGIC, File, "it is not a NumPy array");
    let version = read(2)?[0];
    ensure!((1..=3).contains(&version), File, "it is .npy of version {version}; only 1 to 3 are read");
    let width = if version == 1 { 2 } else { 4 };
    let len = read(width)?.iter().rev().fold(0, |len, &byte| len << 8 | usize::from(byte));
    ensure!(len <= MAX_HEADER, File, "its header of {len} bytes is larger than the limit of {MAX_HEADER}");
    Ok((String::from_utf8_lossy(&read(len)?).into_owned(), MAGIC.len() + 2 + width + len))
}

/// The type's description, whether the order is Fortran's, and the shape.
fn fields(text: &str) -> Option<(String, bool, Vec<usize>)> {
    // Only a record's type is a list. Its fields are not needed, and their names can be any text.
    let without_fields = match text.split_once('[') {
        Some((before, rest)) => format!("{before}[]{}", rest.rsplit_once(']')?.1),
        None => text.into(),
    };
    let literal = without_fields.split_whitespace().collect::<Vec<_>>().join(" ");
    let json = AS_JSON.iter().fold(literal, |text, (python, json)| text.replace(python, json));
    let header: Value = serde_json::from_str(&json).ok()?;
    let descr = if header["descr"].is_array() { "|V" } else { header["descr"].as_str()? };
    let sizes = Vec::deserialize(&header["shape"]).ok()?;
    Some((descr.into(), header["fortran_order"].as_bool()?, sizes))
}

/// The type for a description such as `<f4`: a byte order, a letter for the kind, and a size in bytes.
fn element_type(descr: &str) -> ElementType {
    let mut rest = descr.trim_start_matches(['<', '>', '|', '=']).chars();
    let kind = rest.next();
    let bits = rest.as_str().parse::<u16>().ok().map(|bytes| u32::from(bytes) * 8);
    let unreadable = |name: &str| ElementType::Unreadable(name.into());
    match (kind, bits) {
        (Some('b'), Some(8)) => ElementType::named("bool"),
        (Some(kind @ ('f' | 'i' | 'u' | 'c')), Some(bits)) => ElementType::named(&format!("{kind}{bits}")),
        (Some('O'), _) => unreadable(OBJECT),
        (Some('U'), _) => unreadable("str"),
        (Some('S'), _) => unreadable("bytes"),
        (Some('V'), _) => unreadable("record"),
        (Some('M'), _) => unreadable("datetime64"),
        (Some('m'), _) => unreadable("timedelta64"),
        _ => unreadable(descr),
    }
}
