use std::cmp::Ordering;

use consort::{Generator, Tensor};

use super::{CPU, DTYPES, FLOATS, assert_exact, coarse, doubles, groups, shape, smooth};
use crate::choices::check;

fn nan_last(a: f64, b: f64) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

fn assert_sorted(x: &Tensor, dim: usize, descending: bool, (sorted, indices): (Tensor, Tensor)) {
    let values = doubles(x);
    let mut expected = [0, 1].map(|_| vec![0.0; sorted.numel()]);
    for (line, places) in groups(x.shape(), &[dim]).iter().zip(groups(sorted.shape(), &[dim])) {
        let mut order: Vec<usize> = (0..line.len()).collect();
        order.sort_by(|&a, &b| {
            let ordering = nan_last(values[line[a]], values[line[b]]);
            if descending { ordering.reverse() } else { ordering }
        });
        for (place, index) in places.into_iter().zip(order) {
            expected[0][place] = values[line[index]];
            expected[1][place] = index as f64;
        }
    }
    assert_exact(&sorted, &expected[0]);
    assert_exact(&indices, &expected[1]);
}

#[test]
fn sorting_and_selection_are_stable_with_nan_greatest() {
    check("sorting", 250, |choices| {
        let rank = choices.within(1..=3);
        let shape = shape(choices, rank);
        let dim = choices.within(0..=rank - 1);
        let [float, dtype] = [choices.pick(&FLOATS), choices.pick(&DTYPES)];
        let x = if choices.one_in(3) { smooth(choices, &shape, float) } else { coarse(choices, &shape, dtype, true) };
        let descending = choices.one_in(2);
        assert_sorted(&x, dim, descending, x.sort(dim, descending));
        let keep = shape[dim].div_ceil(choices.pick(&[1, 2, 20, 400]));
        assert_sorted(&x, dim, true, x.topk(keep, dim));
    });
}

#[test]
fn integers_that_differ_only_in_their_last_bits_are_told_apart() {
    for len in [10, 100, 1000, 10_000] {
        for far in [1 << 30, 1 << 50, i64::MAX] {
            let mut values = Generator::new(1).randint(-50..50, [len], CPU).to_vec::<i64>().unwrap();
            values[..2].copy_from_slice(&[far, -far - 1]);
            let mut order: Vec<i64> = (0..len as i64).collect();
            order.sort_by_key(|&index| values[index as usize]);
            assert_eq!(Tensor::from_vec(values, [len], CPU).sort(0, false).1.to_vec::<i64>().unwrap(), order);
        }
    }
}
