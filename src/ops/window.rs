//! The geometry of convolution and pooling. Pairs are height, then width.

use std::ops::Range;

use crate::Result;
use crate::error::ensure;

/// Kernels, strides, paddings and dilations are no larger, so that sums and products of them cannot overflow.
const MAX_EXTENT: usize = 1 << 30;

/// A window that slides over an image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Window {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { kernel, stride, padding, dilation } = *self;
        for (name, sizes, least) in
            [("kernel", kernel, 1), ("stride", stride, 1), ("dilation", dilation, 1), ("padding", padding, 0)]
        {
            let valid = sizes.iter().all(|size| (least..=MAX_EXTENT).contains(size));
            ensure!(valid, Invalid, "{name} {sizes:?} must be from {least} to {MAX_EXTENT}");
        }
        Ok(())
    }

    pub(crate) fn check_for_pooling(&self) -> Result<()> {
        let Self { kernel, padding, .. } = *self;
        self.check()?;
        let covered = padding[0] <= kernel[0] / 2 && padding[1] <= kernel[1] / 2;
        ensure!(covered, Invalid, "padding {padding:?} is more than half of the kernel {kernel:?}");
        Ok(())
    }

    /// From its first element to its last, along an axis.
    pub(crate) fn span(&self, axis: usize) -> usize {
        self.dilation[axis] * (self.kernel[axis] - 1) + 1
    }

    /// How many places the window has on an image.
    pub(crate) fn places(&self, image: [usize; 2]) -> Result<[usize; 2]> {
        let Self { stride, padding, .. } = *self;
        self.check()?;
        let padded = [0, 1].map(|axis| image[axis].saturating_add(2 * padding[axis]));
        let span = [0, 1].map(|axis| self.span(axis));
        ensure!(!image.contains(&0), Shape, "the image is empty");
        ensure!(
            span[0] <= padded[0] && span[1] <= padded[1],
            Shape,
            "a window of {span:?} does not fit the padded size {padded:?}"
        );
        Ok([0, 1].map(|axis| (padded[axis] - span[axis]) / stride[axis] + 1))
    }

    /// The pixels along an axis that an undilated window covers at one place.
    pub(crate) fn covered(&self, axis: usize, place: usize, size: usize) -> Range<usize> {
        let start = place * self.stride[axis];
        start.saturating_sub(self.padding[axis])..(start + self.kernel[axis] - self.padding[axis]).min(size)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Conv {
    pub window: Window,
    pub groups: usize,
}

/// The parts of an image that average pooling averages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Regions {
    /// The places of a window. Padding counts as zeros.
    Sliding(Window),
    /// A grid of this many cells, which overlap where it does not divide the image.
    Adaptive([usize; 2]),
}

impl Regions {
    /// The pixels of one region along an axis, and how many it counts as.
    pub(crate) fn covered(&self, axis: usize, place: usize, size: usize) -> (Range<usize>, usize) {
        match self {
            Self::Sliding(window) => (window.covered(axis, place, size), window.kernel[axis]),
            Self::Adaptive(cells) => {
                let pixels = place * size / cells[axis]..((place + 1) * size).div_ceil(cells[axis]);
                (pixels.clone(), pixels.len())
            }
        }
    }
}
