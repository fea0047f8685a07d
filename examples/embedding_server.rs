//! Serves sentence embeddings in the shape of OpenAI's API, from a pool of devices. It is `consort serve` for one
//! model, in a program of your own. See docs/serving.md.
//!
//!     cargo run --release --example embedding_server -- --port 8080 --devices cpu:0,cpu:1
//!     curl localhost:8080/v1/embeddings -H 'X-Priority: high' -d '{"input": ["a cat", "a dog"]}'

use std::io::{Write, stderr, stdout};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use clap::builder::RangedU64ValueParser as Whole;
use consort::Device;
use consort::profile::{Profiler, Recording};
use consort::serve::{ModelKind, ServedModel, Server, ServerOptions, stop_signal};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Serves sentence embeddings.
#[derive(Parser)]
struct Options {
    /// A model of sentence-transformers: its name on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "sentence-transformers/all-MiniLM-L6-v2")]
    model: String,
    /// The address to listen on. The server has no authentication.
    #[arg(long, default_value_t = Ipv4Addr::LOCALHOST.into())]
    host: IpAddr,
    /// The port, or 0 for any that is free.
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The devices, each of which gets a copy of the model.
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', default_value = "auto")]
    devices: Vec<Device>,
    /// How many requests of each priority may be in progress. More are answered with 503.
    #[arg(long, default_value_t = 256, value_parser = Whole::<usize>::new().range(1..=1 << 20))]
    capacity: usize,
    /// The most requests in a batch. A request of many texts counts once for each part of about 256 tokens.
    #[arg(long, default_value_t = 16, value_parser = Whole::<usize>::new().range(1..))]
    batch_size: usize,
    /// How long a request may wait for others to join its batch.
    #[arg(long, default_value_t = 2)]
    batch_delay_ms: u64,
    /// The seconds that a request may take, and that a shutdown waits for those in progress.
    #[arg(long, default_value_t = 120, value_parser = Whole::<u64>::new().range(1..=86_400))]
    timeout: u64,
    /// Take token ids as input, which must be the model's own.
    #[arg(long)]
    token_ids: bool,
    /// Record what the devices do, for `consort profile` or Perfetto. The file is written at the end.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Rehearses recovery: loses the first device after this many seconds.
    #[cfg(feature = "fault-injection")]
    #[arg(long, value_name = "SECONDS")]
    lose_device_after: Option<u64>,
}

async fn serve(options: Options) -> Outcome {
    let (profiler, log) = (
        Profiler::new(),
        tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(false).with_filter(LevelFilter::WARN),
    );
    tracing_subscriber::registry().with(log).with(profiler.layer()).init();
    let recording = options.trace.as_ref().map(|path| profiler.record_to(path)).transpose()?;

    let mut model = ServedModel::new(&options.model);
    model.kind = Some(ModelKind::Embedding);
    let mut settings = ServerOptions::default();
    settings.host = options.host;
    settings.port = options.port;
    settings.devices = options.devices.clone();
    settings.capacity = options.capacity;
    settings.connections = (4 * options.capacity).clamp(settings.connections, 1 << 20);
    settings.batch_size = options.batch_size;
    settings.batch_delay = Duration::from_millis(options.batch_delay_ms);
    settings.timeout = Some(Duration::from_secs(options.timeout));
    settings.accept_token_ids = options.token_ids;
    // A text gets the vector that sentence-transformers gives it, even if it spells out a special token.
    settings.parse_special_tokens = true;
    settings.ignore_unknown_parameters = true;
    let server = Server::start(&[model], settings).await?;

    #[cfg(feature = "fault-injection")]
    if let (Some(seconds), device) = (options.lose_device_after, options.devices[0]) {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let _fault = consort::faults::Fault::lose_device().times(1).inject(device);
            std::future::pending::<()>().await;
        });
    }

    let stop = stop_signal()?;
    writeln!(stdout(), "listening on http://{}", server.address())?;
    server.run(stop).await;
    Ok(recording.map_or(Ok(()), Recording::finish)?)
}

#[tokio::main]
async fn main() -> ExitCode {
    serve(Options::parse()).await.map_or_else(
        |error| {
            let _ = writeln!(stderr(), "error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
