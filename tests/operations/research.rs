//! Composed operators and their layers: what the conformance cases cannot show.

use consort::nn::{BatchNorm1d, ConvTranspose2d, Embedding, Forward, GroupNorm, Linear, Module, Param, Sequential};
use consort::{
    ConvOptions, CrossEntropyOptions, DType, Interpolation, PadMode, PoolOptions, Reduction, Tensor, module,
};

use crate::values::{assert_close, failure, floats, list, tested, wave};

#[test]
fn small_and_large_arguments_keep_their_digits() {
    let points: Vec<f32> = (-300..=45).map(|power| 1.1f32.powi(power)).flat_map(|x| [x, -x]).collect();
    type Pair = (fn(&Tensor) -> Tensor, fn(f64) -> f64);
    let functions: [Pair; 5] = [
        (Tensor::expm1, f64::exp_m1),
        (Tensor::atan, f64::atan),
        (Tensor::softplus, |x| x.exp().ln_1p()),
        (Tensor::mish, |x| x * x.exp().ln_1p().tanh()),
        (|x| x.elu(1.0), |x| if x > 0.0 { x } else { x.exp_m1() }),
    ];
    for (number, (function, exact)) in functions.into_iter().enumerate() {
        for (&x, got) in points.iter().zip(floats(&function(&list(&points)))) {
            let want = exact(x.into());
            assert!(
                (f64::from(got) - want).abs() <= 1e-5 * want.abs(),
                "function {number} of {x} is {got}, not {want}"
            );
        }
    }
    assert_eq!(floats(&Tensor::linspace(0.1, 0.0, 1001, tested()).slice(-1)), [0.0]);
}

#[test]
fn bad_arguments_are_errors_that_name_their_cause() {
    let x = wave(&[1, 2, 4, 4], 0, tested());
    let weight = wave(&[2, 2, 1, 1], 0, tested());
    let matrix = wave(&[2, 3], 0, tested());
    let labels = Tensor::zeros([2], DType::I64, tested());
    let plain = ConvOptions::default();
    let mistakes = [
        (Tensor::einsum("ij,jk", &[&matrix]), "2 operands"),
        (Tensor::einsum("ij,jk", &[&matrix, &matrix]), "`j` has the sizes 3 and 2"),
        (Tensor::einsum("ii", &[&matrix]), "in one operand"),
        (Tensor::einsum("ijk", &[&matrix]), "does not fit"),
        (Tensor::einsum("...ijk", &[&matrix]), "does not fit"),
        (Tensor::einsum("ij->k", &[&matrix]), "`k`"),
        (Tensor::einsum("ij->ii", &[&matrix]), "twice"),
        (Tensor::einsum("é1", &[&matrix]), "not a letter"),
        (Tensor::einsum("......", &[&matrix]), "not a letter"),
        (Tensor::einsum("ij,ij", &[&matrix, &matrix.cast(DType::I32)]), "cast one"),
        (Tensor::einsum("abcd,efgh,ijkl,ijkl->abcdefghi", &[&x; 4]), "limit of 8"),
        (Tensor::einsum("", &[]), "1 to 64"),
        (x.conv2d(&weight, None, plain.output_padding(1)), "only a transposed"),
        (x.conv_transpose2d(&weight, None, plain.output_padding(1)), "less than the stride"),
        (x.conv_transpose2d(&weight, None, plain.padding(2)), "no output"),
        (x.conv_transpose2d(&weight, None, plain.stride(0)), "stride"),
        (x.conv_transpose2d(&weight, None, plain.groups(0)), "groups"),
        (x.conv_transpose2d(&weight, None, plain.stride(1 << 30)), "too many elements"),
        (x.conv_transpose2d(&weight.slice(..1), None, plain), "2 channels"),
        (x.conv_transpose2d(&weight, Some(&list(&[1.0])), plain), "bias must be [2]"),
        (ConvTranspose2d::new(2, 5, 1, plain.groups(2), tested()).without_bias().forward(&x), "5 filters"),
        (x.group_norm(3, None, None, 1e-5), "3 groups"),
        (x.group_norm(0, None, None, 1e-5), "0 groups"),
        (x.interpolate([4], Interpolation::Nearest), "as many more"),
        (x.interpolate([0, 4], Interpolation::Nearest), "cannot resize"),
        (x.interpolate([usize::MAX, 4], Interpolation::Nearest), "too many elements"),
        (x.cast(DType::I32).interpolate([2, 2], Interpolation::Cubic { align_corners: true }), "floats"),
        (matrix.pad_with(&[[0, 0], [3, 0]], PadMode::Reflect), "too wide"),
        (matrix.pad_with(&[[0, 0], [0, 4]], PadMode::Circular), "too wide"),
        (matrix.pad_with(&[[0, 0], [i64::MAX, 4]], PadMode::Replicate), "too many elements"),
        (matrix.pad_with(&[[0, 0], [-2, -2]], PadMode::Replicate), "cut more"),
        (x.avg_pool2d(PoolOptions::new(2).dilation(2)), "only max pooling"),
        (x.max_pool2d(PoolOptions::new(3).dilation(2)), "does not fit"),
        (x.max_pool2d(PoolOptions::new(2).stride(0).ceil_mode(true)), "stride"),
        (matrix.cross_entropy_with(&labels, CrossEntropyOptions::default().label_smoothing(1.5)), "from 0 to 1"),
        (matrix.cross_entropy_weighted(&labels, &list(&[1.0]), CrossEntropyOptions::default()), "must be [3]"),
        (matrix.cross_entropy_with(&matrix, CrossEntropyOptions::default().ignore_index(0)), "cannot be ignored"),
        (matrix.huber_loss(&matrix, 0.0, Reduction::Mean), "delta"),
        (matrix.vector_norm(f64::NAN, 0), "NaN"),
        (labels.softplus(), "floats"),
        (Tensor::linspace(0.0, f64::INFINITY, 3, tested()), "cannot count"),
    ];
    for (result, cause) in mistakes {
        assert!(failure(&result).to_string().contains(cause), "{} lacks {cause:?}", failure(&result));
    }
}

#[test]
fn einsum_multiplies_in_an_order_that_keeps_its_products_small() {
    // From left to right, the first product would have 2^40 elements.
    let ones = Tensor::ones([1 << 20], DType::F32, tested());
    assert_eq!(floats(&Tensor::einsum("i,j,i,j", &[&ones; 4])), [2f32.powi(40)]);
}

#[test]
fn layers_have_pytorchs_names_shapes_and_statistics() {
    let device = tested();
    let mut model = Sequential::new()
        .layer(ConvTranspose2d::new(4, 6, [3, 2], ConvOptions::default().groups(2).stride(2), device))
        .layer(GroupNorm::new(3, 6, device))
        .function(|x| x.flatten(2, 3))
        .layer(BatchNorm1d::new(6, device));
    let shapes: Vec<String> =
        model.parameters().iter().map(|(name, param)| format!("{name} {:?}", param.shape())).collect();
    assert_eq!(
        shapes,
        ["0.weight [4, 3, 3, 2]", "0.bias [6]", "1.weight [6]", "1.bias [6]", "3.weight [6]", "3.bias [6]"]
    );
    assert_eq!(model.forward(&wave(&[2, 4, 2, 2], 0, device)).shape(), [2, 6, 20]);
    assert!(model.get::<Linear>(0).is_none() && model.get::<GroupNorm>(2).is_none());
    model.get_mut::<GroupNorm>(1).unwrap().freeze();
    assert!(model.clone().get::<GroupNorm>(1).unwrap().weight.is_frozen());

    let mut norm = BatchNorm1d::new(1, device);
    assert_close(&norm.forward(&list(&[1.0, 5.0]).unsqueeze(1)), &[-1.0, 1.0]);
    assert_close(&Tensor::cat(&[norm.running_mean.get(), norm.running_var.get()], 0), &[0.3, 1.7]);
    norm.eval();
    assert_close(&norm.forward(&list(&[2.0]).reshape([1, 1, 1])), &[1.7f32.sqrt()]);
    assert!(failure(&norm.forward(&wave(&[1, 1, 2, 2], 0, device))).to_string().contains("[batch, channels]"));
}

#[derive(Clone)]
struct Block {
    table: Embedding,
    down: Linear,
    gain: Param,
}

module!(Block { table, down, gain });

impl Forward for Block {
    fn forward(&self, ids: &Tensor) -> Tensor {
        self.down.forward(&self.table.forward(ids)) * &self.gain
    }
}

struct Model {
    blocks: Vec<Block>,
}

module!(Model { blocks });

#[test]
fn an_error_names_the_path_of_its_module() {
    let block = |width, gains| Block {
        table: Embedding::new(3, 4, tested()),
        down: Linear::new(width, 2, tested()),
        gain: Param::new(wave(&[gains], 0, tested())),
    };
    let mut model = Model { blocks: vec![block(4, 2), block(5, 2), block(4, 3)] };
    let ids = |id: i64| Tensor::full([1], id, DType::I64, tested());
    assert_eq!(failure(&model.blocks[1].forward(&ids(0))).module(), None);

    model.eval();
    // Listing a part of the model does not shorten the paths, and neither does changing the values.
    model.blocks[1].down.freeze();
    model.blocks[0].table.weight.set(&wave(&[3, 4], 0, tested())).unwrap();
    let errors = [(0, 3), (1, 0), (2, 0)].map(|(block, id)| failure(&model.blocks[block].forward(&ids(id))));
    assert_eq!(errors.each_ref().map(|error| error.module().unwrap()), ["blocks.0.table", "blocks.1.down", "blocks.2"]);
    assert!(errors[1].to_string().contains("(in blocks.1.down, [1, 4], [2, 5]"), "{}", errors[1]);

    let output = model.blocks[0].down.forward(&wave(&[4], 0, tested())).sum_all();
    output.backward().unwrap();
    assert_eq!(output.backward().unwrap_err().module(), Some("blocks.0.down"));
}

#[test]
fn a_norm_is_the_same_for_rows_of_every_length() {
    for (rows, width) in [(3, 31), (3, 32), (2, 1 << 16), (2, 70_001), (1, 70_001)] {
        let values: Vec<f32> = (0..rows * width).map(|index| (index % 7) as f32 - 3.0).collect();
        let norms = floats(&list(&values).reshape([rows, width]).vector_norm(2.0, 1));
        assert_eq!(norms.len(), rows);
        for (norm, row) in norms.iter().zip(values.chunks(width)) {
            let exact = row.iter().map(|&x| f64::from(x * x)).sum::<f64>().sqrt();
            assert!((f64::from(*norm) / exact - 1.0).abs() < 1e-6, "{norm}, not {exact}, for {rows} rows of {width}");
        }
    }
}

#[test]
fn a_large_image_is_interpolated_as_its_columns_are() {
    let x = wave(&[1, 2, 150, 400], 0, tested()).requires_grad();
    for (rows, mode) in
        [(333, Interpolation::Linear { align_corners: false }), (70, Interpolation::Cubic { align_corners: true })]
    {
        let whole = x.interpolate([rows, 400], mode);
        let by_columns = x.squeeze(0).transpose(1, 2).interpolate([rows], mode).transpose(1, 2).unsqueeze(0);
        let gradient = |y: &Tensor| y.pow(2).sum_all().backward().unwrap().get(&x).unwrap().clone();
        assert_close(&whole, &floats(&by_columns));
        assert_close(&gradient(&whole), &floats(&gradient(&by_columns)));
    }
}
