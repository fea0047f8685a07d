//! Gives devices up, because they have stalled or the program is shutting down, so that nothing waits for ever.
//!
//! A stuck thread cannot be stopped. Instead its device is declared gone, which ends every wait for it.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use futures_lite::future::or;
use futures_timer::Delay;

use super::client::Client;
use super::control::Control;
use super::gauges::Memory;
use super::message::{BarrierScope, Message};
use super::pending::Pending;
use super::primitives::may_block;
use super::priority::Priority;
use super::registry;
use super::running::FOREVER;
use crate::error::{Site, ensure, error};
use crate::{Error, Result};

/// A limit is this many ticks. Counting ticks, not time, spares the devices of a process that has been suspended.
const TICKS: u32 = 4;

/// Watches some devices until it is dropped.
#[derive(Debug)]
pub(crate) struct Watchdog {
    _stop: Sender<()>,
}

impl Watchdog {
    /// A device has stalled if a message at `priority` takes over `limit`, not counting waits for other devices.
    pub(crate) fn start(clients: Vec<Client>, limit: Duration, priority: Priority) -> Result<Self> {
        ensure!(limit >= Duration::from_millis(1), Invalid, "the stall limit must be at least 1 ms, not {limit:?}");
        let (stop, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("watchdog".into()).spawn(move || {
            let mut pings: Vec<Option<(Pending<Memory>, u32)>> = clients.iter().map(|_| None).collect();
            while stopped.recv_timeout(limit / TICKS) == Err(RecvTimeoutError::Timeout) {
                for (client, last) in clients.iter().zip(&mut pings).filter(|(client, _)| !client.0.life.is_gone()) {
                    let (_, age) = match last.take().filter(|(ping, _)| !ping.0.has_come()) {
                        Some((ping, age)) => last.insert((ping, age.saturating_add(1))),
                        None => last.insert((client.ping(priority, BarrierScope::Ready), 0)),
                    };
                    if *age == TICKS {
                        let device = client.device();
                        client.give_up(error!(
                            DeviceLost,
                            "{device} is lost: it stalled for more than the limit of {limit:?}"
                        ));
                        tracing::warn!(%device, ?limit, "the device stalled, and is given up");
                    }
                }
            }
        });
        thread.map(|_| Self { _stop: stop }).map_err(|cause| error!(Engine, "cannot start the watchdog: {cause}"))
    }
}

impl Client {
    fn ping(&self, priority: Priority, scope: BarrierScope) -> Pending<Memory> {
        self.question(Some(priority), Site::here("ping"), |reply| Message::Barrier(scope, reply))
    }

    fn give_up(&self, cause: Error) {
        self.0.lose(cause);
        self.0.life.note_gone();
        registry::clients().iter().for_each(|other| other.0.mailbox.notify(Control::Recheck));
    }

    /// As [`shutdown`], for this device alone.
    pub fn shutdown(&self, within: Duration) -> Result<()> {
        may_block()?;
        pollster::block_on(self.shutdown_async(within))
    }

    /// As [`shutdown`](Self::shutdown), on any executor. If the future is dropped, the device stays open.
    pub async fn shutdown_async(&self, within: Duration) -> Result<()> {
        drain(vec![self.clone()], within).await
    }
}

/// Lets every device finish what has been queued so far, for no longer than `within`, and then closes them all.
///
/// Their memory is freed, and whatever still waits for them, or uses their tensors later, gets an error. [`reopen`]
/// starts one again. A program need not call this before it exits. Shut any [`Scheduler`] down first, or it will reopen
/// its devices.
///
/// # Errors
///
/// [`ErrorKind::Timeout`](crate::ErrorKind::Timeout), naming the devices whose work had to be dropped.
///
/// [`reopen`]: crate::reopen
/// [`Scheduler`]: crate::Scheduler
pub fn shutdown(within: Duration) -> Result<()> {
    may_block()?;
    pollster::block_on(shutdown_async(within))
}

/// As [`shutdown`], on any executor. If the future is dropped, the devices stay open.
pub async fn shutdown_async(within: Duration) -> Result<()> {
    drain(registry::clients(), within).await
}

async fn drain(clients: Vec<Client>, within: Duration) -> Result<()> {
    let mut barriers: Vec<_> = clients.iter().map(|client| client.ping(Priority::Normal, BarrierScope::All)).collect();
    let drained = async {
        for barrier in &mut barriers {
            drop(barrier.0.outcome().await);
        }
    };
    or(drained, Delay::new(within.min(FOREVER))).await;
    let late =
        clients.iter().zip(&barriers).filter(|(client, barrier)| !barrier.0.has_come() && client.loss().is_none());
    let late: Vec<String> = late.map(|(client, _)| client.device().to_string()).collect();
    clients.iter().for_each(|client| client.give_up(error!(DeviceLost, "{} has been shut down", client.device())));
    ensure!(late.is_empty(), Timeout, "work was still queued on {} after {within:?}, and was dropped", late.join(", "));
    Ok(())
}
