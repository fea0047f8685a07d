//! Rotary position embedding.

use super::gpu::Gpu;
use super::lang::split;
use super::view::View;
use crate::Result;
use crate::ops::RopeLayout;

pub(super) fn rope(gpu: &Gpu, layout: RopeLayout, inputs: &[View], out: &View) -> Result<()> {
    let ([rows, width], mut kernel) = (out.rows(), gpu.kernel("rope"));
    let pairs = out.shape().with(out.shape().len() - 1, width / 2);
    let [cos, sin] = [1, 2].map(|table| kernel.input(&inputs[table].expand(pairs)));
    let (step, gap) = match layout {
        RopeLayout::Halves => (1, width / 2),
        RopeLayout::Interleaved => (2, 1),
    };
    let ([half, step, gap], x, out) =
        (kernel.sizes([width / 2, step, gap]), kernel.input(&inputs[0]), kernel.output(out));
    kernel.for_each(rows * width / 2, move |pair| {
        let [row, column] = split(pair, [half; 2]);
        let first = row * half * 2 + column * step;
        let (a, b, cos, sin) = (x.get(first), x.get(first + gap), cos.get(pair), sin.get(pair));
        out.set(first, a * cos - b * sin);
        out.set(first + gap, b * cos + a * sin);
    })
}
