//! A computation as cuDNN takes it: tensors of four dimensions, and operations between them.
//!
//! A [`Graph`] is plain data and holds no addresses, so it is also the key of its plan. Building one calls nothing.

use std::ffi::c_int;

use super::constants::*;
use super::{Operand, Pass};
use crate::DType;

/// No engine asks for a stricter alignment, in bytes.
pub(super) const ALIGNMENT: u64 = 16;

/// A tensor's place in [`Graph::tensors`].
pub(super) type Id = usize;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Graph {
    pub tensors: Vec<Tensor>,
    pub operations: Vec<Operation>,
    /// The numerical notes that rule an engine out.
    pub forbidden: Vec<c_int>,
    /// An engine to try before those that cuDNN suggests: its index, and a value for each of its knobs.
    pub preferred: Option<(i64, &'static [(c_int, i64)])>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tensor {
    pub data_type: c_int,
    pub sizes: [usize; 4],
    pub strides: [usize; 4],
    pub storage: Storage,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Storage {
    /// It exists only inside a fused kernel.
    Virtual,
    /// The caller's memory, at an address that is a multiple of this.
    Device { alignment: u64 },
    /// Dense `f32`, in memory that comes with the workspace.
    Scratch,
    /// One number of four bytes, which cuDNN reads from the host during the call.
    Host,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    /// `axis` is for `POINTWISE_GEN_INDEX`.
    Pointwise {
        mode: c_int,
        precision: c_int,
        axis: Option<i64>,
        inputs: [Option<Id>; 3],
        output: Id,
    },
    Matmul {
        left: Id,
        right: Id,
        output: Id,
    },
    /// Over the dimensions in which the output is smaller.
    Reduce {
        operator: c_int,
        input: Id,
        output: Id,
    },
    Reshape {
        input: Id,
        output: Id,
    },
    /// `probability` is the bits of an `f64`: the chance of a one.
    Bernoulli {
        probability: u64,
        seed: Id,
        offset: Id,
        output: Id,
    },
    Convolve {
        pass: Pass,
        tensors: [Id; 3],
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
    },
}

/// A graph, with what one run of it reads and writes.
pub(super) struct Call {
    pub graph: Graph,
    pub addresses: Vec<(Id, u64)>,
    /// The bits of each tensor on the host.
    pub numbers: Vec<(Id, u32)>,
}

impl Call {
    /// Whatever else is allowed, inputs keep their type and sums are kept in `f32`.
    pub(super) fn new(fastest: bool) -> Self {
        let mut forbidden = vec![DOWN_CONVERT_INPUTS, REDUCED_PRECISION_REDUCTION];
        forbidden.extend((!fastest).then_some(NONDETERMINISTIC));
        Self { graph: Graph { forbidden, ..Graph::default() }, addresses: Vec::new(), numbers: Vec::new() }
    }

    pub(super) fn sizes(&self, id: Id) -> [usize; 4] {
        self.graph.tensors[id].sizes
    }

    /// Declares a dense virtual tensor.
    fn tensor(&mut self, data_type: c_int, sizes: [usize; 4]) -> Id {
        self.graph.tensors.push(Tensor { data_type, sizes, strides: dense(sizes), storage: Storage::Virtual });
        self.graph.tensors.len() - 1
    }

    pub(super) fn operand(&mut self, data_type: c_int, operand: Operand) -> Id {
        let id = self.tensor(data_type, operand.sizes);
        self.store(id, data_type, operand);
        id
    }

    /// Puts a virtual tensor in the caller's memory.
    pub(super) fn store(&mut self, id: Id, data_type: c_int, Operand { address, sizes, strides }: Operand) {
        let alignment = 1 << (address | ALIGNMENT).trailing_zeros();
        self.graph.tensors[id] = Tensor { data_type, sizes, strides, storage: Storage::Device { alignment } };
        self.addresses.push((id, address));
    }

    /// Puts a virtual tensor in scratch memory.
    pub(super) fn spill(&mut self, id: Id) {
        self.graph.tensors[id].storage = Storage::Scratch;
    }

    /// Has a virtual tensor rounded to another type.
    pub(super) fn round(&mut self, id: Id, data_type: c_int) -> Id {
        self.graph.tensors[id].data_type = data_type;
        id
    }

    pub(super) fn number(&mut self, data_type: c_int, bits: u32) -> Id {
        let id = self.tensor(data_type, [1; 4]);
        self.graph.tensors[id].storage = Storage::Host;
        self.numbers.push((id, bits));
        id
    }

    pub(super) fn float(&mut self, value: f32) -> Id {
        self.number(DATA_FLOAT, value.to_bits())
    }

    /// The result has the sizes of the first input, and the type that it is computed in.
    pub(super) fn pointwise_in(&mut self, precision: c_int, mode: c_int, inputs: &[Id]) -> Id {
        let output = self.tensor(precision, self.sizes(inputs[0]));
        let inputs = [0, 1, 2].map(|place| inputs.get(place).copied());
        self.graph.operations.push(Operation::Pointwise { mode, precision, axis: None, inputs, output });
        output
    }

    pub(super) fn pointwise(&mut self, mode: c_int, inputs: &[Id]) -> Id {
        self.pointwise_in(DATA_FLOAT, mode, inputs)
    }

    /// Each element's index along an axis.
    pub(super) fn index(&mut self, like: Id, axis: i64) -> Id {
        let output = self.tensor(DATA_INT32, self.sizes(like));
        self.graph.operations.push(Operation::Pointwise {
            mode: POINTWISE_GEN_INDEX,
            precision: DATA_FLOAT,
            axis: Some(axis),
            inputs: [Some(like), None, None],
            output,
        });
        output
    }

    pub(super) fn matmul(&mut self, left: Id, right: Id) -> Id {
        let [batch, heads, rows, _] = self.sizes(left);
        let output = self.tensor(DATA_FLOAT, [batch, heads, rows, self.sizes(right)[3]]);
        self.graph.operations.push(Operation::Matmul { left, right, output });
        output
    }

    pub(super) fn reduce(&mut self, operator: c_int, input: Id, sizes: [usize; 4]) -> Id {
        let output = self.tensor(DATA_FLOAT, sizes);
        self.graph.operations.push(Operation::Reduce { operator, input, output });
        output
    }

    /// Swaps the last two dimensions.
    pub(super) fn transpose(&mut self, input: Id) -> Id {
        let Tensor { sizes, strides, .. } = self.graph.tensors[input];
        let output = self.tensor(DATA_FLOAT, transposed(sizes));
        self.graph.tensors[output].strides = transposed(strides);
        self.graph.operations.push(Operation::Reshape { input, output });
        output
    }

    /// Ones with this probability, and otherwise zeros. `seed` and `offset` are addresses of one `i64` each.
    pub(super) fn bernoulli(&mut self, sizes: [usize; 4], probability: f64, seed: u64, offset: u64) -> Id {
        let [seed, offset] = [seed, offset].map(|address| {
            let id = self.operand(DATA_INT64, Operand { address, sizes: [1; 4], strides: [1; 4] });
            // Stating no more than every `i64` has lets one plan serve them all.
            self.graph.tensors[id].storage = Storage::Device { alignment: size_of::<i64>() as u64 };
            id
        });
        let output = self.tensor(DATA_FLOAT, sizes);
        self.graph.operations.push(Operation::Bernoulli { probability: probability.to_bits(), seed, offset, output });
        output
    }
}

pub(super) fn data_type(dtype: DType) -> Option<c_int> {
    match dtype {
        DType::F32 => Some(DATA_FLOAT),
        DType::F16 => Some(DATA_HALF),
        DType::BF16 => Some(DATA_BFLOAT16),
        _ => None,
    }
}

pub(super) fn dense([_, b, c, d]: [usize; 4]) -> [usize; 4] {
    [b * c * d, c * d, d, 1]
}

pub(super) fn transposed([a, b, c, d]: [usize; 4]) -> [usize; 4] {
    [a, b, d, c]
}
