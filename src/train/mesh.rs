//! The devices of all ranks, and the collectives of a trainer among them. Each device has a *place*: its number among all.
//!
//! Nothing here waits, once the mesh has been formed. One process sums as its [`Group`] does. Several, and a partitioned
//! trainer's GPUs, go through the relay: on one NCCL communicator if all the devices can join it, and otherwise through the host.

use std::fmt;
use std::ops::Range;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::cluster::{Cluster, Failure};
use super::collective::{Group, add_up};
use super::relay::{Library, Relay, Request, Route, Work};
use crate::actors::Pending;
use crate::devices::{self, Collectives, FALLBACK, Membership};
use crate::error::{Site, ensure, error};
use crate::ops::{Dims, Spec};
use crate::{DType, Device, Result, Tensor, get_client};

/// While NCCL connects the ranks, they tell each other this often how that is going.
const TICK: Duration = Duration::from_secs(1);
/// They give up after this long.
const CONNECTING: Duration = Duration::from_secs(180);

#[derive(Clone)]
pub(super) struct Mesh {
    /// This process's devices.
    pub group: Group,
    pub cluster: Cluster,
    relay: Option<Arc<Relay>>,
    route: Route,
    /// Some rank's devices exchange data beside their kernels.
    pub has_linked_gpus: bool,
    /// Why the relay does not use NCCL.
    lack_of_nccl: String,
}

/// What a rank tells the others of its devices.
#[derive(Serialize, Deserialize)]
struct Member {
    devices: usize,
    are_linked: bool,
    are_nvidia: bool,
    nccl_id: Result<Vec<u8>, String>,
}

impl Mesh {
    /// One process, whose replicas are whole.
    pub(super) fn alone(group: Group) -> Self {
        let route = Route { counts: [group.devices().len()].into(), library: None };
        let has_linked_gpus = group.is_of_linked_gpus();
        Self { group, cluster: Cluster::default(), relay: None, route, has_linked_gpus, lack_of_nccl: String::new() }
    }

    /// A mesh with a relay. Every rank calls this.
    pub(super) fn form(group: Group, cluster: &Cluster) -> Result<Self, Failure> {
        static WARNING: Once = Once::new();
        let devices = &group.devices().to_vec();
        let relay = cluster.0.clone().map_or_else(|| Relay::start(None), Ok)?;
        let own = Member {
            devices: devices.len(),
            are_linked: group.is_of_linked_gpus(),
            are_nvidia: devices::are_nvidia_gpus(devices),
            nccl_id: devices::communicator_id(devices, cluster.rank() == 0 && cluster.size() > 1),
        };
        let ranks = cluster.exchange("the devices", own)?;
        let mut mesh = Self {
            route: Route { counts: ranks.iter().map(|rank| rank.devices).collect(), library: None },
            has_linked_gpus: ranks.iter().any(|rank| rank.are_linked),
            cluster: cluster.clone(),
            relay: Some(relay),
            ..Self::alone(group)
        };
        match mesh.connect(&ranks)? {
            Ok(library) => (mesh.route.library, mesh.has_linked_gpus) = (Some(Arc::new(library)), true),
            Err(cause) => mesh.lack_of_nccl = cause,
        }
        if !mesh.has_library() && mesh.places() > 1 && ranks.iter().all(|rank| rank.are_nvidia) {
            let cause = &mesh.lack_of_nccl;
            WARNING
                .call_once(|| tracing::warn!(target: FALLBACK, "{cause}. The GPUs do without NCCL, which is slower"));
        }
        let path = if mesh.has_library() { "nccl" } else { "host" };
        tracing::info!(?devices, ranks = cluster.size(), places = mesh.places(), path, "mesh formed");
        Ok(mesh)
    }

    /// One communicator over all the devices, or why there is none. Every rank gets the same answer.
    fn connect(&self, ranks: &[Member]) -> Result<Result<Library, String>, Failure> {
        let first_refusal = |outcomes: Vec<Option<String>>| {
            let (rank, cause) = outcomes.into_iter().enumerate().find_map(|(rank, cause)| Some((rank, cause?)))?;
            Some(if ranks.len() > 1 { format!("on rank {rank}, {cause}") } else { cause })
        };
        let refusal = first_refusal(ranks.iter().map(|rank| rank.nccl_id.clone().err()).collect());
        if let Some(cause) = refusal.or_else(|| (self.places() == 1).then(|| "there is only one device".into())) {
            return Ok(Err(cause));
        }
        let id = ranks[0].nccl_id.clone().unwrap_or_default();
        let membership = (ranks.len() > 1).then(|| Membership { id, first: self.own().start, places: self.places() });
        let (joining, start) = (self.start_joining(membership)?, Instant::now());
        let mut joined = None;
        // NCCL would wait for ever for a rank that has failed or died, so it is not this thread that waits.
        loop {
            joined = joined.or_else(|| match joining.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) if start.elapsed() < CONNECTING => None,
                outcome => {
                    Some(outcome.unwrap_or_else(|_| Err(format!("NCCL has not connected the GPUs in {CONNECTING:?}"))))
                }
            });
            let own = (joined.is_some(), joined.as_ref().and_then(|joined| joined.as_ref().err().cloned()));
            let (have_ended, causes): (Vec<bool>, _) =
                self.cluster.exchange("the communicator", own)?.into_iter().unzip();
            if let Some(cause) = first_refusal(causes) {
                return Ok(Err(cause));
            }
            if !have_ended.contains(&false) {
                break;
            }
        }
        let clients = self.devices().iter().map(|&device| get_client(device)).collect::<Result<_>>()?;
        Ok(Ok(Library { id: self.relay().position(), clients, collectives: Mutex::new(joined.and_then(Result::ok)) }))
    }

    fn start_joining(&self, membership: Option<Membership>) -> Result<Receiver<Result<Box<dyn Collectives>, String>>> {
        let (devices, (reply, joined)) = (self.devices().to_vec(), mpsc::channel());
        let join = move || _ = reply.send(devices::collectives(&devices, membership));
        let thread = std::thread::Builder::new().name("nccl".into()).spawn(join);
        thread.map(|_| joined).map_err(|cause| error!(Engine, "cannot start a thread for NCCL: {cause}"))
    }

    /// The same ranks, on the devices that this one has left. Every rank calls this.
    pub(super) fn reduced_to(&self, devices: Vec<Device>) -> Result<Self, Failure> {
        if self.relay.is_some() {
            Self::form(Group::of_transfers(&devices)?, &self.cluster)
        } else {
            Ok(Self::alone(Group::of_started(devices)))
        }
    }

    /// Stops using a communicator that has broken down. All ranks know of that once they have settled a failed step.
    pub(super) fn drop_broken_nccl(&mut self) {
        if self.route.library.as_ref().is_some_and(|library| self.relay().is_broken(library)) {
            (self.route.library, self.lack_of_nccl) = (None, "NCCL has failed".into());
        }
    }

    /// Whole replicas can use NCCL within the process even if the ranks cannot share a communicator. Pieces cannot.
    pub(super) fn insist_on_nccl(&mut self, is_partitioned: bool) -> Result<()> {
        if !self.has_library() && (!is_partitioned || self.places() == 1) {
            self.group = self.group.clone().nccl()?;
        }
        ensure!(self.communicators() > 0, Device, "NCCL cannot be used: {}", self.lack_of_nccl);
        Ok(())
    }

    /// How many of NCCL's communicators work: the relay's, and the group's own.
    pub(super) fn communicators(&self) -> usize {
        usize::from(self.has_library()) + usize::from(self.group.uses_nccl())
    }

    /// Whether the relay's collectives take values where they lie on the GPUs.
    pub(super) fn has_library(&self) -> bool {
        self.route.library.is_some()
    }

    pub(super) fn devices(&self) -> &[Device] {
        self.group.devices()
    }

    pub(super) fn places(&self) -> usize {
        self.route.counts.iter().sum()
    }

    /// The places of this process's devices.
    pub(super) fn own(&self) -> Range<usize> {
        let first = self.route.counts[..self.cluster.rank()].iter().sum();
        first..first + self.devices().len()
    }

    fn relay(&self) -> &Relay {
        self.relay.as_deref().expect("the mesh has been formed")
    }

    pub(super) fn request(&self, work: Work) -> Request {
        Request { route: self.route.clone(), ..Request::new(work) }
    }

    pub(super) fn submit(&self, request: Request) -> u64 {
        self.relay().submit(request)
    }

    /// Submits a request, and returns its result on each device that `spec` has one for, by the device's number.
    pub(super) fn results(
        &self,
        mut request: Request,
        operation: &'static str,
        spec: impl Fn(usize) -> Option<Spec>,
    ) -> Vec<Tensor> {
        let mut awaited = Vec::new();
        for (number, &device) in self.devices().iter().enumerate() {
            request.replies.push(spec(number).map(|spec| {
                let (reply, values) = Pending::promised();
                awaited.push((values, spec, device));
                reply
            }));
        }
        // The request goes first, since a device's mailbox may have no room until it has been served.
        self.submit(request);
        awaited.into_iter().map(|(values, spec, device)| Tensor::awaiting(values, spec, device, operation)).collect()
    }

    /// Whether a sum needs the relay.
    fn sums_through_relay(&self) -> bool {
        self.cluster.size() > 1 || self.has_library()
    }

    /// The sum over all places, on each device. The parts are vectors of `f32` on some of the devices, no two on the same.
    pub(super) fn sum(&self, parts: Vec<Tensor>, turn: usize) -> Vec<Tensor> {
        let spec = parts[0].spec();
        if !self.sums_through_relay() || parts[0].numel() == 0 {
            return self.group.sum(parts, turn);
        }
        let _span = tracing::debug_span!("all_reduce", elements = parts[0].numel()).entered();
        let request = self.with_addends(Work::Sum(parts[0].numel()), parts, turn);
        self.results(request, "all_reduce", |_| Some(spec))
    }

    /// The same sum, of which each place gets the next `lengths[place]` elements.
    pub(super) fn scatter(&self, parts: Vec<Tensor>, lengths: &Arc<[usize]>, turn: usize) -> Vec<Tensor> {
        let _span = tracing::debug_span!("reduce_scatter", elements = parts[0].numel()).entered();
        if self.sums_through_relay() {
            let request = self.with_addends(Work::Scatter(lengths.clone()), parts, turn);
            let own = &lengths[self.own()];
            return self.results(request, "reduce_scatter", |number| {
                Some(Spec { dtype: DType::F32, shape: Dims::of(&[own[number]]) })
            });
        }
        // Every piece is sent before any device is given a sum to wait for.
        let send = |(range, &device): (Range<usize>, &Device)| {
            parts.iter().map(|part| part.narrow(0, range.start, range.len()).to(device)).collect::<Vec<_>>()
        };
        let addends: Vec<Vec<Tensor>> = self.ranges(lengths).zip(self.devices()).map(send).collect();
        let sum =
            |addends: Vec<Tensor>| addends.into_iter().reduce(|total, part| total + part).expect("there is a part");
        addends.into_iter().map(|addends| sum(addends).contiguous()).collect()
    }

    /// The elements that each of this process's devices has, if each place has the next `lengths[place]`.
    pub(super) fn ranges(&self, lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
        let start = lengths[..self.own().start].iter().sum();
        lengths[self.own()].iter().scan(start, |end, length| Some(std::mem::replace(end, *end + length)..*end))
    }

    /// NCCL needs a part from every device. For MPI they are added up first.
    fn with_addends(&self, work: Work, parts: Vec<Tensor>, turn: usize) -> Request {
        let (site, is_sum) = (Site::here("all_reduce"), matches!(work, Work::Sum(_)));
        let addends = match self.has_library() {
            true => self.group.on_every_device(&parts),
            false if self.group.uses_nccl() => {
                vec![self.group.sum(parts, turn).swap_remove(turn % self.devices().len())]
            }
            false => vec![add_up(parts, self.group.owner(turn))],
        };
        let lent = addends.iter().map(|addend| Some(addend.lend(self.has_library(), is_sum, site)));
        Request { parts: lent.collect(), ..self.request(work) }
    }

    /// One rank's tensor, on each device. The other ranks give one of the same shape and dtype.
    pub(super) fn broadcast(&self, tensor: &Tensor, rank: usize) -> Vec<Tensor> {
        if !self.sums_through_relay() {
            return self.group.broadcast(tensor);
        }
        let part = (rank == self.cluster.rank()).then(|| tensor.lend(false, false, Site::here("broadcast")));
        let request =
            Request { parts: vec![part], ..self.request(Work::Broadcast { rank, bytes: tensor.spec().bytes() }) };
        self.results(request, "broadcast", |_| Some(tensor.spec()))
    }
}

impl fmt::Debug for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mesh").field("group", &self.group).field("cluster", &self.cluster).finish_non_exhaustive()
    }
}
