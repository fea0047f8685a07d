//! Linear layers with packed weights, on any count of rows.

use consort::Slice;

use super::tiling::tiled;
use super::{GGUF, PLAIN, assert_product, fixture, noise, scheme};
use crate::values::*;

#[test]
fn a_row_gives_the_same_result_alone_as_in_any_batch() {
    let file = fixture();
    let plain = PLAIN.map(|(name, _)| noise(&[70, 600], 0).quantize(scheme(name)));
    let gguf = GGUF.map(|name| tiled(&file.tensor(name).unwrap(), [70, 768]));
    for packed in plain.into_iter().chain(gguf) {
        let x = noise(&[171, packed.shape()[1]], 1);
        let all = x.linear(&packed, None);
        assert_product(&all, &x, &packed.transpose(0, 1));
        // Only the CPU promises the same bits.
        let tolerance = if matches!(tested(), consort::Device::Cpu(_)) { 0.0 } else { 1e-3 };
        for (first, count) in [(170, 1), (3, 2), (0, 3), (9, 4), (1, 5), (158, 6), (7, 17)] {
            let some = x.narrow(0, first, count).linear(&packed, None);
            let expected = floats(&all.narrow(0, first, count));
            assert!(close(&floats(&some), &expected, tolerance), "{count} rows of {:?}", packed.scheme());
        }
    }
}

#[test]
fn any_selection_of_rows_multiplies_as_its_values() {
    for name in ["q4_0", "int8", "int2-b3", "nvfp4"] {
        let packed = noise(&[150, 96], 2).quantize(scheme(name));
        let repeated = packed.narrow(0, 149, 1).expand([40, 96]);
        for weights in [packed.slice(Slice::stepped(1.., 2)), packed.narrow(0, 86, 64), repeated] {
            for rows in [1, 7, 17] {
                let x = noise(&[rows, 96], 3);
                assert_product(&x.linear(&weights, None), &x, &weights.transpose(0, 1));
            }
        }
    }
}
