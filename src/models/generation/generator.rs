//! Generating text for many users at once.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_lite::Stream;
use parking_lot::Mutex;

use super::adapter::Adapter;
use super::affinity::RecentPrompts;
use super::continuation::Continuation;
use super::stepper::{Event, Request, TextStepper};
use super::{FinishReason, GenerationOptions, Piece};
use crate::models::errors::require;
use crate::models::{LanguageModel, Pretrained, Tokenizer};
use crate::nn::{PagedKvCache, PagedKvOptions, PagedKvStatus};
use crate::{
    DType, Device, Job, Result, Scheduler, SchedulerOptions, StepBatcher, StepBatching, StepStream, get_client,
};

/// The settings of a [`TextGenerator`], for each of its devices.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TextGeneratorOptions {
    sequences: usize,
    pub(super) prompt_tokens: Option<usize>,
    cache_bytes: usize,
    cache_dtype: Option<DType>,
}

impl Default for TextGeneratorOptions {
    fn default() -> Self {
        Self { sequences: 64, prompt_tokens: None, cache_bytes: 4usize.saturating_mul(1 << 30), cache_dtype: None }
    }
}

impl TextGeneratorOptions {
    /// The most texts in a step; 64, unless set. Others wait for those to end.
    pub fn sequences(self, sequences: usize) -> Self {
        Self { sequences, ..self }
    }

    /// The most tokens of prompts in a step, which bounds the pause in the other texts' streams. Unless set, it is 64 on
    /// the CPU and 512 elsewhere.
    pub fn prompt_tokens(self, prompt_tokens: usize) -> Self {
        Self { prompt_tokens: Some(prompt_tokens), ..self }
    }

    /// The most memory for keys and values; 4 GiB, unless set. Under a budget, they get at most half of what the weights leave.
    pub fn cache_bytes(self, cache_bytes: usize) -> Self {
        Self { cache_bytes, ..self }
    }

    /// What keys and values are stored as; the dtype that the model computes in, unless set.
    pub fn cache_dtype(self, dtype: DType) -> Self {
        Self { cache_dtype: Some(dtype), ..self }
    }

    pub(super) fn cache(&self, model: &LanguageModel) -> Result<PagedKvOptions> {
        let budget = get_client(model.device())?.status().budget_bytes;
        let share_of_budget = budget.map_or(usize::MAX, |budget| budget.saturating_sub(model.bytes()) / 2);
        let options = model.paged_options().max_bytes(self.cache_bytes.min(share_of_budget));
        Ok(self.cache_dtype.map_or(options, |dtype| options.dtype(dtype)))
    }
}

/// Generates text for many users at once, on a pool of devices. Cheap to clone.
///
/// Texts join and leave the batch between tokens, share the cache of a common start, and keep their own priorities and
/// timeouts. If a device is lost, its texts go on elsewhere.
///
/// ```no_run
/// use consort::models::{Chat, Pretrained, TextGenerator};
/// use consort::{Device, Job};
///
/// # pollster::block_on(async {
/// let pretrained = Pretrained::find("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let generator = TextGenerator::start(&pretrained, &[Device::default()]).await?;
/// let prompt = generator.tokenizer().encode_prompt(&Chat::new().user("What is the capital of France?"))?;
/// let mut pieces = generator.generate(&Job::new(), &prompt.ids, &pretrained.generation_options()?)?;
/// while let Some(piece) = pieces.next().await {
///     print!("{}", piece?.text);
/// }
/// # Ok::<(), consort::Error>(())
/// # }).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct TextGenerator(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pool: Scheduler<LanguageModel>,
    batcher: StepBatcher<LanguageModel, Request, Event>,
    tokenizer: Tokenizer,
    context: usize,
    vocabulary: usize,
    adapter: Mutex<Option<Arc<Adapter>>>,
    adapters: AtomicU32,
    recent: Mutex<RecentPrompts>,
    caches: Vec<(Device, Arc<Mutex<PagedKvStatus>>)>,
}

impl TextGenerator {
    /// Loads a model on each device. Its tokenizer is [for users' text](Tokenizer::for_user_text).
    pub async fn start(pretrained: &Pretrained, devices: &[Device]) -> Result<Self> {
        let tokenizer = pretrained.tokenizer()?.for_user_text();
        let pretrained = pretrained.clone();
        let pool = SchedulerOptions::new(devices).start_async(move |device| pretrained.load(device)).await?;
        Self::from_scheduler(&pool, &tokenizer, TextGeneratorOptions::default()).await
    }

    /// Uses the models of a pool of your own, whose other jobs share their weights.
    ///
    /// # Errors
    ///
    /// If an option is out of its range, or no device works.
    pub async fn from_scheduler(
        pool: &Scheduler<LanguageModel>,
        tokenizer: &Tokenizer,
        options: TextGeneratorOptions,
    ) -> Result<Self> {
        require!(options.prompt_tokens != Some(0), "a step must have room for at least one token of a prompt");
        let limits = pool.run(&Job::new().name("inspecting a replica"), async |model| {
            let cache = options.cache(&model)?;
            PagedKvCache::new(cache, model.device())?;
            Ok((model.context().min(cache.max_tokens()), model.vocabulary()))
        });
        let (context, vocabulary) = limits.await?;
        let caches: Vec<_> = pool.status().iter().map(|replica| (replica.device, Arc::default())).collect();
        let statuses = caches.clone();
        // A text has few enough tokens to keep them all for a slow reader, and it then frees its cache sooner.
        let batching = StepBatching::new(options.sequences).unread_items(usize::MAX);
        let batcher = pool.step_batcher(batching, move |model| {
            require!(
                LanguageModel::device(&model) == model.device(),
                "the replica for {} is on another device",
                model.device()
            );
            let (_, status) = statuses.iter().find(|(device, _)| *device == model.device()).expect("it is the pool's");
            TextStepper::new(&model, &options, Arc::clone(status))
        })?;
        Ok(Self(Arc::new(Shared {
            pool: pool.clone(),
            batcher,
            tokenizer: tokenizer.clone(),
            context,
            vocabulary,
            adapter: Mutex::default(),
            adapters: AtomicU32::default(),
            recent: Mutex::default(),
            caches,
        })))
    }

    /// Continues a prompt, as a request with the job's priority and timeout.
    ///
    /// # Errors
    ///
    /// If the prompt is empty or has an unknown token, an option is not possible, or the prompt and the new tokens would
    /// pass the [`context`](Self::context).
    pub fn generate(&self, job: &Job, prompt: &[u32], options: &GenerationOptions) -> Result<PieceStream> {
        let Shared { batcher, tokenizer, context, vocabulary, adapter, recent, .. } = &*self.0;
        super::require_known(prompt, *vocabulary)?;
        let continuation = Continuation::new(tokenizer, prompt, options, *context, *vocabulary)?;
        let finish = continuation.finish;
        let (device, home) = recent.lock().record(prompt);
        let request = Request::new(continuation, adapter.lock().clone(), home);
        let events = finish.is_none().then(|| match device {
            Some(device) => batcher.submit_near(job, request, device),
            None => batcher.submit(job, request),
        });
        Ok(PieceStream { events, finish, shared: None })
    }

    /// Has later requests use the LoRA adapter of this model, or none. Those that have been made keep theirs. It copies only
    /// the adapter, which it waits for, so the model can go on training.
    ///
    /// # Errors
    ///
    /// If the model has no adapter, or that is not finite or does not fit. Nothing changes then.
    pub fn set_adapter(&self, model: Option<&LanguageModel>) -> Result<()> {
        let version = self.0.adapters.fetch_add(1, Relaxed) + 1;
        let adapter = model.map(|model| Adapter::of(model, version)).transpose()?;
        if let Some(adapter) = &adapter {
            let job = Job::new().priority(Job::current().map(|job| job.priority()).unwrap_or_default());
            self.0.pool.run_blocking(&job, |base| adapter.on(&base))?;
        }
        *self.0.adapter.lock() = adapter.map(Arc::new);
        Ok(())
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.tokenizer
    }

    /// The most tokens that a text may have: the model's limit, or the cache's if that is less.
    pub fn context(&self) -> usize {
        self.0.context
    }

    /// The pool, for its status, for shutting it down, or for other jobs on the same weights.
    pub fn scheduler(&self) -> &Scheduler<LanguageModel> {
        &self.0.pool
    }

    /// What each device's cache held after its last step, or at most a second ago.
    pub fn caches(&self) -> Vec<(Device, PagedKvStatus)> {
        self.0.caches.iter().map(|(device, status)| (*device, *status.lock())).collect()
    }
}

/// The pieces of one text, from [`TextGenerator::generate`], as a `Stream` for any executor. An error is the last item.
///
/// The text joins the batch when this is first polled. Dropping this frees its work and its cache before the next step.
#[derive(Debug)]
#[must_use = "nothing is generated until the pieces are asked for"]
pub struct PieceStream {
    /// `None` if no token was asked for.
    events: Option<StepStream<Event>>,
    finish: Option<FinishReason>,
    shared: Option<usize>,
}

impl PieceStream {
    /// The next piece. Dropping the future loses none.
    pub async fn next(&mut self) -> Option<Result<Piece>> {
        futures_lite::StreamExt::next(self).await
    }

    /// As [`next`](Self::next), waiting on this thread.
    pub fn next_blocking(&mut self) -> Option<Result<Piece>> {
        let event = self.events.as_mut()?.next_blocking()?;
        Some(event.map(|event| self.note(event)))
    }

    /// Why it has ended, once it has given its last piece.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish
    }

    /// How many of the prompt's tokens were in the cache already, once it has given its first piece.
    pub fn cached_tokens(&self) -> usize {
        self.shared.unwrap_or(0)
    }

    fn note(&mut self, Event { piece, finish, shared }: Event) -> Piece {
        self.finish = finish;
        self.shared.get_or_insert(shared);
        piece
    }
}

impl Stream for PieceStream {
    type Item = Result<Piece>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Piece>>> {
        let Some(events) = &mut self.events else { return Poll::Ready(None) };
        Pin::new(events).poll_next(context).map_ok(|event| self.note(event))
    }
}
