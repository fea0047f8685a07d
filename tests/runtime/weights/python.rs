//! The files of `torch.save` and NumPy: real ones, from scripts/make_python_files.py, and hostile ones.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use consort::library::{FileLibrary, TensorLibrary};
use consort::nn::{Linear, LoadOptions, Module};
use consort::{DType, ErrorKind, Tensor};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde_json::{Value, json};

use super::{CPU, open};
use crate::allocator::largest_allocation;
use crate::harness::*;

const CHECKPOINTS: [&str; 4] =
    ["checkpoint.pt", "checkpoint-protocol5.ckpt", "checkpoint-legacy.bin", "checkpoint-deflated.pth"];
const MIXED: [&str; 2] = ["mixed.pt", "mixed-protocol5.pt"];

fn path(name: &str) -> PathBuf {
    Path::new("tests/fixtures/python").join(name)
}

fn fixture(name: &str) -> FileLibrary {
    FileLibrary::open(path(name), CPU).unwrap()
}

/// As text, in which NaN equals NaN and the zeros differ.
fn contents(tensor: &Tensor) -> String {
    let values = match tensor.dtype().is_float() {
        true => format!("{:?}", floats(&tensor.cast(DType::F32))),
        false => format!("{:?}", tensor.cast(DType::I64).to_vec::<i64>().unwrap()),
    };
    format!("{} {:?} {values}", tensor.dtype(), tensor.shape())
}

/// A zip archive, whose members are compressed or not.
fn archive(members: &[(&str, &[u8])], deflated: bool) -> Vec<u8> {
    let mut file = Vec::new();
    let mut directory = Vec::new();
    for (name, contents) in members {
        let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::best());
        encoder.write_all(contents).unwrap();
        let data = if deflated { encoder.finish().unwrap() } else { contents.to_vec() };
        let mut crc = flate2::Crc::new();
        crc.update(contents);
        let sizes = super::words(&[crc.sum(), data.len() as u32, contents.len() as u32, name.len() as u32]);
        let fields = [&[20, 0, 0, 0, 8 * u8::from(deflated), 0, 0, 0, 33, 0][..], &sizes].concat();
        let offset = (file.len() as u32).to_le_bytes();
        directory.extend([&b"PK\x01\x02\x14\0"[..], &fields, &[0; 10], &offset, name.as_bytes()].concat());
        file.extend([&b"PK\x03\x04"[..], &fields, name.as_bytes(), &data].concat());
    }
    let end = super::words(&[0, members.len() as u32 * 0x10001, directory.len() as u32, file.len() as u32]);
    [&file[..], &directory, b"PK\x05\x06", &end, &[0; 2]].concat()
}

/// A file of `torch.save` with these instructions for its pickle, and one storage, of the floats 1 and 2.
fn saved(instructions: &[u8]) -> Vec<u8> {
    let pickle = [b"\x80\x02", instructions, b"."].concat();
    archive(&[("m/data.pkl", &pickle), ("m/data/0", bytemuck::cast_slice(&[1f32, 2.0]))], false)
}

/// The instructions for a view of that storage, if it had so many elements.
fn view(elements: i64, offset: i64, size: i64, stride: i64) -> Vec<u8> {
    let long = |number: i64| [&b"\x8a\x08"[..], &number.to_le_bytes()].concat();
    let start = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu";
    [&start[..], &long(elements), b"tQ", &long(offset), &long(size), b"\x85", &long(stride), b"\x85\x89}tR"].concat()
}

fn npy(header: &str, data: &[u8]) -> Vec<u8> {
    [&b"\x93NUMPY\x02\0"[..], &(header.len() as u32).to_le_bytes(), header.as_bytes(), data].concat()
}

fn array(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    npy(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n"), data)
}

#[track_caller]
fn assert_refused(bytes: &[u8], cause: &str) {
    let (error, largest) = largest_allocation(|| open(bytes).unwrap_err());
    assert!(error.kind() == ErrorKind::File && largest <= 256 << 20, "{largest} bytes for {error}");
    assert_mentions(error, &[cause]);
}

#[test]
fn every_tensor_has_the_values_that_pytorch_and_numpy_read() {
    let others = ["dtypes.pt", "dtypes.safetensors", "arrays.npz", "arrays-deflated.npz", "shards"];
    for name in CHECKPOINTS.into_iter().chain(others).chain(MIXED) {
        let library = fixture(name);
        let expected = fixture(&format!("{}.expected.safetensors", name.split(['.', '-']).next().unwrap()));
        let (unreadable, readable): (Vec<_>, _) =
            library.paths().into_iter().partition(|x| x.starts_with("unreadable"));
        assert_eq!(readable, expected.paths(), "{name}");
        for path in readable {
            let tensor = library.query_blocking(&path.as_str().into()).unwrap().unwrap();
            assert_eq!(contents(&tensor), contents(&expected.tensor(&path).unwrap()), "{path} in {name}");
            assert_eq!(library.info(&path).unwrap().dtype, tensor.dtype());
        }
        for path in unreadable {
            let foreign = library.info(&path).unwrap().foreign.unwrap();
            assert_eq!(path, format!("unreadable.{foreign}"));
            assert_mentions(library.tensor(&path).unwrap_err(), &[name, &path]);
        }
    }
    assert_eq!(floats(&fixture("bare.pt").tensor("bare").unwrap()), [1.0, 2.0]);
    assert_eq!(floats(&fixture("fortran.npy").tensor("fortran").unwrap())[..3], [-5.0, -4.0, -3.0]);
}

#[test]
fn a_checkpoint_loads_into_a_module_and_gives_its_plain_data() {
    for name in CHECKPOINTS {
        let library = fixture(name);
        let mut model = [Linear::new(3, 2, CPU), Linear::new(2, 2, CPU)];
        model.load_from(&library, LoadOptions::default().rename("model.", "")).unwrap();
        assert_eq!(floats(&model[1].weight), floats(&library.tensor("model.1.weight").unwrap()));
        let plain = |key| library.metadata::<Value>(key).unwrap().unwrap();
        assert_eq!(["epoch", "best", "score"].map(plain), [json!(3), json!("inf"), json!(0.25)]);
        assert_eq!(plain("extras"), json!([null, true, -(1i64 << 40), 1u64 << 63, "é", "ab", [7], {"5": 1}, -2]));
        assert_eq!(plain("torch"), json!([[2, 3], "torch.float16", "cuda:1"]));
        assert_eq!(plain("optimizer.param_groups")[0]["betas"], json!([0.9, 0.999]));
    }
    for name in MIXED {
        let plain = |key| fixture(name).metadata::<Value>(key).unwrap().unwrap();
        let expected = [json!("MT19937"), json!([0.5]), json!(["2.0.1", [1.0, 2.0]])];
        assert_eq!(["generator.0", "history.loss", "plain"].map(plain), expected);
    }
}

#[test]
fn what_python_2_and_big_endian_machines_wrote_is_read() {
    let pairs = [&b"ccollections\nOrderedDict\n]](U\x01w"[..], &view(2, 0, 2, 1), b"ea\x85R"].concat();
    assert_eq!(floats(&open(&saved(&pairs)).unwrap().tensor("w").unwrap()), [1.0, 2.0]);
    let pickle = [&b"\x80\x02}U\x01w"[..], &view(1, 0, 1, 1), b"s."].concat();
    let big = archive(&[("m/data.pkl", &pickle), ("m/byteorder", b"big"), ("m/data/0", &3f32.to_be_bytes())], false);
    assert_eq!(floats(&open(&big).unwrap().tensor("w").unwrap()), [3.0]);
    assert_eq!(open(&array("'|u1'", "(1L, 2L)", &[0; 2])).unwrap().tensors().next().unwrap().shape, [1, 2]);
}

#[test]
fn a_view_of_more_elements_than_are_read_at_once_is_gathered_whole() {
    let [rows, columns] = [1031, 1033];
    let data: Vec<u8> = (0..rows * columns).flat_map(u32::to_be_bytes).collect();
    let header = format!("{{'descr': '>u4', 'fortran_order': True, 'shape': ({rows}, {columns})}}");
    let library = open(&archive(&[("w.npy", &npy(&header, &data))], false)).unwrap();
    let expected = (0..rows).flat_map(|row| (0..columns).map(move |column| i64::from(column * rows + row)));
    assert!(library.tensor("w").unwrap().to_vec::<i64>().unwrap().into_iter().eq(expected));
}

#[test]
fn a_view_whose_elements_are_far_apart_is_read_without_what_is_between() {
    let storage: Vec<f32> = (0..1 << 20).map(|number| number as f32).collect();
    let pickle = [&b"\x80\x02}U\x01w"[..], &view(1 << 20, 5, 3, 400_000), b"s."].concat();
    let library = open(&archive(&[("m/data.pkl", &pickle), ("m/data/0", bytemuck::cast_slice(&storage))], false));
    let library = library.unwrap();
    let (tensor, largest) = largest_allocation(|| library.tensor("w").unwrap());
    assert_eq!(floats(&tensor), [5.0, 400_005.0, 800_005.0]);
    assert!(largest < 1 << 20, "{largest}");
}

#[test]
fn the_older_layout_may_have_a_pickle_of_several_megabytes() {
    let len = 5u32 << 20;
    let file = [
        &b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}."[..],
        b"\x80\x02}U\x01tX",
        &len.to_le_bytes(),
        &vec![b'a'; len as usize],
        b"sU\x01w",
        &view(1, 0, 1, 1),
        b"s.\x80\x02]U\x010a.",
        &1u64.to_le_bytes(),
        &3f32.to_le_bytes(),
    ];
    assert_eq!(floats(&open(&file.concat()).unwrap().tensor("w").unwrap()), [3.0]);
}

#[test]
fn whatever_is_not_tensors_and_plain_data_is_refused_by_name() {
    for (name, cause) in [
        ("refused-module.pt", "torch.nn.modules.linear.Linear"),
        ("refused-namespace.bin", "argparse.Namespace"),
        ("refused-sparse.pt", "_rebuild_sparse_tensor"),
        ("refused-negated.pt", "resolve_neg"),
        ("refused-object.npy", "object"),
        ("refused-object.pt", "a NumPy array of Python objects"),
    ] {
        assert_refused(&fs::read(path(name)).unwrap(), cause);
    }
    for call in [&b"cos\ngetcwd\n)R"[..], b"\x8c\x02os\x8c\x06getcwd\x93)R", b"(ios\ngetcwd\n", b"cos\ngetcwd\n0N"] {
        assert_refused(&saved(call), "\"os.getcwd\"");
    }
    assert_refused(b"\x80\x02}U\x01aK\x01s.", "`torch.save` did not write it");
    assert_refused(&archive(&[("m/data.pkl", b""), ("m/constants.pkl", b"")], false), "TorchScript");
    assert_refused(&archive(&[("notes.txt", b"")], false), "\"notes.txt\"");
}

#[test]
fn every_size_is_held_against_the_file() {
    assert_refused(&saved(&view(3, 0, 2, 1)), "its storage has 8 bytes, and should have 12");
    for [offset, size, stride] in [[1, 2, 1], [0, 3, 1], [0, 3, i64::MAX], [i64::MAX, 1, 1]] {
        assert_refused(&saved(&view(2, offset, size, stride)), "passes the end of its storage");
    }
    assert_refused(&saved(&view(2, 1, 2, -1)), "malformed tensor");
    assert_refused(&saved(b"X\xff\xff\xff\x7f"), "cut off");
    assert_refused(&array("'<f4'", "(1099511627776,)", &[0; 4]), "cut off");
    assert_refused(&array("'<f4'", "(1,)", &[0; 8]), "goes on");
    for damaged in ["(-1,)", "(1 2,)", "(1L2,)", "(12,,)"] {
        assert_refused(&array("'<f4'", damaged, &[0; 48]), "header is invalid");
    }
    assert_refused(&array("'<f4'", "(1099511627776, 1099511627776)", &[]), "too many elements");
    assert_refused(b"\x93NUMPY\x02\0\xff\xff\xff\xff", "limit");
    for name in ["checkpoint.pt", "checkpoint-legacy.bin", "arrays.npz", "fortran.npy"] {
        let file = fs::read(path(name)).unwrap();
        (1..file.len()).rev().step_by(37).for_each(|len| assert_refused(&file[..len], "cut off"));
    }
}

#[test]
fn a_damaged_array_is_an_error_and_spares_the_others() {
    let [first, second] = [[1, 2, 3], [4, 5, 6]].map(|data| array("'|u1'", "(3,)", &data));
    let mut file = archive(&[("a.npy", &first), ("b.npy", &second)], false);
    let place = file.windows(3).position(|bytes| bytes == [4, 5, 6]).unwrap();
    file[place] = 0;
    let library = open(&file).unwrap();
    assert_mentions(library.tensor("b").unwrap_err(), &["\"b\"", "checksum"]);
    assert_eq!(library.tensor("a").unwrap().to_vec::<u8>().unwrap(), [1, 2, 3]);
}

#[test]
fn a_small_file_cannot_stand_for_a_huge_one() {
    watched(|| {
        assert_refused(&saved(&view(2, 0, 1 << 40, 0)), "limit of 1 GiB");
        let ties = [&b"("[..], &view(2, 0, 1 << 26, 0), b"q\0", &b"h\0".repeat(99), b"t"].concat();
        assert_refused(&saved(&ties), "limit of 1 GiB");
        // Each of these views is one element, but reading it inflates a storage of 1 MiB.
        let views = [&b"\x80\x02("[..], &view(1 << 18, 0, 1, 1), b"q\0", &b"h\0".repeat(2000), b"t."].concat();
        assert_refused(&archive(&[("m/data.pkl", &views), ("m/data/0", &[0; 1 << 20])], true), "limit of 1 GiB");
        let mut claim = archive(&[("a.npy", &array("'|u1'", "(0,)", &[]))], true);
        let directory = claim.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
        [22 + 3, directory + 24 + 3].into_iter().for_each(|top_byte| claim[top_byte] = 0x7f);
        assert_refused(&claim, "cannot hold");

        let doublings = |seed: &[u8]| saved(&[seed, &b"q\0h\0\x86".repeat(60)].concat());
        assert_refused(&doublings(b"N"), "more values than the limit");
        assert_refused(&doublings(&[&b"X\0\0\x01\0"[..], &[b'a'; 1 << 16]].concat()), "more text than the limit");
        assert_refused(&saved(b"]q\0h\0a"), "nested deeper");
        assert_refused(&saved(&[&b"N"[..], &[0x85; 500_000]].concat()), "nested deeper");
        assert_refused(&saved(&vec![b']'; 1 << 21]), "more objects than the limit");
        assert_refused(&saved(&vec![b'N'; 1 << 22]), "more instructions than the limit");
        assert_refused(&array("'<f4'", &["(".repeat(99), ",)".repeat(99)].concat(), &[]), "header is invalid");
    });
}

#[test]
fn a_mutated_file_is_read_or_refused() {
    let names =
        ["checkpoint.pt", "checkpoint-protocol5.ckpt", "checkpoint-legacy.bin", "arrays-deflated.npz", "fortran.npy"];
    let files: Vec<_> = names.iter().chain(&MIXED).map(|name| fs::read(path(name)).unwrap()).collect();
    let edits = prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4);
    let config = Config { cases: 2000, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner.run(&(0..files.len(), edits), |(number, edits)| {
        let mut file = files[number].clone();
        edits.into_iter().for_each(|(place, byte)| *place.get_mut(&mut file) = byte);
        match open(&file) {
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::File),
            Ok(library) => {
                for info in library.tensors().filter(|info| info.bytes < 1 << 20) {
                    match library.tensor(&info.name) {
                        Ok(tensor) => prop_assert_eq!((tensor.shape(), tensor.dtype()), (&info.shape[..], info.dtype)),
                        Err(error) => prop_assert_eq!(error.kind(), ErrorKind::File),
                    }
                }
            }
        }
        Ok(())
    });
    outcome.unwrap();
}
