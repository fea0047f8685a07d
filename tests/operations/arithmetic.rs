//! The CPU's vectorized arithmetic agrees with Rust's own on single numbers.

use consort::{DType, Device, Tensor};

const CPU: Device = Device::Cpu(0);

/// The special floats, small whole and half numbers, and others of every size and sign.
fn floats() -> Vec<f32> {
    let special = [0.0, f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-45, 0.3, 1.0000001, 16_777_215.0];
    let halves = (1..=50).map(|twice| twice as f32 / 2.0);
    let spread = (0..f32::INFINITY.to_bits()).step_by(7_654_321).map(f32::from_bits);
    special.into_iter().chain(halves).chain(spread).flat_map(|x| [x, -x]).collect()
}

/// Calls `check` with each pair of [`floats`], and what `operation` gives for it.
fn for_each_pair(operation: impl Fn(&Tensor, &Tensor) -> Tensor, check: impl Fn(f32, f32, f32)) {
    let values = floats();
    let row = Tensor::from_slice(&values, [values.len()], CPU);
    let results: Vec<f32> = operation(&row.unsqueeze(1), &row).to_vec().unwrap();
    for (&a, results) in values.iter().zip(results.chunks(values.len())) {
        values.iter().zip(results).for_each(|(&b, &result)| check(a, b, result));
    }
}

#[test]
fn powers_are_off_by_at_most_one_bit_and_exact_where_they_can_be() {
    let check = |x: f32, y: f32, got: f32| {
        let exact = f64::from(x).powf(y.into());
        let want = exact as f32;
        let allowed = u32::from(f64::from(want) != exact);
        let is_close = got.to_bits().abs_diff(want.to_bits()) <= allowed;
        assert!(if want.is_nan() { got.is_nan() } else { is_close }, "{x:e} to the {y:e} is {want:e}, not {got:e}");
    };
    for_each_pair(|x, y| x.pow(y), check);
    let bases = floats();
    for exponent in [0.0, 1.5, 4.0, -5.0] {
        let powers = Tensor::from_slice(&bases, [bases.len()], CPU).pow(exponent).to_vec().unwrap();
        bases.iter().zip(powers).for_each(|(&x, power)| check(x, exponent, power));
    }
}

#[test]
fn remainders_are_exact() {
    for_each_pair(
        |a, b| a.remainder(b),
        |a, b, got| {
            let truncated = a % b;
            let want = if truncated != 0.0 && (truncated < 0.0) != (b < 0.0) { truncated + b } else { truncated };
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{a:e} by {b:e} leaves {got:e}");
        },
    );
}

#[test]
fn floats_wrap_into_narrow_integers() {
    let values =
        [floats(), (20..66).flat_map(|power| [1.0, -1.0, 1.7].map(|x| x * 2f32.powi(power))).collect()].concat();
    let x = Tensor::from_slice(&values, [values.len()], CPU);
    let wide = || values.iter().map(|&value| value as i64);
    assert!(x.cast(DType::I32).to_vec::<i32>().unwrap().into_iter().eq(wide().map(|value| value as i32)));
    assert!(x.cast(DType::I8).to_vec::<i8>().unwrap().into_iter().eq(wide().map(|value| value as i8)));
    assert!(x.cast(DType::U8).to_vec::<u8>().unwrap().into_iter().eq(wide().map(|value| value as u8)));
}

#[test]
fn narrow_integers_give_what_wide_ones_wrap_to() {
    let operations: [fn(&Tensor, &Tensor) -> Tensor; 21] = [
        |a, b| a + b,
        |a, b| a - b,
        |a, b| a * b,
        |a, b| a.pow(b),
        |a, b| a.remainder(b.masked_fill(&b.eq(0), 1)),
        |a, b| a.maximum(b),
        |a, b| a.minimum(b),
        |a, b| a.bitwise_and(b),
        |a, b| a.bitwise_or(b),
        |a, b| a.bitwise_xor(b),
        |a, b| a.ge(b),
        |a, b| a.ne(b).where_cond(a, b),
        |a, _| -a,
        |a, _| a.abs(),
        |a, _| a.sign(),
        |a, _| a.relu(),
        |a, _| 1000 - a,
        |a, _| a * -77,
        |a, _| a.pow(3),
        |a, _| a.pow(256),
        |a, _| a.cast(DType::Bool),
    ];
    let values: Vec<i64> = (-130..130).chain([i32::MIN, i32::MAX, 46_341].map(i64::from)).collect();
    for dtype in [DType::I32, DType::I8, DType::U8] {
        let row = Tensor::from_slice(&values, [values.len()], CPU).cast(dtype);
        for (number, operation) in operations.iter().enumerate() {
            let [narrow, wide] =
                [dtype, DType::I64].map(|dtype| operation(&row.cast(dtype).unsqueeze(1), &row.cast(dtype)));
            let read = |x: Tensor| x.cast(dtype).cast(DType::I64).to_vec::<i64>().unwrap();
            assert!(read(narrow) == read(wide), "operation {number} on {dtype}");
        }
    }
}

#[test]
fn arithmetic_on_halves_rounds_the_f32_result() {
    let operations: [fn(&Tensor, &Tensor) -> Tensor; 3] = [|a, b| a + b, |a, b| a - b, |a, b| a * b];
    let generator = consort::Generator::new(0);
    for dtype in [DType::F16, DType::BF16] {
        for len in [1, 7, 8, 67, 70_003] {
            let [a, b] = [(); 2].map(|()| (generator.rand([len], CPU) * 200 - 100).cast(dtype));
            for operation in operations {
                let read = |x: Tensor| x.cast(DType::F32).to_vec::<f32>().unwrap();
                // Waiting before and after keeps the operation out of a chain.
                b.wait().unwrap();
                let result = operation(&a, &b);
                result.wait().unwrap();
                assert!(read(result) == read(operation(&a.cast(DType::F32), &b.cast(DType::F32)).cast(dtype)));
            }
        }
    }
}

#[test]
fn sums_of_booleans_stay_zero_or_one() {
    let flags = Tensor::from_slice(&[false, true], [2], CPU);
    assert_eq!((flags.unsqueeze(1) + &flags).cast(DType::U8).to_vec::<u8>().unwrap(), [0, 1, 1, 1]);
    assert_eq!((&flags + true).cast(DType::U8).to_vec::<u8>().unwrap(), [1, 1]);
}

#[test]
fn a_slow_function_of_many_halves_has_the_bits_that_it_has_for_few() {
    let bits =
        |x: Tensor| x.cast(DType::F32).to_vec::<f32>().unwrap().into_iter().map(f32::to_bits).collect::<Vec<_>>();
    for dtype in [DType::F16, DType::BF16] {
        let few = || (Tensor::arange(-20_000, 20_000, 1, consort::Device::Cpu(0)).cast(DType::F32) / 3000).cast(dtype);
        let many = || few().repeat([7]).contiguous();
        for function in [Tensor::gelu, Tensor::erf] {
            let wanted = bits(function(&few())).repeat(7);
            let kept = many();
            assert!(bits(function(&kept)) == wanted, "{dtype}");
            let overwritten = function(&many());
            assert!(bits(overwritten) == wanted, "{dtype}");
        }
    }
}
