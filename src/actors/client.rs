//! The handle to an actor: turns calls into messages.

use std::backtrace::Backtrace;
use std::fmt;

use smallvec::SmallVec;

use super::ledger::{self, Caller};
use super::mailbox::{Desk, Load, Ticket};
use super::message::{Destination, Export, Import, Map, Message, Notice, Origin, Reach, Run, Task};
use super::report::Sent;
use super::shared::{COSTLY, Shared};
use super::sync::may_block;
use super::{Generator, Memory, Pending, Priority, Status, context, reply};
use crate::devices::{self, HostBuffer, Parcel};
use crate::error::{Site, ensure};
use crate::ops::{MapOp, Op, Operand, Slot, Spec, Target};
use crate::{DType, Device, Error, Result};

/// A handle to a device's actor, from [`get_client`](crate::get_client). Cheap to clone, and usable on any thread.
///
/// It stays with that actor: once a lost device has been [reopened](crate::reopen), get a new one.
///
/// ```
/// use consort::{Device, Tensor, get_client};
///
/// let client = get_client(Device::Cpu(1))?;
/// let _x = Tensor::rand([256], client.device());
/// client.sync()?;
/// assert_eq!(client.memory()?.live_bytes, 1024);
/// # Ok::<(), consort::Error>(())
/// ```
#[derive(Clone)]
pub struct Client(pub(super) &'static Shared);

impl Client {
    /// The name of the actor, such as `actor<cpu:0>` or `actor<libtorch<cuda:0>>`.
    pub fn name(&self) -> &'static str {
        &self.0.name
    }

    /// The device that the actor owns.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether the device can hold and compute with a dtype.
    pub fn supports_dtype(&self, dtype: DType) -> bool {
        self.0.started.get().and_then(Option::as_ref).is_none_or(|dtypes| dtypes.contains(&dtype))
    }

    /// Seeds this device's default generator. Operations that are already queued keep their numbers.
    pub fn seed(&self, seed: u64) {
        self.0.generator.seed(seed);
    }

    /// A barrier: waits until everything that was queued on the device before it has finished. Inside a
    /// [`Job`](crate::Job), it waits only for that job's work.
    ///
    /// # Errors
    ///
    /// The first failure on this device that no read or earlier `sync` has reported, of an operation that the caller
    /// queued: the job or, outside any, the thread. Others' failures are theirs to collect.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        let (caller, barrier) = (context::caller(), self.barrier(Site::here("sync")));
        self.verdict(caller, barrier.wait())
    }

    /// As [`sync`](Self::sync), on any executor. The barrier is queued by this call, not by the first poll, and it
    /// answers for the job or thread that made this call. Dropping the future loses nothing.
    #[track_caller]
    pub fn sync_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let (client, caller, barrier) = (self.clone(), context::caller(), self.barrier(Site::here("sync")));
        async move { client.verdict(caller, barrier.get().await) }
    }

    fn verdict(&self, caller: Caller, barrier: Result<Memory>) -> Result<()> {
        barrier.and_then(|_| ledger::collect(caller, Some(self.device())).map_or(Ok(()), Err))
    }

    /// The device's use of memory, once everything queued before has finished, whichever job it belongs to.
    /// [`status`](Self::status) does not wait.
    #[track_caller]
    pub fn memory(&self) -> Result<Memory> {
        self.question(None, Site::here("memory"), |reply| Message::Barrier(Reach::All, reply)).wait()
    }

    /// As [`memory`](Self::memory), on any executor.
    #[track_caller]
    pub fn memory_async(&self) -> impl Future<Output = Result<Memory>> + Send + use<> {
        self.question(None, Site::here("memory"), |reply| Message::Barrier(Reach::All, reply)).get()
    }

    /// What the actor is doing. This never waits for it, so it works on one that is stuck.
    pub fn status(&self) -> Status {
        Status::of(self.0)
    }

    /// Limits the bytes in live tensors, or lifts the limit. An operation that would pass it fails, with a
    /// [`Shortage`](crate::Shortage), and the device goes on. It overrides `CONSORT_MEMORY_BUDGET`.
    pub fn set_memory_budget(&self, bytes: impl Into<Option<usize>>) {
        self.0.set_budget(bytes.into().unwrap_or(usize::MAX));
    }

    /// Sets how many messages, and how many bytes of incoming data, each priority may have queued before its senders
    /// are held back. It overrides `CONSORT_QUEUE_MESSAGES` and `CONSORT_QUEUE_BYTES`.
    pub fn set_queue_bounds(&self, messages: usize, bytes: usize) -> Result<()> {
        ensure!(messages > 0 && bytes > 0, Invalid, "a queue's bounds must be above 0, not {messages} and {bytes}");
        self.0.mailbox.set_limit(Load { messages, bytes });
        Ok(())
    }

    /// Whether the actor may skip operations whose results nobody can read, and join elementwise ones into one kernel.
    /// It is on at first, unless `CONSORT_LOOK_AHEAD` is `off`. Turn it off to see each operation by itself in a trace.
    pub fn set_look_ahead(&self, on: bool) {
        self.0.set_look_ahead(on);
    }

    /// Has the actor give back the memory that it keeps for reuse, as an application may when it falls idle.
    pub fn trim(&self) {
        self.0.mailbox.notify(Notice::Trim);
    }

    pub(super) fn barrier(&self, site: Site) -> Pending<Memory> {
        let reach = if context::caller().account.is_job() { Reach::Own } else { Reach::All };
        self.question(None, site, |reply| Message::Barrier(reach, reply))
    }

    pub(crate) fn generator(&self) -> &'static Generator {
        &self.0.generator
    }

    /// Queues an operation, and returns the slots of its outputs. The handles of `given_up` end in the same step, so
    /// that the actor is sure to see that this is their last use.
    pub(crate) fn run(
        &self,
        op: Op,
        inputs: SmallVec<[Operand; 3]>,
        outputs: &[Spec],
        given_up: &[Slot],
        site: Site,
    ) -> Result<SmallVec<[Slot; 4]>> {
        let envelope = self.envelope(site);
        let backtrace = op.checks_values().then(|| Box::new(Backtrace::capture()));
        let pressing = !op.is_elementwise() && outputs[0].bytes() >= COSTLY;
        let outputs = outputs.iter().map(|&spec| Target { slot: 0, spec }).collect();
        let mut run = Box::new(Run { op, inputs, outputs, backtrace, verdict: None });
        let mut desk = self.0.enter(envelope.lane)?;
        run.outputs.iter_mut().for_each(|output| output.slot = desk.new_slot());
        let slots = run.outputs.iter().map(|output| output.slot).collect();
        given_up.iter().for_each(|&slot| desk.free(slot));
        envelope.post(desk, pressing, Message::Run(run));
        Ok(slots)
    }

    /// As [`run`](Self::run), for the operations that a [`Map`] can hold. It allocates nothing, and leaves it to `run`
    /// to wait for room or to fail.
    #[inline(always)]
    pub(crate) fn map(&self, op: MapOp, inputs: [Slot; 2], given_up: [bool; 2], site: Site) -> Option<Slot> {
        let envelope = self.envelope(site);
        let mut desk = self.0.mailbox.enter(envelope.lane as usize, 1)?;
        let output = desk.new_slot();
        (0..2).filter(|&input| given_up[input]).for_each(|input| desk.free(inputs[input]));
        envelope.post(desk, false, Message::Map(Map { op, inputs, output }));
        Some(output)
    }

    /// Asks for a view's elements.
    pub(crate) fn read(&self, input: Operand, site: Site) -> Pending<HostBuffer> {
        self.question(None, site, |reply| Message::Read(input, reply))
    }

    /// As [`read`](Self::read), for another actor to receive. It waits for room.
    pub(crate) fn send(&self, input: Operand, to: Device, site: Site) -> Result<Pending<Parcel>> {
        self.export(input, Destination::Device(to), site)
    }

    pub(super) fn export(&self, input: Operand, to: Destination, site: Site) -> Result<Pending<Parcel>> {
        let (envelope, (reply, answer)) = (self.envelope(site), reply::channel());
        let (message, desk) = (Message::Send(Box::new(Export { input, to, reply })), self.0.enter(envelope.lane)?);
        Ok(Pending::new(answer, self.0, envelope.post(desk, true, message)))
    }

    /// A question always passes, except on an actor's thread: there it is not even queued, or a subscriber that reads
    /// at every event would feed itself for ever.
    pub(super) fn question<T>(
        &self,
        lane: Option<Priority>,
        site: Site,
        message: impl FnOnce(reply::Sender<Result<T>>) -> Message,
    ) -> Pending<T> {
        if let Err(refusal) = may_block() {
            return Pending::ready(Err(refusal));
        }
        let (mut envelope, (reply, answer)) = (self.envelope(site), reply::channel());
        envelope.lane = lane.unwrap_or(envelope.lane);
        match self.0.mailbox.enter(envelope.lane as usize, usize::MAX) {
            Some(desk) => Pending::new(answer, self.0, envelope.post(desk, true, message(reply))),
            // It gets the loss as its answer, once the actor has wound up.
            None => Pending::new(answer, self.0, Ticket::MAX),
        }
    }

    /// Makes a slot for data that is on its way. Since its sender was queued first, no cycle of waits can form.
    pub(crate) fn receive(&self, data: Pending<Parcel>, spec: Spec, site: Site) -> Result<Slot> {
        // What goes straight from GPU to GPU takes no host memory. If it counted, a sum that is under way would keep
        // the rest of the backward pass from being queued.
        let to = self.device();
        let is_direct =
            |from| devices::are_linked_gpus(&[from, to]) && (from == to || !devices::crosses_host(from, to));
        let queued_bytes = if data.source().is_some_and(|(from, _)| is_direct(from)) { 0 } else { spec.bytes() };
        let envelope = self.envelope(site);
        let mut import = Box::new(Import { data, output: Target { slot: 0, spec }, queued_bytes });
        let mut desk = self.0.enter(envelope.lane)?;
        let slot = desk.new_slot();
        import.output.slot = slot;
        envelope.post(desk, spec.bytes() >= COSTLY, Message::Receive(import));
        Ok(slot)
    }

    #[inline(always)]
    fn envelope(&self, site: Site) -> Envelope {
        let (caller, lane) = context::sending_to(self.0);
        Envelope { origin: Origin { site, caller, sent: Sent::if_traced() }, lane }
    }

    #[inline]
    pub(crate) fn free(&self, slot: Slot) {
        self.0.mailbox.free(slot);
    }

    /// The slot's error, if the actor has got far enough to know of one.
    pub(crate) fn failure(&self, slot: Slot) -> Option<Error> {
        self.0.failure(slot)
    }

    /// Why the device is lost, if it is known to be.
    pub(crate) fn loss(&self) -> Option<&'static Error> {
        self.0.loss()
    }

    /// Comes when the queue has had room at this priority.
    pub(crate) async fn room(&self, priority: Priority) {
        self.0.room(priority).await;
    }

    /// The messages that are queued or running.
    pub(crate) fn backlog(&self) -> usize {
        self.0.gauges.queued(self.0) + usize::from(self.0.gauges.is_running())
    }

    /// Comes when the device has been lost, and its work has failed.
    pub(crate) async fn until_lost(&self) -> Error {
        self.0.until_gone().await
    }

    /// Refuses to mix this client's tensors with another's.
    pub(crate) fn require_same(&self, other: &Self) -> Result<()> {
        let (here, there) = (self.device(), other.device());
        ensure!(here == there, Device, "operands are on {here} and {there}; move one with `to`");
        match [self, other].into_iter().find(|client| !self.is(other) && client.loss().is_some()) {
            Some(old) => Err(old.0.loss_error()),
            None => Ok(()),
        }
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// All of a task but its message.
struct Envelope {
    origin: Origin,
    lane: Priority,
}

impl Envelope {
    #[inline(always)]
    fn post(self, desk: Desk<Task, Notice>, pressing: bool, message: Message) -> Ticket {
        let Self { origin, lane } = self;
        desk.post(lane as usize, message.bytes(), pressing, |ticket| Task {
            message,
            origin,
            ticket,
            lane,
            urgency: lane,
            withdrawn: false,
        })
    }
}
