//! The IDX format of MNIST and its relatives, gzipped or not. Only unsigned bytes, which they all use, are read.
//!
//! A file may hold up to 8 dimensions and 4 GiB of values. Memory grows with the data that is really there, not with
//! what a header claims.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use crate::error::{ensure, error};
use crate::ops::{Dims, MAX_RANK};
use crate::{Device, Error, Result, Tensor};

const MAX_VALUES: u64 = 4 << 30;
const UNSIGNED_BYTE: u8 = 0x08;

/// Reads a file as a `u8` tensor.
///
/// # Errors
///
/// Names the file and the cause, if it is missing, cut off, too long or of another format.
#[track_caller]
pub fn load(path: impl AsRef<Path>, device: Device) -> Result<Tensor> {
    let path = path.as_ref();
    let file = File::open(path).map_err(|cause| Error::file(path, cause))?;
    read(BufReader::new(file), device)
        .map_err(|cause| if cause.kind() == crate::ErrorKind::File { Error::file(path, cause) } else { cause })
}

/// As [`load`], from any source.
#[track_caller]
pub fn read(mut source: impl BufRead, device: Device) -> Result<Tensor> {
    // Browsers unpack downloads and leave the name, so the first bytes decide.
    let gzipped = source.fill_buf().map_err(unreadable)?.starts_with(&[0x1f, 0x8b]);
    let (shape, values) = if gzipped { parse(MultiGzDecoder::new(source)) } else { parse(source) }?;
    let tensor = Tensor::from_vec(values, shape, device);
    tensor.check().map(|()| tensor)
}

fn unreadable(cause: std::io::Error) -> Error {
    match cause.kind() {
        ErrorKind::UnexpectedEof => error!(File, "the file is cut off"),
        _ => error!(File, "cannot read it: {cause}"),
    }
}

fn parse(mut source: impl Read) -> Result<(Dims, Vec<u8>)> {
    let mut word = || {
        let mut bytes = [0; 4];
        source.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
    };
    let [0, 0, kind @ 0x08..=0x0e, rank] = word()? else {
        return Err(error!(File, "not an IDX file: it does not start with the format's magic number"));
    };
    ensure!(kind == UNSIGNED_BYTE, File, "its values have IDX type {kind:#04x}; only unsigned bytes (0x08) are read");
    ensure!(usize::from(rank) <= MAX_RANK, File, "its {rank} dimensions are more than the limit of {MAX_RANK}");
    let sizes = (0..rank).map(|_| Ok(u32::from_be_bytes(word()?) as usize)).collect::<Result<Vec<_>>>()?;
    let shape = Dims::checked(&sizes).ok().filter(|shape| shape.elements() as u64 <= MAX_VALUES);
    let shape =
        shape.ok_or_else(|| error!(File, "its header claims {sizes:?} values, more than the limit of 4 GiB"))?;
    let (mut values, count) = (Vec::new(), shape.elements());
    source.take(count as u64 + 1).read_to_end(&mut values).map_err(unreadable)?;
    ensure!(
        values.len() >= count,
        File,
        "the file is cut off: it has {} of the {count} values of {shape:?}",
        values.len()
    );
    ensure!(
        values.len() == count,
        File,
        "the file goes on after the {count} values of {shape:?} that its header lists"
    );
    Ok((shape, values))
}
