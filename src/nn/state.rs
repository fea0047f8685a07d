//! What modules are made of: parameters, buffers and the training mode.

use std::fmt;
use std::ops::{self, Deref};
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::unlisted;
use crate::error::{Site, ensure};
use crate::module_path::PathCell;
use crate::tensor::Role;
use crate::{Operand, Result, Tensor};

/// The identity of a parameter, which lasts across updates, devices and clones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ParamId(u64);

impl ParamId {
    pub(super) fn fresh() -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self(IDS.fetch_add(1, Ordering::Relaxed))
    }
}

/// A tensor that an optimizer updates. It dereferences to its current value.
///
/// A clone has the same identity. In another model it is a copy that goes its own way; in the same model it is a
/// *tie*, which is updated, moved and loaded as one with the original.
#[derive(Debug)]
pub struct Param {
    pub(super) id: ParamId,
    /// Dense, and a leaf unless it is frozen; or else quantized.
    pub(crate) value: Tensor,
    /// Where it was made.
    pub(super) origin: &'static Location<'static>,
    /// Its name in its model.
    pub(super) path: PathCell,
}

impl Clone for Param {
    fn clone(&self) -> Self {
        unlisted::note_param(self);
        Self { value: self.value.clone(), path: self.path.clone(), ..*self }
    }
}

impl Param {
    /// A new parameter, trainable if it holds floats that are not quantized.
    #[track_caller]
    pub fn new(value: Tensor) -> Self {
        let value = Self::leaf(&value, true);
        Self { id: ParamId::fresh(), value, origin: Location::caller(), path: PathCell::default() }
    }

    #[track_caller]
    pub(crate) fn leaf(value: &Tensor, trainable: bool) -> Tensor {
        if value.scheme().is_some() {
            return value.clone();
        }
        let value = value.detach().contiguous();
        if trainable && value.dtype().is_float() { value.as_leaf(Role::UntrainedParam) } else { value }
    }

    /// `new` in the place of `old`: on its device, and in its dtype or scheme unless `new` is quantized.
    #[track_caller]
    pub(super) fn successor(old: &Tensor, new: &Tensor) -> Tensor {
        let new = match (new.scheme(), old.scheme()) {
            (Some(_), _) => new.clone(),
            (None, Some(scheme)) if scheme.check_writable().is_ok() => new.quantize(scheme),
            _ if new.is_stored() => {
                new.within_call(Site::here("load"), || new.converted_lazily(old.dtype(), old.device()))
            }
            // Only a partitioned model goes on gathering another's weights.
            _ if new.source().is_some() && old.source().is_none() => new.forced().cast(old.dtype()),
            _ => new.cast(old.dtype()),
        };
        Self::leaf(&new.to(old.device()), old.is_tracked())
    }

    /// Takes the name under which its model lists it.
    pub(super) fn learn(&self, name: &str) {
        self.path.learn(name);
        self.mark();
    }

    /// Gives its name to its values. It is called whenever they are used, since they change.
    #[inline]
    pub(crate) fn mark(&self) {
        self.value.mark(self.path.get());
    }

    /// The parameter's identity.
    pub fn id(&self) -> ParamId {
        self.id
    }

    /// Whether it is left out of training.
    pub fn is_frozen(&self) -> bool {
        !self.value.is_tracked()
    }

    /// Replaces the values by others of the same shape, converted to this dtype and device. To change a tied
    /// parameter, set one and clone it to the others.
    #[track_caller]
    pub fn set(&mut self, value: &Tensor) -> Result<()> {
        value.check()?;
        ensure!(
            value.shape() == self.shape(),
            Shape,
            "a parameter of {:?} cannot be set to {:?}",
            self.shape(),
            value.shape()
        );
        let value = Self::successor(self, value);
        value.wait_unless_elsewhere()?;
        self.value = value;
        Ok(())
    }
}

impl Deref for Param {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.mark();
        &self.value
    }
}

impl<'a> From<&'a Param> for Operand<'a> {
    fn from(param: &'a Param) -> Self {
        (&**param).into()
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident),*) => {$(
        impl<'a, R: Into<Operand<'a>>> ops::$trait<R> for &Param {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, right: R) -> Tensor {
                ops::$trait::$method(&**self, right)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(f)
    }
}

/// State that is saved and moved with a module but not trained, such as running statistics. `forward(&self)` may
/// update it. A clone is independent.
#[derive(Debug)]
pub struct Buffer {
    value: Mutex<Tensor>,
    /// It has been set since a trainer last looked.
    is_edited: AtomicBool,
}

impl Buffer {
    /// A buffer with these values.
    pub fn new(value: Tensor) -> Self {
        Self { value: Mutex::new(value.detach()), is_edited: AtomicBool::new(false) }
    }

    /// The current values.
    pub fn get(&self) -> Tensor {
        self.value.lock().clone()
    }

    /// Replaces the values. They are not tracked. Set on one replica of a trainer, they reach the others too.
    pub fn set(&self, value: &Tensor) {
        let _old = std::mem::replace(&mut *self.value.lock(), value.detach());
        self.is_edited.store(true, Ordering::Relaxed);
    }

    /// Whether it has been set since the last call.
    pub(crate) fn take_edit(&self) -> bool {
        self.is_edited.swap(false, Ordering::Relaxed)
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        unlisted::note_buffer();
        Self::new(self.get())
    }
}

/// Whether a layer is training, as it is at first, or evaluating. [`Module::train`](super::Module::train) and
/// [`Module::eval`](super::Module::eval) set every field of this type.
#[derive(Copy, Debug, Default, PartialEq, Eq)]
pub struct Mode {
    pub(super) evaluating: bool,
}

#[allow(clippy::non_canonical_clone_impl, reason = "it only counts the clone")]
impl Clone for Mode {
    fn clone(&self) -> Self {
        if self.is_training() {
            unlisted::note_training_mode();
        }
        *self
    }
}

impl Mode {
    /// Whether the layer is training.
    pub fn is_training(self) -> bool {
        !self.evaluating
    }
}
