//! Tensors that are made when they are first used. A layer's initial weights are, so loading others never pays for
//! them.
//!
//! If making one fails, as for want of memory, that fails the operation that needed it, and the next use tries again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::launch::supported;
use super::{Location, Tensor, scope};
use crate::actors::connect;
use crate::error::Site;
use crate::ops::Spec;
use crate::{DType, Device, Error, ErrorKind, Result};

pub(super) struct Lazy {
    pub recipe: Recipe,
    made: Mutex<Option<Tensor>>,
}

/// How to make a lazy tensor.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(super) device: Device,
    site: Site,
    /// It gives the same values each time, as a whole buffer.
    make: Arc<dyn Fn() -> Tensor + Send + Sync>,
}

impl Recipe {
    /// A tensor that has these values or, if they turn out to have failed, those of the recipe.
    pub(crate) fn behind(self, values: Tensor) -> Tensor {
        let lazy = Lazy { recipe: self, made: Mutex::new(Some(values.detach())) };
        Tensor { storage: Tensor::new(Location::Lazy(Box::new(lazy)), &values.spec()).storage, ..values }
    }
}

impl Lazy {
    /// The latest attempt, unless it has failed and another could succeed.
    fn made(&self) -> Option<Tensor> {
        let made = self.made.lock().clone();
        made.filter(|made| made.known_failure().is_none_or(|error| error.kind() == ErrorKind::DeviceLost))
    }

    /// The lock is not held meanwhile, because queueing may wait. Threads that race make the same values.
    fn force(&self) -> Tensor {
        self.made().unwrap_or_else(|| {
            let Recipe { device, site, make } = &self.recipe;
            let made = scope::users_code(|| scope::framed(*site, &[], Some(*device), || Ok(make())));
            let _earlier = self.made.lock().replace(made.clone());
            made
        })
    }

    pub(super) fn known_failure(&self) -> Option<Error> {
        self.made()?.known_failure()
    }
}

impl Tensor {
    /// What `make` will give, as part of the call that the thread is in.
    #[track_caller]
    pub(super) fn lazily(
        spec: Spec,
        device: Device,
        make: impl Fn() -> Tensor + Send + Sync + 'static,
    ) -> Result<Self> {
        supported(&connect(device)?, &spec)?;
        let recipe = Recipe { device, site: scope::site(), make: Arc::new(make) };
        let lazy = Lazy { recipe, made: Mutex::new(None) };
        Ok(Self::new(Location::Lazy(Box::new(lazy)), &spec))
    }

    #[inline]
    pub(super) fn lazy(&self) -> Option<&Lazy> {
        if let Location::Lazy(lazy) = &self.storage.location { Some(lazy) } else { None }
    }

    pub(crate) fn recipe(&self) -> Option<Recipe> {
        self.lazy().filter(|_| self.view.is_none()).map(|lazy| lazy.recipe.clone())
    }

    /// The same tensor, queued if it was lazy.
    pub(crate) fn forced(&self) -> Tensor {
        self.lazy().map_or_else(|| self.clone(), |lazy| Self { storage: lazy.force().storage, ..self.clone() })
    }

    /// As [`cast`](Self::cast) and then [`to`](Self::to), but untracked, and a tensor that has yet to be made stays so.
    #[track_caller]
    pub(crate) fn converted_lazily(&self, dtype: DType, device: Device) -> Result<Tensor> {
        let convert = move |values: Tensor| values.cast(dtype).to(device);
        let changes = dtype != self.dtype() || device != self.device();
        match self.lazy().filter(|lazy| changes && self.view.is_none() && lazy.made().is_none()) {
            Some(Lazy { recipe, .. }) => {
                let make = recipe.make.clone();
                Self::lazily(Spec { dtype, ..self.spec() }, device, move || convert(make()))
            }
            None => Ok(convert(self.detach())),
        }
    }
}
