//! Large matrices in the formats that cannot be made, from the few blocks that a fixture holds.

use consort::Tensor;
use consort::library::FileLibrary;
use serde_json::json;

/// A matrix that repeats the blocks of a tensor in one of GGUF's formats, in order, on the same device.
pub(crate) fn tiled(packed: &Tensor, [rows, width]: [usize; 2]) -> Tensor {
    let scheme = packed.scheme().unwrap();
    let row_bytes = scheme.row_bytes(width).unwrap();
    let size = rows * row_bytes;
    let listed = json!({"tiled": {"scheme": scheme, "shape": [rows, width]}});
    let header = json!({
        "__metadata__": {"consort.quantized.version": "1", "consort.quantized.tensors": listed.to_string()},
        "tiled": {"dtype": "U8", "shape": [rows, row_bytes], "data_offsets": [0, size]},
    })
    .to_string();
    let blocks = packed.packed_bytes().unwrap().to_vec::<u8>().unwrap();
    let mut bytes = (header.len() as u64).to_le_bytes().to_vec();
    bytes.extend(header.bytes().chain(blocks.into_iter().cycle().take(size)));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    FileLibrary::open(&file, packed.device()).unwrap().tensor("tiled").unwrap()
}
