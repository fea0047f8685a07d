//! Bringing values to the host. These are the only tensor methods that wait.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Instant;

use super::{Tensor, scope};
use crate::actors::{Item, Pending, may_block};
use crate::devices::{Block, HostBuffer};
use crate::error::{Site, ensure, error};
use crate::ops::{self, Dims, Layout};
use crate::{Client, Element, Error, Result};

/// A tensor's values on the host, from [`Tensor::read`]. It dereferences to a slice, in row-major order.
///
/// While it lives it keeps the memory that it shows, which no budget counts once the tensor has been dropped.
#[derive(Clone)]
pub struct Elements<T> {
    /// Its bytes have been found to be valid elements.
    data: HostBuffer,
    element: PhantomData<T>,
}

impl<T: Element> Elements<T> {
    fn new(data: HostBuffer) -> Result<Self> {
        elements::<T>(&data)?;
        Ok(Self { data, element: PhantomData })
    }
}

impl<T: Element> Deref for Elements<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let bytes = self.data.bytes();
        if bytes.is_empty() {
            return &[];
        }
        // SAFETY: `new` has checked the bytes' alignment and values, and a block that is shared is never written.
        unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) }
    }
}

impl<T: Element> AsRef<[T]> for Elements<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> fmt::Debug for Elements<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.deref().fmt(f)
    }
}

impl Tensor {
    /// The values in row-major order. Waits until the tensor has been computed.
    ///
    /// # Errors
    ///
    /// The first failure among those that it was computed from; or if `T` is not exactly its dtype.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        copied(&*self.request_as::<T>(Site::here("to_vec")).wait()?)
    }

    /// As [`to_vec`](Self::to_vec), on any executor. The read is queued by this call, not by the first poll.
    #[track_caller]
    pub fn to_vec_async<T: Element>(&self) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let data = self.request_as::<T>(Site::here("to_vec"));
        async { copied(&*data.get().await?) }
    }

    /// As [`to_vec`](Self::to_vec), without the vector. On the CPU, values that lie in order are not copied at all.
    ///
    /// ```
    /// # use consort::{Device, Tensor};
    /// let squares = Tensor::arange(0, 4, 1, Device::default()).pow(2);
    /// assert_eq!(squares.read::<i64>()?.iter().sum::<i64>(), 14);
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn read<T: Element>(&self) -> Result<Elements<T>> {
        Elements::new(self.request_as::<T>(Site::here("read")).wait()?)
    }

    /// As [`read`](Self::read), on any executor.
    #[track_caller]
    pub fn read_async<T: Element>(&self) -> impl Future<Output = Result<Elements<T>>> + Send + use<T> {
        let data = self.request_as::<T>(Site::here("read"));
        async { Elements::new(data.get().await?) }
    }

    /// As [`to_vec`](Self::to_vec), into a buffer that has exactly as many elements. An error leaves it as it was.
    #[track_caller]
    pub fn read_into<T: Element>(&self, buffer: &mut [T]) -> Result<()> {
        let site = Site::here("read_into");
        if self.queued().is_ok() && buffer.len() != self.numel() {
            let mismatch = error!(Shape, "the tensor has {} elements, but the buffer {}", self.numel(), buffer.len());
            return Err(mismatch).inspect_err(scope::explain(site, self));
        }
        buffer.copy_from_slice(elements(&*self.request_as::<T>(site).wait()?)?);
        Ok(())
    }

    /// As [`to_vec`](Self::to_vec), for a tensor that is needed no more.
    ///
    /// On the CPU, the tensor's own memory becomes the vector if this is its only handle and shows all of it in order,
    /// and if that memory came from [`from_vec`](Self::from_vec) or holds at least 4 KiB of `f32` or `i32`. Otherwise the
    /// values are copied.
    #[track_caller]
    pub fn into_values<T: Element>(self) -> Result<Vec<T>> {
        taken(self.request_donating::<T>(Site::here("into_values")).wait()?)
    }

    /// As [`into_values`](Self::into_values), on any executor.
    #[track_caller]
    pub fn into_values_async<T: Element>(self) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let data = self.request_donating::<T>(Site::here("into_values"));
        async { taken(data.get().await?) }
    }

    /// The value of a tensor of one element; see [`to_vec`](Self::to_vec).
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        element(self.request_item::<T>(Site::here("item")).wait()?)
    }

    /// As [`item`](Self::item), on any executor.
    #[track_caller]
    pub fn item_async<T: Element>(&self) -> impl Future<Output = Result<T>> + Send + use<T> {
        let item = self.request_item::<T>(Site::here("item"));
        async { element(item.get().await?) }
    }

    /// Waits until the tensor has been computed, without reading it, and returns its error if it failed.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.probe(Site::here("wait")).wait().map(drop)
    }

    /// As [`wait`](Self::wait), on any executor.
    #[track_caller]
    pub fn wait_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let done = self.probe(Site::here("wait"));
        async { done.get().await.map(drop) }
    }

    pub(crate) fn request(&self, site: Site) -> Pending<HostBuffer> {
        if self.packed().is_some() {
            return self.within_call(site, || Ok(self.dequantize())).request(site);
        }
        self.ask(|client, operand| client.read(operand, site))
    }

    /// Puts a question about the values to the tensor's device.
    fn ask<T>(&self, question: impl FnOnce(&Client, ops::Operand) -> Pending<T>) -> Pending<T> {
        if self.as_lazy().is_some() {
            return self.forced().ask(question);
        }
        match self.slot() {
            Ok((client, slot)) => question(client, ops::Operand::new(slot, self.view.clone())),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    /// Asks for none of the elements, to learn whether the tensor failed.
    pub(crate) fn probe(&self, site: Site) -> Pending<HostBuffer> {
        let view = Some(Arc::new(Layout::dense(Dims::of(&[0]))));
        self.ask(|client, operand| client.read(ops::Operand { view, ..operand }, site))
    }

    /// Asks when its device has computed it, and all that is queued before it. A failure is not reported.
    pub(crate) fn timestamp(&self, site: Site) -> Pending<Instant> {
        self.ask(|client, operand| client.timestamp(operand, site))
    }

    /// The actor lets go of the buffer before it answers, if this is the only handle.
    fn request_donating<T: Element>(self, site: Site) -> Pending<HostBuffer> {
        let is_plain = self.dtype() == T::DTYPE && self.packed().is_none();
        // On an actor's thread the read would not be queued, and so would not take the reference.
        if is_plain && may_block().is_ok() && self.donate() {
            return self.ask(|client, operand| client.read(ops::Operand { is_donated: true, ..operand }, site));
        }
        self.request_as::<T>(site)
    }

    fn request_as<T: Element>(&self, site: Site) -> Pending<HostBuffer> {
        match self.check_readable::<T>(site, false) {
            Ok(()) => self.request(site),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    fn request_item<T: Element>(&self, site: Site) -> Pending<Item> {
        match self.check_readable::<T>(site, true) {
            Ok(()) if self.packed().is_some() => {
                self.within_call(site, || Ok(self.dequantize())).request_item::<T>(site)
            }
            Ok(()) => self.ask(|client, operand| client.read_item(operand, site)),
            Err(error) => Pending::ready(Err(error)),
        }
    }

    fn check_readable<T: Element>(&self, site: Site, is_item: bool) -> Result<()> {
        let check = || {
            self.queued()?;
            ensure!(self.dtype() == T::DTYPE, DType, "the tensor is {}, not {}; cast it first", self.dtype(), T::DTYPE);
            ensure!(!is_item || self.numel() == 1, Shape, "the tensor has {} elements, not one", self.numel());
            Ok(())
        };
        check().inspect_err(|error| {
            if error.operation().is_none() {
                scope::explain(site, self)(error);
            }
        })
    }
}

fn element<T: Element>(item: Item) -> Result<T> {
    bytemuck::checked::try_pod_read_unaligned(&item[..size_of::<T>()]).map_err(invalid)
}

fn invalid(cause: bytemuck::checked::CheckedCastError) -> Error {
    error!(Engine, "the device returned invalid data: {cause}")
}

fn elements<T: Element>(data: &Block) -> Result<&[T]> {
    if data.bytes().is_empty() {
        return Ok(&[]);
    }
    bytemuck::checked::try_cast_slice(data.bytes()).map_err(invalid)
}

/// The block's own memory, if nothing else holds it and a vector can, or else a copy.
fn taken<T: Element>(data: HostBuffer) -> Result<Vec<T>> {
    match Arc::try_unwrap(data) {
        Ok(block) => block.into_vec().or_else(|block| copied(&block)),
        Err(shared) => copied(&shared),
    }
}

fn copied<T: Element>(data: &Block) -> Result<Vec<T>> {
    to_vec(elements(data)?)
}

/// As the slice's own method, but running out of memory is an error.
pub(super) fn to_vec<T: Element>(elements: &[T]) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(elements.len());
    ensure!(reserved.is_ok(), OutOfMemory, "out of memory: cannot allocate {} bytes", size_of_val(elements));
    values.extend_from_slice(elements);
    Ok(values)
}
