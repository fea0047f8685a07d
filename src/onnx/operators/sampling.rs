//! `GridSample`, which reads an image or a volume at positions that another tensor gives.

use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel};
use crate::onnx::errors::require;
use crate::{DType, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    (op_type == "GridSample").then(|| {
        let sampler = Sampler {
            is_nearest: node.choice("mode", &["linear", "bilinear", "nearest"]) == "nearest",
            padding: node.choice("padding_mode", &["zeros", "border", "reflection"]),
            aligns_corners: node.flag("align_corners", false),
        };
        Kernel::new(move |call| sampler.run(call))
    })
}

struct Sampler {
    is_nearest: bool,
    padding: &'static str,
    aligns_corners: bool,
}

impl Sampler {
    fn run(&self, call: &Call) -> Result<Tensor> {
        let (x, grid) = (call.tensor(0)?, call.tensor(1)?.cast(DType::F32));
        let fits =
            x.rank() > 2 && x.numel() > 0 && grid.rank() == x.rank() && grid.shape()[x.rank() - 1] == x.rank() - 2;
        require!(fits, Shape, "a grid of {:?} does not fit an input of {:?}", grid.shape(), x.shape());
        let (leading, sizes) = x.shape().split_at(2);
        let points = grid.flatten(1, -2).unsqueeze(1);
        // Each corner of the cell around a point has a place in the flattened image, and a weight.
        let mut corners = vec![(Tensor::zeros([], DType::I64, x.device()), Tensor::ones([], DType::F32, x.device()))];
        for (dim, &size) in sizes.iter().enumerate() {
            let neighbours = self.neighbours(&points.slice((.., .., .., sizes.len() - 1 - dim)), size);
            let extend = |(place, weight): &(Tensor, Tensor)| {
                neighbours.iter().map(|(own, share)| (place * size + own, weight * share)).collect::<Vec<_>>()
            };
            corners = corners.iter().flat_map(extend).collect();
        }
        let pixels = x.cast(DType::F32).flatten(2, -1);
        let term =
            |(place, weight): (Tensor, Tensor)| pixels.gather(2, &place.expand([-1, leading[1] as i64, -1])) * weight;
        let sum = corners.into_iter().map(term).reduce(|sum, term| sum + term).expect("there is a corner");
        Ok(sum.reshape([leading, &grid.shape()[1..x.rank() - 1]].concat()).cast(x.dtype()))
    }

    /// The places beside each coordinate, which runs from -1 to 1, and their weights.
    fn neighbours(&self, coordinates: &Tensor, size: usize) -> Vec<(Tensor, Tensor)> {
        let last = size as f64 - 1.0;
        let (start, length) = if self.aligns_corners { (0.0, last) } else { (-0.5, size as f64) };
        let offsets = (coordinates + 1) * (length / 2.0);
        let positions = match self.padding {
            "zeros" => offsets + start,
            "reflection" if length > 0.0 => {
                (-(offsets.remainder(2.0 * length) - length).abs() + (length + start)).clamp(0.0, last)
            }
            _ => (offsets + start).clamp(0.0, last),
        };
        let neighbour = |place: Tensor, weight: Tensor| {
            let is_inside = place.ge(0).logical_and(place.le(last));
            (is_inside.where_cond(place.detach(), 0).cast(DType::I64), is_inside.where_cond(weight, 0))
        };
        if self.is_nearest {
            return vec![neighbour(positions.round(), positions.ones_like())];
        }
        let below = positions.detach().floor();
        let fraction = positions - &below;
        vec![neighbour(&below + 1, fraction.clone()), neighbour(below, 1.0 - fraction)]
    }
}
