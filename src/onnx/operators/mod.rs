//! ONNX's operators, in terms of tensor operations.
//!
//! Each family has a function `kernel`, which reads a node's attributes and gives what computes it, or nothing if the
//! operator is not of that family. An operator of another domain has that in its name, as `com.microsoft.Gelu` does.

mod activations;
mod arithmetic;
mod arity;
mod attention;
mod conv;
mod create;
mod detection;
mod fourier;
mod index;
mod layout;
mod linear;
mod loss;
mod low_bit;
mod norms;
mod pooling;
mod quantized;
mod recurrent;
mod reduce;
mod resize;
mod sampling;
mod scatter;
mod sequence;
mod window;

pub(super) use arity::most_inputs;
pub(super) use create::constant;
pub(super) use norms::normalize;
pub(super) use reduce::log_softmax;

use super::attributes::Attributes;
use super::call::Kernel;

type Family = fn(&str, &Attributes) -> Option<Kernel>;

const FAMILIES: [Family; 20] = [
    layout::kernel,
    create::kernel,
    arithmetic::kernel,
    index::kernel,
    activations::kernel,
    linear::kernel,
    norms::kernel,
    reduce::kernel,
    conv::kernel,
    pooling::kernel,
    attention::kernel,
    recurrent::kernel,
    resize::kernel,
    sampling::kernel,
    fourier::kernel,
    scatter::kernel,
    quantized::kernel,
    loss::kernel,
    detection::kernel,
    sequence::kernel,
];

pub(super) fn kernel(op_type: &str, node: &Attributes) -> Option<Kernel> {
    FAMILIES.iter().find_map(|family| family(op_type, node))
}

pub(super) fn identity() -> Kernel {
    Kernel::new(|call| call.value(0).cloned())
}
