//! 106 common operators, at sizes that users bring.

use consort::{AttentionOptions, ConvOptions, DType, Device, PoolOptions, Reduction, Result, Tensor};

use crate::timer::Timer;

pub(crate) const CPU: Device = Device::Cpu(0);
pub(crate) const MATRIX: [usize; 2] = [2048, 1024];
const TALL: [usize; 2] = [500_000, 4];
pub(crate) const IMAGES: [usize; 4] = [16, 64, 56, 56];
const PIXELS: [usize; 4] = [16, 224, 224, 3];
const EPS: f64 = 1e-5;

pub(crate) fn randn(shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::randn(shape, CPU)
}

pub(crate) fn integers(below: i64, shape: impl AsRef<[usize]>) -> Tensor {
    Tensor::randint(0..below, shape, CPU)
}

pub(crate) fn run(timer: &mut Timer) -> Result<()> {
    let groups = [rows_and_losses, products, windows, copies, indices, sorts, reductions, elementwise, attention];
    groups.iter().try_for_each(|group| group(timer))
}

fn rows_and_losses(timer: &mut Timer) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let scores = randn([8, 21, 128, 128]);
    let target = y.gt(0).cast(DType::F32);
    timer.case("softmax_last", [&x], |[x]| x.softmax(1))?;
    timer.case("softmax_dim0", [&x], |[x]| x.softmax(0))?;
    timer.case("softmax_dim1_nchw", [&scores], |[x]| x.softmax(1))?;
    timer.case("softmax_width4", [&randn(TALL)], |[x]| x.softmax(1))?;
    let labels = integers(21, [8, 128, 128]);
    timer.case("cross_entropy_nchw_fb", [&scores, &labels], |[x, labels]| x.cross_entropy(labels))?;
    timer.case("bce_logits_fb", [&x], |[x]| x.binary_cross_entropy_with_logits(&target, Reduction::Mean))?;
    timer.case("mse_fb", [&x], |[x]| x.mse_loss(&y, Reduction::Mean))?;

    let images = randn(IMAGES);
    let [mean, variance, weight, bias] = [[64]; 4].map(randn);
    let [row_weight, row_bias] = [[1024]; 2].map(randn);
    let batch_norm = |[x, weight, bias]: &[Tensor; 3]| x.batch_norm(Some(weight), Some(bias), EPS).0;
    timer.case("batch_norm_fb", [&images, &weight, &bias], batch_norm)?;
    timer.case("batch_norm_1d_fb", [&x, &row_weight, &row_bias], batch_norm)?;
    timer.case("batch_norm_eval", [&images, &variance.abs()], |[x, variance]| {
        x.batch_norm_with(&mean, variance, Some(&weight), Some(&bias), EPS)
    })?;
    timer.case("layer_norm_fb", [&x, &row_weight, &row_bias], |[x, weight, bias]| {
        x.layer_norm(Some(weight), Some(bias), EPS)
    })
}

fn products(timer: &mut Timer) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let [a, b] = [[512, 512]; 2].map(randn);
    let matmul = |[a, b]: &[Tensor; 2]| a.matmul(b);
    timer.case("matmul_f32", [&a, &b], matmul)?;
    timer.case("matvec", [&x, &randn([1024])], matmul)?;
    timer.case("dot", [&x.flatten(0, 1), &y.flatten(0, 1)], matmul)?;
    for (count, size) in [(50_000, 4), (4096, 16), (256, 64)] {
        let [a, b] = [[count, size, size]; 2].map(randn);
        timer.case(&format!("bmm_{size}"), [&a, &b], matmul)?;
    }
    for dtype in [DType::F16, DType::BF16] {
        let [x, y, a, b, row] = [&x, &y, &a, &b, &randn([1, 1024])].map(|tensor| tensor.cast(dtype));
        timer.case(&format!("matmul_{dtype}"), [&a, &b], matmul)?;
        timer.case(&format!("linear_{dtype}_1row"), [&row, &x], |[row, weight]| row.linear(weight, None))?;
        timer.case(&format!("add_{dtype}"), [&x, &y], |[x, y]| x + y)?;
        timer.case(&format!("gelu_{dtype}"), [&x], |[x]| x.gelu())?;
        timer.case(&format!("sum_{dtype}"), [&x], |[x]| x.sum(1))?;
        timer.case(&format!("cast_{dtype}_f32"), [&x], |[x]| x.cast(DType::F32))?;
    }
    Ok(())
}

fn windows(timer: &mut Timer) -> Result<()> {
    let planes = randn([8, 64, 56, 56]);
    let small = randn([8, 384, 14, 14]);
    let photos = randn([4, 3, 224, 224]);
    let plain = ConvOptions::default();
    let padded = plain.padding(1);
    let mut conv = |name: &str, x: &Tensor, weight: [usize; 4], options: ConvOptions| {
        timer.case(name, [x, &randn(weight)], |[x, weight]| x.conv2d(weight, None, options))
    };
    for pass in ["", "_fb"] {
        conv(&format!("conv_dw3{pass}"), &planes, [64, 1, 3, 3], padded.groups(64))?;
        conv(&format!("conv_dw7{pass}"), &small, [384, 1, 7, 7], plain.padding(3).groups(384))?;
        conv(&format!("conv_1x1{pass}"), &planes, [128, 64, 1, 1], plain)?;
    }
    conv("conv_3x3", &planes, [64, 64, 3, 3], padded)?;
    conv("conv_3x3_s2", &planes, [128, 64, 3, 3], padded.stride(2))?;
    conv("conv_dw3_s2", &planes, [64, 1, 3, 3], padded.groups(64).stride(2))?;
    conv("conv_g16", &planes, [64, 4, 3, 3], padded.groups(16))?;
    conv("conv_stem7_s2", &photos, [64, 3, 7, 7], plain.padding(3).stride(2))?;
    conv("conv_patch16", &photos, [384, 3, 16, 16], plain.stride(16))?;
    conv("conv_deep", &randn([8, 512, 7, 7]), [512, 512, 3, 3], padded)?;
    timer.case("conv1d_whisper", [&randn([1, 80, 3000]), &randn([384, 80, 3])], |[x, weight]| {
        x.conv1d(weight, None, padded)
    })?;

    let images = randn(IMAGES);
    timer.case("max_pool_3s2", [&images], |[x]| x.max_pool2d(PoolOptions::new(3).stride(2).padding(1)))?;
    timer.case("avg_pool_2", [&images], |[x]| x.avg_pool2d(2))?;
    timer.case("adaptive_1", [&images], |[x]| x.adaptive_avg_pool2d(1))
}

fn copies(timer: &mut Timer) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let images = randn(IMAGES);
    timer.case("transpose_copy", [&x], |[x]| x.transpose(0, 1).contiguous())?;
    timer.case("nchw_to_nhwc", [&images], |[x]| x.permute([0, 2, 3, 1]).contiguous())?;
    timer.case("nhwc3_to_nchw", [&randn(PIXELS)], |[x]| x.permute([0, 3, 1, 2]).contiguous())?;
    timer.case("cat_dim0", [&x, &y], |both| Tensor::cat(both, 0))?;
    timer.case("cat_dim1", [&x, &y], |both| Tensor::cat(both, 1))?;
    timer.case("stack_last", [&x, &y], |both| Tensor::stack(both, -1))?;
    timer.case("tril", [&x], |[x]| x.tril(0))?;
    timer.case("flip_1", [&x], |[x]| x.flip(1))?;
    timer.case("pad_img", [&images], |[x]| x.pad(&[[0, 0], [0, 0], [1, 1], [1, 1]], 0))
}

fn indices(timer: &mut Timer) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let rows = integers(2048, [2048]);
    let places = integers(1024, MATRIX);
    timer.case("index_select_0", [&x, &rows], |[x, rows]| x.index_select(0, rows))?;
    timer.case("index_select_1", [&x, &integers(1024, [1024])], |[x, columns]| x.index_select(1, columns))?;
    timer.case("gather_1", [&x, &places], |[x, places]| x.gather(1, places))?;
    timer.case("scatter_add_1", [&x, &places, &y], |[x, places, y]| x.scatter_add(1, places, y))?;
    timer.case("scatter_add_1d", [&randn([1024]), &places, &x], |[bins, places, x]| {
        bins.scatter_add(0, &places.flatten(0, 1), &x.flatten(0, 1))
    })?;
    timer.case("index_add_0", [&x, &rows, &y], |[x, rows, y]| x.index_add(0, rows, y))?;
    timer.case("embedding_fb", [&randn([30_000, 256]), &integers(30_000, [32, 128])], |[table, ids]| {
        table.embedding(ids)
    })
}

fn sorts(timer: &mut Timer) -> Result<()> {
    let keys = randn([256, 1024]);
    let logits = randn([8, 50_257]);
    timer.case("sort_rows", [&keys], |[x]| x.sort(1, false).0)?;
    timer.case("sort_dim0", [&keys], |[x]| x.sort(0, false).0)?;
    timer.case("sort_1d", [&keys.flatten(0, 1)], |[x]| x.sort(0, false).0)?;
    timer.case("sort_i64_1d", [&integers(1 << 30, [262_144])], |[x]| x.sort(0, false).0)?;
    timer.case("topk_50", [&logits], |[x]| x.topk(50, -1).0)?;
    timer.case("multinomial_1", [&logits.softmax(1)], |[x]| x.multinomial(1, false))
}

fn reductions(timer: &mut Timer) -> Result<()> {
    let x = randn(MATRIX);
    let tall = randn(TALL);
    let mask = x.gt(0);
    for dim in [0, 1] {
        timer.case(&format!("cumsum_{dim}"), [&x], |[x]| x.cumsum(dim))?;
        timer.case(&format!("sum_{dim}"), [&x], |[x]| x.sum(dim))?;
        timer.case(&format!("amax_{dim}"), [&x], |[x]| x.amax(dim))?;
        timer.case(&format!("argmax_{dim}"), [&x], |[x]| x.argmax(dim))?;
        timer.case(&format!("sum_width4_{dim}"), [&tall], |[x]| x.sum(dim))?;
    }
    timer.case("sum_all", [&x], |[x]| x.sum_all())?;
    timer.case("sum_bool", [&mask], |[x]| x.sum_all())?;
    timer.case("any_all", [&mask], |[x]| x.any_all())?;
    timer.case("mean_nchw_023", [&randn(IMAGES)], |[x]| x.mean([0, 2, 3]))?;
    timer.case("var_1", [&x], |[x]| x.var(1, 1.0))
}

fn elementwise(timer: &mut Timer) -> Result<()> {
    let [x, y] = [MATRIX; 2].map(randn);
    let positive = x.abs() + 0.1;
    let mask = y.gt(0);
    let bytes = integers(256, MATRIX).cast(DType::U8);
    timer.case("add_bcast_width3", [&randn(PIXELS), &randn([3])], |[x, y]| x - y)?;
    timer.case("add_transposed", [&x, &randn([1024, 2048])], |[x, y]| x + y.transpose(0, 1))?;
    timer.case("add_u8", [&bytes], |[x]| x + x)?;
    timer.case("add_i32", [&bytes.cast(DType::I32), &bytes.cast(DType::I32)], |[x, y]| x + y)?;
    timer.case("cast_u8_f32", [&bytes], |[x]| x.cast(DType::F32))?;
    timer.case("pow_2", [&x], |[x]| x.pow(2))?;
    timer.case("pow_3", [&x], |[x]| x.pow(3))?;
    timer.case("pow_1.5", [&positive], |[x]| x.pow(1.5))?;
    timer.case("pow_tensor", [&positive, &y], |[x, y]| x.pow(y))?;
    timer.case("sin", [&x], |[x]| x.sin())?;
    timer.case("log", [&positive], |[x]| x.log())?;
    timer.case("remainder", [&x], |[x]| x.remainder(0.3))?;
    timer.case("where", [&mask, &x, &y], |[mask, x, y]| mask.where_cond(x, y))?;
    timer.case("masked_fill", [&x, &mask], |[x, mask]| x.masked_fill(mask, 0))?;
    timer.case("gt", [&x], |[x]| x.gt(0))?;
    timer.case("logical_and", [&mask], |[mask]| mask.bitwise_and(mask))?;
    timer.case("dropout", [&x], |[x]| x.dropout(0.1))
}

fn attention(timer: &mut Timer) -> Result<()> {
    let [query, key, value] = [[1, 8, 1024, 64]; 3].map(randn);
    let causal = AttentionOptions::default().causal(true);
    let masked = |shape: &[usize]| AttentionOptions::default().mask(&randn(shape).gt(-1));
    let mut attend = |name: &str, options: AttentionOptions| {
        timer.case(name, [&query, &key, &value], |[query, key, value]| query.attention(key, value, options.clone()))
    };
    for pass in ["", "_fb"] {
        attend(&format!("attn_causal{pass}"), causal.clone())?;
        attend(&format!("attn_mask{pass}"), masked(&[1024, 1024]))?;
    }
    attend("attn_padmask", masked(&[1, 1, 1, 1024]))?;
    attend("attn_dropout_fb", causal.dropout(0.1))
}
