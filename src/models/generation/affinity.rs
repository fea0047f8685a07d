//! Remembers where recent prompts went, so that a conversation's next turn finds its earlier ones in the cache.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Device;

const REMEMBERED_PROMPTS: usize = 1024;
/// Prompts are compared in whole multiples of this many tokens. A shorter one is quick to read anywhere.
const GRAIN: usize = 16;

/// The device that a request has begun on.
pub(super) type Home = Arc<Mutex<Option<Device>>>;

/// The newest last. Each has its length in grains, and the hash of those.
#[derive(Debug, Default)]
pub(super) struct RecentPrompts(VecDeque<(usize, u64, Home)>);

impl RecentPrompts {
    /// The device of the longest recent prompt that this one continues, and where to note this one's.
    pub(super) fn record(&mut self, prompt: &[u32]) -> (Option<Device>, Home) {
        let mut hasher = DefaultHasher::new();
        let hash_with = |grain: &[u32]| {
            hasher.write(bytemuck::cast_slice(grain));
            hasher.finish()
        };
        let hashes: Vec<u64> = prompt.chunks_exact(GRAIN).map(hash_with).collect();
        let continued = self.0.iter().filter(|(grains, hash, _)| hashes.get(grains - 1) == Some(hash));
        let homes = continued.filter_map(|(grains, _, home)| Some((*grains, (*home.lock())?)));
        let device = homes.max_by_key(|&(grains, _)| grains).map(|(_, device)| device);
        let home = Home::default();
        self.0.extend(hashes.last().map(|&hash| (hashes.len(), hash, home.clone())));
        if self.0.len() > REMEMBERED_PROMPTS {
            self.0.pop_front();
        }
        (device, home)
    }
}
