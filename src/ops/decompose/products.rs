//! Linear layers, and products with packed rows.

use super::term::Term;
use crate::ops::{Op, PackedProduct};

pub(in crate::ops) fn linear<'a>(x: Term<'a>, weight: Term<'a>, bias: Term<'a>) -> Term<'a> {
    x.matmul(weight.t()) + bias
}

pub(in crate::ops) fn packed<'a>(product: &PackedProduct, x: Term<'a>, packed: Term<'a>) -> Term<'a> {
    let rows = packed.apply(Op::Dequantize { scheme: product.scheme, width: product.width }, &[]);
    x.matmul(if product.along_rows { rows.t() } else { rows })
}
