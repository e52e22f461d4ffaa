//! Who holds which page of the layers with a sliding window.
//!
//! A sequence holds only the pages that it can still see. Those that it has passed keep their bytes until they are
//! needed, and a later prompt can start at any page whose whole window is still there. Such windows last longest
//! before *landmarks*, the places where prompts are likely to start.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use gruffle_core::PAGE_TOKENS;

use super::pages::Prefix;

/// How many pages before its own a token may see.
pub fn reach(window: usize) -> usize {
    (window - 1).div_ceil(PAGE_TOKENS)
}

/// A page, for as long as nobody else has been given it to write.
#[derive(Clone, Copy, Default)]
struct Lease {
    page: u32,
    serial: u64,
}

/// One sequence's pages.
#[derive(Default)]
pub struct WindowTable {
    leases: Vec<Lease>,
    /// Those before this one have been let go.
    first_held: usize,
    /// Those before this one have been offered to other sequences.
    published: usize,
    /// In pages.
    landmarks: Vec<usize>,
}

impl WindowTable {
    /// The pages of the first `positions`, which mean nothing before the window.
    pub fn covering(&self, positions: usize) -> Vec<u32> {
        self.leases.iter().take(positions.div_ceil(PAGE_TOKENS)).map(|lease| lease.page).collect()
    }
}

#[derive(Clone, Default)]
struct Page {
    users: u32,
    serial: u64,
    prefix: Option<Prefix>,
    before_landmark: bool,
    released_at: u64,
}

impl Page {
    /// The lowest is evicted first.
    fn rank(&self) -> (bool, u64) {
        (self.before_landmark, self.released_at)
    }
}

pub struct WindowPool {
    reach: usize,
    pages: Vec<Page>,
    /// Unused pages that hold nothing of value. A stack, so that few pages are ever touched.
    blank: Vec<u32>,
    /// Unused pages that hold a prefix, or will once their step is collected.
    idle: BTreeMap<(bool, u64), u32>,
    published: HashMap<Prefix, u32>,
    clock: u64,
}

impl WindowPool {
    pub fn new(count: usize, window: usize) -> Self {
        Self {
            reach: reach(window),
            pages: vec![Page::default(); count],
            blank: (0..count as u32).rev().collect(),
            idle: BTreeMap::new(),
            published: HashMap::new(),
            clock: 0,
        }
    }

    /// Pages that no sequence holds.
    pub fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    /// Whether all that a token sees of these pages is still there.
    pub fn can_follow(&self, prefixes: &[Prefix]) -> bool {
        prefixes[self.seen_from(prefixes.len())].iter().all(|prefix| self.published.contains_key(prefix))
    }

    /// Whether there is a page to write, besides those that [`open`](Self::open) would share.
    pub fn has_room_after(&self, prefixes: &[Prefix]) -> bool {
        let seen = prefixes[self.seen_from(prefixes.len())].iter().map(|prefix| self.published[prefix]);
        seen.filter(|&page| self.pages[page as usize].users == 0).count() < self.available()
    }

    /// A table that goes on from pages which it [can follow](Self::can_follow).
    pub fn open(&mut self, prefixes: &[Prefix], landmarks: Vec<usize>) -> WindowTable {
        let seen = self.seen_from(prefixes.len());
        let mut leases = vec![Lease::default(); seen.start];
        for prefix in &prefixes[seen.clone()] {
            let index = self.published[prefix];
            let page = &mut self.pages[index as usize];
            self.idle.remove(&page.rank());
            (page.users, page.before_landmark) = (page.users + 1, true);
            leases.push(Lease { page: index, serial: page.serial });
        }
        WindowTable { leases, first_held: seen.start, published: seen.end, landmarks }
    }

    /// Where a table would end with every available page.
    pub fn furthest(&self, table: &WindowTable) -> usize {
        (table.leases.len() + self.available()) * PAGE_TOKENS
    }

    /// Makes room for `positions`. False if pages run out.
    pub fn grow(&mut self, table: &mut WindowTable, positions: usize) -> bool {
        for place in table.leases.len()..positions.div_ceil(PAGE_TOKENS) {
            let Some(page) = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1)) else {
                return false;
            };
            self.unpublish(page);
            self.clock += 1;
            let before_landmark = table.landmarks.iter().any(|&at| self.seen_from(at).contains(&place));
            self.pages[page as usize] =
                Page { users: 1, serial: self.clock, before_landmark, ..Page::default() };
            table.leases.push(Lease { page, serial: self.clock });
        }
        true
    }

    /// Lets go of the pages that no token from `position` on sees. Steps run in order, so the next can have them.
    pub fn slide(&mut self, table: &mut WindowTable, position: usize, will_publish: bool) {
        while table.first_held < self.seen_from(position / PAGE_TOKENS).start {
            let awaits_prefix = will_publish && table.first_held >= table.published;
            self.let_go(table.leases[table.first_held].page, awaits_prefix);
            table.first_held += 1;
        }
    }

    /// Offers a table's first pages to other sequences, given what each spells.
    pub fn publish(&mut self, table: &mut WindowTable, prefixes: &[Prefix]) {
        for (&lease, &prefix) in table.leases.iter().zip(prefixes).skip(table.published) {
            self.offer(lease, prefix);
        }
        table.published = prefixes.len();
    }

    /// Gives back a table's pages. The end of those that it has published becomes a landmark.
    pub fn release(&mut self, table: WindowTable, prefixes: &[Prefix]) {
        for place in self.seen_from(prefixes.len()) {
            // Another sequence's copy may have stood in for it, and been evicted since.
            self.offer(table.leases[place], prefixes[place]);
            if let Some(&page) = self.published.get(&prefixes[place]) {
                self.keep_longer(page);
            }
        }
        // The last first, since the first pages of a sequence are of use without the later ones.
        table.leases[table.first_held..].iter().rev().for_each(|lease| self.let_go(lease.page, false));
    }

    /// Drops a prefix that the other layers no longer hold.
    pub fn forget(&mut self, prefix: Prefix) {
        if let Some(&page) = self.published.get(&prefix) {
            self.discard(page);
        }
    }

    /// The pages before this one that its first token sees.
    fn seen_from(&self, place: usize) -> Range<usize> {
        place.saturating_sub(self.reach)..place
    }

    /// Of two pages with one prefix, that which is in use stands for it.
    fn offer(&mut self, Lease { page, serial }: Lease, prefix: Prefix) {
        let twin = self.published.get(&prefix).copied();
        if self.pages[page as usize].serial != serial || twin == Some(page) {
            return;
        }
        let mut chosen = page;
        if let Some(twin) = twin {
            let spare = if self.pages[twin as usize].users > 0 { page } else { twin };
            chosen = if spare == page { twin } else { page };
            if self.pages[spare as usize].before_landmark {
                self.keep_longer(chosen);
            }
            self.discard(spare);
        }
        self.pages[chosen as usize].prefix = Some(prefix);
        self.published.insert(prefix, chosen);
    }

    fn keep_longer(&mut self, index: u32) {
        let page = &mut self.pages[index as usize];
        let was_idle = self.idle.remove(&page.rank()).is_some();
        page.before_landmark = true;
        if was_idle {
            self.park(index);
        }
    }

    fn let_go(&mut self, index: u32, awaits_prefix: bool) {
        let page = &mut self.pages[index as usize];
        page.users -= 1;
        match page.users {
            0 if page.prefix.is_some() || awaits_prefix => self.park(index),
            0 => self.discard(index),
            _ => {}
        }
    }

    fn park(&mut self, index: u32) {
        self.clock += 1;
        let page = &mut self.pages[index as usize];
        page.released_at = self.clock;
        self.idle.insert(page.rank(), index);
    }

    /// Takes a page off offer, and blanks it unless it is in use.
    fn discard(&mut self, index: u32) {
        self.unpublish(index);
        let page = &mut self.pages[index as usize];
        if page.users == 0 {
            self.idle.remove(&page.rank());
            *page = Page::default();
            self.blank.push(index);
        }
    }

    fn unpublish(&mut self, index: u32) {
        if let Some(prefix) = self.pages[index as usize].prefix.take() {
            self.published.remove(&prefix);
        }
    }
}
