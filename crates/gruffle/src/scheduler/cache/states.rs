//! The slots of recurrent state, and the snapshots that serve as their prefix cache.
//!
//! A state cannot be cut back to a shorter prefix, so a prompt can start only where a snapshot was taken. A
//! snapshot is a slot that is no longer written: whoever goes on from it does so into another slot.

use std::collections::VecDeque;
use std::sync::Arc;

use super::pages::Prefix;

/// A hold on a slot, which is free when only the pool is left holding it.
pub type Slot = Arc<u32>;

/// A sequence's recurrent state at some position.
#[derive(Clone)]
pub struct State {
    pub slot: Slot,
    /// How many of the drafts that the slot has recorded lie before that position.
    pub accepted: usize,
}

struct Snapshot {
    prefix: Prefix,
    state: State,
    /// Whether the snapshot is at a landmark, and so outlasts those that are not.
    protected: bool,
}

pub struct StatePool {
    slots: Vec<Slot>,
    /// The snapshots, the least recently used first.
    snapshots: VecDeque<Snapshot>,
}

impl StatePool {
    pub fn new(count: usize) -> Self {
        Self { slots: (0..count as u32).map(Arc::new).collect(), snapshots: VecDeque::new() }
    }

    /// Whether the model has recurrent state at all.
    pub fn is_used(&self) -> bool {
        !self.slots.is_empty()
    }

    /// Finds the snapshot of the longest of `prefixes` whose length in pages is `allowed`, and returns it with that
    /// length.
    pub fn resume(&self, prefixes: &[Prefix], allowed: impl Fn(usize) -> bool) -> Option<(State, usize)> {
        let snapshot_after = |pages: usize| {
            let snapshot = self.snapshots.iter().find(|known| known.prefix == prefixes[pages - 1])?;
            allowed(pages).then(|| (snapshot.state.clone(), pages))
        };
        (1..=prefixes.len()).rev().find_map(snapshot_after)
    }

    /// Finds a slot to write, by copy-on-write: `current` if nobody shares it, or else a free one, for which a
    /// snapshot may be evicted.
    pub fn writable(&mut self, current: Option<&Slot>) -> Option<Slot> {
        let others = |slot: &Slot| Arc::strong_count(slot) - 1 - usize::from(current == Some(slot));
        if let Some(slot) = current.into_iter().chain(&self.slots).find(|slot| others(slot) == 0) {
            return Some(slot.clone());
        }
        // Giving up a snapshot that a sequence is about to read would free nothing.
        let unread = self.snapshots.iter().enumerate().filter(|(_, known)| others(&known.state.slot) == 1);
        let (oldest, _) = unread.min_by_key(|(_, known)| known.protected)?;
        self.snapshots.remove(oldest).map(|known| known.state.slot)
    }

    /// Keeps the state after a prefix as a snapshot.
    pub fn publish(&mut self, prefix: Prefix, state: State) {
        self.forget(prefix);
        self.snapshots.push_back(Snapshot { prefix, state, protected: false });
    }

    /// Sets whether the snapshot of a prefix, if there is one, outlasts those at no landmark. This counts as a use.
    pub fn set_protected(&mut self, prefix: Prefix, protected: bool) {
        let index = self.snapshots.iter().position(|known| known.prefix == prefix);
        if let Some(snapshot) = index.and_then(|index| self.snapshots.remove(index)) {
            self.snapshots.push_back(Snapshot { protected, ..snapshot });
        }
    }

    /// Drops the snapshot of a prefix, if there is one.
    pub fn forget(&mut self, prefix: Prefix) {
        self.snapshots.retain(|known| known.prefix != prefix);
    }

    /// Slots that are free, or would be without the snapshots.
    #[cfg(test)]
    pub fn available(&self) -> usize {
        let snapshots = |slot: &Slot| self.snapshots.iter().filter(|known| known.state.slot == *slot).count();
        self.slots.iter().filter(|&slot| Arc::strong_count(slot) == 1 + snapshots(slot)).count()
    }
}
