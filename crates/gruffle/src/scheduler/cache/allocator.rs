//! Reference counts and LRU eviction, which the pools of full and of sliding-window attention share.
//!
//! A page is *held* by some sequences, or *idle* with contents that a later one may reuse, or *blank*.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Default)]
struct Page {
    holders: u32,
    rank: Rank,
}

/// An idle page's place in the order of eviction, in which the lowest goes first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    protected: bool,
    idle_since: u64,
}

pub struct PageAllocator {
    pages: Vec<Page>,
    /// The blank pages. They are a stack, so that few pages are ever touched.
    blank: Vec<u32>,
    idle: BTreeMap<Rank, u32>,
    clock: u64,
}

impl PageAllocator {
    pub fn new(count: usize) -> Self {
        let blank = (0..count as u32).rev().collect();
        Self { pages: vec![Page::default(); count], blank, idle: BTreeMap::new(), clock: 0 }
    }

    /// How many pages no sequence holds.
    pub fn available(&self) -> usize {
        self.blank.len() + self.idle.len()
    }

    pub fn is_held(&self, page: u32) -> bool {
        self.pages[page as usize].holders > 0
    }

    pub fn is_protected(&self, page: u32) -> bool {
        self.pages[page as usize].rank.protected
    }

    /// Takes a blank page for one holder, or else evicts an idle one, whose contents the caller must forget.
    pub fn allocate(&mut self) -> Option<u32> {
        let page = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1))?;
        self.pages[page as usize] = Page { holders: 1, rank: Rank::default() };
        Some(page)
    }

    /// Adds a holder to a page that is held or idle.
    pub fn share(&mut self, page: u32) {
        let Page { holders, rank } = &mut self.pages[page as usize];
        *holders += 1;
        self.idle.remove(rank);
    }

    /// Takes a holder from a page. Without any left, it becomes idle if it is `worth_keeping`, and else blank.
    pub fn release(&mut self, page: u32, worth_keeping: bool) {
        self.pages[page as usize].holders -= 1;
        match (self.is_held(page), worth_keeping) {
            (true, _) => {}
            (false, true) => self.make_idle(page),
            (false, false) => self.blank.push(page),
        }
    }

    /// Sets whether a page outlasts all unprotected ones whenever it is idle, until it is allocated again. This
    /// counts as a use of the page.
    pub fn set_protected(&mut self, page: u32, protected: bool) {
        let rank = &mut self.pages[page as usize].rank;
        let was_idle = self.idle.remove(rank).is_some();
        rank.protected = protected;
        if was_idle {
            self.make_idle(page);
        }
    }

    /// Makes an idle page blank. Returns false, and does nothing, if the page is not idle.
    pub fn blank_if_idle(&mut self, page: u32) -> bool {
        let was_idle = self.idle.remove(&self.pages[page as usize].rank).is_some();
        if was_idle {
            self.blank.push(page);
        }
        was_idle
    }

    fn make_idle(&mut self, page: u32) {
        self.clock += 1;
        let rank = &mut self.pages[page as usize].rank;
        rank.idle_since = self.clock;
        self.idle.insert(*rank, page);
    }
}
