//! Partitioned tensors that look whole: each is gathered when an operation uses it.
//!
//! A gather needs every device's piece. So for a step, or a [`with_whole_model`](crate::train::DataParallel::with_whole_model),
//! all ranks *offer* their pieces to the relay, which can then serve any gather without asking the devices again.
//!
//! The caller queues far ahead of the devices, so a gather has a *gate*: the moment at which its device has used the gather
//! that came [`AHEAD`] before it. That bounds the memory, and lets the next gathers travel while the device computes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::cut::Cut;
use crate::actors::Pending;
use crate::error::Site;
use crate::ops::Spec;
use crate::tensor::Source;
use crate::train::mesh::Mesh;
use crate::train::relay::{Request, Work};
use crate::{DType, Tensor};

/// How many gathers, or sums of gradients, a device may have under way.
pub(super) const AHEAD: usize = 3;
/// How many of the latest gathers are kept for another use, as by a recurrent layer's next step.
const KEPT: usize = 2;

/// Some tensors' pieces, on this process's devices.
pub(in crate::train) struct Whole {
    mesh: Mesh,
    tensors: Vec<(Cut, Vec<Tensor>)>,
    /// During an offer, a tensor is gathered once for all devices and then kept.
    keeps_all: bool,
    /// The number of steps that produced these pieces. The ranks compare it, so that pieces of different steps never meet.
    steps: u64,
    /// The number of the offer that is open.
    offer: Mutex<Option<u64>>,
    /// One for each device.
    windows: Vec<Mutex<Window>>,
}

/// A device's latest gathers, oldest first.
#[derive(Default)]
struct Window {
    held: VecDeque<(usize, Tensor)>,
    /// When the device is done with each.
    gates: VecDeque<Pending<Instant>>,
    /// The gather whose use has yet to be queued.
    unused: Option<(usize, Tensor)>,
}

impl Whole {
    pub(in crate::train) fn new(
        tensors: Vec<(Cut, Vec<Tensor>)>,
        mesh: &Mesh,
        keeps_all: bool,
        steps: u64,
    ) -> Arc<Self> {
        let windows = mesh.devices().iter().map(|_| Mutex::default()).collect();
        Arc::new(Self { mesh: mesh.clone(), tensors, keeps_all, steps, offer: Mutex::new(None), windows })
    }

    /// One of the tensors, on the device of the replica with this number, and perhaps in another dtype.
    pub(in crate::train) fn tensor(self: &Arc<Self>, index: usize, replica: usize, dtype: Option<DType>) -> Tensor {
        let spec = self.spec(index);
        let dtype = dtype.unwrap_or(spec.dtype);
        let source = Arc::new(Gathered { whole: self.clone(), index, replica, dtype });
        Tensor::from_source(Spec { dtype, ..spec }, self.mesh.devices()[replica], source)
    }

    fn spec(&self, index: usize) -> Spec {
        let (cut, pieces) = &self.tensors[index];
        cut.spec(&pieces[0])
    }

    /// Lends all the pieces, so that any rank may gather what it likes until the offer ends. Every rank calls this. Within an
    /// offer, another does nothing.
    pub(in crate::train) fn offer(self: &Arc<Self>) -> Offer {
        let is_new = !self.tensors.is_empty() && self.offer.lock().is_none();
        if is_new {
            self.forget();
            let number = self.lend(0..self.tensors.len());
            *self.offer.lock() = Some(number);
        }
        Offer(is_new.then(|| self.clone()))
    }

    /// Opens an offer of some of the tensors, and returns its number.
    fn lend(&self, indices: std::ops::Range<usize>) -> u64 {
        let (site, has_library) = (Site::here("all_gather"), self.mesh.has_library());
        let tensors = &self.tensors[indices];
        let sizes =
            |(cut, pieces): &(Cut, Vec<Tensor>)| cut.lengths.iter().map(|n| n * pieces[0].dtype().size()).collect();
        let pieces = tensors.iter().flat_map(|(_, pieces)| pieces);
        let parts = pieces.map(|piece| (piece.numel() > 0).then(|| piece.lend(has_library, false, site))).collect();
        // A GPU lends its pieces as soon as their kernels are launched. No other GPU's stream may wait for those, so the offer
        // itself waits until they have run.
        let computed = |replica: usize| {
            Tensor::token(&tensors.iter().map(|(_, pieces)| &pieces[replica]).collect::<Vec<_>>()).timestamp(site)
        };
        let gates = (0..self.windows.len()).filter(|_| has_library).map(computed).collect();
        let work = Work::Offer { bytes: tensors.iter().map(sizes).collect(), steps: self.steps };
        self.mesh.submit(Request { parts, gates, ..self.mesh.request(work) })
    }

    fn values(&self, index: usize, replica: usize) -> Tensor {
        let held = |window: &Window| window.held.iter().rev().find(|held| held.0 == index).map(|held| held.1.clone());
        let offer = *self.offer.lock();
        // Within a step, a gather that has failed fails the step, however early that is known.
        let serves = |values: &Tensor| offer.is_some() || values.known_failure().is_none();
        if let Some(values) = held(&self.windows[replica].lock()).filter(serves) {
            return values;
        }
        let _span = tracing::debug_span!("all_gather", elements = self.spec(index).shape.elements()).entered();
        if let Some(offer) = offer.filter(|_| self.keeps_all) {
            let request = self.mesh.request(Work::Gather { offer, index, replica: 0 });
            let copies = self.mesh.results(request, "all_gather", |_| Some(self.spec(index)));
            self.windows
                .iter()
                .zip(&copies)
                .for_each(|(window, copy)| window.lock().held.push_back((index, copy.clone())));
            return copies[replica].clone();
        }

        let gates = self.make_room(replica).into_iter().collect();
        // Outside an offer, the tensor has one to itself.
        let (number, own_index) = offer.map_or_else(|| (self.lend(index..index + 1), 0), |offer| (offer, index));
        let request = Request { gates, ..self.mesh.request(Work::Gather { offer: number, index: own_index, replica }) };
        let spec = |number: usize| (number == replica).then(|| self.spec(index));
        let values = self.mesh.results(request, "all_gather", spec).remove(0);
        if offer.is_none() {
            self.mesh.submit(self.mesh.request(Work::Retire(number)));
        }
        let mut window = self.windows[replica].lock();
        window.held.push_back((index, values.clone()));
        window.unused = Some((index, values.clone()));
        values
    }

    /// Lets go of old gathers before a new one, and returns its gate. No lock is held while work is queued, which may wait.
    fn make_room(&self, replica: usize) -> Option<Pending<Instant>> {
        let unused = self.windows[replica].lock().unused.take();
        // No operation used the last gather, so its own arrival is its gate.
        let gate = unused.map(|(_, values)| values.timestamp(Site::here("all_gather")));
        let mut window = self.windows[replica].lock();
        window.gates.extend(gate);
        let surplus = window.held.len().saturating_sub(KEPT - 1);
        let old: Vec<_> = window.held.drain(..surplus).collect();
        let gate = if window.gates.len() >= AHEAD { window.gates.pop_front() } else { None };
        drop((window, old));
        gate
    }

    fn note_use(&self, index: usize, replica: usize, result: &Tensor) {
        let unused = self.windows[replica].lock().unused.take_if(|unused| unused.0 == index);
        if unused.is_some() {
            let gate = result.timestamp(Site::here("all_gather"));
            self.windows[replica].lock().gates.push_back(gate);
        }
    }

    /// Lets go of a tensor's gathered values, on every device.
    pub(super) fn release(&self, index: usize) {
        for window in &self.windows {
            let mut window = window.lock();
            let old = window.held.iter().rposition(|held| held.0 == index).and_then(|place| window.held.remove(place));
            drop((window, old));
        }
    }

    /// Lets go of all that has been gathered.
    pub(super) fn forget(&self) {
        for window in &self.windows {
            let _old = std::mem::take(&mut *window.lock());
        }
    }
}

/// An open offer.
///
/// Across ranks, dropping it without [`end`](Self::end) means that this rank is about to report a failure, which ends every
/// offer. Until then the others can still gather.
pub(in crate::train) struct Offer(Option<Arc<Whole>>);

impl Offer {
    pub(in crate::train) fn end(mut self) {
        self.close(true);
    }

    fn close(&mut self, is_in_step: bool) {
        let Some(whole) = self.0.take() else { return };
        let number = whole.offer.lock().take();
        whole.forget();
        if let Some(number) = number.filter(|_| is_in_step || whole.mesh.cluster.size() == 1) {
            whole.mesh.submit(whole.mesh.request(Work::Retire(number)));
        }
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.close(false);
    }
}

/// One tensor, as one device sees it.
struct Gathered {
    whole: Arc<Whole>,
    index: usize,
    replica: usize,
    dtype: DType,
}

impl Source for Gathered {
    fn values(&self) -> Tensor {
        self.whole.values(self.index, self.replica).cast(self.dtype)
    }

    fn note_use(&self, result: &Tensor) {
        self.whole.note_use(self.index, self.replica, result);
    }

    fn pieces(&self) -> Vec<(usize, Tensor)> {
        let (cut, pieces) = &self.whole.tensors[self.index];
        let pieces = self.whole.mesh.ranges(&cut.lengths).zip(pieces).filter(|(range, _)| !range.is_empty());
        pieces.map(|(range, piece)| (range.start, piece.cast(self.dtype))).collect()
    }
}
