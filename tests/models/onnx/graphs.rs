//! Small graphs, for what the exported models do not reach.

use super::writer::{
    self, BOOL, FLOAT, INT4, INT32, INT64, Message, UINT8, function, graph, header, integers, load, model, node,
};
use super::*;
use crate::fixtures::assert_has;

fn apply(model: consort::Result<OnnxModel>, x: &Tensor) -> Tensor {
    model.unwrap().run([("x", x)]).unwrap()["y"].clone()
}

fn ramp<const N: usize>(shape: [usize; N]) -> Tensor {
    (Tensor::arange(0, shape.iter().product::<usize>(), 1, CPU) * 0.7).sin().reshape(&shape[..])
}

#[test]
fn nodes_may_be_in_any_order() {
    let x = ramp([3]);
    assert_eq!(floats(&apply(function(&[node("y = Neg a"), node("a = Relu x")], &[]), &x)), floats(&-x.relu()));
}

#[test]
fn operands_that_do_not_fit_name_their_node() {
    let error = |nodes: &[Message], tensors: &[Message]| {
        function(nodes, tensors).unwrap().run([("x", &ramp([2, 3]))]).unwrap_err()
    };
    assert_eq!(error(&[node("a = Relu x"), node("y = MatMul a a")], &[]).module(), Some("make_y"));
    assert_has(error(&[node("y = LSTM x x x")], &[]), "make_y");
    let reshape = error(&[node("y = Reshape x shape")], &[integers("shape", &[2], &[-1, 4])]);
    assert_has(reshape, "node \"make_y\" (Reshape): [2, 3] cannot be reshaped to [-1, 4]");
}

#[test]
fn dtypes_that_onnx_does_not_allow_are_not_converted() {
    let tensors = [integers("whole", &[1], &[1]), writer::floats("half", &[1], &[0.5])];
    for (text, cause) in [
        ("y = Add whole half", "it cannot mix i64 and f32"),
        ("y = Div x whole", "it cannot mix f32 and i64"),
        ("y = Max x half whole", "it cannot mix f32 and i64"),
        ("y = Gather x half", "its input 1 must be integers, not f32"),
        ("y = ScatterElements x half half", "its input 1 must be integers, not f32"),
        ("y order = TopK x half", "its input 1 must be integers, not f32"),
        ("y = DFT whole", "its signal must be floats, not i64"),
        ("y = Unsqueeze x half", "its input 1 must be integers, not f32"),
    ] {
        assert_has(function(&[node(text)], &tensors).unwrap().run([("x", &ramp([2]))]).unwrap_err(), cause);
    }
}

/// Constants are computed on the host, and inputs on the device.
#[test]
fn integers_come_out_the_same_on_the_host_and_on_the_device() {
    let a = [7, -7, 7, -7, i64::MAX, i64::MIN + 1, (1 << 53) + 1, 0];
    let b = [2, 2, -2, -2, 3, 1_000_003, 1, 5];
    type Expected = fn(i64, i64) -> i64;
    let operators: [(Message, Expected); 4] = [
        (node("y = Div a b"), |a, b| a / b),
        (node("y = Mod a b").int("fmod", 1), |a, b| a % b),
        (node("y = Mod a b"), |a, b| (a % b + b) % b),
        (node("y = Min a b"), i64::min),
    ];
    for (node, expected) in operators {
        let want: Vec<i64> = a.into_iter().zip(b).map(|(a, b)| expected(a, b)).collect();
        let nodes = [node];
        let folded =
            load(model(graph(&[], &nodes, &[integers("a", &[8], &a), integers("b", &[8], &b)], &[("y", INT64)]), 18));
        let open = load(model(graph(&[("a", INT64), ("b", INT64)], &nodes, &[], &[("y", INT64)]), 18));
        let inputs: Tensors =
            [("a", a), ("b", b)].map(|(name, x)| (name.into(), Tensor::from_slice(&x, [8], CPU))).into();
        assert_eq!(folded.unwrap().run(&Tensors::new()).unwrap()["y"].to_vec::<i64>().unwrap(), want);
        assert_eq!(open.unwrap().run(&inputs).unwrap()["y"].to_vec::<i64>().unwrap(), want);
    }
}

#[test]
fn a_form_whose_shapes_do_not_suit_the_fused_operation_runs_as_it_is_written() {
    let x = ramp([2, 3, 4, 4]);
    let attention = |axis| {
        let softmax = node("weights = Softmax scores").int("axis", axis);
        function(&[node("scores = MatMul x x"), softmax, node("y = MatMul weights x")], &[])
    };
    let norm = |axis| {
        let nodes = [
            "squares = Mul x x",
            "mean = ReduceMean squares axes",
            "sum = Add mean eps",
            "root = Sqrt sum",
            "y = Div x root",
        ];
        function(&nodes.map(node), &[integers("axes", &[1], &[axis]), writer::floats("eps", &[], &[0.5])])
    };
    for axis in [-1, 3, 2, 0] {
        assert!(error(&apply(attention(axis), &x), &x.matmul(&x).softmax(axis).matmul(&x)) < 1e-6);
        assert!(error(&apply(norm(axis), &x), &(&x / ((&x * &x).mean_keepdim(axis) + 0.5).sqrt())) < 1e-6);
        let ran = spans(&attention(axis).unwrap(), &[("x".into(), x.clone())].into(), "op");
        assert_eq!(ran.contains_key("op=Softmax"), [2, 0].contains(&axis));
    }
}

#[test]
fn a_loop_runs_until_its_condition_fails() {
    let nodes = ["next = Add state state", "total = ReduceSum next", "more = Less total bound", "row = Identity next"];
    let inputs = [("turn", INT64), ("goes_on", BOOL), ("state", FLOAT)];
    let body = graph(&inputs, &nodes.map(node), &[], &[("more", BOOL), ("next", FLOAT), ("row", FLOAT)]);
    let tensors = [header("start", BOOL, &[]).bytes(9, [1]), writer::floats("bound", &[], &[10.0])];
    let rows = apply(
        function(&[node("last y = Loop _ start x").subgraph("body", body)], &tensors),
        &Tensor::ones([1], DType::F32, CPU),
    );
    assert_eq!((rows.shape(), floats(&rows)), (&[4, 1][..], vec![2.0, 4.0, 8.0, 16.0]));
}

#[test]
fn of_several_writes_to_one_place_the_last_holds() {
    let tensors = [integers("places", &[3, 1], &[2, -3, 2]), writer::floats("updates", &[3], &[5.0, 6.0, 7.0])];
    let y = apply(function(&[node("y = ScatterND x places updates")], &tensors), &Tensor::ones([3], DType::F32, CPU));
    assert_eq!(floats(&y), [6.0, 1.0, 7.0]);
}

#[test]
fn four_bit_weights_have_their_values() {
    // The values are -8, 7, -1 and 2, in two blocks.
    let tensors = [header("w", INT4, &[4]).bytes(9, [0x78, 0x2f]), writer::floats("scales", &[2], &[0.5, 2.0])];
    let nodes = [node("real = DequantizeLinear w scales").int("axis", 0).int("block_size", 2), node("y = Mul x real")];
    assert_eq!(floats(&apply(function(&nodes, &tensors), &Tensor::ones([4], DType::F32, CPU))), [-4.0, 3.5, -2.0, 4.0]);

    // Each of two rows has the values 0 to 15, less the usual zero point of 8.
    let row = [0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe];
    let tensors =
        [header("w", UINT8, &[2, 1, 8]).bytes(9, row.repeat(2)), writer::floats("scales", &[2], &[0.5, -2.0])];
    let product = node("y = com.microsoft.MatMulNBits x w scales").int("K", 16).int("N", 2).int("block_size", 16);
    let weight = (Tensor::arange(-8.0, 8.0, 1.0, CPU).unsqueeze(1)) * Tensor::from_vec(vec![0.5f32, -2.0], [2], CPU);
    let x = ramp([3, 16]);
    assert!(error(&apply(function(&[product], &tensors), &x), &x.matmul(&weight)) < 1e-4);
}

#[test]
fn a_long_sum_of_integer_products_is_exact() {
    let weight = header("w", UINT8, &[1001, 1]).bytes(9, [255; 1001]);
    let graph = graph(&[("x", UINT8)], &[node("y = MatMulInteger x w")], &[weight], &[("y", INT32)]);
    let y = apply(load(model(graph, 18)), &Tensor::full([1, 1001], 255, DType::U8, CPU));
    assert_eq!(y.item::<i32>().unwrap(), 1001 * 255 * 255);
}

#[test]
fn a_key_that_two_masks_hide_is_hidden_once() {
    let nodes = ["scores = MatMul x x", "once = Where never scores least", "twice = Where never once least"];
    let nodes = [&nodes[..], &["weights = Softmax twice", "y = MatMul weights x"]].concat();
    let tensors = [header("never", BOOL, &[1]).bytes(9, [0]), writer::floats("least", &[], &[f32::MIN])];
    let x = ramp([1, 1, 3, 3]);
    let y = apply(function(&nodes.into_iter().map(node).collect::<Vec<_>>(), &tensors), &x);
    assert!(error(&y, &x.mean_keepdim(2).expand(x.shape())) < 1e-6);
}

#[test]
fn integers_keep_all_their_digits() {
    let x = Tensor::from_vec(vec![(1i64 << 24) + 1; 2], [2], CPU);
    let result = |text| {
        let graph = graph(&[("x", INT64)], &[node(text)], &[writer::floats("two", &[], &[2.0])], &[("y", INT64)]);
        apply(load(model(graph, 18)), &x).to_vec::<i64>().unwrap()[0]
    };
    assert_eq!([result("y = ReduceMean x"), result("y = Pow x two")], [(1 << 24) + 1, ((1i64 << 24) + 1).pow(2)]);
}

#[test]
fn a_loop_with_no_turn_gives_no_rows_of_the_declared_shape() {
    let inputs = [("turn", INT64), ("goes_on", BOOL)];
    let sizes = Message::default().bytes(1, Message::default().number(1, 2));
    let declared = Message::default().bytes(1, Message::default().number(1, FLOAT).bytes(2, sizes));
    let body = graph(&inputs, &[node("row = Relu x")], &[], &[("goes_on", BOOL)]);
    let body = body.bytes(12, Message::default().bytes(1, "row").bytes(2, declared));
    let model = function(&[node("y = Loop turns _").subgraph("body", body)], &[integers("turns", &[], &[0])]);
    assert_eq!(apply(model, &ramp([2])).shape(), [0, 2]);
}

#[test]
fn extreme_shapes_end_quickly() {
    let product = function(&[node("y = ReduceProd x").int("noop_with_empty_axes", 1)], &[]);
    assert_eq!(apply(product, &ramp([1; 8])).shape(), [1; 8]);
    let resize = node("y = Resize x _ scales").text("mode", "linear").int("antialias", 1);
    let shrunk = apply(function(&[resize], &[writer::floats("scales", &[2], &[1.0, 1e-6])]), &ramp([1, 4]));
    assert_eq!(shrunk.shape(), [1, 0]);
}

#[test]
fn a_sequence_of_length_zero_ends_in_zeros() {
    let tensors = [
        writer::floats("w", &[1, 1, 1], &[1.0]),
        header("lengths", INT32, &[2]).bytes(9, [0, 0, 0, 0, 1, 0, 0, 0]),
        writer::floats("first", &[1, 2, 1], &[0.5, 0.5]),
    ];
    let y = apply(
        function(&[node("all y = RNN x w w _ lengths first")], &tensors),
        &Tensor::ones([1, 2, 1], DType::F32, CPU),
    );
    assert!(error(&y, &Tensor::from_vec(vec![0.0, 1.5f32.tanh()], [1, 2, 1], CPU)) < 1e-6);
}

#[test]
fn a_fourier_transform_has_its_values_and_its_inverse_undoes_it() {
    let signal = Tensor::from_vec(vec![1f32, 2.0, 3.0, 5.0, 8.0, 13.0], [1, 6, 1], CPU);
    let sizes = [integers("two", &[], &[2]), integers("four", &[], &[4])];
    let frames = apply(function(&[node("y = STFT x two _ four")], &sizes), &signal);
    assert_eq!(frames.shape(), [1, 2, 3, 2]);
    assert_eq!(floats(&frames), [11.0, 0.0, -2.0, 3.0, -3.0, 0.0, 29.0, 0.0, -5.0, 8.0, -7.0, 0.0]);

    for (length, is_one_sided) in [(6, 0), (6, 1), (7, 0), (7, 1)] {
        let nodes = [node("bins = DFT x"), node("y = DFT bins length").int("inverse", 1)];
        let nodes = nodes.map(|node| node.int("onesided", is_one_sided));
        let x = ramp([2, length, 3, 1]);
        let y = apply(function(&nodes, &[integers("length", &[], &[length as i64])]), &x);
        assert!(error(&y.narrow(3, 0, 1), &x) < 1e-6);
    }
    let too_long = function(&[node("y = DFT x")], &[]).unwrap().run([("x", &ramp([1, 8193, 1]))]);
    assert_has(too_long.unwrap_err(), "its length must be from 1 to 8192, not 8193");
}

#[test]
fn patches_that_overlap_are_added() {
    let tensors = [integers("image", &[2], &[2, 2]), integers("kernel", &[2], &[2, 2])];
    let model = || function(&[node("y = Col2Im x image kernel").ints("pads", &[0, 0, 0, 1])], &tensors);
    let y = apply(model(), &Tensor::arange(0.0, 8.0, 1.0, CPU).reshape([1, 4, 2]));
    assert_eq!((y.shape(), floats(&y)), (&[1, 1, 2, 2][..], vec![0.0, 3.0, 4.0, 11.0]));
    assert_has(
        model().unwrap().run([("x", &ramp([1, 4, 3]))]).unwrap_err(),
        "is not patches of [2, 2] at [1, 2] places",
    );
}

/// onnxruntime gives other results for most of these.
#[test]
fn corner_cases_follow_the_specification() {
    let x = Tensor::arange(0.0, 5.0, 1.0, CPU).reshape([1, 1, 5]);
    let result = |node: Message, tensors: &[Message]| floats(&apply(function(&[node], tensors), &x));
    let pool = |kernel, stride| node("y = MaxPool x").ints("kernel_shape", &[kernel]).ints("strides", &[stride]);
    assert_eq!(result(pool(2, 2).text("auto_pad", "VALID").int("ceil_mode", 1), &[]), [1.0, 3.0]);
    assert_eq!(result(pool(1, 2).text("auto_pad", "SAME_UPPER"), &[]), [0.0, 2.0, 4.0]);
    assert_has(function(&[pool(1, 3).text("auto_pad", "SAME_UPPER")], &[]).unwrap_err(), "MaxPool with SAME padding");

    let bounds = [integers("last", &[1], &[-1]), integers("most", &[1], &[i64::MAX])];
    assert!(result(node("y = Slice x last most last last"), &bounds).is_empty());

    let resize =
        node("y = Resize x _ scales").text("mode", "linear").text("coordinate_transformation_mode", "asymmetric");
    let resized = result(resize, &[writer::floats("scales", &[3], &[1.0, 1.0, 1.125])]);
    assert!(distance(&resized, &[0.0, 1.0, 2.0, 3.0, 4.0].map(|place| place / 1.125)) < 1e-6);

    let inputs = [("turn", INT64), ("goes_on", BOOL)];
    let body = graph(
        &inputs,
        &["ends = Less turn turn", "row = ReduceMax x"].map(node),
        &[],
        &[("ends", BOOL), ("row", FLOAT)],
    );
    assert_eq!(result(node("y = Loop turns _").subgraph("body", body), &[integers("turns", &[], &[3])]), [4.0; 3]);
}

#[test]
fn a_sum_in_einsum_keeps_its_dtype() {
    let nodes = [node("sums = Einsum x").text("equation", "ij->i"), node("y = Add sums x")];
    let model = load(model(graph(&[("x", INT32)], &nodes, &[], &[("y", INT32)]), 18));
    let y = apply(model, &Tensor::from_vec(vec![1, 2, 3, 4], [2, 2], CPU));
    assert_eq!(y.to_vec::<i32>().unwrap(), [4, 9, 6, 11]);
}

#[test]
fn the_rows_of_a_loop_with_no_turn_may_be_indices_though_they_declare_no_dtype() {
    let body = graph(&[("turn", INT64), ("goes_on", BOOL)], &[node("row = Identity turn")], &[], &[("goes_on", BOOL)]);
    let body = body.bytes(12, Message::default().bytes(1, "row"));
    let nodes =
        [node("rows = Loop zero _").subgraph("body", body), node("next = Add rows zero"), node("y = Gather x next")];
    assert_eq!(apply(function(&nodes, &[integers("zero", &[], &[0])]), &ramp([2])).shape(), [0]);
}
