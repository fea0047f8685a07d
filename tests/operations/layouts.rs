//! The CPU's copies, elementwise kernels and indexing agree with plain loops, for any strides and dtype.

use consort::{DType, Device, ErrorKind, Slice, Tensor};

use crate::choices::{Choices, check};

const CPU: Device = Device::Cpu(0);
const DTYPES: [DType; 7] = [DType::F32, DType::F16, DType::BF16, DType::I64, DType::I32, DType::I8, DType::U8];
/// Sizes at and beside those where a kernel changes its loop.
const SIZES: [usize; 20] = [1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 49, 64, 65, 128, 131, 256, 1030, 2048, 33_000];
/// Enough for several pieces of work.
const MOST_ELEMENTS: usize = 140_000;

fn any_shape(choices: &mut Choices) -> Vec<usize> {
    let mut shape = Vec::new();
    for _ in 0..choices.within(1..=4) {
        let room = MOST_ELEMENTS / shape.iter().product::<usize>();
        let size = choices.pick(&SIZES[..SIZES.partition_point(|&size| size <= room)]);
        shape.insert(choices.within(0..=shape.len()), size);
    }
    shape
}

/// For each index of `shape` in row-major order, its position under these strides.
fn positions(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![0], |starts, (&size, &stride)| {
        starts.into_iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

fn dense_strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
}

/// A view that may be permuted, sliced and broadcast, and its values in order, which are from 0 to below `bound`.
fn any_view(choices: &mut Choices, shape: &[usize], dtype: DType, bound: usize) -> (Tensor, Vec<i64>) {
    let rank = shape.len();
    // For each dimension, where it is in the buffer.
    let mut places: Vec<usize> = (0..rank).collect();
    for _ in 0..choices.within(0..=2) {
        places.swap(choices.within(0..=rank - 1), choices.within(0..=rank - 1));
    }
    let mut stored = vec![0; rank];
    let mut cuts = Vec::new();
    for (&size, &place) in shape.iter().zip(&places) {
        let size = if choices.one_in(4) { 1 } else { size };
        let [first, step] = if choices.one_in(5) { [choices.within(0..=2), choices.within(1..=3)] } else { [0, 1] };
        stored[place] = first + size * step;
        cuts.push([first, if size == 1 { 0 } else { step }, step]);
    }
    let seed = choices.within(0..=9999) as u64;
    let scramble = |index: u64| ((index + seed).pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % bound as u64;
    let buffer: Vec<i64> = (0..stored.iter().product::<usize>() as u64).map(|index| scramble(index) as i64).collect();
    let slices: Vec<Slice> = cuts.iter().map(|&[first, _, step]| Slice::stepped(first.., step)).collect();
    let view = Tensor::from_slice(&buffer, &stored, CPU).cast(dtype).permute(&*places).slice(&*slices).expand(shape);

    let stored_strides = dense_strides(&stored);
    let offset: usize = (0..rank).map(|dim| cuts[dim][0] * stored_strides[places[dim]]).sum();
    let strides: Vec<usize> = (0..rank).map(|dim| cuts[dim][1] * stored_strides[places[dim]]).collect();
    (view, positions(shape, &strides).into_iter().map(|position| buffer[offset + position]).collect())
}

#[track_caller]
fn assert_holds(actual: &Tensor, expected: &[i64]) {
    let values: Vec<i64> = actual.cast(DType::I64).to_vec().unwrap();
    assert_eq!(values.len(), expected.len());
    let wrong = values.iter().zip(expected).position(|(value, expected)| value != expected);
    assert_eq!(wrong, None, "in {} of shape {:?}", actual.dtype(), actual.shape());
}

#[test]
fn any_view_is_copied_and_cast_in_order() {
    check("copies", 400, |choices| {
        let shape = any_shape(choices);
        let dtype = choices.pick(&DTYPES);
        let (x, values) = any_view(choices, &shape, dtype, 128);
        assert_holds(&x.contiguous(), &values);
        assert_holds(&x.cast(choices.pick(&DTYPES)), &values);
    });
}

#[test]
fn long_transposed_bands_are_copied_in_order() {
    for shape in [[1, 40_000, 17], [2, 33_000, 70], [3, 129, 2048]] {
        let [count, rows, columns] = shape;
        let x = Tensor::arange(0, count * rows * columns, 1, CPU).cast(DType::I32).reshape(shape);
        let expected = positions(&[count, columns, rows], &[rows * columns, 1, columns]);
        assert_holds(&x.transpose(1, 2).contiguous(), &expected.iter().map(|&at| at as i64).collect::<Vec<_>>());
    }
}

#[test]
fn operands_of_any_layout_line_up() {
    check("operands", 300, |choices| {
        let shape = any_shape(choices);
        let dtype = choices.pick(&DTYPES);
        let [(a, left), (b, right), (c, third)] = [(); 3].map(|()| any_view(choices, &shape, dtype, 11));
        let (mask, flags) = any_view(choices, &shape, DType::Bool, 2);
        let expected = |value: &dyn Fn(usize) -> i64| (0..left.len()).map(value).collect::<Vec<_>>();
        assert_holds(&(&a + &b), &expected(&|i| left[i] + right[i]));
        assert_holds(&a.lt(&b), &expected(&|i| (left[i] < right[i]).into()));
        // On floats these steps are one chain.
        let chosen = mask.where_cond(&a * &b + &c, &a);
        assert_holds(&chosen, &expected(&|i| if flags[i] == 1 { left[i] * right[i] + third[i] } else { left[i] }));
    });
}

#[test]
fn parts_of_any_layout_are_joined() {
    check("joins", 200, |choices| {
        let mut shape = any_shape(choices);
        let dtype = choices.pick(&DTYPES);
        let dim = choices.within(0..=shape.len() - 1);
        let sizes = [shape[dim], choices.within(1..=shape[dim].min(3)), choices.within(1..=shape[dim])];
        let parts = sizes.map(|size| {
            shape[dim] = size;
            any_view(choices, &shape, dtype, 128)
        });
        let outer: usize = shape[..dim].iter().product();
        let rows = (0..outer).flat_map(|row| {
            parts.iter().flat_map(move |(_, values)| &values[row * values.len() / outer..][..values.len() / outer])
        });
        let expected: Vec<i64> = rows.copied().collect();
        assert_holds(&Tensor::cat(&parts.map(|(part, _)| part), dim), &expected);
    });
}

#[test]
fn assigning_changes_only_its_slice() {
    check("assignments", 200, |choices| {
        let shape = any_shape(choices);
        let dtype = choices.pick(&DTYPES);
        let (part, values) = any_view(choices, &shape, dtype, 100);
        let cuts: Vec<[usize; 2]> = shape.iter().map(|_| choices.pick(&[[0, 1], [0, 1], [1, 1], [1, 2]])).collect();
        let whole: Vec<usize> = shape.iter().zip(&cuts).map(|(size, [first, step])| first + size * step).collect();
        let slices: Vec<Slice> = cuts.iter().map(|&[first, step]| Slice::stepped(first.., step)).collect();
        let whole_strides = dense_strides(&whole);
        let offset: usize = cuts.iter().zip(&whole_strides).map(|([first, _], stride)| first * stride).sum();
        let strides: Vec<usize> = cuts.iter().zip(&whole_strides).map(|([_, step], stride)| step * stride).collect();
        let mut expected = vec![127; whole.iter().product()];
        positions(&shape, &strides).into_iter().zip(values).for_each(|(at, value)| expected[offset + at] = value);
        assert_holds(&Tensor::full(&whole, 127, dtype, CPU).slice_assign(&*slices, &part), &expected);
    });
}

#[test]
fn indices_of_any_layout_gather_and_scatter() {
    check("indices", 300, |choices| {
        let shape = any_shape(choices);
        let dtype = choices.pick(&DTYPES);
        let dim = choices.within(0..=shape.len() - 1);
        let size = shape[dim];
        let (x, values) = any_view(choices, &shape, dtype, 100);
        let mut picked = shape.clone();
        picked[dim] = choices.within(1..=size + 1);
        let index_dtype = choices.pick(&[DType::I64, DType::I32]);
        let (indices, picks) = any_view(choices, &picked, index_dtype, size);
        let mut strides = dense_strides(&shape);
        let step = std::mem::take(&mut strides[dim]);
        let places: Vec<usize> = positions(&picked, &strides)
            .iter()
            .zip(picks)
            .map(|(origin, pick)| origin + pick as usize * step)
            .collect();
        assert_holds(&x.gather(dim, &indices), &places.iter().map(|&at| values[at]).collect::<Vec<_>>());

        let (source, terms) = any_view(choices, &picked, dtype, 2);
        let mut totals = values.clone();
        places.iter().zip(terms).for_each(|(&at, term)| totals[at] += term);
        // A total is rounded or wrapped once, at the end.
        let totals = Tensor::from_vec(totals, &shape, CPU).cast(dtype).cast(DType::I64).to_vec().unwrap();
        assert_holds(&x.scatter_add(dim, &indices, &source), &totals);

        let reversed = |at: usize| values[at + (size - 1) * step - 2 * (at / step % size) * step];
        assert_holds(&x.flip(dim), &(0..values.len()).map(reversed).collect::<Vec<_>>());
    });
}

#[test]
fn rows_that_are_added_to_a_half_table_are_rounded_once() {
    let table = Tensor::full([3, 20], 256, DType::BF16, CPU);
    let rows = Tensor::from_slice(&[2i64, 0, 2, 2, 0, 2], [6], CPU);
    let totals = table.index_add(0, &rows, &Tensor::ones([6, 20], DType::BF16, CPU));
    assert_holds(&totals, &[[258; 20], [256; 20], [260; 20]].concat());
}

#[test]
fn the_first_bad_index_is_named_wherever_it_lies() {
    for place in [0, 511, 512, 32_767, 32_768, 99_998] {
        let mut indices = vec![4i64; 100_000];
        indices[place] = -7;
        indices[99_999] = 5;
        let indices = Tensor::from_vec(indices, [100_000], CPU);
        for dtype in [DType::I64, DType::I8] {
            let indices = indices.cast(dtype);
            // Along a row, a long list is checked as it is used, and down a column, before.
            let x = Tensor::zeros([5, 5], DType::F32, CPU);
            let outcomes = [0, 1].into_iter().flat_map(|dim| {
                let shape = if dim == 0 { [100_000, 5] } else { [5, 100_000] };
                [x.index_select(dim, &indices), x.index_add(dim, &indices, &Tensor::ones(shape, DType::F32, CPU))]
            });
            for outcome in outcomes {
                let error = outcome.wait().unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Index);
                assert!(error.to_string().contains("index -7 is out of range"), "{error}");
            }
        }
    }
}

#[test]
fn a_long_descending_list_is_refused_past_either_end() {
    let x = Tensor::zeros([100_000], DType::F32, CPU);
    for (first, bad) in [(100_000, "index 100000 is"), (99_998, "index -1 is")] {
        let error = x.gather(0, &Tensor::arange(first, first - 100_000, -1, CPU)).wait().unwrap_err();
        assert!(error.to_string().contains(bad), "{error}");
    }
}

#[test]
fn triangles_are_cut_at_any_diagonal() {
    for [rows, columns] in [[1, 1], [3, 5], [130, 67]] {
        let ones = Tensor::ones([2, rows, columns], DType::F32, CPU);
        for diagonal in [i64::MIN, -130, -2, 0, 1, 66, 67, i64::MAX] {
            let diagonals = (0..ones.numel()).map(|at| (at % columns) as i64 - (at / columns % rows) as i64);
            let kept =
                |is_kept: fn(&i64, &i64) -> bool| diagonals.clone().map(move |own| is_kept(&own, &diagonal).into());
            assert_holds(&ones.tril(diagonal), &kept(i64::le).collect::<Vec<_>>());
            assert_holds(&ones.triu(diagonal), &kept(i64::ge).collect::<Vec<_>>());
        }
    }
}
