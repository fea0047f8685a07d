//! A span that is used and closed on other threads than the one that opened it.

use std::ops::Deref;

use tracing::{Span, dispatcher};

use super::primitives::ignore_panic;

pub(super) struct ForeignSpan(Span);

impl From<Span> for ForeignSpan {
    fn from(span: Span) -> Self {
        Self(span)
    }
}

impl Deref for ForeignSpan {
    type Target = Span;

    fn deref(&self) -> &Span {
        &self.0
    }
}

impl ForeignSpan {
    /// Runs `emit` with the span's subscriber as the default. A disabled span has none, and nothing runs.
    pub(super) fn within_subscriber(&self, emit: impl FnOnce(&Span)) {
        let span = &self.0;
        ignore_panic(|| {
            span.with_subscriber(|(_, subscriber)| dispatcher::with_default(subscriber, || emit(span)));
        });
    }
}

impl Drop for ForeignSpan {
    /// Closing the span closes those above it that were waiting for it. The registry finds them through the default
    /// subscriber, which this thread may not share with the one that opened it.
    fn drop(&mut self) {
        let span = std::mem::replace(&mut self.0, Span::none());
        if let Some(subscriber) = span.with_subscriber(|(_, subscriber)| subscriber.clone()) {
            ignore_panic(|| dispatcher::with_default(&subscriber, || drop(span)));
        }
    }
}
