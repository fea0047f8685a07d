//! Binds a kernel's arguments, and launches it.
//!
//! Sizes, strides and numbers are passed at launch. A kernel is written and compiled only when its *structure* is new:
//! its name, the dtype and rank of each argument, and whatever else its code branches on, which it must declare.

use std::array::from_fn;
use std::hash::Hash;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cubecl::InfoBuilder;
use cubecl::hash::StableHasher;
use cubecl::ir::{AddressType, Builtin, StorageType, Type, Variable, VariableKind};
use cubecl::prelude::{
    CubeDim, CubeKernel, KernelArg, KernelDefinition, KernelId, KernelMetadata, KernelOptions, ScalarKernelArg,
    Visibility,
};

use super::divisor::Divisor;
use super::driver::Launch;
use super::gpu::{Gpu, padded, within_limit};
use super::lang::{self, F32, I64, U32, U64, Value, when};
use super::storage::{Cells, Format};
use super::view::{Buffer, View};
use crate::Result;
use crate::devices::interrupt;
use crate::ops::Layout;

/// Threads in a group. Every wgpu device allows this many.
pub(super) const GROUP: usize = 256;
/// The most turns that all of one thread's loops may take. Software Vulkan silently ends loops after 65,535, and the
/// watchdogs of real drivers end long kernels.
pub(super) const MAX_TURNS: usize = 1 << 14;
/// The most groups along one axis of a launch.
const MAX_GROUPS: usize = 65_535;
/// A launch is cut into multiples of this many groups, since fewer would leave a large GPU partly idle.
const SLICE_GROUPS: usize = 256;
/// About the most arithmetic in a launch that can be cut: 70 ms at 1 TFLOP/s. Desktops reset a GPU after two seconds.
const SLICE_WORK: u64 = 1 << 36;
/// The bytes of arguments that CUDA lets a launch have.
const MAX_ARGUMENT_BYTES: usize = 4096;
/// What a buffer takes of those: its address, and cubecl's two lengths.
const BUFFER_BYTES: usize = 16;

/// A kernel's code, which uses the arguments that it has captured.
pub(super) trait Code: Send + Sync + 'static {}

impl<T: Send + Sync + 'static> Code for T {}

pub(super) struct Kernel<'a> {
    pub gpu: &'a Gpu,
    name: &'static str,
    structure: StableHasher,
    buffers: Vec<(Buffer, Type, bool)>,
    /// The first of those that a view may be found in.
    first_shared: usize,
    words: Vec<u32>,
    floats: Vec<f32>,
    largest: usize,
    /// The work of each group, if the launch may be cut.
    group_work: Option<u64>,
}

impl Gpu {
    pub(super) fn kernel(&self, name: &'static str) -> Kernel<'_> {
        let (structure, buffers, words, floats) = Default::default();
        Kernel { gpu: self, name, structure, buffers, first_shared: 0, words, floats, largest: 0, group_work: None }
            .depending_on(name)
    }
}

pub(super) fn argument(number: usize, ty: Type) -> Value {
    Value(Variable::new(VariableKind::GlobalScalar(number as u32), ty))
}

fn group_and_thread() -> [Value; 2] {
    [Builtin::CubePos, Builtin::UnitPos].map(|place| Value(Variable::builtin(place, U32.storage_type())))
}

impl Kernel<'_> {
    /// Declares something that the code branches on.
    pub(super) fn depending_on(mut self, choice: impl Hash) -> Self {
        self.depend_on(choice);
        self
    }

    pub(super) fn depend_on(&mut self, choice: impl Hash) {
        choice.hash(&mut self.structure);
    }

    pub(super) fn structure(&self) -> u128 {
        self.structure.finalize()
    }

    /// How many times its arguments would fit in one launch, with a few more numbers for each and one more buffer.
    pub(super) fn room_for_copies(&self) -> usize {
        let bytes = self.buffers.len() * BUFFER_BYTES + 4 * (self.words.len() + self.floats.len() + 1);
        let by_buffers = (self.gpu.abilities.max_buffers - 1) / self.buffers.len();
        by_buffers.min((MAX_ARGUMENT_BYTES - 128) / bytes).max(1)
    }

    /// Binds the views that follow anew, so that the structure does not depend on which of them share a buffer with
    /// earlier ones. Such views must not overlap if either is written.
    pub(super) fn share_no_earlier_buffer(&mut self) {
        self.first_shared = self.buffers.len();
    }

    /// Says that each group does much `work`. They are then launched a slice at a time, with a chance to
    /// [give way](interrupt) after each, if the whole is long or urgent work may come. The results stay the same.
    pub(super) fn sliced(self, work: u64) -> Self {
        Self { group_work: Some(work), ..self.depending_on("sliced") }
    }

    pub(super) fn word(&mut self, value: u32) -> Value {
        self.words.push(value);
        argument(self.words.len() - 1, U32)
    }

    pub(super) fn float(&mut self, value: f32) -> Value {
        self.floats.push(value);
        argument(self.floats.len() - 1, F32)
    }

    pub(super) fn long(&mut self, value: i64) -> Long {
        Long([self.word(value as u32), self.word((value >> 32) as u32)])
    }

    pub(super) fn size(&mut self, size: usize) -> Value {
        self.largest = self.largest.max(size);
        self.word(size as u32)
    }

    pub(super) fn sizes<const N: usize>(&mut self, sizes: [usize; N]) -> [Value; N] {
        sizes.map(|size| self.size(size))
    }

    pub(super) fn divisor(&mut self, size: usize) -> Divisor {
        let first = self.words.len();
        self.largest = self.largest.max(size);
        self.words.extend(Divisor::words(size));
        Divisor { first, has_long_products: self.gpu.abilities.i64 }
    }

    pub(super) fn axis(&mut self, layout: &Layout) -> Axis {
        let (layout, first) = (layout.coalesce(), self.words.len());
        let rank = layout.shape.len().max(1);
        self.largest = self.largest.max(layout.elements());
        self.words.extend([layout.offset as u32, *layout.strides.first().unwrap_or(&0) as u32]);
        for dim in 1..rank {
            self.words.push(layout.strides[dim] as u32);
            self.words.extend(Divisor::words(layout.shape[dim]));
        }
        rank.hash(&mut self.structure);
        Axis { first, rank, has_long_products: self.gpu.abilities.i64 }
    }

    /// Binds a view's buffer. One that is both read and written is bound once.
    pub(super) fn cells(&mut self, view: &View, vectors: bool, written: bool) -> Cells {
        let format = Format::new(view.dtype, self.gpu.abilities.narrow_types, vectors, written);
        let is_same = |(buffer, ty, _): &(Buffer, Type, bool)| Rc::ptr_eq(buffer, &view.buffer) && *ty == format.ty;
        let known = (self.first_shared..self.buffers.len()).find(|&number| is_same(&self.buffers[number]));
        let number = known.unwrap_or_else(|| {
            self.buffers.push((view.buffer.clone(), format.ty, false));
            self.buffers.len() - 1
        });
        self.buffers[number].2 |= written;
        (number, format, written).hash(&mut self.structure);
        Cells { array: Value(Variable::new(VariableKind::GlobalOutputArray(number as u32), format.ty)), format }
    }

    pub(super) fn input(&mut self, view: &View) -> Array {
        Array { cells: self.cells(view, false, false), axis: self.axis(&view.layout) }
    }

    pub(super) fn output(&mut self, view: &View) -> Array {
        Array { cells: self.cells(view, false, true), axis: self.axis(&view.layout) }
    }

    pub(super) fn optional(&mut self, view: Option<&View>, bind: fn(&mut Self, &View) -> Array) -> Option<Array> {
        view.is_some().hash(&mut self.structure);
        view.map(|view| bind(self, view))
    }

    /// Binds an input that is read by its coordinates.
    pub(super) fn grid<const N: usize>(&mut self, view: &View) -> Grid<N> {
        let strides = from_fn(|dim| self.word(view.layout.strides[dim] as u32));
        Grid { cells: self.cells(view, false, false), offset: self.word(view.layout.offset as u32), strides }
    }

    /// Launches a thread for each number below `count`.
    pub(super) fn for_each(mut self, count: usize, code: impl Fn(Value) + Code) -> Result<()> {
        let end = self.size(count);
        self.in_groups(count.div_ceil(GROUP), move |group, thread| {
            let number = group * GROUP + thread;
            when(number.lt(end), || code(number));
        })
    }

    /// Launches `count` groups. The code gets the group's number, and the thread's within it.
    pub(super) fn in_groups(mut self, count: usize, code: impl Fn(Value, Value) + Code) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        if let Some(work) = self.group_work {
            return self.in_slices(count, work, code);
        }
        let end = self.size(count);
        let body = move || {
            let [group, thread] = group_and_thread();
            when(group.lt(end), || code(group, thread));
        };
        self.launch(count, Arc::new(body))
    }

    fn in_slices(mut self, count: usize, work: u64, code: impl Fn(Value, Value) + Code) -> Result<()> {
        let range = self.words.len();
        let [first, end] = self.sizes([0, count]);
        let body: Arc<dyn Fn() + Send + Sync> = Arc::new(move || {
            let [group, thread] = group_and_thread();
            when((first + group).lt(end), || code(first + group, thread));
        });
        let mut done = 0;
        while done < count {
            let limit = interrupt::with(|interrupter| interrupter.launch_limit()).unwrap_or(u64::MAX);
            let slices = usize::try_from(limit.min(SLICE_WORK) / work.max(1)).unwrap_or(usize::MAX) / SLICE_GROUPS;
            let groups = (slices.max(1) * SLICE_GROUPS).min(count - done);
            self.words[range] = done as u32;
            done += groups;
            self.words[range + 1] = done as u32;
            self.launch(groups, body.clone())?;
            // A watchdog times all that is submitted together.
            if done < count && limit >= SLICE_WORK {
                self.gpu.driver.dispatch()?;
            }
            interrupt::with(|interrupter| interrupter.launched(work.saturating_mul(groups as u64)));
            interrupt::give_way()?;
        }
        Ok(())
    }

    fn launch(&self, count: usize, body: Arc<dyn Fn() + Send + Sync>) -> Result<()> {
        let Self { gpu, name, structure, buffers, words, floats, largest, .. } = self;
        within_limit(*largest)?;
        let rows = count.div_ceil(MAX_GROUPS);
        let groups = [count.div_ceil(rows) as u32, rows as u32];
        let mut numbers = InfoBuilder::default();
        numbers.scalars.push_raw(bytemuck::cast_slice(words), U32.storage_type());
        numbers.scalars.push_raw(bytemuck::cast_slice(floats), F32.storage_type());
        for (buffer, ty, written) in buffers {
            let len = (padded(buffer.bytes) / ty.size()) as u64;
            numbers.metadata.register_array(len, len, AddressType::U32);
            buffer.extremes.set(buffer.extremes.get().filter(|_| !written));
        }
        let numbers = numbers.finish(AddressType::U32);

        let (buffers, types): (Vec<_>, _) =
            buffers.iter().map(|(buffer, ty, written)| (buffer.clone(), (*ty, *written))).unzip();
        let scalars = [(F32, floats.len()), (U32, words.len())];
        let mut program = Program { name, buffers: types, scalars, body, digest: 0 };
        let structure = structure.finalize();
        let known = gpu.compiled.borrow().get(&structure).copied();
        let digest = known.unwrap_or_else(|| program.digest());
        program.digest = digest;
        if cfg!(all(debug_assertions, feature = "fault-injection")) {
            assert_eq!(digest, program.digest(), "{name} branches on something that it has not declared");
        }

        let mut stopwatch = gpu.stopwatch.borrow_mut();
        let is_timed = stopwatch.is_some() && gpu.abilities.timestamps;
        let compiling = known.is_none().then(Instant::now);
        let launch = Launch { program, groups, buffers: &buffers, numbers, is_new: known.is_none(), is_timed };
        // SAFETY: kernels index by layouts that lie within their buffers, and by indices that have been validated or
        // that the paged cache has made.
        let lap = unsafe { gpu.driver.launch(launch) }?;
        if let Some(stopwatch) = stopwatch.as_mut() {
            stopwatch.laps.extend(lap);
            stopwatch.compiling += compiling.map_or(Duration::ZERO, |start| start.elapsed());
        }
        if known.is_none() {
            gpu.compiled.borrow_mut().insert(structure, digest);
            tracing::debug!(kernel = name, "compiled");
        }
        Ok(())
    }
}

/// A 64-bit argument, as its low and high words.
#[derive(Clone, Copy)]
pub(super) struct Long(pub [Value; 2]);

impl Long {
    /// As an integer of this type, wrapping.
    pub(super) fn get(self, ty: Type) -> Value {
        let [low, high] = self.0;
        if ty.size() == I64.size() { (high.cast(U64) << 32 | low.cast(U64)).cast(ty) } else { low.cast(ty) }
    }
}

/// A layout in a kernel.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    /// The argument that holds the offset. The first dimension's stride follows, and then each later dimension's
    /// stride and its size, as a [`Divisor`].
    first: usize,
    rank: usize,
    has_long_products: bool,
}

impl Axis {
    /// Where the element with this row-major index lies.
    pub(super) fn position(self, mut index: Value) -> Value {
        let Self { first, rank, has_long_products } = self;
        let mut position = argument(first, U32);
        for dim in (1..rank).rev() {
            let stride = first + 2 + (dim - 1) * (1 + Divisor::WORDS);
            let [outer, inner] = Divisor { first: stride + 1, has_long_products }.divide(index);
            position = position + inner * argument(stride, U32);
            index = outer;
        }
        position + index * argument(first + 1, U32)
    }
}

/// A view in a kernel, indexed in row-major order.
#[derive(Clone, Copy)]
pub(super) struct Array {
    pub cells: Cells,
    pub axis: Axis,
}

impl Array {
    pub(super) fn get(self, index: Value) -> Value {
        self.cells.load(self.axis.position(index))
    }

    pub(super) fn set(self, index: Value, value: Value) {
        self.cells.store(self.axis.position(index), value);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Grid<const N: usize> {
    cells: Cells,
    offset: Value,
    strides: [Value; N],
}

impl<const N: usize> Grid<N> {
    pub(super) fn get(self, coordinates: [Value; N]) -> Value {
        self.cells.load((0..N).fold(self.offset, |position, dim| position + coordinates[dim] * self.strides[dim]))
    }
}

/// A kernel as cubecl takes it. It is known by a digest of its code, so a cache on disk can never be out of date.
pub(super) struct Program {
    name: &'static str,
    /// Each one's type, and whether it is written.
    buffers: Vec<(Type, bool)>,
    scalars: [(Type, usize); 2],
    body: Arc<dyn Fn() + Send + Sync>,
    pub digest: u128,
}

impl Program {
    fn digest(&self) -> u128 {
        StableHasher::hash_one(&(self.name, &self.buffers, self.scalars, lang::write(&*self.body)))
    }
}

impl KernelMetadata for Program {
    fn name(&self) -> &'static str {
        self.name
    }

    fn id(&self) -> KernelId {
        KernelId::new::<Self>().cube_dim(CubeDim::new_1d(GROUP as u32)).info(self.digest)
    }

    fn address_type(&self) -> StorageType {
        U32.storage_type()
    }
}

impl CubeKernel for Program {
    fn define(&self) -> KernelDefinition {
        let buffer = |(id, &(ty, written))| {
            let visibility = if written { Visibility::ReadWrite } else { Visibility::Read };
            KernelArg { id, visibility, ty, size: None, has_extended_meta: false }
        };
        let scalars = self.scalars.iter().filter(|(_, count)| *count > 0);
        let mut scalars: Vec<_> =
            scalars.map(|&(ty, count)| ScalarKernelArg { ty: ty.storage_type(), count }).collect();
        scalars.sort_by_key(|scalar| scalar.ty);
        KernelDefinition {
            buffers: (0..).zip(&self.buffers).map(buffer).collect(),
            tensor_maps: Vec::new(),
            scalars,
            cube_dim: CubeDim::new_1d(GROUP as u32),
            body: lang::write(&*self.body),
            options: KernelOptions { kernel_name: format!("consort_{}", self.name), ..KernelOptions::default() },
        }
    }
}
