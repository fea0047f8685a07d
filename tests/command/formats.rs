//! The files that people have: foreign dtypes, PyTorch and NumPy, parts and shards, and names that are out to deceive.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use consort::library::safetensors;
use consort::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::weights::{described, run};

/// A file that scripts/make_python_files.py wrote.
pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/python").join(name)
}

fn holding<B: AsRef<[u8]>>(files: impl IntoIterator<Item = (impl AsRef<Path>, B)>) -> TempDir {
    let folder = tempdir().unwrap();
    files.into_iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

fn with_fixture(name: &str) -> TempDir {
    holding([(name, fs::read(fixture(name)).unwrap())])
}

/// A GGUF file with metadata of u32, and tensors by name, type, width and bytes.
fn gguf(metadata: &[(&str, u32)], tensors: &[(&str, u32, u64, usize)]) -> Vec<u8> {
    let long = |number: usize| (number as u64).to_le_bytes().to_vec();
    let text = |text: &str| [long(text.len()), text.into()].concat();
    let mut file = [b"GGUF\x03\0\0\0".into(), long(tensors.len()), long(metadata.len())].concat();
    for (key, value) in metadata {
        file.extend([text(key), 4u32.to_le_bytes().into(), value.to_le_bytes().into()].concat());
    }
    let mut offset = 0;
    for (name, kind, width, bytes) in tensors {
        file.extend(
            [&text(name)[..], &1u32.to_le_bytes(), &width.to_le_bytes(), &kind.to_le_bytes(), &long(offset)].concat(),
        );
        offset += bytes.next_multiple_of(32);
    }
    file.resize(file.len().next_multiple_of(32) + offset, 0);
    file
}

/// A part with one tensor, of a model that has one in each.
pub(crate) fn gguf_part(index: u32, count: u32) -> Vec<u8> {
    let metadata = [("split.no", index), ("split.count", count), ("split.tensors.count", count)];
    gguf(&metadata, &[(&format!("w{index}"), 0, 8, 32)])
}

/// A safetensors file with one tensor.
fn single(name: &str, dtype: &str, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let header = json!({name: {"dtype": dtype, "shape": shape, "data_offsets": [0, data.len()]}}).to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

fn byte(name: &str) -> Vec<u8> {
    single(name, "U8", &[], &[7])
}

#[track_caller]
fn assert_says(folder: &TempDir, arguments: &str, succeeds: bool, parts: &[&str]) {
    let text = run(folder, arguments, succeeds);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(parts.iter().all(|part| words.contains(part)), "{text}");
}

#[test]
fn foreign_dtypes_list_under_their_own_names_and_only_a_bad_tensor_fails() {
    for name in ["dtypes.safetensors", "dtypes.pt"] {
        let folder = with_fixture(name);
        let rows = ["torch.float64 f64 [5] 40 B", "torch.float8_e4m3fn f8_e4m3 [256]", "unreadable.c64 c64 [1] 8 B"];
        assert_says(&folder, &format!("tensors {name}"), true, &rows);
        assert_eq!(
            described(&folder, &format!("{name} torch.uint16")),
            json!({"name": "torch.uint16", "shape": [3], "dtype": "u16", "read_as": "i32", "scheme": null, "bytes": 6,
                "values": [0, 1, 65535]})
        );
        assert_says(
            &folder,
            &format!("tensors {name} unreadable.u64"),
            false,
            &[name, "9223372036854775808 does not fit"],
        );
        assert_says(&folder, &format!("tensors {name} unreadable.f64"), false, &["1e300 does not fit"]);
        assert_says(&folder, &format!("convert {name} out"), false, &["\"unreadable.c64\"", "listed but not read"]);
        assert!(!folder.path().join("out").exists());
    }
    let folder =
        holding([("f4", single("w", "F4", &[4], &[0x71, 0xa4])), ("f6", single("w", "F6_E2M3", &[4], &[0; 3]))]);
    assert_eq!(described(&folder, "f4 w")["values"], json!([0.5, 6.0, 2.0, -1.0]));
    assert_says(&folder, "convert f4 out", true, &["wrote f4 as f16, in 1 tensor"]);
    assert_says(&folder, "tensors f6", true, &["w f6_e2m3 [4] 3 B"]);
}

#[test]
fn a_gguf_lists_whatever_types_it_has() {
    let tensors = [("a", 16, 512, 132), ("b", 34, 256, 54), ("c", 999, 7, 64), ("d", 28, 2, 16), ("e", 25, 2, 4)];
    let folder = holding([("in.gguf", gguf(&[], &tensors))]);
    let rows =
        ["a iq2_xxs [512] 132 B", "b tq1_0 [256] 54 B", "c type_999 [7] 64 B", "d f64 [2] 16 B", "e i16 [2] 4 B"];
    assert_says(&folder, "tensors in.gguf", true, &rows);
    assert_eq!(described(&folder, "in.gguf d")["values"], json!([0.0, 0.0]));
    for arguments in ["tensors in.gguf a", "convert in.gguf out", "convert in.gguf out --dtype f16"] {
        assert_says(&folder, arguments, false, &["tensor \"a\"", "iq2_xxs"]);
    }
}

#[test]
fn pytorch_and_numpy_files_convert_and_keep_their_plain_data() {
    let values = |path: PathBuf| -> BTreeMap<_, _> {
        let contents = |tensor: Tensor| (tensor.shape().to_vec(), tensor.cast(DType::F32).to_vec::<f32>().unwrap());
        safetensors::load(path, Device::default()).unwrap().into_iter().map(|(name, x)| (name, contents(x))).collect()
    };
    for name in ["checkpoint.pt", "checkpoint-legacy.bin"] {
        let folder = with_fixture(name);
        run(&folder, "convert . out", true);
        assert_eq!(values(folder.path().join("out")), values(fixture("checkpoint.expected.safetensors")));
        assert_eq!(described(&folder, "out")["metadata"]["epoch"], "3");
    }
    assert_says(&with_fixture("fortran.npy"), "tensors .", true, &["fortran f64 [2, 3, 4]"]);
    assert_says(&with_fixture("arrays-deflated.npz"), "tensors .", true, &["big.u2 u16", "unreadable.str str [2]"]);
    assert_says(&with_fixture("refused-module.pt"), "tensors .", false, &["torch.nn.modules.linear.Linear"]);
}

#[test]
fn a_split_gguf_is_whole_or_refused() {
    let name = |number: u32| format!("m-{number:05}-of-00003.GGUF");
    let folder = holding((0..3).map(|index| (name(index + 1), gguf_part(index, 3))));
    let path = |number| folder.path().join(name(number));
    for source in [name(1), name(3), ".".into()] {
        assert_says(&folder, &format!("convert {source} out"), true, &["3 tensors"]);
    }
    assert_eq!(described(&folder, "out")["metadata"], json!({"format": "pt"}));
    fs::rename(path(2), folder.path().join("renamed")).unwrap();
    assert_says(&folder, "convert renamed out", false, &["one of 3 parts"]);
    for source in [name(1), ".".into()] {
        assert_says(&folder, &format!("convert {source} out"), false, &[&name(2), "missing"]);
    }
    fs::copy(path(3), path(2)).unwrap();
    assert_says(&folder, "tensors .", false, &[&name(2), "part 3 of 3"]);
    fs::write(path(2), gguf(&[("split.no", 1), ("split.count", 3)], &[])).unwrap();
    assert_says(&folder, "tensors .", false, &["2 tensors, and should have 3"]);
}

#[test]
fn a_folder_with_numbered_shards_and_no_index_is_whole_or_refused() {
    let folder = holding([("m-00001-of-00002.safetensors", byte("a"))]);
    assert_says(&folder, "tensors .", false, &["m-00002-of-00002.safetensors", "missing"]);
    assert_says(&folder, "tensors m-00001-of-00002.safetensors", true, &["1 tensors"]);
    fs::write(folder.path().join("m-00002-of-00002.safetensors"), byte("b")).unwrap();
    assert_says(&folder, "tensors .", true, &["2 tensors"]);
    for [present, absent] in [["00001-of-000002", "00002-of-000002"], ["002-of-002", "001-of-002"]] {
        let folder = holding([(format!("m-{present}.safetensors"), byte("a"))]);
        assert_says(&folder, "tensors .", false, &[absent, "missing"]);
    }
    assert_says(&holding([("fold-1-of-5.safetensors", byte("a"))]), "tensors .", true, &["1 tensors"]);
}

#[test]
fn a_shard_whose_fellows_are_missing_does_not_pass_for_the_model() {
    let index = json!({"weight_map": {"a": "./a.safetensors", "b": "b.safetensors"}}).to_string().into_bytes();
    for name in ["INDEX.JSON", "unet.safetensors.index.json"] {
        let folder = holding([(name, index.clone()), ("a.safetensors", byte("a"))]);
        assert_says(&folder, "convert . out", false, &["b.safetensors", "no such file"]);
        // An index of other files says nothing of this one.
        fs::rename(folder.path().join("a.safetensors"), folder.path().join("merged.safetensors")).unwrap();
        assert_says(&folder, "tensors .", true, &["1 tensors"]);
    }
}

#[cfg(unix)]
#[test]
fn the_name_of_a_corrupt_shard_is_escaped() {
    for (name, shown) in [("a\u{1b}[2J", "a\\u{1b}[2J"), ("a\r\nerror: b", "a\\r\\nerror: b")] {
        let index = json!({"weight_map": {"w": name}}).to_string().into_bytes();
        let too_large = single("w", "U64", &[], &[0xff; 8]);
        for (bytes, arguments) in [(b"corrupt".to_vec(), "tensors index.json"), (too_large, "convert index.json out")] {
            let text = run(&holding([("index.json", index.clone()), (name, bytes)]), arguments, false);
            assert!(text.contains(shown) && !text.trim_end().contains(char::is_control), "{text:?}");
        }
    }
}

#[test]
fn names_are_known_in_any_case_and_safetensors_come_before_pickles() {
    let index = json!({"weight_map": {"a": "A.SAFETENSORS", "b": "./B.SAFETENSORS"}}).to_string().into_bytes();
    for name in ["INDEX.JSON", "Model.Safetensors.Index.Json"] {
        let folder = holding([(name, index.clone()), ("A.SAFETENSORS", byte("a")), ("B.SAFETENSORS", byte("b"))]);
        assert_says(&folder, &format!("tensors {name}"), true, &["2 tensors"]);
        assert_says(&folder, "tensors .", true, &["2 tensors"]);
    }
    for names in [
        ["ONLY.SafeTensors", "pytorch_model.bin"],
        ["pytorch_model.bin", "optimizer.pt"],
        ["m.PTH", "training_args.bin"],
    ] {
        assert_says(&holding(names.map(|name| (name, byte(name)))), "tensors .", true, &[names[0]]);
    }
}

#[cfg(unix)]
#[test]
fn a_model_may_have_more_shards_than_the_process_has_descriptors() {
    let names: BTreeMap<_, _> =
        (0..1100).map(|number| (format!("w{number}"), format!("{number}.safetensors"))).collect();
    let folder = holding(names.iter().map(|(tensor, file)| (file, byte(tensor))));
    fs::write(folder.path().join("model.safetensors.index.json"), json!({"weight_map": names}).to_string()).unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "ulimit -n 1024 && exec \"$0\" convert . out"]).arg(crate::command().get_program());
    let output = shell.current_dir(&folder).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1100 tensors"), "{output:?}");
}

/// A limit on descriptors is the whole process's, so the test runs itself again under one.
#[cfg(unix)]
#[test]
fn a_shard_that_keeps_no_descriptor_must_stay_as_and_where_it_is() {
    if std::env::var_os("CONSORT_TEST_FEW_DESCRIPTORS").is_none() {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", "ulimit -n 64 && exec \"$0\" --exact \"$1\""]).env("CONSORT_TEST_FEW_DESCRIPTORS", "1");
        shell.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
        let output = shell.output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let name = |number: u32| format!("m-{number:05}-of-00099.safetensors");
    let folder = holding((1..=99).map(|number| (name(number), byte(&number.to_string()))));
    let path = |number| folder.path().join(name(number));
    let library = consort::library::FileLibrary::open(&folder, Device::default()).unwrap();
    fs::remove_file(path(1)).unwrap();
    fs::write(path(97), "").unwrap();
    fs::rename(path(99), path(98)).unwrap();
    for readable in ["1", "96"] {
        assert_eq!(library.tensor(readable).unwrap().item::<u8>().unwrap(), 7);
    }
    for (lost, cause) in [("97", "has changed"), ("98", "has changed"), ("99", "cannot be opened again")] {
        let error = library.tensor(lost).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[cfg(unix)]
#[test]
fn a_broken_link_is_named() {
    let index = json!({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).to_string();
    for (links, source) in [
        (&["model.safetensors.index.json", "a.safetensors", "b.safetensors"][..], "."),
        (&["model.safetensors", "other.safetensors"], "."),
        (&["a.gguf", "b.gguf"], "."),
        (&["a.safetensors"], "shards.json"),
        (&["weights"], "./weights"),
    ] {
        let folder = holding([("shards.json", &index)]);
        links.iter().for_each(|link| std::os::unix::fs::symlink("../../blobs/1f", folder.path().join(link)).unwrap());
        assert_says(&folder, &format!("tensors {source}"), false, &[links[0], "broken link to \"../../blobs/1f\""]);
    }
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let hostile = "\u{1b}[2J\u{9b}\u{7f}\u{202e}\u{2066}\u{200b}\u{2028}\u{e0041}";
    let ordinary = "poids.é.权重.भार्.e\u{301}.\\\"";
    let name = format!("w{hostile}");
    let folder = holding([
        ("in.gguf", gguf(&[(&name, 1)], &[(&name, 0, 8, 32), (ordinary, 0, 8, 32)])),
        ("dtype", single("w", hostile, &[1], &[0])),
        ("odd", single(&name, "F32", &[1, 1], &[0; 4])),
        ("index.json", json!({"weight_map": {"w": name}}).to_string().into()),
    ]);
    for (arguments, succeeds) in [
        ("tensors in.gguf", true),
        ("tensors in.gguf --json", true),
        (&format!("tensors in.gguf {name}"), true),
        (&format!("tensors in.gguf {name} --json"), true),
        ("tensors in.gguf w", false),
        ("tensors dtype", true),
        ("tensors dtype w", false),
        ("convert odd out --quant q8_0", true),
        ("tensors index.json", false),
    ] {
        let text = run(&folder, arguments, succeeds);
        assert!(
            text.contains("202e") && !text.contains(|c| c != '[' && !"2J".contains(c) && hostile.contains(c)),
            "{text:?}"
        );
    }
    assert!(run(&folder, "tensors in.gguf", true).contains(ordinary));
    let listed: Vec<Value> = serde_json::from_value(described(&folder, "in.gguf")["tensors"].take()).unwrap();
    assert_eq!(listed[1]["name"], name);
}
