//! A GGUF or safetensors file is refused by its name, or else all that it lists in Consort's own types can be read and
//! decoded.
#![no_main]

use consort::library::FileLibrary;
use consort::{Device, ErrorKind};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Python's formats may hold more than their size, and have a target of their own.
    if bytes.starts_with(b"PK") || bytes.starts_with(b"\x80") {
        return;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let library = match FileLibrary::open(&file, Device::default()) {
        Ok(library) => library,
        Err(error) => return assert_eq!(error.kind(), ErrorKind::File),
    };
    for key in library.metadata_keys() {
        library.metadata::<serde_json::Value>(key).unwrap().unwrap();
    }
    assert!(library.tensors().map(|info| info.bytes).sum::<usize>() <= bytes.len());
    for info in library.tensors() {
        let tensor = match library.tensor(&info.name) {
            Err(error) if info.foreign.is_some() && error.kind() == ErrorKind::File => continue,
            tensor => tensor.unwrap(),
        };
        assert_eq!((tensor.shape(), tensor.scheme()), (&info.shape[..], info.scheme));
        tensor.dequantize().wait().unwrap();
    }
});
