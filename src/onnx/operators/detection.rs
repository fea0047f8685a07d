//! `NonMaxSuppression`. How many boxes it keeps depends on their values, so it reads them and runs on the host.

use crate::onnx::array::{float, integer};
use crate::onnx::attributes::Attributes;
use crate::onnx::call::{Call, Kernel};
use crate::onnx::errors::require;
use crate::{DType, Result, Tensor};

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    (op_type == "NonMaxSuppression").then(|| {
        let has_centres = node.flag("center_point_box", false);
        Kernel::new(move |call| suppress(call, has_centres))
    })
}

/// The least and the greatest coordinate along each of two axes.
type Corners = [[f32; 2]; 2];

fn overlap(a: &Corners, b: &Corners) -> f32 {
    let area = |[x, y]: &Corners| (x[1] - x[0]).max(0.0) * (y[1] - y[0]).max(0.0);
    let shared = area(&[0, 1].map(|axis| [a[axis][0].max(b[axis][0]), a[axis][1].min(b[axis][1])]));
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

/// Gives the sample, the class and the box of each that is kept.
fn suppress(call: &Call, has_centres: bool) -> Result<Tensor> {
    let (boxes, scores) = (call.tensor(0)?, call.tensor(1)?);
    let [batch, classes, count] = scores.dims()?;
    require!(
        boxes.shape() == [batch, count, 4],
        Shape,
        "the boxes must be {:?}, not {:?}",
        [batch, count, 4],
        boxes.shape()
    );
    let most = call.item(2)?.map_or(0, integer).max(0) as usize;
    let most_overlap = call.item(3)?.map_or(0.0, float) as f32;
    let least_score = call.item(4)?.map(|score| float(score) as f32);
    let corners = |sides: &[f32; 4]| {
        [0, 1].map(|axis| match [sides[axis], sides[axis + 2]] {
            [centre, size] if has_centres => [centre - size / 2.0, centre + size / 2.0],
            [a, b] => [a.min(b), a.max(b)],
        })
    };
    let boxes: Vec<Corners> = boxes.cast(DType::F32).read::<f32>()?.as_chunks().0.iter().map(corners).collect();
    let mut rows = Vec::new();
    for (row, scores) in scores.cast(DType::F32).read::<f32>()?.chunks(count.max(1)).enumerate() {
        let boxes = &boxes[row / classes * count..];
        let mut order: Vec<usize> = (0..count).filter(|&n| least_score.is_none_or(|least| scores[n] > least)).collect();
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in order {
            if kept.len() < most && kept.iter().all(|&other| overlap(&boxes[candidate], &boxes[other]) <= most_overlap)
            {
                kept.push(candidate);
            }
        }
        rows.extend(kept.into_iter().flat_map(|kept| [row / classes, row % classes, kept].map(|x| x as i64)));
    }
    Ok(Tensor::from_slice(&rows, [rows.len() / 3, 3], call.device()?))
}
