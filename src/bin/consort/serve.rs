//! `consort serve`: chat, completions, embeddings, reranking and classification over HTTP.

use std::io::{Write, stderr, stdout};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use consort::profile::Profiler;
use consort::serve::{ServedModel, Server, ServerOptions, stop_signal};
use consort::{DType, Device, Priority, Scheme, get_client};

use crate::Outcome;
use crate::overwriting::require_other_file;

const KEY_VARIABLE: &str = "CONSORT_API_KEY";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Names on the Hugging Face hub, folders or GGUF files: language models, embedding models, cross-encoders and classifiers.
    /// An embedding model may be an ONNX file.
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    /// The address to listen on.
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The port, or 0 for any that is free.
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// Requests must bear this key. Other users can see a command line, so prefer the variable CONSORT_API_KEY.
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Option<String>,
    /// The devices, each of which gets a copy of every model.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "auto")]
    devices: Vec<Device>,
    /// Each model's priority, for the requests that name none: low, normal or high [default: normal]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',')]
    priorities: Vec<Priority>,
    /// Compute in f32, bf16 or f16.
    #[arg(long, default_value = "f32")]
    dtype: DType,
    /// Quantize the weights first: q8_0, q4_0, nvfp4, int4-b32-f16 and so on.
    #[arg(long, value_name = "SCHEME")]
    quant: Option<Scheme>,
    /// Store keys and values in f32, bf16 or f16 [default: as --dtype]
    #[arg(long, value_name = "DTYPE")]
    cache_dtype: Option<DType>,
    /// The most memory for a language model's keys and values on each device [default: 4GiB]
    #[arg(long, value_name = "SIZE")]
    cache_size: Option<ByteSize>,
    /// The most texts that a device generates at once.
    #[arg(long, value_name = "N", default_value_t = 64)]
    sequences: usize,
    /// The most tokens of prompts that are read between two tokens of other texts [default: 64 on the CPU, else 512]
    #[arg(long, value_name = "N")]
    prompt_tokens: Option<usize>,
    /// How many requests of each priority may be in progress. More are answered with 503.
    #[arg(long, value_name = "N", default_value_t = 256)]
    capacity: usize,
    /// The most requests in a batch to embed, rerank or classify. A request of many texts counts once for each part of
    /// about 256 tokens.
    #[arg(long, value_name = "N", default_value_t = 16)]
    batch_size: usize,
    /// How long such a request may wait for others to join its batch. Without waiting, batches still grow with the load.
    #[arg(long, value_name = "MS", default_value_t = 0)]
    batch_delay_ms: u64,
    /// The seconds that a request may take [default: 120, and 600 for generation]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u64>,
    /// The most open connections. At the limit, the one that has been idle longest makes way.
    #[arg(long, value_name = "N", default_value_t = 1024)]
    connections: usize,
    /// The seconds after which a connection is dropped whose client neither sends nor reads.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    idle_timeout: u64,
    /// Take token ids as input, which must be the model's own.
    #[arg(long)]
    token_ids: bool,
    /// Let a special token that a request spells out become that token. Use it only if you trust all their text.
    #[arg(long)]
    special_tokens: bool,
    /// Record what the devices do, for `consort profile` or Perfetto. The file is written at the end.
    #[arg(long, value_name = "FILE")]
    pub(crate) trace: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) flight: crate::flight::Options,
    /// Rehearses recovery: loses the first device after this many seconds.
    #[cfg(feature = "fault-injection")]
    #[arg(long, value_name = "SECONDS")]
    lose_device_after: Option<u64>,
}

impl Options {
    /// Refuses a trace that would replace a model.
    pub(crate) fn require_distinct(&self) -> Outcome {
        let Some(trace) = &self.trace else { return Ok(()) };
        require_other_file("--trace", trace, &self.models)
    }

    fn models(&self) -> Outcome<Vec<ServedModel>> {
        let count = self.models.len();
        if ![0, count].contains(&self.priorities.len()) {
            return Err(format!("--priorities must list one priority for each of the {count} models").into());
        }
        let mut models: Vec<ServedModel> = self.models.iter().map(ServedModel::new).collect();
        models.iter_mut().zip(&self.priorities).for_each(|(model, &priority)| model.priority = priority);
        Ok(models)
    }

    fn server(&self) -> Outcome<ServerOptions> {
        let mut options = ServerOptions::default();
        let key =
            self.api_key.clone().or_else(|| std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into()));
        options.api_key = key.map(|key| key.parse()).transpose()?;
        options.host = self.host;
        options.port = self.port;
        options.devices = self.devices.clone();
        options.dtype = self.dtype;
        options.quantize = self.quant;
        options.generation = options.generation.sequences(self.sequences);
        if let Some(dtype) = self.cache_dtype {
            options.generation = options.generation.cache_dtype(dtype);
        }
        if let Some(size) = self.cache_size {
            options.generation = options.generation.cache_bytes(size.as_u64().try_into()?);
        }
        if let Some(tokens) = self.prompt_tokens {
            options.generation = options.generation.prompt_tokens(tokens);
        }
        options.capacity = self.capacity;
        options.batch_size = self.batch_size;
        options.batch_delay = Duration::from_millis(self.batch_delay_ms);
        options.timeout = self.timeout.map(Duration::from_secs);
        options.connections = self.connections;
        options.idle_timeout = Duration::from_secs(self.idle_timeout);
        options.accept_token_ids = self.token_ids;
        options.parse_special_tokens = self.special_tokens;
        Ok(options)
    }
}

/// Under a budget, keeps a quarter of what the models leave for `High` requests, unless a reserve has been set.
fn reserve_memory(device: Device) -> Outcome {
    let client = get_client(device)?;
    let status = client.status();
    if let Some(budget) = status.budget_bytes.filter(|_| status.reserve_bytes == 0) {
        client.set_memory_reserve(budget.saturating_sub(status.live_bytes) / 4);
    }
    Ok(())
}

pub(crate) fn run(options: &Options, profiler: &Profiler) -> Outcome {
    let models = options.models()?;
    let settings = options.server()?;
    if settings.api_key.is_none() && !options.host.is_loopback() {
        writeln!(stderr(), "warning: anyone who can reach {} can use the server; set {KEY_VARIABLE}", options.host)?;
    }
    // One thread is enough for HTTP, and leaves the other cores to the devices.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let server = runtime.block_on(Server::start(&models, settings))?;
    options.devices.iter().try_for_each(|&device| reserve_memory(device))?;
    let _recorder = options.flight.start(profiler, 0)?;
    #[cfg(feature = "fault-injection")]
    if let (Some(seconds), device) = (options.lose_device_after, options.devices[0]) {
        runtime.spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let _fault = consort::faults::Fault::lose_device().times(1).inject(device);
            std::future::pending::<()>().await;
        });
    }
    runtime.block_on(async {
        let stop = stop_signal()?;
        let first = stop_signal()?;
        writeln!(stdout(), "listening on http://{}", server.address())?;
        // A second signal does not wait for the requests in progress.
        tokio::select! {
            () = server.run(stop) => Ok(()),
            outcome = async { first.await; stop_signal()?.await; Ok(()) } => outcome,
        }
    })
}
