//! An HTTP server for chat, completions, embeddings, reranking and classification. It follows OpenAI's and Cohere's APIs.
//!
//! It is `consort serve` as a library, and runs on tokio. It needs the cargo feature `serve`, which `cli` includes, and
//! uses only Consort's public API.
//!
//! ```no_run
//! use consort::serve::{ServedModel, Server, ServerOptions, stop_signal};
//!
//! #[tokio::main]
//! async fn main() -> consort::Result<()> {
//!     let models = [ServedModel::new("HuggingFaceTB/SmolLM2-135M-Instruct")];
//!     let server = Server::start(&models, ServerOptions::default()).await?;
//!     println!("listening on http://{}", server.address());
//!     server.run(stop_signal()?).await;
//!     Ok(())
//! }
//! ```

mod admission;
mod catalog;
mod choices;
mod classify;
mod completions;
mod connections;
mod embeddings;
mod encoder;
mod exported;
mod fields;
mod metrics;
mod options;
mod refusal;
mod rerank;
mod routes;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;

use self::catalog::Catalog;
pub use self::options::{ApiKey, ModelKind, ServedModel, ServerOptions};
use self::routes::Service;
use crate::models::TextGenerator;
use crate::{Error, ErrorKind, Result, get_client_async};

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// A server whose models are loaded, and which answers once it is [run](Self::run).
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    service: Arc<Service>,
}

impl Server {
    /// Opens the port, and loads each model on every device. With several models, the devices' jobs
    /// [take turns](crate::Client::set_take_turns) from then on. It must be called on a tokio runtime with I/O and time.
    ///
    /// # Errors
    ///
    /// If an option is out of its range, the port cannot be opened, or a model cannot be loaded or served.
    pub async fn start(models: &[ServedModel], options: ServerOptions) -> Result<Self> {
        options.check()?;
        let cannot_listen =
            |cause| invalid(format!("cannot listen on {}, port {}: {cause}", options.host, options.port));
        let listener = TcpListener::bind((options.host, options.port)).await.map_err(cannot_listen)?;
        let address = listener.local_addr().map_err(cannot_listen)?;
        let catalog = Catalog::load(models, &options).await?;
        for &device in options.devices.iter().filter(|_| models.len() > 1) {
            get_client_async(device).await?.set_take_turns(true);
        }
        Ok(Self { listener, address, service: Arc::new(Service::new(catalog, options)) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The generator of the language model with this name, to give it an adapter or to use it beside the routes.
    pub fn generator(&self, name: &str) -> Option<TextGenerator> {
        let served = self.service.catalog.writers.iter().find(|served| served.name == name)?;
        Some(served.model.generator.clone())
    }

    /// Answers requests until `stop` comes. It then finishes those in progress, and drops the models.
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { listener, service, .. } = self;
        connections::serve(listener, routes::router(service.clone()), &service, stop).await;
        service.catalog.shut_down().await;
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}

/// Catches Ctrl-C and, on Unix, SIGTERM from now on. The future is ready when the first of them arrives.
///
/// # Panics
///
/// If it is called outside a tokio runtime.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let uncaught = |cause| invalid(format!("cannot catch signals: {cause}"));
    std::cfg_select! {
        unix => {{
            use tokio::signal::unix::{SignalKind, signal};
            let mut interrupt = signal(SignalKind::interrupt()).map_err(uncaught)?;
            let mut terminate = signal(SignalKind::terminate()).map_err(uncaught)?;
            Ok(async move { _ = futures_lite::future::or(interrupt.recv(), terminate.recv()).await })
        }}
        _ => {{
            let mut interrupt = tokio::signal::windows::ctrl_c().map_err(uncaught)?;
            Ok(async move { _ = interrupt.recv().await })
        }}
    }
}
