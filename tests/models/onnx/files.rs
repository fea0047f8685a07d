//! Files that are damaged, too large or beyond what Consort supports.

use std::fs;

use super::writer::{self, DOUBLE, FLOAT, Message, function, graph, header, load, model, node};
use super::*;
use crate::fixtures::{assert_has, copy};

#[test]
fn all_that_is_lacking_is_in_one_message() {
    let nodes = [
        node("a = Det x"),
        node("b = Det a"),
        node("c = Relu b").int("colour", 1),
        node("d = Cast c").int("to", DOUBLE),
        node("e = Pad d d").text("mode", "mirror"),
        node("f = org.example.Magic e"),
        node("g = Add f wide x"),
        node("y places = MaxPool g").ints("kernel_shape", &[2]),
    ];
    let error = function(&nodes, &[header("wide", DOUBLE, &[1]).bytes(9, [0; 8])]).unwrap_err();
    for part in [
        "the operator Det (in \"make_a\" and 1 more)",
        "Relu with the attribute \"colour\" (in \"make_c\")",
        "Cast with the dtype f64",
        "Pad with mode = \"mirror\"",
        "the operator org.example.Magic",
        "the dtype f64 (in \"wide\")",
        "Add with 3 inputs",
        "MaxPool with 2 outputs",
    ] {
        assert_has(&error, part);
    }
    let future = model(graph(&[("x", FLOAT)], &[node("y = Relu x")], &[], &[("y", FLOAT)]), 99);
    assert_has(load(future).unwrap_err(), "opset 99");
}

#[test]
fn an_f64_constant_is_taken_only_if_it_is_cast_to_a_float() {
    let scale = node("wide = Constant").value(header("", DOUBLE, &[]).bytes(9, 0.25f64.to_le_bytes()));
    let narrowed =
        [scale.clone(), node("root = Sqrt wide"), node("half = Cast root").int("to", FLOAT), node("y = Mul x half")];
    let x = Tensor::ones([1], DType::F32, CPU);
    assert_eq!(floats(&function(&narrowed, &[]).unwrap().run([("x", &x)]).unwrap()["y"]), [0.5]);
    assert_has(function(&[scale, node("y = Mul x wide")], &[]).unwrap_err(), "the dtype f64 (in \"make_y\")");
}

#[test]
fn a_graph_that_cannot_be_run_says_why() {
    let refusal = |nodes: &[&str]| function(&nodes.iter().map(|text| node(text)).collect::<Vec<_>>(), &[]).unwrap_err();
    assert_has(refusal(&["a = Add x b", "b = Relu a", "y = Relu b"]), "a cycle through the node");
    assert_has(refusal(&["y = Add x y"]), "a cycle through the node \"make_y\"");
    assert_has(refusal(&["y = Add x z"]), "\"z\" is used, but nothing makes it");
    assert_has(refusal(&["y = Relu x", "y = Neg x"]), "\"y\" is defined twice");
    for (tensor, cause) in [
        (writer::floats("w", &[3], &[1.0]), "it has 4 bytes, but f32 [3] takes 12"),
        (writer::floats("w", &[1 << 40, 1 << 40], &[]), "is not possible"),
        (writer::floats("w", &[1; 9], &[1.0]), "past the limit of 8"),
    ] {
        assert_has(function(&[node("y = Add x w")], &[tensor]).unwrap_err(), cause);
    }
}

#[test]
fn limits_of_size_and_nesting_hold() {
    let identity = graph(&[], &[node("y = Identity x")], &[], &[("y", FLOAT)]);
    let nested = |depth| {
        let branch = |inner| node("y = If x").subgraph("then_branch", inner).subgraph("else_branch", identity.clone());
        let inner = (0..depth).fold(identity.clone(), |inner, _| graph(&[], &[branch(inner)], &[], &[("y", FLOAT)]));
        function(&[branch(inner)], &[])
    };
    assert!(nested(20).is_ok());
    assert_has(nested(200).unwrap_err(), "nested too deeply");

    // Each function calls the next one twice.
    let with_functions = |count: usize, last: &str| {
        let define = |number: usize| {
            let callee = if number + 1 == count { last.into() } else { format!("local.F{}", number + 1) };
            let body = [node(&format!("h = {callee} x")), node(&format!("y = {callee} h"))];
            let opset = Message::default().number(2, 18);
            Message::default()
                .bytes(1, format!("F{number}"))
                .bytes(4, "x")
                .bytes(5, "y")
                .each(7, body)
                .bytes(9, opset)
                .bytes(10, "local")
        };
        let main = graph(&[("x", FLOAT)], &[node("y = local.F0 x")], &[], &[("y", FLOAT)]);
        load(model(main, 18).each(25, (0..count).map(define)))
    };
    assert!(with_functions(5, "Relu").is_ok());
    assert_has(with_functions(2, "local.F0").unwrap_err(), "call themselves");
    assert_has(with_functions(30, "Relu").unwrap_err(), "the limit of 250000 nodes");

    let numbers = Message([0x08, 0x00].repeat(5 << 20));
    assert_has(load(numbers).unwrap_err(), "the limit of 8388608 keys and values");
}

#[test]
fn no_cut_or_changed_byte_gives_a_panic() {
    for (name, step) in [("functions-if", 1), ("cnn-torchscript", 7), ("lstm-gru-torchscript", 7)] {
        let (bytes, inputs) = (fs::read(case(name).join("model.onnx")).unwrap(), stored(name, "inputs", CPU));
        let mut refused = 0;
        for place in (0..bytes.len()).step_by(step) {
            assert!(load(&bytes[..place]).is_err(), "{name} cut to {place} bytes");
            let mut changed = bytes.clone();
            changed[place] ^= 1 << (place % 3);
            let ran = load(changed).and_then(|model| model.run(&inputs)?.values().try_for_each(Tensor::wait));
            refused += usize::from(ran.is_err());
        }
        assert!(refused > 100, "{name}: {refused}");
    }
    assert_has(
        load(&fs::read(case("cnn-torchscript").join("model.onnx")).unwrap()[..3000]).unwrap_err(),
        "it is cut off",
    );
    assert_has(load("version https://git-lfs.github.com/spec/v1\n").unwrap_err(), "git lfs pull");
}

#[test]
fn external_data_must_be_whole_and_in_the_models_folder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("model");
    copy(&case("bert-dynamo"), &folder);
    let data = folder.join("model.onnx.data");
    fs::write(&data, &fs::read(&data).unwrap()[..1000]).unwrap();
    assert_has(OnnxModel::from_pretrained(&folder, CPU).unwrap_err(), "model.onnx.data: it is cut off");
    fs::remove_file(&data).unwrap();
    assert_has(OnnxModel::from_pretrained(&folder, CPU).unwrap_err(), "model.onnx.data: the model has no such file");

    let outside = root.path().join("outside.bin");
    fs::write(&outside, [0; 8]).unwrap();
    let located = |location: &str| {
        let weight = header("w", FLOAT, &[2])
            .bytes(13, Message::default().bytes(1, "location").bytes(2, location))
            .number(14, 1);
        let graph = graph(&[("x", FLOAT)], &[node("y = Add x w")], &[weight], &[("y", FLOAT)]);
        fs::write(folder.join("model.onnx"), model(graph, 18)).unwrap();
        OnnxModel::from_pretrained(&folder, CPU)
    };
    fs::create_dir(folder.join("weights")).unwrap();
    fs::write(folder.join("weights/w"), [0; 8]).unwrap();
    assert!(located("weights/w").is_ok());
    for location in ["../outside.bin", "weights/../../outside.bin", outside.to_str().unwrap()] {
        assert_has(located(location).unwrap_err(), "is outside the model's folder");
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link")).unwrap();
        assert_has(located("link").unwrap_err(), "is outside the model's folder");
    }
}
