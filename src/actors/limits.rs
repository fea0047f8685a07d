//! A device's budget of memory, the bounds of its queue and its way of ordering work, as the environment sets them.

use bytesize::ByteSize;

use super::mailbox::Load;
use crate::error::error;
use crate::{Device, Result};

const QUEUE: Load = Load { messages: 1024, bytes: 32 << 20 };
/// A sender that may not wait is refused at this many times a queue's bounds.
pub(super) const OVERSHOOT: usize = 64;
/// While jobs take turns, one that has sent little may fill a queue to this many times its bounds. So it does not wait
/// for room behind a long job.
pub(super) const HEAD_START: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// `usize::MAX` if there is none.
    pub budget: usize,
    pub reserve: usize,
    pub queue: Load,
    pub look_ahead: bool,
    pub takes_turns: bool,
}

impl Limits {
    pub(super) fn from_environment(device: Device) -> Result<Self> {
        let size = |text: &str| usize::try_from(text.parse::<ByteSize>().ok()?.as_u64()).ok().filter(|&size| size > 0);
        let count = |text: &str| text.parse().ok().filter(|&count| count > 0);
        let switch = |text: &str| ["0", "1", "off", "on"].iter().position(|word| text.eq_ignore_ascii_case(word));
        let look_ahead = setting("CONSORT_LOOK_AHEAD", "on or off", device, switch)?.is_none_or(|word| word % 2 == 1);
        let takes_turns = setting("CONSORT_TAKE_TURNS", "on or off", device, switch)?.is_some_and(|word| word % 2 == 1);
        let messages = setting("CONSORT_QUEUE_MESSAGES", "a number above 0", device, count)?;
        let [budget, reserve, bytes] = ["CONSORT_MEMORY_BUDGET", "CONSORT_MEMORY_RESERVE", "CONSORT_QUEUE_BYTES"]
            .map(|name| setting(name, "a size, such as 512MiB, above 0", device, size));
        let queue = Load { messages: messages.unwrap_or(QUEUE.messages), bytes: bytes?.unwrap_or(QUEUE.bytes) };
        Ok(Self {
            budget: budget?.unwrap_or(usize::MAX),
            reserve: reserve?.unwrap_or(0),
            queue,
            look_ahead,
            takes_turns,
        })
    }
}

/// A variable is a list of `DEVICE=VALUE`, and of `VALUE` for the devices that it does not name.
fn setting(name: &str, form: &str, device: Device, parse: impl Fn(&str) -> Option<usize>) -> Result<Option<usize>> {
    let text = std::env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    let mut own = None;
    let mut general = None;
    for entry in text.split(',').filter(|entry| !entry.trim().is_empty()) {
        let (target, value) = entry.split_once('=').map_or((None, entry), |(target, value)| (Some(target), value));
        let value = parse(value.trim());
        let value = value.ok_or_else(|| error!(Invalid, "{name} has {entry:?}, but needs {form}"))?;
        match target.map(str::parse::<Device>).transpose().map_err(|cause| error!(Invalid, "{name}: {cause}"))? {
            Some(target) if target == device => own = Some(value),
            Some(_) => {}
            None if general.is_none() => general = Some(value),
            None => return Err(error!(Invalid, "{name} is {text:?}, which has two values for every device")),
        }
    }
    Ok(own.or(general))
}
