//! Functions of each element that are composed of those in `unary`, and that the actor joins into one kernel.
//!
//! Each is computed in `f32` and rounded once, and saves only its input. No step makes an infinity that the result does
//! not have, since that would become a NaN in a second derivative.

use super::launch::apply;
use super::{Tensor, operation};
use crate::ops::{BinaryOp, Op};
use crate::{DType, Result};

/// Above this, `log(1 + exp(x))` is `x` in `f32`.
const SOFTPLUS_THRESHOLD: f64 = 20.0;

impl Tensor {
    /// The tangent, of radians.
    #[track_caller]
    pub fn tan(&self) -> Tensor {
        operation("tan", &[self], || {
            self.cast(self.dtype().or_f32()).composed(|x| x.sin() / x.cos(), |grad, x| grad / x.cos().pow(2))
        })
    }

    /// `x` where it is positive, and `x * negative_slope` elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, negative_slope: f64) -> Tensor {
        let leak = move |op, x: &Tensor| {
            let op = Op::BinaryScalar { op, scalar: negative_slope.into(), reversed: false };
            operation("leaky_relu", &[x], || apply(op, &[x]))
        };
        operation("leaky_relu", &[self], || {
            self.composed(
                |x| leak(BinaryOp::LeakyRelu, x),
                move |grad, x| (leak(BinaryOp::LeakyReluSlope, x) * grad).flat_in(x),
            )
        })
    }

    /// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
    #[track_caller]
    pub fn elu(&self, alpha: f64) -> Tensor {
        operation("elu", &[self], || {
            self.composed(
                |x| x.gt(0).where_cond(x, x.clamp_max(0).expm1() * alpha),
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

/// With `e = exp(x)` it is `e (e + 2) / (e (e + 2) + 2)`.
fn tanh_of_softplus(x: &Tensor) -> Tensor {
    let power = x.clamp_max(SOFTPLUS_THRESHOLD).exp();
    let product = (&power + 2) * power;
    &product / (&product + 2)
}
