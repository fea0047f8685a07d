//! The process's actors, one for each device, started on first use.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::RwLock;

use super::client::Client;
use super::generator::Generator;
use super::handle::ActorHandle;
use super::life::Opened;
use super::limits::Limits;
use super::primitives::{IS_ACTOR, ignore_panic, may_block};
use super::report::Report;
use super::status::Status;
use super::trace::{TraceContext, now};
use super::{actor, context, exit, fork, unreported};
use crate::devices::{self, Engine, EngineOwner, faults};
use crate::error::{Site, error};
use crate::{DType, Device, Error, ErrorKind, Result};

struct Registry {
    /// Each device's latest actor, which may be starting, or have failed to.
    actors: BTreeMap<Device, &'static ActorHandle>,
    seed: Option<u64>,
}

/// Never held while an engine opens.
static REGISTRY: RwLock<Registry> = RwLock::new(Registry { actors: BTreeMap::new(), seed: None });

fn failed_to_start(actor: &ActorHandle) -> bool {
    actor.life.failed_to_start()
}

/// The client of a device's actor, which is started if this is the first call for it.
///
/// While one device starts, only the callers that want that device wait. A device that is lost stays so until it is
/// [reopened](reopen).
///
/// # Errors
///
/// If the device is absent, its engine is not compiled in, or it fails to start. The next call tries again.
pub fn get_client(device: Device) -> Result<Client> {
    wait_for_start(find(device, failed_to_start, true)?)
}

/// As [`get_client`], on any executor: the search for the hardware, too, is left to the actor's thread.
pub async fn get_client_async(device: Device) -> Result<Client> {
    started(find(device, failed_to_start, false)?).await
}

/// As [`get_client`], but if the device is lost or has been [shut down](crate::shutdown), it gets a new actor.
///
/// That keeps the old one's budget, bounds and default generator, and none of its tensors: using one is an error.
///
/// # Errors
///
/// If the device does not start. After some faults a GPU does not, until the process is restarted.
pub fn reopen(device: Device) -> Result<Client> {
    wait_for_start(find(device, |actor| actor.life.loss().is_some(), true)?)
}

/// As [`reopen`], on any executor.
pub async fn reopen_async(device: Device) -> Result<Client> {
    started(find(device, |actor| actor.life.loss().is_some(), false)?).await
}

/// A client to queue work with. For a caller that may not wait, its device may still be starting.
pub(crate) fn connect(device: Device) -> Result<Client> {
    let actor = REGISTRY.read().actors.get(&device).copied();
    match actor.filter(|actor| actor.life.opened().is_some()) {
        Some(actor) => Ok(Client(actor)),
        None if IS_ACTOR.get() || (context::may_block_here() && context::check().is_ok()) => get_client(device),
        None => find(device, failed_to_start, false).map(Client),
    }
}

fn wait_for_start(actor: &'static ActorHandle) -> Result<Client> {
    if actor.life.is_starting() {
        may_block()?;
    }
    context::block_on(started(actor))
}

async fn started(actor: &'static ActorHandle) -> Result<Client> {
    if actor.life.until_started().await {
        return Ok(Client(actor));
    }
    Err(actor.life.loss().map_or_else(|| actor.life.loss_error(), |cause| Error::new(cause.kind(), cause.message())))
}

/// The device's actor, or a new one if there is none or it is `spent`. Looking for hardware is slow the first time,
/// so then only a `patient` caller does it here.
fn find(device: Device, spent: fn(&ActorHandle) -> bool, patient: bool) -> Result<&'static ActorHandle> {
    fork::check()?;
    let old = REGISTRY.read().actors.get(&device).copied();
    if let Some(actor) = old.filter(|actor| !spent(actor)) {
        return Ok(actor);
    }
    may_block()?;
    if patient || old.is_some() {
        devices::require(device)?;
    }
    fork::watch();
    let limits = old.map_or_else(|| Limits::from_environment(device), |old| Ok(old.limits()))?;

    let mut registry = REGISTRY.write();
    let old = registry.actors.get(&device).copied();
    if let Some(actor) = old.filter(|actor| !spent(actor)) {
        return Ok(actor);
    }
    let seed = registry.seed.unwrap_or_else(|| RandomState::new().hash_one(device));
    let generator = old.map_or_else(|| Arc::new(Generator::new(seed)), |old| old.generator.clone());
    let actor = ActorHandle::new(device, old.map_or(0, |old| old.life.generation + 1), generator, limits);
    registry.actors.insert(device, actor);
    drop(registry);
    if let Some(old) = old.filter(|old| !failed_to_start(old)) {
        old.life.note_reopened();
    }
    let starting = Starting { handle: actor, trace: TraceContext::here(), asked_at: now() };
    if let Err(cause) = std::thread::Builder::new().name(actor.name.clone()).spawn(|| live(starting)) {
        give_up_start(actor, error!(Device, "{device} failed to start: {cause}"));
    }
    Ok(actor)
}

/// An actor that is waiting for its engine.
struct Starting {
    handle: &'static ActorHandle,
    trace: Option<Arc<TraceContext>>,
    asked_at: u64,
}

impl EngineOwner for Starting {
    fn serve<E: Engine>(self, engine: E) {
        let Self { handle, trace, asked_at } = self;
        let device = handle.device();
        IS_ACTOR.set(true);
        let dtypes = DType::ALL.iter().copied().filter(|&dtype| engine.supports_dtype(dtype)).collect();
        if E::CAPABILITIES.needs_exit_hook {
            exit::enrol(handle);
        }
        ignore_panic(|| tracing::info!(%device, "actor started"));
        trace.into_iter().for_each(|trace| trace.report(Report::Start { device, time: asked_at..now() }));
        handle.life.note_started(Some(Opened { dtypes, capabilities: E::CAPABILITIES }));
        ignore_panic(move || actor::serve(handle, &engine));
        handle.life.note_stopped();
        ignore_panic(|| tracing::info!(%device, cause = handle.life.loss().map(Error::message), "actor stopped"));
    }
}

/// The whole life of an actor's thread.
fn live(starting: Starting) {
    IS_ACTOR.set(true);
    let actor = starting.handle;
    let device = actor.device();
    let open = || faults::at_start(device).and_then(|()| faults::open(device, starting));
    let served = devices::require(device).and_then(|()| {
        catch_unwind(AssertUnwindSafe(open))
            .unwrap_or_else(|panic| Err(Error::from_panic(ErrorKind::Device, "its engine", &*panic)))
            .map_err(|cause| error!(Device, "{device} failed to start: {cause}"))
    });
    if let Err(error) = served {
        ignore_panic(|| tracing::warn!(%device, %error, "actor failed to start"));
        give_up_start(actor, error);
    }
}

fn give_up_start(actor: &ActorHandle, cause: Error) {
    actor.lose(cause);
    actor.life.note_stopped();
    actor.life.note_started(None);
    actor.fail_queued(std::iter::empty());
}

/// The actors that have started, or are starting.
pub(super) fn clients() -> Vec<Client> {
    REGISTRY.read().actors.values().filter(|actor| !failed_to_start(actor)).map(|&actor| Client(actor)).collect()
}

/// The [status](Client::status) of every device that has been started. It starts none, and waits for none.
pub fn statuses() -> Vec<Status> {
    clients().iter().map(Client::status).collect()
}

/// Seeds the default generator of every device, including those that start later.
///
/// Until it is called, each device draws from a seed of its own that differs from run to run.
pub fn seed(seed: u64) {
    let mut registry = REGISTRY.write();
    registry.seed = Some(seed);
    registry.actors.values().for_each(|actor| actor.generator.seed(seed));
    drop(registry);
    tracing::debug!(seed, "seeded every device");
}

/// A barrier on every running device at once, or in a job on those that it has used; see [`Client::sync`].
///
/// # Errors
///
/// The caller's first failure, on any device, that has not been reported; or the loss of a device while it waited,
/// or in a job at any time.
#[track_caller]
pub fn sync_all() -> Result<()> {
    may_block()?;
    context::check()?;
    context::block_on(sync_all_async())
}

/// As [`sync_all`], on any executor. The barriers are queued by this call.
#[track_caller]
pub fn sync_all_async() -> impl Future<Output = Result<()>> + Send + use<> {
    // What is queued on a device that is starting comes from jobs.
    let running = || clients().into_iter().filter(|client| !client.0.life.is_starting()).collect();
    let clients: Vec<Client> =
        context::job().map_or_else(running, |job| job.reached().into_iter().map(Client).collect());
    let caller = context::caller();
    let site = Site::here("sync_all");
    // A thread may never have used a device that is known to be lost. If that failed its work, its unreported failures say so.
    let is_old_news = |client: &Client| client.loss().is_some() && !caller.owner.is_job();
    let barriers: Vec<_> = clients.iter().map(|client| (is_old_news(client), client.barrier(site))).collect();
    async move {
        let mut found = Ok(());
        for (known, barrier) in barriers {
            found = found
                .and(barrier.get_quietly().await.map(drop).or_else(|error| if known { Ok(()) } else { Err(error) }));
        }
        unreported::collect(caller, None).map_or(found.map_err(Error::report), Err)
    }
}
