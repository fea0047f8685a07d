//! Tensors that are made when they are used.
//!
//! A layer's initial weights are made once, so loading others never pays for them. If that fails, as for want of memory, it
//! fails the operation that needed them, and the next use tries again. A partitioned parameter is asked of its [`Source`]
//! at every use, the backward pass's included, since a rule saves the lazy tensor and not its values.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::launch::supported;
use super::{Location, Tensor, scope};
use crate::actors::connect;
use crate::error::{Site, ensure};
use crate::ops::Spec;
use crate::{DType, Device, Error, ErrorKind, Result};

pub(super) struct Lazy {
    pub device: Device,
    maker: Maker,
}

enum Maker {
    Once { recipe: Recipe, made: Mutex<Option<Tensor>> },
    EachTime(Arc<dyn Source>),
}

/// What has a tensor's values in pieces, and puts them together on demand.
pub(crate) trait Source: Send + Sync {
    /// The values, as a whole buffer. The source decides how long it keeps them.
    fn values(&self) -> Tensor;

    /// Told the result of each operation that has used the values.
    fn note_use(&self, result: &Tensor);

    /// This process's pieces, each with the number of its first element.
    fn pieces(&self) -> Vec<(usize, Tensor)>;
}

/// Gives a range of a tensor's elements, as a vector on a device.
pub(crate) type RangeReader = Arc<dyn Fn(Range<usize>, Device) -> Tensor + Send + Sync>;

/// How to make a lazy tensor.
#[derive(Clone)]
pub(crate) struct Recipe {
    site: Site,
    /// It gives the same values each time, as a whole buffer.
    make: Arc<dyn Fn() -> Tensor + Send + Sync>,
    /// The values are stored elsewhere, so a module that loads them leaves them there until they are used.
    is_stored: bool,
    read_range: Option<RangeReader>,
}

impl Recipe {
    /// A tensor that has these values or, if they turn out to have failed, those of the recipe.
    pub(crate) fn behind(self, values: Tensor) -> Tensor {
        let maker = Maker::Once { recipe: self, made: Mutex::new(Some(values.detach())) };
        let lazy = Lazy { device: values.device(), maker };
        Tensor { storage: Tensor::new(Location::Lazy(Box::new(lazy)), &values.spec()).storage, ..values }
    }

    fn run(&self, device: Device) -> Tensor {
        scope::users_code(|| scope::framed(self.site, &[], Some(device), || Ok((self.make)())))
    }
}

impl Lazy {
    /// The latest attempt, unless it has failed and another could succeed.
    pub(super) fn made(&self) -> Option<Tensor> {
        let Maker::Once { made, .. } = &self.maker else { return None };
        let made = made.lock().clone();
        made.filter(|made| made.known_failure().is_none_or(|error| error.kind() == ErrorKind::DeviceLost))
    }

    /// The lock is not held meanwhile, because queueing may wait. Threads that race make the same values.
    fn force(&self) -> Tensor {
        match &self.maker {
            Maker::EachTime(source) => source.values(),
            Maker::Once { recipe, made } => self.made().unwrap_or_else(|| {
                let values = recipe.run(self.device);
                let _earlier = made.lock().replace(values.clone());
                values
            }),
        }
    }

    /// Its recipe, unless that has been followed already.
    fn unmade(&self) -> Option<&Recipe> {
        if let Maker::Once { recipe, .. } = &self.maker { self.made().is_none().then_some(recipe) } else { None }
    }

    pub(super) fn known_failure(&self) -> Option<Error> {
        self.made()?.known_failure()
    }
}

impl Tensor {
    /// A tensor whose values stay where they are stored, such as in a file, until it is first used. `read` must then give
    /// them, in this shape; they are converted to the dtype and the device.
    ///
    /// Views of it, and a module that [loads](crate::nn::Module::load_from) it, leave it unread. A
    /// [partitioned](crate::train::DataParallel::partitioned) trainer reads one such weight at a time and keeps only its
    /// pieces, so the model is never whole on a device. `read` may be called more than once.
    ///
    /// ```
    /// # use consort::{DType, Device, Tensor};
    /// let device = Device::default();
    /// let numbers = Tensor::lazy([3], DType::F32, device, move || Ok(Tensor::arange(0, 3, 1, device)));
    /// assert_eq!(numbers.to_vec::<f32>()?, [0.0, 1.0, 2.0]);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn lazy(
        shape: impl AsRef<[usize]>,
        dtype: DType,
        device: Device,
        read: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
    ) -> Tensor {
        scope::creation("lazy", device, || {
            Ok(Self::made(shape.as_ref(), dtype, device, |spec| Self::stored(spec, device, read, None)))
        })
    }

    /// As [`lazy`](Self::lazy), perhaps with a way to read some of the elements alone.
    #[track_caller]
    pub(crate) fn stored(
        spec: Spec,
        device: Device,
        read: impl Fn() -> Result<Tensor> + Send + Sync + 'static,
        read_range: Option<RangeReader>,
    ) -> Result<Self> {
        let make = move || {
            Self::made(&spec.shape, spec.dtype, device, |spec| {
                let values = read()?;
                let given = values.shaped()?.shape();
                ensure!(given == &*spec.shape, Shape, "the values are {given:?}, not {:?}", spec.shape);
                Ok(values.detach().dequantize().forced().cast(spec.dtype).to(device).into_dense().whole_as(spec))
            })
        };
        Self::following(spec, device, Recipe { site: scope::site(), make: Arc::new(make), is_stored: true, read_range })
    }

    /// A dense tensor whose storage has this very shape, as that of a lazy one must.
    fn whole_as(self, spec: Spec) -> Self {
        if self.storage.meta.spec == spec { self } else { self.copied(spec.dtype) }
    }

    /// What `make` will give, as part of the call that the thread is in.
    #[track_caller]
    pub(super) fn lazily(
        spec: Spec,
        device: Device,
        make: impl Fn() -> Tensor + Send + Sync + 'static,
    ) -> Result<Self> {
        let recipe = Recipe { site: scope::site(), make: Arc::new(make), is_stored: false, read_range: None };
        Self::following(spec, device, recipe)
    }

    fn following(spec: Spec, device: Device, recipe: Recipe) -> Result<Self> {
        supported(&connect(device)?, &spec)?;
        let lazy = Lazy { device, maker: Maker::Once { recipe, made: Mutex::new(None) } };
        Ok(Self::new(Location::Lazy(Box::new(lazy)), &spec))
    }

    pub(crate) fn from_source(spec: Spec, device: Device, source: Arc<dyn Source>) -> Self {
        Self::new(Location::Lazy(Box::new(Lazy { device, maker: Maker::EachTime(source) })), &spec)
    }

    #[inline]
    pub(super) fn as_lazy(&self) -> Option<&Lazy> {
        if let Location::Lazy(lazy) = &self.storage.location { Some(lazy) } else { None }
    }

    pub(crate) fn source(&self) -> Option<&dyn Source> {
        if let Maker::EachTime(source) = &self.as_lazy()?.maker { Some(&**source) } else { None }
    }

    pub(crate) fn recipe(&self) -> Option<Recipe> {
        let lazy = self.as_lazy().filter(|_| self.view.is_none())?;
        if let Maker::Once { recipe, .. } = &lazy.maker { Some(recipe.clone()) } else { None }
    }

    /// Whether it has yet to be read from where it is [stored](Self::lazy).
    pub(crate) fn is_stored(&self) -> bool {
        self.as_lazy().and_then(Lazy::unmade).is_some_and(|recipe| recipe.is_stored)
    }

    /// As [`wait`](Self::wait), but values that are stored or partitioned are left where they are.
    #[track_caller]
    pub(crate) fn wait_unless_elsewhere(&self) -> Result<()> {
        if self.is_stored() || self.source().is_some() { Ok(()) } else { self.wait() }
    }

    /// The same tensor, queued if it was lazy.
    pub(crate) fn forced(&self) -> Tensor {
        let Some(lazy) = self.as_lazy() else { return self.clone() };
        let values = lazy.force();
        let path = self.storage.module.get();
        if path.is_known() {
            values.mark(path);
        }
        Self { storage: values.storage, ..self.clone() }
    }

    /// As [`forced`](Self::forced), untracked; but a tensor that had yet to be made does not keep the values.
    pub(crate) fn forced_once(&self) -> Tensor {
        match self.as_lazy().and_then(Lazy::unmade) {
            Some(recipe) => Self { storage: recipe.run(self.device()).storage, ..self.detach() },
            None => self.detach().forced(),
        }
    }

    /// As [`forced_once`](Self::forced_once) for a tensor that is [stored](Self::is_stored). Any other is left as it is.
    pub(crate) fn forced_if_stored(&self) -> Tensor {
        if self.is_stored() { self.forced_once() } else { self.clone() }
    }

    /// The way to read some of its elements without making the rest, if there is one.
    pub(crate) fn range_reader(&self) -> Option<RangeReader> {
        self.as_lazy().filter(|_| self.view.is_none())?.unmade()?.read_range.clone()
    }

    /// As [`cast`](Self::cast) and then [`to`](Self::to), but untracked, and a tensor that has yet to be made stays so.
    #[track_caller]
    pub(crate) fn converted_lazily(&self, dtype: DType, device: Device) -> Result<Tensor> {
        let convert = move |values: Tensor| values.cast(dtype).to(device);
        let changes = dtype != self.dtype() || device != self.device();
        let spec = Spec { dtype, ..self.spec() };
        if self.is_stored() && (changes || self.view.is_some()) {
            let stored = self.detach();
            let read_range = self.range_reader().filter(|_| dtype == self.dtype());
            return Self::stored(spec, device, move || Ok(stored.forced_once()), read_range);
        }
        match self.as_lazy().filter(|_| changes && self.view.is_none()).and_then(Lazy::unmade) {
            Some(recipe) => {
                let make = recipe.make.clone();
                Self::lazily(spec, device, move || convert(make()))
            }
            None => Ok(convert(self.detach())),
        }
    }
}
