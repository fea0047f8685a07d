//! Accepts connections, bounds their number, and drops those whose clients have stopped sending or reading.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::{Extension, Router};
use futures_lite::future::or;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tower_layer::Layer;

use super::ModelKind;
use super::routes::Service;

/// When there is no room for a new connection, one that has waited this long for its client makes way.
const LEAST_IDLE: Duration = Duration::from_millis(250);
/// Once the server is stopping, it waits no longer than this for a client.
const LAST_IDLE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(10);
const FULL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Whether a connection is waiting for its client, and since when.
pub(super) struct Activity(Mutex<State>);

struct State {
    progress: Instant,
    /// The server is working on an answer.
    is_busy: bool,
    /// The client has not read what was sent.
    is_blocked: bool,
}

/// Keeps a connection from counting as idle, for as long as its client reads.
pub(super) struct Busy(Arc<Activity>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.note_progress();
        self.0.0.lock().is_busy = false;
    }
}

impl Activity {
    pub(super) fn note_progress(&self) {
        self.0.lock().progress = Instant::now();
    }

    pub(super) fn busy(self: &Arc<Self>) -> Busy {
        self.0.lock().is_busy = true;
        Busy(self.clone())
    }

    fn note_write<T>(&self, outcome: Poll<T>) -> Poll<T> {
        let mut state = self.0.lock();
        if outcome.is_ready() || !state.is_blocked {
            state.progress = Instant::now();
        }
        state.is_blocked = outcome.is_pending();
        outcome
    }

    /// How long it has waited for its client, if it does.
    fn waited(&self) -> Option<Duration> {
        let state = self.0.lock();
        (!state.is_busy || state.is_blocked).then(|| state.progress.elapsed())
    }
}

/// A socket that notes whether its writes get through. Reads are no progress, or headers could trickle in for ever.
struct Watched(TcpStream, Arc<Activity>);

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.0).poll_write_vectored(context, parts);
        self.1.note_write(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper misses the end of a connection if anything has followed the request. It flushes whenever it is woken.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let is_busy = self.1.0.lock().is_busy;
        if is_busy && let Poll::Ready(Ok(0) | Err(_)) = self.0.poll_peek(context, &mut ReadBuf::new(&mut [0])) {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

/// Dropping it closes the connection.
struct Connection {
    activity: Arc<Activity>,
    task: JoinHandle<()>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// How many connections the process has descriptors for, beside the files of a model that is loaded again.
fn descriptor_limit() -> usize {
    std::cfg_select! {
        unix => {{
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(usize::MAX);
            limit - (limit / 4).min(128)
        }}
        _ => { usize::MAX }
    }
}

/// Returns once `stop` has come and the requests in progress have ended.
pub(super) async fn serve(listener: TcpListener, router: Router, service: &Service, stop: impl Future<Output = ()>) {
    let options = &service.options;
    let most = options.connections.min(descriptor_limit());
    let (stopping, is_stopping) = watch::channel(false);
    let mut open = Vec::new();
    let accept = async {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // Descriptors have run out, or the client has gone already.
                drop_idlest(&mut open).await;
                sleep(RETRY).await;
                continue;
            };
            if !make_room(&mut open, most).await {
                drop(socket.into_std().and_then(|mut socket| io::Write::write(&mut socket, FULL)));
                continue;
            }
            drop(socket.set_nodelay(true));
            let activity =
                Arc::new(Activity(State { progress: Instant::now(), is_busy: false, is_blocked: false }.into()));
            let socket = Watched(socket, activity.clone());
            let task = tokio::spawn(answer(socket, router.clone(), options.idle_timeout, is_stopping.clone()));
            open.push(Connection { activity, task });
        }
    };
    or(stop, accept).await;
    drop((listener, is_stopping));
    stopping.send_replace(true);
    let longest = options.timeout_of(ModelKind::Generation) + Duration::from_secs(1);
    drop(timeout(longest, stopping.closed()).await);
}

/// Returns false if no connection is idle.
async fn make_room(open: &mut Vec<Connection>, most: usize) -> bool {
    let start = Instant::now();
    loop {
        open.retain(|connection| !connection.task.is_finished());
        if open.len() < most || drop_idlest(open).await {
            return true;
        }
        if start.elapsed() > LEAST_IDLE || open.iter().all(|connection| connection.activity.waited().is_none()) {
            return false;
        }
        sleep(RETRY).await;
    }
}

/// Closes the connection that has waited longest for its client, and returns whether there was one.
async fn drop_idlest(open: &mut Vec<Connection>) -> bool {
    let waits =
        open.iter().enumerate().filter_map(|(number, connection)| Some((connection.activity.waited()?, number)));
    let Some((_, number)) = waits.max().filter(|&(waited, _)| waited >= LEAST_IDLE) else { return false };
    let mut idlest = open.swap_remove(number);
    idlest.task.abort();
    drop((&mut idlest.task).await);
    true
}

/// If the client disconnects, hyper drops the future or the stream of its answer, and that cancels the work.
async fn answer(socket: Watched, router: Router, idle_timeout: Duration, mut is_stopping: watch::Receiver<bool>) {
    let activity = socket.1.clone();
    let service = TowerToHyperService::new(Extension(activity.clone()).layer(router));
    let mut connection =
        pin!(hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    let until_idle = async |limit: Duration| {
        while let Some(left) = limit.checked_sub(activity.waited().unwrap_or_default()) {
            sleep(left).await;
        }
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = until_idle(idle_timeout) => return,
        _ = is_stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    or(async { drop(connection.await) }, until_idle(idle_timeout.min(LAST_IDLE))).await;
}
