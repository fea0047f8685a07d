//! Several libraries as one.

use std::collections::BTreeSet;

use futures_lite::future::zip;

use super::{Answer, Query, TensorLibrary};

/// Asks all its members at once. The answer is the first error in their order, or else the first tensor, whichever
/// member was quickest.
#[derive(Default)]
pub struct Collection(Vec<Box<dyn TensorLibrary>>);

impl Collection {
    /// A collection with no members.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a member after the others. Pass an `Arc` to go on using it.
    #[must_use]
    pub fn with(mut self, member: impl TensorLibrary + 'static) -> Self {
        self.0.push(Box::new(member));
        self
    }
}

impl TensorLibrary for Collection {
    fn query<'a>(&'a self, query: &'a Query) -> Answer<'a> {
        Box::pin(async {
            query.check()?;
            ask(&self.0, query).await
        })
    }

    fn paths(&self) -> Vec<String> {
        self.0.iter().flat_map(|member| member.paths()).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// Asks both halves at once.
fn ask<'a>(members: &'a [Box<dyn TensorLibrary>], query: &'a Query) -> Answer<'a> {
    match members {
        [] => Box::pin(async { Ok(None) }),
        [only] => only.query(query),
        _ => Box::pin(async move {
            let (earlier, later) = members.split_at(members.len() / 2);
            let (earlier, later) = zip(ask(earlier, query), ask(later, query)).await;
            Ok(earlier?.or(later?))
        }),
    }
}

impl std::fmt::Debug for Collection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Collection({} members)", self.0.len())
    }
}
