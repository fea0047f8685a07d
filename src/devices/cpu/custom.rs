//! Users' kernels.

use super::view::{Out, View};
use super::{copy, pool};
use crate::devices::{Block, interrupt};
use crate::error::catch_panic;
use crate::ops::Spec;
use crate::ops::custom::{CpuCall, CpuKernel};
use crate::{Error, Result};

/// A view's elements in row-major order.
enum Dense<'a> {
    Borrowed(&'a [u8]),
    Packed(Block),
}

impl<'a> Dense<'a> {
    fn of(view: View<'a, '_>) -> Result<Self> {
        let size = view.dtype.size();
        let len = view.layout.elements() * size;
        if len == 0 {
            return Ok(Self::Borrowed(&[]));
        }
        if view.layout.is_contiguous() {
            return Ok(Self::Borrowed(&view.bytes[view.layout.offset * size..][..len]));
        }
        let mut block = Block::new(len)?;
        copy::pack(view, block.bytes_mut());
        Ok(Self::Packed(block))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Packed(block) => block.bytes(),
        }
    }
}

pub(super) fn run(kernel: &CpuKernel, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let dense = inputs.iter().map(|&view| Dense::of(view)).collect::<Result<Vec<_>>>()?;
    // Reused memory holds other tensors' values, and bytes that are no `bool`.
    for output in outputs.iter_mut() {
        pool::for_each(output.bytes.len() / 4, output.bytes.chunks_mut(4 * pool::per_piece(1)), |piece| piece.fill(0));
    }
    interrupt::give_way()?;
    let specs = inputs.iter().map(|view| Spec { dtype: view.dtype, shape: *view.shape() });
    let inputs = specs.zip(dense.iter().map(Dense::bytes)).collect();
    let outputs = outputs.iter_mut().map(|out| (Spec { dtype: out.dtype, shape: *out.shape }, &mut *out.bytes));
    let mut call = CpuCall::new(inputs, outputs.collect(), interrupt::give_way);
    catch_panic("its kernel", || kernel(&mut call)).map_err(Error::adopted)
}
