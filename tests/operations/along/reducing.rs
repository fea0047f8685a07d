use consort::{DType, Generator, Tensor};

use super::{CPU, DTYPES, FLOATS, assert_exact, assert_near, coarse, doubles, groups, shape, smooth};
use crate::choices::{Choices, check};

fn shape_and_dims(choices: &mut Choices) -> (Vec<usize>, Vec<usize>) {
    let rank = choices.within(1..=4);
    let mask = choices.within(1..=(1 << rank) - 1);
    (shape(choices, rank), (0..rank).filter(|dim| mask >> dim & 1 == 1).collect())
}

fn reduced(x: &Tensor, dims: &[usize], reduce: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let values = doubles(x);
    let reduce = |group: &Vec<usize>| reduce(&group.iter().map(|&index| values[index]).collect::<Vec<_>>());
    groups(x.shape(), dims).iter().map(reduce).collect()
}

/// The position of the first NaN, or else of the first value that is greatest when multiplied by `sign`.
fn best(values: &[f64], sign: f64) -> usize {
    let first_greatest =
        || (0..values.len()).fold(0, |best, i| if sign * values[i] > sign * values[best] { i } else { best });
    values.iter().position(|x| x.is_nan()).unwrap_or_else(first_greatest)
}

/// Rounds as storing in this dtype does.
fn rounded(values: Vec<f64>, dtype: DType) -> Vec<f64> {
    let len = values.len();
    doubles(&Tensor::from_vec(values.into_iter().map(|x| x as f32).collect(), [len], CPU).cast(dtype))
}

#[test]
fn sums_of_whole_numbers_are_exact() {
    check("sums", 400, |choices| {
        let (shape, dims) = shape_and_dims(choices);
        let dtype = choices.pick(&DTYPES);
        let x = coarse(choices, &shape, dtype, true);
        let sums = reduced(&x, &dims, |values| values.iter().sum());
        assert_exact(&x.sum(&*dims), &if dtype.is_float() { rounded(sums, dtype) } else { sums });
    });
}

#[test]
fn means_are_near() {
    check("means", 100, |choices| {
        let (shape, dims) = shape_and_dims(choices);
        let dtype = choices.pick(&FLOATS);
        let x = smooth(choices, &shape, dtype);
        assert_near(
            &x.mean(&*dims),
            &reduced(&x, &dims, |values| values.iter().sum::<f64>() / values.len() as f64),
            0.2,
        );
    });
}

#[test]
fn half_rows_sum_to_the_same_bits_as_their_widened_values() {
    for dtype in [DType::F16, DType::BF16] {
        for len in [127, 128, 133, 159, 1000, 2049, 5000] {
            // Large values that cancel leave a sum that depends on the order of the additions.
            let large = Generator::new(1).randn([20, len / 2], CPU).pow(9).clamp(-1e4, 1e4);
            let x = Tensor::cat(&[large.clone(), large.flip(1) * -1], 1).pad(&[[0, 0], [0, len % 2]], 1e-3).cast(dtype);
            assert_exact(&x.sum(1), &doubles(&x.cast(DType::F32).sum(1).cast(dtype)));
        }
    }
}

#[test]
fn sums_of_the_largest_integers_do_not_overflow_their_own_width() {
    for (dtype, value) in [(DType::U8, 255), (DType::I8, -128), (DType::I32, i64::from(i32::MAX))] {
        let x = Tensor::full([9_000_000, 2], value, dtype, CPU).contiguous();
        assert_eq!(x.sum_all().to_vec::<i64>().unwrap(), [18_000_000 * value]);
        assert_eq!(x.sum(0).to_vec::<i64>().unwrap(), [9_000_000 * value; 2]);
    }
}

#[test]
fn extremes_are_exact_and_nan_wins() {
    check("extremes", 300, |choices| {
        let (shape, dims) = shape_and_dims(choices);
        let dtype = choices.pick(&DTYPES);
        let x = coarse(choices, &shape, dtype, true);
        assert_exact(&x.amax(&*dims), &reduced(&x, &dims, |values| values[best(values, 1.0)]));
        assert_exact(&x.amin(&*dims), &reduced(&x, &dims, |values| values[best(values, -1.0)]));
    });
}

#[test]
fn positions_are_of_the_first_extreme_or_the_first_nan() {
    check("positions", 300, |choices| {
        let (shape, dims) = shape_and_dims(choices);
        let dim = choices.pick(&dims);
        let dtype = choices.pick(&DTYPES);
        let x = coarse(choices, &shape, dtype, true);
        assert_exact(&x.argmax(dim), &reduced(&x, &[dim], |values| best(values, 1.0) as f64));
        assert_exact(&x.argmin(dim), &reduced(&x, &[dim], |values| best(values, -1.0) as f64));
    });
}

#[test]
fn running_sums_of_whole_numbers_are_exact() {
    check("running sums", 200, |choices| {
        let (shape, dims) = shape_and_dims(choices);
        let dim = choices.pick(&dims);
        let dtype = choices.pick(&DTYPES);
        let x = coarse(choices, &shape, dtype, false);
        let mut sums = doubles(&x);
        for line in groups(&shape, &[dim]) {
            line.windows(2).for_each(|pair| sums[pair[1]] += sums[pair[0]]);
        }
        assert_exact(&x.cumsum(dim), &if dtype.is_float() { rounded(sums, dtype) } else { sums });
    });
}
