//! A file of `torch.save`, an `.npy` or an `.npz` is refused, or else each tensor is as it was listed or is an error.
#![no_main]

use consort::library::FileLibrary;
use consort::{Device, ErrorKind};

/// A valid file may ask for 1 GiB, which would only slow the search.
const MAX_BYTES: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let read_all = || {
        let library = FileLibrary::open(&file, Device::default())?;
        for info in library.tensors().filter(|info| info.bytes <= MAX_BYTES).take(100) {
            let tensor = library.tensor(&info.name)?;
            assert_eq!((tensor.shape(), tensor.dtype()), (&info.shape[..], info.dtype));
        }
        consort::Result::<()>::Ok(())
    };
    assert!(read_all().err().is_none_or(|error| error.kind() == ErrorKind::File));
});
