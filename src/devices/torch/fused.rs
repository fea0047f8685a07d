//! Linear layers, softmax, cross-entropy, convolution and pooling, on libtorch's own kernels.

use tch::{Kind, Reduction, Tensor};

use super::Outcome;
use super::bindings::kernels;
use super::convert::{alike, beside, longs, widened};
use crate::ops::{Op, Regions, Spec, Window};

pub(super) fn run(op: &Op, inputs: &[Tensor], out: &Spec) -> Outcome<Vec<Tensor>> {
    // The losses and their gradient are `f32` whatever the logits are, which is no reason to copy those.
    if let Op::CrossEntropyBackward { ignore } = op {
        return Ok(vec![cross_entropy_backward(*ignore, inputs)?]);
    }
    let x = &*alike(inputs)?;
    // A gradient kernel that wants the forward input only for its shape gets memory that is never touched. It would
    // spell out one repeated element.
    let shaped = || Tensor::f_empty(longs(&out.shape), (x[0].kind(), x[0].device()));
    let result = match op {
        Op::Linear => x[0].f_linear(&x[1], Some(&x[2])),
        Op::Softmax { log: false } => x[0].f_softmax(-1, None),
        Op::Softmax { log: true } => x[0].f_log_softmax(-1, None),
        Op::SoftmaxBackward { log: false } => Tensor::f_internal_softmax_backward_data(&x[0], &x[1], -1, x[1].kind()),
        Op::SoftmaxBackward { log: true } => {
            Tensor::f_internal_log_softmax_backward_data(&x[0], &x[1], -1, x[1].kind())
        }
        Op::CrossEntropy { ignore } => {
            x[0].f_log_softmax(-1, Kind::Float)?.f_nll_loss(&widened(&x[1])?, None::<Tensor>, Reduction::None, *ignore)
        }
        Op::Conv(conv) => {
            let [_, stride, padding, dilation] = pairs(&conv.window);
            x[0].f_conv2d(&x[1], x.get(2), stride, padding, dilation, conv.groups as i64)
        }
        Op::ConvBackwardInput(conv, _) => kernels::conv_backward(conv, [&x[0], &shaped()?, &x[1]], false),
        Op::ConvBackwardWeight(conv) => kernels::conv_backward(conv, [&x[0], &x[1], &shaped()?], true),
        Op::MaxPool(window) => {
            let [kernel, stride, padding, dilation] = pairs(window);
            let (maxima, winners) =
                for_max_pool(&x[0])?.f_max_pool2d_with_indices(kernel, stride, padding, dilation, false)?;
            return Ok(vec![maxima, winners]);
        }
        Op::MaxPoolBackward(window, _) => {
            let [kernel, stride, padding, dilation] = pairs(window);
            shaped()?.f_max_pool2d_with_indices_backward(
                &x[0],
                kernel,
                stride,
                padding,
                dilation,
                false,
                &widened(&x[1])?,
            )
        }
        Op::AvgPool(regions) => match &**regions {
            Regions::Adaptive(cells) => x[0].f_adaptive_avg_pool2d(longs(cells)),
            Regions::Sliding(window) => {
                let [kernel, stride, padding, _] = pairs(window);
                x[0].f_avg_pool2d(kernel, stride, padding, false, true, None)
            }
        },
        Op::AvgPoolBackward(regions, _) => match &**regions {
            Regions::Adaptive(cells) => match even_cells(*cells, &out.shape[2..]).map(|cell| longs(&cell)) {
                Some(cell) => shaped()?.f_avg_pool2d_backward(&x[0], &cell, &cell, [0, 0], false, true, None),
                None => shaped()?.f_internal_adaptive_avg_pool2d_backward(&x[0]),
            },
            Regions::Sliding(window) => {
                let [kernel, stride, padding, _] = pairs(window);
                shaped()?.f_avg_pool2d_backward(&x[0], kernel, stride, padding, false, true, None)
            }
        },
        _ => unreachable!("libtorch has no kernel for {op:?}"),
    };
    Ok(vec![result?])
}

fn pairs(window: &Window) -> [Vec<i64>; 4] {
    [window.kernel, window.stride, window.padding, window.dilation].map(|pair| longs(&pair))
}

/// The CPU's max pooling is vectorized only across channels that lie side by side. From one vector of them on, that
/// saves more than the copies to and from that order cost.
fn for_max_pool(image: &Tensor) -> Outcome {
    if image.device() != tch::Device::Cpu || image.size()[1] < 8 {
        return Ok(image.shallow_clone());
    }
    image.f_permute([0, 2, 3, 1])?.f_contiguous()?.f_permute([0, 3, 1, 2])
}

/// The cells' height and width, if they divide the image evenly. Otherwise they overlap, and libtorch's gradient on a
/// GPU adds them up in no fixed order.
pub(super) fn even_cells(cells: [usize; 2], image: &[usize]) -> Option<[usize; 2]> {
    (0..2).all(|axis| image[axis].is_multiple_of(cells[axis])).then(|| [image[0] / cells[0], image[1] / cells[1]])
}

fn cross_entropy_backward(ignore: i64, x: &[Tensor]) -> Outcome {
    let labels = widened(&x[2])?;
    let ignored = labels.f_eq_tensor(&beside(&labels, ignore)?)?;
    let labels = beside(&labels, 0)?.f_where_self(&ignored, &labels)?.f_unsqueeze(1)?;
    // Each row is added to once. For a tensor of addends, a GPU's deterministic kernel would still sort the labels.
    let mut grad = x[1].f_softmax(-1, Kind::Float)?.f_scatter_value_reduce_(1, &labels, -1, "add")?;
    let mut grad = grad.f_mul_(&x[0].f_unsqueeze(1)?)?;
    // An ignored row has no gradient, whatever its logits are. Listing those rows would wait for a GPU.
    match grad.device() {
        tch::Device::Cpu => grad.f_index_fill_(0, &ignored.f_nonzero()?.f_squeeze_dim(1)?, 0),
        _ => grad.f_masked_fill_(&ignored.f_unsqueeze(1)?, 0),
    }
}

#[cfg(test)]
mod tests {
    use crate::{Device, Generator, PoolOptions, Result};

    #[test]
    fn max_pooling_across_channels_picks_the_cpu_engines_winners_among_ties() -> Result<()> {
        let results = |device| -> Result<[Vec<f32>; 2]> {
            let x = (Generator::new(1).rand([2, 11, 9, 7], device) * 4.0).floor().requires_grad();
            let y = x.max_pool2d(PoolOptions::new(3).stride(2).padding(1));
            let grads = y.sum_all().backward()?;
            Ok([y.to_vec()?, grads.get(&x).expect("it has a gradient").to_vec()?])
        };
        assert_eq!(results(Device::TchCpu)?, results(Device::Cpu(0))?);
        Ok(())
    }
}
