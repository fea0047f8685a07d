//! One device's steps of generation: passes of the model over a paged cache, and what happens when memory is short.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::adapter::Adapter;
use super::affinity::Home;
use super::allowance::Allowance;
use super::continuation::Continuation;
use super::{FinishReason, Piece, TextGeneratorOptions};
use crate::models::LanguageModel;
use crate::nn::{KvSequence, PagedKvCache, PagedKvStatus};
use crate::{ActiveRequest, DType, Device, Elements, Error, ErrorKind, Job, Priority, Result, Stepper};

/// How often the cache is trimmed.
const TRIM_INTERVAL: Duration = Duration::from_secs(5);
/// An idle device keeps so many recent tokens, or its last text if that is longer; and none after [`FORGET_AFTER`].
const IDLE_TOKENS: usize = 2048;
const FORGET_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub(super) struct Request {
    continuation: Continuation,
    prompt_length: usize,
    adapter: Option<Arc<Adapter>>,
    /// On the device that the request is on, once it has begun there.
    sequence: Option<KvSequence>,
    /// How many tokens the model has read for it.
    computed: usize,
    /// The cache has been cleared to make room for it, and it has had no token since.
    has_cleared_cache: bool,
    /// Where the generator looks for the device that has this prompt.
    home: Home,
}

impl Request {
    pub(super) fn new(continuation: Continuation, adapter: Option<Arc<Adapter>>, home: Home) -> Self {
        Self {
            prompt_length: continuation.tokens().len(),
            continuation,
            adapter,
            sequence: None,
            computed: 0,
            has_cleared_cache: false,
            home,
        }
    }

    fn version(&self) -> u32 {
        self.adapter.as_ref().map_or(0, |adapter| adapter.version)
    }

    fn pending(&self) -> usize {
        self.sequence.as_ref().map_or(0, KvSequence::pending)
    }
}

/// A new token, and how its text stands.
#[derive(Debug)]
pub(super) struct Event {
    pub piece: Piece,
    pub finish: Option<FinishReason>,
    /// How many of the text's earlier tokens the model has not had to read.
    pub shared: usize,
}

type Active = ActiveRequest<Request, Event>;

/// What a pass of the model has done for one request.
enum Progress {
    Read(usize),
    Failed(Error),
}

pub(super) struct TextStepper {
    base: LanguageModel,
    /// The model with each adapter that is in use.
    adapted: Vec<(Weak<Adapter>, LanguageModel)>,
    cache: PagedKvCache,
    status: Arc<Mutex<PagedKvStatus>>,
    prompt_tokens: usize,
    /// The most tokens in a pass. It is halved when one runs out of memory, and then grows back.
    most_tokens: usize,
    last_trim: Instant,
    last_length: usize,
}

impl TextStepper {
    pub(super) fn new(
        model: &LanguageModel,
        options: &TextGeneratorOptions,
        status: Arc<Mutex<PagedKvStatus>>,
    ) -> Result<Self> {
        let device = model.device();
        *status.lock() = PagedKvStatus::default();
        Ok(Self {
            base: model.for_inference(),
            adapted: Vec::new(),
            cache: PagedKvCache::new(options.cache(model)?, device)?,
            status,
            prompt_tokens: options.prompt_tokens.unwrap_or(if matches!(device, Device::Cpu(_)) { 64 } else { 512 }),
            most_tokens: usize::MAX,
            last_trim: Instant::now(),
            last_length: 0,
        })
    }

    /// Where the model with an adapter is among the adapted ones. It is made on first use.
    fn adapt(&mut self, adapter: &Arc<Adapter>) -> Result<usize> {
        if let Some(known) = self.adapted.iter().position(|(own, _)| own.as_ptr() == Arc::as_ptr(adapter)) {
            return Ok(known);
        }
        self.adapted.push((Arc::downgrade(adapter), adapter.on(&self.base)?));
        Ok(self.adapted.len() - 1)
    }

    /// Has the model read as many tokens as the allowance has room for. Gives each request's progress, and the scores for
    /// those that have read all their tokens.
    fn compute(
        &mut self,
        requests: &[&mut Active],
        allowance: &mut Allowance,
    ) -> Result<(Vec<Progress>, Option<Elements<f32>>)> {
        let adapted = requests[0].adapter.as_ref().map(|adapter| self.adapt(adapter)).transpose()?;
        let model = adapted.map_or(&self.base, |number| &self.adapted[number].1);
        let mut step = self.cache.step();
        let mut progress = Vec::new();
        let mut prompt_lengths = Vec::new();
        let mut last_rows = Vec::new();
        for request in requests {
            let sequence = request.sequence.as_ref().expect("it has begun");
            let claim = allowance.claim_of(request.priority(), sequence.pending());
            match step.add(sequence, allowance.room_for(claim)) {
                Ok(read) => {
                    allowance.spend(claim, read);
                    prompt_lengths.extend(std::iter::repeat_n(request.prompt_length, read));
                    last_rows.extend((read > 0 && read == sequence.pending()).then(|| allowance.spent - 1));
                    progress.push(Progress::Read(read));
                }
                Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
                Err(error) => progress.push(Progress::Failed(error)),
            }
        }
        if allowance.spent == 0 {
            return Ok((progress, None));
        }
        let scores = model.paged_logits(&mut step, &prompt_lengths, &last_rows).cast(DType::F32).read::<f32>()?;
        step.commit()?;
        Ok((progress, Some(scores)))
    }

    /// Runs the model once, for requests that have the same adapter.
    fn pass(&mut self, requests: &mut [&mut Active], step_priority: Priority) -> Result<()> {
        let wanted = requests.iter().map(|request| (request.priority(), request.pending()));
        let mut allowance = Allowance::new(step_priority, self.prompt_tokens, self.most_tokens, wanted);
        // A job of its own keeps its failures from the requests of other passes.
        let job = Job::new().name("generation").priority(step_priority);
        let mut computed = None;
        let outcome =
            job.run_blocking(|| self.compute(requests, &mut allowance).map(|results| computed = Some(results)));
        // Tokens that have been committed are not read again, so their scores are used even if the job had another failure.
        let Some((progress, scores)) = computed else {
            return outcome.or_else(|error| self.recover(requests, step_priority, allowance.spent, error));
        };
        self.most_tokens = self.most_tokens.saturating_add(1);
        let device = self.base.device();
        let mut rows = scores.as_deref().unwrap_or_default().chunks(self.base.vocabulary());
        let mut own_scores = Vec::new();
        for (request, progress) in requests.iter_mut().zip(progress) {
            match progress {
                Progress::Failed(error) => request.fail(error),
                Progress::Read(read) => {
                    request.computed += read;
                    if read > 0 && request.pending() == 0 {
                        request.has_cleared_cache = false;
                        self.last_length = request.continuation.tokens().len();
                        rows.next().expect("each request that has read all has scores").clone_into(&mut own_scores);
                        Self::answer(request, &mut own_scores, device)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Chooses a request's next token. Only the loss of the device is an error for the others too.
    fn answer(request: &mut Active, scores: &mut [f32], device: Device) -> Result<()> {
        let _entered = request.span().clone().entered();
        let shared = request.continuation.tokens().len().saturating_sub(request.computed);
        match request.continuation.advance(scores, device) {
            Ok(piece) => {
                request.sequence.as_mut().expect("it has begun").extend(&[piece.token]);
                let finish = request.continuation.finish;
                request.send(Event { piece, finish, shared });
                if finish.is_some() {
                    request.finish();
                }
            }
            Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
            Err(error) => request.fail(error),
        }
        Ok(())
    }

    /// After a pass of so many tokens has failed. None of them was committed, so a smaller pass can read them later.
    fn recover(
        &mut self,
        requests: &mut [&mut Active],
        step_priority: Priority,
        tokens: usize,
        error: Error,
    ) -> Result<()> {
        match error.kind() {
            ErrorKind::DeviceLost => return Err(error),
            // They try again when the more urgent requests have ended.
            ErrorKind::OutOfMemory if requests[0].priority() < step_priority => {}
            ErrorKind::OutOfMemory if tokens > 1 => self.most_tokens = tokens / 2,
            ErrorKind::OutOfMemory if !std::mem::replace(&mut requests[0].has_cleared_cache, true) => {
                self.cache.clear()
            }
            ErrorKind::OutOfMemory => requests[0].fail(error),
            _ => requests.iter_mut().for_each(|request| request.fail(error.clone())),
        }
        Ok(())
    }

    /// Gives back the memory that a burst of requests has left, and publishes the cache's status.
    fn tidy(&mut self, retained_tokens: usize) {
        self.adapted.retain(|(adapter, _)| adapter.strong_count() > 0);
        if self.last_trim.elapsed() >= TRIM_INTERVAL {
            self.last_trim = Instant::now();
            let job = Job::new()
                .name("trimming the cache")
                .priority(Job::current().map(|job| job.priority()).unwrap_or_default());
            if let Err(error) = job.run_blocking(|| self.cache.trim(retained_tokens)) {
                tracing::warn!(%error, "the cache of keys and values keeps its size");
            }
        }
        *self.status.lock() = self.cache.status();
    }
}

impl Stepper for TextStepper {
    type Request = Request;
    type Item = Event;

    fn step(&mut self, batch: &mut [Active]) -> Result<()> {
        for request in batch.iter_mut().filter(|request| request.sequence.is_none()) {
            let namespace =
                u64::from(request.version()) << 32 | self.base.stretched_length(request.prompt_length) as u64;
            request.sequence = Some(self.cache.sequence(request.continuation.tokens(), request.priority(), namespace));
            *request.home.lock() = Some(self.base.device());
        }
        let priority = batch[0].priority();
        let mut rest: Vec<&mut Active> = batch.iter_mut().collect();
        while let Some(version) = rest.first().map(|request| request.version()) {
            let mut alike: Vec<_> = rest.extract_if(.., |request| request.version() == version).collect();
            self.pass(&mut alike, priority)?;
        }
        self.tidy(usize::MAX);
        Ok(())
    }

    fn idle(&mut self, since: Duration) -> Result<()> {
        self.most_tokens = usize::MAX;
        self.tidy(match since {
            _ if since >= FORGET_AFTER => 0,
            _ if since >= TRIM_INTERVAL => IDLE_TOKENS.max(self.last_length),
            _ => usize::MAX,
        });
        Ok(())
    }

    /// The model reads the text so far again, and the request goes on.
    fn prepare_to_move(request: &mut Request) -> bool {
        request.sequence = None;
        true
    }
}
