//! The frame around every public operation.
//!
//! It turns an `Err` into a failed tensor, and remembers the outermost call, so that an error deep inside a compound
//! operation names what the user wrote.

use std::cell::Cell;
use std::panic;

use super::{Location, Tensor, check};
use crate::actors::{context, unreported};
use crate::error::Site;
use crate::module_path::ModulePath;
use crate::{DType, Device, Error, Result};

/// What a thread is in the middle of.
#[derive(Clone, Copy)]
enum Frame {
    UsersCode,
    /// A function of ours that queues many operations, such as a training step. They keep their names, and get the
    /// line that it was called from.
    Function(&'static panic::Location<'static>),
    /// The user's code, in a [`LayerScope`](crate::nn::LayerScope).
    Layer(ModulePath),
    Operation(Site),
}

thread_local!(static FRAME: Cell<Frame> = const { Cell::new(Frame::UsersCode) });

impl Frame {
    /// What a call at `site` is put down to.
    #[inline]
    fn site(self, site: Site) -> Site {
        match self {
            Self::Operation(outer) => outer,
            Self::Function(location) if !site.backward => Site { location, ..site },
            Self::Layer(module) if !site.backward => Site { module, ..site },
            Self::Function(_) | Self::Layer(_) | Self::UsersCode => site,
        }
    }

    #[inline]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        let _outer = Outer::replace_with(self);
        body()
    }
}

/// A frame that becomes the thread's again when this is dropped.
struct Outer(Frame);

impl Outer {
    fn replace_with(inner: Frame) -> Self {
        Self(FRAME.replace(inner))
    }
}

impl Drop for Outer {
    fn drop(&mut self) {
        FRAME.set(self.0);
    }
}

/// The call that the thread is in.
#[track_caller]
#[inline]
pub(super) fn site() -> Site {
    outermost(Site::here("operation"))
}

/// The call that the thread is in, or else `site`.
#[inline]
pub(super) fn outermost(site: Site) -> Site {
    FRAME.get().site(site)
}

/// Runs `body` as part of an operation.
#[inline]
pub(super) fn within<T>(site: Site, body: impl FnOnce() -> T) -> T {
    Frame::Operation(site).enter(body)
}

/// Gives the operations of `body` the line of `site`, so that errors and traces name the user's code and not ours.
pub(crate) fn on_behalf_of<T>(site: Site, body: impl FnOnce() -> T) -> T {
    Frame::Function(site.location).enter(body)
}

/// Runs a user's closure, whose operations have their own names and lines.
pub(crate) fn users_code<T>(body: impl FnOnce() -> T) -> T {
    Frame::UsersCode.enter(body)
}

/// Puts the operations of `body` down to a layer, unless they are part of an operation that has begun already.
pub(crate) fn in_layer<T>(path: ModulePath, body: impl FnOnce() -> T) -> T {
    if matches!(FRAME.get(), Frame::Operation(_)) { body() } else { Frame::Layer(path).enter(body) }
}

/// A user who indexes the empty shape of a failed tensor gets a panic that says nothing of why it is empty.
#[cold]
pub(super) fn warn_of_lost_shape(error: &Error) {
    if matches!(FRAME.get(), Frame::UsersCode | Frame::Layer(_)) {
        error.warn_if_unseen("a tensor's shape is given as [] because it has failed");
    }
}

/// What an operation can return.
pub(crate) trait Outcome {
    fn from_failure(failed: Tensor) -> Self;
    fn for_each(&self, visit: impl FnMut(&Tensor));
}

impl Outcome for Tensor {
    fn from_failure(failed: Tensor) -> Self {
        failed
    }

    fn for_each(&self, mut visit: impl FnMut(&Tensor)) {
        visit(self);
    }
}

impl<T: Outcome> Outcome for (Tensor, T) {
    fn from_failure(failed: Tensor) -> Self {
        (failed.clone(), T::from_failure(failed))
    }

    fn for_each(&self, mut visit: impl FnMut(&Tensor)) {
        visit(&self.0);
        self.1.for_each(visit);
    }
}

impl Outcome for Vec<Tensor> {
    fn from_failure(failed: Tensor) -> Self {
        vec![failed]
    }

    fn for_each(&self, visit: impl FnMut(&Tensor)) {
        self.iter().for_each(visit);
    }
}

/// Runs the `body` of the public operation `name`. Within it, every operand's shape is known.
#[track_caller]
#[inline]
pub(crate) fn operation<T: Outcome>(name: &'static str, operands: &[&Tensor], body: impl FnOnce() -> Result<T>) -> T {
    framed(Site::here(name), operands, None, body)
}

/// As [`operation`], for a layer that passes its `weight` to other operations, and not as an operand.
#[track_caller]
pub(crate) fn layer_operation<T: Outcome>(
    name: &'static str,
    weight: &Tensor,
    operands: &[&Tensor],
    body: impl FnOnce() -> Result<T>,
) -> T {
    framed(Site { module: weight.storage.module.get(), ..Site::here(name) }, operands, None, body)
}

/// As [`operation`], for one that has no operands.
#[track_caller]
pub(super) fn creation(name: &'static str, device: Device, body: impl FnOnce() -> Result<Tensor>) -> Tensor {
    framed(Site::here(name), &[], Some(device), body)
}

#[inline]
pub(super) fn framed<T: Outcome>(
    site: Site,
    operands: &[&Tensor],
    device: Option<Device>,
    body: impl FnOnce() -> Result<T>,
) -> T {
    // Every operation has its own copy of this function, so the work is in functions that they all share.
    let site = site_with_layer(site, operands);
    let result = within(site, || require_shapes(operands).and_then(|()| body()));
    conclude(result, site, operands, device)
}

/// The call that the thread is in, or else `site`. If it names no layer, it gets that of the first operand that has one.
#[inline(never)]
fn site_with_layer(site: Site, operands: &[&Tensor]) -> Site {
    let mut site = outermost(site);
    if !site.module.has_layer() {
        let mut marks = operands.iter().map(|operand| operand.storage.module.get());
        site.module = marks.find(|module| module.has_layer()).unwrap_or_default();
    }
    site
}

#[inline(never)]
fn require_shapes(operands: &[&Tensor]) -> Result<()> {
    operands.iter().try_for_each(|operand| operand.shaped().map(drop))
}

/// Turns an `Err` into a failed tensor, and raises any failure unless the operation is part of another.
#[inline(never)]
fn conclude<T: Outcome>(result: Result<T>, site: Site, operands: &[&Tensor], device: Option<Device>) -> T {
    let outcome = result.unwrap_or_else(|error| T::from_failure(failure(error, operands, device)));
    if !matches!(FRAME.get(), Frame::Operation(_)) {
        outcome.for_each(|tensor| {
            if let Location::Failed { error, device, .. } = &tensor.storage.location {
                raise(error, site, *device, operands);
            }
        });
    }
    outcome
}

#[cold]
fn failure(error: Error, operands: &[&Tensor], device: Option<Device>) -> Tensor {
    let error = operands.iter().find_map(|operand| operand.queued().err()).unwrap_or(error);
    let device = device.or(operands.first().map(|first| first.device())).unwrap_or_default();
    Tensor::failed(error, device, operands.first().map_or(DType::F32, |first| first.dtype()), None)
}

#[cold]
pub(super) fn raise(error: &Error, site: Site, device: Device, operands: &[&Tensor]) {
    let new =
        error.attribute(site, device, || operands.iter().map(|operand| operand.layout().shape.to_vec()).collect());
    if new {
        tracing::warn!(%device, %error, "operation failed");
        check::on_failure(error);
    }
    unreported::record(context::caller(), device, error, new);
}

/// Gives its origin to an error that is about to be returned to the user directly.
pub(super) fn explain(site: Site, tensor: &Tensor) -> impl Fn(&Error) {
    move |error| {
        error.attribute(site, tensor.device(), || vec![tensor.layout().shape.to_vec()]);
        error.clone().report();
    }
}
