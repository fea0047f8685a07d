//! Products and convolutions on the CPU, against plain loops, at the sizes where they change their method.
//!
//! The values are small integers, so every order of summation is exact, and a half type is rounded once.

use consort::{AttentionOptions, ConvOptions, DType, Device, Tensor};

const CPU: Device = Device::Cpu(0);
const DTYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn values(len: usize, seed: usize) -> Vec<f32> {
    (seed..seed + len).map(|i| (i % 10_007 * (i % 9973) % 1009 % 5) as f32 - 2.0).collect()
}

fn tensor(values: &[f32], shape: impl AsRef<[usize]>, dtype: DType) -> Tensor {
    Tensor::from_slice(values, shape, CPU).cast(dtype)
}

fn assert_is(got: &Tensor, wanted: &[f32], what: &str) {
    let floats = |x: &Tensor| x.cast(DType::F32).to_vec::<f32>().unwrap();
    let wanted = floats(&tensor(wanted, [wanted.len()], got.dtype()));
    let got = floats(got);
    assert_eq!(got.len(), wanted.len(), "{what}");
    let wrong = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted && !(got.is_nan() && wanted.is_nan()));
    assert!(wrong.is_none(), "{what}: {:?}", wrong.map(|at| (at, got[at], wanted[at])));
}

#[test]
fn batches_of_products_are_exact_in_every_float_dtype_and_layout() {
    let sizes = [
        [3000, 2, 3, 2],
        [1, 5, 9, 9001],
        [700, 4, 4, 4],
        [40, 17, 9, 5],
        [3, 70, 130, 33],
        [1, 1, 1, 5000],
        [1, 520, 430, 3],
        [2, 7, 300, 400],
        [2, 40, 70, 810],
    ];
    for [batch, m, n, k] in sizes {
        let a = values(batch * m * k, 1);
        let b = values(batch * k * n, 2);
        let dot = |at: usize| (0..k).map(|term| a[at / n * k + term] * b[(at / n / m * k + term) * n + at % n]).sum();
        let wanted: Vec<f32> = (0..batch * m * n).map(dot).collect();
        for dtype in DTYPES {
            let layouts = |x: Tensor| [x.transpose(1, 2).contiguous().transpose(1, 2), x];
            for a in layouts(tensor(&a, [batch, m, k], dtype)) {
                for b in layouts(tensor(&b, [batch, k, n], dtype)) {
                    assert_is(&a.matmul(&b), &wanted, &format!("{batch} of {m} x {n} x {k} in {dtype}"));
                }
            }
        }
    }
}

#[test]
fn a_product_has_the_same_bits_whatever_lies_after_its_operands() {
    let bits = |x: Tensor| x.to_vec::<f32>().unwrap().into_iter().map(f32::to_bits).collect::<Vec<_>>();
    for [m, n, k] in [[4, 1, 16], [4, 4, 4], [3, 9, 40], [30, 3, 70], [200, 5, 9], [2, 130, 50]] {
        let a = Tensor::arange(0, m * k, 1, CPU).cast(DType::F32).sin().reshape([m, k]);
        let b = Tensor::arange(0, k * n, 1, CPU).cast(DType::F32).cos().reshape([k, n]);
        let followed = Tensor::cat(&[b.clone(), b.clone(), b.clone()], 0).narrow(0, 0, k);
        assert_eq!(bits(a.matmul(&b)), bits(a.matmul(&followed)), "{m} x {n} x {k}");
    }
}

#[derive(Clone, Copy, Debug)]
struct Convolution {
    image: [usize; 4],
    filters: usize,
    groups: usize,
    kernel: [usize; 2],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
}

impl Convolution {
    fn new(image: [usize; 4], filters: usize, kernel: usize) -> Self {
        Self {
            image,
            filters,
            groups: 1,
            kernel: [kernel; 2],
            stride: [1; 2],
            padding: [kernel / 2; 2],
            dilation: [1; 2],
        }
    }

    fn weight(&self) -> [usize; 4] {
        [self.filters, self.image[1] / self.groups, self.kernel[0], self.kernel[1]]
    }

    fn output(&self) -> [usize; 4] {
        let places = |axis: usize| {
            let span = self.dilation[axis] * (self.kernel[axis] - 1) + 1;
            (self.image[2 + axis] + 2 * self.padding[axis] - span) / self.stride[axis] + 1
        };
        [self.image[0], self.filters, places(0), places(1)]
    }

    /// Calls `visit` with the index in the output, the image and the weight of each term that is inside the image.
    fn for_each_term(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let [_, channels, height, width] = self.image;
        let [samples, filters, rows, columns] = self.output();
        let [_, own_channels, tall, wide] = self.weight();
        let pixel = |axis: usize, place: usize, tap: usize| {
            (place * self.stride[axis] + tap * self.dilation[axis]).wrapping_sub(self.padding[axis])
        };
        for out in 0..samples * filters * rows * columns {
            let filter = out / (rows * columns) % filters;
            let first = out / (filters * rows * columns) * channels + filter / (filters / self.groups) * own_channels;
            for (down, across) in (0..tall).flat_map(|down| (0..wide).map(move |across| (down, across))) {
                let y = pixel(0, out / columns % rows, down);
                let x = pixel(1, out % columns, across);
                for channel in (0..own_channels).take_while(|_| y < height && x < width) {
                    let weight = ((filter * own_channels + channel) * tall + down) * wide + across;
                    visit(out, ((first + channel) * height + y) * width + x, weight);
                }
            }
        }
    }

    fn apply(&self, image: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let options = ConvOptions::default().stride(self.stride).padding(self.padding).dilation(self.dilation);
        image.conv2d(weight, bias, options.groups(self.groups))
    }

    fn check(&self, dtype: DType) {
        let [image, weight, grad] = [(self.image, 1), (self.weight(), 2), (self.output(), 3)]
            .map(|(shape, seed)| values(shape.iter().product(), seed));
        let bias = values(self.filters, 4);
        let places = self.output()[2] * self.output()[3];
        let mut out: Vec<f32> = (0..grad.len()).map(|at| bias[at / places % self.filters]).collect();
        let mut image_grad = vec![0.0; image.len()];
        let mut weight_grad = vec![0.0; weight.len()];
        self.for_each_term(|place, pixel, tap| {
            out[place] += image[pixel] * weight[tap];
            image_grad[pixel] += grad[place] * weight[tap];
            weight_grad[tap] += grad[place] * image[pixel];
        });

        let image = tensor(&image, self.image, dtype).requires_grad();
        let weight = tensor(&weight, self.weight(), dtype).requires_grad();
        let got = self.apply(&image, &weight, Some(&tensor(&bias, [self.filters], dtype)));
        let grads = got.backward_with(&tensor(&grad, self.output(), dtype)).unwrap();
        assert_is(&got, &out, &format!("the output of {self:?} in {dtype}"));
        assert_is(grads.get(&image).unwrap(), &image_grad, &format!("the image's gradient of {self:?} in {dtype}"));
        assert_is(grads.get(&weight).unwrap(), &weight_grad, &format!("the weight's gradient of {self:?} in {dtype}"));
    }
}

#[test]
fn convolutions_are_exact_when_cut_into_bands_blocks_and_samples_side_by_side() {
    let new = Convolution::new;
    let signal = |length, kernel| Convolution { kernel: [1, kernel], padding: [0, 2], ..new([2, 3, 1, length], 5, 1) };
    let cases = [
        new([1, 5, 70, 45], 7, 3),
        new([1, 50, 9, 11], 101, 3),
        new([11, 45, 7, 7], 17, 3),
        new([40, 400, 1, 1], 18, 1),
        new([3, 17, 2, 2], 400, 3),
        new([2, 19, 30, 31], 20, 1),
        Convolution { groups: 37, ..new([9, 37, 14, 14], 37, 7) },
        Convolution { groups: 21, stride: [2, 2], ..new([3, 21, 23, 18], 21, 5) },
        Convolution { groups: 300, ..new([1, 300, 3, 2], 300, 3) },
        Convolution { groups: 9, ..new([1, 9, 130, 120], 9, 3) },
        Convolution { groups: 8, filters: 8, image: [2, 8, 1, 90], ..signal(90, 7) },
        Convolution { groups: 3, stride: [2, 2], ..new([2, 3, 75, 80], 6, 3) },
        Convolution { groups: 2, ..new([1, 4, 6, 5], 202, 3) },
        Convolution { stride: [2, 2], ..new([1, 3, 64, 61], 9, 7) },
        Convolution { stride: [2, 2], ..new([5, 6, 9, 8], 16, 1) },
        Convolution { stride: [8, 8], padding: [0, 0], ..new([3, 7, 32, 40], 19, 8) },
        Convolution { dilation: [36, 36], padding: [36, 36], ..new([1, 2, 33, 40], 3, 3) },
        Convolution { padding: [0, 0], ..new([3, 5, 7, 8], 18, 7) },
        Convolution { groups: 9, padding: [0, 0], ..new([2, 9, 7, 7], 9, 7) },
        signal(9000, 5),
        Convolution { stride: [1, 2], ..signal(9001, 3) },
        Convolution { dilation: [1, 512], ..signal(5000, 2) },
    ];
    for (number, case) in cases.iter().enumerate() {
        case.check(DType::F32);
        case.check(DTYPES[1 + number % 2]);
    }
}

#[test]
fn convolutions_of_many_channels_are_exact_at_odd_sizes_and_any_padding() {
    let new = Convolution::new;
    new([5, 64, 7, 9], 72, 3).check(DType::F32);
    Convolution { padding: [0, 2], ..new([2, 72, 15, 12], 64, 3) }.check(DType::F32);
    // Several bands for each sample, and more of them than are multiplied at once.
    new([2, 64, 35, 30], 64, 3).check(DType::F32);
}

#[test]
fn an_infinite_pixel_among_many_channels_reaches_only_the_places_that_met_it() {
    let conv = Convolution::new([1, 64, 20, 20], 64, 3);
    let mut image = vec![0.0; conv.image.iter().product()];
    image[5 * 20 + 6] = f32::INFINITY;
    let mut wanted = vec![0.0; conv.output().iter().product()];
    conv.for_each_term(|place, pixel, _| wanted[place] += image[pixel]);
    let weight = Tensor::ones(conv.weight(), DType::F32, CPU);
    assert_is(&conv.apply(&tensor(&image, conv.image, DType::F32), &weight, None), &wanted, "the output");
}

#[test]
fn convolutions_are_exact_for_any_small_window() {
    let mut state = 7u64;
    let mut draw = |least: usize, most: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        least + (state >> 33) as usize % (most - least + 1)
    };
    for number in 0..400 {
        let is_depthwise = number % 5 == 0;
        let groups = if is_depthwise { draw(8, 18) } else { draw(1, 2) };
        let [kernel, stride, padding, dilation] =
            [[1, 4], [1, 3], [0, 3], [1, 3]].map(|[least, most]| [(); 2].map(|()| draw(least, most)));
        let [height, width] = [0, 1].map(|axis| {
            let least = (dilation[axis] * (kernel[axis] - 1) + 1).saturating_sub(2 * padding[axis]).max(1);
            draw(least, least + [1, 18][number / (1 + axis) % 2])
        });
        let image = [draw(1, 3), groups * if is_depthwise { 1 } else { draw(1, 3) }, height, width];
        let stride = if number % 3 == 0 { [1, 1] } else { stride };
        let filters = groups * if is_depthwise { 1 } else { [1, 2, 16][draw(0, 2)] };
        Convolution { image, filters, groups, kernel, stride, padding, dilation }.check(DType::F32);
    }
}

#[test]
fn an_infinite_weight_reaches_only_the_pixels_that_it_met() {
    let conv = Convolution { padding: [0, 0], ..Convolution::new([1, 1, 9, 9], 1, 3) };
    let mut weight = [1.0; 9];
    weight[0] = f32::INFINITY;
    let mut wanted = [0.0; 81];
    conv.for_each_term(|_, pixel, tap| wanted[pixel] += weight[tap]);
    let image = Tensor::ones(conv.image, DType::F32, CPU).requires_grad();
    let grads = conv.apply(&image, &tensor(&weight, conv.weight(), DType::F32), None).sum_all().backward().unwrap();
    assert_is(grads.get(&image).unwrap(), &wanted, "the image's gradient");
}

#[test]
fn a_query_of_nan_leaves_the_gradients_of_values_that_it_cannot_see() {
    let query = tensor(&[f32::NAN, 0.0], [1, 1, 2, 1], DType::F32);
    let key = Tensor::ones([1, 1, 2, 1], DType::F32, CPU);
    let value = key.requires_grad();
    let grads = query.attention(&key, &value, AttentionOptions::default().causal(true)).sum_all().backward().unwrap();
    assert_is(grads.get(&value).unwrap(), &[f32::NAN, 0.5], "the values' gradient");
}
