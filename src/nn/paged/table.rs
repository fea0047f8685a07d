//! Which tokens each page holds, and which sequences use it. It touches no tensor.
//!
//! A full page is found by its tokens and by the page before it, so sequences that start alike share pages. A full page
//! that no sequence uses any more is *retained*, until its room is needed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::Priority;
use crate::ops::PAGE_TOKENS;

/// What comes before a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Parent {
    /// Nothing, in this namespace.
    Start(u64),
    /// The page with this [`Page::serial`].
    Page(u64),
}

/// Names the contents of a full page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Prefix(Parent, [u32; PAGE_TOKENS]);

#[derive(Clone, Debug, Default)]
struct Page {
    /// How many sequences use it.
    refs: usize,
    prefix: Option<Prefix>,
    /// Identifies its contents. A page that is filled again gets a new one, so its old successors no longer match.
    serial: u64,
    /// Its key among the retained pages.
    released: u64,
}

#[derive(Debug)]
pub(super) struct Sequence {
    pub tokens: Vec<u32>,
    /// How many of the first tokens have their keys and values in the pages.
    pub cached: usize,
    pub pages: Vec<usize>,
    pub priority: Priority,
    namespace: u64,
}

#[derive(Debug, Default)]
pub(super) struct PageTable {
    pages: Vec<Page>,
    free: BTreeSet<usize>,
    /// The least recently used first. A sequence lets go of its last page first, so a page outlasts those that follow it.
    retained: BTreeMap<u64, usize>,
    most_retained: usize,
    by_prefix: HashMap<Prefix, usize>,
    /// Older sequences have lower numbers.
    sequences: BTreeMap<u64, Sequence>,
    clock: u64,
    pub set_aside: u64,
}

impl PageTable {
    pub(super) fn new(most_retained: usize) -> Self {
        Self { most_retained, ..Self::default() }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub(super) fn capacity(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn free_pages(&self) -> usize {
        self.free.len()
    }

    pub(super) fn retained_pages(&self) -> usize {
        self.retained.len()
    }

    pub(super) fn used_pages(&self) -> usize {
        self.capacity() - self.free_pages() - self.retained_pages()
    }

    pub(super) fn open(&mut self, tokens: &[u32], priority: Priority, namespace: u64) -> u64 {
        let number = self.tick();
        self.sequences
            .insert(number, Sequence { tokens: tokens.into(), cached: 0, pages: Vec::new(), priority, namespace });
        self.share(number);
        number
    }

    pub(super) fn close(&mut self, number: u64) {
        self.empty(number);
        self.sequences.remove(&number);
    }

    pub(super) fn sequence(&mut self, number: u64) -> &mut Sequence {
        self.sequences.get_mut(&number).expect("a sequence lasts as long as its handle")
    }

    /// Takes a sequence's pages away. It keeps its tokens.
    fn empty(&mut self, number: u64) {
        self.sequence(number).cached = 0;
        while let Some(page) = self.sequence(number).pages.pop() {
            self.release(page);
        }
        self.retain_at_most(self.most_retained);
    }

    fn release(&mut self, number: usize) {
        let now = self.tick();
        let page = &mut self.pages[number];
        page.refs -= 1;
        if page.refs > 0 {
            return;
        }
        if page.prefix.is_some() {
            page.released = now;
            self.retained.insert(now, number);
        } else {
            self.free.insert(number);
        }
    }

    pub(super) fn retain_at_most(&mut self, pages: usize) {
        while self.retained.len() > pages
            && let Some((_, number)) = self.retained.pop_first()
        {
            let prefix = self.pages[number].prefix.take().expect("only full pages are retained");
            self.by_prefix.remove(&prefix);
            self.free.insert(number);
        }
    }

    /// The contents of one of a sequence's pages, if its tokens fill that. The pages before it must be cached.
    fn prefix(&self, number: u64, place: usize) -> Option<Prefix> {
        let sequence = &self.sequences[&number];
        let parent = match place.checked_sub(1) {
            Some(before) => Parent::Page(self.pages[sequence.pages[before]].serial),
            None => Parent::Start(sequence.namespace),
        };
        Some(Prefix(parent, *sequence.tokens[place * PAGE_TOKENS..].first_chunk()?))
    }

    /// The contents of the page that a sequence would fill next, if another sequence could fill it instead. That is never
    /// the page of its last token, whose results the caller needs.
    pub(super) fn next_prefix(&self, number: u64) -> Option<Prefix> {
        let sequence = &self.sequences[&number];
        let place = sequence.cached / PAGE_TOKENS;
        self.prefix(number, place).filter(|_| (place + 1) * PAGE_TOKENS < sequence.tokens.len())
    }

    /// Gives a sequence the pages that hold its next tokens already.
    pub(super) fn share(&mut self, number: u64) {
        while let Some(&page) = self.next_prefix(number).and_then(|prefix| self.by_prefix.get(&prefix)) {
            let place = self.sequence(number).cached / PAGE_TOKENS;
            self.use_shared(number, place, page);
            self.sequence(number).cached = (place + 1) * PAGE_TOKENS;
        }
    }

    fn use_shared(&mut self, number: u64, place: usize, page: usize) {
        if self.pages[page].refs == 0 {
            self.retained.remove(&self.pages[page].released);
        }
        self.pages[page].refs += 1;
        let pages = &mut self.sequence(number).pages;
        pages.push(page);
        if place < pages.len() - 1 {
            let own = pages.swap_remove(place);
            self.release(own);
        }
    }

    /// How many more pages a sequence needs for all its tokens.
    pub(super) fn missing_pages(&mut self, number: u64) -> usize {
        let sequence = self.sequence(number);
        sequence.tokens.len().div_ceil(PAGE_TOKENS) - sequence.pages.len()
    }

    /// Gives a sequence its missing pages, unless there are too few that are free or retained.
    pub(super) fn allocate(&mut self, number: u64) -> bool {
        let missing = self.missing_pages(number);
        let Some(spare) = (self.free.len() + self.retained.len()).checked_sub(missing) else { return false };
        self.retain_at_most(spare);
        for _ in 0..missing {
            let page = self.free.pop_first().expect("enough were freed");
            self.pages[page].refs = 1;
            self.sequence(number).pages.push(page);
        }
        true
    }

    /// Notes that more of a sequence's tokens are in its pages, and lets others find the pages that are now full.
    pub(super) fn advance(&mut self, number: u64, tokens: usize) {
        let before = self.sequence(number).cached;
        self.sequence(number).cached += tokens;
        for place in before / PAGE_TOKENS..(before + tokens) / PAGE_TOKENS {
            let prefix = self.prefix(number, place).expect("the page is full");
            if let Some(&twin) = self.by_prefix.get(&prefix) {
                self.use_shared(number, place, twin);
                continue;
            }
            let page = self.sequence(number).pages[place];
            self.pages[page].serial = self.tick();
            self.pages[page].prefix = Some(prefix);
            self.by_prefix.insert(prefix, page);
        }
    }

    /// The sequences that have pages, with what orders them by urgency: their priority, and then their age.
    fn holders(&self) -> impl Iterator<Item = (Priority, Reverse<u64>)> {
        let holders = self.sequences.iter().filter(|(_, sequence)| !sequence.pages.is_empty());
        holders.map(|(&number, sequence)| (sequence.priority, Reverse(number)))
    }

    /// Whether no other sequence has pages.
    pub(super) fn is_alone(&self, number: u64) -> bool {
        self.holders().all(|(_, Reverse(other))| other == number)
    }

    /// Takes the pages of the least urgent sequence that is less urgent than this one and not `spared`, if there is one.
    pub(super) fn set_aside_for(&mut self, number: u64, spared: impl Fn(u64) -> bool) -> bool {
        let urgency = (self.sequences[&number].priority, Reverse(number));
        let least = self.holders().filter(|&other| other < urgency && !spared(other.1.0)).min();
        if let Some((_, Reverse(least))) = least {
            self.set_aside += 1;
            self.empty(least);
        }
        least.is_some()
    }

    /// Takes every sequence's pages, and retains none.
    pub(super) fn clear(&mut self) {
        for (_, Reverse(number)) in self.holders().collect::<Vec<_>>() {
            self.set_aside += 1;
            self.empty(number);
        }
        self.retain_at_most(0);
    }

    pub(super) fn grow(&mut self, capacity: usize) {
        self.free.extend(self.pages.len()..capacity);
        self.pages.resize(capacity, Page::default());
    }

    /// The pages that lie beyond a smaller capacity, each with a free place below it.
    pub(super) fn moves(&self, capacity: usize) -> Vec<[usize; 2]> {
        let beyond = (capacity..self.pages.len()).filter(|page| !self.free.contains(page));
        beyond.zip(&self.free).map(|(from, &to)| [from, to]).collect()
    }

    /// Follows the [`moves`](Self::moves) for this capacity, which have been made.
    pub(super) fn shrink(&mut self, capacity: usize, moves: &[[usize; 2]]) {
        let places: HashMap<usize, usize> = moves.iter().map(|&[from, to]| (from, to)).collect();
        let owned = self.sequences.values_mut().flat_map(|sequence| &mut sequence.pages);
        for page in owned.chain(self.retained.values_mut()).chain(self.by_prefix.values_mut()) {
            *page = places.get(page).copied().unwrap_or(*page);
        }
        for &[from, to] in moves {
            self.pages.swap(from, to);
            // Another thread may have dropped the page's sequence meanwhile.
            if !self.free.contains(&from) {
                self.free.remove(&to);
            }
        }
        self.free.split_off(&capacity);
        self.pages.truncate(capacity);
        self.pages.shrink_to_fit();
        self.by_prefix.shrink_to_fit();
    }
}
