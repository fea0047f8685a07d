//! How the tokens of one pass are shared out, so that no request holds up the others' streams for long.

use crate::Priority;

/// Requests that join a step of a higher priority add no more tokens to it than this, together.
const GUEST_TOKENS: usize = 4;

/// What a request needs of a pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Claim {
    /// One token, which it always gets.
    NextToken,
    /// A prompt that one pass can read. Up to half of the prompts' tokens are kept for these.
    ShortPrompt,
    LongPrompt,
    /// Anything, for a request that is less urgent than the step.
    Guest,
}

pub(super) struct Allowance {
    priority: Priority,
    prompt_tokens: usize,
    most_tokens: usize,
    prompt_room: usize,
    kept_for_short: usize,
    guest_room: usize,
    pub spent: usize,
}

impl Allowance {
    /// For a pass of at most `most_tokens`, of which `prompt_tokens` may be prompts'. `wanted` has each request's priority
    /// and pending tokens.
    pub(super) fn new(
        priority: Priority,
        prompt_tokens: usize,
        most_tokens: usize,
        wanted: impl Iterator<Item = (Priority, usize)>,
    ) -> Self {
        let allowance = Self {
            priority,
            prompt_tokens,
            most_tokens,
            prompt_room: prompt_tokens,
            kept_for_short: 0,
            guest_room: GUEST_TOKENS,
            spent: 0,
        };
        let short = wanted.filter(|&(priority, pending)| allowance.claim_of(priority, pending) == Claim::ShortPrompt);
        Self { kept_for_short: short.map(|(_, pending)| pending).sum::<usize>().min(prompt_tokens / 2), ..allowance }
    }

    pub(super) fn claim_of(&self, priority: Priority, pending: usize) -> Claim {
        match pending {
            _ if priority < self.priority => Claim::Guest,
            0 | 1 => Claim::NextToken,
            _ if pending <= self.prompt_tokens => Claim::ShortPrompt,
            _ => Claim::LongPrompt,
        }
    }

    pub(super) fn room_for(&self, claim: Claim) -> usize {
        let room = match claim {
            Claim::NextToken => 1,
            Claim::ShortPrompt => self.prompt_room,
            Claim::LongPrompt => self.prompt_room.saturating_sub(self.kept_for_short),
            Claim::Guest => self.guest_room,
        };
        room.min(self.most_tokens - self.spent)
    }

    pub(super) fn spend(&mut self, claim: Claim, tokens: usize) {
        self.spent += tokens;
        match claim {
            Claim::NextToken => {}
            Claim::ShortPrompt => {
                self.prompt_room -= tokens;
                self.kept_for_short = self.kept_for_short.saturating_sub(tokens);
            }
            Claim::LongPrompt => self.prompt_room -= tokens,
            Claim::Guest => self.guest_room -= tokens,
        }
    }
}
