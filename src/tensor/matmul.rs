//! Matrix products.

use super::launch::apply;
use super::{Tensor, operation};
use crate::Result;
use crate::error::ensure;
use crate::ops::Op;

impl Tensor {
    /// The matrix product, by PyTorch's rules: leading dimensions broadcast, and a vector is taken as a row on the
    /// left and as a column on the right. The operands have one dtype.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Tensor {
        operation("matmul", &[self, other], || {
            ensure!(self.rank() > 0 && other.rank() > 0, Shape, "both operands need at least one dimension");
            match (self.rank(), other.shape()) {
                (_, [_]) => Ok(self.matmul(&other.unsqueeze(1)).squeeze(-1)),
                // One tall product is faster than many, and so is its gradient.
                (_, &[_, columns]) => Ok(self.in_place_of_rows(&product(&self.as_rows()?, other)?, columns)),
                (1, _) => Ok(product(&self.unsqueeze(0), other)?.squeeze(-2)),
                _ => product(self, other),
            }
        })
    }

    /// `self * weightᵀ + bias`, for an input `[.., in]`, a weight `[out, in]` and a bias that broadcasts to `[out]`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let operands: Vec<&Tensor> = [self, weight].into_iter().chain(bias).collect();
        operation("linear", &operands, || {
            if weight.rank() == 1 {
                return Ok(self.linear(&weight.unsqueeze(0), bias).squeeze(-1));
            }
            let (rows, [outputs, inputs]) = (self.as_rows()?, weight.sizes()?);
            ensure!(
                self.shape()[self.rank() - 1] == inputs,
                Shape,
                "the weight takes {inputs} features, but the input has {}",
                rows.shape()[1]
            );
            let bias = bias.map(|bias| bias.expand(outputs));
            if weight.scheme().is_some() {
                let y =
                    bias.iter().fold(product(&rows, &weight.transpose(0, 1))?, |y, bias| y + bias.cast(self.dtype()));
                return Ok(self.in_place_of_rows(&y, outputs));
            }
            let operands: Vec<&Tensor> = [&rows, weight].into_iter().chain(&bias).collect();
            let y = match &bias {
                Some(_) if self.dtype().is_float() => apply(Op::Linear, &operands)?,
                Some(bias) => apply(Op::Matmul, &[&rows, &weight.transpose(0, 1)])? + bias,
                None => apply(Op::Matmul, &[&rows, &weight.detach().transpose(0, 1)])?,
            };
            let saved = [rows.saved_for(weight), weight.saved_for(&rows)];
            let y = y.record_jointly(&operands, saved, |grad, [rows, weight], wanted| {
                let bias_grad = wanted.get(2).is_some_and(|&wanted| wanted).then(|| grad.sum(0));
                let weight_grad = wanted[1].then(|| product(&grad.transpose(0, 1), rows)).transpose()?;
                // This comes last, so that the gradient of the activation before the layer can join it in one kernel.
                let rows_grad = wanted[0].then(|| product(grad, weight)).transpose()?;
                Ok(vec![rows_grad, weight_grad, bias_grad])
            });
            Ok(self.in_place_of_rows(&y, outputs))
        })
    }

    /// Gives `rows` this tensor's leading dimensions.
    fn in_place_of_rows(&self, rows: &Tensor, width: usize) -> Tensor {
        rows.reshape(&*self.spec().shape.with(self.rank() - 1, width))
    }
}

fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if b.scheme().is_none() && a.packed_matrix().is_some() {
        return Ok(b.transpose(-1, -2).matmul(&a.transpose(0, 1)).transpose(-1, -2));
    }
    Ok(b.packed_product(a).unwrap_or_else(|| apply(Op::Matmul, &[a, b]))?.record(
        &[a, b],
        [a.saved_for(b), b.saved_for(a)],
        |input, grad, [a, b]| match input {
            0 => product(grad, &b.transpose(-1, -2)),
            _ => product(&a.transpose(-1, -2), grad),
        },
    ))
}
