//! GGUF's formats of two and three bits and those with codebooks, against the values that Python's `gguf` gives.

use std::collections::BTreeMap;

use consort::library::{FileLibrary, safetensors};
use consort::{DType, Device, Slice, Tensor};

use super::tiling::tiled;
use super::{assert_product, assert_refused, noise, open, scheme};
use crate::values::*;

pub(super) const FORMATS: [&str; 5] = ["q2_k", "q3_k", "iq4_nl", "iq4_xs", "mxfp4"];

/// A packed tensor of the fixture, and its values. A format's name gives `[3, 512]` ordinary ones. `NAME.edges` has one
/// block in each row, with extreme scales: for `mxfp4` every exponent in order, and otherwise the finite ones first.
fn fixture(name: &str) -> (Tensor, Tensor) {
    let file = open(include_bytes!("../../fixtures/low-bit.gguf"));
    (file.tensor(name).unwrap(), file.tensor(&format!("{name}.decoded")).unwrap())
}

/// The fixture's ordinary blocks and their values, repeated to fill a matrix.
fn matrix(name: &str, shape: [usize; 2]) -> (Tensor, Tensor) {
    let (packed, decoded) = fixture(name);
    let values = floats(&decoded).into_iter().cycle().take(shape[0] * shape[1]).collect();
    (tiled(&packed, shape), Tensor::from_vec(values, shape, Device::Cpu(0)))
}

/// Any NaN matches any other, since processors differ in the ones that they make.
#[track_caller]
fn assert_same_bits(actual: &Tensor, expected: &Tensor, name: &str) {
    assert_eq!(actual.shape(), expected.shape(), "{name}");
    for (i, (actual, expected)) in floats(actual).into_iter().zip(floats(expected)).enumerate() {
        let same = actual.to_bits() == expected.to_bits() || (actual.is_nan() && expected.is_nan());
        assert!(same, "value {i} of {name} is {actual:e}, not {expected:e}");
    }
}

#[test]
fn blocks_decode_bit_for_bit_at_any_scale() {
    for format in FORMATS {
        for name in [format, &format!("{format}.edges")] {
            let (packed, expected) = fixture(name);
            assert_eq!(packed.scheme(), Some(scheme(format)));
            assert_same_bits(&packed, &expected, name);
        }
    }
}

#[test]
fn products_with_few_and_many_rows_are_those_of_the_values() {
    // An odd count of the small blocks starts most rows in the middle of a word.
    for (name, width) in FORMATS.into_iter().zip([512, 512, 160, 512, 160]) {
        let (packed, expected) = matrix(name, [19, width]);
        for rows in [1, 3, 5, 6, 21] {
            let x = noise(&[rows, width], 0);
            assert_product(&x.linear(&packed, None), &x, &expected.transpose(0, 1));
            let y = noise(&[rows, 19], 1);
            assert_product(&y.matmul(&packed), &y, &expected);
        }
    }
}

#[test]
fn products_are_right_at_extreme_scales() {
    let check = |name: &str, first: usize, count: usize, input_size: f32| {
        let (packed, expected) = fixture(&format!("{name}.edges"));
        let packed = packed.narrow(0, first, count);
        let expected = expected.narrow(0, first, count).transpose(0, 1);
        for rows in [1, 7] {
            let x = noise(&[rows, packed.shape()[1]], 2) * input_size;
            assert_product(&x.linear(&packed, None), &x, &expected);
        }
    };
    for name in &FORMATS[..4] {
        check(name, 0, 9, 1.0);
    }
    // Exponents 0 and 1 give subnormal weights, which a GPU's product may take as zero.
    let least = if matches!(tested(), Device::Cpu(_)) { 0 } else { 2 };
    check("mxfp4", least, 128 - least, 1e18);
    // From 253, the weights overflow.
    check("mxfp4", 128, 253 - 128, 1e-18);
}

#[test]
fn views_and_embeddings_have_the_bits_of_the_decoded_tensor() {
    let views: [fn(&Tensor) -> Tensor; 4] =
        [|x| x.slice(Slice::stepped(1.., 2)), |x| x.transpose(0, 1), |x| x.narrow(1, 7, 300), |x| x.reshape([14, 256])];
    for name in FORMATS {
        let (packed, expected) = matrix(name, [7, 512]);
        for view in views {
            let packed = view(&packed);
            let expected = view(&expected);
            assert_eq!(packed.scheme(), Some(scheme(name)));
            assert_same_bits(&packed, &expected, name);
            let x = noise(&[2, packed.shape()[1]], 3);
            assert_product(&x.linear(&packed, None), &x, &expected.transpose(0, 1));
        }
        let (table, expected) = fixture(&format!("{name}.edges"));
        let ids = Tensor::from_vec(vec![table.shape()[0] as i32 - 1, 1, 0, 1], [2, 2], Device::Cpu(0));
        assert_same_bits(&table.embedding(&ids.to(tested())), &expected.to(Device::Cpu(0)).embedding(&ids), name);
    }
}

#[test]
fn products_and_lookups_leave_the_weights_packed() {
    let device = reserved(181);
    let matrices = FORMATS.map(|name| {
        let (packed, expected) = matrix(name, [2100, 1024]);
        (packed.to(device), expected)
    });
    for (packed, _) in &matrices {
        packed.wait().unwrap();
    }
    let before = peak_bytes(device);
    for (packed, expected) in &matrices {
        for rows in [1, 7] {
            let x = noise(&[rows, 1024], 4).to(device);
            assert_product(&x.linear(packed, None), &x, &expected.transpose(0, 1));
            let y = noise(&[rows, 2100], 5).to(device);
            assert_product(&y.matmul(packed), &y, expected);
        }
        packed.embedding(&Tensor::from_vec(vec![0i32, 2099], [2], device)).wait().unwrap();
        assert!(peak_bytes(device) < before + packed.nbytes(), "{:?}", packed.scheme());
    }
}

#[test]
fn tensors_and_their_views_are_saved_packed() {
    for name in FORMATS {
        let (packed, expected) = fixture(name);
        let tensors = BTreeMap::from([("turned".to_owned(), packed.transpose(0, 1)), ("whole".to_owned(), packed)]);
        let file = tempfile::NamedTempFile::new().unwrap();
        safetensors::save(&file, &tensors).unwrap();
        let library = FileLibrary::open(&file, tested()).unwrap();
        for ((key, saved), expected) in tensors.iter().zip([expected.transpose(0, 1), expected]) {
            let loaded = library.tensor(key).unwrap();
            assert_eq!((loaded.scheme(), loaded.nbytes()), (Some(scheme(name)), saved.nbytes()));
            assert_same_bits(&loaded, &expected, name);
        }
    }
}

#[test]
fn parts_and_sizes_describe_the_format() {
    // The bits in a value, the values that share a scale, and the bytes in 256 values.
    let sizes = [(2, 16, 84), (3, 16, 110), (4, 32, 144), (4, 32, 136), (4, 32, 136)];
    for (name, (bits, group, bytes)) in FORMATS.into_iter().zip(sizes) {
        let (packed, expected) = fixture(name);
        assert_eq!((scheme(name).bits(), scheme(name).block_size(), packed.nbytes()), (bits, Some(group), 6 * bytes));
        let parts = packed.quantized_parts().unwrap();
        assert_eq!((parts.values.dtype(), parts.minimums.is_some()), (DType::I8, name == "q2_k"));
        let mut values = parts.values.reshape([3, 512 / group, group]) * parts.scales.unsqueeze(2);
        if let Some(minimums) = parts.minimums {
            values -= minimums.unsqueeze(2);
        }
        assert_eq!(floats(&values), floats(&expected), "{name}");
    }
}

#[test]
fn making_them_is_refused_by_name() {
    for name in FORMATS {
        let cause = format!("{name} can be read but not made");
        assert_refused(&noise(&[2, 256], 6).quantize(scheme(name)), &cause);
        let parts = fixture(name).0.quantized_parts().unwrap();
        assert_refused(&Tensor::from_quantized_parts(parts.scheme, &parts.values, &parts.scales, None), &cause);
    }
}
