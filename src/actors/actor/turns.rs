//! Keeps urgent work from starving the rest: a priority that has been passed over for long gets a share of the time.

use std::time::{Duration, Instant};

use crate::actors::mailbox::LANES;

/// How long a lane can be passed over, without a break, before it starts to get turns.
const GRACE: Duration = Duration::from_millis(100);
/// From then on it gets one part in this many of the time. It saves up for no longer than the grace.
const PARTS: u32 = 10;

#[derive(Default)]
pub(super) struct Turns {
    /// When each lane that is being passed over gets its next turn.
    due: [Option<Instant>; LANES],
    /// Whether any lane is.
    is_contended: bool,
    /// The lane that has just had a turn, and when it began.
    last: Option<(usize, Instant)>,
}

impl Turns {
    /// Whether a lane has been passed over since it last had no work.
    #[inline]
    pub(super) fn is_contended(&self) -> bool {
        self.is_contended
    }

    /// The lane to run next, from `floor` to `top`, which is the highest that has work.
    pub(super) fn choose(&mut self, has_work: [bool; LANES], floor: usize, top: usize) -> usize {
        let now = Instant::now();
        if let Some((lane, began)) = self.last.take() {
            let oldest = began.checked_sub(GRACE).unwrap_or(began);
            self.due[lane] = self.due[lane].map(|due| due.max(oldest) + (now - began) * PARTS);
        }
        for (lane, due) in self.due.iter_mut().enumerate() {
            *due = (lane < top && has_work[lane]).then(|| due.unwrap_or(now + GRACE));
        }
        self.is_contended = self.due.iter().any(Option::is_some);
        let overdue = (floor..top).filter_map(|lane| Some((self.due[lane].filter(|&due| due <= now)?, lane))).min();
        self.last = overdue.map(|(_, lane)| (lane, now));
        overdue.map_or(top, |(_, lane)| lane)
    }
}
