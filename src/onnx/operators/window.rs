//! The window that convolutions and pooling slide over their spatial dimensions.

use crate::Result;
use crate::onnx::attributes::Attributes;
use crate::onnx::errors::require;

/// A node's settings. A list that is absent has its default in every dimension.
#[derive(Clone)]
pub(super) struct Window {
    pub kernel: Option<Vec<usize>>,
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    pads: Option<Vec<usize>>,
    pub auto_pad: &'static str,
}

/// The window along one dimension.
#[derive(Clone, Copy, Debug)]
pub(super) struct Axis {
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

impl Axis {
    /// A dimension of size 1, which makes a sequence an image.
    pub(super) const UNIT: Self = Self { size: 1, kernel: 1, stride: 1, dilation: 1, pads: [0; 2] };

    /// From the window's first element to its last.
    pub(super) fn span(&self) -> usize {
        (self.kernel - 1).saturating_mul(self.dilation).saturating_add(1)
    }

    /// How many places the window takes. With `ceil_mode`, a last one may reach past the padding, if it starts before that.
    pub(super) fn places(&self, ceil_mode: bool) -> Result<usize> {
        let padded = self.size + self.pads[0] + self.pads[1];
        let reach = (padded + if ceil_mode { self.stride - 1 } else { 0 }).checked_sub(self.span());
        require!(reach.is_some(), Shape, "a window of {} is larger than the padded size {padded}", self.span());
        let steps = reach.unwrap_or(0) / self.stride;
        Ok(steps + usize::from(!ceil_mode || steps == 0 || steps * self.stride < self.size + self.pads[0]))
    }
}

impl Window {
    pub(super) fn new(node: &Attributes) -> Self {
        Self {
            kernel: node.sizes("kernel_shape", 1),
            strides: node.sizes("strides", 1),
            dilations: node.sizes("dilations", 1),
            pads: node.sizes("pads", 0),
            auto_pad: node.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]),
        }
    }

    pub(super) fn is_dilated(&self) -> bool {
        self.dilations.iter().flatten().any(|&dilation| dilation > 1)
    }

    pub(super) fn is_same(&self) -> bool {
        self.auto_pad.starts_with("SAME")
    }

    /// Whether the formula for `SAME` padding can give less than -1, so that it would cut the start of the input.
    pub(super) fn may_cut_input(&self) -> bool {
        let dilation = |dim: usize| self.dilations.iter().flatten().nth(dim).copied().unwrap_or(1);
        let span = |dim: usize, kernel: usize| Axis { kernel, dilation: dilation(dim), ..Axis::UNIT }.span();
        let mut sizes = self.kernel.iter().flatten().zip(self.strides.iter().flatten()).enumerate();
        self.is_same() && sizes.any(|(dim, (&kernel, &stride))| stride >= span(dim, kernel) + 2)
    }

    /// For an input of `[batch, channels, ..]`, and a kernel with a size for each of its other dimensions.
    pub(super) fn axes(&self, shape: &[usize], kernel: &[usize]) -> Result<Vec<Axis>> {
        let count = kernel.len();
        let fits = count > 0 && shape.len() == count + 2 && !kernel.contains(&0);
        require!(fits, Shape, "a kernel of {kernel:?} does not fit an input of {shape:?}");
        let lists = [(&self.strides, count), (&self.dilations, count), (&self.pads, 2 * count)];
        let are_whole = lists.iter().all(|(list, length)| list.iter().all(|list| list.len() == *length));
        require!(are_whole, Shape, "its strides, dilations and pads are not for {count} dimensions");
        require!(
            self.kernel.iter().all(|own| own == kernel),
            Shape,
            "the weight's kernel {kernel:?} is not its kernel_shape"
        );
        let setting =
            |list: &Option<Vec<usize>>, place: usize, default| list.as_ref().map_or(default, |list| list[place]);
        let axis = |dim: usize| {
            let mut axis = Axis {
                size: shape[dim + 2],
                kernel: kernel[dim],
                stride: setting(&self.strides, dim, 1),
                dilation: setting(&self.dilations, dim, 1),
                pads: [dim, count + dim]
                    .map(|place| if self.auto_pad == "NOTSET" { setting(&self.pads, place, 0) } else { 0 }),
            };
            if self.is_same() {
                let last = axis.size.saturating_sub(1) / axis.stride * axis.stride;
                axis.pads =
                    self.halves(last.saturating_add(axis.span()).saturating_sub(axis.size) as i64).map(|x| x as usize);
            }
            axis
        };
        Ok((0..count).map(axis).collect())
    }

    /// Shares padding between the two ends.
    pub(super) fn halves(&self, total: i64) -> [i64; 2] {
        let half = total.div_euclid(2);
        if self.auto_pad == "SAME_UPPER" { [half, total - half] } else { [total - half, half] }
    }
}
