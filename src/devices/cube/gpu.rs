//! An open device: its driver, what it can do, and the kernels that have been compiled for it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Driver, Handle, Lap};
use super::view::{Buffer, Memory, View};
use crate::devices::{Block, Deferred, HostBuffer};
use crate::error::ensure;
use crate::ops::{Dims, Spec};
use crate::{DType, Result};

/// Kernels index with 32 bits, and need room to step past the end.
pub(super) const MAX_ELEMENTS: usize = 1 << 31;
/// Buffers are a multiple of this many bytes: a vector of the widest dtype.
const PADDING: usize = 32;

/// What a device can do.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub f16: bool,
    pub i64: bool,
    /// 8-bit and 16-bit integers.
    pub narrow_types: bool,
    /// Its compiler is sure to keep a cast to `f16` and back. Shader compilers may remove the pair.
    pub keeps_casts: bool,
    pub timestamps: bool,
    /// The bytes in the largest buffer.
    pub buffer_limit: usize,
    /// The most buffers that a kernel can take.
    pub max_buffers: usize,
}

/// The times of the operation that is being measured.
#[derive(Default)]
pub(super) struct Stopwatch {
    pub compiling: Duration,
    pub laps: Vec<Lap>,
}

pub(super) struct Gpu {
    pub driver: Box<dyn Driver>,
    pub abilities: Abilities,
    /// The digest of each kernel that has compiled, by the digest of its structure.
    pub compiled: RefCell<HashMap<u128, u128>>,
    pub stopwatch: RefCell<Option<Stopwatch>>,
}

impl Gpu {
    pub(super) fn new(driver: impl Driver + 'static, abilities: Abilities) -> Self {
        Self { driver: Box::new(driver), abilities, compiled: RefCell::default(), stopwatch: RefCell::default() }
    }

    pub(super) fn allocate(&self, spec: &Spec) -> Result<Buffer> {
        self.reserve(spec, |capacity| self.driver.allocate(capacity))
    }

    pub(super) fn scratch(&self, dtype: DType, shape: &[usize]) -> Result<View> {
        let spec = Spec { dtype, shape: Dims::checked(shape)? };
        Ok(View::whole(&self.allocate(&spec)?, &spec))
    }

    /// How many elements an operation that works in blocks may hold of one block. Large devices take large blocks,
    /// which need fewer launches.
    pub(super) fn scratch_limit(&self) -> usize {
        let bytes = self.abilities.buffer_limit;
        (bytes / 512).clamp(32 << 20, 256 << 20).min(bytes / 32)
    }

    /// A buffer for `spec`, in the memory that `make` gives for its padded size, if that is within the limits.
    pub(super) fn reserve(&self, spec: &Spec, make: impl FnOnce(usize) -> Result<Handle>) -> Result<Buffer> {
        self.driver.healthy()?;
        let bytes = spec.bytes();
        let limit = self.abilities.buffer_limit / PADDING * PADDING;
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "out of memory: {bytes} bytes are past this device's limit of {limit} for one buffer"
        );
        within_limit(spec.shape.elements())?;
        Ok(Rc::new(Memory {
            handle: make(padded(bytes))?,
            bytes,
            extremes: Cell::new(None),
            #[cfg(feature = "cuda")]
            has_library_dropout: Cell::new(false),
        }))
    }

    /// No bytes, once all work so far has finished.
    pub(super) fn download_nothing(&self) -> Result<Deferred<HostBuffer>> {
        self.driver.finish()?.and_then(|()| Block::new(0).map(Arc::new))
    }
}

/// The size of the memory that holds this many bytes.
pub(super) fn padded(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(PADDING)
}

pub(super) fn within_limit(elements: usize) -> Result<()> {
    ensure!(elements <= MAX_ELEMENTS, Shape, "{elements} elements are past this engine's limit of {MAX_ELEMENTS}");
    Ok(())
}
