//! `Resize`. Along each dimension in turn, a new element is a weighted sum of a few old ones, which the host works out.

use super::layout::listed_or_all;
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel, along};
use crate::onnx::errors::{invalid, require};
use crate::{DType, Result, Tensor};

/// The most old elements that are weighed for one dimension, over all its new ones.
const MAX_TAPS: usize = 1 << 26;

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    (op_type == "Resize").then(|| {
        let resize = Resize::new(node);
        Kernel::new(move |call| resize.run(call))
    })
}

struct Resize {
    mode: &'static str,
    coordinates: &'static str,
    rounding: &'static str,
    aspect: &'static str,
    axes: Option<Vec<i64>>,
    cubic: f64,
    antialias: bool,
    excludes_outside: bool,
    outside_value: f64,
}

/// How one dimension is resized.
#[derive(Clone, Copy)]
struct Line {
    old: usize,
    new: usize,
    scale: f64,
    /// The part of the old length that is kept, from 0 to 1.
    region: [f64; 2],
}

impl Resize {
    fn new(node: &Attributes) -> Self {
        if node.opset < 11 {
            node.refuse("an opset before 11");
        }
        let coordinates = [
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_crop_and_resize",
        ];
        Self {
            mode: node.choice("mode", &["nearest", "linear", "cubic"]),
            coordinates: node.choice("coordinate_transformation_mode", &coordinates),
            rounding: node.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
            aspect: node.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"]),
            axes: node.integers("axes"),
            cubic: node.float("cubic_coeff_a").unwrap_or(-0.75),
            antialias: node.flag("antialias", false),
            excludes_outside: node.flag("exclude_outside", false),
            outside_value: node.float("extrapolation_value").unwrap_or(0.0),
        }
    }

    fn run(&self, call: &Call) -> Result<Tensor> {
        let input = call.tensor(0)?;
        let dims = listed_or_all(&self.axes, input.rank())?;
        let lines = self.lines(call, &dims.iter().map(|&dim| input.shape()[dim]).collect::<Vec<_>>())?;
        let mut x = if self.mode == "nearest" { input.clone() } else { input.cast(DType::F32) };
        let mut outsides = Vec::new();
        // The last dimension is the slowest to pick from, so it goes while the tensor is smallest.
        let mut steps: Vec<(usize, Line)> = dims.into_iter().zip(lines).collect();
        steps.sort_by_key(|&(dim, line)| if line.new > line.old { input.rank() + (input.rank() - dim) } else { dim });
        for (dim, line) in steps {
            if line.new == line.old && line.scale == 1.0 && line.region == [0.0, 1.0] {
                continue;
            }
            if line.new == 0 {
                x = x.narrow(dim, 0, 0);
                continue;
            }
            require!(line.old > 0 && line.scale > 0.0, Shape, "a size of {} cannot become {}", line.old, line.new);
            // Each term is an operation, so a short dimension counts as a longer one.
            let taps = line.new.max(1 << 10).saturating_mul(2 * self.radius(line) as usize);
            require!(
                taps <= MAX_TAPS,
                Shape,
                "resizing {} to {} is past the limit of {MAX_TAPS} terms",
                line.old,
                line.new
            );
            let sources: Vec<f64> = (0..line.new).map(|place| self.source(line, place as f64)).collect();
            if self.coordinates == "tf_crop_and_resize" {
                let is_outside = sources.iter().map(|&source| source < 0.0 || source > (line.old - 1) as f64).collect();
                outsides.push(along(&Tensor::from_vec::<bool>(is_outside, [line.new], x.device()), dim, input.rank()));
            }
            x = self.resample(&x, dim, input.rank(), line, &sources);
        }
        let x = outsides.iter().fold(x, |x, is_outside| x.masked_fill(is_outside, self.outside_value));
        Ok(match input.dtype() {
            DType::U8 if self.mode != "nearest" => x.round().clamp(u8::MIN, u8::MAX),
            DType::I8 if self.mode != "nearest" => x.round().clamp(i8::MIN, i8::MAX),
            DType::I32 | DType::I64 => x.round(),
            _ => x,
        }
        .cast(input.dtype()))
    }

    fn lines(&self, call: &Call, old: &[usize]) -> Result<Vec<Line>> {
        let list = |input| call.optional(input).map_or(Ok(Vec::new()), |value| value.floats());
        let count = old.len();
        let regions = if self.coordinates == "tf_crop_and_resize" { list(1)? } else { Vec::new() };
        require!([0, 2 * count].contains(&regions.len()), Shape, "its roi is not for {count} dimensions");
        let (scales, sizes) = (list(2)?, list(3)?);
        let is_valid = |list: &[f64]| list.len() == count && list.iter().all(|&x| x >= 0.0 && x.is_finite());
        let ratios =
            || sizes.iter().zip(old).map(|(new, &old)| if *new == old as f64 { 1.0 } else { new / old as f64 });
        let common = match self.aspect {
            "not_larger" => ratios().reduce(f64::min),
            "not_smaller" => ratios().reduce(f64::max),
            _ => None,
        };
        let line = |dim: usize| {
            let region = if regions.is_empty() { [0.0, 1.0] } else { [regions[dim], regions[count + dim]] };
            let length = old[dim] as f64;
            let (scale, new) = match (sizes.get(dim), common) {
                (Some(_), Some(scale)) => (scale, (scale * length + 0.5).floor()),
                (Some(&new), None) => (if new == length { 1.0 } else { new / length }, new),
                // Other runtimes multiply in `f32`, which decides the size when the product is nearly whole.
                (None, _) => (scales[dim], f64::from((scales[dim] as f32 * length as f32).floor())),
            };
            Line { old: old[dim], new: new as usize, scale, region }
        };
        match (is_valid(&scales) && sizes.is_empty()) || (is_valid(&sizes) && scales.is_empty()) {
            true => Ok((0..count).map(line).collect()),
            false => Err(invalid(format!("it needs {count} scales or {count} sizes, not {scales:?} and {sizes:?}"))),
        }
    }

    /// Where a new element lies among the old ones.
    fn source(&self, line: Line, place: f64) -> f64 {
        let Line { scale, region: [start, end], .. } = line;
        let (old, new) = (line.old as f64, line.new as f64);
        match self.coordinates {
            "asymmetric" => place / scale,
            "align_corners" | "pytorch_half_pixel" if line.new == 1 => 0.0,
            "align_corners" => place * (old - 1.0) / (new - 1.0),
            "tf_crop_and_resize" if line.new == 1 => (start + end) * (old - 1.0) / 2.0,
            "tf_crop_and_resize" => (start + place * (end - start) / (new - 1.0)) * (old - 1.0),
            "half_pixel_symmetric" => old / 2.0 * (1.0 - new / (scale * old)) + (place + 0.5) / scale - 0.5,
            _ => (place + 0.5) / scale - 0.5,
        }
    }

    /// Antialiasing widens the filter when a dimension shrinks.
    fn stretch(&self, line: Line) -> f64 {
        if self.antialias { line.scale.min(1.0) } else { 1.0 }
    }

    /// How many old elements on each side of a new one have a weight.
    fn radius(&self, line: Line) -> i64 {
        ((if self.mode == "cubic" { 2.0 } else { 1.0 }) / self.stretch(line)).ceil().min(MAX_TAPS as f64) as i64
    }

    fn weight(&self, distance: f64) -> f64 {
        let a = self.cubic;
        match distance {
            _ if self.mode == "linear" => (1.0 - distance).max(0.0),
            ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            ..2.0 => ((a * distance - 5.0 * a) * distance + 8.0 * a) * distance - 4.0 * a,
            _ => 0.0,
        }
    }

    fn resample(&self, x: &Tensor, dim: usize, rank: usize, line: Line, sources: &[f64]) -> Tensor {
        let last = line.old as f64 - 1.0;
        let pick = |place: &dyn Fn(f64) -> f64| {
            let places = sources.iter().map(|&source| place(source).clamp(0.0, last) as i64).collect();
            x.index_select(dim, &Tensor::from_vec::<i64>(places, [line.new], x.device()))
        };
        if self.mode == "nearest" {
            // A source that should be whole, or halfway, must not be moved past that by rounding errors.
            const SLACK: f64 = 1e-6;
            return match self.rounding {
                "floor" => pick(&|source| (source + SLACK).floor()),
                "ceil" => pick(&|source| (source - SLACK).ceil()),
                "round_prefer_ceil" => pick(&|source| (source + 0.5 + SLACK).floor()),
                _ => pick(&|source| (source - 0.5 - SLACK).ceil()),
            };
        }
        let offsets = || (1 - self.radius(line)..=self.radius(line)).map(|offset| offset as f64);
        let weight = |source: f64, offset: f64| match source.floor() + offset {
            place if self.excludes_outside && !(0.0..=last).contains(&place) => 0.0,
            place => self.weight((place - source).abs() * self.stretch(line)),
        };
        let totals: Vec<f64> =
            sources.iter().map(|&source| offsets().map(|offset| weight(source, offset)).sum()).collect();
        let term = |offset: f64| {
            let weights = sources.iter().zip(&totals).map(|(&source, total)| (weight(source, offset) / total) as f32);
            let weights = along(&Tensor::from_vec(weights.collect(), [line.new], x.device()), dim, rank);
            (pick(&|source| source.floor() + offset), weights)
        };
        let mut terms = offsets().map(term);
        let first = terms.next().map(|(values, weights)| values * weights).expect("the radius is at least 1");
        terms.fold(first, |sum, (values, weights)| values * weights + sum)
    }
}
