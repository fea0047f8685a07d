//! The [`Tensor`] handle, its operations, and autograd.
//!
//! Every public operation has the same form: inside [`scope::operation`] it checks its arguments, has `launch` queue
//! one or more instructions, and records its gradient rule.

mod activations;
mod arguments;
mod arithmetic;
mod attention;
mod autograd;
mod backward;
mod check;
mod collective;
mod conv;
mod create;
mod cross_entropy;
mod custom;
mod custom_op;
mod display;
mod einsum;
mod index;
mod join;
mod label_counts;
mod launch;
mod lazy;
mod leaf;
mod loss;
mod matmul;
mod normalize;
mod operators;
mod paged;
mod pooling;
mod quantized;
mod random;
mod read;
mod recurrent;
mod reduce;
mod resample;
mod scope;
mod slice;
mod unary;
mod update;
mod view;
mod walk;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use arguments::pair;
pub use arguments::{Integer, Integers, Pair};
pub use arithmetic::Operand;
pub use attention::AttentionOptions;
pub use backward::Gradients;
pub(crate) use backward::Pass;
pub use conv::ConvOptions;
pub use cross_entropy::CrossEntropyOptions;
pub use custom::recompute;
pub use custom_op::{Backward, CustomOp};
pub(crate) use label_counts::{LabelUse, noting_labels};
pub(crate) use lazy::{RangeReader, Source};
pub(crate) use leaf::{LeafHandle, LeafIds, Role};
pub use loss::Reduction;
pub use pooling::PoolOptions;
pub(crate) use quantized::Packed;
pub use quantized::QuantizedParts;
pub(crate) use random::sharded;
pub use read::Elements;
pub(crate) use recurrent::Cell;
pub use resample::{Interpolation, PadMode};
pub(crate) use scope::{in_layer, layer_operation, on_behalf_of, operation, users_code};
pub use slice::{Slice, Slices};

use crate::error::Site;
use crate::module_path::{ModulePath, PathCell};
use crate::ops::{self, BufferMeta, Dims, Layout, Slot, Spec};
use crate::{Client, DType, Device, Error, Result};

/// A handle to an immutable array on a device, of any dtype and up to 8 dimensions.
///
/// An operation is queued on the device's actor and returns at once; only reading values waits. Clones and views
/// share memory, and a tensor can move between threads freely. Dimensions may be negative, to count from the end.
///
/// Operations never panic and need no `?`. A mistake gives a *failed* tensor, whatever is computed from it inherits
/// its error, and a read returns that error, with the operation and the line that caused it.
///
/// ```
/// use consort::{Device, Tensor};
///
/// let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0, 4.0], [2, 2], Device::default()).requires_grad();
/// let grads = (&x * &x).sum_all().backward()?;
/// assert_eq!(grads.get(&x).unwrap().to_vec::<f32>()?, [2.0, 4.0, 6.0, 8.0]);
///
/// let error = x.reshape([3]).exp().to_vec::<f32>().unwrap_err();
/// assert_eq!(error.operation(), Some("reshape"));
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "operations give a new tensor, and leave their operands as they are"]
pub struct Tensor {
    storage: Arc<Storage>,
    /// `None` for the storage as it was made.
    view: Option<Arc<Layout>>,
    /// Present if gradients are tracked.
    node: Option<Arc<autograd::Node>>,
}

struct Storage {
    location: Location,
    meta: BufferMeta,
    /// Known if these are a parameter's values.
    module: PathCell,
}

enum Location {
    /// On an actor, which may yet find that it fails. `is_donated` means that a message has taken the handle's reference.
    Slot { client: Client, slot: Slot, is_donated: AtomicBool },
    /// Quantized, in tensors of its own.
    Packed(Box<Packed>),
    /// It is queued when it is first used.
    Lazy(Box<lazy::Lazy>),
    /// It failed before it could be queued.
    Failed { error: Error, device: Device, shape_known: bool },
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Location::Slot { client, slot, is_donated } = &self.location
            && !is_donated.load(Ordering::Relaxed)
        {
            client.free(*slot);
        }
    }
}

impl Tensor {
    /// The size of each dimension. A failed tensor keeps its shape where that is known, and otherwise has `[]`.
    /// Asking for that shows the error as a warning, unless it has been seen; [`dims`](Self::dims) returns it.
    pub fn shape(&self) -> &[usize] {
        if let Location::Failed { error, shape_known: false, .. } = &self.storage.location {
            scope::warn_of_lost_shape(error);
        }
        &self.layout().shape
    }

    /// The shape as an array, or an error if the tensor has another rank or is known to have failed.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.check()?;
        self.sizes().inspect_err(scope::explain(Site::here("dims"), self))
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout().elements()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.storage.meta.spec.dtype
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        match &self.storage.location {
            Location::Slot { client, .. } => client.device(),
            Location::Packed(packed) => packed.rows.device(),
            Location::Lazy(lazy) => lazy.device,
            Location::Failed { device, .. } => *device,
        }
    }

    /// The tensor's error, if it is known to have failed. This does not wait, so it may miss a failure that depends
    /// on values, such as a bad index; [`wait`](Self::wait) does not.
    pub fn check(&self) -> Result<()> {
        self.known_failure().map_or(Ok(()), |error| Err(error.report()))
    }

    /// As [`check`](Self::check), without counting the error as seen.
    pub(crate) fn known_failure(&self) -> Option<Error> {
        match self.as_lazy() {
            Some(lazy) => lazy.known_failure(),
            None => self.slot().map_or_else(Some, |(client, slot)| client.failure(slot)),
        }
    }

    fn new(location: Location, spec: &Spec) -> Self {
        Self::with_meta(location, BufferMeta::of(spec))
    }

    #[inline]
    fn with_meta(location: Location, meta: BufferMeta) -> Self {
        Self { storage: Arc::new(Storage { location, meta, module: PathCell::default() }), view: None, node: None }
    }

    fn in_slot(client: &Client, slot: Slot, spec: &Spec) -> Self {
        Self::new(Location::Slot { client: client.clone(), slot, is_donated: AtomicBool::new(false) }, spec)
    }

    fn failed(error: Error, device: Device, dtype: DType, shape: Option<Dims>) -> Self {
        let location = Location::Failed { error, device, shape_known: shape.is_some() };
        Self::new(location, &Spec { dtype, shape: shape.unwrap_or_default() })
    }

    /// For a quantized tensor it is the slot of the bytes, which tells of failures but cannot be an operand. A lazy
    /// tensor must be [forced](Self::forced) first.
    #[inline]
    fn slot(&self) -> Result<(&Client, Slot)> {
        match &self.storage.location {
            Location::Slot { client, slot, .. } => Ok((client, *slot)),
            Location::Packed(packed) => packed.rows.slot(),
            Location::Lazy(_) => unreachable!("a lazy tensor has no slot"),
            Location::Failed { error, .. } => Err(error.clone()),
        }
    }

    /// The tensor's error, if it failed before it could be queued.
    pub(crate) fn queued(&self) -> Result<()> {
        if self.as_lazy().is_some() { Ok(()) } else { self.slot().map(drop) }
    }

    #[inline]
    fn operand(&self, slot: Slot) -> ops::Operand {
        debug_assert!(self.packed().is_none());
        ops::Operand::new(slot, self.view.clone())
    }

    #[inline]
    fn layout(&self) -> &Layout {
        self.view.as_deref().unwrap_or(&self.storage.meta.layout)
    }

    #[inline]
    pub(crate) fn spec(&self) -> Spec {
        let whole = &self.storage.meta.spec;
        self.view.as_ref().map_or(*whole, |view| Spec { dtype: whole.dtype, shape: view.shape })
    }

    /// The tensor, unless it failed in a way that lost its shape.
    #[inline]
    fn shaped(&self) -> Result<&Self> {
        match &self.storage.location {
            Location::Failed { error, shape_known: false, .. } => Err(error.clone()),
            _ => Ok(self),
        }
    }

    /// Says which parameter these values are, for errors and for lists of live tensors. It writes only a change, so that
    /// threads which share a model do not contend.
    #[inline]
    pub(crate) fn mark(&self, path: ModulePath) {
        if self.storage.module.get() != path {
            self.mark_anew(path);
        }
    }

    #[cold]
    fn mark_anew(&self, path: ModulePath) {
        self.storage.module.set(path);
        match &self.storage.location {
            Location::Slot { client, slot, .. } => client.name_parameter(*slot, path),
            Location::Packed(packed) => packed.factor.iter().chain([&packed.rows]).for_each(|part| part.mark(path)),
            Location::Lazy(lazy) => lazy.made().iter().for_each(|made| made.mark(path)),
            Location::Failed { .. } => {}
        }
    }

    /// The tensor, unless its dtype is not a float.
    pub(crate) fn float(&self) -> Result<&Self> {
        crate::error::ensure!(self.dtype().is_float(), DType, "needs floats, not {}", self.dtype());
        Ok(self)
    }

    /// As [`dims`](Self::dims), for use inside an operation.
    pub(crate) fn sizes<const N: usize>(&self) -> Result<[usize; N]> {
        let shape = self.shaped()?.shape();
        shape.try_into().map_err(|_| crate::error::error!(Shape, "expected {N} dimensions, but the shape is {shape:?}"))
    }

    /// Another untracked view of the same storage.
    fn viewed(&self, layout: Layout) -> Self {
        Self {
            storage: self.storage.clone(),
            view: (layout != self.storage.meta.layout).then(|| Arc::new(layout)),
            node: None,
        }
    }

    /// Whether two handles are the same view of the same values.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.storage, &other.storage) && self.layout() == other.layout()
    }
}
