//! Who holds which page of the KV cache, and which prefixes the pages still spell.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use gruffle_core::PAGE_TOKENS;

/// Stands for all tokens from a sequence's start to the end of a full page. Never given out twice, so a
/// page whose predecessor was evicted cannot be found.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Prefix(u64);

/// Sequences share cached prefixes only if their salts are equal.
pub type Salt = Arc<[u8]>;

/// The root of a tree of cached prefixes. Sequences with different roots share nothing.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Root {
    pub salt: Salt,
    /// LongRoPE's two sets of factors give the same tokens different keys and values.
    pub long_rope: bool,
}

/// What comes before a page in the prefix cache's tree.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    Root(Root),
    Page(Prefix),
}

/// What decides a full page's bytes: everything before it, and its own tokens.
type Content = (Parent, [u32; PAGE_TOKENS]);

/// One sequence's pages.
#[derive(Default)]
pub struct PageTable {
    pages: Vec<u32>,
    /// What each of those spells that are on offer to other sequences.
    prefixes: Vec<Prefix>,
}

impl PageTable {
    /// The pages that hold the first `positions`.
    pub fn covering(&self, positions: usize) -> &[u32] {
        &self.pages[..positions.div_ceil(PAGE_TOKENS)]
    }

    pub fn prefixes(&self) -> &[Prefix] {
        &self.prefixes
    }
}

#[derive(Clone, Default)]
struct Page {
    users: u32,
    content: Option<Box<Content>>,
    released_at: u64,
}

pub struct PagePool {
    pages: Vec<Page>,
    /// Unused pages that hold nothing of value. A stack, so that few pages are ever touched.
    blank: Vec<u32>,
    /// Unused pages that hold a prefix, by the time of their release.
    idle: BTreeMap<u64, u32>,
    published: HashMap<Content, (u32, Prefix)>,
    clock: u64,
}

impl PagePool {
    pub fn new(count: usize) -> Self {
        Self {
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

    /// What each page spells of the longest prefix of `tokens` that pages hold.
    pub fn cached(&self, root: &Root, tokens: &[u32]) -> Vec<Prefix> {
        self.holding(root, tokens).map(|(_, prefix)| prefix).collect()
    }

    /// The pages that hold a prefix of `tokens`, each with what it spells.
    fn holding(&self, root: &Root, tokens: &[u32]) -> impl Iterator<Item = (u32, Prefix)> {
        tokens.as_chunks().0.iter().scan(Parent::Root(root.clone()), |before, &tokens| {
            let &(page, prefix) = self.published.get(&(before.clone(), tokens))?;
            *before = Parent::Page(prefix);
            Some((page, prefix))
        })
    }

    /// A table that shares the pages which hold a prefix of `reusable`, if it can then grow to `positions`.
    pub fn open(&mut self, root: &Root, reusable: &[u32], positions: usize) -> Option<PageTable> {
        let (pages, prefixes): (Vec<_>, _) = self.holding(root, reusable).unzip();
        let in_use = pages.iter().filter(|&&page| self.pages[page as usize].users > 0).count();
        if positions.div_ceil(PAGE_TOKENS) - in_use > self.available() {
            return None;
        }
        for &index in &pages {
            let page = &mut self.pages[index as usize];
            page.users += 1;
            self.idle.remove(&page.released_at);
        }
        Some(PageTable { pages, prefixes })
    }

    /// Makes room for `positions`, evicting the prefixes that have been idle longest. False if pages run out.
    pub fn grow(&mut self, table: &mut PageTable, positions: usize, mut evicted: impl FnMut(Prefix)) -> bool {
        while table.pages.len() * PAGE_TOKENS < positions {
            let Some(index) = self.blank.pop().or_else(|| Some(self.idle.pop_first()?.1)) else {
                return false;
            };
            let page = &mut self.pages[index as usize];
            if let Some((_, prefix)) =
                page.content.take().and_then(|content| self.published.remove(&*content))
            {
                evicted(prefix);
            }
            page.users = 1;
            table.pages.push(index);
        }
        true
    }

    /// Offers the table's full pages to other sequences. The cache must hold all of `computed`.
    pub fn publish(&mut self, table: &mut PageTable, root: &Root, computed: &[u32]) {
        for (&tokens, &index) in computed.as_chunks().0.iter().zip(&table.pages).skip(table.prefixes.len()) {
            let parent =
                table.prefixes.last().map_or_else(|| Parent::Root(root.clone()), |&last| Parent::Page(last));
            let content = (parent, tokens);
            let (holder, prefix) = self.published.entry(content.clone()).or_insert_with(|| {
                self.pages[index as usize].content = Some(Box::new(content));
                self.clock += 1;
                (index, Prefix(self.clock))
            });
            // An idle copy would be evicted before the pages that follow it here, which could then not be found.
            if self.idle.remove(&self.pages[*holder as usize].released_at).is_some() {
                self.pages[index as usize].content = self.pages[*holder as usize].content.take();
                self.blank.push(mem::replace(holder, index));
            }
            table.prefixes.push(*prefix);
        }
    }

    /// Gives back a table's pages, the last first: a prefix is then evicted from its end.
    pub fn release(&mut self, table: PageTable) {
        for index in table.pages.into_iter().rev() {
            let page = &mut self.pages[index as usize];
            page.users -= 1;
            if page.users == 0 && page.content.is_some() {
                self.clock += 1;
                page.released_at = self.clock;
                self.idle.insert(self.clock, index);
            } else if page.users == 0 {
                self.blank.push(index);
            }
        }
    }
}
