//! The paged KV cache of the layers with a sliding window.
//!
//! A sequence holds only the pages that it can still see. Those that it has passed keep their bytes until they are
//! needed, and a later prompt can start at any page whose whole window is still there. Such windows last longest
//! before [landmarks](super::Landmark).

use std::collections::HashMap;
use std::ops::Range;

use gruffle_core::PAGE_TOKENS;

use super::allocator::PageAllocator;
use super::pages::Prefix;

/// How many pages before its own a token may see.
pub fn reach(window: usize) -> usize {
    (window - 1).div_ceil(PAGE_TOKENS)
}

/// A reference to a page, which stays valid after the page has left the window, until it is allocated again.
#[derive(Clone, Copy, Default)]
struct Lease {
    page: u32,
    serial: u64,
}

/// One sequence's pages.
#[derive(Default)]
pub struct WindowTable {
    leases: Vec<Lease>,
    /// The index of the first lease whose page is still held.
    first_held: usize,
    /// How many of the first leases have been published.
    published: usize,
    /// The sequence's landmarks, as counts of pages from its start.
    landmarks: Vec<usize>,
}

impl WindowTable {
    /// The page table for the first `positions`. Entries before the window mean nothing.
    pub fn covering(&self, positions: usize) -> Vec<u32> {
        self.leases.iter().take(positions.div_ceil(PAGE_TOKENS)).map(|lease| lease.page).collect()
    }
}

/// What a page holds. A blank page has the default.
#[derive(Clone, Default)]
struct Page {
    /// The serial number of the page's current [`Lease`].
    serial: u64,
    /// The key under which the page is published, if it is.
    prefix: Option<Prefix>,
}

pub struct WindowPool {
    reach: usize,
    /// The pages before a landmark are protected in it.
    allocator: PageAllocator,
    pages: Vec<Page>,
    published: HashMap<Prefix, u32>,
    last_serial: u64,
}

impl WindowPool {
    pub fn new(count: usize, window: usize) -> Self {
        Self {
            reach: reach(window),
            allocator: PageAllocator::new(count),
            pages: vec![Page::default(); count],
            published: HashMap::new(),
            last_serial: 0,
        }
    }

    /// How many pages no sequence holds.
    pub fn available(&self) -> usize {
        self.allocator.available()
    }

    /// Whether a sequence can start after these prefixes, because every page in that token's window is still
    /// cached.
    pub fn can_follow(&self, prefixes: &[Prefix]) -> bool {
        prefixes[self.seen_from(prefixes.len())].iter().all(|prefix| self.published.contains_key(prefix))
    }

    /// Whether there is a page to write, besides those that [`open`](Self::open) would share.
    pub fn has_room_after(&self, prefixes: &[Prefix]) -> bool {
        let seen = prefixes[self.seen_from(prefixes.len())].iter().map(|prefix| self.published[prefix]);
        seen.filter(|&page| !self.allocator.is_held(page)).count() < self.available()
    }

    /// Starts a table after prefixes that it [can follow](Self::can_follow).
    pub fn open(&mut self, prefixes: &[Prefix], landmarks: Vec<usize>) -> WindowTable {
        let seen = self.seen_from(prefixes.len());
        let mut leases = vec![Lease::default(); seen.start];
        for prefix in &prefixes[seen.clone()] {
            let page = self.published[prefix];
            self.allocator.share(page);
            leases.push(Lease { page, serial: self.pages[page as usize].serial });
        }
        WindowTable { leases, first_held: seen.start, published: seen.end, landmarks }
    }

    /// The position at which a table would end if it took every available page.
    pub fn furthest(&self, table: &WindowTable) -> usize {
        (table.leases.len() + self.available()) * PAGE_TOKENS
    }

    /// Makes room for `positions`. Returns false if pages run out.
    pub fn grow(&mut self, table: &mut WindowTable, positions: usize) -> bool {
        for index in table.leases.len()..positions.div_ceil(PAGE_TOKENS) {
            let Some(page) = self.allocator.allocate() else { return false };
            self.unpublish(page);
            if table.landmarks.iter().any(|&at| self.seen_from(at).contains(&index)) {
                self.allocator.set_protected(page, true);
            }
            self.last_serial += 1;
            self.pages[page as usize].serial = self.last_serial;
            table.leases.push(Lease { page, serial: self.last_serial });
        }
        true
    }

    /// Lets go of the pages that no token from `position` on sees. Steps run in order, so the next step can reuse
    /// them.
    pub fn slide(&mut self, table: &mut WindowTable, position: usize, will_publish: bool) {
        while table.first_held < self.seen_from(position / PAGE_TOKENS).start {
            let awaits_prefix = will_publish && table.first_held >= table.published;
            self.let_go(table.leases[table.first_held].page, awaits_prefix);
            table.first_held += 1;
        }
    }

    /// Publishes a table's first pages under these prefix-cache keys.
    pub fn publish(&mut self, table: &mut WindowTable, prefixes: &[Prefix]) {
        for (&lease, &prefix) in table.leases.iter().zip(prefixes).skip(table.published) {
            self.offer(lease, prefix);
        }
        table.published = prefixes.len();
    }

    /// Sets whether the window at the end of `prefixes` outlasts those that are before no landmark.
    pub fn set_protected(&mut self, prefixes: &[Prefix], protected: bool) {
        for prefix in &prefixes[self.seen_from(prefixes.len())] {
            if let Some(&page) = self.published.get(prefix) {
                self.allocator.set_protected(page, protected);
            }
        }
    }

    /// Gives back a table's pages.
    pub fn release(&mut self, table: WindowTable, prefixes: &[Prefix]) {
        for index in self.seen_from(prefixes.len()) {
            // Another sequence's copy may have stood in for this page, and been evicted since.
            self.offer(table.leases[index], prefixes[index]);
        }
        // The last pages are let go first, since a sequence's first pages are of use without the later ones.
        table.leases[table.first_held..].iter().rev().for_each(|lease| self.let_go(lease.page, false));
    }

    /// Drops a prefix that the other layers no longer hold.
    pub fn forget(&mut self, prefix: Prefix) {
        if let Some(&page) = self.published.get(&prefix) {
            self.discard(page);
        }
    }

    /// The earlier pages that the first token of the page at `index` sees.
    fn seen_from(&self, index: usize) -> Range<usize> {
        index.saturating_sub(self.reach)..index
    }

    /// Publishes a leased page. Of two pages with one prefix, the one that is held stands for it, and the other is
    /// discarded.
    fn offer(&mut self, Lease { page, serial }: Lease, prefix: Prefix) {
        let twin = self.published.get(&prefix).copied();
        if self.pages[page as usize].serial != serial || twin == Some(page) {
            return;
        }
        let mut chosen = page;
        if let Some(twin) = twin {
            let spare = if self.allocator.is_held(twin) { page } else { twin };
            chosen = if spare == page { twin } else { page };
            if self.allocator.is_protected(spare) {
                self.allocator.set_protected(chosen, true);
            }
            self.discard(spare);
        }
        self.pages[chosen as usize].prefix = Some(prefix);
        self.published.insert(prefix, chosen);
    }

    /// Drops one hold on a page. An unpublished page stays idle only if it `awaits_prefix` from a step in flight.
    fn let_go(&mut self, page: u32, awaits_prefix: bool) {
        let worth_keeping = self.pages[page as usize].prefix.is_some() || awaits_prefix;
        self.allocator.release(page, worth_keeping);
        if !worth_keeping && !self.allocator.is_held(page) {
            self.pages[page as usize] = Page::default();
        }
    }

    /// Unpublishes a page, and makes it blank unless it is held.
    fn discard(&mut self, page: u32) {
        self.unpublish(page);
        if self.allocator.blank_if_idle(page) {
            self.pages[page as usize] = Page::default();
        }
    }

    fn unpublish(&mut self, page: u32) {
        if let Some(prefix) = self.pages[page as usize].prefix.take() {
            self.published.remove(&prefix);
        }
    }
}
