//! A chain's elementwise steps, a tile at a time, with the kernels that they have alone. So the bits are the same, and
//! the results in between stay in the L1 cache.
//!
//! One buffer, the *home*, is handed out in pieces by whoever shares out the work: [`run`] itself, or the product or
//! convolution at the chain's head, which leaves its own result there. Whoever holds a piece of the home also owns
//! the same elements of the other outputs.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use half::f16;
use smallvec::SmallVec;

use super::elementwise::{binary_cost, binary_floats, power, select_values, unary_cost, unary_floats};
use super::matrix::MatrixMut;
use super::number::{Number, Stored};
use super::simd::vectorized;
use super::source::{Source, TileRoom};
use super::view::{Out, View, load, store};
use super::{conv, halves, lanes, matmul, pool, simd};
use crate::Result;
use crate::devices::Block;
use crate::ops::{BinaryOp, DType, Instruction, MAX_CHAIN_BUFFERS, Op, Program, Scalar, Slot};

const TILE: usize = 512;
/// A head's result of up to this many bytes is still in the cache when it is whole, and is quicker to take in one run.
pub(super) const CACHED_BYTES: usize = 256 << 10;

/// A vector that lay across two cache lines would take twice as long to load or store.
#[derive(Clone)]
#[repr(align(64))]
struct Tile([f32; TILE]);

/// Where a step finds an operand.
#[derive(Clone, Copy)]
enum Place {
    Source(usize),
    /// One of the tiles that hold the steps' results.
    Register(usize),
}

/// Where a step's result is stored.
#[derive(Clone, Copy, PartialEq)]
enum Store {
    Nowhere,
    Home,
    Other(usize),
}

struct Step<'a> {
    op: &'a Op,
    operands: SmallVec<[Place; 3]>,
    /// The operation's own number, in every element.
    number: Option<Box<Tile>>,
    dtype: DType,
    register: usize,
    store: Store,
    /// Which elements it prefetches, counted from the start of the tile that it works on.
    prefetched: Range<usize>,
}

/// An output other than the home, which threads write different parts of.
struct SharedOutput<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it is an exclusive borrow of its bytes, and `part` lends each of them to one thread at a time.
unsafe impl Sync for SharedOutput<'_> {}

impl<'a> SharedOutput<'a> {
    fn new(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }

    /// # Safety
    ///
    /// Nothing else may use these bytes while the result lives.
    #[allow(clippy::mut_from_ref, reason = "the caller promises that the parts are disjoint")]
    unsafe fn part(&self, first: usize, len: usize) -> &mut [u8] {
        assert!(first + len <= self.len);
        // SAFETY: the range lies within the borrow, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(first), len) }
    }
}

/// The elementwise steps of a chain, ready to run on any piece of the home.
pub(super) struct Epilogue<'a> {
    sources: Vec<Source<'a, f32>>,
    steps: Vec<Step<'a>>,
    registers: usize,
    others: Vec<SharedOutput<'a>>,
    home_dtype: DType,
    /// The addresses of the home's bytes.
    home: Range<usize>,
    is_cached: bool,
}

/// One thread's working memory.
struct Workspace {
    spares: Vec<TileRoom<f32>>,
    registers: Vec<Tile>,
}

pub(super) fn run(program: &Program, inputs: &[View], outputs: &mut [Out]) -> Result<()> {
    let head = program.has_head().then(|| &program.steps[0]);
    let mut outputs: Vec<(Slot, Out)> =
        program.results.iter().copied().zip(outputs.iter_mut().map(Out::reborrow)).collect();
    // A head's result goes to its own output if it has one, or else to the last step's, which then overwrites it.
    let home_target = &head.unwrap_or(&program.steps[program.steps.len() - 1]).outputs[0];
    let own_output = outputs.iter().position(|(slot, _)| *slot == home_target.slot);
    let borrowed_output = (outputs[0].1.dtype == home_target.meta.spec.dtype).then_some(0);
    let mut scratch;
    let (home_slot, home_bytes) = match own_output.or(borrowed_output).map(|number| outputs.remove(number)) {
        Some((slot, output)) => (slot, output.bytes),
        None => {
            scratch = Block::new(home_target.meta.bytes)?;
            (home_target.slot, scratch.bytes_mut())
        }
    };
    let mut home = Out { bytes: home_bytes, dtype: home_target.meta.spec.dtype, shape: &home_target.meta.spec.shape };
    let epilogue = Epilogue::new(program, inputs, (home_slot, &home), outputs)?;
    match head {
        // A half type is summed elsewhere, and reaches the home only when the whole product is done.
        Some(head) if home.dtype == DType::F32 && home.bytes.len() > CACHED_BYTES => {
            return run_head(head, inputs, &mut home, Some(&epilogue));
        }
        Some(head) => run_head(head, inputs, &mut home, None)?,
        None => {}
    }
    let cost: usize = epilogue.steps.iter().map(Step::cost).sum();
    let elements = home.shape.elements();
    let piece = pool::per_streamed_piece(cost, elements).next_multiple_of(TILE);
    let pieces = home.bytes.chunks_mut(piece * home.dtype.size());
    pool::for_each(cost.saturating_mul(elements), pieces, |piece| {
        epilogue.finish(piece, &mut epilogue.workspace());
    });
    Ok(())
}

fn run_head(head: &Instruction, inputs: &[View], out: &mut Out, epilogue: Option<&Epilogue>) -> Result<()> {
    let x: SmallVec<[View; 3]> = head.inputs.iter().map(|input| inputs[input.slot as usize]).collect();
    match &head.op {
        Op::Matmul => matmul::floats(x[0], x[1], None, out, epilogue),
        Op::Linear => matmul::linear(x[0], x[1], x[2], out, epilogue),
        Op::Conv(conv) => conv::forward(conv, &x, out, epilogue),
        other => unreachable!("{other:?} is no head"),
    }
}

/// For each step, the register for its result. One is used again as soon as its last reader has run.
fn registers(steps: &[Instruction]) -> Vec<usize> {
    let mut registers: Vec<usize> = Vec::new();
    for number in 0..steps.len() {
        let is_needed = |earlier: usize| steps[number..].iter().any(|step| step.reads(steps[earlier].outputs[0].slot));
        let is_free =
            |register: &usize| !(0..number).any(|earlier| registers[earlier] == *register && is_needed(earlier));
        registers.push((0..number).find(is_free).unwrap_or(number));
    }
    registers
}

impl<'a> Epilogue<'a> {
    /// `home_slot` is the result that the home holds in the end.
    fn new(
        program: &'a Program,
        inputs: &[View<'a, 'a>],
        (home_slot, home): (Slot, &Out),
        others: Vec<(Slot, Out<'a>)>,
    ) -> Result<Self> {
        let instructions = &program.steps[usize::from(program.has_head())..];
        let first_result = instructions[0].outputs[0].slot;
        let registers = registers(instructions);
        let mut source_slots: Vec<Slot> = Vec::new();
        let mut place = |slot: Slot| match slot.checked_sub(first_result) {
            Some(step) => Place::Register(registers[step as usize]),
            None => Place::Source(source_slots.iter().position(|&known| known == slot).unwrap_or_else(|| {
                source_slots.push(slot);
                source_slots.len() - 1
            })),
        };
        let share = |position: usize| TILE + position * TILE / instructions.len();
        let step = |(position, Instruction { op, inputs, outputs }): (usize, &'a Instruction)| {
            let number = match op {
                Op::Fill(Scalar::Int(value), _) => Some(*value as f32),
                Op::Fill(scalar, _) | Op::BinaryScalar { scalar, .. } => Some(f32::of_scalar(*scalar)),
                _ => None,
            };
            let store = match others.iter().position(|(slot, _)| *slot == outputs[0].slot) {
                Some(other) => Store::Other(other),
                None if outputs[0].slot == home_slot => Store::Home,
                None => Store::Nowhere,
            };
            Step {
                op,
                operands: inputs.iter().map(|input| place(input.slot)).collect(),
                number: number.map(|number| Box::new(Tile([number; TILE]))),
                dtype: outputs[0].meta.spec.dtype,
                register: registers[position],
                store,
                prefetched: share(position)..share(position + 1),
            }
        };
        let steps = instructions.iter().enumerate().map(step).collect();
        // The slot after the inputs' is the head's result, which is in the home.
        let source = |slot: &Slot| {
            inputs.get(*slot as usize).map_or(Ok(Source::InPlace), |&view| Source::new(view, view.shape()))
        };
        let addresses = home.bytes.as_ptr_range();
        Ok(Self {
            sources: source_slots.iter().map(source).collect::<Result<_>>()?,
            steps,
            registers: registers.iter().max().map_or(0, |last| last + 1),
            others: others.into_iter().map(|(_, output)| SharedOutput::new(output.bytes)).collect(),
            home_dtype: home.dtype,
            home: addresses.start.addr()..addresses.end.addr(),
            is_cached: home.bytes.len() <= CACHED_BYTES,
        })
    }

    fn workspace(&self) -> Workspace {
        Workspace {
            spares: self.sources.iter().map(|_| TileRoom::new()).collect(),
            registers: vec![Tile([0.0; TILE]); self.registers],
        }
    }

    /// Runs the steps on a part of the home that the head has just computed.
    pub(super) fn finish_tile(&self, tile: &mut MatrixMut) {
        let mut workspace = self.workspace();
        tile.for_each_run(|run| self.finish(cast_slice_mut(run), &mut workspace));
    }

    /// Runs the steps on a piece of the home.
    fn finish(&self, piece: &mut [u8], workspace: &mut Workspace) {
        let address = piece.as_ptr().addr();
        assert!(self.home.start <= address && address + piece.len() <= self.home.end);
        let size = self.home_dtype.size();
        let starts = ((address - self.home.start) / size..).step_by(TILE);
        for (start, home) in starts.zip(piece.chunks_mut(TILE * size)) {
            self.run_tile(start, home.len() / size, home, workspace);
        }
    }

    /// `home` is the `len` elements of the home from `start` on.
    #[inline(always)]
    fn run_tile(&self, start: usize, len: usize, home: &mut [u8], Workspace { spares, registers }: &mut Workspace) {
        let mut tiles = [&[][..]; MAX_CHAIN_BUFFERS];
        for ((tile, source), spare) in tiles.iter_mut().zip(&self.sources).zip(spares) {
            *tile = source.tile(start, len, home, self.home_dtype, spare);
        }
        for (number, step) in self.steps.iter().enumerate() {
            // Each step fetches its share of the next tile, so that memory is busy while it computes.
            if len == TILE && !self.is_cached {
                let Range { start: first, end } = step.prefetched;
                self.sources.iter().for_each(|source| source.prefetch(start + first, start + end));
                let size = self.home_dtype.size();
                simd::prefetch(home.as_ptr(), first * size..end * size);
            }

            let (before, rest) = registers.split_at_mut(step.register);
            let (own, after) = rest.split_at_mut(1);
            let own = &mut own[0].0[..len];
            let operand = |number: usize| match step.operands[number] {
                Place::Source(source) => tiles[source],
                Place::Register(register) => {
                    &before.get(register).unwrap_or_else(|| &after[register - before.len() - 1]).0[..]
                }
            };
            let size = step.dtype.size();
            let stored = match step.store {
                Store::Nowhere => None,
                Store::Home => Some(&mut *home),
                // SAFETY: these are the elements that `home` has, and it is borrowed exclusively.
                Store::Other(other) => Some(unsafe { self.others[other].part(start * size, len * size) }),
            };
            let is_last = number + 1 == self.steps.len();
            match stored {
                Some(bytes) if is_last && step.dtype == DType::F32 => step.compute(cast_slice_mut(bytes), operand),
                stored => {
                    step.compute(own, operand);
                    match stored {
                        Some(bytes) if is_last => store(own, step.dtype, bytes),
                        stored => step.round_and_store(own, stored),
                    }
                }
            }
        }
    }
}

impl Step<'_> {
    fn cost(&self) -> usize {
        match *self.op {
            Op::Unary(op) => unary_cost(op),
            Op::Binary(op) | Op::BinaryScalar { op, .. } => binary_cost(op),
            _ => 1,
        }
    }

    #[inline(always)]
    fn compute<'a>(&self, result: &mut [f32], operand: impl Fn(usize) -> &'a [f32]) {
        let number = self.number.as_ref().map_or(&[][..], |tile| &tile.0);
        match *self.op {
            Op::Fill(..) => result.copy_from_slice(&number[..result.len()]),
            Op::Copy(_) => result.copy_from_slice(&operand(0)[..result.len()]),
            Op::Unary(op) => unary_floats(op, result, [operand(0)]),
            Op::Binary(op) => binary_floats(op, result, [operand(0), operand(1)]),
            Op::BinaryScalar { op, reversed: true, .. } => binary_floats(op, result, [number, operand(0)]),
            Op::BinaryScalar { op: BinaryOp::Pow, .. } => power(number[0], result, [operand(0)]),
            Op::BinaryScalar { op, .. } => binary_floats(op, result, [operand(0), number]),
            Op::Select => select_values(result, [operand(0), operand(1), operand(2)]),
            _ => unreachable!("{:?} is no step of a chain", self.op),
        }
    }

    /// Leaves in `values` what a later step would read if they had been stored.
    #[inline(always)]
    fn round_and_store(&self, values: &mut [f32], stored: Option<&mut [u8]>) {
        match (self.dtype, stored) {
            (DType::F16 | DType::BF16, Some(bytes)) => {
                store(values, self.dtype, bytes);
                load(bytes, self.dtype, values);
            }
            (_, Some(bytes)) => store(values, self.dtype, bytes),
            (DType::BF16, None) => vectorized!(lanes::edit(values, [], |value, []| halves::round_to_bf16(value))),
            (DType::F16, None) => {
                let halves = &mut [f16::ZERO; TILE][..values.len()];
                f16::narrow(values, halves);
                f16::widen(halves, values);
            }
            (_, None) => {}
        }
    }
}
