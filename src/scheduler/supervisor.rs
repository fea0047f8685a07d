//! A thread for each device of a pool, which builds its replica, and builds it again whenever the device is lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use futures_timer::Delay;

use super::pool::Pool;
use crate::actors::{Watchdog, reply};
use crate::error::{catch_panic, error};
use crate::{Client, Device, Job, Priority, Result, reopen, sync_all};

/// The pause before a device is reopened doubles with each failure, between these. It starts again from the first
/// once the device has worked for as long as the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(30)];

type Build<S> = Arc<dyn Fn(Device) -> Result<S> + Send + Sync>;

/// Comes when every replica has been built once.
pub(super) async fn start<S: Send + Sync + 'static>(
    pool: &Arc<Pool<S>>,
    build: impl Fn(Device) -> Result<S> + Send + Sync + 'static,
) -> Result<()> {
    let (build, mut firsts): (Build<S>, _) = (Arc::new(build), Vec::new());
    for (index, &device) in pool.options.devices.iter().enumerate() {
        let (supervisor, (built, first)) =
            (Supervisor { pool: pool.clone(), build: build.clone(), index, device }, reply::channel());
        let thread = std::thread::Builder::new().name(format!("supervisor<{device}>")).spawn(|| supervisor.run(built));
        thread.map_err(|cause| error!(Engine, "cannot start a thread to supervise {device}: {cause}"))?;
        firsts.push(first);
    }
    for first in firsts {
        first.await.unwrap_or_else(|| Err(error!(Engine, "a supervisor ended before it had built its replica")))?;
    }
    Ok(())
}

struct Supervisor<S> {
    pool: Arc<Pool<S>>,
    build: Build<S>,
    index: usize,
    device: Device,
}

impl<S> Supervisor<S> {
    fn run(self, first: reply::Sender<Result<()>>) {
        let (device, mut pause, mut built) = (self.device, PAUSES[0], self.build());
        first.send(built.as_ref().map(drop).map_err(Clone::clone));
        loop {
            let since = Instant::now();
            let problem = match built {
                Ok((client, _watchdog)) => self.unless_stopped(client.until_lost()),
                Err(error) => Some(error),
            };
            let Some(problem) = problem else { break };
            tracing::warn!(%device, %problem, "a replica is out of the pool until it has been rebuilt");
            self.pool.install(self.index, Err(problem.to_string()));
            pause = if since.elapsed() > PAUSES[1] { PAUSES[0] } else { pause };
            if self.unless_stopped(Delay::new(pause)).is_none() {
                break;
            }
            (pause, built) = ((2 * pause).min(PAUSES[1]), self.build());
        }
        // A replica may have been installed since the pool dropped the others.
        self.pool.stop();
    }

    fn build(&self) -> Result<(Client, Watchdog)> {
        let client = reopen(self.device)?;
        let watchdog = Watchdog::start(vec![client.clone()], self.pool.options.stall_limit, Priority::High)?;
        let state = Job::new().name("building a replica").run_blocking(|| {
            let state = catch_panic("building a replica", || (self.build)(self.device))?;
            sync_all().map(|()| state)
        })?;
        client.note_long_lived();
        self.pool.install(self.index, Ok((client.clone(), Arc::new(state))));
        tracing::info!(device = %self.device, "a replica is ready");
        Ok((client, watchdog))
    }

    fn unless_stopped<T>(&self, event: impl Future<Output = T>) -> Option<T> {
        let stopped = async {
            self.pool.until_stopped().await;
            None
        };
        pollster::block_on(or(stopped, async { Some(event.await) }))
    }
}
