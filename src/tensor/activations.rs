//! Functions of each element that are composed of those in `unary`, and that the actor joins into one kernel.
//!
//! Each is computed in `f32` and rounded once, and saves only its input. No step makes an infinity that the result does
//! not have, since that would become a NaN in a second derivative.

use std::f64::consts::FRAC_PI_2;

use super::{Tensor, operation};
use crate::{DType, Result};

/// Above this, `log(1 + exp(x))` is `x` in `f32`.
const SOFTPLUS_THRESHOLD: f64 = 20.0;
/// The coefficients of `atan(x) / x` from 0 to 1, as a polynomial in `x²`, highest first.
const ATAN: [f64; 8] =
    [-0.004822521, 0.024734019, -0.060203072, 0.099684694, -0.140413265, 0.199742139, -0.333323916, 1.0];

impl Tensor {
    /// `exp(x) - 1`, accurate near zero.
    #[track_caller]
    pub fn expm1(&self) -> Tensor {
        operation("expm1", &[self], || self.cast(self.dtype().or_f32()).composed(expm1, |grad, x| x.exp() * grad))
    }

    /// The tangent, of radians.
    #[track_caller]
    pub fn tan(&self) -> Tensor {
        operation("tan", &[self], || {
            self.cast(self.dtype().or_f32()).composed(|x| x.sin() / x.cos(), |grad, x| grad / x.cos().pow(2))
        })
    }

    /// The angle in radians that has this tangent.
    #[track_caller]
    pub fn atan(&self) -> Tensor {
        operation("atan", &[self], || self.cast(self.dtype().or_f32()).composed(atan, |grad, x| grad / (x * x + 1)))
    }

    /// `x` where it is positive, and `x * negative_slope` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: f64) -> Tensor {
        let leak = move |values: &Tensor, x: &Tensor| x.gt(0).where_cond(values, values * negative_slope);
        operation("leaky_relu", &[self], || self.composed(|x| leak(x, x), move |grad, x| leak(grad, x).flat_in(x)))
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        operation("elu", &[self], || {
            self.composed(
                |x| x.gt(0).where_cond(x, expm1(&x.clamp_max(0)) * alpha),
                move |grad, x| x.gt(0).where_cond(grad, x.clamp_max(0).exp() * alpha * grad),
            )
        })
    }

    /// `log(1 + exp(x))`, which does not overflow.
    #[track_caller]
    pub fn softplus(&self) -> Tensor {
        operation("softplus", &[self], || {
            self.composed(
                |x| x.gt(SOFTPLUS_THRESHOLD).where_cond(x, x.clamp_max(SOFTPLUS_THRESHOLD).exp().log1p()),
                |grad, x| x.sigmoid() * grad,
            )
        })
    }

    /// `x * tanh(softplus(x))`.
    #[track_caller]
    pub fn mish(&self) -> Tensor {
        operation("mish", &[self], || {
            self.composed(
                |x| tanh_of_softplus(x) * x,
                |grad, x| {
                    let gate = tanh_of_softplus(x);
                    ((1.0 - &gate * &gate) * x.sigmoid() * x + gate) * grad
                },
            )
        })
    }

    /// `clamp(x + 3, 0, 6) / 6`.
    #[track_caller]
    pub fn hardsigmoid(&self) -> Tensor {
        operation("hardsigmoid", &[self], || {
            self.composed(hardsigmoid, |grad, x| x.detach().abs().lt(3).where_cond(grad * (1.0 / 6.0), 0).flat_in(x))
        })
    }

    /// `x * hardsigmoid(x)`.
    #[track_caller]
    pub fn hardswish(&self) -> Tensor {
        operation("hardswish", &[self], || {
            self.composed(
                |x| hardsigmoid(x) * x,
                |grad, x| x.le(-3).where_cond(0, x.lt(3).where_cond((x * (1.0 / 3.0) + 0.5) * grad, grad)),
            )
        })
    }

    /// `function` of these floats. `rule` gives the input's gradient from the output's and from the input.
    fn composed(
        &self,
        function: impl FnOnce(&Tensor) -> Tensor,
        rule: impl Fn(&Tensor, &Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let y = function(&self.float()?.detach().cast(DType::F32)).cast(self.dtype());
        Ok(y.record(&[self], [self], move |_, grad, [x]| Ok(rule(&grad.cast(DType::F32), &x.cast(DType::F32)))))
    }
}

/// Neither factor loses digits near zero.
fn expm1(x: &Tensor) -> Tensor {
    (x * 0.5).tanh() * (x.exp() + 1)
}

/// Beyond 1, the angle is a right angle less that of the reciprocal.
fn atan(x: &Tensor) -> Tensor {
    let size = x.abs();
    let ratio = size.maximum(1).reciprocal().minimum(&size);
    let square = &ratio * &ratio;
    let highest = &square * ATAN[0] + ATAN[1];
    let angle = ATAN[2..].iter().fold(highest, |total, &coefficient| total * &square + coefficient) * ratio;
    size.gt(1).where_cond(FRAC_PI_2 as f32 - &angle, &angle) * x.sign()
}

/// With `e = exp(x)` it is `e (e + 2) / (e (e + 2) + 2)`.
fn tanh_of_softplus(x: &Tensor) -> Tensor {
    let power = x.clamp_max(SOFTPLUS_THRESHOLD).exp();
    let product = (&power + 2) * power;
    &product / (&product + 2)
}

fn hardsigmoid(x: &Tensor) -> Tensor {
    ((x + 3) * (1.0 / 6.0)).clamp(0, 1)
}
