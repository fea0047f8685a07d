//! Ctrl-C, SIGTERM and SIGHUP, as requests to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::Result;
use crate::error::error;

/// Lets a training loop finish its step and save before the process ends.
#[derive(Clone, Debug)]
pub struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    /// From now on, Ctrl-C, SIGTERM and SIGHUP only set this flag. A second Ctrl-C ends the process at once. Under
    /// `nohup`, SIGHUP stays ignored.
    pub fn catch() -> Result<Self> {
        let (signal, pressed) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        let register = || {
            flag::register_conditional_default(SIGINT, pressed.clone())?;
            flag::register(SIGINT, pressed.clone())?;
            [SIGINT, SIGTERM]
                .into_iter()
                .chain(hangup())
                .try_for_each(|number| flag::register_usize(number, signal.clone(), number as usize).map(drop))
        };
        register().map_err(|cause| error!(Invalid, "cannot catch signals: {cause}"))?;
        Ok(Self(signal))
    }

    /// The status that a shell expects the process to end with, if a signal has come.
    pub fn exit_code(&self) -> Option<u8> {
        Some(self.0.load(Ordering::Relaxed) as u8).filter(|&signal| signal != 0).map(|signal| 128 + signal)
    }
}

/// SIGHUP, unless the process has been told to ignore it.
#[cfg(unix)]
fn hangup() -> Option<i32> {
    // SAFETY: an action is plain data, and with no new one given, the call only writes the current one.
    let action = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action);
        action
    };
    (action.sa_sigaction != libc::SIG_IGN).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hangup() -> Option<i32> {
    None
}
