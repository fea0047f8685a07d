//! Launches the kernels of philox.cu, on addresses in a GPU's memory.

use std::ffi::c_void;
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_128;

use super::random::Places;
use crate::devices::cuda::{Compiler, Function, Gpu, Grid};
use crate::error::error;
use crate::ops::philox::{KEY_STEPS, MULTIPLIERS, ROUNDS};
use crate::ops::{Distribution, Draw, Dropout};
use crate::{DType, Result};

const GROUP: usize = 256;

/// The address of dense floats on the GPU, and their dtype.
pub(super) type Floats = (u64, DType);

pub(super) struct Philox {
    gpu: Arc<Gpu>,
    draw: Function,
    drop_out: Function,
}

impl Philox {
    pub(super) fn load(gpu: &Arc<Gpu>, index: u32) -> Result<Self> {
        let compiler = Compiler::for_gpu(index).map_err(|problem| error!(Device, "{problem}"))?;
        let ([first, second], [low_step, high_step]) = (MULTIPLIERS, KEY_STEPS);
        let source = format!(
            "constexpr int ROUNDS = {ROUNDS};\n\
             constexpr unsigned MULTIPLIER_0 = {first}u, MULTIPLIER_1 = {second}u;\n\
             constexpr unsigned KEY_STEP_0 = {low_step}u, KEY_STEP_1 = {high_step}u;\n{}",
            include_str!("philox.cu")
        );
        let build = |name| Function::build(gpu, &compiler, name, &source, xxh3_128(source.as_bytes()));
        Ok(Self { gpu: gpu.clone(), draw: build("consort_draw")?, drop_out: build("consort_drop_out")? })
    }

    /// Queues the first `count` elements of a draw, of which there is at least one.
    ///
    /// # Safety
    ///
    /// In the order of the compute stream, `out` has room for them, as `i64` for integers and otherwise as `f32`.
    pub(super) unsafe fn draw(&self, draw: &Draw, out: u64, count: usize) -> Result<()> {
        let (distribution, per_block, low, span) = match draw.distribution {
            Distribution::Uniform => (0, 4, 0, 0),
            Distribution::Normal => (1, 4, 0, 0),
            Distribution::Integer { low, span } => (2, 2, low as u64, span),
        };
        let longs = [out, count as u64, draw.key, draw.counter, draw.offset, distribution, low, span];
        // SAFETY: those are its parameters, and it writes `count` elements.
        unsafe { launch(&self.draw, blocks(count, per_block), &longs, &[]) }
    }

    /// Queues dropout from `x` to `out`, of a shape that has elements.
    ///
    /// # Safety
    ///
    /// In the order of the compute stream, both have that many elements.
    pub(super) unsafe fn drop_out(
        &self,
        Dropout { draw, probability, scale }: &Dropout,
        [x, out]: [Floats; 2],
        [groups, rows, columns]: [usize; 3],
        Places { first, group_step, row_step }: Places,
    ) -> Result<()> {
        let format = |dtype| match dtype {
            DType::F32 => 0,
            DType::F16 => 1,
            _ => 2,
        };
        let per_row = blocks(columns, 4);
        let tensors = [x.0, out.0, format(x.1), format(out.1)];
        let sizes = [groups * rows, rows, columns, per_row].map(|size| size as u64);
        let places = [draw.key, draw.counter, draw.offset.wrapping_add(first), group_step, row_step];
        let longs = [&tensors[..], &sizes, &places].concat();
        // SAFETY: those are its parameters, and it stays within the shape.
        unsafe { launch(&self.drop_out, groups * rows * per_row, &longs, &[*probability, *scale]) }
    }
}

impl Drop for Philox {
    /// Kernels must not be unloaded while they run.
    fn drop(&mut self) {
        // A wait fails only if the GPU has stopped.
        let _ = self.gpu.finish().and_then(|finished| finished.wait());
    }
}

/// The most blocks that `count` consecutive elements can lie in.
fn blocks(count: usize, per_block: usize) -> usize {
    (count + per_block - 1).div_ceil(per_block)
}

/// # Safety
///
/// As for [`Function::launch`], with the integers and then the floats as the parameters.
unsafe fn launch(function: &Function, threads: usize, longs: &[u64], floats: &[f32]) -> Result<()> {
    let grid = Grid::checked([threads.div_ceil(GROUP), 1, 1], [GROUP, 1, 1])?;
    let longs = longs.iter().map(|long| std::ptr::from_ref(long).cast::<c_void>());
    let floats = floats.iter().map(|float| std::ptr::from_ref(float).cast());
    // SAFETY: the caller's promise is the one that this asks for.
    unsafe { function.launch(grid, std::iter::empty(), longs.chain(floats)) }
}
