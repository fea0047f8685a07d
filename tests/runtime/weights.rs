//! Weight files: GGUF, shards, quantized safetensors, and those that lie.

#[cfg(feature = "python-formats")]
mod python;

use std::collections::BTreeMap;
use std::fs;

use consort::library::{FileLibrary, TensorLibrary, safetensors};
use consort::nn::{Linear, Module};
use consort::train::{Checkpoints, DataParallel, Sgd};
use consort::{Device, ErrorKind, Result, Tensor};
use serde_json::{Value, json};

use crate::allocator::largest_allocation;
use crate::harness::*;

const CPU: Device = Device::Cpu(0);
const FORMATS: &[u8] = include_bytes!("../fixtures/formats.gguf");

fn open(bytes: &[u8]) -> Result<FileLibrary> {
    let file = tempfile::Builder::new().prefix("weights").tempfile().unwrap();
    fs::write(&file, bytes).unwrap();
    FileLibrary::open(&file, CPU)
}

#[track_caller]
fn assert_refused(bytes: &[u8], parts: &[&str]) {
    let (error, largest) = largest_allocation(|| open(bytes).unwrap_err());
    assert!(error.kind() == ErrorKind::File && largest <= bytes.len().max(1 << 16), "{largest} bytes for {error}");
    assert_mentions(error, &[parts, &["weights"]].concat());
}

/// A file with these metadata, one tensor `w`, and 128 bytes of data.
fn gguf(metadata: &[(&str, Vec<u8>)], sizes: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let mut file = [&b"GGUF\x03\0\0\0"[..], &1u64.to_le_bytes(), &(metadata.len() as u64).to_le_bytes()].concat();
    file.extend(metadata.iter().flat_map(|(key, value)| [text(key), value.clone()].concat()));
    file.extend([text("w"), (sizes.len() as u32).to_le_bytes().into()].concat());
    file.extend(sizes.iter().flat_map(|size| size.to_le_bytes()).chain(kind.to_le_bytes()).chain(offset.to_le_bytes()));
    file.resize(file.len().next_multiple_of(32) + 128, 0);
    file
}

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn safetensors_file(header: &Value, data: usize) -> Vec<u8> {
    [&(header.to_string().len() as u64).to_le_bytes(), header.to_string().as_bytes(), &vec![0; data]].concat()
}

#[test]
fn a_gguf_file_gives_its_metadata_and_answers_queries() {
    let file = open(FORMATS).unwrap();
    assert_eq!(file.metadata("nested").unwrap(), Some(json!([[1, 2], [3]])));
    assert_eq!(file.metadata("words").unwrap(), Some(["zéro".to_owned(), String::new()]));
    assert_eq!((file.metadata("half").unwrap(), file.metadata("yes").unwrap()), (Some(0.5f32), Some(true)));
    assert_eq!(file.metadata::<u32>("absent").unwrap(), None);
    assert_mentions(file.metadata::<u32>("words").unwrap_err(), &["\"words\"", "u32"]);
    let answer = file.query_blocking(&consort::library::Query::route(["q6_k", "decoded"])).unwrap().unwrap();
    assert_eq!(floats(&answer), floats(&file.tensor("q6_k").unwrap()));
    assert!(file.info("q6_k").unwrap().bytes == 840 && file.query_blocking(&"q6".into()).unwrap().is_none());
}

#[test]
fn a_gguf_file_that_lies_is_refused_without_being_believed() {
    assert_eq!(open(&gguf(&[], &[16, 2], 0, 0)).unwrap().info("w").unwrap().shape, [2, 16]);
    assert_refused(&gguf(&[("general.alignment", words(&[4, 0]))], &[1], 0, 0), &["alignment is 0"]);
    assert_refused(&gguf(&[], &[1 << 40], 0, 0), &["\"w\"", "cut off"]);
    assert_refused(&gguf(&[], &[1 << 40, 1 << 40], 8, 0), &["\"w\"", "too many elements"]);
    assert_refused(&gguf(&[], &[1], 0, u64::MAX - 31), &["\"w\"", "cut off"]);
    assert_refused(&gguf(&[], &[1], 0, 4), &["\"w\"", "not aligned"]);
    assert_refused(&gguf(&[], &[33], 8, 0), &["\"w\"", "block size of 32"]);
    assert_refused(&gguf(&[], &[], 8, 0), &["\"w\"", "block size of 32"]);
    assert_refused(&gguf(&[], &[512], 16, 0), &["\"w\"", "cut off"]);
    assert_refused(&gguf(&[], &[32], 16, 0), &["\"w\"", "block size of 256"]);
    assert_refused(&gguf(&[("k", words(&[9, 0, 1 << 21, 0]))], &[1], 0, 0), &["\"k\"", "cut off"]);
    assert_refused(&gguf(&[("k", words(&[9, 0, 0, 1]))], &[1], 0, 0), &["\"k\"", "limit"]);
    assert_refused(&gguf(&[("k", words(&[&[9][..], &[9, 1, 0].repeat(99)].concat()))], &[1], 0, 0), &["nested"]);
    assert_refused(b"GGUF\0\0\0\x03", &["big-endian"]);
    (0..1200).chain([FORMATS.len() - 1]).step_by(3).for_each(|len| assert_refused(&FORMATS[..len], &["cut off"]));
}

#[test]
fn a_safetensors_file_that_lies_is_refused_without_being_believed() {
    let one = |dtype, shape: &[u64], end: u64| json!({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}});
    assert_refused(&safetensors_file(&one("F32", &[1 << 40], 8), 8), &["\"w\"", "takes 4398046511104 bytes"]);
    assert_refused(&safetensors_file(&one("F32", &[1 << 40], 1 << 42), 8), &["\"w\"", "cut off"]);
    assert_refused(&safetensors_file(&one("F32", &[1 << 40; 2], 8), 8), &["\"w\"", "too many elements"]);
    assert_refused(&safetensors_file(&one("F64", &[2], 8), 8), &["\"w\"", "takes 16 bytes"]);
    assert_refused(b"version https://git-lfs.github.com/spec/v1\r\n", &["Git LFS pointer"]);
    let quantized = |version: &str, listed: Value| {
        let mut header = one("U8", &[1, 34], 34);
        let tensors = json!({"w": listed}).to_string();
        header["__metadata__"] = json!({"consort.quantized.version": version, "consort.quantized.tensors": tensors});
        safetensors_file(&header, 34)
    };
    assert!(open(&quantized("1", json!({"scheme": "q8_0", "shape": [1, 32]}))).is_ok());
    assert_refused(&quantized("2", json!(null)), &["version 2", "newer Consort"]);
    assert_refused(&quantized("1", json!({"scheme": "q8_0", "shape": [2, 32]})), &["\"w\"", "are not [2, 32]"]);
    assert_refused(&quantized("1", json!({"scheme": "int8", "shape": [1, 34]})), &["\"w\"", "scale is missing"]);
    let view = json!({"scheme": "q8_0", "shape": [16], "view": {"width": 32, "strides": [2], "offset": 2}});
    assert_refused(&quantized("1", view), &["\"w\"", "are not [16]"]);
    let repeats = json!({"scheme": "q8_0", "shape": [9000], "view": {"width": 32, "strides": [0], "offset": 0}});
    assert_refused(&quantized("1", repeats), &["\"w\"", "are not [9000]"]);
}

/// What tests/fixtures/quantized-1.safetensors holds, with each tensor's values beside it as `NAME.decoded`.
fn assortment() -> BTreeMap<String, Tensor> {
    let mut tensors = BTreeMap::from([("q6_k".to_owned(), open(FORMATS).unwrap().tensor("q6_k").unwrap())]);
    let names =
        ["int8-bf16", "int4-row", "int2-b7-f16", "fp4-b32-bf16", "int4-b16-f16-global", "nvfp4", "q8_0", "q4_0"];
    for (name, width) in names.into_iter().zip([1, 31, 33, 172, 33, 31, 32, 64]) {
        let packed = Tensor::arange(0, 4 * width, 1, CPU).sin().reshape([2, 2, width]).quantize(name.parse().unwrap());
        tensors.insert(format!("{name}.turned"), packed.slice(1).transpose(0, 1));
        tensors.insert(format!("{name}.rows"), packed.slice((.., 1)));
        tensors.insert(name.into(), packed);
    }
    let decoded: Vec<_> = tensors.iter().map(|(name, x)| (format!("{name}.decoded"), x.dequantize())).collect();
    tensors.into_iter().chain(decoded).collect()
}

#[test]
fn quantized_tensors_and_their_views_are_saved_as_they_are_and_format_1_opens() {
    let (file, tensors) = (tempfile::NamedTempFile::new().unwrap(), assortment());
    safetensors::save(&file, &tensors).unwrap();
    for library in [FileLibrary::open(&file, CPU), open(include_bytes!("../fixtures/quantized-1.safetensors"))] {
        let library = library.unwrap();
        assert!(library.paths().iter().eq(tensors.keys()));
        for (name, saved) in tensors.iter().filter(|(_, tensor)| tensor.scheme().is_some()) {
            let [loaded, values] = [name, &format!("{name}.decoded")].map(|name| library.tensor(name).unwrap());
            assert_eq!(
                (loaded.scheme(), loaded.shape(), loaded.nbytes()),
                (saved.scheme(), saved.shape(), saved.nbytes())
            );
            assert_eq!(floats(&loaded), floats(&values), "{name}");
        }
    }
    let clash = [("w".into(), tensors["nvfp4"].clone()), ("w:scale".into(), vector(&[1.0], CPU))];
    assert_mentions(safetensors::save(&file, &clash.into()).unwrap_err(), &["reserves", "w:scale"]);
}

#[test]
fn a_quantized_model_trains_on_two_devices_and_resumes_still_packed() {
    let (folder, devices) = (tempfile::tempdir().unwrap(), fresh::<2>());
    let start = || {
        let mut model = [Linear::new(32, 32, devices[0]), Linear::new(32, 32, devices[0])];
        model[1].quantize("nvfp4".parse().unwrap()).unwrap();
        let (mut trainer, mut checkpoints) =
            (DataParallel::new(model, Sgd::new(1.0), &devices).unwrap(), Checkpoints::new(folder.path()));
        checkpoints.resume::<_, ()>(&mut trainer).unwrap();
        (trainer, checkpoints)
    };
    let batch = (Tensor::randn([8, 32], devices[0]), Tensor::arange(0, 8, 1, devices[0]));
    let step = |trainer: &mut DataParallel<[Linear; 2]>| {
        trainer.step(&batch, |[a, b], x| b.forward(&a.forward(&x.batch.0)).cross_entropy(&x.batch.1)).unwrap().loss
    };
    let (mut trainer, mut checkpoints) = start();
    let first = step(&mut trainer);
    checkpoints.save(&trainer, &()).unwrap();
    drop(checkpoints);
    let (mut resumed, second) = (start().0, step(&mut trainer));
    assert!(second < first && step(&mut resumed) == second && resumed.model()[1].weight.scheme().is_some());
}

#[cfg(unix)]
#[test]
fn a_file_may_be_renamed_or_deleted_but_cutting_it_short_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
    fs::write(&first, FORMATS).unwrap();
    let library = FileLibrary::open(&first, CPU).unwrap();
    let expected = floats(&library.tensor("source").unwrap());
    fs::rename(&first, &second).unwrap();
    let file = fs::File::options().write(true).open(&second).unwrap();
    fs::remove_file(&second).unwrap();
    assert_eq!(floats(&library.tensor("source").unwrap()), expected);
    file.set_len(0).unwrap();
    assert_mentions(library.tensor("source").unwrap_err(), &["first", "has changed"]);
    assert_mentions(library.metadata::<Value>("words").unwrap_err(), &["first", "has changed"]);
}

#[test]
fn a_file_that_is_cut_short_while_it_is_opened_or_read_is_right_or_an_error() {
    const LEN: usize = 1 << 20;
    let header = json!({"w": {"dtype": "U8", "shape": [LEN], "data_offsets": [0, LEN]}});
    let bytes = [safetensors_file(&header, 0), vec![7; LEN]].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for _ in 0..300 {
                fs::write(&file, &bytes).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
        });
        while !writer.is_finished() {
            match FileLibrary::open(&file, CPU).and_then(|library| library.tensor("w")) {
                Ok(tensor) => assert!(tensor.to_vec::<u8>().unwrap() == bytes[bytes.len() - LEN..]),
                Err(error) => assert_eq!(error.kind(), ErrorKind::File),
            }
        }
    });
}

#[test]
fn shards_are_found_by_their_index_and_read_only_when_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let (path, open) = (|name: &str| folder.path().join(name), || FileLibrary::open(&folder, Device::Cpu(1)));
    assert_mentions(open().unwrap_err(), &["no model.safetensors"]);
    for (name, value) in [("a", 1.0), ("b", 2.0)] {
        safetensors::save(path(&format!("{name}.safetensors")), &[(name.into(), vector(&[value], CPU))].into())
            .unwrap();
    }
    assert_mentions(open().unwrap_err(), &["several", "a.safetensors"]);
    let index = |map: Value| {
        fs::write(path("model.safetensors.index.json"), format!("\u{feff}{:#}\r\n", json!({"weight_map": map})))
            .unwrap();
        open()
    };
    fs::File::create(path("model.safetensors.index.json")).unwrap().set_len(257 << 20).unwrap();
    assert_mentions(open().unwrap_err(), &["larger than the limit of 256 MiB"]);
    assert_mentions(index(json!({"a": "../a.safetensors"})).unwrap_err(), &["outside the folder"]);
    assert_mentions(index(json!({"a": "c.safetensors"})).unwrap_err(), &["c.safetensors", "no such file"]);
    assert_mentions(index(json!({"a": "b.safetensors"})).unwrap_err(), &["\"a\"", "not in \"b.safetensors\""]);
    let library = index(json!({"a": "a.safetensors", "b": "b.safetensors"})).unwrap();
    let a = library.tensor("a").unwrap();
    assert_eq!((a.device(), floats(&library.tensor("b").unwrap())), (Device::Cpu(1), vec![2.0]));
    fs::write(path("a.safetensors"), "").unwrap();
    assert_mentions(library.tensor("a").unwrap_err(), &["a.safetensors", "has changed"]);
    assert_eq!(floats(&a), [1.0]);
}

#[test]
fn saving_a_tie_that_was_set_apart_warns_and_still_writes_the_file() {
    if let Some(role) = crate::harness::role() {
        let first = Linear::new(2, 2, Device::default());
        let mut model = vec![first.clone(), first];
        if role == "apart" {
            let doubled = model[1].weight.detach() * 2;
            model[1].weight.set(&doubled).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        model.save(folder.path().join("model")).unwrap();
        return assert_eq!(model.load(folder.path().join("model")).is_ok(), role == "tied");
    }
    for role in ["tied", "apart"] {
        let (status, output) = crate::harness::rerun(role, &[]);
        assert!(status.success(), "{output}");
        assert_eq!(output.contains("0.weight and 1.weight are tied, but were set apart"), role == "apart", "{output}");
    }
}
