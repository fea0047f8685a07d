//! How much arithmetic an operation does, and how much memory it must touch. `table.rs` names each one's function.

use smallvec::{SmallVec, smallvec};

use super::{DType, Layout, PagedOp, Program, Spec};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    /// For products, two for each multiply-add. Otherwise one for each element of the largest operand, whatever the
    /// function; moving data counts for none.
    pub flops: u64,
    /// Of the inputs and outputs, with an element that a view repeats counted once.
    pub bytes: u64,
}

impl Cost {
    pub(crate) fn total(self) -> u64 {
        self.flops.saturating_add(self.bytes)
    }
}

/// An operation's inputs, as they lie, and its outputs.
pub(crate) struct Operands<'a> {
    pub inputs: SmallVec<[(DType, &'a Layout); 6]>,
    pub outputs: SmallVec<[&'a Spec; 3]>,
}

impl Operands<'_> {
    fn shape(&self, input: usize) -> &[usize] {
        &self.inputs[input].1.shape
    }

    fn output_shape(&self) -> &[usize] {
        &self.outputs[0].shape
    }

    #[inline]
    fn bytes_read(&self, input: usize) -> u64 {
        let (dtype, layout) = &self.inputs[input];
        let sizes = layout.shape.iter().zip(layout.strides.iter());
        let distinct = sizes.map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size });
        count(&[distinct.product(), dtype.size()])
    }

    fn bytes_written(&self) -> u64 {
        sum(self.outputs.iter().map(|output| output.bytes() as u64))
    }

    /// The cost of an operation that touches every operand once.
    fn with_flops(&self, flops: u64) -> Cost {
        let read = sum((0..self.inputs.len()).map(|input| self.bytes_read(input)));
        Cost { flops, bytes: read.saturating_add(self.bytes_written()) }
    }

    /// The cost of a sum of products, for each element of the shape `results`, over each of `terms`.
    fn multiply_adds(&self, results: &[usize], terms: &[usize]) -> Cost {
        self.with_flops(count(results).saturating_mul(count(terms)).saturating_mul(2))
    }
}

fn count(sizes: &[usize]) -> u64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size as u64))
}

fn sum(terms: impl IntoIterator<Item = u64>) -> u64 {
    terms.into_iter().fold(0, u64::saturating_add)
}

pub(super) fn per_element(io: &Operands) -> Cost {
    let inputs = (0..io.inputs.len()).map(|input| count(io.shape(input)));
    io.with_flops(inputs.fold(count(io.output_shape()), u64::max))
}

pub(super) fn per_input(io: &Operands) -> Cost {
    io.with_flops(sum((0..io.inputs.len()).map(|input| count(io.shape(input)))))
}

pub(super) fn per_output(io: &Operands) -> Cost {
    io.with_flops(sum(io.outputs.iter().map(|output| count(&output.shape))))
}

pub(super) fn copy(io: &Operands) -> Cost {
    io.with_flops(0)
}

pub(super) fn fill(io: &Operands) -> Cost {
    Cost { flops: 0, bytes: io.bytes_written() }
}

/// It reads only as much of its source as it writes.
pub(super) fn gather(io: &Operands) -> Cost {
    Cost { flops: 0, bytes: sum([io.bytes_read(1), io.bytes_written(), io.bytes_written()]) }
}

/// It writes only as much of its base as it reads of its source.
pub(super) fn assign(io: &Operands) -> Cost {
    Cost { flops: 0, bytes: sum([1, 1].map(|input| io.bytes_read(input))) }
}

pub(super) fn scatter_add(io: &Operands) -> Cost {
    Cost { flops: count(io.shape(2)), bytes: sum([1, 2, 2].map(|input| io.bytes_read(input))) }
}

pub(super) fn scatter_rows(io: &Operands) -> Cost {
    Cost { flops: 0, ..scatter_add(io) }
}

pub(super) fn product(io: &Operands) -> Cost {
    let left = io.shape(0);
    io.multiply_adds(io.output_shape(), &left[left.len() - 1..])
}

pub(super) fn conv(io: &Operands) -> Cost {
    io.multiply_adds(io.output_shape(), &io.shape(1)[1..])
}

pub(super) fn conv_backward_input(io: &Operands) -> Cost {
    io.multiply_adds(io.shape(0), &io.shape(1)[1..])
}

pub(super) fn conv_backward_weight(io: &Operands) -> Cost {
    io.multiply_adds(io.shape(0), &io.output_shape()[1..])
}

pub(super) fn attention(io: &Operands) -> Cost {
    attention_products(io, 0, [1, 1])
}

pub(super) fn attention_backward(io: &Operands) -> Cost {
    attention_products(io, 3, [3, 2])
}

/// It reads only the sequences' own keys and values.
pub(super) fn paged_attention(settings: &PagedOp, io: &Operands) -> Cost {
    let keys = settings.sequences.iter().map(|sequence| sequence.keys).sum();
    let cached = count(&[keys, 2, io.shape(1)[2], io.shape(1)[4], io.inputs[1].0.size()]);
    let flops = count(&[4, settings.scores(), io.shape(0)[1], io.shape(0)[2]]);
    Cost { flops, bytes: sum([io.bytes_read(0), cached, io.bytes_written()]) }
}

/// `query` is the query's number. `products` is how many take the keys' width, and how many the values'.
fn attention_products(io: &Operands, query: usize, products: [usize; 2]) -> Cost {
    let width = products[0] * io.shape(query)[3] + products[1] * io.shape(query + 2)[3];
    io.multiply_adds(&io.shape(query)[..3], &[io.shape(query + 1)[2], width])
}

/// The arithmetic of all its steps, and the traffic of its own operands alone.
pub(super) fn chain(program: &Program, io: &Operands) -> Cost {
    let flops = program.steps.iter().map(|step| {
        let specs = step.inputs.iter().map(|input| program.spec(input.slot));
        let dense: SmallVec<[_; 3]> = specs.map(|spec| (spec.dtype, Layout::dense(spec.shape))).collect();
        let inputs = dense.iter().map(|(dtype, layout)| (*dtype, layout)).collect();
        step.op.cost(&Operands { inputs, outputs: smallvec![&step.outputs[0].meta.spec] }).flops
    });
    io.with_flops(sum(flops))
}
