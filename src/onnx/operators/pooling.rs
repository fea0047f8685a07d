//! Pooling over any number of dimensions.
//!
//! An image with even padding takes one operation. Anything else is pooled along one dimension at a time.

use super::layout::around;
use super::window::{Axis, Window};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along, as_floats};
use crate::onnx::errors::require;
use crate::{ConvOptions, DType, PoolOptions, Result, Scalar, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    Some(match op_type {
        "GlobalAveragePool" => global(|x, dims| x.mean_keepdim(dims)),
        "GlobalMaxPool" => global(|x, dims| x.amax_keepdim(dims)),
        "GlobalLpPool" => {
            let order = node.size("p").unwrap_or(2) as f64;
            global(move |x, dims| x.vector_norm_keepdim(order, dims))
        }
        "MaxPool" => {
            let pool = Pool::new(node);
            // It orders the indices, which are refused.
            node.ignore(&["storage_order"]);
            Kernel::new(move |call| pool.max(call))
        }
        "AveragePool" => {
            let (pool, counts_padding) = (Pool::new(node), node.flag("count_include_pad", false));
            // ONNX's reference and onnxruntime divide the last window's sum by different counts.
            if counts_padding && pool.ceil_mode && pool.window.is_dilated() {
                node.refuse("ceil_mode, count_include_pad and dilations together");
            }
            Kernel::new(move |call| pool.average(call, counts_padding))
        }
        "LpPool" => {
            let (pool, order) = (Pool::new(node), node.size("p").unwrap_or(2) as f64);
            Kernel::new(move |call| {
                let x = call.tensor(0)?;
                Ok(pool
                    .sums(&x.cast(DType::F32).abs().pow(order), &pool.axes(call)?)?
                    .pow(order.recip())
                    .cast(x.dtype()))
            })
        }
        _ => return None,
    })
}

fn global(reduce: impl Fn(&Tensor, &[usize]) -> Tensor + Send + Sync + 'static) -> Kernel {
    Kernel::new(move |call| {
        let x = call.tensor(0)?;
        require!(x.rank() >= 2, Shape, "the input must be [batch, channels, ..], not {:?}", x.shape());
        Ok(reduce(&x.unsqueeze(-1), &(2..=x.rank()).collect::<Vec<_>>()).squeeze(-1))
    })
}

struct Pool {
    window: Window,
    ceil_mode: bool,
}

impl Pool {
    fn new(node: &Attributes) -> Self {
        node.required("kernel_shape", Attributes::integers);
        let window = Window::new(node);
        // Runtimes disagree on where the first window then starts.
        if window.may_cut_input() {
            node.refuse("SAME padding and a stride that is 2 or more above its window");
        }
        // With automatic padding, both modes give the same size.
        Self { ceil_mode: node.flag("ceil_mode", false) && window.auto_pad == "NOTSET", window }
    }

    fn axes(&self, call: &Call) -> Result<Vec<Axis>> {
        self.window.axes(call.shape(0)?, self.window.kernel.as_deref().unwrap_or_default())
    }

    /// The options for one operation, if that can do it.
    fn as_image(&self, axes: &[Axis]) -> Option<PoolOptions> {
        let [down, across] = *axes else { return None };
        let is_even = axes.iter().all(|axis| axis.pads[0] == axis.pads[1] && axis.pads[0] <= axis.kernel / 2);
        let options = PoolOptions::new([down.kernel, across.kernel]).stride([down.stride, across.stride]);
        is_even.then(|| options.padding([down.pads[0], across.pads[0]]).ceil_mode(self.ceil_mode))
    }

    /// `pool` gets images of one channel, whose columns have been padded with `fill` and are to be pooled.
    fn by_axis(
        &self,
        x: &Tensor,
        axes: &[Axis],
        fill: Scalar,
        pool: impl Fn(&Tensor, &Axis) -> Tensor,
    ) -> Result<Tensor> {
        let mut x = x.clone();
        for (dim, axis) in (2..).zip(axes) {
            let (columns, restore) = around(&x, dim)?;
            let reach = (axis.places(self.ceil_mode)? - 1) * axis.stride + axis.span();
            let ends = [axis.pads[0] as i64, reach as i64 - (axis.size + axis.pads[0]) as i64];
            x = restore(&pool(&columns.pad(&[[0; 2], ends, [0; 2]], fill).unsqueeze(1), axis).squeeze(1))?;
            x.check()?;
        }
        Ok(x)
    }

    fn max(&self, call: &Call) -> Result<Tensor> {
        let (x, axes) = (call.tensor(0)?, self.axes(call)?);
        if let Some(options) = self.as_image(&axes) {
            return Ok(x.max_pool2d(options.dilation([axes[0].dilation, axes[1].dilation])));
        }
        let pool = |x: &Tensor, axis: &Axis| {
            x.max_pool2d(PoolOptions::new([axis.kernel, 1]).stride([axis.stride, 1]).dilation([axis.dilation, 1]))
        };
        Ok(self.by_axis(&as_floats(&x), &axes, f64::NEG_INFINITY.into(), pool)?.cast(x.dtype()))
    }

    fn sums(&self, x: &Tensor, axes: &[Axis]) -> Result<Tensor> {
        self.by_axis(x, axes, 0.into(), |x, axis| {
            let ones = Tensor::ones([1, 1, axis.kernel, 1], x.dtype(), x.device());
            x.conv2d(&ones, None, ConvOptions::default().stride([axis.stride, 1]).dilation([axis.dilation, 1]))
        })
    }

    fn average(&self, call: &Call, counts_padding: bool) -> Result<Tensor> {
        let (x, axes) = (call.tensor(0)?, self.axes(call)?);
        let is_plain = axes.iter().all(|axis| axis.dilation == 1 && (counts_padding || axis.pads == [0; 2]));
        if let Some(options) = self.as_image(&axes).filter(|_| is_plain) {
            return Ok(x.avg_pool2d(options));
        }
        let mut means = self.sums(&x.cast(DType::F32), &axes)?;
        for (dim, axis) in (2..).zip(&axes) {
            // Pooling ones counts the elements in each window.
            let size = axis.size + if counts_padding { axis.pads[0] + axis.pads[1] } else { 0 };
            let places = axis.places(self.ceil_mode)?;
            let pads = [if counts_padding { 0 } else { axis.pads[0] }, axis.pads[1] + axis.stride];
            let counts =
                self.sums(&Tensor::ones([1, 1, size], DType::F32, x.device()), &[Axis { size, pads, ..*axis }])?;
            means /= along(&counts.narrow(2, 0, places), dim, x.rank());
        }
        Ok(means.cast(x.dtype()))
    }
}
