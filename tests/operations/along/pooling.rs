use std::ops::Range;

use consort::{DType, PoolOptions, Tensor};

use super::{DTYPES, FLOATS, assert_exact, assert_near, coarse, doubles, smooth};
use crate::choices::{Choices, check};

/// For each axis and each place along it, the pixels under the window and how many they count as.
type Extents = [Vec<(Range<usize>, usize)>; 2];

fn images(choices: &mut Choices) -> [usize; 4] {
    if choices.one_in(25) {
        // Planes that are few and wide are pooled one at a time.
        return [1, choices.pick(&[1, 2]), 3, 6001];
    }
    let sizes = [1, 2, 3, 7, 8, 14, 29, 57];
    [choices.within(1..=2), choices.pick(&[1, 3, 8, 13]), choices.pick(&sizes), choices.pick(&sizes)]
}

fn window(choices: &mut Choices, shape: [usize; 4]) -> (PoolOptions, Extents) {
    let halves = choices.one_in(4);
    let kernel =
        [2, 3].map(|dim| if halves { 2 } else { choices.pick(&[1, 2, 3, 3, 5, shape[dim].min(57)]) }.min(shape[dim]));
    let stride = if halves { kernel } else { choices.sizes(1..=3) };
    let padding = kernel.map(|kernel| if halves { 0 } else { choices.within(0..=kernel.min(5) / 2) });
    let extents = [0, 1].map(|axis| {
        let size = shape[axis + 2];
        let starts = (0..=size + 2 * padding[axis] - kernel[axis]).step_by(stride[axis]);
        let pixels = |start: usize| start.saturating_sub(padding[axis])..size.min(start + kernel[axis] - padding[axis]);
        starts.map(|start| (pixels(start), kernel[axis])).collect()
    });
    (PoolOptions::new(kernel).stride(stride).padding(padding), extents)
}

/// For each result, the indices of its pixels and how many they count as.
fn regions([samples, channels, height, width]: [usize; 4], [down, across]: &Extents) -> Vec<(Vec<usize>, f64)> {
    let mut regions = Vec::new();
    for plane in 0..samples * channels {
        for (rows, tall) in down {
            for (columns, wide) in across {
                let row = |row: usize| columns.clone().map(move |column| (plane * height + row) * width + column);
                regions.push((rows.clone().flat_map(row).collect(), (tall * wide) as f64));
            }
        }
    }
    regions
}

#[test]
fn the_first_maximum_or_the_last_nan_wins() {
    check("max pooling", 200, |choices| {
        let shape = images(choices);
        let (options, extents) = window(choices, shape);
        let dtype = choices.pick(&DTYPES[..8]);
        let x = coarse(choices, &shape, dtype, true);
        let values = doubles(&x);
        let challenge = |best: usize, pixel: usize| {
            if values[pixel] > values[best] || values[pixel].is_nan() { pixel } else { best }
        };
        let winners: Vec<usize> = regions(shape, &extents)
            .into_iter()
            .map(|(pixels, _)| pixels.into_iter().reduce(challenge).unwrap())
            .collect();
        assert_exact(&x.max_pool2d(options), &winners.iter().map(|&winner| values[winner]).collect::<Vec<_>>());
        if dtype.is_float() {
            let x = x.requires_grad();
            let y = x.max_pool2d(options);
            let grad = smooth(choices, y.shape(), dtype);
            let mut expected = vec![0.0; values.len()];
            winners.iter().zip(doubles(&grad)).for_each(|(&winner, grad)| expected[winner] += grad);
            assert_near(y.backward_with(&grad).unwrap().get(&x).unwrap(), &expected, 1.0);
        }
    });
}

fn assert_averages(choices: &mut Choices, shape: [usize; 4], extents: &Extents, pool: impl Fn(&Tensor) -> Tensor) {
    let dtype: DType = choices.pick(&FLOATS);
    let x = smooth(choices, &shape, dtype).requires_grad();
    let y = pool(&x);
    let grad = smooth(choices, y.shape(), dtype);
    let values = doubles(&x);
    let mut means = Vec::new();
    let mut x_grad = vec![0.0; values.len()];
    for ((pixels, count), grad) in regions(shape, extents).into_iter().zip(doubles(&grad)) {
        means.push(pixels.iter().map(|&pixel| values[pixel]).sum::<f64>() / count);
        pixels.iter().for_each(|&pixel| x_grad[pixel] += grad / count);
    }
    assert_near(&y, &means, 1.0);
    assert_near(y.backward_with(&grad).unwrap().get(&x).unwrap(), &x_grad, 1.0);
}

#[test]
fn windows_average_with_padding_as_zeros() {
    check("average pooling", 150, |choices| {
        let shape = images(choices);
        let (options, extents) = window(choices, shape);
        assert_averages(choices, shape, &extents, |x| x.avg_pool2d(options));
    });
}

#[test]
fn adaptive_cells_average_what_they_overlap() {
    check("adaptive pooling", 100, |choices| {
        let shape = images(choices);
        let cells = [0, 1].map(|_| choices.pick(&[1, 1, 2, 7, 10]));
        let extents = [0, 1].map(|axis| {
            let pixels = |cell: usize| {
                cell * shape[axis + 2] / cells[axis]..((cell + 1) * shape[axis + 2]).div_ceil(cells[axis])
            };
            (0..cells[axis]).map(|cell| (pixels(cell), pixels(cell).len())).collect()
        });
        assert_averages(choices, shape, &extents, |x| x.adaptive_avg_pool2d(cells));
    });
}
