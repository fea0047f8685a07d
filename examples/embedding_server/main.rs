//! Serves sentence embeddings in the shape of OpenAI's API, from a pool of devices. See docs/embedding.md.
//!
//!     cargo run --release --example embedding_server -- --port 8080 --devices cpu:0,cpu:1
//!     curl localhost:8080/v1/embeddings -H 'X-Priority: high' -d '{"input": ["a cat", "a dog"]}'

mod api;
mod metrics;
mod service;

use std::io::{Write, stderr, stdout};
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use api::Inputs;
use axum::serve::ListenerExt;
use clap::Parser;
use clap::builder::RangedU64ValueParser as Whole;
use consort::models::{Pretrained, TextEmbedder};
use consort::nn::Module;
use consort::profile::{Profiler, Recording};
use consort::{Device, Job, SchedulerOptions, WhenFull};
use service::{PIECES_AT_ONCE, Service};
use tokio::net::TcpListener;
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
    /// The most requests in a batch. A request counts once for every 256 tokens.
    #[arg(long, default_value_t = 16, value_parser = Whole::<usize>::new().range(1..))]
    batch_size: usize,
    /// How long a request may wait for others to join its batch.
    #[arg(long, default_value_t = 2)]
    batch_delay_ms: u64,
    /// The seconds that a request may take, and that a shutdown waits for those in progress.
    #[arg(long, default_value_t = 120, value_parser = Whole::<u64>::new().range(1..=86_400))]
    timeout: u64,
    /// Record what the devices do, for `consort profile` or Perfetto. The file is written at the end.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Rehearses recovery: loses the first device after this many seconds.
    #[cfg(feature = "fault-injection")]
    #[arg(long, value_name = "SECONDS")]
    lose_device_after: Option<u64>,
}

/// Catches Ctrl-C and SIGTERM from now on.
#[cfg(unix)]
fn stop_signal() -> Outcome<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Outcome<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}

async fn serve(options: Options) -> Outcome {
    let (profiler, log) = (
        Profiler::new(),
        tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(false).with_filter(LevelFilter::WARN),
    );
    tracing_subscriber::registry().with(log).with(profiler.layer()).init();
    let recording = options.trace.as_ref().map(|path| profiler.record_to(path)).transpose()?;
    let pretrained = Pretrained::find(&options.model)?;
    let tokenizer = pretrained.sentence_tokenizer(None)?;
    let vocabulary = pretrained.config().get("vocab_size")?;
    // Fetching the weights can take longer than a replica may take to start.
    pretrained.files().weights(Device::default())?;
    let pool =
        SchedulerOptions::new(&options.devices).capacity(options.capacity * PIECES_AT_ONCE).when_full(WhenFull::Refuse);
    let load = move |device| Ok(pretrained.load::<TextEmbedder>(device)?.normalized().detached());
    let pool = pool.start_async(load).await?;
    let dimensions = pool.run(&Job::new(), async |model| Ok(model.dimensions())).await?;
    let routes = Service::new(&options, Inputs { tokenizer, vocabulary, dimensions }, pool.clone())?.routes();

    #[cfg(feature = "fault-injection")]
    if let (Some(seconds), device) = (options.lose_device_after, options.devices[0]) {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let _fault = consort::faults::Fault::lose_device().times(1).inject(device);
            std::future::pending::<()>().await;
        });
    }

    let (host, port, stop) = (options.host, options.port, stop_signal()?);
    let listener = TcpListener::bind((host, port))
        .await
        .map_err(|cause| format!("cannot listen on {host}, port {port}: {cause}"))?;
    writeln!(stdout(), "listening on http://{}", listener.local_addr()?)?;
    let (drain, draining) = tokio::sync::oneshot::channel::<()>();
    let listener = listener.tap_io(|connection| drop(connection.set_nodelay(true)));
    let server = tokio::spawn(
        axum::serve(listener, routes).with_graceful_shutdown(async { drop(draining.await) }).into_future(),
    );

    stop.await;
    drop(drain);
    // Every request ends within the timeout. A client that never finishes its headers is not waited for.
    drop(tokio::time::timeout(Duration::from_secs(options.timeout + 1), server).await);
    drop(pool.shutdown_async(Duration::ZERO).await);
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
