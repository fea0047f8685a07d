//! The CPU's kernels that work along dimensions, against plain loops in `f64`. Sizes lie on both sides of each point at
//! which a kernel changes its method, and inputs are views of every kind.

mod normalizing;
mod pooling;
mod reducing;
mod sorting;

use consort::{DType, Device, Generator, Tensor};

use crate::choices::Choices;

const CPU: Device = Device::Cpu(0);
const FLOATS: [DType; 4] = [DType::F32, DType::F32, DType::F16, DType::BF16];
const DTYPES: [DType; 9] =
    [DType::F32, DType::F32, DType::F16, DType::BF16, DType::I64, DType::I32, DType::I8, DType::U8, DType::Bool];
const SIZES: [usize; 24] =
    [1, 1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 21, 31, 32, 49, 65, 128, 131, 300, 600, 2049, 4100, 17_001];
const MOST_ELEMENTS: usize = 70_000;

fn shape(choices: &mut Choices, rank: usize) -> Vec<usize> {
    let mut shape = vec![1; rank];
    let first = choices.within(0..=rank - 1);
    for dim in (first..rank).chain(0..first) {
        let room = MOST_ELEMENTS / shape.iter().product::<usize>();
        shape[dim] = choices.pick(&SIZES[..SIZES.partition_point(|&size| size <= room)]);
    }
    shape
}

/// A view of what `make` gives for some shape: dense, permuted, cut out of a larger tensor, or repeating.
fn view(choices: &mut Choices, shape: &[usize], make: impl Fn(&[usize]) -> Tensor) -> Tensor {
    let dim = choices.within(0..=shape.len() - 1);
    let mut whole = shape.to_vec();
    match choices.within(0..=6) {
        3 | 4 => {
            let other = choices.within(0..=shape.len() - 1);
            whole.swap(dim, other);
            make(&whole).transpose(dim, other)
        }
        5 => {
            whole[dim] += 2;
            make(&whole).narrow(dim, 1, shape[dim])
        }
        6 => {
            whole[dim] = 1;
            make(&whole).expand(shape)
        }
        _ => make(shape),
    }
}

/// Floats from -2 to 2.
fn smooth(choices: &mut Choices, shape: &[usize], dtype: DType) -> Tensor {
    let generator = Generator::new(choices.within(0..=9999) as u64);
    view(choices, shape, |shape| (generator.rand(shape, CPU) * 4 - 2).cast(dtype))
}

/// Whole numbers with many ties. If `has_specials`, floats may also be NaN, infinite or minus zero.
fn coarse(choices: &mut Choices, shape: &[usize], dtype: DType, has_specials: bool) -> Tensor {
    let generator = Generator::new(choices.within(0..=9999) as u64);
    let bound = choices.pick(&[2, 100]);
    let rarity = choices.pick(&[0.0, 0.001, 0.1]);
    view(choices, shape, |shape| {
        let x = generator.randint(-bound..bound, shape, CPU).cast(dtype);
        let specials = if has_specials && dtype.is_float() {
            &[f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0][..]
        } else {
            &[]
        };
        specials.iter().fold(x, |x, &special| x.masked_fill(&generator.rand(shape, CPU).lt(rarity), special))
    })
}

fn doubles(x: &Tensor) -> Vec<f64> {
    if x.dtype().is_float() {
        crate::values::floats(x).into_iter().map(f64::from).collect()
    } else {
        x.cast(DType::I64).to_vec::<i64>().unwrap().into_iter().map(|x| x as f64).collect()
    }
}

/// For each element of a reduction over `dims`, the row-major indices of the elements that make it.
fn groups(shape: &[usize], dims: &[usize]) -> Vec<Vec<usize>> {
    let kept: Vec<usize> = (0..shape.len()).filter(|dim| !dims.contains(dim)).collect();
    let strides: Vec<usize> = (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect();
    let mut groups = vec![Vec::new(); kept.iter().map(|&dim| shape[dim]).product()];
    for index in 0..shape.iter().product() {
        groups[kept.iter().fold(0, |group, &dim| group * shape[dim] + index / strides[dim] % shape[dim])].push(index);
    }
    groups
}

/// The error allowed for a result's dtype, relative to the result or to `scale`, whichever is greater.
#[track_caller]
fn assert_near(actual: &Tensor, expected: &[f64], scale: f64) {
    let tolerance = match actual.dtype() {
        DType::F32 => 1e-5,
        DType::F16 => 1e-3,
        DType::BF16 => 8e-3,
        _ => 0.0,
    };
    assert_within(actual, expected, |expected| tolerance * expected.abs().max(scale));
}

#[track_caller]
fn assert_exact(actual: &Tensor, expected: &[f64]) {
    assert_within(actual, expected, |_| 0.0);
}

#[track_caller]
fn assert_within(actual: &Tensor, expected: &[f64], allowed: impl Fn(f64) -> f64) {
    let values = doubles(actual);
    assert_eq!(values.len(), expected.len());
    for (index, (&value, &expected)) in values.iter().zip(expected).enumerate() {
        let is_near = expected.is_finite() && (value - expected).abs() <= allowed(expected);
        let agrees = is_near || value == expected || value.is_nan() && expected.is_nan();
        assert!(agrees, "element {index} of {} {:?} is {value}, not {expected}", actual.dtype(), actual.shape());
    }
}
