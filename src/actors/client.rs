//! The handle to an actor: turns calls into messages.

use std::backtrace::Backtrace;
use std::fmt;

use smallvec::SmallVec;

use super::answer::{Answer, Respondent};
use super::control::Control;
use super::gauges::Memory;
use super::generator::Generator;
use super::handle::{ActorHandle, COSTLY};
use super::holders::LiveTensors;
use super::limits::OVERSHOOT;
use super::mailbox::{Load, MailboxGuard, SeqNo};
use super::message::{BarrierScope, Destination, Export, Import, Item, Message, Origin, Task, Validation};
use super::pending::Pending;
use super::primitives::may_block;
use super::priority::Priority;
use super::status::Status;
use super::trace::{TraceContext, now};
use super::unreported::{self, Caller};
use super::{context, fork, reply};
use crate::devices::{self, HostBuffer, Payload};
use crate::error::{Site, ensure, error};
use crate::module_path::ModulePath;
use crate::ops::{Instruction, Operand, Slot, Spec, Target};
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
pub struct Client(pub(super) &'static ActorHandle);

impl Client {
    /// The name of the actor, such as `actor<cpu:0>` or `actor<libtorch<mps>>`.
    pub fn name(&self) -> &'static str {
        &self.0.name
    }

    /// The device that the actor owns.
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// Whether the device can hold and compute with a dtype.
    #[inline]
    pub fn supports_dtype(&self, dtype: DType) -> bool {
        self.0.life.opened().is_none_or(|opened| opened.dtypes.contains(&dtype))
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
        let caller = context::caller();
        let barrier = self.barrier(Site::here("sync"));
        self.conclude_sync(caller, barrier.wait())
    }

    /// As [`sync`](Self::sync), on any executor. The barrier is queued by this call, not by the first poll, and it
    /// answers for the job or thread that made this call. Dropping the future loses nothing.
    #[track_caller]
    pub fn sync_async(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let client = self.clone();
        let caller = context::caller();
        let barrier = self.barrier(Site::here("sync"));
        async move { client.conclude_sync(caller, barrier.get().await) }
    }

    fn conclude_sync(&self, caller: Caller, barrier: Result<Memory>) -> Result<()> {
        barrier.and_then(|_| unreported::collect(caller, Some(self.device())).map_or(Ok(()), Err))
    }

    /// The device's use of memory, once everything queued before has finished, whichever job it belongs to.
    /// [`status`](Self::status) does not wait.
    #[track_caller]
    pub fn memory(&self) -> Result<Memory> {
        self.question(None, Site::here("memory"), |reply| Message::Barrier(BarrierScope::All, reply)).wait()
    }

    /// As [`memory`](Self::memory), on any executor.
    #[track_caller]
    pub fn memory_async(&self) -> impl Future<Output = Result<Memory>> + Send + use<> {
        self.question(None, Site::here("memory"), |reply| Message::Barrier(BarrierScope::All, reply)).get()
    }

    /// What holds the device's memory, the largest first, once everything queued before has finished. It needs no
    /// profiler. A parameter has its name once its model has been loaded, moved, trained or otherwise
    /// [listed](crate::nn::Module::parameters).
    ///
    /// ```
    /// use consort::{Device, Job, Tensor, get_client};
    ///
    /// let _kept = Job::new().name("request").run_blocking(|| Ok(Tensor::rand([256], Device::Cpu(1))))?;
    /// let largest = &get_client(Device::Cpu(1))?.live_tensors()?[0];
    /// assert_eq!((largest.operation, largest.job.as_deref(), largest.bytes), ("rand", Some("request"), 1024));
    /// # Ok::<(), consort::Error>(())
    /// ```
    #[track_caller]
    pub fn live_tensors(&self) -> Result<Vec<LiveTensors>> {
        self.memory()?;
        self.question(None, Site::here("live_tensors"), Message::Census).wait()
    }

    /// As [`live_tensors`](Self::live_tensors), on any executor.
    #[track_caller]
    pub fn live_tensors_async(&self) -> impl Future<Output = Result<Vec<LiveTensors>>> + Send + use<> {
        let client = self.clone();
        let site = Site::here("live_tensors");
        let barrier = self.memory_async();
        async move {
            barrier.await?;
            client.question(None, site, Message::Census).get().await
        }
    }

    /// What the actor is doing. This never waits for it, so it works on one that is stuck.
    pub fn status(&self) -> Status {
        Status::of(self.0)
    }

    /// Limits the bytes in live tensors and in the CPU's working memory, or lifts the limit. An operation that would
    /// pass it fails, with a [`Shortage`](crate::Shortage), and the device goes on. It overrides
    /// `CONSORT_MEMORY_BUDGET`.
    pub fn set_memory_budget(&self, bytes: impl Into<Option<usize>>) {
        self.0.set_budget(bytes.into().unwrap_or(usize::MAX));
    }

    /// Keeps this many bytes of the budget for [`High`](Priority::High) work, and for what that waits for. Other work
    /// fails at the budget less the reserve. It overrides `CONSORT_MEMORY_RESERVE`, and does nothing without a budget.
    pub fn set_memory_reserve(&self, bytes: usize) {
        self.0.set_reserve(bytes);
    }

    /// Whether the jobs of one priority take turns of 2 ms, so that a short one does not wait for all of a long one.
    /// Otherwise their work runs in the order in which it was queued. It is off at first, unless `CONSORT_TAKE_TURNS` is `on`.
    pub fn set_take_turns(&self, on: bool) {
        self.0.set_take_turns(on);
    }

    /// Sets how many messages, and how many bytes of incoming data, each priority may have queued before its senders
    /// are held back. It overrides `CONSORT_QUEUE_MESSAGES` and `CONSORT_QUEUE_BYTES`.
    pub fn set_queue_bounds(&self, messages: usize, bytes: usize) -> Result<()> {
        ensure!(messages > 0 && bytes > 0, Invalid, "a queue's bounds must be above 0, not {messages} and {bytes}");
        self.0.mailbox.set_limit(Load { messages, bytes });
        Ok(())
    }

    /// Whether the actor may skip operations whose results nobody can read, and join several into one kernel.
    /// It is on at first, unless `CONSORT_LOOK_AHEAD` is `off`. Turn it off to see each operation by itself in a trace.
    pub fn set_look_ahead(&self, on: bool) {
        self.0.set_look_ahead(on);
    }

    /// Has the actor give back the memory that it keeps for reuse now. It does so unasked after some seconds without
    /// work.
    pub fn trim(&self) {
        self.0.notify(Control::Trim);
    }

    /// Tells the engine that the tensors that are live now are likely to stay.
    pub(crate) fn note_long_lived(&self) {
        self.0.notify(Control::LongLived);
    }

    pub(super) fn barrier(&self, site: Site) -> Pending<Memory> {
        let scope = if context::caller().owner.is_job() { BarrierScope::Own } else { BarrierScope::All };
        self.question(None, site, |reply| Message::Barrier(scope, reply))
    }

    pub(crate) fn generator(&self) -> &'static Generator {
        &self.0.generator
    }

    /// Queues an instruction, whose outputs get their slots here, and returns those.
    #[inline(always)]
    pub(crate) fn submit(&self, mut instruction: Instruction, site: Site) -> Result<SmallVec<[Slot; 4]>> {
        let envelope = self.envelope(site);
        let validation = || Box::new(Validation { backtrace: Backtrace::capture(), outcome: None });
        let validation = instruction.op.checks_values().then(validation);
        let pressing = !instruction.op.is_elementwise() && instruction.outputs[0].meta.bytes >= COSTLY;
        let mut guard = self.enter(envelope.priority)?;
        let mut slots = SmallVec::new();
        for output in &mut instruction.outputs {
            output.slot = guard.new_slot();
            slots.push(output.slot);
        }
        envelope.post(guard, pressing, Message::Run(instruction, validation));
        Ok(slots)
    }

    /// Asks for a view's elements.
    pub(crate) fn read(&self, input: Operand, site: Site) -> Pending<HostBuffer> {
        self.question(None, site, |reply| Message::Read(input, reply))
    }

    /// Asks for the element of a view that has one.
    pub(crate) fn read_item(&self, input: Operand, site: Site) -> Pending<Item> {
        self.question(None, site, |reply| Message::ReadItem(input, reply))
    }

    /// Asks for the moment at which the hardware has computed a value, and all that is queued before it.
    pub(crate) fn timestamp(&self, input: Operand, site: Site) -> Pending<std::time::Instant> {
        self.question(None, site, |reply| Message::Timestamp(input, reply))
    }

    /// As [`read`](Self::read), for another actor to receive. It waits for room.
    pub(crate) fn send(&self, input: Operand, to: Device, site: Site) -> Result<Pending<Payload>> {
        self.export(input, Destination::Device(to), site).map(Pending)
    }

    /// As [`send`](Self::send), for a library's collective. See [`Destination::Library`].
    pub(crate) fn contribute(&self, input: Operand, is_sum: bool, site: Site) -> Result<Pending<Payload>> {
        self.export(input, Destination::Library { is_sum }, site).map(Pending)
    }

    pub(super) fn export(&self, input: Operand, to: Destination, site: Site) -> Result<Answer<Payload>> {
        let envelope = self.envelope(site);
        let (reply, cell) = reply::channel();
        let message = Message::Send(Box::new(Export { input, to, reply }));
        let guard = self.enter(envelope.priority)?;
        Ok(Answer::new(cell, self.0, envelope.post(guard, true, message)))
    }

    /// Queues a read or a barrier, however full the mailbox is. On an actor's thread it is refused, because a subscriber
    /// that reads at every event would feed itself for ever.
    pub(super) fn question<T>(
        &self,
        priority: Option<Priority>,
        site: Site,
        message: impl FnOnce(reply::Sender<Result<T>>) -> Message,
    ) -> Pending<T> {
        if let Err(refusal) = may_block() {
            return Pending::ready(Err(refusal));
        }
        let mut envelope = self.envelope(site);
        envelope.priority = priority.unwrap_or(envelope.priority);
        let (reply, cell) = reply::channel();
        let Origin { caller, queued_at, .. } = envelope.origin;
        let message = message(reply);
        if caller.owner.is_job() && !matches!(message, Message::Timestamp(..)) {
            self.0.ledger.lock().note_asked(caller.owner, queued_at);
        }
        let seq = match self.0.mailbox.enter(envelope.priority as usize, usize::MAX) {
            Some(guard) => envelope.post(guard, true, message),
            // It gets the loss as its answer, once the actor is gone.
            None => SeqNo::MAX,
        };
        Pending(Answer::new(cell, self.0, seq))
    }

    /// Makes a slot for data that is on its way. Since its sender was queued first, no cycle of waits can form.
    pub(crate) fn receive(&self, Pending(data): Pending<Payload>, spec: Spec, site: Site) -> Result<Slot> {
        // What goes straight from GPU to GPU takes no host memory. If it counted, a sum that is under way would keep
        // the rest of the backward pass from being queued. Whoever makes a promise bounds its memory.
        let is_direct = data.source().is_some_and(|(from, _)| devices::stays_on_gpus(from, self.device()));
        let queued_bytes = if is_direct || data.is_promised() { 0 } else { spec.bytes() };
        let envelope = self.envelope(site);
        let mut import = Box::new(Import { data, output: Target::new(0, &spec), queued_bytes });
        let mut guard = self.enter(envelope.priority)?;
        let slot = guard.new_slot();
        import.output.slot = slot;
        envelope.post(guard, spec.bytes() >= COSTLY, Message::Receive(import));
        Ok(slot)
    }

    #[inline(always)]
    fn envelope(&self, site: Site) -> Envelope {
        let (caller, priority) = context::sending_to(self.0);
        let trace = TraceContext::capture(caller.owner, context::job_name);
        let queued_at = if caller.owner.is_job() || trace.is_some() { now() } else { 0 };
        Envelope { origin: Origin { site, caller, queued_at, trace }, priority }
    }

    /// Takes the mailbox's lock, once it has room at this priority.
    #[inline(always)]
    fn enter(&self, priority: Priority) -> Result<Guard> {
        fork::check()?;
        self.0.mailbox.enter(priority as usize, 1).map_or_else(|| self.enter_crowded(priority), Ok)
    }

    #[cold]
    fn enter_crowded(&self, priority: Priority) -> Result<Guard> {
        let mailbox = &self.0.mailbox;
        let lane = priority as usize;
        while context::may_block_here() && self.loss().is_none() {
            // A cancelled job should return soon, so it waits only at the hard cap. Its operations are still queued,
            // because it may have shared their results.
            let has_ended = context::check().is_err();
            let calls = context::job().map_or(u64::MAX, |job| job.calls());
            let times = if has_ended { OVERSHOOT } else { self.0.queue_factor(calls) };
            if let Some(guard) = mailbox.enter(lane, times) {
                return Ok(guard);
            }
            match mailbox.room(lane, times) {
                Some(room) if has_ended => {
                    context::job().inspect(|job| job.cancel_queued());
                    pollster::block_on(room);
                }
                Some(room) => drop(context::block_on(async { Ok(room.await) })),
                None => {}
            }
        }
        context::note_crowded(self.0);
        mailbox.enter(lane, OVERSHOOT).ok_or_else(|| self.refusal(priority))
    }

    /// Why the mailbox takes no more. Until the caller has seen it, all of its operations share one error.
    fn refusal(&self, priority: Priority) -> Error {
        let device = self.device();
        let Load { messages, bytes } = self.0.mailbox.limit();
        let error = match self.loss() {
            Some(_) => self.0.life.loss_error(),
            None => error!(
                Overloaded,
                "{device} is overloaded: {OVERSHOOT} times its bound of {messages} messages or {bytes} bytes is queued \
                 at {priority} priority; await more often, or run fewer jobs at once"
            ),
        };
        unreported::unseen(context::caller().owner, device, error.kind()).unwrap_or(error)
    }

    #[inline]
    pub(crate) fn free(&self, slot: Slot) {
        if !fork::is_child() {
            self.0.mailbox.free(slot);
        }
    }

    pub(crate) fn name_parameter(&self, slot: Slot, path: ModulePath) {
        if !fork::is_child() {
            self.0.new_names.add(slot, path);
        }
    }

    /// The slot's error, if the actor has got far enough to know of one.
    pub(crate) fn failure(&self, slot: Slot) -> Option<Error> {
        self.0.failure(slot)
    }

    /// Why the device is lost, if it is known to be.
    pub(crate) fn loss(&self) -> Option<&'static Error> {
        self.0.life.loss()
    }

    /// Waits until the queue has room at this priority.
    pub(crate) async fn room(&self, priority: Priority) {
        self.0.room(priority, 0).await;
    }

    /// The messages that are queued or running.
    pub(crate) fn backlog(&self) -> usize {
        self.0.queued() + usize::from(self.0.gauges.current().is_some())
    }

    /// Comes when the device has been lost, and its work has failed.
    pub(crate) async fn until_lost(&self) -> Error {
        self.0.life.until_gone().await
    }

    /// Refuses to mix this client's tensors with another's.
    #[inline]
    pub(crate) fn require_same(&self, other: &Self) -> Result<()> {
        if self.is(other) {
            return Ok(());
        }
        let here = self.device();
        let there = other.device();
        ensure!(here == there, Device, "operands are on {here} and {there}; move one with `to`");
        match [self, other].into_iter().find(|client| client.loss().is_some()) {
            Some(old) => Err(old.0.life.loss_error()),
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

type Guard = MailboxGuard<'static, Task, Control>;

/// All of a task but its message.
struct Envelope {
    origin: Origin,
    priority: Priority,
}

impl Envelope {
    #[inline(always)]
    fn post(self, guard: Guard, pressing: bool, message: Message) -> SeqNo {
        let Self { origin, priority } = self;
        guard.post(priority as usize, message.bytes(), pressing, |seq| Task { message, origin, seq, priority })
    }
}
