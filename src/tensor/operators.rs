//! Rust's arithmetic operators on tensors, references to them, and numbers.
//!
//! A number on the left is an `f32` or an `i64`. With one type of each kind, `(1.0 - &x).exp()` needs no annotation.

use std::ops;

use super::arithmetic::binary;
use super::{Operand, Tensor};
use crate::ops::BinaryOp;

macro_rules! pairing {
    ($trait:ident $method:ident: [$($generics:tt)*] $left:ty, $right:ty) => {
        impl<$($generics)*> ops::$trait<$right> for $left {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: $right) -> Tensor {
                binary(stringify!($method), BinaryOp::$trait, self.into(), right.into())
            }
        }
    };
}

macro_rules! operator {
    ($trait:ident $method:ident, $assign:ident $assign_method:ident) => {
        pairing!($trait $method: ['a, R: Into<Operand<'a>>] Tensor, R);
        pairing!($trait $method: ['a, R: Into<Operand<'a>>] &Tensor, R);
        pairing!($trait $method: [] f32, Tensor);
        pairing!($trait $method: [] f32, &Tensor);
        pairing!($trait $method: [] i64, Tensor);
        pairing!($trait $method: [] i64, &Tensor);

        /// Points this handle at the result. Other handles keep the old values.
        impl<'a, R: Into<Operand<'a>>> ops::$assign<R> for Tensor {
            #[track_caller]
            fn $assign_method(&mut self, right: R) {
                *self = ops::$trait::$method(&*self, right);
            }
        }
    };
}

operator!(Add add, AddAssign add_assign);
operator!(Sub sub, SubAssign sub_assign);
operator!(Mul mul, MulAssign mul_assign);
operator!(Div div, DivAssign div_assign);

impl ops::Neg for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(&self)
    }
}

impl ops::Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(self)
    }
}
