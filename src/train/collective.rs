//! Collectives over the devices of one process.

use std::sync::{Arc, Once};

use crate::actors::Reducer;
use crate::devices::FALLBACK;
use crate::error::{ensure, error};
use crate::{Client, DType, Device, Result, Tensor, devices, get_client};

/// A sum is not cut into pieces of fewer elements than this.
const SMALLEST_PIECE: usize = 16 << 10;

/// A list of devices that exchange tensors.
///
/// Collectives only queue transfers and arithmetic, so they wait for nothing, run beside other work, and carry a
/// failure on any device to all the results. Every device gets the same bits of a sum.
///
/// Among `cuda` or `tch-cuda` devices, transfers are direct copies, and NCCL sums floats if it is installed. **That has run
/// only on emulated GPUs.**
///
/// ```
/// use consort::train::Group;
/// use consort::{DType, Device, Tensor};
///
/// let group = Group::new(&[Device::Cpu(0), Device::Cpu(1), Device::Cpu(2)])?;
/// let parts = group.broadcast(&Tensor::ones([2], DType::F32, Device::Cpu(0)));
/// assert_eq!(group.all_reduce(&parts)?[1].to_vec::<f32>()?, [3.0, 3.0]);
/// assert_eq!(group.all_gather(&parts)?[2].shape(), [6]);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Group {
    devices: Vec<Device>,
    /// What sums through NCCL.
    reducer: Option<Arc<Reducer>>,
}

impl Group {
    /// Starts the devices' actors. The first group of some CUDA GPUs also connects them, which takes seconds.
    ///
    /// # Errors
    ///
    /// If there is no device, or one is named twice or unavailable.
    pub fn new(devices: &[Device]) -> Result<Self> {
        Self::of_transfers(devices).map(|group| Self::of_started(group.devices))
    }

    /// A group that does not look for NCCL.
    pub(super) fn of_transfers(devices: &[Device]) -> Result<Self> {
        ensure!(!devices.is_empty(), Invalid, "a group needs at least one device");
        for (rank, &device) in devices.iter().enumerate() {
            ensure!(
                !devices[..rank].contains(&device),
                Invalid,
                "{device} is named twice; each member needs a device of its own"
            );
            get_client(device)?;
        }
        Ok(Self { devices: devices.to_vec(), reducer: None })
    }

    pub(super) fn of_started(devices: Vec<Device>) -> Self {
        static WARNING: Once = Once::new();
        let mut group = Self { devices, reducer: None };
        if group.is_of_linked_gpus() {
            match group.find_reducer(Reducer::of) {
                Ok(reducer) => group.reducer = Some(reducer),
                Err(cause) => WARNING.call_once(|| {
                    tracing::warn!(target: FALLBACK, "{cause}. GPUs sum by copies instead, which is slower");
                }),
            }
        }
        let path = if group.uses_nccl() { "nccl" } else { "transfers" };
        tracing::info!(devices = ?group.devices, path, "group formed");
        group
    }

    /// Insists on NCCL, which a group of two or more `cuda` or `tch-cuda` devices otherwise uses only if it is there
    /// and works.
    ///
    /// # Errors
    ///
    /// Unless the devices are all `cuda` or all `tch-cuda`, or if the library is missing or fails its test.
    pub fn nccl(self) -> Result<Self> {
        for device in &self.devices {
            ensure!(
                matches!(
                    (device, self.devices[0]),
                    (Device::Cuda(_), Device::Cuda(_)) | (Device::TchCuda(_), Device::TchCuda(_))
                ),
                Device,
                "NCCL needs every device to be `cuda`, or every one `tch-cuda`, and {device} is not"
            );
        }
        Ok(Self { reducer: Some(self.find_reducer(Reducer::insist)?), ..self })
    }

    fn find_reducer(&self, find: fn(&[Client]) -> Result<Arc<Reducer>, String>) -> Result<Arc<Reducer>> {
        let clients = self.devices.iter().map(|&device| get_client(device)).collect::<Result<Vec<_>>>()?;
        find(&clients).map_err(|cause| error!(Device, "{cause}"))
    }

    /// The devices, in the order of their ranks.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// A copy on each device, of a tensor on any.
    #[track_caller]
    pub fn broadcast(&self, tensor: &Tensor) -> Vec<Tensor> {
        let (_span, mut copies) = (tracing::debug_span!("broadcast").entered(), Vec::new());
        for &device in &self.devices {
            copies.push(tensor.to(device));
        }
        copies
    }

    /// The sum of the parts, on each device. Without NCCL, or if a part is tracked, it is made of transfers. A large
    /// one over three or more devices is a reduce-scatter and an all-gather, so that none carries more than its share.
    ///
    /// # Errors
    ///
    /// Unless there is a part on each device, in order, and all have one shape and one numeric dtype.
    #[track_caller]
    pub fn all_reduce(&self, parts: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_addends(parts)?;
        Ok(self.sum(parts.to_vec(), 0))
    }

    /// The sum of the parts, cut along its first dimension into a piece for each device. Their lengths differ by at
    /// most one.
    ///
    /// # Errors
    ///
    /// As for [`all_reduce`](Self::all_reduce), or if the parts have no dimension.
    #[track_caller]
    pub fn reduce_scatter(&self, parts: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check_addends(parts)?;
        ensure!(parts[0].rank() > 0, Shape, "a single number cannot be scattered");
        Ok(scatter(parts, &self.devices))
    }

    /// The parts joined along their first dimension, on each device.
    ///
    /// # Errors
    ///
    /// Unless there is a part on each device, in order, and they can be joined.
    #[track_caller]
    pub fn all_gather(&self, parts: &[Tensor]) -> Result<Vec<Tensor>> {
        self.check(parts)?;
        let joined = self.gather(parts);
        joined[0].check().map(|()| joined)
    }

    fn check(&self, parts: &[Tensor]) -> Result<()> {
        let found: Vec<String> = parts.iter().map(|part| part.device().into()).collect();
        let wanted: Vec<String> = self.devices.iter().map(Device::to_string).collect();
        ensure!(found == wanted, Device, "the parts must be on {wanted:?}, in that order, not on {found:?}");
        parts.iter().try_for_each(|part| part.queued().map_err(crate::Error::report))
    }

    fn check_addends(&self, parts: &[Tensor]) -> Result<()> {
        self.check(parts)?;
        let first = parts[0].spec();
        ensure!(first.dtype != DType::Bool, DType, "booleans cannot be summed; cast them first");
        for part in parts {
            ensure!(part.dtype() == first.dtype, DType, "the parts are {} and {}", first.dtype, part.dtype());
            ensure!(*part.shape() == *first.shape, Shape, "the parts are {:?} and {:?}", first.shape, part.shape());
        }
        Ok(())
    }

    /// Whether there are several devices, and they exchange data beside their kernels, with no help from the host.
    pub(super) fn is_of_linked_gpus(&self) -> bool {
        self.devices.len() > 1 && devices::are_linked_gpus(&self.devices)
    }

    pub(super) fn uses_nccl(&self) -> bool {
        self.reducer.as_ref().is_some_and(|reducer| reducer.is_running())
    }

    /// The device that does the work of sum number `turn`.
    pub(super) fn owner(&self, turn: usize) -> Device {
        self.devices[turn % self.devices.len()]
    }

    /// An all-reduce of parts on some of the devices, no two on the same.
    #[track_caller]
    pub(super) fn sum(&self, parts: Vec<Tensor>, turn: usize) -> Vec<Tensor> {
        let (shape, elements) = (parts[0].spec().shape, parts[0].numel());
        let _span = tracing::debug_span!("all_reduce", elements).entered();
        if let Some(sums) = self.through_nccl(&parts) {
            tracing::debug!(elements, path = "nccl", "all-reduce");
            return sums;
        }
        let owners = (elements / SMALLEST_PIECE).min(self.devices.len());
        if parts.len() < 3 || owners < 2 {
            tracing::debug!(elements, path = "reduce and broadcast", "all-reduce");
            return self.broadcast(&add_up(parts, self.owner(turn)));
        }
        tracing::debug!(elements, owners, path = "reduce-scatter and all-gather", "all-reduce");
        let owners: Vec<Device> = (turn..turn + owners).map(|turn| self.owner(turn)).collect();
        let flat: Vec<Tensor> = parts.iter().map(|part| part.reshape(elements)).collect();
        self.gather(&scatter(&flat, &owners)).iter().map(|sum| sum.reshape(&*shape)).collect()
    }

    fn gather(&self, pieces: &[Tensor]) -> Vec<Tensor> {
        let _span = tracing::debug_span!("all_gather").entered();
        let joined = |&device| Tensor::cat(&pieces.iter().map(|piece| piece.to(device)).collect::<Vec<_>>(), 0);
        self.devices.iter().map(joined).collect()
    }

    #[track_caller]
    fn through_nccl(&self, parts: &[Tensor]) -> Option<Vec<Tensor>> {
        let first = &parts[0];
        let suitable = first.dtype().is_float() && first.numel() > 0 && !parts.iter().any(Tensor::is_tracked);
        let reducer = self.reducer.as_ref().filter(|reducer| suitable && reducer.is_running())?;
        Tensor::all_reduce(&self.on_every_device(parts), reducer)
    }

    /// A part for each device, in order. NCCL needs all of them to take part, so one that has none gives zeros.
    pub(super) fn on_every_device(&self, parts: &[Tensor]) -> Vec<Tensor> {
        let part_on = |&device: &Device| match parts.iter().find(|part| part.device() == device) {
            Some(part) => part.clone(),
            None => Tensor::zeros(parts[0].shape(), parts[0].dtype(), device),
        };
        self.devices.iter().map(part_on).collect()
    }
}

/// Half types are added in `f32`.
pub(super) fn add_up(parts: Vec<Tensor>, device: Device) -> Tensor {
    let (dtype, mut parts) = (parts[0].dtype(), parts.into_iter().map(|part| part.to(device)).collect::<Vec<_>>());
    match parts.len() {
        1 => parts.remove(0),
        2 => parts.remove(0) + parts.remove(0),
        _ => {
            let flat: Vec<Tensor> = parts.iter().map(|part| part.reshape(part.numel())).collect();
            Tensor::stack(&flat, 0).sum(0).cast(dtype).reshape(parts[0].shape())
        }
    }
}

fn scatter(parts: &[Tensor], owners: &[Device]) -> Vec<Tensor> {
    let _span = tracing::debug_span!("reduce_scatter").entered();
    let (len, count) = (parts[0].shape()[0], owners.len());
    let start = |rank: usize| rank * (len / count) + rank.min(len % count);
    let piece = |(rank, &owner)| {
        add_up(parts.iter().map(|part| part.narrow(0, start(rank), start(rank + 1) - start(rank))).collect(), owner)
    };
    owners.iter().enumerate().map(piece).collect()
}
